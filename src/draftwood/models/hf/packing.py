"""Loading a transformers model with its matrices packed for the native back end.

transformers builds a float32 model, and renames and merges the checkpoint's tensors as usual. It reads them from us,
one at a time and unconverted, and each matrix is packed as it is put into its module. So loading holds the packed
model and one tensor.
"""

import math
import os
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.pytorch_utils import Conv1D

from draftwood.backends.base import Backend
from draftwood.backends.torch.backend import to_torch
from draftwood.models.config import ModelConfig
from draftwood.models.hf import mxfp4
from draftwood.models.hf.experts import experts_forward, has_experts_interface
from draftwood.models.hf.packed import PackedMatrix, PackedStorage, PackedWeight
from draftwood.models.loader import format_for, require_memory
from draftwood.weights.formats import FLOAT_FORMATS, WeightFormat
from draftwood.weights.hub import Checkpoint
from draftwood.weights.pickles import from_torch
from draftwood.weights.source import WeightSource

_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_ONE_EXPERT = re.compile(r"experts?[._]\d")
# Routers and position tables are small, and rounding them would cost much.
_NEVER_QUANTIZED = re.compile(r"router|(^|_)gate$|^wg$|position|^wpe$")
_SYNCHRONOUS = "HF_DEACTIVATE_ASYNC_LOAD"  # without it, transformers reads all tensors ahead
_loading = threading.Lock()


def load_packed(
    checkpoint: Checkpoint, config: ModelConfig, backend: Backend, quantized: WeightFormat | None
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on the loading."""
    weights = WeightSource(checkpoint, checkpoint.weight_files(), checkpoint.config_name)
    experts = mxfp4.weight_shapes(weights) if mxfp4.is_mxfp4(checkpoint.config) else {}
    replaced = {name + suffix for name in experts for suffix in (mxfp4.BLOCKS, mxfp4.SCALES)}
    shapes = {name: shape for name, shape in weights.shapes.items() if name not in replaced}
    counts = [sum(map(math.prod, each.values())) for each in (shapes, experts)]
    format = backend.weight_format(config.stored, quantized)
    size = counts[0] * format.bytes_per_weight + counts[1] * mxfp4.FORMAT.bytes_per_weight
    require_memory(checkpoint.name, shapes | experts, WeightFormat(format.name, size / max(1, sum(counts))), backend)

    tensors: dict[str, Any] = {name: _LazyTensor(weights, name) for name in shapes}
    tensors |= {name: torch.zeros((), dtype=torch.float32).expand(shape) for name, shape in experts.items()}
    architecture, settings = _architecture(checkpoint)
    with _Packer(backend, quantized, config.vocab_size).installed():
        model, report = architecture.from_pretrained(
            None, config=settings, state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
    for name in experts.keys() - report["unexpected_keys"]:
        matrices = [PackedMatrix(backend, each, None) for each in mxfp4.read_experts(weights, name)]
        module, _, parameter = name.rpartition(".")
        setattr(model.get_submodule(module), parameter, PackedWeight(PackedStorage(matrices), True, True))
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point():
                setattr(module, name, buffer.float())
        if has_experts_interface(module) and isinstance(module.down_proj, PackedWeight):
            module.forward = partial(experts_forward, weakref.proxy(module))  # a cycle would delay freeing it
    return model, report


def _architecture(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The class and config that `AutoModelForCausalLM` would choose. That class itself takes only files."""
    settings = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    architecture: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
    if architecture.config_class is settings.sub_configs.get("text_config"):
        settings = settings.get_text_config()
    vars(settings).pop("quantization_config", None)  # MXFP4's, which we read ourselves
    return architecture, settings


@dataclass(frozen=True)
class _LazyTensor:
    """Stands in for a slice of a safetensors file, which transformers reads with `[...].to(device, dtype)`."""

    weights: WeightSource
    name: str

    def __getitem__(self, _everything: Any) -> "_LazyTensor":
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        stored = self.weights.read(self.name)
        if stored.encoding not in FLOAT_FORMATS or len(stored.shape) < 2:
            return to_torch(stored).to(dtype=dtype, copy=True)
        # A mapping keeps its file open, and transformers gathers hundreds of experts before it stacks them.
        return to_torch(stored).clone() if _ONE_EXPERT.search(self.name) else to_torch(stored)


class _Packer:
    """Replaces parameters through PyTorch's registration hooks. Those are global, so it ignores other threads."""

    def __init__(self, backend: Backend, quantized: WeightFormat | None, vocab_size: int) -> None:
        self._backend, self._quantized, self._vocab_size = backend, quantized, vocab_size
        self._thread = threading.get_ident()
        self._names: dict[nn.Module, str] = {}  # each module's name in its parent

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            _loading,
            register_module_module_registration_hook(self._note_name),
            register_module_parameter_registration_hook(self._replacement),  # type: ignore[arg-type]
        ):
            previous, os.environ[_SYNCHRONOUS] = os.environ.get(_SYNCHRONOUS), "1"
            try:
                yield
            finally:
                del os.environ[_SYNCHRONOUS]
                os.environ.update({} if previous is None else {_SYNCHRONOUS: previous})

    def _note_name(self, _parent: nn.Module, name: str, module: nn.Module) -> None:
        if threading.get_ident() == self._thread:
            self._names[module] = name

    def _replacement(self, module: nn.Module, name: str, weight: Tensor) -> Tensor | None:
        from_checkpoint = threading.get_ident() == self._thread and getattr(weight, "_is_hf_initialized", False)
        if not from_checkpoint or isinstance(weight, PackedWeight) or weight.is_meta or not weight.is_floating_point():
            return None
        if weight.ndim < 2 or not any(weight.stride()):  # the second is a placeholder for MXFP4 experts
            return None
        if (transposed := _is_transposed(module, name, weight)) is None or not weight.numel():
            widened: Any = nn.Parameter(weight.detach().to(torch.float32, copy=True))
            widened._is_hf_initialized = True
            return widened  # type: ignore[no-any-return]
        stacked, format = weight.ndim == 3, self._format(self._names.get(module, ""), weight)
        parts = [each.T if transposed else each for each in (weight.detach() if stacked else [weight])]
        matrices = [PackedMatrix(self._backend, from_torch(each), format) for each in parts]
        return PackedWeight(PackedStorage(matrices), transposed, stacked)

    def _format(self, name: str, weight: Tensor) -> WeightFormat | None:
        if _NEVER_QUANTIZED.search(name):
            return None
        is_table = weight.ndim == 2 and len(weight) == self._vocab_size  # the embedding or the head, by any name
        return format_for("lm_head" if is_table else name, self._quantized)


def _is_transposed(module: Any, name: str, weight: Tensor) -> bool | None:
    """Whether the weight is [inputs, outputs]. None if it is no matrix that we pack."""
    if name == "weight" and weight.ndim == 2 and isinstance(module, nn.Linear | nn.Embedding | Conv1D):
        return isinstance(module, Conv1D)
    if name in _EXPERT_WEIGHTS and weight.ndim == 3:
        if has_experts_interface(module):
            return bool(module.is_transposed)
        if type(module).__name__ == "Llama4TextExperts":  # it multiplies with `torch.bmm`
            return True
    return None
