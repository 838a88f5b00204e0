"""Gemma 4's assistant. It reads the target's KV cache, so it needs no prefill, and a level's nodes are independent."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from draftwood.backends.base import OUTPUT_BLOCK, TopLogprobs, cache_pages
from draftwood.cache.kv_cache import KVCache, SequenceCache
from draftwood.core.arrays import Activations, Bools, Ints
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.core.drafting import Children, Drafter, DraftRequest, Level, Query
from draftwood.core.errors import DraftwoodError
from draftwood.drafters.children import all_skipped, row_numbers, scatter
from draftwood.drafters.network import drafter_format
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
from draftwood.models.loader import BackendLoader, require_memory
from draftwood.weights.hub import Checkpoint
from draftwood.weights.source import EMBEDDING, HEAD, WeightSource


@dataclass
class _AssistantState:
    feature: Activations = None  # the target's last layer's output at the token before the root
    sequence: SequenceCache | None = None  # used when the target has no KV cache, as in a replay


@dataclass
class _AssistantRound:
    sequences: list[SequenceCache | None]
    hidden: Activations = None  # of the last level
    rows: Ints | None = None  # the row of `hidden` for each node of that level


class AssistantDrafter(Drafter):
    has_tokenizer = False

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> AssistantConfig | None:
        raw = checkpoint.config
        return parse_assistant(raw, checkpoint.name, target, target_name) if is_assistant(raw) else None

    def __init__(self, checkpoint: Checkpoint, config: AssistantConfig, target: LanguageModel, dtype: str) -> None:
        if not isinstance(target, Decoder) or target.backend.captures_graphs:
            raise DraftwoodError(
                f"{checkpoint.name} cannot read the KV cache of {target.name}, which runs through transformers, in "
                "CUDA graphs or with tensor parallelism. Use another drafter."
            )
        backend, weights, quantized = target.backend, WeightSource.of(checkpoint), drafter_format(dtype)
        tables = [name for name in (HEAD, EMBEDDING) if name in weights.shapes] or [EMBEDDING]
        shapes = config.shapes() | dict.fromkeys(tables, (config.backbone.vocab_size, config.backbone.hidden_size))
        weights.check(shapes)
        format = backend.weight_format(config.backbone.stored, quantized)
        load = BackendLoader(weights, backend, quantized)
        require_memory(checkpoint.name, shapes, format, backend)
        head, self._clusters = weights.read_weight(tables[0]), _clusters(config, weights)
        if self._clusters is not None:  # make each cluster's rows contiguous
            head = replace(head, data=head.rows()[self._clusters].ravel())
        self._head = backend.matrix(head, None, quantized)
        scores = load.matrix(CENTROIDS) if config.clusters else self._head
        network = AssistantNetwork(config, load, target.embedding, target.norm, scores)

        self.name, self.checkpoint_folder = checkpoint.name, checkpoint.folder
        self.feature_layers, self.hidden_size = (target.config.num_layers,), config.backbone.hidden_size
        self._config, self._target, self._backend, self._prefills = config, target, backend, True
        self._identity = ["assistant", *config.backbone.sizes, config.clusters, config.ranked_clusters, format.name]
        self._first_level = backend.compile(network.first_level, [config.target_hidden_size])
        self._level = backend.compile(network.level, [config.target_hidden_size])

    def identity(self) -> object:
        return self._identity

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
        state.feature = self._backend.stack([features[-1:]])  # a copy, which lets the rest be freed

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        sequences = [
            None if each.state.feature is None else each.target_sequence or self._prefill(each) for each in requests
        ]
        round = requests[0].scratch[self] = _AssistantRound(sequences)
        if not (ready := np.array([[bool(each)] for each in sequences])).any():
            return all_skipped(ready)
        features = self._backend.stack([requests[index].state.feature for index in np.flatnonzero(ready).tolist()])
        roots = np.array([[request.tokens[-1]] for request in requests])
        return self._children(round, roots, ready, features, query)

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        round: _AssistantRound = requests[0].scratch[self]
        if round.rows is None or not level.live.any():
            return all_skipped(level.live)
        parents = round.hidden[round.rows[np.nonzero(level.live)[0], level.parents[level.live]]]
        return self._children(round, level.tokens, level.live, parents, query)

    def _children(
        self, round: _AssistantRound, tokens: Ints, live: Bools, inputs: Activations, query: Query
    ) -> Children:
        rows = [(each, tokens[i, live[i]].tolist()) for i, each in enumerate(round.sequences) if each and live[i].any()]
        batch = ForwardBatch([SequenceSlice(each.pages, each.length, new, writes_kv=False) for each, new in rows])
        run = self._first_level if round.rows is None else self._level
        scores, round.hidden, final = run(inputs, batch=batch, cache=rows[0][0].cache)
        round.rows = row_numbers(live)
        return scatter(
            live, self._top(scores, final, query.top_k), self._backend.to_host(final) if query.hidden else None
        )

    def _top(self, scores: Activations, final: Activations, count: int) -> TopLogprobs:
        """With clusters, the softmax is over the tokens of each row's best ones."""
        backend, config = self._backend, self._config
        if self._clusters is None:
            return backend.top_logprobs(scores, count, config.backbone.vocab_size)
        size, parts = self._clusters.shape[1], []
        best = backend.top_logprobs(scores, config.ranked_clusters, config.clusters).tokens
        for row, clusters in enumerate(best):
            outputs = (clusters[:, None] * size + np.arange(size)).ravel()
            blocks, places = np.unique(outputs // OUTPUT_BLOCK, return_inverse=True)
            logits = backend.linear_blocks(final[row : row + 1], self._head, blocks)
            parts.append(logits[:, places * OUTPUT_BLOCK + outputs % OUTPUT_BLOCK])
        top = backend.top_logprobs(backend.stack(parts), count, best.shape[1] * size)
        return top._replace(tokens=np.take_along_axis(self._clusters[best].reshape(len(best), -1), top.tokens, 1))

    @cached_property
    def _own_cache(self) -> KVCache:
        target = self._target
        return target.new_cache(cache_pages(self._backend, target.page_bytes, target.config.context, share=0.2))

    def _prefill(self, request: DraftRequest) -> SequenceCache | None:
        """Run the target on the tokens before the root. None if they do not fit."""
        sequence: SequenceCache = request.state.sequence or self._own_cache.new_sequence()
        request.state.sequence, end = sequence, len(request.tokens) - 1
        if not sequence.reserve(end):
            return None
        if not self._prefills:
            sequence.skip_to(end)
        while chunk := request.tokens[sequence.length : min(end, sequence.length + self._backend.prefill_rows)]:
            self._target(ForwardBatch([sequence.slice(chunk)]), self._own_cache)
            sequence.commit(range(len(chunk)))
        return sequence


def _clusters(config: AssistantConfig, weights: WeightSource) -> Ints | None:
    """[clusters, tokens in each]."""
    if not config.clusters:
        return None
    ordering = weights.read(ORDERING).numpy().astype(np.int64)
    if ordering.min() < 0 or ordering.max() >= len(ordering):
        raise DraftwoodError(f"The tensor {ORDERING} of {weights.name} does not hold token ids. Download it again.")
    return ordering.reshape(config.clusters, -1)
