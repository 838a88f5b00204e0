"""Collecting a run's answers: the cached ones, and as many new ones as its time budget allows."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Sequence

from draftwood.core.errors import DraftwoodError
from draftwood.loading.loaded import LoadedModel
from draftwood.train.answering import answer_prompts
from draftwood.train.answers import AnswerCost, AnswerStore
from draftwood.train.mix import EncodedPrompt
from draftwood.train.world import World

ShowProgress = Callable[[str, float, str], None]  # the stage, its progress from 0 to 1, and a status text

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

    Returns each one's cost, or None if it has no answer.
    """
    store.folder.mkdir(parents=True, exist_ok=True)
    costs = world.from_main([store.cost(item.tokens) for item in items] if world.is_main else [])
    missing = [item.tokens for item, cost in zip(items, costs, strict=True) if cost is None]
    spent = sum(cost.seconds for cost in costs if cost)
    if missing and spent < seconds:
        _check_disk_space(store, missing, timed=seconds < math.inf)
        ours, loaded = missing[world.rank :: world.size], load()
        started = last = time.monotonic()
        for count, answer in enumerate(answer_prompts(loaded, store, ours, started + seconds - spent), 1):
            now = time.monotonic()
            store.save(answer, AnswerCost(len(answer.top_tokens), (now - last) / world.size, run))
            last, answered = now, len(items) - len(missing) + count * world.size
            show("Answering", max(answered / len(items), (spent + now - started) / seconds), f"{answered} answers")
    world.barrier()
    costs = [store.cost(item.tokens) for item in items]
    if len(set(world.all_gather(sum(map(bool, costs))))) > 1:
        raise DraftwoodError("The processes see different answers. Give --cache a folder that every machine shares.")
    return costs


def _check_disk_space(store: AnswerStore, prompts: Sequence[Sequence[int]], timed: bool) -> None:
    least = sum(map(len, prompts)) * store.token_bytes
    most, free = least + len(prompts) * store.max_tokens * store.token_bytes, shutil.disk_usage(store.folder).free
    sizes = f"{least / 1e9:.2f} to {most / 1e9:.2f} GB in {store.folder}, where {free / 1e9:.2f} GB is free"
    if least > free and not timed:
        raise DraftwoodError(f"The answers need {sizes}. Give --cache a larger disk, or use --limit or --minutes.")
    caveat = " The time limit may stop it earlier." if timed else ""
    log.info("Answers to %d more prompts take %s.%s", len(prompts), sizes, caveat)
