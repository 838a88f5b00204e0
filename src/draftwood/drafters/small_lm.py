"""A small language model with the target's tokenizer.

On a CPU its KV cache would soon cost more to read than its weights. So it keeps only the start of a long text (the
attention sinks) and a window at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from draftwood.backends.base import Ops, Value
from draftwood.core.arrays import Activations, Bools
from draftwood.core.batch import PAGE_SIZE, ForwardBatch
from draftwood.core.drafting import DraftRequest, Query
from draftwood.core.errors import DraftwoodError
from draftwood.drafters.autoregressive import AutoregressiveDrafter
from draftwood.drafters.lookahead import LookaheadRound
from draftwood.drafters.network import DrafterState, DraftRound, drafter_format
from draftwood.models.config import ModelConfig
from draftwood.models.language_model import LanguageModel
from draftwood.models.registry import load_model, parse_model
from draftwood.weights.hub import Checkpoint

_SINK_TOKENS = 2 * PAGE_SIZE  # never left out; whole pages, since other sequences may share them
_LEAST_WINDOW = 1024
_WINDOW_SHARE = 0.02  # the most that one sequence's KV cache may take, as a share of the target's weights


@dataclass
class _WindowState(DrafterState):
    omitted: int = 0  # tokens between the sinks and the window


class SmallLMDrafter(AutoregressiveDrafter):
    shares_tokenizer = True
    window: int

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> ModelConfig:
        return parse_model(checkpoint.config, checkpoint.name)

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, target: LanguageModel, dtype: str) -> None:
        # It takes nothing but tokens from its target, so each runs on the best back end for itself.
        beside, sizes = None if target.config.wrapped else target.backend, target.config
        model = self.model = load_model(
            checkpoint, config, target.backend.device_name, dtype, drafter_format(dtype), beside
        )
        if model.plain_only:
            raise DraftwoodError(
                f"{model.name} cannot draft a tree: {model.plain_only}. Use another drafter, or 'lookup'."
            )
        super().__init__(checkpoint, model.backend, model.new_cache, model.page_bytes, sizes)
        self.hidden_size = model.hidden_size
        # One tokenizer can be padded to different sizes. We neither propose nor embed ids past the smaller.
        self.draft_vocab_size = min(config.vocab_size, sizes.vocab_size)
        affordable = int(_WINDOW_SHARE * 24 * sizes.num_layers * sizes.hidden_size**2 * PAGE_SIZE / model.page_bytes)
        self.window = sizes.context if dtype == "float32" or self.grows_on_device else max(_LEAST_WINDOW, affordable)

    def identity(self) -> object:
        return self.model.identity()

    def open(self) -> _WindowState:
        return _WindowState(self.cache.new_sequence())

    def fork(self, state: DrafterState, tokens: Sequence[int]) -> _WindowState:
        assert isinstance(state, _WindowState)
        # A text that diverges from this one early is better off with a window of its own.
        omitted = state.omitted if len(tokens) - state.omitted >= self.window // 4 else 0
        length = len(tokens) - omitted if omitted == state.omitted else min(len(tokens), _SINK_TOKENS)
        return _WindowState(state.sequence.fork(length), omitted=omitted)

    def new_round(self, requests: Sequence[DraftRequest], query: Query) -> DraftRound:
        if len(requests) > 1 or query.lookahead_threshold > 1 or query.hidden:
            return super().new_round(requests, query)
        return LookaheadRound(self, requests[0], query)

    def uncached(self, request: DraftRequest) -> int:
        omitted, cached = self._next_window(request)
        return len(request.tokens) - omitted - cached

    def catch_up(
        self, requests: Sequence[DraftRequest], spare: int = 0, chain: Sequence[int] = ()
    ) -> tuple[Bools, list[Activations]]:
        return super().catch_up([self._windowed(request) for request in requests], spare, chain)

    def input_tokens(self, request: DraftRequest, start: int, stop: int) -> Sequence[int]:
        return [token if token < self.draft_vocab_size else 0 for token in request.tokens[start:stop]]

    def prefill(self, batch: ForwardBatch, features: Activations | None) -> list[Activations]:
        return self.draft_level(batch, None)

    def draft_level(self, batch: ForwardBatch, parent_hidden: Activations | None) -> list[Activations]:
        output = self.model(batch, self.cache)
        return [output.logits, output.hidden]

    def level_network(self, ops: Ops, parent_hidden: Value) -> Sequence[Value]:
        return self.model.network(ops)

    def _next_window(self, request: DraftRequest) -> tuple[int, int]:
        """The tokens to omit, and the cached ones that stay. A full window is halved, and that half prefilled again."""
        state, length = request.state, len(request.tokens)
        if length - state.omitted <= self.window:
            return state.omitted, state.sequence.length
        return length - self.window // 2, min(state.sequence.length, _SINK_TOKENS)

    def _windowed(self, request: DraftRequest) -> DraftRequest:
        state, tokens = request.state, request.tokens
        state.omitted, cached = self._next_window(request)
        state.sequence.truncate(cached)
        if not state.omitted:
            return request
        return replace(request, tokens=[*tokens[:_SINK_TOKENS], *tokens[_SINK_TOKENS + state.omitted :]])
