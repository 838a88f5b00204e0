"""What drafters that are networks share: a KV cache of their own, and the loop that brings it up to date."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from draftwood.backends.base import Backend, cache_pages
from draftwood.cache.kv_cache import KVCache, SequenceCache
from draftwood.core.arrays import Activations, Bools
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.core.drafting import Children, Drafter, DraftRequest, Level, Query
from draftwood.models.config import ModelConfig
from draftwood.weights.formats import INT8, WeightFormat
from draftwood.weights.hub import Checkpoint

if TYPE_CHECKING:
    from draftwood.drafters.device.beam import DeviceExecutor

_SCRATCH_TOKENS = 8192  # room for a round's draft nodes
_SHORT_BACKLOG = 24  # tokens; more than a round usually commits
_REVISABLE_TOKENS = 8  # last tokens that recurrent layers leave unabsorbed, since a drafter runs some of them again


def drafter_format(dtype: str) -> WeightFormat | None:
    """A drafter cannot change the output, so it is quantized unless the user asks for float32."""
    return None if dtype == "float32" else INT8


@dataclass
class DrafterState:
    sequence: SequenceCache
    # The target's features for the tokens that `sequence` lacks. They wait for the next `begin`, so a paused drafter
    # costs no time.
    pending: list[Activations] = field(default_factory=list)
    last_feature: Activations = None  # lets EAGLE-3 begin a second round with no new token


class DraftRound(ABC):
    """One round's drafting, with all the state that it needs."""

    @abstractmethod
    def begin(self) -> Children: ...

    @abstractmethod
    def expand(self, level: Level) -> Children: ...


class NetworkDrafter(Drafter):
    has_tokenizer = False  # whether its checkpoint has one, which may then differ from the target's
    # 1 if the last row of its prefill gives the logits of the root's children, else 0. That row is run in every round,
    # even if it is in the KV cache already.
    num_root_logits = 1

    @classmethod
    @abstractmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> Any:
        """The config for its constructor, or None for another kind of drafter. One for another target is refused."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        new_cache: Callable[[int], KVCache],
        page_bytes: int,
        target: ModelConfig,
    ) -> None:
        self.name, self.backend = checkpoint.name, backend
        self.checkpoint_folder = checkpoint.folder if checkpoint.owns_folder else None
        self.cache = new_cache(cache_pages(backend, page_bytes, target.context + _SCRATCH_TOKENS, share=0.2))
        self.kv_pages, self.grows_on_device = self.cache.pool.capacity, backend.captures_graphs

    @abstractmethod
    def prefill(self, batch: ForwardBatch, features: Activations | None) -> list[Activations]:
        """One pass that writes committed tokens to the KV cache. `features` has a row for each, if it reads any."""

    @abstractmethod
    def new_round(self, requests: Sequence[DraftRequest], query: Query) -> DraftRound: ...

    def input_tokens(self, request: DraftRequest, start: int, stop: int) -> Sequence[int]:
        """The network's input for these KV indices."""
        return request.tokens[start:stop]

    def open(self) -> DrafterState:
        return DrafterState(self.cache.new_sequence())

    def observe(self, state: DrafterState, tokens: Sequence[int], features: Activations | None) -> None:
        if features is not None:
            state.pending.append(features)

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        drafting = requests[0].scratch[self] = self.new_round(requests, query)
        return drafting.begin()

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        drafting: DraftRound = requests[0].scratch[self]
        return drafting.expand(level)

    def backlog(self, request: DraftRequest) -> int:
        return max(0, self.uncached(request) - _SHORT_BACKLOG)

    def uncached(self, request: DraftRequest) -> int:
        """How many committed tokens its KV cache lacks."""
        return self._kv_length(request) - int(request.state.sequence.length)

    def fork(self, state: DrafterState, tokens: Sequence[int]) -> DrafterState:
        length = min(state.sequence.length, len(tokens))
        forked = DrafterState(state.sequence.fork(length))
        if self.feature_layers and (state.sequence.evicted or forked.sequence.length < length):
            self.close(forked)  # the features of the missing tokens are gone
            raise NotImplementedError
        for features in state.pending:  # shared, not copied
            if length < len(tokens):
                forked.pending.append(features[: len(tokens) - length])
            length += len(features)
        return forked

    def mark_evictable(self, state: DrafterState) -> None:
        state.sequence.mark_evictable()

    def close(self, state: DrafterState) -> None:
        state.sequence.release()

    @cached_property
    def device_executor(self) -> "DeviceExecutor":
        from draftwood.drafters.device.beam import DeviceExecutor

        return DeviceExecutor(self.backend)

    def catch_up(
        self, requests: Sequence[DraftRequest], spare: int = 0, chains: Sequence[Sequence[int]] = ()
    ) -> tuple[Bools, list[Activations]]:
        """Prefill what was committed since each request was last drafted for, and reserve `spare` tokens after it.

        Returns which requests are now up to date, [requests, 1], and the outputs of the pass over their last chunks.
        That pass also takes each request's chain, a path of draft tokens below its root. The other requests get no
        draft this round.
        """
        for request in requests:  # free the last round's draft nodes
            sequence, end = request.state.sequence, self._kv_length(request)
            sequence.truncate(end)
            if sequence.recurrent:
                sequence.recurrent.revisable = _REVISABLE_TOKENS
                if sequence.recurrent.length == end > 0:  # the last token must run again, for its logits
                    sequence.truncate(end - 1)
        # In a batch, long backlogs are spread over several rounds, so that the other requests do not stall.
        # The budget grows with the batch, as a round's own time does.
        chunk = self.backend.prefill_rows
        budget = chunk * len(requests) // 2 if len(requests) > 1 else len(requests[0].tokens)
        ready, slices, slice_features = np.zeros((len(requests), 1), bool), [], []
        for index, request in enumerate(requests):
            sequence, end, chain = request.state.sequence, self._kv_length(request), chains[index] if chains else ()
            if end < self.num_root_logits or not sequence.reserve(end + spare + len(chain)):
                continue
            start, stop = min(sequence.length, end - self.num_root_logits), end
            if end - start > _SHORT_BACKLOG:
                stop = min(end, start + budget)
                budget -= stop - start
            features, ready[index] = self._take_features(request.state, stop - start), stop == end
            for first in range(start, stop, chunk):
                last = min(first + chunk, stop)
                tokens = self.input_tokens(request, first, last)
                rows = None if features is None else features[first - start : last - start]
                if last < end:
                    self.prefill(
                        ForwardBatch([SequenceSlice(sequence.pages, first, tokens, state=sequence.state)]), rows
                    )
                else:
                    count, parents = self.num_root_logits + len(chain), range(-1, len(chain) - 1)
                    slices.append(
                        SequenceSlice(sequence.pages, first, [*tokens, *chain], count, parents, state=sequence.state)
                    )
                    slice_features.append(rows)
            sequence.commit(range(stop - sequence.length), compacted=True)
        if not slices:
            return ready, []
        return ready, self.prefill(ForwardBatch(slices), self._stack(slice_features) if self.feature_layers else None)

    def _kv_length(self, request: DraftRequest) -> int:
        """The length of an up-to-date KV cache. With features it lacks the root, which the target has not run."""
        return len(request.tokens) - bool(self.feature_layers)

    def _take_features(self, state: DrafterState, count: int) -> Activations | None:
        if not (self.feature_layers and count):
            return None
        features = self._stack(state.pending or [state.last_feature])
        state.pending = [features[count:]] if count < len(features) else []
        state.last_feature = self.backend.stack([features[count - 1 : count]])  # a copy, which lets the rest be freed
        return features[:count]

    def _stack(self, parts: Sequence[Activations]) -> Activations:
        return parts[0] if len(parts) == 1 else self.backend.stack(parts)
