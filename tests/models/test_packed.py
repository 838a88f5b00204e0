"""Models that run through transformers with their matrices packed, against its float32 logits."""

import os

import internals
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from wrapped_models import (
    MIXED_WINDOWS,
    PROMPTS,
    TEXT,
    TREES,
    force_wrapping,
    load,
    our_logits,
    our_tokens,
    their_logits,
    their_tokens,
    write,
)

from draftwood import LLM, DraftwoodError
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.models.hf import loading
from draftwood.models.hf.masked import MaskedModel
from draftwood.models.hf.native_attention import NativeAttentionModel
from draftwood.models.hf.packed import PackedMatrix, PackedWeight

MODELS = {
    "gpt2": ({}, NativeAttentionModel),  # Conv1D, and a tied head
    "falcon": (TREES["falcon"], NativeAttentionModel),  # a subclass of Linear that multiplies by `weight.T`
    "ministral": (MIXED_WINDOWS, NativeAttentionModel),
    "granitemoe": (TREES["mixtral"], NativeAttentionModel),
    "gemma2": (MIXED_WINDOWS, MaskedModel),  # a subclass of Embedding, and capped scores
    "gpt_oss": (TREES["gpt_oss"], MaskedModel),  # transposed experts with biases, and attention sinks
    "llama4_text": (TREES["llama4_text"], MaskedModel),  # experts outside transformers' interface
}


def error(ours, theirs):
    return np.median((ours - theirs).std(1) / theirs.std(1))


def packed_weights(model):
    return {name: each for name, each in model.named_parameters() if isinstance(each, PackedWeight)}


@pytest.mark.parametrize("family", MODELS)
def test_matrices_stay_packed_in_the_checkpoints_precision(family, tmp_path, monkeypatch):
    force_wrapping(monkeypatch)
    settings, wrapper = MODELS[family]
    model = load(write(tmp_path, family, **settings))
    assert our_logits(model) == pytest.approx(their_logits(tmp_path), abs=2e-4)
    assert (type(model), model.format.name) == (wrapper, "bfloat16")
    assert model.format.bytes_per_weight < 2.1
    assert {each.packed.copy for each in packed_weights(model.model).values()} == {None}


@pytest.mark.parametrize(
    ("family", "settings", "unpacked"),
    [("mamba", {"state_size": 4}, {"dt_proj"}), ("rwkv", {"rescale_every": 1}, {"output", "value"})],
)
def test_a_weight_that_the_model_reads_or_rewrites_is_unpacked(family, settings, unpacked, tmp_path):
    model = load(write(tmp_path, family, **settings))
    assert our_logits(model) == pytest.approx(their_logits(tmp_path), abs=2e-4)
    copied = [name for name, each in packed_weights(model.model).items() if each.packed.copy is not None]
    assert {name.split(".")[-2] for name in copied} == unpacked


@pytest.mark.parametrize("same", [True, False])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(same, tmp_path):
    tensors = load_file(write(tmp_path, "granite", tie_word_embeddings=True) / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 if same else 2)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = load(tmp_path)
    assert our_logits(model) == pytest.approx(their_logits(tmp_path), abs=2e-4)
    assert (model.embedding is model.draft_head(None)) == same


# int8's error is 0.044, and 0.061 without VNNI, where the inputs lose 0.7 bits.
@pytest.mark.parametrize(("quantize", "tolerance"), [("int8", 0.08), ("int4", 0.5)])
def test_quantizing_treats_each_tensor_as_the_native_family_does(quantize, tolerance, tmp_path, monkeypatch):
    native = load(write(tmp_path, "llama"), quantize=quantize)
    force_wrapping(monkeypatch)
    wrapped = load(tmp_path, quantize=quantize)
    assert (wrapped.format, wrapped.kv_dtype) == (native.format, native.kv_dtype)
    assert error(our_logits(wrapped), our_logits(native)) < 0.03
    assert 1e-3 < error(our_logits(wrapped), their_logits(tmp_path)) < tolerance
    assert wrapped.identity() != load(tmp_path).identity()


def test_a_float16_cache_is_half_the_size_with_masks_too(tmp_path):
    wide, narrow = (load(write(tmp_path, "gemma2", **MIXED_WINDOWS), kv_dtype=each) for each in ("float32", "float16"))
    assert wide.page_bytes == 2 * narrow.page_bytes
    assert 0 < error(our_logits(narrow), our_logits(wide)) < 0.01


def test_each_used_expert_is_multiplied_once_per_pass(tmp_path, monkeypatch):
    force_wrapping(monkeypatch)
    model, used = load(write(tmp_path, "mixtral", num_local_experts=8, num_experts_per_tok=2)), []
    multiply = PackedMatrix.multiply
    monkeypatch.setattr(PackedMatrix, "multiply", lambda matrix, x: used.append(matrix) or multiply(matrix, x))
    experts = model.model.model.layers[0].mlp.experts.down_proj.packed.matrices
    model(ForwardBatch([SequenceSlice([0], 0, [5], 1)]), model.new_cache(1))
    assert sum(map(used.count, experts)) == 2
    used.clear()
    our_logits(model)
    assert max(map(used.count, experts)) == 1


def test_every_drafter_runs_beside_a_packed_target(target, every_drafter, plain, costs, monkeypatch):
    expected = our_tokens(plain)
    force_wrapping(monkeypatch)
    models, load_wrapped = {}, loading.load_wrapped

    def load_once(checkpoint, *options):
        if checkpoint.name not in models:
            models[checkpoint.name] = load_wrapped(checkpoint, *options)
        return models[checkpoint.name]

    monkeypatch.setattr(loading, "load_wrapped", load_once)
    for drafter in every_drafter.values():
        llm = LLM(target, drafter, costs=costs, device="cpu")
        assert isinstance(internals.loaded(llm).target, NativeAttentionModel)
        assert our_tokens(llm) == expected
    with pytest.raises(DraftwoodError, match="'self' needs a model of one of the types"):
        LLM(target, "self", device="cpu")


def test_features_are_those_of_the_native_family(target, plain, monkeypatch):
    force_wrapping(monkeypatch)
    batch = ForwardBatch([SequenceSlice([0, 1], 0, TEXT), SequenceSlice([2], 0, PROMPTS[0])])
    layers = (internals.loaded(plain).target.config.num_layers, 1, 0)
    wrapped, native = (
        each(batch, each.new_cache(3), layers) for each in (load(target), internals.loaded(plain).target)
    )
    assert wrapped.features == pytest.approx(native.features, abs=1e-4)


def test_a_wrapped_drafter_is_quantized_on_its_targets_back_end(target, tmp_path):
    loaded = internals.loaded(LLM(target, write(tmp_path, "gpt2"), "chain", device="cpu"))
    assert loaded.drafter.backend is loaded.target.backend
    assert loaded.drafter.model.format.name == "int8"


@pytest.mark.parametrize("dora", [False, True])
def test_only_plain_lora_is_applied_to_packed_weights(dora, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(write(tmp_path / "base", "olmo2"), dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=dora))
    adapted.save_pretrained(tmp_path / "adapter")
    llm = LLM(tmp_path / "base", "lookup", "ddtree", device="cpu", lora=tmp_path / "adapter")
    assert our_tokens(llm) == their_tokens(adapted.eval())
    weights = packed_weights(internals.loaded(llm).target.model).values()
    assert {each.packed.copy for each in weights} == (set() if dora else {None})


def test_the_host_programs_settings_and_models_are_left_alone(tmp_path, monkeypatch):
    threads, environment = torch.get_num_threads(), dict(os.environ)
    our_logits(load(write(tmp_path, "olmo2")))
    assert (torch.get_num_threads(), dict(os.environ)) == (threads, environment)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    LLM(model, method="plain", tokenizer=AutoTokenizer.from_pretrained(tmp_path))
    assert not packed_weights(model)
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "pytorch")
    assert not packed_weights(load(tmp_path).model)
