"""The paged KV cache inside a kernel: where a key and its value are, and how they are written."""
# mypy: ignore-errors

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from draftwood.backends.cuda.ops import Card
from draftwood.backends.cuda.triton.rowwise import Heads, launch, load_heads, wait_for_inputs
from draftwood.backends.cuda.triton.weights import prefetch_rows
from draftwood.cache.specs import KVSpec
from draftwood.core.batch import PAGE_SIZE
from draftwood.core.buckets import power_of_two

PAGE = tl.constexpr(PAGE_SIZE)
PREFETCHED = tl.constexpr(128)
LOG2_E = tl.constexpr(math.log2(math.e))
_STORED_ROWS = 16  # in one program
_MAX_Q_HEADS = 8  # in one program


class _Shape(NamedTuple):
    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # query heads for each KV head
    Q_HEADS: tl.constexpr  # how many of those one program takes
    DIM: tl.constexpr  # of a query or a key
    BLOCK_DIM: tl.constexpr  # with LATENT, it covers only the rotated channels
    LATENT: tl.constexpr
    VALUE_DIM: tl.constexpr
    BLOCK_VALUE: tl.constexpr
    VALUE_PARTS: tl.constexpr  # attention's programs that share a value's channels
    BLOCK_KEYS: tl.constexpr
    IN_STEPS: tl.constexpr  # whether the scores are summed a few channels at a time
    SOFTCAP: tl.constexpr  # in the scores' units, which are powers of two


@triton.jit
def in_cache(cache, slot, kv_head, shape):
    """Pointers to these slots' keys, and to their values."""
    at = cache + slot * (shape.KV_HEADS * (shape.DIM + shape.VALUE_DIM))
    return at + kv_head * shape.DIM, at + shape.KV_HEADS * shape.DIM + kv_head * shape.VALUE_DIM


@triton.jit
def _store_part(at, heads, row, head, live, DIM: tl.constexpr, BLOCK: tl.constexpr):
    channel = tl.arange(0, BLOCK)[None, :]
    numbers = load_heads(heads, row, head, live, DIM, BLOCK, at.dtype.element_ty)
    tl.store(at[:, None] + channel, numbers, live[:, None] & (channel < DIM))


@triton.jit
def store_heads(keys, values, cache, slots, row, kv_head, live, shape, PDL: tl.constexpr):
    key_at, value_at = in_cache(cache, tl.load(slots + row, live, 0), kv_head, shape)
    wait_for_inputs(PDL)
    _store_part(key_at, keys, row, kv_head + 0 * row, live, shape.DIM, shape.BLOCK_DIM)
    _store_part(value_at, values, row, kv_head + 0 * row, live, shape.VALUE_DIM, shape.BLOCK_VALUE)
    if shape.LATENT:
        key_at += shape.DIM - shape.VALUE_DIM
        _store_part(key_at, values, row, kv_head + 0 * row, live, shape.VALUE_DIM, shape.BLOCK_VALUE)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots"])
def _store(keys, values, cache, slots, rows, shape, ROWS: tl.constexpr, PDL: tl.constexpr):
    """One program per ROWS rows and KV head."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    store_heads(keys, values, cache, slots, row, tl.program_id(1), row < rows, shape, PDL)


@triton.jit
def slots_of(pages, kv_index, mask):
    return tl.load(pages + kv_index // PAGE, mask, 0) * PAGE + kv_index % PAGE


@triton.jit
def prefetch_keys(cache, pages, kv_head, start, stop, shape):
    """With their values. Only the first PREFETCHED: the loop's own loads can overlap with its work on those."""
    key = start + tl.arange(0, PREFETCHED)
    key_at, value_at = in_cache(cache, slots_of(pages, tl.minimum(key, stop - 1), start < stop), kv_head, shape)
    prefetch_rows(key_at, shape.BLOCK_DIM)
    prefetch_rows(value_at, shape.BLOCK_VALUE)


def shape_of(card: Card, kv: KVSpec, group: int, softcap: float = 0.0) -> _Shape:
    """A block of keys and values must fit in shared memory twice over. Its size follows from the card and the model."""
    key_dim, value_dim = kv.dims
    block_dim = power_of_two(key_dim - value_dim * kv.latent, 16)
    block_keys = min(64, max(16, 8192 // power_of_two(key_dim, 16))) if card.tensor_cores else 16
    q_heads = min(power_of_two(group), _MAX_Q_HEADS * (2 if kv.latent and card.tensor_cores else 1))
    block_value = power_of_two(value_dim, 16)
    value_parts = 2 if kv.latent and block_value > 16 else 1  # a whole latent's sums would not fit in the registers
    dims = key_dim, block_dim, kv.latent, value_dim, block_value, value_parts
    in_steps = block_dim > 128 and not card.tensor_cores
    return _Shape(*map(tl.constexpr, (kv.heads, group, q_heads, *dims, block_keys, in_steps, softcap * LOG2_E.value)))


def store(card: Card, keys: Heads, values: Heads, cache: Tensor, kv: KVSpec, slots: Tensor) -> None:
    grid = triton.cdiv(len(slots), _STORED_ROWS), kv.heads
    launch(_store, grid, card, keys, values, cache, slots, len(slots), shape_of(card, kv, 1), ROWS=_STORED_ROWS)
