"""Single passes against their yardsticks, interleaved: python benchmarks/passes.py [MODEL [int8 | int4]]

Needs a C compiler, and memory for the model twice over.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from draftwood.backends.machine import usable_cores
from draftwood.core.batch import ForwardBatch
from draftwood.core.drafting import Level, Query
from draftwood.drafters.base import DraftRequest
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods.auto import Auto

CONTEXT = 128
ROWS = (1, 2, 4, 6, 8, 16)
SWEEPS = 15


def memory_reader(size):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("read_memory.c")
        subprocess.run(
            ["cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", f"{folder}/read.so"], check=True
        )
        read = ctypes.CDLL(f"{folder}/read.so").read_memory
    read.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    threads = ThreadPoolExecutor(usable_cores())
    parts = np.array_split(np.ones(size, np.uint8), usable_cores())
    return lambda: list(threads.map(lambda part: read(-(-part.ctypes.data // 64) * 64, len(part) // 64 - 1), parts))


def main(model="HuggingFaceTB/SmolLM2-1.7B-Instruct", quantize=None):
    loaded = LoadedModel(ModelSource(model), [Auto()], LoadOptions(quantize=quantize))
    target, drafter, config = loaded.target, loaded.drafter, loaded.target.config
    tokens = list(range(CONTEXT + max(ROWS)))
    sequence = loaded.cache.new_sequence()
    sequence.reserve(len(tokens))
    target(ForwardBatch([sequence.slice(tokens[:CONTEXT])]), loaded.cache)
    sequence.commit(range(CONTEXT))
    requests, query = [DraftRequest(tokens[:CONTEXT], drafter.open(), 8)], Query(top_k=8)
    level = Level(np.ones((1, 1, 1), np.int64), np.zeros((1, 1), np.int64), np.ones((1, 1), bool))

    def verify(rows):
        target(ForwardBatch([sequence.slice(tokens[:rows], rows, range(-1, rows - 1))]), loaded.cache)

    weights = config.parameters * target.format.bytes_per_weight
    tasks = {"read the weights": memory_reader(int(weights))}
    tasks |= {f"{rows}-row pass": partial(verify, rows) for rows in ROWS}
    tasks["drafter, first step"] = partial(drafter.begin, requests, query)
    tasks["drafter, next level"] = partial(drafter.expand, requests, level, query)
    seconds = {name: [] for name in tasks}
    for _ in range(SWEEPS):
        for name, task in tasks.items():
            started = time.perf_counter()
            task()
            seconds[name].append(time.perf_counter() - started)

    print(f"{target.backend.describe()}; medians of {SWEEPS} sweeps")
    for name, times in seconds.items():
        ratio = np.median(np.divide(times, seconds["1-row pass"]))
        print(f"{name:22}{1e3 * np.median(times):8.1f} ms {ratio:7.3f}x of a 1-row pass")


if __name__ == "__main__":
    main(*sys.argv[1:])
