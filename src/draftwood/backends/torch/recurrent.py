"""Recurrent layers on PyTorch, in float32. They follow a `StatePlan`, as the kernels in csrc/ops/recurrent.h do."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.base import DeltaHeads
from draftwood.cache.recurrent import StatePlan, StateStep
from draftwood.cache.specs import StateSpec

_CHUNK = 64  # tokens of a prefill that are absorbed together


class RecurrentLayer(Protocol):
    spec: StateSpec
    state_shape: tuple[int, ...]
    record_shape: tuple[int, ...]
    outputs: Tensor  # [rows, width], which `absorb` and `step` fill in

    def absorb(self, rows: slice, state: Tensor) -> Tensor:
        """The state after these neighbouring rows."""

    def step(self, row: int, state: Tensor, record: Tensor) -> Tensor:
        """The state after this row, whose record it writes."""

    def replay(self, state: Tensor, record: Tensor) -> Tensor: ...


class Convolution:
    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor) -> None:
        self._x, self._weight, self._bias = x.float(), weight.view(x.shape[1], -1), bias
        channels, kernel_size = self._weight.shape
        self.spec = StateSpec.convolution(channels, kernel_size)
        self.outputs = torch.empty_like(self._x)
        self.state_shape: tuple[int, ...] = (kernel_size - 1, channels)
        self.record_shape: tuple[int, ...] = (1, channels)

    def absorb(self, rows: slice, state: Tensor) -> Tensor:
        inputs = torch.cat([state, self._x[rows]])
        self.outputs[rows] = (inputs.unfold(0, len(state) + 1, 1) * self._weight).sum(2) + self._bias
        return inputs[-len(state) :]

    def step(self, row: int, state: Tensor, record: Tensor) -> Tensor:
        record[:] = self._x[row]
        return self.absorb(slice(row, row + 1), state)

    def replay(self, state: Tensor, record: Tensor) -> Tensor:
        return torch.cat([state[1:], record])


class DeltaRule:
    """With no `beta_inputs` it is Mamba-2, which adds a value to the state without taking the old one out."""

    def __init__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        decay_inputs: Tensor,
        beta_inputs: Tensor | None,
        heads: DeltaHeads,
    ) -> None:
        count, key_dim = len(heads.key_heads), heads.key_dim
        # Each is [heads, rows, width].
        self._queries, self._keys = (
            each.float().view(len(each), -1, key_dim).transpose(0, 1)[list(heads.key_heads)] for each in (queries, keys)
        )
        self._values = values.float().view(len(values), count, -1).transpose(0, 1)
        times = functional.softplus(decay_inputs + heads.decay_biases)
        self._log_decays = (-heads.decay_rates * times).T[..., None]
        self._betas = (times if beta_inputs is None else beta_inputs.float().sigmoid()).T[..., None]
        self._corrects = beta_inputs is not None
        value_dim = self._values.shape[2]
        self.spec = StateSpec.delta_rule(count, key_dim, value_dim)
        self.outputs = self._values.new_empty(values.shape)
        self.state_shape: tuple[int, ...] = (count, key_dim, value_dim)
        self.record_shape: tuple[int, ...] = (count, 1, 1 + key_dim + value_dim)

    def absorb(self, rows: slice, state: Tensor) -> Tensor:
        """All the rows' updates come from one triangular solve."""
        queries, keys, values, log_decays, betas = self._inputs(rows)
        totals = log_decays.cumsum(1)
        between = (totals - totals.mT).tril().exp().tril()  # the decay from each earlier row
        updates = betas * values
        if self._corrects:
            overlaps = betas * between * (keys @ keys.mT)
            first_guess = betas * (values - totals.exp() * (keys @ state))
            updates = torch.linalg.solve_triangular(overlaps, first_guess, upper=False, unitriangular=True)
        outputs = totals.exp() * (queries @ state) + (between * (queries @ keys.mT)) @ updates
        self.outputs[rows] = outputs.transpose(0, 1).flatten(1)
        return torch.baddbmm(totals[:, -1:].exp() * state, (between[:, -1, :, None] * keys).mT, updates)

    def step(self, row: int, state: Tensor, record: Tensor) -> Tensor:
        query, key, value, log_decay, beta = self._inputs(slice(row, row + 1))
        decay = log_decay.exp()
        update = beta * (value - decay * (key @ state) if self._corrects else value)
        record[:] = torch.cat([decay, key, update], 2)
        state = self.replay(state, record)
        self.outputs[row] = (query @ state).flatten()
        return state

    def replay(self, state: Tensor, record: Tensor) -> Tensor:
        decay, key, update = record.tensor_split([1, 1 + state.shape[1]], 2)
        return torch.addcmul(decay * state, key.mT, update)

    def _inputs(self, rows: slice) -> list[Tensor]:
        return [each[:, rows] for each in (self._queries, self._keys, self._values, self._log_decays, self._betas)]


class Recurrences:
    """The recurrent layers of one forward pass. Each takes the next part of every state and record."""

    def __init__(
        self, plans: Sequence[StatePlan], first_rows: Sequence[int], states: Sequence[Tensor], records: Sequence[Tensor]
    ) -> None:
        self._states = states
        self._records = records
        self._sequences = [
            (plan, list(_runs(plan.steps)), first) for plan, first in zip(plans, first_rows, strict=False)
        ]
        self._used = StateSpec(0, 0)

    def run(self, layer: RecurrentLayer) -> Tensor:
        def record_at(slot: int) -> Tensor:
            return _part(self._records[slot], self._used.record_size, layer.record_shape)

        for plan, runs, first_row in self._sequences:
            stored = [_part(self._states[slot], self._used.state_size, layer.state_shape) for slot in plan.states]
            states = dict(enumerate(stored))
            for (row, record, source, target), length in runs:
                if row < 0:
                    states[target] = layer.replay(states[source], record_at(record))
                elif record < 0:
                    states[target] = layer.absorb(slice(first_row + row, first_row + row + length), states[source])
                else:
                    states[target] = layer.step(first_row + row, states[source], record_at(record))
            for index, memory in enumerate(stored):
                if states[index] is not memory:
                    memory[:] = states[index]
        self._used += layer.spec
        return layer.outputs


def _part(numbers: Tensor, first: int, shape: tuple[int, ...]) -> Tensor:
    return torch.unflatten(numbers[..., first : first + math.prod(shape)], -1, shape)


def _runs(steps: Sequence[StateStep]) -> Iterator[tuple[StateStep, int]]:
    """Joins neighbouring rows that go straight into one state. Gives the first step of each run, and its length."""
    first, length = steps[0], 1
    for step in steps[1:]:
        if first.record < 0 and length < _CHUNK and step == (first.row + length, -1, first.target, first.target):
            length += 1
        else:
            yield first, length
            first, length = step, 1
    yield first, length
