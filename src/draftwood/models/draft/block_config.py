"""A block drafter's config: DFlash, DFlash2, Domino or DSpark, in the authors' layouts or that of speculators."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from draftwood.core.errors import DraftwoodError, warn
from draftwood.models.config import MAX_CONTEXT, ModelConfig, reading_config
from draftwood.models.config_json import ConfigJson
from draftwood.models.draft.config import SPECULATORS_TYPE, DrafterJson, speculators_layer_keys

MAX_BLOCK = 256
_PROJECTORS = {None: "dflash", "domino": "domino", "causal_v5": "domino", "dspark": "dspark"}
_INERT_KEYS = {"projector_type", "stock_drafter", "fresh_fraction"}  # repeat the architecture, or concern training
# What the speculators library assumes for a key that is left out, by `speculators_model_type`.
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dflash2": {"sliding_window_non_causal": True}
    | {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
    "dspark": {"markov_rank": 256, "enable_confidence_head": True},
}


@dataclass(frozen=True)
class BlockConfig:
    """DFlash's backbone, with what DFlash2, Domino or DSpark adds to it."""

    kind: str
    backbone: ModelConfig  # with the drafter's own embedding scale and logit softcap
    aux_layers: tuple[int, ...]
    block_size: int
    mask_token: int
    shifted: bool  # the root's own row predicts the next token
    draft_vocab_size: int
    adjacent_rope_pairs: bool
    value_scale: float  # on attention's values
    logit_scale: float  # applied before the softcap
    conv_kernel_size: int = 0  # 0 if there are no convolutions
    conv_groups: int = 0  # of channels that share a dynamic weight
    selector_top_k: int = 0  # if set, the correction is trained only on this many of a depth's best tokens
    uncorrected_depths: int = 0
    gru_size: int = 0
    correction_size: int = 0  # 0 if there is no correction
    confidence_inputs: int = 0  # input width of DSpark's confidence head, which drafting does not use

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
        kind, layer_keys = raw[SPECULATORS_TYPE], {"model_type": "qwen3"} | speculators_layer_keys(raw, name)
        settings = DrafterJson(name, {"block_size": 8}, _SPECULATORS_DEFAULTS[kind], layer_keys, raw, nested)
        settings.require_verifier(target_name)
        backbone = settings.backbone(layer_keys)
        # That library builds Qwen3's layers whatever the `model_type`.
        backbone = replace(backbone, layers=tuple(replace(each, qk_norm=True) for each in backbone.layers))
        aux_layers = settings.layer_ids("aux_hidden_state_layer_ids", 0, [], target)
    else:
        settings = DrafterJson(name, {"block_size": 16}, raw, nested)
        kind, backbone = _kind(settings), settings.backbone(raw)
        default_layers = spread_layers(backbone.num_layers, target.num_layers)
        aux_layers = settings.layer_ids("target_layer_ids", 1, default_layers, target)
    for size in (backbone.hidden_size, settings.integer("target_hidden_size", backbone.hidden_size)):
        settings.require_same("a hidden size", size, target.hidden_size)
    settings.require_same("a vocabulary", backbone.vocab_size, target.vocab_size)
    settings.require_same("a depth", settings.integer("num_target_layers", target.num_layers), target.num_layers)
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
    _warn_of_unread_keys(nested, settings)
    return config


def _warn_of_unread_keys(nested: object, settings: DrafterJson) -> None:
    """Trainers keep adding keys to `dflash_config`, and some change the computation without changing any tensor."""
    keys = DrafterJson(settings.name, nested).given_keys() - settings.keys_read - _INERT_KEYS
    if unread := ", ".join(sorted(keys)):
        warn(f"The dflash_config of {settings.name} sets {unread}, which Draftwood ignores. It may draft badly.")


def _kind(settings: DrafterJson) -> str:
    architectures = str(settings.get("architectures"))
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
    marked = [bool(layer.window) for layer in backbone.layers]
    if kinds := settings.get("layer_types"):
        with reading_config(settings.name):
            listed = ConfigJson({"num_hidden_layers": backbone.num_layers, "layer_types": kinds}, {})
            marked = [kind == "sliding_attention" for kind in listed.layer_types("sliding_attention", 1)]
    sliding = [True] * len(marked) if settings.flag("use_swa") and not any(marked) else marked
    window_key = "sliding_window" if settings.get("swa_window_size") is None else "swa_window_size"
    window = settings.integer(window_key, most=MAX_CONTEXT) if any(sliding) else 0
    all_causal = settings.first_flag("is_causal", "causal", "causal_head")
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
    if config.kind == "dspark":
        rank = settings.integer("markov_rank", 0, least=0)
        if settings.get("markov_head_type") and rank:
            settings.choice("markov_head_type", {"vanilla": ""})
        inputs = hidden + rank * settings.flag("confidence_head_with_markov", True)
        return replace(config, correction_size=rank, confidence_inputs=inputs * settings.flag("enable_confidence_head"))
    return config
