"""Recurrent layers over draft trees. They follow each sequence's `StatePlan`, as laid out by `layout.state_plans`.

Every token takes the same step from its parent's state, whether it is prefilled, decoded or a tree's node, so its bits
depend on nothing else. A state is updated from a token's record just as it was when the record was written.
"""
# mypy: ignore-errors

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.base import DeltaHeads
from draftwood.backends.cuda.layout import AttentionMetadata
from draftwood.backends.cuda.ops import Card
from draftwood.backends.cuda.triton.rowwise import (
    Heads,
    Rows,
    activated,
    launch,
    load_heads,
    load_rows,
    ordered_sum,
    triton_dtype,
    wait_for_inputs,
)
from draftwood.cache.specs import StateSpec
from draftwood.core.buckets import power_of_two

_CHANNELS, _ROWS = 64, 16  # of a convolution, at a time
_STRIP = 8  # of a head's values, in one program
KEY_RUN = tl.constexpr(16)
_FIXED = ["plan_size", "tree", "depths"]
_UNALIGNED = ["plans", "offsets", "starts", "committed", "positions", "ancestors", "parents"]


class _Sequence(NamedTuple):
    """One sequence of a pass, as a layer sees it. Tokens are named by their KV indices."""

    first_row: tl.tensor
    start: tl.tensor  # the first row's index
    end: tl.tensor
    root: tl.tensor  # the tree's first index
    length: tl.tensor  # how many tokens the state at `source` has absorbed
    first_recorded: tl.tensor  # of the pass's tokens
    source: tl.tensor  # an address
    store_count: tl.tensor
    stores: tl.tensor  # points to pairs: a length, and the address for the state after that many tokens
    records: tl.tensor  # points to addresses


@triton.jit
def _sequence(plans, plan_size, offsets, starts, committed, number):
    plan = plans + number * plan_size
    first_row = tl.load(offsets + number).to(tl.int32)
    start = tl.load(starts + number).to(tl.int32)
    end = start + tl.load(offsets + number + 1).to(tl.int32) - first_row
    root = tl.load(committed + number).to(tl.int32)
    length, first_recorded = tl.load(plan).to(tl.int32), tl.load(plan + 1).to(tl.int32)
    count = tl.load(plan + 3).to(tl.int32)
    stores = plan + 4
    return _Sequence(
        first_row, start, end, root, length, first_recorded, tl.load(plan + 2), count, stores, stores + 2 * count
    )


@triton.jit
def _record(seq, index, mask):
    """The address of that token's record."""
    place = index - seq.length - tl.where(index < seq.start, 0, seq.first_recorded - seq.start)
    return tl.load(seq.records + place, mask, 0)


@triton.jit
def _floats(address, offset):
    """Every part of a state or a record starts on a multiple of four numbers."""
    return tl.multiple_of((address + 4 * tl.cast(offset, tl.int64)).to(tl.pointer_type(tl.float32)), 16)


class _Convolution(NamedTuple):
    state_offset: int
    record_offset: int
    CHANNELS: tl.constexpr
    TAPS: tl.constexpr


@triton.jit
def _inputs_at(x, seq, index, live, channel, layer, DTYPE: tl.constexpr):
    """A convolution's inputs at these indices: from this pass, from the records, or from the state."""
    inside = (channel < layer.CHANNELS)[None, :]
    is_new = index >= seq.start
    row = seq.first_row + index - seq.start
    new = load_rows(x, row[:, None], channel[None, :], (live & is_new)[:, None] & inside, DTYPE)
    is_recorded = ~is_new & (index >= seq.length)
    address = tl.where(is_recorded, _record(seq, index, live & is_recorded), seq.source)
    in_state = layer.state_offset + (index - seq.length + layer.TAPS - 1) * _padded(layer.CHANNELS)
    offset = tl.where(is_recorded, layer.record_offset, in_state)
    old = tl.load(_floats(address, offset)[:, None] + channel[None, :], (live & ~is_new)[:, None] & inside, 0.0)
    return tl.where(is_new[:, None], new, old)


@triton.constexpr_function
def _padded(width: int) -> int:
    """As in `StateSpec`."""
    return -(-width // 32) * 32


@triton.jit(do_not_specialize=_FIXED, do_not_specialize_on_alignment=_UNALIGNED)
def _convolve(
    x, weight, bias, output, plans, offsets, starts, committed, positions, ancestors,
    plan_size, depths, layer, HISTORY: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per BLOCK of channels and sequence. Its state is the last TAPS - 1 inputs, and a record one input."""
    DTYPE: tl.constexpr = output.dtype.element_ty
    CHANNELS: tl.constexpr = layer.CHANNELS
    TAPS: tl.constexpr = layer.TAPS
    seq = _sequence(plans, plan_size, offsets, starts, committed, tl.program_id(1))
    wait_for_inputs(PDL)
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (channel < CHANNELS)[None, :]
    for first in range(seq.start, seq.end, ROWS):
        index = first + tl.arange(0, ROWS)
        live = index < seq.end
        row = (seq.first_row + index - seq.start).to(tl.int64)
        position = tl.load(positions + row, live, 0).to(tl.int32)
        total = tl.zeros((ROWS, BLOCK), tl.float32) + tl.load(bias + channel[None, :], inside, 0.0)
        for tap in tl.static_range(TAPS):
            earlier = position - (TAPS - 1 - tap)
            in_tree = live & (earlier >= seq.root)
            node = tl.load(ancestors + row * depths + (TAPS - 1 - tap), in_tree, 0)
            earlier = tl.where(in_tree, seq.root + node, earlier)
            inputs = _inputs_at(x, seq, earlier, live, channel, layer, DTYPE)
            total += inputs * tl.load(weight + channel[None, :] * TAPS + tap, inside, 0.0)
        recorded = live & (index >= seq.first_recorded)
        record = _floats(_record(seq, index, recorded), layer.record_offset)
        tl.store(record[:, None] + channel[None, :], inputs, recorded[:, None] & inside)
        if ACTIVATION is not None:
            total = activated(total.to(DTYPE).to(tl.float32), None, ACTIVATION)
        tl.store(output + row[:, None] * CHANNELS + channel[None, :], total.to(DTYPE), live[:, None] & inside)
    # The first of the stored states may overwrite the source, so it comes last.
    kept = tl.arange(0, HISTORY)
    for number in range(seq.store_count - 1, -1, -1):
        address = tl.load(seq.stores + 2 * number + 1)
        if address != 0:
            index = tl.load(seq.stores + 2 * number).to(tl.int32) - (TAPS - 1) + kept
            last = _inputs_at(x, seq, index, kept < TAPS - 1, channel, layer, DTYPE)
            tl.debug_barrier()
            at = _floats(address, layer.state_offset) + kept[:, None] * _padded(CHANNELS) + channel[None, :]
            tl.store(at, last, (kept < TAPS - 1)[:, None] & inside)


def convolve(
    card: Card,
    x: Rows,
    weight: Tensor,
    bias: Tensor,
    activation: str | None,
    metadata: AttentionMetadata,
    before: StateSpec,
    dtype: torch.dtype,
) -> Tensor:
    """`before` is what the earlier layers take of a state and of a record."""
    batch, channels = metadata.rows, len(bias)
    taps = len(weight) // channels
    output = weight.new_empty(x.shape, dtype=dtype)
    launch(
        _convolve,
        (triton.cdiv(channels, _CHANNELS), len(batch.starts)),
        card,
        *(x, weight, bias, output, batch.state_plans, batch.offsets, batch.starts, batch.committed),
        *(metadata.positions, metadata.ancestors, batch.state_plans.stride(0), metadata.ancestors.stride(0)),
        _Convolution(before.state_size, before.record_size, tl.constexpr(channels), tl.constexpr(taps)),
        HISTORY=power_of_two(taps - 1),
        ACTIVATION=activation,
        BLOCK=_CHANNELS,
        ROWS=_ROWS if taps <= 4 else _ROWS // 4,  # every tap's inputs are in registers at once
        num_warps=8,
        maxnreg=255,
    )
    return output


class _Shape(NamedTuple):
    HEADS: tl.constexpr
    KEY_HEADS: tl.constexpr
    KEY_DIM: tl.constexpr
    BLOCK_KEYS: tl.constexpr
    VALUE_DIM: tl.constexpr
    STRIP: tl.constexpr
    CORRECTS: tl.constexpr  # whether it is the delta rule. If not, it is Mamba-2


class _Steps(NamedTuple):
    """What each token's step needs besides its value, in float32."""

    vectors: Tensor  # [rows, key heads, 2, BLOCK_KEYS]: the query and the key
    overlaps: Tensor  # [rows, key heads]: their dot product
    gates: Tensor  # [rows, heads, 2]: the decay and beta


@triton.jit
def _prepare(
    queries, keys, decay_inputs, beta_inputs, rates, biases, steps, shape,
    GROUP: tl.constexpr, DTYPE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per row and key head. It does what need not wait for the token before."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64) + tl.zeros((1,), tl.int64)
    key_head = tl.program_id(1) + tl.zeros((1,), tl.int32)
    query = load_heads(queries, row, key_head, row >= 0, shape.KEY_DIM, shape.BLOCK_KEYS, DTYPE).to(tl.float32)
    key = load_heads(keys, row, key_head, row >= 0, shape.KEY_DIM, shape.BLOCK_KEYS, DTYPE).to(tl.float32)
    own = (row * shape.KEY_HEADS + key_head)[:, None]
    at = steps.vectors + own * (2 * shape.BLOCK_KEYS) + tl.arange(0, shape.BLOCK_KEYS)[None, :]
    tl.store(at, query)
    tl.store(at + shape.BLOCK_KEYS, key)
    tl.store(steps.overlaps + own, ordered_sum(query * key))

    head = key_head * GROUP + tl.arange(0, GROUP)
    live = head < shape.HEADS
    time = load_rows(decay_inputs, row, head, live, DTYPE) + tl.load(biases + head, live, 0.0)
    time = _softplus(time)
    beta = tl.sigmoid(load_rows(beta_inputs, row, head, live, DTYPE)) if shape.CORRECTS else time
    at = steps.gates + (row * shape.HEADS + head) * 2
    tl.store(at, tl.exp(-tl.load(rates + head, live, 0.0) * time), live)
    tl.store(at + 1, beta, live)


@triton.jit
def _softplus(x):
    """Below -5, adding the exponential to 1 would lose its digits."""
    power = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(x < -5, power * (1 - power * (0.5 - power / 3)), tl.log(1 + power))


@triton.jit
def _strip_keys(shape):
    """The key of each number of a strip, whose rows have a run of keys for each value, then the next run, and so on.

    A load of this shape gives each thread a single value's numbers, so that a sum over the keys needs few shuffles.
    """
    run = tl.arange(0, shape.BLOCK_KEYS // KEY_RUN * shape.STRIP)[:, None] // shape.STRIP
    return run * KEY_RUN + tl.arange(0, KEY_RUN)[None, :]


@triton.jit
def _sum_over_keys(x, shape):
    """[STRIP, 1]. Like `ordered_sum`, it adds pairs."""
    for _ in tl.static_range(20):
        if x.shape[0] > shape.STRIP:
            x = tl.sum(tl.reshape(x, (2, x.shape[0] // 2, KEY_RUN)), 0)
    return ordered_sum(x)


@triton.jit
def _updated(state, decay, key, update):
    repeated = tl.broadcast_to(update[None, :, :], (state.shape[0] // update.shape[0], update.shape[0], KEY_RUN))
    return tl.fma(key, tl.reshape(repeated, state.shape), decay * state)


@triton.jit
def _record_parts(seq, index, offset, column, shape):
    """Pointers to this strip's update, to the key and to the decay."""
    update = _floats(_record(seq, index, True), offset)
    key = update + _padded(shape.VALUE_DIM)
    return update + column, key + _strip_keys(shape), key + shape.KEY_DIM


@triton.jit
def _replayed(state, seq, index, record_offset, column, shape):
    update, key, decay = _record_parts(seq, index, record_offset, column, shape)
    return _updated(state, tl.load(decay), tl.load(key, _strip_keys(shape) < shape.KEY_DIM, 0.0), tl.load(update))


@triton.jit
def _step(state, values, steps, output, row, head, key_head, column, shape):
    """Write one row's output, from its parent's state. Returns its record: the decay, the key and the update."""
    row = tl.cast(row, tl.int64)
    own = row * shape.KEY_HEADS + key_head
    vectors = steps.vectors + own * (2 * shape.BLOCK_KEYS) + _strip_keys(shape)
    query, key = tl.load(vectors), tl.load(vectors + shape.BLOCK_KEYS)
    gates = steps.gates + (row * shape.HEADS + head) * 2
    decay, beta, overlap = tl.load(gates), tl.load(gates + 1), tl.load(steps.overlaps + own)
    channel = head * shape.VALUE_DIM + column
    value = load_rows(values, row, channel, column < shape.VALUE_DIM, output.dtype.element_ty)
    update = beta * (value - decay * _sum_over_keys(key * state, shape) if shape.CORRECTS else value)
    result = decay * _sum_over_keys(query * state, shape) + overlap * update
    at = output + row * (shape.HEADS * shape.VALUE_DIM) + channel
    tl.store(at, result.to(output.dtype.element_ty), column < shape.VALUE_DIM)
    return decay, key, update


@triton.jit
def _write_record(record, seq, index, record_offset, column, shape):
    """All strips of a head write the same key and decay, so that each can read its own back."""
    update, key, decay = _record_parts(seq, index, record_offset, column, shape)
    tl.store(decay, record[0])
    tl.store(key, record[1], _strip_keys(shape) < shape.KEY_DIM)
    tl.store(update, record[2])
    tl.debug_barrier()


@triton.jit(do_not_specialize=_FIXED, do_not_specialize_on_alignment=_UNALIGNED)
def _delta_rule(
    values, steps, key_heads, output, plans, offsets, starts, committed, positions, ancestors, parents,
    plan_size, depths, tree, state_offset, record_offset, shape, TREE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per strip of a head's state, head and sequence. The strip stays in registers.

    The tree is walked depth first. To go back, the strip starts again from the root's, and replays a path's records.
    """
    strip, head, number = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    seq = _sequence(plans, plan_size, offsets, starts, committed, number)
    if seq.start == seq.end:
        return
    key_head = tl.load(key_heads + head)
    column = strip * shape.STRIP + tl.arange(0, shape.STRIP)[:, None]
    keys = _strip_keys(shape)
    values_of_keys = strip * shape.STRIP + tl.arange(0, keys.shape[0])[:, None] % shape.STRIP
    in_state = (head * _padded(shape.VALUE_DIM) + values_of_keys) * shape.KEY_DIM + keys
    record_offset += head * (_padded(shape.VALUE_DIM) + _padded(shape.KEY_DIM + 1))
    state = tl.load(_floats(seq.source, state_offset) + in_state, keys < shape.KEY_DIM, 0.0)
    wait_for_inputs(PDL)

    absorbed = seq.length
    for store in range(seq.store_count):
        stop = tl.load(seq.stores + 2 * store).to(tl.int32)
        for index in range(absorbed, tl.minimum(stop, seq.start)):
            state = _replayed(state, seq, index, record_offset, column, shape)
        for index in range(tl.maximum(absorbed, seq.start), stop):
            record = _step(
                state, values, steps, output, seq.first_row + index - seq.start, head, key_head, column, shape
            )
            if index >= seq.first_recorded:
                _write_record(record, seq, index, record_offset, column, shape)
            state = _updated(state, record[0], record[1], record[2])
        absorbed = stop
        address = tl.load(seq.stores + 2 * store + 1)
        if address != 0:
            tl.store(_floats(address, state_offset) + in_state, state, keys < shape.KEY_DIM)

    first_node = tl.maximum(0, seq.start - seq.root)
    nodes = tl.arange(0, TREE)
    parents += number * tree
    above = tl.load(parents + nodes, (nodes >= first_node) & (nodes < seq.end - seq.root), TREE).to(tl.int32)
    turns = tl.where(above < first_node, 1, 0)  # for a node that can take its step, 1 more than its parent's turn
    at_root = state
    current = -1  # the node that `state` has absorbed last
    for turn in range(1, seq.end - seq.root - first_node + 1):
        priority = tl.where((turns > 0) & (above == current), TREE + 2, turns)
        node = tl.max(priority * TREE + nodes) % TREE
        turns = tl.where(above == node, turn + 1, tl.where(nodes == node, 0, turns))
        row = seq.first_row + seq.root + node - seq.start
        parent = tl.load(parents + node).to(tl.int32)
        if parent != current:
            missing = tl.load(positions + row).to(tl.int32) - seq.root
            if tl.load(parents + parent, parent >= 0, -2) == current:
                missing = 1
            else:
                state = at_root
            for height in range(missing, 0, -1):
                ancestor = seq.root + tl.load(ancestors + row * depths + height)
                state = _replayed(state, seq, ancestor, record_offset, column, shape)
            current = parent
        record = _step(state, values, steps, output, row, head, key_head, column, shape)
        _write_record(record, seq, seq.root + node, record_offset, column, shape)


@cache
def _on_device(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept for good, since captured graphs point to it."""
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def delta_rule(
    card: Card,
    queries: Heads,
    keys: Heads,
    values: Rows,
    decay_inputs: Rows,
    beta_inputs: Rows | None,
    heads: DeltaHeads,
    metadata: AttentionMetadata,
    before: StateSpec,
    dtype: torch.dtype,
) -> Tensor:
    """With no `beta_inputs`, Mamba-2. `before` is as for `convolve`."""
    batch, rates = metadata.rows, heads.decay_rates
    rows, width = values.shape
    count, key_count = len(heads.key_heads), keys.rows.shape[1] // heads.key_dim
    block_keys = power_of_two(heads.key_dim, KEY_RUN.value)
    sizes = count, key_count, heads.key_dim, block_keys, width // count, _STRIP
    shape = _Shape(*map(tl.constexpr, (*sizes, beta_inputs is not None)))
    steps = _Steps(*(rates.new_empty(rows, *each) for each in ((key_count, 2, block_keys), (key_count,), (count, 2))))
    launch(
        _prepare,
        (rows, key_count),
        card,
        *(queries, keys, decay_inputs, beta_inputs, rates, heads.decay_biases, steps, shape),
        GROUP=power_of_two(triton.cdiv(count, key_count)),
        DTYPE=triton_dtype(dtype),
        num_warps=1,
    )
    output = rates.new_empty(rows, width, dtype=dtype)
    tree = batch.parents.shape[1]
    launch(
        _delta_rule,
        (triton.cdiv(width // count, _STRIP), count, len(batch.starts)),
        card,
        *(values, steps, _on_device(tuple(heads.key_heads), rates.device), output, batch.state_plans),
        *(batch.offsets, batch.starts, batch.committed, metadata.positions, metadata.ancestors, batch.parents),
        *(
            batch.state_plans.stride(0),
            metadata.ancestors.stride(0),
            tree,
            before.state_size,
            before.record_size,
            shape,
        ),
        TREE=max(64, tree),
        num_warps=1,
        maxnreg=255,
    )
    return output
