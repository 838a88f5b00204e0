"""Writing a grammar in llguidance's dialect of Lark. Each method returns an expression for use in later rules."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from draftwood.core.errors import DraftwoodError
from draftwood.text.grammars.schema_defaults import as_meant

# Text that a tokenizer may have a special token for. DeepSeek's and MiniMax's are only a part of a tag.
MARKER = re.compile(r"(\]<\]minimax\[>\[|｜DSML｜|<(?!/?｜DSML｜)[^<>]+>|\[/?[A-Z_]+\])")  # noqa: RUF001
PADDING, NEWLINES, ANY_TEXT = r"/[ \n]/?", r"/\n{1,2}/?", "/(?s:.*)/"
# A space may follow a comma or a colon, and nothing else. Given more, a small model pads until its tokens run out.
_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def with_options(schema: Mapping[str, Any], strict: bool) -> dict[str, Any]:
    """What llguidance should compile for a schema that a user gave."""
    return as_meant(schema, strict) | {"x-guidance": _WHITESPACE | {"lenient": not strict}}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class LarkRules:
    def __init__(self, special_token: Callable[[str], int | None]) -> None:
        """llguidance matches a special token by its id, and never by its text."""
        self._special_token = special_token
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self.subgrammars: dict[str, str] = {}  # by name; they must be compiled along with `source`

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

    def for_subgrammar(self) -> "LarkRules":
        return LarkRules(self._special_token)

    def subgrammar(self, source: str) -> str:
        name = f"subgrammar_{len(self.subgrammars)}"
        self.subgrammars[name] = source
        return f"@{name}"

    def either(self, options: Iterable[str]) -> str:
        if not (distinct := dict.fromkeys(options)):  # an empty rule would match the empty text
            raise DraftwoodError("A part of the schema allows no value at all. Remove the rules that contradict.")
        return self.rule(" | ".join(distinct))

    def literal(self, text: str) -> str:
        parts: list[str] = []
        for is_special, pieces in groupby(MARKER.split(text), lambda piece: self._special_token(piece) is not None):
            if is_special:
                parts += [f"<[{self._special_token(piece)}]>" for piece in pieces]
            elif plain := "".join(pieces):
                parts.append(quoted(plain))
        return " ".join(parts) or '""'

    def json(self, schema: Mapping[str, Any]) -> str:
        """`schema` is from `as_meant`, and holds only what may be ignored or enforced."""
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _WHITESPACE | {'lenient': True}})}")

    def enclosed(self, before: str, terminal: str, after: str) -> str:
        """The lexer never backtracks, so ordinary text around a terminal becomes a part of it."""
        head, tail = MARKER.split(before), MARKER.split(after)
        start = max((at + 1 for at, piece in enumerate(head) if self._special_token(piece) is not None), default=0)
        end = next((at for at, piece in enumerate(tail) if self._special_token(piece) is not None), len(tail))
        body = f"{quoted(''.join(head[start:]))} ({terminal}) {quoted(''.join(tail[:end]))}"
        name = self.recursive(("terminal", body), lambda: body, "TEXT")
        return f"{self.literal(''.join(head[:start]))} {name} {self.literal(''.join(tail[end:]))}"

    def text_until(self, end: str, conditions: Sequence[str] = ()) -> str:
        """Any text that does not contain `end`, and then `end`, which may start with whitespace.

        The text must also match each terminal in `conditions`.
        """
        without_end = f"~({ANY_TEXT} {quoted(end.strip())} {ANY_TEXT})"
        return self.enclosed("", " & ".join([ANY_TEXT, *conditions, without_end]), end)

    def members(self, members: Sequence[tuple[str, bool]], separator: str, may_be_empty: bool = True) -> str:
        """Expressions in order, each with whether it is required."""
        later = '""'  # what may follow a member
        first = later if may_be_empty else ""
        for member, required in reversed(members):
            first = self.rule(f"{member} {later}" + (f" | {first}" if first and not required else ""))
            later = self.rule(f"({separator} {member}){'' if required else '?'} {later}")
        return first

    def repeated(self, item: str, separator: str, fewest: int = 0, most: int | None = None) -> str:
        if most == 0:
            return '""'
        count = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({separator} {item}){count}"
        return self.rule(items if fewest else f"({items})?")
