"""From a checkpoint to a model: through its family's file if it has one, else through transformers."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from draftwood.backends import choose_backend
from draftwood.backends.base import Backend
from draftwood.core.errors import Unsupported
from draftwood.models import families
from draftwood.models.config import ModelConfig, reading_config
from draftwood.models.config_json import ConfigJson
from draftwood.models.decoder import Decoder
from draftwood.models.language_model import LanguageModel
from draftwood.weights.formats import WeightFormat
from draftwood.weights.hub import Checkpoint

FAMILIES = tuple(sorted(module.name for module in pkgutil.iter_modules(families.__path__)))
# A multimodal checkpoint's `model_type` -> that of its `text_config`, unless that says.
_TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_WITHOUT_CAUSAL_LM = ("lfm2_vl", "mistral3")  # transformers cannot load their text models alone


def family_module(model_type: str) -> Any:
    return import_module(f"{families.__name__}.{model_type}")


def text_config(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """That of a multimodal checkpoint's text model. Any other config is returned as it is."""
    if not (model_type := _TEXT_MODELS.get(str(raw.get("model_type")))) or not isinstance(raw.get("text_config"), dict):
        return raw
    outer = {key: raw[key] for key in ("dtype", "torch_dtype", "eos_token_id") if raw.get(key) is not None}
    # A stored LM head is used even if the config says that it is tied.
    tied = [each["tie_word_embeddings"] for each in (raw, raw["text_config"]) if "tie_word_embeddings" in each]
    return {"model_type": model_type, **raw["text_config"], **outer, "tie_word_embeddings": any(tied or [True])}


def family_config(raw: Mapping[str, Any], name: str, source: str = "config.json") -> ModelConfig:
    """Raises `Unsupported` if our own decoder cannot run the model."""
    whole, raw = raw, text_config(raw)
    if (model_type := raw.get("model_type")) not in FAMILIES:
        raise Unsupported(f"{name} has the architecture {model_type!r}, which is none of {', '.join(FAMILIES)}.")
    if whole.get("quantization_config"):
        raise Unsupported(f"{name} is stored quantized. Use its bfloat16, float16 or float32 original.")
    family = family_module(model_type)
    with reading_config(name, source):
        config = ConfigJson(raw, family.DEFAULTS)
        model = replace(config.model(family.layers(config)), multimodal=raw is not whole)
        changes = family.model(config) if hasattr(family, "model") else {}
        return replace(model, **{"llama_like": not (changes or model.multimodal), **changes})


def parse_model(raw: Mapping[str, Any], name: str) -> ModelConfig:
    try:
        return family_config(raw, name)
    except Unsupported:
        if raw.get("model_type") in _WITHOUT_CAUSAL_LM:
            raise
    from draftwood.models.hf.config import parse_with_transformers

    return parse_with_transformers(raw, name)


def load_model(
    checkpoint: Checkpoint,
    config: ModelConfig,
    device: str,
    dtype: str,
    quantized: WeightFormat | None,
    backend: Backend | None = None,
    kv_dtype: str | None = None,
) -> LanguageModel:
    """Only the native back end follows `quantized` and `kv_dtype`. Our own decoder runs on `backend`, if given."""
    if not config.wrapped:
        return Decoder(checkpoint, config, backend or choose_backend(device, dtype, config.stored), quantized, kv_dtype)
    from draftwood.models.hf.loading import load_wrapped

    return load_wrapped(checkpoint, config, device, dtype, quantized, backend, kv_dtype)
