"""Drafts that need no weights (n-grams and token recycling), and a small model's lookahead."""

from dataclasses import replace

import internals
import numpy as np
import pytest
import tiny

from draftwood import DraftRequest, Growth, Query, Round, SamplingParams, Tree
from draftwood.core.ngrams import NgramIndex, RecycledPredictions
from draftwood.core.sampling import best_tokens
from draftwood.drafters import lookup, small_lm
from draftwood.methods import parse_method

GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)


def ngram_draft(tokens, path=(), min_prob=0.0, max_tokens=9):
    return [token for token, _ in NgramIndex().continuation(tokens, path, min_prob, max_tokens)]


def test_an_ngram_draft_follows_the_longest_match():
    text = [1, 2, 3, 4, 5, 6, 9, 3, 7, 8, 1, 2, 3]
    assert ngram_draft(text, max_tokens=3) == [4, 5, 6]
    assert ngram_draft(text[:-2], path=[2, 3], max_tokens=3) == [4, 5, 6]
    assert ngram_draft(text, min_prob=0.9) == ngram_draft([1, 2, 3]) == []
    assert [NgramIndex().ends_in_match(text, length) for length in (2, 4)] == [True, False]


def test_an_ngram_draft_can_loop():
    assert ngram_draft([7, 1, 2, 1, 2], max_tokens=7) == [1, 2, 1, 2, 1, 2, 1]


def test_matches_are_those_of_a_plain_search():
    random, ngrams, text = np.random.default_rng(0), NgramIndex(), []
    for _ in range(30):
        text += random.integers(3, size=3).tolist()
        whole = text + (path := random.integers(3, size=random.integers(3)).tolist())
        lengths = {
            at: [n for n in range(1, min(at, 16) + 1) if text[at - n : at] == whole[-n:]] for at in range(len(text))
        }
        assert ngrams._matches(text, path) == {at: max(each) for at, each in lengths.items() if each}


def test_logits_that_are_not_finite_are_not_recycled():
    drafter = lookup.LookupDrafter()
    drafter.observe_target(DraftRequest([1], None, 1), Tree.root_only(1), np.array([[7]]), np.array([[np.nan]]))
    assert drafter.begin([DraftRequest([1], None, 1)], Query(1)).logprobs.item() == -np.inf


@pytest.mark.parametrize("drafter", ["lookup", "similar"])
def test_a_huge_temperature_spoils_nothing_for_later_requests(drafter, make, every_drafter):
    llm = make(every_drafter[drafter], "auto")
    for temperature in (500, 1e39):
        llm.generate([1, 2, 3] * 9, replace(GREEDY, temperature=temperature, seed=0))
    outputs = [llm.generate([1, 2, 3] * 9, replace(GREEDY, temperature=0.3, seed=0))[0] for _ in range(4)]
    assert outputs[-1].stats.accepted > 3


def test_a_path_is_added_where_it_leaves_the_tree():
    scores = np.log([1, 0.6, 0.3, 0.1])
    tree = Tree(np.array([0, 1, 2, 3]), np.array([-1, 0, 0, 1]), np.array([0, 1, 1, 2]), scores, scores)
    grown = tree.with_path([1, 4, 5], np.log([0.6, 0.4, 0.2]))
    assert grown.paths() == [[1], [1, 4], [2], [1, 4, 5], [1, 3]]
    assert grown.depths.tolist() == [0, 1, 2, 1, 3, 2]
    assert np.exp(grown.logprobs) == pytest.approx([0.6, 0.4, 0.3, 0.2, 0.1])
    assert tree.with_path([1, 3], scores[[1, 3]]) is tree


@pytest.mark.parametrize("runs_on", ["auto", "graphs"])
def test_what_one_request_taught_speeds_up_another_and_changes_no_text(runs_on, make, plain, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", runs_on)
    llm = make("lookup", "chain:depth=4")
    first, second = (llm.generate([5, 6, 7], GREEDY)[0] for _ in range(2))
    assert first.token_ids == second.token_ids == plain.generate([5, 6, 7], GREEDY)[0].token_ids
    assert second.stats.rounds < first.stats.rounds / 1.5


def test_rejected_nodes_are_recycled_too(make):
    llm = make("lookup", "ddtree:budget=6")
    engine = internals.engine(llm)
    engine.executor.keep_logits = True
    engine.add(internals.inputs(llm).generation([1, 2, 3, 1, 4, 5, 1, 6, *range(256)], GREEDY).request)
    step = [engine.step() for _ in range(3)][-1]
    [tree], [logits] = step.trees, step.logits
    node = next(node for node in range(len(tree)) if node not in step.paths[0])
    children = engine.drafter.begin([DraftRequest([int(tree.tokens[node])], None, 1)], Query(top_k=3))
    assert children.tokens[0, 0].tolist() == best_tokens(logits[node], 3).tolist()


def test_engines_do_not_share_what_they_recycle(make):
    loaded = internals.loaded(make("lookup"))
    assert loaded.engine(parse_method("chain")).drafter is not loaded.engine(parse_method("auto")).drafter


def test_the_recycled_tokens_are_bounded(monkeypatch):
    monkeypatch.setattr("draftwood.core.ngrams._MOST_CONTEXTS", 30)
    drafter = lookup.LookupDrafter()
    for token in range(100):
        request = DraftRequest([token - 2, token - 1, token], None, 1)
        drafter.observe_target(request, Tree.root_only(token), np.array([[7]]), np.zeros((1, 1)))
    known = [drafter.begin([DraftRequest([token], None, 1)], Query(1)).logprobs.item() > -np.inf for token in (5, 99)]
    assert known == [False, True]


@pytest.mark.parametrize("width", [1, 3])
def test_lookahead_saves_steps_and_changes_no_tree(width, make, plain, target):
    drafter = internals.loaded(make(target)).drafter
    text = [5, 6, 7, *plain.generate([5, 6, 7], replace(GREEDY, max_tokens=150))[0].token_ids]
    trees, steps = {}, {}

    class Foresight(NgramIndex):
        def followers(self, tokens, path):
            return dict.fromkeys(text[len(tokens) + len(path) :][:1], 0.3)

    for threshold in (np.inf, 0.05):
        state, trees[threshold], steps[threshold] = drafter.open(), [], 0
        for length in range(60, len(text), 5):
            round = Round(drafter, [DraftRequest(text[:length], state, 8, ngrams=Foresight())])
            growth = Growth(round, Query(top_k=3, lookahead_threshold=threshold), 4)
            while growth.deepen(width):
                pass
            [tree] = growth.trees(9)
            trees[threshold].append((tree.paths(), tree.logprobs))
            steps[threshold] += len(round.draft_rows)
        drafter.close(state)
    assert trees[0.05] == trees[np.inf]
    assert steps[0.05] <= steps[np.inf] * (0.6 if width == 1 else 1)
    assert drafter.cache.pool.used == 0


def test_a_rewound_index_forgets_the_old_text():
    ngrams = NgramIndex()
    assert list(ngrams.followers([1, 2, 3, 1], ())) == [2]
    ngrams.rewind(1)
    assert list(ngrams.followers([1, 5, 3, 1], ())) == [5]


def chain_passes(drafter, text, query, memory=None):
    """The rows of each pass for a chain of 5."""
    request = DraftRequest(text, drafter.open(), 8, memory=memory)
    growth = Growth(round := Round(drafter, [request]), query, 5)
    while growth.deepen(1):
        pass
    drafter.close(request.state)
    query.recycled.record_pending()
    return round.draft_rows


def test_a_drafters_own_predictions_are_its_guesses_for_the_same_client_alone(make, target):
    drafter = internals.loaded(make(target)).drafter
    query = Query(top_k=3, lookahead_threshold=1e-9, recycled=RecycledPredictions())
    first, again, other = (chain_passes(drafter, [5, 6, 7], query, memory) for memory in ("one", "one", "other"))
    assert len(again) == 1 < len(first)
    assert other == first


def test_accepted_draft_tokens_are_not_run_again(make, target):
    drafter, query = internals.loaded(make(target)).drafter, Query(top_k=3, lookahead_threshold=1)
    state, text = drafter.open(), list(range(30))  # the draft tokens run onto a second page
    growth = Growth(Round(drafter, [DraftRequest(text, state, 8)]), query, 4)
    while growth.deepen(3):
        pass
    text = [*text, *[path for path in growth.trees(12)[0].paths() if len(path) == 3][-1], 9]
    fresh = drafter.open()
    kept, expected = (drafter.begin([DraftRequest(text, each, 8)], query) for each in (state, fresh))
    assert (kept.pass_rows, expected.pass_rows) == ([1], [len(text)])
    assert kept.logprobs.tolist() == expected.logprobs.tolist()
    for each in (state, fresh):
        drafter.close(each)
    assert drafter.cache.pool.used == 0


def test_a_small_model_leaves_out_the_middle_of_a_long_text(make, target, monkeypatch):
    monkeypatch.setattr(small_lm, "_LEAST_WINDOW", 160)
    drafter = internals.loaded(make(target)).drafter
    text = np.random.default_rng(0).integers(tiny.VOCAB_SIZE, size=400).tolist()

    def draft_logprobs(tokens, state=None):
        fresh = drafter.open()
        found = drafter.begin([DraftRequest(tokens, state or fresh, 1)], Query(top_k=4)).logprobs.tolist()
        drafter.close(fresh)
        return found

    state = drafter.open()
    assert drafter.backlog(DraftRequest(text[:300], state, 1)) < 80
    assert draft_logprobs(text[:300], state) == draft_logprobs(text[:64] + text[284:300])
    assert draft_logprobs(text[:330], state) == draft_logprobs(text[:64] + text[284:330])
    forks = [drafter.fork(state, text[:length]) for length in (310, 100)]
    assert draft_logprobs(text[:390], state) == draft_logprobs(text[:64] + text[374:390])
    assert draft_logprobs([*text[:310], 1], forks[0]) == draft_logprobs([*text[:64], *text[295:310], 1])
    assert draft_logprobs([*text[:100], 1], forks[1]) == draft_logprobs([*text[:100], 1])
    for each in (state, *forks):
        drafter.close(each)
    assert drafter.cache.pool.used == 0
