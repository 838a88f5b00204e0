"""The drafters in training, which are distilled from the target: each kind's config, and its logits for an example."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from draftwood.backends.torch.linear import DenseLinear
from draftwood.loading.source import ModelSource
from draftwood.models.config import ModelConfig
from draftwood.models.draft.block import BlockNetwork, block_shapes, parse_block, spread_layers
from draftwood.models.draft.corrections import GruCorrection
from draftwood.models.draft.eagle3 import Eagle3Network, eagle3_shapes, parse_flat_eagle3
from draftwood.train.initialization import CORRECTION_TABLE, TargetTables, rms
from draftwood.train.loss import TrainingExample
from draftwood.train.settings import TrainingConfig
from draftwood.train.tensor_ops import SequenceOps, TensorLoader
from draftwood.weights.source import Shapes

Tensors = Mapping[str, Tensor]
_AUX_LAYERS = 3
_POSITION_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")
# With tied embeddings, a residual stream that is mostly the input embedding confidently predicts the input token.
# So the MLP's output starts this many times larger than the embedding.
_MLP_GAIN = 8
# The loss at depth d is weighted by exp(-d / gamma). DFlash's gamma is 7 for a block of 16, and ours is in proportion.
_GAMMA_PER_SLOT = 7 / 16
_HEAD = "lm_head.weight"  # rows of the target's head, frozen
_STEP_DECAY = 0.8  # each unrolled step's weight in the loss, relative to the step before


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


def _aux_layer_ids(target: ModelConfig) -> list[int]:
    """The same layers as config.json names them: by the index of the layer whose output is read."""
    return [layer - 1 for layer in choose_aux_layers(target)]


def _layer_config(source: ModelSource, settings: TrainingConfig) -> dict[str, Any]:
    """The keys that every kind's config.json has."""
    target = source.config
    layer = source.config.layers[0]
    raw = source.files.config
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


def _geometric_weights(ratio: float, count: int) -> Tensor:
    weights: Tensor = ratio ** torch.arange(count)
    return weights / weights.sum()


class BlockStudent(Student):
    """DFlash and Domino. All of an answer's blocks run in one pass, each attending to the text before it."""

    def __init__(self, source: ModelSource, settings: TrainingConfig, tables: TargetTables, mask_token: int) -> None:
        self.raw_config = _block_config(source, settings, mask_token)
        self.tables = tables
        config = self._config = parse_block(self.raw_config, "the new drafter", source.config)
        self.shapes = block_shapes(config)
        self.vocabulary = torch.arange(source.config.vocab_size)
        embedding_rms = float(rms(tables.embedding[:4096]))
        self.output_scales = embedding_rms, _MLP_GAIN * embedding_rms
        self.depth_weights = _geometric_weights(math.exp(-1 / (_GAMMA_PER_SLOT * config.block_size)), config.depth)

    def logits(self, tensors: Tensors, example: TrainingExample) -> list[Tensor]:
        config, anchors = self._config, example.anchors
        head = DenseLinear.of(self.tables.head[example.sampled_vocab].float())
        network = BlockNetwork(config, TensorLoader(tensors), DenseLinear.of(self.tables.embedding), head)
        ops = SequenceOps(config.backbone.layers[0].head_dim)
        context = torch.arange(int(anchors[-1]), device=anchors.device)
        network.store_context(ops.at(context), example.features[: len(context)].float())

        slots = torch.arange(config.block_size, device=anchors.device)
        tokens = torch.where(slots == 0, example.tokens[anchors, None], config.mask_token)
        # Each row attends to the context before its anchor, and to the whole of its own block.
        row_anchors = anchors.repeat_interleave(config.block_size)[:, None]
        visible = torch.cat([context < row_anchors, row_anchors == row_anchors.T], 1)
        outputs = network.draft(ops.at((anchors[:, None] + slots).flatten(), tokens.flatten(), visible))
        base, hidden = (each.unflatten(0, tokens.shape)[:, -config.depth :] for each in outputs)
        return [base, self._corrected(ops, tensors, example, base, hidden)] if config.correction_size else [base]

    def _corrected(
        self, ops: SequenceOps, tensors: Tensors, example: TrainingExample, base: Tensor, hidden: Tensor
    ) -> Tensor:
        """Teacher forcing: the GRU is fed the true tokens, never its own drafts."""
        config = self._config
        sampled = {**tensors, CORRECTION_TABLE: tensors[CORRECTION_TABLE][example.sampled_vocab]}
        correction = GruCorrection(config, TensorLoader(sampled), DenseLinear.of(self.tables.embedding))
        embedded = self.tables.embedding[example.teacher_tokens(config.depth)].float()
        state = hidden.new_zeros(len(hidden), config.gru_size)
        codes = list[Tensor]()
        for token, row in zip(embedded.unbind(1), hidden.unbind(1), strict=True):
            code, state = correction.step(ops, token, row, state)
            codes.append(code if len(codes) >= config.uncorrected_depths else torch.zeros_like(code))
        corrected: Tensor = correction.apply(ops, base, torch.stack(codes, 1))[0]
        return corrected


def _block_config(source: ModelSource, settings: TrainingConfig, mask_token: int) -> dict[str, Any]:
    dflash: dict[str, Any] = {
        "mask_token_id": mask_token,
        "target_layer_ids": _aux_layer_ids(source.config),
    }
    if settings.kind == "domino":
        dflash |= {"projector_type": "domino", "shift_label": True, "pure_draft_prefix_len": 1}
        dflash |= {"gru_hidden_dim": settings.gru_size, "emb_dim": settings.correction_size}
    return _layer_config(source, settings) | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "layer_types": ["full_attention"] * settings.layers,
        "sliding_window": None,
        "num_target_layers": source.config.num_layers,
        "block_size": settings.block_size,
        "dflash_config": dflash,
    }


class Eagle3Student(Student):
    """EAGLE-3. It is unrolled from each anchor as at inference, with teacher forcing."""

    def __init__(self, source: ModelSource, settings: TrainingConfig, tables: TargetTables, vocabulary: Tensor) -> None:
        self.raw_config = _layer_config(source, settings) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "draft_vocab_size": settings.draft_vocab_size,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": _aux_layer_ids(source.config)},
        }
        self._config = parse_flat_eagle3(self.raw_config, "the new drafter", source.config)
        self.shapes = {name: shape for name, shape in eagle3_shapes(self._config).items() if name != _HEAD}
        self.tables = tables
        self.vocabulary = vocabulary
        self.depth_weights = _geometric_weights(_STEP_DECAY, settings.block_size)

    def logits(self, tensors: Tensors, example: TrainingExample) -> list[Tensor]:
        anchors = example.anchors
        steps = len(self.depth_weights)
        load = TensorLoader({**tensors, _HEAD: self.tables.head[example.sampled_vocab].float()})
        network = Eagle3Network(self._config, load, DenseLinear.of(self.tables.embedding))
        ops = SequenceOps(self._config.backbone.layers[0].head_dim)
        # Position t pairs the feature at t with the token at t + 1, so an anchor's token is at `anchor - 1`.
        positions = torch.arange(int(anchors[-1]), device=anchors.device)
        [fused] = network.fuse(ops, example.features[: len(positions)].float())
        first, feature = network.draft(
            ops.at(positions, example.tokens[positions + 1], positions <= positions[:, None], anchors - 1), fused
        )
        logits = [first]
        visible = positions < anchors[:, None]
        for step, tokens in enumerate(example.teacher_tokens(steps).unbind(1)[1:]):
            visible = torch.cat([visible, anchors == anchors[:, None]], 1)
            later, feature = network.draft(ops.at(anchors + step, tokens, visible), feature)
            logits.append(later)
        return [torch.stack(logits, 1)]

    def fixed_tensors(self) -> dict[str, Tensor]:
        ids = self.vocabulary
        head = self.tables.head.cpu()
        in_vocabulary = torch.zeros(len(head), dtype=torch.bool).index_fill(0, ids, True)
        return {_HEAD: head[ids], "d2t": ids - torch.arange(len(ids)), "t2d": in_vocabulary}
