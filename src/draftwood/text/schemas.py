"""Finding the parts of a JSON Schema that llguidance cannot enforce, so that they are named or left out."""

import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from llguidance import LLMatcher

from draftwood.core.errors import DraftwoodError
from draftwood.text.deep_stack import with_deep_stack

# The parser needs four items for each property that could come next, and allows 2,000.
MAX_OPTIONAL_PROPERTIES = 490
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# These cannot be tested apart from the rest of their schema.
_NEED_CONTEXT = {*_MAPS, *_NESTED, "$ref", "$id", "$anchor", "$schema", "type", "required", "enum", "const"}
# These must be enforced even if the schema is not strict, so a bad value is an error either way.
_SIZES = {"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}


def enforceable(schema: Mapping[str, Any], strict: bool) -> dict[str, Any]:
    """A copy without the keywords that cannot be enforced. If `strict`, the first of those is an error."""
    result = deepcopy(dict(schema))
    for place, part in _subschemas(result, ""):
        for keyword in [each for each in part if each not in _NEED_CONTEXT | _SIZES]:
            alone = {key: part[key] for key in ("type", keyword) if key in part}
            if fails_to_compile(alone) and not fails_to_compile({key: part[key] for key in alone if key == "type"}):
                if strict:
                    raise DraftwoodError(
                        f"The keyword {keyword[:80]!r} of {_describe(place)} cannot be enforced. "
                        "Leave it out, or give the schema as a response_format or tool whose strict is false."
                    )
                del part[keyword]
    return result


def require_few_optional_properties(schema: Mapping[str, Any]) -> None:
    for place, part in _subschemas(schema, ""):
        properties, required = part.get("properties"), part.get("required")
        required = set(map(str, required)) if isinstance(required, list) else set()
        in_a_row = 0
        for name in properties if isinstance(properties, dict) else ():
            if (in_a_row := 0 if name in required else in_a_row + 1) > MAX_OPTIONAL_PROPERTIES:
                raise DraftwoodError(
                    f"There are over {MAX_OPTIONAL_PROPERTIES} optional properties in a row in {_describe(place)}. "
                    "Make some required, or group them in nested objects."
                )


def _subschemas(schema: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Every subschema, with the dotted name of its field."""
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each, place)
    elif isinstance(schema, Mapping):
        yield place, schema
        for keyword in _MAPS:
            for name, each in found.items() if isinstance(found := schema.get(keyword), dict) else ():
                yield from _subschemas(each, f"{place}.{name}" if place else name)
        for keyword in _NESTED:
            yield from _subschemas(schema.get(keyword), place)


def _describe(place: str) -> str:
    return f"the field {place[-200:]!r}" if place else "the schema's top level"


def fails_to_compile(schema: Mapping[str, Any]) -> bool:
    source = json.dumps({"grammars": [{"json_schema": schema}]})
    return with_deep_stack(LLMatcher.validate_grammar_with_warnings, source)[0]
