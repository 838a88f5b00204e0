"""Looking into a JSON Schema: its subschemas, its references, and the alternatives that it allows.

A schema comes from a user, so any keyword may hold a value of the wrong type.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from draftwood.core.errors import DraftwoodError
from draftwood.core.params import CONSTRAINING
from draftwood.text.worker import checkpoint

Schema = Mapping[str, Any]

# The keywords that hold subschemas.
MAPS = ("properties", "patternProperties", "$defs", "definitions")  # by name
INSIDE = ("items", "prefixItems", "additionalItems", "additionalProperties")  # for the parts of a value
NESTED = (*INSIDE, "allOf", "anyOf", "oneOf")
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_MAX_WORK = 10**6  # in `branches`, where each `anyOf` within an `allOf` multiplies the alternatives
_STEP_WORK = 20  # beside one for each schema and property that the step copies
_OBJECT_KEYWORDS = ("properties", "required", "additionalProperties")


def subschemas(schema: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Every subschema, with the dotted name of its field."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each, place)
    elif isinstance(schema, Mapping):
        yield place, schema
        for keyword in MAPS:
            for name, each in as_mapping(schema.get(keyword)).items():
                yield from subschemas(each, f"{place}.{name}" if place else name)
        for keyword in NESTED:
            yield from subschemas(schema.get(keyword), place)


def referenced(reference: str, root: Any) -> Any:
    """What a `$ref` points at. None unless it is a JSON pointer into `root`."""
    first, *steps = reference.split("/")
    for step in steps:
        known = {str(index): each for index, each in enumerate(root)} if isinstance(root, list) else as_mapping(root)
        root = known.get(unquote(step).replace("~1", "/").replace("~0", "~"))
    return root if first == "#" else None


def describe_place(place: str) -> str:
    return f"the field {place[-200:]!r}" if place else "the schema's top level"


def standalone(schema: object, root: Schema) -> dict[str, Any]:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    if '"$ref": "#' not in json.dumps(schema):
        return dict(as_mapping(schema))
    whole = {**as_mapping(schema), "$defs": {"root": without(root, "$id")}}
    return dict(json.loads(json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/root')))


def bounds(schema: Schema, what: str) -> tuple[int, int | None]:
    """The schema's minimum and maximum of `what`, which is "Length", "Items" or "Properties"."""
    most = schema.get(f"max{what}")
    return int(schema.get(f"min{what}", 0)), None if most is None else int(most)


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def branches(schema: object, root: Schema) -> list[dict[str, Any]]:
    """The alternatives that `schema` allows, each with one `type`, and with `const` written as `enum`.

    References and `allOf` are merged in. What cannot be, such as a second `pattern`, is left in the branch's `allOf`.
    """
    return [each for each in _alternatives(schema, root) if each["type"] != "object" or _has_members(each, root)]


def _has_members(branch: Schema, root: Schema) -> bool:
    """False if an object's rules contradict each other, as some combinations within an `anyOf` may."""
    required = required_names(branch)
    listed = as_mapping(branch.get("properties"))
    others = "patternProperties" in branch or branch.get("additionalProperties", True)
    _, most = bounds(branch, "Properties")
    fits = most is None or len(required) <= most
    return fits and all(_alternatives(listed.get(name, others), root) for name in required)


def _alternatives(schema: object, root: Schema) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    # What has been merged so far, the schemas that are still to be, and the references on the way there.
    pending: list[tuple[dict[str, Any], tuple[object, ...], frozenset[str]]] = [({}, (schema,), frozenset())]
    work = 0

    def spend(amount: int) -> None:
        nonlocal work
        if (work := work + amount) > _MAX_WORK:
            raise DraftwoodError("A schema of the tool has too many alternatives. Use fewer anyOf within allOf.")

    checkpoint()
    while pending:
        merged, rest, followed = pending.pop()
        spend(_STEP_WORK + len(rest) + len(as_mapping(merged.get("properties"))))
        if not rest:
            found += _by_type(merged)
            continue
        if rest[0] is False:
            continue
        each, rest = dict(as_mapping(rest[0])), rest[1:]
        if isinstance(reference := each.pop("$ref", None), str):
            if (target := referenced(reference, root)) is None:
                merged = merged | {"allOf": [*merged.get("allOf", ()), {"$ref": reference}]}
            parts = (each,) if reference in followed else (target, each)
            if reference not in followed or merged:  # a reference that leads only back to itself allows nothing
                pending.append((merged, (*parts, *rest), followed | {reference}))
        elif keyword := next((key for key in ("anyOf", "oneOf") if isinstance(each.get(key), list)), None):
            options = each.pop(keyword)
            spend(len(options) * len(rest))
            pending += [(merged, (each, option, *rest), followed) for option in reversed(options)]
        elif isinstance(parts := each.pop("allOf", None), list):
            pending.append((merged, (*parts, each, *rest), followed))
        else:
            pending.append((_merged(merged, each), rest, followed))
    return found


def required_names(schema: Schema) -> Collection[str]:
    return dict.fromkeys(map(str, _as_list(schema.get("required"))))


def properties(schema: Schema) -> list[tuple[str, Any, bool]]:
    """Each property's name and schema, and whether it is required."""
    required = required_names(schema)
    known = dict(as_mapping(schema.get("properties")))
    known |= {name: schema.get("additionalProperties", True) for name in required if name not in known}
    return [(name, each, name in required) for name, each in known.items() if each is not False]


def objects(parameters: Schema) -> list[dict[str, Any]]:
    """The forms that a function's arguments may take."""
    return [each for each in branches(parameters, parameters) if each["type"] == "object"]


def _types(schema: Schema) -> list[str]:
    given = schema.get("type", _ALL_TYPES)
    return list(map(str, _as_list(given) or [given]))


def has_type(kinds: Collection[str], kind: str) -> bool:
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _all_of(first: object, second: object) -> object:
    if first is False or second is False:
        return False
    return second if first is True else first if second is True else {"allOf": [first, second]}


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """One schema for the values that follow both."""
    if "const" in second:
        value = second.pop("const")
        second = _merged(second, {"enum": [value]})
    merged = second | first
    for key in (first.keys() & second.keys()) - {*_OBJECT_KEYWORDS}:
        ours, theirs = first[key], second[key]
        if key == "type":
            kinds = _types(first), _types(second)
            common = [kind for kind in dict.fromkeys(kinds[0] + kinds[1]) if all(has_type(k, kind) for k in kinds)]
            merged |= {"type": common} if common else {"enum": []}
        elif key == "enum":
            allowed = set(map(json.dumps, _as_list(theirs)))
            merged[key] = [each for each in _as_list(merged[key]) if json.dumps(each) in allowed]
        elif key.startswith(("min", "max")) and isinstance(ours, int | float) and isinstance(theirs, int | float):
            merged[key] = (max if key.startswith("min") else min)(ours, theirs)
        elif key == "items" and not isinstance(ours, list) and not isinstance(theirs, list):
            merged[key] = _all_of(ours, theirs)
        elif key in CONSTRAINING and ours != theirs:
            merged["allOf"] = [*merged.get("allOf", ()), {key: theirs}]
    for one, other in ((first, second), (second, first)):  # `items` applies only beyond its own schema's prefix
        if "prefixItems" in one and "items" in other and "prefixItems" not in other:
            merged["prefixItems"] = [_all_of(each, other["items"]) for each in _as_list(one["prefixItems"])]
    if all(any(key in each for key in _OBJECT_KEYWORDS) for each in (first, second)):
        others = [each.get("additionalProperties", True) for each in (first, second)]
        ours, theirs = as_mapping(first.get("properties")), as_mapping(second.get("properties"))
        merged["properties"] = {
            name: _all_of(ours.get(name, others[0]), theirs.get(name, others[1])) for name in {**ours, **theirs}
        }
        merged["required"] = list(dict.fromkeys([*required_names(first), *required_names(second)]))
        if "additionalProperties" in merged:
            merged["additionalProperties"] = _all_of(*others)
    return merged


def _by_type(schema: dict[str, Any]) -> list[dict[str, Any]]:
    kinds = _types(schema)
    if not isinstance(values := schema.get("enum"), list):
        return [without(schema, "enum") | {"type": kind} for kind in kinds]
    if "number" not in kinds:  # 1.0 is an integer
        values = [int(each) if isinstance(each, float) and each.is_integer() else each for each in values]
    present = [kind for kind in dict.fromkeys(map(type_name, values)) if has_type(kinds, kind)]
    return [schema | {"type": kind, "enum": [each for each in values if type_name(each) == kind]} for kind in present]


def as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def one_or_many(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def without(schema: Schema, *keywords: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in keywords}
