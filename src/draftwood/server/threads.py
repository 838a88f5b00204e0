"""The threads that do one request's slow work, so that it holds up neither the event loop nor small requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from draftwood.server import limits

Result = TypeVar("Result")
_for_small = ThreadPoolExecutor(8, "draftwood request")
_for_large = ThreadPoolExecutor(1, "draftwood large request")  # more would only compete with the engine for the GIL


async def off_loop(body_bytes: int, work: Callable[..., Result], *arguments: Any) -> Result:
    threads = _for_small if body_bytes <= limits.SMALL_BODY_BYTES else _for_large
    return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
