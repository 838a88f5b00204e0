"""Tiny random checkpoints, written by transformers."""

import copy
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from draftwood.costs.table import Costs, Curve

VOCAB_SIZE = 259  # every byte, and three special tokens
END = 258
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "<|start|>assistant\n{% if enable_thinking is defined and not enable_thinking %}(no thinking){% endif %}"
)
# No size is a multiple of a vector's width.
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 60,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": END,
}
SMOLLM3 = {"num_hidden_layers": 4, "pad_token_id": None}  # the fourth layer has no RoPE
_QWEN35 = {
    "num_hidden_layers": 4,
    "full_attention_interval": 3,
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 38,
}
_EXPERTS = {"num_experts": 7, "moe_intermediate_size": 42}
_GEMMA = {"head_dim": 24, "sliding_window": 9, "final_logit_softcapping": 5.0, "pad_token_id": None}
_GEMMA4 = _GEMMA | {
    "family": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "global_head_dim": 40,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_ROUTED = {"n_routed_experts": 8, "moe_intermediate_size": 42, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5}
_GROUPED = _ROUTED | {"n_group": 4, "topk_group": 2}
_LATENT = {"kv_lora_rank": 20, "q_lora_rank": 28, "qk_rope_head_dim": 8, "qk_nope_head_dim": 14, "v_head_dim": 18}
_LATENT |= {"num_key_value_heads": 6}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
_GRANITE = {"family": "granitemoehybrid", "shared_intermediate_size": 34, "mamba_n_heads": 6, "mamba_d_state": 13}
_GRANITE |= {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
_NEMOTRON = {"family": "nemotron_h", "mamba_num_heads": 6, "mamba_head_dim": 10, "ssm_state_size": 13, "n_groups": 2}
_NEMOTRON |= {"head_dim": 12, "num_hidden_layers": 4}
# Its attention is dense for 23 tokens. It has many index heads, since transformers breaks ties between zeros at random.
_QWEN4 = {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 12, "indexer_budget": 20}
_QWEN4 |= {"indexer_compress_ratio": 4, "partial_rotary_factor": 0.25, "hc_lowrank": 11, "output_gate_type": "sigmoid"}
_QWEN4 |= {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}
# The arguments of `write_model` for the families whose layers are not Llama's.
KINDS = {
    "qwen3.5": {"family": "qwen3_5_text", **_QWEN35},
    "qwen3.5 moe": {"family": "qwen3_5_moe_text", "num_experts_per_tok": 3, "shared_expert_intermediate_size": 34}
    | _QWEN35
    | _EXPERTS,
    "qwen3 moe": {"family": "qwen3_moe", "num_experts_per_tok": 3, "norm_topk_prob": True, **_EXPERTS},
    "lfm2": {"family": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 7},
    "gemma3": {"family": "gemma3_text", "sliding_window_pattern": 2, "query_pre_attn_scalar": 24, **_GEMMA},
    "gemma4": _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 10},
    "gemma4 moe": {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | _GEMMA4
    | _EXPERTS,
    "phi3": {"family": "phi3", "pad_token_id": None, "sliding_window": 37, "original_max_position_embeddings": 512},
    "gpt-oss": {"family": "gpt_oss", "head_dim": 16, "sliding_window": 9, "num_local_experts": 5}
    | {"num_experts_per_tok": 2, "rope_parameters": _YARN | {"truncate": False}, "initializer_range": 0.4},
    "mixtral": {"family": "mixtral", "num_local_experts": 4},
    "qwen3-next": {"family": "qwen3_next", "num_experts_per_tok": 3, "shared_expert_intermediate_size": 34}
    | _QWEN35
    | _EXPERTS,
    "glm4 moe": {"family": "glm4_moe", "head_dim": 16, "use_qk_norm": True, "attention_bias": True, **_ROUTED},
    "glm4 moe lite": {"family": "glm4_moe_lite", **_LATENT, **_ROUTED},
    "deepseek v3": {"family": "deepseek_v3", "first_k_dense_replace": 1, **_LATENT, **_GROUPED}
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "nemotron-h": _NEMOTRON | {"hybrid_override_pattern": "M-*M"},
    "nemotron-h moe": _NEMOTRON
    | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 34, "moe_latent_size": 24, **_ROUTED},
    "granite 4": _GRANITE | {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 5},
    "granite 4 dense": _GRANITE
    | {"layer_types": ["full_attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"},
    "qwen4": {"family": "qwen4_moe_text", "num_experts_per_tok": 3, "shared_expert_intermediate_size": 34}
    | _QWEN35
    | _EXPERTS
    | _QWEN4,
}
# Rows are cheap here, as on a GPU.
COSTS = Costs(Curve([1, 16, 64], [0], [[1.0, 1.1, 2.5]]), Curve.constant(0.02), Curve([1, 64], [0], [[0.02, 0.05]]))


def write_tokenizer(folder, reverse=False, template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|pad|>", "<|start|>", "<|end|>"])
    specials = {"eos_token": "<|end|>", "pad_token": "<|pad|>", "unk_token": "<|pad|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **specials).save_pretrained(folder)


@torch.no_grad()
def randomize(model, noise=0.0):
    """Norms and scales start at 1, and biases and some routers at 0, which would hide mistakes."""
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter += 0.2 * torch.randn_like(parameter)
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            tensor += 0.2 * torch.randn_like(tensor)
        elif name.endswith(("A_log", "dt_bias")):  # some heads must remember for long
            tensor.uniform_(-3, 1)
    for parameter in model.parameters():
        parameter += noise * torch.randn_like(parameter)


def write_model(folder, family="llama", seed=0, dtype=torch.bfloat16, noise=0.0, shard="1GB", **settings):
    """With `noise`, a model that often agrees with the one of the same seed."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **copy.deepcopy(SIZES | settings))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    randomize(model, noise)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
