"""From what users give to token ids."""

import filecmp
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from draftwood.core.errors import DraftwoodError, PromptTooLong, brief
from draftwood.models.hub import Checkpoint

Conversation = Sequence[Mapping[str, Any]]
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")


class Tokenizer:
    def __init__(self, tokenizer: Any, name: str, folder: Path | None = None) -> None:
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise DraftwoodError(f"tokenizer must be a tokenizer of transformers, not {type(tokenizer).__name__}.")
        self._tokenizer: Any = tokenizer
        self._name, self._folder = name, folder
        self._longest_token: int | None = None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Tokenizer":
        if not checkpoint.has_any(_FILES):
            raise DraftwoodError(f"{checkpoint.name} has no tokenizer.json. Copy the model's tokenizer files there.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise DraftwoodError(
                f"Cannot load the tokenizer of {checkpoint.name}: {brief(error)}. Download it again."
            ) from error
        return cls(tokenizer, checkpoint.name, checkpoint.folder)

    @property
    def end_token(self) -> int | None:
        token: int | None = self._tokenizer.eos_token_id
        return token

    @property
    def chat_template(self) -> str:
        """Its source, or all of them if there are several; empty if there is none."""
        return str(self._tokenizer.chat_template or "")

    @property
    def transformers(self) -> Any:
        return self._tokenizer

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def encode(self, prompt: object, limit: int, add_special_tokens: bool = True) -> list[int]:
        """Text, or ids as they are. Text that cannot fit in `limit` tokens is refused before the work is done."""
        if not isinstance(prompt, str):
            ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
            if not isinstance(ids, list | tuple) or not all(is_token_id(token) for token in ids):
                raise DraftwoodError("A prompt is a string or a list of token ids. For messages, use `chat`.")
            return [int(token) for token in ids]
        if len(prompt) > 8 * limit and len(prompt) > limit * self._longest():
            raise PromptTooLong(
                f"The prompt has {len(prompt)} characters, far past the context of {limit} tokens. Shorten it."
            )
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise DraftwoodError(
                f"The prompt is not valid Unicode at character {error.start}. Give UTF-8 text."
            ) from None
        return (
            list(self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False)) if prompt else []
        )

    def encode_chat(
        self, messages: Conversation, limit: int, template_options: Mapping[str, Any] | None = None, opening: str = ""
    ) -> list[int]:
        """`opening` is put in the model's mouth, as the start of its answer."""
        if not isinstance(messages, list | tuple) or not messages:
            raise DraftwoodError("A conversation is a non-empty list of messages, each with a role and content.")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise DraftwoodError(f"Message {index} needs a role, as in {{'role': 'user', 'content': 'Hello'}}.")
            if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
                raise DraftwoodError(f"Message {index} needs text as its content.")
        if not any(message.get("content") or message.get("tool_calls") for message in messages):
            raise DraftwoodError("The prompt is empty. Give some text.")
        if not self.chat_template:
            raise DraftwoodError(
                f"{self._name} has no chat template. Use `generate --raw`, `LLM.generate` or /v1/completions."
            )
        try:
            options = {"add_generation_prompt": True, **(template_options or {}), "tokenize": False}
            text = self._tokenizer.apply_chat_template([dict(message) for message in messages], **options)
        except Exception as error:  # a template can raise anything
            raise DraftwoodError(f"The model's chat template refused the conversation: {brief(error)}.") from error
        return self.encode(text + opening, limit, add_special_tokens=False)

    def require_same_as(self, drafter: Checkpoint) -> None:
        """Added tokens may differ, as they do within a family: at worst they are guessed badly."""
        files = [folder / "tokenizer.json" for folder in (self._folder, drafter.folder) if folder]
        if self._folder and all(path.is_file() for path in files) and filecmp.cmp(files[0], files[1], shallow=False):
            return
        ours, theirs = self._tokenizer, Tokenizer.read(drafter)._tokenizer
        added = {*ours.get_added_vocab().values(), *theirs.get_added_vocab().values()}
        if any(token not in added for _, token in ours.get_vocab().items() ^ theirs.get_vocab().items()):
            raise DraftwoodError(
                f"The drafter {drafter.name} has a different tokenizer from {self._name}. "
                "Use a drafter of the same family, or 'lookup'."
            )

    def _longest(self) -> int:
        if self._longest_token is None:
            self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        return self._longest_token


def is_token_id(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
