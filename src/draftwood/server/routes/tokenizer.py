"""The routes that need no engine: /tokenize and /detokenize as vLLM has them, and counting tokens."""

from functools import cached_property
from typing import ClassVar

from draftwood.loading.loaded import LoadedModel
from draftwood.server import limits
from draftwood.server.bodies.base import Items, Parts, Refused, RequestBody, TokenId
from draftwood.server.errors import ApiError, unsupported
from draftwood.server.requests import InferenceRequest, RawPrompts, RequestDefaults, ServerInputs
from draftwood.server.routes.chat import ChatFields, ChatMessage
from draftwood.server.routes.messages import CountTokensRequest
from draftwood.server.wire import EncodedList, Json


class TokenizeRequest(RequestBody, ChatFields):
    refused: ClassVar[Refused] = {
        "chat_template": (),
        "documents": ([],),
        # llama.cpp's.
        "add_special": (),
        "parse_special": (True,),
        "with_pieces": (False,),
    }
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


TokenizerRequest = TokenizeRequest | DetokenizeRequest | CountTokensRequest


class TokenizerRoutes:
    def __init__(self, loaded: LoadedModel, defaults: RequestDefaults) -> None:
        self._loaded, self._defaults = loaded, defaults
        self._most_tokens = max(limits.TOKENIZER_TOKENS, loaded.context)

    def answer(self, body: TokenizerRequest) -> Json:
        if isinstance(body, DetokenizeRequest):
            if len(body.tokens) > self._most_tokens:
                raise ApiError(400, f"tokens is over the limit of {self._most_tokens:,}. Send fewer.", "tokens")
            self._loaded.source.check_tokens("tokens", body.tokens)
            return {"prompt": self._loaded.tokenizer.decode(body.tokens, special=True)}
        tokens = ServerInputs(self._loaded, self._defaults, body.translate()).first_prompt(self._most_tokens)
        if isinstance(body, CountTokensRequest):
            return {"input_tokens": len(tokens)}
        return {
            "count": len(tokens),
            "max_model_len": self._loaded.context,
            "tokens": EncodedList(tokens),
            "token_strs": EncodedList(map(self._pieces.get, tokens)) if body.return_token_strs else None,
        }

    @cached_property
    def _pieces(self) -> dict[int, str]:
        return {token: piece for piece, token in self._loaded.tokenizer.vocabulary().items()}
