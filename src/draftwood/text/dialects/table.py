"""The dialects. A model that writes calls in a known syntax needs only an entry here."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
import hashlib
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from draftwood.text.dialects.json_calls import (
    THE_NAME,
    CallId,
    HarmonyCalls,
    HeadedCalls,
    JsonCalls,
    KeyedCalls,
    write_list,
    write_objects,
)
from draftwood.text.dialects.literal_calls import GemmaCalls, PythonCalls, write_python
from draftwood.text.dialects.nested_calls import PREFIX, NestedCalls
from draftwood.text.dialects.syntax import Call, Syntax
from draftwood.text.dialects.tagged_calls import TaggedCalls

# From the id that a client gave a call, its function's name and its number in the conversation.
TemplateId = Callable[[object, str, int], str]


@dataclass(frozen=True)
class Dialect:
    name: str
    opening: str  # the markers around a block of calls; either may be empty
    closing: str
    syntax: Syntax
    grouped: bool = False  # one block holds all the calls, one after another
    bare: bool = False  # nothing marks a call: it is an answer that consists of one
    call_prefix: str = ""  # appended to the prompt when the answer must start with a call
    template_id: TemplateId | None = None  # if its templates take only ids of their own form
    # For templates that leave earlier calls out: a pattern that finds the dialect in their description of the
    # tools, and how to write those calls into a message's content.
    hint: str | None = None
    write: Callable[[Sequence[Call]], str] | None = None
    describes_tools: bool = False  # if a template takes no tools, the system message gets them, with an example call

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.template_id is _mistral_id else f"call_{secrets.token_hex(12)}"


def _mistral_id(given: object, name: str, number: int) -> str:
    """Nine letters and digits. An id always gets the same ones, so the next turn can reuse this prompt's KV cache."""
    if isinstance(given, str) and re.fullmatch("[a-zA-Z0-9]{9}", given):
        return given
    return hashlib.sha256(ascii(number if given is None else given).encode()).hexdigest()[:9]


def _kimi_id(given: object, name: str, number: int) -> str:
    return f"functions.{name}:{number}"


def _tags(name: str) -> tuple[str, str]:
    return f"<{name}>", f"</{name}>"


def _invoke(prefix: str, type_words: dict[str, str] | None = None) -> TaggedCalls:
    """`<invoke name="f"><parameter name="x">1</parameter></invoke>`, with this before each tag's name."""
    key = f'<{prefix}parameter name="', '" string="' if type_words else '">'
    value = '">' if type_words else "", f"</{prefix}parameter>"
    return TaggedCalls((f'<{prefix}invoke name="', '">'), key, value, f"</{prefix}invoke>", type_words=type_words)


def _deepseek(name: str, *header: str | None, end: str = "", hint: str | None = None) -> Dialect:
    opening, closing = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    syntax = HeadedCalls("<｜tool▁call▁begin｜>", *header, end=f"{end}<｜tool▁call▁end｜>")

    def write(calls: Sequence[Call]) -> str:
        return opening + "".join(map(syntax.text, calls)) + closing

    return Dialect(name, opening, closing, syntax, grouped=True, hint=hint, write=write, describes_tools=True)


_TAGS = _tags("tool_call")
_TYPES = {kind: kind for kind in ("string", "number", "boolean", "null", "array", "object")} | {"integer": "number"}
_DSML = _invoke("｜DSML｜", dict.fromkeys(_TYPES, "false") | {"string": "true"})
_QWEN_XML = ("<function=", ">"), ("<parameter=", ">"), ("", "</parameter>"), "</function>"
_LIST = JsonCalls(listed=True)
_KIMI = HeadedCalls(
    "<|tool_call_begin|>functions.",
    THE_NAME,
    CallId(":", "[0-9]{1,6}"),
    "<|tool_call_argument_begin|>",
    end="<|tool_call_end|>",
)
_KIMI_K3 = TaggedCalls(
    ('<|open|>call tool="', '" index="'),
    ('<|open|>argument key="', '" type="'),
    ('"<|sep|>', "<|close|>argument<|sep|>"),
    "<|close|>call<|sep|>",
    after_number='"<|sep|>',
    type_words=_TYPES,
)
_HUNYUAN = TaggedCalls(
    ("<tool_call:opensource>", "<tool_sep:opensource>"),
    _tags("arg_key:opensource"),
    _tags("arg_value:opensource"),
    "</tool_call:opensource>",
)
_K2_HORIZON = TaggedCalls(("<ifm|tool_call>", ""), _tags("ifm|arg_key"), _tags("ifm|arg_value"), "</ifm|tool_call>")
_MINICPM = TaggedCalls(("", '">'), ('<param name="', '">'), ("", "</param>"), "", "</function>", cdata=True)
_SOLAR = HeadedCalls(
    CallId("<|tool_call:begin|>", "[a-z0-9]{1,12}"),
    "<|tool_call:name|>",
    THE_NAME,
    "<|tool_call:args|>",
    end="<|tool_call:end|>",
)

# Its template knows nothing of tools, so it cannot be recognised as the others are.
SMOLLM2 = Dialect("SmolLM2", *_TAGS, _LIST, call_prefix="<tool_call>", write=partial(write_list, *_TAGS))
QWEN_JSON = Dialect(
    "Qwen JSON",
    *_TAGS,
    JsonCalls(),
    call_prefix="<tool_call>\n",
    hint=r"\A(?!.*(?:<function=|<arg_key>|<invoke)).*<tool_call>",
    write=write_objects,
)
DIALECTS = (
    QWEN_JSON,
    Dialect("Qwen XML", *_TAGS, TaggedCalls(*_QWEN_XML, padding="\n")),
    Dialect("GLM", *_TAGS, TaggedCalls(("", ""), _tags("arg_key"), _tags("arg_value"), "")),
    Dialect("Llama 3", "", "", JsonCalls("parameters"), bare=True),
    Dialect("Mistral list", "[TOOL_CALLS]", "", _LIST, template_id=_mistral_id),
    Dialect(
        "Mistral",
        "[TOOL_CALLS]",
        "",
        HeadedCalls(THE_NAME, CallId("[CALL_ID]", "[a-zA-Z0-9]{9}", optional=True), "[ARGS]"),
        template_id=_mistral_id,
    ),
    Dialect("Gemma 4", "<|tool_call>", "<tool_call|>", GemmaCalls()),
    Dialect(
        "LFM2",
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        PythonCalls(),
        hint=r"List of tools: (?:<\|tool_list_start\|>)?\[",
        write=write_python,
    ),
    Dialect("Harmony", "", "", HarmonyCalls()),
    _deepseek("DeepSeek R1", "function<｜tool▁sep｜>", THE_NAME, "\n```json\n", end="\n```", hint="<｜tool▁sep｜>"),
    _deepseek("DeepSeek V3.1", THE_NAME, "<｜tool▁sep｜>"),
    Dialect("DeepSeek V3.2", *_tags("｜DSML｜function_calls"), _DSML, grouped=True),
    Dialect("DeepSeek V4", *_tags("｜DSML｜tool_calls"), _DSML, grouped=True),
    Dialect(
        "Kimi K2",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        _KIMI,
        grouped=True,
        template_id=_kimi_id,
    ),
    Dialect("Kimi K3", "<|open|>tools<|sep|>", "<|close|>tools<|sep|>", _KIMI_K3, grouped=True),
    Dialect("MiniMax M2", *_tags("minimax:tool_call"), _invoke(""), grouped=True),
    Dialect("MiniMax M3", f"{PREFIX}<tool_call>", f"{PREFIX}</tool_call>", NestedCalls(), grouped=True),
    Dialect(
        "Cohere",
        "<|START_ACTION|>",
        "<|END_ACTION|>",
        JsonCalls("parameters", "tool_name", "tool_call_id", listed=True),
    ),
    Dialect(
        "Granite 3",
        "<|tool_call|>",
        "",
        _LIST,
        hint=r"<\|tool_call\|>",
        write=partial(write_list, "<|tool_call|>", ""),
    ),
    Dialect("Nemotron", *_tags("TOOLCALL"), _LIST),
    Dialect("Apriel", *_tags("tool_calls"), _LIST),
    Dialect("MiniMax M1", *_tags("tool_calls"), JsonCalls(), grouped=True),
    Dialect("Apertus", "<|tools_prefix|>", "<|tools_suffix|>", KeyedCalls(listed=True)),
    Dialect("Seed", *_tags("seed:tool_call"), TaggedCalls(*_QWEN_XML)),
    Dialect("GigaChat", "<|function_call|>", "", JsonCalls()),
    Dialect("Functionary", "<function=", "</function>", HeadedCalls(THE_NAME, ">")),
    Dialect("MiniCPM", '<function name="', "</function>", _MINICPM),
    Dialect("Hunyuan", *_tags("tool_calls:opensource"), _HUNYUAN, grouped=True),
    Dialect("K2 Horizon", *_tags("ifm|tool_calls"), _K2_HORIZON, grouped=True),
    Dialect("Muse", *_tags("atem:function_calls"), _invoke("atem:"), grouped=True),
    Dialect("Inkling", "<|content_invoke_tool_json|>", "<|end_message|>", JsonCalls("args", takes_text=False)),
    Dialect("Solar", "<|tool_calls|>", "<|calls|>", _SOLAR, grouped=True),
)
