"""Getting a run its answers: those in the cache, and as many more as its budget allows."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Sequence

from draftwood.core.errors import DraftwoodError
from draftwood.loading.loaded import LoadedModel
from draftwood.train.answering import answer_prompts
from draftwood.train.answers import AnswerStore, Receipt
from draftwood.train.mix import Item
from draftwood.train.world import World

Show = Callable[[str, float, str], None]  # a stage, how much of it is done from 0 to 1, and a remark

log = logging.getLogger("draftwood")


def gather_answers(
    store: AnswerStore,
    items: Sequence[Item],
    seconds: float,
    run: str,
    load: Callable[[], LoadedModel],
    world: World,
    show: Show,
) -> list[Receipt | None]:
    """Answer until all that the cache holds for `items` cost `seconds`. Returns a receipt for each that has one."""
    store.folder.mkdir(parents=True, exist_ok=True)
    receipts = world.gather([store.receipt(item.tokens) for item in items] if world.leads else [])[0]
    missing = [item.tokens for item, receipt in zip(items, receipts, strict=True) if receipt is None]
    spent = sum(receipt.seconds for receipt in receipts if receipt)
    if missing and spent < seconds:
        _estimate(store, missing, timed=seconds < math.inf)
        ours, loaded = missing[world.rank :: world.size], load()
        started = last = time.monotonic()
        for count, answer in enumerate(answer_prompts(loaded, store, ours, started + seconds - spent), 1):
            now = time.monotonic()
            store.save(answer, Receipt(len(answer.likely), (now - last) / world.size, run))
            last, answered = now, len(items) - len(missing) + count * world.size
            show("Answering", max(answered / len(items), (spent + now - started) / seconds), f"{answered} answers")
    world.gather(None)  # wait for the others
    receipts = [store.receipt(item.tokens) for item in items]
    if len(set(world.gather(sum(map(bool, receipts))))) > 1:
        raise DraftwoodError("The processes see different answers. Give --cache a folder that every machine shares.")
    return receipts


def _estimate(store: AnswerStore, prompts: Sequence[Sequence[int]], timed: bool) -> None:
    least = sum(map(len, prompts)) * store.token_bytes
    most, free = least + len(prompts) * store.max_tokens * store.token_bytes, shutil.disk_usage(store.folder).free
    sizes = f"{least / 1e9:.2f} to {most / 1e9:.2f} GB in {store.folder}, where {free / 1e9:.2f} GB is free"
    if least > free and not timed:
        raise DraftwoodError(f"The answers need {sizes}. Give --cache a larger disk, or use --limit or --minutes.")
    log.info("Answers to %d more prompts take %s.%s", len(prompts), sizes, " The time may end sooner." * timed)
