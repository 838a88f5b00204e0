"""Qwen3.5 with mixtures of experts, each beside a shared expert."""

from dataclasses import replace
from typing import Any

from draftwood.models.config import ConfigJson
from draftwood.models.experts import ExpertsConfig
from draftwood.models.families import qwen3_5_text as dense
from draftwood.models.gguf_metadata import EXPERT_KEYS, EXPERT_TENSORS
from draftwood.models.layers import LayerConfig

GGUF = replace(
    dense.GGUF,
    architecture="qwen35moe",
    tensors={**dense.GGUF.tensors, **EXPERT_TENSORS},
    keys={**dense.GGUF.keys, **EXPERT_KEYS, "expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
)
DEFAULTS = dense.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts_per_tok": 8,
    "num_experts": 256,
}


def layers(config: ConfigJson) -> list[LayerConfig]:
    return dense.layers(config, _experts(config))


def model(config: ConfigJson) -> dict[str, Any]:
    return dense.model(config, _experts(config))


def _experts(config: ConfigJson) -> ExpertsConfig:
    routed = config.experts("num_experts_per_tok", normalize=True)
    return replace(routed, shared_size=config.size("shared_expert_intermediate_size"), shared_gate=True)
