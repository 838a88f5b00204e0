"""llguidance compiles a grammar by recursion, and a long chain of rules would overflow an ordinary stack."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_SHORT_SOURCE = 2048  # characters; any stack will do for these
_MIB_PER_CHARACTER = 2**-9  # only the pages that are touched take memory
_stack_size_lock = threading.Lock()


def with_deep_stack(compile: Callable[[str], Result], source: str) -> Result:
    if len(source) <= _SHORT_SOURCE:
        return compile(source)
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(min(8 + int(len(source) * _MIB_PER_CHARACTER), 1024) << 20)
            try:
                result = thread.submit(compile, source)
            finally:
                threading.stack_size(usual)
        return result.result()
