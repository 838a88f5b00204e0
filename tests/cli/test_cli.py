import io
import json
import os
import signal
import socket
import subprocess
import sys
from importlib import metadata
from itertools import count
from types import SimpleNamespace

import gguf_files
import pytest
import tiny
from command import call, start
from transformers import AutoModel

from draftwood import DraftwoodWarning, SamplingParams
from draftwood.cli.terminal import progress, write_answer
from draftwood.costs.table import read_costs
from draftwood.engine.engine import Engine

HELLO = [{"role": "user", "content": "Hello"}]


def test_generate_streams_and_reports(plain, target, similar, tmp_path):
    arguments = ["generate", target, "Hello", "--drafter", similar, "--max-tokens", 20, "--device", "cpu"]
    environment = os.environ | {"DRAFTWOOD_CACHE": str(tmp_path)}
    for first_use in (True, False):
        out, err = start(*arguments, env=environment, text=False, errors=None).communicate(timeout=120)
        assert out.decode() == plain.chat(HELLO, SamplingParams(max_tokens=20))[0].text + "\n"
        assert f"Drafter: {similar}" in err.decode()
        assert (b"Measuring" in err) == first_use
        assert err.endswith(b"tokens per round\n")


def test_generate_json_raw_and_seeded(plain, target, capsys):
    sampling = ["--max-tokens", 9, "--temperature", 1, "--seed", 4, "--top-k", 7]
    status, out, _ = call(capsys, "generate", target, "Hello", "--raw", "--json", "--method", "chain", *sampling)
    [expected] = plain.generate("Hello", SamplingParams(max_tokens=9, temperature=1, seed=4, top_k=7))
    result = json.loads(out)
    assert (status, list(result)) == (0, ["text", "token_ids", "finish_reason", "stats"])
    assert (result["text"], result["token_ids"]) == (expected.text, expected.token_ids)
    assert result["stats"]["tokens_per_round"] >= 1


def test_chat_remembers_until_cleared(plain, target, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nMore\n/clear\nHello\n"))
    status, out, _ = call(capsys, "chat", target, "--method", "chain", "--max-tokens", 8)
    first = plain.chat(HELLO, SamplingParams(max_tokens=8))[0].text
    history = [*HELLO, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    second = plain.chat(history, SamplingParams(max_tokens=8))[0].text
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")


def test_profile_prints_plots_and_exports(target, similar, tmp_path, capsys):
    status, out, _ = call(capsys, "profile", target, "--drafter", similar, "--plot", tmp_path / "costs.png")
    assert status == 0
    assert "Target pass" in out
    assert (tmp_path / "costs.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "costs.json").write_text(call(capsys, "profile", target, "--drafter", similar, "--json")[1])
    assert f"{1e3 * read_costs(tmp_path / 'costs.json').verify.seconds[0][3]:.2f}" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "MODEL", ""], "empty"),
        (["generate", "MODEL", "x" * 600], "context of 512"),
        (["generate", "MODEL", "x", "--temprature", "1"], "No such option"),
        (["generate", "MODEL", "x", "--max-tokens", "many"], "max-tokens"),
        (["generate", "MODEL", "x", "--top-p", "2"], "top_p must be"),
        (["generate", "MODEL"], "PROMPT"),
        (["generate", "./no\nwhere", "x"], "not a folder"),
        (["generate", "MODEL", "x", "--raw", "--no-thinking"], "Give only one"),
        (["genrate"], "No such command"),
        (["profile", "MODEL", "--plot", "chart.doc"], "chart format"),
        (["bench", "MODEL", "--out", "no/such/folder.json"], "Cannot write"),
        (["bench", "MODEL", "--prompts", "nowhere.jsonl"], "Cannot read"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_input_gets_one_line(target, capsys, arguments, message):
    status, out, err = call(capsys, *(target if each == "MODEL" else each for each in arguments))
    [line] = err.splitlines()
    assert (status != 0, out) == (True, "")
    assert line.startswith("error: ")
    assert message in line


@pytest.fixture
def no_network():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        yield os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{unanswered.getsockname()[1]}"}


def test_no_network_and_no_cache(no_network, tmp_path):
    process = start("generate", "some/model", "x", env=no_network | {"HF_HUB_CACHE": str(tmp_path)})
    [line] = process.communicate(timeout=120)[1].splitlines()
    assert process.returncode == 1
    assert "Check the network" in line


def test_a_cached_model_needs_no_network(no_network, smollm):
    process = start(
        "generate", smollm, "one, two, three,", "--raw", "--method", "plain", "--max-tokens", 1, env=no_network
    )
    assert process.communicate(timeout=120)[0] == " four\n"


@pytest.mark.parametrize("how", ["interrupt", "closed pipe"])
def test_a_long_answer_ends_cleanly(target_copy, how):
    tiny.edit_json(target_copy / "config.json", max_position_embeddings=10**6)
    tiny.edit_json(target_copy / "generation_config.json", min_new_tokens=10**5)
    with start("generate", target_copy, "x", "--method", "chain", "--temperature", 2) as process:
        process.stdout.read(5)
        if how == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        lines = process.stderr.read().splitlines()
    assert process.returncode == (130 if how == "interrupt" else 1)
    assert {line.partition(": ")[0] for line in lines if line} == {"Model", "Drafter"}


@pytest.mark.parametrize(("terminal", "shown"), [(True, "a[2J\tb\nc\n"), (False, "a\x1b[2J\tb\x9b\n\rc\n")])
def test_an_answer_cannot_steer_a_terminal(terminal, shown, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    write_answer(["a\x1b[2J\t", "b\x9b\n\rc"])
    assert capsys.readouterr().out == shown


def test_ctrl_c_ends_an_answer_and_not_the_chat(plain, target, capsys, monkeypatch):
    typed, steps, step = io.StringIO("Hello\n/clear\nHello\n"), count(), Engine.step
    typed.isatty = lambda: True

    def interrupted_once(engine, **options):
        if next(steps) == 3:
            raise KeyboardInterrupt
        return step(engine, **options)

    expected = plain.chat(HELLO, SamplingParams(max_tokens=8))[0].text
    monkeypatch.setattr("sys.stdin", typed)
    monkeypatch.setattr(Engine, "step", interrupted_once)
    status, out, err = call(capsys, "chat", target, "--method", "plain", "--max-tokens", 8)
    assert (status, err.count("8 tokens, the first")) == (0, 1)
    assert out.endswith(f"\n{expected}\n")


def test_filters_without_a_temperature_draw_a_warning(target, capsys):
    with pytest.warns(DraftwoodWarning, match="unless you give --temperature"):
        call(capsys, "generate", target, "x", "--method", "plain", "--max-tokens", 1, "--top-p", 0.9)


def test_a_schema_may_be_inline(target, capsys):
    options = ["generate", target, "x", "--method", "plain", "--schema"]
    assert call(capsys, *options, ' {"const": 7}')[:2] == (0, "7\n")
    assert "--schema: Cannot read the JSON schema" in call(capsys, *options, '{"const": ' + "7" * 300)[2]


@pytest.mark.parametrize("spelling", [["--max-model-len", 9, "--threads", 1], ["-c", 9, "-t", 1]])
def test_the_context_and_the_threads(target, capsys, caplog, spelling):
    caplog.set_level("INFO", "draftwood")
    options = ["--raw", "--method", "plain", "--json", "--device", "cpu", *spelling]
    assert len(json.loads(call(capsys, "generate", target, "Hello", *options)[1])["token_ids"]) == 4
    assert "1 threads" in caplog.text
    assert "raise max_model_len" in call(capsys, "generate", target, "Hello you", *options)[2]


@pytest.mark.parametrize("kind", ["sentence-transformers", "encoder", "backbone", "gguf"])
def test_an_embedding_model_is_named_as_one(target_copy, capsys, kind):
    model = target_copy
    if kind == "sentence-transformers":
        (model / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
        tiny.edit_json(model / "config.json", architectures=["LlamaModel"])
    elif kind == "encoder":
        tiny.edit_json(model / "config.json", model_type="bert", architectures=["BertModel"])
    elif kind == "backbone":
        AutoModel.from_pretrained(model).save_pretrained(model)
    else:
        model = gguf_files.write(model / "model.gguf", model, metadata={"llama.pooling_type": 3})
    assert "is an embedding model" in call(capsys, "generate", model, "x", "--method", "plain")[2]


def test_progress_has_an_estimate_in_a_log_too(capsys, monkeypatch):
    clock = iter([0, 10, 40, 50])
    monkeypatch.setattr("draftwood.cli.terminal.time", SimpleNamespace(monotonic=lambda: next(clock)))
    with progress("Answering", 1000, 500) as advance:
        for _ in range(3):
            advance(50)
    assert capsys.readouterr().err == "Answering: 600 of 1,000, about 0:04:00 left\n"


def test_version(capsys):
    assert call(capsys, "--version") == (0, f"{metadata.version('draftwood')}\n", "")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("explain MODEL Hi --method chain --html", "page.html"),
        ("bench MODEL --method chain --limit 1 --out", "out.json"),
        *(("bench MODEL --method chain --limit 1 --plot", f"chart.{kind}") for kind in ("png", "svg", "pdf")),
    ],
)
def test_a_result_replaces_an_earlier_one_and_nothing_else(line, name, target, costs, tmp_path, capsys):
    path = tmp_path / name
    words = [*(target if word == "MODEL" else word for word in line.split()), path, "--max-tokens", 3, "--costs", costs]
    path.write_text("The user's own")
    status, _, err = call(capsys, *words)
    assert (status, "would be lost" in err, path.read_text()) == (1, True, "The user's own")
    path.write_text("")  # as mktemp leaves it
    assert call(capsys, *words)[0] == call(capsys, *words)[0] == 0


def test_piped_text_is_refused_unless_the_parent_reads_it_too(target_copy, tmp_path):
    model = target_copy.rename(tmp_path / "red\x1b[31m")
    command = [sys.executable, "-m", "draftwood", "generate", model, "Hi", "--method", "plain", "--max-tokens", "1"]
    piped = subprocess.run(command, input=b"A document", capture_output=True, timeout=120)
    assert (piped.returncode, piped.stdout, b"--file -" in piped.stderr) == (1, b"", True)
    assert (b"red\\x1b[31m" in piped.stderr, b"\x1b" in piped.stderr) == (True, False)
    looped = subprocess.run(["sh", "-c", '"$@" >&2 && cat', "sh", *command], input=b"Next", stdout=-1, timeout=120)
    assert looped.stdout == b"Next"
