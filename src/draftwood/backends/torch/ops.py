"""`Ops` on PyTorch's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.base import AttentionSpec, DeltaHeads, Experts, RopeSpec, Router, SparseSpec
from draftwood.backends.torch.cache import TorchCache
from draftwood.backends.torch.linear import LinearMethod, joined
from draftwood.backends.torch.recurrent import Convolution, DeltaRule, Recurrences
from draftwood.core.arrays import Floats, Ints
from draftwood.core.batch import PAGE_SIZE, ForwardBatch, SliceMask


def _gru(*operands: Tensor) -> Tensor:
    """The next state, from the input's reset, update and candidate products, the state's three, and the state."""
    *gates, state = operands
    reset, update = (gates[0] + gates[3]).sigmoid(), (gates[1] + gates[4]).sigmoid()
    candidate = (gates[2] + reset * gates[5]).tanh()
    return candidate + update * (state - candidate)


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """gpt-oss's."""
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


# csrc/ops/elementwise.h has the same table for the native back end.
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "silu": functional.silu,
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "multiply": torch.mul,
    "sigmoid_gate": lambda gate, x: gate.sigmoid() * x,
    "tanh": torch.tanh,
    "geglu": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": _clamped_swiglu,
    "relu2": lambda x: x.relu().square(),
    "signed_sqrt": lambda x: x.abs().clamp(min=1e-6).sqrt() * x.sign(),
    "gru": _gru,
}


class RowOps:
    """The operations that need no batch."""

    def norm(self, x: Tensor, weight: Tensor, eps: float, group: int = 0) -> Tensor:
        groups: Tensor = x.unflatten(-1, (-1, group or len(weight))).float()
        normed: Tensor = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).to(x.dtype).flatten(-2)
        return self.scale(normed, weight)

    def scale(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.flatten(weight * x.unflatten(-1, (-1, len(weight))), -2).to(x.dtype)

    def gate_rows(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def scale_by_rms(self, x: Tensor, like: Tensor) -> Tensor:
        return (x * like.float().square().mean(-1, keepdim=True).sqrt()).to(x.dtype)

    def center(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True)

    def linear(self, x: Tensor, matrices: Sequence[LinearMethod]) -> list[Tensor]:
        if len(runs := joined(matrices)) > 1 or len(matrices) == 1:
            return [each.apply(x) for each in matrices]
        return list(torch.split(runs[0].apply(x), [each.outputs for each in matrices], -1))

    def linear_by_head(self, x: Tensor, matrices: Sequence[LinearMethod], kept: int) -> Tensor:
        heads = zip(x.chunk(len(matrices), -1), matrices, strict=True)
        return torch.cat([part for head, each in heads for part in (head[:, :kept], each.apply(head[:, kept:]))], -1)

    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid() if router.sigmoid else logits.float().softmax(-1)
        merit = scores if router.bias is None else scores + router.bias
        if router.top_groups < router.groups:
            groups = merit.unflatten(-1, (router.groups, -1))
            sums = groups.topk(min(2, groups.shape[-1])).values.sum(-1)
            ranks = sums.argsort(dim=-1, descending=True, stable=True).argsort(-1)
            merit = groups.where(ranks[..., None] < router.top_groups, -torch.inf).flatten(-2)
        ids = merit.argsort(dim=-1, descending=True, stable=True)[:, : router.top_k]  # the lower id wins a tie
        weights = scores.gather(-1, ids)
        return ids, weights / (weights.sum(-1, keepdim=True) if router.normalize else 1) * router.scales[ids]

    def experts(self, x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        results = x.new_empty(chosen.numel(), x.shape[1])
        order = chosen.flatten().argsort()
        used, counts = (each.tolist() for each in chosen.unique(return_counts=True))
        for expert, choices in zip(used, order.split(counts), strict=False):
            *first, down = experts.matrices[expert]
            inner = self.elementwise(experts.activation, *self.linear(x[choices // chosen.shape[1]], first))
            [results[choices]] = self.linear(inner, [down])
        return torch.sum(results.view(*chosen.shape, x.shape[1]) * weights[..., None], 1).to(x.dtype)

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        return ELEMENTWISE[name](*operands)

    def on_host(self, x: Tensor, function: Callable[[Floats], Floats], width: int) -> Tensor:
        return torch.from_numpy(function(x.float().cpu().numpy())).to(x)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        periods = x.unflatten(-1, (x.shape[-1] // sum(widths), sum(widths)))
        return [part.flatten(-2) for part in periods.split(list(widths), -1)]

    def shift_rows(self, x: Tensor, first: Tensor, block_size: int) -> Tensor:
        places = torch.arange(len(x), device=x.device)[:, None] % block_size
        return x.where(places > 0, first).roll(1, 0).where(places > 0, 0)

    def block_convolve(self, x: Tensor, dynamic_weight: Tensor, weight: Tensor, block_size: int) -> Tensor:
        kernel_size = len(weight) // x.shape[1]
        places = torch.arange(len(x), device=x.device)[:, None] % block_size
        dynamic = dynamic_weight.repeat_interleave(len(weight) // dynamic_weight.shape[1], 1)
        inputs = torch.stack([x.roll(shift, 0).where(places >= shift, 0) for shift in range(kernel_size)], 1)
        return ((weight + dynamic).view(inputs.shape) * inputs).sum(1).to(x.dtype)


@cache
def _frequencies(spec: RopeSpec, device: torch.device) -> Tensor:
    """Uploaded once and kept for good, since captured graphs point to it."""
    with torch.inference_mode(False):  # training uses it too
        return torch.tensor(spec.frequencies, dtype=torch.float32, device=device)


class Rotations:
    """RoPE at one pass's positions. All layers with the same spec share one table of cosines and sines."""

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions
        self._tables: dict[RopeSpec, Tensor] = {}

    def table(self, spec: RopeSpec) -> Tensor:
        """[rows, rotated channels] in float32: the cosines, then the sines."""
        if spec not in self._tables:
            angles = (self._positions[:, None] + spec.position_offset).float() * _frequencies(
                spec, self._positions.device
            )
            self._tables[spec] = torch.cat([angles.cos(), angles.sin()], 1) * spec.scale
            if spec.growth:
                self._tables[spec] *= 1 + spec.growth * (self._positions[:, None] // spec.growth_interval).log1p()
        return self._tables[spec]

    def __call__(self, x: Tensor, spec: RopeSpec) -> Tensor:
        return rotated(x, self.table(spec), spec.head_dim)


def rotated(x: Tensor, table: Tensor, head_dim: int) -> Tensor:
    cos, sin = table[:, None].to(x.dtype).chunk(2, -1)
    pairs = cos.shape[-1]
    first, second, rest = x.unflatten(-1, (-1, head_dim)).tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).flatten(-2)


def best_groups(index_queries: Tensor, keys: Tensor, sparse: SparseSpec) -> Tensor:
    """Which of one row's whole groups it sees, from their keys. No other row changes a shape here, nor so a bit."""
    scores = (keys.float() @ index_queries.float().view(-1, keys.shape[1]).T).relu().sum(1)
    best = scores.argsort(descending=True, stable=True)[: sparse.groups]
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, best, True)


def windowed_mask(visible: Tensor, distances: Tensor, spec: AttentionSpec) -> Tensor:
    """The mask with the spec's window and causality applied. A distance is the query's position minus the key's."""
    visible = visible & (distances.abs() < spec.window) if spec.window else visible
    return visible & (distances >= 0) if spec.causal else visible


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, spec: AttentionSpec) -> Tensor:
    """Queries and result: [rows, width]. Keys and values: [length, heads, head_dim]. `visible`: [rows, length]."""
    queries = queries.unflatten(-1, (-1, keys.shape[-1]))
    queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    if spec.sinks is not None:
        spec = replace(spec, sinks=spec.sinks[:, None])
    return weighted_values(queries, keys, values, visible, spec)[0].transpose(0, 1).flatten(1)


def weighted_values(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, spec: AttentionSpec) -> Tensor:
    """SDPA, on its shapes, with the spec's soft cap and sinks. Those are [heads, queries or 1]."""
    group = queries.shape[1] // keys.shape[1]
    if not spec.softcap and spec.sinks is None:
        return functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=spec.scale, enable_gqa=group > 1
        )
    keys, values = (each.repeat_interleave(group, 1) for each in (keys, values))
    scores = (queries @ keys.mT).float() * spec.scale
    scores = (spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores).where(visible, -torch.inf)
    totals = scores.logsumexp(-1, keepdim=True)
    totals = totals if spec.sinks is None else totals.logaddexp(spec.sinks[..., None].float())
    return (scores - totals.clamp(min=-1e30)).exp().to(values.dtype) @ values


def top_of(logits: Tensor, count: int, width: int, with_entropy: bool = True) -> tuple[Tensor, Tensor, Any]:
    """The fields of `TopLogprobs`, still on the device."""
    logprobs = logits[..., :width].log_softmax(-1, dtype=torch.float32).nan_to_num_(-torch.inf, neginf=-torch.inf)
    best = logprobs.topk(min(count, width))
    return best.indices, best.values, torch.special.entr(logprobs.exp()).sum(-1) if with_entropy else None


@dataclass(frozen=True)
class _DeviceMask:
    """A `SliceMask`, on the device."""

    rows: slice
    slots: Tensor  # [length]
    visible: Tensor  # [rows, length]
    distances: Tensor  # [rows, length], in positions


class BatchOps(RowOps):
    def __init__(self, batch: ForwardBatch, cache: TorchCache) -> None:
        self._cache, self._device = cache, cache.device
        cache.grow_to((max(max(seq.pages) for seq in batch.slices) + 1) * PAGE_SIZE - 1)
        masks = list(map(SliceMask.of, batch.slices))
        ends = list(accumulate(len(mask.tokens) for mask in masks))
        self._tokens = np.concatenate([mask.tokens for mask in masks])
        self._logits_indices = [
            row for seq, end in zip(batch.slices, ends, strict=True) for row in range(end - seq.num_logits, end)
        ]
        self._positions = self._tensor(np.concatenate([mask.row_positions for mask in masks]))
        self._masks = [self._upload(slice(*rows), mask) for rows, mask in zip(pairwise([0, *ends]), masks, strict=True)]
        self._slots = self._tensor(np.concatenate([mask.slots[mask.kv_indices] for mask in masks]))
        self.rope = Rotations(self._positions)
        if cache.states:
            plans = cache.states.plan(batch.slices)
            self._recurrences = Recurrences(plans, [0, *ends], *cache.states.tables(plans))

    def _tensor(self, values: Sequence[int] | Ints) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)

    def _upload(self, rows: slice, mask: SliceMask) -> _DeviceMask:
        distances = self._positions[rows, None] - self._tensor(mask.positions)
        return _DeviceMask(
            rows, self._tensor(mask.slots), torch.as_tensor(mask.visible, device=self._device), distances
        )

    def embed(self, table: LinearMethod) -> Tensor:
        return table.rows(self._tensor(self._tokens))

    def select(self, x: Tensor) -> Tensor:
        return x[self._tensor(self._logits_indices)]

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None:
        self._cache.write(layer, self._slots, keys, values)

    def attend(self, queries: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        outputs = []
        for mask in self._masks:
            keys, values = self._cache.read(layer, mask.slots)
            visible = windowed_mask(mask.visible, mask.distances, spec)
            outputs.append(attention(queries[mask.rows], keys, values, visible, spec))
        return torch.cat(outputs)

    def sparse_attend(
        self, queries: Tensor, index_queries: Tensor, layer: int, spec: AttentionSpec, sparse: SparseSpec
    ) -> Tensor:
        outputs, size = [], sparse.group_size
        for mask in self._masks:
            visible, index_keys = mask.visible.clone(), self._cache.read(sparse.layer, mask.slots)[0][:, 0]
            for row in (visible.sum(1) // size > sparse.groups).nonzero()[:, 0].tolist():
                seen = visible[row].nonzero()[:, 0]  # in order of position
                chosen = best_groups(index_queries[mask.rows][row], index_keys[seen[size - 1 :: size]], sparse)
                visible[row, seen[: len(chosen) * size]] = chosen.repeat_interleave(size)
            keys, values = self._cache.read(layer, mask.slots)
            outputs.append(attention(queries[mask.rows], keys, values, visible, spec))
        return torch.cat(outputs)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self._recurrences.run(Convolution(x, weight, bias)).to(x.dtype)

    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        decay_inputs: Tensor,
        beta_inputs: Tensor | None,
        heads: DeltaHeads,
    ) -> Tensor:
        layer = DeltaRule(queries, keys, values, decay_inputs, beta_inputs, heads)
        return self._recurrences.run(layer).to(values.dtype)

    def state_space(
        self, queries: Tensor, keys: Tensor, values: Tensor, decay_inputs: Tensor, heads: DeltaHeads
    ) -> Tensor:
        return self.delta_rule(queries, keys, values, decay_inputs, None, heads)
