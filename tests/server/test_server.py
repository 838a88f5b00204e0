"""The API, through the official client."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import schemathesis
import tiny
from hypothesis import HealthCheck, Phase, given, seed, settings
from pydantic import BaseModel
from serving import KEY, eventually, serve

from draftwood import LLM, SamplingParams
from draftwood.server.routes.chat import ChatRequest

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


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_log_probabilities_equal_those_of_generation(server, library, max_tokens):
    starts = [[5, 6, 7], [9]]
    made = library.generate(starts, SamplingParams(max_tokens=50, temperature=1, seed=2, logprobs=2, ignore_eos=True))
    prompts = [start + each.token_ids for start, each in zip(starts, made, strict=True)]
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "n": 2, "extra_body": {"prompt_logprobs": 2}}
    answer = server.complete(prompts, **options)
    assert (answer.usage.completion_tokens, {each.finish_reason for each in answer.choices}) == (
        4 * max_tokens,
        {"length"},
    )
    for choice in answer.choices:
        prompt, output = prompts[choice.index // 2], made[choice.index // 2]
        listed, generated = choice.logprobs, slice(len(prompt) - 50, len(prompt))
        assert (listed.token_logprobs[0], listed.top_logprobs[0], choice.prompt_logprobs[0]) == (None, None, None)
        assert len(listed.tokens) == len(listed.text_offset) == len(prompt) + max_tokens
        expected = [each[token] for each, token in zip(output.logprobs, output.token_ids, strict=True)]
        assert listed.token_logprobs[generated] == expected
        assert [set(each.values()) for each in listed.top_logprobs[generated]] == [
            {max(each.values()), own} for each, own in zip(output.logprobs, expected, strict=True)
        ]
        scores = choice.prompt_logprobs[generated]
        assert [{int(token): entry["logprob"] for token, entry in each.items()} for each in scores] == output.logprobs
    streamed = [each.choices[0] for each in server.complete(prompts, stream=True, **options)]
    assert sorted(streamed, key=lambda each: each.index) == answer.choices


def test_an_echo_with_its_offsets_and_the_scores_of_a_chat(server):
    [choice] = server.complete("aé!", echo=True, logprobs=0, max_tokens=1).choices
    offsets = choice.logprobs.text_offset
    assert (choice.text[:3], offsets[:2], offsets[3:]) == ("aé!", [0, 1], [2, 3])
    [choice] = server.complete("aé!", echo=True, max_tokens=0).choices
    assert (choice.text, choice.logprobs) == ("aé!", None)
    tokens = server.post("/tokenize", {"messages": HELLO})["tokens"]
    [choice] = server.complete(tokens, max_tokens=0, extra_body={"prompt_logprobs": 1}).choices
    assert (
        server.chat(HELLO, max_tokens=2, n=2, extra_body={"prompt_logprobs": 1}).prompt_logprobs
        == choice.prompt_logprobs
    )
    assert all(1 in [entry["rank"] for entry in each.values()] for each in choice.prompt_logprobs[1:])


def test_tokenize_and_detokenize(server):
    found = server.post("/tokenize", {"prompt": "a é<|end|>", "return_token_strs": True})
    assert (found["count"], found["token_strs"][-1], found["tokens"][-1]) == (5, "<|end|>", tiny.END)
    assert server.post("/detokenize", {"tokens": found["tokens"]}) == {"prompt": "a é<|end|>"}
    assert found["max_model_len"] == server.client.models.retrieve("tiny").max_model_len == 20_000
    assert server.post("/tokenize", {"prompt": "a" * 20_001})["count"] == 20_001
    assert (
        server.post("/tokenize", {"messages": HELLO})["count"] == server.chat(HELLO, max_tokens=1).usage.prompt_tokens
    )
    for path, body in (("/tokenize", {}), ("/tokenize", {"prompt": "\ud800"}), ("/detokenize", {"tokens": [999]})):
        assert server.raw(path, body)[0] == 400


@pytest.mark.parametrize(
    "extra", [{"structured_outputs": {"choice": ["yes", "no"]}}, {"guided_regex": "yes|no"}], ids=["new", "old"]
)
def test_structured_outputs_in_vllms_spellings(server, extra):
    assert server.chat(HELLO, extra_body=extra).choices[0].message.content in ("yes", "no")
    assert server.complete("Hello", extra_body=extra).choices[0].text in ("yes", "no")


@pytest.mark.parametrize("as_parts", [False, True])
def test_a_prediction_reaches_the_engine_and_changes_no_answer(server, as_parts):
    content = [{"type": "text", "text": each} for each in "ab"] if as_parts else "ab"
    body = {"messages": HELLO, "max_tokens": 20, "prediction": {"type": "content", "content": content}}
    assert ChatRequest.model_validate(body).translate().params.prediction == "ab"
    answer = server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]
    assert answer == server.chat(HELLO, max_tokens=20).choices[0].message.content


def test_unknown_fields_are_ignored_and_named_once(server):
    neutral = {"use_beam_search": False, "bad_words": [], "best_of": 1, "modalities": ["text"], "audio": None}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello", "tint": SECRET}], "mood": 1}]
    odd = {"colour": SECRET, "line\nbreak\x1b" + "x" * 999: 1, "stream_options": {"include_weather": True}}
    for _ in range(2):
        answer = server.chat(messages, max_tokens=5, extra_body=neutral | odd)
        assert answer.choices == server.chat(HELLO, max_tokens=5).choices
    log = server.log.read_text()
    for name in ("colour", "messages.mood", "messages.content.tint", "stream_options.include_weather"):
        assert log.count(f"unknown field '{name}'") == 1
    assert ("line\\nbreak\\x1b" in log, "x" * 99 in log, "bad_words" in log) == (True, False, False)


def test_a_stop_string_is_never_streamed(server):
    text = server.chat("Hello", max_tokens=60).choices[0].message.content
    stop = next(text[at : at + 2] for at in range(9, 50) if text[at : at + 2].isascii())
    assert text_of(server.chat("Hello", max_tokens=60, stop=stop, stream=True)) == text[: text.index(stop)]


def test_json_mode_takes_llama_cpps_schema(server):
    answer = server.chat(HELLO, response_format={"type": "json_object", "schema": {"const": [7]}})
    assert answer.choices[0].message.content == "[7]"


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
        ({"reasoning_effort": "utmost"}, 400, "reasoning_effort: Input should be"),
        ({"use_beam_search": True}, 400, "does not support this use of use_beam_search"),
        ({"bad_words": ["a"]}, 400, "bad_words"),
        ({"thinking": {"type": "disabled"}}, 400, "thinking"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "null"}}}, 400, "json_schema.type"),
        ({"response_format": {"type": "text", "schema": {"type": "null"}}}, 400, "only if its type is json_object"),
        ({"structured_outputs": {"choices": ["a"]}}, 400, "structured_outputs.choices"),
        ({"truncate_prompt_tokens": 5}, 400, "truncate_prompt_tokens"),
        ({"functions": [{"name": "f"}]}, 400, "functions"),
        ({"modalities": ["text", "audio"]}, 400, "modalities"),
        ({"best_of": 2}, 400, "best_of"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"continue_final_message": True, "add_generation_prompt": True}, 400, "Leave out add_generation_prompt"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, 400, "exactly one"),
        ({"structured_outputs": {"regex": "("}}, 400, "Cannot use structured_outputs"),
        ({"guided_regex": "(?=a)"}, 400, "look-ahead and look-behind, is not supported"),
        ({"structured_outputs": {"regex": "a" * 2**18}}, 400, "over the limit"),
        ({"guided_regex": "a", "response_format": FORMAT}, 400, "only one of response_format and guided_regex"),
        ({"guided_regex": "a", "ignore_eos": True}, 400, "ignore_eos"),
        ({"prompt_logprobs": 20, "n": 128, "messages": HELLO * 20, "stream": True}, 400, "Ask for fewer"),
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
        (
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
            400,
            '"param":"tools","code":"unsupported_parameter"',
        ),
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


PROMPTS = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": HELLO},
    "/v1/messages": {"messages": HELLO},
}


@pytest.mark.parametrize("path", [*PROMPTS, "/v1/models/{model}"])
def test_schemathesis_finds_no_server_error(server, path):
    schema = schemathesis.openapi.from_dict(json.loads(server.raw("/openapi.json")[1]))
    [operation] = schema[path].values()
    statuses, examples = [], 40 if "completions" in path or "models" in path else 10

    def fuzz(mode):
        @seed(0)
        @settings(
            max_examples=examples,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            if isinstance(case.body, dict):  # or most would end at the name, and the rest would fill the context
                left_out = ("model", "max_completion_tokens", "max_output_tokens")
                case.body = {key: value for key, value in case.body.items() if key not in left_out}
                if len(statuses) % 2:  # one bad field hides the others, so half of the cases keep only a few
                    kept = random.Random(len(statuses)).sample(sorted(case.body), min(3, len(case.body)))
                    case.body = {key: case.body[key] for key in kept} | PROMPTS[path]
                case.body["max_tokens"] = 3
            statuses.append(case.call(server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60).status_code)
            assert statuses[-1] < 500

        send()

    fuzz(schemathesis.GenerationMode.POSITIVE)
    if operation.method.lower() == "post":
        fuzz(schemathesis.GenerationMode.NEGATIVE)
        assert {200, 400} <= set(statuses)
