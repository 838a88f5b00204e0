"""EAGLE-3's config, from any of its three layouts: flat, speculators and DeepSeek's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from draftwood.core.errors import DraftwoodError
from draftwood.models.config import ModelConfig
from draftwood.models.draft.config import SPECULATORS_TYPE, DrafterJson, is_deepspec_eagle3, speculators_layer_keys
from draftwood.weights.hub import Checkpoint
from draftwood.weights.source import WeightSource

_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Eagle3Config:
    backbone: ModelConfig  # of one layer
    prefix: str  # of the layer's tensors
    aux_layers: tuple[int, ...]
    feature_size: int
    draft_vocab_size: int
    adjacent_rope_pairs: bool
    logit_scale: float
    norm_each_feature: bool
    norm_all_features: bool
    norm_before_residual: bool
    norm_before_head: bool = True
    pass_normed: bool = False  # children receive the hidden state after the final norm


def parse_eagle3(checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> Eagle3Config | None:
    """None if the checkpoint is in none of EAGLE-3's layouts."""
    raw, name = checkpoint.config, checkpoint.name
    if SPECULATORS_TYPE in raw:
        layer_keys = {"num_hidden_layers": 1} | speculators_layer_keys(raw, name)
        settings = DrafterJson(name, layer_keys, raw)
        settings.require_verifier(target_name)
        config = _parse(settings, settings.backbone(layer_keys), target, _AUX_LAYERS, offset=0)
        return replace(config, pass_normed=settings.flag("norm_output"))
    if is_deepspec_eagle3(raw):
        settings = DrafterJson(name, raw)
        settings.require_same("a depth", settings.integer("num_target_layers", target.num_layers), target.num_layers)
        return _parse(settings, settings.backbone(raw), target, "target_layer_ids", offset=1)
    if "draft_vocab_size" in raw or (raw.get("num_hidden_layers") == 1 and _has_flat_tensors(checkpoint)):
        return parse_flat_eagle3(raw, name, target)
    return None


def parse_flat_eagle3(raw: Mapping[str, Any], name: str, target: ModelConfig) -> Eagle3Config:
    settings = DrafterJson(name, raw, raw.get("eagle_config"))
    backbone = settings.backbone(raw)
    backbone = replace(backbone, layers=tuple(replace(each, qk_norm=False) for each in backbone.layers))
    config = _parse(settings, backbone, target, _AUX_LAYERS, offset=1)
    # `norm_output` means something else here than in the speculators layout.
    return replace(config, prefix="midlayer", norm_before_head=settings.flag("norm_output", True))


def _has_flat_tensors(checkpoint: Checkpoint) -> bool:
    names = WeightSource.of(checkpoint).shapes
    found = any(name.startswith("midlayer.") for name in names)
    if "fc.weight" in names and not found:
        if "layers.0.hidden_norm.weight" in names:
            raise DrafterJson(checkpoint.name).unsupported("is an EAGLE-3 in a layout of its own")
        raise DraftwoodError(f"{checkpoint.name} is an EAGLE-1 or EAGLE-2 drafter. Use an EAGLE-3 one.")
    return found


def _parse(settings: DrafterJson, layer: ModelConfig, target: ModelConfig, ids_key: str, offset: int) -> Eagle3Config:
    feature_size = settings.integer("target_hidden_size", layer.hidden_size)
    settings.require_same("a hidden size", feature_size, target.hidden_size)
    settings.require_same("a vocabulary", layer.vocab_size, target.vocab_size)
    if layer.num_layers != 1:
        raise DraftwoodError(f"The EAGLE-3 drafter {settings.name} has {layer.num_layers} layers. Use one that has 1.")
    return Eagle3Config(
        backbone=layer,
        prefix="layers.0",
        aux_layers=settings.layer_ids(ids_key, offset, [2, target.num_layers // 2, target.num_layers - 3], target),
        feature_size=feature_size,
        draft_vocab_size=settings.integer("draft_vocab_size", layer.vocab_size, most=layer.vocab_size),
        adjacent_rope_pairs=settings.has_adjacent_rope_pairs(),
        logit_scale=settings.number("logit_scale"),
        norm_each_feature=settings.flag("fc_norm"),
        norm_all_features=settings.flag("norm_before_fc"),
        norm_before_residual=settings.flag("norm_before_residual"),
    )
