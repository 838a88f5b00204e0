"""The CUDA-graph back end. On a CPU it runs the same code without graphs, which is how it is tested."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.backends import host_backend
from draftwood.backends.base import Backend, Matrix, MatrixParts, Network, Program
from draftwood.backends.cuda.array_ops import DeviceArrayOps
from draftwood.backends.cuda.attention import Attention, SdpaAttention
from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.graphs import GraphCache, Padded, Region
from draftwood.backends.cuda.kernel_check import kernel_error, tree_kernels_agree
from draftwood.backends.cuda.layout import AttentionMetadata, PaddedSizes
from draftwood.backends.cuda.ops import CudaOps, FusedOps, LinearSlice
from draftwood.backends.cuda.tree_ops import TreeOps
from draftwood.backends.cuda.verify import sample, verify
from draftwood.backends.torch.backend import TorchBackend, to_torch
from draftwood.backends.torch.ops import Linear
from draftwood.cache.kv_cache import KVCache
from draftwood.cache.specs import CacheSpec, KVSpec
from draftwood.core.arrays import Activations
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.core.buckets import ROW_BUCKETS, row_bucket
from draftwood.core.errors import brief, warn
from draftwood.core.plan import DeviceTrees
from draftwood.core.sampler_output import SamplerOutput, SamplingMetadata
from draftwood.weights.formats import StoredTensor

_MAX_PADDED_QUERIES = 1024  # up to this many padded queries (sequences * longest), SDPA's padding is harmless
_REVISION = 4  # raise it when a change makes stored cost tables wrong


class CudaGraphBackend(TorchBackend):
    row_buckets = ROW_BUCKETS[1:]
    warm_up_passes = 2  # a graph is captured on its second run
    captures_graphs = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.graphs = GraphCache(device)
        self.attention: type[Attention] = SdpaAttention
        self._ops, self.tree_ops, self.xp = CudaOps, TreeOps(), DeviceArrayOps(device)
        if device.type == "cuda":
            self._try_triton()

    def _try_triton(self) -> None:
        try:
            from draftwood.backends.cuda.triton_ops import TritonAttention, TritonOps
            from draftwood.backends.cuda.triton_tree_ops import TritonTreeOps

            self.attention, self._ops, self.tree_ops = TritonAttention, TritonOps, TritonTreeOps()
            difference = kernel_error(TritonAttention, self, KVSpec(2, 64), heads=4)
            if not difference < 0.05:
                raise ValueError(f"it differs from SDPA by {difference:.3f}")
            if not tree_kernels_agree(self.tree_ops, self.device):
                raise ValueError("its trees differ from PyTorch's")
        except Exception as error:  # it needs Triton, a C compiler and a recent GPU
            self._fall_back_to_sdpa(error)

    def _fall_back_to_sdpa(self, error: Exception) -> None:
        self.attention, self._ops, self.tree_ops = SdpaAttention, CudaOps, TreeOps()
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
        return sample(self, cache, logits, requests, top_k) if requests else self.sample_on_host(logits, top_k)

    def verify(
        self,
        network: Network,
        trees: DeviceTrees,
        requests: Sequence[SamplingMetadata],
        cache: Any,
        vocabulary: int,
    ) -> tuple[SamplerOutput, Tensor | None]:
        return verify(self, cache, network, trees, requests, vocabulary)

    def timestamp(self) -> Any:
        if self.device.type != "cuda":
            return super().timestamp()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def seconds_between(self, earlier: Any, later: Any) -> float:
        if self.device.type != "cuda":
            return super().seconds_between(earlier, later)
        later.synchronize()
        return float(earlier.elapsed_time(later)) / 1000

    def cache(self, specs: Sequence[CacheSpec], pages: int) -> KVCache:
        cache = CudaCache(specs, pages, self.device, self.dtype)
        weakref.finalize(cache, self.graphs.forget, cache.key)
        return cache

    def ops(self, metadata: AttentionMetadata, cache: CudaCache) -> CudaOps:
        return self._ops(metadata.rows, self.attention(metadata, cache))

    def run(
        self, key: tuple[Hashable, ...], region: Region, inputs: Sequence[Padded], capture: bool = True
    ) -> list[Tensor]:
        """`GraphCache.run`, for a region that may launch Triton kernels."""
        try:
            return self.graphs.run(key, region, inputs, capture)
        except Exception as error:  # kernels are compiled for each model's sizes, which may exceed this GPU's limits
            if self.attention is SdpaAttention or not type(error).__module__.startswith("triton"):
                raise
            self._fall_back_to_sdpa(error)
            return self.graphs.run(key, region, inputs, capture)

    def upload(self, numbers: np.ndarray) -> Padded:
        """Prepare an input for `GraphCache.run`. Pinned memory lets it be copied to the device asynchronously."""
        tensor = torch.from_numpy(numbers)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor, len(numbers)

    def read_later(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Start a copy to the host. The result waits for it, and for no work that is queued after it."""
        on_gpu = self.device.type == "cuda"
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=on_gpu).copy_(tensor, non_blocking=True)
        copied = self.timestamp()

        def read() -> np.ndarray:
            if on_gpu:
                copied.synchronize()
            return np.asarray(copy.numpy())

        return read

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
            metadata = self.tree_ops.metadata(sizes.unpack(packed), sizes.longest, cache.spare_slot)
            return network(self.ops(metadata, cache), *rest)

        padded = [self.upload(sizes.pack(slices)), *((each, sizes.rows) for each in inputs)]
        outputs = self.run((cache.key, network, sizes), region, padded, sizes.rows <= ROW_BUCKETS[-1])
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
