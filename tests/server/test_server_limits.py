"""Heavy requests, lagging readers, awkward schemas and stopping."""

import asyncio
import json
import signal
import socket
from contextlib import ExitStack, aclosing, asynccontextmanager, closing, suppress

import internals
import pytest
import tiny
import uvicorn
from serving import eventually, serve

from draftwood import DraftwoodError, SamplingParams
from draftwood.loading.options import LoadOptions
from draftwood.server import limits
from draftwood.server.access import Guard
from draftwood.server.connections import WatchedConnection, watch_requests
from draftwood.server.errors import ApiError
from draftwood.server.parsing import IgnoredNames, parse_body
from draftwood.server.requests import RequestDefaults
from draftwood.server.routes.completions import CompletionRequest
from draftwood.server.routes.responses import ResponsesRequest
from draftwood.server.service import LocalService, ServerConfig
from draftwood.server.wire import CancellableResponse

ENDLESS = {"prompt": "a", "ignore_eos": True}


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"prompt": [1] * 2**22}, "values"), ({"metadata": {"a": [[]] * 2**19}}, "objects, lists and keys")],
    ids=["ids", "lists"],
)
def test_values_are_counted_before_they_are_parsed(monkeypatch, extra, message):
    assert parse_body(CompletionRequest, json.dumps({"prompt": '\\",[' * 2**21}).encode()).prompt
    data = json.dumps({"prompt": "a"} | extra).encode()
    monkeypatch.setattr(json, "loads", pytest.fail)
    with pytest.raises(ApiError) as error:
        parse_body(CompletionRequest, data)
    assert message in error.value.message


@pytest.fixture(params=[0, 4], ids=["no prefixes", "prefixes"])
def service(request, target, similar):
    options, defaults = LoadOptions(similar, "cpu"), RequestDefaults(SamplingParams(), {})
    with closing(
        LocalService(ServerConfig(str(target), "tiny", "chain", options, 4, 4, request.param, defaults))
    ) as made:
        yield made


def test_a_lagging_reader_pauses_its_request_and_loses_nothing(service, plain, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_TOKENS", 8)

    async def gauges():
        samples = [sample for family in await service.metrics() for sample in family.samples]
        return [
            each.value for each in samples if each.name in ("draftwood_requests_running", "draftwood_requests_total")
        ]

    async def read_late():
        async with aclosing(service.answer(CompletionRequest(**ENDLESS, stream=True))) as answer:
            chunks = [*await anext(answer), *await anext(answer)]
            while await gauges() == [1]:
                await asyncio.sleep(0.01)
            assert await gauges() == [0]  # it has neither a place nor an end
            return chunks + [chunk async for some in answer for chunk in some]

    text = "".join(chunk["choices"][0]["text"] for chunk in asyncio.run(read_late()))
    assert text == plain.generate("a", SamplingParams(ignore_eos=True))[0].text


def test_a_whole_answers_log_probabilities_are_bounded(service, monkeypatch):
    monkeypatch.setattr(limits, "WHOLE_LOGPROBS", 50)
    assert asyncio.run(anext(service.answer(CompletionRequest(**ENDLESS, max_tokens=99))))
    with pytest.raises(ApiError) as error:
        asyncio.run(anext(service.answer(CompletionRequest(**ENDLESS, max_tokens=99, logprobs=0))))
    assert "Stream it" in error.value.message


def test_the_log_names_only_so_many_unknown_fields(caplog):
    IgnoredNames("%a").note(map(str, range(2 * limits.UNKNOWN_FIELDS)))
    assert (len(caplog.messages), "No more" in caplog.messages[-1]) == (limits.UNKNOWN_FIELDS, True)


@pytest.mark.parametrize(
    ("path", "kinds"), [("/v1/responses", ["first", "error", "response.failed"]), ("/v1/messages", ["first", "error"])]
)
def test_an_error_in_mid_stream_ends_it_in_the_apis_own_way(path, kinds):
    sent = []

    async def answer():
        yield [{"type": "first"}]
        raise ApiError(503, "The replica was lost.")

    async def send(message):
        sent.append(message.get("body", b""))

    asyncio.run(CancellableResponse(answer(), stream=True)({"type": "http", "path": path}, asyncio.Event().wait, send))
    events = [json.loads(line[6:]) for line in b"".join(sent).splitlines() if line.startswith(b"data: ")]
    assert ([each["type"] for each in events], events[1]["error"]["message"]) == (kinds, "The replica was lost.")


def test_large_bodies_are_bounded_together(monkeypatch):
    monkeypatch.setattr(limits, "HELD_BODY_BYTES", 3 * limits.SMALL_BODY_BYTES)
    scope, statuses = {"type": "http", "headers": [(b"content-type", b"application/json")]}, []

    async def app(*_):
        await asyncio.sleep(0.01)
        statuses.append(200)

    async def post(guard, size):
        async def send(message):
            statuses.extend(filter(None, [message.get("status")]))

        await guard(scope, lambda: asyncio.sleep(0, {"type": "http.request", "body": bytes(size)}), send)

    async def main():
        guard, large = Guard(app), 2 * limits.SMALL_BODY_BYTES
        await asyncio.gather(post(guard, large), post(guard, large), post(guard, 9))
        await post(guard, large)

    asyncio.run(main())
    assert statuses == [503, 200, 200, 200]


GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


@asynccontextmanager
async def watching(app):
    """Serves `app` on loopback, and yields a function that opens a connection to it."""
    config = uvicorn.Config(watch_requests(app), http=WatchedConnection, lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as clients:
        serving = asyncio.create_task(server.serve([listener]))
        yield lambda: clients.enter_context(socket.create_connection(listener.getsockname(), timeout=30))
        server.should_exit = True
        await serving
    assert not server.server_state.tasks


async def until_open(count):
    while len(WatchedConnection.by_ends) != count:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("sent", [GET, b"GET / HT"], ids=["never reads", "never asks"])
def test_a_stalled_connection_is_dropped(monkeypatch, sent):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.3)

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(2**25), "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass

    async def main():
        async with watching(app) as connect:
            connect().sendall(sent)
            await until_open(1)
            await until_open(0)

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_slow_answer_keeps_its_connection_and_one_over_the_limit_is_dropped(monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(limits, "CONNECTIONS", 1)

    async def app(scope, receive, send):
        await asyncio.sleep(3 * limits.STALL_SECONDS)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    def status_line(client):
        with suppress(ConnectionError):
            client.sendall(GET)
            return client.recv(12)
        return b""

    async def main():
        async with watching(app) as connect:
            return await asyncio.gather(*(asyncio.to_thread(status_line, connect()) for _ in range(2)))

    assert sorted(asyncio.run(asyncio.wait_for(main(), 60))) == [b"", b"HTTP/1.1 204"]


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT] * 2], ids=["time runs out", "Ctrl-C twice"])
def test_requests_that_outlast_the_drain_get_errors_in_the_apis_shape(tmp_path, signals):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=2**17)
    with serve(tmp_path, model, "--method", "plain", "--drain-seconds", 1 if len(signals) == 1 else 600) as server:
        whole, streamed = (server.send("/v1/completions", ENDLESS | {"stream": each}) for each in (False, True))
        eventually(lambda: server.metric("requests_running") == 2)
        for each in signals:
            server.process.send_signal(each)
            eventually(lambda: "Stopping" in server.log.read_text())
        *_, error, done = streamed.getresponse().read().decode().strip().split("\n\n")
        assert (json.loads(error.removeprefix("data: "))["error"]["code"], done) == ("stopping", "data: [DONE]")
        response = whole.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (503, "stopping")
        assert server.process.wait(60) == (0 if len(signals) == 1 else 130)
    assert "Traceback" not in server.log.read_text()


def constrained(llm, schema, bias=(), strict=True):
    params = SamplingParams(max_tokens=200, logit_bias=dict(bias))
    grammar = internals.vocabulary(llm).compile(schema, strict)
    return internals.run(llm, [internals.inputs(llm).generation([1], params, 0, grammar)])[0].text


def test_a_model_that_loves_whitespace_cannot_pad(plain):
    blanks = dict.fromkeys(internals.loaded(plain).tokenizer.encode(" \n\t\r", 9), 100)
    pair = {"type": "array", "prefixItems": [{"const": 1}, {"const": 2}], "minItems": 2, "items": False}
    schema = {"type": "object", "properties": {"a": pair}, "required": ["a"], "additionalProperties": False}
    assert constrained(plain, schema, blanks) == '{"a": [1, 2]}'


@pytest.mark.parametrize(
    ("keyword", "field"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True, "maxItems": 0}),
        ("pattern", {"anyOf": [{"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$", "maxLength": 2}]}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_passed_over_or_named(plain, keyword, field):
    schema = {
        "type": "object",
        "properties": {"pattern": field},
        "required": ["pattern"],
        "additionalProperties": False,
    }
    assert list(json.loads(constrained(plain, schema, strict=False))) == ["pattern"]
    with pytest.raises(DraftwoodError, match=f"'{keyword}' of the field 'pattern'"):
        constrained(plain, schema)


def test_too_many_optional_properties_are_refused_at_once(plain):
    def schema(count):
        inner = {"type": "object", "properties": {f"p{index}": {"type": "null"} for index in range(count)}}
        return {"type": "object", "properties": {"big": inner}, "required": ["big"]}

    assert constrained(plain, schema(490)).startswith('{"big":')
    with pytest.raises(DraftwoodError, match=r"optional properties .* 'big'"):
        internals.vocabulary(plain).compile(schema(491))


def test_left_recursion_is_named_only_if_it_has_no_way_out(plain):
    loop = {"$ref": "#/$defs/loop"}
    field = {"type": "object", "properties": {"a": loop}, "required": ["a"], "additionalProperties": False}
    for schema in (loop, field):  # the first fails as it is compiled, and the second when the answer gets there
        with pytest.raises(DraftwoodError, match=r"left recursion: a \$ref"):
            constrained(plain, schema | {"$defs": {"loop": loop}})
    assert json.loads(constrained(plain, field | {"$defs": {"loop": {"anyOf": [loop, {"const": 1}]}}})) == {"a": 1}


@pytest.mark.parametrize("keyword", ["properties", "oneOf", "const", "required", "pattern", "json_schema"])
def test_a_keyword_beside_the_schema_is_refused_and_openais_own_fields_are_not(keyword):
    def parse(fields):
        completion = {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": fields}}
        response = {"input": "a", "text": {"format": {"type": "json_schema", **fields}}}
        for model, body in ((CompletionRequest, completion), (ResponsesRequest, response)):
            try:
                yield parse_body(model, json.dumps(body).encode()).translate().structure.spec
            except ApiError as error:
                yield error.param

    valid = {"name": "a", "description": "b", "strict": True, "schema": {"type": "null"}}
    assert list(parse(valid)) == [{"json": {"type": "null"}}] * 2
    assert list(parse(valid | {keyword: {}})) == [f"response_format.json_schema.{keyword}", f"text.format.{keyword}"]
