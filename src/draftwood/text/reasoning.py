"""Telling a model's reasoning from its answer, and limiting its length."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from draftwood.core.arrays import Bools
from draftwood.core.sampling import Constraint
from draftwood.text.tokenizer import ChatPrompt, Tokenizer

QUOTES = "`'\""  # a tag that follows one of these is only mentioned
_TAIL_TOKENS = 48
_TAIL_CHARACTERS = 64  # longer than any tag


@dataclass(frozen=True)
class Channels:
    """For models whose answer is a series of messages, each with a header, as in gpt-oss's Harmony format."""

    start: str  # of each header but the first, which the prompt starts
    header_ends: tuple[str, ...]
    message_ends: tuple[str, ...]
    reasoning: str  # a pattern that finds the header of a message with reasoning
    answer: str  # the header of the final answer
    recipient: tuple[str, str] | None = None  # if a header names the function before the dialect's opening: around it
    others: tuple[str, ...] = ()  # more markers that a header may have


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    hints: tuple[str, ...] = ()  # a chat template with one of these has this format, and with the first it can reason
    empty: str = ""  # a block with no reasoning in it, if the model writes more than its two tags
    wrappers: tuple[str, ...] = ()  # markers around the answer, which are no part of it
    channels: Channels | None = None
    efforts: tuple[str, ...] = ()  # the levels that the model knows, if its templates pass on any word

    @property
    def readable(self) -> bool:
        """Only `<think>` tags can stay in the content. The markers of other formats are not meant to be read."""
        return self.opening == "<think>"

    @property
    def empty_block(self) -> str:
        return self.empty or self.opening + self.closing + (self.channels.start if self.channels else "")

    @property
    def markers(self) -> tuple[str, ...]:
        own = self.opening, self.closing, *self.wrappers
        if not (channels := self.channels):
            return own
        return *own, channels.start, *channels.header_ends, *channels.message_ends, *channels.others

    def next_tag(self, text: str, reasoning: bool, start: int = 0) -> re.Match[str] | None:
        """The tag that ends the `reasoning`, or else the one that begins it."""
        pattern = re.escape(self.closing) if reasoning else f"(?<![{QUOTES}]){re.escape(self.opening)}"
        return re.compile(pattern).search(text, start)


THINK = ReasoningFormat("<think>", "</think>", ("</think>",), "<think>\n\n</think>\n\n")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    ("<|channel|>",),
    channels=Channels(
        "<|start|>assistant",
        ("<|message|>",),
        ("<|end|>", "<|call|>"),
        r"<\|channel\|>analysis",
        "<|channel|>final<|message|>",
        others=("<|constrain|>",),
    ),
    efforts=("low", "medium", "high"),
)
_MUSE = Channels(
    "<|start|>assistant",
    ("<|message|>",),
    ("<|eom|>", "<|eot|>"),
    r"to=self\s*<",
    " to=user<|message|>",
    recipient=(" to=", "<|message|>"),
)
_SOLAR = Channels(
    "<|begin|>assistant", ("<|think|>", "<|content|>", "<|tool_calls|>"), ("<|end|>",), r"<\|think\|>", "<|content|>"
)
_INKLING = Channels(
    "<|message_model|>",
    ("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
    ("<|end_message|>",),
    r"<\|content_thinking\|>",
    "<|content_text|>",
    recipient=("", ""),
)


def _tagged(opening: str, closing: str, *wrappers: str, hint: str = "") -> ReasoningFormat:
    return ReasoningFormat(opening, closing, (hint or opening,), wrappers=wrappers)


_FORMATS = (
    replace(
        THINK, hints=("<think></think> and write your response",), wrappers=("<response>", "</response>")
    ),  # Granite
    THINK,
    HARMONY,
    ReasoningFormat("<|channel>thought", "<channel|>", ("<|channel>",), "<|channel>thought\n<channel|>"),  # Gemma
    ReasoningFormat("[THINK]", "[/THINK]", ("[THINK]", "[TOOL_CALLS]")),  # Mistral
    _tagged(  # Cohere
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        *("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    _tagged(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        *("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        hint="<|end_of_msg|>",
    ),
    _tagged("<mm:think>", "</mm:think>"),  # MiniMax-M3
    _tagged("<seed:think>", "</seed:think>"),
    _tagged("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    _tagged("<think:opensource>", "</think:opensource>", hint=":opensource"),  # Hunyuan
    *(_tagged(f"<ifm|{tag}>", f"</ifm|{tag}>") for tag in ("think", "think_fast", "think_faster")),  # K2 Horizon
    _tagged(  # Apriel
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        *("[END FINAL RESPONSE]", "<|end|>"),
        hint="[BEGIN FINAL RESPONSE]",
    ),
    ReasoningFormat(" to=self<|message|>", "<|eom|>", ("<atem:invoke",), channels=_MUSE),
    ReasoningFormat("<|think|>", "<|end|>", ("<|begin|>assistant<|think|>",), channels=_SOLAR),
    ReasoningFormat("<|content_thinking|>", "<|end_message|>", ("<|content_thinking|>",), channels=_INKLING),
)


class Start(Enum):
    """Where the prompt leaves the model."""

    TURN = auto()  # at the start of its turn
    REASONING = auto()  # inside its reasoning
    ANSWER = auto()  # after its reasoning
    CONTINUATION = auto()  # inside a final message that the caller began, as with `continue_final_message`
    CALL = auto()  # inside a tool call


def reasoning_format(template: str, prompt: str = "") -> ReasoningFormat:
    """A template may have several formats, one for each effort. Then the end of the `prompt` tells which."""
    found = [each for each in _FORMATS if any(hint in template for hint in each.hints)] or [THINK]
    return next((each for each in found if prompt.rstrip().endswith(each.opening)), found[0])


def can_reason(form: ReasoningFormat, template: str) -> bool:
    return form.hints[0] in template or form.opening in template


def start_of_answer(form: ReasoningFormat, prompt: str, continued: str | None = None) -> Start:
    """Some chat templates write the opening tag for the model, or an empty block to stop it from reasoning.

    `continued` is the text of the final message, if the answer continues that.
    """
    if prompt.rstrip().endswith(form.opening):
        return Start.REASONING
    if continued:
        is_open = continued.lstrip().startswith(form.opening) and form.closing not in continued
        return Start.REASONING if is_open else Start.CONTINUATION
    if form.channels:
        if continued is not None:
            return Start.CONTINUATION
        return Start.ANSWER if prompt.endswith(form.empty_block) else Start.TURN
    return Start.ANSWER if prompt.rstrip().endswith((form.closing, *form.wrappers[:1])) else Start.TURN


def start_of_prompt(tokenizer: Tokenizer, prompt: Sequence[int]) -> tuple[ReasoningFormat, Start]:
    """The format, and where these ids leave the model: inside its reasoning, at the start of its turn, or later."""
    tail = tokenizer.decode(prompt[-_TAIL_TOKENS:], special=True)
    form = reasoning_format(tokenizer.chat_template, tail)
    if isinstance(prompt, ChatPrompt) and prompt.in_reasoning:
        return form, Start.REASONING
    return form, start_of_answer(form, tail)


def opening_reasoning(
    tokenizer: Tokenizer, prompt: Sequence[int], output_ids: Sequence[int]
) -> tuple[ReasoningFormat, Start] | None:
    """If a finished answer starts with reasoning: its format, and where the prompt left the model."""
    form, start = start_of_prompt(tokenizer, prompt)
    if start is Start.REASONING:
        return form, start
    opens = tokenizer.decode(output_ids[:_TAIL_TOKENS], special=True).lstrip().startswith(form.opening.lstrip())
    return (form, Start.TURN) if opens else None


class ThinkingBudget:
    """`thinking_token_budget`: once the reasoning has that many tokens, its closing tag is the only thing allowed.

    It is a `Constraint`, around the request's grammar if it has one.
    """

    def __init__(
        self, budget: int, tokenizer: Tokenizer, vocab_size: int, prompt: Sequence[int], inner: Constraint | None
    ) -> None:
        self._left = budget
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._inner = inner
        self._format, self._place = start_of_prompt(tokenizer, prompt)
        self._closing = tokenizer.encode(self._format.closing, _TAIL_CHARACTERS, add_special_tokens=False)
        self._forced = 0  # how many tokens of the closing tag have been written
        self._text = ""  # the end of what was written in this place

    @property
    def ready(self) -> bool:
        return self._inner is None or self._inner.ready

    @property
    def grammar(self) -> Any:
        return self._inner and self._inner.grammar

    def allowed(self) -> Bools | None:
        allowed = self._inner.allowed() if self._inner else None
        # A grammar may first need the rest of a character.
        if self._is_spent and (allowed is None or allowed[self._closing[self._forced]]):
            return np.asarray(np.arange(self._vocab_size) == self._closing[self._forced])
        return allowed

    def advance(self, token: int) -> None:
        if self._inner:
            self._inner.advance(token)
        if self._place not in (Start.TURN, Start.REASONING):
            return
        self._text += self._tokenizer.decode([token], special=True)
        if self._place is Start.TURN:
            self._look_for_opening()
            return
        self._forced = self._forced + 1 if self._is_spent and token == self._closing[self._forced] else 0
        self._left -= 1
        if self._format.closing in self._text or self._forced == len(self._closing):
            self._place = Start.TURN if self._format.channels else Start.ANSWER  # gpt-oss may reason again
            self._text = ""
            self._forced = 0
        self._text = self._text[-_TAIL_CHARACTERS:]

    @property
    def _is_spent(self) -> bool:
        return self._place is Start.REASONING and self._left <= 0

    def _look_for_opening(self) -> None:
        """It counts only at the answer's start. In gpt-oss, it is a header that no text can hold."""
        opening, text = self._format.opening.lstrip(), self._text.lstrip()
        if text.startswith(opening) or (self._format.channels and opening in text):
            self._place = Start.REASONING
            self._text = text.partition(opening)[2]
        elif self._format.channels:
            self._text = text[-_TAIL_CHARACTERS:]
        elif not opening.startswith(text):
            self._place = Start.ANSWER
