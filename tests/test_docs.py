import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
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
