"""Loading one model on several ranks: rank 0's side, and the workers'."""

import os
import socket
from contextlib import suppress

from draftwood.core.errors import DraftwoodError
from draftwood.core.params import checked_number
from draftwood.loading.checkpoints import open_checkpoint
from draftwood.loading.options import MAX_RANKS, LoadOptions, Location
from draftwood.models.config import ModelConfig
from draftwood.models.language_model import LanguageModel
from draftwood.parallel.launch import Channel, Placement, spawn, torchrun_placement
from draftwood.parallel.supervisor import Workers
from draftwood.parallel.worker import serve_rank_0
from draftwood.weights.checkpoint import Checkpoint


def load_parallel(
    model: Location,
    lora: Location | None,
    revision: str | None,
    checkpoint: Checkpoint,
    config: ModelConfig,
    options: LoadOptions,
) -> LanguageModel:
    """On rank 0. `checkpoint` is what the first three name."""
    size = int(options.tensor_parallel_size)
    _require_divisible(checkpoint.name, config, size)
    if placement := torchrun_placement(size):
        from draftwood.parallel.group import accept_workers

        workers = Workers(accept_workers(placement))
    else:  # they import PyTorch while this process does
        placement = Placement(0, size, 0, size)
        workers = Workers([spawn(work, rank, size) for rank in range(1, size)])
    try:
        from draftwood.parallel.model import ParallelDecoder, resolve_settings

        settings = resolve_settings(checkpoint.name, config, placement, options.device, options.dtype, options.kv_dtype)
        if placement.one_machine:
            checkpoint.weight_files()  # one download, with one progress bar
        names = {"name": os.fspath(model), "lora": lora and os.fspath(lora), "revision": revision}
        return ParallelDecoder(checkpoint, config, settings, placement, workers, names)
    except BaseException:
        workers.end("The model failed to load.")
        raise


def run_if_worker(size: int) -> None:
    """Under torchrun, every rank but 0 works for rank 0 in here, and then exits. Any other process just returns."""
    if checked_number("tensor_parallel_size", size, int, 1, MAX_RANKS) == 1:
        return
    if (placement := torchrun_placement(size)) and placement.rank:
        from draftwood.parallel.group import connect_to_rank_0

        serve_rank_0(connect_to_rank_0(placement), placement, open_checkpoint)
        raise SystemExit(0)


def work(descriptor: int, rank: int, size: int) -> None:
    """The program of a worker that rank 0 has started."""
    serve_rank_0(Channel(socket.socket(fileno=descriptor)), Placement(rank, size, rank, size), open_checkpoint)


def _require_divisible(name: str, config: ModelConfig, size: int) -> None:
    try:
        config.shard(size)
    except DraftwoodError as error:
        sizes = []
        for other in range(1, min(MAX_RANKS, config.layers[0].heads) + 1):
            with suppress(DraftwoodError):
                config.shard(other)
                sizes.append(str(other))
        raise DraftwoodError(
            f"Cannot split {name} with tensor_parallel_size={size}: {error}. Choose from: {', '.join(sizes)}."
        ) from None
