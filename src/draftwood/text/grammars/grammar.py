"""A grammar's state for one request, through llguidance.

Only the sampler holds one, and the sampler sees only emitted tokens. So each node of an accepted path gets the
mask of its own path, and a rejected draft token never touches the grammar's state.

Masks are computed on the engine's thread while that is cheap. If the grammars of a request's choices take more than
`_TIME_SHARE` of the time, their masks are computed on a background thread, and each choice waits for its own.
So are the masks of all grammars, for a moment, if slow masks of any requests together take more than that share.
"""

import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Any

import numpy as np

from draftwood.core.arrays import Bools
from draftwood.core.errors import DraftwoodError, brief
from draftwood.text.grammars.lookahead import MatcherLookahead
from draftwood.text.worker import OverLimit, current_job

_TIME_SHARE, _BURST_SECONDS = 0.2, 0.05
_SLOW_SECONDS, _MASK_SECONDS = 0.02, 1  # of CPU time: what counts as a slow mask, and the limit for one


@cache
def _background(heavy: bool) -> ThreadPoolExecutor:
    """Grammars that have used up their own time get one thread, so that the others do not queue behind them."""
    return ThreadPoolExecutor(1, "draftwood grammar")


with suppress(AttributeError):  # Windows has no fork
    os.register_at_fork(after_in_child=_background.cache_clear)


class _TimeBudget:
    """A token bucket."""

    def __init__(self) -> None:
        self._repaid_at = 0.0

    @property
    def exhausted(self) -> bool:
        return self._repaid_at - time.monotonic() > _BURST_SECONDS / _TIME_SHARE

    def charge(self, started: float) -> None:
        self._repaid_at = max(self._repaid_at, started) + (time.monotonic() - started) / _TIME_SHARE


_slow_calls = _TimeBudget()  # of all grammars, on the engine's thread


def _on_engine_thread(work: Callable[[], Any]) -> Any:
    started, cpu_started = time.monotonic(), time.thread_time()
    result = work()
    if time.thread_time() - cpu_started > _SLOW_SECONDS:
        _slow_calls.charge(started)
    return result


class Grammar:
    """The text must match from its first token."""

    def __init__(self, matcher: Any, tokenizer: Any, vocab_size: int) -> None:
        """`tokenizer` is the matcher's `LLTokenizer`."""
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        # All copies share these three, since they share a lexer and its lock.
        self._budget = _TimeBudget()
        self._drafting_budget = _TimeBudget()
        self._in_background: set[Future[bytes]] = set()
        self._job = current_job.get()
        self._too_slow = False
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
        if self._too_slow:
            raise OverLimit(f"One mask of the grammar took longer than the limit of {_MASK_SECONDS} s. Simplify it.")
        if self._matcher.is_error():
            raise DraftwoodError(f"The schema could not be followed: {_cause(self._matcher.get_error())}.")
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def advance(self, *tokens: int) -> None:
        if self._budget.exhausted or self._in_background or _slow_calls.exhausted:
            self._mask = _background(self._budget.exhausted).submit(self._step, tokens)
            self._in_background.add(self._mask)
            self._mask.add_done_callback(self._in_background.discard)
        else:
            self._mask = _on_engine_thread(lambda: self._step(tokens))

    def lookahead(self, text: Sequence[int], ends_answer: bool) -> MatcherLookahead:
        return MatcherLookahead(self._matcher, self._tokenizer, text, ends_answer, self._draft)

    def after(self, text: bytes) -> "Grammar | None":
        """A copy that has advanced by `text`. None if it cannot start so."""
        other = self.copy()
        tokens = self._tokenizer.tokenize_bytes(text)
        if other._matcher.validate_tokens(tokens) != len(tokens):
            return None
        other.advance(*tokens)
        return other

    def _draft(self, work: Callable[[], Any]) -> Any:
        """The result of `work`, or None without running it if there is no time for drafting."""
        if self._drafting_budget.exhausted or self._in_background or _slow_calls.exhausted:
            return None
        started = time.monotonic()
        result = _on_engine_thread(work)
        self._drafting_budget.charge(started)
        return result

    def _step(self, tokens: tuple[int, ...]) -> bytes:
        if self._job.cancelled:  # the engine may draw one more token before it drops the request
            return b"\xff" * self._vocab_size
        started, cpu_started = time.monotonic(), time.thread_time()
        self._matcher.consume_tokens(list(tokens))
        self.complete = self._matcher.is_stopped() and not self._matcher.is_error()
        mask: bytes = self._matcher.compute_bitmask()
        self._too_slow = time.thread_time() - cpu_started > _MASK_SECONDS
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
    if re.search("too many (expressions|states)|too many items \\(limit", cause, re.IGNORECASE):
        return "it passes llguidance's limit on the work for one answer. Use smaller counts of repeats, or fewer"
    if re.search("too many|max is|fuel", cause, re.IGNORECASE):
        return "it has too many alternatives, such as optional properties, at one point"
    return cause
