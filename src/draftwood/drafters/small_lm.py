"""A small language model that drafts in its own tokens.

On a CPU its KV cache would soon cost more to read than its weights. So it keeps only the start of a long text (the
attention sinks) and a window at the end. The window starts short, so that a short answer pays for little prefill, and
is widened once the answer has proved long.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from draftwood.backends.base import Ops, Value
from draftwood.core.arrays import Activations, Bools
from draftwood.core.batch import PAGE_SIZE, ForwardBatch
from draftwood.core.drafting import Query
from draftwood.core.errors import DraftwoodError
from draftwood.drafters.autoregressive import AutoregressiveDrafter
from draftwood.drafters.base import DraftRequest
from draftwood.drafters.draft_round import DraftRound
from draftwood.drafters.lookahead import LookaheadRound, TreePath
from draftwood.drafters.network import DrafterState
from draftwood.models.config import ModelConfig
from draftwood.models.language_model import LanguageModel
from draftwood.models.registry import load_model, model_config
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import INT5, INT8

_SINK_TOKENS = 2 * PAGE_SIZE  # never left out; whole pages, since other sequences may share them
_LEAST_WINDOW = 1024
_WINDOW_SHARE = 0.02  # the most that one sequence's KV cache may take, as a share of the target's weights
_FIRST_WINDOW = 256
_LONG_ANSWER = 32  # tokens so far, and tokens still allowed, at which a short window is widened
# A drafter gets 5 bits in place of 8, and loses about 1% of its tokens, if it outgrows the CPU's cache and this share
# of the target's bytes.
_CACHED_BYTES, _COSTLY_SHARE = 32e6, 0.03
_DRAFT_SHARE = 1 / 8  # of its own context, which is left for draft tokens


@dataclass
class _WindowState(DrafterState):
    omitted: int = 0  # tokens between the sinks and the window
    widen_at: float | None = None  # the text's length at which a short window is widened; None before the first draft
    # The last round's draft tokens, which follow the committed ones in the KV cache, and their places there.
    draft_nodes: dict[TreePath, int] = field(default_factory=dict)


class SmallLMDrafter(AutoregressiveDrafter):
    has_tokenizer = True
    windowed = True
    window: int

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> ModelConfig:
        return model_config(checkpoint)

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, target: LanguageModel, dtype: str) -> None:
        super().__init__(checkpoint, config, target, dtype)
        model = self.model = self._load(checkpoint, config, target, dtype)
        if model.plain_only:
            raise DraftwoodError(
                f"{model.name} cannot draft a tree: {model.plain_only}. Use another drafter, or 'lookup'."
            )
        self.backend = model.backend
        self._shares_backend = model.backend is target.backend
        self._allocate_cache(model.new_cache, model.page_bytes, target.config.context)
        self.capturable = self.backend.captures_graphs
        self.hidden_size = model.hidden_size
        # One tokenizer can be padded to different sizes. We neither propose nor embed ids past the smaller.
        self.draft_vocab_size = min(config.vocab_size, target.config.vocab_size)
        self.window = self._first_window = target.config.context
        if self.windowed and dtype != "float32" and not self.capturable:
            affordable = int(_WINDOW_SHARE * _weight_bytes(target) * PAGE_SIZE / model.page_bytes)
            self.window = max(_LEAST_WINDOW, affordable)
            self._first_window = _FIRST_WINDOW
        if config.context < target.config.context:
            self.fit_own_context()

    def _load(self, checkpoint: Checkpoint, config: ModelConfig, target: LanguageModel, dtype: str) -> LanguageModel:
        # It takes nothing but tokens from its target, so each runs on the best back end for itself.
        on_pytorch = target.config.wrapped and not target.backend.is_native
        backend = None if on_pytorch else target.backend
        kv_dtype = "float16" if self._quantized else None
        costly = config.parameters * INT8.bytes_per_weight > max(_CACHED_BYTES, _COSTLY_SHARE * _weight_bytes(target))
        if self._quantized and costly and target.backend.is_native and not config.wrapped:
            self._quantized = INT5
        return load_model(checkpoint, config, target.backend.device_name, dtype, self._quantized, backend, kv_dtype)

    def fit_own_context(self) -> None:
        """Narrow the window, so that the text and its draft tokens stay within the positions that the model has."""
        context = self.model.config.context
        self.window = min(self.window, context - int(_DRAFT_SHARE * context))

    def identity(self) -> object:
        own_backend = [] if self._shares_backend else [self.backend.describe(), self.backend.build_id()]
        return [self.model.identity(), *own_backend]

    def open(self) -> _WindowState:
        return _WindowState(self.cache.new_sequence())

    def fork(self, state: DrafterState, tokens: Sequence[int]) -> _WindowState:
        assert isinstance(state, _WindowState)
        omitted, cached = _valid_part(state, len(tokens))
        return _WindowState(state.sequence.fork(cached), omitted=omitted)

    def mark_evictable(self, state: DrafterState) -> None:
        assert isinstance(state, _WindowState)
        state.draft_nodes = {}
        super().mark_evictable(state)

    def rewind(self, state: _WindowState, length: int) -> None:
        """The text has changed after its first `length` tokens."""
        omitted, cached = _valid_part(state, length)
        if omitted != state.omitted or cached < state.sequence.length:
            state.omitted, state.draft_nodes = omitted, {}
            state.sequence.truncate(cached)

    def new_round(self, requests: Sequence[DraftRequest], query: Query) -> DraftRound:
        if len(requests) > 1 or query.lookahead_threshold > 1 or query.hidden:
            return super().new_round(requests, query)
        return LookaheadRound(self, requests[0], query)

    def uncached(self, request: DraftRequest) -> int:
        omitted, cached, _ = self._next_window(request)
        return len(request.tokens) - omitted - cached

    def catch_up(
        self, requests: Sequence[DraftRequest], spare: int = 0, chains: Sequence[Sequence[int]] = ()
    ) -> tuple[Bools, list[Activations]]:
        return super().catch_up([self._windowed(request) for request in requests], spare, chains)

    def input_tokens(self, request: DraftRequest, start: int, stop: int) -> Sequence[int]:
        return [token if token < self.draft_vocab_size else 0 for token in request.tokens[start:stop]]

    def prefill(self, batch: ForwardBatch, features: Activations | None) -> list[Activations]:
        return self.draft_level(batch, None)

    def draft_level(self, batch: ForwardBatch, parent_hidden: Activations | None) -> list[Activations]:
        output = self.model(batch, self.cache)
        return [output.logits, output.hidden]

    def level_network(self, ops: Ops, parent_hidden: Value) -> Sequence[Value]:
        return self.model.network(ops)

    def _next_window(self, request: DraftRequest) -> tuple[int, int, float]:
        """The tokens to omit, the cached ones that stay, and `widen_at`. A window that moves is prefilled again."""
        state = request.state
        length = len(request.tokens)
        visible = length - state.omitted
        cached = state.sequence.length
        # A full window is halved, which leaves it room to grow.
        widest = length if length <= self.window else self.window // 2
        short = _SINK_TOKENS + self._first_window
        sinks = min(cached, _SINK_TOKENS)
        widen_at = state.widen_at or length + _LONG_ANSWER
        if not state.widen_at and min(visible - cached, widest) > short + self._first_window // 2:
            return length - short, sinks, widen_at
        widen = length >= widen_at and request.max_depth >= _LONG_ANSWER and widest > visible + self._first_window
        if widen or visible > self.window:
            return length - widest, sinks, math.inf
        return state.omitted, cached, widen_at

    def _windowed(self, request: DraftRequest) -> DraftRequest:
        state, tokens = request.state, request.tokens
        _keep_accepted(state, tokens)
        state.omitted, cached, state.widen_at = self._next_window(request)
        state.sequence.truncate(cached)
        if not state.omitted:
            return request
        return replace(request, tokens=[*tokens[:_SINK_TOKENS], *tokens[_SINK_TOKENS + state.omitted :]])


def _weight_bytes(model: LanguageModel) -> float:
    return model.config.parameters * model.format.bytes_per_weight


def _keep_accepted(state: _WindowState, tokens: Sequence[int]) -> None:
    """Commit the last round's draft tokens that the text went on with, so that they need not be run again."""
    nodes, state.draft_nodes = state.draft_nodes, {}
    if state.sequence.recurrent or not nodes:
        return
    path: TreePath = ()
    rows = []
    for token in tokens[state.omitted + state.sequence.length : -1]:  # the last token must run, for its logits
        if (path := (*path, token)) not in nodes:
            break
        rows.append(nodes[path])
    state.sequence.commit(rows)


def _valid_part(state: _WindowState, length: int) -> tuple[int, int]:
    """For a text that shares only `length` tokens with this one: the tokens to omit, and the cached ones that stay."""
    if length - state.omitted >= _SINK_TOKENS + _FIRST_WINDOW // 2:
        return state.omitted, length - state.omitted
    return 0, min(length, _SINK_TOKENS) if state.omitted else length  # too little of the window is left to keep
