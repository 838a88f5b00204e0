import re
import runpy

import pytest
from paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_benchmark_tables_show_the_stored_results():
    tables = runpy.run_path(ROOT / "benchmarks" / "tables.py")
    page = tables["PAGE"].read_text()
    assert tables["regenerated"](page) == page, "Run `make benchmarks`."
    shown = {name for match in tables["MARKED"].finditer(page) for name in match[3].split()}
    assert shown == {path.stem for path in tables["RESULTS"].iterdir()}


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
