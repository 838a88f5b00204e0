"""Reasoning: keeping it apart, turning it off, and the grammars that apply after it."""

import pytest
from dialect_templates import HEADERS, QUESTION, QWEN_MESSAGE, TEMPLATES, Model, template, tool

from draftwood.text.answer_parser import AnswerFormat, StreamParser
from draftwood.text.chat import Chat, prepare_chat
from draftwood.text.reasoning import opening_reasoning

SWITCH = "{{ reasoning_effort }}{% if enable_thinking is false %}<think></think>{% endif %}"
# A template, the reasoning as its model writes it, and the header of what follows.
FORMATS = {
    "think": (template(QWEN_MESSAGE, SWITCH), "<think>\n{}\n</think>\n\n", ""),
    "opened": (template(QWEN_MESSAGE, "<think>\n"), "{}\n</think>\n\n", ""),
    "mistral": (TEMPLATES["Mistral"], "[THINK]{}[/THINK]", ""),
    "gemma": (TEMPLATES["Gemma 4"], "<|channel>thought\n{}\n<channel|>", ""),
    "harmony": (
        TEMPLATES["Harmony"],
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
    "cohere": (TEMPLATES["Cohere"], "<|START_THINKING|>{}<|END_THINKING|>", "<|START_RESPONSE|>"),
    "kimi": (TEMPLATES["Kimi K3"], "<|open|>think<|sep|>{}<|close|>think<|sep|>", "<|open|>response<|sep|>"),
    "minimax": (TEMPLATES["MiniMax M3"], "<mm:think>{}</mm:think>", ""),
    "muse": (TEMPLATES["Muse"], " to=self<|message|>{}<|eom|><|start|>assistant", HEADERS["Muse"]),
    "inkling": (TEMPLATES["Inkling"], "<|content_thinking|>{}<|end_message|><|message_model|>", HEADERS["Inkling"]),
    "solar": (TEMPLATES["Solar"], "<|think|>{}<|end|><|begin|>assistant", HEADERS["Solar"]),
}
TOOLS, WAIT = [tool("wait", strict=True)], ("wait", {})
every_format = pytest.mark.parametrize(("source", "thought", "header"), FORMATS.values(), ids=FORMATS)
either_markers = pytest.mark.parametrize("special", [False, True])


@every_format
@either_markers
def test_reasoning_is_kept_apart(source, thought, header, special):
    model, text = Model(source, special), thought.format("Hm.\n\nSo.") + header + "Use <b>. "
    prepared = model.prepare(split_reasoning=True)
    assert model.read(prepared, text) == ("Hm.\n\nSo.", "Use <b>. ", [])
    opening = opening_reasoning(model.tokenizer, prepared.prompt, model.encode(text + "<stop>"))
    parsed = StreamParser(AnswerFormat(*opening, split=True)).read(text, True)
    assert (parsed.reasoning, parsed.content) == ("Hm.\n\nSo.", "Use <b>. ")
    unfinished = thought.partition("{}")[0] + "Hm"
    assert model.read(prepared, unfinished) == ("Hm", "", [])
    assert model.read(model.prepare(), text) == ("", model.tokenizer.decode(model.encode(text)), [])


def test_a_tag_later_in_the_answer_is_content():
    model, text = Model(FORMATS["think"][0]), " Models write <think> first."
    assert model.read(model.prepare(split_reasoning=True), text) == ("", text, [])
    assert opening_reasoning(model.tokenizer, model.prepare().prompt, model.encode(text)) is None


@every_format
@either_markers
def test_a_grammar_applies_after_the_reasoning(source, thought, header, special):
    model, reasoning = Model(source, special), thought.format("Hm.")
    structures = [{"choice": ("yes", "no")}, {"regex": "y[a-z]s"}, {"grammar": 'root ::= "y" "es"'}]
    cases = [({"structure": each}, header + "yes") for each in (*structures, {"grammar": 'start: "yes"'})]
    cases += [({"structure": {"json": {"type": "integer"}}}, header + "12")]
    cases += [({"tools": TOOLS, "tool_choice": "required"}, model.written(WAIT))]
    for options, answer in cases:
        prepared = model.prepare(split_reasoning=True, **options)
        assert model.allows(prepared, reasoning + answer)
        assert model.allows(prepared, answer) != thought.startswith("{}")
        early_ends = (thought.partition("{}")[0] + "Hm.", reasoning, reasoning + header + "Maybe")
        assert not any(model.allows(prepared, text) for text in early_ends)
        expected = ("", [WAIT]) if "tools" in options else (answer.removeprefix(header), [])
        assert model.read(prepared, reasoning + answer) == ("Hm.", *expected)


@every_format
def test_a_call_in_the_reasoning_is_neither_read_nor_constrained(source, thought, header):
    model = Model(source)
    if "<|end_message|>" in thought:
        pytest.skip("the marker that ends a call also ends the reasoning")
    considered = f"Or {model.written(WAIT)} or {model.written(('run', {}))}?"
    prepared, text = model.prepare(tools=TOOLS, split_reasoning=True), thought.format(considered)
    assert model.allows(prepared, text + header + "May I?")
    assert model.read(prepared, text + header + "May I?") == (considered, "May I?", [])
    assert not model.allows(prepared, text + model.written(("run", {})))


@pytest.mark.parametrize("name", ["think", "opened", "gemma", "cohere", "minimax"])
@pytest.mark.parametrize("split", [False, True])
def test_calls_that_end_the_turn_count_though_the_reasoning_is_open(name, split):
    source, thought, _ = FORMATS[name]
    model, begun = Model(source), thought.partition("{}")[0]
    prepared = model.prepare(tools=TOOLS, split_reasoning=split)
    call, mention = model.written(WAIT), f"I need {prepared.form.dialect.opening} here."

    def read(text, cut_off=False):
        reasoning, content, calls = model.read(prepared, begun + text, cut_off)
        return (reasoning if prepared.form.split else content.removeprefix(begun)), calls

    assert read(f"Hm.\n{call}\n") == ("Hm.", [WAIT])
    assert read(f"{mention} {call}{call}") == (mention, [WAIT, WAIT])
    assert read(f"{mention[:-6]}\n{call}") == (mention[:-6], [WAIT])
    assert read(f"Hm. {call} Or not.") == (f"Hm. {call} Or not.", [])
    assert read(f"Hm. {call}", cut_off=True) == (f"Hm. {call}", [])
    assert read(f"Hm. {model.written(('run', {}))}")[1] == []
    # A strict tool's call would count there, so one that breaks the schema cannot end the turn.
    assert model.allows(prepared, f"{begun}Hm. {call}")
    assert not model.allows(prepared, f"{begun}Hm. {model.written(('wait', {'long': True}))}")


def test_markers_around_the_answer_are_left_out():
    granite = Model(template(QWEN_MESSAGE) + "{# <think></think> and write your response #}")
    prepared = granite.prepare(split_reasoning=True)
    assert granite.read(prepared, "<think>Hm.</think><response>Hi</response>") == ("Hm.", "Hi", [])
    assert granite.read(prepared, "Send <response>1</response>") == ("", "Send <response>1</response>", [])
    minimax = Model(TEMPLATES["MiniMax M3"])
    assert minimax.read(minimax.prepare(split_reasoning=True), "</mm:think>Hi") == ("", "Hi", [])


@pytest.mark.parametrize(
    ("known", "asked", "expected"),
    [
        (("low", "medium", "xhigh"), "high", "xhigh"),
        (("low", "medium", "high"), "max", "high"),
        (("low", "high"), "minimal", "low"),
        (("low", "high", "no_think"), "none", "no_think"),
        (("low", "high"), "none", "low"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(known, asked, expected):
    check = f"{{% if reasoning_effort not in {known} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
    assert (
        Model(check + template(QWEN_MESSAGE, "{{ reasoning_effort }}"))
        .prompt(reasoning_effort=asked)
        .endswith(":" + expected)
    )


def test_an_effort_that_the_template_would_ignore_or_pass_on_becomes_the_nearest():
    only_max = Model(template(QWEN_MESSAGE, "{{ 'Try hard.' if reasoning_effort == 'max' }}"))
    assert [only_max.prompt(reasoning_effort=each).endswith("hard.") for each in ("high", "xhigh")] == [False, True]
    harmony = Model("{{ reasoning_effort }}" + TEMPLATES["Harmony"])
    assert harmony.prompt(reasoning_effort="xhigh").startswith("high@")


def test_without_splitting_a_forced_call_closes_the_reasoning_that_the_template_opened():
    prompt = Model(FORMATS["opened"][0]).prompt(tools=TOOLS, tool_choice="required")
    assert prompt.endswith("@assistant:<think>\n</think>\n\n<tool_call>\n")


def test_a_model_that_does_not_reason_is_bound_from_its_first_token():
    model = Model(TEMPLATES["Qwen JSON"])
    assert not model.allows(model.prepare(structure={"choice": ("a",)}, split_reasoning=True), "<think></think>a")


@pytest.mark.parametrize(
    ("name", "effort", "options", "ending"),
    [
        ("think", "high", {}, "high"),
        ("think", "none", {}, "none<think></think>"),
        ("think", "none", {"enable_thinking": True}, ""),
        ("think", "low", {"enable_thinking": False, "reasoning_effort": "max"}, "max<think></think>"),
        ("opened", "none", {}, "<think>\n</think>\n\n"),
        ("mistral", "none", {}, "[THINK][/THINK]"),
        ("harmony", "none", {}, "<|channel|>analysis<|message|><|end|><|start|>assistant"),
    ],
)
def test_the_effort_reaches_the_template(name, effort, options, ending):
    prompt = Model(FORMATS[name][0]).prompt(reasoning_effort=effort, template_options=options)
    assert prompt.rpartition("@assistant:")[2] == ending


@pytest.mark.parametrize(
    ("name", "prefill", "text", "expected"),
    [
        ("think", "It is", " <think>", ("", " <think>")),
        ("think", "<think>It is", " late.</think>\nHi", (" late.", "Hi")),
        ("harmony", "It is", " late.", ("", " late.")),
    ],
)
def test_a_prefilled_answer_is_continued(name, prefill, text, expected):
    model, messages = Model(FORMATS[name][0]), [*QUESTION, {"role": "assistant", "content": prefill}]
    options = {"continue_final_message": True, "split_reasoning": True}
    assert model.prompt(messages, **options).endswith(prefill)
    assert model.read(model.prepare(messages, **options), text)[:2] == expected


def test_a_chat_without_a_grammar_needs_no_vocabulary():
    chat = Chat(QUESTION, [tool("wait")], split_reasoning=True)
    assert prepare_chat(chat, Model(TEMPLATES["GLM"]).tokenizer, 999, pytest.fail).new_constraint is None
