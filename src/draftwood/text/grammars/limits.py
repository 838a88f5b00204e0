"""Compiling a grammar within limits of time and memory.

llguidance's own limits leave much unbounded, and a call to it cannot be stopped. So a grammar is compiled in this
process only after a worker process has compiled it within our limits.
"""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from draftwood.core.errors import DraftwoodError, brief
from draftwood.text.grammars.trial import as_lark, try_out
from draftwood.text.worker import OverLimit, checkpoint, run_limited

Result = TypeVar("Result")

# The worker's limits. They grow with the source.
_SECONDS, _SECONDS_PER_MIB = 1, 2
_MEMORY, _MEMORY_PER_CHARACTER = 72 * 2**20, 128
_SMALL_SCHEMA = 2**14  # characters
_MULTIPLYING_KEYWORDS = re.compile(r'"(pattern|\$ref|allOf|anyOf|oneOf|multipleOf)')
_PARAMETRIC_RULE = re.compile(r"\w\s*::\s*_\s*[:.\[]")
_SHORT_SOURCE = 2048  # characters; any stack will do for these
_STACK_MIB_PER_CHARACTER = 2**-9  # only the pages that are touched take memory
_stack_size_lock = threading.Lock()


def lark_source(grammar: str) -> str:
    """From a user's GBNF or Lark."""
    try:
        source: str = _in_worker(as_lark, grammar)
    except OverLimit:
        raise
    except ValueError as error:
        raise DraftwoodError(f"Cannot read the grammar: {brief(error)}.") from error
    if _PARAMETRIC_RULE.search(source):
        raise OverLimit("The grammar has a parametric rule (name::_), whose masks can take any time. Spell it out.")
    return source


def compile_limited(compile: Callable[[str], Result], source: str, only_schema: bool = True) -> Result:
    """`source` is llguidance's list of grammars. It is `only_schema` if it has no regex or rule outside a schema."""
    checkpoint()
    if not only_schema or len(source) > _SMALL_SCHEMA or _MULTIPLYING_KEYWORDS.search(source):
        error = _in_worker(try_out, source)
        if error.startswith(("lexer error: too many", "parser error: Too many")):
            raise OverLimit(
                "The grammar passes llguidance's limit on the work for one token. "
                "Use smaller counts of repeats, and nest fewer of them."
            )
    return _with_deep_stack(compile, source)


def _in_worker(function: Callable[[str], str], source: str) -> Any:
    seconds = _SECONDS + _SECONDS_PER_MIB * len(source) / 2**20
    memory = _MEMORY + _MEMORY_PER_CHARACTER * len(source)
    return run_limited("Compiling the grammar", function, source, seconds=seconds, memory=memory)


def _with_deep_stack(compile: Callable[[str], Result], source: str) -> Result:
    """llguidance compiles by recursion, and a long chain of rules would overflow an ordinary stack."""
    if len(source) <= _SHORT_SOURCE:
        return compile(source)
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(min(8 + int(len(source) * _STACK_MIB_PER_CHARACTER), 1024) << 20)
            try:
                result = thread.submit(compile, source)
            finally:
                threading.stack_size(usual)
        return result.result()
