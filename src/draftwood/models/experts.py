"""Gated MLPs: a single one, and a mixture of experts."""

from dataclasses import dataclass, replace

import numpy as np

from draftwood.backends.base import Experts, Ops, Router, Value
from draftwood.models.loader import Loader, TensorShapes, divided, under

MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def mlp_shapes(hidden: int, size: int) -> TensorShapes:
    return {"gate_proj.weight": (size, hidden), "up_proj.weight": (size, hidden), "down_proj.weight": (hidden, size)}


class Mlp:
    def __init__(self, load: Loader, prefix: str, activation: str) -> None:
        self._gate_and_up = load.linear(f"{prefix}.gate_proj", f"{prefix}.up_proj")
        self._down = load.linear(f"{prefix}.down_proj")
        self._activation = activation

    def __call__(self, ops: Ops, x: Value) -> Value:
        return self._down(ops, ops.elementwise(self._activation, *self._gate_and_up(ops, x)))[0]


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    top_k: int
    size: int
    normalize: bool  # as in `Router`
    shared_size: int = 0  # of an expert that every token uses, behind a gate of its own

    def shapes(self, hidden: int) -> TensorShapes:
        """The tensors of the routed experts."""
        each = mlp_shapes(hidden, self.size)
        return {f"experts.{expert}.{name}": shape for expert in range(self.count) for name, shape in each.items()}

    def block_shapes(self, hidden: int) -> TensorShapes:
        """The tensors of a whole `MixtureOfExperts`."""
        shapes = {"gate.weight": (self.count, hidden), **self.shapes(hidden)}
        if not self.shared_size:
            return shapes
        shared = under("shared_expert", mlp_shapes(hidden, self.shared_size))
        return shapes | shared | {"shared_expert_gate.weight": (1, hidden)}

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
        inputs = load.matrices(*(f"{name}.{projection}" for name in names for projection in MLP_PROJECTIONS[:2]))
        downs = load.matrices(*(f"{name}.down_proj" for name in names))
        self._experts = Experts(list(zip(inputs[::2], inputs[1::2], downs, strict=True)), activation)
        self._sum_over_ranks = load.sum_over_ranks()

    def __call__(self, ops: Ops, x: Value, ids: Value, weights: Value) -> Value:
        return self._sum_over_ranks(ops.experts(x, ids, weights, self._experts))


class MixtureOfExperts:
    """Qwen's sparse MLP: routed experts, and in some models a shared expert."""

    def __init__(self, config: ExpertsConfig, load: Loader, prefix: str, activation: str) -> None:
        self._gates = load.linear(f"{prefix}.gate", *[f"{prefix}.shared_expert_gate"] * bool(config.shared_size))
        self._router = Router(config.top_k, config.normalize, load.constant(np.ones(config.count)))
        self._shared = Mlp(load, f"{prefix}.shared_expert", activation) if config.shared_size else None
        self._experts = RoutedExperts(config, load, prefix, activation)

    def __call__(self, ops: Ops, x: Value) -> Value:
        logits, *shared_gate = self._gates(ops, x)
        routed = self._experts(ops, x, *ops.route(logits, self._router))
        if self._shared is None:
            return routed
        return ops.elementwise("add", routed, ops.gate_rows(self._shared(ops, x), *shared_gate))
