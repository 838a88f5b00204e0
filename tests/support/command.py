"""Running the command, in this process for speed or in its own where the test needs one."""

import signal
import subprocess
import sys
from functools import partial

from draftwood import cli


def call(capsys, *arguments):
    """The exit status, stdout and stderr."""
    status = cli._run(list(map(str, arguments)))
    return status, *capsys.readouterr()


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    # A shell's background job ignores Ctrl-C, and its children would too.
    options.setdefault("preexec_fn", partial(signal.signal, signal.SIGINT, signal.SIG_DFL))
    return subprocess.Popen([sys.executable, "-m", "draftwood", *map(str, arguments)], **pipes | options)
