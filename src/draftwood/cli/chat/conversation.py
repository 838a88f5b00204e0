"""A chat's messages and settings, the part of them that fits in the context, and their file."""

import json
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError, PromptTooLong, brief, unknown
from draftwood.core.files import require_writable, write_atomically
from draftwood.core.params import SamplingParams
from draftwood.text.messages import checked_messages
from draftwood.text.text_files import decode_text, read_bytes

Message = dict[str, Any]
FORMAT_VERSION = 1
_FORMAT = "draftwood conversation"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
SETTINGS = (*_SAMPLING, "max_tokens", "seed", "stop", "thinking_token_budget", "thinking")


@dataclass(frozen=True)
class Conversation:
    """A *turn* is a user's message with all that follows it, up to the next one."""

    messages: list[Message]
    params: SamplingParams
    thinking: bool | None

    @property
    def turn_starts(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message["role"] == "user"]

    @property
    def system(self) -> str | None:
        return next((each["content"] for each in self.messages[:1] if each["role"] == "system"), None)

    @property
    def settings(self) -> dict[str, Any]:
        return {name: self.thinking if name == "thinking" else getattr(self.params, name) for name in SETTINGS}

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return replace(self, messages=messages)

    def with_system(self, text: str | None) -> "Conversation":
        first = [] if text is None else [{"role": "system", "content": text}]
        return self.with_messages(first + self.messages[self.system is not None :])

    def with_settings(self, given: Mapping[str, Any]) -> "Conversation":
        """None stands for the model's default."""
        for name in given.keys() - set(SETTINGS):
            raise unknown("setting", name, SETTINGS)
        sampling = dict(given)
        if not isinstance(thinking := sampling.pop("thinking", self.thinking), bool | None):
            raise DraftwoodError(f"thinking must be on, off or default, not {thinking!r}.")
        return replace(self, params=replace(self.params, **sampling), thinking=thinking)

    def fitted(self, encode: Callable[[list[Message]], list[int]], context: int, skipped: int) -> tuple[list[int], int]:
        """The prompt, and how many of the oldest turns it leaves out: `skipped`, or more if the answer needs room.

        Then it frees half of the prompt's room at once, so that the next turns can reuse their prefix.
        """
        starts = self.turn_starts
        room = context - min(self.params.max_tokens or context // 4, context // 2)

        @cache
        def prompt(turns: int) -> list[int]:
            return encode(self.messages[: starts[0]] + self.messages[starts[turns] :])

        def fits(turns: int, most: int) -> bool:
            try:
                return len(prompt(turns)) <= most
            except PromptTooLong:
                return False

        skipped = min(skipped, len(starts) - 1)
        if not fits(skipped, room):
            skipped = bisect_left(range(len(starts) - 1), True, skipped, key=lambda turns: fits(turns, room // 2))
        return prompt(skipped), skipped

    def save(self, path: Path, model: str) -> None:
        require_writable(path, signature=f'"format": "{_FORMAT}"'.encode())
        content = {"format": _FORMAT, "version": FORMAT_VERSION, "model": model}
        content |= {"settings": self.settings, "messages": self.messages}
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        write_atomically(path.resolve(), text.encode(errors="backslashreplace"), private=True)

    def loaded(self, path: Path) -> "Conversation":
        """From what `save` wrote, or from messages in OpenAI's shape, which leave the settings as they are."""
        text = decode_text(read_bytes(path), path)
        try:
            content = json.loads(text)
            content = content if isinstance(content, dict) else {"messages": content}
            if (version := content.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise DraftwoodError(
                    f"it has the version {version!r}, and only a newer Draftwood may read any but {FORMAT_VERSION}"
                )
            messages, settings = content.get("messages"), content.get("settings", {})
            if not (isinstance(messages, list) and isinstance(settings, dict)):
                raise DraftwoodError("it must have a list of messages, and any settings as an object")
            for index, message in checked_messages(messages) if messages else ():
                if not isinstance(message.get("content"), str):
                    raise DraftwoodError(f"message {index} needs text as its content")
            return self.with_settings(settings).with_messages(messages)
        except (ValueError, RecursionError) as error:
            cause = (
                f"it is not valid JSON ({brief(error)})" if isinstance(error, json.JSONDecodeError) else brief(error)
            )
            raise DraftwoodError(f"Cannot load the conversation in {path}: {cause}.") from error
