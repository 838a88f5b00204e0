"""One step of training, the same for every kind of drafter and any number of processes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftwood.core.errors import DraftwoodError
from draftwood.loading.source import ModelSource
from draftwood.train.answers import Answer
from draftwood.train.block import BlockStudent
from draftwood.train.corpus import Corpus
from draftwood.train.eagle3 import Eagle3Student
from draftwood.train.objective import Lesson, Lessons
from draftwood.train.optimizer import Optimizer
from draftwood.train.settings import TrainingConfig
from draftwood.train.start import TargetTables, starting_tensors, usual_sizes
from draftwood.train.student import Student
from draftwood.train.world import World

# As shares of the whole run.
_WARM_UP, _COOL_DOWN = 0.02, 0.7
_HAND_OVER = 0.25  # Domino's loss moves from the base logits to the corrected ones
_BASE_SHARE = 0.25  # but not all of it: the base picks the candidates, and some methods read nothing else


class Trainer:
    def __init__(self, source: ModelSource, settings: TrainingConfig, corpus: Corpus, world: World) -> None:
        self._settings, self._corpus, self._world = settings, corpus, world
        tables = TargetTables.read(source, world.device)
        counts, feature_sizes = corpus.survey(source.config.vocab_size)
        commonest = counts.argsort(descending=True, stable=True)
        self.student: Student
        if settings.kind == "eagle3":
            self.student = Eagle3Student(source, settings, tables, commonest[: settings.draft_vocab_size].sort().values)
        else:
            self.student = BlockStudent(source, settings, tables, mask_token=int(commonest[-1]))
        student = self.student
        self.lessons = Lessons(counts, student.vocabulary, settings.anchors, len(student.depth_weights))
        sizes = usual_sizes(student.shapes, tables, feature_sizes, student.output_sizes)
        start = starting_tensors(student.shapes, sizes, tables, settings.seed)
        self.tensors = {name: tensor.to(world.device).requires_grad_() for name, tensor in start.items()}
        for tensor in self.tensors.values():
            tensor.grad = torch.zeros_like(tensor)
        self._optimizer = Optimizer(self.tensors, sizes)

    @property
    def state(self) -> dict[str, Tensor]:
        """All that a step changes, in place."""
        return {f"weights/{name}": tensor.detach() for name, tensor in self.tensors.items()} | self._optimizer.state

    def step(self, done: int, progress: float) -> float:
        """Take the step after `done` of them, at `progress` from 0 to 1. Returns the loss."""
        settings, world = self._settings, self._world
        base_share = max(_BASE_SHARE, 1 - (1 - _BASE_SHARE) * progress / _HAND_OVER)
        totals = torch.zeros(2, device=world.device)  # of the loss, and of the anchors
        for turn in range(done * settings.batch + world.rank, (done + 1) * settings.batch, world.size):
            lesson = self.lessons.make(*self._corpus.draw(turn)).to(world.device)
            losses = self._losses(lesson)
            loss = base_share * losses[0] + (1 - base_share) * losses[-1]
            (loss / (settings.batch * settings.anchors)).backward()
            totals[0] += losses[-1].detach()
            totals[1] += len(lesson.anchors)
        gradients = [tensor.grad for tensor in self.tensors.values() if tensor.grad is not None]
        world.all_reduce([totals, *gradients])
        if not torch.nn.utils.clip_grad_norm_(self.tensors.values(), 1.0).isfinite():
            raise DraftwoodError(f"Training diverged at step {done + 1}. Start again with a lower --learning-rate.")
        ramp = min(1, 0.1 + progress / _WARM_UP, (1 - progress) / _COOL_DOWN)
        self._optimizer.step(done + 1, settings.learning_rate * ramp)
        return float(totals[0] / totals[1])

    @torch.no_grad()
    def loss_on(self, answers: Sequence[Answer]) -> float:
        random = torch.Generator().manual_seed(0)
        lessons = [self.lessons.make(answer, random).to(self._world.device) for answer in answers]
        return sum(float(self._losses(each)[-1]) for each in lessons) / sum(len(each.anchors) for each in lessons)

    def _losses(self, lesson: Lesson) -> list[Tensor]:
        device = self._world.device
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            outputs = self.student.logits(self.tensors, lesson)
        weights = self.student.depth_weights.to(device)
        return [lesson.losses(logits) @ weights for logits in outputs]
