"""Reasoning, tools and structured output on each conversation route, through the official clients."""

import json
from contextlib import closing

import anthropic
import openai
import pytest
import scripted_model
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from scripted_model import ANSWER, BEFORE_CALLS, CITIES, THOUGHT, TOOL_THOUGHT
from serving import KEY, eventually, serve

ORIGIN = "http://localhost:3000"
QUESTION = [{"role": "user", "content": "Weather"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather.", "parameters": PARAMETERS}
CHAT_TOOL, RESPONSES_TOOL = {"type": "function", "function": FUNCTION}, {"type": "function", **FUNCTION}
MESSAGES_TOOL = {"name": "weather", "description": "The weather.", "input_schema": PARAMETERS}
ENDLESS = {"messages": [*QUESTION, {"role": "assistant", "content": "~"}], "continue_final_message": True}
ENDLESS_BODIES = {
    "/v1/messages": ENDLESS,
    "/v1/responses": {"input": ENDLESS["messages"], "continue_final_message": True},
}


class Verdict(BaseModel):
    sunny: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("scripted"), context=2**17)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    origins = ["--allow-origin", f"{ORIGIN}/", "--allow-origin", "https://example.test"]
    with serve(tmp_path_factory.mktemp("apis"), model, "--method", "chain", *origins) as server:
        yield server
        assert eventually(server.idle)
    assert "Traceback" not in server.log.read_text()


def respond(server, given=QUESTION, **options):
    return server.client.responses.create(model="tiny", input=given, **options)


def message(server, messages=QUESTION, **options):
    return server.anthropic.messages.create(model="tiny", messages=messages, **{"max_tokens": 99} | options)


def events_of(text):
    """Each event's name must be its type."""
    named = [[line.partition(": ")[2] for line in event.split("\n")] for event in text.strip().split("\n\n")]
    events = [json.loads(data) for _, data in named]
    assert [name for name, _ in named] == [event["type"] for event in events]
    return events


def without_ids(items):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True, warnings=False) for item in items]


def prompt_length(server, messages, **options):
    return server.post("/tokenize", {"messages": messages} | options)["count"]


def history(call_ids):
    """The conversation of the tests of tools, as chat completions have it."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for call_id, city in zip(call_ids, CITIES, strict=True)
    ]
    return [
        {"role": "system", "content": "Be brief"},
        *QUESTION,
        {"role": "assistant", "content": BEFORE_CALLS, "reasoning_content": TOOL_THOUGHT, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call_id, "content": "sun"} for call_id in call_ids),
    ]


def test_chat_splits_the_reasoning_only_when_asked(server):
    assert server.chat(QUESTION).choices[0].message.to_dict() == {
        "role": "assistant",
        "content": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}",
    }
    whole = server.chat(QUESTION, reasoning_effort="high").choices[0].message
    with server.client.chat.completions.stream(model="tiny", messages=QUESTION, reasoning_effort="low") as stream:
        streamed = stream.get_final_completion().choices[0].message
    for each in (whole, streamed):
        assert (each.reasoning, each.reasoning_content, each.content) == (THOUGHT, THOUGHT, ANSWER)
    lengths = {
        prompt_length(server, [*QUESTION, whole.to_dict() | {key: None}]) for key in ("reasoning", "reasoning_content")
    }
    assert len(lengths) == 1
    assert lengths.pop() > prompt_length(server, [*QUESTION, {"role": "assistant", "content": ANSWER}])
    direct = server.chat(QUESTION, reasoning_effort="none").choices[0].message
    assert direct.to_dict() == {"role": "assistant", "content": ANSWER}


def test_chat_continues_a_final_message(server):
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    for extra in ({}, {"add_generation_prompt": False}):
        answer = server.chat(begun, extra_body={"continue_final_message": True} | extra)
        assert "It is" + answer.choices[0].message.content == ANSWER
    assert prompt_length(server, QUESTION, add_generation_prompt=False) == len("user\nWeather") + 2


def test_special_tokens_are_kept_on_request(server):
    assert server.complete("#").choices[0].text == ANSWER
    assert server.complete("#", extra_body={"skip_special_tokens": False}).choices[0].text == "<|pad|>" + ANSWER


def test_a_response_whole_and_streamed(server):
    whole = respond(server, "Weather", metadata={"a": "b"})
    Response.model_validate(whole.to_dict())
    reasoning, _ = whole.output
    assert (reasoning.content[0].text, whole.output_text, whole.status) == (THOUGHT, ANSWER, "completed")
    usage = whole.usage
    assert (usage.input_tokens, usage.output_tokens) == (prompt_length(server, QUESTION), 8)
    assert (usage.output_tokens_details.reasoning_tokens > 0, whole.metadata) == (True, {"a": "b"})
    with server.client.responses.stream(model="tiny", input=QUESTION) as stream:
        assert [each.snapshot for each in stream if each.type == "response.output_text.delta"][-1] == ANSWER
        assert without_ids(stream.get_final_response().output) == without_ids(whole.output)
    assert [each.type for each in respond(server, reasoning={"effort": "none"}).output] == ["message"]
    cut = respond(server, max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [each.status for each in cut.output] == ["completed", "incomplete"]


def test_the_events_of_a_response_have_the_clients_types(server):
    events = events_of(server.raw("/v1/responses", {"input": "Weather", "tools": [RESPONSES_TOOL], "stream": True})[1])
    adapter = TypeAdapter(ResponseStreamEvent)
    assert [adapter.validate_python(each).sequence_number for each in events] == list(range(len(events)))
    kinds = [each["type"].removeprefix("response.") for each in events]

    def item(kind, part=True):
        inner = [f"{kind}.delta", f"{kind}.done"]
        return [
            "output_item.added",
            *["content_part.added"] * part,
            *inner,
            *["content_part.done"] * part,
            "output_item.done",
        ]

    assert [kind for kind, previous in zip(kinds, [None, *kinds], strict=False) if kind != previous] == [
        "created",
        "in_progress",
        *item("reasoning_text"),
        *item("output_text"),
        *item("function_call_arguments", part=False) * 2,
        "completed",
    ]
    assert [each["item"] for each in events if each["type"].endswith("item.done")] == events[-1]["response"]["output"]


def test_a_response_calls_tools_and_reads_their_results(server):
    options = {"tools": [RESPONSES_TOOL], "instructions": "Be brief"}
    first = respond(server, **options)
    calls = first.output[2:]
    assert [(each.name, json.loads(each.arguments)) for each in calls] == [("weather", {"city": c}) for c in CITIES]
    with server.client.responses.stream(model="tiny", input=QUESTION, **options) as stream:
        assert without_ids(stream.get_final_response().output) == without_ids(first.output)
    outputs = ["sun", [{"type": "input_text", "text": "sun"}]]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, outputs, strict=True)
    ]
    second = respond(server, [*QUESTION, *first.output, *results], **options)
    same = prompt_length(server, history([each.call_id for each in calls]), tools=[CHAT_TOOL])
    assert (second.output_text, second.usage.input_tokens) == (ANSWER, same)
    assert second.usage.input_tokens_details.cached_tokens > 0
    assert len(respond(server, parallel_tool_calls=False, **options).output) == 3
    forced = respond(server, tool_choice={"type": "function", "name": "weather"}, max_output_tokens=99, **options)
    assert [each.name for each in forced.output if each.type == "function_call"] == ["weather"]


def test_a_schema_binds_what_follows_the_reasoning(server):
    response = server.client.responses.parse(model="tiny", input=QUESTION, text_format=Verdict)
    assert (response.output[0].content[0].text, type(response.output_parsed)) == (THOUGHT, Verdict)
    parsed = server.anthropic.messages.parse(model="tiny", messages=QUESTION, max_tokens=99, output_format=Verdict)
    assert (parsed.content[0].thinking, parsed.parsed_output) == (THOUGHT, response.output_parsed)
    older = {"output_format": {"type": "json_schema", "schema": Verdict.model_json_schema()}}
    assert Verdict.model_validate_json(message(server, extra_body=older).content[1].text) == parsed.parsed_output


def test_a_message_whole_and_streamed(server):
    whole = message(server, thinking={"type": "adaptive"})
    anthropic.types.Message.model_validate(whole.to_dict())
    assert (whole.content[0].thinking, whole.content[1].text, whole.stop_reason) == (THOUGHT, ANSWER, "end_turn")
    with server.anthropic.messages.stream(model="tiny", messages=QUESTION, max_tokens=99) as stream:
        assert "".join(stream.text_stream) == ANSWER
        streamed = stream.get_final_message()
    assert without_ids(streamed.content) == without_ids(whole.content)
    counted = server.anthropic.messages.count_tokens(model="tiny", messages=QUESTION).input_tokens
    for usage in (whole.usage, streamed.usage):
        assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == (counted, 8)


@pytest.mark.parametrize(
    ("options", "text", "reason", "stop"),
    [
        ({}, ANSWER, "end_turn", None),
        ({"stop_sequences": ["never", "n O", "y in Os"]}, "It is sunn", "stop_sequence", "y in Os"),
        ({"stop_sequences": ["never"]}, ANSWER, "end_turn", None),
        ({"max_tokens": 2}, "It is sunny", "max_tokens", None),
        ({"max_tokens": 0}, "", "max_tokens", None),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]}, " sunny in Oslo.", "end_turn", None),
    ],
)
def test_how_a_message_starts_and_stops(server, options, text, reason, stop):
    answer = message(server, thinking={"type": "disabled"}, **options)
    assert ("".join(each.text for each in answer.content), answer.stop_reason, answer.stop_sequence) == (
        text,
        reason,
        stop,
    )


def test_a_message_calls_tools_and_reads_their_results(server):
    options = {"tools": [MESSAGES_TOOL], "system": [{"type": "text", "text": "Be brief"}]}
    first = message(server, **options)
    calls = first.content[2:]
    assert ([each.input for each in calls], first.stop_reason) == ([{"city": city} for city in CITIES], "tool_use")
    with server.anthropic.messages.stream(model="tiny", messages=QUESTION, max_tokens=99, **options) as stream:
        assert without_ids(stream.get_final_message().content) == without_ids(first.content)
    adapter = TypeAdapter(anthropic.types.RawMessageStreamEvent)
    for event in events_of(server.raw("/v1/messages", {"messages": QUESTION, "stream": True} | options)[1]):
        adapter.validate_python(event)
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "sun"} for each in calls]
    replayed = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert message(server, replayed, **options).content[1].text == ANSWER
    counted = server.anthropic.messages.count_tokens(model="tiny", messages=replayed, **options)
    assert counted.input_tokens == prompt_length(server, history([each.id for each in calls]), tools=[CHAT_TOOL])
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        forced = message(server, tool_choice=choice, **options)
        assert [each.name for each in forced.content if each.type == "tool_use"] == ["weather"]
    assert message(server, tool_choice={"type": "none"}, **options).stop_reason == "end_turn"


IMAGE = [{"role": "user", "content": [{"type": "input_image"}]}]
BAD_SCHEMA = {"type": "json_schema", "schema": {"type": "nonsense"}}


@pytest.mark.parametrize(
    ("change", "param", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"conversation": {"id": "c"}}, "conversation", "stores no responses"),
        ({"background": True}, "background", "stores no responses"),
        ({"tools": [{"type": "funtion"}]}, "tools.0.type", "not 'funtion'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "not 'file_search'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0.type", "not 'item_reference'"),
        ({"input": IMAGE}, "input.0.message.content.0.type", "not 'input_image'"),
        ({"input": ""}, "input", "empty"),
        ({"input": "a" * 2**17}, "input", "context_length_exceeded"),
        ({"text": {"format": BAD_SCHEMA}}, "text.format", "Cannot use text.format"),
        ({"include": ["message.output_text.logprobs"]}, "include", "unsupported_parameter"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_response_that_cannot_be_given_is_refused_by_name(server, change, param, named):
    status, text = server.raw("/v1/responses", {"input": "Hi"} | change)
    assert (status, json.loads(text)["error"]["param"], named in text) == (400, param, True)


@pytest.mark.parametrize(
    ("change", "headers", "kind", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web"}]}, {}, "invalid_request_error", "web_search_2025"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "invalid_request_error", "not 'image'"),
        ({"output_config": {"format": BAD_SCHEMA}}, {}, "invalid_request_error", "output_config.format"),
        ({"tool_choice": {"type": "tool"}}, {}, "invalid_request_error", "needs a name"),
        ({"mcp_servers": [{}]}, {}, "invalid_request_error", "mcp_servers"),
        ({"model": "other"}, {}, "not_found_error", "'tiny'"),
        ({}, {"X-Api-Key": KEY[:-1], "Authorization": "Bearer"}, "authentication_error", "x-api-key"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_of_messages_have_anthropics_shape(server, change, headers, kind, named):
    with pytest.raises(anthropic.APIStatusError) as raised:
        message(server, extra_body=change, extra_headers=headers)
    error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
    assert (error.type, named in error.message) == (kind, True)


def test_the_key_may_come_as_x_api_key(server):
    assert server.raw("/v1/messages", {"messages": QUESTION}, Authorization="", X_Api_Key=KEY)[0] == 200


@pytest.mark.parametrize("path", ENDLESS_BODIES)
def test_a_disconnect_cancels_the_request(server, path):
    aborted = server.metric("requests_total", reason="abort")
    with closing(server.send(path, ENDLESS_BODIES[path] | {"stream": True})) as connection:
        assert connection.getresponse().readline().startswith(b"event: ")
    eventually(lambda: server.metric("requests_total", reason="abort") == aborted + 1)


def test_only_the_named_origins_may_call(server):
    def allowed(method, origin, body=None, **headers):
        with closing(server.send("/v1/messages", body, method, Origin=origin, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.getheader("access-control-allow-origin")

    preflight = {
        "Authorization": "",
        "Access_Control_Request_Method": "POST",
        "Access_Control_Request_Headers": "x-api-key",
    }
    assert allowed("OPTIONS", ORIGIN, **preflight) == (200, ORIGIN)
    assert allowed("OPTIONS", "http://localhost:3001", **preflight) == (400, None)
    assert allowed("POST", ORIGIN, {"messages": QUESTION, "stream": True}) == (200, ORIGIN)
    assert allowed("POST", "http://localhost:3001", {"messages": QUESTION, "stream": True}) == (200, None)
    assert allowed("POST", "https://example.test", {}) == (400, "https://example.test")
    assert allowed("POST", ORIGIN, {}, Authorization="") == (401, ORIGIN)


def test_the_operators_reasoning_flags_and_streams_that_outlast_the_drain(tmp_path, model):
    flags = ["--split-reasoning", "--no-thinking", "--drain-seconds", 0, "--allow-origin", ORIGIN]
    with serve(tmp_path, model, "--method", "plain", *flags) as server:
        assert [each.type for each in message(server).content] == ["text"]
        assert message(server, thinking={"type": "enabled", "budget_tokens": 9}).content[0].thinking == THOUGHT
        assert message(server, thinking={"type": "enabled", "budget_tokens": 1}).content[0].thinking == "Let me"
        for extra in ({"reasoning_effort": "low"}, {"chat_template_kwargs": {"enable_thinking": True}}):
            assert server.chat(QUESTION, extra_body=extra).choices[0].message.reasoning == THOUGHT

        finished = server.metric("time_to_first_token_seconds_count")
        of_openai = respond(server, stream=True, extra_body=ENDLESS_BODIES["/v1/responses"])
        of_anthropic = message(server, ENDLESS["messages"], max_tokens=2**17, stream=True)
        raw = server.send("/v1/responses", ENDLESS_BODIES["/v1/responses"] | {"stream": True})
        whole = server.send("/v1/messages", ENDLESS, Origin=ORIGIN)
        eventually(lambda: server.metric("time_to_first_token_seconds_count") == finished + 4)
        server.process.terminate()
        events = events_of(raw.getresponse().read().decode())
        assert [each["type"] for each in events[-2:]] == ["error", "response.failed"]
        assert TypeAdapter(ResponseStreamEvent).validate_python(events[-1]).sequence_number == len(events) - 1
        response = whole.getresponse()
        assert (response.status, json.load(response)["type"]) == (503, "error")
        assert response.getheader("access-control-allow-origin") == ORIGIN
        for stream, error in ((of_openai, openai.APIError), (of_anthropic, anthropic.APIStatusError)):
            with pytest.raises(error, match="server stopped"):
                list(stream)
