"""Training DFlash and Domino. All of an answer's blocks run in one pass, each seeing only what lies before it."""

import math
from typing import Any

import torch
from torch import Tensor

from draftwood.backends.torch.ops import Linear
from draftwood.loading.source import ModelSource
from draftwood.models.draft.block import BlockNetwork, block_shapes
from draftwood.models.draft.config import parse_block
from draftwood.models.draft.corrections import GruCorrection, correction_shapes
from draftwood.train.objective import Lesson
from draftwood.train.settings import TrainingConfig
from draftwood.train.start import CORRECTION_TABLE, TargetTables, rms
from draftwood.train.student import Student, Tensors, choose_aux_layers, falling, layer_config
from draftwood.train.tensor_ops import SequenceOps, TensorLoader

# Where the head is the embedding, a stream that the input dominates predicts that input, and with certainty.
_MLP_GAIN = 8
_DECAY_PER_SLOT = 7 / 16  # the recipe's gamma of 7, for a block of 16


class BlockStudent(Student):
    def __init__(self, source: ModelSource, settings: TrainingConfig, tables: TargetTables, mask_token: int) -> None:
        self.raw_config, self.tables = _public_config(source, settings, mask_token), tables
        config = self._config = parse_block(self.raw_config, "the new drafter", source.config)
        self.shapes = block_shapes(config) | correction_shapes(config)
        self.vocabulary, embedded = torch.arange(source.config.vocab_size), float(rms(tables.embedding[:4096]))
        self.output_sizes = embedded, _MLP_GAIN * embedded
        self.depth_weights = falling(math.exp(-1 / (_DECAY_PER_SLOT * config.block_size)), config.depth)

    def logits(self, tensors: Tensors, lesson: Lesson) -> list[Tensor]:
        config, anchors = self._config, lesson.anchors
        head = Linear(self.tables.head[lesson.shortlist].float())
        network = BlockNetwork(config, TensorLoader(tensors), Linear(self.tables.embedding), head)
        ops = SequenceOps(config.backbone.layers[0].head_dim)
        context = torch.arange(int(anchors[-1]), device=anchors.device)
        network.store_context(ops.at(context), lesson.features[: len(context)].float())

        slots = torch.arange(config.block_size, device=anchors.device)
        tokens = torch.where(slots == 0, lesson.tokens[anchors, None], config.mask_token)
        owners = anchors.repeat_interleave(config.block_size)[:, None]
        visible = torch.cat([context < owners, owners == owners.T], 1)
        outputs = network.draft(ops.at((anchors[:, None] + slots).flatten(), tokens.flatten(), visible))
        base, hidden = (each.unflatten(0, tokens.shape)[:, -config.depth :] for each in outputs)
        return [base, self._corrected(ops, tensors, lesson, base, hidden)] if config.correction_size else [base]

    def _corrected(self, ops: SequenceOps, tensors: Tensors, lesson: Lesson, base: Tensor, hidden: Tensor) -> Tensor:
        """The GRU reads the true tokens, never its own guesses."""
        config = self._config
        listed = {**tensors, CORRECTION_TABLE: tensors[CORRECTION_TABLE][lesson.shortlist]}
        correction = GruCorrection(config, TensorLoader(listed), Linear(self.tables.embedding))
        embedded = self.tables.embedding[lesson.following(config.depth)].float()
        state, codes = hidden.new_zeros(len(hidden), config.gru_size), list[Tensor]()
        for token, row in zip(embedded.unbind(1), hidden.unbind(1), strict=True):
            code, state = correction.step(ops, token, row, state)
            codes.append(code if len(codes) >= config.uncorrected_depths else torch.zeros_like(code))
        corrected: Tensor = correction.apply(ops, base, torch.stack(codes, 1))[0]
        return corrected


def _public_config(source: ModelSource, settings: TrainingConfig, mask_token: int) -> dict[str, Any]:
    own: dict[str, Any] = {
        "mask_token_id": mask_token,
        "target_layer_ids": [layer - 1 for layer in choose_aux_layers(source.config)],
    }
    if settings.kind == "domino":
        own |= {"projector_type": "domino", "shift_label": True, "pure_draft_prefix_len": 1}
        own |= {"gru_hidden_dim": settings.gru_size, "emb_dim": settings.correction_size}
    return layer_config(source, settings) | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "layer_types": ["full_attention"] * settings.layers,
        "sliding_window": None,
        "num_target_layers": source.config.num_layers,
        "block_size": settings.block_size,
        "dflash_config": own,
    }
