"""Triton kernels: two row-wise ones, and tree attention over the KV cache, with the argument names of `Layout`.

A few rows cannot fill a GPU, so each sequence is split between several programs, whose results `merge` joins.
"""
# mypy: ignore-errors

import triton
import triton.language as tl

HIDDEN = tl.constexpr(-1e30)  # a score; finite, so that a split in which a row sees nothing gives no NaN


@triton.jit
def norm(
    x, weight, output, stride, eps,
    GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """One program per row, which it normalises in GROUPS runs of SIZE."""
    row, group, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)
    mask, place = (group < GROUPS) & (column[None, :] < SIZE), group * SIZE + column[None, :]
    values = tl.load(x + row * stride + place, mask, 0.0).to(tl.float32)
    weights = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32)[None, :]
    scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    tl.store(output + row * GROUPS * SIZE + place, (values * scale * weights).to(output.dtype.element_ty), mask)


@triton.jit
def swiglu(gates, ups, output, gate_stride, up_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """One program per row and BLOCK of columns."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, (gate * tl.sigmoid(gate) * up).to(output.dtype.element_ty), column < WIDTH)


@triton.jit
def _load_heads(heads, rotations, mask, ROPE: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """`heads` and `rotations` are columns of pointers: to a head's channels, and to its row's cosines and sines."""
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    half: tl.constexpr = DIM // 2
    own = tl.load(heads + channel, mask, 0.0).to(tl.float32)
    if ROPE:
        partner = tl.load(heads + (channel + half) % DIM, mask, 0.0).to(tl.float32)
        cos = tl.load(rotations + channel % half, mask, 0.0)
        sin = tl.load(rotations + half + channel % half, mask, 0.0)
        own = own * cos + tl.where(channel < half, -partner, partner) * sin
    return own


@triton.jit
def store(
    keys, values, rotations, slots, cache, key_stride, value_stride, ROPE: tl.constexpr,
    KV_HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """One program per row."""
    row = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    mask = (head < KV_HEADS) & (channel < DIM)
    key = _load_heads(
        keys + row * key_stride + head * DIM, rotations + row * DIM + 0 * head, mask, ROPE, DIM, BLOCK_DIM
    )
    target = cache + (tl.load(slots + row) * 2 * KV_HEADS + head) * DIM + channel
    tl.store(target, key.to(cache.dtype.element_ty), mask)
    tl.store(target + KV_HEADS * DIM, tl.load(values + row * value_stride + head * DIM + channel, mask, 0.0), mask)


# These change from pass to pass, and each specialisation would stall a round to be compiled.
@triton.jit(
    do_not_specialize=["page_count", "tree", "tiles", "window"],
    do_not_specialize_on_alignment=["pages", "offsets", "committed"],
)
def attend(
    queries, rotations, cache, pages, offsets, committed, positions, prefix_lengths, reaches, ranks, mixed, weights,
    query_stride, page_count, tree, tiles, window, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, TOGETHER: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    TILE: tl.constexpr, BLOCK_KEYS: tl.constexpr, SPLITS: tl.constexpr, PAGE: tl.constexpr, ROPE: tl.constexpr,
):  # fmt: skip
    """One program per TILE rows of a sequence, TOGETHER heads of a group, and split of its keys.

    It writes `mixed`, [rows, heads, SPLITS, DIM], and `weights`, the log of each split's share before normalising.
    """
    sequence, split = tl.program_id(0) // tiles, tl.program_id(2)
    first, end = tl.load(offsets + sequence) + tl.program_id(0) % tiles * TILE, tl.load(offsets + sequence + 1)
    if first < end:
        parts: tl.constexpr = (GROUP + TOGETHER - 1) // TOGETHER
        kv_head, lane = tl.program_id(1) // parts, tl.arange(0, TILE * TOGETHER)
        row, member = first + lane // TOGETHER, tl.program_id(1) % parts * TOGETHER + lane % TOGETHER
        head, real = kv_head * GROUP + member, (row < end) & (member < GROUP)
        channel = tl.arange(0, BLOCK_DIM)[None, :]
        mask = real[:, None] & (channel < DIM)
        own = (queries + row * query_stride + head * DIM)[:, None]
        query = _load_heads(own, (rotations + row * DIM)[:, None], mask, ROPE, DIM, BLOCK_DIM).to(
            cache.dtype.element_ty
        )
        prefix_length, position = (
            tl.load(prefix_lengths + row, real, 0).to(tl.int32),
            tl.load(positions + row, real, 0).to(tl.int32),
        )
        reach, root = tl.max(tl.load(reaches + row, real, 0).to(tl.int32)), tl.load(committed + sequence).to(tl.int32)
        # Every row attends to all the keys before this index, unless there is a window.
        common = tl.where(window > reach, tl.min(tl.where(real, prefix_length, reach)), 0)

        share = tl.cdiv(tl.cdiv(reach, SPLITS), BLOCK_KEYS) * BLOCK_KEYS
        peak = tl.full((TILE * TOGETHER,), HIDDEN, tl.float32)
        total = tl.zeros((TILE * TOGETHER,), tl.float32)
        sums = tl.zeros((TILE * TOGETHER, BLOCK_DIM), tl.float32)
        for start in range(split * share, tl.minimum(reach, (split + 1) * share), BLOCK_KEYS):
            kv_index = start + tl.arange(0, BLOCK_KEYS)
            held = kv_index < reach
            slot = tl.load(pages + sequence * page_count + kv_index // PAGE, held, 0) * PAGE + kv_index % PAGE
            key_at = cache + ((slot * 2 * KV_HEADS + kv_head) * DIM)[:, None] + channel
            readable = held[:, None] & (channel < DIM)
            scores = tl.dot(query, tl.trans(tl.load(key_at, readable, 0.0)), input_precision="ieee") * scale

            if start + BLOCK_KEYS > common:
                node = (kv_index - root)[None, :]
                rank = tl.load(ranks + row[:, None] * tree + node, real[:, None] & (node >= 0) & (node < tree), 0)
                distance = position[:, None] - tl.where(rank > 0, root + rank - 1, kv_index[None, :])
                scores = tl.where(
                    ((kv_index[None, :] < prefix_length[:, None]) | (rank > 0)) & (distance < window), scores, HIDDEN
                )
            higher = tl.maximum(peak, tl.max(scores, 1))
            chances, fade = tl.where(scores > HIDDEN, tl.exp(scores - higher[:, None]), 0.0), tl.exp(peak - higher)
            value = tl.load(key_at + KV_HEADS * DIM, readable, 0.0)
            sums = sums * fade[:, None] + tl.dot(chances.to(value.dtype), value, input_precision="ieee")
            total, peak = total * fade + tl.sum(chances, 1), higher

        place, total = (row * KV_HEADS * GROUP + head) * SPLITS + split, tl.maximum(total, 1e-30)
        tl.store(mixed + place[:, None] * DIM + channel, sums / total[:, None], mask)
        tl.store(weights + place, peak + tl.log(total), real)


@triton.jit(do_not_specialize_on_alignment=["row_count"])
def merge(
    mixed, weights, row_count, output,
    HEADS: tl.constexpr, SPLITS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """One program per row and head. A padding row gets zeros."""
    index = tl.program_id(0).to(tl.int64)
    split, channel = tl.arange(0, SPLITS), tl.arange(0, BLOCK_DIM)
    real = (index * SPLITS + split) // (HEADS * SPLITS) < tl.load(row_count)
    logs = tl.load(weights + index * SPLITS + split, real, 0.0)
    shares = tl.exp(logs - tl.max(logs, 0))
    at = mixed + (index * SPLITS + split)[:, None] * DIM + channel[None, :]
    parts = tl.load(at, real[:, None] & (channel[None, :] < DIM), 0.0)
    joined = tl.sum(parts * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + index * DIM + channel, joined.to(output.dtype.element_ty), channel < DIM)
