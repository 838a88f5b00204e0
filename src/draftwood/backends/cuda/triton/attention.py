"""Tree attention over the paged KV cache, fused with the heads' norms, RoPE and the cache write.

Keys are cut by their *absolute position* into blocks, and the blocks into chunks. A chunk's blocks are folded into an
online softmax in order, and the chunks are merged in order. A key that a row may not see changes no bit of that.

`_attend_committed` takes the blocks that several rows share: for a tree's nodes, those that are wholly committed.
`_attend_paths` resumes each node's last chunk, with its ancestors gathered into their positions, and merges. So every
row takes the very steps that plain decoding would, whatever its tree, its batch and its place in a prefill.

A *lane* is one query head of one row. A program's lanes share a KV head, and are the rows of its matrix products.
"""
# mypy: ignore-errors

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.base import AttentionSpec
from draftwood.backends.cuda.layout import AttentionMetadata
from draftwood.backends.cuda.ops import Card
from draftwood.backends.cuda.triton.kv_cache import LOG2_E, in_cache, prefetch_keys, shape_of, slots_of, store_heads
from draftwood.backends.cuda.triton.rowwise import Heads, launch, load_heads, load_rows, wait_for_inputs
from draftwood.cache.specs import KVSpec
from draftwood.core.batch import PAGE_SIZE
from draftwood.core.buckets import power_of_two

MASKED = tl.constexpr(-1e30)  # a hidden key's score; finite, so that a chunk with no visible key gives no NaN
STEP = tl.constexpr(32)  # channels at a time, where a head is taken in steps
_MAX_SPLIT_ROWS = 128  # more rows than this fill a GPU, so one program takes all of their chunks
_NO_WINDOW = 2**30


class Groups(NamedTuple):
    """In sparse attention, whether each row sees each group of positions."""

    seen: Tensor  # [rows, stride]
    stride: int
    SIZE: tl.constexpr


class _States(NamedTuple):
    """The online softmax of each row, head and chunk. With WALKS, slot 0 has the merged chunks, and 1 the last."""

    peaks: Tensor  # [rows, heads, slots]
    totals: Tensor
    sums: Tensor  # [rows, heads, slots, value_dim]


@triton.jit
def _chunk_start(chunk):
    """Chunks have 128 keys up to position 2,048. After that, each doubling of the context has 8 chunks."""
    return 64 * tl.where(chunk < 8, 2 * chunk, (8 + chunk % 8) << chunk // 8)


@triton.jit
def _chunk_of(position):
    return tl.sum((_chunk_start(tl.arange(0, 128)) <= position).to(tl.int32)) - 1


def _chunk_count(positions: int) -> int:
    """For a power of two."""
    return positions // 128 if positions <= 1024 else 8 * (positions // 512).bit_length() - 8


@triton.jit
def _value_channels(shape):
    """Those whose sums this program takes."""
    channel = tl.arange(0, shape.BLOCK_VALUE // shape.VALUE_PARTS)[None, :]
    if shape.VALUE_PARTS > 1:
        channel += tl.program_id(1) % shape.VALUE_PARTS * channel.shape[1]
    return channel


@triton.jit
def _empty_state(LANES: tl.constexpr, shape):
    sums = tl.zeros((LANES, shape.BLOCK_VALUE // shape.VALUE_PARTS), tl.float32)
    return tl.full((LANES,), MASKED, tl.float32), tl.zeros((LANES,), tl.float32), sums


@triton.jit
def _scores_in_steps(query, key_at, written, CHANNELS: tl.constexpr, shape):
    """Without tensor cores, a thread holds all the channels that a product sums over. A wide head's would not fit."""
    scores = tl.zeros((query.shape[0], shape.BLOCK_KEYS), tl.float32)
    for start in tl.range(0, CHANNELS, STEP, loop_unroll_factor=1, num_stages=1):
        channel = start + tl.arange(0, STEP)[None, :]
        keys = tl.load(key_at[:, None] + channel, written[:, None] & (channel < CHANNELS), 0.0)
        part = tl.gather(query, tl.broadcast_to(channel, (query.shape[0], STEP)), 1)
        scores = tl.dot(part, tl.trans(keys), scores, input_precision="ieee")
    return scores


@triton.jit
def _latent_scores(scores, query, rows, value_at, written, shape):
    """Add the latent's part. A whole query would not fit in the registers, so it is read again a step at a time."""
    _, row, first_column, live = query
    for start in tl.range(0, shape.VALUE_DIM, STEP, loop_unroll_factor=1, num_stages=1):
        channel = start + tl.arange(0, STEP)[None, :]
        inside = channel < shape.VALUE_DIM
        latents = tl.load(value_at[:, None] + channel, written[:, None] & inside, 0.0)
        part = load_rows(rows, row[:, None], first_column[:, None] + channel, live[:, None] & inside, latents.dtype)
        scores = tl.dot(part.to(latents.dtype), tl.trans(latents), scores, input_precision="ieee")
    return scores


@triton.jit
def _attend_block(peak, total, sums, query, rows, cache, pages, kv_head, kv_index, written, visible, scale, shape):
    """Fold one block of keys into the online softmax. `kv_index` says where the key of each position is kept."""
    channel, value_channel = tl.arange(0, shape.BLOCK_DIM)[None, :], _value_channels(shape)
    key_at, value_at = in_cache(cache, slots_of(pages, kv_index, written), kv_head, shape)
    key_channels: tl.constexpr = shape.DIM - shape.VALUE_DIM if shape.LATENT else shape.DIM
    if shape.IN_STEPS:
        scores = _scores_in_steps(query[0], key_at, written, key_channels, shape)
    else:
        keys = tl.load(key_at[:, None] + channel, written[:, None] & (channel < key_channels), 0.0)
        scores = tl.dot(query[0], tl.trans(keys), input_precision="ieee")
    if shape.LATENT:
        scores = _latent_scores(scores, query, rows, value_at, written, shape)
    values = tl.load(value_at[:, None] + value_channel, written[:, None] & (value_channel < shape.VALUE_DIM), 0.0)
    scores *= scale
    if shape.SOFTCAP != 0:
        scores = shape.SOFTCAP * (2 * tl.sigmoid(scores * (2 / shape.SOFTCAP)) - 1)  # tanh
    scores = tl.where(visible, scores, MASKED)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.where(visible, tl.exp2(scores - new_peak[:, None]), 0.0).to(values.dtype)
    decay = tl.exp2(peak - new_peak)
    # A product with ones gives every column the weights' sum, in an order that no layout changes.
    ones = tl.full((shape.BLOCK_KEYS, 16), 1.0, tl.float32).to(values.dtype)
    total = total * decay + tl.max(tl.dot(weights, ones, input_precision="ieee"), 1)
    return new_peak, total, tl.dot(weights, values, sums * decay[:, None], input_precision="ieee")


@triton.jit
def _merged(peak, total, sums, next_peak, next_total, next_sums):
    """Merging with an empty state, on either side, changes no bit."""
    new_peak = tl.maximum(peak, next_peak)
    decay = tl.exp2(peak - new_peak)
    next_decay = tl.exp2(next_peak - new_peak)
    return new_peak, total * decay + next_total * next_decay, sums * decay[:, None] + next_sums * next_decay[:, None]


@triton.jit
def _save_state(states, index, live, peak, total, sums, shape):
    channel = _value_channels(shape)
    tl.store(states.peaks + index, peak, live)
    tl.store(states.totals + index, total, live)
    tl.store(
        states.sums + index[:, None] * shape.VALUE_DIM + channel, sums, live[:, None] & (channel < shape.VALUE_DIM)
    )


@triton.jit
def _saved_state(states, index, live, shape):
    channel = _value_channels(shape)
    at = states.sums + index[:, None] * shape.VALUE_DIM + channel
    sums = tl.load(at, live[:, None] & (channel < shape.VALUE_DIM), 0.0)
    return tl.load(states.peaks + index, live, 0.0), tl.load(states.totals + index, live, 1.0), sums


@triton.jit
def _load_queries(queries, row, head, live, shape, cache):
    """The first BLOCK_DIM channels, and what `_latent_scores` needs to find the others."""
    first = load_heads(queries, row, head, live, shape.DIM, shape.BLOCK_DIM, cache.dtype.element_ty)
    return first, row, (head + 1) * shape.DIM - shape.VALUE_DIM, live


@triton.jit
def _in_groups(visible, groups, query, key):
    if groups is not None:
        row, live = query[1], query[3]
        at = groups.seen + row.to(tl.int64)[:, None] * groups.stride + key[None, :] // groups.SIZE
        visible = tl.load(at, visible & live[:, None], 0) != 0
    return visible


@triton.jit
def _attend_chunk(chunk, first_key, last_end, query, rows, groups, cache, pages, kv_head, lowest, ends, scale, shape):
    """The state after this chunk's keys. Each lane sees those from its `lowest` up to its end."""
    peak, total, sums = _empty_state(lowest.shape[0], shape)
    stop = tl.minimum(last_end, _chunk_start(chunk + 1))
    for start in range(tl.maximum(first_key, _chunk_start(chunk)), stop, shape.BLOCK_KEYS):
        key = start + tl.arange(0, shape.BLOCK_KEYS)
        visible = _in_groups((key[None, :] >= lowest[:, None]) & (key[None, :] < ends[:, None]), groups, query, key)
        peak, total, sums = _attend_block(
            peak, total, sums, query, rows, cache, pages, kv_head, key, key < stop, visible, scale, shape
        )
    return peak, total, sums


# Compiling a specialisation for an argument that changes from pass to pass would stall a round.
@triton.jit(
    do_not_specialize=["page_count", "tiles", "slot_count", "window", "ahead"],
    do_not_specialize_on_alignment=["pages", "offsets", "committed", "positions", "prefix_lengths", "slots"],
)
def _attend_committed(
    queries, keys, values, groups, cache, states, pages, offsets, committed, positions, prefix_lengths, slots,
    page_count, tiles, slot_count, window, ahead, scale, shape,
    ROWS: tl.constexpr, WALKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per ROWS rows of a sequence, Q_HEADS query heads, and chunk unless it WALKS them all.

    If `keys` are given, the last programs write this pass's keys and values. No other program here may need them.
    """
    HEAD_PARTS: tl.constexpr = (shape.GROUP + shape.Q_HEADS - 1) // shape.Q_HEADS
    sequence = tl.program_id(0) // tiles
    first_row = tl.load(offsets + sequence).to(tl.int32) + tl.program_id(0) % tiles * ROWS
    end_row = tl.load(offsets + sequence + 1).to(tl.int32)
    kv_head = tl.program_id(1) // shape.VALUE_PARTS // HEAD_PARTS
    chunk = tl.program_id(2)
    if first_row >= end_row:
        return
    if keys is not None:  # noqa: SIM102 - this branch is taken at compile time
        if chunk == tl.num_programs(2) - 1:
            own = first_row + tl.arange(0, ROWS)
            stored = own < tl.where(tl.program_id(1) % (HEAD_PARTS * shape.VALUE_PARTS) == 0, end_row, 0)
            store_heads(keys, values, cache, slots, own, kv_head, stored, shape, PDL)
            return
    root = tl.load(committed + sequence).to(tl.int32)
    last_chunk = _chunk_of(root)
    if chunk > last_chunk:
        return

    lane = tl.arange(0, ROWS * shape.Q_HEADS)
    row = first_row + lane // shape.Q_HEADS
    member = tl.program_id(1) // shape.VALUE_PARTS % HEAD_PARTS * shape.Q_HEADS + lane % shape.Q_HEADS
    head = kv_head * shape.GROUP + member
    live = (row < end_row) & (member < shape.GROUP)
    position = tl.load(positions + row, live, 0).to(tl.int32)
    text_ends = tl.minimum(tl.load(prefix_lengths + row, live, 0).to(tl.int32), position + ahead)
    ends = tl.where(live & (position >= root), root // shape.BLOCK_KEYS * shape.BLOCK_KEYS, text_ends)
    lowest = tl.maximum(0, position - window + 1)
    first_key = tl.min(tl.where(live, lowest, root)) // shape.BLOCK_KEYS * shape.BLOCK_KEYS
    last_end = tl.max(ends)
    pages += sequence * page_count
    index = (row.to(tl.int64) * (shape.KV_HEADS * shape.GROUP) + head) * slot_count
    if WALKS:
        wait_for_inputs(PDL)
        query = _load_queries(queries, row, head, live, shape, cache)
        peak, total, sums = _empty_state(ROWS * shape.Q_HEADS, shape)
        state = _empty_state(ROWS * shape.Q_HEADS, shape)
        for each in range(_chunk_of(first_key), tl.minimum(last_chunk, _chunk_of(last_end) + 1) + 1):
            peak, total, sums = _merged(peak, total, sums, state[0], state[1], state[2])
            state = _attend_chunk(
                each, first_key, last_end, query, queries.rows, groups,
                cache, pages, kv_head, lowest, ends, scale, shape,
            )  # fmt: skip
        _save_state(states, index, live, peak, total, sums, shape)
        _save_state(states, index + 1, live, state[0], state[1], state[2], shape)
    elif (chunk == last_chunk) | (_chunk_start(chunk + 1) > first_key):
        if PDL:
            prefetch_keys(cache, pages, kv_head, tl.maximum(first_key, _chunk_start(chunk)), root, shape)
        wait_for_inputs(PDL)
        query = _load_queries(queries, row, head, live, shape, cache)
        state = _attend_chunk(
            chunk, first_key, last_end, query, queries.rows, groups, cache, pages, kv_head, lowest, ends, scale, shape
        )
        _save_state(states, index + chunk, live, state[0], state[1], state[2], shape)


@triton.jit(
    do_not_specialize=["page_count", "depths", "slot_count", "window"],
    do_not_specialize_on_alignment=["pages", "row_count", "committed", "sequences", "positions", "ancestors"],
)
def _attend_paths(
    queries, sinks, groups, cache, states, output, pages, row_count, committed, sequences, positions, ancestors,
    page_count, depths, slot_count, window, scale, shape,
    LANES: tl.constexpr, WALKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per row and Q_HEADS query heads. A row that is no tree's node only merges. Padding gets zeros."""
    HEAD_PARTS: tl.constexpr = (shape.GROUP + shape.Q_HEADS - 1) // shape.Q_HEADS
    row = tl.program_id(0)
    kv_head = tl.program_id(1) // shape.VALUE_PARTS // HEAD_PARTS
    lane = tl.arange(0, LANES)
    member = tl.program_id(1) // shape.VALUE_PARTS % HEAD_PARTS * shape.Q_HEADS + lane
    head = kv_head * shape.GROUP + member
    live = (lane < shape.Q_HEADS) & (member < shape.GROUP)
    row_head = row.to(tl.int64) * (shape.KV_HEADS * shape.GROUP) + head
    result = tl.zeros((LANES, shape.BLOCK_VALUE // shape.VALUE_PARTS), tl.float32)
    if row < tl.load(row_count):
        sequence = tl.load(sequences + row)
        root = tl.load(committed + sequence).to(tl.int32)
        position = tl.load(positions + row).to(tl.int32)
        lowest = tl.maximum(0, position - window + 1)
        chunk = _chunk_of(root)
        index = row_head * slot_count
        query = _load_queries(queries, row + 0 * lane, head, live, shape, cache)
        wait_for_inputs(PDL)
        if WALKS:
            peak, total, sums = _saved_state(states, index, live, shape)
        else:
            peak, total, sums = _empty_state(LANES, shape)
            for each in tl.range(_chunk_of(lowest), chunk, num_stages=3):
                state = _saved_state(states, index + each, live, shape)
                peak, total, sums = _merged(peak, total, sums, state[0], state[1], state[2])
        last_peak, last_total, last_sums = _saved_state(states, index + (1 if WALKS else chunk), live, shape)
        if position >= root:
            for start in range(root // shape.BLOCK_KEYS * shape.BLOCK_KEYS, position + 1, shape.BLOCK_KEYS):
                if start == _chunk_start(chunk + 1):
                    peak, total, sums = _merged(peak, total, sums, last_peak, last_total, last_sums)
                    last_peak, last_total, last_sums = _empty_state(LANES, shape)
                    chunk += 1
                key = start + tl.arange(0, shape.BLOCK_KEYS)
                on_path = (key >= root) & (key <= position)
                node = tl.load(ancestors + row.to(tl.int64) * depths + position - key, on_path, 0)
                kv_index = tl.where(on_path, root + node, key)
                seen = (key >= lowest) & (key <= position)
                last_peak, last_total, last_sums = _attend_block(
                    last_peak, last_total, last_sums, query, queries.rows, cache, pages + sequence * page_count,
                    kv_head, kv_index, seen, _in_groups(seen[None, :], groups, query, key), scale, shape,
                )  # fmt: skip
        peak, total, sums = _merged(peak, total, sums, last_peak, last_total, last_sums)
        if sinks is not None:
            sink = tl.load(sinks + head, live, 0.0).to(tl.float32) * LOG2_E
            peak, total, sums = _merged(peak, total, sums, sink, 1.0, result)
        result = sums / total[:, None]
    else:
        wait_for_inputs(PDL)
    channel = _value_channels(shape)
    at = output + row_head[:, None] * shape.VALUE_DIM + channel
    tl.store(at, result.to(output.dtype.element_ty), live[:, None] & (channel < shape.VALUE_DIM))


def attend(
    card: Card,
    queries: Heads,
    unstored: tuple[Heads, Heads] | None,
    cache: Tensor,
    kv: KVSpec,
    metadata: AttentionMetadata,
    spec: AttentionSpec,
    groups: Groups | None = None,
) -> Tensor:
    """`unstored` are keys and values to write on the way, which is possible only if all rows are trees' nodes."""
    batch = metadata.rows
    rows, width = queries.rows.shape
    heads = width // kv.head_dim
    shape = shape_of(card, kv, heads // kv.heads, spec.softcap)
    q_heads = shape.Q_HEADS.value
    head_parts = kv.heads * triton.cdiv(heads // kv.heads, q_heads) * shape.VALUE_PARTS.value
    # Tensor cores take at least 16 lanes. Without them, a padding lane costs as much as a real one.
    least_lanes = 16 if card.tensor_cores else max(4, q_heads)
    most_lanes = 4096 // power_of_two(kv.head_dim, 16) if card.tensor_cores and card.large_tiles else least_lanes
    lanes = max(least_lanes, min(32, most_lanes, power_of_two(metadata.longest * q_heads)))
    tiles = triton.cdiv(metadata.longest, lanes // q_heads)
    walks = rows > _MAX_SPLIT_ROWS
    page_count = batch.pages.shape[1]
    slot_count = 2 if walks else _chunk_count(page_count * PAGE_SIZE) + 1
    peaks, totals = (cache.new_empty(rows, heads, slot_count, dtype=torch.float32) for _ in range(2))
    states = _States(peaks, totals, peaks.new_empty(*peaks.shape, kv.dims[1]))
    window = spec.window or _NO_WINDOW
    ahead = 1 if spec.causal else window  # under a bidirectional mask, how far past itself a row sees
    scale = spec.scale * LOG2_E.value
    # A latent is wide, so its sums need more threads to fit in their registers.
    threads = {"num_warps": 8 if kv.latent else 4, "maxnreg": None if kv.latent and card.tensor_cores else 255}
    output = cache.new_empty(rows, heads * kv.dims[1])
    launch(
        _attend_committed,
        (len(batch.starts) * tiles, head_parts, (1 if walks else slot_count) + bool(unstored)),
        card,
        *(queries, *(unstored or (None, None)), groups, cache, states),
        *(batch.pages, batch.offsets, batch.committed, metadata.positions, metadata.prefix_lengths, metadata.slots),
        *(page_count, tiles, slot_count, window, ahead, scale, shape),
        ROWS=lanes // q_heads,
        WALKS=walks,
        num_stages=1 if kv.latent else 2,
        **threads,
    )
    launch(
        _attend_paths,
        (rows, head_parts),
        card,
        *(queries, spec.sinks, groups, cache, states, output),
        *(batch.pages, batch.offsets[-1:], batch.committed, metadata.sequences, metadata.positions, metadata.ancestors),
        *(page_count, metadata.ancestors.stride(0), slot_count, window, scale, shape),
        LANES=least_lanes,
        WALKS=walks,
        num_stages=1,
        **threads,
    )
    return output
