"""Gemma 4's assistant: a few layers with no keys or values of their own, which attend to the target's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from draftwood.backends.base import Matrix, Ops, Value, Vector
from draftwood.core.errors import DraftwoodError
from draftwood.models.config import MAX_SIZE, ConfigJson, ModelConfig, reading_config
from draftwood.models.draft.config import DrafterJson
from draftwood.models.families import gemma4_text
from draftwood.models.families.gemma3_text import SLIDING
from draftwood.models.loader import Loader, TensorShapes

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
CENTROIDS, ORDERING = "masked_embedding.centroids", "masked_embedding.token_ordering"


@dataclass(frozen=True)
class AssistantConfig:
    backbone: ModelConfig
    target_hidden_size: int
    clusters: int  # of the vocabulary, of which only the best `ranked_clusters` get logits; 0 if all tokens do
    ranked_clusters: int

    def shapes(self) -> TensorShapes:
        """Without the LM head."""
        hidden, outer = self.backbone.hidden_size, self.target_hidden_size
        shapes = {
            "pre_projection.weight": (hidden, 2 * outer),
            "post_projection.weight": (outer, hidden),
            "model.norm.weight": (hidden,),
        }
        for index, layer in enumerate(self.backbone.layers):
            shapes |= layer.shapes(f"model.layers.{index}")
        if self.clusters:
            shapes |= {f"{CENTROIDS}.weight": (self.clusters, hidden), ORDERING: (self.backbone.vocab_size,)}
        return shapes


def is_assistant(raw: Mapping[str, Any]) -> bool:
    return raw.get("model_type") in _MODEL_TYPES


def parse_assistant(raw: Mapping[str, Any], name: str, target: ModelConfig, target_name: str) -> AssistantConfig:
    # Each kind of layer reads the target's last layer of that kind that has keys and values.
    sources = {bool(layer.window): index for index, layer in enumerate(target.layers) if layer.cache_spec}
    if len(sources) < 2 or not isinstance(target.layers[0], gemma4_text.Gemma4Config):
        raise DraftwoodError(
            f"{name} drafts only for a Gemma 4 that is loaded from its files, which {target_name} is not."
        )
    outer = DrafterJson(name, {"backbone_hidden_size": 1536, "num_centroids": 2048}, raw)
    clusters = outer.integer("num_centroids") * outer.flag("use_ordered_embeddings")
    ranked = outer.integer("centroid_intermediate_top_k", 32, most=clusters or MAX_SIZE) * bool(clusters)
    target_hidden_size = outer.integer("backbone_hidden_size")
    with reading_config(name):
        if not isinstance(outer.get("text_config"), dict):
            raise DraftwoodError("it has no text_config")
        config = ConfigJson(raw["text_config"], gemma4_text.DEFAULTS).changed(hidden_size_per_layer_input=0)
        kinds = gemma4_text.layer_types(config)
        layers = [gemma4_text.layer(config, index, kind, sources[kind == SLIDING]) for index, kind in enumerate(kinds)]
        if clusters and config.size("vocab_size") % clusters:
            raise DraftwoodError("num_centroids must divide vocab_size")
        # A draft token has no key of its own, so one more position is within its window.
        widened = [replace(layer, window=layer.window and layer.window + 1) for layer in layers]
        backbone = replace(target, layers=tuple(widened), hidden_size=config.size("hidden_size"), eps=layers[0].eps)
        vocab_size = config.size("vocab_size")
    outer.require_all_read()
    pairs = [(layer, target.layers[sources[bool(layer.window)]]) for layer in layers]
    same_heads = all((own.kv_heads, own.head_dim) == (read.kv_heads, read.head_dim) for own, read in pairs)
    if not same_heads or (target_hidden_size, vocab_size) != (target.hidden_size, target.vocab_size):
        raise DraftwoodError(f"{name} was made for another size of Gemma 4 than {target_name}. Use that model's own.")
    return AssistantConfig(backbone, target.hidden_size, clusters, ranked)


class AssistantNetwork:
    def __init__(
        self, config: AssistantConfig, load: Loader, embedding: Matrix, target_norm: Vector, scores: Matrix
    ) -> None:
        """`scores` is the LM head, or the centroids of its clusters."""
        backbone = self._config = config.backbone
        self._embedding = embedding
        self._embedding_scale = load.constant(config.target_hidden_size**0.5)
        self._target_norm = target_norm
        self._scores = scores
        self._in = load.matrix("pre_projection")
        self._layers = [layer.build(load, f"model.layers.{i}", i) for i, layer in enumerate(backbone.layers)]
        self._norm = load.vector("model.norm")
        self._out = load.matrix("post_projection")

    def first_level(self, ops: Ops, last_layer_output: Value) -> list[Value]:
        return self.level(ops, ops.norm(last_layer_output, self._target_norm, self._config.eps))

    def level(self, ops: Ops, parent_hidden: Value) -> list[Value]:
        """The scores, the hidden state for the next level, and the LM head's input."""
        token = ops.scale(ops.embed(self._embedding), self._embedding_scale)
        [x] = ops.linear(ops.concat([token, parent_hidden]), [self._in])
        for layer in self._layers:
            x = layer(ops, x)
        final = ops.norm(x, self._norm, self._config.eps)
        return [*ops.linear(final, [self._scores, self._out]), final]
