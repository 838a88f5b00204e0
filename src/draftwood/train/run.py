"""A whole training run: answer, train, export, measure. The same command resumes it from wherever it stopped."""

import gc
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from draftwood.backends import machine
from draftwood.core.errors import DraftwoodError
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.train.answers import AnswerCost, AnswerStore, digest
from draftwood.train.card import model_card
from draftwood.train.corpus import Corpus
from draftwood.train.folder import RunFolder, RunRecord
from draftwood.train.gathering import ShowProgress, gather_answers
from draftwood.train.held_out import tokens_per_round
from draftwood.train.mix import EncodedPrompt
from draftwood.train.settings import Budget, TrainingConfig
from draftwood.train.student import choose_aux_layers
from draftwood.train.trainer import Trainer
from draftwood.train.world import World

_ANSWERING_SHARE = 0.4  # of the minutes
_EPOCHS = 6  # times that each answer token is an anchor, unless a budget says otherwise
_HELD_OUT_EVERY, _MAX_HELD_OUT = 20, 48
_SHORTEST_ANSWER = 2  # an anchor, and a token to predict
_EVALUATIONS = 20  # of the held-out loss, per run
_EVALUATION_ANSWERS = 16
_LOG_ROWS = 1000
_DIGEST_MISMATCHES = {"data": "other prompts", "weights": "other weights of the model"}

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
        self._job, self._world, self._show, self._folder = job, world, show, RunFolder(job.out)
        source = job.source
        settings = self._settings = job.settings.sized_for(source.config)
        if settings.draft_vocab_size > source.config.vocab_size:
            raise DraftwoodError(f"--draft-vocab-size can be at most the model's {source.config.vocab_size}.")
        if settings.batch < world.size:
            raise DraftwoodError(f"A batch of {settings.batch} cannot occupy {world.size} processes. Raise --batch.")
        aux_layers = choose_aux_layers(source.config)
        self._store = AnswerStore(job.cache, source, aux_layers, settings.max_tokens, settings.temperature)
        data = digest([(item.tokens, item.category) for item in job.items])
        self._identity = {"model": source.name, **asdict(settings), "data": data, "weights": source.files.fingerprint()}

    def complete(self, draw_curve: Callable[[list[list[Any]]], None]) -> dict[str, Any] | None:
        """Run every stage that is left. Only the main process returns the report."""
        job, world, folder = self._job, self._world, self._folder
        with folder.locked() if world.is_main else nullcontext():
            stored = (folder.finished(), folder.record()) if world.is_main else (None, None)
            report, record = world.all_gather(stored)[0]
            if report:
                self._require_same(report["identity"] | report["budget"], asdict(job.budget))
                log.info("%s is already trained.", folder.path)
                return report if world.is_main else None
            if record:
                self._require_same(record.identity, {})
                log.info("Continuing from step %d.", record.step)
            record, costs = self._answers(record)
            gc.collect()  # frees the target's memory
            training, held_out = self._split(record.answers)
            trainer = Trainer(job.source, self._settings, Corpus(self._store, training, self._settings.seed), world)
            if record.step and world.is_main:
                folder.restore(trainer.state)
            world.broadcast(trainer.state.values())
            self._train(trainer, record, held_out, sum(costs[item].tokens for item in training))
            if not world.is_main:
                return None
            folder.save_drafter(trainer.student.raw_config, trainer.tensors | trainer.student.fixed_tensors())
            draw_curve(record.log)
            report = self._report(record, costs, sum(tensor.numel() for tensor in trainer.tensors.values()))
            del trainer  # the target needs its memory
            self._show("Measuring", 0, f"{len(held_out)} held-out prompts")
            report["held_out"] = tokens_per_round(self._load(folder.path), self._store, held_out)
            folder.finish(report, model_card(report, on_hub=not job.source.files.local))
            return report

    def _load(self, drafter: Path | str = "auto") -> LoadedModel:
        return LoadedModel(self._job.source, [], LoadOptions(drafter, str(self._world.device)))

    def _require_same(self, stored: Mapping[str, Any], extra: Mapping[str, Any]) -> None:
        for name, value in (self._identity | dict(extra)).items():
            if stored.get(name) != value:
                was = _DIGEST_MISMATCHES.get(name) or f"the {name.replace('_', ' ')} {stored.get(name)}"
                raise DraftwoodError(
                    f"{self._job.out} holds a run with {was}. Repeat its command, or give a new --out."
                )

    def _answers(self, record: RunRecord | None) -> tuple[RunRecord, dict[EncodedPrompt, AnswerCost]]:
        """Once training has begun, its answers are fixed, and any that were deleted are made again."""
        minutes, name = self._job.budget.minutes, str(self._job.out.resolve())
        items = [self._job.items[index] for index in record.answers] if record else self._job.items
        seconds = 60 * minutes * _ANSWERING_SHARE if minutes and not record else math.inf
        found = gather_answers(self._store, items, seconds, name, self._load, self._world, self._show)
        costs = {item: cost for item, cost in zip(items, found, strict=True) if cost}
        if record is None:
            usable = [index for index, each in enumerate(found) if each and each.tokens >= _SHORTEST_ANSWER]
            if len(usable) < 2:
                raise DraftwoodError(
                    f"Only {len(usable)} of the prompts got an answer of {_SHORTEST_ANSWER} tokens or more. "
                    "Training needs 2, one of them to hold out: give more prompts."
                )
            record = RunRecord(self._identity, usable, sum(each.seconds for each in costs.values() if each.run == name))
        return record, costs

    def _split(self, indices: Sequence[int]) -> tuple[list[EncodedPrompt], list[EncodedPrompt]]:
        """The training prompts and the held-out ones."""
        items, held_out = self._job.items, indices[::_HELD_OUT_EVERY][:_MAX_HELD_OUT]
        return [items[index] for index in indices if index not in held_out], [items[index] for index in held_out]

    def _train(self, trainer: Trainer, record: RunRecord, held_out: Sequence[EncodedPrompt], tokens: int) -> None:
        job, settings, world = self._job, self._settings, self._world
        steps = job.budget.steps or math.ceil(_EPOCHS * tokens / (settings.batch * settings.anchors))
        seconds = math.inf
        if job.budget.minutes:  # a last batch of answers can overrun its share
            total = 60 * job.budget.minutes
            seconds = max(total - record.answering_seconds, total * _ANSWERING_SHARE)

        def progress() -> float:
            return max(record.step / steps, record.seconds / seconds)

        saved = time.monotonic()
        started, losses = saved - record.seconds, []
        while (before := progress()) < 1:
            losses.append(trainer.step(record.step, before))
            record.step, record.seconds = record.step + 1, world.all_gather(time.monotonic() - started)[0]
            if not world.is_main:
                continue
            self._show("Training", progress(), f"step {record.step}, loss {losses[-1]:.3f}")
            held_out_loss = None
            if int(_EVALUATIONS * progress()) > int(_EVALUATIONS * before):
                held_out_loss = round(
                    trainer.loss_on([self._store.load(each.tokens) for each in held_out[:_EVALUATION_ANSWERS]]), 4
                )
                log.info("Step %d, %.0f%%: held-out loss %.3f", record.step, 100 * min(progress(), 1), held_out_loss)
            if held_out_loss is not None or int(_LOG_ROWS * progress()) > int(_LOG_ROWS * before):
                record.log.append(
                    [record.step, round(record.seconds, 1), round(sum(losses) / len(losses), 4), held_out_loss]
                )
                losses.clear()
            if record.step == 1 or progress() >= 1 or time.monotonic() - saved >= job.save_seconds:
                self._folder.save_state(record, trainer.state)
                saved = time.monotonic()

    def _report(self, record: RunRecord, costs: Mapping[EncodedPrompt, AnswerCost], parameters: int) -> dict[str, Any]:
        job, device, (training, _) = self._job, self._world.device, self._split(record.answers)
        processor = f"{machine.processor_name()}, {torch.get_num_threads()} threads"
        processor = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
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
        }
