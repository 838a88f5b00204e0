"""Triton kernels: RMSNorm, SwiGLU, and tree attention over the paged KV cache. `AttentionMetadata` names its inputs.

A few rows cannot fill a GPU, so as in Flash-Decoding, `attend` splits each sequence's keys between several programs,
and `merge` combines their results.
"""
# mypy: ignore-errors

import triton
import triton.language as tl

MASKED = tl.constexpr(-1e30)  # a masked key's score; finite, so that a fully masked split gives no NaN


@triton.jit
def norm(
    x, weight, output, stride, eps,
    GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """One program per row, which it normalises in GROUPS groups of SIZE."""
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
    """Load heads and apply RoPE. `heads` and `rotations` are [n, 1] pointers, to a head and to its cos/sin row."""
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
    """Write keys, after RoPE, and values to the KV cache. One program per row."""
    row = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    mask = (head < KV_HEADS) & (channel < DIM)
    key = _load_heads(
        keys + row * key_stride + head * DIM, rotations + row * DIM + 0 * head, mask, ROPE, DIM, BLOCK_DIM
    )
    target = cache + (tl.load(slots + row) * 2 * KV_HEADS + head) * DIM + channel
    tl.store(target, key.to(cache.dtype.element_ty), mask)
    tl.store(target + KV_HEADS * DIM, tl.load(values + row * value_stride + head * DIM + channel, mask, 0.0), mask)


# These arguments change from pass to pass, and compiling a specialisation for them would stall a round.
@triton.jit(
    do_not_specialize=["page_count", "tree", "tiles", "window"],
    do_not_specialize_on_alignment=["pages", "offsets", "committed"],
)
def attend(
    queries, rotations, cache, pages, offsets, committed, positions, prefix_lengths, kv_ends, ranks, partials, lse,
    query_stride, page_count, tree, tiles, window, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, Q_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    TILE: tl.constexpr, BLOCK_KEYS: tl.constexpr, SPLITS: tl.constexpr, PAGE: tl.constexpr, ROPE: tl.constexpr,
):  # fmt: skip
    """One program per TILE rows of a sequence, Q_HEADS query heads of one KV head, and split of the keys.

    It writes each split's output to `partials`, [rows, heads, SPLITS, DIM], and its scores' log-sum-exp to `lse`.
    """
    sequence, split = tl.program_id(0) // tiles, tl.program_id(2)
    first, end = tl.load(offsets + sequence) + tl.program_id(0) % tiles * TILE, tl.load(offsets + sequence + 1)
    if first < end:
        parts: tl.constexpr = (GROUP + Q_HEADS - 1) // Q_HEADS
        kv_head, lane = tl.program_id(1) // parts, tl.arange(0, TILE * Q_HEADS)
        row, member = first + lane // Q_HEADS, tl.program_id(1) % parts * Q_HEADS + lane % Q_HEADS
        head, real = kv_head * GROUP + member, (row < end) & (member < GROUP)
        channel = tl.arange(0, BLOCK_DIM)[None, :]
        mask = real[:, None] & (channel < DIM)
        own = (queries + row * query_stride + head * DIM)[:, None]
        query = _load_heads(own, (rotations + row * DIM)[:, None], mask, ROPE, DIM, BLOCK_DIM).to(
            cache.dtype.element_ty
        )
        prefix_length = tl.load(prefix_lengths + row, real, 0).to(tl.int32)
        position = tl.load(positions + row, real, 0).to(tl.int32)
        kv_end = tl.max(tl.load(kv_ends + row, real, 0).to(tl.int32))
        root = tl.load(committed + sequence).to(tl.int32)
        # Every row attends to all the keys before this index, unless there is a window.
        common = tl.where(window > kv_end, tl.min(tl.where(real, prefix_length, kv_end)), 0)

        split_size = tl.cdiv(tl.cdiv(kv_end, SPLITS), BLOCK_KEYS) * BLOCK_KEYS
        row_max = tl.full((TILE * Q_HEADS,), MASKED, tl.float32)
        total = tl.zeros((TILE * Q_HEADS,), tl.float32)
        acc = tl.zeros((TILE * Q_HEADS, BLOCK_DIM), tl.float32)
        for start in range(split * split_size, tl.minimum(kv_end, (split + 1) * split_size), BLOCK_KEYS):
            kv_index = start + tl.arange(0, BLOCK_KEYS)
            in_range = kv_index < kv_end
            slot = tl.load(pages + sequence * page_count + kv_index // PAGE, in_range, 0) * PAGE + kv_index % PAGE
            key_at = cache + ((slot * 2 * KV_HEADS + kv_head) * DIM)[:, None] + channel
            readable = in_range[:, None] & (channel < DIM)
            scores = tl.dot(query, tl.trans(tl.load(key_at, readable, 0.0)), input_precision="ieee") * scale

            if start + BLOCK_KEYS > common:
                node = (kv_index - root)[None, :]
                rank = tl.load(ranks + row[:, None] * tree + node, real[:, None] & (node >= 0) & (node < tree), 0)
                distance = position[:, None] - tl.where(rank > 0, root + rank - 1, kv_index[None, :])
                scores = tl.where(
                    ((kv_index[None, :] < prefix_length[:, None]) | (rank > 0)) & (distance < window), scores, MASKED
                )
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            probs = tl.where(scores > MASKED, tl.exp(scores - new_max[:, None]), 0.0)
            rescale = tl.exp(row_max - new_max)
            value = tl.load(key_at + KV_HEADS * DIM, readable, 0.0)
            acc = acc * rescale[:, None] + tl.dot(probs.to(value.dtype), value, input_precision="ieee")
            total, row_max = total * rescale + tl.sum(probs, 1), new_max

        place, total = (row * KV_HEADS * GROUP + head) * SPLITS + split, tl.maximum(total, 1e-30)
        tl.store(partials + place[:, None] * DIM + channel, acc / total[:, None], mask)
        tl.store(lse + place, row_max + tl.log(total), real)


@triton.jit(do_not_specialize_on_alignment=["row_count"])
def merge(
    partials, lse, row_count, output,
    HEADS: tl.constexpr, SPLITS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """One program per row and head. A padding row gets zeros."""
    index = tl.program_id(0).to(tl.int64)
    split, channel = tl.arange(0, SPLITS), tl.arange(0, BLOCK_DIM)
    real = (index * SPLITS + split) // (HEADS * SPLITS) < tl.load(row_count)
    logs = tl.load(lse + index * SPLITS + split, real, 0.0)
    shares = tl.exp(logs - tl.max(logs, 0))
    at = partials + (index * SPLITS + split)[:, None] * DIM + channel[None, :]
    parts = tl.load(at, real[:, None] & (channel[None, :] < DIM), 0.0)
    joined = tl.sum(parts * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + index * DIM + channel, joined.to(output.dtype.element_ty), channel < DIM)
