"""The CUDA-graph back end. On a CPU it runs the same code without graphs, which is how it is tested."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from draftwood.backends.base import Backend, Matrix, MatrixParts, ModelSizes, Network, Program
from draftwood.backends.cuda.kernel_check import PassCheck
from draftwood.backends.cuda.layout import BatchTensors, CudaCache, PaddedSizes, state_plans
from draftwood.backends.cuda.memory import least_bytes, plan_memory
from draftwood.backends.cuda.ops import FusedOps, SdpaOps
from draftwood.backends.cuda.runner import GraphRunner, build_id
from draftwood.backends.cuda.transfers import pack, unpack
from draftwood.backends.cuda.verify import sample
from draftwood.backends.host import host_backend
from draftwood.backends.torch.backend import TorchBackend
from draftwood.backends.torch.cache import state_pool
from draftwood.backends.torch.codes import PACKINGS
from draftwood.backends.torch.linear import StoredLinear
from draftwood.backends.torch.packed import bytes_per_weight
from draftwood.cache.kv_cache import KVCache
from draftwood.cache.specs import CacheSpec
from draftwood.core.arrays import Activations
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.core.buckets import ROW_BUCKETS, row_bucket
from draftwood.core.sampling import SamplerOutput, SamplingMetadata
from draftwood.weights.formats import FLOAT_FORMATS, INT4, INT8, WeightFormat

_MAX_PADDED_QUERIES = 1024  # up to this many padded queries (sequences * longest), SDPA's padding is harmless


class CudaGraphBackend(TorchBackend):
    row_buckets: tuple[int, ...] = ROW_BUCKETS[1:]
    warm_up_passes = 2  # a graph is captured on its second run
    captures_graphs = True

    def __init__(self, device: torch.device, dtype: torch.dtype, capture: bool = True) -> None:
        super().__init__(device, dtype)
        self.graphs = GraphRunner(device, dtype)
        if not capture:
            self.graphs.record = None
        self._packs = self.graphs.pass_ops is not SdpaOps  # without the kernels, packed weights are very slow
        self.quantized_formats = (INT8, INT4) if self._packs else ()
        self._target: ModelSizes | None = None

    @property
    def kernels(self) -> str:  # type: ignore[override]
        return self.graphs.pass_ops.name

    def describe(self) -> str:
        mode = "graphs" if self.graphs.record else "graphs off"
        tiles = "" if self.graphs.card.large_tiles else " with one tile size"
        return f"{super().describe()}, {mode}, {self.kernels}{tiles}"

    def build_id(self) -> str:
        return build_id()

    def weight_format(self, encoding: str, quantized: WeightFormat | None = None) -> WeightFormat:
        if self._packs and encoding in PACKINGS:
            return WeightFormat(encoding, bytes_per_weight(PACKINGS[encoding]))
        if self._packs and quantized and encoding in FLOAT_FORMATS:
            return quantized
        return super().weight_format(encoding)

    def matrices(self, parts: Iterable[MatrixParts]) -> list[Matrix]:
        """Those of one format are fused."""
        kinds = defaultdict[tuple[WeightFormat, bool], dict[int, StoredLinear]](dict)
        for index, (weight, bias, quantized) in enumerate(parts):
            kinds[self._format_of(weight, quantized), bias is None][index] = weight, bias
        loaded: dict[int, Matrix] = {}
        for (format, _), members in kinds.items():
            loaded |= zip(members, self._load(list(members.values()), format), strict=True)
        return [loaded[index] for index in sorted(loaded)]

    def make_room_for(self, target: ModelSizes) -> None:
        self._target = target
        self.headroom = least_bytes(target)

    def keep_free(self, size: int) -> None:
        self.headroom += size

    def divide_memory(self) -> float:
        if self._target is None:
            return super().divide_memory()
        plan = plan_memory(self._target, self.free_bytes())
        self.max_rows = plan.max_rows
        self.row_buckets = tuple(rows for rows in self.row_buckets if rows <= plan.max_rows)
        self.prefill_rows = min(self.prefill_rows, plan.prefill_rows)
        self.graphs.limit = plan.graphs
        return plan.cache_share

    def check_kernels(self, network: Network, specs: Sequence[CacheSpec], embedding: Matrix, identity: object) -> None:
        check = PassCheck(network, specs, embedding.outputs, self.device, self.dtype)
        self.graphs.check_pass(check, [self.describe(), identity])

    def for_dynamic_shapes(self) -> Backend:
        return TorchBackend(self.device, self.dtype) if self.graphs.pass_ops is SdpaOps else self

    def for_host_work(self) -> Backend:
        return host_backend("float32")  # using the device would force a synchronisation for each call

    def sample(
        self, logits: Activations, requests: Sequence[SamplingMetadata], cache: Any, top_k: int
    ) -> SamplerOutput:
        return sample(self.graphs, cache, logits, requests, top_k) if requests else self.sample_on_host(logits, top_k)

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
        cache = CudaCache(specs, pages, self.device, self.dtype, state_pool(specs, self.free_bytes, self.device))
        weakref.finalize(cache, self.graphs.forget, cache.key)
        return cache

    def compile(self, network: Network, input_widths: Sequence[int] = ()) -> Program:
        eager = super().compile(network)

        def run(*inputs: Activations, batch: ForwardBatch | None = None, cache: Any = None) -> list[Activations]:
            if batch is not None and not batch.slices[0].writes_kv:  # Gemma's assistant, when trees grow on the host
                return eager(*inputs, batch=batch, cache=cache)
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
        sizes = PaddedSizes.of(slices, self.graphs.pass_ops.min_pages)
        too_ragged = sizes.sequences * sizes.longest > max(4 * sizes.rows, _MAX_PADDED_QUERIES)
        if self.graphs.pass_ops is SdpaOps and too_ragged:
            return self._run_halves(network, slices, cache, inputs)
        packed, layout = pack(sizes.arrays(slices) | state_plans(cache, slices, sizes.sequences), self.device)

        def region(packed: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            ops, _ = self.graphs.ops(BatchTensors.of(unpack(packed, layout)), sizes.longest, cache, sizes.trees_only)
            return ops.run(network, *rest)

        padded = [(packed, len(packed)), *((each, sizes.rows) for each in inputs)]
        outputs = self.graphs.run((cache.key, network, sizes), region, padded, sizes.rows <= ROW_BUCKETS[-1])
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
