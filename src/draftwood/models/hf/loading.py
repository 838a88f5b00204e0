"""Loading a transformers model, and choosing the fastest wrapper that passes its self-check."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from draftwood.backends import choose_backend
from draftwood.backends.base import Backend
from draftwood.backends.torch.backend import torch_backend, usable_device
from draftwood.core.errors import DraftwoodError, brief
from draftwood.models.config import ModelConfig
from draftwood.models.hf.base import HFModel, Packing
from draftwood.models.hf.config import attention_kinds
from draftwood.models.hf.masked import MASKED_KINDS, MaskedModel
from draftwood.models.hf.mxfp4 import is_mxfp4
from draftwood.models.hf.native_attention import NativeAttentionModel
from draftwood.models.hf.packing import load_packed
from draftwood.models.hf.self_check import check_steps, check_tree
from draftwood.models.hf.sequential import SequentialModel
from draftwood.models.loader import require_memory
from draftwood.weights.formats import WeightFormat
from draftwood.weights.hub import ADAPTER_CONFIG, Checkpoint
from draftwood.weights.lora import PEFT_PREFIX, LoraAdapter
from draftwood.weights.source import WeightSource

_ALORA_REASON = "its aLoRA adapter looks for its invocation tokens in each pass, so each must hold the whole text"
_RECURRENT = ("rwkv", "xlstm", "recurrent_gemma")  # their configs list no kinds of layers


def packing_backend(checkpoint: Checkpoint, device: str, dtype: str, given: Backend | None = None) -> Backend | None:
    """The back end that can pack this model's matrices, if any: `given`, or else the one for `device`."""
    if checkpoint.config.get("quantization_config") and not is_mxfp4(checkpoint.config):
        return None
    if (checkpoint.adapter and not _leaves_weights_alone(checkpoint.adapter)) or usable_device(device).type != "cpu":
        return None
    backend = given or choose_backend("cpu", dtype, "float32")
    return backend if backend.quantized_formats else None  # only the native back end has kernels of its own


def _leaves_weights_alone(adapter: LoraAdapter) -> bool:
    """Whether it is plain LoRA on ordinary layers, which only adds to the base's products."""
    modules = [name.partition(".lora_")[0] for name in adapter.weights.shapes if ".lora_" in name]
    if len(modules) < len(adapter.weights.shapes) or any("experts" in module for module in modules):
        return False
    with suppress(DraftwoodError):
        adapter.require_supported({f"{module}.weight": (1, 1) for module in modules})
        return True
    return False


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
    try:
        if backend:
            model, report = load_packed(checkpoint, config, backend, quantized)
        else:
            model, report = _load_on_pytorch(checkpoint, config, device, dtype)
    except DraftwoodError:
        raise
    except Exception as error:  # each architecture and quantizer raises its own
        raise DraftwoodError(f"transformers cannot load {checkpoint.name}: {brief(error)}.") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise
        raise DraftwoodError(
            f"The weights of {checkpoint.name} do not match its config.json: the tensor {missing[0]} is missing. "
            "Check that both come from the same model."
        )
    if checkpoint.adapter:
        model = _with_adapter(model, checkpoint.adapter).eval()
    if not backend and not checkpoint.config.get("quantization_config"):
        model = model.to(usable_device(device))
    return wrap(model, checkpoint.name, config, Packing(backend, kv_dtype) if backend else None)


def _load_on_pytorch(checkpoint: Checkpoint, config: ModelConfig, device: str, dtype: str) -> Any:
    """The model, and transformers' report on the loading."""
    backend = torch_backend(device, dtype, config.stored)
    shapes = WeightSource.of(checkpoint).shapes
    quantized = bool(checkpoint.config.get("quantization_config"))
    if not quantized:
        require_memory(checkpoint.name, shapes, backend.weight_format(config.stored), backend)
    options: dict[str, Any] = {"device_map": {"": backend.device}} if quantized else {}  # quantized weights cannot move
    with _without_adapter(checkpoint.folder) as folder:
        return AutoModelForCausalLM.from_pretrained(
            folder, dtype=backend.dtype, trust_remote_code=False, output_loading_info=True, **options
        )


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would load an adapter that it finds there, but supports fewer kinds than PEFT."""
    if not (folder / ADAPTER_CONFIG).is_file():
        yield folder
        return
    with TemporaryDirectory() as links:
        for path in folder.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.resolve())
        yield Path(links)


def _with_adapter(model: Any, adapter: LoraAdapter) -> Any:
    from peft import PeftModel, get_peft_model_state_dict

    try:
        if adapter.vocab_size:
            model.resize_token_embeddings(adapter.vocab_size, mean_resizing=False)
        adapted = PeftModel.from_pretrained(model, adapter.files.folder)
    except Exception as error:  # each method raises its own
        raise DraftwoodError(f"PEFT cannot load the adapter {adapter.name}: {brief(error)}.") from error
    if adapted.active_peft_config.is_prompt_learning:
        raise DraftwoodError(f"The adapter {adapter.name} adds virtual tokens to the prompt, which is unsupported.")
    # PEFT passes over the tensors that fit no module.
    wanted = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    differing = {name.removeprefix(PEFT_PREFIX) for name in wanted} ^ adapter.weights.shapes.keys()
    if stray := sorted(name for name in differing if ".lora_" in name):
        raise adapter.mismatch(f"its tensor {stray[0]} is missing or has no place")
    return adapted


def wrap(model: Any, name: str, config: ModelConfig, packing: Packing | None = None) -> HFModel:
    if any(getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values()):
        return SequentialModel(model, name, config, packing, _ALORA_REASON, cached=False)
    if not (reason := _known_obstacle(model)):
        if packing:
            with suppress(Exception):  # the next wrapper leaves attention to the model
                native = NativeAttentionModel(model, name, config, packing)
                check_tree(native)
                return native
        try:
            masked = MaskedModel(model, name, config, packing)
            check_tree(masked)
            return masked
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that takes no tree mask can fail in any way
            reason = f"it failed the self-check: {brief(error)}"
    try:
        cached_model = SequentialModel(model, name, config, packing, reason, cached=True)
        check_steps(cached_model)
        return cached_model
    except Exception as error:
        reason += f"; and it must prefill the whole text for each token, since its cache failed too: {brief(error)}"
    uncached = SequentialModel(model, name, config, packing, reason, cached=False)
    try:
        uncached.forward([[0, 0]], 1, use_cache=False).logits[0, -1]
    except Exception as error:
        raise DraftwoodError(f"{name} does not run as a causal language model: {brief(error)}.") from error
    return uncached


def _known_obstacle(model: Any) -> str | None:
    if getattr(model, "_is_stateful", False) or model.config.model_type in _RECURRENT:
        return "it has recurrent layers, whose state cannot branch"
    if others := [kind for kind in attention_kinds(model.config) if kind not in MASKED_KINDS]:
        return f"it has layers of the kind {others[0]!r}, which are recurrent or take no tree mask"
    if getattr(model.config.get_text_config(decoder=True), "attn_temperature_tuning", False):
        return "it scales attention by a token's index in the pass rather than by its position"
    if "flash" in (implementation := str(model.config._attn_implementation)):
        return f"{implementation} takes no tree mask; load the model with attn_implementation='sdpa'"
    return None
