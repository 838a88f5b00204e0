"""Training DFlash and Domino. All of an answer's blocks run in one pass, each attending to the text before it."""

import math
from typing import Any

import torch
from torch import Tensor

from draftwood.backends.torch.ops import Linear
from draftwood.loading.source import ModelSource
from draftwood.models.draft.block import BlockNetwork, block_shapes
from draftwood.models.draft.block_config import parse_block
from draftwood.models.draft.corrections import GruCorrection, correction_shapes
from draftwood.train.initialization import CORRECTION_TABLE, TargetTables, rms
from draftwood.train.objective import TrainingExample
from draftwood.train.settings import TrainingConfig
from draftwood.train.student import Student, Tensors, aux_layer_ids, geometric_weights, layer_config
from draftwood.train.tensor_ops import SequenceOps, TensorLoader

# With tied embeddings, a residual stream that is mostly the input embedding confidently predicts the input token.
# So the MLP's output starts this many times larger than the embedding.
_MLP_GAIN = 8
# The loss at depth d is weighted by exp(-d / gamma). DFlash's gamma is 7 for a block of 16, and ours is in proportion.
_GAMMA_PER_SLOT = 7 / 16


class BlockStudent(Student):
    def __init__(self, source: ModelSource, settings: TrainingConfig, tables: TargetTables, mask_token: int) -> None:
        self.raw_config, self.tables = _public_config(source, settings, mask_token), tables
        config = self._config = parse_block(self.raw_config, "the new drafter", source.config)
        self.shapes = block_shapes(config) | correction_shapes(config)
        self.vocabulary, embedding_rms = torch.arange(source.config.vocab_size), float(rms(tables.embedding[:4096]))
        self.output_scales = embedding_rms, _MLP_GAIN * embedding_rms
        self.depth_weights = geometric_weights(math.exp(-1 / (_GAMMA_PER_SLOT * config.block_size)), config.depth)

    def logits(self, tensors: Tensors, example: TrainingExample) -> list[Tensor]:
        config, anchors = self._config, example.anchors
        head = Linear(self.tables.head[example.sampled_vocab].float())
        network = BlockNetwork(config, TensorLoader(tensors), Linear(self.tables.embedding), head)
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
        correction = GruCorrection(config, TensorLoader(sampled), Linear(self.tables.embedding))
        embedded = self.tables.embedding[example.teacher_tokens(config.depth)].float()
        state, codes = hidden.new_zeros(len(hidden), config.gru_size), list[Tensor]()
        for token, row in zip(embedded.unbind(1), hidden.unbind(1), strict=True):
            code, state = correction.step(ops, token, row, state)
            codes.append(code if len(codes) >= config.uncorrected_depths else torch.zeros_like(code))
        corrected: Tensor = correction.apply(ops, base, torch.stack(codes, 1))[0]
        return corrected


def _public_config(source: ModelSource, settings: TrainingConfig, mask_token: int) -> dict[str, Any]:
    dflash: dict[str, Any] = {
        "mask_token_id": mask_token,
        "target_layer_ids": aux_layer_ids(source.config),
    }
    if settings.kind == "domino":
        dflash |= {"projector_type": "domino", "shift_label": True, "pure_draft_prefix_len": 1}
        dflash |= {"gru_hidden_dim": settings.gru_size, "emb_dim": settings.correction_size}
    return layer_config(source, settings) | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "layer_types": ["full_attention"] * settings.layers,
        "sliding_window": None,
        "num_target_layers": source.config.num_layers,
        "block_size": settings.block_size,
        "dflash_config": dflash,
    }
