"""Launching the kernels of `tree_kernels`. Sizes that they do not suit go to PyTorch."""

import torch
from torch import Tensor

from draftwood.backends.cuda import tree_kernels as kernels
from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors
from draftwood.backends.cuda.tree_ops import PoolTensors, TreeOps
from draftwood.core.batch import PAGE_SIZE
from draftwood.core.buckets import power_of_two
from draftwood.core.calibrated_scores import has_ngrams
from draftwood.core.drafting import Children
from draftwood.core.plan import Beam, Pool

_MAX_CANDIDATES = 128  # for one node's correction
_MAX_RANKED = 8192  # ranking by counting takes the square of this
_BLOCKS = {"BLOCK": 32, "OTHERS": 128}
_STATE_BLOCK, _CODE_BLOCK = 512, 64


def _programs(count: int, block: int = _BLOCKS["BLOCK"]) -> int:
    return -(-count // block)


def _same_strides(*tensors: Tensor) -> tuple[Tensor, ...]:
    """With neighbouring columns, too. They are copied only if they lack that."""
    if all(each.stride() == tensors[0].stride() and each.stride(-1) == 1 for each in tensors):
        return tensors
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in tensors)


class TritonTreeOps(TreeOps):
    def gru(self, token_gates: Tensor, state_gates: Tensor, states: Tensor, parents: Tensor) -> Tensor:
        (batch, nodes), (_, above, size) = parents.shape, states.shape
        output = states.new_empty(batch, nodes, size)
        kernels.gru[batch, nodes, _programs(size, _STATE_BLOCK)](
            *(token_gates, state_gates, states, parents, output, _row_stride(state_gates), parents.stride(0)),
            *(nodes, above),
            SIZE=size,
            BLOCK=_STATE_BLOCK,
        )
        return output

    def correct(
        self, code: Tensor, offset: Tensor | None, table: Tensor, ids: Tensor, logprobs: Tensor, top_k: int
    ) -> tuple[Tensor, Tensor]:
        (batch, nodes, size), count = code.shape, ids.shape[1]
        if count > _MAX_CANDIDATES:
            return super().correct(code, offset, table, ids, logprobs, top_k)
        best = ids.new_empty(batch, nodes, top_k), logprobs.new_empty(batch, nodes, top_k)
        ids, logprobs, offsets = *_same_strides(ids, logprobs), code if offset is None else offset
        kernels.correct[batch, nodes](
            *(code, offsets, table, ids, logprobs, *best),
            *(_row_stride(code), offsets.stride(0), ids.stride(0), nodes, count, top_k),
            HAS_OFFSET=offset is not None,
            SIZE=size,
            BLOCK=_CODE_BLOCK,
            CANDIDATES=power_of_two(count, 16),
        )
        return best

    def calibrate(self, beam: Beam, children: Children, frontier: Tensor) -> tuple[Tensor, Tensor]:
        inputs, (tokens, logprobs) = vars(beam.inputs), _children(children)
        (batch, nodes, top_k), unused = tokens.shape, inputs["ratios"]
        steps, confidence = (logprobs.new_empty(tokens.shape) for _ in range(2))
        # At the root there is no level yet, and the kernel needs only pointers of the right types.
        level = beam.levels[-1][:3] if beam.levels else (tokens, tokens, frontier)
        level_size = level[0].shape[1] if beam.levels else 0
        keys, ngram_tokens = inputs.get("keys", unused), inputs.get("ngram_tokens", unused)
        ngrams = (inputs.get(f"ngram_{name}", unused) for name in ("weights", "probs", "drafted", "columns"))
        kernels.calibrate[batch, nodes](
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

    def rank(self, pool: PoolTensors, children: Children, steps: Tensor, above: int, level: slice, depth: int) -> None:
        batch, nodes, top_k = steps.shape
        if nodes * top_k > _MAX_RANKED:
            return super().rank(pool, children, steps, above, level, depth)
        (tokens, logprobs), [steps] = _children(children), _same_strides(steps)
        kernels.rank[batch, _programs(nodes * top_k)](
            *(*pool, tokens, logprobs, steps, *pool.ints.stride()[:2], *tokens.stride()[:2], *steps.stride()[:2]),
            *(above, level.start, level.stop - level.start, nodes * top_k, top_k, depth),
            **_BLOCKS,
        )
        return None

    def select(self, pool: Pool, sizes: Tensor | None, nodes: int) -> Tensor:
        batch, count = pool.tokens.shape
        if count > _MAX_RANKED:
            return super().select(pool, sizes, nodes)
        tokens, parents, depths, logprobs = _same_strides(pool.tokens, pool.parents, pool.depths, pool.logprobs)
        [scores] = _same_strides(pool.scores.float())
        output = scores.new_empty(batch, len(pool) * nodes + 1)
        limits = scores if sizes is None else sizes
        kernels.select[batch, _programs(count)](
            *(tokens, parents, depths, scores, logprobs, limits, output),
            *(tokens.stride(0), scores.stride(0), limits.stride(0) * (len(limits) > 1), count, nodes),
            HAS_SIZES=sizes is not None,
            **_BLOCKS,
        )
        return output

    def lay_out(self, trees: Tensor, rows: BatchTensors) -> None:
        (batch, tree), nodes = rows.parents.shape, trees.shape[1] // len(Pool._fields)
        kernels.lay_out[(batch,)](
            trees, rows.causal, rows.tokens, rows.offsets, rows.parents, nodes, REQUESTS=batch, TREE=tree
        )

    def metadata(self, rows: BatchTensors, longest: int, spare_slot: int) -> AttentionMetadata:
        count, (batch, tree) = len(rows.tokens), rows.parents.shape
        output = rows.tokens.new_empty(5, count)
        ranks = rows.tokens.new_empty(count, tree, dtype=torch.int32)
        kernels.metadata[(count,)](
            *(rows.offsets, rows.starts, rows.committed, rows.causal, rows.parents, rows.pages, output, ranks),
            *(count, rows.pages.shape[1], spare_slot),
            SEQUENCES=batch,
            TREE=tree,
            PAGE=PAGE_SIZE,
            num_warps=1,
        )
        sequences, positions, slots, prefix_lengths, kv_ends = output
        return AttentionMetadata(rows, longest, sequences, positions, slots, prefix_lengths, kv_ends, ranks)

    def accept(self, metadata: AttentionMetadata, chosen: Tensor, spare_slot: int) -> Tensor:
        rows, moves = metadata.rows, chosen.new_full((2, len(chosen)), spare_slot)
        kernels.accept[(len(rows.parents),)](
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
