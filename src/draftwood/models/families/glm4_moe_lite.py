"""GLM-4.7-Flash, which is DeepSeek-V3's architecture with other sizes. In GGUF it is that family."""

from draftwood.models.families import deepseek_v3
from draftwood.models.families.deepseek_v3 import layers, model

__all__ = ["DEFAULTS", "layers", "model"]
DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}
