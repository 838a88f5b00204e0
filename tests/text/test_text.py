"""Our tokenizer and chat template, which run without transformers, against transformers' own."""

import random
from dataclasses import dataclass
from datetime import datetime
from inspect import signature

import pytest
import tiny
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from draftwood import DraftwoodError
from draftwood.text.templates.chat_template import RESERVED_OPTIONS
from draftwood.text.tokenizer import FastTokenizer, TransformersTokenizer, read_tokenizer
from draftwood.weights.checkpoint import Checkpoint

PIECES = ["Hello", " world", "12345", " 3.14", "\n", "\r\n", "\t", "   ", "\u00a0", "naïve", "e\u0301", "Straße", "İ"]
PIECES += [
    "한국어",
    "天空为什么是蓝色的",
    "مرحبا",
    "שלום",
    "नमस्ते",
    "👩‍👧",
    "🇩🇪",
    "\u200b",
    "\ufeff",
    "\ufffd",
    "\x00",
    "½²",
]
PIECES += ["<|im_end|>", "<|im_start", "<think>", "</think>", "/no_think", "{{ 1 }}", "<b>&'\"", "don't", "\\n"]
WEATHER = {"name": "weather", "description": "Das Wetter für <city> ☀", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER}]
LIMIT = 10**6


def random_text(draw):
    return "".join(draw.choices(PIECES, k=draw.randint(1, 12)))


def both(name):
    try:
        checkpoint = Checkpoint(name)
    except DraftwoodError as error:
        pytest.skip(str(error))
    return read_tokenizer(checkpoint), AutoTokenizer.from_pretrained(checkpoint.folder)


def our_ids(ours, messages, options):
    return ours.encode(ours.render_chat(messages, options), LIMIT, add_special_tokens=False)


def their_ids(theirs, messages, options):
    return theirs.apply_chat_template(messages, **{"add_generation_prompt": True} | options)["input_ids"]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "gpt2"])
def test_real_tokenizers_and_templates(name):
    (ours, theirs), draw = both(name), random.Random(0)
    assert (type(ours), ours.end_token) == (FastTokenizer, theirs.eos_token_id)
    for _ in range(300):
        text, ids = random_text(draw), draw.choices(range(len(theirs) + 2), k=6)
        assert ours.encode(text, LIMIT) == theirs.encode(text)
        for tokens in (ids, theirs.encode(text)):
            assert ours.decode(tokens) == theirs.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            assert ours.decode(tokens, special=True) == theirs.decode(tokens, clean_up_tokenization_spaces=False)
    variants = [
        {},
        {"enable_thinking": False},
        {"tools": TOOLS},
        {"xml_tools": TOOLS},
        {"add_generation_prompt": False},
    ]
    variants += [{"add_generation_prompt": False, "continue_final_message": True}]
    assert bool(theirs.chat_template) == (name != "gpt2")
    for _ in range(300 if theirs.chat_template else 0):
        roles = ["system"] * draw.randint(0, 1) + draw.choices(["user", "assistant", "tool"], k=draw.randint(1, 5))
        messages, options = [{"role": role, "content": random_text(draw)} for role in roles], draw.choice(variants)
        assert our_ids(ours, messages, options) == their_ids(theirs, messages, options), (messages, options)


def look_up(word: str):
    """Look a word up.

    Args:
        word: The word.
    """


@dataclass
class Note:
    text: str


CHAT = [
    {"role": "user", "content": "é <b> ", "name": None, "note": Note("kept"), "object": object()},
    {"role": "assistant", "content": "So ", "reasoning": "because", "tool_calls": [{"function": {"b": 1, "a": "ü"}}]},
]
CONTINUED = {"add_generation_prompt": False, "continue_final_message": True}
TEMPLATES = {
    "white space": (
        "{% for m in messages %}\n  {% if m.content %}\n{{ m.content }}\n  {% endif %}\n{% endfor %}\n",
        {},
    ),
    "JSON": ("{{ messages[1] | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}", {"tools": [*TOOLS, look_up]}),
    "JSON of objects": ("{{ messages | tojson }}", {}),
    "unset variables": ("{{ tools is none }}{{ documents is none }}{{ other is defined }}{{ bos_token }}.", {}),
    "given variables": (
        "{{ eos_token }}{{ pad_token }}{{ documents }}{{ padding }}",
        {"pad_token": "x", "documents": [{"a": 1}], "padding": True},
    ),
    "loop controls": ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", {}),
    "namespace and dict": ("{% set n = namespace(a=1) %}{% set n.a = dict(b=dict.fromkeys('c')) %}{{ n.a }}", {}),
    "generation tag": ("{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}", {}),
    "date": ("{{ strftime_now('%Y') }}", {}),
    "continued": ("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}", CONTINUED),
    "continued and trimmed": ("{% for m in messages %}{{ m.content | trim }}<|end|>{% endfor %}", CONTINUED),
    "continued reasoning": ("{{ messages[-1].thinking }}.", CONTINUED | {"continue_final_message": "reasoning"}),
    "another template": ("first", {"chat_template": "second"}),
    "named, default": ({"default": "plain", "tool_use": "tools"}, {}),
    "named, for tools": ({"default": "plain", "tool_use": "tools"}, {"tools": TOOLS}),
    "named, chosen": ({"default": "plain", "rag": "documents"}, {"chat_template": "rag"}),
}


def with_template(folder, template):
    tiny.write_tokenizer(folder, template=template)
    (folder / "config.json").write_text("{}")
    return both(folder)


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_features(name, tmp_path):
    if name == "JSON of objects":
        pytest.importorskip("transformers", minversion="5.27")  # the reference must turn objects into plain data too
    template, options = TEMPLATES[name]
    ours, theirs = with_template(tmp_path, template)
    assert ours.decode(our_ids(ours, CHAT, options), True) == theirs.decode(their_ids(theirs, CHAT, options))


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ messages.__class__.__name__ }}", {}, "unsafe"),
        ("{{ namespace(__class__=1) }}", {}, "cannot have the attribute"),
        ("{{ messages[0].content }}", CONTINUED, "cannot be continued"),
        ("{{ messages[-1].content }}", {"continue_final_message": True}, "add_generation_prompt"),
        ({"rag": "documents", "tool_use": "tools"}, {}, "none of its templates is the default"),
    ],
)
def test_a_template_that_refuses_or_misbehaves_is_reported(template, options, message, tmp_path):
    with pytest.raises(DraftwoodError, match=message):
        with_template(tmp_path, template)[0].render_chat(CHAT, options)


def test_the_date_can_be_fixed(tmp_path):
    ours, theirs = with_template(tmp_path, "{{ strftime_now('%d %B %Y') }}")
    for tokenizer in (ours, TransformersTokenizer(theirs, "theirs")):
        assert tokenizer.render_chat(CHAT, now=datetime(2020, 2, 3)) == "03 February 2020"


def test_no_argument_of_transformers_passes_for_a_template_variable():
    arguments = set(signature(PreTrainedTokenizerBase.apply_chat_template).parameters)
    assert arguments - RESERVED_OPTIONS == {"add_generation_prompt", "continue_final_message", "documents"}


def test_an_edited_template_takes_effect(tmp_path):
    ours, _ = with_template(tmp_path, "one")
    (tmp_path / "chat_template.jinja").write_text("two")
    assert (ours.chat_template, both(tmp_path)[0].chat_template) == ("one", "two")


def test_a_tokenizer_with_code_of_its_own_runs_in_transformers(tmp_path):
    with_template(tmp_path, "text")
    tiny.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="CodeGenTokenizer")
    ours, theirs = both(tmp_path)
    assert (type(ours), ours.encode("a b", LIMIT)) == (TransformersTokenizer, theirs.encode("a b"))
