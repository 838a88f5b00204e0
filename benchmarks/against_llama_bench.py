"""Passes of a GGUF file, in turns with llama-bench: python benchmarks/against_llama_bench.py FILE LLAMA_BENCH [SWEEPS]

Small passes follow 128 tokens of context. Ours give logits for every row, and llama-bench's only for the last.
It also times a tree against a chain, and the steps of the file's MTP head if it has one.
"""

import json
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np

from draftwood.backends.machine import usable_cores
from draftwood.core.batch import ForwardBatch
from draftwood.core.drafting import Level, Query
from draftwood.drafters.base import DraftRequest
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource

CONTEXT, PREFILL, REPEATS = 128, 448, 7
TREES = {
    "1 row": [-1],
    "4 rows": [-1, 0, 1, 2],
    "8-token chain": list(range(-1, 7)),
    "8-node tree": [-1, 0, 0, 1, 1, 2, 3, 3],
}


def timed(action, *arguments) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def our_sweep(loaded: LoadedModel) -> dict[str, float]:
    target, cache, drafter, random = loaded.target, loaded.cache, loaded.drafter, np.random.default_rng(0)

    def run(sequence, rows, parents=()):
        """Commits the root of a tree, or else all rows."""
        sequence.reserve(sequence.length + rows)
        tokens = random.integers(30000, size=rows).tolist()
        target(ForwardBatch([sequence.slice(tokens, len(parents) or 1, parents)]), cache)
        sequence.commit(range(1 if parents else rows))

    long, short, chunk = cache.new_sequence(), cache.new_sequence(), target.backend.prefill_rows
    seconds = {"prefill": [sum(timed(run, long, chunk) for _ in range(PREFILL // chunk))]}
    run(short, CONTEXT)
    request, query = DraftRequest([0], drafter.open(), 8), Query(top_k=8)
    level = Level(np.ones((1, 1, 1), np.int64), np.zeros((1, 1), np.int64), np.ones((1, 1), bool))
    for new in [CONTEXT, *[3] * REPEATS]:  # the tokens that the drafter catches up on
        for name, parents in TREES.items():
            seconds.setdefault(name, []).append(timed(run, short, len(parents), parents))
        width = len(drafter.feature_layers) * target.config.hidden_size
        request = replace(request, tokens=[*request.tokens, *range(new)])
        drafter.observe(request.state, range(new), random.standard_normal((new, width), np.float32) if width else None)
        seconds.setdefault("drafter, first step", []).append(timed(drafter.begin, [request], query))
        seconds.setdefault("drafter, next level", []).append(timed(drafter.expand, [request], level, query))
    long.release()
    short.release()
    drafter.close(request.state)
    return {name: float(np.median(times)) for name, times in seconds.items()}


def their_sweep(file: str, llama_bench: str) -> dict[str, float]:
    def medians(*options):
        command = [llama_bench, "-m", file, "-t", usable_cores(), "-o", "json", *options]
        results = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
        return [float(np.median(each["samples_ns"])) / 1e9 / (each["n_gen"] or 1) for each in results]

    four, one = medians("-p", 4, "-n", 8, "-d", CONTEXT, "-r", REPEATS)
    return {"1 row": one, "4 rows": four, "prefill": medians("-p", PREFILL, "-n", 0, "-r", 1, "--no-warmup")[0]}


def main(file: str, llama_bench: str, sweeps: str = "5") -> None:
    source = ModelSource(file)
    has_head = any(name.startswith("mtp.") for name in source.files.encodings)
    loaded = LoadedModel(source, [], LoadOptions("mtp" if has_head else "lookup"))
    ours, theirs = zip(*((our_sweep(loaded), their_sweep(file, llama_bench)) for _ in range(int(sweeps))), strict=True)
    print(f"{loaded.target.backend.describe()}; medians of {sweeps} sweeps, with the range of the ratios")

    def show(name, what, ratios):
        seconds, (low, middle, high) = np.median([each[name] for each in ours]), np.quantile(ratios, [0, 0.5, 1])
        print(f"{name:20}{1e3 * seconds:9.1f} ms {middle:6.3f}x {what} ({low:.3f} to {high:.3f})")

    for name in theirs[0]:
        show(name, "llama.cpp's speed", [their[name] / our[name] for our, their in zip(ours, theirs, strict=True)])
    show("8-node tree", "the chain's time", [each["8-node tree"] / each["8-token chain"] for each in ours])
    for name in ("drafter, first step", "drafter, next level") if has_head else ():
        show(name, "a 1-row pass", [each[name] / each["1 row"] for each in ours])


if __name__ == "__main__":
    main(*sys.argv[1:])
