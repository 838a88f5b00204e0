"""From text or a conversation to token ids, and back.

A tokenizer runs on the `tokenizers` library alone, which starts fast, or else through transformers.
"""

import filecmp
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import tokenizers

from draftwood.core.errors import DraftwoodError, PromptTooLong, brief
from draftwood.core.files import file_key
from draftwood.core.first_use import cached_call
from draftwood.text.hf_resolve import load_tokenizer, resolve_tokenizer
from draftwood.text.messages import checked_messages
from draftwood.text.templates.chat_template import Conversation, render_template
from draftwood.text.worker import OverLimit, checkpoint, stop_idle_workers
from draftwood.weights.hub import Repository

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_TOKENIZER_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "additional_chat_templates/*")
# Tokenizing takes 80 to 400 bytes of memory for each byte of text, so a long text is first counted in pieces.
_PIECE = 2**14  # characters
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add
_LONG_TEXT = 2**18  # bytes
_TEXT_BYTES, _BYTES_PER_TOKEN = 2**22, 12  # a text may have this much, or this much for each token of the limit


class ChatPrompt(list[int]):
    """Ids from a chat template. Their answer also ends at the tokenizer's end token, whatever the configs say."""

    in_reasoning = False  # set if they end inside the reasoning, which their last tokens may not show
    branch_points: Callable[[], list[int]] = list  # finding them takes a few renderings, so it is done on demand


class Tokenizer(ABC):
    def __init__(self, name: str, folder: Path | None, end_token: int | None) -> None:
        self.name = name
        self.end_token = end_token
        self._folder = folder
        self.end_tokens: list[int] = []  # set if its file lists them, as GGUF does in place of a generation config
        self.chat_start = ""  # the BOS token, if every chat starts with it whether or not its template writes it
        self.system_prompt = ""  # for a chat that has none
        self.given_template = ""  # in place of the model's own
        self.now: datetime | None = None  # if set, the time that templates see, in place of the clock's
        weakref.finalize(self, stop_idle_workers)  # so that a model that is closed leaves no process behind

    @property
    def chat_template(self) -> str:
        """Its source, or all of them if there are several; empty if there is none."""
        return self.given_template or self._own_template

    @property
    @abstractmethod
    def _own_template(self) -> str: ...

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
        """Text, or ids as they are. Text that cannot fit in `limit` tokens is refused early, if it is long."""
        if not isinstance(prompt, str):
            ids: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
            if isinstance(ids, list | tuple) and len(ids) > max(limit, _LONG_TEXT):  # refused before any is looked at
                raise PromptTooLong(
                    f"The prompt has {len(ids):,} tokens, over the limit of {limit}. Shorten it.", len(ids)
                )
            one_of_each_type = dict(zip(map(type, ids), ids, strict=True)) if isinstance(ids, list | tuple) else None
            if one_of_each_type is None or not all(map(is_token_id, one_of_each_type.values())):
                raise DraftwoodError("A prompt is a string or a list of token ids. For messages, use `chat`.")
            return list(map(int, ids))
        try:
            size = len(prompt.encode())
        except UnicodeEncodeError as error:
            raise DraftwoodError(
                f"The prompt is not valid Unicode at character {error.start}. Give UTF-8 text."
            ) from None
        if size > (most := max(_TEXT_BYTES, _BYTES_PER_TOKEN * limit)):
            raise PromptTooLong(
                f"The prompt has {size:,} bytes, over the limit of {most:,}. Shorten it.", size // _BYTES_PER_TOKEN
            )
        checkpoint(heavy=size > _LONG_TEXT)
        if len(prompt) > _PIECE and size > min(limit, _LONG_TEXT):
            self._require_fit(prompt, limit)
        return self._encode(prompt, add_special_tokens) if prompt else []

    def _require_fit(self, text: str, limit: int) -> None:
        """Refuses only a text that certainly has more than `limit` tokens, having read no more of it than that."""
        at_least = 0
        for start in range(0, len(text), _PIECE):
            at_least += len(self._encode(text[start : start + _PIECE], False)) - _TOKENS_PER_CUT
            if at_least > limit:
                raise PromptTooLong(
                    f"The prompt has {len(text):,} characters, and over the limit of {limit} tokens. Shorten it.",
                    at_least,
                )
            checkpoint()

    def render_chat(
        self, messages: Conversation, template_options: Mapping[str, Any] | None = None, now: datetime | None = None
    ) -> str:
        """The prompt for the assistant's next message. A template that writes the date takes `now`, or the clock's."""
        for index, message in checked_messages(messages):
            if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
                raise DraftwoodError(f"Message {index} needs text as its content.")
        if not any(message.get("content") or message.get("tool_calls") for message in messages):
            raise DraftwoodError("The prompt is empty. Give some text.")
        if not self.chat_template:
            raise DraftwoodError(
                f"{self.name} has no chat template. Give one in Jinja with --chat-template, or use `generate --raw`, "
                "`LLM.generate` or /v1/completions."
            )
        now = now or self.now
        given = {"chat_template": self.given_template} if self.given_template else {}
        try:
            text = self.render(messages, {"add_generation_prompt": True, **given, **(template_options or {})}, now)
        except OverLimit:
            raise
        except Exception as error:  # a template can raise anything
            raise DraftwoodError(f"The model's chat template refused the conversation: {brief(error)}.") from error
        return text if text.lstrip().startswith(self.chat_start) else self.chat_start + text

    def has_same_file(self, folder: Path) -> bool:
        """Whether the folder's tokenizer.json is this one's, which spares loading it."""
        files = [each / "tokenizer.json" for each in (self._folder, folder) if each]
        return len(files) == 2 and all(map(Path.is_file, files)) and filecmp.cmp(files[0], files[1], shallow=False)

    def has_same_vocabulary(self, other: "Tokenizer") -> bool:
        """Added tokens may differ, as they do within a family: at worst they are drafted badly."""
        added = self.added_ids() | other.added_ids()
        return all(token in added for _, token in self.vocabulary().items() ^ other.vocabulary().items())


def is_token_id(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


class FastTokenizer(Tokenizer):
    def __init__(
        self,
        name: str,
        folder: Path | None,
        tokenizer: tokenizers.Tokenizer,
        split_special_tokens: bool,
        end_token: int | None,
        templates: str | Mapping[str, str],
        special_tokens: Mapping[str, Any],
    ) -> None:
        super().__init__(name, folder, end_token)
        self._tokenizer = tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = split_special_tokens
        self._templates = templates
        self._special_tokens = special_tokens

    @cached_property
    def _own_template(self) -> str:
        return str(self._templates)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=not special))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def added_ids(self) -> set[int]:
        return set(self._tokenizer.get_added_tokens_decoder())

    def backend_tokenizer(self) -> Any:
        return self._tokenizer

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def render(self, messages: Conversation, options: Mapping[str, Any], now: datetime | None) -> str:
        return render_template(self._templates, self._special_tokens, messages, options, now)


class TransformersTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any, name: str, folder: Path | None = None) -> None:
        from transformers import PreTrainedTokenizerBase

        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise DraftwoodError(f"tokenizer must be a tokenizer of transformers, not {type(tokenizer).__name__}.")
        self._tokenizer: Any = tokenizer
        super().__init__(name, folder, self._tokenizer.eos_token_id)

    @property
    def _own_template(self) -> str:
        return str(self._tokenizer.chat_template or "")  # its owner may set one later

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def added_ids(self) -> set[int]:
        return set(self._tokenizer.get_added_vocab().values())

    def backend_tokenizer(self) -> Any:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError("it does not run on the tokenizers library")
        return self._tokenizer.backend_tokenizer

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def render(self, messages: Conversation, options: Mapping[str, Any], now: datetime | None) -> str:
        from transformers import PreTrainedTokenizerBase

        tokenizer = self._tokenizer
        # transformers lets no caller set the date, and sets no limits. Only a class's own way of rendering is kept.
        if now or type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template:
            return render_template(tokenizer.chat_template, tokenizer.special_tokens_map, messages, options, now)
        return str(tokenizer.apply_chat_template([dict(each) for each in messages], **{**options, "tokenize": False}))


def read_tokenizer(checkpoint: Repository) -> Tokenizer:
    """transformers does not always follow tokenizer.json, so it is asked once what these files mean."""
    if not checkpoint.has_any(VOCABULARY_FILES):
        raise DraftwoodError(f"{checkpoint.name} has no tokenizer.json. Copy the model's tokenizer files there.")
    name, folder = checkpoint.name, checkpoint.folder
    try:
        files = [*map(file_key, sorted(path for glob in _TOKENIZER_FILES for path in folder.glob(glob)))]
        resolved = cached_call(resolve_tokenizer, [str(folder.resolve())], ["transformers", "tokenizers"], files)
        if resolved:
            return FastTokenizer(name, folder, tokenizers.Tokenizer.from_str(resolved.pop("serialized")), **resolved)
        return TransformersTokenizer(load_tokenizer(str(folder)), name, folder)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise DraftwoodError(f"Cannot load the tokenizer of {name}: {brief(error)}. Download it again.") from error
