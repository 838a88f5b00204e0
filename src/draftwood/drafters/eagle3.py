"""EAGLE-3. KV index t holds the target's features at position t together with the token at t + 1."""

from collections.abc import Sequence

from draftwood.backends.base import Ops, Value
from draftwood.core.arrays import Activations
from draftwood.core.batch import ForwardBatch
from draftwood.drafters.autoregressive import AutoregressiveDrafter
from draftwood.models.config import ModelConfig
from draftwood.models.draft.eagle3 import Eagle3Config, Eagle3Network, eagle3_shapes, parse_eagle3
from draftwood.models.draft.weights import DraftWeights
from draftwood.models.language_model import LanguageModel
from draftwood.weights.checkpoint import Checkpoint


class Eagle3Drafter(AutoregressiveDrafter):
    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> Eagle3Config | None:
        return parse_eagle3(checkpoint, target, target_name)

    def __init__(self, checkpoint: Checkpoint, config: Eagle3Config, target: LanguageModel, dtype: str) -> None:
        super().__init__(checkpoint, config, target, dtype)
        backbone = config.backbone
        weights = DraftWeights(checkpoint, config)
        shapes = eagle3_shapes(config) | weights.vocabulary_shapes()
        if "embed_tokens.weight" in weights.shapes or backbone.hidden_size != config.feature_size:
            shapes["embed_tokens.weight"] = (backbone.vocab_size, backbone.hidden_size)
        weights.check(shapes, ignored=("rotary_emb.inv_freq",))
        load, format = self._loader(weights, shapes, backbone.stored)
        self.draft_vocab_size = config.draft_vocab_size
        self.target_ids = weights.target_ids()
        embedding = load.matrix("embed_tokens") if "embed_tokens.weight" in shapes else target.embedding
        self._network = Eagle3Network(config, load, embedding)
        self._allocate_cache_of(backbone.cache_specs, target.config.context)

        self.capturable = self.backend.captures_graphs
        self.feature_layers = config.aux_layers
        self.hidden_size = backbone.hidden_size
        self._identity = ["eagle3", config.draft_vocab_size, *backbone.sizes, format.bytes_per_weight]
        self._fuse = self.backend.compile(self._network.fuse, [len(config.aux_layers) * config.feature_size])
        self._draft = self.backend.compile(self._network.draft, [backbone.hidden_size])

    def prefill(self, batch: ForwardBatch, features: Activations | None) -> list[Activations]:
        return self.draft_level(batch, *self._fuse(features))

    def draft_level(self, batch: ForwardBatch, parent_hidden: Activations | None) -> list[Activations]:
        return self._draft(parent_hidden, batch=batch, cache=self.cache)

    def level_network(self, ops: Ops, parent_hidden: Value) -> Sequence[Value]:
        return self._network.draft(ops, parent_hidden)
