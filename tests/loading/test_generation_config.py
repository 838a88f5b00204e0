"""A generation config's settings are followed, or refused by name."""

import json

import pytest
import tiny
from command import call
from transformers import AutoModelForCausalLM
from wrapped_models import PROMPTS, our_tokens, their_tokens

from draftwood import LLM, DraftwoodError, SamplingParams


def with_settings(folder, **settings):
    tiny.edit_json(folder / "generation_config.json", **settings)
    return LLM(folder, method="plain", device="cpu")


@pytest.mark.parametrize("name", ["suppress_tokens", "bad_words_ids", "sequence_bias"])
def test_banned_and_biased_tokens_are_those_of_transformers(name, target_copy, plain):
    usual = our_tokens(plain)
    firsts = [tokens[0] for tokens in usual]
    settings = {
        "suppress_tokens": firsts,
        "bad_words_ids": [[token] for token in firsts],
        "sequence_bias": [[[token], -1.5] for token in firsts],
    }
    llm = with_settings(target_copy, **{name: settings[name]})
    expected = their_tokens(AutoModelForCausalLM.from_pretrained(target_copy, dtype="float32"))
    assert our_tokens(llm) == expected != usual
    [output] = llm.generate(PROMPTS[0], SamplingParams(max_tokens=24, ignore_eos=True, logit_bias={0: 0}))
    assert output.token_ids == expected[0]


def test_stop_strings_are_the_default(target_copy, plain, capsys):
    params = SamplingParams(max_tokens=30, ignore_eos=True)
    text = plain.generate("abc", params)[0].text
    stop = next(each for each in text[3:] if each.isascii())
    assert with_settings(target_copy, stop_strings=[stop]).generate("abc", params)[0].text == text.split(stop)[0]
    _, out, _ = call(capsys, "generate", target_copy, "abc", "--raw", "--json", "--method=plain", "--max-tokens=30")
    assert json.loads(out)["text"] == text.split(stop)[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 3},
        {"num_beams": 4},
        {"forced_bos_token_id": 0},
        {"guidance_scale": 1.5},
        {"bad_words_ids": [[3, 4]]},
        {"typical_p": 0.5, "do_sample": True},
    ],
    ids=str,
)
def test_other_settings_are_refused_until_the_user_does_without(settings, target_copy, plain, monkeypatch):
    with pytest.raises(DraftwoodError, match=f"does not follow {next(iter(settings))}"):
        with_settings(target_copy, **settings)
    monkeypatch.setenv("DRAFTWOOD_GENERATION_CONFIG", "supported")
    assert our_tokens(with_settings(target_copy)) == our_tokens(plain)


def test_an_old_config_holds_the_settings_itself(target_copy, plain):
    (target_copy / "generation_config.json").unlink()
    neutral = {"num_beams": 1, "min_length": 0, "typical_p": 0.5, "bad_words_ids": None, "no_repeat_ngram_size": 0}
    tiny.edit_json(target_copy / "config.json", **neutral)
    assert our_tokens(LLM(target_copy, method="plain", device="cpu")) == our_tokens(plain)
    tiny.edit_json(target_copy / "config.json", no_repeat_ngram_size=3)
    with pytest.raises(DraftwoodError, match=r"no_repeat_ngram_size in .*config\.json"):
        LLM(target_copy, method="plain", device="cpu")
