"""Tool calls in every dialect: recognising, parsing and enforcing them, and showing earlier ones to the model."""

import json
import re

import jsonschema
import numpy as np
import pytest
from dialect_templates import END, HEADERS, QUESTION, QWEN_MESSAGE, TEMPLATES, Model, calling, template, tool

from draftwood.text.answer_parser import new_parser
from draftwood.text.chat import ChatError
from draftwood.text.conversation.probe import tool_support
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
        if name == "MiniMax M3":  # where only a schema tells a nested string from another value
            del calls[0][1]["with"]
        assert model.read(prepared, model.written(*calls)) == ("", "", calls)


@every_dialect
def test_a_call_that_was_cut_off_is_not_whole_and_leaves_no_markup(name):
    model = Model(TEMPLATES[name])
    prepared, text = model.prepare(tools=TOOLS), model.written(PLAN)
    for end in range(len(text)):
        for cut_off in (False, True):
            parser = new_parser(prepared.form)
            content = parser.read(text[:end], True, cut_off).content
            for call in parser.calls:
                arguments = "".join(call.pieces)
                assert json.dumps(PLAN[1]).startswith(arguments) and call.whole == (arguments == json.dumps(PLAN[1]))
                assert call.whole or cut_off
            if cut_off and end > text.index("stops"):
                assert (content, len(parser.calls)) == ("", 1)
    assert model.read(prepared, text)[2] == [PLAN]


@every_dialect
def test_a_long_argument_is_passed_on_as_it_is_written(name):
    model, lines = Model(TEMPLATES[name]), [f'print("line {number}")\n' for number in range(40)]
    for call in (("take-note", {"text": "".join(lines)}), ("take-note", {"with": {"lines": lines}})):
        parser, text = new_parser(model.prepare(tools=TOOLS).form, eager=True), model.written(call)
        early = parser.read(text[: text.index("line 30")], last=False).tool_calls
        assert early[0]["function"]["name"] == "take-note" and "line 25" in early[0]["function"]["arguments"]
        [later] = parser.read(text[text.index("line 30") :], last=True).tool_calls
        assert later.keys() == {"index", "function"}
        assert json.loads(early[0]["function"]["arguments"] + later["function"]["arguments"]) == call[1]


PATCH = r"""start: "*** Begin" LF line+ "*** End" LF?
line: ("+" | "-") /(.*)/ LF  // any "text"
%import common.LF
"""


@every_dialect
@either_markers
def test_an_input_follows_its_grammar_however_the_dialect_writes_strings(name, special):
    model, patch = Model(TEMPLATES[name], special), tool("patch", strict=True)
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    patch["function"] |= {"parameters": parameters, "input_grammar": PATCH}
    for choice in ("auto", "required"):
        prepared = model.prepare(tools=[patch, *TOOLS], tool_choice=choice, split_reasoning=True)
        if choice == "required" and prepared.form.dialect.call_prefix:  # the answer then has no markers
            continue
        for text in ('*** Begin\n+say("é\\n")\n-\tx\n*** End', "*** Begin\n+\n*** End\n"):
            written = model.written(call := ("patch", {"input": text}))
            assert model.allows(prepared, written) and model.read(prepared, written)[2] == [call]
        for text in ("", "*** Begin\n*** End", "*** Begin\n+a\nb\n*** End", "*** Begin\n+a\n"):
            assert not model.allows(prepared, model.written(("patch", {"input": text})))
        assert model.allows(prepared, model.written(PLAN))
    assert "Begin" not in model.prompt(tools=[patch])


@pytest.mark.parametrize("name", ["Qwen JSON", "Qwen XML", "GLM", "Gemma 4", "DeepSeek V4"])
@either_markers
@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (r"start: /SELECT [^;]+/", 'SELECT "a"\nFROM b', "SELECT a;"),
        ('start: (" ".."~")+', 'a "b" \\', "a\nb"),
        (r"start: /[\p{L}\s]+/", "é\nb", "a1"),
        ('start: "(" start* ")"', "(()())", "(()"),
    ],
)
def test_an_input_can_end_whatever_its_grammar(name, special, grammar, good, bad):
    model, custom = Model(TEMPLATES[name], special), tool("run", strict=True)
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    custom["function"] |= {"parameters": parameters, "input_grammar": grammar}
    prepared = model.prepare(tools=[custom])
    assert [model.allows(prepared, model.written(("run", {"input": each}))) for each in (good, bad)] == [True, False]


@pytest.mark.parametrize("name", ["Qwen JSON", "Harmony", "Kimi K2"])
def test_a_strict_tool_works_among_a_thousand_others(name):
    model = Model(TEMPLATES[name], special=True)
    prepared = model.prepare(tools=[*TOOLS, *(tool(f"f{number}") for number in range(1021))])
    assert model.allows(prepared, model.written(PLAN))


def test_an_answer_that_mentions_a_marker_is_kept_though_it_is_cut_off():
    model, text = Model(TEMPLATES["Functionary"]), "Use the `<function=` tag." + " And so on." * 9
    assert model.read(model.prepare(tools=TOOLS), text, cut_off=True) == ("", text, [])


def test_smollm3_keeps_its_tools_though_its_template_has_lost_them():
    model = Model(template("{{ m.content }}").replace("tools", "none") + "{# SmolLM <think> #}")
    assert "take-note" in model.prompt(history(), tools=TOOLS)
    assert model.prepare(tools=TOOLS).form.dialect.name == "Qwen JSON"


@every_dialect
@either_markers
def test_strict_tools_are_enforced(name, special):
    model = Model(TEMPLATES[name], special)
    prepared = model.prepare(tools=TOOLS)
    plain = HEADERS.get(name, "") + "Hi"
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
    header = HEADERS.get(name, "")
    answer = '{"name": "Ann"}' if special else '{"name": "<think><tool_call>f</tool_call>"}'
    calls = [PLAN] if name in (*ONE_AT_A_TIME, "Inkling") else [PLAN, WAIT]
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
    model = Model(template(alternating + system_last.replace("MESSAGE", message)))
    assert "@user:S1\n\nHello<stop>@assistant:T1<tool_call>" in model.prompt(history(), tools=TOOLS)
    model = Model(template(QWEN_MESSAGE, tools="{{ tools | tojson if messages[0].content != 'S1' }}"))
    with pytest.raises(ChatError, match="leaves the tool take-note out"):
        model.prepare(history(), tools=TOOLS)


def test_a_call_that_was_cut_off_can_be_sent_back():
    cut_off = [*QUESTION, calling(("take-note", '{"text": "It beg')), {"role": "user", "content": "Go on."}]
    assert all("It beg" in Model(source).prompt(cut_off, tools=TOOLS) for source in TEMPLATES.values())


def test_kimi_gets_ids_that_name_the_function():
    source = TEMPLATES["Kimi K2"].replace("if ':' in call.id else 'functions.' ~ f.name ~ ':7' ", "")
    found = re.findall(r"functions\.plan:(\d)", Model(source).prompt(history(), tools=TOOLS))
    assert found == list("010122")


def test_a_template_that_takes_no_tools_gets_them_in_its_system_message():
    prompt = Model(TEMPLATES["DeepSeek V3.1"].replace("{{ tools | tojson }}", "")).prompt(tools=TOOLS)
    assert re.match(r"@system:.*take-note.*tool_name<.tool.sep.>\{.*@user:Hello", prompt, re.DOTALL)


def test_a_template_may_keep_a_list_and_write_an_iterator():
    start = "{% set ns = namespace(ids=[]) %}{% set _ = ns.ids.append('kept') %}{{ ns.ids.pop(0) }}"
    source = start + template(QWEN_MESSAGE, tools="{{ tools | map(attribute='function') | tojson }}")
    assert Model(source).prompt(tools=[tool("f")]).startswith('kept[{"name": "f"')


def test_a_bare_tool_is_filled_in_for_a_template_that_needs_more():
    each = "{{ t.function.name + t.function.description }}{{ t.function.parameters.properties.items() | list }}"
    model = Model(template(QWEN_MESSAGE, tools=f"{{% for t in tools %}}{each}{{% endfor %}}"))
    assert model.prompt(tools=[{"name": "ping"}]).startswith("ping[]")
    assert "description" not in Model(TEMPLATES["Qwen JSON"]).prompt(tools=[{"name": "ping"}])


def test_mistral_gets_ids_of_nine_characters():
    model, call = Model(TEMPLATES["Mistral"]), calling(WAIT)
    call["tool_calls"][0]["id"] = "call_from_another_model"
    result = {"role": "tool", "tool_call_id": "call_from_another_model", "content": "="}
    assert re.search(r"\[CALL_ID\](\w{9})\[ARGS\].*=\1<stop>", model.prompt([*QUESTION, call, result], tools=TOOLS))
    [made] = new_parser(model.prepare(tools=TOOLS).form).read("[TOOL_CALLS]wait[ARGS]{}", True).tool_calls
    assert re.fullmatch("[a-z0-9]{9}", made["id"])


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("Llama 3", '<|python_tag|>{"name": "wait", "parameters": {}}; {"name": "wait"}', "", [WAIT, WAIT]),
        ("Llama 3", '{"name": "Ann"}', None, []),
        ("Qwen JSON", '<tool_call>{"name": "f", "arguments": {"a": 1}\n</tool_call>', "", [("f", {"a": 1})]),
        ("Qwen JSON", '<tool_call>{"arguments": {"a": 1}, "name": "f"}}</tool_call>', "", [("f", {"a": 1})]),
        ("Qwen JSON", r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}', "", [("f", {"a": 1})]),
        ("Qwen JSON", '<tool_call>{"name": "f", "arguments": {"a": "\n\\d",}}', "", [("f", {"a": "\n\\d"})]),
        ("Qwen JSON", 'A <tool_call>{"name": "f", "arguments": {"a": }}</tool_call>', None, []),
        ("Qwen JSON", r'<tool_call>{"name": "f", "arguments": {"a": "\ud83d"}}</tool_call>', None, []),
        (
            "MiniCPM",
            '<function name="f"><param name="a"><![CDATA[1 < 2]]></param></function>',
            "",
            [("f", {"a": "1 < 2"})],
        ),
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
