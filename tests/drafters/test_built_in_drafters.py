"""Qwen3.5's MTP head and Gemma 4's assistant."""

import shutil
from functools import partial

import built_in
import internals
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from draftwood import LLM, DraftwoodError, DraftwoodWarning, SamplingParams
from draftwood.drafters.base import DraftRequest
from draftwood.drafters.mtp import Shortlist
from draftwood.methods import METHODS
from draftwood.methods.taps.scorer import scorer_shapes
from draftwood.methods.taps.store import save_scorer

TEXT = list(range(5, 250, 6))
PARAMS = SamplingParams(max_tokens=10, ignore_eos=True, temperature=1, seed=0)


@pytest.fixture(scope="module", params=["qwen3.5", "qwen3.5 moe", "gemma4", "gemma4 moe"])
def pair(request, tmp_path_factory):
    """A target, its drafter, and transformers' log-probabilities for the children of a path."""
    target = tiny.write_model(tmp_path_factory.mktemp("target"), **tiny.KINDS[request.param])
    if request.param.startswith("qwen"):
        return target, "mtp", partial(built_in.mtp_logprobs, target, built_in.add_mtp_head(target))
    drafter = built_in.write_assistant(tmp_path_factory.mktemp("assistant"), request.param, request.param == "gemma4")
    return target, drafter, partial(built_in.assistant_logprobs, target, drafter)


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    built_in.add_mtp_head(folder := tiny.write_model(tmp_path_factory.mktemp("mtp"), **tiny.KINDS["qwen3.5"]))
    return folder


def assert_drafted_as_transformers_does(tree, text, logprobs):
    known = {(): 0.0} | dict(zip(map(tuple, tree.paths()), tree.logprobs, strict=True))
    assert max(map(len, known)) > 1
    for parent in {path[:-1] for path in known if path}:
        expected = logprobs(text, parent)
        children = {path[-1]: score - known[parent] for path, score in known.items() if path and path[:-1] == parent}
        assert int(expected.argmax()) in children
        np.testing.assert_allclose(list(children.values()), expected[list(children)], atol=2e-3)


def test_a_tree_has_the_probabilities_that_transformers_gives(pair, make, backend):
    target, drafter, logprobs = pair
    llm = make(drafter, "eagle:total_token=8,depth=3,top_k=2", target, dtype="float32")
    assert_drafted_as_transformers_does(llm.draft(TEXT), TEXT, logprobs)


@pytest.mark.parametrize("kind", ["qwen3-next", "glm4 moe", "glm4 moe lite", "deepseek v3", "nemotron-h moe", "qwen4"])
def test_other_families_mtp_heads(kind, make, tmp_path):
    dense = {"indexer_budget": 64} if kind == "qwen4" else {}  # our head attends densely
    head = built_in.add_mtp_head(tiny.write_model(tmp_path, **tiny.KINDS[kind] | dense))
    llm = make("auto", "eagle:total_token=8,depth=3,top_k=2", tmp_path, dtype="float32")
    assert_drafted_as_transformers_does(llm.draft(TEXT), TEXT, partial(built_in.mtp_logprobs, tmp_path, head))


def test_later_rounds_in_a_batch_draft_as_a_fresh_start_would(pair, make, monkeypatch):
    llm, built = make(pair[1], "eagle:total_token=8,depth=3,top_k=2", pair[0], dtype="float32"), []
    engine = internals.engine(llm)
    engine.reuse_prefixes(4)
    draft = engine.executor.draft

    def recording(round, method):
        trees = draft(round, method)
        built.extend(
            (list(each.tokens), tree) for each, tree in zip(round.requests, trees, strict=True) if each.max_depth > 3
        )
        return trees

    with monkeypatch.context() as patch:
        patch.setattr(engine.executor, "draft", recording)
        llm.generate([TEXT, [7], [*TEXT, 1]], PARAMS)
    assert len(built) > 6
    for text, tree in built:
        fresh = llm.draft(text)
        assert (tree.paths(), tree.logprobs) == (fresh.paths(), fresh.logprobs)


def test_every_method_runs_and_changes_nothing(pair, make, tmp_path):
    target, drafter, _ = pair
    shapes = scorer_shapes(60, 60 if drafter == "mtp" else 36)
    save_scorer(tmp_path / "s.safetensors", {key: torch.full(shape, 0.01) for key, shape in shapes.items()}, {})
    prompts = [TEXT, [7]]
    expected = make("lookup", "plain", target).generate(prompts, PARAMS)
    for method in METHODS.keys() - {"plain"}:
        outputs = make(
            drafter, f"taps:scorer={tmp_path}/s.safetensors" if method == "taps" else method, target
        ).generate(prompts, PARAMS)
        assert outputs == expected
        assert method == "auto" or outputs[0].stats.drafted


def test_their_costs_can_be_measured(pair, monkeypatch):
    internals.profile_briefly(monkeypatch)
    costs = internals.load(pair[0], pair[1]).costs()
    assert costs.begin(1) > 0 < costs.expand(8)


def test_auto_finds_the_head_by_its_tensors(with_mtp, costs, tmp_path):
    assert internals.loaded(LLM(with_mtp, device="cpu", costs=costs)).drafter.name == "mtp"
    fine_tune = tiny.write_model(tmp_path, mtp_num_hidden_layers=1, **tiny.KINDS["qwen3.5"])
    assert internals.loaded(LLM(fine_tune, device="cpu", costs=costs)).drafter.name == "lookup"
    with pytest.raises(DraftwoodError, match="has no MTP head"):
        LLM(fine_tune, "mtp", device="cpu", costs=costs)


def test_an_incomplete_head_is_named(with_mtp, costs, tmp_path):
    file = shutil.copytree(with_mtp, tmp_path / "model") / "model.safetensors"
    save_file({name: each for name, each in load_file(file).items() if name != "mtp.norm.weight"}, file)
    with pytest.warns(DraftwoodWarning, match=r"MTP head.*mtp\.norm\.weight is missing"):
        assert internals.loaded(LLM(file.parent, device="cpu", costs=costs)).drafter.name == "lookup"


def test_a_shortlist_ranks_its_tokens_as_the_whole_head_does(with_mtp, monkeypatch):
    hidden, request = np.random.default_rng(0).standard_normal((1, 60), np.float32), DraftRequest([3, 170], None, 1)

    def ranked():
        rank = internals.load(with_mtp, "mtp").drafter.ranker([request])
        return rank(hidden, np.ones((1, 1), bool), 259).tokens[0].tolist()

    whole, listed = ranked(), {*range(64), *range(160, 192), *range(256, 259)}
    monkeypatch.setattr("draftwood.drafters.mtp.SHORTLIST_TOKENS", 128)
    assert ranked() == [token for token in whole if token in listed]
    assert len(whole) == 259


def test_a_shortlist_tells_nothing_of_another_clients_text(with_mtp, monkeypatch):
    monkeypatch.setattr("draftwood.drafters.mtp.SHORTLIST_TOKENS", 128)
    drafter = internals.load(with_mtp, "mtp").drafter
    hidden = np.random.default_rng(0).standard_normal((2, 60), np.float32)
    mine, theirs = DraftRequest([3], None, 1, memory="mine"), DraftRequest([170], None, 1, memory="theirs")
    alone = [
        drafter.ranker([each])(hidden[[row]], np.ones((1, 1), bool), 99).tokens[0].tolist()
        for row, each in enumerate((mine, theirs))
    ]
    drafter.observe_target(theirs, None, np.array([[170]]), np.zeros((1, 1)))
    assert drafter.ranker([mine, theirs])(hidden, np.ones((2, 1), bool), 99).tokens.tolist() == alone
    assert [170 in each for each in alone] == [False, True]


def test_a_shortlist_follows_the_targets_predictions():
    shortlist = Shortlist(32 * 100, 32 * 8)
    assert shortlist.blocks([]).tolist() == [0, 1, 2, 3, 4, 5, 98, 99]
    for block in (50, 60, 70):
        shortlist.add(np.array([[32 * block, 5]]))
    assert shortlist.blocks([]).tolist() == [0, 1, 2, 3, 60, 70, 98, 99]
    assert shortlist.blocks([[32 * 40]]).tolist() == [0, 1, 2, 3, 40, 70, 98, 99]


def test_an_assistant_is_refused_for_another_model(target, make, tmp_path):
    assistant = built_in.write_assistant(tmp_path / "assistant", "gemma4", ordered=False)
    with pytest.raises(DraftwoodError, match="only for a Gemma 4"):
        make(assistant, model=target)
    with pytest.raises(DraftwoodError, match="another size of Gemma 4"):
        make(assistant, model=tiny.write_model(tmp_path / "other", **tiny.KINDS["gemma4 moe"]))
    with pytest.raises(DraftwoodError, match="is a drafter"):
        make("lookup", model=assistant)
