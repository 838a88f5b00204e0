"""GLM-4.5 to GLM-4.7: RoPE on half of each head, DeepSeek-V3's experts after the first layers, and an MTP head."""

from dataclasses import replace
from typing import Any

from draftwood.models.config import ConfigJson
from draftwood.models.families import deepseek_v3
from draftwood.models.gguf_metadata import EXPERT_TENSORS, MTP_TENSORS, TENSOR_NAMES, GgufLayout, Settings
from draftwood.models.layers import LayerConfig

DEFAULTS = {
    "vocab_size": 151552,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 8,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "first_k_dense_replace": 1,
}


def _attention(config: ConfigJson) -> LayerConfig:
    biased = ("q_proj", "k_proj", "v_proj") * config.flag("attention_bias")
    return replace(config.llama_layer(partial_rope=True), qk_norm=config.flag("use_qk_norm"), biased=biased)


def layers(config: ConfigJson) -> list[LayerConfig]:
    return deepseek_v3.with_experts(config, _attention(config))


def model(config: ConfigJson) -> dict[str, Any]:
    return deepseek_v3.with_mtp_head(config, _attention(config)) | {"overflows_float16": True}


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    names = metadata[TENSOR_NAMES]
    return deepseek_v3.experts_from_gguf(metadata, config) | {
        "attention_bias": any(name.endswith(("attn_q.bias", "attn_qkv.bias")) for name in names),
        "use_qk_norm": any(name.endswith("attn_q_norm.weight") for name in names),
    }


GGUF = GgufLayout(
    "glm4moe",
    tensors=EXPERT_TENSORS | MTP_TENSORS | {"post_attention_norm": "post_attention_layernorm"},
    partial_rope=True,
    config=_from_gguf,
)
