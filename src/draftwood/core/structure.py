"""The value of `structured_outputs`."""

import json
from collections.abc import Mapping
from typing import Any

from draftwood.core.errors import DraftwoodError, brief, unknown

_KINDS = ("json", "choice", "regex", "grammar")
# The keywords of JSON Schema that constrain a value, and those that only describe it.
CONSTRAINING = {"type", "enum", "const", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"}
CONSTRAINING |= {"properties", "patternProperties", "additionalProperties", "minProperties", "maxProperties"}
CONSTRAINING |= {"items", "prefixItems", "minItems", "maxItems", "pattern", "format", "minLength", "maxLength"}
CONSTRAINING |= {"required", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_DESCRIBING = ("title", "description", "default", "examples", "$schema", "$id", "$comment", "$defs", "definitions")


def checked_structure(given: object) -> dict[str, Any]:
    """A dict with one key: `json` and a schema as a dict, `choice` and a tuple of texts, or `regex` or `grammar`."""
    if not isinstance(given, Mapping):
        raise DraftwoodError("structured_outputs must be a dict, such as {'choice': ['yes', 'no']}.")
    wanted = {kind: value for kind, value in given.items() if value is not None}
    if wanted.pop("json_object", False):  # vLLM's spelling
        wanted["json_object" if "json" in wanted else "json"] = {"type": "object"}
    if len(wanted) != 1:
        raise DraftwoodError(f"structured_outputs needs exactly one of {', '.join(_KINDS)}.")
    [(kind, value)] = wanted.items()
    if kind not in _KINDS:
        raise unknown("key of structured_outputs,", kind, _KINDS)
    if kind == "json":
        return {kind: _schema(value)}
    if kind != "choice":
        if not (isinstance(value, str) and value):
            raise DraftwoodError(f"The {kind} in structured_outputs must be a non-empty text.")
        return {kind: value}
    if not (isinstance(value, list | tuple) and value and all(isinstance(each, str) and each for each in value)):
        raise DraftwoodError("The choice in structured_outputs must be a list of non-empty texts.")
    return {kind: tuple(value)}


def _schema(given: Any) -> dict[str, Any]:
    try:
        given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        given = json.loads(given) if isinstance(given, str) else given
        schema = json.loads(json.dumps(given, allow_nan=False))
    except Exception as error:  # pydantic raises its own
        raise DraftwoodError(f"Cannot read the JSON schema: {brief(error)}.") from error
    if not isinstance(schema, dict):
        raise DraftwoodError("A JSON schema must be an object or a pydantic class.")
    if CONSTRAINING.isdisjoint(schema) and (others := [key for key in schema if key not in _DESCRIBING]):
        remedy = (
            'Give only its "schema".' if "schema" in schema else 'Give it a "type", and its fields in "properties".'
        )
        raise DraftwoodError(f"The JSON schema would allow any JSON, despite its key {others[0][:40]!r}. {remedy}")
    return schema
