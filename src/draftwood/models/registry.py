"""From a checkpoint to a model: through its family's file if it has one, else through transformers."""

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from draftwood.backends import choose_backend
from draftwood.backends.base import Backend
from draftwood.core.errors import DraftwoodError, Unsupported
from draftwood.models import families
from draftwood.models.config import ConfigJson, ModelConfig, reading_config
from draftwood.models.decoder import Decoder
from draftwood.models.embedding_models import refuse_embedding_model
from draftwood.models.language_model import LanguageModel
from draftwood.models.layers import LayerConfig
from draftwood.models.tensors import require_adaptable
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import WeightFormat
from draftwood.weights.fp8 import is_fp8

FAMILIES = tuple(sorted(module.name for module in pkgutil.iter_modules(families.__path__)))
# A multimodal checkpoint's `model_type` -> that of its `text_config`, unless that says. Most add "_text" to theirs.
_WITHOUT_CAUSAL_LM = {"lfm2_vl": "lfm2", "mistral3": "mistral"}  # transformers cannot load these text models alone
_TEXT_MODELS = {name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")} | _WITHOUT_CAUSAL_LM


def family_module(model_type: str) -> Any:
    return import_module(f"{families.__name__}.{model_type}")


def text_config(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """That of a multimodal checkpoint's text model. Any other config is returned as it is."""
    if not (model_type := _TEXT_MODELS.get(str(raw.get("model_type")))) or not isinstance(raw.get("text_config"), dict):
        return raw
    outer = {key: raw[key] for key in ("dtype", "torch_dtype", "eos_token_id") if raw.get(key) is not None}
    outer["text_eos_token_id"] = raw["text_config"].get("eos_token_id")  # Qwen4 hashes its n-grams with that one
    # A stored LM head is used even if the config says that it is tied.
    tied = [each["tie_word_embeddings"] for each in (raw, raw["text_config"]) if "tie_word_embeddings" in each]
    return {"model_type": model_type, **raw["text_config"], **outer, "tie_word_embeddings": any(tied or [True])}


def family_config(whole: Mapping[str, Any], name: str, source: str = "config.json") -> ModelConfig:
    """Raises `Unsupported` if our own decoder cannot run the model."""
    raw = text_config(whole)
    if (model_type := raw.get("model_type")) not in FAMILIES:
        raise Unsupported(f"{name} has the architecture {model_type!r}, which is none of {', '.join(FAMILIES)}.")
    family = family_module(model_type)
    quantization = whole.get("quantization_config") or raw.get("quantization_config")
    if quantization and not is_fp8(quantization) and "quantization_config" not in family.DEFAULTS:
        raise Unsupported(f"{name} is stored quantized. Use its bfloat16, float16 or float32 original.")
    with reading_config(name, source):
        if raw.get("per_layer_config") and "per_layer_config" not in family.DEFAULTS:
            raise Unsupported(f"per_layer_config is unsupported for {model_type}")
        config = ConfigJson(raw, family.DEFAULTS)
        model = config.model(family.layers(config))
        changes = family.model(config) if hasattr(family, "model") else {}
        llama_like = raw is whole and not changes and all(type(layer) is LayerConfig for layer in model.layers)
        if is_fp8(quantization):
            changes |= {"fp8": quantization, "stored": "bfloat16"}
        return replace(model, llama_like=llama_like, **changes)


def _require_familys_computation(raw: Mapping[str, Any]) -> None:
    """Refuses a model that has a family's `model_type` and tensors, but says that it computes something else."""
    if text_config(raw).get("is_causal") is False:
        raise DraftwoodError("is_causal is false, and Draftwood runs only causal language models")
    # Many checkpoints still carry a copy of the code that transformers has since taken in, under the same class name.
    code = str((raw.get("auto_map") or {}).get("AutoModelForCausalLM"))
    own_class = code.rpartition(".")[2]
    stem = raw["model_type"].removesuffix("_text").replace("_", "_?")
    is_familys = re.fullmatch(f"{stem}For(CausalLM|ConditionalGeneration)", own_class, re.IGNORECASE)
    if own_class in (raw.get("architectures") or ()) and not is_familys:
        raise DraftwoodError(
            f"its auto_map asks for its own code, {code}, which Draftwood never runs. "
            "Load the model yourself, and give it to LLM with its tokenizer"
        )


def parse_model(raw: Mapping[str, Any], name: str) -> ModelConfig:
    if text_config(raw).get("model_type") in FAMILIES:
        with reading_config(name):
            _require_familys_computation(raw)
    try:
        return family_config(raw, name)
    except Unsupported:
        if str(raw.get("model_type")) in _WITHOUT_CAUSAL_LM:
            raise
    from draftwood.models.hf.config import parse_with_transformers

    return parse_with_transformers(raw, name)


def model_config(checkpoint: Checkpoint) -> ModelConfig:
    """Adapters often change experts or fused recurrent projections. Only transformers and PEFT can run those."""
    refuse_embedding_model(checkpoint)
    config = parse_model(checkpoint.config, checkpoint.name)
    if checkpoint.owns_folder and not config.has_static_shapes:
        try:
            require_adaptable(checkpoint, config)
        except DraftwoodError:
            from draftwood.models.hf.config import parse_with_transformers

            return parse_with_transformers(checkpoint.config, checkpoint.name)
    return config


def load_model(
    checkpoint: Checkpoint,
    config: ModelConfig,
    device: str,
    dtype: str,
    quantized: WeightFormat | None,
    backend: Backend | None = None,
    kv_dtype: str | None = None,
) -> LanguageModel:
    """A back end follows `quantized` and `kv_dtype` if it can. Our own decoder runs on `backend`, if given."""
    if not config.wrapped:
        backend = backend or choose_backend(device, dtype, config.default_dtype)
        return Decoder(checkpoint, config, backend, quantized, kv_dtype)
    from draftwood.models.hf.loading import load_wrapped

    return load_wrapped(checkpoint, config, device, dtype, quantized, backend, kv_dtype)
