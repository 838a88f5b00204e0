"""TAPS: its pool, its scorer in training and in use, and the command that makes one."""

import shlex
import shutil
from dataclasses import replace

import internals
import numpy as np
import pytest
import torch
from command import call
from safetensors.torch import load_file, save_file
from table_drafter import Table, best_first

from draftwood import DraftRequest, DraftwoodError, Round, SamplingParams
from draftwood.methods.growth import Growth, grow
from draftwood.methods.taps import Taps
from draftwood.methods.taps.scorer import Scorer, gather_pool, scorer_shapes
from draftwood.methods.taps.store import require_replaceable
from draftwood.train.checkpoint import save_tensors
from draftwood.train.taps import TrainableScorer, fit_scorer, predicted_probs
from draftwood.train.traces import collect_traces, merge

TEXT = list(range(40, 70))


class TheDraftersOwn:
    def log_reach(self, pool, depth, xp):
        return pool.scalars[:, 5].astype(float)


def test_the_papers_parameter_count():
    folded_biases = 111 + 79
    assert sum(np.prod(shape) for shape in scorer_shapes(2560, 2560).values()) + folded_biases == 176_894


@pytest.mark.parametrize("seed", range(4))
def test_with_the_drafters_scores_it_is_ddtree_within_the_pool(seed):
    taps, round = Taps(budget=12, beam=3), Round(Table(), [DraftRequest([seed], None, 99)])
    taps.loaded_scorer = TheDraftersOwn()
    pooled = set(map(tuple, grow(round, replace(taps.pool_plan(round), budget=99))[0].paths()))
    assert len(pooled) == 15
    assert list(map(tuple, taps.build(round)[0].paths())) == best_first(Table(), seed, 12, 12, False, pooled)


def test_the_pools_scalars():
    drafter, requests = Table(), [DraftRequest([3], None, 1), DraftRequest([4], None, 99)]
    round = Round(drafter, requests)
    plan = Taps(top_k=4, beam=3, pool=8).pool_plan(round)
    beam = Growth(round, plan.query, plan=plan)
    beam.run()
    pool = gather_pool(beam, 0, round.depth())
    assert pool.depths.tolist() == [0, 0, 1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3]
    node, parent = 9, pool.parents[9]
    above, row = drafter.logprobs(4, [], False), drafter.logprobs(4, [0], False)
    best, edge = np.sort(row)[:-5:-1], row[pool.tokens[node]]
    path = above[pool.tokens[parent]] + edge
    expected = [edge, -np.exp(best) @ best, best[0] - best[1], np.exp(best).sum(), 2 / 5, path, path / 2]
    assert pool.scalars[node] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("drafter", ["dflash", "eagle3", "similar", "lookup"])
def test_training_and_drafting_score_alike(make, backend, every_drafter, drafter):
    loaded = internals.loaded(make(every_drafter[drafter]))
    target = loaded.target
    traces = collect_traces(loaded, [TEXT * 2, [*range(256), 7]], 6, 12, 1.0, np.inf, lambda: None)
    pool = merge(traces).pool
    trained = TrainableScorer(
        traces, lambda ids: target.backend.to_host(target.backend.lookup(target.embedding, ids)), 0
    )
    with torch.no_grad():
        drafters_own = np.exp(pool.scalars[pool.roots :, 0])
        assert predicted_probs(pool, trained.logits(pool)).numpy() == pytest.approx(drafters_own, abs=1e-4)
        for parameter in trained.parameters.values():
            parameter += 0.2 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
        probs = predicted_probs(pool, trained.logits(pool)).numpy()
        reach = Scorer(
            {name: each.numpy() for name, each in trained.tensors().items()}, target.backend, target.embedding
        ).log_reach(pool, pool.depths.max())
    above = pool.parents[pool.roots :]
    assert np.exp(reach[pool.roots :] - reach[above]) == pytest.approx(probs, abs=1e-4)
    assert np.bincount(above, probs).max() < 1  # the "other" logit has the rest


def test_labels_are_the_targets_probabilities(plain, make, similar):
    trace = collect_traces(internals.loaded(make(similar)), [TEXT], 5, 12, 1.0, np.inf, lambda: None)[0]
    pool = trace.pool
    assert pool.depths.max() > 1
    for node in (1, len(pool.tokens) - 1):
        path, above = [], node
        while above:
            above = pool.parents[above]
            path.insert(0, int(pool.tokens[above]))
        [output] = plain.generate(TEXT + path, SamplingParams(max_tokens=1, logprobs=259))
        assert np.log(trace.probs[node]) == pytest.approx(output.logprobs[0][pool.tokens[node]], abs=1e-4)


def test_the_error_gives_a_command_that_cures_it(make, plain, similar, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_CACHE", str(tmp_path))
    with pytest.raises(DraftwoodError, match="taps needs a scorer") as error:
        make(similar, "taps")
    command = shlex.split(str(error.value).split("`")[1])[1:]
    status, out, err = call(capsys, *command, "--max-tokens", 12, "--nodes", 6, "--device", "cpu")
    assert status == 0, err
    params = SamplingParams(max_tokens=60, temperature=1, seed=0, ignore_eos=True)
    [output] = make(similar, "taps:budget=12").generate("Hello", params)
    assert [output] == plain.generate("Hello", params)
    assert output.stats.tokens_per_round > 1.5

    folder = shutil.copytree(similar, tmp_path / "shared drafter")
    shutil.copy(out.strip(), folder / "taps.safetensors")
    assert make(folder, "taps").draft(TEXT).paths() == make(similar, "taps").draft(TEXT).paths()


def test_a_scorer_learns_what_the_drafter_does_not_know(make, networks):
    loaded = internals.loaded(make(networks["dflash"]))
    traces = collect_traces(loaded, [TEXT[:count] for count in range(5, 13)], 4, 12, 1.0, np.inf, lambda: None)
    # A target that follows the drafter at the first depth and never below it.
    traces = [replace(each, probs=np.exp(each.pool.scalars[:, 0]) * (each.pool.depths < 2)) for each in traces]
    fit = fit_scorer(
        traces, lambda ids: loaded.target.backend.lookup(loaded.target.embedding, ids), 0, np.inf, lambda: None
    )
    assert fit.loss < 0.2 * fit.drafter_loss


def test_a_wrong_scorer_is_named(make, similar, scorers, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(scorers["similar"].read_bytes()[:900])
    save_file(load_file(scorers["similar"]), tmp_path / "new.safetensors", {"version": "2"})
    wrong = {
        tmp_path: "there is none at",
        tmp_path / "cut.safetensors": "Cannot use the scorer",
        tmp_path / "new.safetensors": "its version is 2",
        scorers["lookup"]: "made for another model or drafter",
    }
    for path, message in wrong.items():
        with pytest.raises(DraftwoodError, match=message):
            make(similar, f"taps:scorer={path}")


def test_training_overwrites_a_scorer_and_nothing_else(target, target_copy, scorers, capsys):
    state = target_copy / "state.safetensors"
    save_tensors(state, {"moments": torch.zeros(1)}, {})
    for path in (target_copy / "model.safetensors", state):
        before = path.read_bytes()
        status, _, err = call(capsys, "train", "taps", target, "--out", path)
        assert (status, "is not a scorer" in err, path.read_bytes()) == (1, True, before)
    for path in (scorers["similar"], scorers["lookup"]):
        require_replaceable(path)
