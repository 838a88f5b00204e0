"""DFlash's backbone, which Domino and DSpark share: one pass drafts a whole block."""

from draftwood.backends.base import Matrix, Ops, Value
from draftwood.models.draft.config import BlockConfig
from draftwood.models.loader import Loader


def block_shapes(config: BlockConfig) -> dict[str, tuple[int, ...]]:
    hidden = config.backbone.hidden_size
    shapes = {
        "fc.weight": (hidden, len(config.aux_layers) * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    for index, layer in enumerate(config.backbone.layers):
        shapes |= layer.shapes(f"layers.{index}")
    return shapes


class BlockNetwork:
    def __init__(self, config: BlockConfig, load: Loader, embedding: Matrix, head: Matrix) -> None:
        self.embedding, self._head, self._eps = embedding, head, config.backbone.eps
        self._fuse, self._context_norm = load.matrix("fc"), load.vector("hidden_norm")
        self._layers = [layer.build(load, f"layers.{i}", i) for i, layer in enumerate(config.backbone.layers)]
        self._norm = load.vector("norm")

    def store_context(self, ops: Ops, features: Value) -> list[Value]:
        """Cache keys and values for committed tokens. One fused feature feeds every layer, and skips its input norm."""
        context = ops.norm(ops.linear(features, [self._fuse])[0], self._context_norm, self._eps)
        for layer in self._layers:
            layer.store(ops, *ops.linear(context, [layer.k, layer.v]))
        return []

    def draft(self, ops: Ops) -> list[Value]:
        """Logits and hidden states, for blocks of a root followed by mask tokens, with non-causal attention."""
        x = ops.embed(self.embedding)
        for layer in self._layers:
            x = layer(ops, x)
        hidden = ops.norm(ops.select(x), self._norm, self._eps)
        return [*ops.linear(hidden, [self._head]), hidden]
