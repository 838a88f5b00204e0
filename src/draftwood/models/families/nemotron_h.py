"""Nemotron-H: each layer is a single sublayer, which is Mamba-2, attention without RoPE, an MLP or experts.

The MTP head is stored as two such layers, attention and experts, and runs as one ordinary layer.
"""

from dataclasses import replace
from typing import Any

from draftwood.core.errors import DraftwoodError, Unsupported
from draftwood.models.config import ConfigJson
from draftwood.models.experts import ExpertsConfig
from draftwood.models.gguf_metadata import (
    EXPERT_TENSORS,
    MTP_TENSORS,
    GgufLayout,
    Settings,
    sigmoid_experts_config,
)
from draftwood.models.layers import LayerConfig
from draftwood.models.mamba import MAMBA_TENSORS, mamba_from_gguf, mamba_layer

DEFAULTS = {
    "vocab_size": 131072,
    "intermediate_size": 21504,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "norm_topk_prob": True,
}
# Granite's keys, which GGUF's metadata and some older configs have too -> this family's.
_MAMBA_KEYS = {
    "mamba_n_heads": "mamba_num_heads",
    "mamba_d_head": "mamba_head_dim",
    "mamba_d_state": "ssm_state_size",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
}
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
# They are replaced in this order. A checkpoint calls every sublayer `mixer`, and three kinds of module `norm`.
_MODULE_NAMES = {
    "backbone": "model",
    "embeddings": "embed_tokens",
    "norm": "input_layernorm",
    **{f"mixer.{name}_proj": f"self_attn.{name}_proj" for name in "qkvo"},
    **{f"mixer.{name}": f"mamba.{name}" for name in ("in_proj", "conv1d", "A_log", "D", "dt_bias", "out_proj")},
    "mixer.input_layernorm": "mamba.norm",
    **{f"{parent}.input_layernorm": f"{parent}.norm" for parent in ("mamba", "model", "mtp")},
    "norm_f": "norm",
    "mixer": "mlp",
    "shared_experts": "shared_expert",
    "mtp.layers.0.enorm": "mtp.pre_fc_norm_embedding",
    "mtp.layers.0.hnorm": "mtp.pre_fc_norm_hidden",
    "mtp.layers.0.eh_proj": "mtp.fc",
    "mtp.layers.1.input_layernorm": "mtp.layers.0.post_attention_layernorm",
    "mtp.layers.1.final_layernorm": "mtp.norm",
    "mtp.layers.1": "mtp.layers.0",
}


def _pattern(config: ConfigJson) -> str:
    """A letter for each layer."""
    listed = config.get("layers_block_type") or config.get("layer_types")
    kinds = [_LETTERS.get(each, each) for each in listed or config.get("hybrid_override_pattern") or "ME*-"]
    if others := [each for each in kinds if each not in _LETTERS.values()]:
        raise Unsupported(f"the layer type {others[0]!r} is unsupported")
    if not isinstance(listed or [], list):
        raise DraftwoodError("layers_block_type must be a list")
    return "".join(kinds)


def _whole_layer(config: ConfigJson) -> LayerConfig:
    """With attention and an MLP."""
    if (config.get("mlp_hidden_act"), config.get("mamba_hidden_act")) != ("relu2", "silu") or config.flag("mlp_bias"):
        raise Unsupported("only ReLU² MLPs without biases, and Mamba with SiLU, are supported")
    keys = config.changed(rms_norm_eps=config.get("layer_norm_epsilon"), rope_parameters=None, partial_rotary_factor=1)
    return replace(keys.llama_layer(), rope=None, activation="relu2")


def _experts(config: ConfigJson) -> ExpertsConfig:
    experts = config.sigmoid_experts(config.size("moe_shared_expert_intermediate_size"))
    return replace(experts, latent_size=config.size("moe_latent_size", 0, least=0))


def layers(config: ConfigJson) -> list[LayerConfig]:
    pattern = _pattern(config)
    keys = {ours: config.get(theirs) for ours, theirs in _MAMBA_KEYS.items() if config.get(ours) is None}
    config = config.changed(num_hidden_layers=len(pattern), mamba_proj_bias=config.get("use_bias"), **keys)
    whole = _whole_layer(config)
    attention, mlp = replace(whole, has_mlp=False, mlp_size=0), replace(whole, has_mixer=False)
    by_letter = {"*": attention, "M": mamba_layer(config, attention), "-": mlp}
    if "E" in pattern:
        by_letter["E"] = replace(mlp, experts=_experts(config))
    return [by_letter[letter] for letter in pattern]


def model(config: ConfigJson) -> dict[str, Any]:
    whole = _whole_layer(config)
    mtp_layer = replace(whole, experts=_experts(config)) if "E" in _pattern(config) else None
    return {"eps": whole.eps, "module_names": _MODULE_NAMES, "mtp_layer": mtp_layer}


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    by_layer = zip(config["num_key_value_heads"], config["intermediate_size"], strict=True)  # 0 for the other kinds
    mlp = "E" if metadata.get("expert_count") else "-"
    pattern = "".join("*" if heads else mlp if size else "M" for heads, size in by_layer)[: config["num_hidden_layers"]]
    mamba = mamba_from_gguf(metadata)
    found = mamba | {
        "hybrid_override_pattern": pattern,
        "use_bias": mamba["mamba_proj_bias"],
        "layer_norm_epsilon": config["rms_norm_eps"],
    }
    found |= {key: max([1, *config[key]]) for key in ("num_key_value_heads", "intermediate_size")}
    if not metadata.get("expert_count"):
        return found
    found["moe_shared_expert_intermediate_size"] = metadata["expert_shared_feed_forward_length"]
    return found | sigmoid_experts_config(metadata) | {"moe_latent_size": metadata.get("moe_latent_size")}


GGUF = GgufLayout(
    "nemotron_h",
    other_architectures=("nemotron_h_moe",),
    tensors=EXPERT_TENSORS
    | MAMBA_TENSORS
    | MTP_TENSORS
    | {"post_attention_norm": "post_attention_layernorm"}
    | {"ffn_latent_down": "mlp.fc1_latent_proj", "ffn_latent_up": "mlp.fc2_latent_proj"},
    partial_rope=True,
    config=_from_gguf,
)
