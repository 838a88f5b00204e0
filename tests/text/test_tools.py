"""Tool calls in <tool_call> tags: parsing them, and both JSON formats through the server."""

import json

import jsonschema
import pytest
import tiny
from dialect_templates import QWEN_MESSAGE, TEMPLATES, Model, template, tool
from serving import serve

QWEN_STYLE = (
    "{% if tools %}<|start|>system\n{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
    "Use <tool_call> tags.<|end|>{% endif %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|end|>{% endfor %}<|start|>assistant\n"
)
PARAMETERS = {
    "type": "object",
    "$defs": {"unit": {"enum": ["celsius", "kelvin"]}},
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "city": {"type": "string", "maxLength": 12}},
    "required": ["unit", "city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "get_time", "description": "The time now."}},
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "The weather in a city.", "parameters": PARAMETERS},
    },
]
CALL = '{"name": "f", "arguments": {"text": "é \\"</tool_call>"}}'
READ = ("f", {"text": 'é "</tool_call>'})
QWEN, OPENS_REASONING = Model(TEMPLATES["Qwen JSON"]), Model(template(QWEN_MESSAGE, "<think>\n"))


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (
            f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>\n",
            "Let me see.",
            [READ] * 2,
        ),
        (f'<tool_call>[{CALL}, {{"name": "g"}}]</tool_call>', "", [READ, ("g", {})]),
        (f"<tool_call>{CALL}", "", [READ]),
        ("a < b <tool <tool_call \n", None, []),
        ("So <tool_call>{not json}</tool_call> there", None, []),
        ('<tool_call>{"name": "f", "argu', None, []),
        ("<tool_call>[]</tool_call>", None, []),
    ],
)
def test_calls_are_parsed_alike_however_the_text_is_chunked(text, content, calls):
    assert QWEN.read(QWEN.prepare(tools=TOOLS), text) == ("", text if content is None else content, calls)


def test_one_call_only_if_asked():
    prepared = QWEN.prepare(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert QWEN.read(prepared, f"[{CALL}, {CALL}]</tool_call><tool_call>{CALL}") == ("", "", [READ])


def test_a_strict_tool_constrains_only_its_calls():
    constraint, call = QWEN.prepare(tools=[tool("f", strict=True)]).new_constraint(), QWEN.written(("f", {}))
    constrained = []
    for token in QWEN.encode(f"a{call}b<tool_call>{{"):
        constrained.append((allowed := constraint.allowed()) is not None)
        assert (constraint.grammar is None) == (allowed is None)
        assert allowed is None or (allowed[token] and allowed.sum() < 9)
        constraint.advance(token)
    assert constrained == [False] * 12 + [True] * (len(call) - 11) + [False] * 12 + [True]


@pytest.fixture(scope="module", params=["qwen", "smollm"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "qwen":
        model = tiny.write_model(folder / "model", max_position_embeddings=2048)
        (model / "chat_template.jinja").write_text(QWEN_STYLE)
    else:
        model = request.getfixturevalue("smollm")
    with serve(folder, model, "--method", "chain") as server:
        yield server


def test_a_call_its_stream_and_the_turn_after(server):
    question = [{"role": "user", "content": "How warm is it in Oslo?"}]
    options = {
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "max_tokens": 600,
    }
    answer = server.chat(question, **options)
    [choice] = answer.choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "get_weather")
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)

    with server.client.chat.completions.stream(model="tiny", messages=question, **options) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == (call.function.name, call.function.arguments)

    history = [*question, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "12 degrees"}]
    assert server.chat(history, tools=TOOLS, max_tokens=4).choices[0].finish_reason != "tool_calls"
    after = server.chat(history, **options | {"max_tokens": 4})
    assert after.usage.prompt_tokens > answer.usage.prompt_tokens + 15
    required = server.chat(question, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=600)
    assert [each.function.name[:4] for each in required.choices[0].message.tool_calls] == ["get_"]
    without_tools = [
        server.chat(question, max_tokens=4, **extra) for extra in ({}, {"tools": TOOLS, "tool_choice": "none"})
    ]
    assert without_tools[0].choices == without_tools[1].choices


@pytest.mark.parametrize("model", [QWEN, OPENS_REASONING])
def test_a_call_that_was_only_considered_is_content(model):
    thought = f"{'<think>' * (model is QWEN)}Perhaps <tool_call>{CALL}</tool_call>? </think> May I?"
    for answer in ("", f"<tool_call>{CALL}</tool_call>", f"<tool_call>{CALL}"):
        assert model.read(model.prepare(tools=TOOLS), thought + answer) == ("", thought, [READ] * bool(answer))


def test_a_quoted_tag_opens_no_reasoning():
    said = "<think>Fine.</think>I will strip the `<think>` tag."
    assert QWEN.read(QWEN.prepare(tools=TOOLS), f"{said}\n<tool_call>{CALL}</tool_call>") == ("", said, [READ])


def test_a_strict_tool_does_not_constrain_the_reasoning():
    constraint = OPENS_REASONING.prepare(tools=[tool("f", strict=True)]).new_constraint()
    for text, free in (("", True), ("</think><think>", True), ("</think>`<think>` tags", False)):
        for token in QWEN.encode(text + "<tool_call>"):
            constraint.advance(token)
        assert (constraint.allowed() is None) == free
