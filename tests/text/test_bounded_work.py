"""Heavy grammars, templates, prompts and answers are refused or kept cheap, and end with their client."""

import asyncio
import json
import subprocess
import sys
from contextlib import aclosing, closing, suppress
from itertools import islice

import psutil
import pytest
import tiny
import tiny_tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment
from serving import eventually
from tokenizers import Tokenizer, normalizers

from draftwood import DraftwoodError, SamplingParams
from draftwood.loading.options import LoadOptions
from draftwood.server.errors import ApiError
from draftwood.server.requests import RequestDefaults
from draftwood.server.routes.chat import ChatRequest
from draftwood.server.routes.completions import CompletionRequest
from draftwood.server.routes.messages import CountTokensRequest
from draftwood.server.routes.tokenizer import DetokenizeRequest, TokenizeRequest
from draftwood.server.service import LocalService, ServerConfig
from draftwood.server.wire import CancellableResponse
from draftwood.text.tokenizer import FastTokenizer

HI = [{"role": "user", "content": "Hi"}]
CHAIN = "root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(8500)) + 'r8500 ::= "b"'
REPEATS = "((a{1000}){1000}){1000}"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    model = tiny.write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=2**17)
    options, defaults = LoadOptions("lookup", "cpu"), RequestDefaults(SamplingParams(), {})
    with closing(LocalService(ServerConfig(str(model), "tiny", "plain", options, 32, 128, 0, defaults))) as made:
        yield made


async def first_of(service, body):
    async with aclosing(service.answer(body)) as answer:
        return (await anext(answer))[0]


def refusal(service, body):
    with pytest.raises(ApiError) as error:
        asyncio.run(first_of(service, body))
    assert error.value.status == 400
    return error.value.message


def constrained(**structure):
    return CompletionRequest(prompt="a", max_tokens=1, structured_outputs=structure)


def tokenizer(template="", backend=None):
    backend = backend or tiny_tokenizers.tokenizer("digit groups")
    return FastTokenizer("tiny", None, Tokenizer.from_str(backend.to_str()), False, None, template, {})


@pytest.mark.parametrize(
    "structure",
    [
        {"regex": REPEATS},
        {"regex": f"[xy]{REPEATS}"},
        {"json": {"type": "string", "pattern": f"^{REPEATS}$"}},
        {"grammar": f"start: <|start|> /{REPEATS}/ <[258]>"},
        {"grammar": CHAIN},
    ],
    ids=["nested repeats", "later in the text", "in a schema", "beside special tokens", "chained rules"],
)
def test_a_heavy_grammar_is_refused_by_its_limit_and_the_next_one_works(service, structure):
    assert "limit" in refusal(service, constrained(**structure))
    assert asyncio.run(first_of(service, constrained(regex="x+")))["choices"][0]["text"] == "x"


def test_a_parametric_rule_is_refused(service):
    assert "parametric" in refusal(service, constrained(grammar='start: p::0\np::_ : "a" p::set_bit(1) | ""'))


def test_compiling_stops_when_the_client_leaves(service, monkeypatch):
    monkeypatch.setattr("draftwood.text.grammars.limits._SECONDS", 600)

    def busy_workers():
        with suppress(psutil.NoSuchProcess):
            return [each for each in psutil.Process().children() if each.cpu_times().user > 0.5 and each not in before]

    async def leave():
        task = asyncio.create_task(first_of(service, constrained(grammar="\n" * 125_000 + CHAIN[:9])))
        [worker] = await asyncio.to_thread(eventually, busy_workers)
        task.cancel()
        return worker

    before = psutil.Process().children()
    worker = asyncio.run(leave())
    eventually(lambda: not worker.is_running(), 10)


def test_a_mask_past_its_limit_ends_the_answer(plain, monkeypatch):
    monkeypatch.setattr("draftwood.text.grammars.grammar._MASK_SECONDS", -1)
    with pytest.raises(DraftwoodError, match="One mask of the grammar"):
        plain.generate("a", SamplingParams(structured_outputs={"regex": "[ab]{9}"}))


# It runs with little memory and time, so that a template that is not stopped fails the test and not the machine.
RENDER = """
import json, resource, sys
from tokenizers import Tokenizer, models
from draftwood import DraftwoodError
from draftwood.text.tokenizer import FastTokenizer
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)) if sys.platform == "linux" else None
if limits := sys.modules.get("draftwood.text.templates.limits"):
    limits._SECONDS, limits._MEMORY = 0.1, 2**26
for template in json.load(sys.stdin):
    try:
        tokenizer = FastTokenizer("", None, Tokenizer(models.BPE()), False, None, template, {})
        print(len(tokenizer.render_chat([{"role": "user", "content": "Hi"}])))
    except DraftwoodError as error:
        print(error)
"""


def doubled(start, step, end=""):
    loop = f"{{% for i in range(60) %}}{{% set n.a = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(a={start}) %}}{loop}{end}"


HEAVY_TEMPLATES = [
    "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
    "{{ 'a' * 10**10 }}",
    "{{ 'a' * 10000000000 }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ 'a' | center(10000000000) }}",
    "{{ 'a'.ljust(10000000000) }}",
    "{{ '%1000000000d' % 1 }}",
    "{{ '%1000000000d' is odd }}",
    "{{ '{:1000000000}'.format(1) }}",
    "{{ [[1]] | tojson(indent=1000000000) }}",
    "{{ ['a'] | map('indent', 1000000000, true) | list }}",
    "{% set a = 'a' * 50000 %}{{ a.replace('a', a) }}",
    "{% set a = 'a' * 50000 %}{{ a | select | join(a) }}",
    "{{ lipsum(1000000000) }}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f(n) %}{{ f(n - 1, varargs, varargs) if n else varargs }}{% endmacro %}{{ f(60) }}",
    doubled("'a'", "n.a ~ n.a"),
    doubled("[1]", "n.a + n.a"),
    doubled("3", "n.a * n.a"),
    doubled("1", "(n.a, n.a)", "{{ n.a in {} }}"),
]


def test_a_heavy_template_is_refused_by_its_limit():
    command = [sys.executable, "-c", RENDER]
    done = subprocess.run(command, input=json.dumps(HEAVY_TEMPLATES), capture_output=True, text=True, timeout=240)
    messages = dict(zip(HEAVY_TEMPLATES, done.stdout.splitlines(), strict=False))
    assert (len(messages), done.stderr) == (len(HEAVY_TEMPLATES), "")
    assert {template: message for template, message in messages.items() if "its limit of" not in message} == {}


ORDINARY = """{% set n = namespace(roles=[]) %}
{%- macro show(m) %}<{{ m.role | upper }}>{{ m.content.strip() }}{% endmacro %}
{%- for m in messages[1:] if m.role in ('user', 'assistant') %}{{ show(m) ~ loop.index0 % 2 }}{% endfor %}
{{- messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | first | replace('H', 'J') }}"""


@pytest.mark.parametrize(("count", "size"), [(3, 2), (10_000, 2), (4, 2**22)], ids=["short", "many", "long"])
def test_a_conversation_of_any_size_renders_as_in_jinja_and_leaves_no_process(count, size):
    roles = islice(["user", "assistant"] * count, count)
    messages = [{"role": role, "content": "Hi" * (size // 2)} for role in roles]
    before, ours = set(psutil.Process().children()), tokenizer(ORDINARY)
    expected = ImmutableSandboxedEnvironment().from_string(ORDINARY).render(messages=messages)
    assert ours.render_chat(messages) == expected
    del ours
    assert set(psutil.Process().children()) <= before


LONG = "a" * 10**6


@pytest.mark.parametrize(
    "body",
    [
        CompletionRequest(prompt=LONG),
        CompletionRequest(prompt=["a", LONG, LONG]),
        CompletionRequest(prompt="a", prediction=LONG, max_tokens=1),
        ChatRequest(messages=[{"role": "user", "content": LONG}]),
        CountTokensRequest(messages=[{"role": "user", "content": LONG}]),
        TokenizeRequest(prompt=LONG),
    ],
    ids=["prompt", "prompts", "prediction", "chat", "count_tokens", "tokenize"],
)
def test_a_text_that_cannot_fit_is_refused_with_most_of_it_unread(service, body, monkeypatch):
    sizes, encode = [], FastTokenizer._encode
    monkeypatch.setattr(FastTokenizer, "_encode", lambda *given: sizes.append(len(given[1])) or encode(*given))
    assert ("prompt is too long" if isinstance(body, CountTokensRequest) else "Shorten it") in refusal(service, body)
    assert (max(sizes) < len(LONG) / 50, sum(sizes) < len(LONG) / 3) == (True, True)


def test_ids_that_cannot_fit_are_refused_unread(service, monkeypatch):
    monkeypatch.setattr("draftwood.text.tokenizer.is_token_id", pytest.fail)
    assert "1,000,000 tokens" in refusal(service, CompletionRequest(prompt=[1] * 10**6))


@pytest.mark.parametrize("kind", tiny_tokenizers.KINDS)
def test_a_text_that_just_fits_gets_the_ids_of_the_whole(kind):
    theirs = tiny_tokenizers.tokenizer(kind)
    for text in (tiny_tokenizers.random_text(0, 7000), "international" * 3000, "<|start|></s>" * 3000):
        expected = theirs.encode(text).ids
        assert tokenizer(backend=theirs).encode(text, len(expected)) == expected


def test_what_a_normalizer_deletes_or_adds_is_counted():
    backend = Tokenizer.from_str(tiny_tokenizers.tokenizer("digit groups").to_str())
    backend.normalizer = normalizers.Sequence([normalizers.Replace("\0", ""), normalizers.NFKC()])
    assert tokenizer(backend=backend).encode("\0" * 10**5 + "the", 9) == backend.encode("the").ids
    with pytest.raises(DraftwoodError, match="over the limit of 100000 tokens"):
        tokenizer(backend=backend).encode("\ufdfa" * 10**5, 10**5)


def test_the_tokens_of_one_request_are_bounded_together(service):
    assert "2,097,152" in refusal(service, CompletionRequest(prompt=[1] * 20_000, n=128))
    assert "262,144" in refusal(service, DetokenizeRequest(tokens=[1] * (2**18 + 1)))


def test_a_large_answer_is_encoded_and_sent_in_small_parts(service, monkeypatch):
    parts, encoded, dumps = [], [], json.dumps

    def recording(*arguments, **options):
        encoded.append(len(text := dumps(*arguments, **options)))
        return text

    async def send(message):
        parts.append(message.get("body", b""))

    monkeypatch.setattr(json, "dumps", recording)
    body = ChatRequest(messages=HI, n=16, max_tokens=64, ignore_eos=True, logprobs=True, top_logprobs=20, seed=0)
    asyncio.run(CancellableResponse(service.answer(body), stream=False)({"type": "http"}, asyncio.Event().wait, send))
    whole = b"".join(parts)
    counts = [len(each["top_logprobs"]) for one in json.loads(whole)["choices"] for each in one["logprobs"]["content"]]
    assert counts == [20] * 16 * 64
    assert (max(encoded) < len(whole) / 20, max(map(len, parts)) < len(whole) / 3) == (True, True)
