"""Telling a model's reasoning from its answer."""

import re
from collections.abc import Sequence

from draftwood.text.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"
_TAIL_TOKENS = 32
_OPENING = re.compile(f"(?<![`'\"]){THINK}")  # a quoted tag is only mentioned
_CLOSING = re.compile(END_THINK)


def next_tag(text: str, reasoning: bool, start: int = 0) -> re.Match[str] | None:
    """The tag that ends the `reasoning`, or else the one that begins it."""
    return (_CLOSING if reasoning else _OPENING).search(text, start)


def opens_reasoning(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Some chat templates write the opening tag for the model."""
    return tokenizer.decode(prompt[-_TAIL_TOKENS:], special=True).rstrip().endswith(THINK)


def split_reasoning(tokenizer: Tokenizer, prompt: Sequence[int], output_ids: Sequence[int]) -> str | None:
    """The reasoning in a finished answer, if it has any."""
    text = (THINK * opens_reasoning(tokenizer, prompt) + tokenizer.decode(output_ids, special=True)).lstrip()
    return text.removeprefix(THINK).partition(END_THINK)[0].strip() or None if text.startswith(THINK) else None
