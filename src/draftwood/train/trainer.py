"""One step of training, the same for every kind of drafter and any number of processes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftwood.core.errors import DraftwoodError
from draftwood.loading.source import ModelSource
from draftwood.train.dataset import Answer, Dataset
from draftwood.train.distributed import World
from draftwood.train.initialization import TargetTables, initial_tensors, weight_scales
from draftwood.train.loss import ExampleBuilder, TrainingExample
from draftwood.train.optimizer import Optimizer
from draftwood.train.settings import TrainingConfig
from draftwood.train.students import BlockStudent, Eagle3Student, Student

# As shares of the whole run.
_WARM_UP, _COOL_DOWN = 0.02, 0.7
_LOSS_SHIFT = 0.25  # over which Domino's loss moves from the base logits to the corrected ones
# The base logits keep this share of the loss, since they pick the candidates and some methods read nothing else.
_BASE_SHARE = 0.25


class Trainer:
    def __init__(self, source: ModelSource, settings: TrainingConfig, dataset: Dataset, world: World) -> None:
        self._settings, self._dataset, self._world = settings, dataset, world
        tables = TargetTables.read(source, world.device)
        counts, feature_rms = dataset.statistics(source.config.vocab_size)
        commonest = counts.argsort(descending=True, stable=True)
        self.student: Student
        if settings.kind == "eagle3":
            self.student = Eagle3Student(source, settings, tables, commonest[: settings.draft_vocab_size].sort().values)
        else:
            self.student = BlockStudent(source, settings, tables, mask_token=int(commonest[-1]))
        student = self.student
        self.example_builder = ExampleBuilder(counts, student.vocabulary, settings.anchors, len(student.depth_weights))
        scales = weight_scales(student.shapes, tables, feature_rms, student.output_scales)
        start = initial_tensors(student.shapes, scales, tables, settings.seed)
        self.tensors = {name: tensor.to(world.device).requires_grad_() for name, tensor in start.items()}
        for tensor in self.tensors.values():
            tensor.grad = torch.zeros_like(tensor)
        self._optimizer = Optimizer(self.tensors, scales)

    @property
    def state(self) -> dict[str, Tensor]:
        """The weights and the optimiser's state. These are the live tensors, so writing to them restores a run."""
        return {f"weights/{name}": tensor.detach() for name, tensor in self.tensors.items()} | self._optimizer.state

    def step(self, done: int, progress: float) -> float:
        """Take step number `done + 1`, at `progress` from 0 to 1. Returns the loss."""
        settings, world = self._settings, self._world
        base_share = max(_BASE_SHARE, 1 - (1 - _BASE_SHARE) * progress / _LOSS_SHIFT)
        totals = torch.zeros(2, device=world.device)  # of the loss, and of the anchors
        for index in range(done * settings.batch + world.rank, (done + 1) * settings.batch, world.size):
            example = self.example_builder.make(*self._dataset.sample(index)).to(world.device)
            losses = self._losses(example)
            loss = base_share * losses[0] + (1 - base_share) * losses[-1]
            (loss / (settings.batch * settings.anchors)).backward()
            totals[0] += losses[-1].detach()
            totals[1] += len(example.anchors)
        gradients = [tensor.grad for tensor in self.tensors.values() if tensor.grad is not None]
        world.all_reduce([totals, *gradients])
        if not torch.nn.utils.clip_grad_norm_(self.tensors.values(), 1.0).isfinite():
            raise DraftwoodError(f"Training diverged at step {done + 1}. Start again with a lower --learning-rate.")
        schedule = min(1, 0.1 + progress / _WARM_UP, (1 - progress) / _COOL_DOWN)
        self._optimizer.step(done + 1, settings.learning_rate * schedule)
        return float(totals[0] / totals[1])

    @torch.no_grad()
    def loss_on(self, answers: Sequence[Answer]) -> float:
        random = torch.Generator().manual_seed(0)
        examples = [self.example_builder.make(answer, random).to(self._world.device) for answer in answers]
        return sum(float(self._losses(each)[-1]) for each in examples) / sum(len(each.anchors) for each in examples)

    def _losses(self, example: TrainingExample) -> list[Tensor]:
        device = self._world.device
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            outputs = self.student.logits(self.tensors, example)
        weights = self.student.depth_weights.to(device)
        return [example.losses(logits) @ weights for logits in outputs]
