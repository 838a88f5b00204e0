"""What models take to start, and in memory: python benchmarks/starting.py MODEL...

A start is a whole process that generates one token, with the files in the page cache. The first start has an empty
cache folder, so it also measures the machine. The models then take turns.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource

TURNS = 3


def file_and_weight_bytes(model: str) -> tuple[int, int]:
    """The second is what loading the weights adds to the process's resident memory."""
    source, process = ModelSource(model), psutil.Process()
    before = process.memory_info().rss
    loaded = source.load(LoadOptions(device="cpu"))
    added = process.memory_info().rss - before
    loaded.close()
    return sum(path.stat().st_size for path in source.files.weight_files()), added


def start(model: str, cache: Path) -> tuple[float, int]:
    """Its seconds, and its peak memory."""
    command = [sys.executable, "-m", "draftwood", "generate", model, "Hello", "--raw", "--max-tokens", "1"]
    silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    started = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | {"DRAFTWOOD_CACHE": str(cache)}, **silent)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status, command
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def main(*models: str) -> None:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        sizes = list(fresh.map(file_and_weight_bytes, models))
    with tempfile.TemporaryDirectory() as folder:
        first, *turns = ([start(each, Path(folder, str(n))) for n, each in enumerate(models)] for _ in range(1 + TURNS))
    print("| Model | File | Weights in memory | Peak, with the drafter | First start | Later starts |")
    for index, (model, (file, weights)) in enumerate(zip(models, sizes, strict=True)):
        seconds, peak = map(median, zip(*(turn[index] for turn in turns), strict=True))
        memory = f"{file / 1e9:.2f} GB | {weights / file:.2f}x the file | {peak / 1e9:.1f} GB"
        print(f"| {Path(model).name} | {memory} | {first[index][0]:.0f} s | {seconds:.1f} s |")


if __name__ == "__main__":
    main(*sys.argv[1:])
