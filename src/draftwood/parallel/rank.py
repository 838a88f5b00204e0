"""What every rank does, rank 0 included: it holds a shard and its caches, and executes commands on them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from draftwood.backends import machine
from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.torch.backend import TorchBackend, usable_device
from draftwood.cache.kv_cache import KVCache
from draftwood.cache.recurrent import StatePlan
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.core.errors import DraftwoodError
from draftwood.models.config import ModelConfig
from draftwood.models.language_model import ModelOutput
from draftwood.parallel.group import Group, Store
from draftwood.parallel.launch import Placement
from draftwood.parallel.shard import DecoderShard
from draftwood.weights.checkpoint import Checkpoint, defining_files, sampled_digest

Command = Sequence[Any]  # the name of a method of `Rank`, and its arguments as JSON values


@dataclass(frozen=True)
class RankSettings:
    """Rank 0 resolves them, so that all ranks compute alike."""

    device: str  # that of a machine's first rank
    dtype: str
    graph_kernels: bool  # whether to use the kernels of the CUDA-graph back end
    threads: int | None = None  # of each rank


@dataclass(frozen=True)
class _PlannedState:
    """Stands in for a sequence's recurrent state, whose steps rank 0 has planned."""

    steps: StatePlan

    def plan(self, seq: SequenceSlice) -> StatePlan:
        return self.steps


def rank_device(first: str, placement: Placement) -> torch.device:
    device = torch.device(first)
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise DraftwoodError(f"Tensor parallelism runs on CUDA GPUs or on CPUs, not on {first!r}. Use one of those.")
    if device.index + placement.local_size > (count := torch.cuda.device_count()):
        raise DraftwoodError(
            f"Each of this machine's {placement.local_size} ranks needs a GPU of its own, from {first} on, and PyTorch "
            f"sees {count}. Lower tensor_parallel_size, or use the device 'cpu'."
        )
    return usable_device(f"cuda:{device.index + placement.local_rank}")


class Rank:
    def __init__(
        self, checkpoint: Checkpoint, config: ModelConfig, settings: RankSettings, placement: Placement, store: Store
    ) -> None:
        self._checkpoint = checkpoint
        self.device = rank_device(settings.device, placement)
        if placement.rank and self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # or a worker would also take memory on the first GPU
        self._sharers = placement.local_size if self.device.type == "cpu" else 1  # ranks that share this device
        dtype = getattr(torch, settings.dtype)
        # NCCL needs all ranks to capture a collective or none, and each would decide alone.
        kind = partial(CudaGraphBackend, capture=False) if settings.graph_kernels else TorchBackend
        backend = self.backend = kind(self.device, dtype)
        share = max(1, min(torch.get_num_threads(), machine.allowed_cores() // self._sharers))
        torch.set_num_threads(settings.threads or share)
        self.group = Group(store, placement, self.device)
        self.shard = DecoderShard(checkpoint, config, backend, placement.rank, placement.size, self.group)
        self.shard.check_kernels()
        self._caches: dict[int, KVCache] = {}

    def fingerprint(self) -> dict[str, str]:
        """What must be the same on all ranks. The attention kernel decides how a batch is divided into passes."""
        config = json.dumps(self._checkpoint.config, default=str)
        weights = sampled_digest(defining_files(self._checkpoint))
        return {"config": config, "weights": weights, "attention kernel": self.shard.backend.kernels}

    def execute(self, commands: Sequence[Command]) -> Any:
        """Returns the last one's result."""
        result = None
        for name, *arguments in commands:
            result = getattr(self, name)(*arguments)
        return result

    def connect(self) -> None:
        self.group.connect()

    def free_bytes(self) -> int:
        return self.shard.backend.free_bytes() // self._sharers

    def new_cache(self, key: int, pages: int) -> None:
        self._caches[key] = self.shard.new_cache(pages)

    def copy(self, key: int, sources: list[int], targets: list[int]) -> None:
        self._caches[key].copy(sources, targets)

    def free(self, key: int) -> None:
        self._caches.pop(key, None)

    @torch.inference_mode()
    def forward(self, key: int, slices: list[dict[str, Any]], aux_layers: list[int]) -> ModelOutput | None:
        """Only rank 0 gets the output."""
        shard = self.shard
        batch = ForwardBatch(list(map(self._local_slice, slices)))
        output = shard(batch, self._caches[key], tuple(aux_layers))
        if not (parts := self.group.gather(output.logits[:, : shard.tokens_per_rank])):
            return None
        return ModelOutput(torch.cat(parts, 1)[:, : shard.config.vocab_size], output.features, output.hidden)

    def _local_slice(self, fields: dict[str, Any]) -> SequenceSlice:
        state = fields["state"] and _PlannedState(StatePlan(**fields["state"]))
        changes: dict[str, Any] = {"tokens": self.shard.local_tokens(fields["tokens"]), "state": state}
        return SequenceSlice(**fields | changes)
