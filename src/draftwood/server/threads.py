"""The threads that do one request's slow work, so that it holds up neither the event loop nor small requests."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from draftwood.server import limits
from draftwood.text.worker import Job, NotQuick, current_job

Result = TypeVar("Result")
_LONGEST_PAUSE_SECONDS = 0.1
_for_small = ThreadPoolExecutor(16, "draftwood request")
_for_large = ThreadPoolExecutor(1, "draftwood large request")  # more would only compete with the engine for the GIL
_for_heavy = ThreadPoolExecutor(1, "draftwood heavy request")  # one at a time, which bounds their memory
_next_heavy_start = 0.0


async def off_loop(size: int, work: Callable[..., Result], *arguments: Any, job: Job | None = None) -> Result:
    """`size` is about how many bytes it handles. Work that raises `NotQuick` starts again among the heavy work.

    If the caller is cancelled, the work ends at its next `checkpoint`.
    """
    job = job or Job()
    loop = asyncio.get_running_loop()

    def run(quick: bool) -> Result:
        job.quick = quick
        current_job.set(job)
        return work(*arguments)

    try:
        if size <= limits.HEAVY_BYTES:
            threads = _for_small if size <= limits.SMALL_BODY_BYTES else _for_large
            with suppress(NotQuick):
                return await loop.run_in_executor(threads, run, True)
        return await loop.run_in_executor(_for_heavy, _paced, lambda: run(False))
    except asyncio.CancelledError:
        job.cancelled = True
        raise


def _paced(work: Callable[[], Result]) -> Result:
    """Heavy work holds the GIL in long C calls, so each job is followed by a pause in which other requests run."""
    global _next_heavy_start
    time.sleep(max(_next_heavy_start - time.monotonic(), 0))
    started = time.monotonic()
    try:
        return work()
    finally:
        ended = time.monotonic()
        _next_heavy_start = ended + min(ended - started, _LONGEST_PAUSE_SECONDS)
