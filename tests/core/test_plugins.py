import math
import re
import textwrap
from dataclasses import dataclass, replace

import internals
import numpy as np
import pytest
import tapes
from command import call
from paths import ROOT
from table_drafter import Table

from draftwood import (
    DraftRequest,
    DraftwoodError,
    Frontier,
    Method,
    Plan,
    Query,
    Round,
    Rule,
    SamplingParams,
    Selection,
)
from draftwood.methods import parse_method

EXAMPLE = ROOT / "examples" / "plugin.py"
MANUAL_EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("method", [f"{EXAMPLE}::Funnel:width=4", "auto", "cast", "dartree"])
def test_the_example_runs(plain, make, method):
    prompts, params = ["abcabd", "x"], SamplingParams(max_tokens=90, repetition_penalty=0.3, ignore_eos=True)
    outputs = make(f"{EXAMPLE}::Pairs", method).generate(prompts, params)
    assert outputs == plain.generate(prompts, params)
    assert outputs[0].stats.accepted > 10


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Method(), "must define `plan` or `build`"),
        (type("Empty", (Method,), {"plan": lambda *_: Plan(Query(2), [2, 0], 3)})(), "at least 1"),
    ],
)
def test_a_method_with_no_usable_plan_is_refused(make, similar, method, message):
    with pytest.raises(DraftwoodError, match=message):
        make(similar, method).generate("a", SamplingParams(max_tokens=9))


def test_the_example_in_a_benchmark(target, similar, capsys):
    arguments = ["--drafter", similar, "--method", f"{EXAMPLE}::Funnel", "--limit", 1, "--max-tokens", 9]
    status, out, _ = call(capsys, "bench", target, *arguments, "--device", "cpu")
    assert (status, "Funnel" in out) == (0, True)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("absent.py::Mine", "Cannot load 'absent.py'"),
        ("absent_module::Mine", "No module named"),
        (f"{EXAMPLE}::Pairs", "Choose from: Funnel"),
        (f"{EXAMPLE}::Funnel:width=wide", "must be a whole number"),
        ("fake_drafters::RandomTrees", "Cannot make RandomTrees"),
    ],
)
def test_a_bad_plugin_is_named(spec, message):
    with pytest.raises(DraftwoodError, match=message):
        parse_method(spec)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tree: [replace(tree, tokens=(tree.tokens + 1) % 256)], "first node is not"),
        (lambda tree: [replace(tree, tokens=tree.tokens * [1, 1, 0] - [0, 0, 1])], "token id outside"),
        (lambda tree: [replace(tree, parents=np.array([-1, 2, 0]))], "before its parent"),
        (lambda tree: [replace(tree, parents=tree.parents[:2])], "of one length"),
        (lambda tree: [tree, tree], "2 trees for 1 requests"),
    ],
)
def test_a_bad_tree_is_refused(make, similar, spoil, message):
    class Spoiled(Method):
        def build(self, round):
            return spoil(parse_method("chain:depth=2").build(round)[0])

    with pytest.raises(DraftwoodError, match=message):
        make(similar, Spoiled()).generate("a", SamplingParams(max_tokens=9))


def test_the_manual_shows_the_example_files():
    plan, _, build = MANUAL_EXAMPLES
    assert (ROOT / "examples" / "plan.py").read_text().endswith(plan)
    assert len(plan.splitlines()) <= 25
    assert textwrap.indent(build, "    ") in EXAMPLE.read_text()


@dataclass(frozen=True)
class NearTheBest(Rule):
    """It uses only what docs/extending.md shows."""

    margin: float

    def frontier(self, beam):
        scores = beam.levels[-1].scores
        return Frontier((scores > beam.xp.max(scores) - self.margin).sum(1))

    def select(self, beam, candidates):
        scores = candidates.scores - beam.inputs.depth_price * candidates.depths
        return Selection(candidates._replace(scores=scores), beam.inputs.roots)


class OwnRule(Method):
    def plan(self, round):
        lengths = np.array([len(request.tokens) for request in round.requests])
        inputs = {"depth_price": np.array([0.1 * (lengths[0] % 4)])}
        sizes = {"roots": 3 + lengths % 5}  # the graph executor has an input of this name too
        rule = NearTheBest(margin=1.0)
        return Plan(Query(top_k=3), [4, 5, 4], 9, rule=rule, inputs=inputs, by_request=sizes)


@pytest.mark.parametrize("drafter", ["similar", "domino"])
@pytest.mark.parametrize("method", ["own rule", "manual"])
def test_a_plugins_rule_builds_the_same_trees_on_the_host_and_in_graphs(
    plain, make, every_drafter, monkeypatch, tmp_path, drafter, method
):
    (tmp_path / "rule.py").write_text(MANUAL_EXAMPLES[1])
    method = OwnRule() if method == "own rule" else f"{tmp_path}/rule.py::Confident:min_prob=0.01"
    prompts, params = [[5, 6, 7], list(range(30, 50)), [200]], SamplingParams(max_tokens=12, ignore_eos=True)
    internals.limit_caches(monkeypatch, target=64, drafter=64)  # a recorded graph copies what it writes to
    trees = {}
    for backend in ("auto", "graphs"):
        monkeypatch.setenv("DRAFTWOOD_BACKEND", backend)
        llm = make(every_drafter[drafter], method, dtype="float32")
        if backend == "graphs":  # replay what was captured, as a GPU does
            internals.loaded(llm).target.backend.graphs.record = tapes.record
        engine = internals.engine(llm)
        requests = [internals.inputs(llm).generation(prompt, params).request for prompt in prompts]
        for request in requests:
            engine.add(request)
        engine.step()  # the prefill
        trees[backend] = []
        while engine.busy:
            with tapes.HostReads() as reads:
                step = engine.step().checked()
            assert reads.count == (backend == "graphs")
            trees[backend] += [dict(zip(map(tuple, each.paths()), each.scores[1:], strict=True)) for each in step.trees]
        assert [each.output for each in requests] == [each.token_ids for each in plain.generate(prompts, params)]
    assert len({len(tree) for tree in trees["auto"]}) > 2  # the rule sized them
    for found, expected in zip(trees["graphs"], trees["auto"], strict=True):
        assert found == pytest.approx(expected, abs=2e-3)


def test_a_rules_decisions_are_followed():
    """The drafter gives the tokens 0, 1 and 2 these probabilities at each depth."""
    drafter = Table(3, 3, rows=[[0.6, 0.3, 0.1], [0.7, 0.2, 0.1], [0.5, 0.3, 0.2]])

    class Narrow(Method):
        def plan(self, round):
            inputs = {"depth_price": np.array([0.0]), "roots": np.array([6])}
            return Plan(Query(top_k=3), [3, 3], 9, rule=NearTheBest(margin=math.log(1.5)), inputs=inputs)

    [tree] = Narrow().build(Round(drafter, [DraftRequest([0], None, 9)]))
    assert tree.paths() == [[0], [0, 0], [1], [0, 1], [2], [0, 2]]  # [1, 0] is likelier, but [1] was not expanded
