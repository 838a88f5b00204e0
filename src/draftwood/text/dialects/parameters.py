"""Grammar rules for a tool's parameters, in the dialects that do not write arguments as JSON."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from draftwood.core.errors import DraftwoodError
from draftwood.text.grammars.escaping import WHOLE, json_escaped, with_rules_as_terminals
from draftwood.text.grammars.lark import ANY_TEXT, LarkRules, quoted
from draftwood.text.grammars.schema import Schema, as_mapping, bounds, branches, describe_place, properties
from draftwood.text.grammars.string_formats import FORMATS

# A pattern's escapes, character classes and single characters.
_PIECES = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|.", re.DOTALL)


@dataclass(frozen=True)
class Field:
    """Where a subschema is, within the parameters of a function."""

    root: Schema
    strict: bool
    grammar: str = ""  # see `Function`
    place: str = ""

    def inside(self, name: str) -> "Field":
        return replace(self, place=f"{self.place}.{name}" if self.place else name)

    def cannot_enforce(self, keyword: str) -> None:
        """Raises if the function is strict."""
        if self.strict:
            raise DraftwoodError(
                f"The keyword {keyword!r} of {describe_place(self.place)} cannot be enforced in this model's syntax "
                "for calls. Leave it out, or make the tool's strict false."
            )

    def require_plain(self, branch: Schema, *keywords: str) -> None:
        """The branch must have none of `keywords`, and nothing that `branches` could not merge."""
        unmerged = [key for part in branch.get("allOf", ()) for key in part]
        for keyword in [each for each in keywords if each in branch] + unmerged:
            self.cannot_enforce(keyword)


def object_rule(
    rules: LarkRules,
    branch: Schema,
    field: Field,
    member: Callable[[str, object, Field], str],
    names: str,
    separator: str,
    alphabetical: bool = False,
) -> str:
    """An expression for an object's members: the listed ones in order, and then any others that it allows.

    `member` gives the expression for one, from a terminal for its name and the schema of its value. `names` is a
    pattern for the names that the dialect can write.
    """
    field.require_plain(branch, "patternProperties", "enum")
    listed = [each for each in properties(branch) if branches(each[1], field.root)]
    if alphabetical:
        listed.sort(key=lambda each: each[0].lower())
    for name in (name for name, *_ in listed if not re.fullmatch(names, name)):
        field.inside(name).cannot_enforce("properties")
    members = [(member(quoted(name), each, field.inside(name)), needed) for name, each, needed in listed]
    required = sum(needed for _, needed in members)
    fewest, most = bounds(branch, "Properties")
    if fewest > max(required, 1):
        field.cannot_enforce("minProperties")
    if most == 1 and not required and members:
        return rules.either([each for each, _ in members] + ['""'] * (not fewest))
    if most is not None and most <= required:
        members = [each for each in members if each[1]]
    elif most is not None and most < len(members):
        field.cannot_enforce("maxProperties")
    room = None if most is None else max(most - len(members), 0)
    if (others := branch.get("additionalProperties", not listed)) is not False and room != 0:
        taken = " | ".join(map(quoted, [*as_mapping(branch.get("properties")), *(name for name, *_ in listed)]))
        name = f"/{names}/ & ~({taken})" if taken else f"/{names}/"
        members.append((rules.repeated(rules.rule(member(name, others, field)), separator, 1, room), False))
    return rules.members(members, separator, may_be_empty=not (fewest and members))


def raw_string(rules: LarkRules, field: Field, conditions: Sequence[str], end: str) -> str:
    """A string with no escapes, and the marker that ends it."""
    if not field.grammar:
        return rules.text_until(end, conditions)
    definitions, is_regular = with_rules_as_terminals(field.grammar)
    if not is_regular:
        return f"{rules.subgrammar(definitions)} {rules.literal(end)}"
    inner = rules.for_subgrammar()
    return rules.subgrammar(f"{inner.source(inner.text_until(end, [WHOLE]))}\n{definitions}")


def escaped_string(rules: LarkRules, grammar: str) -> str:
    """A JSON string whose text follows the grammar."""
    quote = quoted('"')
    return f"{quote} {rules.subgrammar(json_escaped(grammar))} {quote}"


def string_conditions(branch: Schema, field: Field) -> list[str]:
    """Terminals that a string must match all of. There are none if only an `enum` limits it.

    llguidance enforces `pattern` and `format` only inside JSON, so here they become regular expressions of our own.
    """
    conditions = []
    for part in (branch, *branch.get("allOf", ())):
        if "$ref" in part:
            field.cannot_enforce("$ref")
        shortest, longest = bounds(part, "Length")
        if shortest or longest is not None:
            conditions.append(f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/")
        if isinstance(pattern := part.get("pattern"), str) and pattern:
            conditions.append(_containing(pattern))
        if known := FORMATS.get(str(part.get("format"))):
            conditions.append(f"/{known}/")
    if conditions and "enum" in branch:
        conditions.append(f"({' | '.join(map(quoted, branch['enum']))})")
    return conditions


def _containing(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored. A terminal matches all of it."""
    from llguidance import regex_to_lark  # a chat without a grammar does not need llguidance

    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECES.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    terminals = []
    for pieces in alternatives:
        before = ANY_TEXT if {"^", r"\A"}.isdisjoint(pieces) else ""
        after = ANY_TEXT if {"$", r"\z"}.isdisjoint(pieces) else ""
        terminals.append(f"{before} /({regex_to_lark(''.join(pieces), 'dw')})/ {after}")
    return f"({' | '.join(terminals)})"
