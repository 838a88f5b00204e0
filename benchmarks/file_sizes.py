"""What GGUF files take in memory, and how long they take to start: python benchmarks/file_sizes.py FILE...

A start is a whole process that generates one token, after one that has filled the caches. The files take turns, and
the first is the yardstick.
"""

import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource

TURNS = 3


def loaded_bytes(file: str) -> int:
    """How much loading the weights adds to the process's resident memory."""
    source, process = ModelSource(file), psutil.Process()
    before = process.memory_info().rss
    model = source.load(LoadOptions(device="cpu"))
    added = process.memory_info().rss - before
    model.close()
    return added


def start_seconds(file: str) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "draftwood", "generate", file, "Hello", "--raw", "--max-tokens", "1"]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return time.perf_counter() - started


def main(*files: str) -> None:
    _, *turns = ([start_seconds(file) for file in files] for _ in range(1 + TURNS))
    print(f"{'':28}{'file':>8}{'memory':>8}{'start':>8}{'against the first':>19}")
    for index, file in enumerate(files):
        with ProcessPoolExecutor(1) as fresh:
            memory = fresh.submit(loaded_bytes, file).result()
        size, seconds = Path(file).stat().st_size, median(turn[index] for turn in turns)
        ratio = median(turn[index] / turn[0] for turn in turns)
        print(f"{Path(file).name:28}{size / 1e9:5.2f} GB{memory / size:7.2f}x{seconds:6.1f} s{ratio:18.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
