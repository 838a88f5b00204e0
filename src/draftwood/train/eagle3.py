"""Training EAGLE-3: it drafts from each anchor as it will in use, but is fed the true tokens."""

import torch
from torch import Tensor

from draftwood.backends.torch.ops import Linear
from draftwood.loading.source import ModelSource
from draftwood.models.draft.config import parse_flat_eagle3
from draftwood.models.draft.eagle3 import Eagle3Network, eagle3_shapes
from draftwood.train.objective import Lesson
from draftwood.train.settings import TrainingConfig
from draftwood.train.start import TargetTables
from draftwood.train.student import Student, Tensors, choose_aux_layers, falling, layer_config
from draftwood.train.tensor_ops import SequenceOps, TensorLoader

_HEAD = "lm_head.weight"  # rows of the target's, which stay as they are
_STEP_DECAY = 0.8


class Eagle3Student(Student):
    def __init__(self, source: ModelSource, settings: TrainingConfig, tables: TargetTables, vocabulary: Tensor) -> None:
        self.raw_config = layer_config(source, settings) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "draft_vocab_size": settings.draft_vocab_size,
            "eagle_config": {
                "eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in choose_aux_layers(source.config)]
            },
        }
        self._config = parse_flat_eagle3(self.raw_config, "the new drafter", source.config)
        self.shapes = {name: shape for name, shape in eagle3_shapes(self._config).items() if name != _HEAD}
        self.tables, self.vocabulary = tables, vocabulary
        self.depth_weights = falling(_STEP_DECAY, settings.block_size)

    def logits(self, tensors: Tensors, lesson: Lesson) -> list[Tensor]:
        anchors, steps = lesson.anchors, len(self.depth_weights)
        load = TensorLoader({**tensors, _HEAD: self.tables.head[lesson.shortlist].float()})
        network = Eagle3Network(self._config, load, Linear(self.tables.embedding))
        ops = SequenceOps(self._config.backbone.layers[0].head_dim)
        # Cell t pairs the feature at t with the token at t + 1, so an anchor's own cell is the one before it.
        cells = torch.arange(int(anchors[-1]), device=anchors.device)
        [fused] = network.fuse(ops, lesson.features[: len(cells)].float())
        first, feature = network.draft(
            ops.at(cells, lesson.tokens[cells + 1], cells <= cells[:, None], anchors - 1), fused
        )
        logits, visible = [first], cells < anchors[:, None]
        for step, tokens in enumerate(lesson.following(steps).unbind(1)[1:]):
            visible = torch.cat([visible, anchors == anchors[:, None]], 1)
            later, feature = network.draft(ops.at(anchors + step, tokens, visible), feature)
            logits.append(later)
        return [torch.stack(logits, 1)]

    def fixed_tensors(self) -> dict[str, Tensor]:
        ids, head = self.vocabulary, self.tables.head.cpu()
        marked = torch.zeros(len(head), dtype=torch.bool).index_fill(0, ids, True)
        return {_HEAD: head[ids], "d2t": ids - torch.arange(len(ids)), "t2d": marked}
