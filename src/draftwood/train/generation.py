"""Generating the dataset: a run takes the cached answers, and as many new ones as its time budget allows.

The target answers prompts in full batches while its features are recorded.
"""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from draftwood.core.arrays import Activations
from draftwood.core.batch import MAX_BATCH
from draftwood.core.drafting import Children, Level, Query
from draftwood.core.errors import DraftwoodError
from draftwood.drafters.base import Drafter, DraftRequest
from draftwood.engine.engine import Engine
from draftwood.engine.request import Request
from draftwood.loading.loaded import LoadedModel
from draftwood.methods.plain import Plain
from draftwood.train.dataset import TOP_K, Answer, AnswerCost, AnswerStore, answer_request
from draftwood.train.distributed import World
from draftwood.train.migration import target_wrote
from draftwood.train.prompts import EncodedPrompt

ShowProgress = Callable[[str, float, str], None]  # the stage, its progress from 0 to 1, and a status text
_Costs = dict[EncodedPrompt, AnswerCost]

log = logging.getLogger("draftwood")


def gather_answers(
    store: AnswerStore,
    items: Sequence[EncodedPrompt],
    seconds: float,
    run: str,
    load: Callable[[], LoadedModel],
    world: World,
    show: ShowProgress,
) -> list[AnswerCost | None]:
    """Answer `items` until their answers, cached ones included, have cost `seconds`.

    Returns each one's cost, or None if it has no answer. `load` gives the same model at every call.
    """
    store.folder.mkdir(0o700, parents=True, exist_ok=True)
    costs = _of_all_processes(world, _stored_costs(store, items[world.rank :: world.size], load, show))
    missing = [item for item in items if item not in costs]
    spent = sum(cost.seconds for cost in costs.values())
    if missing and spent < seconds:
        _check_disk_space(store, [item.tokens for item in missing], timed=seconds < math.inf)
        ours = missing[world.rank :: world.size]
        loaded = load()
        answers = answer_prompts(loaded, store, [item.prompt for item in ours], time.monotonic() + seconds - spent)
        started = last = time.monotonic()
        for count, answer in enumerate(answers, 1):
            now = time.monotonic()
            store.save(answer, AnswerCost(len(answer.top_tokens), (now - last) / world.size, run))
            last = now
            answered = len(items) - len(missing) + count * world.size
            show("Answering", max(answered / len(items), (spent + now - started) / seconds), f"{answered} answers")
        costs |= _of_all_processes(world, {item: cost for item in ours if (cost := store.cost(item.tokens))})
    if not all(world.all_gather(all(store.has_file(item.tokens) for item in costs))):
        raise DraftwoodError(
            "The processes see different answers. Give every machine the same model, and --cache a folder they share."
        )
    return [costs.get(item) for item in items]


def _stored_costs(
    store: AnswerStore, items: Sequence[EncodedPrompt], load: Callable[[], LoadedModel], show: ShowProgress
) -> _Costs:
    """Of the answers that are intact, and of the old ones that prove to be the model's."""
    costs = _Costs()
    rejected = 0
    for count, item in enumerate(items, 1):
        cost = store.cost(item.tokens)
        if cost is None and (old := store.old_answer(item.tokens)):
            if target_wrote(load(), store, item.prompt, old):
                store.adopt(item.tokens)
                cost = store.cost(item.tokens)
            rejected += cost is None
            show("Checking stored answers", count / len(items), f"{count} answers")
        if cost:
            costs[item] = cost
    if rejected:
        log.info("%d stored answers are not what this model writes here, so they are not used.", rejected)
    return costs


def _of_all_processes(world: World, costs: _Costs) -> _Costs:
    return {item: cost for each in world.all_gather(costs) for item, cost in each.items()}


def _check_disk_space(store: AnswerStore, prompts: Sequence[Sequence[int]], timed: bool) -> None:
    least = sum(map(len, prompts)) * store.token_bytes
    most = least + len(prompts) * store.max_tokens * store.token_bytes
    free = shutil.disk_usage(store.folder).free
    sizes = f"{least / 1e9:.2f} to {most / 1e9:.2f} GB in {store.folder}, where {free / 1e9:.2f} GB is free"
    if least > free and not timed:
        raise DraftwoodError(f"The answers need {sizes}. Give --cache a larger disk, or use --limit or --minutes.")
    caveat = " The time limit may stop it earlier." if timed else ""
    log.info("Answers to %d more prompts take %s.%s", len(prompts), sizes, caveat)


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
    backend = loaded.target.backend
    waiting = iter(prompts)
    engine = Engine(loaded.runner, _FeatureRecorder(store.aux_layers, backend.stack), Plain())
    engine.reuse_prefixes(1)  # all prompts share the start of the chat template
    recorded: dict[Request, list[Activations]] = {}
    while True:
        while len(recorded) < MAX_BATCH and (prompt := next(waiting, None)):
            request = answer_request(loaded, store, prompt)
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


def _answer(request: Request, features: np.ndarray) -> Answer:
    ranked = [sorted(each.items(), key=lambda item: -item[1])[:TOP_K] for each in request.logprobs]
    return Answer(
        torch.tensor(request.tokens),
        torch.tensor(features, dtype=torch.bfloat16),  # float16 would overflow on some models' first token
        torch.tensor([[token for token, _ in row] for row in ranked]),
        torch.tensor([[logprob for _, logprob in row] for row in ranked]),
    )
