"""`bench --against`, with scripted servers as the rivals."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from types import SimpleNamespace

import psutil
import pytest
from command import call

from draftwood import DraftwoodError
from draftwood.bench.client import Endpoint, rival_endpoints
from draftwood.bench.race import OURS, Turn, race, standings
from draftwood.core.errors import DraftwoodWarning


def events(*chunks, end="data: [DONE]\n\n"):
    return "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + end


def delta(**fields):
    return {"choices": [{"delta": fields}]}


@contextmanager
def rival(answer, status=200, models=("theirs",), moved_to=None):
    """Yields its URL, and the requests that it gets."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.startswith("/moved"):
                requests.append((self.path, self.headers["Authorization"], None))
            self.reply(302 if moved_to else 200, json.dumps({"data": [{"id": name} for name in models]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            self.reply(status, answer)

        def reply(self, code, text):
            self.send_response(code)
            if moved_to:
                self.send_header("Location", moved_to)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def test_a_race_through_the_command(target, capsys, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\nthree\nfour\nfive")
    usage = {"choices": [], "usage": {"completion_tokens": 7, "prompt_tokens": 999}}
    texts = delta(role="assistant"), delta(content="a"), delta(content="b")
    before = set(psutil.Process().children())
    with rival(events(*texts, usage)) as (url, requests), rival(events(*texts)) as (silent, keyless):
        options = ["--against", url, "--against", silent, "--against-key", "key", "--against-key", ""]
        options += ["--against-model", "", "--against-model", "other", "--method", "plain", "--batch", 2]
        options += ["--prompts", tmp_path / "prompts.txt", "--max-tokens", 9, "--device", "cpu"]
        with pytest.warns(DraftwoodWarning, match="reports no usage|The last 1 of the 5") as warned:
            files = ["--out", tmp_path / "out.json", "--plot", tmp_path / "out.svg"]
            status, out, _ = call(capsys, "bench", target, *options, *files)
    assert (status, set(psutil.Process().children()) - before) == (0, set())
    assert len({str(each.message) for each in warned if each.category is DraftwoodWarning}) == 2
    assert "counts 999 tokens in a prompt" in out
    assert sorted(body["messages"][0]["content"] for *_, body in requests[1:]) == ["four", "one", "three", "two"]
    sent = {(path, key, body["model"], body["max_tokens"], body["temperature"]) for path, key, body in requests[1:]}
    assert sent == {("/v1/chat/completions", "Bearer key", "theirs", 9, 0)}
    assert {(key, body["model"]) for _, key, body in keyless} == {(None, "other")}
    report = json.loads((tmp_path / "out.json").read_text())
    tokens = {
        name: [each["tokens"] for each in report["turns"] if each["server"] == name] for name in report["against"]
    }
    assert tokens[f"{url}/v1"] == [[7, 7], [7, 7]]
    assert min(map(min, tokens[f"{silent}/v1"])) > 0
    assert [each["same_answers"] for each in report["standings"]] == [4, 0, 0]
    assert "native" in report["machine"]
    assert report["drafter"] == "no drafter"  # so --method has reached our server


def test_only_chunks_with_text_are_timed(monkeypatch):
    clock = SimpleNamespace(perf_counter=count().__next__)  # one second a reading
    monkeypatch.setattr("draftwood.bench.client.time", clock)
    chunks = [delta(role="assistant"), *(delta(content=text) for text in ("<think>", "a", "b", "c", "")), {"usage": {}}]
    with rival(events(*chunks)) as (url, _):
        answer = Endpoint(url).stream("chat/completions", {})
    assert (answer.text, answer.first_seconds, answer.last_seconds) == ("abc", 1, 3)


def test_servers_take_turns_going_first_and_split_reasoning_is_the_same_text():
    tagged = events(*(delta(content=text) for text in ("<think>", "\nhm\n", "</think>", "\n\nYes")))
    split, order = events(delta(reasoning_content="hm"), delta(content="Yes")), []

    class Noting(Endpoint):
        def stream(self, route, body):
            order.append(self.model)
            return super().stream(route, body)

    with rival(tagged) as (ours, _), rival(split) as (theirs, _):
        servers = {OURS: Noting(ours, model="a"), "x": Noting(theirs, model="b")}
        turns = race(servers, [[{"role": "user", "content": "Hi"}]] * 3, {}, 1, False, len, lambda _: None)
    assert "".join(order[2:]) == "abbaab"
    assert [each.same_answers for each in standings(turns)] == [3, 3]


def test_the_figures_are_ratios_of_totals():
    def turn(server, tokens, first, decode):
        return Turn(server, [0], first + decode, [tokens], [5], [first], [decode], [True])

    turns = [turn(OURS, 11, 1, 1), turn("x", 21, 2, 4), turn(OURS, 31, 3, 1), turn("x", 21, 6, 4)]
    ours, theirs = standings(turns)
    assert (ours.decode_tokens_per_second, ours.first_token_seconds, ours.end_to_end_tokens_per_second) == (20, 2, 7)
    assert (theirs.decode_ratio.value, theirs.decode_ratio.interval) == (4, None)
    assert theirs.end_to_end_ratio.value == pytest.approx(16 / 6)
    assert standings([turns[0], turn("x", 21, 2, 0)])[1].decode_ratio is None


def test_reasoning_counts_once_and_comments_are_skipped():
    thought = delta(reasoning="hm", reasoning_content="hm")
    last = {"choices": [{"delta": {"content": "!"}, "finish_reason": "stop"}]}
    with rival(": keep-alive\n\n" + events(thought, last, end="")) as (url, requests):
        assert Endpoint(f"{url}/api/v1/chat/completions").stream("chat/completions", {}).text == "hm!"
    assert requests[0][:2] == ("/api/v1/chat/completions", None)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"answer": "no key", "status": 401}, "answered 401: no key. Give its key"),
        ({"answer": "<html></html>"}, "no event stream"),
        ({"answer": events(delta(content="a"), end="")}, "broke off"),
        ({"answer": events({"error": {"message": "context is full"}})}, "context is full"),
        ({"answer": events([])}, "does not answer as OpenAI's API does"),
        ({"answer": "", "models": ("a", "b")}, r"lists 2 models \(a, b\). Choose with --against-model"),
    ],
)
def test_a_failing_server_is_named_with_the_cause(script, message):
    with rival(**script) as (url, _), pytest.raises(DraftwoodError, match=message) as caught:
        Endpoint(url).stream("chat/completions", {})
    assert url in str(caught.value)


def test_one_key_is_not_sent_to_two_servers(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_AGAINST_KEY", "secret")
    with rival("") as (first, _), rival("") as (second, _):
        for key in ([], ["--against-key", "secret"]):
            status, _, err = call(capsys, "bench", tmp_path, "--against", first, "--against", second, *key)
            assert (status, "once per URL" in err, "secret" in err) == (1, True, False)


def test_one_model_goes_only_to_the_servers_that_list_it():
    with rival("", models=("a", "b")) as (first, _), rival("") as (second, _):
        assert [each.model for each in rival_endpoints([first, second], [""], ["b"]).values()] == ["b", "theirs"]
        assert [each.model for each in rival_endpoints([first, first], ["key"], ["a", "b"]).values()] == ["a", "b"]
        assert [each.model for each in rival_endpoints([second], ["key"], ["alias"]).values()] == ["alias"]
        with pytest.raises(DraftwoodError, match="No server lists the model c"):
            rival_endpoints([second, f"{second}/v2"], [""], ["c"])


def test_a_redirect_carries_no_key():
    with rival("") as (other, requests), rival("", moved_to=f"{other}/moved") as (url, _):
        assert Endpoint(url, "secret").model == "theirs"
    assert requests == [("/moved", None, None)]


def test_a_server_that_is_down_is_found_before_the_model_loads(capsys, tmp_path):
    with rival("") as (url, _):
        pass
    assert f"Cannot reach {url}" in call(capsys, "bench", tmp_path, "--against", url)[2]
