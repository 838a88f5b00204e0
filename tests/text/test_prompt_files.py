"""Prompt files in the forms of other tools."""

import csv
import io
import json

import pyarrow
import pytest
from pyarrow import parquet

from draftwood import DraftwoodError
from draftwood.text.prompt_files import read_prompts

TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Add\n\n1 2")]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
RECORDS = {
    "sharegpt": {
        "conversations": [{"from": SPEAKERS[role], "value": text} for role, text in [*TURNS, ("assistant", "3")]]
    },
    "alpaca": {
        "instruction": "Add",
        "input": "1 2",
        "output": "3",
        "system": "Be brief.",
        "history": [["Hi", "Hello"]],
    },
    "messages": {"messages": [{"role": role, "content": text} for role, text in TURNS]},
}


def texts(path, content):
    path.write_text(content)
    return [prompt.messages[-1]["content"] for prompt in read_prompts(path)]


@pytest.mark.parametrize("form", RECORDS)
def test_sharegpt_and_alpaca_in_json_and_parquet(tmp_path, form):
    (tmp_path / "a.json").write_text(json.dumps([RECORDS[form]] * 2))
    parquet.write_table(pyarrow.Table.from_pylist([RECORDS[form]] * 2), tmp_path / "shard-0")
    for name in ("a.json", "shard-0"):
        expected = [{"role": role, "content": content} for role, content in TURNS]
        assert [prompt.messages for prompt in read_prompts(tmp_path / name)] == [expected] * 2


def test_a_parquet_file_that_is_cut_short_or_has_no_prompt(tmp_path):
    parquet.write_table(pyarrow.table({"prompt": ["a", None]}), path := tmp_path / "a.parquet")
    with pytest.raises(DraftwoodError, match="row 2: no prompt"):
        read_prompts(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DraftwoodError, match="not a whole Parquet"):
        read_prompts(path)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'prompt\tanswer\n"Open\tx\nTwo\tHe said hi"\nThree\ty\n', ['"Open', "Two", "Three"]),
        ("a.tsv", 'prompt\tsize in "\n"Open\t1\nTwo"\t2\n', ['"Open', 'Two"']),
        ("a.tsv", 'prompt\tanswer\n"One, two"  \tx\n"Say ""hi""" ', ["One, two", 'Say "hi"']),
        ("a.tsv", 'prompt\tanswer\n"Open\tx\n"Two\nlines"\ty\n', ['"Open', "Two\nlines"]),
        ("a.csv", "```csv\nprompt\nHello\n```\n", ["Hello"]),
        ("a.csv", "Instruction,,\nid,prompt,category\n1,Hello,qa\n", ["Hello"]),
        ("a.csv", "instruction,input,history\nDefine,prompt,[]\n,Only this,\n", ["Define\n\nprompt", "Only this"]),
        ("a.json", '{"instruction": "Double", "input": 0}', ["Double\n\n0"]),
        ("a.json", '{"prompt": "Hi", "system": {"os": "Linux"}}', ["Hi"]),
        ("a.json", '{"turns": 2, "conversations": [{"from": "human", "value": "Hi"}]}', ["Hi"]),
        ("a.json", '{"conversations": [{"role": "human", "content": "Hi"}, {"role": "gpt", "content": "A"}]}', ["Hi"]),
        ("a.json", '[{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "A"}]', ["Hi"]),
    ],
)
def test_files_that_resemble_another_form(tmp_path, name, content, expected):
    assert texts(tmp_path / name, content) == expected


def test_a_system_column_is_part_of_the_prompt(tmp_path):
    (tmp_path / "a.csv").write_text("system,prompt\nBe brief.,Hi\n,Bare\n")
    found = [[(each["role"], each["content"]) for each in row.messages] for row in read_prompts(tmp_path / "a.csv")]
    assert found == [[("system", "Be brief."), ("user", "Hi")], [("user", "Bare")]]


def test_tsv_rows_are_read_as_typed(tmp_path):
    rows = ['"To be" is from which play?', '"An open quote', "Plain", 'A nail of 5"', '"Whole"']
    assert texts(tmp_path / "a.tsv", "prompt\tcategory\n" + "".join(f"{row}\tx\n" for row in rows)) == rows
    with pytest.raises(DraftwoodError, match="line 3: it opens a quote"):
        texts(tmp_path / "a.tsv", "\n".join(["prompt", *rows]))


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheets_tsv_keeps_its_quoting(tmp_path, quoting):
    prompts = ['Say "hi"', "Two\nlines", "A\ttab", "Plain"]
    for order in (1, -1):
        rows = [row[::order] for row in [["prompt", "category"], *([prompt, "x"] for prompt in prompts)]]
        csv.writer(file := io.StringIO(), "excel-tab", quoting=quoting).writerows(rows)
        assert texts(tmp_path / "a.tsv", file.getvalue()) == prompts


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_bytes_that_are_not_text_are_refused(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("One\nTwo\n", encoding)
    with pytest.raises(DraftwoodError, match=r"NUL.*byte-order mark"):
        read_prompts(tmp_path / "a.txt")
