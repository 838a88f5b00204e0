"""Prefix caching: a request starts from the KV cache of a running or finished one that began with the same tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from draftwood.cache.kv_cache import SequenceCache
from draftwood.core.arrays import Ints
from draftwood.core.drafting import Drafter


@dataclass(frozen=True, eq=False)
class Prefix:
    """A text, with what the target and the drafter have cached of it."""

    tokens: Ints
    sequence: SequenceCache
    draft_state: Any

    def common_length(self, tokens: Ints) -> int:
        """How many tokens the two texts could share in the cache. The last common token is always prefilled again.

        That gives a repeated prompt its logits, and EAGLE-3 caches each position together with the token after it.
        """
        length = min(len(tokens), len(self.tokens))
        differing = np.flatnonzero(self.tokens[:length] != tokens[:length])
        return max(0, int(differing[0] if len(differing) else length) - 1)

    def reusable(self, tokens: Ints, max_length: int) -> int:
        return self.sequence.resumable(min(self.common_length(tokens), max_length))


class PrefixCache:
    """Keeps the last `limit` finished sequences. The KV caches evict them when they need the pages."""

    def __init__(self, drafter: Drafter, limit: int) -> None:
        self._drafter, self._limit = drafter, limit
        self._finished: list[Prefix] = []  # least recently used first

    def add(self, new: Prefix) -> None:
        """Take over its sequence and drafter state, in place of any older prefix that it contains."""
        new.sequence.mark_evictable()
        self._drafter.mark_evictable(new.draft_state)
        for old in [old for old in self._finished if old.common_length(new.tokens) >= old.sequence.length]:
            self._drop(old)
        self._finished.append(new)
        if len(self._finished) > self._limit:
            self._drop(self._finished[0])

    def fork_longest(self, tokens: Ints, running: Sequence[Prefix], max_length: int) -> Prefix | None:
        """A copy of the longest cached prefix of `tokens`, cut to `max_length`. None if none can be reused."""
        best = max([*self._finished, *running], key=lambda each: each.reusable(tokens, max_length), default=None)
        if best is None or (length := best.reusable(tokens, max_length)) <= 0:
            return None
        if finished := best in self._finished:
            self._finished.remove(best)
            self._finished.append(best)
        sequence = best.sequence.fork(length)
        try:
            return Prefix(tokens, sequence, self._drafter.fork(best.draft_state, tokens[: sequence.length].tolist()))
        except NotImplementedError:  # the drafter cannot continue from there, so the prefix is of no use
            sequence.release()
            if finished:
                self._drop(best)
            return None
        except BaseException:
            sequence.release()
            raise

    def longest_common(self, tokens: Ints, running: Sequence[Prefix]) -> int:
        """The longest `common_length` with any cached text, whether or not its sequence can be forked there."""
        return max((each.common_length(tokens) for each in (*self._finished, *running)), default=0)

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
