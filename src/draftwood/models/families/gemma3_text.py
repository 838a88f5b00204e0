"""Gemma 3: sliding windows in five layers of six, each kind with its own RoPE, and norms around each block."""

from dataclasses import dataclass, replace
from typing import Any

from draftwood.backends.base import Ops, Value
from draftwood.core.errors import Unsupported
from draftwood.models.config import FROM_GGUF, MAX_CONTEXT, ConfigJson
from draftwood.models.gguf_metadata import GgufLayout, Settings
from draftwood.models.layers import ATTENTION_PROJECTIONS, Layer, LayerConfig
from draftwood.models.loader import Loader, TensorShapes

SLIDING, FULL = "sliding_attention", "full_attention"
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_DEPTH_OF_27B = 62  # GGUF omits the attention scale, which follows head_dim in every size but this one
_SCALED_DEPTHS = (34, 48, _DEPTH_OF_27B)  # these sizes scale RoPE by 8, which Ollama assumes and does not store


@dataclass(frozen=True)
class GemmaConfig(LayerConfig):
    def mlp_shapes(self) -> TensorShapes:
        norms = {f"{side}_feedforward_layernorm.weight": (self.hidden_size,) for side in ("pre", "post")}
        return {**super().mlp_shapes(), **norms}

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        return GemmaLayer(self, load, prefix, index)


class GemmaLayer(Layer):
    def __init__(self, config: LayerConfig, load: Loader, prefix: str, index: int) -> None:
        super().__init__(config, load, prefix, index)
        # `post_attention_layernorm` comes before the MLP in Llama, but is on attention's output in Gemma.
        self.mixer_output_norm = self.mlp_norm
        self.mlp_norm = self.load_norm(load, f"{prefix}.pre_feedforward_layernorm")
        self.mlp_output_norm = self.load_norm(load, f"{prefix}.post_feedforward_layernorm")

    def mixer_block(self, ops: Ops, x: Value) -> Value:
        mixed = self.mixer(ops, ops.norm(x, self.input_norm, self.eps))
        return ops.elementwise("add", x, ops.norm(mixed, self.mixer_output_norm, self.eps))

    def mlp_block(self, ops: Ops, x: Value, *inputs: Value) -> Value:
        return ops.elementwise("add", x, ops.norm(self.feed_forward(ops, x), self.mlp_output_norm, self.eps))

    def feed_forward(self, ops: Ops, x: Value) -> Value:
        return self.mlp(ops, ops.norm(x, self.mlp_norm, self.eps))


def gemma_layer(config: ConfigJson, kind: str, rope: Settings) -> LayerConfig:
    """What Gemma 3 and 4 have in common."""
    if (activation := config.get("hidden_activation")) != "gelu_pytorch_tanh":
        raise Unsupported(f"the activation {activation!r} is unsupported")
    if config.get("use_bidirectional_attention") in (True, "all"):
        raise Unsupported("bidirectional attention is unsupported")
    config = config.changed(hidden_act="silu", rope_scaling=None, rope_parameters=rope)
    return replace(
        config.llama_layer(partial_rope=rope.get("rope_type") == "proportional"),
        window=config.size("sliding_window", most=MAX_CONTEXT) if kind == SLIDING else 0,
        qk_norm=True,
        biased=ATTENTION_PROJECTIONS * config.flag("attention_bias"),
        activation="geglu",
    )


def layers(config: ConfigJson) -> list[LayerConfig]:
    if config.get("attn_logit_softcapping"):
        raise Unsupported("attn_logit_softcapping is unsupported")
    given = config.get("rope_parameters") or {}
    ropes = {
        FULL: {"rope_theta": config.get("rope_theta")} | (given.get(FULL) or {}) | (config.get("rope_scaling") or {}),
        SLIDING: {"rope_theta": config.get("rope_local_base_freq")} | (given.get(SLIDING) or {}),
    }
    changes = {
        "scale": config.number("query_pre_attn_scalar") ** -0.5,
        "norm_offset": float(not config.flag(FROM_GGUF)),
    }
    kinds = config.layer_types(SLIDING, config.size("sliding_window_pattern"))
    by_kind = {kind: GemmaConfig(**vars(gemma_layer(config, kind, ropes[kind])) | changes) for kind in set(kinds)}
    return [by_kind[kind] for kind in kinds]


def model(config: ConfigJson) -> dict[str, Any]:
    return {
        "embedding_scale": config.size("hidden_size") ** 0.5,
        "overflows_float16": True,
        "logit_softcap": config.number("final_logit_softcapping"),
        "unadaptable_modules": ("norm",) * config.flag(FROM_GGUF),  # GGUF adds 1 to a norm's weights
    }


def gemma_from_gguf(metadata: Settings, config: Settings) -> dict[str, Any]:
    window = metadata.get("attention.sliding_window")
    pattern = metadata.get("attention.sliding_window_pattern", 6)
    listed = isinstance(pattern, list)
    sliding_rope = {"rope_theta": metadata.get("rope.freq_base_swa", 1e4)}
    return {
        "sliding_window": window,
        "sliding_window_pattern": pattern if window and not listed else 1,
        "layer_types": [SLIDING if each else FULL for each in pattern] if listed else None,
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: sliding_rope},
        "final_logit_softcapping": metadata.get("final_logit_softcapping"),
    }


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    is_27b = config["num_hidden_layers"] == _DEPTH_OF_27B
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    rope = config["rope_parameters"]
    is_ollamas = "rope.local.freq_base" in metadata
    if is_ollamas and config["num_hidden_layers"] in _SCALED_DEPTHS and "factor" not in rope:
        config = {**config, "rope_parameters": rope | {"rope_type": "linear", "factor": 8.0}}
    return gemma_from_gguf(metadata, config) | {"query_pre_attn_scalar": scalar}


GGUF = GgufLayout(
    "gemma3",
    tensors={
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    keys={"attention.key_length": "head_dim"},
    rope_theta=1e6,
    defaults={"attention.layer_norm_rms_epsilon": 1e-6},
    config=_from_gguf,
)
