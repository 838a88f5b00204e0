"""Reading a JSON Schema as its author meant it.

By the standard, an object may have any properties beside those that its schema lists, and a model under such a
grammar invents more and more of them. So an object that lists properties, and says nothing of others, is *closed*:
it gets `"additionalProperties": false`. Whatever follows the closed schema also follows the given one.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import chain, combinations
from typing import Any

from draftwood.text.grammars.schema import (
    INSIDE,
    MAPS,
    Schema,
    as_mapping,
    one_or_many,
    referenced,
    subschemas,
    without,
)
from draftwood.text.grammars.string_formats import FORMATS

_COUNTS = tuple(f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains"))
# A schema with one of these has said by itself which properties there may be.
_OWN_RULES = {"additionalProperties", "patternProperties", "propertyNames", "enum", "const"}
_OWN_RULES |= {"dependencies", "dependentRequired", "dependentSchemas"}
_MAX_STEPS = 200_000  # spent only on schemas that apply to one value together


class _Entangled(Exception):
    """Schemas are combined in a way that cannot be followed, as through a reference back. They stay as given."""


def as_meant(schema: Schema, strict: bool) -> dict[str, Any]:
    """A copy whose objects are closed, and whose counts are integers: the standard allows `"maxLength": 20.0`."""
    root: dict[str, Any] = json.loads(json.dumps(schema))
    for _, part in subschemas(root):
        part |= {key: int(part[key]) for key in _COUNTS if isinstance(part.get(key), float) and part[key].is_integer()}
        # llguidance's own patterns for these allow 29 February in any year, and a 60th second in any minute.
        if part.get("format") in ("date", "time", "date-time") and {"enum", "const"}.isdisjoint(part):
            part.setdefault("pattern", f"^{FORMATS[part['format']]}$")
    try:
        closed: dict[str, Any] = _Closer(root, strict).closed(root, [])
    except (_Entangled, RecursionError):
        return root
    return closed


class _Closer:
    """Several schemas may apply to one value, through `allOf` or beside a `$ref` or `anyOf`.

    They are each other's *peers*. A schema is closed around its peers' properties too, or nothing would match both.
    """

    def __init__(self, root: Schema, strict: bool) -> None:
        self._root = root
        self._strict = strict
        self._steps = 0

    def closed(self, schema: Any, peers: Sequence[Any]) -> Any:
        self._charge(len(peers))
        if not isinstance(schema, dict):
            return schema
        result = self._with_closed_parts(schema, peers)
        if {*MAPS, *INSIDE}.isdisjoint(schema):
            return result
        together = list(self._applying([schema, *peers]))
        others = together[1:]
        for keyword in MAPS:
            if isinstance(found := schema.get(keyword), dict):
                result[keyword] = {
                    name: self.closed(each, self._of_property(others, name) if keyword == "properties" else [])
                    for name, each in found.items()
                }
        for keyword in INSIDE:
            if (found := schema.get(keyword)) is not None:
                inner = _of_other_properties(others) if keyword == "additionalProperties" else _of_items(others)
                each_closed = [self.closed(each, inner) for each in one_or_many(found)]
                result[keyword] = each_closed if isinstance(found, list) else each_closed[0]
        names = dict.fromkeys(chain.from_iterable(map(_names, together)), True)
        if as_mapping(schema.get("properties")) and not any(_allows_others(each, len(names)) for each in together):
            self._charge(len(names) - len(schema["properties"]))
            result["properties"] |= {name: True for name in names if name not in result["properties"]}
            result["additionalProperties"] = False
        return result

    def _with_closed_parts(self, schema: Schema, peers: Sequence[Any]) -> dict[str, Any]:
        """A copy in which the schemas that apply to the same value are closed."""
        result = dict(schema)
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(parts := schema.get(keyword), list):
                around = [*peers, without(schema, keyword)]
                # Closed apart, two options could look exclusive to llguidance, and yet both match one answer.
                shared = keyword == "allOf" or (keyword == "oneOf" and self._strict and not self._tagged(parts))
                result[keyword] = [
                    self.closed(each, around + parts[:at] + parts[at + 1 :] if shared else around)
                    for at, each in enumerate(parts)
                ]
        if isinstance(reference := schema.get("$ref"), str):
            around = [*peers, without(schema, "$ref")]
            # The definition is closed around its own properties alone, so this use needs a copy of it.
            if any(_says_what_is_inside(each) for each in self._applying(around)):
                if (target := referenced(reference, self._root)) is None:
                    raise _Entangled
                if isinstance(target, dict):
                    target = without(target, "$id", "$anchor", "$defs", "definitions")
                del result["$ref"]
                result["allOf"] = [*one_or_many(result.get("allOf", [])), self.closed(target, around)]
        return result

    def _applying(self, schemas: Sequence[Any]) -> Iterator[Schema]:
        """`schemas`, and all within them that may apply to the same value."""
        pending = list(reversed(schemas))
        followed: set[str] = set()
        while pending:
            if isinstance(schema := pending.pop(), dict):
                yield schema
                pending += reversed(_parts(schema))
                if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
                    followed.add(reference)
                    pending.append(referenced(reference, self._root))
            self._charge(bool(pending))

    def _of_property(self, schemas: Sequence[Schema], name: str) -> list[Any]:
        self._charge(len(schemas))
        found = (as_mapping(each.get("properties")).get(name, each.get("additionalProperties")) for each in schemas)
        return [each for each in found if isinstance(each, dict)]

    def _tagged(self, options: Sequence[Any]) -> bool:
        """Whether a required property with fixed values tells any two of the objects apart."""

        def tags(option: Any) -> dict[str, set[str]] | None:
            parts = list(self._applying([option]))
            fixed = {
                name: set(map(json.dumps, [each["const"]] if "const" in each else one_or_many(each["enum"])))
                for part in parts
                for name, each in as_mapping(part.get("properties")).items()
                if {"const", "enum"} & as_mapping(each).keys() and name in one_or_many(part.get("required"))
            }
            return fixed if any("properties" in part for part in parts) else None

        objects = [each for each in map(tags, options) if each is not None]
        self._charge(len(objects) ** 2 // 2)
        return all(
            any(a[name].isdisjoint(b[name]) for name in a.keys() & b.keys()) for a, b in combinations(objects, 2)
        )

    def _charge(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _Entangled


def _parts(schema: Schema) -> list[Any]:
    return [each for key in ("allOf", "anyOf", "oneOf", "then", "else") for each in one_or_many(schema.get(key, []))]


def _names(schema: Schema) -> list[str]:
    return [*as_mapping(schema.get("properties")), *map(str, one_or_many(schema.get("required", [])))]


def _allows_others(schema: Schema, listed: int) -> bool:
    fewest = schema.get("minProperties")
    needs_more = isinstance(fewest, int) and fewest > listed
    return needs_more or schema.get("unevaluatedProperties", False) is not False or not _OWN_RULES.isdisjoint(schema)


def _says_what_is_inside(schema: Schema) -> bool:
    return bool(_names(schema) or _of_items([schema])) or _allows_others(schema, 0)


def _of_items(schemas: Sequence[Schema]) -> list[Any]:
    return [item for each in schemas for key in ("items", "prefixItems") for item in one_or_many(each.get(key, []))]


def _of_other_properties(schemas: Sequence[Schema]) -> list[Any]:
    """Those that `additionalProperties` of a peer may meet."""
    listed = [value for each in schemas for value in as_mapping(each.get("properties")).values()]
    return listed + [each["additionalProperties"] for each in schemas if "additionalProperties" in each]
