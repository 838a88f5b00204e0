"""Telling a model's reasoning from its answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from draftwood.text.tokenizer import Tokenizer

QUOTES = "`'\""  # a tag that follows one of these is only mentioned
_TAIL_TOKENS = 32


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    hints: tuple[str, ...] = ()  # a chat template that contains one of these has this format
    empty: str = ""  # a block with no reasoning in it, as the model would write it
    lowest_effort: str = "none"  # what its templates take as `reasoning_effort` in place of "none"

    def next_tag(self, text: str, reasoning: bool, start: int = 0) -> re.Match[str] | None:
        """The tag that ends the `reasoning`, or else the one that begins it."""
        pattern = re.escape(self.closing) if reasoning else f"(?<![{QUOTES}]){re.escape(self.opening)}"
        return re.compile(pattern).search(text, start)


THINK = ReasoningFormat("<think>", "</think>", empty="<think>\n\n</think>\n\n")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    hints=("<|channel|>",),
    empty="<|channel|>analysis<|message|><|end|><|start|>assistant",
    lowest_effort="low",
)
_FORMATS = (
    HARMONY,
    ReasoningFormat("<|channel>thought", "<channel|>", ("<|channel>",), "<|channel>thought\n<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]", ("[THINK]", "[TOOL_CALLS]"), "[THINK][/THINK]"),
)


class Start(Enum):
    """Where the prompt leaves the model."""

    TURN = auto()  # at the start of its turn
    REASONING = auto()  # inside its reasoning
    ANSWER = auto()  # after its reasoning
    CONTINUATION = auto()  # inside a final message that the caller began, as with `continue_final_message`
    CALL = auto()  # inside a tool call


def reasoning_format(template: str) -> ReasoningFormat:
    others = () if THINK.closing in template else _FORMATS
    return next((each for each in others if any(hint in template for hint in each.hints)), THINK)


def start_of_answer(form: ReasoningFormat, prompt: str, continued: str | None = None) -> Start:
    """Some chat templates write the opening tag for the model, or an empty block to stop it from reasoning.

    `continued` is the text of the final message, if the answer continues that.
    """
    if prompt.rstrip().endswith(form.opening):
        return Start.REASONING
    if continued:
        is_open = continued.lstrip().startswith(form.opening) and form.closing not in continued
        return Start.REASONING if is_open else Start.CONTINUATION
    if form is HARMONY:
        if continued is not None:
            return Start.CONTINUATION
        return Start.ANSWER if prompt.endswith(form.empty) else Start.TURN
    return Start.ANSWER if prompt.rstrip().endswith(form.closing) else Start.TURN


def opening_reasoning(
    tokenizer: Tokenizer, prompt: Sequence[int], output_ids: Sequence[int]
) -> tuple[ReasoningFormat, Start] | None:
    """If a finished answer starts with reasoning: its format, and where the prompt left the model."""
    form = reasoning_format(tokenizer.chat_template)
    if start_of_answer(form, tokenizer.decode(prompt[-_TAIL_TOKENS:], special=True)) is Start.REASONING:
        return form, Start.REASONING
    opens = tokenizer.decode(output_ids[:_TAIL_TOKENS], special=True).lstrip().startswith(form.opening)
    return (form, Start.TURN) if opens else None
