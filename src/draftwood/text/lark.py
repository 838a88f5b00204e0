"""Writing a grammar in llguidance's dialect of Lark. Each method returns an expression for use in later rules."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

MARKER = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")  # text that a tokenizer may have a special token for
PADDING, NEWLINES, ANY_TEXT = r"/[ \n]/?", r"/\n{1,2}/?", "/(?s:.*)/"
# A space may follow a comma or a colon, and nothing else. Given more, a small model pads until its tokens run out.
_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def with_options(schema: Mapping[str, Any], strict: bool) -> dict[str, Any]:
    return {**schema, "x-guidance": _WHITESPACE | {"lenient": not strict}}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class LarkRules:
    def __init__(self, special_token: Callable[[str], int | None]) -> None:
        """llguidance matches a special token by its id, and never by its text."""
        self._special_token = special_token
        self._lines: list[str] = []
        self._names: dict[object, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str) -> str:
        return self.recursive(body, lambda: body)

    def recursive(self, key: object, body: Callable[[], str], prefix: str = "rule") -> str:
        """One rule for each `key`. While `body` runs, it may ask for this same rule."""
        if key not in self._names:
            self._names[key] = name = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{name}: {body()}")
        return self._names[key]

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def literal(self, text: str) -> str:
        parts, plain = [], ""
        for piece in MARKER.split(text):
            if (token := self._special_token(piece)) is None:
                plain += piece
            else:
                parts += [_quoted(plain)] * bool(plain) + [f"<[{token}]>"]
                plain = ""
        return " ".join(parts + [_quoted(plain)] * bool(plain or not parts))

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(with_options(schema, strict=False))}")

    def text_until(self, end: str, shortest: int = 0, longest: int | None = None) -> str:
        """Any text that does not contain `end`, and then `end`, which may start with whitespace."""
        text = f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/"
        text += f" & ~({ANY_TEXT} {_quoted(end.strip())} {ANY_TEXT})"
        token = self._special_token(end.strip())
        # The lexer never backtracks, so an ordinary `end` must be in the same terminal as the text.
        spelled = end if token is None else end.removesuffix(end.strip())
        body = f"({text}) {_quoted(spelled)}" if spelled else text
        terminal = self.recursive(("terminal", body), lambda: body, "TEXT")
        return terminal if token is None else f"{terminal} <[{token}]>"

    def members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Expressions in order, each with whether it is required."""
        first = later = '""'
        for member, required in reversed(members):
            first = self.rule(f"{member} {later}" + ("" if required else f" | {first}"))
            later = self.rule(f"({separator} {member}){'' if required else '?'} {later}")
        return first

    def repeated(self, item: str, separator: str, fewest: int = 0, most: int | None = None) -> str:
        if most == 0:
            return '""'
        count = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({separator} {item}){count}"
        return self.rule(items if fewest else f"({items})?")
