"""A drafter in training."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from draftwood.llm.source import Source
from draftwood.models.config import ModelConfig
from draftwood.models.draft_config import spread_taps
from draftwood.models.weights import Shapes
from draftwood.train.objective import Lesson
from draftwood.train.settings import Settings
from draftwood.train.start import TargetTables

Tensors = Mapping[str, Tensor]
_TAPS = 3
_POSITION_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")


class Student(ABC):
    raw_config: dict[str, Any]  # for config.json
    shapes: Shapes  # of the tensors that are trained
    vocabulary: Tensor  # the ascending ids that it can guess
    depth_weights: Tensor  # how much each depth counts, summing to 1
    output_sizes = 1.0, 1.0  # of what attention and the MLP add to the residual stream at the start
    tables: TargetTables

    @abstractmethod
    def logits(self, tensors: Tensors, lesson: Lesson) -> list[Tensor]:
        """Each [anchors, depths, shortlist]. The last are final; any before them are those before a correction."""

    def fixed_tensors(self) -> dict[str, Tensor]:
        """Those that its checkpoint holds beside the trained ones."""
        return {}


def choose_taps(target: ModelConfig) -> tuple[int, ...]:
    """Low, middle and high, the same for every kind, so that all share their answers.

    Never the last layer's output if there is another, since transformers returns that one normalised.
    """
    if target.layers >= 2 * _TAPS:
        return tuple(spread_taps(_TAPS, target.layers))
    return tuple(max(1, round((target.layers - 1) * (index + 1) / _TAPS)) for index in range(_TAPS))


def layer_config(source: Source, settings: Settings) -> dict[str, Any]:
    """The keys that every kind's config.json has."""
    target, raw = source.config, source.files.config
    copied = ("bos_token_id", "eos_token_id", *(() if target.wrapped else _POSITION_KEYS))
    return (
        {"max_position_embeddings": target.context}
        | {key: raw[key] for key in copied if key in raw}
        | {
            "vocab_size": target.vocab_size,
            "hidden_size": target.hidden_size,
            "intermediate_size": settings.mlp_size,
            "num_hidden_layers": settings.layers or 1,
            "num_attention_heads": target.heads,
            "num_key_value_heads": target.cache.heads,
            "head_dim": target.cache.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": target.eps,
            "attention_bias": False,
            "tie_word_embeddings": False,
            "dtype": "bfloat16",
        }
    )


def falling(ratio: float, count: int) -> Tensor:
    weights: Tensor = ratio ** torch.arange(count)
    return weights / weights.sum()
