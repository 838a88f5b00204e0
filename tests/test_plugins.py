from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from command import call

from draftwood import DraftwoodError, Method, SamplingParams
from draftwood.methods import parse_method

EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin.py"


@pytest.mark.parametrize("method", [f"{EXAMPLE}::Funnel:width=4", "auto", "cast", "dartree"])
def test_the_example_runs(plain, make, method):
    prompts, params = ["abcabd", "x"], SamplingParams(max_tokens=90, repetition_penalty=0.3, ignore_eos=True)
    outputs = make(f"{EXAMPLE}::Pairs", method).generate(prompts, params)
    assert outputs == plain.generate(prompts, params)
    assert outputs[0].stats.accepted > 10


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
