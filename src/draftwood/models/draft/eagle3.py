"""EAGLE-3's network: one layer over a token and the feature of the position before it."""

from draftwood.backends.base import Matrix, Ops, Value
from draftwood.models.draft.eagle3_config import Eagle3Config
from draftwood.models.layers import Scale
from draftwood.models.loader import Loader, TensorShapes


def eagle3_shapes(config: Eagle3Config) -> TensorShapes:
    """Without the embedding and the vocabulary maps, which a checkpoint may leave out."""
    hidden, features = config.backbone.hidden_size, len(config.aux_layers) * config.feature_size
    shapes = config.backbone.layers[0].shapes(config.prefix, attention_inputs=2 * hidden) | {
        "fc.weight": (hidden, features),
        f"{config.prefix}.hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
        "lm_head.weight": (config.draft_vocab_size, hidden),
    }
    if config.norm_each_feature:
        shapes |= {f"fc_norm.{index}.weight": (config.feature_size,) for index in range(len(config.aux_layers))}
    return shapes | ({"input_norm.weight": (features,)} if config.norm_all_features else {})


class Eagle3Network:
    def __init__(self, config: Eagle3Config, load: Loader, embedding: Matrix) -> None:
        self._config, self._embedding, self._eps = config, embedding, config.backbone.eps
        self._input_norm = load.vector("input_norm") if config.norm_all_features else None
        self._feature_norms = None
        if config.norm_each_feature:
            self._feature_norms = load.vector(*(f"fc_norm.{index}" for index in range(len(config.aux_layers))))
        self._fuse, self._hidden_norm = load.matrix("fc"), load.vector(f"{config.prefix}.hidden_norm")
        self._layer = config.backbone.layers[0].build(load, config.prefix, 0)
        self._norm, self._head = load.vector("norm"), load.matrix("lm_head")
        self._scale_logits = Scale(load, config.logit_scale)

    def fuse(self, ops: Ops, features: Value) -> list[Value]:
        """Project the target's auxiliary hidden states to the one feature per token that `draft` takes."""
        if self._input_norm is not None:
            features = ops.norm(features, self._input_norm, self._eps)
        if self._feature_norms is not None:
            features = ops.norm(features, self._feature_norms, self._eps, self._config.feature_size)
        return ops.linear(features, [self._fuse])

    def draft(self, ops: Ops, feature: Value) -> list[Value]:
        """Draft logits, and the hidden state that stands in for the next position's feature."""
        config, layer = self._config, self._layer
        normed = ops.norm(feature, self._hidden_norm, self._eps)
        token = ops.norm(ops.embed(self._embedding), layer.input_norm, self._eps)
        attended = layer.mixer(ops, ops.concat([token, normed]))
        x = layer.mlp_block(
            ops, ops.select(ops.elementwise("add", normed if config.norm_before_residual else feature, attended))
        )
        final = ops.norm(x, self._norm, self._eps)
        [logits] = ops.linear(final if config.norm_before_head else x, [self._head])
        return [self._scale_logits(ops, logits), final if config.pass_normed else x]
