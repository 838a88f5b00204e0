"""The text that a chat template puts between messages, so that a drafter can see a conversation in its own template."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from draftwood.text.tokenizer import Tokenizer

_CONTENT = "\ue000message\ue000"
_ROLES = ("user", "assistant", "user")
_OPTIONS: tuple[Mapping[str, Any], ...] = ({}, {"enable_thinking": False}, {"enable_thinking": True})
_SHORTEST = 5  # characters; a shorter marker could be ordinary text


def marker_replacements(target: Tokenizer, drafter: Tokenizer) -> dict[str, str]:
    """Each marker of the target's template -> the drafter's in that place. Empty unless both have a template."""
    replacements: dict[str, str] = {}
    for roles in (_ROLES, ("system", *_ROLES)):
        wanted = _markers(drafter, roles, {})
        for found in (_markers(target, roles, options) for options in _OPTIONS if wanted):
            pairs = list(zip(found, wanted, strict=False))
            if found and roles == _ROLES:  # a user's header alone, for when the text before it has another date
                header = next(found[2][i:] for i in range(len(found[2]) + 1) if found[0].endswith(found[2][i:]))
                pairs.append((header, wanted[2]))
            replacements = {old: new for old, new in pairs if len(old.strip()) >= _SHORTEST} | replacements
    return replacements


def _markers(tokenizer: Tokenizer, roles: Sequence[str], options: Mapping[str, Any]) -> list[str]:
    """The text before each message, and the generation prompt. Nothing if the template cannot give those."""
    messages = [{"role": role, "content": _CONTENT} for role in roles]
    if tokenizer.chat_template:
        with suppress(Exception):  # a template can raise anything
            parts = re.split(_CONTENT, tokenizer.render(messages, {"add_generation_prompt": True, **options}, None))
            return parts if len(parts) == len(roles) + 1 else []
    return []
