"""EAGLE-3. KV index t holds the target's features at position t together with the token at t + 1."""

from collections.abc import Sequence
from functools import partial

from draftwood.backends.base import Ops, Value
from draftwood.core.arrays import Activations
from draftwood.core.batch import ForwardBatch
from draftwood.drafters.autoregressive import AutoregressiveDrafter
from draftwood.drafters.network import drafter_format
from draftwood.models.config import ModelConfig
from draftwood.models.draft.eagle3 import Eagle3Network, eagle3_shapes
from draftwood.models.draft.eagle3_config import Eagle3Config, parse_eagle3
from draftwood.models.draft.weights import DraftWeights
from draftwood.models.language_model import LanguageModel
from draftwood.models.loader import BackendLoader, require_memory
from draftwood.weights.hub import Checkpoint


class Eagle3Drafter(AutoregressiveDrafter):
    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> Eagle3Config | None:
        return parse_eagle3(checkpoint, target, target_name)

    def __init__(self, checkpoint: Checkpoint, config: Eagle3Config, target: LanguageModel, dtype: str) -> None:
        backend, backbone = target.backend, config.backbone
        weights = DraftWeights(checkpoint, backbone, config.draft_vocab_size, config.adjacent_rope_pairs)
        shapes, quantized = eagle3_shapes(config) | weights.vocabulary_shapes(), drafter_format(dtype)
        if "embed_tokens.weight" in weights.shapes or backbone.hidden_size != config.feature_size:
            shapes["embed_tokens.weight"] = (backbone.vocab_size, backbone.hidden_size)
        weights.check(shapes, ignored=("rotary_emb.inv_freq",))
        format = backend.weight_format(backbone.stored, quantized)
        require_memory(checkpoint.name, shapes, format, backend)
        self.draft_vocab_size, self.target_ids = config.draft_vocab_size, weights.target_ids()
        load = BackendLoader(weights, backend, quantized)
        embedding = load.matrix("embed_tokens") if "embed_tokens.weight" in shapes else target.embedding
        network = self._network = Eagle3Network(config, load, embedding)

        specs = backbone.cache_specs
        super().__init__(checkpoint, backend, partial(backend.cache, specs), backend.page_bytes(specs), target.config)
        self.feature_layers, self.hidden_size = config.aux_layers, backbone.hidden_size
        self._identity = ["eagle3", config.draft_vocab_size, *backbone.sizes, format.bytes_per_weight]
        self._fuse = backend.compile(network.fuse, [len(config.aux_layers) * config.feature_size])
        self._draft = backend.compile(network.draft, [backbone.hidden_size])

    def identity(self) -> object:
        return self._identity

    def prefill(self, batch: ForwardBatch, features: Activations | None) -> list[Activations]:
        return self.draft_level(batch, *self._fuse(features))

    def draft_level(self, batch: ForwardBatch, parent_hidden: Activations | None) -> list[Activations]:
        return self._draft(parent_hidden, batch=batch, cache=self.cache)

    def level_network(self, ops: Ops, parent_hidden: Value) -> Sequence[Value]:
        return self._network.draft(ops, parent_hidden)
