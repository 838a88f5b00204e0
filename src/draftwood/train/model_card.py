"""A trained drafter's model card."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from draftwood.train.checkpoint import LOG_FILE, RECORD_FILE
from draftwood.train.evaluation import held_out_table

_TITLES = {"domino": "Domino", "dflash": "DFlash", "eagle3": "EAGLE-3"}


def model_card(report: Mapping[str, Any], on_hub: bool) -> str:
    identity, data = report["identity"], report["data"]
    model, kind = identity["model"], identity["kind"]
    mix = ", ".join(f"{count} {_text(category)}" for category, count in data["answers"].items())
    # A size of 0 does not apply to this kind of drafter.
    settings = [[name, value] for name, value in identity.items() if value != 0 or name in ("temperature", "seed")]
    lines = [
        "---",
        *([f"base_model: {json.dumps(model)}"] if on_hub else []),
        f"tags: [speculative-decoding, {kind}, draftwood]",
        "---",
        f"# {_TITLES[kind]} drafter for {_text(model)}",
        "",
        "It drafts the next tokens, which the model then verifies, so it changes the speed and never the text.",
        "",
        _code(["draftwood", "generate", model, "Why is the sky blue?", "--drafter", report["out"]]),
        "",
        "## Tokens per round on held-out prompts",
        "",
        *_table(*held_out_table(report["held_out"])),
        "",
        "## Training",
        "",
        _code(report["command"]),
        "",
        f"It learned from the model's own answers to prompts in {_text(data['file'])}: {mix}; "
        f"{data['tokens']:,} tokens in all. Answering took {data['minutes']:.0f} minutes, and {report['steps']:,} "
        f"steps of training took {report['minutes']:.0f}, on {_text(report['machine'])}. "
        f"It has {report['parameters']:,} trained parameters.",
        "",
        *([f"Data: {_text(data['credit'])}", ""] if data["credit"] else []),
        *_table(["setting", "value"], settings),
        "",
        f"`{LOG_FILE}` is the loss log, and `{RECORD_FILE}` holds this card's figures.",
    ]
    return "\n".join(lines) + "\n"


def _text(value: object) -> str:
    """Escaped, so that a user's text is never read as Markdown or HTML."""
    return re.sub(r"([\\`*\[\]<>|&#~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(value).split()))


def _code(words: Iterable[str]) -> str:
    return "\n".join(f"    {line}" for line in shlex.join(words).splitlines())


def _table(headings: list[str], rows: Iterable[Iterable[object]]) -> list[str]:
    return [f"| {' | '.join(map(_text, row))} |" for row in (headings, ["---"] * len(headings), *rows)]
