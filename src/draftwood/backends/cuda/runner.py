"""Choosing the kernels that graphs run: Triton's if they pass their checks on this card, else PyTorch's."""

import hashlib
import json
import logging
import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftwood.backends.cuda.graphs import GraphCache, Padded, Region
from draftwood.backends.cuda.kernel_check import KernelMismatch, PassCheck, tree_kernels_agree
from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors
from draftwood.backends.cuda.ops import Card, CudaOps, SdpaOps
from draftwood.backends.cuda.tree_ops import DeviceArrayOps, TreeOps
from draftwood.core.errors import DoesNotFit, brief, warn
from draftwood.core.files import cache_folder, store_record, stored_record
from draftwood.core.first_use import library_version

_FORMAT_VERSION = 1
_RISK = (
    "They are slower, above all on quantized weights. In the model's own pass, a near-tie between two tokens may then "
    "depend on the batch and the tree. The cause:"
)

log = logging.getLogger("draftwood")


@cache
def build_id() -> str:
    """Stands for PyTorch, Triton and the code that a pass runs."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("*/**/*.py")))
    return f"{torch.__version__} {library_version('triton')} {hashlib.sha256(sources).hexdigest()[:16]}"


class GraphRunner(GraphCache):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device)
        self.card = Card.of(device)
        self.xp = DeviceArrayOps(device)
        self.pass_ops: type[CudaOps] = SdpaOps
        self.tree_ops = TreeOps()
        self._without_kernels: set[Hashable] = set()  # the keys of regions for which a kernel does not compile
        if device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
            self._try_triton(dtype)

    def _try_triton(self, dtype: torch.dtype) -> None:
        try:
            from draftwood.backends.cuda.triton.ops import TritonOps
            from draftwood.backends.cuda.triton.tree_ops import TritonTreeOps

            self.tree_ops = TritonTreeOps()
            if not tree_kernels_agree(self.tree_ops, self.device):
                raise KernelMismatch("the tree kernels differ from PyTorch")
        except Exception as error:
            self._fall_back(f"{brief(error)}. They need a C compiler and Draftwood's `cuda` extra")
        else:
            if dtype != torch.float32:  # which has no tensor cores, so cuBLAS is several times faster
                self.pass_ops = TritonOps

    def check_pass(self, check: PassCheck, identity: object) -> None:
        """Keep the largest tiles that pass. The verdict is stored for this card, this build and these shapes."""
        if self.pass_ops is SdpaOps:
            return
        name = hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()[:20]
        path = cache_folder() / "kernel_checks" / f"{name}.json"
        key = [_FORMAT_VERSION, name, build_id()]
        if stored := stored_record(path, key):
            failures = stored["failures"]
        else:
            log.info("Compiling and checking the GPU kernels for this model, once")
            failures, lasting = self._failures(check)
            if lasting:
                with suppress(OSError):  # the next start checks again
                    store_record(path, {"version": _FORMAT_VERSION, "failures": failures}, key)
        if len(failures) > 1:
            self._fall_back(f"{failures[-1]}. Please report this, with the file that `make gpu-check` writes")
        elif failures:
            self.card = self.card._replace(large_tiles=False)
            warn(f"The Triton kernels use only their smallest tiles, so prefill is slower: {failures[0]}.")

    def _failures(self, check: PassCheck) -> tuple[list[str], bool]:
        """With large tiles, and if those fail, without. Also whether another try would fail in the same way."""
        failures = []
        lasting = True
        for large_tiles in (True, False):
            try:
                check.run(self.pass_ops, self.card._replace(large_tiles=large_tiles))
                break
            except torch.OutOfMemoryError:
                message = f"The model leaves too little memory on {self.device} for a pass. Use a smaller one."
                raise DoesNotFit(message, str(self.device)) from None
            except Exception as error:  # also the compiler's
                failures.append(brief(error))
                lasting &= isinstance(error, KernelMismatch)
        return failures, lasting

    def run(
        self, key: tuple[Hashable, ...], region: Region, inputs: Sequence[Padded], capture: bool = True
    ) -> list[Tensor]:
        """A kernel is compiled for each new size, which may exceed this GPU's limits. Only that region falls back."""
        if key not in self._without_kernels:
            try:
                return super().run(key, region, inputs, capture)
            except Exception as error:
                if not type(error).__module__.startswith("triton"):
                    raise
                self._without_kernels.add(key)
                warn(f"The Triton kernels cannot run passes of one size, so PyTorch's do. {_RISK} {brief(error)}.")
        kernels = self.pass_ops, self.tree_ops
        self.pass_ops, self.tree_ops = SdpaOps, TreeOps()
        try:
            return super().run(key, region, inputs, capture)
        finally:
            self.pass_ops, self.tree_ops = kernels

    def ops(self, rows: BatchTensors, longest: int, cache: Any, trees_only: bool) -> tuple[CudaOps, AttentionMetadata]:
        """The `Ops` of one pass over these rows, with their positions, slots and masks."""
        metadata = self.tree_ops.metadata(rows, longest, cache.spare_slot)
        return self.pass_ops(metadata, cache, self.card, trees_only), metadata

    def _fall_back(self, cause: str) -> None:
        self.pass_ops = SdpaOps
        self.tree_ops = TreeOps()
        warn(f"The Triton kernels cannot run, so PyTorch's do. {_RISK} {cause}.")
