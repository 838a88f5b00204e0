"""Speculative output equals plain output: over random trees, drafters, batches and sampling settings."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import internals
import pytest
from fake_drafters import Oracle, RandomTrees
from random_requests import random_requests, solo

from draftwood import LLM, SamplingParams
from draftwood.methods import METHODS


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", ["auto", "chain:depth=5", "random"])
@pytest.mark.parametrize("drafter", ["similar", "lookup", "oracle"])
def test_bit_for_bit_alone_and_in_a_batch(plain, make, similar, drafter, method, seed):
    prompts, params = random_requests(seed, 6)
    expected = solo(plain, prompts, params)
    texts = [prompt + output.token_ids for prompt, output in zip(prompts, expected, strict=True)]
    drafters = {"similar": similar, "lookup": "lookup", "oracle": Oracle(texts, lambda _, position: position % 7 // 5)}
    llm = make(drafters[drafter], RandomTrees(seed) if method == "random" else method)
    together = llm.generate(prompts, params)
    assert together == expected
    assert solo(llm, prompts, params) == expected
    assert sum(output.stats.drafted if drafter == "lookup" else output.stats.accepted for output in together) > 0


@pytest.mark.parametrize("method", [*sorted(METHODS.keys() - {"plain"}), "dartree:variant=fixed"])
@pytest.mark.parametrize("drafter", ["dflash", "domino", "dspark", "eagle3", "similar", "lookup"])
def test_every_method_with_every_drafter(plain, make, backend, every_drafter, scorers, drafter, method):
    prompts = [list(range(256)), [5], list(b"ab" * 20), list(b"ragged")]
    params = [SamplingParams(max_tokens=6 + 2 * i, temperature=i % 2, seed=i, ignore_eos=True) for i in range(4)]
    llm = make(every_drafter[drafter], f"taps:scorer={scorers[drafter]}" if method == "taps" else method)
    outputs, expected = llm.generate(prompts, params), plain.generate(prompts, params)
    outputs, expected = outputs + solo(llm, prompts[:2], params[:2]), expected + expected[:2]
    if backend == "pytorch":  # exact up to rounding
        outputs = [replace(ours, logprobs=theirs.logprobs) for ours, theirs in zip(outputs, expected, strict=True)]
    assert outputs == expected
    assert sum(output.stats.drafted for output in outputs) > 0


def test_pytorch_gives_the_same_tokens(plain, make, similar, monkeypatch):
    prompts, params = random_requests(9, 8)
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "pytorch")
    outputs = make(similar, RandomTrees(0)).generate(prompts, params)
    assert [each.token_ids for each in outputs] == [each.token_ids for each in plain.generate(prompts, params)]
    assert sum(output.stats.accepted for output in outputs) > 10


def test_a_small_cache_preempts_and_changes_nothing(plain, make, similar, monkeypatch):
    prompts = [[index + 1] * 20 for index in range(12)]
    params = SamplingParams(max_tokens=120, temperature=1, seed=1, ignore_eos=True)
    internals.limit_caches(monkeypatch, target=9, drafter=6)
    llm = make(similar, RandomTrees(0))
    opened, open_state = [], internals.loaded(llm).drafter.open
    monkeypatch.setattr(internals.loaded(llm).drafter, "open", lambda: opened.append(1) or open_state())
    assert llm.generate(prompts, params) == plain.generate(prompts, params)
    assert len(opened) > len(prompts)


def test_threads_share_one_model(plain, make, similar):
    prompts, params = random_requests(5, 12)
    llm = make(similar, "auto")
    with ThreadPoolExecutor(4) as threads:
        texts = list(threads.map(lambda prompt, each: "".join(llm.stream(prompt, each)), prompts, params))
    assert texts == [output.text for output in solo(plain, prompts, params)]


def test_an_interrupted_round_spoils_nothing(plain, make, similar, monkeypatch):
    params = SamplingParams(max_tokens=40, temperature=1, seed=3)
    llm = make(similar)
    bystander = llm.stream("waiting", params)
    first = next(bystander)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(internals.loaded(llm).drafter, "observe", interrupt)
        llm.generate("interrupted", params)
    assert first + "".join(bystander) == plain.generate("waiting", params)[0].text
    assert internals.loaded(llm).cache.pool.used == 0


def test_a_model_drafting_for_itself_is_always_right(target, costs):
    llm = LLM(target, target, "chain:depth=7", device="cpu", dtype="float32", costs=costs)
    [output] = llm.generate("abc", SamplingParams(max_tokens=41, ignore_eos=True))
    assert (output.stats.rounds, output.stats.tokens_per_round) == (5, 8)
