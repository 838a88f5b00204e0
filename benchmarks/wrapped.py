"""A model that has a family file, forced through transformers, against its native run.

Each has a process of its own, with default settings, and they take turns. It needs memory for the model twice over.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

from draftwood import LLM, SamplingParams
from draftwood.bench import load_prompts


def load(options: argparse.Namespace, wrapped: bool) -> LLM:
    settings = {"method": options.method, "quantize": options.quantize, "device": "cpu"}
    if not wrapped:
        return LLM(options.model, **settings)
    from draftwood.models.hf.config import parse_with_transformers

    with patch("draftwood.loading.source.parse_model", parse_with_transformers):  # the drafter stays native
        return LLM(options.model, **settings)


def serve(pipe: Connection, options: argparse.Namespace, wrapped: bool) -> None:
    """Answers prompts until it gets None, and then gives its peak resident memory in bytes."""
    started = time.perf_counter()
    llm = load(options, wrapped)
    pipe.send(time.perf_counter() - started)
    params = SamplingParams(max_tokens=options.max_tokens, temperature=0)
    while prompt := pipe.recv():
        pipe.send(llm.chat(prompt, params)[0])
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def ask(pipe: Connection, prompt: list[dict] | None):
    pipe.send(prompt)
    return pipe.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--prompts", type=Path, help="as for `draftwood bench`")
    parser.add_argument("--limit", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--quantize")
    options = parser.parse_args()
    prompts = [prompt.messages for prompt in load_prompts(options.prompts)[: options.limit]]

    pipes, context = {}, multiprocessing.get_context("spawn")
    for name in ("native", "wrapped"):  # one at a time, since each may measure its cost table
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, options, name == "wrapped"), daemon=True).start()
        theirs.close()
        print(f"{name}: loaded in {pipes[name].recv():.1f} s", flush=True)
    outputs = {name: [] for name in pipes}
    for turn, prompt in enumerate(prompts):
        for name in list(pipes)[:: -1 if turn % 2 else 1]:
            outputs[name].append(ask(pipes[name], prompt))

    pairs = list(zip(outputs["native"], outputs["wrapped"], strict=True))
    print(f"{sum(one.token_ids == two.token_ids for one, two in pairs)} of {len(pairs)} answers are the same")
    speeds = {
        "decode": lambda output: (len(output.token_ids) - 1, output.stats.decode_seconds),
        "prefill": lambda output: (output.stats.prompt_tokens, output.stats.prefill_seconds),
    }
    for stage, measure in speeds.items():
        native, wrapped = (
            sum(measure(each)[0] for each in outputs[name]) / sum(measure(each)[1] for each in outputs[name])
            for name in pipes
        )
        ratios = [measure(two)[0] * measure(one)[1] / (measure(one)[0] * measure(two)[1]) for one, two in pairs]
        print(
            f"{stage}: {wrapped:.2f} against {native:.2f} tokens per second, {wrapped / native:.3f}x "
            f"(by prompt: {min(ratios):.3f} to {max(ratios):.3f}, median {statistics.median(ratios):.3f})"
        )
    native, wrapped = (ask(pipe, None) / 1e9 for pipe in pipes.values())
    print(f"peak memory: {wrapped:.2f} against {native:.2f} GB, {wrapped / native:.3f}x")


if __name__ == "__main__":
    main()
