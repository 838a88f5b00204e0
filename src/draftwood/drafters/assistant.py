"""Gemma 4's assistant. It reads the target's KV cache, so it needs no prefill, and a level's nodes are independent."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from draftwood.backends.base import OUTPUT_BLOCK, Program, TopLogprobs, cache_pages
from draftwood.cache.kv_cache import KVCache, SequenceCache
from draftwood.core.arrays import Activations, Bools, Ints
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.core.drafting import Children, Level, Query
from draftwood.core.errors import DraftwoodError
from draftwood.drafters.base import Drafter, DraftRequest
from draftwood.drafters.draft_round import DraftRound, LevelStates, all_skipped, scatter
from draftwood.drafters.network import CheckpointDrafter
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import Decoder
from draftwood.models.draft.assistant import (
    CENTROIDS,
    ORDERING,
    AssistantConfig,
    AssistantNetwork,
    is_assistant,
    parse_assistant,
)
from draftwood.models.language_model import LanguageModel
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.source import EMBEDDING, HEAD, WeightSource


@dataclass
class _AssistantState:
    feature: Activations = None  # the target's last layer's output at the token before the root
    sequence: SequenceCache | None = None  # used when the target has no KV cache, as in a replay


class AssistantDrafter(CheckpointDrafter):
    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> AssistantConfig | None:
        raw = checkpoint.config
        return parse_assistant(raw, checkpoint.name, target, target_name) if is_assistant(raw) else None

    def __init__(self, checkpoint: Checkpoint, config: AssistantConfig, target: LanguageModel, dtype: str) -> None:
        if not isinstance(target, Decoder):
            raise DraftwoodError(
                f"{checkpoint.name} cannot read the KV cache of {target.name}, which runs through transformers or "
                "with tensor parallelism. Use another drafter."
            )
        super().__init__(checkpoint, config, target, dtype)
        backbone = config.backbone
        weights = checkpoint.tensors()
        tables = [name for name in (HEAD, EMBEDDING) if name in weights.shapes] or [EMBEDDING]
        shapes = config.shapes() | dict.fromkeys(tables, (backbone.vocab_size, backbone.hidden_size))
        weights.check(shapes)
        load, format = self._loader(weights, shapes, backbone.stored)
        head = weights.read_weight(tables[0])
        self.clusters = _clusters(config, weights)
        if self.clusters is not None:  # make each cluster's rows contiguous
            head = replace(head, data=head.rows()[self.clusters].ravel())
        self.head = self.backend.matrix(head, None, self._quantized)
        scores = load.matrix(CENTROIDS) if config.clusters else self.head
        network = self.network = AssistantNetwork(config, load, target.embedding, target.norm.weight, scores)

        self.feature_layers = (target.config.num_layers,)
        self.hidden_size = backbone.hidden_size
        self.capturable = self.backend.captures_graphs
        self.draft_vocab_size = backbone.vocab_size
        self.ranked_clusters = config.ranked_clusters
        self._config = config
        self._target = target
        self._prefills = True
        self._identity = ["assistant", *backbone.sizes, config.clusters, config.ranked_clusters, format.name]
        self.first_level = self.backend.compile(network.first_level, [config.target_hidden_size])
        self.level = self.backend.compile(network.level, [config.target_hidden_size])

    def for_profiling(self) -> Drafter:
        timed = copy(self)
        timed._prefills = False
        return timed

    def open(self) -> _AssistantState:
        return _AssistantState()

    def fork(self, state: _AssistantState, tokens: Sequence[int]) -> _AssistantState:
        return _AssistantState()  # the new request prefills at least one token

    def close(self, state: _AssistantState) -> None:
        if state.sequence:
            state.sequence.release()
            state.sequence = None

    mark_evictable = close

    def observe(self, state: _AssistantState, tokens: Sequence[int], features: Activations | None) -> None:
        assert features is not None
        state.feature = self.backend.stack([features[-1:]])  # a copy, which lets the rest be freed

    def new_round(self, requests: Sequence[DraftRequest], query: Query) -> DraftRound:
        return _AssistantRound(self, requests, query)

    def sequence(self, request: DraftRequest) -> SequenceCache | None:
        """The one with the target's keys and values. None if the request gets no draft."""
        return None if request.state.feature is None else request.target_sequence or self._prefill(request)

    def top(self, scores: Activations, final: Activations, count: int) -> TopLogprobs:
        """With clusters, the softmax is over the tokens of each row's best ones."""
        backend, config = self.backend, self._config
        if self.clusters is None:
            return backend.top_logprobs(scores, count, config.backbone.vocab_size)
        size = self.clusters.shape[1]
        best = backend.top_logprobs(scores, config.ranked_clusters, config.clusters).tokens
        parts = []
        for row, clusters in enumerate(best):
            outputs = (clusters[:, None] * size + np.arange(size)).ravel()
            blocks, places = np.unique(outputs // OUTPUT_BLOCK, return_inverse=True)
            logits = backend.linear_blocks(final[row : row + 1], self.head, blocks)
            parts.append(logits[:, places * OUTPUT_BLOCK + outputs % OUTPUT_BLOCK])
        top = backend.top_logprobs(backend.stack(parts), count, best.shape[1] * size)
        return top._replace(tokens=np.take_along_axis(self.clusters[best].reshape(len(best), -1), top.tokens, 1))

    @cached_property
    def _own_cache(self) -> KVCache:
        target = self._target
        return target.new_cache(cache_pages(self.backend, target.page_bytes, target.config.context, share=0.2))

    def _prefill(self, request: DraftRequest) -> SequenceCache | None:
        """Run the target on the tokens before the root. None if they do not fit."""
        sequence: SequenceCache = request.state.sequence or self._own_cache.new_sequence()
        request.state.sequence = sequence
        end = len(request.tokens) - 1
        if not sequence.reserve(end):
            return None
        if not self._prefills:
            sequence.skip_to(end)
        while chunk := request.tokens[sequence.length : min(end, sequence.length + self.backend.prefill_rows)]:
            self._target(ForwardBatch([sequence.slice(chunk)]), self._own_cache)
            sequence.commit(range(len(chunk)))
        return sequence


class _AssistantRound(DraftRound):
    def __init__(self, drafter: AssistantDrafter, requests: Sequence[DraftRequest], query: Query) -> None:
        self._drafter = drafter
        self._requests = requests
        self._sequences = [drafter.sequence(request) for request in requests]
        self._query = query
        self._hidden: LevelStates | None = None  # of the last level

    def begin(self) -> Children:
        ready = np.array([[bool(each)] for each in self._sequences])
        if not ready.any():
            return all_skipped(ready)
        features = [each.state.feature for each in compress(self._requests, self._sequences)]
        roots = np.array([[request.tokens[-1]] for request in self._requests])
        return self._children(self._drafter.first_level, roots, ready, self._drafter.backend.stack(features))

    def expand(self, level: Level) -> Children:
        if self._hidden is None or not level.live.any():
            return all_skipped(level.live)
        parent_hidden = self._hidden.of_parents(level.live, level.parents)
        return self._children(self._drafter.level, level.tokens, level.live, parent_hidden)

    def _children(self, run: Program, tokens: Ints, live: Bools, inputs: Activations) -> Children:
        rows = [(each, tokens[i, live[i]].tolist()) for i, each in enumerate(self._sequences) if each and live[i].any()]
        batch = ForwardBatch([SequenceSlice(each.pages, each.length, new, writes_kv=False) for each, new in rows])
        scores, hidden, final = run(inputs, batch=batch, cache=rows[0][0].cache)
        self._hidden = LevelStates(live, hidden)
        top = self._drafter.top(scores, final, self._query.top_k)
        return scatter(live, top, self._drafter.backend.to_host(final) if self._query.hidden else None)


def _clusters(config: AssistantConfig, weights: WeightSource) -> Ints | None:
    """[clusters, tokens in each]."""
    if not config.clusters:
        return None
    ordering = weights.read(ORDERING).numpy().astype(np.int64)
    if ordering.min() < 0 or ordering.max() >= len(ordering):
        raise DraftwoodError(f"The tensor {ORDERING} of {weights.name} does not hold token ids. Download it again.")
    return ordering.reshape(config.clusters, -1)
