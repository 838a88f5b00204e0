"""Qwen3-MoE: Qwen3 with mixtures of experts for MLPs."""

from dataclasses import replace

from draftwood.models.config import ConfigJson
from draftwood.models.gguf_metadata import EXPERT_KEYS, EXPERT_TENSORS, GgufLayout
from draftwood.models.layers import ATTENTION_PROJECTIONS, LayerConfig

GGUF = GgufLayout(
    "qwen3moe",
    tensors=EXPERT_TENSORS,
    keys=EXPERT_KEYS,
    config=lambda metadata, _: {"norm_topk_prob": metadata.get("expert_weights_norm", True)},
)
DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "num_experts": 128,
}


def layers(config: ConfigJson) -> list[LayerConfig]:
    biased = ATTENTION_PROJECTIONS * config.flag("attention_bias")
    window = config.window() if config.flag("use_sliding_window") else 0
    dense = replace(config.llama_layer(), qk_norm=True, biased=biased, window=window)
    sparse = replace(dense, experts=config.experts("num_experts_per_tok", config.flag("norm_topk_prob")))
    step = config.size("decoder_sparse_step")
    dense_only = config.get("mlp_only_layers") or ()
    return [dense if index in dense_only or (index + 1) % step else sparse for index in range(config.num_layers)]
