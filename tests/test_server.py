"""The API, through the official client."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import schemathesis
import tiny
from command import call
from hypothesis import HealthCheck, given, seed, settings
from pydantic import BaseModel
from serving import KEY, eventually, serve

from draftwood import LLM, SamplingParams

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "size": {"enum": ["small", "large"]},
        "ok": {"type": "boolean"},
    },
    "required": ["name", "size", "ok"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
HELLO = [{"role": "user", "content": "Hello"}]
SECRET = "my secret prompt"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context takes many seconds to fill."""
    return tiny.write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=20_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model, similar, costs):
    with serve(tmp_path_factory.mktemp("auto"), model, "--drafter", similar, "--costs", costs) as server:
        yield server
        assert eventually(server.idle)
    assert SECRET not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def solo(tmp_path_factory, model):
    arguments = ["--method", "plain", "--prefixes", 0, "--max-batch", 1, "--max-queue", 2]
    with serve(tmp_path_factory.mktemp("plain"), model, *arguments) as server:
        yield server


@pytest.fixture(scope="module")
def library(model):
    return LLM(model, method="plain", device="cpu")


def text_of(chunks, index=0):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices if choice.index == index)


def test_sixteen_mixed_requests_each_equal_their_solo_plain_run(server, solo):
    draw = random.Random(0)
    kinds = [
        {},
        {"temperature": 1, "seed": 3},
        {"stream": True},
        {"response_format": FORMAT, "temperature": 1, "seed": 4},
        None,
    ]
    requests = [("Shared start. " * draw.choice([0, 5, 40]) + str(index), kinds[index % 5]) for index in range(16)]

    def ask(server, prompt, options):
        if options is None:
            with server.chat(prompt, stream=True, extra_body={"ignore_eos": True}) as stream:
                text = ""
                while len(text) < 20:
                    text += text_of([next(stream)])
            return text[:20]
        answer = server.chat(prompt, max_tokens=300, logprobs=True, **options)
        return text_of(answer) if "stream" in options else answer.choices[0]

    accepted = server.metric("depth_accepted_total", depth="1")
    with ThreadPoolExecutor(16) as threads:
        together = list(threads.map(lambda request: ask(server, *request), requests))
    assert together == [ask(solo, *request) for request in requests]
    for choice in together[3::5]:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert accepted < server.metric("depth_accepted_total", depth="1") < server.metric("depth_offered_total", depth="1")
    assert eventually(server.idle)


def test_every_setting_means_what_it_does_in_the_library(server, library):
    common = {
        "temperature": 0.9,
        "top_p": 0.9,
        "seed": 7,
        "presence_penalty": 0.5,
        "frequency_penalty": -0.2,
        "stop": ["zq"],
    }
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2, "min_tokens": 9}
    template = {"enable_thinking": False}
    params = SamplingParams(max_tokens=25, logit_bias={40: 3}, logprobs=3, **common, **extra)
    [expected] = library.chat(
        [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "a\nb"}], params, template
    )
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    answer = server.chat(
        [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}],
        max_completion_tokens=25,
        logit_bias={"40": 3},
        logprobs=True,
        top_logprobs=3,
        user="someone",
        extra_body=extra | {"chat_template_kwargs": template},
        **common,
    )
    [choice] = answer.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        expected.stats.prompt_tokens,
        len(expected.token_ids),
    )
    for entry, token, listed in zip(choice.logprobs.content, expected.token_ids, expected.logprobs, strict=True):
        assert entry.logprob == listed[token]
        assert [each.logprob for each in entry.top_logprobs] == sorted(listed.values(), reverse=True)[:3]
    spelled = [bytes(entry.bytes) for entry in choice.logprobs.content if not entry.token.startswith("<|")]
    assert b"".join(spelled).decode(errors="replace") == expected.text
    assert 0 < answer.speculation["accepted"] < answer.speculation["drafted"]


def test_a_stream_adds_up_to_the_whole_answer(server):
    options = {"n": 3, "temperature": 1, "seed": 1, "max_tokens": 30}
    whole = server.chat("Hi " * 30, **options)
    *chunks, last = server.chat("Hi " * 30, stream=True, stream_options={"include_usage": True}, **options)
    texts = [choice.message.content for choice in whole.choices]
    assert [text_of(chunks, index) for index in range(3)] == texts
    assert len(set(texts)) == 3
    assert texts[0] == server.chat("Hi " * 30, **options | {"n": 1}).choices[0].message.content
    assert sum(choice.finish_reason is not None for chunk in chunks for choice in chunk.choices) == 3
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.speculation["rounds"] > 0


def test_completions(server, library):
    prompts = ["one", [5, 6, 7]]
    expected = library.generate(prompts, SamplingParams(max_tokens=12, logprobs=1))
    answer = server.complete(prompts, max_tokens=12, logprobs=1, n=2)
    assert [choice.text for choice in answer.choices] == [each.text for each in expected for _ in range(2)]
    assert answer.choices[2].logprobs.token_logprobs == [max(each.values()) for each in expected[1].logprobs]
    assert answer.usage.prompt_tokens == 6
    assert (
        "".join(each.choices[0].text for each in server.complete("one", max_tokens=12, stream=True, echo=True))
        == "one" + expected[0].text
    )


def test_a_stop_string_is_never_streamed(server):
    text = server.chat("Hello", max_tokens=60).choices[0].message.content
    stop = next(text[at : at + 2] for at in range(9, 50) if text[at : at + 2].isascii())
    assert text_of(server.chat("Hello", max_tokens=60, stop=stop, stream=True)) == text[: text.index(stop)]


def test_json_mode_and_the_clients_own_parser(server):
    class Thing(BaseModel):
        ok: bool

    parsed = server.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Thing, extra_body={"min_tokens": 500}
    )
    assert isinstance(parsed.choices[0].message.parsed, Thing)
    closing = {str(token): 6 for token in (1, 92)}  # a quote and a brace, so that the object ends soon
    answer = server.chat(
        "Hello", response_format={"type": "json_object"}, logit_bias=closing, temperature=1, seed=0, max_tokens=2000
    )
    assert isinstance(json.loads(answer.choices[0].message.content), dict)


def test_a_schema_that_is_not_strict_is_followed_as_far_as_can_be(server):
    schema = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 1, "maxItems": 1}
    loose = {"type": "json_schema", "json_schema": {"name": "set", "schema": schema}}
    assert json.loads(server.chat("Hello", response_format=loose).choices[0].message.content) in ([True], [False])


def test_the_next_turn_prefills_only_its_new_tokens(server, solo):
    first = [{"role": "user", "content": f"{SECRET}. " * 20}]
    answer = server.chat(first, max_tokens=9)
    second = [*first, answer.choices[0].message, {"role": "user", "content": "And then?"}]
    again = server.chat(second, max_tokens=20, logprobs=True)
    assert again.usage.prompt_tokens_details.cached_tokens >= answer.usage.prompt_tokens - 1
    assert again.choices == solo.chat(second, max_tokens=20, logprobs=True).choices


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_the_slot_and_the_queue(solo, stream):
    aborted = solo.metric("requests_total", reason="abort")
    body = {"prompt": "go on", "ignore_eos": True, "stream": stream}
    connections = [solo.send("/v1/completions", body) for _ in range(3)]
    eventually(lambda: solo.metric("requests_waiting") == 2)
    with pytest.raises(openai.InternalServerError, match="queue is full") as refusal:
        solo.chat("one more")
    assert (refusal.value.status_code, refusal.value.response.headers["retry-after"]) == (503, "1")
    for connection in connections:
        connection.close()
    eventually(lambda: solo.metric("requests_total", reason="abort") == aborted + 3)
    assert solo.idle()


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other"}, 404, "This server has 'tiny'"),
        ({"reasoning_effort": "high"}, 400, "does not support this use of reasoning_effort"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            400,
            "messages.0.content.0.type",
        ),
        ({"messages": []}, 400, "messages: List should have at least 1"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "nicode"),
        ({"messages": [{"role": "user", "content": SECRET * 2000}]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": SECRET * 500_000}]}, 400, "context_length_exceeded"),
        ({"messages": [{}] * 10**5}, 400, "messages"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "a", "prefix": True}]}, 400, "messages.1.prefix"),
        ({"messages": [*HELLO, {"role": "user"}]}, 400, "content is required"),
        ({"logit_bias": dict.fromkeys(map(str, range(10_001)))}, 400, "limit of 10000"),
        ({"n": 129}, 400, "less than or equal to 128"),
        ({"temperature": SECRET}, 400, "temperature: Input should be a valid number"),
        ({"temperature": float("nan")}, 400, "finite"),
        ({"logit_bias": {"999": 1}}, 400, "Use ids from 0 to 258"),
        ({"stop": ["a"] * 65}, 400, "stop"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"chat_template_kwargs": {"chat_template": "{{ 7 }}"}}, 400, "Leave out chat_template"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "Qwen-style or SmolLM2"),
        ({"response_format": {"type": "json_schema"}}, 400, "Give response_format.json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}},
            400,
            "invalid_schema",
        ),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"type": "array", "uniqueItems": True}, "strict": True},
                }
            },
            400,
            "uniqueItems",
        ),
        ({"metadata": {"deep": json.loads("[" * 70 + "]" * 70)}}, 400, "nested deeper"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_names_its_cause(server, change, status, message):
    got, text = server.raw("/v1/chat/completions", {"messages": HELLO, "max_tokens": 2} | change)
    assert (got, list(json.loads(text)["error"])) == (status, ["message", "type", "param", "code"])
    assert message in text


def test_the_guard(server):
    brackets = {"prompt": '\\"' + "[{" * 100, "max_tokens": 1}
    assert server.raw("/v1/completions", brackets)[0] == 200
    assert server.raw("/v1/completions", b'{"prompt": ')[0] == 400
    assert server.raw("/v1/completions", b"[" * 10**6)[0] == 400
    assert server.raw("/v1/completions", b'{"prompt": "\xff"}')[0] == 400
    assert server.raw("/v1/completions", brackets, Content_Type="text/plain")[0] == 415
    assert server.raw("/v1/completions", b"", Content_Length=str(2**30))[0] == 413
    assert server.raw("/v1/completions", iter([b" " * 2**20] * 17))[0] == 413
    assert server.raw(f"/absent?q={SECRET.replace(' ', '+')}")[0] == 404
    for wrong in ("", "Bearer", "Bearer open", f"Basic {KEY}", "Bearer é"):
        assert [server.raw(path, Authorization=wrong)[0] for path in ("/v1/models", "/metrics", "/health")] == [
            401,
            401,
            200,
        ]
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    listening = [each.laddr.ip for each in server.family()[0].net_connections() if each.status == "LISTEN"]
    assert listening == ["127.0.0.1"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/models/{model}"])
def test_schemathesis_finds_no_server_error(server, path):
    schema = schemathesis.openapi.from_dict(json.loads(server.raw("/openapi.json")[1]))
    [operation] = schema[path].values()
    statuses = []

    def fuzz(mode):
        @seed(0)
        @settings(max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            if isinstance(case.body, dict):  # or most would end at the name, and the rest would fill the context
                case.body = {
                    key: value for key, value in case.body.items() if key not in ("model", "max_completion_tokens")
                }
                if len(statuses) % 2:  # one bad field hides the others, so half of the cases keep only a few
                    kept = random.Random(len(statuses)).sample(sorted(case.body), min(3, len(case.body)))
                    text = {"messages": HELLO} if "chat" in path else {"prompt": "Hello"}
                    case.body = {key: case.body[key] for key in kept} | text
                case.body["max_tokens"] = 3
            statuses.append(case.call(server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60).status_code)
            assert statuses[-1] < 500

        send()

    fuzz(schemathesis.GenerationMode.POSITIVE)
    if operation.method.lower() == "post":
        fuzz(schemathesis.GenerationMode.NEGATIVE)
        assert {200, 400} <= set(statuses)


def test_sigterm_drains(tmp_path, model, library):
    [expected] = library.generate("go on", SamplingParams(max_tokens=2000, ignore_eos=True))
    with serve(tmp_path, model, "--method", "plain") as server:
        stream = server.complete("go on", max_tokens=2000, stream=True, extra_body={"ignore_eos": True})
        first = next(stream)
        server.process.terminate()
        assert "".join(each.choices[0].text for each in [first, *stream]) == expected.text
        assert server.process.wait(60) == 0
        with pytest.raises(openai.APIConnectionError):
            server.chat("too late")


def test_a_port_in_use_is_named(server, model, capsys):
    status, _, err = call(capsys, "serve", model, "--port", server.port)
    assert (status, "Choose another --host or --port" in err) == (1, True)


def test_the_operators_defaults_yield_to_a_requests_own(plain, target, tmp_path):
    defaults = ["--max-tokens", 7, "--temperature", 1, "--seed", 3, "--no-thinking"]
    with serve(tmp_path, target, "--method", "plain", *defaults) as server:
        own = {"max_tokens": 9, "temperature": 0, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
        texts = [server.chat("Hello", **options).choices[0].message.content for options in ({}, own)]
        assert server.chat("Hello", extra_body={"min_tokens": 11}).usage.completion_tokens == 11
    hello = [{"role": "user", "content": "Hello"}]
    [usual] = plain.chat(hello, SamplingParams(max_tokens=7, temperature=1, seed=3), {"enable_thinking": False})
    assert texts == [usual.text, plain.chat(hello, SamplingParams(max_tokens=9))[0].text]
