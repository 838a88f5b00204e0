"""`thinking_token_budget`, on a random model whose template opens its reasoning, and on a scripted one."""

import json
from dataclasses import replace

import pytest
import scripted_model
import tiny

from draftwood import SamplingParams

QUESTION = [{"role": "user", "content": "Why?"}]
LETTERS = dict.fromkeys(range(64, 90), 20)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("thinker"))
    tiny.write_tokenizer(folder, template=tiny.TEMPLATE + "<think>{# </think> #}")
    return folder


@pytest.mark.parametrize("runs_on", ["auto", "graphs"])
def test_the_reasoning_ends_at_its_budget_whatever_is_drafted(runs_on, thinker, similar, make, monkeypatch):
    params = SamplingParams(max_tokens=40, logit_bias=LETTERS, ignore_eos=True)
    budgets = [replace(params, thinking_token_budget=count) for count in (0, 1, 7, 20)]
    plain = make("lookup", "plain", thinker)
    [free], expected = plain.chat(QUESTION, params), plain.chat([QUESTION] * 4, budgets)
    assert [each.reasoning or "" for each in expected] == [free.reasoning[:count] for count in (0, 1, 7, 20)]
    assert [len(each.content) for each in expected] == [32, 31, 25, 12]
    monkeypatch.setenv("DRAFTWOOD_BACKEND", runs_on)
    llm = make(similar, "ddtree:budget=6,depth=3", thinker, dtype="float32")
    assert [llm.chat(QUESTION, each)[0].token_ids for each in budgets] == [each.token_ids for each in expected]


def test_a_schema_applies_after_the_reasoning_that_was_cut(thinker, make):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    for seed in range(5):  # some stop inside a character
        params = SamplingParams(structured_outputs={"json": schema}, thinking_token_budget=5, temperature=1, seed=seed)
        [output] = make("lookup", "chain", thinker).chat(QUESTION, params)
        assert (list(json.loads(output.content)), len(output.reasoning.encode()) <= 8) == (["ok"], True)


def test_a_budget_counts_from_the_models_own_tag_and_leaves_an_answer_alone(make, tmp_path):
    llm = make("lookup", "chain", scripted_model.write(tmp_path))
    short, enough = (llm.chat(QUESTION, SamplingParams(thinking_token_budget=count))[0] for count in (1, 2))
    assert (short.reasoning, enough.reasoning) == ("Let me", scripted_model.THOUGHT)
    [direct] = llm.chat(QUESTION, SamplingParams(thinking_token_budget=0), {"enable_thinking": False})
    assert enough.content == direct.text == scripted_model.ANSWER
