"""The static back end. On a CPU it runs the same code without graphs, which is how it is tested."""

import weakref
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.base import Cache, CacheShape, Matrix, Network, Program
from draftwood.backends.pytorch import Linear, TorchBackend
from draftwood.backends.static.attention import Attention, SdpaAttention
from draftwood.backends.static.graphs import GraphCache, Padded
from draftwood.backends.static.kernel_check import kernel_error
from draftwood.backends.static.layout import Layout, Rows, Sizes
from draftwood.backends.static.ops import FusedOps, Part, StaticOps
from draftwood.backends.static.pool import StaticCache
from draftwood.core.arrays import Activations, Ints
from draftwood.core.buckets import ROW_BUCKETS, row_bucket
from draftwood.core.errors import brief, warn
from draftwood.core.span import Segment, Span

_LARGEST_GRID = 1024  # sequences times the longest one's rows, below which SDPA's padding does no harm
_REVISION = 2  # raise it when a change makes stored cost tables wrong


class StaticBackend(TorchBackend):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.graphs = GraphCache(device)
        self.attention: type[Attention] = SdpaAttention
        self._ops = StaticOps
        if device.type == "cuda":
            self._try_triton()

    def _try_triton(self) -> None:
        try:
            from draftwood.backends.static.triton_ops import TritonAttention, TritonOps

            self.attention, self._ops = TritonAttention, TritonOps
            difference = kernel_error(TritonAttention, self, CacheShape(1, 2, 64, (0.1,) * 32, 1.0), heads=4)
            if not difference < 0.05:
                raise ValueError(f"it differs from SDPA by {difference:.3f}")
        except Exception as error:  # it needs Triton, a C compiler and a recent GPU
            self._give_up_triton(error)

    def _give_up_triton(self, error: Exception) -> None:
        self.attention, self._ops = SdpaAttention, StaticOps
        warn(
            f"The Triton kernel cannot run ({brief(error)}), so attention uses SDPA, which is slower. "
            "It needs a C compiler and Draftwood's `cuda` extra."
        )

    def describe(self) -> str:
        kernel = "SDPA" if self.attention is SdpaAttention else "Triton"
        return f"{super().describe()}, {'graphs' if self.graphs.record else 'static buffers'}, {kernel}"

    def build_id(self) -> str:
        return f"{super().build_id()} {_REVISION}"

    def matrices(self, parts: Iterable[tuple[Tensor, Tensor | None]], quantize: bool) -> list[Matrix]:
        weights, biases = zip(*parts, strict=True)
        whole: Linear = self.matrix(torch.cat(weights), None if biases[0] is None else torch.cat(biases))
        edges = list(accumulate(map(len, weights), initial=0))
        return [
            Part(whole.weight[rows], None if whole.bias is None else whole.bias[rows], whole=whole, first=rows.start)
            for rows in map(slice, edges, edges[1:])
        ]

    def cache(self, shape: CacheShape, pages: int) -> Cache:
        cache = StaticCache(shape, pages, self.device, self.dtype)
        weakref.finalize(cache, self.graphs.forget, cache.key)
        return cache

    def ops(self, rows: Rows, longest: int, cache: StaticCache) -> StaticOps:
        return self._ops(rows, self.attention(Layout.of(rows, longest, cache.spare_slot), cache))

    def upload(self, numbers: Ints) -> Padded:
        """From pinned memory, the copy does not wait for the work that is queued before it."""
        tensor = torch.from_numpy(numbers)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor, len(numbers)

    def read(self, tensor: Tensor) -> np.ndarray:
        """Waits for the device."""
        return np.asarray(tensor.to("cpu", copy=True).numpy())

    def compile(self, network: Network, input_widths: Sequence[int] = ()) -> Program:
        def run(*inputs: Activations, span: Span | None = None, cache: Any = None) -> list[Activations]:
            if span is not None:
                return self._run_span(network, span.segments, cache, inputs)
            count = len(inputs[0])
            padded = [(each, row_bucket(count)) for each in inputs]
            outputs = self.graphs.run((network,), lambda *x: network(FusedOps(), *x), padded, count <= ROW_BUCKETS[-1])
            return [each[:count].clone() for each in outputs]

        return torch.inference_mode()(run)

    def _run_span(
        self, network: Network, segments: Sequence[Segment], cache: StaticCache, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        sizes = Sizes.of(segments, self.attention.least_pages)
        if self.attention is SdpaAttention and sizes.sequences * sizes.longest > max(4 * sizes.rows, _LARGEST_GRID):
            return self._run_halves(network, segments, cache, inputs)

        def region(packed: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            return network(self.ops(sizes.unpack(packed), sizes.longest, cache), *rest)

        padded = [self.upload(sizes.pack(segments)), *((each, sizes.rows) for each in inputs)]
        try:
            outputs = self.graphs.run((cache.key, network, sizes), region, padded, sizes.rows <= ROW_BUCKETS[-1])
        except Exception as error:  # each model's sizes are compiled anew, and may be too much for this GPU
            if self.attention is SdpaAttention or not type(error).__module__.startswith("triton"):
                raise
            self._give_up_triton(error)
            return self._run_span(network, segments, cache, inputs)
        counts = {
            sizes.wanted: sum(each.wanted for each in segments),
            sizes.rows: sum(len(each.tokens) for each in segments),
        }
        return [each[: counts[len(each)]].clone() for each in outputs]

    def _run_halves(
        self, network: Network, segments: Sequence[Segment], cache: StaticCache, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        middle = len(segments) // 2
        rows = sum(len(each.tokens) for each in segments[:middle])
        first = self._run_span(network, segments[:middle], cache, [each[:rows] for each in inputs])
        second = self._run_span(network, segments[middle:], cache, [each[rows:] for each in inputs])
        return [torch.cat(pair) for pair in zip(first, second, strict=True)]
