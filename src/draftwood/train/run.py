"""A whole training run: answer, train, export, measure, compare. The same command resumes it wherever it stopped."""

import gc
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from draftwood.backends import machine
from draftwood.core.errors import DraftwoodError, warn
from draftwood.core.intervals import LEAST_SAMPLES
from draftwood.core.params import SamplingParams
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.train.checkpoint import CURVE_FILE, WEIGHTS_FILE, RunFolder, RunRecord
from draftwood.train.dataset import AnswerCost, AnswerStore, Dataset, digest
from draftwood.train.distributed import World
from draftwood.train.evaluation import (
    Comparison,
    compare_with_auto,
    comparison_checksum,
    kv_tokens_needed,
    time_limit,
    tokens_per_round,
)
from draftwood.train.generation import ShowProgress, gather_answers
from draftwood.train.migration import RunMigration
from draftwood.train.model_card import model_card
from draftwood.train.prompts import EncodedPrompt
from draftwood.train.settings import Budget, TrainingConfig
from draftwood.train.students import choose_aux_layers
from draftwood.train.trainer import Trainer

_ANSWERING_SHARE = 0.4  # of the minutes
_EPOCHS = 6  # times that each answer token is an anchor, unless a budget says otherwise
_HELD_OUT_EVERY = 20
_MAX_HELD_OUT = 48
_SHORTEST_ANSWER = 2  # an anchor, and a token to predict
_EVALUATIONS = 20  # of the held-out loss, per run
_EVALUATION_ANSWERS = 16
_LOG_ROWS = 1000  # about the most that the loss log gets
_DIGEST_MISMATCHES = {
    "data": "other prompts",
    "weights": "other weights of the model",
    "checkpoint": "other weights or settings of the model or its adapter",
}

log = logging.getLogger("draftwood")


@dataclass(frozen=True)
class TrainingJob:
    source: ModelSource
    items: Sequence[EncodedPrompt]  # in the order of answering
    settings: TrainingConfig
    budget: Budget
    out: Path
    cache: Path
    save_seconds: float
    # For the model card.
    data_name: str
    credit: str | None
    command: list[str]


class TrainingRun:
    def __init__(self, job: TrainingJob, world: World, show: ShowProgress) -> None:
        self._job = job
        self._world = world
        self._show = show
        self._folder = RunFolder(job.out)
        source = job.source
        settings = self._settings = job.settings.sized_for(source.config)
        if settings.draft_vocab_size > source.config.vocab_size:
            raise DraftwoodError(f"--draft-vocab-size can be at most the model's {source.config.vocab_size}.")
        if settings.batch < world.size:
            raise DraftwoodError(f"A batch of {settings.batch} cannot occupy {world.size} processes. Raise --batch.")
        aux_layers = choose_aux_layers(source.config)
        chat = any(item.chat for item in job.items)
        self._store = AnswerStore(job.cache, source, aux_layers, settings.max_tokens, settings.temperature, chat)
        data = digest([(item.tokens, item.category) for item in job.items])
        self._identity = {"model": source.name, **asdict(settings), "data": data, "weights": source.files.fingerprint()}
        self._identity["checkpoint"] = self._store.model_digest  # `weights` covers only samples of the weights
        self._target = cache(lambda: LoadedModel(source, [], LoadOptions(device=str(world.device))))
        self._measured: LoadedModel | None = None  # the target with the new drafter, kept for the comparison

    def complete(self, draw_curve: Callable[[list[list[Any]], Path], None]) -> dict[str, Any] | None:
        """Run every stage that is left, up to the comparison. Only the main process returns the report."""
        job, world, folder = self._job, self._world, self._folder
        migration = RunMigration(self._identity, self._store, job.items, self._target)
        with folder.locked() if world.is_main else nullcontext():
            report, record = world.from_main((folder.finished(), folder.record()) if world.is_main else (None, None))
            if report:
                migration.update_report(report, job.out / WEIGHTS_FILE)
                self._require_same(report["identity"] | report["budget"], self._identity | asdict(job.budget))
                self._target.cache_clear()
                log.info("%s is already trained.", folder.path)
                return report if world.is_main else None
            if record:
                migration.update_identity(record.identity)
                self._require_same(record.identity, self._identity)
                log.info("Continuing from step %d.", record.step)
            record, costs = self._answers(record)
            self._target.cache_clear()
            gc.collect()  # frees the target's memory
            training, held_out = self._split(record.answers)
            trainer = Trainer(job.source, self._settings, Dataset(self._store, training, self._settings.seed), world)
            if record.step and world.is_main:
                folder.restore(trainer.state)
            world.broadcast(trainer.state.values())
            self._train(trainer, record, held_out, sum(costs[item].tokens for item in training))
            if not world.is_main:
                return None
            folder.save_drafter(trainer.student.raw_config, trainer.tensors | trainer.student.fixed_tensors())
            draw_curve(record.log, job.out / CURVE_FILE)
            report = self._report(record, costs, sum(tensor.numel() for tensor in trainer.tensors.values()))
            del trainer  # the target needs its memory
            self._show("Measuring", 0, f"{len(held_out)} held-out prompts")
            report["held_out"] = tokens_per_round(self._with_new_drafter(report), self._store, held_out)
            folder.finish(report, model_card(report, on_hub=not job.source.files.local))
            return report

    def compare(self, report: Mapping[str, Any]) -> Comparison | str:
        """The finished drafter against the automatic one, or the reason why this run allows no comparison.

        It needs no other process. The result is added to the report's file, and reused if it left nothing out and
        neither it nor the drafter has changed.
        """
        weights = self._job.out / WEIGHTS_FILE
        with suppress(KeyError, TypeError):
            stored = Comparison(**report["comparison"])
            intact = report["comparison_checksum"] == comparison_checksum(asdict(stored), weights)
            if intact and len(stored.pairs) >= LEAST_SAMPLES and not stored.unavailable:
                return stored
        unseen = report["unseen_prompts"]
        if len(unseen) < LEAST_SAMPLES:
            return (
                f"a verdict needs {LEAST_SAMPLES} prompts that were not trained on, and this run has {len(unseen)} on "
                f"record. That takes at least {_HELD_OUT_EVERY * (LEAST_SAMPLES - 1) + 1} prompts in all"
            )
        items, settings = self._job.items, self._settings
        comparison = compare_with_auto(
            self._with_new_drafter(report),
            self._warm_up(report),
            [items[index].prompt for index in unseen],
            SamplingParams(temperature=settings.temperature, max_tokens=settings.max_tokens, seed=settings.seed),
            time_limit(self._job.budget.minutes or report["data"]["minutes"] + report["minutes"]),
        )
        try:
            checksum = comparison_checksum(asdict(comparison), weights)
            self._folder.save_report({**report, "comparison": asdict(comparison), "comparison_checksum": checksum})
        except DraftwoodError as error:
            warn(f"The comparison is not stored. {error}")
        return comparison

    def _warm_up(self, report: Mapping[str, Any]) -> Sequence[int]:
        """The shortest prompt that the comparison does not time."""
        timed = set(report["unseen_prompts"])
        return min((item.tokens for index, item in enumerate(self._job.items) if index not in timed), key=len)

    def _with_new_drafter(self, report: Mapping[str, Any]) -> LoadedModel:
        """Its KV cache is no larger than needed, which leaves memory for the drafter that it is compared with."""
        if self._measured is None:
            job = self._job
            prompts = [self._warm_up(report), *(job.items[index].tokens for index in report["unseen_prompts"])]
            kv_tokens = kv_tokens_needed(prompts, self._settings.max_tokens, job.source.config.context)
            self._measured = LoadedModel(
                job.source, [], LoadOptions(job.out, str(self._world.device), kv_tokens=kv_tokens)
            )
        return self._measured

    def _require_same(self, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        for name, value in wanted.items():
            if stored.get(name) != value:
                was = _DIGEST_MISMATCHES.get(name) or f"the {name.replace('_', ' ')} {stored.get(name)}"
                raise DraftwoodError(
                    f"{self._job.out} holds a run with {was}. Repeat its command, or give a new --out."
                )

    def _answers(self, record: RunRecord | None) -> tuple[RunRecord, dict[EncodedPrompt, AnswerCost]]:
        """Once training has begun, its answers are fixed, and any that were deleted or damaged are made again."""
        minutes = self._job.budget.minutes
        name = str(self._job.out.resolve())
        items = [self._job.items[index] for index in record.answers] if record else self._job.items
        seconds = 60 * minutes * _ANSWERING_SHARE if minutes and not record else math.inf
        found = gather_answers(self._store, items, seconds, name, self._target, self._world, self._show)
        costs = {item: cost for item, cost in zip(items, found, strict=True) if cost}
        indices = record.answers if record else range(len(items))
        usable = [index for index, each in zip(indices, found, strict=True) if each and each.tokens >= _SHORTEST_ANSWER]
        if len(usable) < 2:
            raise DraftwoodError(
                f"Only {len(usable)} of the prompts got an answer of {_SHORTEST_ANSWER} tokens or more. "
                "Training needs 2, one of them to hold out: give more prompts."
            )
        if record:  # an answer that was made again may have become too short
            return replace(record, answers=usable), costs
        own_seconds = sum(each.seconds for each in costs.values() if each.run == name)
        return RunRecord(self._identity, usable, own_seconds), costs

    def _split(self, indices: Sequence[int]) -> tuple[list[EncodedPrompt], list[EncodedPrompt]]:
        """The training prompts and the held-out ones."""
        items = self._job.items
        held_out = _held_out(indices)
        return [items[index] for index in indices if index not in held_out], [items[index] for index in held_out]

    def _unseen(self, answered: Sequence[int]) -> list[int]:
        """The prompts to compare on: the held-out ones, and then any that the budget left unanswered."""
        unanswered = sorted(set(range(len(self._job.items))).difference(answered))
        return [*_held_out(answered), *unanswered][:_MAX_HELD_OUT]

    def _train(self, trainer: Trainer, record: RunRecord, held_out: Sequence[EncodedPrompt], tokens: int) -> None:
        job, settings, world = self._job, self._settings, self._world
        steps = job.budget.steps or math.ceil(_EPOCHS * tokens / (settings.batch * settings.anchors))
        seconds = math.inf
        if job.budget.minutes:
            total = 60 * job.budget.minutes
            # The last batch of answers can overrun their share, so training is promised as large a share.
            seconds = max(total - record.answering_seconds, total * _ANSWERING_SHARE)

        def progress() -> float:
            return max(record.step / steps, record.seconds / seconds)

        saved = time.monotonic()
        started = saved - record.seconds
        losses = []
        while (before := progress()) < 1:
            losses.append(trainer.step(record.step, before))
            record.step = record.step + 1
            record.seconds = world.from_main(time.monotonic() - started)
            if not world.is_main:
                continue
            self._show("Training", progress(), f"step {record.step}, loss {losses[-1]:.3f}")
            held_out_loss = None
            if _is_due(_EVALUATIONS, before, progress()):
                answers = [self._store.load(item.tokens) for item in held_out[:_EVALUATION_ANSWERS]]
                held_out_loss = round(trainer.loss_on(answers), 4)
                log.info("Step %d, %.0f%%: held-out loss %.3f", record.step, 100 * min(progress(), 1), held_out_loss)
            if held_out_loss is not None or _is_due(_LOG_ROWS, before, progress()):
                record.log.append(
                    [record.step, round(record.seconds, 1), round(sum(losses) / len(losses), 4), held_out_loss]
                )
                losses.clear()
            if record.step == 1 or progress() >= 1 or time.monotonic() - saved >= job.save_seconds:
                self._folder.save_state(record, trainer.state)
                saved = time.monotonic()

    def _report(self, record: RunRecord, costs: Mapping[EncodedPrompt, AnswerCost], parameters: int) -> dict[str, Any]:
        job = self._job
        device = self._world.device
        training, _ = self._split(record.answers)
        if device.type == "cuda":
            processor = torch.cuda.get_device_name(device)
        else:
            processor = f"{machine.processor_name()}, {torch.get_num_threads()} threads"
        return {
            "identity": self._identity,
            "budget": asdict(job.budget),
            "command": job.command,
            "out": str(job.out),
            "data": {
                "file": job.data_name,
                "credit": job.credit,
                "answers": dict(Counter(item.category for item in training).most_common()),
                "tokens": sum(costs[item].tokens for item in training),
                "minutes": round(sum(each.seconds for each in costs.values()) / 60, 1),
            },
            "machine": processor if self._world.size == 1 else f"{self._world.size} processes, each {processor}",
            "parameters": parameters,
            "steps": record.step,
            "minutes": round(record.seconds / 60, 1),
            "unseen_prompts": self._unseen(record.answers),
        }


def _is_due(times: int, before: float, after: float) -> bool:
    """For something done `times` times in a run, evenly spaced: whether a step between these progresses reached one."""
    return int(times * after) > int(times * before)


def _held_out(answered: Sequence[int]) -> Sequence[int]:
    return answered[::_HELD_OUT_EVERY][:_MAX_HELD_OUT]
