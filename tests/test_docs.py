import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import scripted_model
import serving
import tiny
import typer
from command import call
from paths import ROOT

from draftwood import cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_benchmark_tables_show_the_stored_results():
    tables = runpy.run_path(ROOT / "benchmarks" / "tables.py")
    shown = set()
    for page in map(Path.read_text, tables["PAGES"]):
        assert tables["regenerated"](page) == page, "Run `make benchmarks`."
        shown |= {name for match in tables["MARKED"].finditer(page) for name in match[3].split()}
    figures = runpy.run_path(ROOT / "benchmarks" / "measure.py")["FIGURES"]
    assert shown == {path.stem for path in tables["RESULTS"].iterdir()} == set(figures)
    results = {name: tables["load"](name) for name in shown}
    assert all(figures[name].items() <= result.items() for name, result in results.items())
    assert len({(result["revision"], result["machine"]) for result in results.values()}) == 1
    assert len((ROOT / "docs" / "benchmarks.md").read_text().splitlines()) <= 200


def blocks(page, *languages):
    """Each fenced block's language and text, unless a comment before it says why it is not run."""
    found = re.findall(r"^(<!-- not run: .*? -->\n)?```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert all(language for _, language, _ in found), "A block has no language."
    return [(language, text) for skipped, language, text in found if language in languages and not skipped]


def shell_lines(text):
    return text.replace("\\\n", " ").splitlines()


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, target, networks):
    """For the names in the docs."""
    infill = [f"<|fim_{part}|>" for part in ("prefix", "suffix", "middle")]
    scripted = scripted_model.write(tmp_path_factory.mktemp("scripted"), more_specials=infill)
    return {
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": scripted,
        "HuggingFaceTB/SmolLM3-3B": scripted,
        "HuggingFaceTB/SmolLM2-360M-Instruct": target,
        "examples/drafters/smollm2-360m-domino": networks["domino"],
        "gpt2": target,
    }


@pytest.mark.filterwarnings("ignore::draftwood.DraftwoodWarning")
@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, "bash", "python")], ids=lambda page: page.name)
def test_the_examples_run(page, stand_ins, tmp_path, capsys, monkeypatch):
    """In order, as a reader would run them. A server stays up for the rest of its page."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("DRAFTWOOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("draftwood.cli.bench.PAPERS_MODEL", str(stand_ins[cli.bench.PAPERS_MODEL]))
    monkeypatch.setattr("draftwood.loading.loaded.machine_costs", lambda *_: tiny.COSTS)
    monkeypatch.setattr("draftwood.train.run.time_limit", lambda _: 1)
    changes, variables = dict(stand_ins), {"__name__": __name__}
    with ExitStack() as servers:
        for language, text in blocks(page, "bash", "python"):
            for name, stand_in in changes.items():
                text = text.replace(name, str(stand_in))
            if language == "python":
                exec(text, variables)
                continue
            for line in shell_lines(re.sub(r"--minutes \d+", "--minutes 0.03", text)):
                program, *words = shlex.split(line, comments=True)
                monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n" * ("chat" in words)))
                if program != "draftwood":
                    subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True, timeout=120)
                elif words[0] == "serve":
                    server = servers.enter_context(serving.serve(tmp_path, *words[1:], keys=()))
                    changes["http://127.0.0.1:8000"] = server.url
                else:
                    status, _, err = call(capsys, *words)
                    assert status == 0, f"{line}\n{err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_that_cannot_run_here_have_real_flags(page):
    for line in (line for _, text in blocks(page, "sh") for line in shell_lines(text)):
        if found := re.search(r"(?:^|-m )draftwood (.*)", line):
            words, command = shlex.split(found[1], comments=True), typer.main.get_command(cli.app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
            assert {word for word in words if word.startswith("--")} <= flags, line


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_traced_round_names_what_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    rows = re.findall(r"^\| `([\w/]+\.\w+)` \| `([\w.:]+)` \|", page, re.MULTILINE)
    assert len(rows) > 20
    for path, name in rows:
        source = (ROOT / ("" if path.startswith("csrc") else "src/draftwood") / path).read_text()
        assert all(re.search(rf"(class|def|void) {part}\b", source) for part in name.split(".")), (path, name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    for path in re.findall(r"`(\w+/[\w/]+\.(?:py|h|cpp))`", prose(page)):
        assert (ROOT / path).exists() or (ROOT / "src/draftwood" / path).exists() or "MODEL_TYPE" in path, path
