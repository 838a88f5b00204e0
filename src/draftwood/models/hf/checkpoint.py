"""What transformers and PEFT get to see of a checkpoint, and the checks that they use all of it.

Left alone, transformers fetches the kernels that a config names, skips tensors and quantization that it does not know,
and fills missing tensors with noise. PEFT passes over the settings and tensors that it has no place for.
"""

import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.integrations import hub_kernels

from draftwood.core.errors import DraftwoodError, brief
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import FLOAT_FORMATS
from draftwood.weights.hub import ADAPTER_CONFIG, read_json
from draftwood.weights.lora import NON_TEXT, LoraAdapter
from draftwood.weights.source import WeightSource

# A misshapen tensor is let through, since only the report names it.
LOAD_OPTIONS: Mapping[str, Any] = {
    "trust_remote_code": False,
    "use_kernels": False,
    "output_loading_info": True,
    "ignore_mismatched_sizes": True,
}
_FP8_METHODS = ("fp8", "mxfp8")
_DEQUANTIZED_METHODS = (*_FP8_METHODS, "mxfp4")  # transformers would run them on kernels from the hub
_LIBRARY_METHODS = re.compile(  # they run on transformers' own code, or on a library that the user has installed
    "aqlm|auto-round|awq|bitnet|bitsandbytes|compressed-tensors|fouroversix|fp_quant|gemma|gptq|higgs|hqq|quanto|quark"
    "|sinq|spqr|torchao|vptq"
)
_IMPLEMENTATION_KEY = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_HIDDEN_FILES = ("config.json", "generation_config.json", ADAPTER_CONFIG)
_HARMLESS_TENSORS = re.compile(
    r"(^|\.)(mtp\w*|v_head|multiple_choice_head|pooler|seq_relationship)\."  # heads for other tasks
    r"|\.(attn|attention)\.(masked_)?bias$|\.(causal_mask|embed_positions\.weights)$"  # constants
    r"|(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|_float_tensor|_extra_state|version)$"
    r"|\.(k|v|kv|q|prob|input|activation)_scale$"  # for rounding activations and the KV cache, which we do not round
)
_LAYER_INDEX = re.compile(r"\blayers\.(\d+)\.")
# They change the base's weights, and PEFT makes the very same change again when it loads the adapter.
_REPEATABLE_INITIALIZATIONS = ("pissa", "olora", "mica")
_loading = threading.Lock()  # loading changes global state for a while


def quantization_method(checkpoint: Checkpoint) -> str | None:
    """Refuses a method that transformers would skip, or for which it would fetch code."""
    if not (settings := _quantization(checkpoint.config)) and not checkpoint.config.get("quantization"):
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = str("bitsandbytes" if is_bitsandbytes else settings.get("quant_method"))
    if method in _DEQUANTIZED_METHODS or _LIBRARY_METHODS.fullmatch(method):
        return method
    if "quant_method" not in settings and checkpoint.config.get("quantization"):
        raise _quantized(checkpoint, "its config.json has MLX's quantization")
    raise _quantized(checkpoint, f"its quantization_config has the quant_method {settings.get('quant_method')!r}")


def require_scales(checkpoint: Checkpoint, weights: WeightSource) -> None:
    """transformers converts a quantized weight to floats as it is, unless the config's method has scales for it."""
    if (method := quantization_method(checkpoint)) and method not in _FP8_METHODS:
        return
    for name, shape in weights.shapes.items():
        if not name.endswith(("weight", "proj")) or NON_TEXT.search(name) or _HARMLESS_TENSORS.search(name):
            continue
        if (encoding := weights.read(name).encoding) in (*FLOAT_FORMATS, "float64"):
            continue
        stored = f"its tensor {name} is {encoding}"
        if not method:
            stored += f", with {name}_scale" * (f"{name}_scale" in weights.shapes)
            raise _quantized(checkpoint, f"{stored}, and its config.json has no quantization_config")
        spellings = (f"{name}_scale_inv", name.removesuffix("weight") + "scale")
        if (scales := next((weights.shapes[each] for each in spellings if each in weights.shapes), None)) is None:
            raise _quantized(checkpoint, f"{stored}, and {spellings[0]} is missing")
        # transformers divides a weight evenly among its scales, which is wrong if the last block is a partial one.
        block = _quantization(checkpoint.config).get("weight_block_size") or ()
        if any(count > 1 and size % step for size, count, step in zip(shape[-2:], scales[-2:], block, strict=False)):
            raise _quantized(checkpoint, f"{stored}, and weight_block_size does not divide its shape")


@contextmanager
def for_transformers(checkpoint: Checkpoint) -> Iterator[tuple[Any, Any, Path]]:
    """The class and config that `AutoModelForCausalLM` would choose, and a folder to load them from.

    The folder has no adapter, since PEFT supports more kinds than transformers does.
    """
    raw = _without_kernels(read_json(checkpoint.folder / "config.json"))
    if raw.get("configuration_files"):  # transformers would read one of those in its place
        raise DraftwoodError(
            f"The config.json of {checkpoint.name} sets configuration_files. Replace it with the newest."
        )
    # RWKV asks for its CUDA kernel whatever its config says, and does without if that fails.
    with _loading, TemporaryDirectory() as links, mock.patch.object(hub_kernels, "get_kernel", side_effect=ImportError):
        for path in checkpoint.folder.iterdir():
            if path.is_file() and path.name not in _HIDDEN_FILES:
                Path(links, path.name).symlink_to(path.resolve())
        Path(links, "config.json").write_text(json.dumps(raw))
        settings = AutoConfig.from_pretrained(links, trust_remote_code=False)
        architecture: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
        if architecture.config_class is settings.sub_configs.get("text_config"):
            settings = settings.get_text_config()
        if method := quantization_method(checkpoint):
            dequantized = {"dequantize": True} if method in _DEQUANTIZED_METHODS else {}
            settings.quantization_config = {**_quantization(raw), **dequantized}
        yield architecture, settings, Path(links)


def require_all_loaded(checkpoint: Checkpoint, model: Any, report: Mapping[str, Any]) -> None:
    """`report` is transformers' loading info."""
    config = model.config.get_text_config(decoder=True)
    mtp_count = getattr(config, "num_nextn_predict_layers", None) or 0
    mtp_layers = {str(config.num_hidden_layers + index) for index in range(mtp_count)}  # stored after the model's own
    problems = [f"{name} is missing" for name in sorted(report["missing_keys"])]
    for name, stored, expected in sorted(report["mismatched_keys"]):
        problems.append(f"{name} has shape {list(stored)}, not {list(expected)}")
    for name in sorted(report["unexpected_keys"]):
        if not (NON_TEXT.search(name) or _HARMLESS_TENSORS.search(name) or mtp_layers & {*_LAYER_INDEX.findall(name)}):
            problems.append(f"{name} is unexpected")
    if problems:
        raise DraftwoodError(
            f"The weights of {checkpoint.name} do not match its config.json: the tensor {problems[0]}. "
            "Check that both come from the same model."
        )


def leaves_weights_alone(adapter: LoraAdapter) -> bool:
    """Whether it is plain LoRA on ordinary layers, which only adds to the base's products."""
    modules = [name.partition(".lora_")[0] for name in adapter.weights.shapes if ".lora_" in name]
    if len(modules) < len(adapter.weights.shapes) or any("experts" in module for module in modules):
        return False
    with suppress(DraftwoodError):
        adapter.require_supported({f"{module}.weight": (1, 1) for module in modules})
        return True
    return False


def with_adapter(model: Any, adapter: LoraAdapter) -> Any:
    from peft import PeftConfig, PeftModel, get_peft_model_state_dict

    assert adapter.files is not None  # a GGUF adapter has a GGUF base
    stored = set(map(adapter.weights.stored_name, adapter.weights.shapes))
    try:
        # With a `megatron_config`, PEFT would import whichever module `megatron_core` names.
        given = {key: value for key, value in adapter.config.items() if not key.startswith("megatron_")}
        config = PeftConfig.from_peft_type(**given)
        adapter.require_known_settings(vars(config), _REPEATABLE_INITIALIZATIONS)
        if config.is_prompt_learning:
            raise DraftwoodError(f"The adapter {adapter.name} adds virtual tokens to the prompt, which is unsupported.")
        if adapter.vocab_size:
            model.resize_token_embeddings(adapter.vocab_size, mean_resizing=False)
        adapted = PeftModel.from_pretrained(model, adapter.files.folder, config=config)
    except DraftwoodError:
        raise
    except Exception as error:  # each method raises its own
        raise DraftwoodError(f"PEFT cannot load the adapter {adapter.name}: {brief(error)}.") from error
    wanted = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    # It may also store whole tensors of the base, and a resized table a second time.
    extra = {name.replace(".modules_to_save.", ".") for name in stored} - wanted - adapted.state_dict().keys()
    stray = (wanted - stored) | extra
    if names := sorted(name for name in stray if not NON_TEXT.search(name)):
        raise adapter.mismatch(f"its tensor {names[0]} is missing or has no place")
    return adapted.eval()


def _quantization(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    settings = raw.get("quantization_config") or (raw.get("text_config") or {}).get("quantization_config") or {}
    return settings if isinstance(settings, dict) else {"quant_method": settings}


def _quantized(checkpoint: Checkpoint, cause: str) -> DraftwoodError:
    return DraftwoodError(
        f"{checkpoint.name} is quantized in a way that Draftwood does not run: {cause}. "
        "Use its bfloat16, float16 or float32 original, or a GGUF file."
    )


def _without_kernels(value: Any) -> Any:
    """Every implementation computes the same. Even "flash_attention_2" may be fetched, so only "eager" is kept."""
    if isinstance(value, list):
        return list(map(_without_kernels, value))
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if value[key] == "eager" or not _IMPLEMENTATION_KEY.fullmatch(key))
    return {key: _without_kernels(value[key]) for key in kept}
