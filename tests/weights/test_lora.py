"""LoRA adapters, against PEFT."""

import json
import shutil

import gguf_files
import internals
import numpy as np
import pytest
import tiny
import torch
from adapters import ATTENTION, SETTINGS, TOKENS, write_adapter
from command import call
from fake_drafters import RandomTrees
from safetensors.torch import load_file, save_file
from serving import serve

from draftwood import LLM, DraftwoodError, SamplingParams
from draftwood.core.batch import SequenceSlice
from draftwood.loading.source import ModelSource

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SHORT = SamplingParams(max_tokens=16, ignore_eos=True)


def logits(model, lora=None, **options):
    loaded = internals.load(ModelSource(model, lora=lora), **options)
    output = internals.forward(loaded, SequenceSlice([0], 0, TOKENS, len(TOKENS)))
    return loaded.target.backend.to_host(output.logits)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, write_adapter(folder, target, **SETTINGS["all layers"])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", SETTINGS)
def test_logits_are_pefts(tmp_path, name, tied):
    base = tiny.write_model(tmp_path / "base", "qwen2", tie_word_embeddings=tied)
    expected = write_adapter(tmp_path / "adapter", base, **SETTINGS[name])
    np.testing.assert_allclose(logits(base, tmp_path / "adapter"), expected, atol=2e-4)
    assert np.abs(logits(base) - expected).max() > 0.1


@pytest.mark.parametrize("kind", ["auto", "pytorch", "graphs"])
def test_every_back_end_and_way_to_name_it(adapter, target, target_copy, monkeypatch, kind):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", kind)
    folder, expected = adapter
    shutil.copytree(folder, target_copy, dirs_exist_ok=True)
    for names in ((target, folder), (folder,), (target_copy,)):
        np.testing.assert_allclose(logits(*names), expected, atol=2e-4)


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("olmo2", True)])
@pytest.mark.parametrize("saved", [["embed_tokens", "lm_head"], ["embed_tokens"], None], ids=str)
def test_an_adapter_with_new_tokens_its_own_tokenizer_and_the_bases_config(tmp_path, saved, family, tied):
    base = tiny.write_model(tmp_path / "base", family, tie_word_embeddings=tied)
    expected = write_adapter(tmp_path, base, 264, **ATTENTION, modules_to_save=saved)
    shutil.copy(base / "config.json", tmp_path)
    tiny.write_tokenizer(tmp_path, template="own")
    np.testing.assert_allclose(logits(tmp_path), expected, atol=2e-4)
    assert ModelSource(tmp_path).tokenizer.chat_template == "own"


def test_over_quantized_bases_with_trees(adapter, target, make, tmp_path):
    folder, expected = adapter
    file = gguf_files.write(tmp_path / "base.gguf", target)
    np.testing.assert_allclose(logits(file, folder, kv_dtype="float32"), expected, atol=2e-4)
    assert np.linalg.norm(logits(folder, quantize="int8") - expected) < 0.1 * np.linalg.norm(logits(target) - expected)
    for drafter, options in (("self", {}), (target, {"quantize": "int4"})):
        [output] = make(drafter, RandomTrees(0), lora=folder, **options).generate(TOKENS, SHORT)
        assert [output] == make("lookup", "plain", lora=folder, **options).generate(TOKENS, SHORT)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        SETTINGS["saved head"],
        SETTINGS["on both tables"],
        SETTINGS["biases"],
    ],
    ids=str,
)
def test_a_model_that_runs_through_transformers(tmp_path, variant):
    base = tiny.write_model(tmp_path / "base", "gemma2", head_dim=10)
    expected = write_adapter(tmp_path / "adapter", base, **ATTENTION | variant)
    np.testing.assert_allclose(logits(tmp_path / "adapter"), expected, atol=2e-4)
    shutil.copytree(tmp_path / "adapter", base, dirs_exist_ok=True)
    np.testing.assert_allclose(logits(base), expected, atol=2e-4)


def test_no_file_of_an_adapter_is_passed_over_in_silence(adapter, target, target_copy, tmp_path):
    shutil.copy(adapter[0] / "adapter_model.safetensors", target_copy)
    with pytest.raises(DraftwoodError, match="no adapter_config"):
        logits(target_copy)
    folder = shutil.copytree(adapter[0], tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("own")
    with pytest.raises(DraftwoodError, match="chat template of its own"):
        ModelSource(folder)
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    assert ModelSource(folder).tokenizer.chat_template == tiny.TEMPLATE
    gguf_files.write(folder / "base.gguf", target)
    with pytest.raises(DraftwoodError, match=r"both an adapter and base\.gguf"):
        logits(folder)


def test_the_base_is_the_revision_that_the_adapter_names(adapter, target, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--org--base"
    shutil.copytree(target, repository / "snapshots" / ("a" * 40))
    tiny.write_model(repository / "snapshots" / ("b" * 40), num_hidden_layers=1)
    (repository / "refs").mkdir()
    for name, commit in (("v1", "a"), ("main", "b")):
        (repository / "refs" / name).write_text(commit * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = shutil.copytree(adapter[0], tmp_path / "adapter")
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path="org/base", revision="v1")
    np.testing.assert_allclose(logits(folder), adapter[1], atol=2e-4)


def test_the_commands(adapter, target, plain, tmp_path, capsys):
    options, greedy = ["--lora", adapter[0], "--method", "plain", "--max-tokens", 9], SamplingParams(max_tokens=9)
    [expected] = LLM(adapter[0], method="plain", device="cpu").generate("Hi", greedy)
    assert expected != plain.generate("Hi", greedy)[0]
    printed = call(capsys, "generate", target, "Hi", "--raw", "--json", *options)[1]
    assert json.loads(printed)["token_ids"] == expected.token_ids
    with serve(tmp_path, target, *options) as server:
        assert server.complete("Hi").choices[0].text == expected.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"alora_invocation_tokens": [3]}, "aLoRA"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 5}, r"has shape \[4, 60\], not \[5, 60\]"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"base_model_name_or_path": "./gone"}, "base of the adapter .*gone"),
        ({"base_model_name_or_path": None}, "names no base"),
    ],
    ids=str,
)
def test_what_is_not_supported_is_named(adapter, tmp_path, change, message):
    shutil.copytree(adapter[0], tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(DraftwoodError, match=message):
        logits(tmp_path)


def test_an_adapter_for_another_model_a_second_one_or_half_of_one(adapter, target, target_copy, tmp_path):
    with pytest.raises(DraftwoodError, match=r"no place for its tensor model\.layers\.1"):
        logits(tiny.write_model(tmp_path / "short", num_hidden_layers=1), adapter[0])
    with pytest.raises(DraftwoodError, match="two cannot be combined"):
        logits(adapter[0], adapter[0])
    with pytest.raises(DraftwoodError, match="no adapter_config"):
        logits(target, target)
    shutil.copy(adapter[0] / "adapter_config.json", target_copy)
    with pytest.raises(DraftwoodError, match="no adapter's weights"):
        logits(target_copy)


def edit_tensors(folder, edit):
    edit(tensors := load_file(folder / "adapter_model.safetensors"))
    save_file(tensors, folder / "adapter_model.safetensors")


@pytest.mark.parametrize("family", ["llama", "olmo2"], ids=["native", "through transformers"])
def test_no_tensor_or_setting_of_an_adapter_is_passed_over(tmp_path, family):
    base = tiny.write_model(tmp_path / "base", family)
    expected = write_adapter(tmp_path / "whole", base, **ATTENTION)
    layer, vector = "base_model.model.model.layers.0", torch.ones(60)
    for index, (settings, tensors, message) in enumerate(
        [
            ({"use_future": True}, {}, "the setting use_future"),
            ({"init_lora_weights": "lora_ga"}, {}, "lora_ga"),
            ({"modules_to_save": ["lm_head"]}, {}, "lm_head"),
            ({}, {f"{layer}.self_attn.q_proj.gate": vector}, r"q_proj\.gate"),
            ({}, {f"{layer}.self_attn.o_proj.lora_B.bias": vector}, r"o_proj\.lora_"),
            ({}, {f"{layer}.self_attn.o_proj.lora_embedding_A": torch.ones(4, 60)}, "lora_embedding_A"),
        ]
    ):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(index))
        tiny.edit_json(folder / "adapter_config.json", **settings)
        edit_tensors(folder, lambda stored, tensors=tensors: stored.update(tensors))
        with pytest.raises(DraftwoodError, match=message):
            logits(base, folder)
    harmless = {"use_future": False, "lorap_emb_lr": 1e-6, "megatron_config": {"a": 1}, "megatron_core": "not_a_module"}
    tiny.edit_json(tmp_path / "whole" / "adapter_config.json", **harmless)
    np.testing.assert_allclose(logits(base, tmp_path / "whole"), expected, atol=2e-4)
