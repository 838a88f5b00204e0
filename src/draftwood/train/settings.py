"""What a training run is asked for. Sizes that are left out follow from the target."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from draftwood.core.errors import DraftwoodError

if TYPE_CHECKING:
    from draftwood.models.config import ModelConfig

_WEIGHTS_PER_LAYER = 0.7e9  # of the target, for each layer of a block drafter
_MOST_LAYERS = 5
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
    """Named as the command's options are. A 0 stands for a size that is chosen here, or that the kind lacks."""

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
    anchors: int = 32  # places in each answer from which to guess
    learning_rate: float = 0.03  # a step's size, as a share of the weights' own

    def __post_init__(self) -> None:
        for name, kinds in _KINDS_WITH.items():
            if getattr(self, name) and self.kind not in kinds:
                raise DraftwoodError(f"{self.kind} has no --{name.replace('_', '-')}. Leave it out.")

    def sized_for(self, target: "ModelConfig") -> "TrainingConfig":
        hidden, mlp_size = target.hidden_size, target.layers[0].mlp_size
        weights = target.num_layers * hidden * (3 * mlp_size + 3 * hidden)
        layers = min(_MOST_LAYERS, max(1, round(weights / _WEIGHTS_PER_LAYER)))
        defaults = {
            "layers": layers,
            "mlp_size": mlp_size,
            "block_size": 7 if self.kind == "eagle3" else 8 if (self.layers or layers) < 3 else 16,
            "gru_size": min(1024, _whole_vectors(hidden / 4)),
            "correction_size": min(256, _whole_vectors(hidden / 8)),
            "draft_vocab_size": min(target.vocab_size, 32000, max(4096, target.vocab_size // 3)),
        }
        chosen = {name: getattr(self, name) or size for name, size in defaults.items()}
        sizes: dict[str, Any] = {name: size for name, size in chosen.items() if self._has(name)}
        return replace(self, **sizes)

    def _has(self, name: str) -> bool:
        return self.kind in _KINDS_WITH.get(name, (self.kind,))


def _whole_vectors(size: float) -> int:
    return max(1, round(size / 32)) * 32
