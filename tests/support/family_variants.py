"""A tiny model for each family, and for each variant of one."""

import tiny
import torch

STRETCH = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [5.0, 9.0, 20.0]}
MODELS = {
    "llama": {},
    "llama with biases, tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama 3": {"rope_parameters": STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "llama, linear RoPE": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "mistral": {"family": "mistral", "sliding_window": 37, "head_dim": 40, "dtype": torch.float16},
    "qwen2": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen2, YaRN": {"family": "qwen2", "rope_parameters": STRETCH | {"rope_type": "yarn"}, "dtype": torch.float32},
    "qwen3, sharded": {"family": "qwen3", "head_dim": 128, "num_key_value_heads": 1, "shard": "40KB"},
    "qwen3, YaRN": {
        "family": "qwen3",
        "head_dim": 24,
        "rope_parameters": STRETCH | {"rope_type": "yarn", "beta_fast": 4.0},
    },
    "smollm3": {"family": "smollm3", **tiny.SMOLLM3},
    "smollm3, windows": {"family": "smollm3", "use_sliding_window": True, "sliding_window": 9, **tiny.SMOLLM3}
    | {"no_rope_layers": [0, 1, 1, 0], "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    **tiny.KINDS,
    "qwen3 moe, some dense layers": tiny.KINDS["qwen3 moe"] | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "qwen4, two tables": tiny.KINDS["qwen4"]
    | {"family": "qwen4_exp_text", "ple_layer_ids": [1, 2], "output_gate_type": None, "eos_token_id": [7, 9]},
    "lfm2 with biases": tiny.KINDS["lfm2"] | {"conv_bias": True, "conv_L_cache": 5, "block_ffn_dim_multiplier": 1.5},
    "gemma3, old RoPE keys": tiny.KINDS["gemma3"]
    | {
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 50.0,
        "query_pre_attn_scalar": 9,
    },
    "gemma4 unified": {"family": "gemma4_unified_text", "global_head_dim": 40, "head_dim": 8, "sliding_window": 9},
    "phi4, LongRoPE": tiny.KINDS["phi3"]
    | {"partial_rotary_factor": 0.6, "original_max_position_embeddings": 320, "rope_scaling": LONG_ROPE},
    "ministral3": {
        "family": "ministral3",
        "head_dim": 24,
        "rope_parameters": STRETCH
        | {"rope_type": "yarn", "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.3},
    },
}
