import json
from collections import Counter
from pathlib import Path

import internals
import pytest
import tiny
from command import call

from draftwood import DraftwoodError
from draftwood.bench import load_prompts
from draftwood.bench.papers import _search, with_budget
from draftwood.bench.trials import Trial, summarize
from draftwood.core.errors import DraftwoodWarning
from draftwood.costs.table import Costs, Curve
from draftwood.engine.engine import Engine
from draftwood.engine.model_runner import ModelRunner
from draftwood.text.prompt_files import read_prompts

TEXTS = ["Café, please", 'Say "hi"']
FILES = {
    "turns.jsonl": '{"turns": ["Café, please", "More"]}\n\n{"turns": ["Say \\"hi\\""]}\n',
    "prompt.json": json.dumps([{"prompt": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "messages.jsonl": "\n".join(
        json.dumps({"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}]})
        for text in TEXTS
    ),
    "table.csv": 'id,Prompt\n1,"Café, please"\n,\n2,"Say ""hi"""\n',
    "titled.csv": 'My prompts\n\nprompt;id\nCafé, please;1\n"Say ""hi""";2',
    "quoted.csv": '"Source, year",prompt,id\nx,"Café, please",1\ny,"Say ""hi""",2',
    "column.tsv": 'prompt\nCafé, please\nSay "hi"',
    "lines.txt": 'Café, please\n\nSay "hi"\n',
}


@pytest.fixture
def bench(target, similar, capsys, tmp_path):
    (tmp_path / "prompts.csv").write_text('category,prompt\n[red]a\x1b[2J,one\nb,two\nb,"three three"\n')
    common = ["--drafter", similar, "--prompts", tmp_path / "prompts.csv", "--max-tokens", 30, "--device", "cpu"]
    return lambda *arguments: call(capsys, "bench", target, *common, *arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", FILES)
def test_prompt_files_as_people_save_them(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert [each.messages for each in read_prompts(tmp_path / name)] == [
        [{"role": "user", "content": t}] for t in TEXTS
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"text": "b"}', "line 2: no prompt"),
        ("a.jsonl", b'{"turns": [5]}', "line 1: turns must hold text"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: each message needs"),
        ("a.json", b"[" * 10**5, "line 1: not valid JSON"),
        ("a.csv", b"question\nWhy?", "no column is named 'prompt'"),
        ("a.csv", b"prompt\nfine\nwell, no", "line 3: 2 cells under 1"),
        ("a.txt", b"fine\ncaf\xe9", "line 2: not UTF-8"),
        ("a.txt", b"\n \n", "no prompts"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_prompt_file_names_the_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DraftwoodError, match=message):
        read_prompts(tmp_path / name)


def test_table_json_and_plot(bench, tmp_path):
    files = ["--out", tmp_path / "out.json", "--plot", tmp_path / "out.svg"]
    status, out, _ = bench("--method", "auto", "--method", "chain:depth=2", "--batch", 1, "--batch", 2, *files)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (status, report["version"], report["simulated"]) == (0, 1, False)
    assert "[red]a\\x1b[2J" in out
    assert len(report["summary"]) == 3 * 3 + 3
    assert all(row["identical"] for row in report["summary"])
    assert min(row["tokens_per_round"] for row in report["summary"] if row["method"] == "chain:depth=2") > 1
    assert "chain:depth=2" in (tmp_path / "out.svg").read_text()


def test_a_changed_output_fails_the_run(bench, monkeypatch):
    monkeypatch.setattr(ModelRunner, "run", corrupting(ModelRunner.run))
    status, out, err = bench("--method", "chain")
    assert status == 1
    assert "DIFFERS" in out
    assert "chain differs from plain decoding on" in err


def corrupting(run):
    def corrupted(*arguments):
        output = run(*arguments)
        output.sampled.rows[1:, 7] += 100
        return output

    return corrupted


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_simulation_counts_what_a_real_run_does(bench, costs, temperature):
    arguments = ["--method", "chain:depth=3", "--temperature", temperature, "--json"]
    real, simulated = (json.loads(bench(*arguments, *extra)[1]) for extra in ([], ["--costs", costs]))
    counts = [[(each["tokens"], each["rounds"], each["rows"]) for each in run["trials"]] for run in (real, simulated)]
    assert counts[0] == counts[1]
    assert simulated["simulated"]
    assert simulated["summary"][0]["tokens_per_second"] == pytest.approx(1 / tiny.COSTS.verify(1))


def test_speedup_is_a_ratio_of_totals():
    def trial(method, tokens, seconds):
        return Trial(method, 1, [0], "a", tokens, 5, 5, 5, {"draft": 0, "build": 0, "verify": seconds, "commit": 0})

    pairs = [trial("plain", 10, 10), trial("x", 10, 2), trial("plain", 30, 30), trial("x", 30, 18)]
    _, ours = summarize(pairs)
    assert (ours.speedup, ours.tokens_per_round, ours.interval) == (2, 4, None)
    # Leaving out one of six trials gives 110 / 58 or 90 / 42. So the log's standard error is 5 ** 0.5 times half the
    # log of their ratio, and t is 2.5706.
    factor = (90 / 42 / (110 / 58)) ** (2.5706 * 5**0.5 / 2)
    assert summarize(3 * pairs)[1].interval == pytest.approx((2 / factor, 2 * factor), rel=1e-3)


def test_the_built_in_sets(tmp_path, monkeypatch):
    standard, short, long = (load_prompts(Path(name)) for name in ("standard", "short", "long"))
    categories = [each.category for each in standard]
    assert (len(set(categories)), categories) == (8, 6 * categories[:8])
    texts = [each.messages[0]["content"] for each in (*standard, *long, *load_prompts(None))]
    assert (len(set(texts)), len(short)) == (48 + 3 + 8, 36)
    monkeypatch.chdir(tmp_path)
    Path("standard").write_text("My own")
    assert [each.messages[0]["content"] for each in load_prompts(Path("standard"))] == ["My own"]
    with pytest.raises(DraftwoodError, match="a built-in set: standard"):
        load_prompts(Path("standart"))


@pytest.mark.parametrize("extra", [[], ["--costs", "h200"]])
def test_a_batch_that_is_kept_full_never_drains(bench, tmp_path, extra):
    (tmp_path / "prompts.csv").write_text("\n".join(["prompt", *(f"text {'ab' * i}" for i in range(13))]))
    status, out, _ = bench("--method", "chain", "--batch", 2, "--keep-full", "--json", *extra)
    trials = [each for each in json.loads(out)["trials"] if each["method"] == "chain"]
    assert (status, [len(each["prompts"]) for each in trials]) == (0, [2, 2, 2, 2, 5])
    assert all(each["rounds"] == 2 * each["passes"] > 0 for each in trials)
    assert json.loads(out)["summary"][1]["interval"]


def test_a_changed_output_fails_a_full_batch_too(bench, monkeypatch, tmp_path):
    (tmp_path / "prompts.csv").write_text("prompt\na\nb\nc\nd")
    monkeypatch.setattr(ModelRunner, "run", corrupting(ModelRunner.run))
    assert "DIFFERS" in bench("--method", "chain", "--batch", 2, "--keep-full")[1]


def test_the_papers_are_compared_at_their_defaults_at_equal_budgets_and_at_their_best(bench, tmp_path):
    files = ["--out", tmp_path / "out.json", "--plot", tmp_path / "out.svg"]
    with pytest.warns(DraftwoodWarning, match="taps is left out: taps needs a scorer"):
        status, out, _ = bench("--papers", "--budget", 3, "--costs", "h200", "--max-tokens", 6, *files)
    report = json.loads((tmp_path / "out.json").read_text())
    settings = Counter(each["setting"] for each in report["papers"])
    assert (status, settings) == (0, {"published defaults": 7, "budget 3": 6, "best for this machine": 7})
    rows = {each["method"]: each["rows_per_round"] for each in report["summary"] if each["category"] is None}
    assert all(1 < rows[each["method"]] <= 4 for each in report["papers"] if each["setting"] == "budget 3")
    assert rows["eagle"] > 20
    assert all(":" in each["method"] for each in report["papers"] if each["setting"] == "best for this machine")
    assert all(setting in out and setting in (tmp_path / "out.svg").read_text() for setting in settings)


def test_the_papers_need_no_model_and_are_also_priced_on_a_gpu(target, similar, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("draftwood.cli.bench.PAPERS_MODEL", str(target))
    monkeypatch.setattr("draftwood.bench.papers.PAPERS", ("chain",))
    monkeypatch.setattr("draftwood.loading.loaded.machine_costs", lambda *_: tiny.COSTS)
    (tmp_path / "a.txt").write_text("One\nTwo")
    options = ["--papers", "--drafter", similar, "--prompts", tmp_path / "a.txt", "--max-tokens", 12]
    assert "H200, simulated" in call(capsys, "bench", *options, "--out", tmp_path / "out.json")[1]
    real = json.loads((tmp_path / "out.json").read_text())
    simulated = json.loads(call(capsys, "bench", *options, "--costs", "h200", "--json")[1])
    ours, theirs = ({each["method"]: each for each in run["summary"]}["chain"] for run in (real, simulated))
    assert ours["repriced_speedup"] == pytest.approx(theirs["speedup"])
    assert (ours["identical"], len(real["papers"])) == (True, 2)
    assert "Give a MODEL" in call(capsys, "bench")[2]


@pytest.mark.parametrize("start", [(1, 1), (2, 2), (32, 8)])
def test_the_search_follows_a_ridge_to_the_best_budget_and_depth(start):
    def speed(budget, depth):  # a budget pays only as far as the depth allows, and the other way round
        return min(budget, 2 * depth, 8) - budget / 10 - depth / 10 + min(budget, 4 * depth, 8) / 2

    assert _search((1, 2, 4, 8, 16, 32), (1, 2, 4, 8), *start, speed) == (8, 4)


def test_a_shallow_tree_can_use_its_whole_budget():
    assert with_budget("eagle", 4, 1) == "eagle:total_token=5,depth=0,top_k=4"


def test_methods_do_not_starve_each_other_of_the_drafters_cache(bench, monkeypatch):
    def tokens_per_round(*depths):
        methods = [f"--method=chain:depth={depth}" for depth in depths]
        return json.loads(bench(*methods, "--limit", 1, "--json")[1])["summary"][-1]["tokens_per_round"]

    internals.limit_caches(monkeypatch, drafter=5)
    assert tokens_per_round(2, 3, 4, 5, 6) == tokens_per_round(6) > 1.2


def test_a_tree_too_dear_for_the_machine_is_explained(bench, tmp_path):
    linear = Curve([1, 2], [0], [[1.0, 2.0]])
    Costs(linear, Curve.constant(0), Curve.constant(0)).save(tmp_path / "costs.json")
    out = bench("--method", "eagle", "--costs", tmp_path / "costs.json")[1]
    assert "eagle is slower than plain because its" in out
    assert "An interval needs at least 5 batches" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", 4], "--budget does nothing without --papers"),
        (["--against-model", "x"], "without --against"),
        (["--against", "127.0.0.1:1", "--papers"], "--papers is for comparing methods"),
        (["--against", "127.0.0.1:1", "--batch", 1, "--batch", 2], "one --method and one --batch"),
        (["--against", "127.0.0.1:1", "--batch", 4], "--batch 4 needs as many prompts, and there are 3"),
        (["--against", "file:///tmp"], "it needs http or https"),
        (["--against", "http://me:secret@127.0.0.1"], "no password"),
        (["--keep-full", "--batch", 2], "at least 4 prompts, and there are 3"),
    ],
)
def test_options_that_cannot_work_are_refused(bench, arguments, message):
    status, _, err = bench(*arguments)
    assert (status, message in err, "secret" in err) == (1, True, False)


def test_it_does_not_overwrite_its_prompts(bench, tmp_path):
    status, _, err = bench("--out", tmp_path / "prompts.csv")
    assert (status, "one of this command's inputs" in err) == (1, True)


def test_a_batch_that_cannot_fit_is_refused_before_any_runs(bench, monkeypatch):
    internals.limit_caches(monkeypatch, target=8)
    monkeypatch.delattr(Engine, "step")
    assert "cannot hold a batch of 9" in bench("--method", "chain", "--batch", 1, "--batch", 9)[2]


def test_lookup_does_not_remember_the_prompts_that_fill_the_last_batch(bench, tmp_path):
    def last_trial(*prompts):
        (tmp_path / "prompts.csv").write_text("\n".join(["prompt", *prompts]))
        trial = json.loads(bench("--drafter", "lookup", "--method", "chain", "--batch", 2, "--json")[1])["trials"][-1]
        return trial["tokens"], trial["rounds"]

    assert last_trial("one", "two", "three") == last_trial("three", "one")
