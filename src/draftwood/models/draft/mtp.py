"""A multi-token prediction (MTP) head: one layer over a token and the hidden state that predicted it."""

from draftwood.backends.base import Ops, Value
from draftwood.models.decoder import FamilyModel
from draftwood.models.layers import LayerConfig
from draftwood.models.loader import Loader, TensorShapes, norm_weight
from draftwood.models.tensors import MTP_LAYER

_NORMS = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")


def mtp_shapes(layer: LayerConfig) -> TensorShapes:
    hidden = layer.hidden_size
    norms = {f"{name}.weight": (hidden,) for name in _NORMS}
    return {"mtp.fc.weight": (hidden, 2 * hidden), **norms, **layer.shapes(MTP_LAYER)}


class MtpNetwork:
    def __init__(self, layer: LayerConfig, load: Loader, target: FamilyModel) -> None:
        self._embedding, self._target_norm = target.embedding, target.norm
        self._eps = layer.eps
        self._token_norm, self._hidden_norm, self._norm = (
            norm_weight(load, name, layer.norm_offset) for name in _NORMS
        )
        self._fuse = load.matrix("mtp.fc")
        self._layer = layer.build(load, MTP_LAYER, 0)

    def prefill(self, ops: Ops, last_layer_output: Value) -> list[Value]:
        return self.draft(ops, ops.norm(last_layer_output, self._target_norm, self._eps))

    def draft(self, ops: Ops, hidden: Value) -> list[Value]:
        """The next hidden state, which the target's LM head turns into logits."""
        token = ops.norm(ops.embed(self._embedding), self._token_norm, self._eps)
        [x] = ops.linear(ops.concat([token, ops.norm(hidden, self._hidden_norm, self._eps)]), [self._fuse])
        x = self._layer.mlp_block(ops, ops.select(self._layer.mixer_block(ops, x)))
        return [ops.norm(x, self._norm, self._eps)]
