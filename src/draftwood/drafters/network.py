"""What drafters that are networks share: loading, a KV cache of their own, and bringing that cache up to date."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from draftwood.backends.base import cache_pages
from draftwood.cache.kv_cache import KVCache, SequenceCache
from draftwood.cache.specs import CacheSpec
from draftwood.core.arrays import Activations, Bools, Ints
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.drafters.base import DraftRequest
from draftwood.drafters.draft_round import RoundDrafter
from draftwood.models.config import ModelConfig
from draftwood.models.language_model import LanguageModel
from draftwood.models.loader import BackendLoader, require_memory
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import INT8, WeightFormat
from draftwood.weights.source import Shapes, WeightSource

_SCRATCH_TOKENS = 8192  # room for a round's draft nodes
_SHORT_BACKLOG = 24  # tokens; more than a round usually commits
_REVISABLE_TOKENS = 8  # last tokens that recurrent layers leave unabsorbed, since a drafter runs some of them again


class CheckpointDrafter(RoundDrafter):
    """A network that is loaded from files."""

    has_tokenizer = False  # whether its checkpoint has one, which may then differ from the target's
    draft_vocab_size: int  # only this many of its logits count
    target_ids: Ints | None = None  # the target's id for each of those, if it differs
    _identity: object

    @classmethod
    @abstractmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> Any:
        """The config for its constructor, or None for another kind of drafter. One for another target is refused."""

    def __init__(self, checkpoint: Checkpoint, config: Any, target: LanguageModel, dtype: str) -> None:
        self.name = checkpoint.name
        self.checkpoint_folder = checkpoint.folder if checkpoint.owns_folder else None
        self.backend = target.backend
        # A drafter cannot change the output, so it is quantized unless the user asks for float32. In CUDA graphs it
        # stays as it is stored, since a correction's products there are PyTorch's, which take plain floats.
        self._quantized = None if dtype == "float32" or self.backend.captures_graphs else INT8

    def identity(self) -> object:
        return self._identity

    def _loader(self, weights: WeightSource, shapes: Shapes, stored: str) -> tuple[BackendLoader, WeightFormat]:
        """The loader, and the format that it gives matrices. Tensors of these shapes must fit in the free memory."""
        format = self.backend.weight_format(stored, self._quantized)
        require_memory(self.name, shapes, format, self.backend)
        return BackendLoader(weights, self.backend, self._quantized), format


@dataclass
class DrafterState:
    sequence: SequenceCache
    # The target's features for the tokens that `sequence` lacks. They wait for the next `begin`, so a paused drafter
    # costs no time.
    pending: list[Activations] = field(default_factory=list)
    prefilled: int = 0  # committed tokens that the last `catch_up` ran
    last_feature: Activations = None  # lets EAGLE-3 begin a second round with no new token


class NetworkDrafter(CheckpointDrafter):
    """One with a KV cache of its own, which its constructor allocates once the weights have taken their memory."""

    # 1 if the last row of its prefill gives the logits of the root's children, else 0. That row is run in every round,
    # even if it is in the KV cache already.
    num_root_logits = 1

    def _allocate_cache(self, new_cache: Callable[[int], KVCache], page_bytes: int, context: int) -> None:
        tokens = context + _SCRATCH_TOKENS
        self.cache = new_cache(cache_pages(self.backend, page_bytes, tokens, 0.2, self.backend.headroom))
        self.kv_pages = self.cache.pool.capacity

    def _allocate_cache_of(self, specs: Sequence[CacheSpec], context: int) -> None:
        self._allocate_cache(partial(self.backend.cache, specs), self.backend.page_bytes(specs), context)

    @abstractmethod
    def prefill(self, batch: ForwardBatch, features: Activations | None) -> list[Activations]:
        """One pass that writes committed tokens to the KV cache. `features` has a row for each, if it reads any."""

    def input_tokens(self, request: DraftRequest, start: int, stop: int) -> Sequence[int]:
        """The network's input for these KV indices. The features of position t go with the token at t + 1."""
        shift = 1 if self.feature_layers else 0
        return request.tokens[start + shift : stop + shift]

    def open(self) -> DrafterState:
        return DrafterState(self.cache.new_sequence())

    def observe(self, state: DrafterState, tokens: Sequence[int], features: Activations | None) -> None:
        if features is not None:
            state.pending.append(features)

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

    def catch_up(
        self, requests: Sequence[DraftRequest], spare: int = 0, chains: Sequence[Sequence[int]] = ()
    ) -> tuple[Bools, list[Activations]]:
        """Prefill what was committed since each request was last drafted for, and reserve `spare` tokens after it.

        Returns which requests are now up to date, [requests, 1], and the outputs of the pass over their last chunks.
        That pass also takes each request's chain, a path of draft tokens below its root. The other requests get no
        draft this round.
        """
        for request in requests:
            self._drop_draft_nodes(request)
        # In a batch, long backlogs are spread over several rounds, so that the other requests do not stall.
        # The budget grows with the batch, as a round's own time does.
        chunk = self.backend.prefill_rows
        budget = chunk * len(requests) // 2 if len(requests) > 1 else len(requests[0].tokens)
        ready = np.zeros((len(requests), 1), bool)
        slices, slice_features = [], []
        for index, request in enumerate(requests):
            sequence = request.state.sequence
            end = self._kv_length(request)
            chain = chains[index] if chains else ()
            if end < self.num_root_logits or not sequence.reserve(end + spare + len(chain)):
                continue
            start, stop = min(sequence.length, end - self.num_root_logits), end
            if end - start > _SHORT_BACKLOG:
                stop = min(end, start + budget)
                budget -= stop - start
            ready[index] = stop == end
            request.state.prefilled = stop - start
            features = self._take_features(request.state, stop - start)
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

    def _drop_draft_nodes(self, request: DraftRequest) -> None:
        """Free what the last round wrote after the committed tokens."""
        sequence = request.state.sequence
        end = self._kv_length(request)
        sequence.truncate(end)
        if sequence.recurrent:
            sequence.recurrent.revisable = _REVISABLE_TOKENS
            if sequence.recurrent.length == end > 0:  # the last token must run again, for its logits
                sequence.truncate(end - 1)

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
