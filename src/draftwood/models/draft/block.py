"""DFlash's backbone, which DFlash2, Domino and DSpark share: one pass drafts a whole block."""

from collections.abc import Callable

from draftwood.backends.base import Matrix, Ops, Value
from draftwood.models.draft.block_config import BlockConfig
from draftwood.models.layers import Layer, Scale, Softcap
from draftwood.models.loader import Loader, TensorShapes, under

_CONVOLUTIONS = ("attention_conv", "mlp_conv")


def block_shapes(config: BlockConfig) -> TensorShapes:
    hidden, kernel_size = config.backbone.hidden_size, config.conv_kernel_size
    shapes: TensorShapes = {
        "fc.weight": (hidden, len(config.aux_layers) * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    kernels = {
        "base_kernel": (2, kernel_size, hidden),
        "kernel_projection.weight": (2 * kernel_size * config.conv_groups, hidden),
    }
    for index, layer in enumerate(config.backbone.layers):
        shapes |= layer.shapes(f"layers.{index}")
        for name in _CONVOLUTIONS if kernel_size else ():
            shapes |= under(f"layers.{index}.{name}", kernels)
    return shapes


class _Convolutions:
    """DFlash2's convolutions along the block, before and after a sublayer. Its input adds to the weights of both."""

    def __init__(self, config: BlockConfig, load: Loader, prefix: str) -> None:
        self._block_size, self._dynamic_size = config.block_size, config.conv_kernel_size * config.conv_groups
        self._before, self._after = map(load.constant, load.numbers(f"{prefix}.base_kernel"))
        self._projection = load.matrix(f"{prefix}.kernel_projection")

    def around(self, ops: Ops, sublayer: Callable[[Ops, Value], Value], normed: Value) -> Value:
        before, after = ops.split(ops.linear(normed, [self._projection])[0], [self._dynamic_size] * 2)
        output = sublayer(ops, ops.block_convolve(normed, before, self._before, self._block_size))
        return ops.block_convolve(output, after, self._after, self._block_size)


class _BlockLayer(Layer):
    def __init__(self, config: BlockConfig, load: Loader, index: int) -> None:
        super().__init__(config.backbone.layers[index], load, f"layers.{index}", index)
        self._scale_values = Scale(load, config.value_scale)
        names = _CONVOLUTIONS if config.conv_kernel_size else ()
        self._convolutions = [_Convolutions(config, load, f"layers.{index}.{name}") for name in names]

    def __call__(self, ops: Ops, x: Value, *inputs: Value) -> Value:
        if not self._convolutions:
            return super().__call__(ops, x)
        sublayers = (self.input_norm, self.mixer), (self.mlp_norm, self.mlp)
        for convolutions, (norm, sublayer) in zip(self._convolutions, sublayers, strict=True):
            x = ops.elementwise("add", x, convolutions.around(ops, sublayer, ops.norm(x, norm, self.eps)))
        return x

    def store(self, ops: Ops, keys: Value, values: Value) -> None:
        super().store(ops, keys, self._scale_values(ops, values))


class BlockNetwork:
    def __init__(self, config: BlockConfig, load: Loader, embedding: Matrix, head: Matrix) -> None:
        self.embedding, self._head, self._eps = embedding, head, config.backbone.eps
        self._fuse, self._context_norm = load.matrix("fc"), load.vector("hidden_norm")
        self._layers = [_BlockLayer(config, load, index) for index in range(config.backbone.num_layers)]
        self._norm = load.vector("norm")
        self._scale_embedding = Scale(load, config.backbone.embedding_scale)
        self._scale_logits = Scale(load, config.logit_scale)
        self._softcap = Softcap(load, config.backbone.logit_softcap)

    def store_context(self, ops: Ops, features: Value) -> list[Value]:
        """Cache keys and values for committed tokens. One fused feature feeds every layer, and skips its input norm."""
        context = ops.norm(ops.linear(features, [self._fuse])[0], self._context_norm, self._eps)
        for layer in self._layers:
            layer.store(ops, *ops.linear(context, [layer.k, layer.v]))
        return []

    def draft(self, ops: Ops) -> list[Value]:
        """Logits and hidden states, for blocks of a root followed by mask tokens.

        The batch's mask shows each row its whole block, and each layer narrows that by its own window and causality.
        """
        x = self._scale_embedding(ops, ops.embed(self.embedding))
        for layer in self._layers:
            x = layer(ops, x)
        hidden = ops.norm(ops.select(x), self._norm, self._eps)
        return [self._softcap(ops, self._scale_logits(ops, *ops.linear(hidden, [self._head]))), hidden]
