"""Tiny models that run through transformers, and what its own code gives for them."""

import internals
import tiny
import torch
from transformers import AutoModelForCausalLM

from draftwood import LLM, SamplingParams
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.models.hf.config import parse_with_transformers

PROMPTS = [[5, 6, 7, 8, 5, 6, 7, 9, 5, 6, 7], list(range(30, 75)), [200]]
GREEDY = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 20}
MIXED_WINDOWS = {"head_dim": 10, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA4 = {"head_dim": 10, "attention_chunk_size": 7, "num_local_experts": 2, "intermediate_size_mlp": 40}
LLAMA4 |= {"num_hidden_layers": 4, "floor_scale": 8}  # the fourth layer has no RoPE
TREES = {
    "gpt2": {},
    "gpt_neox": {"rotary_pct": 0.4},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 90, "word_embed_proj_dim": 60, "init_std": 0.2},
    "phi": {"partial_rotary_factor": 0.4},
    "phi3": {"sliding_window": 6},
    "gemma2": MIXED_WINDOWS,
    "gemma3_text": MIXED_WINDOWS,
    "olmo2": {},
    "falcon": {"multi_query": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "gpt_oss": MIXED_WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": LLAMA4 | {"attn_temperature_tuning": False},
    "gemma4_text": MIXED_WINDOWS
    | {"global_head_dim": 16, "vocab_size_per_layer_input": 259, "hidden_size_per_layer_input": 8},
    "deepseek_v3": EXPERTS
    | {"num_key_value_heads": 6, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 12, "q_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 8},
    "llama": {"hidden_act": "gelu"},
}


def force_wrapping(monkeypatch):
    """Targets and small drafters run through transformers even if they have a family file."""
    for module in ("loading.source", "drafters.small_lm"):
        monkeypatch.setattr(
            f"draftwood.{module}.model_config", lambda each: parse_with_transformers(each.config, each.name)
        )


def their_tokens(model, prompts=PROMPTS, count=24):
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": [], "pad_token_id": 0}
    inputs = [torch.tensor([prompt]) for prompt in prompts]
    return [
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()
        for ids in inputs
    ]


def our_tokens(llm):
    return [output.token_ids for output in llm.generate(PROMPTS, GREEDY)]


TEXT = PROMPTS[1]


def write(folder, family, **settings):
    return tiny.write_model(folder, family, **{"pad_token_id": None, "intermediate_size": 88} | settings)


def load(folder, **options):
    return internals.loaded(LLM(folder, method="plain", device="cpu", **options)).target


def our_logits(model):
    cache = model.new_cache(2)
    batch = ForwardBatch([SequenceSlice([0, 1], 0, TEXT, len(TEXT), state=cache.new_sequence().state)])
    return model.backend.to_host(model(batch, cache).logits)


def their_logits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([TEXT])).logits[0].detach().numpy()
