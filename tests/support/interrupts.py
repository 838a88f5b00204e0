"""Interrupting an `LLM` at random moments. For a long run: python tests/support/interrupts.py MODEL DRAFTER COUNT"""

import random
import signal
import sys
import time
from contextlib import closing

import internals

from draftwood import LLM, SamplingParams

PROMPTS, PARAMS = ["one two three", "four"], SamplingParams(max_tokens=12, ignore_eos=True)


def interrupt(llm, count):
    """Returns the interrupts. Like a notebook, it keeps their tracebacks, and so whatever those hold."""

    def stream():
        with closing(llm.stream(PROMPTS[0], PARAMS)) as pieces:
            return list(pieces)

    calls = [lambda: llm.generate(PROMPTS, PARAMS), stream, lambda: llm.draft([1, 2, 3])]
    expected, draw, kept, seconds = calls[0](), random.Random(0), [], []
    for call in calls:
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while len(kept) < count:
            index = draw.randrange(len(calls))
            try:
                try:
                    signal.setitimer(signal.ITIMER_REAL, 1e-6 + seconds[index] * draw.random() ** 3)
                    calls[index]()
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as error:
                kept.append(error)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert calls[0]() == expected
    loaded = internals.loaded(llm)
    assert (loaded.cache.pool.used, loaded.drafter.cache.pool.used, internals.engine(llm).busy) == (0, 0, False)
    return kept


if __name__ == "__main__":
    model, drafter, count = sys.argv[1:]
    print(f"{len(interrupt(LLM(model, drafter, 'ddtree:budget=6'), int(count)))} interrupts; the cache is idle")
