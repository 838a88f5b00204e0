"""Llama, and the many models that share its architecture, such as SmolLM2."""

from dataclasses import replace

from draftwood.models.config import ConfigJson
from draftwood.models.experts import MLP_PROJECTIONS
from draftwood.models.gguf_metadata import GgufLayout
from draftwood.models.layers import ATTENTION_PROJECTIONS, LayerConfig

GGUF = GgufLayout("llama", permutes_qk=True)
DEFAULTS: dict[str, object] = {}


def layers(config: ConfigJson) -> list[LayerConfig]:
    biased = ATTENTION_PROJECTIONS * config.flag("attention_bias") + MLP_PROJECTIONS * config.flag("mlp_bias")
    return [replace(config.llama_layer(), biased=biased)] * config.num_layers
