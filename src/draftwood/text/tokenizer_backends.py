"""The two ways to run a tokenizer: on the `tokenizers` library alone, which starts fast, or through transformers."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import tokenizers

from draftwood.core.errors import DraftwoodError, brief
from draftwood.core.first_use import cached_call
from draftwood.text.chat_template import ChatTemplate, Conversation
from draftwood.text.hf_resolve import load_tokenizer, resolve_tokenizer
from draftwood.text.tokenizer import Tokenizer
from draftwood.weights.hub import Repository

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_TOKENIZER_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "additional_chat_templates/*")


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
        super().__init__(name, folder, end_token, str(templates))
        self._tokenizer = tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = split_special_tokens
        self._template = ChatTemplate(templates, special_tokens)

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
        return list(self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def render(self, messages: Conversation, options: Mapping[str, Any], now: datetime | None) -> str:
        return self._template.render(messages, options, now)


class TransformersTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any, name: str, folder: Path | None = None) -> None:
        from transformers import PreTrainedTokenizerBase

        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise DraftwoodError(f"tokenizer must be a tokenizer of transformers, not {type(tokenizer).__name__}.")
        self._tokenizer: Any = tokenizer
        super().__init__(name, folder, self._tokenizer.eos_token_id, "")

    @property
    def chat_template(self) -> str:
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
        if now:  # transformers lets no caller set the date
            return ChatTemplate(self._tokenizer.chat_template, self._tokenizer.special_tokens_map).render(
                messages, options, now
            )
        return str(
            self._tokenizer.apply_chat_template([dict(each) for each in messages], **{**options, "tokenize": False})
        )


def read_tokenizer(checkpoint: Repository) -> Tokenizer:
    """transformers does not always follow tokenizer.json, so it is asked once what these files mean."""
    if not checkpoint.has_any(VOCABULARY_FILES):
        raise DraftwoodError(f"{checkpoint.name} has no tokenizer.json. Copy the model's tokenizer files there.")
    name, folder = checkpoint.name, checkpoint.folder
    try:
        files = [*map(_fingerprint, sorted(path for glob in _TOKENIZER_FILES for path in folder.glob(glob)))]
        resolved = cached_call(resolve_tokenizer, [str(folder.resolve())], ["transformers", "tokenizers"], files)
        if resolved:
            return FastTokenizer(name, folder, tokenizers.Tokenizer.from_str(resolved.pop("serialized")), **resolved)
        return TransformersTokenizer(load_tokenizer(str(folder)), name, folder)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise DraftwoodError(f"Cannot load the tokenizer of {name}: {brief(error)}. Download it again.") from error


def _fingerprint(path: Path) -> list[object]:
    """Any write changes a file's ctime, even one that restores its size and mtime."""
    if not path.is_file():
        return []
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
