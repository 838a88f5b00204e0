import itertools

import numpy as np
import pytest
import tiny
import torch
import transformers
from fake_drafters import RandomTrees
from scipy.stats import chisquare

from draftwood import DraftwoodError, SamplingParams
from draftwood.core import sampling
from draftwood.core.sampling import Sampler


def fit(counts, probabilities):
    """The chi-square p-value, with rare outcomes pooled."""
    expected = probabilities / probabilities.sum() * counts.sum()
    assert not counts[expected == 0].any()
    rare = (expected > 0) & (expected < 5)
    pooled = [np.append(each[expected >= 5], [each[rare].sum()] * int(rare.any())) for each in (counts, expected)]
    return chisquare(*pooled).pvalue


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.9, "min_p": 0.1, "temperature": 0.6}],
    ids=str,
)
def test_draws_follow_transformers_distribution(settings):
    settings, prompt = {"temperature": 1.3, "repetition_penalty": 1.5} | settings, [0, 1, 2, 3, 3, 12]
    logits = np.random.default_rng(0).normal(size=20).astype(np.float32)
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.tensor(logits)[None]
    for name, processor in processors.items():
        scores = processor(settings[name])(torch.tensor([prompt]), scores) if name in settings else scores
    draws = [Sampler(SamplingParams(seed=seed, **settings), prompt, []).choose(logits) for seed in range(3000)]
    assert fit(np.bincount(draws, minlength=20), scores[0].double().softmax(0).numpy()) > 1e-3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 0.6}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 1, 0, 2, 1]),
        # As in llama.cpp, a window includes the prompt.
        ({"presence_penalty": 1.1, "repeat_last_n": 2}, [1, 2, 0, 1, 2]),
        ({"repetition_penalty": 3, "repeat_last_n": 1}, [1, 0, 1, 0, 1]),
    ],
)
def test_presence_counts_once_and_frequency_each_time(settings, expected):
    sampler = Sampler(SamplingParams(**settings), [0, 0, 0], [])
    for token in expected:
        assert sampler.choose(np.array([1.0, 0.5, 0.0], np.float32)) == token
        sampler.advance(token)


def test_speculation_is_unbiased_and_the_test_would_see_a_bias(make, tmp_path, monkeypatch):
    model, drafter = (
        tiny.write_model(tmp_path / str(seed), seed=seed, vocab_size=8, eos_token_id=None, initializer_range=0.12)
        for seed in (0, 1)
    )
    texts = torch.tensor([(1, *text) for text in itertools.product(range(8), repeat=4)])
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(texts[:, :-1]).logits
    joint = logits.double().log_softmax(-1).gather(2, texts[:, 1:, None]).sum((1, 2)).exp()
    speculated = joint.view(8, 512).sum(0).numpy()  # the three tokens after the prefill's

    def p_value():
        params = [SamplingParams(temperature=1, max_tokens=4, seed=seed) for seed in range(4000)]
        outputs = make(drafter, RandomTrees(0), model).generate([[1]] * len(params), params)
        assert sum(output.stats.accepted for output in outputs) > 500
        return fit(np.bincount([np.dot(each.token_ids[1:], [64, 8, 1]) for each in outputs], minlength=512), speculated)

    assert p_value() > 1e-3
    fair = sampling.gumbel_noise
    monkeypatch.setattr(sampling, "gumbel_noise", lambda *key: fair(*key) + 0.4 * (key[-1] == 3))
    assert p_value() < 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": 10**400},
        {"temperature": "hot"},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"min_tokens": 5, "max_tokens": 4},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"stop": 5},
        {"stop_token_ids": [-1]},
        {"logit_bias": {"a": 1}},
        {"logit_bias": [1]},
        {"logprobs": 10**6},
    ],
    ids=lambda settings: str(settings)[:40],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(DraftwoodError, match=next(iter(settings))):
        SamplingParams(**settings)


def test_defaults_come_from_the_generation_config(plain, make, target_copy):
    stated = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.2}
    tiny.edit_json(target_copy / "generation_config.json", do_sample=True, **stated)
    llm = make("lookup", model=target_copy)
    for override in ({}, {"temperature": 0}, {"top_k": 0, "top_p": 1}):
        expected = plain.generate("hi", SamplingParams(max_tokens=30, seed=1, **stated | override))
        assert llm.generate("hi", SamplingParams(max_tokens=30, seed=1, **override)) == expected
