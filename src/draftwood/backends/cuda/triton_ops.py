"""Launching the Triton kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftwood.backends.base import RopeSpec
from draftwood.backends.cuda import kernels
from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.layout import AttentionMetadata
from draftwood.backends.cuda.ops import CudaOps
from draftwood.backends.torch.ops import Rotations
from draftwood.core.batch import PAGE_SIZE
from draftwood.core.buckets import power_of_two

_MIN_LANES, _MAX_LANES = 16, 32  # rows * heads in one program; tensor cores need at least 16
_MAX_Q_HEADS = 8  # query heads in one program
_PROGRAMS = 256  # enough to fill a large GPU
_MAX_SPLITS = 16
_TILE_BYTES = 16384  # of keys read at a time, which must fit in shared memory several times over
_NO_WINDOW = 2**30
_COLUMNS = 1024  # of a row, per program


class _Rotated(NamedTuple):
    """The result of `rope`. The kernel that reads `x` rotates it, which saves a launch."""

    x: Tensor
    rotations: Tensor


def _with_rotations(heads: Tensor | _Rotated) -> tuple[Tensor, Tensor, bool]:
    """The heads, their rotations, and whether to apply those. Without RoPE, the rotations are a placeholder."""
    return (*heads, True) if isinstance(heads, _Rotated) else (heads, heads, False)


class TritonOps(CudaOps):
    """PyTorch's norm and SwiGLU are slow on the non-contiguous slices that a fused matmul returns."""

    def norm(self, x: Tensor, weight: Tensor, eps: float, group: int = 0) -> Tensor:
        if group and group != len(weight):
            return super().norm(x, weight, eps, group)
        output, size, groups = x.new_empty(x.shape), len(weight), x.shape[1] // len(weight)
        sizes = {"GROUPS": groups, "BLOCK_GROUPS": power_of_two(groups), "SIZE": size, "BLOCK_SIZE": power_of_two(size)}
        kernels.norm[(len(x),)](x, weight, output, x.stride(0), eps, num_warps=8, **sizes)
        return output

    def elementwise(self, name: str, *operands: Tensor) -> Tensor:
        if name != "swiglu":
            return super().elementwise(name, *operands)
        gate, up = operands
        output, (rows, width) = gate.new_empty(gate.shape), gate.shape
        kernels.swiglu[(rows, -(-width // _COLUMNS))](
            gate, up, output, gate.stride(0), up.stride(0), WIDTH=width, BLOCK=_COLUMNS
        )
        return output


class TritonAttention:
    min_pages = 256  # the kernel reads only as far as each sequence goes

    def __init__(self, metadata: AttentionMetadata, cache: CudaCache) -> None:
        self._metadata, self._cache, self._rotations = metadata, cache, Rotations(metadata.positions)
        self._dims = {"DIM": cache.spec.head_dim, "BLOCK_DIM": power_of_two(cache.spec.head_dim, 16)}
        self._shortened: dict[int, Tensor] = {}  # prefix lengths, by how far past its own position a row may attend

    def rope(self, x: Tensor, spec: RopeSpec) -> Tensor | _Rotated:
        if 2 * len(spec.frequencies) < spec.head_dim:  # the kernels rotate whole heads
            return self._rotations(x, spec)
        return _Rotated(x, self._rotations.table(spec))

    def store(self, keys: Tensor | _Rotated, values: Tensor, layer: int) -> None:
        heads, (keys, rotations, rope) = self._cache.spec.heads, _with_rotations(keys)
        tensors = keys, values, rotations, self._metadata.slots, self._cache.layers[layer]
        sizes = {"KV_HEADS": heads, "BLOCK_HEADS": power_of_two(heads), **self._dims}
        kernels.store[(len(keys),)](*tensors, keys.stride(0), values.stride(0), ROPE=rope, **sizes)

    def attend(
        self, queries: Tensor | _Rotated, layer: int, scale: float, window: int = 0, causal: bool = False
    ) -> Tensor:
        metadata, rows, spec = self._metadata, self._metadata.rows, self._cache.spec
        queries, rotations, rope = _with_rotations(queries)
        heads = queries.shape[1] // spec.head_dim
        group = heads // spec.heads
        q_heads = min(power_of_two(group), _MAX_Q_HEADS)
        tile = min(_MAX_LANES, power_of_two(metadata.longest * q_heads, _MIN_LANES)) // q_heads
        tiles, head_parts = -(-metadata.longest // tile), spec.heads * -(-group // q_heads)
        programs = head_parts * max(len(rows.starts), len(queries) // tile)
        splits = _MAX_SPLITS if programs * _MAX_SPLITS <= 2 * _PROGRAMS else 4 if programs < _PROGRAMS else 1
        partials = queries.new_empty((len(queries), heads, splits, spec.head_dim), dtype=torch.float32)
        lse, output = partials.new_empty(partials.shape[:3]), queries.new_empty(queries.shape)
        prefix_lengths = metadata.prefix_lengths
        if ahead := 1 if causal else window:
            if ahead not in self._shortened:
                self._shortened[ahead] = prefix_lengths.minimum(metadata.positions + ahead)
            prefix_lengths = self._shortened[ahead]
        kernels.attend[(len(rows.starts) * tiles, head_parts, splits)](
            *(queries, rotations, self._cache.layers[layer], rows.pages, rows.offsets, rows.committed),
            *(metadata.positions, prefix_lengths, metadata.kv_ends, metadata.ranks, partials, lse),
            *(queries.stride(0), rows.pages.shape[1], metadata.ranks.shape[1], tiles),
            *(window or _NO_WINDOW, scale),
            KV_HEADS=spec.heads,
            GROUP=group,
            Q_HEADS=q_heads,
            TILE=tile,
            BLOCK_KEYS=max(16, min(64, _TILE_BYTES // (self._dims["BLOCK_DIM"] * queries.dtype.itemsize))),
            SPLITS=splits,
            PAGE=PAGE_SIZE,
            ROPE=rope,
            num_stages=2,
            **self._dims,
        )
        kernels.merge[(len(queries) * heads,)](
            partials, lse, rows.offsets[-1:], output, HEADS=heads, SPLITS=splits, num_warps=1, **self._dims
        )
        return output
