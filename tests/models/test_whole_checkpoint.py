"""Every setting and tensor of a family's checkpoint is used, or harmless, or named in an error."""

import json
import re

import gguf_files
import internals
import numpy as np
import pytest
import tiny
import tiny_tokenizers
import torch
from paths import DATA
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM

from draftwood import LLM, DraftwoodError, SamplingParams
from draftwood.core.batch import SequenceSlice
from draftwood.loading.source import ModelSource

CONVERTED = DATA / "converted"
TOKENS = list(range(3, 250, 3))
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}


def logits(model):
    loaded = internals.load(model, kv_dtype="float32")
    return loaded.target.backend.to_host(internals.forward(loaded, SequenceSlice(range(3), 0, TOKENS, 2)).logits)


@pytest.mark.parametrize(
    ("architecture", "usual", "ollamas", "value", "others"),
    [
        ("gemma3", "rope.freq_base", "rope.global.freq_base", 300.0, {}),
        ("gemma3", "rope.freq_base_swa", "rope.local.freq_base", 300.0, {}),
        ("gemma3", "rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", 0.01, _YARN),
        ("mistral3", "rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", 0.01, {}),
        ("mistral3", "rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim", 3.0, {}),
        ("mistral3", "attention.temperature_scale", "rope.scaling_beta", 2.0, {}),
        ("qwen3moe", "expert_weights_norm", "norm_top_k_prob", False, {}),
    ],
)
def test_a_setting_is_followed_under_ollamas_name(tmp_path, architecture, usual, ollamas, value, others):
    def with_keys(keys):
        metadata = {f"{architecture}.{key}": each for key, each in ({usual: None} | others | keys).items()}
        return logits(gguf_files.rewrite(tmp_path / "model.gguf", CONVERTED / f"{architecture}.gguf", metadata))

    assert np.array_equal(expected := with_keys({usual: value}), with_keys({ollamas: value}))
    assert not np.array_equal(expected, with_keys({}))
    with pytest.raises(DraftwoodError, match=f"{ollamas} and .* differ"):
        with_keys({usual: value, ollamas: value + 1})


def test_ollamas_qwen35_has_the_same_logits(tmp_path):
    original = CONVERTED / "qwen35.gguf"
    config = ModelSource(original).config
    metadata = {
        "qwen35.attention.recurrent_layers": None,
        "qwen35.attention.head_count_kv": [layer.kv_heads if layer.rope else 0 for layer in config.layers],
        "qwen35.ssm.v_head_reordered": True,
        "qwen35.rope.mrope_interleaved": True,
        "qwen35.mrope_sections": [11, 11, 10],
        "qwen35.image_token_id": 5,
    }
    file = gguf_files.rewrite(tmp_path / "model.gguf", original, metadata, {"blk.0.ssm_dt.bias": "blk.0.ssm_dt"})
    assert np.array_equal(logits(file), logits(original))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.version", 1),
        ("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard"),
        ("someone.weights_are_permuted", True),
        ("qwen2.rope.freq_base", 5.0),
        ("llama.next_years_setting", 2),
        ("llama.attention.sliding_window", 16),
        ("llama.attention.rope_pattern", [True, False]),
        ("llama.attention.value_length", 4),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.embedding_scale", 12.0),
        ("general.sampling.mirostat", 2),
        ("tokenizer.ggml.normalizer.lowercase", True),
        ("tokenizer.ggml.add_space_prefix", True),
        ("tokenizer.ggml.pretokenizer", r"\w+"),
        ("tokenizer.ggml.eos_token_id", 9999),
    ],
)
def test_a_key_that_is_not_followed_is_named(target, tmp_path, key, value):
    with pytest.raises(DraftwoodError, match=re.escape(key)):
        ModelSource(gguf_files.write(tmp_path / "model.gguf", target, metadata={key: value}))


def test_keys_that_change_nothing_are_accepted(target, tmp_path):
    metadata = {
        "general.base_model.count": 1,
        "general.tags": ["unsloth"],
        "general.sampling.penalty_last_n": 64,
        "general.sampling.mirostat": 0,
        "quantize.imatrix.entries_count": 224,
        "mradermacher.convert_type": "hf",
        "someone.quantized_by": "someone",
        "llama.quantize.imatrix.file": "imatrix.dat",
        "llama.vision.block_count": 27,
        "llama.attention.sliding_window": 512,
        "llama.expert_count": 0,
        "llama.rope.scaling.type": "",
        "llama.rope.scaling.finetuned": True,
        "tokenizer.ggml.add_padding_token": False,
        "tokenizer.ggml.remove_extra_whitespaces": False,
    }
    assert np.array_equal(logits(gguf_files.write(tmp_path / "model.gguf", target, metadata=metadata)), logits(target))


def test_the_tokens_that_the_file_suppresses_are_not_generated(target, tmp_path, plain):
    params = SamplingParams(max_tokens=1)
    [usual] = plain.generate([TOKENS], params)[0].token_ids
    file = gguf_files.write(tmp_path / "model.gguf", target, metadata={"tokenizer.ggml.suppress_tokens": [usual]})
    assert LLM(file, method="plain", device="cpu").generate([TOKENS], params)[0].token_ids != [usual]


def test_every_end_token_that_the_file_names_counts(target, tmp_path):
    metadata = {"tokenizer.ggml.eos_token_ids": [5, 6], "tokenizer.ggml.fim_sep_token_id": 7}
    file = gguf_files.write(tmp_path / "model.gguf", target, metadata=metadata)
    assert ModelSource(file).end_tokens == {5, 6, 7, tiny.END}


@pytest.mark.parametrize(("pre", "message"), [(None, "names no pre-tokenizer"), ("default", r"splits .* ' \('")])
def test_a_pre_tokenizer_is_not_guessed(target, tmp_path, pre, message):
    metadata = {"tokenizer.ggml.pre": pre, "tokenizer.ggml.merges": ["\u0120 ("]}
    with pytest.raises(DraftwoodError, match=message):
        ModelSource(gguf_files.write(tmp_path / "model.gguf", target, metadata=metadata))


def test_a_known_vocabulary_gives_the_pre_tokenizer(tmp_path):
    tokens = ["1", "2", "12", "[INST]"]  # Mistral's tokenizer, unlike the default, takes digits one by one
    metadata = {"tokens": tokens, "token_type": [1, 1, 1, 3], "merges": ["1 2"], "pre": "default"}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    metadata |= {f"tokenizer.ggml.{role}_token_id": None for role in ("bos", "eos", "padding", "unknown")}
    file = gguf_files.rewrite(tmp_path / "model.gguf", CONVERTED / "mistral3.gguf", metadata)
    assert ModelSource(file).tokenizer.encode("12", 9) == [0, 1]


@pytest.mark.parametrize("scheme", ["first", "never"])
def test_the_prepend_scheme_is_followed(tmp_path, scheme):
    original = tiny_tokenizers.tokenizer("prepended space")
    folder = tiny.write_model(tmp_path, vocab_size=original.get_vocab_size())
    tiny_tokenizers.write(folder, "prepended space")
    original = type(original).from_str(original.to_str())
    original.normalizer, original.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    metadata = {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.metaspace.prepend_scheme": scheme}
    ours = ModelSource(gguf_files.write(tmp_path / "model.gguf", folder, metadata=metadata)).tokenizer
    assert ours.encode("the end</s>the start", 99) == original.encode("the end</s>the start").ids


@pytest.mark.parametrize(
    ("original", "tensors", "message"),
    [
        ("qwen3moe", ["blk.0.attn_q.scale"], "blk.0.attn_q.scale is unexpected"),
        ("lfm2", ["output_norm.weight"], "two tensors for model.norm.weight"),
        ("mistral3", ["rope_factors_short.weight", "rope_factors_long.weight"], "rope_factors_short.weight"),
    ],
)
def test_a_gguf_tensor_that_is_not_used_is_named(tmp_path, original, tensors, message):
    tensors = dict.fromkeys(tensors, np.ones(4, np.float32))
    with pytest.raises(DraftwoodError, match=message):
        logits(gguf_files.rewrite(tmp_path / "model.gguf", CONVERTED / f"{original}.gguf", tensors=tensors))


@pytest.mark.parametrize("nested", [False, True], ids=["text", "multimodal"])
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.embed_norm.weight",
        "lm_head.weight",  # tied, but of another shape
        "other.lm_head.weight",
        "language_model.model.norm.weight",  # a second final norm
    ],
)
def test_a_tensor_that_is_not_used_is_named(target_copy, name, nested):
    config = json.loads((target_copy / "config.json").read_text()) | {"tie_word_embeddings": True}
    config = {"model_type": "mistral3", "text_config": config} if nested else config
    (target_copy / "config.json").write_text(json.dumps(config))
    save_file(load_file(file := target_copy / "model.safetensors") | {name: torch.ones(60)}, file)
    with pytest.raises(DraftwoodError, match=re.escape(name)):
        logits(target_copy)


def test_a_tensor_may_be_in_two_shards_only_if_it_is_the_same(target, target_copy):
    first, name = (target_copy / "model.safetensors").rename(target_copy / "a.safetensors"), "model.norm.weight"
    weights = load_file(first)
    index = {"weight_map": dict.fromkeys(weights, first.name) | {name: "b.safetensors"}}
    (target_copy / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({name: weights[name]}, target_copy / "b.safetensors")
    assert np.array_equal(logits(target_copy), logits(target))
    save_file({name: 2 * weights[name]}, target_copy / "b.safetensors")
    with pytest.raises(DraftwoodError, match=f"two different tensors for {name}"):
        logits(target_copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"architectures": ["Looped"], "auto_map": {"AutoModelForCausalLM": "looped.Looped"}}, "looped.Looped"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "linear", "factor": 2}}, "rope_theta"),
    ],
)
def test_a_config_that_asks_for_another_computation_is_refused(target_copy, change, message):
    tiny.edit_json(target_copy / "config.json", **change)
    with pytest.raises(DraftwoodError, match=message):
        ModelSource(target_copy)


def test_a_copy_of_transformers_own_code_is_no_other_computation(target_copy):
    tiny.edit_json(target_copy / "config.json", auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"})
    assert not ModelSource(target_copy).config.wrapped


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        (
            tiny.KINDS["qwen3 moe"] | {"use_sliding_window": True, "sliding_window": 9},
            {"layer_types": ["full_attention", "sliding_attention"]},
        ),
        (
            {"family": "ministral3", "max_position_embeddings": 96, "pad_token_id": None},
            {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "llama_4_scaling_beta": 0.5}},
        ),
    ],
    ids=["one window for all layers", "the default interval of query scaling"],
)
def test_a_rare_config_has_the_logits_of_transformers(tmp_path, settings, change):
    tiny.edit_json(tiny.write_model(tmp_path, **settings) / "config.json", **change)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, experts_implementation="eager")
    expected = theirs(torch.tensor([TOKENS])).logits[0, -2:].detach()
    np.testing.assert_allclose(logits(tmp_path), expected, atol=5e-4)
