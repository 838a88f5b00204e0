"""Training EAGLE-3: it is unrolled from each anchor as at inference, with teacher forcing."""

import torch
from torch import Tensor

from draftwood.backends.torch.ops import Linear
from draftwood.loading.source import ModelSource
from draftwood.models.draft.eagle3 import Eagle3Network, eagle3_shapes
from draftwood.models.draft.eagle3_config import parse_flat_eagle3
from draftwood.train.initialization import TargetTables
from draftwood.train.objective import TrainingExample
from draftwood.train.settings import TrainingConfig
from draftwood.train.student import Student, Tensors, aux_layer_ids, geometric_weights, layer_config
from draftwood.train.tensor_ops import SequenceOps, TensorLoader

_HEAD = "lm_head.weight"  # rows of the target's head, frozen
_STEP_DECAY = 0.8  # each unrolled step's weight in the loss, relative to the step before


class Eagle3Student(Student):
    def __init__(self, source: ModelSource, settings: TrainingConfig, tables: TargetTables, vocabulary: Tensor) -> None:
        self.raw_config = layer_config(source, settings) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "draft_vocab_size": settings.draft_vocab_size,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": aux_layer_ids(source.config)},
        }
        self._config = parse_flat_eagle3(self.raw_config, "the new drafter", source.config)
        self.shapes = {name: shape for name, shape in eagle3_shapes(self._config).items() if name != _HEAD}
        self.tables, self.vocabulary = tables, vocabulary
        self.depth_weights = geometric_weights(_STEP_DECAY, settings.block_size)

    def logits(self, tensors: Tensors, example: TrainingExample) -> list[Tensor]:
        anchors, steps = example.anchors, len(self.depth_weights)
        load = TensorLoader({**tensors, _HEAD: self.tables.head[example.sampled_vocab].float()})
        network = Eagle3Network(self._config, load, Linear(self.tables.embedding))
        ops = SequenceOps(self._config.backbone.layers[0].head_dim)
        # Position t pairs the feature at t with the token at t + 1, so an anchor's token is at `anchor - 1`.
        positions = torch.arange(int(anchors[-1]), device=anchors.device)
        [fused] = network.fuse(ops, example.features[: len(positions)].float())
        first, feature = network.draft(
            ops.at(positions, example.tokens[positions + 1], positions <= positions[:, None], anchors - 1), fused
        )
        logits, visible = [first], positions < anchors[:, None]
        for step, tokens in enumerate(example.teacher_tokens(steps).unbind(1)[1:]):
            visible = torch.cat([visible, anchors == anchors[:, None]], 1)
            later, feature = network.draft(ops.at(anchors + step, tokens, visible), feature)
            logits.append(later)
        return [torch.stack(logits, 1)]

    def fixed_tensors(self) -> dict[str, Tensor]:
        ids, head = self.vocabulary, self.tables.head.cpu()
        in_vocabulary = torch.zeros(len(head), dtype=torch.bool).index_fill(0, ids, True)
        return {_HEAD: head[ids], "d2t": ids - torch.arange(len(ids)), "t2d": in_vocabulary}
