"""Gated MLPs: a single one, and a mixture of experts."""

from dataclasses import dataclass, replace

import numpy as np

from draftwood.backends.base import Experts, Ops, Value
from draftwood.core.arrays import Floats
from draftwood.models.loader import Loader, TensorShapes, divided, under

MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def mlp_shapes(hidden: int, size: int) -> TensorShapes:
    return {"gate_proj.weight": (size, hidden), "up_proj.weight": (size, hidden), "down_proj.weight": (hidden, size)}


class Mlp:
    def __init__(self, load: Loader, prefix: str, activation: str) -> None:
        self._gate_and_up = load.matrices(f"{prefix}.gate_proj", f"{prefix}.up_proj")
        self._down, self._activation = load.matrix(f"{prefix}.down_proj"), activation

    def __call__(self, ops: Ops, x: Value) -> Value:
        return ops.linear(ops.elementwise(self._activation, *ops.linear(x, self._gate_and_up)), [self._down])[0]


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    top_k: int
    size: int
    normalize: bool  # as in `Experts`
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

    def load(self, load: Loader, prefix: str, activation: str, scales: Floats | None = None) -> Experts:
        matrices = [
            [load.matrix(f"{prefix}.experts.{e}.{name}") for name in MLP_PROJECTIONS] for e in range(self.count)
        ]
        scales = np.ones(self.count) if scales is None else scales
        return Experts(matrices, activation, self.top_k, self.normalize, load.constant(scales))


class MixtureOfExperts:
    """Qwen's sparse MLP: routed experts, and in some models a shared expert."""

    def __init__(self, config: ExpertsConfig, load: Loader, prefix: str, activation: str) -> None:
        self._router = load.matrix(f"{prefix}.gate")
        self._shared_gate = load.matrix(f"{prefix}.shared_expert_gate") if config.shared_size else None
        self._shared = Mlp(load, f"{prefix}.shared_expert", activation) if config.shared_size else None
        self._experts = config.load(load, prefix, activation)

    def __call__(self, ops: Ops, x: Value) -> Value:
        if self._shared is None:
            return ops.experts(x, ops.linear(x, [self._router])[0], self._experts)
        logits, gate = ops.linear(x, [self._router, self._shared_gate])
        shared = ops.gate_rows(self._shared(ops, x), gate)
        return ops.elementwise("add", ops.experts(x, logits, self._experts), shared)
