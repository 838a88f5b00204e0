"""Mixtral: Mistral with mixtures of experts for MLPs."""

from dataclasses import replace
from typing import Any

from draftwood.models.config import ConfigJson
from draftwood.models.gguf_metadata import EXPERT_TENSORS, GgufLayout
from draftwood.models.layers import LayerConfig

GGUF = GgufLayout(
    "llama",
    needs_experts=True,
    permutes_qk=True,
    tensors=EXPERT_TENSORS,
    keys={"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
)
DEFAULTS = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts_per_tok": 2,
    "num_experts": 8,
}


def layers(config: ConfigJson) -> list[LayerConfig]:
    experts = config.changed(moe_intermediate_size=config.get("intermediate_size")).experts("num_experts_per_tok", True)
    return [replace(config.llama_layer(), window=config.window(), experts=experts)] * config.num_layers


def model(config: ConfigJson) -> dict[str, Any]:
    return {"module_names": {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}}
