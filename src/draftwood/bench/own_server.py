"""Draftwood's server as a child process, so that a race times it exactly as it times the others."""

import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from draftwood.bench.client import Endpoint
from draftwood.core.errors import DraftwoodError

_NAME = "draftwood"


@contextmanager
def own_server(model: str, options: Sequence[str]) -> Iterator[tuple[Endpoint, dict[str, str]]]:
    """Also yields what the server has logged about itself, such as its `Model` and `Drafter`."""
    key, about = secrets.token_hex(16), {}
    command = [sys.executable, "-P", "-m", "draftwood", "serve", *options]
    command += ["--port=0", f"--name={_NAME}", "--drain-seconds=0", "--", model]
    environment = os.environ | {"DRAFTWOOD_API_KEY": key}
    with ExitStack() as stack:
        with suppress(ValueError):  # only the main thread may do this. Without it, SIGTERM would orphan the server
            before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
            stack.callback(signal.signal, signal.SIGTERM, before)
        server = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace")
        stack.callback(server.wait)
        stack.callback(server.terminate)
        assert server.stderr
        for line in server.stderr:
            if address := re.fullmatch(rf"Serving {_NAME} at (\S+)\n", line):
                break
            if line.startswith("error: "):
                raise DraftwoodError(line.removeprefix("error: ").rstrip())
            name, _, value = line.rstrip().partition(": ")
            about[name] = value
            sys.stderr.write(line)
        else:
            raise DraftwoodError(f"Draftwood's server ended with status {server.wait()} before it could answer.")
        threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
        yield Endpoint(address[1], key, _NAME), about
