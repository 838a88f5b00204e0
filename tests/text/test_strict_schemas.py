"""Whatever a strict schema's grammar lets a model write follows that schema, and holds no invented fields."""

import json
import zlib

import jsonschema
import jsonschema_rs
import numpy as np
import pytest
from dialect_templates import END, TEMPLATES, Model, tool
from pydantic import BaseModel

from draftwood.core.params import checked_structure
from draftwood.text.chat import ChatError

OWN_SYNTAX = ("Qwen XML", "GLM", "Gemma 4", "LFM2")
MODELS = {name: Model(TEMPLATES[name], special=name in ("GLM", "Gemma 4")) for name in ("Qwen JSON", *OWN_SYNTAX)}
every_syntax = pytest.mark.parametrize("name", MODELS)
INTEGER, DIGIT = {"type": "integer"}, {"type": "integer", "minimum": 0, "maximum": 9}
FORMATS = {
    "date": "2024-02-29",
    "time": "23:59:01.5+01:00",
    "date-time": "2023-12-31T08:00:00Z",
    "duration": "P1DT2H",
    "email": "ann.lee+x@example.org",
    "hostname": "a-1.example",
    "ipv4": "10.0.255.1",
    "ipv6": "fe80::1:2",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "uri": "https://example.org:80/a/b%20c?d=e#f",
}


def fields(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) * required}


def text(**keywords):
    return {"type": "string", **keywords}


# A schema, values that it allows, and values that it does not.
VALUES = [
    (text(pattern=r"^[A-Z]{2}-\d+$"), ["AB-12"], ["ab-12", "AB-12x", "AB-\u0661"]),
    (text(pattern="a/b|^c", maxLength=5.0), ["xa/bx", "cx"], ["xc", "a/bxxx"]),
    (text(enum=["a", "bbb", None], minLength=2), ["bbb"], ["a", None]),
    ({"anyOf": [text(minLength=6, maxLength=7), {"type": "null"}]}, [None, "abcdef"], ["abc"]),
    ({"anyOf": [text(maxLength=4), {"type": "array", "items": DIGIT, "maxItems": 2}]}, ["a", [1]], [[10], [[]]]),
    ({"allOf": [text(pattern="^a", maxLength=3), {"pattern": "b$", "maxLength": 9}]}, ["axb"], ["xb", "ax", "axxb"]),
    ({"$ref": "#/$defs/digit", "minimum": -5, "maximum": 20}, [9], [-1, 10]),
    (fields(a=fields(b=text(format="uuid"))), [{"a": {"b": FORMATS["uuid"]}}], [{"a": {"b": "1"}}]),
    (fields(False, a=DIGIT, b=DIGIT) | {"minProperties": 1}, [{"b": 1}, {"a": 1, "b": 2}], [{}]),
    (fields(False, a=DIGIT, b=DIGIT) | {"maxProperties": 1}, [{}, {"b": 1}], [{"a": 1, "b": 2}]),
    ({"type": "array", "prefixItems": [DIGIT], "items": {"const": "x"}, "minItems": 2.0}, [[1, "x"]], [[1], [1, 2]]),
    *((text(format=name, maxLength=40), [good], ["no good"]) for name, good in FORMATS.items()),
]


def forced(model, parameters, strict=True):
    named = {"type": "function", "function": {"name": "f"}}
    return model.prepare(tools=[tool("f", parameters, strict)], tool_choice=named)


def allows(model, arguments, prepared):
    return model.allows(prepared, model.written(("f", arguments)))


def offered(model, parameters):
    return model.prepare(tools=[tool("f", parameters, strict=True)])


@every_syntax
def test_a_strict_tool_allows_exactly_what_its_schema_does(name):
    model = MODELS[name]
    for schema, good, bad in VALUES:
        prepared = offered(model, fields(x=schema) | {"$defs": {"digit": DIGIT}})
        assert [value for value in good + bad if allows(model, {"x": value}, prepared)] == good, schema


@every_syntax
def test_sampled_calls_follow_the_schema(name):
    model, random = MODELS[name], np.random.default_rng(zlib.crc32(name.encode()))
    parameters = fields(**{f"x{index}": schema for index, (schema, *_) in enumerate(VALUES)})
    parameters["$defs"] = {"digit": DIGIT}
    prepared = forced(model, parameters)
    for _ in range(3):
        constraint, tokens = prepared.new_constraint(), []
        while END not in tokens[-1:]:
            assert len(tokens) < 5000
            tokens.append(int(random.choice(np.flatnonzero(constraint.allowed()))))
            constraint.advance(tokens[-1])
        [(_, arguments)] = model.read(prepared, tokens[:-1])[2]
        jsonschema.validate(arguments, parameters)
        jsonschema_rs.validate(parameters, arguments, validate_formats=True)  # `jsonschema` knows few formats


@every_syntax
def test_rules_that_relate_arguments_are_enforced(name):
    model = MODELS[name]
    either = fields(False, a=DIGIT, b=DIGIT) | {"anyOf": [{"required": ["a"]}, fields(b={"minimum": 5})]}
    extra = fields(False, a=DIGIT) | {"additionalProperties": {"type": "boolean"}, "minProperties": 0}
    narrowed = fields(a={"type": ["integer", "null"]}) | {"anyOf": [fields(a=text()), fields(a={"enum": [1.0]})]}
    for parameters, good, bad in (
        (narrowed, [{"a": 1}], [{"a": ""}, {"a": None}, {}]),
        (either, [{"a": 1}, {"b": 5}], [{}, {"b": 1}, {"b": 10}]),
        (fields(False, a=DIGIT, b=DIGIT) | {"minProperties": 1}, [{"b": 1}], [{}]),
        (extra, [{"a": 1, "ab": True}, {"z": False}], [{"a": True}, {"z": 1}]),
    ):
        prepared = offered(model, parameters)
        assert [each for each in good + bad if allows(model, each, prepared)] == good


@every_syntax
@pytest.mark.parametrize(
    ("keyword", "value"), [("dependentRequired", {"a": ["b"]}), ("format", "colour"), ("minProperties", 2)]
)
def test_what_no_grammar_enforces_is_named(name, keyword, value):
    schema = (text() if keyword == "format" else fields(False, a=DIGIT, b=DIGIT, c=DIGIT)) | {keyword: value}
    with pytest.raises(ChatError, match=f"'{keyword}' of the field 'x'"):
        offered(MODELS[name], fields(x=schema))
    assert forced(MODELS[name], fields(x=schema), strict=False).new_constraint


@pytest.mark.parametrize("name", OWN_SYNTAX)
def test_what_a_dialect_cannot_enforce_is_named(name):
    parameters = {"type": "object", "patternProperties": {"^x": DIGIT}}
    with pytest.raises(ChatError, match="'patternProperties' of the schema's top level") as caught:
        offered(MODELS[name], parameters)
    assert (caught.value.param, caught.value.code) == ("tools", "invalid_schema")
    assert forced(MODELS[name], parameters, strict=False).new_constraint


class City(BaseModel):
    name: str
    people: int


class Trip(BaseModel):
    stops: list[City]
    home: City | None


CITY = {"name": "Lisbon", "people": 1}
A, B = fields(a=INTEGER), fields(b=INTEGER)
BASE = {"$defs": {"base": A}}
AB = {"a": 1, "b": 2}
CAT, DOG = fields(kind={"const": "cat"}, a=INTEGER), fields(kind={"const": "dog"}, b=INTEGER)
NODE = fields(False, a=INTEGER, next={"$ref": "#"})
# A schema, answers that it should allow, and answers with an invented field.
OBJECTS = [
    (City, [CITY], [CITY | {"more": 1}]),
    (Trip, [{"stops": [CITY], "home": CITY}], [{"stops": [CITY | AB], "home": None}, {"stops": [], "home": CITY | AB}]),
    ({"anyOf": [A, B]}, [{"a": 1}, {"b": 2}], [AB]),
    ({"oneOf": [CAT, DOG]}, [{"kind": "cat", "a": 1}], [{"kind": "cat", **AB}]),
    ({"allOf": [A, B]}, [AB], [AB | {"c": 3}]),
    ({"allOf": [fields(x=A), fields(x=B)]}, [{"x": AB}], [{"x": AB | {"c": 3}}]),
    (
        BASE | fields(x={"$ref": "#/$defs/base"}, y={"$ref": "#/$defs/base"} | B),
        [{"x": {"a": 1}, "y": {"b": 2, "a": 1}}],
        [{"x": AB, "y": {"b": 2, "a": 1}}, {"x": {"a": 1}, "y": {"b": 2, "a": 1, "c": 3}}],
    ),
    (A | {"required": ["a", "b"]}, [AB], [AB | {"c": 3}]),
    (NODE, [{"next": {"a": 1}}], [{"next": AB}]),
    (A | {"additionalProperties": True}, [AB], []),
    ({"allOf": [A, {"additionalProperties": INTEGER}]}, [AB], []),
    (A | {"minProperties": 2}, [AB], []),
    ({"type": "object", "properties": {}}, [AB], []),
    ({"type": "object", "additionalProperties": A}, [{"x": {"a": 1}}], [{"x": AB}]),
]


@pytest.mark.parametrize("strict", [False, True])
def test_an_answer_has_only_the_listed_properties(strict):
    model = MODELS["Qwen JSON"]
    for schema, good, bad in OBJECTS:
        prepared = model.prepare(structure=checked_structure({"json": schema}), strict=strict)
        assert [each for each in good + bad if model.allows(prepared, json.dumps(each))] == good, schema


@every_syntax
def test_a_call_has_only_the_listed_properties(name):
    model, good = MODELS[name], {"home": CITY, "stops": [{"a": 1}]}
    prepared = offered(model, Trip.model_json_schema() | fields(home={"$ref": "#/$defs/City"}, stops={"items": A}))
    assert allows(model, good, prepared)
    for change in ({"z": 1}, {"home": CITY | {"z": 1}}, {"stops": [AB]}):
        assert not allows(model, good | change, prepared)


def test_closing_objects_does_not_make_a_strict_one_of_look_exclusive():
    with pytest.raises(ChatError, match="oneOf"):  # {"a": 1} would match both
        MODELS["Qwen JSON"].prepare(structure={"json": {"oneOf": [A, fields(False, b=INTEGER)]}}, strict=True)


@pytest.mark.parametrize("strict", [False, True])
def test_a_count_may_be_a_whole_float(strict):
    model = MODELS["Qwen JSON"]
    schema = {"type": "array", "items": text(minLength=1.0, maxLength=2.0), "minItems": 1.0, "maxItems": 1.0}
    prepared = model.prepare(structure={"json": schema}, strict=strict)
    answers = (["ab"], ["abc"], [""], [], ["a", "b"])
    assert [each for each in answers if model.allows(prepared, json.dumps(each))] == [["ab"]]
    with pytest.raises(ChatError, match="maxLength"):
        model.prepare(structure={"json": text(maxLength=2.5)}, strict=strict)
