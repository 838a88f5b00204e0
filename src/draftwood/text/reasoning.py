"""Telling a model's reasoning from its answer."""

from collections.abc import Sequence

from draftwood.text.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"
_TAIL_TOKENS = 32


def opens_reasoning(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Some chat templates write the opening tag for the model."""
    return tokenizer.decode(prompt[-_TAIL_TOKENS:], special=True).rstrip().endswith(THINK)
