"""A Hugging Face config, translated once. No family's quirks reach past this file."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from draftwood.backends.base import CacheShape
from draftwood.core.errors import DraftwoodError, Unsupported, brief
from draftwood.core.params import checked_number
from draftwood.models.rope import rope_frequencies

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
MAX_SIZE = 2**24
_MAX_LAYERS = 4096


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    cache: CacheShape
    windows: tuple[int, ...]  # per layer; 0 is full attention
    context: int
    eps: float
    qk_norm: bool
    biased: tuple[str, ...]  # the projections that have a bias
    tied_head: bool
    stored: torch.dtype  # the checkpoint's precision
    wrapped: bool = False  # transformers runs it, and its layers' sizes only guide those of a new drafter

    @property
    def layers(self) -> int:
        return self.cache.layers

    @property
    def sizes(self) -> list[object]:
        """Those that decide speed, as JSON values."""
        cache = self.cache
        return [self.vocab_size, self.hidden_size, self.mlp_size, self.heads, cache.heads, cache.head_dim, self.windows]

    @classmethod
    def parse(cls, raw: Mapping[str, Any], name: str) -> "ModelConfig":
        family = raw.get("model_type")
        if family not in FAMILIES:
            raise Unsupported(f"{name} has the architecture {family!r}, not Llama's, Mistral's, Qwen2's or Qwen3's.")
        if raw.get("quantization_config"):
            raise Unsupported(f"{name} is stored quantized. Use its bfloat16, float16 or float32 original.")
        with reading_config(name):
            return cls._translate(their_config(raw))

    @classmethod
    def _translate(cls, config: Any) -> "ModelConfig":
        def size(key: str, default: int | None = None, most: int = MAX_SIZE) -> Any:
            return checked_number(key, getattr(config, key, None) or default, int, 1, most)

        heads, layers = size("num_attention_heads"), size("num_hidden_layers")
        kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", size("hidden_size") // heads, 2**14)
        if heads % kv_heads or head_dim % 2:
            raise DraftwoodError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        if config.hidden_act not in ("silu", "swish"):
            raise Unsupported(f"the activation {config.hidden_act!r} is unsupported; use a model with 'silu'")
        rope = config.rope_parameters
        if rope.get("partial_rotary_factor", 1) != 1:
            raise Unsupported("partial RoPE is unsupported; use a model that rotates whole heads")
        context = size("max_position_embeddings", most=2**29)
        frequencies, rope_scale = rope_frequencies(rope, head_dim, context)
        if not all(map(math.isfinite, (*frequencies, rope_scale))):
            raise DraftwoodError("its RoPE settings give frequencies that are not finite")
        return cls(
            vocab_size=size("vocab_size"),
            hidden_size=size("hidden_size"),
            mlp_size=size("intermediate_size"),
            heads=heads,
            cache=CacheShape(layers, kv_heads, head_dim, frequencies, rope_scale),
            windows=_windows(config, layers),
            context=stretched_context(rope, context),
            eps=checked_number("rms_norm_eps", config.rms_norm_eps, float, 0, 1),
            qk_norm=config.model_type == "qwen3",
            biased=_biased(config),
            tied_head=bool(config.tie_word_embeddings),
            stored=config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32,
        )


@contextmanager
def reading_config(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the validators of transformers raise many unrelated types
        cause = brief(error if isinstance(error, DraftwoodError) else error.__cause__ or error)
        kind = Unsupported if isinstance(error, Unsupported) else DraftwoodError
        raise kind(f"Cannot use the config.json of {name}: {cause}.") from error


def their_config(raw: Mapping[str, Any]) -> Any:
    """transformers knows each family's defaults and older spellings."""
    for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers"):  # some configs make a list this long
        checked_number(key, raw.get(key, 1), int, 1, _MAX_LAYERS)
    # The trip through JSON copies it, and reads the tag under which transformers stores an infinity.
    settings = json.loads(
        json.dumps(raw), object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each
    )
    return AutoConfig.for_model(settings.pop("model_type"), **settings)


def stretched_context(rope: Mapping[str, Any], context: int) -> int:
    """Models that are switched to YaRN often keep their old max_position_embeddings."""
    if rope.get("rope_type") == "yarn" and rope.get("factor") and rope.get("original_max_position_embeddings"):
        return max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return context


def _windows(config: Any, layers: int) -> tuple[int, ...]:
    if config.model_type == "llama" or not config.sliding_window:
        return (0,) * layers
    window = checked_number("sliding_window", config.sliding_window, int, 1, 2**29)
    if not getattr(config, "layer_types", None):
        return (window,) * layers
    return tuple(window if kind == "sliding_attention" else 0 for kind in config.layer_types)


def _biased(config: Any) -> tuple[str, ...]:
    if config.model_type == "qwen2":
        return ("q_proj", "k_proj", "v_proj")
    attention = (
        ("q_proj", "k_proj", "v_proj", "o_proj") if config.model_type != "mistral" and config.attention_bias else ()
    )
    return attention + (
        ("gate_proj", "up_proj", "down_proj") if config.model_type == "llama" and config.mlp_bias else ()
    )
