"""DFlash, DFlash2, Domino, DSpark and DSpine, in the authors' layouts or that of speculators.

They share DFlash's backbone, of which one pass drafts a whole block. All but DFlash add one of the `corrections`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from draftwood.backends.base import Matrix, Ops, Value
from draftwood.core.errors import DraftwoodError
from draftwood.models.config import MAX_CONTEXT, ModelConfig, reading_config
from draftwood.models.draft.config import SPECULATORS_TYPE, DraftConfig, DrafterJson, speculators_layer_keys
from draftwood.models.layers import Layer, Scale, Softcap
from draftwood.models.loader import Loader, TensorShapes, under

MAX_BLOCK = 256
BRIDGE = "selected_prefix_bridge"
_BRIDGE_KEY = "selected_prefix_code_bridge"
_CONVOLUTIONS = ("attention_conv", "mlp_conv")
_PROJECTORS = {None: "dflash", "domino": "domino", "causal_v5": "domino", "dspark": "dspark"}
# DSpine's training code has other variants, of which no checkpoint is published.
_BRIDGE_VARIANT = {
    "selected_prefix_decode_mode": "serial",
    "selected_prefix_feature_write_mode": "independent",
    "selected_prefix_feature_writes": True,
    "selected_prefix_terminal": False,
}
# What the speculators library assumes for a key that is left out, by `speculators_model_type`.
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dflash2": {"sliding_window_non_causal": True}
    | {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
    "dspark": {"markov_rank": 256},
}


@dataclass(frozen=True)
class BlockConfig(DraftConfig):
    """Its `backbone` has the drafter's own embedding scale and logit softcap."""

    kind: str
    block_size: int
    mask_token: int
    shifted: bool  # the root's own row predicts the next token
    value_scale: float  # on attention's values
    conv_kernel_size: int = 0  # 0 if there are no convolutions
    conv_groups: int = 0  # of channels that share a dynamic weight
    selector_top_k: int = 0  # if set, the correction is trained only on this many of a depth's best tokens
    uncorrected_depths: int = 0
    gru_size: int = 0
    correction_size: int = 0  # 0 if there is no correction
    bridge_layers: tuple[int, ...] = ()  # after which DSpine's bridge writes
    code_size: int = 0
    bridge_rank: int = 0
    bridge_eps: float = 0.0

    @property
    def depth(self) -> int:
        return self.block_size - (not self.shifted)

    def candidates(self, asked: int, depth: int) -> int:
        """How many of a depth's best tokens get corrected logits, if `Query.candidates` is `asked`. 0 is all."""
        if self.selector_top_k:
            return min(asked or self.selector_top_k, self.selector_top_k)
        return asked if depth and asked < self.draft_vocab_size else 0


def spread_layers(count: int, layers: int) -> list[int]:
    """DFlash's default: evenly from the second layer to the third from last."""
    if count == 1:
        return [layers // 2 + 1]
    return [round(1 + index * (layers - 4) / (count - 1)) + 1 for index in range(count)]


def parse_block(raw: Mapping[str, Any], name: str, target: ModelConfig, target_name: str = "") -> BlockConfig:
    nested = raw.get("dflash_config")
    if SPECULATORS_TYPE in raw:
        kind = raw[SPECULATORS_TYPE]
        layer_keys = {"model_type": "qwen3"} | speculators_layer_keys(raw, name)
        settings = DrafterJson(name, {"block_size": 8}, _SPECULATORS_DEFAULTS[kind], layer_keys, raw, nested)
        settings.require_verifier(target_name)
        backbone = settings.backbone(layer_keys, qk_norm=True)  # it builds Qwen3's layers whatever the `model_type`
        aux_layers = settings.layer_ids("aux_hidden_state_layer_ids", 0, [], target)
    else:
        settings = DrafterJson(name, {"block_size": 16}, raw, nested)
        kind = _kind(settings)
        backbone = settings.backbone(raw)
        default_layers = spread_layers(backbone.num_layers, target.num_layers)
        aux_layers = settings.layer_ids("target_layer_ids", 1, default_layers, target)
    settings.require_same("a hidden size", backbone.hidden_size, target.hidden_size)
    settings.require_sizes(backbone, target)
    shifted = settings.first_flag("sample_from_anchor", "shift_label")
    config = BlockConfig(
        kind=kind,
        backbone=replace(
            _with_masks(backbone, settings),
            embedding_scale=settings.number("input_embedding_scale", _default_embedding_scale(raw, target)),
            logit_softcap=max(0.0, settings.number("final_logit_softcapping", 0.0, least=-math.inf)),
        ),
        aux_layers=aux_layers,
        block_size=settings.integer("block_size", least=2, most=MAX_BLOCK),
        mask_token=settings.integer("mask_token_id", least=0, most=target.vocab_size - 1),
        shifted=kind == "dspark" if shifted is None else shifted,
        draft_vocab_size=settings.integer("draft_vocab_size", target.vocab_size, most=target.vocab_size),
        adjacent_rope_pairs=settings.has_adjacent_rope_pairs(),
        value_scale=settings.number("attention_value_scale"),
        logit_scale=settings.number("output_multiplier", settings.number("logit_scale")),
    )
    config = _with_additions(config, settings)
    settings.require_all_read("dflash_config")
    return config


def _kind(settings: DrafterJson) -> str:
    architectures = str(settings.get("architectures"))
    if settings.get(_BRIDGE_KEY):
        return "dspine"
    if "DSpark" in architectures:
        return "dspark"
    kind = settings.choice("projector_type", _PROJECTORS)
    return "dflash2" if kind == "dflash" and ("DFlash2" in architectures or settings.get("selector_rank")) else kind


def _default_embedding_scale(raw: Mapping[str, Any], target: ModelConfig) -> float:
    """DFlash's authors scale the embedding as a Gemma target does. `draftwood train` and speculators do not.

    Our own configs are known by lacking the keys that transformers adds when it saves one.
    """
    saved_by_transformers = "transformers_version" in raw or "auto_map" in raw
    return target.embedding_scale if saved_by_transformers and SPECULATORS_TYPE not in raw else 1.0


def _with_masks(backbone: ModelConfig, settings: DrafterJson) -> ModelConfig:
    """Give each layer its window, and say whether it is causal. By default, those that are marked as sliding are."""
    every_layer = list(range(backbone.num_layers))
    if settings.get("inject_layer_ids", every_layer) != every_layer:
        raise settings.unsupported("shows the target's features only to the layers in inject_layer_ids")
    marked = settings.sliding_layers(backbone)
    sliding = [True] * len(marked) if settings.flag("use_swa") and not any(marked) else marked
    window_key = "sliding_window" if settings.get("swa_window_size") is None else "swa_window_size"
    window = settings.integer(window_key, most=MAX_CONTEXT) if any(sliding) else 0
    all_causal = settings.first_flag("is_causal", "causal", "causal_head", "draft_block_causal")
    marked_causal = not settings.flag("sliding_window_non_causal")
    layers = (
        replace(layer, window=window * slides, causal=is_marked and marked_causal if all_causal is None else all_causal)
        for layer, slides, is_marked in zip(backbone.layers, sliding, marked, strict=True)
    )
    return replace(backbone, layers=tuple(layers))


def _with_additions(config: BlockConfig, settings: DrafterJson) -> BlockConfig:
    hidden = config.backbone.hidden_size
    if config.kind == "dflash2":
        groups, left_over = divmod(hidden, settings.integer("conv_group_size"))
        if left_over:
            with reading_config(settings.name):
                raise DraftwoodError("conv_group_size must divide hidden_size")
        return replace(
            config,
            conv_kernel_size=settings.integer("conv_kernel_size", most=MAX_BLOCK),
            conv_groups=groups,
            correction_size=settings.integer("selector_rank"),
            selector_top_k=settings.integer("selector_top_k", most=config.draft_vocab_size),
        )
    if config.kind == "domino":
        return replace(
            config,
            uncorrected_depths=settings.integer("pure_draft_prefix_len", 0, least=0),
            gru_size=settings.integer("gru_hidden_dim"),
            correction_size=settings.integer("emb_dim"),
        )
    settings.integer("pure_draft_prefix_len", 0, least=0, most=0)
    if config.kind == "dspine":
        return _with_bridge(config, settings)
    if config.kind == "dspark":
        rank = settings.integer("markov_rank", 0, least=0)
        if settings.get("markov_head_type") and rank:
            settings.choice("markov_head_type", {"vanilla": ""})
        return replace(config, correction_size=rank)
    return config


def _with_bridge(config: BlockConfig, settings: DrafterJson) -> BlockConfig:
    backbone = config.backbone
    for key, supported in _BRIDGE_VARIANT.items():
        if (value := settings.get(key, supported)) != supported:
            raise settings.unsupported(f"sets {key} to {value!r}")
    layers = settings.get("selected_prefix_feature_layers")
    every_layer = list(range(1, backbone.num_layers + 1))
    if not isinstance(layers, list) or every_layer[-1] not in layers or any(each not in every_layer for each in layers):
        raise settings.unsupported(f"sets selected_prefix_feature_layers to {layers!r}")
    if config.shifted or backbone.logit_softcap or config.draft_vocab_size < backbone.vocab_size:
        raise settings.unsupported("has DSpine's bridge with shifted labels, a softcap or a reduced vocabulary")
    bridge = DrafterJson(settings.name, settings.get(_BRIDGE_KEY))
    second_pass = [settings.get(key) for key in ("code_bridge_second_pass", "selected_prefix_last_write_refine")]
    return replace(
        config,
        bridge_layers=tuple(sorted({int(each) - 1 for each in layers})),
        code_size=bridge.integer("code_size"),
        bridge_rank=bridge.integer("rank"),
        bridge_eps=bridge.number("eps", 1e-6),
        correction_size=backbone.hidden_size,
        selector_top_k=DrafterJson(settings.name, *second_pass).integer("head_topk", 16, most=config.draft_vocab_size),
    )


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
    return shapes | _correction_shapes(config)


def _correction_shapes(config: BlockConfig) -> TensorShapes:
    hidden, gru, code = config.backbone.hidden_size, config.gru_size, config.correction_size
    embedding = (config.backbone.vocab_size, code)
    table = (config.draft_vocab_size, code)
    if config.kind == "dflash2":
        return {
            "candidate_selector.hidden_projection.weight": (code, hidden),
            "candidate_selector.predecessor_codebook": embedding,
            "candidate_selector.successor_codebook": table,
        }
    if config.kind == "dspine":
        layers, code, rank = config.backbone.num_layers, config.code_size, config.bridge_rank
        shapes = dict.fromkeys(("gate.weight", "predecessor_gate.weight", "prev.weight"), (rank, code))
        return under(
            BRIDGE,
            {
                "codebook": (config.backbone.vocab_size, code),
                "early_read_weights": (layers - 1, code, hidden),
                "read_weight": (code, hidden),
                "gate.bias": (rank,),
                "feature_write_weights": (layers, hidden, rank),
                **shapes,
            },
        )
    if config.kind == "domino":
        return {
            "prefix_gru.weight_ih_l0": (3 * gru, hidden),
            "prefix_gru.weight_hh_l0": (3 * gru, gru),
            "embed_proj.0.weight": (code, hidden + gru),
            "embed_proj.2.weight": table,
        }
    return {"markov_head.markov_w1.weight": embedding, "markov_head.markov_w2.weight": table} if code else {}


class _Convolutions:
    """DFlash2's convolutions along the block, before and after a sublayer. Its input adds to the weights of both."""

    def __init__(self, config: BlockConfig, load: Loader, prefix: str) -> None:
        self._block_size = config.block_size
        self._dynamic_size = config.conv_kernel_size * config.conv_groups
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


class _Bridge:
    """DSpine's. After a layer, each row reads a code from its hidden state, and the next row gets it through a gate."""

    def __init__(self, config: BlockConfig, load: Loader) -> None:
        layers = config.backbone.num_layers
        self._block_size, self._eps = config.block_size, config.bridge_eps
        [self.codebook] = load.split(f"{BRIDGE}.codebook", 1)
        self._reads = load.split(f"{BRIDGE}.early_read_weights", layers - 1) if layers > 1 else []
        self._reads += load.split(f"{BRIDGE}.read_weight", 1)
        self._gate = load.matrix(f"{BRIDGE}.gate")
        self._from_predecessor = load.matrices(f"{BRIDGE}.predecessor_gate", f"{BRIDGE}.prev")
        self._writes = load.split(f"{BRIDGE}.feature_write_weights", layers)
        self._hidden_ones = load.constant(np.ones(config.backbone.hidden_size))
        self._code_ones = load.constant(np.ones(config.code_size))
        self.scale_codebook = Scale(load, math.sqrt(config.code_size))

    def read(self, ops: Ops, layer: int, x: Value) -> tuple[Value, Value]:
        """Each row's own part of its gate, and its predecessor's code. The root's code is that of its token."""
        [code] = ops.linear(ops.norm(x, self._hidden_ones, self._eps**2), [self._reads[layer]])
        code = ops.norm(code, self._code_ones, self._eps**2)
        of_tokens = self.scale_codebook(ops, ops.embed(self.codebook))
        return ops.linear(code, [self._gate])[0], ops.shift_rows(code, of_tokens, self._block_size)

    def write(self, ops: Ops, layer: int, x: Value, gate: Value, predecessor: Value) -> Value:
        """A predecessor of zeros, as the root has, changes nothing."""
        their_gate, message = ops.linear(predecessor, self._from_predecessor)
        gated = ops.elementwise("sigmoid_gate", ops.elementwise("add", gate, their_gate), message)
        return ops.elementwise("add", x, ops.scale_by_rms(ops.linear(gated, [self._writes[layer]])[0], x))


class BlockNetwork:
    def __init__(self, config: BlockConfig, load: Loader, embedding: Matrix, head: Matrix) -> None:
        self.embedding, self.head = embedding, head
        self._eps = config.backbone.eps
        self._fuse = load.matrix("fc")
        self._context_norm = load.vector("hidden_norm")
        self._layers = [_BlockLayer(config, load, index) for index in range(config.backbone.num_layers)]
        self._bridge_layers = config.bridge_layers
        self.bridge = _Bridge(config, load) if config.bridge_layers else None
        self._norm = load.vector("norm")
        self._scale_embedding = Scale(load, config.backbone.embedding_scale)
        self._scale_logits = Scale(load, config.logit_scale)
        self._softcap = Softcap(load, config.backbone.logit_softcap)

    def store_context(self, ops: Ops, features: Value) -> list[Value]:
        """Cache keys and values for committed tokens. One fused feature feeds every layer, and skips its input norm."""
        context = ops.norm(ops.linear(features, [self._fuse])[0], self._context_norm, self._eps)
        for layer in self._layers:
            layer.store(ops, *ops.linear(context, layer.qkv.matrices[1:]))
        return []

    def draft(self, ops: Ops) -> list[Value]:
        """Logits and hidden states, for blocks of a root followed by mask tokens.

        The batch's mask shows each row its whole block, and each layer narrows that by its own window and causality.
        In DSpine, a row's hidden state is followed by what `BridgeCorrection` needs to repeat the last write.
        """
        x = self._scale_embedding(ops, ops.embed(self.embedding))
        before_write = []
        for index, layer in enumerate(self._layers):
            x = layer(ops, x)
            if self.bridge and index in self._bridge_layers:
                gate, predecessor = self.bridge.read(ops, index, x)
                before_write = [x, gate]
                x = self.bridge.write(ops, index, x, gate, predecessor)
        hidden = self.final_norm(ops, ops.select(x))
        logits = self._softcap(ops, self._scale_logits(ops, *ops.linear(hidden, [self.head])))
        return [logits, ops.concat([hidden, *map(ops.select, before_write)]) if before_write else hidden]

    def final_norm(self, ops: Ops, x: Value) -> Value:
        return ops.norm(x, self._norm, self._eps)
