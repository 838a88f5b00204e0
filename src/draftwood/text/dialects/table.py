"""The dialects. A model that writes calls in a known syntax needs only an entry here."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from draftwood.text.dialects.json_calls import HarmonyCalls, JsonCalls, MistralCalls, write_list, write_objects
from draftwood.text.dialects.literal_calls import GemmaCalls, PythonCalls, write_python
from draftwood.text.dialects.syntax import Call, Syntax
from draftwood.text.dialects.tagged_calls import TaggedCalls


@dataclass(frozen=True)
class Dialect:
    name: str
    opening: str  # the markers around a block of calls; either may be empty
    closing: str
    syntax: Syntax
    bare: bool = False  # nothing marks a call: it is an answer that consists of one
    call_prefix: str = ""  # appended to the prompt when the answer must start with a call
    id_length: int | None = None  # if its templates take only ids of this many letters and digits
    # For templates that leave earlier calls out: a pattern that finds the dialect in their description of the
    # tools, and how to write those calls into a message's content.
    hint: str | None = None
    write: Callable[[Sequence[Call]], str] | None = None

    def new_id(self) -> str:
        return secrets.token_hex(12)[: self.id_length] if self.id_length else f"call_{secrets.token_hex(12)}"


_TAGS = "<tool_call>", "</tool_call>"
# Its template knows nothing of tools, so it cannot be recognised as the others are.
SMOLLM2 = Dialect("SmolLM2", *_TAGS, JsonCalls(listed=True), call_prefix="<tool_call>", write=write_list)
DIALECTS = (
    Dialect(
        "Qwen JSON",
        *_TAGS,
        JsonCalls(),
        call_prefix="<tool_call>\n",
        hint=r"\A(?!.*(?:<function=|<arg_key>|<invoke)).*<tool_call>",
        write=write_objects,
    ),
    Dialect(
        "Qwen XML",
        *_TAGS,
        TaggedCalls(("<function=", ">"), ("<parameter=", ">"), ("", "</parameter>"), "</function>", padding="\n"),
    ),
    Dialect("GLM", *_TAGS, TaggedCalls(("", ""), ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>"), "")),
    Dialect("Llama 3", "", "", JsonCalls("parameters"), bare=True),
    Dialect("Mistral list", "[TOOL_CALLS]", "", JsonCalls(listed=True), id_length=9),
    Dialect("Mistral", "[TOOL_CALLS]", "", MistralCalls(), id_length=9),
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
)
