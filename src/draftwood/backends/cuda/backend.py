"""The CUDA-graph back end. On a CPU it runs the same code without graphs, which is how it is tested."""

import weakref
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.backends import host_backend
from draftwood.backends.base import Backend, Matrix, MatrixParts, Network, Program
from draftwood.backends.cuda.attention import Attention, SdpaAttention
from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.graphs import GraphCache, Padded
from draftwood.backends.cuda.kernel_check import kernel_error
from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors, PaddedSizes
from draftwood.backends.cuda.ops import CudaOps, FusedOps, LinearSlice
from draftwood.backends.cuda.verify import verify
from draftwood.backends.torch.backend import TorchBackend, to_torch
from draftwood.backends.torch.ops import Linear
from draftwood.cache.kv_cache import KVCache
from draftwood.cache.specs import CacheSpec, KVSpec
from draftwood.core.arrays import Activations, Ints
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.core.buckets import ROW_BUCKETS, row_bucket
from draftwood.core.errors import brief, warn
from draftwood.core.sampler_output import SamplerOutput, SamplingMetadata
from draftwood.weights.formats import StoredTensor

_MAX_PADDED_QUERIES = 1024  # up to this many padded queries (sequences * longest), SDPA's padding is harmless
_REVISION = 3  # raise it when a change makes stored cost tables wrong


class CudaGraphBackend(TorchBackend):
    row_buckets = ROW_BUCKETS[1:]
    warm_up_passes = 2  # a graph is captured on its second run
    captures_graphs = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.graphs = GraphCache(device)
        self.attention: type[Attention] = SdpaAttention
        self._ops = CudaOps
        if device.type == "cuda":
            self._try_triton()

    def _try_triton(self) -> None:
        try:
            from draftwood.backends.cuda.triton_ops import TritonAttention, TritonOps

            self.attention, self._ops = TritonAttention, TritonOps
            difference = kernel_error(TritonAttention, self, KVSpec(2, 64), heads=4)
            if not difference < 0.05:
                raise ValueError(f"it differs from SDPA by {difference:.3f}")
        except Exception as error:  # it needs Triton, a C compiler and a recent GPU
            self._fall_back_to_sdpa(error)

    def _fall_back_to_sdpa(self, error: Exception) -> None:
        self.attention, self._ops = SdpaAttention, CudaOps
        warn(
            f"The Triton kernel cannot run ({brief(error)}), so attention uses SDPA, which is slower. "
            "It needs a C compiler and Draftwood's `cuda` extra."
        )

    def describe(self) -> str:
        kernel = "SDPA" if self.attention is SdpaAttention else "Triton"
        return f"{super().describe()}, {'graphs' if self.graphs.record else 'static buffers'}, {kernel}"

    def build_id(self) -> str:
        return f"{super().build_id()} {_REVISION}"

    def matrices(self, parts: Iterable[MatrixParts]) -> list[Matrix]:
        weights, biases, _ = zip(*parts, strict=True)
        fused = Linear(self._concatenate(weights), None if biases[0] is None else self._concatenate(biases))
        edges = list(accumulate((weight.shape[0] for weight in weights), initial=0))
        return [
            LinearSlice(
                fused.weight[rows], None if fused.bias is None else fused.bias[rows], fused=fused, offset=rows.start
            )
            for rows in map(slice, edges, edges[1:])
        ]

    def _concatenate(self, tensors: Iterable[StoredTensor]) -> Tensor:
        return torch.cat([to_torch(each) for each in tensors]).to(self.device, self.dtype)

    def padded_rows(self, rows: int) -> int:
        return row_bucket(rows)

    def without_graphs(self) -> Backend:
        return TorchBackend(self.device, self.dtype)

    def for_host_work(self) -> Backend:
        return host_backend("float32")  # using the device would force a synchronisation for each call

    def sample(
        self, logits: Activations, requests: Sequence[SamplingMetadata], cache: Any, top_k: int
    ) -> SamplerOutput:
        """Sample on the device, unless a request has a setting that only the host's sampler applies."""
        if requests and all(each.sampler.has_only_resolved_params for each in requests):
            return verify(self, cache, logits, requests, top_k)
        return self.sample_on_host(logits, top_k)

    def cache(self, specs: Sequence[CacheSpec], pages: int) -> KVCache:
        cache = CudaCache(specs, pages, self.device, self.dtype)
        weakref.finalize(cache, self.graphs.forget, cache.key)
        return cache

    def ops(self, rows: BatchTensors, longest: int, cache: CudaCache) -> CudaOps:
        return self._ops(rows, self.attention(AttentionMetadata.of(rows, longest, cache.spare_slot), cache))

    def upload(self, numbers: Ints) -> Padded:
        """Prepare an input for `GraphCache.run`. Pinned memory lets it be copied to the device asynchronously."""
        tensor = torch.from_numpy(numbers)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor, len(numbers)

    def read(self, tensor: Tensor) -> np.ndarray:
        """Copy to the host, which synchronises with the device."""
        return np.asarray(tensor.to("cpu", copy=True).numpy())

    def compile(self, network: Network, input_widths: Sequence[int] = ()) -> Program:
        def run(*inputs: Activations, batch: ForwardBatch | None = None, cache: Any = None) -> list[Activations]:
            if batch is not None:
                return self._run_batch(network, batch.slices, cache, inputs)
            count = len(inputs[0])
            padded = [(each, row_bucket(count)) for each in inputs]
            outputs = self.graphs.run((network,), lambda *x: network(FusedOps(), *x), padded, count <= ROW_BUCKETS[-1])
            return [each[:count].clone() for each in outputs]

        return torch.inference_mode()(run)

    def _run_batch(
        self, network: Network, slices: Sequence[SequenceSlice], cache: CudaCache, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        sizes = PaddedSizes.of(slices, self.attention.min_pages)
        too_ragged = sizes.sequences * sizes.longest > max(4 * sizes.rows, _MAX_PADDED_QUERIES)
        if self.attention is SdpaAttention and too_ragged:
            return self._run_halves(network, slices, cache, inputs)

        def region(packed: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            return network(self.ops(sizes.unpack(packed), sizes.longest, cache), *rest)

        padded = [self.upload(sizes.pack(slices)), *((each, sizes.rows) for each in inputs)]
        try:
            outputs = self.graphs.run((cache.key, network, sizes), region, padded, sizes.rows <= ROW_BUCKETS[-1])
        except Exception as error:  # kernels are compiled for each model's sizes, which may exceed this GPU's limits
            if self.attention is SdpaAttention or not type(error).__module__.startswith("triton"):
                raise
            self._fall_back_to_sdpa(error)
            return self._run_batch(network, slices, cache, inputs)
        counts = {
            sizes.num_logits: sum(each.num_logits for each in slices),
            sizes.rows: sum(len(each.tokens) for each in slices),
        }
        return [each[: counts[len(each)]].clone() for each in outputs]

    def _run_halves(
        self, network: Network, slices: Sequence[SequenceSlice], cache: CudaCache, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        middle = len(slices) // 2
        rows = sum(len(each.tokens) for each in slices[:middle])
        first = self._run_batch(network, slices[:middle], cache, [each[:rows] for each in inputs])
        second = self._run_batch(network, slices[middle:], cache, [each[rows:] for each in inputs])
        return [torch.cat(pair) for pair in zip(first, second, strict=True)]
