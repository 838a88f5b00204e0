"""Prefix caching: a request starts from the KV cache of a running or finished one that began with the same tokens.

How much is reused shows in `cached_tokens` and in the time to the first token. If reuse ended wherever the next token
differed, one client could work out another's text a token at a time. So a server gives each request a `Scope`.
"""

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from draftwood.cache.kv_cache import SequenceCache
from draftwood.core.arrays import Ints
from draftwood.core.batch import PAGE_SIZE
from draftwood.drafters.base import Drafter


@dataclass(frozen=True)
class Scope:
    """Requests share prefixes only if their scopes are equal, and then only whole pages, messages or requests."""

    client: Hashable
    markers: Container[int] = field(compare=False)  # the special tokens, which chat templates put around a message


@dataclass(frozen=True, eq=False)
class Text:
    """A request's prompt and its output so far."""

    tokens: Ints
    ends: tuple[int, ...]  # the prompt's length, and the whole length once the request has left the batch
    scope: Scope | None  # None in the library, which has one user

    def match(self, other: "Text") -> int:
        """How many of the first tokens count as equal to the other's. Only this text says where a match may end."""
        if self.scope != other.scope:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differing = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        if len(differing):
            return self.boundary(int(differing[0]))
        # The other ends with a whole message, all but the marker that closes it.
        if self.scope and length < len(self.tokens) and self.tokens[length] in self.scope.markers:
            return length
        return self.boundary(length)

    def boundary(self, length: int) -> int:
        """The longest match that may end within the first `length` tokens."""
        if self.scope is None or length <= 0:
            return length
        # A match's last token is not reused, so a page counts with the token after it.
        page_end = length - (length - 1) % PAGE_SIZE
        for end in range(length, page_end, -1):
            if end in self.ends or self.tokens[end - 1] in self.scope.markers:
                return end
        return page_end

    def shared_length(self, other: "Text") -> int:
        """How many tokens the other could reuse. The last token of a match is always prefilled again.

        That gives a repeated prompt its logits, and EAGLE-3 caches each position together with the token after it.
        """
        return max(0, self.match(other) - 1)


@dataclass(eq=False)
class Prefix:
    """A text, with what the target and the drafter have cached of it."""

    text: Text
    sequence: SequenceCache
    draft_state: Any
    memory: Hashable = None  # its `DraftRequest.memory`, until a request that continues the text takes that over

    def reusable(self, text: Text, max_length: int) -> int:
        return self.sequence.resumable(min(self.text.shared_length(text), max_length))


class PrefixCache:
    """Keeps the last `limit` finished sequences. The KV caches evict them when they need the pages."""

    def __init__(self, drafter: Drafter, limit: int) -> None:
        self._drafter, self._limit = drafter, limit
        self._finished: list[Prefix] = []  # least recently used first

    def add(self, new: Prefix) -> None:
        """Take over its sequence and drafter state, in place of any older prefix that it contains."""
        new.sequence.mark_evictable()
        self._drafter.mark_evictable(new.draft_state)
        for old in [old for old in self._finished if new.text.shared_length(old.text) >= old.sequence.length]:
            self._drop(old)
        self._finished.append(new)
        if len(self._finished) > self._limit:
            self._drop(self._finished[0])

    def fork_longest(self, text: Text, running: Sequence[Prefix], max_length: int) -> Prefix | None:
        """A copy of the longest cached prefix of `text`, cut to `max_length`. None if none can be reused."""
        best = max([*self._finished, *running], key=lambda each: each.reusable(text, max_length), default=None)
        if best is None or (length := best.reusable(text, max_length)) <= 0:
            return None
        if finished := best in self._finished:
            self._finished.remove(best)
            self._finished.append(best)
        sequence = best.sequence.fork(length)
        try:
            forked = Prefix(
                text, sequence, self._drafter.fork(best.draft_state, text.tokens[: sequence.length].tolist())
            )
        except NotImplementedError:  # the drafter cannot continue from there, so the prefix is of no use
            sequence.release()
            if finished:
                self._drop(best)
            return None
        except BaseException:
            sequence.release()
            raise
        if text.match(best.text) == len(best.text.tokens):
            forked.memory, best.memory = best.memory, None
        return forked

    def longest_shared(self, text: Text, running: Sequence[Prefix]) -> int:
        """The longest `shared_length` of any cached text, whether or not its sequence can be forked there."""
        return max((each.text.shared_length(text) for each in (*self._finished, *running)), default=0)

    def drop_evicted(self) -> None:
        """Free the drafter's state for the prefixes that the target's cache has evicted."""
        for prefix in [each for each in self._finished if each.sequence.evicted]:
            self._drop(prefix)

    def clear(self) -> None:
        for prefix in list(self._finished):
            self._drop(prefix)

    def _drop(self, prefix: Prefix) -> None:
        self._finished.remove(prefix)
        prefix.sequence.release()
        self._drafter.close(prefix.draft_state)
