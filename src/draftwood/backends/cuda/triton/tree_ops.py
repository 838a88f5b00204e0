"""`TreeOps` as launches of `tree_kernels`. Sizes that they do not suit go to PyTorch."""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor

from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors
from draftwood.backends.cuda.ops import Card, FusedOps
from draftwood.backends.cuda.tree_ops import CandidateTensors, TreeOps
from draftwood.backends.cuda.triton import matmul, ranking
from draftwood.backends.cuda.triton import tree_kernels as kernels
from draftwood.backends.torch.linear import DenseLinear, LinearMethod
from draftwood.core.batch import PAGE_SIZE
from draftwood.core.buckets import power_of_two
from draftwood.core.calibrated_scores import has_ngrams
from draftwood.core.drafting import Children
from draftwood.core.plan import Beam, Candidates

_MAX_CANDIDATES = 128  # for one node's correction
_MAX_RANKED = 8192  # ranking by counting takes the square of this
_BLOCK, _OTHERS = 32, 128  # the nodes that one program ranks, and those that it compares them with at a time
_STATE_BLOCK = 512
_CODE_TILE = 8192  # numbers of a correction's table that a program reads at a time
_PLAIN_CARD = Card(ptx=False)  # what every card can do


def _launch(kernel: Any, *grid: int) -> Callable[..., None]:
    return partial(kernel[grid], enable_fp_fusion=False)  # Triton's default differs between its versions


def _same_strides(*tensors: Tensor) -> tuple[Tensor, ...]:
    """With neighbouring columns, too. They are copied only if they lack that."""
    if all(each.stride() == tensors[0].stride() and each.stride(-1) == 1 for each in tensors):
        return tensors
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in tensors)


class _CorrectionOps(FusedOps):
    def lookup(self, table: LinearMethod, ids: Tensor) -> Tensor:
        return matmul.lookup(_PLAIN_CARD, table, ids)

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        if name != "gru":
            return super().elementwise(name, *operands)
        *gates, state = operands
        output = state.new_empty(state.shape)
        size = state.shape[2]
        gates = list(_same_strides(*gates))
        _launch(kernels.gru, state.numel() // size, ceil(size / _STATE_BLOCK))(
            *gates, state.contiguous(), output, _row_stride(gates[0]), SIZE=size, BLOCK=_STATE_BLOCK
        )
        return output


class TritonTreeOps(TreeOps):
    row_ops: Any = _CorrectionOps()

    def top(self, logits: Tensor, count: int, with_entropy: bool) -> tuple[Tensor, Tensor, Any]:
        count = min(count, logits.shape[-1])
        if with_entropy or not ranking.can_rank(logits.shape[-1], count):
            return super().top(logits, count, with_entropy)
        normalizers, ids, values = ranking.ranked(_PLAIN_CARD, logits.flatten(0, -2), count)
        logprobs = (values - normalizers).nan_to_num_(-torch.inf, neginf=-torch.inf)
        return ids.view(*logits.shape[:-1], count), logprobs.view(*logits.shape[:-1], count), None

    def correct(
        self, code: Tensor, table: LinearMethod, ids: Tensor, logprobs: Tensor, top_k: int
    ) -> tuple[Tensor, Tensor]:
        batch, nodes, size = code.shape
        count = ids.shape[1]
        if count > _MAX_CANDIDATES:
            return super().correct(code, table, ids, logprobs, top_k)
        best = ids.new_empty(batch, nodes, top_k), logprobs.new_empty(batch, nodes, top_k)
        ids, logprobs = _same_strides(ids, logprobs)
        rows = table.weight if isinstance(table, DenseLinear) else self.row_ops.lookup(table, ids)
        candidates = power_of_two(count, 16)
        _launch(kernels.correct, batch, nodes)(
            *(code, rows, ids, logprobs, *best),
            *(_row_stride(code), ids.stride(0), nodes, count, top_k),
            SIZE=size,
            BLOCK=min(power_of_two(size, 64), _CODE_TILE // candidates),
            CANDIDATES=candidates,
            GATHERED=not isinstance(table, DenseLinear),
        )
        return best

    def calibrate(self, beam: Beam, children: Children, frontier: Tensor) -> tuple[Tensor, Tensor]:
        tokens, logprobs = _children(children)
        batch, nodes, top_k = tokens.shape
        inputs = vars(beam.inputs)
        unused = inputs["ratios"]  # stands for the inputs that this plan lacks
        steps, confidence = (logprobs.new_empty(tokens.shape) for _ in range(2))
        # At the root there is no level yet, and the kernel needs only pointers of the right types.
        level = beam.levels[-1][:3] if beam.levels else (tokens, tokens, frontier)
        level_size = level[0].shape[1] if beam.levels else 0
        keys, ngram_tokens = inputs.get("keys", unused), inputs.get("ngram_tokens", unused)
        ngrams = (inputs.get(f"ngram_{name}", unused) for name in ("weights", "probs", "drafted", "columns"))
        _launch(kernels.calibrate, batch, nodes)(
            *(tokens, logprobs, frontier, *level, inputs["bin_edges"], inputs["ratios"]),
            *(inputs.get("sampling", unused), keys, ngram_tokens, *ngrams, steps, confidence),
            *(*tokens.stride()[:2], frontier.stride(0), keys.shape[1], ngram_tokens.shape[1]),
            *(level_size, nodes, top_k, len(beam.levels)),
            SAMPLED="keys" in inputs,
            NGRAMS=has_ngrams(beam),
            CHILDREN=power_of_two(top_k, 16),
            LEVEL=power_of_two(level_size, 64),
            num_warps=1,
        )
        return steps, confidence

    def rank(
        self, candidates: CandidateTensors, children: Children, steps: Tensor, above: int, level: slice, depth: int
    ) -> None:
        batch, nodes, top_k = steps.shape
        if nodes * top_k > _MAX_RANKED:
            return super().rank(candidates, children, steps, above, level, depth)
        tokens, logprobs = _children(children)
        [steps] = _same_strides(steps)
        _launch(kernels.rank, batch, ceil(nodes * top_k / _BLOCK))(
            *(candidates.ints, candidates.floats, candidates.max_depths, tokens, logprobs, steps),
            *(*candidates.ints.stride()[:2], *tokens.stride()[:2], *steps.stride()[:2]),
            *(above, level.start, level.stop - level.start, nodes * top_k, top_k, depth),
            BLOCK=_BLOCK,
            OTHERS=_OTHERS,
        )
        return None

    def select(self, candidates: Candidates, sizes: Tensor | None, nodes: int) -> Tensor:
        batch, count = candidates.tokens.shape
        if count > _MAX_RANKED:
            return super().select(candidates, sizes, nodes)
        tokens, parents, depths, logprobs = _same_strides(
            candidates.tokens, candidates.parents, candidates.depths, candidates.logprobs
        )
        [scores] = _same_strides(candidates.scores.float())
        output = scores.new_empty(batch, len(candidates) * nodes + 1)
        limits = scores if sizes is None else sizes
        _launch(kernels.select, batch, ceil(count / _BLOCK))(
            *(tokens, parents, depths, scores, logprobs, limits, output),
            *(tokens.stride(0), scores.stride(0), limits.stride(0) * (len(limits) > 1), count, nodes),
            HAS_SIZES=sizes is not None,
            BLOCK=_BLOCK,
            OTHERS=_OTHERS,
        )
        return output

    def lay_out(self, trees: Tensor, rows: BatchTensors) -> None:
        batch, tree = rows.parents.shape
        nodes = trees.shape[1] // len(Candidates._fields)
        _launch(kernels.lay_out, batch)(
            trees, rows.causal, rows.tokens, rows.offsets, rows.parents, nodes, REQUESTS=batch, TREE=tree
        )

    def metadata(self, rows: BatchTensors, longest: int, spare_slot: int) -> AttentionMetadata:
        batch, tree = rows.parents.shape
        count = len(rows.tokens)
        output = rows.tokens.new_empty(4, count)
        path_depths, ancestors = rows.tokens.new_empty(2, count, tree, dtype=torch.int32)
        _launch(kernels.metadata, count)(
            *(rows.offsets, rows.starts, rows.committed, rows.causal, rows.parents, rows.pages),
            *(output, path_depths, ancestors, count, rows.pages.shape[1], spare_slot),
            SEQUENCES=batch,
            TREE=tree,
            PAGE=PAGE_SIZE,
            num_warps=1,
        )
        sequences, positions, slots, prefix_lengths = output
        return AttentionMetadata(rows, longest, sequences, positions, slots, prefix_lengths, path_depths, ancestors)

    def accept(self, metadata: AttentionMetadata, chosen: Tensor, spare_slot: int) -> Tensor:
        rows = metadata.rows
        moves = chosen.new_full((2, len(chosen)), spare_slot)
        _launch(kernels.accept, len(rows.parents))(
            *(rows.offsets, rows.tokens, rows.parents, metadata.slots, chosen.contiguous(), moves, len(chosen)),
            TREE=rows.parents.shape[1],
            num_warps=1,
        )
        return moves


def _row_stride(x: Tensor) -> int:
    """Between the rows of [requests, nodes, width], which are columns of a contiguous tensor."""
    return x.stride(1) if x.shape[1] > 1 else x.stride(0)


def _children(children: Children) -> tuple[Tensor, ...]:
    assert isinstance(children.tokens, Tensor) and isinstance(children.logprobs, Tensor)
    return _same_strides(children.tokens, children.logprobs)
