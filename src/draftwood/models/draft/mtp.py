"""A multi-token prediction (MTP) head: one layer over a token and the hidden state that predicted it."""

from draftwood.backends.base import Ops, Value
from draftwood.models.decoder import FamilyModel
from draftwood.models.layers import FinalNorm, LayerConfig
from draftwood.models.loader import Loader, TensorShapes, norm_weight
from draftwood.models.tensors import MTP_LAYER

_TOKEN_NORM, _HIDDEN_NORM = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"


def mtp_shapes(layer: LayerConfig) -> TensorShapes:
    hidden = layer.hidden_size
    norms = {f"{_TOKEN_NORM}.weight": (hidden,), f"{_HIDDEN_NORM}.weight": (layer.residual_size,)}
    return {"mtp.fc.weight": (hidden, 2 * hidden), **norms, **layer.final_shapes("mtp"), **layer.shapes(MTP_LAYER)}


class MtpNetwork:
    """A step passes on the LM head's input or, with hyper-connections, the streams from which that is read."""

    def __init__(self, layer: LayerConfig, load: Loader, target: FamilyModel) -> None:
        self._config, self._embedding, self._target_norm = layer, target.embedding, target.norm
        self._token_norm, self._hidden_norm = (
            norm_weight(load, name, layer.norm_offset) for name in (_TOKEN_NORM, _HIDDEN_NORM)
        )
        self._norm = FinalNorm(layer, load, "mtp", layer.eps)
        self._fuse = load.matrix("mtp.fc")
        self._layer = layer.build(load, MTP_LAYER, 0)

    def prefill(self, ops: Ops, residual: Value) -> list[Value]:
        """From the output of the target's last layer."""
        return self.draft(ops, residual if self._config.streams else self._target_norm(ops, residual))

    def draft(self, ops: Ops, passed: Value) -> list[Value]:
        """The LM head's input, and what the next step takes."""
        config = self._config
        token = ops.norm(ops.embed(self._embedding), self._token_norm, config.eps)
        normed = ops.norm(passed, self._hidden_norm, config.eps, config.hidden_size)
        streams = ops.split(normed, [config.hidden_size] * config.streams.count) if config.streams else [normed]
        fused = [ops.linear(ops.concat([token, each]), [self._fuse])[0] for each in streams]
        x = self._layer.mixer_block(ops, ops.concat(fused) if config.streams else fused[0])
        x = self._layer.mlp_block(ops, ops.select(x))
        hidden = self._norm(ops, x)
        return [hidden, x if config.streams else hidden]
