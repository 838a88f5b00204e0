"""How each kind of drafter expands one level of a `DeviceBeam`, using only tensors that stay on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.layout import BatchTensors
from draftwood.backends.cuda.ops import FusedOps
from draftwood.backends.torch.ops import top_of
from draftwood.cache.kv_cache import KVCache, SequenceCache
from draftwood.core.arrays import Ints
from draftwood.core.beam import Beam, GrownLevels
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import DraftRequest, Query
from draftwood.drafters.device.beam import DeviceBeam, DeviceChildren
from draftwood.models.draft.block_config import BlockConfig
from draftwood.models.draft.corrections import Correction

_MAX_LOGITS = 2**26  # in one level; above this, trees grow on the host, which needs far less memory


def _gather_parents(rows: Tensor, parents: Tensor) -> Tensor:
    """Each node's parent's row: from [requests, parent nodes, width] to [requests, nodes, width]."""
    return rows.gather(1, parents[:, :, None].expand(-1, -1, rows.shape[2]))


class BlockGrower:
    """For block drafters, whose one forward pass comes before the search."""

    def __init__(
        self, search: DeviceBeam, config: BlockConfig, correction: Correction | None, target_ids: Ints
    ) -> None:
        self.search, self.config, self.correction = search, config, correction
        reduced = config.draft_vocab_size < config.backbone.vocab_size
        self.target_ids = torch.as_tensor(target_ids, device=search.backend.device) if reduced else None

    def grow(
        self,
        requests: Sequence[DraftRequest],
        query: Query,
        beam: Beam,
        run_block: Callable[[], Sequence[Tensor] | None],
    ) -> GrownLevels | None:
        """`run_block` gives the block's logits and hidden states, or None if a request is not ready."""
        config = self.config
        corrects_all = self.correction and query.corrected and not config.candidates(query.candidates, 1)
        too_large = corrects_all and len(requests) * beam.width * config.draft_vocab_size > _MAX_LOGITS
        if too_large or (outputs := run_block()) is None:
            return None
        inputs = [(each, power_of_two(len(requests)) * config.depth) for each in outputs]
        return self.search.grow((self.search, query), requests, beam, partial(_BlockSteps, self, query), inputs)


class _BlockSteps:
    def __init__(self, grower: BlockGrower, query: Query, logits: Tensor, hidden: Tensor) -> None:
        config, correction = grower.config, grower.correction if query.corrected else None
        self._config, self._query, self._correction, self._target_ids = config, query, correction, grower.target_ids
        self._logits, self._hidden = (each.unflatten(0, (-1, config.depth)) for each in (logits, hidden))
        candidates = config.candidates(query.candidates, 1) if correction else 0
        self._base = top_of(self._logits, max(query.top_k, candidates), config.draft_vocab_size)
        self._states = hidden.new_zeros(len(self._hidden), 1, correction.input_widths[2] if correction else 0)

    def __call__(self, depth: int, tokens: Tensor, parents: Tensor) -> DeviceChildren:
        config, query, correction = self._config, self._query, self._correction
        base_ids, base_logprobs, entropy = (each[:, depth, None] for each in self._base)
        hidden = self._hidden[:, depth, None]
        ids, logprobs = base_ids[:, :, : query.top_k], base_logprobs[:, :, : query.top_k]
        if correction:
            ops, embedded = FusedOps(), correction.embedding.weight[tokens]
            rows, states = hidden.expand(-1, tokens.shape[1], -1), _gather_parents(self._states, parents)
            code, self._states = correction.step(ops, embedded, rows, states)  # type: ignore[arg-type]
            if depth < config.uncorrected_depths:
                pass
            elif count := config.candidates(query.candidates, depth):
                listed = base_ids[:, :, :count]
                shifts = code.float() @ correction.table.weight[listed[:, 0]].float().mT
                corrected = (base_logprobs[:, :, :count] + shifts).log_softmax(2)
                logprobs, ranks = corrected.nan_to_num(-torch.inf, neginf=-torch.inf).topk(min(query.top_k, count))
                ids = listed.expand(-1, tokens.shape[1], -1).gather(2, ranks)
            else:
                [logits] = correction.apply(ops, self._logits[:, depth, None], code)  # type: ignore[arg-type]
                ids, logprobs, _ = top_of(logits, query.top_k, config.draft_vocab_size)
        ids = ids if self._target_ids is None else self._target_ids[ids]
        return DeviceChildren(ids, logprobs, entropy, hidden if query.hidden else hidden[:, :, :0])


class AutoregressiveGrower:
    """For EAGLE-3 and small language models, which run one forward pass for each level."""

    def __init__(
        self,
        search: DeviceBeam,
        cache: KVCache,
        network: Callable[[Any, Tensor], Sequence[Tensor]],
        width: int,
        target_ids: Ints | None,
    ) -> None:
        """`network` gives logits and hidden states from the parents' hidden states. Only `width` logits count."""
        self.search, self.cache, self.network, self.width = search, cast(CudaCache, cache), network, width
        self.target_ids = None if target_ids is None else torch.as_tensor(target_ids, device=search.backend.device)

    def grow(
        self, requests: Sequence[DraftRequest], query: Query, beam: Beam, logits: Tensor, hidden: Tensor
    ) -> GrownLevels | None:
        """`logits` and `hidden` are those of the roots' pass."""
        backend, batch = self.search.backend, power_of_two(len(requests))
        sequences: list[SequenceCache] = [request.state.sequence for request in requests]
        frontiers = beam.frontiers(min(query.top_k, self.width))
        if batch * max(frontiers) * self.width > _MAX_LOGITS:
            return None
        if not all(each.reserve(each.length + sum(frontiers[1:])) for each in sequences):
            return None
        pages = power_of_two(max(len(each.pages) for each in sequences), backend.attention.min_pages)
        table = np.zeros((len(requests), 2 + pages), np.int64)
        for row, sequence in zip(table, sequences, strict=True):
            row[: 2 + len(sequence.pages)] = 1, sequence.length, *sequence.pages
        inputs = [(each, batch) for each in (backend.upload(table)[0], logits, hidden)]
        tree = power_of_two(sum(frontiers[1:]))
        return self.search.grow(
            (self.cache.key, query), requests, beam, lambda *rest: _PassSteps(self, query, tree, *rest), inputs
        )


class _PassSteps:
    def __init__(
        self, grower: AutoregressiveGrower, query: Query, tree: int, table: Tensor, logits: Tensor, hidden: Tensor
    ) -> None:
        self._grower, self._query = grower, query
        self._real, self._cached, self._pages = (each.contiguous() for each in (table[:, 0], table[:, 1], table[:, 2:]))
        self._logits, self._hidden = logits[:, None], hidden[:, None]
        self._parents = table.new_full((len(table), tree), -1)
        self._above = self._first = 0  # where the last level and the next one start among the tree's nodes

    def __call__(self, depth: int, tokens: Tensor, parents: Tensor) -> DeviceChildren:
        grower = self._grower
        if depth:
            self._pass(tokens, parents, depth)
        ids, logprobs, entropy = top_of(self._logits, self._query.top_k, grower.width)
        ids = ids if grower.target_ids is None else grower.target_ids[ids]
        return DeviceChildren(ids, logprobs, entropy, self._hidden if self._query.hidden else self._hidden[:, :, :0])

    def _pass(self, tokens: Tensor, parents: Tensor, depth: int) -> None:
        grower, width, first = self._grower, tokens.shape[1], self._first
        if depth > 1:
            self._parents[:, first : first + width] = self._above + parents
        offsets = torch.cat([self._real.new_zeros(1), self._real.cumsum(0) * width])
        every = torch.arange(tokens.numel(), device=tokens.device)
        rows = BatchTensors(
            tokens.flatten(), every, offsets, self._cached + first, self._cached, self._real, self._parents, self._pages
        )
        ops = grower.search.backend.ops(rows, width, grower.cache)
        outputs = grower.network(ops, _gather_parents(self._hidden, parents).flatten(0, 1))
        self._logits, self._hidden = (each.unflatten(0, tokens.shape) for each in outputs)
        self._above, self._first = first, first + width
