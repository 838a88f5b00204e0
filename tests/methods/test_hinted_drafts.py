"""Drafts that need no drafter: from a `prediction`, and from a grammar."""

import json
import random
from dataclasses import replace

import internals
import pytest
from fake_drafters import Oracle, RandomTrees, never

from draftwood import SamplingParams
from draftwood.core.prediction import Prediction

LETTERS = SamplingParams(max_tokens=200, temperature=2, seed=1, logit_bias=dict.fromkeys(range(64, 90), 100))
FIELDS = {f"the_field_number_{index}": {"enum": ["alpha", "beta"]} for index in range(4)}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
FORM = SamplingParams(structured_outputs={"json": SCHEMA}, temperature=1, seed=0)


@pytest.fixture(autouse=True)
def grammars_have_time(monkeypatch):
    monkeypatch.setattr("draftwood.text.grammars.grammar._BURST_SECONDS", 1e9)


def test_a_prediction_finds_its_place_after_each_kind_of_edit():
    original = random.Random(0).choices(range(50), k=300)
    answer = [*original[:60], 77, 78, *original[60:140], *original[150:220], 79, *original[221:]]
    prediction, text, missed = Prediction(original, 1), [0], 0
    for token in answer:
        missed += prediction.draft(text, 1)[0] != [token]
        text.append(token)
    assert missed <= 10
    assert prediction.draft(text, 8) == ([], [])


def test_of_equal_matches_a_prediction_takes_the_next_one():
    original = [token for row in range(10, 30) for token in (1, 2, 3, row)]
    assert Prediction(original, 0).draft([*original[:43], 99, 1, 2, 3], 1)[0] == [original[47]]


@pytest.mark.parametrize("drafter", ["lookup", "similar"])
def test_a_prediction_saves_rounds_and_changes_nothing(plain, make, every_drafter, drafter):
    [expected], llm = plain.generate("abc", LETTERS), make(every_drafter[drafter], "auto")
    text = expected.text
    edited = f"{text[:50]}new{text[50:100]}{text[110:150]}?{text[151:]}"
    without, helped, misled = (
        llm.generate("abc", replace(LETTERS, prediction=each))[0] for each in (None, edited, text[::-1])
    )
    assert without == helped == misled == expected
    assert helped.stats.rounds < min(25, without.stats.rounds / 2)
    assert misled.stats.drafted < without.stats.drafted + 2 * misled.stats.rounds  # rows are nearly free here


@pytest.mark.parametrize("method", ["auto", "chain:depth=8", "ddtree:budget=12"])
@pytest.mark.parametrize("drafter", ["lookup", "similar", "eagle3", "domino", "dflash"])
def test_forced_tokens_are_drafted_whatever_the_drafter(plain, make, every_drafter, drafter, method):
    prompts = ["abc", "another"]
    llm, expected = make(every_drafter[drafter], method), plain.generate(prompts, FORM)
    outputs = llm.generate(prompts, FORM) + llm.generate(prompts[0], FORM)
    assert outputs == expected + expected[:1]
    assert json.loads(outputs[0].text).keys() == FIELDS.keys()
    assert min(each.stats.tokens_per_round for each in outputs) > 3


@pytest.mark.parametrize("seed", range(3))
def test_a_forbidden_draft_takes_no_row(plain, make, monkeypatch, seed):
    class Unconstrained(RandomTrees):
        def build(self, round):
            round.requests = [replace(each, grammar=None) for each in round.requests]
            return super().build(round)

    params = SamplingParams(structured_outputs={"regex": "[a-c]{40}"}, temperature=1, seed=seed)
    llm, verified = make(Oracle([], never, decoy=64), Unconstrained(seed)), []
    runner = internals.engine(llm).executor.runner
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda trees, *rest: verified.extend(trees) or run(trees, *rest))
    assert llm.generate("abc", params) == plain.generate("abc", params)
    assert {token for _, tree in verified for token in tree.tokens[1:]} == {64}


def dear_rows(folder, step_seconds):
    step = {"rows": [1], "contexts": [32], "seconds": [[step_seconds]]}
    verify = {"rows": [1, 8, 64], "contexts": [32], "seconds": [[0.1, 0.16, 1.2]]}
    (table := folder / "costs.json").write_text(
        json.dumps({"version": 1, "verify": verify, "begin": step, "expand": step})
    )
    return table


def test_the_drafter_takes_over_where_a_prediction_ends(plain, make, every_drafter, tmp_path):
    [expected], table = plain.generate("abc", LETTERS), dear_rows(tmp_path, 0.01)
    llm = make(every_drafter["similar"], "auto", costs=table)
    prompt = internals.loaded(llm).tokenizer.encode("abc", 99)
    request = internals.inputs(llm).generation(prompt, replace(LETTERS, prediction=expected.text[:150])).request
    (engine := internals.engine(llm)).add(request)
    while len(request.output) < 150:
        engine.step()
    assert sum(bool(engine.step().round.draft_rows) for _ in range(6)) >= 3


def test_where_rows_are_dear_an_edit_wastes_few(plain, make, tmp_path):
    table = dear_rows(tmp_path, 1e-4)
    [expected] = plain.generate("abc", LETTERS)
    edited = "".join("?" if index % 50 == 49 else letter for index, letter in enumerate(expected.text))
    [output] = make("lookup", "auto", costs=table).generate("abc", replace(LETTERS, prediction=edited))
    assert output == expected
    assert output.stats.tokens_per_round > 4
    assert output.stats.drafted < 1.4 * output.stats.accepted
