"""What can be proved of each method, on drafters whose whole distribution a test can list."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
from table_drafter import Table, best_first

from draftwood import DraftRequest, DraftwoodError, Round
from draftwood.core.array_ops import HOST
from draftwood.costs.table import Costs, Curve
from draftwood.methods import parse_method
from draftwood.methods.caddtree import convex_fit
from draftwood.methods.cast import select

SEEDS = pytest.mark.parametrize("seed", range(8))


def priced(verify, draft=2.0, level=0.0):
    rows = np.arange(1, 400)
    return Costs(
        Curve(rows.tolist(), [0], [verify(rows - 1.0).tolist()]),
        Curve.constant(draft),
        Curve([1, 2], [0], [[level, 1.1 * level]]),
    )


def trees(method, roots, drafter=None, costs=None):
    return parse_method(method).build(
        Round(drafter or Table(), [DraftRequest([root], None, 99) for root in roots], costs)
    )


def paths(method, root, drafter=None, costs=None):
    return [tuple(path) for path in trees(method, [root], drafter, costs)[0].paths()]


EXAMPLE = Table(3, 2, rows=[[0.6, 0.3, 0.1], [0.7, 0.2, 0.1]])


def test_the_worked_example():
    [tree] = trees("ddtree:budget=6", [0], EXAMPLE)
    assert tree.paths() == [[0], [0, 0], [1], [1, 0], [0, 1], [2]]
    assert np.exp(tree.logprobs) == pytest.approx([0.6, 0.42, 0.3, 0.21, 0.12, 0.1])
    assert paths("caddtree", 0, EXAMPLE, priced(lambda nodes: 8 + nodes)) == [(0,), (0, 0), (1,), (1, 0)]


@SEEDS
def test_ddtree_is_the_brute_force_optimum(seed):
    drafter = Table(vocabulary=2 + seed % 2, depth=3 - seed % 2)
    every = [
        path for depth in range(drafter.block_depth) for path in product(range(drafter.vocabulary), repeat=depth + 1)
    ]
    probability = {
        path: np.exp(sum(drafter.logprobs(seed, path[:i], False)[path[i]] for i in range(len(path)))) for path in every
    }
    for budget in (1, 3, 5):
        closed = (nodes for nodes in combinations(every, budget) if all(len(n) == 1 or n[:-1] in nodes for n in nodes))
        assert set(paths(f"ddtree:budget={budget}", seed, drafter)) == set(
            max(closed, key=lambda nodes: sum(map(probability.get, nodes)))
        )


@SEEDS
def test_ddtree_grows_by_prefixes_with_falling_gains(seed):
    [tree] = trees("ddtree:budget=70", [seed])
    assert list(map(tuple, tree.paths())) == best_first(Table(), seed, 70, 12, corrected=False)
    assert all(
        paths(f"ddtree:budget={budget}", seed) == list(map(tuple, tree.paths()[:budget])) for budget in (1, 7, 30)
    )
    assert (np.diff(tree.logprobs) <= 0).all()
    assert np.exp(tree.logprobs).sum() <= 5


@SEEDS
def test_dominotree_is_the_heap_and_reduces_to_its_baselines(seed):
    assert paths("dominotree:budget=20,top_k=3", seed) == best_first(Table(), seed, 20, 3, corrected=True)
    assert paths("dominotree:top_k=16", seed, Table(correction=0)) == paths("ddtree", seed)
    assert paths("dominotree:budget=5,top_k=1", seed) == paths("chain", seed)
    assert paths("chain:corrected=false", seed) == paths("chain", seed, Table(correction=0))


@SEEDS
def test_dartree_is_best_first_on_its_supertree_and_reduces_to_dominotree(seed):
    supertree = paths("dartree:budget=99,width=4", seed)
    assert np.bincount(list(map(len, supertree))).tolist() == [0, 4, 4, 4, 4, 4]
    assert paths("dartree:budget=9,width=4,depth_bonus=-0.7", seed) == best_first(
        Table(), seed, 9, 12, True, supertree, -0.7
    )
    assert paths("dartree:budget=10,width=10,depth_bonus=0", seed) == paths("dominotree:budget=10,top_k=10", seed)
    assert paths("dartree:width=1", seed) == paths("chain", seed)


@pytest.mark.parametrize(("budget", "widths"), [(13, [3, 3, 3, 2, 2]), (3, [1, 1, 1])])
def test_the_fixed_dartree_spreads_its_budget(budget, widths):
    assert np.bincount(list(map(len, paths(f"dartree:variant=fixed,budget={budget}", 0)))).tolist() == [0, *widths]


@SEEDS
def test_eagle_reranks_every_child_of_its_beam(seed):
    drafter, beam, seen = Table(depth=9), [(0.0, ())], []
    for _ in range(4):
        rows = [(score, path, drafter.logprobs(seed, path, True)) for score, path in beam]
        level = sorted(
            ((score + row[t], (*path, t)) for score, path, row in rows for t in np.argsort(-row)[:3].tolist()),
            reverse=True,
        )
        beam, seen = level[:3], seen + level
    assert paths("eagle:total_token=15,depth=3,top_k=3", seed, drafter) == [
        path for _, path in sorted(seen, reverse=True)[:14]
    ]
    assert paths("eagle:top_k=1,depth=4", seed) == paths("chain", seed)


@SEEDS
@pytest.mark.parametrize("batch", [1, 3])
def test_caddtrees_stop_is_the_best_of_a_full_scan(seed, batch):
    def verify(nodes):
        return 8 + 0.02 * seed * nodes + 0.004 * nodes**2

    roots = range(seed, seed + batch)
    ranked = trees("ddtree:budget=120", roots)
    probs = np.sort(np.exp([tree.logprobs for tree in ranked]), axis=None)[::-1]
    throughput = np.cumsum([batch, *probs]) / (2 + verify(np.arange(len(probs) + 1) + batch - 1))
    chosen = trees("caddtree:max_budget=120", roots, costs=priced(verify))
    assert sum(len(tree) - 1 for tree in chosen) == throughput.argmax() > 0
    assert all(ours.paths() == whole.paths()[: len(ours) - 1] for ours, whole in zip(chosen, ranked, strict=True))


@SEEDS
def test_caddtree_follows_its_costs(seed):
    def size(verify, draft):
        return len(paths("caddtree:max_budget=50", seed, costs=priced(verify, draft)))

    assert size(lambda nodes: 8 + 0 * nodes, 2) == 50
    assert size(lambda nodes: 1 + 9 * nodes, 0) == 0
    assert (
        size(lambda nodes: 8 + nodes / 4, 2)
        == size(lambda nodes: 8e-3 + nodes / 4e3, 2e-3)
        < size(lambda nodes: 8 + nodes / 4, 40)
    )


def test_the_convex_fit():
    rows = [1, 2, 4, 8, 16]
    convex, bumpy = convex_fit(Curve(rows, [0, 9], [[5, 5, 6, 9, 20], [6, 4, 9, 9, 20]])).seconds
    assert convex == pytest.approx([5, 5, 6, 9, 20])
    slopes = np.diff(bumpy) / np.diff(rows)
    assert (np.diff([0, *slopes]) > -1e-9).all()
    assert sum(bumpy) == pytest.approx(48)
    assert convex_fit(Curve([1, 2, 3], [0], [[3, 2, 1]])).seconds[0] == pytest.approx([2, 2, 2])


@SEEDS
def test_casts_select(seed):
    random = np.random.default_rng(seed)
    probs, cost = np.sort(random.random(12))[::-1], (random.random(12) + 0.01).cumsum()
    utility = probs.cumsum()
    for top_k in range(1, 13):  # Theorem 4.1
        assert select(HOST, utility, 0.3 * np.arange(1, 13) + 2, probs[top_k - 1] / 0.3 - 1e-9) == top_k
    counts = [select(HOST, utility, cost, threshold).item() for threshold in np.linspace(0, 4, 20)]
    for count, threshold in zip(counts, np.linspace(0, 4, 20), strict=True):
        valid = [
            j for j in range(12) if all(utility[j] - utility[i] >= threshold * (cost[j] - cost[i]) for i in range(j))
        ]
        assert count == valid[-1] + 1
    assert counts == sorted(counts, reverse=True)
    assert counts[0] == 12


@SEEDS
def test_cast_reduces_to_eagle_and_to_caddtrees_size(seed):
    costs, drafter = priced(lambda nodes: 8 + 0.1 * nodes + 0.01 * nodes**2, level=0.3), Table(correction=0)
    free = "cast:breadth_threshold=0,depth_threshold=0"
    assert paths(f"{free},rerank_threshold=0", seed, costs=costs) == paths("eagle", seed)
    [best] = trees("caddtree", [seed], drafter, costs)
    throughput = np.exp(best.path_logprobs).sum() / (2 + costs.verify(len(best)))
    assert len(paths(f"{free},rerank_threshold={8 * throughput},top_k=12", seed, drafter, costs)) == len(best) - 1


def test_cast_prunes_depth_and_size_under_load():
    costs = priced(lambda nodes: 8 + np.maximum(0, nodes - 60) / 4, level=0.1)
    alone, crowd = (trees("cast", range(batch), costs=costs) for batch in (1, 16))
    assert len(alone[0]) == 60 > 5 * len(crowd[0])
    assert len({len(tree) for tree in crowd}) == 1
    assert max(map(len, paths("cast", 0, costs=replace(costs, expand=Curve.constant(8))))) == 1


@pytest.mark.parametrize("method", ["chain", "eagle", "ddtree", "dominotree", "dartree", "dartree:variant=fixed"])
def test_a_batch_gets_each_requests_own_tree(method):
    requests = [DraftRequest([root], None, depth) for root, depth in enumerate([99, 0, 2, 99])]
    together = parse_method(method).build(Round(Table(), requests))
    alone = [parse_method(method).build(Round(Table(), [request]))[0] for request in requests]
    assert [tree.paths() for tree in together] == [tree.paths() for tree in alone]
    assert [int(tree.depths.max()) for tree in together[1:3]] == [0, 2]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("dartree:depth_bonus=0.1", "from -100 to 0"),
        ("dartree:variant=wide", "pruned, fixed"),
        ("ddtree:budget=99999", "to 4096"),
    ],
)
def test_settings_out_of_range(spec, message):
    with pytest.raises(DraftwoodError, match=message):
        parse_method(spec)
