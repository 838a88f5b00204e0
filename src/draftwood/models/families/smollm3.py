"""SmolLM3: a Llama that leaves RoPE out of every fourth layer (NoPE)."""

from dataclasses import replace

from draftwood.models.config import ConfigJson
from draftwood.models.families import llama
from draftwood.models.gguf_metadata import GgufLayout
from draftwood.models.layers import LayerConfig

GGUF = GgufLayout(
    "smollm3", permutes_qk=True, config=lambda metadata, _: {"no_rope_layers": metadata.get("attention.rope_pattern")}
)
DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
}


def layers(config: ConfigJson) -> list[LayerConfig]:
    interval = config.size("no_rope_layer_interval")
    # Despite its name, this list holds 1 for a layer that has RoPE.
    has_rope = config.per_layer("no_rope_layers", [(index + 1) % interval for index in range(config.num_layers)])
    windows = config.windows([config.flag("use_sliding_window") and not rotates for rotates in has_rope])
    return [
        replace(layer, rope=layer.rope if rotates else None, window=window)
        for layer, rotates, window in zip(llama.layers(config), has_rope, windows, strict=True)
    ]
