"""What the methods' authors' own code computes from tiny checkpoints. See data/golden/README.md."""

import json

import numpy as np
import pytest
from paths import DATA

from draftwood import LLM, Method, Query, SamplingParams
from draftwood.core.drafting import Level
from draftwood.costs.table import Costs, Curve

GOLDEN = DATA / "golden"


@pytest.fixture(scope="module")
def cases():
    cases = json.loads((GOLDEN / "cases.json").read_text())["cases"]
    assert cases
    assert all(case["rounds"] for case in cases)
    return cases


@pytest.fixture(scope="module")
def rounds(cases):
    return [
        (case["prompt"] + case["greedy"][: each["committed"] + 1], each) for case in cases for each in case["rounds"]
    ]


def load(drafter, method, costs=None):
    return LLM(GOLDEN / "target", GOLDEN / drafter, method, device="cpu", dtype="float32", costs=costs)


class TopsAlongChain(Method):
    def build(self, round):
        query, path = Query(8, candidates=0), []
        self.tops = [round.begin(query)]
        while len(path) + 1 < (round.drafter.block_depth or 4):
            path.append(self.tops[-1].tokens[0, 0, 0])
            self.tops.append(
                round.expand(Level(np.array([[path]]), np.zeros((1, 1), int), np.ones((1, 1), bool)), query)
            )
        return round.root_only()


def test_the_target(backend, cases):
    outputs = load("domino", "dominotree").generate(
        [each["prompt"] for each in cases], SamplingParams(max_tokens=24, logprobs=8)
    )
    for case, output in zip(cases, outputs, strict=True):
        assert output.token_ids == case["greedy"]
        for each in case["rounds"]:
            expected = dict(zip(each["target"]["top_ids"], each["target"]["top_logprobs"], strict=True))
            assert output.logprobs[each["committed"]] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("drafter", ["dflash", "domino", "eagle3"])
def test_drafters(backend, rounds, drafter):
    probe = TopsAlongChain()
    chains, tops = load(drafter, "chain"), load(drafter, probe)
    for tokens, golden in rounds:
        tree, expected = chains.draft(tokens), golden[drafter]
        assert tree.paths()[-1] == expected["chain"]
        assert tree.logprobs == pytest.approx(np.cumsum([row[0] for row in expected["top_logprobs"]]), abs=1e-3)
        tops.draft(tokens)
        assert [each.tokens[0, 0].tolist() for each in probe.tops] == expected["top_ids"]
        np.testing.assert_allclose([each.logprobs[0, 0] for each in probe.tops], expected["top_logprobs"], atol=1e-3)


@pytest.mark.parametrize("name", ["ddtree", "caddtree", "dominotree", "dartree_pruned", "dartree_fixed", "eagle"])
def test_trees(backend, rounds, name, tmp_path):
    for tokens, golden in rounds:
        expected, costs = golden["trees"][name], None
        settings = dict(expected["params"])
        method, _, variant = name.partition("_")
        if "draft_cost" in settings:
            seconds = np.polynomial.polynomial.polyval(np.arange(65), settings.pop("verify_cost_poly"))
            verify, costs = Curve(list(range(1, 66)), [0], [seconds.tolist()]), tmp_path / "costs.json"
            Costs(verify, Curve.constant(settings.pop("draft_cost")), Curve.constant(1)).save(costs)
        drafter = settings.pop("drafter")
        settings |= {"variant": variant} if variant else {}
        tree = load(drafter, f"{method}:{','.join(f'{key}={value}' for key, value in settings.items())}", costs).draft(
            tokens
        )
        assert dict(zip(map(tuple, tree.paths()), tree.logprobs, strict=True)) == pytest.approx(
            dict(zip(map(tuple, expected["paths"]), expected["logprobs"], strict=True)), abs=1e-3
        )
