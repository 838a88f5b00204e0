"""The decoder against transformers, in float32."""

import internals
import numpy as np
import pytest
import tiny
import torch
from family_variants import MODELS
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftwood import LLM, SamplingParams
from draftwood.backends.native import instruction_sets
from draftwood.core.batch import SequenceSlice
from draftwood.models.registry import FAMILIES


def test_every_family_is_compared():
    assert {settings.get("family", "llama") for settings in MODELS.values()} == {*FAMILIES} - {"phi4_multimodal"}


@pytest.fixture(scope="module")
def their_smollm(smollm):
    return their_model(smollm), AutoTokenizer.from_pretrained(smollm)


def our_pass(model, tokens, aux_layers=()):
    loaded = internals.load(model, dtype="float32", kv_tokens=512)
    assert not loaded.target.config.wrapped
    pages = [11, 3, 7, 0, 5, 9, 1, 2, 4, 6]
    output = internals.forward(loaded, SequenceSlice(pages, 0, tokens, len(tokens)), aux_layers=aux_layers)
    return loaded.target.backend.to_host(output.features if aux_layers else output.logits)


def their_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


@torch.no_grad()
def their_pass(reference, tokens):
    return reference(torch.tensor([tokens]), output_hidden_states=True)


@pytest.mark.filterwarnings("ignore:The context is limited")
@pytest.mark.parametrize("name", MODELS)
def test_each_family_on_each_back_end(name, tmp_path, monkeypatch):
    tiny.write_model(tmp_path, **MODELS[name])
    tokens = np.random.default_rng(0).integers(tiny.VOCAB_SIZE, size=300).tolist()
    expected = their_pass(their_model(tmp_path), tokens).logits[0].numpy()
    for variable, value in [
        *(("INSTRUCTIONS", each) for each in instruction_sets()),
        *(("BACKEND", each) for each in ("pytorch", "graphs")),
    ]:
        monkeypatch.setenv(f"DRAFTWOOD_{variable}", value)
        np.testing.assert_allclose(our_pass(tmp_path, tokens), expected, atol=5e-4, err_msg=value)


def test_auxiliary_hidden_states_are_the_residual_stream(target, backend):
    hidden = their_pass(their_model(target), [5, 6, 7]).hidden_states
    np.testing.assert_allclose(our_pass(target, [5, 6, 7], (1, 0)), torch.cat([hidden[1], hidden[0]], -1)[0], atol=1e-4)


def test_smollm_logits(smollm, their_smollm, backend):
    reference, tokenizer = their_smollm
    tokens = tokenizer.encode("The tide comes in twice a day, because the moon " * 5)
    np.testing.assert_allclose(our_pass(smollm, tokens), their_pass(reference, tokens).logits[0], atol=1e-3)


def test_smollm_answers_as_transformers_does(smollm, their_smollm, costs):
    reference, tokenizer = their_smollm
    messages = [{"role": "user", "content": "Name three rivers, then translate 'river' into Korean."}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = reference.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :].tolist()
    [output] = LLM(smollm, drafter=smollm, device="cpu", costs=costs).chat(messages, SamplingParams(max_tokens=40))
    assert output.token_ids == expected
    assert output.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert output.stats.tokens_per_round > 5  # an 8-bit copy of the model nearly always agrees with it
