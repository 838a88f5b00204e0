"""Qwen3: a Llama with an RMS norm on each head's query and key."""

from dataclasses import replace

from draftwood.models.config import ConfigJson
from draftwood.models.families import qwen2
from draftwood.models.gguf_metadata import GgufLayout
from draftwood.models.layers import ATTENTION_PROJECTIONS, LayerConfig

GGUF = GgufLayout("qwen3")
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def layers(config: ConfigJson) -> list[LayerConfig]:
    biased = ATTENTION_PROJECTIONS * config.flag("attention_bias")
    return qwen2.with_windows(replace(config.llama_layer(), qk_norm=True, biased=biased), config)
