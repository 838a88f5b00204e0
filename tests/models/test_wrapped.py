"""Models that run through transformers, against its own `generate`."""

import internals
import pytest
import tiny
import torch
from command import call
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from wrapped_models import (
    GREEDY,
    LLAMA4,
    MIXED_WINDOWS,
    PROMPTS,
    TREES,
    force_wrapping,
    our_tokens,
    their_tokens,
)

from draftwood import LLM, DraftwoodError, DraftwoodWarning, SamplingParams
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.models.hf import wrap
from draftwood.weights.checkpoint import Checkpoint

PLAIN = {
    "mamba": ({"state_size": 4}, "recurrent"),
    "lfm2": ({"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}, "recurrent"),
    "mamba2": ({"num_heads": 12, "head_dim": 10, "state_size": 4, "n_groups": 1, "chunk_size": 8}, "recurrent"),
    "llama4_text": (LLAMA4, "index in the pass"),
    "bloom": ({}, "self-check"),
    "mpt": ({"max_seq_len": 512}, "self-check"),
    # It applies its window itself, and the window is longer than the self-check's text.
    "gpt_neo": ({"attention_types": [[["local", "global"], 1]], "window_size": 40}, "self-check"),
}


def write(folder, family, settings, **more):
    sizes = {"pad_token_id": None, "tie_word_embeddings": False, "intermediate_size": 88}
    return tiny.write_model(folder, family, dtype=torch.float32, **sizes | settings, **more)


@pytest.mark.filterwarnings("error::draftwood.DraftwoodWarning")
@pytest.mark.parametrize("family", TREES)
def test_trees_give_the_greedy_text_of_transformers(family, tmp_path, monkeypatch):
    force_wrapping(monkeypatch)
    model = write(tmp_path / "model", family, TREES[family])
    drafter = write(tmp_path / "drafter", family, TREES[family], noise=0.01)
    llm = LLM(model, drafter, "ddtree:budget=12,depth=3", device="cpu", prefixes=0)
    outputs = llm.generate(PROMPTS, GREEDY)
    assert [each.token_ids for each in outputs] == their_tokens(AutoModelForCausalLM.from_pretrained(model))
    assert sum(each.stats.accepted for each in outputs) > 20
    assert internals.loaded(llm).cache.pool.used == 0


@pytest.mark.parametrize("family", PLAIN)
def test_a_model_that_cannot_verify_trees_says_why_and_decodes_plainly(family, tmp_path, monkeypatch):
    force_wrapping(monkeypatch)
    settings, reason = PLAIN[family]
    model = write(tmp_path, family, settings)
    with pytest.warns(DraftwoodWarning, match=f"decodes plainly.*{reason}") as caught:
        llm = LLM(model, "lookup", "ddtree", device="cpu")
    assert "cache failed" not in str(caught[-1].message)
    internals.engine(llm).reuse_prefixes(2)
    internals.engine(llm).scheduler.prefill_rows = 16
    expected = their_tokens(AutoModelForCausalLM.from_pretrained(model))
    assert our_tokens(llm) == our_tokens(llm) == expected
    with pytest.raises(DraftwoodError, match="cannot draft a tree"):
        LLM(write(tmp_path / "gpt2", "gpt2", {}), model, "chain", device="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dropped", ["position_ids", "attention_mask", "cache past_key_values", None])
def test_the_self_check_catches_a_model_that_ignores_an_input(dropped, dtype, target, recwarn):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(target, dtype=dtype), AutoTokenizer.from_pretrained(target)
    expected = their_tokens(model)
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (
            args,
            {name: each for name, each in kwargs.items() if name not in str(dropped).split()},
        ),
        with_kwargs=True,
    )
    llm = LLM(model, "lookup", "ddtree", tokenizer=tokenizer)
    assert any("self-check" in str(each.message) for each in recwarn) == (dropped is not None)
    if dtype == torch.float32:
        assert our_tokens(llm) == expected


def test_a_loaded_model_keeps_its_adapter_and_takes_any_drafter(target, every_drafter, plain, costs):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_dropout=0.5))
    tokenizer = AutoTokenizer.from_pretrained(target)
    results = [our_tokens(LLM(model, each, costs=costs, tokenizer=tokenizer)) for each in every_drafter.values()]
    assert model.training
    assert results == [their_tokens(model.eval())] * len(every_drafter)
    assert results[0] != our_tokens(plain)
    with model.disable_adapter():
        assert our_tokens(LLM(model, method="ddtree", tokenizer=tokenizer)) == our_tokens(plain)


def test_an_adapter_that_waits_for_its_invocation_stays_on(target, plain):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    settings = {"target_modules": ["q_proj", "o_proj"], "init_lora_weights": False, "alora_invocation_tokens": [7, 9]}
    base = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    with pytest.warns(DraftwoodWarning, match="invocation"):
        [output] = LLM(model, tokenizer=AutoTokenizer.from_pretrained(target)).generate(PROMPTS[0], GREEDY)
    assert [output.token_ids] == their_tokens(model, PROMPTS[:1]) != our_tokens(plain)[:1]


def test_mistral_with_kinds_of_layers_has_windows_only_in_those(tmp_path):
    write(tmp_path, "ministral", MIXED_WINDOWS)
    expected = their_tokens(AutoModelForCausalLM.from_pretrained(tmp_path))
    tiny.edit_json(tmp_path / "config.json", model_type="mistral")
    assert our_tokens(LLM(tmp_path, method="plain", device="cpu")) == expected


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.1), (torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_the_self_check_allows_no_more_than_rounding_explains(target, dtype, error):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(target, dtype=dtype), AutoTokenizer.from_pretrained(target)

    def distort_trees(_module, _args, inputs, output):
        output.logits *= 1 + error * ("attention_mask" in inputs)

    model.register_forward_hook(distort_trees, with_kwargs=True)
    with pytest.warns(DraftwoodWarning, match="decodes plainly.*a tree pass differ"):
        LLM(model, "lookup", "ddtree", tokenizer=tokenizer)


def test_the_self_check_allows_for_a_model_that_rounds_coarsely(target):
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.bfloat16)
    torch.manual_seed(0)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + 0.05 * logits.std() * torch.randn_like(logits))
    llm = LLM(model, method="plain", tokenizer=AutoTokenizer.from_pretrained(target))
    assert internals.loaded(llm).target.plain_only is None


def test_a_model_that_is_partly_on_disk(target, plain, tmp_path, recwarn):
    places = {"model.embed_tokens": "cpu", "model.layers.0": "disk", "model.layers.1": "cpu", "model.norm": "cpu"}
    places |= {"model.rotary_emb": "cpu", "lm_head": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        target, dtype=torch.float32, device_map=places, offload_folder=tmp_path
    )
    assert our_tokens(LLM(model, "lookup", "ddtree", tokenizer=AutoTokenizer.from_pretrained(target))) == our_tokens(
        plain
    )
    assert not [each for each in recwarn if each.category is DraftwoodWarning]


def test_a_loaded_models_settings_and_features_are_ours(target, plain, networks):
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    model.generation_config.update(do_sample=True, temperature=0.7, top_k=5)
    llm = LLM(model, networks["domino"], "dominotree", tokenizer=AutoTokenizer.from_pretrained(target))
    sampled = SamplingParams(max_tokens=20, seed=1, temperature=0.7, top_k=5)
    [ours], [theirs] = llm.generate("hi", SamplingParams(max_tokens=20, seed=1)), plain.generate("hi", sampled)
    assert ours.token_ids == theirs.token_ids
    batch = ForwardBatch([SequenceSlice([0, 1], 0, PROMPTS[1]), SequenceSlice([2], 0, PROMPTS[0])])
    wrapped, native = (
        internals.loaded(each).target(batch, internals.loaded(each).target.new_cache(3), (1, 0))
        for each in (llm, plain)
    )
    assert wrapped.features.numpy() == pytest.approx(native.features, abs=1e-4)


def test_bad_wrapped_input_names_its_cause(target, tmp_path, monkeypatch):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(target), AutoTokenizer.from_pretrained(target)
    folder = write(tmp_path, "gpt2", {})
    for cause, load in {
        "needs its tokenizer": lambda: LLM(model),
        "tokenizer of transformers, not str": lambda: LLM(model, tokenizer="gpt2"),
        "runs where and as it is": lambda: LLM(model, tokenizer=tokenizer, dtype="float32"),
        "needs the native CPU back end": lambda: LLM(model, tokenizer=tokenizer, quantize="int8"),
    }.items():
        with pytest.raises(DraftwoodError, match=cause):
            load()
    tensors = load_file(folder / "model.safetensors")
    del tensors["transformer.h.1.ln_1.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(DraftwoodError, match=r"ln_1\.weight is missing"):
        LLM(folder, device="cpu")
    monkeypatch.setattr(model.config, "_attn_implementation_internal", "flash_attention_2")
    assert "attn_implementation='sdpa'" in wrap._known_obstacle(model)


def test_a_wrapped_model_is_measured_and_gets_a_drafter_of_its_own(tmp_path, capsys, monkeypatch):
    internals.profile_briefly(monkeypatch)
    model = write(tmp_path / "model", "gpt2", {"max_position_embeddings": 100})
    (tmp_path / "prompts.txt").write_text("one\ntwo\nthree")
    options = ["--data", tmp_path / "prompts.txt", "--out", tmp_path / "out", "--steps", 2, "--max-tokens", 8]
    assert call(capsys, "train", "domino", model, *options, "--raw", "--device", "cpu")[0] == 0
    assert our_tokens(LLM(model, tmp_path / "out", device="cpu")) == their_tokens(
        AutoModelForCausalLM.from_pretrained(model)
    )


def test_gpt2_with_distilgpt2():
    try:
        for name in ("gpt2", "distilgpt2"):
            Checkpoint(name).weight_files()
    except DraftwoodError as error:
        pytest.skip(str(error))
    llm, text = LLM("gpt2", "distilgpt2", "ddtree:budget=6,depth=3", device="cpu"), "The history of the bicycle begins"
    [output] = llm.generate(text, GREEDY)
    model = AutoModelForCausalLM.from_pretrained(Checkpoint("gpt2").folder)
    assert [output.token_ids] == their_tokens(model, [internals.loaded(llm).tokenizer.encode(text, 99)])
    assert output.stats.tokens_per_round > 1.5
