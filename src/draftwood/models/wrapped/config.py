"""The little that we need to know of a wrapped model's config."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from draftwood.backends.base import CacheShape
from draftwood.core.errors import DraftwoodError, Unsupported, warn
from draftwood.core.params import checked_number
from draftwood.models.config import MAX_SIZE, ModelConfig, reading_config, stretched_context, their_config

_UNBOUNDED_CONTEXT = 2**17  # for a model that states none
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def parse_model(raw: Mapping[str, Any], name: str) -> ModelConfig:
    """For our own decoder if it can run the model, else for transformers."""
    try:
        return ModelConfig.parse(raw, name)
    except Unsupported as error:
        family = raw.get("model_type")
        if not isinstance(family, str) or family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise DraftwoodError(
                f"{name} has the architecture {family!r}, which transformers does not know as a causal language "
                "model. Upgrade transformers, or load the model yourself and give it to LLM with its tokenizer."
            ) from error
    with reading_config(name):
        return wrapped_config(their_config(raw))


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
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden,
        mlp_size=size("intermediate_size", 3 * hidden),
        heads=heads,
        cache=CacheShape(layers, size("num_key_value_heads", heads), head_dim, (), 1.0),
        windows=(),
        context=_context(config),
        eps=1e-6,
        qk_norm=False,
        biased=(),
        tied_head=False,
        stored=whole.dtype if whole.dtype in (torch.bfloat16, torch.float16) else torch.float32,
        wrapped=True,
    )


def _context(config: Any) -> int:
    stated = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    context = next((each for each in stated if isinstance(each, int) and each > 0), _UNBOUNDED_CONTEXT)
    rope = getattr(config, "rope_parameters", None) or {}
    # LongRoPE changes every position's rotation once a pass reaches past the original context, so that the text
    # would depend on the guesses and on the other requests.
    if (
        rope.get("rope_type") == "longrope"
        and (original := rope.get("original_max_position_embeddings") or context) < context
    ):
        warn(
            f"The context is limited to {original} tokens, since beyond that LongRoPE makes a text depend on its batch."
        )
        context = original
    context = stretched_context(rope, context)
    return int(checked_number("max_position_embeddings", context, int, 1, 2**29))


def attention_kinds(whole: Any) -> dict[str, int]:
    """Each kind of layer, named as transformers names its masks, with its window or chunk. Full attention has 0."""
    config = whole.get_text_config(decoder=True)
    sizes = {
        "sliding_attention": getattr(config, "sliding_window", None) or 0,
        "chunked_attention": getattr(config, "attention_chunk_size", None) or 0,
    }
    kinds = getattr(config, "layer_types", None) or [next((k for k, size in sizes.items() if size), "full_attention")]
    return {kind: sizes.get(kind, 0) for kind in kinds}
