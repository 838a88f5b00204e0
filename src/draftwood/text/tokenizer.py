"""The tokenizer interface: from text or a conversation to token ids, and back."""

import filecmp
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError, PromptTooLong, brief
from draftwood.text.chat_template import Conversation
from draftwood.text.messages import checked_messages


class ChatPrompt(list[int]):
    """Ids from a chat template. Their answer also ends at the tokenizer's end token, whatever the configs say."""


class Tokenizer(ABC):
    def __init__(self, name: str, folder: Path | None, end_token: int | None, chat_template: str) -> None:
        self.name, self.end_token, self._folder, self._chat_template = name, end_token, folder, chat_template
        self.end_tokens: list[int] = []  # set if its file lists them, as GGUF does in place of a generation config

    @property
    def chat_template(self) -> str:
        """Its source, or all of them if there are several; empty if there is none."""
        return self._chat_template

    def template_source(self, options: Mapping[str, Any]) -> str:
        """`chat_template`, unless `options` bring a template of their own."""
        own = options.get("chat_template")
        return own if isinstance(own, str) and "{" in own else self.chat_template

    @abstractmethod
    def decode(self, tokens: Sequence[int], special: bool = False) -> str: ...

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def added_ids(self) -> set[int]: ...

    @abstractmethod
    def backend_tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer` behind it. Raises ValueError if there is none."""

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def render(self, messages: Conversation, options: Mapping[str, Any], now: datetime | None) -> str: ...

    def encode(self, prompt: object, limit: int, add_special_tokens: bool = True) -> list[int]:
        """Text, or ids as they are. Text that cannot fit in `limit` tokens is refused before the work is done."""
        if not isinstance(prompt, str):
            ids: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
            one_of_each_type = dict(zip(map(type, ids), ids, strict=True)) if isinstance(ids, list | tuple) else None
            if one_of_each_type is None or not all(map(is_token_id, one_of_each_type.values())):
                raise DraftwoodError("A prompt is a string or a list of token ids. For messages, use `chat`.")
            return list(map(int, ids))
        if len(prompt) > 8 * limit and len(prompt) > limit * self._longest_token:
            raise PromptTooLong(
                f"The prompt has {len(prompt)} characters, far past the context of {limit} tokens. Shorten it."
            )
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise DraftwoodError(
                f"The prompt is not valid Unicode at character {error.start}. Give UTF-8 text."
            ) from None
        return self._encode(prompt, add_special_tokens) if prompt else []

    def encode_chat(
        self,
        messages: Conversation,
        limit: int,
        template_options: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> list[int]:
        """A template that writes the date takes `now`, by default the clock's."""
        text = self.render_chat(messages, template_options, now)
        return ChatPrompt(self.encode(text, limit, add_special_tokens=False))

    def render_chat(
        self, messages: Conversation, template_options: Mapping[str, Any] | None = None, now: datetime | None = None
    ) -> str:
        """The prompt for the assistant's next message, as text."""
        for index, message in checked_messages(messages):
            if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
                raise DraftwoodError(f"Message {index} needs text as its content.")
        if not any(message.get("content") or message.get("tool_calls") for message in messages):
            raise DraftwoodError("The prompt is empty. Give some text.")
        if not self.chat_template:
            raise DraftwoodError(
                f"{self.name} has no chat template. Use `generate --raw`, `LLM.generate` or /v1/completions."
            )
        try:
            return self.render(messages, {"add_generation_prompt": True, **(template_options or {})}, now)
        except Exception as error:  # a template can raise anything
            raise DraftwoodError(f"The model's chat template refused the conversation: {brief(error)}.") from error

    def has_same_file(self, folder: Path) -> bool:
        """Whether the folder's tokenizer.json is this one's, which spares loading it."""
        files = [each / "tokenizer.json" for each in (self._folder, folder) if each]
        return len(files) == 2 and all(map(Path.is_file, files)) and filecmp.cmp(files[0], files[1], shallow=False)

    def has_same_vocabulary(self, other: "Tokenizer") -> bool:
        """Added tokens may differ, as they do within a family: at worst they are drafted badly."""
        added = self.added_ids() | other.added_ids()
        return all(token in added for _, token in self.vocabulary().items() ^ other.vocabulary().items())

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary()))


def is_token_id(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
