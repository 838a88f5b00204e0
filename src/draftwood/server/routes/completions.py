"""/v1/completions."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field

from draftwood.processing.output import ChoiceUpdate
from draftwood.server import limits
from draftwood.server.bodies.base import Items, Refused, TokenId
from draftwood.server.bodies.generation import ChoicesRequest, agreed
from draftwood.server.builders import ChoicesBuilder, Logprobs, finite, top_logprobs
from draftwood.server.errors import ApiError, unsupported
from draftwood.server.requests import InferenceRequest, RawPrompts
from draftwood.server.wire import EncodedList, Json
from draftwood.text.infill import Infill


class CompletionRequest(ChoicesRequest):
    # There is no chat template here, so no reasoning to split off and no call to limit.
    refused: ClassVar[Refused] = {
        **ChoicesRequest.refused,
        "reasoning_format": ("auto", "deepseek", "none"),
        "parallel_tool_calls": (True, False),
    }
    prompt: str | Items[TokenId] | Annotated[list[str | Items[TokenId]], Field(max_length=limits.CHOICES)]
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    suffix: str = ""  # the answer goes between the prompt and this
    echo: bool = False
    add_special_tokens: bool = True

    def translate(self) -> InferenceRequest:
        self.logprobs = agreed("n_probs", self.n_probs or None, self.logprobs)
        many = isinstance(self.prompt, list) and any(not isinstance(first, int) for first in self.prompt[:1])
        prompts: Sequence[Any] = self.prompt if many else [self.prompt]
        if len(prompts) * self.n > limits.CHOICES:
            raise ApiError(
                400, f"n times the number of prompts is over the limit of {limits.CHOICES}. Split them.", "n"
            )
        if self.suffix:
            if self.echo or not all(isinstance(each, str) for each in prompts):
                raise unsupported("suffix", "It needs the prompt as text, and no echo.")
            prompts = [Infill(each, self.suffix) for each in prompts]
        alternatives = [self.prompt_logprobs]
        if self.echo:  # the engine generates nothing only for a prompt that it scores
            alternatives += [self.logprobs, 0 if 0 in (self.max_tokens, self.n_predict) else None]
        scored = max((count for count in alternatives if count is not None), default=None)
        return self._request(
            RawPrompts(prompts, self.add_special_tokens, self.echo),
            "prompt",
            self._params(logprobs=self.logprobs, prompt_logprobs=scored),
            self._response_format(),
        )


def _characters(piece: bytes) -> int:
    """A character is counted at its first byte."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)


class CompletionBuilder(ChoicesBuilder[CompletionRequest]):
    id_prefix, chunk_object, response_object = "cmpl-", "text_completion", "text_completion"

    @cached_property
    def _echoes(self) -> list[str]:
        return [echo for echo in self._prepared.echoes for _ in range(self._body.n)]

    @cached_property
    def _offsets(self) -> list[int]:
        """Where each choice's next token starts, in characters."""
        return list(map(len, self._echoes)) or [0] * self._count

    def _opening(self) -> list[Json]:
        if self._body.logprobs is not None:  # the echo waits for its log-probabilities
            return []
        return [self._empty_delta(index) | {"text": echo} for index, echo in enumerate(self._echoes)]

    def _empty_delta(self, index: int) -> Json:
        return {"index": index, "text": "", "logprobs": None, "finish_reason": None}

    def _delta(self, update: ChoiceUpdate) -> Json | None:
        text, logprobs = update.text, None
        scores = self._prompt_logprobs(update)
        if (count := self._body.logprobs) is not None:
            tokens, offsets = update.tokens, self._advance(update)
            listed: list[Logprobs | None] = [*update.logprobs]
            if self._body.echo and update.prompt_logprobs is not None:
                prompt, echo = self._prepared.prompts[update.choice // self._body.n], self._echoes[update.choice]
                text, tokens, listed = echo + text, prompt + tokens, update.prompt_logprobs + listed
                offsets = self._echo_offsets(prompt, echo) + offsets
            logprobs = self._logprobs(tokens, listed, count) | {"text_offset": EncodedList(offsets)}
        if not (text or logprobs or scores or update.finish_reason):
            return None
        return {
            "index": update.choice,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": update.finish_reason,
        } | scores

    def _logprobs(self, tokens: list[int], listed: list[Logprobs | None], count: int) -> Json:
        """The first token of a prompt has none."""
        chosen = (each and finite(each[token]) for token, each in zip(tokens, listed, strict=True))
        tops = (each and self._top(token, each, count) for token, each in zip(tokens, listed, strict=True))
        return {
            "tokens": EncodedList(map(self._formatter.text, tokens)),
            "token_logprobs": EncodedList(chosen),
            "top_logprobs": EncodedList(tops),
        }

    def _top(self, token: int, candidates: Logprobs, count: int) -> dict[str, float]:
        top: dict[str, float] = {}
        for each, value in (top_logprobs(candidates, count) | {token: finite(candidates[token])}).items():
            top.setdefault(self._formatter.text(each), value)  # of two with the same text, the likelier stays
        return top

    def _advance(self, update: ChoiceUpdate) -> list[int]:
        offsets = []
        for token in update.tokens:
            offsets.append(self._offsets[update.choice])
            self._offsets[update.choice] += _characters(self._formatter.bytes(token))
        return offsets

    def _echo_offsets(self, prompt: list[int], echo: str) -> list[int]:
        """What the tokenizer added, such as a start token or a first space, is not in the echo and takes no room."""
        data = echo.encode()
        offsets = []
        read = characters = 0  # how much of the echo has been matched, in bytes and in characters
        for piece in map(self._formatter.bytes, prompt):
            offsets.append(characters)
            found = next((each for each in (piece, piece.removeprefix(b" ")) if data.startswith(each, read)), b"")
            read, characters = read + len(found), characters + _characters(found)
        return offsets
