"""Fill in the middle (FIM): a prompt for the code that goes between a prefix and a suffix."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
import re
from collections.abc import Sequence
from dataclasses import dataclass

from draftwood.core.errors import DraftwoodError
from draftwood.text.tokenizer import Tokenizer

# Each family's tokens before the prefix, before the suffix, and before the answer.
_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
)
_MISTRAL = ("[PREFIX]", "[SUFFIX]")  # the suffix comes first, and the answer follows the prefix directly
_REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>", "<|EOT|>")


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # others of the project, each with its name and its text


class InfillFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """Raises if the model has no such tokens."""
        self._tokenizer = tokenizer
        known = tokenizer.vocabulary()
        family = next((each for each in (*_FAMILIES, _MISTRAL) if all(token in known for token in each)), None)
        if family is None:
            raise DraftwoodError(
                "This model has no fill-in-the-middle tokens, such as <|fim_prefix|>, so it cannot use a suffix. "
                "Use a code model that has them, or complete the prefix alone."
            )
        self._markers = [known[token] for token in family]
        self._repository = [known[token] for token in _REPOSITORY if token in known][:1]
        self._file = [known[token] for token in _FILE if token in known][:1]
        ends = [token for token in (*family, *_REPOSITORY, *_FILE, *_ENDS) if token in known]
        self.end_tokens = [known[token] for token in ends]
        # Code may quote these tokens. Cut after its first character, such a quote is tokenized as text.
        self._cuts = re.compile("|".join(f"(?<={re.escape(each[0])})(?={re.escape(each[1:])})" for each in ends))
        plain, full = (tokenizer.encode("x", 16, special) for special in (False, True))
        self._start = full[: full.index(plain[0])] if plain[0] in full else []

    def encode(self, infill: Infill, limit: int) -> list[int]:
        """It stops tokenizing soon after `limit` tokens."""
        before_prefix, before_suffix, *before_answer = ([token] for token in self._markers)
        parts: list[str | list[int]] = [self._start, *self._other_files(infill.files)]
        if before_answer:
            parts += [before_prefix, infill.prefix, before_suffix, infill.suffix, *before_answer]
        else:
            parts += [before_suffix, infill.suffix, before_prefix, infill.prefix]
        tokens: list[int] = []
        for part in parts:
            for piece in self._cuts.split(part) if isinstance(part, str) else [part]:
                tokens += self._tokenizer.encode(piece, limit, add_special_tokens=False)
                if len(tokens) > limit:
                    return tokens
        return tokens

    def _other_files(self, files: Sequence[tuple[str, str]]) -> list[str | list[int]]:
        """As the models that have tokens for it saw a repository in training. The last file is the one to complete."""
        if not (files and self._file):
            return [f"{name}\n{text}\n\n" for name, text in files]
        parts: list[str | list[int]] = [self._repository, "project\n"] if self._repository else []
        for name, text in (*files, ("current", "")):
            parts += [self._file, f"{name}\n{text}"]
        return parts
