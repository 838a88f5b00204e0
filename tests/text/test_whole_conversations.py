"""All of a conversation reaches the model, whatever its chat template drops or refuses."""

import re
from copy import deepcopy
from itertools import pairwise

import pytest
import scripted_model
from dialect_templates import QWEN_MESSAGE, TEMPLATES, Model, calling, template, tool
from tokenizers import Tokenizer

from draftwood import LLM, DraftwoodError, SamplingParams
from draftwood.text.chat import ChatError

REFUSE = "{{ raise_exception('Not here') }}"
ALTERNATING = (
    "{% set turn = namespace(user=true) %}"
    "{% for m in messages[(messages[0].role == 'system') | int :] if m.role != 'tool' and not m.tool_calls %}"
    f"{{% if m.role != ('user' if turn.user else 'assistant') %}}{REFUSE}{{% endif %}}"
    "{% set turn.user = not turn.user %}{% endfor %}"
)
LATER_ROLES = "messages[loop.index :] | map(attribute='role')"
CALLS_ALONE = QWEN_MESSAGE.replace("m.content", "'' if m.tool_calls else m.content")


def only(condition, message=QWEN_MESSAGE, otherwise=""):
    return template(f"{{% if {condition} %}}{message}{{% else %}}{otherwise}{{% endif %}}")


# Each has a habit of real templates.
HABITS = {
    "drops later system messages": only("m.role != 'system' or loop.first"),
    "refuses later system messages": only("m.role != 'system' or loop.first", otherwise=REFUSE),
    "drops every system message": only("m.role != 'system'"),
    "keeps the last system message": only(f"m.role != 'system' or 'system' not in {LATER_ROLES}"),
    "drops a repeated role": only("loop.first or m.role != loop.previtem.role or m.role == 'tool'"),
    "drops a greeting": only("m.role != 'assistant' or 'user' in messages[: loop.index] | map(attribute='role')"),
    "alternates, and has no text beside calls": ALTERNATING + template(CALLS_ALONE),
    "drops reasoning": template(QWEN_MESSAGE.replace("m.content", "m.content.split('</think>')[-1]")),
    "knows no tools": only("m.role != 'tool'", "{{ m.content | tojson(ensure_ascii=true) }}"),
}
SHAPES = ("SSU", "SUASU", "DSUAUS", "UUAAU", "SAU", "UTRAU", "UATRTRSU", "UCRU", "RU", "UAR", "NQU", "UFU")


def conversation(shape):
    """A message for each letter, with the texts #0, #1 and so on."""
    texts = (f"#{number}" for number in range(10**6))
    roles = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "R": "tool"}
    special = {
        "C": lambda: calling(("f", {"x": next(texts)})),
        "T": lambda: calling(content=next(texts)) | {"tool_calls": special["C"]()["tool_calls"]},
        "N": lambda: {"role": "user", "name": next(texts), "content": next(texts)},
        "Q": lambda: {"role": "assistant", "content": f"<think>Hm.</think>{next(texts)} `</think>` {next(texts)}"},
        "F": lambda: {"role": "assistant", "content": None, "refusal": next(texts)},
    }
    messages = [special[each]() if each in special else {"role": roles[each], "content": next(texts)} for each in shape]
    return messages, [f"#{number}" for number in range(int(next(texts)[1:]))]


@pytest.mark.parametrize("habit", HABITS)
def test_every_text_is_shown_once_and_in_its_place(habit):
    model = Model(HABITS[habit])
    for shape in SHAPES:
        messages, texts = conversation(shape)
        given = deepcopy(messages)
        assert re.findall(r"#\d+", model.prompt(messages)) == texts, shape
        assert messages == given


@pytest.mark.parametrize("habit", list(HABITS)[:3])
def test_a_late_system_message_leaves_the_earlier_turns_as_they_were(habit):
    model, (messages, _) = Model(HABITS[habit]), conversation("SUAUSASUTRSAU")
    prompts = [model.prompt(messages[:end]).removesuffix("@assistant:") for end in range(2, len(messages) + 1)]
    assert all(later.startswith(earlier) for earlier, later in pairwise(prompts))


def test_a_system_message_after_a_result_keeps_the_reasoning_so_far():
    message = f"{{{{ m.reasoning_content if 'user' not in {LATER_ROLES} }}}}{QWEN_MESSAGE}"
    messages, _ = conversation("UCRS")
    messages[1]["reasoning_content"] = "Hmm."
    prompt = Model(only("m.role != 'system' or loop.first", message, REFUSE)).prompt(messages)
    assert "Hmm." in prompt and "@tool:#2\n\nSystem: #3<stop>" in prompt


def test_the_text_beside_a_call_is_where_the_model_wrote_it():
    source = ALTERNATING + TEMPLATES["Mistral list"].replace("m.content", "'' if m.tool_calls else m.content")
    messages, _ = conversation("UTRTRAU")
    assert Model(source).prompt(messages, tools=[tool("f")]) == Model(TEMPLATES["Mistral list"]).prompt(
        messages, tools=[tool("f")]
    )


def test_a_lost_message_is_noticed_although_its_text_is_in_the_prompt():
    system = {"role": "system", "content": "user"}
    prompt = Model(HABITS["drops later system messages"]).prompt([system, {"role": "user", "content": "user"}, system])
    assert prompt.endswith("@user:System: user<stop>@assistant:")


def test_what_a_template_shows_or_may_drop_is_not_rewritten():
    escaped = "{{ m.name }}{{ m.content.split('</think>')[-1] | trim | tojson }}"
    model = Model(only("m.content != '/no_think'", escaped))
    messages = [
        {"role": "system", "content": "/no_think"},
        {"role": "user", "name": "Ann", "content": ' "Hi"\n'},
        {"role": "assistant", "name": "bot", "content": "Let me think.</think>Hello"},
        *conversation("SUU")[0],
    ]
    assert model.prompt(messages) == model.tokenizer.render(messages, {"add_generation_prompt": True}, None)


@pytest.mark.parametrize("source", [only("loop.last"), template("{{ m.content[:40] }}")])
def test_what_no_rewrite_shows_is_refused(source):
    messages = [{"role": "user", "content": "Long. " * 9}, *conversation("AU")[0]]
    with pytest.raises(ChatError, match=r"leaves out the text of a message with the role 'user' \('Long") as caught:
        Model(source).prepare(messages)
    assert caught.value.param == "messages"


def test_the_number_of_renders_does_not_grow_with_the_conversation(monkeypatch):
    model, renders = Model(HABITS["drops later system messages"]), []
    model.prompt(conversation("USU")[0])
    render = model.tokenizer.render
    monkeypatch.setattr(model.tokenizer, "render", lambda *arguments: renders.append(1) or render(*arguments))
    assert "#299" in model.prompt(conversation("USA" * 100)[0])
    assert len(renders) == 3


def test_the_library_rewrites_a_plain_chat_too(tmp_path):
    source = only("m.role in ('user', 'assistant') or loop.first", "{{ m.content }}")
    options, params = {"chat_template": source}, SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLM(str(scripted_model.write(tmp_path, 512)), method="plain") as llm:
        for shape in ("SDUASU", "UTRU"):
            messages, texts = conversation(shape)
            [output] = llm.chat(messages, params, options)
            prompt = [next(iter(each)) for each in output.prompt_logprobs[1:]]
            assert re.findall(r"#\d+", Tokenizer.from_file(str(tmp_path / "tokenizer.json")).decode(prompt)) == texts
        with pytest.raises(DraftwoodError, match="role 'critic'"):
            llm.chat([*conversation("U")[0], {"role": "critic", "content": "No."}], params, options)


def test_a_late_system_message_stays_in_place_though_the_template_would_move_it():
    first = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    model = Model(first + template("{{ m.content if m.role != 'system' }}"))
    roles = ("system", "user", "assistant", "system", "user")
    prompt = model.prompt([{"role": role, "content": str(index)} for index, role in enumerate(roles)])
    assert [each for each in prompt if each.isdigit()] == list("01234")
