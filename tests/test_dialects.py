"""Tool calls in every dialect: recognising, parsing and enforcing them, and showing earlier ones to the model."""

import re

import jsonschema
import numpy as np
import pytest
from dialect_templates import END, QUESTION, QWEN_MESSAGE, TEMPLATES, Model, calling, template, tool

from draftwood.core.errors import DraftwoodWarning
from draftwood.text.chat import ChatError
from draftwood.text.dialects.probe import tool_support
from draftwood.text.dialects.table import DIALECTS

PARAMETERS = {
    "type": "object",
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"hours": {"type": "integer", "minimum": 0, "maximum": 9}, "next": {"$ref": "#/$defs/stop"}},
            "required": ["hours"],
            "additionalProperties": False,
        }
    },
    "properties": {
        "by": {"enum": ["bus", "1"]},
        "code": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "fast": {"type": "boolean"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["by", "stops"],
    "additionalProperties": False,
}
NOTE = {"type": "object", "properties": {"text": {"type": "string"}, "with": {"type": "object"}}}
TOOLS = [tool("plan", PARAMETERS, strict=True), tool("take-note", NOTE), tool("wait", strict=True)]
PLAN = ("plan", {"by": "1", "code": "12", "fast": True, "stops": [{"hours": 1, "next": {"hours": 2}}]})
WAIT = ("wait", {})
ONE_AT_A_TIME = ("Llama 3", "Harmony")
every_dialect = pytest.mark.parametrize("name", TEMPLATES)
either_markers = pytest.mark.parametrize("special", [False, True])


def test_every_dialect_is_recognised_by_its_own_calls():
    found = [tool_support(Model(source).tokenizer, {}).dialect for source in TEMPLATES.values()]
    assert found == list(DIALECTS)


@pytest.mark.parametrize(
    "source",
    [
        template("{{ m.content }}"),
        template(QWEN_MESSAGE, tools=""),
        template(QWEN_MESSAGE.replace("f | tojson", "{f.name: f.arguments} | tojson")),
        template(QWEN_MESSAGE.replace("f | tojson", "{'name': f.name, 'args': f.arguments} | tojson")),
        template(QWEN_MESSAGE.replace("tool_call>", "invoke>")),
    ],
)
def test_an_unknown_dialect_is_refused(source):
    with pytest.raises(ChatError, match="known dialect") as caught:
        Model(source).prepare(tools=TOOLS)
    assert (caught.value.param, caught.value.code) == ("tools", "unsupported_parameter")


@every_dialect
@either_markers
def test_awkward_calls_are_read_back(name, special):
    model = Model(TEMPLATES[name], special)
    prepared = model.prepare(tools=TOOLS)
    closers = "</parameter>, </function> </arg_value>, </tool_call> <tool_call|> <|tool_call_end|> [TOOL_CALLS]"
    for text in ('é😀 "a", it\'s \\n {[\n', "", " 12 ", "null", "" if special else f"{closers} <|end|><think>"):
        calls = [("take-note", {"text": text, "with": {"a": [1.5, None, text, {}]}}), PLAN, WAIT]
        calls = calls[:1] if name in ONE_AT_A_TIME else calls
        assert model.read(prepared, model.written(*calls)) == ("", "", calls)


@every_dialect
def test_a_call_that_was_cut_short_is_not_a_call(name):
    model = Model(TEMPLATES[name])
    prepared, text = model.prepare(tools=TOOLS), model.written(PLAN)
    for end in range(len(text)):
        parser = prepared.new_parser()
        calls = parser.read(text[:end], True).tool_calls
        assert not calls or model.read(prepared, text[:end])[2] == [PLAN]


@every_dialect
@either_markers
def test_strict_tools_are_enforced(name, special):
    model = Model(TEMPLATES[name], special)
    prepared = model.prepare(tools=TOOLS)
    plain = "<|channel|>final<|message|>Hi" if name == "Harmony" else "Hi"
    good = [PLAN, WAIT, ("plan", {"by": "bus", "code": None, "stops": []}), ("take-note", {"any": [1]})]
    assert all(model.allows(prepared, text) for text in (plain, *map(model.written, good)))
    changes = ({"by": "car"}, {"code": "12345"}, {"fast": 1}, {"stops": [{"hours": 10}]}, {"zone": 1})
    bad = [("plan", PLAN[1] | change) for change in changes] + [("plan", {"by": "bus"}), ("run", {})]
    assert not any(model.allows(prepared, model.written(call)) for call in bad)


@every_dialect
@either_markers
def test_whatever_a_forced_call_samples_follows_its_schema(name, special):
    model, random = Model(TEMPLATES[name], special), np.random.default_rng(0)
    named = {"type": "function", "function": {"name": "plan"}}
    prepared = model.prepare(tools=TOOLS, tool_choice=named, reasoning_effort="none")
    for _ in range(12):
        constraint, tokens = prepared.new_constraint(), []
        while END not in tokens[-1:]:
            assert len(tokens) < 2000
            tokens.append(int(random.choice(np.flatnonzero(constraint.allowed()))))
            constraint.advance(tokens[-1])
        _, content, [(called, arguments)] = model.read(prepared, tokens[:-1])
        assert (content, called) == ("", "plan")
        jsonschema.validate(arguments, PARAMETERS)


@every_dialect
@either_markers
def test_with_a_structure_the_answer_is_calls_or_follows_it(name, special):
    model = Model(TEMPLATES[name], special)
    prepared = model.prepare(tools=TOOLS, structure={"json": {"type": "object", "required": ["name"]}})
    header = "<|channel|>final<|message|>" * (name == "Harmony")
    answer = '{"name": "Ann"}' if special else '{"name": "<think><tool_call>f</tool_call>"}'
    calls = [PLAN] if name in ONE_AT_A_TIME else [PLAN, WAIT]
    for text, expected in ((header + answer, ("", answer, [])), (model.written(*calls), ("", "", calls))):
        assert model.allows(prepared, text) and model.read(prepared, text) == expected
    assert not any(model.allows(prepared, header + text) for text in ("", "Hi", "{}"))


def history():
    first = calling(("plan", '{"by": "A1"}'), ("plan", {"by": "A2"}), content="T1")
    results = [{"role": "tool", "tool_call_id": f"abcdefgh{n}", "content": f"R{n + 1}"} for n in (0, 1)]
    second = [calling(("plan", {"by": "A3"}), content=None), results[0] | {"content": [{"type": "text", "text": "R3"}]}]
    return [{"role": "developer", "content": "S1"}, *QUESTION, first, *results, *second]


@every_dialect
def test_every_step_reaches_the_model(name):
    messages = history()
    found = " ".join(re.findall(r"[STAR]\d", Model(TEMPLATES[name]).prompt(messages, tools=TOOLS)))
    assert found == ("S1 T1 A1 R1 A2 R2 A3 R3" if name in ONE_AT_A_TIME else "S1 T1 A1 A2 R1 R2 A3 R3")
    assert messages == history()


@pytest.mark.parametrize(
    ("source", "call"),
    [
        (
            "{% if xml_tools %}Use <tool_call> for {{ xml_tools }}{% endif %}" + template("{{ m.content }}", tools=""),
            '<tool_call>\n{"name": "plan", "arguments": {"by": "A3"}}\n</tool_call>',
        ),
        (
            template("{{ m.content }}", tools="List of tools: {{ tools | tojson }}"),
            '<|tool_call_start|>[plan(by="A3")]<|tool_call_end|>',
        ),
    ],
)
def test_calls_that_a_template_would_drop_are_written_for_it(source, call):
    prompt = Model(source).prompt(history(), tools=TOOLS)
    assert "take-note" in prompt and f"R2<stop>@assistant:{call}<stop>@tool:R3" in prompt


def test_what_a_template_leaves_out_is_moved_or_reported():
    alternating = "{% if m.role == 'assistant' == loop.previtem.role %}{{ raise_exception('no') }}{% endif %}"
    system_last = "{% if m.role != 'system' or messages[-1].role == 'user' %}MESSAGE{% endif %}"
    message = QWEN_MESSAGE.replace("m.content", "'' if m.tool_calls else m.content")
    with pytest.warns(DraftwoodWarning, match="no place for the text"):
        model = Model(template(alternating + system_last.replace("MESSAGE", message)))
        assert "@user:S1\n\nHello" in model.prompt(history(), tools=TOOLS)
    model = Model(template(QWEN_MESSAGE, tools="{{ tools | tojson if messages[0].content != 'S1' }}"))
    with pytest.raises(ChatError, match="leaves the tool take-note out"):
        model.prepare(history(), tools=TOOLS)


def test_mistral_gets_ids_of_nine_characters():
    model, call = Model(TEMPLATES["Mistral"]), calling(WAIT)
    call["tool_calls"][0]["id"] = "call_from_another_model"
    result = {"role": "tool", "tool_call_id": "call_from_another_model", "content": "="}
    assert re.search(r"\[CALL_ID\](\w{9})\[ARGS\].*=\1<stop>", model.prompt([*QUESTION, call, result], tools=TOOLS))
    [made] = model.prepare(tools=TOOLS).new_parser().read("[TOOL_CALLS]wait[ARGS]{}", True).tool_calls
    assert re.fullmatch("[a-z0-9]{9}", made["id"])


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("Llama 3", '<|python_tag|>{"name": "wait", "parameters": {}}; {"name": "wait"}', "", [WAIT, WAIT]),
        ("Llama 3", '{"name": "Ann"}', None, []),
        ("Llama 3", 'Like {"name": "wait", "parameters": {}}', None, []),
        ("LFM2", "<|tool_call_start|>[f(a='it's', b=None)]<|tool_call_end|>", "", [("f", {"a": "it's", "b": None})]),
        ("LFM2", "<|tool_call_start|>[f(a=open('x'))]<|tool_call_end|>", None, []),
        ("GLM", '<tool_call>{"name": "wait"}</tool_call>', None, []),
        ("Mistral", "On it. [TOOL_CALLS]wait[ARGS]{} Done.", "On it. Done.", [WAIT]),
        (
            "Harmony",
            "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{}",
            "On it.",
            [WAIT],
        ),
    ],
)
def test_what_models_write_and_templates_do_not(name, text, content, calls):
    model = Model(TEMPLATES[name], special=True)
    assert model.read(model.prepare(tools=TOOLS), text) == ("", text if content is None else content, calls)


@every_dialect
@pytest.mark.parametrize("parameters", [{"$ref": "#/missing"}, {"properties": {"a": {"uniqueItems": True}}}])
def test_a_strict_schema_that_cannot_be_enforced_is_refused(name, parameters):
    with pytest.raises(ChatError) as caught:
        Model(TEMPLATES[name]).prepare(tools=[tool("f", parameters, strict=True)])
    assert (caught.value.param, caught.value.code) == ("tools", "invalid_schema")


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "run"}}}, "tool_choice"),
        ({"tools": [{"function": {}}]}, "tools"),
        ({"messages": [*QUESTION, calling(("wait", "[1"))]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"continue_final_message": True}, "messages"),
        ({"structure": {"regex": "("}}, "structured_outputs"),
        ({"structure": {"grammar": "root ::= missing"}}, "structured_outputs"),
    ],
)
def test_an_error_names_its_field(options, param):
    with pytest.raises(ChatError) as caught:
        Model(TEMPLATES["GLM"]).prepare(**options)
    assert caught.value.param == param
