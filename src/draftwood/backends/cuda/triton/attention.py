"""Tree attention over the paged KV cache, fused with the heads' norms, RoPE and the cache write.

Keys are cut by their *absolute position* into blocks, and the blocks into chunks. A chunk's blocks are folded into an
online softmax in order, and the chunks are merged in order. A key that a row may not see changes no bit of that.

`_attend_committed` takes the blocks that several rows share: for a tree's nodes, those that are wholly committed.
`_attend_paths` resumes each node's last chunk, with its ancestors gathered into their positions, and merges. So every
row takes the very steps that plain decoding would, whatever its tree, its batch and its place in a prefill.

A *lane* is one query head of one row. A program's lanes share a KV head, and are the rows of its matrix products.
"""
# mypy: ignore-errors

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.base import AttentionSpec
from draftwood.backends.cuda.layout import AttentionMetadata
from draftwood.backends.cuda.ops import Card
from draftwood.backends.cuda.triton.rowwise import Rows, launch, load_rows, normalized, wait_for_inputs
from draftwood.cache.specs import KVSpec
from draftwood.core.batch import PAGE_SIZE
from draftwood.core.buckets import power_of_two

PAGE = tl.constexpr(PAGE_SIZE)
MASKED = tl.constexpr(-1e30)  # a hidden key's score; finite, so that a chunk with no visible key gives no NaN
_STORED_ROWS = 16  # in one program
_MAX_Q_HEADS = 8  # in one program
_MAX_SPLIT_ROWS = 128  # more rows than this fill a GPU, so one program takes all of their chunks
_NO_WINDOW = 2**30


class Heads(NamedTuple):
    """Queries, keys or values, with the norm and the rotation that the kernel which reads them must still apply."""

    rows: Rows
    norm: Tensor | None
    eps: float
    rotations: Tensor | None  # from `Rotations.table`
    PAIRS: tl.constexpr  # of channels that are rotated


class _Shape(NamedTuple):
    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # query heads for each KV head
    Q_HEADS: tl.constexpr  # how many of those one program takes
    DIM: tl.constexpr
    BLOCK_DIM: tl.constexpr
    BLOCK_KEYS: tl.constexpr


class _States(NamedTuple):
    """The online softmax of each row, head and chunk. With WALKS, slot 0 has the merged chunks, and 1 the last."""

    peaks: Tensor  # [rows, heads, slots]
    totals: Tensor
    sums: Tensor  # [rows, heads, slots, head_dim]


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
def _load_heads(heads, row, head, live, shape, DTYPE: tl.constexpr):
    """[lanes, BLOCK_DIM], for a row and a head in each lane."""
    channel = tl.arange(0, shape.BLOCK_DIM)[None, :]
    mask = live[:, None] & (channel < shape.DIM)
    x = load_rows(heads.rows, row[:, None], head[:, None] * shape.DIM + channel, mask, DTYPE)
    if heads.norm is not None:
        weights = tl.load(heads.norm + channel, channel < shape.DIM, 0.0)
        x = normalized(x, weights, heads.eps, shape.DIM).to(DTYPE).to(tl.float32)
    if heads.rotations is not None:
        first = channel < heads.PAIRS
        rotated = channel < 2 * heads.PAIRS
        pair = channel % heads.PAIRS
        partner = tl.gather(x, tl.broadcast_to(tl.where(first, pair + heads.PAIRS, pair), x.shape), 1)
        at = heads.rotations + row.to(tl.int64)[:, None] * (2 * heads.PAIRS) + pair
        cos = tl.load(at, live[:, None], 0.0)
        sin = tl.load(at + heads.PAIRS, live[:, None], 0.0)
        x = tl.where(rotated, x * cos + tl.where(first, -partner, partner) * sin, x)
    return x.to(DTYPE)


@triton.jit
def _store_heads(keys, values, cache, slots, row, kv_head, live, shape):
    channel = tl.arange(0, shape.BLOCK_DIM)[None, :]
    mask = live[:, None] & (channel < shape.DIM)
    head = kv_head + 0 * row
    at = cache + ((tl.load(slots + row, live, 0) * 2 * shape.KV_HEADS + head) * shape.DIM)[:, None] + channel
    tl.store(at, _load_heads(keys, row, head, live, shape, cache.dtype.element_ty), mask)
    tl.store(at + shape.KV_HEADS * shape.DIM, _load_heads(values, row, head, live, shape, cache.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots"])
def _store(keys, values, cache, slots, rows, shape, ROWS: tl.constexpr, PDL: tl.constexpr):
    """One program per ROWS rows and KV head."""
    wait_for_inputs(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    _store_heads(keys, values, cache, slots, row, tl.program_id(1), row < rows, shape)


@triton.jit
def _empty_state(LANES: tl.constexpr, shape):
    sums = tl.zeros((LANES, shape.BLOCK_DIM), tl.float32)
    return tl.full((LANES,), MASKED, tl.float32), tl.zeros((LANES,), tl.float32), sums


@triton.jit
def _attend_block(peak, total, sums, query, cache, pages, kv_head, kv_index, written, visible, scale, shape):
    """Fold one block of keys into the online softmax. `kv_index` says where the key of each position is kept."""
    channel = tl.arange(0, shape.BLOCK_DIM)[None, :]
    slot = tl.load(pages + kv_index // PAGE, written, 0) * PAGE + kv_index % PAGE
    at = cache + ((slot * 2 * shape.KV_HEADS + kv_head) * shape.DIM)[:, None] + channel
    mask = written[:, None] & (channel < shape.DIM)
    scores = tl.dot(query, tl.trans(tl.load(at, mask, 0.0)), input_precision="ieee")
    scores = tl.where(visible, scores * scale, MASKED)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.where(visible, tl.exp2(scores - new_peak[:, None]), 0.0).to(query.dtype)
    decay = tl.exp2(peak - new_peak)
    # A product with ones gives every column the weights' sum, in an order that no layout changes.
    ones = tl.full((shape.BLOCK_KEYS, 16), 1.0, tl.float32).to(query.dtype)
    total = total * decay + tl.max(tl.dot(weights, ones, input_precision="ieee"), 1)
    values = tl.load(at + shape.KV_HEADS * shape.DIM, mask, 0.0)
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
    channel = tl.arange(0, shape.BLOCK_DIM)[None, :]
    tl.store(states.peaks + index, peak, live)
    tl.store(states.totals + index, total, live)
    tl.store(states.sums + index[:, None] * shape.DIM + channel, sums, live[:, None] & (channel < shape.DIM))


@triton.jit
def _saved_state(states, index, live, shape):
    channel = tl.arange(0, shape.BLOCK_DIM)[None, :]
    sums = tl.load(states.sums + index[:, None] * shape.DIM + channel, live[:, None] & (channel < shape.DIM), 0.0)
    return tl.load(states.peaks + index, live, 0.0), tl.load(states.totals + index, live, 1.0), sums


@triton.jit
def _attend_chunk(chunk, first_key, last_end, query, cache, pages, kv_head, lowest, ends, scale, shape):
    """The state after this chunk's keys. Each lane sees those from its `lowest` up to its end."""
    peak, total, sums = _empty_state(query.shape[0], shape)
    stop = tl.minimum(last_end, _chunk_start(chunk + 1))
    for start in range(tl.maximum(first_key, _chunk_start(chunk)), stop, shape.BLOCK_KEYS):
        key = start + tl.arange(0, shape.BLOCK_KEYS)
        visible = (key[None, :] >= lowest[:, None]) & (key[None, :] < ends[:, None])
        peak, total, sums = _attend_block(
            peak, total, sums, query, cache, pages, kv_head, key, key < stop, visible, scale, shape
        )
    return peak, total, sums


# Compiling a specialisation for an argument that changes from pass to pass would stall a round.
@triton.jit(
    do_not_specialize=["page_count", "tiles", "slot_count", "window", "ahead"],
    do_not_specialize_on_alignment=["pages", "offsets", "committed", "positions", "prefix_lengths", "slots"],
)
def _attend_committed(
    queries, keys, values, cache, states, pages, offsets, committed, positions, prefix_lengths, slots,
    page_count, tiles, slot_count, window, ahead, scale, shape,
    ROWS: tl.constexpr, WALKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per ROWS rows of a sequence, Q_HEADS query heads, and chunk unless it WALKS them all.

    If `keys` are given, the last programs write this pass's keys and values. No other program here may need them.
    """
    wait_for_inputs(PDL)
    HEAD_PARTS: tl.constexpr = (shape.GROUP + shape.Q_HEADS - 1) // shape.Q_HEADS
    sequence = tl.program_id(0) // tiles
    first_row = tl.load(offsets + sequence).to(tl.int32) + tl.program_id(0) % tiles * ROWS
    end_row = tl.load(offsets + sequence + 1).to(tl.int32)
    kv_head = tl.program_id(1) // HEAD_PARTS
    chunk = tl.program_id(2)
    if first_row >= end_row:
        return
    if keys is not None:  # noqa: SIM102 - this branch is taken at compile time
        if chunk == tl.num_programs(2) - 1:
            own = first_row + tl.arange(0, ROWS)
            stored = own < tl.where(tl.program_id(1) % HEAD_PARTS == 0, end_row, 0)
            _store_heads(keys, values, cache, slots, own, kv_head, stored, shape)
            return
    root = tl.load(committed + sequence).to(tl.int32)
    last_chunk = _chunk_of(root)
    if chunk > last_chunk:
        return

    lane = tl.arange(0, ROWS * shape.Q_HEADS)
    row = first_row + lane // shape.Q_HEADS
    member = tl.program_id(1) % HEAD_PARTS * shape.Q_HEADS + lane % shape.Q_HEADS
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
        query = _load_heads(queries, row, head, live, shape, cache.dtype.element_ty)
        peak, total, sums = _empty_state(ROWS * shape.Q_HEADS, shape)
        for each in range(_chunk_of(first_key), tl.minimum(last_chunk, _chunk_of(last_end) + 1)):
            state = _attend_chunk(each, first_key, last_end, query, cache, pages, kv_head, lowest, ends, scale, shape)
            peak, total, sums = _merged(peak, total, sums, state[0], state[1], state[2])
        _save_state(states, index, live, peak, total, sums, shape)
        state = _attend_chunk(last_chunk, first_key, last_end, query, cache, pages, kv_head, lowest, ends, scale, shape)
        _save_state(states, index + 1, live, state[0], state[1], state[2], shape)
    elif (chunk == last_chunk) | (_chunk_start(chunk + 1) > first_key):
        query = _load_heads(queries, row, head, live, shape, cache.dtype.element_ty)
        state = _attend_chunk(chunk, first_key, last_end, query, cache, pages, kv_head, lowest, ends, scale, shape)
        _save_state(states, index + chunk, live, state[0], state[1], state[2], shape)


@triton.jit(
    do_not_specialize=["page_count", "depths", "slot_count", "window"],
    do_not_specialize_on_alignment=["pages", "row_count", "committed", "sequences", "positions", "ancestors"],
)
def _attend_paths(
    queries, cache, states, output, pages, row_count, committed, sequences, positions, ancestors,
    page_count, depths, slot_count, window, scale, shape,
    LANES: tl.constexpr, WALKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per row and Q_HEADS query heads. A row that is no tree's node only merges. Padding gets zeros."""
    wait_for_inputs(PDL)
    HEAD_PARTS: tl.constexpr = (shape.GROUP + shape.Q_HEADS - 1) // shape.Q_HEADS
    row = tl.program_id(0)
    kv_head = tl.program_id(1) // HEAD_PARTS
    lane = tl.arange(0, LANES)
    member = tl.program_id(1) % HEAD_PARTS * shape.Q_HEADS + lane
    head = kv_head * shape.GROUP + member
    live = (lane < shape.Q_HEADS) & (member < shape.GROUP)
    row_head = row.to(tl.int64) * (shape.KV_HEADS * shape.GROUP) + head
    result = tl.zeros((LANES, shape.BLOCK_DIM), tl.float32)
    if row < tl.load(row_count):
        sequence = tl.load(sequences + row)
        root = tl.load(committed + sequence).to(tl.int32)
        position = tl.load(positions + row).to(tl.int32)
        lowest = tl.maximum(0, position - window + 1)
        chunk = _chunk_of(root)
        index = row_head * slot_count
        if WALKS:
            peak, total, sums = _saved_state(states, index, live, shape)
        else:
            peak, total, sums = _empty_state(LANES, shape)
            for each in tl.range(_chunk_of(lowest), chunk, num_stages=3):
                state = _saved_state(states, index + each, live, shape)
                peak, total, sums = _merged(peak, total, sums, state[0], state[1], state[2])
        last_peak, last_total, last_sums = _saved_state(states, index + (1 if WALKS else chunk), live, shape)
        if position >= root:
            query = _load_heads(queries, row + 0 * lane, head, live, shape, cache.dtype.element_ty)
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
                    last_peak, last_total, last_sums, query, cache, pages + sequence * page_count,
                    kv_head, kv_index, seen, seen[None, :], scale, shape,
                )  # fmt: skip
        peak, total, sums = _merged(peak, total, sums, last_peak, last_total, last_sums)
        result = sums / total[:, None]
    channel = tl.arange(0, shape.BLOCK_DIM)[None, :]
    at = output + row_head[:, None] * shape.DIM + channel
    tl.store(at, result.to(output.dtype.element_ty), live[:, None] & (channel < shape.DIM))


def _shape(card: Card, kv: KVSpec, group: int) -> _Shape:
    """A block of keys and values must fit in shared memory twice over. Its size follows from the card and the model."""
    block_dim = power_of_two(kv.head_dim, 16)
    block_keys = min(64, max(16, 8192 // block_dim)) if card.tensor_cores else 16
    q_heads = min(power_of_two(group), _MAX_Q_HEADS)
    return _Shape(*map(tl.constexpr, (kv.heads, group, q_heads, kv.head_dim, block_dim, block_keys)))


def store(card: Card, keys: Heads, values: Heads, cache: Tensor, kv: KVSpec, slots: Tensor) -> None:
    grid = triton.cdiv(len(slots), _STORED_ROWS), kv.heads
    launch(_store, grid, card, keys, values, cache, slots, len(slots), _shape(card, kv, 1), ROWS=_STORED_ROWS)


def attend(
    card: Card,
    queries: Heads,
    unstored: tuple[Heads, Heads] | None,
    cache: Tensor,
    kv: KVSpec,
    metadata: AttentionMetadata,
    spec: AttentionSpec,
) -> Tensor:
    """`unstored` are keys and values to write on the way, which is possible only if all rows are trees' nodes."""
    batch = metadata.rows
    _, rows, width = queries.rows.data.shape
    heads = width // kv.head_dim
    shape = _shape(card, kv, heads // kv.heads)
    q_heads = shape.Q_HEADS.value
    head_parts = kv.heads * triton.cdiv(heads // kv.heads, q_heads)
    # Tensor cores take at least 16 lanes. Without them, a padding lane costs as much as a real one.
    least_lanes = 16 if card.tensor_cores else max(4, q_heads)
    most_lanes = 4096 // shape.BLOCK_DIM.value if card.tensor_cores and card.large_tiles else least_lanes
    lanes = max(least_lanes, min(32, most_lanes, power_of_two(metadata.longest * q_heads)))
    tiles = triton.cdiv(metadata.longest, lanes // q_heads)
    walks = rows > _MAX_SPLIT_ROWS
    page_count = batch.pages.shape[1]
    slot_count = 2 if walks else _chunk_count(page_count * PAGE_SIZE) + 1
    peaks, totals = (cache.new_empty(rows, heads, slot_count, dtype=torch.float32) for _ in range(2))
    states = _States(peaks, totals, peaks.new_empty(*peaks.shape, kv.head_dim))
    window = spec.window or _NO_WINDOW
    ahead = 1 if spec.causal else window  # under a bidirectional mask, how far past itself a row sees
    scale = spec.scale * math.log2(math.e)
    output = cache.new_empty(rows, width)
    launch(
        _attend_committed,
        (len(batch.starts) * tiles, head_parts, (1 if walks else slot_count) + bool(unstored)),
        card,
        *(queries, *(unstored or (None, None)), cache, states),
        *(batch.pages, batch.offsets, batch.committed, metadata.positions, metadata.prefix_lengths, metadata.slots),
        *(page_count, tiles, slot_count, window, ahead, scale, shape),
        ROWS=lanes // q_heads,
        WALKS=walks,
        num_stages=2,
        maxnreg=255,
    )
    launch(
        _attend_paths,
        (rows, head_parts),
        card,
        *(queries, cache, states, output),
        *(batch.pages, batch.offsets[-1:], batch.committed, metadata.sequences, metadata.positions, metadata.ancestors),
        *(page_count, metadata.ancestors.stride(0), slot_count, window, scale, shape),
        LANES=least_lanes,
        WALKS=walks,
        num_stages=1,
        maxnreg=255,
    )
    return output
