"""Fitting the Lark grammar of a custom tool's input into a call.

Most dialects write that input as a JSON string, where a line break is `\\n`. So each terminal gets the escapes of the
characters that it matches, in place of those characters.

llguidance's lexer never backtracks. `/.*/` would take the backslash of a `\\n` that follows it, or a closing tag, and
then fail. To avoid that, every rule that is not recursive becomes a terminal too.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from draftwood.core.errors import DraftwoodError
from draftwood.text.grammars.lark import quoted

WHOLE = "RULE_START"
_ESCAPES = {'"': r'\\"', "\\": r"\\\\", "\n": r"\\n", "\r": r"\\r", "\t": r"\\t"}  # as patterns
_UNESCAPED = r'[^"\\\x00-\x1f]'
_TOKENS = re.compile(
    r"""(?P<comment>(?://|\#)[^\n]*)
    |(?P<first>"(?:\\.|[^"\\])+")\s*\.\.\s*(?P<last>"(?:\\.|[^"\\])+")
    |"(?P<string>(?:\\.|[^"\\])*)"
    |/(?P<pattern>(?:\\.|[^/\\])+)/(?P<flags>[a-z]*)
    |%import\s+common(?:\.(?P<name>\w+)(?:\s*->\s*(?P<alias>\w+))?|\s*\((?P<names>[^)]*)\))
    |(?P<unsupported>%json|%regex)""",
    re.VERBOSE | re.DOTALL,
)
_NAMES = re.compile(
    r"""(?://|\#)[^\n]*|"(?:\\.|[^"\\])*"i?|/(?:\\.|[^/\\])+/[a-z]*|(?P<directive>%[^\n]*)|(?P<label>->\s*\w+)
    |^[ \t]*[?!]?(?P<defined>\w+)(?:\.-?\d+)?[ \t]*:|\b(?P<used>_?[a-z]\w*)""",
    re.VERBOSE | re.MULTILINE,
)
# The parts of a pattern: first those that match no character themselves, then those that match one.
_PIECES = re.compile(
    r"""(?P<structure>\(\?[a-zA-Z-]*[:)]|\(\?P?<\w+>|\{[\d,]+\}|\\[AzbB]|[()|*+?^$])
    |\\[pPxu]\{[^}]*\}|\\x\w{2}|\\u\w{4}|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|.""",
    re.VERBOSE | re.DOTALL,
)
# Those of Lark's common terminals that can match a character that JSON escapes.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#.*",
    "SQL_COMMENT": r"--.*",
    "CPP_COMMENT": r"\/\/.*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}


def json_escaped(grammar: str) -> str:
    definitions, is_regular = with_rules_as_terminals(grammar)
    return _TOKENS.sub(_token, definitions) + f"\nstart: {WHOLE}" * is_regular


def with_rules_as_terminals(grammar: str) -> tuple[str, bool]:
    """The new definitions, and whether `start` is one of those rules. If so, it is now the terminal `WHOLE`."""
    uses: dict[str, set[str]] = {}  # for each rule, the rules that it names
    used: set[str] = set()
    for found in _NAMES.finditer(grammar):
        if found["directive"] and "ignore" in found["directive"]:  # which applies between terminals, not inside them
            return grammar, False
        if defined := found["defined"]:
            used = uses.setdefault(defined, set()) if defined.islower() else set()
        elif found["used"]:
            used.add(found["used"])
    regular: set[str] = set()
    with suppress(CycleError):
        (order := TopologicalSorter(uses)).prepare()
    while ready := order.get_ready():  # a cycle blocks only the rules that lead to it
        regular.update(ready)
        order.done(*ready)

    def renamed(found: re.Match[str]) -> str:
        if (name := found["defined"] or found["used"]) in regular:
            return f"RULE_{name.upper()}{':' * bool(found['defined'])}"
        return "" if found["label"] else found[0]

    return _NAMES.sub(renamed, grammar), "start" in regular


def _token(found: re.Match[str]) -> str:
    if found["unsupported"]:
        raise DraftwoodError(f"A tool's grammar cannot use {found[0]} with this model. Write that part as rules.")
    if found["first"]:
        return _pattern("[" + "-".join(rf"\x{{{ord(_text(found[end])[0]):x}}}" for end in ("first", "last")) + "]", "")
    if found["string"] is not None:
        return quoted(json.dumps(_text(found[0]), ensure_ascii=False)[1:-1])
    if found["pattern"]:
        return _pattern(found["pattern"], found["flags"])
    if found["name"]:
        return _import(found["name"], found["alias"] or found["name"])
    return "\n".join(_import(name, name) for name in re.findall(r"\w+", found["names"] or ""))


def _text(literal: str) -> str:
    as_json = re.sub(r"\\.", lambda escape: r"\u00" if escape[0] == r"\x" else escape[0], literal)
    try:
        return str(json.loads(as_json, strict=False))
    except ValueError:
        raise DraftwoodError(f"The grammar has a string with an unknown escape: {literal[:40]}.") from None


def _import(name: str, alias: str) -> str:
    return f"{alias}: {_pattern(_COMMON[name], '')}" if name in _COMMON else f"%import common.{name} -> {alias}"


def _pattern(pattern: str, flags: str) -> str:
    dot_matches_all = "s" in flags or re.search(r"\(\?[a-z]*s[a-z]*[:)]", pattern)

    def piece(found: re.Match[str]) -> str:
        text = found[0]
        if found["structure"] or (len(text) == 1 and text not in _ESCAPES and text != "."):
            return text
        if text == ".":
            text = r"[\s\S]" if dot_matches_all else r"[^\n]"
        return f"(?:{'|'.join([f'[{text}&&{_UNESCAPED}]', *_escapes_of(text)])})"

    return f"/{_PIECES.sub(piece, pattern)}/{flags}"


@lru_cache(maxsize=1024)
def _escapes_of(piece: str) -> list[str]:
    """The escapes of the characters that it matches. pydantic has Rust's regular expressions, as llguidance does."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema  # only the server takes such grammars

    try:
        validator = SchemaValidator(core_schema.str_schema(pattern=piece))
    except SchemaError:  # llguidance will say what is wrong with it
        return []
    return [escape for character, escape in _ESCAPES.items() if validator.isinstance_python(character)]
