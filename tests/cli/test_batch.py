"""`draftwood batch`."""

import json
import tracemalloc

import pytest
import serving
import tiny
from command import call, start
from openai.types.chat import ChatCompletion

from draftwood import SamplingParams
from draftwood.batch.input import batch_input
from draftwood.batch.results import open_results
from draftwood.engine.engine import Engine

OPTIONS = ["--method", "plain", "--device", "cpu", "--max-tokens", 6]


def user(text):
    return [{"role": "user", "content": text}]


def lines(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda each: each.get("index", each.get("id")))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(target, tmp_path, out, capsys):
    def batch(content, *options, name="in.jsonl", model=target):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status, stdout, err = call(capsys, "batch", model, tmp_path / name, "--out", out, *OPTIONS, *options)
        assert not stdout
        return status, err

    return batch


def test_a_job_that_is_killed_five_times_ends_as_one_that_ran_through(plain, target, similar, costs, tmp_path, out):
    prompts = [f"Prompt {number}" for number in range(1000)]
    (tmp_path / "in.txt").write_text("\n".join(prompts))
    command = ["batch", target, tmp_path / "in.txt", "--out", out, "--drafter", similar, "--costs", costs]
    command += ["--max-tokens", 12, "--temperature", 1, "--seed", 7, "--device", "cpu"]
    out.touch()
    kept = b""
    for kill in range(5):
        with start(*command, "--max-batch", 2 + kill) as process:
            serving.eventually(lambda: out.stat().st_size > len(kept) + 5000)  # noqa: B023
            process.kill()
        written = out.read_bytes()
        assert written.startswith(kept)
        if kill == 2:  # in the middle of a line
            out.write_bytes(written := written[:-20])
        kept = written[: written.rindex(b"\n") + 1]
    assert (done := kept.count(b"\n")) < 1000
    assert f"{1000 - done} rows took" in start(*command).communicate(timeout=300)[1]
    outputs = plain.chat(list(map(user, prompts)), SamplingParams(max_tokens=12, temperature=1, seed=7))
    expected = [{"index": n, "text": each.text, "finish_reason": each.finish_reason} for n, each in enumerate(outputs)]
    assert lines(out) == expected
    assert json.loads((tmp_path / "out.jsonl.state").read_text())["version"] == 1


@pytest.mark.parametrize(
    ("name", "content", "errors"),
    [
        ("a.jsonl", b'"One"\n{"prompt":\n{"text": 1}\noops\n\n"caf\xe9"\n{"prompt": "Two"}', ["2", "3", "4", "6"]),
        ("a.json", b'{\n  "prompt": "One"\n}\n{\n  "prompt" "x",\n  "b": {\n  }\n}\n{\n  "prompt": "Two"\n}', ["5"]),
        ("a.json", b'["One",\n 5, {"prompt": ""}, "Two"]', ["1", "1"]),
        ("a.jsonl", b'"One",\n"He said "hi""\n"open\n"too\n[]\n2024 was\n{"prompt": "x"}}\n"Two"', list("234567")),
        ("a.jsonl", b'"One"\n[{"role": "user", "content": "a"}, {"role": "user"}]\n"Two"', ["2"]),
        ("a.csv", b'prompt\nOne\nwell, no\n"a"b\nTwo\n', ["3", "4"]),
        ("a.txt", b"One\n" + b"x" * 600 + b"\nTwo", ["2"]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_row_gets_an_error_line_and_the_job_goes_on(batch, out, plain, name, content, errors):
    assert batch(content, name=name)[0] == 0
    first, *bad, last = lines(out)
    expected = plain.chat([user("One"), user("Two")], SamplingParams(max_tokens=6))
    assert [first["text"], last["text"]] == [each.text for each in expected]
    assert [list(each) for each in bad] == [["index", "error"]] * len(errors)
    assert [each["error"].split("line ")[1][0] for each in bad] == errors


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '["One", {"prompt" "Two"}, "Three"]', "line 1: not valid JSON"),
        ("a.json", '["One", "Two"', "does not end"),
        ("a.csv", 'prompt\n"One\nTwo\nThree', "line 2: unexpected end"),
        ("a.jsonl", '{"question": "One"}\n{"question": "Two"}', "line 1: no prompt here"),
    ],
)
def test_a_file_whose_rows_cannot_be_told_apart_is_refused_before_any_work(batch, out, name, content, message):
    status, err = batch(content, name=name)
    assert (status, message in err, out.exists()) == (1, True, False)


def test_results_are_not_mixed(batch, out, target_copy, similar, tmp_path):
    prompts = '"One"\n"Two"\n'
    batch(prompts)
    whole = out.read_text()
    out.write_text(partial := whole.splitlines()[0])  # as an editor saves it, with no line end
    for (status, err), message in [
        (batch('"One"\n"Three"\n'), "other prompts"),
        (batch(prompts, "--max-tokens", 7), "max_tokens 6 and not 7"),
        (batch(prompts, "--system", "Hi"), 'system unset and not "Hi"'),
        (batch(prompts, "--quantize", "int8"), "quantize"),
        (batch(prompts, "--chat-template", "{{ messages[0].content }}"), "another chat template"),
        (batch(prompts, model=similar), "another model"),
    ]:
        assert (status, message in err, out.read_text()) == (1, True, partial)
    assert batch('\ufeff"One"\r\n"Two"', "--threads", 1, name="moved.jsonl", model=target_copy)[0] == 0
    assert out.read_text() == whole

    out.write_text("damaged\n" + whole)
    assert "line 1: not an answer of this job" in batch(prompts)[1]
    tiny.edit_json(state := tmp_path / "out.jsonl.state", version=2)
    assert "newer Draftwood" in batch(prompts)[1]
    state.unlink()
    assert "is missing" in batch(prompts)[1]
    assert out.read_text() == "damaged\n" + whole


def test_a_rows_id_is_repeated_and_an_answer_that_the_cache_cuts_short_is_an_error(batch, out):
    rows = [{"id": "a", "prompt": "x"}, {"question_id": 7, "prompt": "x" * 40}]
    batch("\n".join(map(json.dumps, rows)), "--kv-tokens", 64)
    short, long = lines(out)
    assert (short["id"], "text" in short, long["question_id"]) == ("a", True, 7)
    assert "filled the KV cache" in long["error"]


def test_two_jobs_cannot_share_an_output(batch, out):
    with open_results(out, 1, {}):
        assert "Another job" in batch('"One"')[1]


def test_a_failure_of_the_engine_is_not_stored_as_a_rows_error(batch, out, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", fail)
        assert (batch('"One"')[0], out.read_text()) == (1, "")
    assert (batch('"One"')[0], "text" in lines(out)[0]) == (0, True)


def test_a_schema_a_system_message_and_a_pipe(plain, target, out):
    schema = {"enum": ["a", "b"]}
    options = ["--schema", json.dumps(schema), "--system", "Choose."]
    start("batch", target, "-", "-o", out, *OPTIONS, *options, stdin=-1).communicate("One\n", timeout=120)
    params = SamplingParams(max_tokens=6, structured_outputs={"json": schema})
    assert lines(out)[0]["text"] == plain.chat([{"role": "system", "content": "Choose."}, *user("One")], params)[0].text


def test_openais_lines(batch, out, plain):
    def request(name, url="/v1/chat/completions", **body):
        return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}})

    requests = [
        request("chat", messages=user("Hi"), max_tokens=3, n=2),
        request("text", "/v1/completions", prompt="Hi"),
        request("bad", messages=user("Hi"), top_p=7),
        request("vectors", "/v1/embeddings", input="Hi"),
        '{"custom_id": "cut',
    ]
    assert batch("\n".join(requests))[0] == 0
    chat, text, *bad = whole = lines(out)
    answer = ChatCompletion.model_validate(chat["response"]["body"])
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("chat", None, 200)
    assert answer.choices[1].message.content == plain.chat(user("Hi"), SamplingParams(max_tokens=3))[0].text
    assert text["response"]["body"]["choices"][0]["text"] == plain.generate("Hi", SamplingParams(max_tokens=6))[0].text
    assert [(each["custom_id"], each["error"]["code"], each["response"]["status_code"]) for each in bad] == [
        ("bad", "invalid_request", 400),
        ("vectors", "invalid_url", 400),
        (None, "invalid_json_line", 400),
    ]
    out.write_text("".join(json.dumps(each) + "\n" for each in whole[:2]))
    assert "3 rows took" in batch("\n".join(requests))[1]
    assert lines(out) == whole


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.txt"])
def test_reading_takes_no_memory_that_grows_with_the_file(tmp_path, name):
    prompts = [f"{number} {'word ' * 400}." for number in range(2000)]
    forms = {".json": json.dumps(prompts), ".jsonl": "\n".join(map(json.dumps, prompts)), ".txt": "\n".join(prompts)}
    path = tmp_path / name
    path.write_text(forms.get(path.suffix, "prompt\n" + forms[".txt"]))
    tracemalloc.start()
    with batch_input(path) as given:
        found = (row.record if isinstance(row.record, str) else row.record["prompt"] for row in given.rows())
        assert all(a == b for a, b in zip(found, prompts, strict=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5
