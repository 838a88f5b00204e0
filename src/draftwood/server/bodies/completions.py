"""The body of /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from draftwood.server import limits
from draftwood.server.bodies.base import Items, Refused, TokenId
from draftwood.server.bodies.generation import ChoicesRequest
from draftwood.server.errors import ApiError
from draftwood.server.inference import InferenceRequest, RawPrompts


class CompletionRequest(ChoicesRequest):
    refused: ClassVar[Refused] = {**ChoicesRequest.refused, "suffix": ("",), "tools": ([],)}
    prompt: str | Items[TokenId] | Annotated[list[str | Items[TokenId]], Field(max_length=limits.CHOICES)]
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True

    def translate(self) -> InferenceRequest:
        many = isinstance(self.prompt, list) and any(not isinstance(first, int) for first in self.prompt[:1])
        prompts: Sequence[Any] = self.prompt if many else [self.prompt]
        if len(prompts) * self.n > limits.CHOICES:
            raise ApiError(
                400, f"n times the number of prompts is over the limit of {limits.CHOICES}. Split them.", "n"
            )
        alternatives = [self.prompt_logprobs]
        if self.echo:  # the engine generates nothing only for a prompt that it scores
            alternatives += [self.logprobs, 0 if self.max_tokens == 0 else None]
        scored = max((count for count in alternatives if count is not None), default=None)
        return InferenceRequest(
            RawPrompts(prompts, self.add_special_tokens, self.echo),
            "prompt",
            self._params(logprobs=self.logprobs, prompt_logprobs=scored),
            self._structure(self._response_format()),
        )
