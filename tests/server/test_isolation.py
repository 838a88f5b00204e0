"""Keeping a server's clients apart: the prefix cache, what drafters remember, and the Host header."""

import json
import random
import string

import pytest
import tiny
from command import call
from serving import KEY, serve

OTHER_KEY = "another key"


def prose(seed, length):
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " ", k=length))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model = tiny.write_model(folder / "model", max_position_embeddings=2048)
    with serve(folder, model, "--drafter", "lookup", "--method", "chain:depth=4", keys=(OTHER_KEY, KEY)) as made:
        yield made


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It has no key."""
    folder = tmp_path_factory.mktemp("hybrid")
    model = tiny.write_model(folder / "model", max_position_embeddings=2048, **tiny.KINDS["lfm2"])
    with serve(folder, model, "--method", "plain", "--allow-host", "Box.Example", "--name", "alias", keys=()) as made:
        yield made


@pytest.fixture(params=["server", "hybrid"])
def either(request):
    return request.getfixturevalue(request.param)


def ask(server, *texts, headers=None, **fields):
    """The texts are a system prompt, and then the turns."""
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1} | fields, **headers or {})


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_partly_right_guess_gets_no_hint(either):
    known = prose(1, 115) + " The PIN is "  # the PIN lies inside one page
    for right in range(7):
        hints = set()
        for digit in "50":  # only 0 is wrong
            fields = {"user": f"{right} {digit}"}
            ask(either, known + "5555555. " + prose(2, 40), "Hello", **fields)
            guess = known + "5" * right + digit
            # A hybrid saves a state where the first guess diverged, which the second would show.
            hints.add(tuple(cached(ask(either, guess + end, "Hello", **fields)) for end in "?!"))
        assert len(hints) == 1


@pytest.mark.parametrize("ending", [[], [tiny.END]], ids=["the prompt's end", "a special token"])
def test_a_guess_cannot_choose_where_reuse_ends(server, ending):
    secret = random.Random(len(ending)).choices(range(256), k=90)

    def reused(prompt):
        return cached(server.post("/v1/completions", {"prompt": prompt, "max_tokens": 1}))

    reused(secret)
    assert {reused(secret[:length] + ending) for length in range(88, 65, -1)} == {64}


@pytest.mark.parametrize(
    "other",
    [
        {"cache_salt": "b"},
        {"cache_salt": None},
        {"user": "b"},
        {"safety_identifier": "b"},
        {"headers": {"Authorization": f"Bearer {OTHER_KEY}"}},
        {"headers": {"source": "127.0.0.2"}},
        {"headers": {"X_Forwarded_For": "192.0.2.2"}},
        {"headers": {"source": "127.0.0.2", "X_Forwarded_For": "127.0.0.1"}},
    ],
    ids=str,
)
def test_scopes_share_nothing(server, other):
    text, own = prose(str(other), 200), {"cache_salt": "a"}
    ask(server, text, "Hello", **own)
    assert cached(ask(server, text, "Hello", **own | other)) == 0
    assert cached(ask(server, text, "Hello", **own, prompt_cache_key="new")) > 200


def test_every_route_has_a_scope(server):
    text = prose(4, 100)
    messages = [{"role": "user", "content": text}]
    routes = {
        "/v1/completions": ({"prompt": text, "max_tokens": 1}, "cached_tokens"),
        "/v1/responses": ({"input": text, "max_output_tokens": 1}, "cached_tokens"),
        "/v1/messages": ({"messages": messages, "max_tokens": 1}, "cache_read_input_tokens"),
    }
    for route, (body, name) in routes.items():
        usages = [server.post(route, body | {"cache_salt": route + salt})["usage"] for salt in "aba"]
        assert [f'"{name}": 0' in json.dumps(usage) for usage in usages] == [True, True, False]


def test_a_conversation_keeps_its_reuse(either):
    system = prose(5, 1000)
    only_letters = {str(token): 100 for token in range(64, 90)}  # so that the answer tokenizes as it was written
    first = ask(either, system, "A question", max_tokens=40, logit_bias=only_letters)
    second = ask(either, system, "A question", first["choices"][0]["message"]["content"], "And then?")
    assert cached(second) >= first["usage"]["total_tokens"] - 2
    # An answer that the client has changed, as by dropping its reasoning.
    assert cached(ask(either, system, "A question", "?", "And then?")) > first["usage"]["prompt_tokens"] - 16
    ask(either, system, "Something else")  # a hybrid now saves its state after the system prompt
    assert cached(ask(either, system, "The third")) > 1000


def test_choices_share_their_prompt(server):
    before = server.metric("tokens_total", kind="reused")
    answer = ask(server, prose(6, 300), "Hello", n=3, temperature=1)
    assert server.metric("tokens_total", kind="reused") - before > 2 * (answer["usage"]["prompt_tokens"] - 33)


def accepted(server, prompt, **fields):
    answer = server.post("/v1/completions", {"prompt": prompt, "max_tokens": 40, "ignore_eos": True} | fields)
    return answer["speculation"]["accepted"]


def test_drafts_do_not_confirm_another_requests_text(server):
    first = accepted(server, "The PIN is")
    assert accepted(server, "The PIN is") == first
    assert accepted(server, "The PIN is", cache_salt="a") == first
    assert accepted(server, "The PIN is", cache_salt="b") == first
    assert accepted(server, "The PIN is", cache_salt="a", user="other") == first
    assert accepted(server, "The PIN is", cache_salt="a") > first + 10


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((each, 200) for each in ("localhost", "LOCALHOST.:80", "127.0.0.1:1", "[::1]:8000", "app.localhost")),
        ("box.example:8000", 200),
        *((each, 403) for each in ("example.invalid", "localhost.example.invalid", "127.0.0.1.example.invalid")),
        *((each, 403) for each in ("example.invalid:localhost", "localhost@example.invalid", "192.0.2.1", "0.0.0.0")),
    ],
)
def test_a_server_with_no_key_answers_only_to_its_own_names(hybrid, host, status):
    for route in ("/v1/models", "/health", "/metrics"):
        found, text = hybrid.raw(route, Host=host)
        assert (found, "--allow-host" in text) == (status, status == 403)


def test_a_server_with_a_key_answers_to_any_name(server):
    assert server.raw("/v1/models", Host="example.invalid")[0] == 200
    assert server.raw("/v1/models", Authorization="Bearer neither")[0] == 401


def test_a_server_on_every_interface_takes_addresses_and_its_machines_name(monkeypatch):
    from draftwood.server.access import AllowedHosts

    monkeypatch.setattr("socket.gethostname", lambda: "Box")
    hosts = AllowedHosts("0.0.0.0", "0.0.0.0", [])
    names = ["192.0.2.1:8000", "[2001:db8::1]", "box:8000", "box.local", "example.invalid", "box.example.invalid"]
    assert [name in hosts for name in names] == [True] * 4 + [False] * 2
    assert "example.invalid" in AllowedHosts("127.0.0.1", "127.0.0.1", ["*"])


def test_a_bad_host_is_named(target, capsys):
    status, _, err = call(capsys, "serve", target, "--allow-host", "http://box/")
    assert (status, "is not a host name" in err) == (1, True)


def test_a_model_may_have_several_names(hybrid):
    assert [model.id for model in hybrid.client.models.list()] == ["tiny", "alias"]
    assert hybrid.client.completions.create(model="alias", prompt="Hi", max_tokens=1).model == "tiny"
