"""Reasoning effort: the levels that clients ask for, and what a chat template gets for them."""

import re
from collections.abc import Sequence
from typing import Any, Literal, get_args

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)
THINKING_SWITCHES = ("enable_thinking", "thinking")
_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")  # each template reads one of these
_HIGH = EFFORTS[EFFORTS.index("high") :]
_NO_THINKING = "no_think"  # Hunyuan's word for "none"


def effort_options(effort: str | None, thinking: bool) -> dict[str, Any]:
    return dict.fromkeys(THINKING_SWITCHES, thinking) | (dict.fromkeys(_VARIABLES, effort) if effort else {})


def nearest_effort(effort: str, accepted: Sequence[str], template: str) -> str:
    """The nearest of the levels that the template accepts. Of two that are as near, it is the higher."""

    def is_named(level: str) -> bool:
        return bool(re.search(f"""["']{level}["']""", template))

    if effort == "none" and effort not in accepted and is_named(_NO_THINKING):
        return _NO_THINKING
    if effort not in EFFORTS:  # a word of the library's caller, which only the template can judge
        return effort
    # A template that compares the effort with a few words would take a higher one for no effort at all.
    named = [each for each in accepted if each in _HIGH and is_named(each)]
    known = named if named and effort in _HIGH[1:] else accepted
    wanted = EFFORTS.index(effort)
    others = [each for each in reversed(known) if each != "none" or effort == "none"]
    return min(others, key=lambda each: abs(EFFORTS.index(each) - wanted), default=effort)


def needs_effort(template: str) -> bool:
    """Whether only an effort turns its thinking on."""
    return f"'{_NO_THINKING}'" in template and "enable_thinking" not in template
