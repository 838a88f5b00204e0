"""Each kind of drafter's step in a `DeviceBeam`: its own networks, with tensors in the place of the host's lists."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.base import Cache
from draftwood.backends.pytorch import top_of
from draftwood.backends.static.layout import Rows
from draftwood.backends.static.ops import FusedOps
from draftwood.backends.static.pool import StaticCache
from draftwood.core.beam import Beam, Grown
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import DraftRequest, Query
from draftwood.drafters.device_beam import DeviceBeam, Step
from draftwood.models.corrections import Correction
from draftwood.models.draft_config import BlockConfig

MOST_LOGITS = 2**26  # in one level; beyond it, a search that expands only what it needs saves much memory


def _parents_rows(rows: Tensor, parents: Tensor) -> Tensor:
    """From [requests, nodes above, width] to [requests, nodes, width]."""
    return rows.gather(1, parents[:, :, None].expand(-1, -1, rows.shape[2]))


class BlockSteps:
    def __init__(
        self, config: BlockConfig, correction: Correction | None, query: Query, logits: Tensor, hidden: Tensor
    ) -> None:
        self._config, self._query, self._correction = config, query, correction if query.corrected else None
        self._logits, self._hidden = (each.unflatten(0, (-1, config.depth)) for each in (logits, hidden))
        count = max(query.top_k, query.candidates * bool(self._correction))
        self._base = top_of(self._logits, count, config.backbone.vocab_size)
        self._states = hidden.new_zeros(len(self._hidden), 1, correction.input_widths[2] if correction else 0)

    def __call__(self, depth: int, tokens: Tensor, parents: Tensor) -> Step:
        query, correction, vocabulary = self._query, self._correction, self._config.backbone.vocab_size
        ids, logprobs, entropy = (each[:, depth, None] for each in self._base)
        hidden = self._hidden[:, depth, None]
        best = ids[:, :, : query.top_k], logprobs[:, :, : query.top_k]
        if correction:
            ops, embedded = FusedOps(), correction.embedding.weight[tokens]
            rows, states = hidden.expand(-1, tokens.shape[1], -1), _parents_rows(self._states, parents)
            code, self._states = correction.step(ops, embedded, rows, states)  # type: ignore[arg-type]
            if depth < self._config.uncorrected_depths:
                pass
            elif depth and 0 < query.candidates < vocabulary:
                listed = ids[:, :, : query.candidates]
                shifts = code.float() @ correction.table.weight[listed[:, 0]].float().mT
                corrected = (
                    (logprobs[:, :, : query.candidates] + shifts)
                    .log_softmax(2)
                    .nan_to_num(-torch.inf, neginf=-torch.inf)
                )
                values, ranks = corrected.topk(min(query.top_k, query.candidates))
                best = listed.expand(-1, tokens.shape[1], -1).gather(2, ranks), values
            else:
                [logits] = correction.apply(ops, self._logits[:, depth, None], code)  # type: ignore[arg-type]
                best = top_of(logits, query.top_k, vocabulary)[:2]
        return Step(*best, entropy, hidden if query.hidden else hidden[:, :, :0])


class PassGrower:
    """For EAGLE-3 and small language models, which take a masked pass for each level."""

    def __init__(
        self,
        search: DeviceBeam,
        cache: Cache,
        network: Callable[[Any, Tensor], Sequence[Tensor]],
        width: int,
        target_ids: Tensor | None = None,
    ) -> None:
        """`network` gives logits and hidden rows from the parents' hidden rows. Only `width` of the logits count."""
        assert isinstance(cache, StaticCache)
        self.search, self.cache, self.network, self.width, self.target_ids = search, cache, network, width, target_ids

    def grow(
        self, requests: Sequence[DraftRequest], query: Query, beam: Beam, logits: Tensor, hidden: Tensor
    ) -> Grown | None:
        """`logits` and `hidden` are those of the roots' pass."""
        backend, pool, batch = self.search.backend, self.cache.pool, power_of_two(len(requests))
        frontiers = beam.frontiers(min(query.top_k, self.width))
        if batch * max(frontiers) * self.width > MOST_LOGITS:
            return None
        if not all(pool.try_resize(each.state.pages, each.state.cached + sum(frontiers[1:])) for each in requests):
            return None
        pages = power_of_two(max(len(each.state.pages) for each in requests), backend.attention.least_pages)
        table = np.zeros((len(requests), 2 + pages), np.int64)
        for row, request in zip(table, requests, strict=True):
            row[: 2 + len(request.state.pages)] = 1, request.state.cached, *request.state.pages
        inputs = [(each, batch) for each in (backend.upload(table)[0], logits, hidden)]
        tree = power_of_two(sum(frontiers[1:]))
        return self.search.grow(
            (self.cache.key, query), requests, beam, lambda *rest: _PassSteps(self, query, tree, *rest), inputs
        )


class _PassSteps:
    def __init__(
        self, grower: PassGrower, query: Query, tree: int, table: Tensor, logits: Tensor, hidden: Tensor
    ) -> None:
        self._grower, self._query = grower, query
        self._real, self._cached, self._pages = (each.contiguous() for each in (table[:, 0], table[:, 1], table[:, 2:]))
        self._logits, self._hidden = logits[:, None], hidden[:, None]
        self._parents = table.new_full((len(table), tree), -1)
        self._above = self._first = 0  # where the last level and the next one start among the tree's cells

    def __call__(self, depth: int, tokens: Tensor, parents: Tensor) -> Step:
        grower = self._grower
        if depth:
            self._pass(tokens, parents, depth)
        ids, logprobs, entropy = top_of(self._logits, self._query.top_k, grower.width)
        ids = ids if grower.target_ids is None else grower.target_ids[ids]
        return Step(ids, logprobs, entropy, self._hidden if self._query.hidden else self._hidden[:, :, :0])

    def _pass(self, tokens: Tensor, parents: Tensor, depth: int) -> None:
        grower, width, first = self._grower, tokens.shape[1], self._first
        if depth > 1:
            self._parents[:, first : first + width] = self._above + parents
        offsets = torch.cat([self._real.new_zeros(1), self._real.cumsum(0) * width])
        every = torch.arange(tokens.numel(), device=tokens.device)
        rows = Rows(
            tokens.flatten(), every, offsets, self._cached + first, self._cached, self._real, self._parents, self._pages
        )
        ops = grower.search.backend.ops(rows, width, grower.cache)
        outputs = grower.network(ops, _parents_rows(self._hidden, parents).flatten(0, 1))
        self._logits, self._hidden = (each.unflatten(0, tokens.shape) for each in outputs)
        self._above, self._first = first, first + width
