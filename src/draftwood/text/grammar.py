"""A grammar's state for one request, through llguidance.

Only the sampler holds one, and the sampler sees only emitted tokens. So each node of an accepted path gets the
mask of its own path, and a rejected draft token never touches the grammar's state.

Masks are computed on the engine's thread while that is cheap. If the grammars of a request's choices take more than
`_TIME_SHARE` of the time, their masks are computed on a background thread, and each choice waits for its own.
"""

import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from functools import cache
from typing import Any

import numpy as np

from draftwood.core.arrays import Bools
from draftwood.core.errors import DraftwoodError, brief
from draftwood.text.grammar_lookahead import MatcherLookahead

_TIME_SHARE, _BURST_SECONDS = 0.2, 0.05


@cache
def _background() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "draftwood grammar")


os.register_at_fork(after_in_child=_background.cache_clear)


class _TimeBudget:
    """A token bucket, which all copies of a grammar share."""

    def __init__(self) -> None:
        self._repaid_at = 0.0

    @property
    def exhausted(self) -> bool:
        return self._repaid_at - time.monotonic() > _BURST_SECONDS / _TIME_SHARE

    def charge(self, started: float) -> None:
        self._repaid_at = max(self._repaid_at, started) + (time.monotonic() - started) / _TIME_SHARE

    def run(self, work: Callable[[], Any]) -> Any:
        """The result of `work`, or None without running it if the budget is used up."""
        if self.exhausted:
            return None
        started, result = time.monotonic(), work()
        self.charge(started)
        return result


class Grammar:
    """The text must match from its first token."""

    def __init__(self, matcher: Any, tokenizer: Any, vocab_size: int) -> None:
        """`tokenizer` is the matcher's `LLTokenizer`."""
        self._matcher, self._tokenizer, self._vocab_size = matcher, tokenizer, vocab_size
        self._budget, self._drafting_budget = _TimeBudget(), _TimeBudget()
        self._mask: bytes | Future[bytes] = matcher.compute_bitmask()
        self.complete = False
        self.allowed()  # raises if the schema cannot be enforced

    def copy(self) -> "Grammar":
        """Only for a grammar that has not advanced yet."""
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @property
    def ready(self) -> bool:
        return isinstance(self._mask, bytes) or self._mask.done()

    @property
    def grammar(self) -> "Grammar":
        return self

    def allowed(self) -> Bools | None:
        bits = np.frombuffer(self._mask if isinstance(self._mask, bytes) else self._mask.result(), np.uint8)
        if self._matcher.is_error():
            raise DraftwoodError(f"The schema could not be followed: {_cause(self._matcher.get_error())}.")
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def advance(self, *tokens: int) -> None:
        self._mask = _background().submit(self._step, tokens) if self._budget.exhausted else self._step(tokens)

    def lookahead(self, text: Sequence[int], ends_answer: bool) -> MatcherLookahead:
        return MatcherLookahead(self._matcher, self._tokenizer, text, ends_answer, self._drafting_budget.run)

    def accepts(self, tokens: list[int]) -> bool:
        return bool(self._matcher.validate_tokens(tokens) == len(tokens))

    def _step(self, tokens: tuple[int, ...]) -> bytes:
        started = time.monotonic()
        self._matcher.consume_tokens(list(tokens))
        self.complete = self._matcher.is_stopped() and not self._matcher.is_error()
        mask: bytes = self._matcher.compute_bitmask()
        self._budget.charge(started)
        return mask


def _cause(error: str) -> str:
    """An error of llguidance's, as one line in the user's terms."""
    # The message for a bad regex first draws where the fault is.
    error = re.sub(r"regex parse error:\n(?s:.*?)\nerror: ", "", error)
    cause = brief(Exception(error)).split("failed to compile JSON schema: ")[-1]
    if cause == "NoExtensionBias":  # the text is incomplete, and no token may come next
        return (
            "it reaches a point where no text is allowed. The usual cause is left recursion: "
            "a $ref or rule that leads only back to itself. Give that an alternative that does not"
        )
    if re.search("too many|max is|fuel", cause, re.IGNORECASE):
        return "it has too many alternatives, such as optional properties, at one point"
    return cause
