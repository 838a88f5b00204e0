"""Generating training data: the target answers prompts in full batches while its features are recorded."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from draftwood.core.arrays import Activations
from draftwood.core.batch import MAX_BATCH
from draftwood.core.drafting import Children, Drafter, DraftRequest, Level, Query
from draftwood.core.params import SamplingParams
from draftwood.engine.engine import Engine
from draftwood.engine.request import Request
from draftwood.loading.loaded import LoadedModel
from draftwood.methods.plain import Plain
from draftwood.train.answers import TOP_K, Answer, AnswerStore, digest


class _FeatureRecorder(Drafter):
    """A drafter that drafts nothing. A request's state is the list of the features observed so far."""

    def __init__(self, aux_layers: tuple[int, ...], stack: Callable[[Sequence[Activations]], Activations]) -> None:
        self.feature_layers, self._stack = aux_layers, stack

    def open(self) -> list[Activations]:
        return []

    def observe(self, state: list[Activations], tokens: Sequence[int], features: Activations | None) -> None:
        state.append(features)

    def fork(self, state: list[Activations], tokens: Sequence[int]) -> list[Activations]:
        return [self._stack(state)[: len(tokens)]]

    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        return Children.empty(len(requests), 1, 1)

    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        return Children.empty(len(requests), level.live.shape[1], 1)


def answer_prompts(
    loaded: LoadedModel, store: AnswerStore, prompts: Iterable[Sequence[int]], deadline: float
) -> Iterator[Answer]:
    """Yields answers as they finish. After `deadline`, no new prompt is started."""
    loaded.require_trees()
    backend, waiting = loaded.target.backend, iter(prompts)
    engine = Engine(loaded.runner, _FeatureRecorder(store.aux_layers, backend.stack), Plain())
    engine.reuse_prefixes(1)  # all prompts share the start of the chat template
    recorded: dict[Request, list[Activations]] = {}
    while True:
        while len(recorded) < MAX_BATCH and (prompt := next(waiting, None)):
            request = loaded.generation(prompt, _params(store, prompt, loaded.source.config.vocab_size)).request
            recorded[request] = []
            engine.add(request)
        if not recorded:
            return
        for request in engine.step(prefill_first=True).checked().scheduled.requests:
            recorded[request] = request.draft_state or recorded[request]
            if request.finish_reason:
                rows = recorded.pop(request)
                yield _answer(request, backend.to_host(backend.stack(rows)) if rows else np.zeros((0, 0), np.float32))
        if time.monotonic() > deadline:
            waiting = iter(())


def _params(store: AnswerStore, prompt: Sequence[int], vocab_size: int) -> SamplingParams:
    return SamplingParams(
        temperature=store.temperature,
        repetition_penalty=1.0,
        max_tokens=store.max_tokens,
        logprobs=min(TOP_K, vocab_size),
        seed=int(digest(*prompt)[:12], 16),
    )


def _answer(request: Request, features: np.ndarray) -> Answer:
    ranked = [sorted(each.items(), key=lambda item: -item[1])[:TOP_K] for each in request.logprobs]
    return Answer(
        torch.tensor(request.tokens),
        torch.tensor(features, dtype=torch.bfloat16),  # float16 would overflow on some models' first token
        torch.tensor([[token for token, _ in row] for row in ranked]),
        torch.tensor([[logprob for _, logprob in row] for row in ranked]),
    )
