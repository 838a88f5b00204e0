"""The model that rank 0's engine calls. It broadcasts each pass to the workers, and runs its own shard beside them."""

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch

from draftwood.backends import machine, wants_graphs
from draftwood.backends.base import Matrix
from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.torch.backend import torch_backend
from draftwood.cache.kv_cache import KVCache
from draftwood.cache.recurrent import StatePlan, StatePool
from draftwood.cache.specs import CacheSpec
from draftwood.core.arrays import Activations
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.core.errors import DraftwoodError
from draftwood.core.sampling import SamplerOutput, SamplingMetadata
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import FamilyModel
from draftwood.models.language_model import ModelOutput
from draftwood.models.loader import BackendLoader, require_memory
from draftwood.models.tensors import decoder_shapes
from draftwood.parallel.group import host_store, torchrun_store
from draftwood.parallel.launch import Message, Placement
from draftwood.parallel.rank import Command, Rank, RankSettings, rank_device
from draftwood.parallel.supervisor import Workers
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import WeightFormat

_cache_keys = count()


class ShardedCache(KVCache):
    """Rank 0's view of the cache. It only allocates pages and slots; each rank holds the tensors for its own heads.

    A change to those tensors becomes a command, which waits in a queue and travels with the next pass.
    """

    def __init__(self, queue: deque[Command], specs: Sequence[CacheSpec], pages: int, free_bytes: int) -> None:
        """`specs` and `free_bytes` are one rank's."""
        super().__init__(pages, StatePool.of(specs, lambda: free_bytes))
        self.key = next(_cache_keys)  # of every rank's cache
        self._queue = queue
        weakref.finalize(self, queue.append, ("free", self.key)).atexit = False

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._queue.append(("copy", self.key, list(sources), list(targets)))


def _slice_fields(seq: SequenceSlice, plan: StatePlan | None) -> dict[str, Any]:
    """A sequence slice and its recurrent-state plan as JSON values, which `Rank._local_slice` reads back."""
    state = plan and vars(plan) | {"held": ()}
    return vars(seq) | {"pages": [*seq.pages], "tokens": [*seq.tokens], "parents": [*seq.parents], "state": state}


class _HostSampling(CudaGraphBackend):
    """Keeps CUDA graphs for drafters, but samples on the host: the device sampler would compact only rank 0's cache."""

    def sample(
        self, logits: Activations, requests: Sequence[SamplingMetadata], cache: Any, top_k: int
    ) -> SamplerOutput:
        return self.sample_on_host(logits, top_k)


def resolve_settings(
    name: str, config: ModelConfig, placement: Placement, device: str, dtype: str, kv_dtype: str
) -> RankSettings:
    """Resolve the device and dtype for all ranks, and raise if the model cannot run with them."""
    backend = torch_backend(device, dtype, config.default_dtype)
    rank_device(backend.device_name, placement)
    if kv_dtype not in ("auto", *backend.kv_dtypes):
        raise DraftwoodError(
            f"With tensor parallelism the KV cache is in the model's dtype, {backend.kv_dtypes[0]}. Leave out kv_dtype."
        )
    if backend.device.type == "cpu" and placement.one_machine:  # each rank's own check sees only its shard
        require_memory(name, decoder_shapes(config), backend.weight_format(config.stored), backend)
    dtype = str(backend.dtype).removeprefix("torch.")
    return RankSettings(backend.device_name, dtype, wants_graphs(backend.device.type), machine.chosen_threads.get())


class ParallelDecoder(FamilyModel):
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        settings: RankSettings,
        placement: Placement,
        workers: Workers,
        names: Message,
    ) -> None:
        """`names` tell the workers which checkpoint to open."""
        self._workers, self._placement = workers, placement
        self._queue = deque[Command]()  # the caches' commands
        self._threads_before = torch.get_num_threads()
        self._stop = weakref.finalize(self, workers.stop)  # also at exit
        store, port = host_store() if workers.spawned else (torchrun_store(), None)
        with ExitStack() as on_error:
            on_error.callback(self.close)
            with workers.lockstep():
                workers.broadcast({"names": names, "settings": asdict(settings), "port": port})
                self._rank = Rank(checkpoint, config, settings, placement, store)
                _require_same(checkpoint.name, workers.replies(self._rank.fingerprint))
            workers.on_end, workers.on_stop = self._rank.group.abort, self._rank.group.close
            self._ask("connect")
            on_error.pop_all()
        shard = self._rank.shard
        backend = self._rank.backend
        self.config = config
        self.name, self.format, self.weights = shard.name, shard.format, shard.weights
        self.norm, self.hidden_size, self.page_bytes = shard.norm, shard.hidden_size, shard.page_bytes
        self.backend = _HostSampling(backend.device, backend.dtype) if shard.backend.captures_graphs else shard.backend

    def __call__(self, batch: ForwardBatch, cache: KVCache, aux_layers: tuple[int, ...] = ()) -> ModelOutput:
        assert isinstance(cache, ShardedCache)
        plans = cache.states.plan(batch.slices) if cache.states else [None] * len(batch.slices)
        slices = list(map(_slice_fields, batch.slices, plans))
        with self._workers.lockstep(timed=True):
            commands = self._broadcast(("forward", cache.key, slices, aux_layers), reply=False)
            output: ModelOutput = self._rank.execute(commands)
            self.backend.synchronize()  # only now is it known that every rank has done its part
        return output

    def new_cache(self, pages: int) -> KVCache:
        cache = ShardedCache(self._queue, self._rank.shard.held.cache_specs, pages, self.free_bytes())
        self._ask("new_cache", cache.key, pages)
        return cache

    @cached_property
    def embedding(self) -> Matrix:
        """Rank 0 loads the unsharded embedding and LM head only if a drafter or a method asks for them."""
        return BackendLoader(self.weights, self.backend, None).matrix("model.embed_tokens")

    @cached_property
    def head(self) -> Matrix:
        name = self._rank.shard.head_name
        return BackendLoader(self.weights, self.backend, None).matrix(name) if name == "lm_head" else self.embedding

    def draft_head(self, quantized: WeightFormat | None) -> Matrix:
        return self.head

    def identity(self) -> object:
        return [self._rank.shard.identity(), "tensor parallel", self._placement.size, self._placement.local_size]

    @property
    def failure(self) -> str | None:
        return self._workers.failure

    def free_bytes(self) -> int:
        """On the rank that has the least. `page_bytes` is one rank's too."""
        return int(min(self._ask("free_bytes")))

    def close(self) -> None:
        if self._stop.alive:
            self._stop()
            torch.set_num_threads(self._threads_before)

    def _ask(self, *command: Any) -> list[Any]:
        with self._workers.lockstep(timed=True):
            return self._workers.replies(partial(self._rank.execute, self._broadcast(command, reply=True)))

    def _broadcast(self, command: Command, reply: bool) -> list[Command]:
        commands = [*(self._queue.popleft() for _ in range(len(self._queue))), command]
        self._workers.broadcast({"commands": commands, "reply": reply})
        return commands


def _require_same(name: str, fingerprints: list[dict[str, str]]) -> None:
    for rank, fingerprint in enumerate(fingerprints):
        for what, value in fingerprint.items():
            if value != fingerprints[0][what]:
                raise DraftwoodError(
                    f"Ranks 0 and {rank} differ in their {what} for {name}. Give every machine the same files and "
                    "packages."
                )
