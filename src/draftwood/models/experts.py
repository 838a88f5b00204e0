"""MLPs: a single one, and a mixture of experts."""

import math
from dataclasses import dataclass, replace

import numpy as np

from draftwood.backends.base import Experts, Ops, Router, Value
from draftwood.models.loader import Loader, TensorShapes, divided, under

MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_CHOICE_BIAS = "gate.e_score_correction_bias"


def _input_projections(activation: str) -> tuple[str, ...]:
    return ("up_proj",) if activation == "relu2" else ("gate_proj", "up_proj")


def mlp_shapes(hidden: int, size: int, activation: str = "swiglu") -> TensorShapes:
    inputs = {f"{name}.weight": (size, hidden) for name in _input_projections(activation)}
    return {**inputs, "down_proj.weight": (hidden, size)}


class Mlp:
    def __init__(self, load: Loader, prefix: str, activation: str) -> None:
        self._inputs = load.linear(*(f"{prefix}.{name}" for name in _input_projections(activation)))
        self._down = load.linear(f"{prefix}.down_proj")
        self._activation = activation

    def __call__(self, ops: Ops, x: Value) -> Value:
        return self._down(ops, ops.elementwise(self._activation, *self._inputs(ops, x)))[0]


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    top_k: int
    size: int
    normalize: bool  # this and the next three are as in `Router`
    sigmoid: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # on the routed experts' weights
    shared_size: int = 0  # of an expert that every token uses
    shared_gate: bool = False  # whether that one is behind a gate of its own
    latent_size: int = 0  # if set, the routed experts work on a projection of this width

    @property
    def sizes(self) -> list[int]:
        latent = [self.latent_size] if self.latent_size else []
        return [self.count, self.top_k, self.size, int(self.normalize), self.shared_size, *latent]

    def expert_parameters(self, hidden: int, activation: str) -> int:
        return sum(map(math.prod, mlp_shapes(self.latent_size or hidden, self.size, activation).values()))

    def shapes(self, hidden: int, activation: str = "swiglu") -> TensorShapes:
        """The tensors of the routed experts."""
        each = mlp_shapes(self.latent_size or hidden, self.size, activation)
        return {f"experts.{expert}.{name}": shape for expert in range(self.count) for name, shape in each.items()}

    def block_shapes(self, hidden: int, activation: str) -> TensorShapes:
        """The tensors of a whole `MixtureOfExperts`."""
        shapes = {"gate.weight": (self.count, hidden), **self.shapes(hidden, activation)}
        if self.sigmoid:
            shapes[_CHOICE_BIAS] = (self.count,)
        if self.latent_size:
            shapes["fc1_latent_proj.weight"] = (self.latent_size, hidden)
            shapes["fc2_latent_proj.weight"] = (hidden, self.latent_size)
        if self.shared_size:
            shapes |= under("shared_expert", mlp_shapes(hidden, self.shared_size, activation))
        if self.shared_gate:
            shapes["shared_expert_gate.weight"] = (1, hidden)
        return shapes

    def fused(self, prefix: str) -> dict[str, list[str]]:
        """As in `LayerConfig.fused`. Checkpoints often stack all experts in one tensor."""
        stacks = {"gate_up_proj": MLP_PROJECTIONS[:2], **{name: (name,) for name in MLP_PROJECTIONS}}
        return {
            f"{prefix}.experts.{stack}": [
                f"{prefix}.experts.{e}.{name}.weight" for e in range(self.count) for name in names
            ]
            for stack, names in stacks.items()
        }

    def shard(self, ranks: int) -> "ExpertsConfig":
        """Each rank has a part of every expert, so all have the same work whichever the router picks."""
        size = divided(self.size, ranks, "an expert's intermediate size")
        shared_size = divided(self.shared_size, ranks, "the shared expert's intermediate size")
        return replace(self, size=size, shared_size=shared_size)


class RoutedExperts:
    def __init__(self, config: ExpertsConfig, load: Loader, prefix: str, activation: str) -> None:
        names = [f"{prefix}.experts.{expert}" for expert in range(config.count)]
        projections = _input_projections(activation)
        inputs = load.matrices(*(f"{name}.{projection}" for name in names for projection in projections))
        downs = load.matrices(*(f"{name}.down_proj" for name in names))
        by_projection = (inputs[index :: len(projections)] for index in range(len(projections)))
        self._experts = Experts(list(zip(*by_projection, downs, strict=True)), activation)
        self._sum_over_ranks = load.sum_over_ranks()

    def __call__(self, ops: Ops, x: Value, ids: Value, weights: Value) -> Value:
        return self._sum_over_ranks(ops.experts(x, ids, weights, self._experts))


class MixtureOfExperts:
    """A router and its experts, and in some models a shared expert."""

    def __init__(self, config: ExpertsConfig, load: Loader, prefix: str, activation: str) -> None:
        self._gates = load.linear(f"{prefix}.gate", *[f"{prefix}.shared_expert_gate"] * config.shared_gate)
        scales = load.constant(np.full(config.count, config.scale))
        bias = load.constant(load.numbers(f"{prefix}.{_CHOICE_BIAS}")) if config.sigmoid else None
        groups = config.groups, config.top_groups
        self._router = Router(config.top_k, config.normalize, scales, config.sigmoid, bias, *groups)
        self._shared = Mlp(load, f"{prefix}.shared_expert", activation) if config.shared_size else None
        self._to_latent = load.linear(f"{prefix}.fc1_latent_proj") if config.latent_size else None
        self._experts = RoutedExperts(config, load, prefix, activation)
        self._from_latent = load.linear(f"{prefix}.fc2_latent_proj") if config.latent_size else None

    def __call__(self, ops: Ops, x: Value) -> Value:
        logits, *shared_gate = self._gates(ops, x)
        inputs = self._to_latent(ops, x)[0] if self._to_latent else x
        routed = self._experts(ops, inputs, *ops.route(logits, self._router))
        routed = self._from_latent(ops, routed)[0] if self._from_latent else routed
        if self._shared is None:
            return routed
        shared = self._shared(ops, x)
        return ops.elementwise("add", routed, ops.gate_rows(shared, *shared_gate) if shared_gate else shared)
