"""The terminal chat, through a pseudo-terminal and through pipes."""

import io
import json
import os
import random
import sys
from contextlib import closing

import pytest
import scripted_model
import terminal
from command import call

from draftwood import SamplingParams
from draftwood.cli.chat.markdown import MarkdownStream

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no pseudo-terminals")
ANSWER = "# Sum\nUse **add** on `List<int>`:\n```python\ndef add(a):\n```\n\x1b]0;owned\x07\x1b[2Jdone&#13;."
SCRIPTS = [["\n", "<think>\nLet", " me think.\n</think>\n\n", ANSWER[:13], ANSWER[13:40], ANSWER[40:], "<|end|>"]]
SCRIPTS += [["!", "again ", "and ", "again "]]  # with thinking off, it never ends


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("scripted"), 2**20, scripts=SCRIPTS)


@pytest.fixture
def chat(model, tmp_path):
    with closing(terminal.Terminal("chat", model, "--method", "plain", "--device", "cpu", cwd=tmp_path)) as started:
        started.next_prompt()
        yield started


def saved(chat, folder):
    chat.enter("/save saved.json")
    return json.loads((folder / "saved.json").read_text())


def said(chat, folder):
    return [each["content"] for each in saved(chat, folder)["messages"] if each["role"] == "user"]


def test_a_pasted_block_is_one_message_whether_or_not_the_terminal_marks_it(chat, tmp_path):
    block = "\n".join(
        f'\tFile "/app/{number}.py", line {number}, in a_function_with_a_long_name' for number in range(40)
    )
    chat.type("\x1b[200~" + block.replace("\n", "\r") + "\x1b[201~")
    chat.wait_for("39.py")
    chat.enter("")
    chat.enter(block.replace("\n", "\r"))
    chat.enter("one\x1b\rtwo")
    assert said(chat, tmp_path) == [block, block, "one\ntwo"]


def test_an_answer_is_styled_and_cannot_steer_the_terminal(chat):
    chat.enter("Hi")
    screen = chat.screen
    assert (
        "> Hi\nLet me think.\n\nSum\nUse add on List<int>:\n```python\ndef add(a):\n```\n]0;owned[2Jdone.\n"
        in screen.text()
    )
    assert (screen.style_of("Sum").bold, screen.style_of("add on").bold, screen.style_of("Use").bold) == (
        True,
        True,
        False,
    )
    assert len({screen.style_of(each).fg for each in ("def", "add(", "(a)")}) == 3
    assert (b"\x1b[2mLet" in chat.received, screen.title) == (True, "")


def test_ctrl_c_loses_nothing(chat, tmp_path):
    chat.enter("First")
    chat.enter("/set thinking off")
    chat.type("Second\r")
    while b"again and again" not in chat.received:
        chat.received += os.read(chat._end, 100)
    chat.type("\x03")
    chat.next_prompt()
    chat.enter("/set thinking default")
    chat.type("Half a thought")
    chat.wait_for("Half a thought")
    chat.type("\x03")
    chat.next_prompt()
    chat.type("\x1b[A")
    chat.read_until(lambda: chat.screen.text().endswith("Half a thought"))
    chat.enter(", finished")
    messages = [each["content"] for each in saved(chat, tmp_path)["messages"]]
    assert messages[::2] == ["First", "Second", "Half a thought, finished"]
    assert messages[3].startswith("again and again")


def test_completion_history_search_and_an_unknown_command(chat, tmp_path):
    chat.enter("A needle in the history")
    chat.type("/sy\t")
    chat.wait_for("> /system")
    chat.enter(" Be brief.")
    chat.enter("/sav x")
    assert "error: Unknown command '/sav'. Did you mean '/save'?" in chat.screen.text()
    chat.type("\x12needle")
    chat.wait_for("backward: needle")
    chat.type("\r")
    chat.read_until(lambda: "backward: needle" not in chat.screen.text())
    chat.enter("")
    chat.enter("/usr/bin is full")
    assert said(chat, tmp_path) == ["A needle in the history"] * 2 + ["/usr/bin is full"]
    history = os.path.join(os.environ["DRAFTWOOD_CACHE"], "chat_history")  # noqa: PTH118
    assert os.stat(history).st_mode & 0o777 == 0o600  # noqa: PTH116
    chat.type("\x04")
    assert chat.process.wait(60) == 0


def test_a_saved_conversation_loads_whole(chat, tmp_path):
    (tmp_path / "my notes.txt").write_text("Grüße\r\nfrom a file\r\n", "utf-16", newline="")
    for line in ("/system Be brief.", "/set top_k 3", "/file 'my notes.txt'", "Explain", "Oops", "/undo", "/retry"):
        chat.enter(line)
    before = saved(chat, tmp_path)
    assert (before["version"], before["settings"]["top_k"]) == (1, 3)
    assert [each["content"] for each in before["messages"]] == [
        "Be brief.",
        "Grüße\nfrom a file\n\nExplain",
        "<think>\nLet me think.\n</think>\n\n" + ANSWER,
    ]
    for line in ("/clear", '/system ""', "/set top_k=default", "/save empty.json", "/load saved.json"):
        chat.enter(line)
    assert json.loads((tmp_path / "empty.json").read_text())["messages"] == []
    assert saved(chat, tmp_path) == before


@pytest.fixture
def piped(target, capsys, monkeypatch, tmp_path):
    def piped(lines, *options, model=target):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        return call(capsys, "chat", model, "--method", "plain", "--max-tokens", 8, *options)

    return piped


def test_pipes_stay_plain(piped, model):
    assert piped(["Hi"], model=model)[:2] == (0, f"<think>\nLet me think.\n</think>\n\n{ANSWER}\n")


def test_the_oldest_turns_are_left_out_of_a_full_context_and_stay_in_the_file(piped, plain, tmp_path):
    questions = [f"Question {number}" for number in range(9)]
    status, _, err = piped([*questions, "/stats", "/save all.json"], "--system", "Be brief.", "--ctx-size", 240)
    system, *messages = json.loads((tmp_path / "all.json").read_text())["messages"]
    assert (status, [each["content"] for each in messages[::2]]) == (0, questions)
    skipped = int(err.split("Turns: 9, with ")[1].split()[0])
    assert 0 < skipped < 9
    assert f"the {skipped} oldest turns are left out" in err
    [expected] = plain.chat([system, *messages[2 * skipped : -1]], SamplingParams(max_tokens=8))
    assert messages[-1]["content"] == expected.text


@pytest.mark.parametrize(
    ("line", "content", "message"),
    [
        ("/nonsense", "", "Unknown command"),
        ("/set-temp 1", "", "Unknown command"),
        ("/clear all", "", "Write it as `/clear`"),
        ("/save", "", "Write it as `/save PATH`"),
        ("/retry", "", "no message yet"),
        ("/set temprature 1", "", "Did you mean 'temperature'"),
        ("/set top_p high", "", "top_p must be"),
        ("/file given", "x" * 600, "Shorten it"),
        ("/save given", "The user's own", "would be lost"),
        ("/load given", '{"version": 2, "messages": []}', "newer Draftwood"),
        ("/load given", '{"version": 1, "messages": [', "not valid JSON"),
        ("/load given", '[{"role": "user", "content": 3}]', "message 0 needs text"),
        ("/load given", '{"messages": [], "settings": {"mirostat": 1}}', "Unknown setting"),
    ],
)
def test_a_bad_command_ends_a_script(piped, tmp_path, line, content, message):
    (tmp_path / "given").write_text(content)
    status, out, err = piped([line, "Hello"])
    assert (status, out, (tmp_path / "given").read_text()) == (1, "", content)
    assert message in err


def shown(pieces, monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.StringIO())
    output.isatty = lambda: True
    for name, value in {"TERM": "xterm", "COLUMNS": terminal.COLUMNS, "LINES": terminal.ROWS}.items():
        monkeypatch.setenv(name, str(value))
    with closing(MarkdownStream()) as stream:
        for piece in pieces:
            stream.write(piece)
    screen = terminal.Screen()
    screen.feed(output.getvalue().replace("\n", "\r\n").encode())
    return screen


@pytest.mark.parametrize(
    "text",
    [
        "    def __init__(self, *a): return a*b*c # x",
        "1. ```\n   a*b*c\n   ```",
        "|a|b|\n|-|-|\n|1|2|3",
        "*" * 500 + "a" + "*" * 500,
    ],
    ids=["indented code", "a fence in a list", "a cell too many", "nested marks"],
)
def test_text_that_markdown_would_lose_is_shown_as_it_is(text, monkeypatch):
    assert "".join(shown([text], monkeypatch).text().split()) == "".join(text.split())


def test_markdown_ends_up_the_same_wherever_the_rounds_end(monkeypatch):
    text = f"> - *{'長い言葉 ' * 15}end*\n\n| a | b |\n|---|--:|\n| `1` | [2](http://x.y) |\n| a | b | c |\n\n"
    text += f"| c | d |\n|---|---|\n| **3** | 4 |\nafter\n````python\n'''one\n```\nif'''\n````\n{'z' * 1500}\n1. last"
    whole = shown([text], monkeypatch)
    assert whole.text().startswith("│ • 長い言葉")
    assert "| a | b | c |" in whole.text()  # a cell too many is not dropped
    assert "c   d\n─────\n3   4\nafter" in whole.text()
    assert whole.text().count("z") == 1500  # too tall to redraw
    assert whole.style_of("if").fg == whole.style_of("one").fg != "default"
    for seed in range(3):
        cuts = sorted(random.Random(seed).sample(range(len(text)), 300))
        assert (
            shown([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], monkeypatch).text()
            == whole.text()
        )
