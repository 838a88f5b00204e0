"""What the terminal chat, the page and batch jobs cost: python benchmarks/interfaces.py MODEL SMALL_MODEL

A machine drifts by more than rendering costs. So an answer of MODEL is recorded round by round, and the CPU time that
rendering those rounds takes is compared with the time that decoding them took.
"""

import http.client
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, redirect_stdout
from pathlib import Path
from statistics import median

import psutil

from draftwood import LLM, SamplingParams
from draftwood.bench.race import own_server
from draftwood.cli.chat.markdown import MarkdownStream
from draftwood.train.built_in_prompts import built_in_prompts

QUESTION = "Explain merge sort in Markdown, with a heading, a list of steps, and Python code."
PAGE_SECONDS = 0.5  # the page's least wait between two renderings
ROWS, ROW_TOKENS, TURNS = 128, 24, 3


def recorded_answer(model: str) -> list[tuple[float, str]]:
    """Each round's text, with the seconds since the first."""
    with LLM(model) as llm:
        pieces = llm.stream([{"role": "user", "content": QUESTION}], SamplingParams(max_tokens=400, temperature=0))
        timed = [(time.perf_counter(), piece) for piece in pieces]
    return [(at - timed[0][0], piece) for at, piece in timed]


def terminal_seconds(answer: list[tuple[float, str]]) -> float:
    screen = io.StringIO()
    screen.isatty = lambda: True
    os.environ["TERM"] = "xterm"
    started = time.process_time()
    with redirect_stdout(screen), closing(MarkdownStream()) as stream:
        for _, piece in answer:
            stream.write(piece)
    return time.process_time() - started


def page_seconds(answer: list[tuple[float, str]], model: str) -> float:
    """Of the server and its worker process, after a first rendering has started that. The browser's is not counted."""
    texts = {}
    for count, (at, _) in enumerate(answer, 1):
        texts[at // PAGE_SECONDS] = "".join(piece for _, piece in answer[:count])
    with own_server(model, ["--method=plain"]) as (server, _):
        connection = http.client.HTTPConnection(server.url.split("/")[2])
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {server._api_key}"}

        def seconds_after(text: str) -> float:
            connection.request("POST", "/page/markdown", json.dumps({"text": text}), headers)
            assert "html" in json.load(connection.getresponse())
            return sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))

        before, *_, after = map(seconds_after, ["A first text", *texts.values()])
    return after - before


def batch_speeds(model: str) -> list[float]:
    """That of `draftwood batch` over that of `llm.chat`, in each turn. Loading is left out of both."""
    prompts = [each.messages for each in built_in_prompts()[::10][:ROWS]]
    ratios = []
    for _ in range(TURNS):
        with LLM(model) as llm:
            started = time.perf_counter()
            llm.chat(prompts, SamplingParams(max_tokens=ROW_TOKENS), use_tqdm=False)
            seconds = time.perf_counter() - started
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "prompts.jsonl")).write_text("\n".join(map(json.dumps, prompts)))
            command = ["batch", model, path, "--out", Path(folder, "out.jsonl"), f"--max-tokens={ROW_TOKENS}"]
            log = subprocess.run([sys.executable, "-m", "draftwood", *command], capture_output=True, check=True).stderr
        ratios.append(seconds / float(re.search(rb"rows took ([\d.]+)", log)[1]))
    return ratios


def main(model: str, small: str) -> None:
    answer = recorded_answer(model)
    decoding = answer[-1][0]
    ratios = batch_speeds(small)
    print("| Figure | Model | Result |")
    for name, seconds in (("the terminal", terminal_seconds(answer)), ("the page", page_seconds(answer, small))):
        figure = f"CPU time to render Markdown for {name}, over the time to decode it"
        print(f"| {figure} | {Path(model).name} | {seconds / decoding:.1%} |")
    spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f} in {TURNS} turns)"
    print(f"| Speed of `draftwood batch` over `llm.chat`, on {ROWS} prompts | {Path(small).name} | {spread} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
