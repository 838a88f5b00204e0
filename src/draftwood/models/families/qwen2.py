"""Qwen2 and Qwen2.5: a Llama with biases on the query, key and value projections."""

from dataclasses import replace

from draftwood.models.config import ConfigJson
from draftwood.models.gguf_metadata import GgufLayout
from draftwood.models.layers import LayerConfig

GGUF = GgufLayout("qwen2")
DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def layers(config: ConfigJson) -> list[LayerConfig]:
    return with_windows(replace(config.llama_layer(), biased=("q_proj", "k_proj", "v_proj")), config)


def with_windows(layer: LayerConfig, config: ConfigJson) -> list[LayerConfig]:
    """If sliding windows are switched on, the layers from `max_window_layers` on have them."""
    if not config.flag("use_sliding_window"):
        return [layer] * config.num_layers
    first = config.size("max_window_layers", least=0)
    windows = config.windows([index >= first for index in range(config.num_layers)])
    return [replace(layer, window=window) for window in windows]
