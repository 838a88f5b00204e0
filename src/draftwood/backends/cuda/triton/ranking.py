"""A row's log-sum-exp and its best tokens, in two launches: over each block of the vocabulary, and over the blocks."""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.cuda.ops import Card
from draftwood.backends.cuda.triton.rowwise import launch, ordered_sum, wait_for_inputs
from draftwood.core.buckets import power_of_two

_BLOCK = 4096
_MAX_CANDIDATES = 8192  # of all blocks together
NONE, NO_ID = tl.constexpr(float("-inf")), tl.constexpr(2**30)


@triton.jit
def _store_best(values, ids, count, best_values, best_ids):
    """Best first, and the lower id first in a tie."""
    for rank in range(count):
        best = tl.max(values)
        chosen = tl.min(tl.where(values == best, ids, NO_ID))
        tl.store(best_values + rank, best)
        tl.store(best_ids + rank, chosen)
        values = tl.where(ids == chosen, NONE, values)
        ids = tl.where(ids == chosen, NO_ID, ids)


@triton.jit(do_not_specialize=["count"])
def _rank_blocks(logits, sums, best_values, best_ids, stride, width, count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """One program per row and block. `sums` gets the block's peak, and its sum of exponentials below that."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.where(ids < width, tl.load(logits + row * stride + ids, ids < width, 0.0).to(tl.float32), NONE)
    ranked = tl.where(values > NONE, values, NONE)  # without a NaN, which only the sum passes on
    peak = tl.maximum(tl.max(ranked), -1e30)
    own = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(sums + 2 * own, peak)
    tl.store(sums + 2 * own + 1, tl.sum(ordered_sum(tl.exp(values - peak))))
    _store_best(ranked, tl.where(ids < width, ids, NO_ID), count, best_values + own * count, best_ids + own * count)


@triton.jit(do_not_specialize=["count"])
def _merge_blocks(
    sums, values, ids, normalizers, best_values, best_ids, blocks, count,
    BLOCKS: tl.constexpr, CANDIDATES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per row."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    block, place = tl.arange(0, BLOCKS)[None, :], tl.arange(0, CANDIDATES)
    peaks = tl.load(sums + 2 * (row * blocks + block), block < blocks, NONE)
    totals = tl.load(sums + 2 * (row * blocks + block) + 1, block < blocks, 0.0)
    at, listed = row * blocks * count + place, place < blocks * count
    candidates = tl.load(values + at, listed, NONE), tl.load(ids + at, listed, NO_ID)
    peak = tl.max(peaks)
    tl.store(normalizers + row, peak + tl.log(tl.sum(ordered_sum(totals * tl.exp(peaks - peak)))))
    _store_best(candidates[0], candidates[1], count, best_values + row * count, best_ids + row * count)


def can_rank(width: int, count: int) -> bool:
    return triton.cdiv(width, _BLOCK) * count <= _MAX_CANDIDATES and count <= _BLOCK // 32


def ranked(card: Card, logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The log-sum-exp, [rows, 1], and then the best `count` ids and their logits."""
    rows, width = logits.shape
    block = min(_BLOCK, power_of_two(width, 512))
    blocks = triton.cdiv(width, block)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return logits.new_empty(rows, *shape, dtype=dtype)

    by_block = empty(blocks, 2), empty(blocks, count), empty(blocks, count, dtype=torch.int32)
    launch(_rank_blocks, (rows, blocks), card, logits, *by_block, logits.stride(0), width, count, BLOCK=block)
    normalizers, values, ids = empty(1), empty(count), empty(count, dtype=torch.int64)
    candidates = power_of_two(blocks * count, 512)
    sizes = {"BLOCKS": power_of_two(blocks), "CANDIDATES": candidates, "num_warps": max(1, candidates // 1024)}
    launch(_merge_blocks, (rows,), card, *by_block, normalizers, values, ids, blocks, count, **sizes)
    return normalizers, ids, values
