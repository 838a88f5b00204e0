"""Measures the figures of figures.toml, and stores each in results/ with its command, processor and revision.

A figure that was measured on this processor at this revision is skipped, so a run that was stopped continues.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
import tomllib
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

from draftwood.backends.machine import processor_name, usable_cores
from draftwood.backends.native import instruction_sets

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
FIGURES = tomllib.loads((ROOT / "benchmarks" / "figures.toml").read_text())
VERSION = 1
_CODE = ["src", "csrc", "CMakeLists.txt", "benchmarks", ":!benchmarks/results", ":!benchmarks/tables.py"]


def variables():
    """Those that the commands use."""
    return {
        "SMOLLM2": "models/SmolLM2-1.7B-Instruct",
        "SMOLLM3": "models/SmolLM3-3B",
        "SHORT": "--prompts short --limit 6 --max-tokens 64",
        "LLAMA": f"-t {usable_cores()} -lm none -cram 0 -fa off -c 2048 -np 1 --reasoning off --reasoning-format none",
        "NGRAMS": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
    }


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def start_peer(command, stack):
    """Returns once the server answers at /health, on the --port in its command."""
    words = shlex.split(os.path.expandvars(command))
    url = f"http://127.0.0.1:{words[words.index('--port') + 1]}/health"
    peer = stack.enter_context(subprocess.Popen(words, cwd=ROOT, stderr=subprocess.DEVNULL))
    stack.callback(peer.terminate)
    while peer.poll() is None:
        time.sleep(1)
        with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url):
            return
    sys.exit(f"This ended with status {peer.returncode}. Run it by hand to see why: {shlex.join(words)}")


def measured(figure):
    with ExitStack() as stack:
        for peer in figure.get("peers", ()):
            start_peer(peer, stack)
        run = subprocess.run(figure["command"], shell=True, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if run.returncode:
        sys.exit(f"{run.stdout}The command ended with status {run.returncode}, so nothing was stored.")
    return {"report": json.loads(run.stdout)} if "--json" in figure["command"] else {"lines": run.stdout.splitlines()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="measure only these, even if they are stored")
    names = parser.parse_args().names
    if unknown := set(names) - FIGURES.keys():
        parser.error(f"figures.toml has no {', '.join(unknown)}")
    if git("status", "--porcelain", "--", *_CODE):
        sys.exit("The code has changes that are not committed, so no revision would name it. Commit them.")
    about = {"version": VERSION, "revision": git("log", "-1", "--format=%h", "--", *_CODE), "variables": variables()}
    about["machine"] = f"{processor_name()} ({instruction_sets()[0]}), {usable_cores()} cores"
    os.environ |= variables() | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for name in names or FIGURES:
        path, figure = RESULTS / f"{name}.json", FIGURES[name]
        if names or not (path.exists() and about.items() <= json.loads(path.read_text()).items()):
            print(f"{time.strftime('%X')} Measuring {name}", file=sys.stderr)
            path.write_text(json.dumps(about | figure | measured(figure)) + "\n")


if __name__ == "__main__":
    main()
