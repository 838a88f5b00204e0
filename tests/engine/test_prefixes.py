"""Prefix reuse and scheduling, on the engine itself."""

import io
import random
import re

import internals
import pytest
from command import call
from fake_drafters import RandomTrees

from draftwood import Method, SamplingParams
from draftwood.core.batch import PAGE_SIZE
from draftwood.drafters.lookup import LookupDrafter
from draftwood.engine.prefixes import Scope
from draftwood.methods import parse_method
from draftwood.processing.input import InputProcessor

TEXT = random.Random(0).choices(range(256), k=400)
PARAMS = SamplingParams(max_tokens=12, temperature=1, seed=0, ignore_eos=True, logprobs=2)


def reusing(llm, kept=8):
    internals.engine(llm).reuse_prefixes(kept)
    return llm


class Recording(Method):
    def __init__(self):
        self.inner, self.trees = parse_method("dominotree:budget=6"), []

    def build(self, round):
        trees = self.inner.build(round)
        self.trees += [(tree.paths(), tree.logprobs) for tree in trees]
        return trees


@pytest.mark.parametrize("drafter", ["domino", "eagle3", "similar", "lookup"])
def test_reuse_changes_neither_the_text_nor_the_drafts(make, every_drafter, drafter):
    methods = Recording(), Recording()
    cold, warm = make(every_drafter[drafter], methods[0]), reusing(make(every_drafter[drafter], methods[1]))
    [first] = warm.generate(TEXT[:100], PARAMS)
    assert [first] == cold.generate(TEXT[:100], PARAMS)
    turns = [
        (TEXT[:100] + first.token_ids + [1, 2], 111),
        (TEXT[:100], 99),
        (TEXT[:65] + [0] * 9, 64),
        (TEXT[:9], 8),
        ([1, 2], 0),
    ]
    for prompt, reused in turns:
        [output] = warm.generate(prompt, PARAMS)
        assert ([output], output.stats.reused_tokens) == (cold.generate(prompt, PARAMS), reused)
    assert methods[0].trees == methods[1].trees


def test_the_drafter_too_prefills_only_what_is_new(make, similar, monkeypatch):
    llm = reusing(make(similar, "chain:depth=1"))
    llm.generate(TEXT[:300], PARAMS)
    rows, model = [], internals.loaded(llm).drafter.model
    monkeypatch.setattr(
        internals.loaded(llm).drafter,
        "model",
        lambda batch, cache: rows.append(len(batch.flat().tokens)) or model(batch, cache),
    )
    llm.generate(TEXT[:310], PARAMS)
    assert rows[0] == 12


@pytest.mark.parametrize("drafter", ["domino", "eagle3", "similar"])
def test_a_prefix_that_the_drafters_cache_evicted_gives_the_same_drafts(make, every_drafter, drafter, monkeypatch):
    internals.limit_caches(monkeypatch, drafter=6)
    methods = Recording(), Recording()
    cold, warm = make(every_drafter[drafter], methods[0]), reusing(make(every_drafter[drafter], methods[1]))
    for prompt in (TEXT[:100], TEXT[200:300], TEXT[:100], TEXT[:100]):
        [output] = warm.generate(prompt, PARAMS)
        assert [output] == cold.generate(prompt, PARAMS)
    assert (methods[0].trees, output.stats.reused_tokens) == (methods[1].trees, 99)


def test_a_drafter_that_cannot_fork_gets_whole_prompts(plain, make):
    class NeedsFeatures(LookupDrafter):
        feature_layers = (1,)

    outputs = reusing(make(NeedsFeatures())).generate([TEXT[:50]] * 2, PARAMS)
    assert outputs == plain.generate([TEXT[:50]] * 2, PARAMS)
    assert [each.stats.reused_tokens for each in outputs] == [0, 0]


def test_what_a_drafter_learned_goes_to_one_request_that_continues_the_whole_text(make):
    llm, marker = reusing(make("lookup")), 257

    def run(prompt):
        generation = internals.inputs(llm).generation(prompt, PARAMS)
        generation.request.restrict(Scope("a client", {marker}), shares_memory=False)
        internals.run(llm, [generation])
        return generation.request

    first = run(TEXT[:70])
    others = [run([*TEXT[:70], marker]), run([*first.tokens, 1])]
    heir, late = (run([*first.tokens, marker, token]) for token in (1, 2))
    assert [each.memory is first.memory for each in (*others, heir, late)] == [False, False, True, False]


def test_choices_of_one_prompt_prefill_it_once(make):
    outputs = reusing(make("lookup")).generate([TEXT] * 4, PARAMS)
    assert all(each.stats.reused_tokens > len(TEXT) - 33 for each in outputs[1:])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("drafter", ["domino", "eagle3", "similar"])
def test_tight_caches_wait_preempt_and_leak_nothing(plain, make, every_drafter, drafter, seed, monkeypatch):
    internals.limit_caches(monkeypatch, target=8, drafter=4 + 3 * seed)
    draw, llm = random.Random(seed), reusing(make(every_drafter[drafter], RandomTrees(seed)), kept=3)
    prompts = [
        TEXT[: draw.choice([1, 20, 33, 70, 170])] + draw.choices(range(3), k=draw.randrange(9)) for _ in range(16)
    ]
    params = [SamplingParams(max_tokens=draw.choice([1, 5, 75]), temperature=1, seed=index) for index in range(16)]
    outputs = llm.generate(prompts, params)
    assert outputs == plain.generate(prompts, params)
    assert sum(each.stats.reused_tokens for each in outputs) > 0
    for cache in (internals.loaded(llm).cache, internals.loaded(llm).drafter.cache):
        assert cache.pool.used == cache.evictable_pages
        assert cache.new_sequence().reserve(cache.pool.capacity * PAGE_SIZE)


@pytest.mark.parametrize("drafter", ["domino", "eagle3"])
def test_a_preempted_request_resumes_from_an_identical_request(plain, make, every_drafter, drafter, monkeypatch):
    internals.limit_caches(monkeypatch, target=5)
    llm, params = reusing(make(every_drafter[drafter])), SamplingParams(max_tokens=130, ignore_eos=True)
    assert llm.generate([[1, 2]] * 2, params) == plain.generate([[1, 2]] * 2, params)
    assert internals.engine(llm).scheduler.preemptions > 0


@pytest.mark.filterwarnings("error")
def test_a_drafter_that_is_catching_up_draws_no_warning(make, target, monkeypatch):
    llm = make(target, "auto", dtype="float32")
    backend = internals.loaded(llm).target.backend
    monkeypatch.setattr(backend, "prefill_rows", 16)  # so that catching up takes many rounds
    outputs = llm.generate([TEXT[:220], TEXT[-220:]], SamplingParams(max_tokens=200, ignore_eos=True))
    assert all(output.stats.accepted > 130 for output in outputs)


def test_a_long_prompt_stalls_nobody(make):
    loaded, engine = internals.loaded(llm := make("lookup", "plain")), internals.engine(llm)
    running, long, short = (
        InputProcessor(loaded).generation(prompt, SamplingParams(ignore_eos=True)).request
        for prompt in ([1], TEXT, [2] * 9)
    )
    engine.add(running)
    engine.step()
    engine.add(long)
    engine.add(short)
    steps = []
    while not long.decoding:
        steps.append(engine.step())
    assert running.stats.tokens == len(steps) + 1 == short.stats.tokens + 1
    assert max(sum(rows for _, rows in step.scheduled.prefilling) for step in steps) == 28


def test_chat_reuses_the_conversation(target, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("A first question\nAnother\n"))
    _, _, err = call(capsys, "chat", target, "--method", "chain", "--max-tokens", 5, "--device", "cpu")
    [reused] = re.findall(r"(\d+) of \d+ prompt tokens reused", err)
    assert int(reused) > len("A first question")


def test_a_fork_that_fails_leaks_no_pages(make):
    class Brittle(LookupDrafter):
        def fork(self, state, tokens):
            raise RuntimeError("no fork")

    llm = reusing(make(Brittle()))
    llm.generate(TEXT[:100], PARAMS)
    pool = internals.loaded(llm).cache.pool
    used = pool.used
    with pytest.raises(RuntimeError, match="no fork"):
        llm.generate(TEXT[:90], PARAMS)
    assert pool.used == used
    assert internals.loaded(llm).cache.evictable_pages == used


def test_a_request_that_does_not_fit_is_not_forked_every_round(make, monkeypatch):
    forks = []

    class Counting(LookupDrafter):
        def fork(self, state, tokens):
            forks.append(len(tokens))

    internals.limit_caches(monkeypatch, target=8)
    params = SamplingParams(max_tokens=40, temperature=1, seed=0, ignore_eos=True)
    reusing(make(Counting())).generate([TEXT[:150], TEXT[:10] + TEXT[200:340]], params)
    assert 0 < len(forks) <= 2
