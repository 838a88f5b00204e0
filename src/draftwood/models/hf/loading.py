"""Loading a transformers model: on PyTorch, or with its matrices packed for the native back end."""

import os
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers.pytorch_utils import Conv1D

from draftwood.backends import choose_backend
from draftwood.backends.base import Backend
from draftwood.backends.torch.backend import torch_backend, usable_device
from draftwood.backends.torch.linear import to_torch
from draftwood.core.errors import DraftwoodError, brief
from draftwood.models.config import ModelConfig
from draftwood.models.hf.base import HFModel, Packing
from draftwood.models.hf.checkpoint import (
    LOAD_OPTIONS,
    for_transformers,
    leaves_weights_alone,
    quantization_method,
    require_all_loaded,
    require_scales,
    with_adapter,
)
from draftwood.models.hf.packed import PackedMatrix, PackedStorage, PackedWeight, experts_forward, has_experts_interface
from draftwood.models.hf.wrap import wrap
from draftwood.models.loader import format_for, require_memory
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import FLOAT_FORMATS, WeightFormat
from draftwood.weights.pickles import from_torch
from draftwood.weights.source import WeightSource

_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_ONE_EXPERT = re.compile(r"experts?[._]\d")
# Routers and position tables are small, and rounding them would cost much.
_NEVER_QUANTIZED = re.compile(r"router|(^|_)gate$|^wg$|position|^wpe$")
_SYNCHRONOUS = "HF_DEACTIVATE_ASYNC_LOAD"  # without it, transformers reads all tensors ahead


def packing_backend(checkpoint: Checkpoint, device: str, dtype: str, given: Backend | None = None) -> Backend | None:
    """The back end that can pack this model's matrices, if any: `given`, or else the one for `device`."""
    if quantization_method(checkpoint):
        return None
    if (checkpoint.adapter and not leaves_weights_alone(checkpoint.adapter)) or usable_device(device).type != "cpu":
        return None
    backend = given or choose_backend("cpu", dtype, "float32")
    return backend if backend.is_native else None


def load_wrapped(
    checkpoint: Checkpoint,
    config: ModelConfig,
    device: str,
    dtype: str,
    quantized: WeightFormat | None,
    backend: Backend | None,
    kv_dtype: str | None,
) -> HFModel:
    if checkpoint.adapter and not find_spec("peft"):
        raise DraftwoodError(
            f"{checkpoint.name} runs through transformers, so its adapter needs PEFT. Run `pip install peft`."
        )
    backend = packing_backend(checkpoint, device, dtype, backend)
    weights = checkpoint.tensors()
    try:
        require_scales(checkpoint, weights)
        if backend:
            model, report = _load_packed(checkpoint, weights, config, backend, quantized)
        else:
            model, report = _load_on_pytorch(checkpoint, weights, config, device, dtype)
    except DraftwoodError:
        raise
    except Exception as error:  # each architecture and quantizer raises its own
        raise DraftwoodError(f"transformers cannot load {checkpoint.name}: {brief(error)}.") from error
    require_all_loaded(checkpoint, model, report)
    if checkpoint.adapter:
        model = with_adapter(model, checkpoint.adapter)
    if not backend and not quantization_method(checkpoint):
        model = model.to(usable_device(device))
    for tensor in chain(model.parameters(), model.buffers()):  # it may still be a mapping of the file
        if tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            tensor.data = tensor.data.clone()
    return wrap(model, checkpoint.name, config, Packing(backend, kv_dtype) if backend else None)


def _load_on_pytorch(
    checkpoint: Checkpoint, weights: WeightSource, config: ModelConfig, device: str, dtype: str
) -> Any:
    """The model, and transformers' report on the loading."""
    backend = torch_backend(device, dtype, config.default_dtype)
    options = dict(LOAD_OPTIONS)
    if quantization_method(checkpoint):  # such weights can be neither moved nor copied afterwards
        options |= {"device_map": {"": backend.device}, "disable_mmap": backend.device.type == "cpu"}
    else:
        require_memory(checkpoint.name, weights.shapes, backend.weight_format(config.stored), backend)
    with for_transformers(checkpoint) as (architecture, settings, folder):
        return architecture.from_pretrained(folder, config=settings, dtype=backend.dtype, **options)


def _load_packed(
    checkpoint: Checkpoint, weights: WeightSource, config: ModelConfig, backend: Backend, quantized: WeightFormat | None
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on the loading.

    transformers builds a float32 model, and renames and merges the checkpoint's tensors as usual. It reads them from
    us, one at a time and unconverted, and each matrix is packed as it is put into its module. So loading holds the
    packed model and one tensor.
    """
    require_memory(checkpoint.name, weights.shapes, backend.weight_format(config.stored, quantized), backend)
    tensors: dict[str, Any] = {name: _LazyTensor(weights, name) for name in weights.shapes}
    packer = _Packer(backend, quantized, config.vocab_size)
    with for_transformers(checkpoint) as (architecture, settings, _), packer.installed():
        model, report = architecture.from_pretrained(
            None, config=settings, state_dict=tensors, dtype=torch.float32, **LOAD_OPTIONS
        )
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point():
                setattr(module, name, buffer.float())
        if has_experts_interface(module) and isinstance(module.down_proj, PackedWeight):
            module.forward = partial(experts_forward, weakref.proxy(module))  # a cycle would delay freeing it
    return model, report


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
            register_module_module_registration_hook(self._note_name),
            register_module_parameter_registration_hook(self._replacement),  # type: ignore[arg-type]
        ):
            previous = os.environ.get(_SYNCHRONOUS)
            os.environ[_SYNCHRONOUS] = "1"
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
        if weight.ndim < 2:
            return None
        if (transposed := _is_transposed(module, name, weight)) is None or not weight.numel():
            widened: Any = nn.Parameter(weight.detach().to(torch.float32, copy=True))
            widened._is_hf_initialized = True
            return widened  # type: ignore[no-any-return]
        stacked = weight.ndim == 3
        format = self._format(self._names.get(module, ""), weight)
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
