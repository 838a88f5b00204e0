"""The settings of a training run. Sizes that are left out are derived from the target's."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from draftwood.core.errors import DraftwoodError

if TYPE_CHECKING:
    from draftwood.models.config import ModelConfig

_WEIGHTS_PER_LAYER = 0.7e9  # of the target, for each layer of a block drafter
_MAX_LAYERS = 5
_KINDS_WITH = {
    "layers": ("domino", "dflash"),
    "gru_size": ("domino",),
    "correction_size": ("domino",),
    "draft_vocab_size": ("eagle3",),
}


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever is reached first. It may change when a run resumes."""

    minutes: float | None = None  # answering included
    steps: int | None = None


@dataclass(frozen=True)
class TrainingConfig:
    """Fields are named after the command's options. A size of 0 is unset, or does not apply to this kind."""

    kind: str
    max_tokens: int = 256
    temperature: float = 0.0
    seed: int = 0
    layers: int = 0
    mlp_size: int = 0
    block_size: int = 0  # for eagle3, the steps that training unrolls
    gru_size: int = 0
    correction_size: int = 0
    draft_vocab_size: int = 0
    batch: int = 8  # answers per step, over all processes
    anchors: int = 32  # positions in each answer from which to draft
    learning_rate: float = 0.03  # relative to each tensor's typical magnitude

    def __post_init__(self) -> None:
        for name in _KINDS_WITH:
            if getattr(self, name) and not self._has(name):
                raise DraftwoodError(f"{self.kind} has no --{name.replace('_', '-')}. Leave it out.")

    def sized_for(self, target: "ModelConfig") -> "TrainingConfig":
        hidden, mlp_size = target.hidden_size, target.layers[0].mlp_size
        weights = target.num_layers * hidden * (3 * mlp_size + 3 * hidden)
        layers = min(_MAX_LAYERS, max(1, round(weights / _WEIGHTS_PER_LAYER)))
        block_size = 8 if (self.layers or layers) < 3 else 16
        defaults = {
            "layers": layers,
            "mlp_size": mlp_size,
            "block_size": 7 if self.kind == "eagle3" else block_size,
            "gru_size": min(1024, _multiple_of_32(hidden / 4)),
            "correction_size": min(256, _multiple_of_32(hidden / 8)),
            "draft_vocab_size": min(target.vocab_size, 32000, max(4096, target.vocab_size // 3)),
        }
        sizes: dict[str, Any] = {
            name: getattr(self, name) or size for name, size in defaults.items() if self._has(name)
        }
        return replace(self, **sizes)

    def _has(self, name: str) -> bool:
        return name not in _KINDS_WITH or self.kind in _KINDS_WITH[name]


def _multiple_of_32(size: float) -> int:
    return max(1, round(size / 32)) * 32
