"""Translating a transformers config into the few sizes that the engine needs."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from draftwood.core.errors import DraftwoodError
from draftwood.core.params import checked_number
from draftwood.models.config import MAX_CONTEXT, MAX_LAYERS, MAX_SIZE, ModelConfig, reading_config
from draftwood.models.layers import LayerConfig
from draftwood.models.rope import usable_context

_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "glm4", "plamo2")  # starts of `model_type`
_UNBOUNDED_CONTEXT = 2**17  # for a model that states none
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def parse_with_transformers(raw: Mapping[str, Any], name: str) -> ModelConfig:
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise DraftwoodError(
            f"{name} has the architecture {family!r}, which transformers does not know as a causal language "
            "model. Upgrade transformers, or load the model yourself and give it to LLM with its tokenizer."
        )
    with reading_config(name):
        for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers"):  # some configs build a list this long
            checked_number(key, raw.get(key, 1), int, 1, MAX_LAYERS)
        # The trip through JSON copies it, and reads the tag under which transformers stores an infinity.
        settings = json.loads(
            json.dumps(raw), object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each
        )
        return wrapped_config(AutoConfig.for_model(settings.pop("model_type"), **settings))


def wrapped_config(whole: Any) -> ModelConfig:
    if getattr(whole, "is_encoder_decoder", False):
        raise DraftwoodError("it is an encoder-decoder model, and Draftwood runs only decoders")
    config = whole.get_text_config(decoder=True)

    def size(key: str, default: int | None = None) -> Any:
        try:
            value = getattr(config, key, None)
        except RuntimeError:  # it differs from layer to layer
            value = None
        return checked_number(key, value if isinstance(value, int) and value > 0 else default, int, 1, MAX_SIZE)

    hidden, layers = size("hidden_size"), size("num_hidden_layers")
    heads = size("num_attention_heads", max(1, hidden // 64))
    head_dim = -(-size("head_dim", max(1, hidden // heads)) // 2) * 2
    layer = LayerConfig(
        hidden, size("intermediate_size", 3 * hidden), heads, size("num_key_value_heads", heads), head_dim, 1e-6, None
    )
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden,
        layers=(layer,) * layers,
        context=_context(config),
        eps=layer.eps,
        tied_head=False,
        stored={torch.bfloat16: "bfloat16", torch.float16: "float16"}.get(whole.dtype, "float32"),
        wrapped=True,
        overflows_float16=config.model_type.startswith(_OVERFLOW_FLOAT16),
    )


def _context(config: Any) -> int:
    stated = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    context = next((each for each in stated if isinstance(each, int) and each > 0), _UNBOUNDED_CONTEXT)
    context = usable_context(getattr(config, "rope_parameters", None) or {}, context)
    return int(checked_number("max_position_embeddings", context, int, 1, MAX_CONTEXT))


def attention_kinds(whole: Any) -> dict[str, int]:
    """Each kind of layer, named as transformers names its masks, with its window or chunk. Full attention has 0."""
    config = whole.get_text_config(decoder=True)
    sizes = {
        "sliding_attention": getattr(config, "sliding_window", None) or 0,
        "chunked_attention": getattr(config, "attention_chunk_size", None) or 0,
    }
    kinds = getattr(config, "layer_types", None) or [next((k for k, size in sizes.items() if size), "full_attention")]
    return {kind: sizes.get(kind, 0) for kind in kinds}
