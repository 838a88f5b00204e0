"""How each kind of drafter expands one level of a `DeviceBeam`, using only tensors that stay on the device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.layout import BatchTensors
from draftwood.backends.cuda.ops import FusedOps
from draftwood.backends.cuda.tree_ops import TreeOps, gather_parents
from draftwood.backends.torch.ops import top_of
from draftwood.cache.kv_cache import KVCache, SequenceCache
from draftwood.core.arrays import Array, Ints
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import Children, Query, Round
from draftwood.core.plan import DeviceTrees, Plan
from draftwood.drafters.device.beam import DeviceExecutor
from draftwood.models.draft.block_config import BlockConfig
from draftwood.models.draft.corrections import Correction, GruCorrection

_MAX_LOGITS = 2**26  # in one level; above this, trees grow on the host, which needs far less memory


def _best(logits: Tensor, count: int, width: int, query: Query) -> tuple[Array, Array, Array | None]:
    """`top_of`, with the entropy only for the learned scorers that read it."""
    if query.hidden:
        return top_of(logits, count, width)
    logprobs = logits[..., :width].log_softmax(-1, dtype=torch.float32).nan_to_num_(-torch.inf, neginf=-torch.inf)
    return *reversed(logprobs.topk(min(count, width))), None  # type: ignore[return-value]


class BlockGrower:
    """For block drafters, whose one forward pass comes before the search."""

    def __init__(
        self, executor: DeviceExecutor, config: BlockConfig, correction: Correction | None, target_ids: Ints
    ) -> None:
        self.executor, self.config, self.correction = executor, config, correction
        reduced = config.draft_vocab_size < config.backbone.vocab_size
        self.target_ids: Array = torch.as_tensor(target_ids, device=executor.backend.device) if reduced else None
        self.new_codes: Callable[..., _Codes] = partial(_Codes, cast(Correction, correction))
        if isinstance(correction, GruCorrection):
            hidden, state = correction.down.weight.split(correction.input_widths[1:], 1)
            from_state = torch.cat([*(each.weight for each in correction.from_state), state])
            from_token = torch.cat([each.weight for each in correction.from_token]) * config.backbone.embedding_scale
            self.new_codes = partial(_GruCodes, correction, from_token, from_state, hidden.contiguous())

    def grow(self, round: Round, plan: Plan, run_block: Callable[[], Sequence[Tensor] | None]) -> DeviceTrees | None:
        """`run_block` gives the block's logits and hidden states, or None if a request is not ready."""
        config, query = self.config, plan.query
        corrects_all = self.correction and query.corrected and not config.candidates(query.candidates, 1)
        logits = round.batch * max(plan.frontiers(query.top_k)) * config.draft_vocab_size
        if (corrects_all and logits > _MAX_LOGITS) or (outputs := run_block()) is None:
            return None
        return self.executor.run(self.executor, round, plan, partial(_BlockSteps, self, query), outputs, {})


class _Codes:
    """Each node's code, as `TreeOps.code` takes it, for a correction with no state."""

    def __init__(self, correction: Correction, ops: TreeOps, hidden: Tensor) -> None:
        self._correction, self._ops, self._hidden = correction, ops, hidden

    def __call__(self, depth: int, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor | None]:
        embedded = self._correction.embedding.weight[tokens]
        return self._correction.step(cast(Any, FusedOps()), embedded, self._hidden[:, depth, None], None)[0], None


class _GruCodes(_Codes):
    """`GruCorrection.step`, with all products of one input made by one matmul."""

    def __init__(
        self,
        correction: Correction,
        from_token: Tensor,
        from_state: Tensor,
        from_hidden: Tensor,
        ops: TreeOps,
        hidden: Tensor,
    ) -> None:
        super().__init__(correction, ops, hidden)
        self._from_token, self._from_state = from_token, from_state
        self._offsets = functional.linear(hidden, from_hidden)
        self._states, self._gates = (
            hidden.new_zeros(len(hidden), 1, size) for size in (from_state.shape[1], len(from_token))
        )

    def __call__(self, depth: int, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor | None]:
        gates = functional.linear(self._correction.embedding.weight[tokens], self._from_token)
        self._states = self._ops.gru(gates, self._gates, self._states, parents)
        products = functional.linear(self._states, self._from_state)
        self._gates = products[:, :, : gates.shape[2]]
        return products[:, :, gates.shape[2] :], self._offsets[:, depth]


class _BlockSteps:
    def __init__(self, grower: BlockGrower, query: Query, _: object, logits: Tensor, hidden: Tensor) -> None:
        config, correction = grower.config, grower.correction if query.corrected else None
        self._config, self._query, self._correction, self._target_ids = config, query, correction, grower.target_ids
        self._logits, self._hidden = (each.unflatten(0, (-1, config.depth)) for each in (logits, hidden))
        candidates, self._ops = config.candidates(query.candidates, 1), grower.executor.backend.tree_ops
        self._base = _best(
            self._logits, max(query.top_k, candidates if correction else 0), config.draft_vocab_size, query
        )
        if correction:
            self._codes = grower.new_codes(self._ops, self._hidden)

    def __call__(self, depth: int, tokens: Tensor, parents: Tensor) -> Children:
        config, query, (base_ids, base_logprobs, entropy) = self._config, self._query, self._base
        ids: Array = base_ids[:, depth, None, : query.top_k]
        logprobs: Array = base_logprobs[:, depth, None, : query.top_k]
        if self._correction:
            code, table = self._codes(depth, tokens, parents), self._correction.table.weight
            if depth < config.uncorrected_depths:
                pass
            elif count := config.candidates(query.candidates, depth):
                candidates = base_ids[:, depth, :count], base_logprobs[:, depth, :count]
                ids, logprobs = self._ops.correct(*code, table, *candidates, min(query.top_k, count))
            else:
                logits = self._logits[:, depth, None] + functional.linear(self._ops.code(*code), table)
                ids, logprobs, _ = _best(logits, query.top_k, config.draft_vocab_size, query)
        ids = ids if self._target_ids is None else self._target_ids[ids]
        if entropy is None:
            return Children(ids, logprobs)
        return Children(ids, logprobs, entropy=entropy[:, depth, None], hidden=cast(Any, self._hidden[:, depth, None]))


class AutoregressiveGrower:
    """For EAGLE-3 and small language models, which run one forward pass for each level."""

    def __init__(
        self,
        executor: DeviceExecutor,
        cache: KVCache,
        network: Callable[[Any, Tensor], Sequence[Tensor]],
        width: int,
        target_ids: Ints | None,
    ) -> None:
        """`network` gives logits and hidden states from the parents' hidden states. Only `width` logits count."""
        self.executor, self.cache, self.network, self.width = executor, cast(CudaCache, cache), network, width
        self.target_ids: Array = (
            None if target_ids is None else torch.as_tensor(target_ids, device=executor.backend.device)
        )

    def grow(self, round: Round, plan: Plan, logits: Tensor, hidden: Tensor) -> DeviceTrees | None:
        """`logits` and `hidden` are those of the roots' pass."""
        sequences: list[SequenceCache] = [request.state.sequence for request in round.requests]
        frontiers = plan.frontiers(min(plan.query.top_k, self.width))
        if power_of_two(round.batch) * max(frontiers) * self.width > _MAX_LOGITS:
            return None
        if not all(each.reserve(each.length + sum(frontiers[1:])) for each in sequences):
            return None
        width = power_of_two(max(len(each.pages) for each in sequences), self.executor.backend.attention.min_pages)
        pages = np.zeros((round.batch, width), np.int64)
        cached = np.array([each.length for each in sequences])
        for row, sequence in zip(pages, sequences, strict=True):
            row[: len(sequence.pages)] = sequence.pages
        start = partial(_PassSteps, self, plan.query, power_of_two(sum(frontiers[1:])))
        arrays = {"pages": pages, "cached": cached, "real": np.ones_like(cached)}
        return self.executor.run(self.cache.key, round, plan, start, [logits, hidden], arrays)


class _PassSteps:
    def __init__(
        self,
        grower: AutoregressiveGrower,
        query: Query,
        tree: int,
        inputs: Mapping[str, Tensor],
        logits: Tensor,
        hidden: Tensor,
    ) -> None:
        self._grower, self._query, self._logits, self._hidden = grower, query, logits[:, None], hidden[:, None]
        self._real, self._cached, self._pages = inputs["real"], inputs["cached"], inputs["pages"]
        self._real_before = functional.pad(self._real.cumsum(0), (1, 0))
        self._parents = self._real.new_full((len(logits), tree), -1)
        self._above = self._first = 0  # where the last level and the next one start among the tree's nodes

    def __call__(self, depth: int, tokens: Tensor, parents: Tensor) -> Children:
        grower = self._grower
        if depth:
            self._pass(tokens, parents, depth)
        ids, logprobs, entropy = _best(self._logits, self._query.top_k, grower.width, self._query)
        ids = ids if grower.target_ids is None else grower.target_ids[ids]
        return Children(ids, logprobs, entropy=entropy, hidden=cast(Any, self._hidden) if self._query.hidden else None)

    def _pass(self, tokens: Tensor, parents: Tensor, depth: int) -> None:
        grower, width, first = self._grower, tokens.shape[1], self._first
        if depth > 1:
            self._parents[:, first : first + width] = self._above + parents
        every, offsets = torch.arange(tokens.numel(), device=tokens.device), self._real_before * width
        rows = BatchTensors(
            tokens.flatten(), every, offsets, self._cached + first, self._cached, self._real, self._parents, self._pages
        )
        backend = grower.executor.backend
        ops = backend.ops(backend.tree_ops.metadata(rows, width, grower.cache.spare_slot), grower.cache)
        outputs = grower.network(ops, gather_parents(self._hidden, parents).flatten(0, 1))
        self._logits, self._hidden = (each.unflatten(0, tokens.shape) for each in outputs)
        self._above, self._first = first, first + width
