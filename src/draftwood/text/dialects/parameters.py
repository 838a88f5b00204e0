"""Looking into a tool's JSON Schema, for the dialects that do not write arguments as JSON."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from draftwood.text.dialects.syntax import Schema

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def branches(schema: object, root: Schema) -> list[dict[str, Any]]:
    """The alternatives that `schema` allows, each with one `type`, and with `const` written as `enum`."""
    pending, followed, found = [schema], set[str](), list[dict[str, Any]]()
    while pending:
        if (given := pending.pop()) is False:
            continue
        each = _object(given)
        if isinstance(reference := each.pop("$ref", None), str):
            pending += [] if reference in followed else [_object(_target(reference, root)) | each]
            followed.add(reference)
        elif keyword := next((key for key in ("anyOf", "oneOf") if isinstance(each.get(key), list)), None):
            options = each.pop(keyword)
            pending += [each | _object(option) for option in reversed(options) if option is not False]
        elif isinstance(parts := each.pop("allOf", None), list):
            pending.append(_merged([*map(_object, parts), each]))
        else:
            found += _by_type(each)
    return found


def properties(schema: Schema) -> list[tuple[str, Any, bool]]:
    """Each property's name and schema, and whether it is required."""
    given = schema.get("required")
    required = dict.fromkeys(map(str, given) if isinstance(given, list) else ())
    known = _object(schema.get("properties"))
    known |= {name: schema.get("additionalProperties", True) for name in required if name not in known}
    return [(name, each, name in required) for name, each in known.items() if each is not False]


def objects(parameters: Schema) -> list[dict[str, Any]]:
    """The forms that a function's arguments may take."""
    return [each for each in branches(parameters, parameters) if each["type"] == "object"]


def standalone(schema: object, root: Schema) -> dict[str, Any]:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    if '"$ref": "#' not in json.dumps(schema):
        return _object(schema)
    whole = _object(schema) | {"$defs": {"root": {key: value for key, value in root.items() if key != "$id"}}}
    return dict(json.loads(json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/root')))


def bounds(schema: Schema, what: str) -> tuple[int, int | None]:
    """The schema's minimum and maximum of `what`, which is "Length" or "Items"."""
    most = schema.get(f"max{what}")
    return int(schema.get(f"min{what}", 0)), None if most is None else int(most)


def _object(schema: object) -> dict[str, Any]:
    return dict(schema) if isinstance(schema, Mapping) else {}


def _target(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        steps = {str(index): each for index, each in enumerate(root)} if isinstance(root, list) else root
        root = steps.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(steps, Mapping) else None
    return root


def _merged(parts: list[dict[str, Any]]) -> dict[str, Any]:
    merged = {key: value for part in parts for key, value in part.items()}
    if listed := [each for part in parts for each in properties(part)]:
        merged["properties"] = {name: each for name, each, _ in listed}
        merged["required"] = [name for name, _, required in listed if required]
    return merged


def _by_type(schema: dict[str, Any]) -> list[dict[str, Any]]:
    values, given = [schema.pop("const")] if "const" in schema else schema.get("enum"), schema.get("type", _ALL_TYPES)
    if isinstance(values, list):
        kinds = dict.fromkeys(map(type_name, values))
        return [schema | {"type": kind, "enum": [v for v in values if type_name(v) == kind]} for kind in kinds]
    schema.pop("enum", None)
    return [schema | {"type": str(kind)} for kind in (given if isinstance(given, list | tuple) else [given])]
