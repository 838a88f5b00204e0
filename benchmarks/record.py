"""Runs a benchmark, and stores its command and result in benchmarks/results/NAME.json.

With only a NAME, it runs the stored command again. Commands run in the clone's root, and must print their result:
`draftwood bench --json` its report, and a script its lines of text.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

from draftwood.backends.machine import processor_name, usable_cores

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
VERSION = 1


def start_peer(command, stack):
    """Returns once the server answers at /health, on the --port in its command."""
    words = shlex.split(command)
    url = f"http://127.0.0.1:{words[words.index('--port') + 1]}/health"
    peer = stack.enter_context(subprocess.Popen(words, cwd=ROOT, stderr=subprocess.DEVNULL))
    stack.callback(peer.terminate)
    while peer.poll() is None:
        time.sleep(1)
        with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url):
            return
    sys.exit(f"This ended with status {peer.returncode}. Run it by hand to see why: {command}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("command", nargs="?")
    parser.add_argument("--label", help="what a table's row calls this result")
    parser.add_argument("--peer", action="append", default=[], help="the command of a server to run meanwhile")
    options = parser.parse_intermixed_args()
    path = RESULTS / f"{options.name}.json"
    if not (options.command or path.exists()):
        parser.error(f"there is no {path}, so give a command")
    stored = {} if options.command else json.loads(path.read_text())
    command, peers = options.command or stored["command"], options.peer or stored.get("peers", [])
    revision = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()

    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with ExitStack() as stack:
        for peer in peers:
            start_peer(peer, stack)
        run = subprocess.run(command, shell=True, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if run.returncode:
        sys.exit(f"The command ended with status {run.returncode}, so nothing was stored.")
    result = {"version": VERSION, "label": options.label or stored.get("label", options.name), "command": command}
    result |= {"peers": peers, "revision": revision, "machine": f"{processor_name()}, {usable_cores()} cores"}
    result |= {"report": json.loads(run.stdout)} if "--json" in command else {"lines": run.stdout.splitlines()}
    path.write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
