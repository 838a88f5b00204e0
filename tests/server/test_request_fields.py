"""A field that changes the answer on another server is honoured or refused by name, on every route."""

import json
import logging
from typing import get_type_hints

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from draftwood.server.errors import ApiError
from draftwood.server.parsing import IgnoredNames, parse_body
from draftwood.server.routes.chat import ChatRequest
from draftwood.server.routes.completions import CompletionRequest
from draftwood.server.routes.messages import MessagesRequest
from draftwood.server.routes.responses import ResponsesRequest

HELLO = {"role": "user", "content": "Hello"}
BODIES = {
    ChatRequest: {"messages": [HELLO]},
    CompletionRequest: {"prompt": "Hello"},
    ResponsesRequest: {"input": [HELLO]},
    MessagesRequest: {"messages": [HELLO]},
}
every_route = pytest.mark.parametrize("route", BODIES)
SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
# What a client made for llama.cpp sends when its user has changed nothing.
DEFAULTS = {
    "mirostat": 0,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
    "typical_p": 1.0,
    "top_n_sigma": -1,
    "min_keep": 0,
    "dry_multiplier": 0.0,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_penalty_last_n": -1,
    "xtc_probability": 0,
    "xtc_threshold": 0.1,
    "dynatemp_range": 0,
    "dynatemp_exponent": 1,
    "samplers": SAMPLERS,
    "n_predict": -1,
    "max_tokens": -1,
    "n_probs": 0,
    "n_keep": 0,
    "repeat_last_n": 64,
    "logit_bias": [],
    "grammar": "",
    "json_schema": {},
    "cache_prompt": True,
    "timings_per_token": True,
    "adaptive_target": -1,
}
ACTIVE = {
    "mirostat": 2,
    "dry_multiplier": 0.8,
    "typical_p": 0.9,
    "xtc_probability": 0.5,
    "top_n_sigma": 1,
    "min_keep": 5,
    "dynatemp_range": 0.5,
    "adaptive_target": 0,
    "samplers": ["min_p", "top_k"],
    "lora": [{"id": 0, "scale": 0}],
    "n_indent": 4,
    "t_max_predict_ms": 100,
    "grammar_lazy": True,
    "reasoning_budget_tokens": 0,
    "repetition_detection": {"max_pattern_size": 3},
    "vllm_xargs": {"a": 1},
    "logprob_token_ids": [1],
}


def translated(route, **fields):
    return parse_body(route, json.dumps(BODIES[route] | fields).encode()).translate()


def refusal(route, **fields):
    with pytest.raises(ApiError) as caught:
        translated(route, **fields)
    assert caught.value.status == 400 and caught.value.param in caught.value.message
    return caught.value


@every_route
def test_a_sampler_that_we_lack_is_refused_unless_it_is_off(route):
    for name, value in ACTIVE.items():
        assert refusal(route, **{name: value}).param == name
    for neutral in (DEFAULTS, {"xtc_probability": 0.5, "xtc_threshold": 1}, {"samplers": "edskypmxt"}):
        assert translated(route, **neutral) == translated(route, repeat_last_n=neutral.get("repeat_last_n"))


@every_route
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 7}, {"max_tokens": 7}),
        ({"n_predict": -1, "max_tokens": 7}, {"max_tokens": 7}),
        ({"repeat_penalty": 1.3}, {"repetition_penalty": 1.3, "repeat_last_n": 64}),
        ({"repeat_penalty": 1.3, "repeat_last_n": -1}, {"repetition_penalty": 1.3}),
        (
            {"repeat_penalty": 1.3, "repeat_last_n": 0},
            {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
        ),
        ({"logit_bias": [[5, 2.0]]}, {"logit_bias": {"5": 2.0}}),
    ],
)
def test_llama_cpps_spellings_are_honoured(route, theirs, ours):
    assert translated(route, **theirs).params == translated(route, **ours).params != translated(route).params


@every_route
def test_llama_cpps_grammars_and_seed_are_honoured(route):
    assert translated(route, grammar='root ::= "a"').structure.spec == {"grammar": 'root ::= "a"'}
    assert translated(route, json_schema={"type": "integer"}).structure.spec == {"json": {"type": "integer"}}
    assert translated(route, json_schema={}).structure.spec == {"json": {"type": "object"}}
    assert translated(route, seed=-1).params.seed != translated(route, seed=-1).params.seed


@every_route
def test_what_cannot_be_honoured_together_is_refused(route):
    assert refusal(route, repeat_penalty=1.1, repetition_penalty=1.2).param == "repeat_penalty"
    assert refusal(route, n_predict=1, max_tokens=2).param == "n_predict"
    assert refusal(route, grammar='root ::= "a"', json_schema={"type": "integer"}).param == "json_schema"


@every_route
def test_choices_and_log_probabilities_are_given_where_the_route_has_them(route):
    if route in (ChatRequest, CompletionRequest):
        params = translated(route, n_probs=3, n_cmpl=2).params
        assert (params.logprobs, params.n) == (3, 2)
    else:
        assert [refusal(route, **{name: 2}).param for name in ("n_probs", "n_cmpl")] == ["n_probs", "n_cmpl"]


@every_route
def test_every_field_of_the_official_clients_is_known(route, caplog, monkeypatch):
    monkeypatch.setattr(
        "draftwood.server.parsing._unknown_fields", IgnoredNames("Ignoring the unknown field %a in requests.")
    )  # it names each field only once
    own = {
        ChatRequest: chat_create_params.CompletionCreateParamsBase,
        CompletionRequest: completion_create_params.CompletionCreateParamsBase,
        ResponsesRequest: ResponseCreateParamsBase,
        MessagesRequest: MessageCreateParamsBase,
    }[route]
    headers = {"betas", "user_profile_id", "workspace_id"}
    known = {*route.model_fields, *route.refused, *route.harmless, *headers}
    assert get_type_hints(own).keys() - known == set()
    with caplog.at_level(logging.WARNING):
        translated(route, **DEFAULTS, cache_salt="salt", user="Ann", safety_identifier="1")
    assert not caplog.records


FUNCTION = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CompletionRequest, {"stop_sequences": ["."]}, "stop_sequences"),
        (CompletionRequest, {"messages": [HELLO]}, "messages"),
        (MessagesRequest, {"parallel_tool_calls": False}, "parallel_tool_calls"),
        (ChatRequest, {"tools": [FUNCTION | {"strict": True}]}, "tools.0.strict"),
        (MessagesRequest, {"messages": [HELLO | {"tool_calls": [FUNCTION]}]}, "messages.0.tool_calls"),
        (MessagesRequest, {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        (ResponsesRequest, {"reasoning": {"context": "all_turns"}}, "reasoning.context"),
    ],
)
def test_a_field_of_another_route_or_level_is_refused(route, fields, param):
    assert refusal(route, **fields).param == param


def test_a_tools_examples_reach_its_description():
    given = {"name": "f", "description": "Adds.", "input_schema": {}, "input_examples": [{"x": 12}]}
    [made] = translated(MessagesRequest, tools=[given]).source.tools
    assert made["function"]["description"] == 'Adds.\nexamples: [{"x": 12}]'


@pytest.mark.parametrize(
    ("route", "fields", "limit"),
    [
        (ChatRequest, {"stop": ["a"] * 65}, "64"),
        (ChatRequest, {"stop": "a" * 1025}, "1024"),
        (ChatRequest, {"stop": ["a" * 1025]}, "1024"),
        (ChatRequest, {"messages": [HELLO | {"content": [{"type": "text", "text": ""}] * 10_001}]}, "10000"),
        (ChatRequest, {"prediction": {"content": [{"type": "text", "text": ""}] * 10_001}}, "10000"),
        (CompletionRequest, {"prompt": ["a"] * 129}, "128"),
        (CompletionRequest, {"prompt": [[1]] * 129}, "128"),
        (ResponsesRequest, {"input": [HELLO] * 10_001}, "10000"),
        (MessagesRequest, {"system": [{"type": "text", "text": ""}] * 10_001}, "10000"),
    ],
)
def test_an_error_states_the_limit_inside_a_union(route, fields, limit):
    assert f"at most {limit}" in refusal(route, **fields).message


def test_a_long_prompt_of_ids_is_not_taken_for_too_many_prompts():
    assert refusal(CompletionRequest, prompt=[1] * 200 + [0.5]).param == "prompt.200"
