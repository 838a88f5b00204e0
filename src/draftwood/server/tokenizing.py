"""The routes that need the tokenizer and no engine."""

from functools import cached_property

from draftwood.loading.loaded import LoadedModel
from draftwood.server.bodies.messages import CountTokensRequest
from draftwood.server.bodies.tokens import DetokenizeRequest, TokenizeRequest
from draftwood.server.inference import Json
from draftwood.server.requests import RequestPreparer

TokenizerRequest = TokenizeRequest | DetokenizeRequest | CountTokensRequest


class TokenizerRoutes:
    def __init__(self, loaded: LoadedModel, preparer: RequestPreparer) -> None:
        self._loaded, self._preparer = loaded, preparer

    def answer(self, body: TokenizerRequest) -> Json:
        if isinstance(body, DetokenizeRequest):
            self._loaded.source.check_tokens("tokens", body.tokens)
            return {"prompt": self._loaded.tokenizer.decode(body.tokens, special=True)}
        tokens = list(self._preparer.prompt(body.translate()))
        if isinstance(body, CountTokensRequest):
            return {"input_tokens": len(tokens)}
        return {
            "count": len(tokens),
            "max_model_len": self._loaded.context,
            "tokens": tokens,
            "token_strs": [self._pieces[token] for token in tokens] if body.return_token_strs else None,
        }

    @cached_property
    def _pieces(self) -> dict[int, str]:
        return {token: piece for piece, token in self._loaded.tokenizer.vocabulary().items()}
