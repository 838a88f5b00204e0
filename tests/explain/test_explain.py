import re
from collections import Counter
from html.parser import HTMLParser

import pytest
from command import call

from draftwood import SamplingParams
from draftwood.explain.page import render_page
from draftwood.explain.rounds import NodeRecord, RoundRecord

MARKUP = '</div><script>alert("x")</script><img src=x onerror=alert(1)> {{ 7*7 }} &amp; [bold]'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.classes, self.texts, self.inside = Counter(), Counter(), {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.classes[dict(attributes).get("class")] += 1
        self.inside = dict(attributes).get("id") if tag == "div" else self.inside

    def handle_endtag(self, tag):
        self.inside = None if tag == "div" else self.inside

    def handle_data(self, data):
        self.texts[self.inside] = self.texts.get(self.inside, "") + data


@pytest.mark.parametrize("method", ["ddtree:budget=6", "chain:depth=24", "plain"])
def test_the_terminal_and_the_page_agree_with_the_run(make, target, similar, costs, capsys, tmp_path, method):
    options = ["--drafter", similar, "--method", method, "--costs", costs, "--max-tokens", 30, "--device", "cpu"]
    status, out, _ = call(capsys, "explain", target, MARKUP, "--raw", "--html", tmp_path / "page.html", *options)
    [output] = make(similar, method).generate(MARKUP, SamplingParams(max_tokens=30))
    stats, page = output.stats, Page((tmp_path / "page.html").read_bytes().decode())
    assert (status, out.count("\nRound "), len(re.findall(r"\d accepted\n", out))) == (0, stats.rounds, stats.accepted)
    assert out.count("── ") == stats.drafted
    assert all(character.isprintable() for character in out.replace("\n", ""))
    assert (page.texts["prompt"], page.texts["answer"]) == (MARKUP, output.text)
    assert (page.tags["rect"], page.tags["circle"]) == (stats.rounds + stats.drafted, stats.rounds)
    assert page.classes["accepted"] == stats.rounds + stats.accepted


def test_model_text_stays_text():
    def page(text):
        root = NodeRecord(text, 0, 1, 1, True, [NodeRecord(text, 1, 0.5, 0.5, False)])
        return Page(render_page([RoundRecord(1, text, 1, text, root, 2, [1.0, 2.0])], text, {"Model": text}))

    assert page(MARKUP).tags == page("harmless").tags
    assert page(MARKUP).texts["answer"] == MARKUP
