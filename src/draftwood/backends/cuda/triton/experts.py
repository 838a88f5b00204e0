"""Mixtures of experts, with fixed launch shapes: routing, and products with the experts that the rows chose.

A *pair* is a row and one of its experts. A tile takes pairs of one expert, and exits at once if it has none. A pair's
product is summed as in `matmul`, and the next kernel adds a row's pairs in the order of their rank.
"""
# mypy: ignore-errors

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.base import Experts, Router
from draftwood.backends.cuda.ops import Card
from draftwood.backends.cuda.triton import rowwise
from draftwood.backends.cuda.triton.matmul import product, store_tile, tile_outputs, tiling_for
from draftwood.backends.cuda.triton.rowwise import Rows, launch, load_rows, ordered_sum, wait_for_inputs
from draftwood.backends.cuda.triton.weights import Weights, prefetch
from draftwood.backends.torch.linear import LinearMethod, joined
from draftwood.core.buckets import power_of_two

_MAX_UNSORTED_ROWS = 16  # up to this many, each program finds its own pairs, which saves two launches
_MAX_TILE_ROWS = 64
_SORTED_AT_ONCE = 1024
_MAX_PREFETCHED_PAIRS = 16
NO_PAIR = tl.constexpr(2**30)


@triton.jit
def _in_best_groups(merit, groups, HAS_SECOND: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """-inf outside the groups with the highest sum of their two best."""
    sums = tl.zeros(merit.shape, tl.float32)  # each expert's group's
    for group in range(GROUPS):
        own = tl.where(groups == group, merit, -float("inf"))
        total = tl.max(own)
        if HAS_SECOND:
            is_tied = tl.sum((own == total).to(tl.int32)) > 1
            total += tl.where(is_tied, total, tl.max(tl.where(own < total, own, -float("inf"))))
        sums = tl.where(groups == group, total, sums)
    better = tl.zeros(merit.shape, tl.int32)
    for group in range(GROUPS):
        other = tl.max(tl.where(groups == group, sums, -float("inf")))
        better += ((other > sums) | ((other == sums) & (group < groups))).to(tl.int32)
    return tl.where(better < TOP_GROUPS, merit, -float("inf"))


@triton.jit(do_not_specialize_on_alignment=["row_count"])
def _route(
    logits, bias, scales, ids, weights, row_count,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    DTYPE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per row. The lower id wins a tie. A padding row follows the first, so it reads no further expert."""
    row = tl.program_id(0).to(tl.int64)
    expert, rank = tl.arange(0, BLOCK)[None, :], tl.arange(0, RANKS)[None, :]
    source = tl.where(row < tl.load(row_count), row, 0)
    wait_for_inputs(PDL)
    scores = tl.where(expert < EXPERTS, load_rows(logits, source, expert, expert < EXPERTS, DTYPE), -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= ordered_sum(scores)
    merit = scores if bias is None else scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    merit = tl.where(expert < EXPERTS, tl.where(merit > -1e30, merit, -1e30), -float("inf"))  # a NaN too gets an expert
    if TOP_GROUPS < GROUPS:
        merit = _in_best_groups(merit, expert // (EXPERTS // GROUPS), EXPERTS > GROUPS, GROUPS, TOP_GROUPS)
    chosen = tl.zeros((1, RANKS), tl.int32)
    for place in range(TOP_K):
        best = tl.min(tl.where(merit == tl.max(merit), expert, BLOCK))
        chosen = tl.where(rank == place, best, chosen)
        merit = tl.where(expert == best, -float("inf"), merit)
    shares = tl.where(rank < TOP_K, tl.gather(scores, chosen, 1), 0.0)
    if NORMALIZE:
        shares /= ordered_sum(shares)
    tl.store(ids + row * TOP_K + rank, chosen, rank < TOP_K)
    tl.store(weights + row * TOP_K + rank, shares * tl.load(scales + chosen), rank < TOP_K)


def route(card: Card, logits: Rows, router: Router, row_count: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, count = logits.shape
    ids, weights = (router.scales.new_empty(rows, router.top_k, dtype=each) for each in (torch.int32, torch.float32))
    launch(
        _route,
        (rows,),
        card,
        *(logits, router.bias, router.scales, ids, weights, row_count),
        EXPERTS=count,
        BLOCK=power_of_two(count),
        TOP_K=router.top_k,
        RANKS=power_of_two(router.top_k),
        SIGMOID=router.sigmoid,
        NORMALIZE=router.normalize,
        GROUPS=router.groups,
        TOP_GROUPS=router.top_groups,
        DTYPE=rowwise.triton_dtype(dtype),
        num_warps=1,
    )
    return ids, weights


@triton.jit(do_not_specialize=["pairs", "tile_rows"])
def _sort(ids, tiles, pairs, tile_rows, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """One program per expert. It lists its pairs after the tiles of the experts before it."""
    wait_for_inputs(PDL)
    expert = tl.program_id(0)
    counts = tl.zeros((EXPERTS,), tl.int32)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(ids + pair, pair < pairs, EXPERTS - 1), EXPERTS)
    place = tile_rows * tl.sum(tl.where(tl.arange(0, EXPERTS) < expert, tl.cdiv(counts, tile_rows), 0))
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        own = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(tiles + place + tl.cumsum(own, 0) - 1, pair, own > 0)
        place += tl.sum(own)


@triton.jit(do_not_specialize=["rows", "ahead"])
def _grouped_matmul(
    x, w, ids, tiles, weights, result, rows, x_stride, count, expert_stride, ahead,
    INPUTS: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per tile of OUTPUTS and tile of pairs. With no `tiles`, an expert's first pair leads its tile.

    With `weights` it is the down product. Its x then has a row for each pair, and the routing is known before x is.
    """
    if weights is None:
        wait_for_inputs(PDL)
    lane, slot = tl.arange(0, ROWS), tl.program_id(1)
    if tiles is None:
        rank = tl.arange(0, RANKS)[None, :]
        every = lane[:, None] * TOP_K + rank
        expert = tl.load(ids + slot)
        chosen = tl.load(ids + every, (lane < rows)[:, None] & (rank < TOP_K), -1) == expert
        pair = tl.min(tl.where(chosen, every, NO_PAIR), 1)
        has_work = tl.min(pair) == slot
    else:
        pair = tl.load(tiles + slot * ROWS + lane)
        has_work = tl.min(pair) < NO_PAIR
        expert = tl.load(ids + tl.min(pair), has_work, 0)
    if has_work:
        live = pair < NO_PAIR
        output = tile_outputs(tl.program_id(0), count, OUTPUTS, ACTIVATION) + expert.to(tl.int64) * expert_stride
        if weights is not None:
            if PDL:
                prefetch(w, 0, ahead, output)
            wait_for_inputs(PDL)
        x_rows = x + (pair // TOP_K if weights is None else pair).to(tl.int64) * x_stride
        total = product(w, output, 0, x_rows, live, INPUTS, INPUTS, STEP)
        if weights is not None:
            total *= tl.load(weights + pair, live, 0.0)[None, :]
        store_tile(result + pair.to(tl.int64) * count, live, total, tl.program_id(0), count, ACTIVATION)


def _sorted_into_tiles(card: Card, ids: Tensor, experts: int, tile_rows: int) -> Tensor:
    pairs = ids.numel()
    tiles = ids.new_full((min(experts, pairs) + pairs // tile_rows, tile_rows), NO_PAIR.value)
    sizes = {"EXPERTS": power_of_two(experts, 32), "BLOCK": _SORTED_AT_ONCE}
    launch(_sort, (experts,), card, ids, tiles, pairs, tile_rows, **sizes)
    return tiles


def apply(card: Card, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Each row's weighted experts, as [top_k, rows, outputs]. Like matrices of all experts are parts of a fused one."""
    rows, top_k = ids.shape
    *inputs, down = first = experts.matrices[0]
    tile_rows = rows
    if rows > _MAX_UNSORTED_ROWS:
        tile_rows = min(_MAX_TILE_ROWS, power_of_two(2 * ids.numel() // len(experts.matrices), 16))
    tiling = tiling_for(card, tile_rows, first)
    tiles = _sorted_into_tiles(card, ids, len(experts.matrices), tiling.ROWS) if rows > tiling.ROWS else None
    strides = {each: other.offset - each.offset for each, other in zip(first, experts.matrices[:2][-1], strict=True)}

    def multiply(x: Tensor, matrices: Sequence[LinearMethod], activation: str | None = None) -> Tensor:
        [matrix] = joined(matrices)
        count = matrices[0].outputs
        is_down = matrices[0] is down
        result = x.new_empty(ids.numel(), count)
        launch(
            _grouped_matmul,
            (triton.cdiv(matrix.outputs, tiling.OUTPUTS), ids.numel() if tiles is None else len(tiles)),
            card,
            *(x, Weights.of(matrix, card), ids, tiles, weights if is_down else None, result),
            *(rows, x.stride(0), count, strides[matrices[0]], matrix.inputs * (ids.numel() <= _MAX_PREFETCHED_PAIRS)),
            INPUTS=matrix.inputs,
            TOP_K=top_k,
            RANKS=power_of_two(top_k),
            ACTIVATION=activation,
            **tiling._asdict(),
        )
        return result

    if len(joined(inputs)) < len(inputs):
        inner = multiply(x, inputs, experts.activation)
    else:
        inner = rowwise.elementwise(
            card, experts.activation, [Rows.of(multiply(x, [each])) for each in inputs], x.dtype
        )
    return multiply(inner, [down]).view(rows, top_k, down.outputs).transpose(0, 1)
