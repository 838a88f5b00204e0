"""The bodies of /tokenize and /detokenize, as vLLM has them."""

from typing import ClassVar

from draftwood.server.bodies.base import Items, Parts, Refused, RequestBody, TokenId
from draftwood.server.bodies.chat import ChatFields, ChatMessage
from draftwood.server.errors import ApiError, unsupported
from draftwood.server.inference import InferenceRequest, RawPrompts


class TokenizeRequest(RequestBody, ChatFields):
    refused: ClassVar[Refused] = {"chat_template": ()}
    prompt: str | None = None
    messages: Parts[ChatMessage] | None = None
    add_special_tokens: bool | None = None  # by default, only to a prompt
    return_token_strs: bool = False

    def translate(self) -> InferenceRequest:
        if self.prompt is not None and self.messages is None:
            return InferenceRequest(RawPrompts([self.prompt], self.add_special_tokens is not False), "prompt")
        if self.prompt is not None or self.messages is None:
            raise ApiError(400, "Give either prompt or messages.", "prompt")
        if self.add_special_tokens:
            raise unsupported("add_special_tokens", "The chat template writes them.")
        return InferenceRequest(self._chat_of(self.messages), "messages")


class DetokenizeRequest(RequestBody):
    tokens: Items[TokenId]
