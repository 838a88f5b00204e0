"""Ministral 3: a Mistral whose queries are scaled up with their position, as in Llama 4."""

from dataclasses import dataclass, replace

from draftwood.models.config import MAX_CONTEXT, ConfigJson
from draftwood.models.gguf_metadata import GgufLayout, Settings
from draftwood.models.layers import Layer, LayerConfig
from draftwood.models.loader import Loader

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
DEFAULTS = {
    "vocab_size": 131072,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": _DEFAULT_ROPE,
}


@dataclass(frozen=True, kw_only=True)
class QueryScalingConfig(LayerConfig):
    growth: float  # as in `RopeSpec`
    growth_interval: int

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        layer = super().build(load, prefix, index)
        layer.query_rope = layer.rope and replace(layer.rope, growth=self.growth, growth_interval=self.growth_interval)
        return layer


def layers(config: ConfigJson) -> list[LayerConfig]:
    plain = config.llama_layer()
    rope = config.changed(**config.rope_parameters())
    growth = rope.number("llama_4_scaling_beta")
    interval = rope.size("original_max_position_embeddings", config.get("max_position_embeddings"), most=MAX_CONTEXT)
    layer = QueryScalingConfig(**vars(plain), growth=growth, growth_interval=interval)
    return [replace(layer, window=config.window())] * config.num_layers


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    rope = config["rope_parameters"] | {
        "mscale": metadata.get("rope.scaling.mscale", 1.0),
        "mscale_all_dim": metadata.get("rope.scaling.yarn_log_multiplier"),
        "llama_4_scaling_beta": metadata.get("attention.temperature_scale"),
    }
    return {"rope_parameters": rope, "sliding_window": metadata.get("attention.sliding_window")}


GGUF = GgufLayout("mistral3", permutes_qk=True, config=_from_gguf)
