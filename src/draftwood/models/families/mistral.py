"""Mistral: a Llama with sliding-window attention."""

from dataclasses import replace

from draftwood.models.config import ConfigJson
from draftwood.models.layers import LayerConfig

DEFAULTS = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def layers(config: ConfigJson) -> list[LayerConfig]:
    layer = config.llama_layer()
    return [replace(layer, window=window) for window in config.windows([True] * config.num_layers)]
