"""The default policy, under made-up cost tables. Time here is the table's, never the clock's."""

import re
from dataclasses import replace

import numpy as np
import pytest
from fake_drafters import Oracle, never
from paths import ROOT

from draftwood import Children, SamplingParams
from draftwood.backends.native import SEARCH_KERNELS
from draftwood.core.ngrams import NgramIndex
from draftwood.core.sampling import Sampler
from draftwood.core.tree import Tree, accept
from draftwood.costs.table import Costs, Curve
from draftwood.drafters.base import DraftRequest, Round
from draftwood.drafters.lookup import LookupDrafter
from draftwood.methods import growth, parse_method

# Five free rows, then a price per row.
CPU = Costs(Curve([1, 5, 100], [0], [[1.0, 1.0, 20.0]]), Curve.constant(0.07), Curve.constant(0.07))
CLIFF = Costs(Curve([1, 2, 100], [0], [[1.0, 5.0, 5.0]]), Curve.constant(0.02), Curve.constant(0.02))


def texts(count, length=300):
    return [[index, *np.random.default_rng(index).integers(256, size=length).tolist()] for index in range(count)]


def sometimes(share):
    return lambda request, position: (
        0 if np.random.default_rng([request.tokens[0], position]).random() < share else None
    )


def play(method, drafter, costs, known, sampling=None):
    """The speedup over plain decoding, and each round's tree sizes."""
    method, sizes, seconds = parse_method(method) if isinstance(method, str) else method, [], 0.0
    tokens = [text[:1] for text in known]
    states, ngrams = [drafter.open() for _ in known], [NgramIndex() for _ in known]
    while all(len(done) < len(text) - 20 for done, text in zip(tokens, known, strict=True)):
        views = zip(tokens, states, ngrams, strict=True)
        round = Round(drafter, [DraftRequest(a, b, 16, sampling, c) for a, b, c in views], costs)
        trees, emitted = method.build(round), []
        for done, text, tree in zip(tokens, known, trees, strict=True):
            path = accept(tree, lambda _, done=done, text=text: done.append(text[len(done)]) or done[-1])
            emitted.append(done[-len(path) :])
        round.review(emitted)
        sizes.append([len(tree) for tree in trees])
        seconds += round.drafted_seconds() + round.verify_seconds(sum(sizes[-1]) - len(trees))
    return sum(len(done) - 1 for done in tokens) / len(known) * round.verify_seconds(0) / seconds, np.array(sizes)


@pytest.mark.parametrize("share", [0.4, 0.7, 0.95])
@pytest.mark.parametrize("batch", [1, 3])
def test_it_keeps_up_with_the_best_chain(share, batch):
    known = texts(batch, 600)
    drafter = Oracle(known, sometimes(share))
    best = max(
        play(method, drafter, CPU, known)[0] for method in ["plain", *(f"chain:depth={d}" for d in (1, 2, 4, 8))]
    )
    assert play("auto", drafter, CPU, known)[0] > 0.95 * best


def test_a_useless_drafter_is_switched_off():
    known = texts(1)
    assert play("auto", Oracle(known, never), CPU, known)[0] > 0.97


def test_a_drafter_that_turns_useful_is_switched_back_on():
    known = texts(1, 400)
    asked = set()
    drafter = Oracle(known, lambda request, position: asked.add(len(request.tokens)) or (0 if position > 150 else None))
    _, sizes = play("auto", drafter, CPU, known)
    assert len(asked & set(range(100, 140))) < 8  # those are probes
    assert (sizes[-10:] > 3).all()


def test_a_compute_bound_batch_never_runs_the_drafter():
    known = texts(24, 60)
    drafter = Oracle(known, sometimes(0.8))
    speedup, _ = play("auto", drafter, CPU, known)
    assert (speedup, drafter.steps) == (pytest.approx(1), 0)


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_a_cliff_gets_no_draft_or_a_big_one(share):
    known = texts(1)
    speedup, sizes = play("auto", Oracle(known, sometimes(share), confidence=0.97), CLIFF, known)
    assert ((sizes == 1) | (sizes > 6)).all()
    assert speedup > (2 if share == 1 else 0.95)


@pytest.mark.parametrize(("left", "drafts"), [(8, False), (200, True)])
def test_a_drafter_prefills_a_long_prompt_only_if_the_answer_can_repay_it(left, drafts):
    [text] = texts(1)
    drafter, costs = Oracle([text], sometimes(0.8)), replace(CPU, expand=Curve([1, 2], [0], [[0.07, 0.09]]))
    drafter.backlog = lambda request: 2000
    parse_method("auto").build(Round(drafter, [DraftRequest(text[:9], None, left)], costs))
    assert (drafter.steps > 0) == drafts


def test_probing_a_useless_drafter_does_not_prefill_every_long_prompt():
    method, costs = parse_method("auto"), replace(CPU, expand=Curve([1, 2], [0], [[0.07, 0.08]]))
    known, prefills = texts(12, 128), 0
    drafter = Oracle(known, never)
    for text in known:
        before = drafter.steps
        drafter.backlog = lambda request, before=before: 1000 * (drafter.steps == before)
        for length in range(1, len(text)):
            method.build(round := Round(drafter, [DraftRequest(text[:length], None, 999)], costs))
            round.review([[text[length]]])
        prefills += drafter.steps > before
    assert 1 < prefills <= 4  # each takes 10 passes' time, and the answers take 1,536 in all


def test_a_paused_batch_probes_its_drafter_though_the_backlog_keeps_growing():
    known, prefilled = texts(2, 400), {}

    def rank(request, position):
        prefilled[request.tokens[0]] = len(request.tokens)
        return 0 if position > 100 else None

    drafter, costs = Oracle(known, rank), replace(CPU, expand=Curve([1, 2], [0], [[0.07, 0.085]]))
    drafter.backlog = lambda request: max(0, len(request.tokens) - prefilled.get(request.tokens[0], 0) - 4)
    assert (play("auto", drafter, costs, known)[1][-10:].sum(axis=1) > 3).all()


def test_rows_go_to_the_confident_request():
    random_text, repetitive = texts(1)[0], [1, *range(10, 20)] * 30
    _, sizes = play("auto", LookupDrafter(), CPU, [random_text, repetitive])
    assert sizes[15:, 1].mean() > 3 * sizes[15:, 0].mean()


def test_repeated_text_gets_ngram_drafts_though_the_drafter_is_useless():
    known = [texts(1, 20)[0] * 15]
    assert play("auto", Oracle(known, never), CPU, known)[0] > 3


def test_an_ngram_draft_goes_on_past_the_drafters_block():
    known = [texts(1, 20)[0] * 15]
    drafter = Oracle(known)
    drafter.block_depth = 2
    assert play("auto", drafter, replace(CPU, verify=Curve.constant(1)), known)[0] > 6


def test_matches_that_mislead_lose_their_rows():
    # Each phrase comes twice, but with every fifth token changed.
    random, text = np.random.default_rng(0), []
    for _ in range(60):
        phrase = random.integers(256, size=5).tolist()
        text += [*phrase, *phrase[:4], int(random.integers(256))]
    drafter = Oracle([text], confidence=0.97)
    assert play("auto", drafter, CPU, [text])[0] > 0.97 * play("chain:depth=4", drafter, CPU, [text])[0]


class Unigrams(Oracle):
    """Knows the target's distribution, which is the same everywhere."""

    logprobs = np.log([0.4, 0.3, 0.2, 0.1])

    def expand(self, requests, level, query):
        shape = (*level.live.shape, 4)
        return Children(np.broadcast_to(np.arange(4), shape), np.broadcast_to(self.logprobs, shape))


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.6}], ids=str)
def test_draft_tokens_are_ranked_with_the_samplers_noise(settings):
    sampler, text = Sampler(SamplingParams(**{"temperature": 1, "seed": 3} | settings), [9], ()), [9]
    for _ in range(300):
        text.append(sampler.choose(Unigrams.logprobs))
        sampler.advance(text[-1])
    with_noise, without_noise = (
        play("auto", Unigrams([]), CPU, [text], sampling)[0] for sampling in (sampler.resolved, None)
    )
    assert with_noise > 1.2 * without_noise


@pytest.mark.parametrize(("batch", "drafts"), [(2, True), (8, False)])
def test_a_batch_leaves_thin_gains_alone(batch, drafts):
    known = [text * 5 for text in texts(batch, 20)]
    costs = replace(CPU, verify=Curve([1, 5, 105], [0], [[1.0, 1.0, 19.0]]))
    _, sizes = play("auto", Oracle(known, never), costs, known)
    assert (sizes > 1).any() == drafts


def test_a_saturated_batch_drafts_only_short_runs_of_long_matches():
    costs = Costs(Curve([1, 101], [0], [[3.0, 103.0]]), Curve.constant(9), Curve.constant(9))
    known = [texts(1, 20)[0] * 15, *texts(4)[1:]]
    speedup, sizes = play("auto", Oracle(known, never), costs, known)
    assert sizes.max(axis=0).tolist() == [5, 1, 1, 1]
    assert speedup > 1.05


def phrases(length):
    """A text of a few short phrases in random order, of which `lookup` guesses about half."""
    random = np.random.default_rng(0)
    known = random.integers(256, size=(12, 3))
    return known[random.integers(12, size=length // 3)].ravel().tolist()


class Foreign(Oracle):
    """From this position on, it needs several of its own tokens for each of the target's."""

    since = 0

    def fertility(self, request):
        return 4.0 if len(request.tokens) >= self.since else 1.0


LOOKUP_COSTS = replace(CPU, begin=Curve.constant(0), expand=Curve.constant(0))


def test_a_drafter_that_knows_only_what_lookup_knows_gives_way_to_it():
    known = [phrases(900)]
    drafter = Oracle(known, lambda request, position: 0 if position % 3 else None, confidence=0.7)
    costs = replace(CPU, begin=Curve.constant(0.15), expand=Curve.constant(0.15))
    assert play("auto", drafter, costs, known)[0] > 0.97 * play("auto", LookupDrafter(), LOOKUP_COSTS, known)[0]


def test_a_change_of_language_pauses_the_drafter_at_once():
    known, asked = texts(1, 400), set()
    drafter = Foreign(
        known, lambda request, position: asked.add(len(request.tokens)) or (0 if position < 200 else None)
    )
    drafter.since = 200
    _, sizes = play("auto", drafter, CPU, known)
    assert (sizes[:30] > 3).all()
    assert len([length for length in asked if length >= 200]) <= 6  # probes


def test_a_request_on_which_the_drafter_loses_does_not_slow_the_next():
    method, (lost, good) = parse_method("auto"), texts(2)
    drafter = Oracle([lost, good], lambda request, position: 0 if request.tokens[0] == good[0] else None)
    play(method, drafter, CPU, [lost])
    assert play(method, drafter, CPU, [good])[0] > 0.7 * play("auto", drafter, CPU, [good])[0]


def test_trees_that_are_never_verified_do_not_bring_a_beaten_drafter_back():
    known, costs = [phrases(600)], replace(CPU, begin=Curve.constant(0.15), expand=Curve.constant(0.15))
    drafter = Oracle(known, lambda request, position: 0 if position % 3 else None, confidence=0.7)
    method = parse_method("auto")
    play(method, drafter, costs, known)
    before = {kind: (each.tokens, each.seconds) for kind, each in method._fallback._records.items()}
    for _ in range(5):
        method.build(Round(drafter, [DraftRequest(known[0][:50], None, 16)], costs))
    assert {kind: (each.tokens, each.seconds) for kind, each in method._fallback._records.items()} == before != {}


def test_a_drafter_that_is_good_despite_its_fertility_is_found_by_the_probes():
    known = texts(1, 900)
    assert (play("auto", Foreign(known), CPU, known)[1][-20:] > 3).all()


@pytest.mark.parametrize("seed", range(5))
def test_a_run_of_bad_luck_does_not_lose_a_good_drafter(seed):
    known = [[seed, *texts(1, 600)[0]]]
    drafter = Oracle(
        known, lambda request, position: sometimes(0.65)(request, position) if position > 8 else None, confidence=0.65
    )
    assert play("auto", drafter, CPU, known)[0] > 0.9 * play("chain:depth=3", drafter, CPU, known)[0]


class Vague(Oracle):
    """Its confidence varies, some children are padding, and it has looked ahead at others."""

    def expand(self, requests, level, query):
        children = super().expand(requests, level, query)
        random = np.random.default_rng([len(requests[0].tokens), level.depth])
        probs = -np.sort(-random.dirichlet(np.full(query.top_k + 1, 0.3), level.live.shape))[..., :-1]
        logprobs = np.where((probs > 0.01) & level.live[..., None], np.log(probs + 1e-9), -np.inf)
        return Children(children.tokens, logprobs, looked_ahead=random.random(probs.shape) < 0.3)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.7, "top_k": 3}, {"temperature": 1.5, "top_p": 0.8, "min_p": 0.1}], ids=str
)
@pytest.mark.parametrize("batch", [1, 3])
def test_the_native_search_builds_the_trees_of_the_array_code(settings, batch, monkeypatch):
    known = [[index, *phrases(150)] for index in range(batch)]
    sampling = Sampler(SamplingParams(seed=1, **settings), [9], ()).resolved
    costs = Costs(Curve([1, 12, 100], [0], [[1.0, 1.1, 8.0]]), Curve.constant(0.02), Curve([1, 9], [0], [[0.02, 0.05]]))
    built = []

    def trees_with(kernels):
        monkeypatch.setattr(growth, "search_kernels", lambda: kernels)
        start = len(built)
        play("auto", Vague(known, sometimes(0.7)), costs, known, sampling)
        return built[start:]

    monkeypatch.setattr(
        "draftwood.core.tree.Tree.nodes_by_edge", lambda tree, real=Tree.nodes_by_edge: built.append(tree) or real(tree)
    )
    native, arrays = trees_with(SEARCH_KERNELS), trees_with(None)
    assert [tree.paths() for tree in native] == [tree.paths() for tree in arrays]
    np.testing.assert_allclose(
        *(np.concatenate([tree.scores for tree in each]) for each in (native, arrays)), atol=1e-9
    )
    assert max(tree.depths.max() for tree in native) > 2


ABLATIONS = ROOT / "benchmarks" / "ablations.py"


class Observed(Oracle):
    def begin(self, requests, query):
        self.lookahead_threshold = query.lookahead_threshold
        return super().begin(requests, query)


@pytest.mark.parametrize("name", re.findall(r"^class (\w+)\(Auto\)", ABLATIONS.read_text(), re.MULTILINE))
def test_each_ablation_switches_something_off(name):
    """It overrides private members, so a renamed one would leave `auto` as it is."""
    known = [texts(1, 40)[0] * 3]
    sampling = Sampler(SamplingParams(temperature=1, seed=0), known[0], ()).resolved

    def rounds(method):
        drafter = Observed(known, sometimes(0.6), confidence=0.7)
        return play(method, drafter, CPU, known, sampling)[1].tolist(), drafter.steps, drafter.lookahead_threshold

    assert rounds(f"{ABLATIONS}::{name}") != rounds("auto")
