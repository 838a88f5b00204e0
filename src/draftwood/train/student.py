"""A drafter in training: the student that is distilled from the target."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from draftwood.loading.source import ModelSource
from draftwood.models.config import ModelConfig
from draftwood.models.draft.block_config import spread_layers
from draftwood.train.initialization import TargetTables
from draftwood.train.objective import TrainingExample
from draftwood.train.settings import TrainingConfig
from draftwood.weights.source import Shapes

Tensors = Mapping[str, Tensor]
_AUX_LAYERS = 3
_POSITION_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")


class Student(ABC):
    raw_config: dict[str, Any]  # for config.json
    shapes: Shapes  # of the tensors that are trained
    vocabulary: Tensor  # the ascending ids that it can draft
    depth_weights: Tensor  # how much each depth counts, summing to 1
    output_scales = 1.0, 1.0  # the initial RMS of what attention and the MLP add to the residual stream
    tables: TargetTables

    @abstractmethod
    def logits(self, tensors: Tensors, example: TrainingExample) -> list[Tensor]:
        """Each [anchors, depths, sampled_vocab]. Domino gives its base logits first; the last entry is always final."""

    def fixed_tensors(self) -> dict[str, Tensor]:
        """The untrained tensors that its checkpoint also holds."""
        return {}


def choose_aux_layers(target: ModelConfig) -> tuple[int, ...]:
    """A low, a middle and a high layer, the same for every kind of drafter so that all can share cached answers.

    Never the last layer's output if there is another, since engines differ on whether that one is normalised.
    """
    if target.num_layers >= 2 * _AUX_LAYERS:
        return tuple(spread_layers(_AUX_LAYERS, target.num_layers))
    return tuple(max(1, round((target.num_layers - 1) * (index + 1) / _AUX_LAYERS)) for index in range(_AUX_LAYERS))


def aux_layer_ids(target: ModelConfig) -> list[int]:
    """The same layers as config.json names them: by the index of the layer whose output is read."""
    return [layer - 1 for layer in choose_aux_layers(target)]


def layer_config(source: ModelSource, settings: TrainingConfig) -> dict[str, Any]:
    """The keys that every kind's config.json has."""
    target, layer, raw = source.config, source.config.layers[0], source.files.config
    copied = ("bos_token_id", "eos_token_id", *(_POSITION_KEYS if target.llama_like and not target.wrapped else ()))
    return (
        {"max_position_embeddings": target.context}
        | {key: raw[key] for key in copied if key in raw}
        | {
            "vocab_size": target.vocab_size,
            "hidden_size": target.hidden_size,
            "intermediate_size": settings.mlp_size,
            "num_hidden_layers": settings.layers or 1,
            "num_attention_heads": layer.heads,
            "num_key_value_heads": layer.kv_heads,
            "head_dim": layer.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": target.eps,
            "attention_bias": False,
            "tie_word_embeddings": False,
            "dtype": "bfloat16",
        }
    )


def geometric_weights(ratio: float, count: int) -> Tensor:
    weights: Tensor = ratio ** torch.arange(count)
    return weights / weights.sum()
