"""The decoder against transformers, in float32."""

import internals
import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftwood import LLM, SamplingParams
from draftwood.backends.native import instruction_sets
from draftwood.core.batch import SequenceSlice
from draftwood.models.registry import FAMILIES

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


def test_every_family_is_compared():
    assert {settings.get("family", "llama") for settings in MODELS.values()} == {*FAMILIES} - {"phi4_multimodal"}


def our_pass(model, tokens, aux_layers=()):
    loaded = internals.load(model, dtype="float32", kv_tokens=512)
    assert not loaded.target.config.wrapped
    pages = [11, 3, 7, 0, 5, 9, 1, 2, 4, 6]
    output = internals.forward(loaded, SequenceSlice(pages, 0, tokens, len(tokens)), aux_layers=aux_layers)
    return loaded.target.backend.to_host(output.features if aux_layers else output.logits)


def their_pass(model, tokens):
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, experts_implementation="eager")
        return reference(torch.tensor([tokens]), output_hidden_states=True)


@pytest.mark.filterwarnings("ignore:The context is limited")
@pytest.mark.parametrize("name", MODELS)
def test_each_family_on_each_back_end(name, tmp_path, monkeypatch):
    tiny.write_model(tmp_path, **MODELS[name])
    tokens = np.random.default_rng(0).integers(tiny.VOCAB_SIZE, size=300).tolist()
    expected = their_pass(tmp_path, tokens).logits[0].numpy()
    for variable, value in [
        *(("INSTRUCTIONS", each) for each in instruction_sets()),
        *(("BACKEND", each) for each in ("pytorch", "static")),
    ]:
        monkeypatch.setenv(f"DRAFTWOOD_{variable}", value)
        np.testing.assert_allclose(our_pass(tmp_path, tokens), expected, atol=5e-4, err_msg=value)


def test_auxiliary_hidden_states_are_the_residual_stream(target, backend):
    hidden = their_pass(target, [5, 6, 7]).hidden_states
    np.testing.assert_allclose(our_pass(target, [5, 6, 7], (1, 0)), torch.cat([hidden[1], hidden[0]], -1)[0], atol=1e-4)


def test_smollm_logits(smollm, backend):
    tokens = AutoTokenizer.from_pretrained(smollm).encode("The tide comes in twice a day, because the moon " * 5)
    np.testing.assert_allclose(our_pass(smollm, tokens), their_pass(smollm, tokens).logits[0], atol=1e-3)


def test_smollm_answers_as_transformers_does(smollm, costs):
    messages = [{"role": "user", "content": "Name three rivers, then translate 'river' into Korean."}]
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reference = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    expected = reference.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :].tolist()
    [output] = LLM(smollm, drafter=smollm, device="cpu", costs=costs).chat(messages, SamplingParams(max_tokens=40))
    assert output.token_ids == expected
    assert output.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert output.stats.tokens_per_round > 5  # an 8-bit copy of the model nearly always agrees with it
