"""EAGLE-3: one layer over a token and the feature of the position before it.

Its checkpoints come in three layouts: flat, speculators and DeepSeek's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from draftwood.backends.base import Matrix, Ops, Value
from draftwood.core.errors import DraftwoodError
from draftwood.models.config import MAX_CONTEXT, ModelConfig
from draftwood.models.draft.config import (
    SPECULATORS_TYPE,
    DraftConfig,
    DrafterJson,
    is_deepspec_eagle3,
    speculators_layer_keys,
)
from draftwood.models.layers import Scale
from draftwood.models.loader import Loader, TensorShapes
from draftwood.weights.checkpoint import Checkpoint

_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Eagle3Config(DraftConfig):
    feature_size: int
    norm_each_feature: bool
    norm_all_features: bool
    norm_before_residual: bool
    prefix: str = "layers.0"  # of the tensors of its one layer
    norm_before_head: bool = True
    pass_normed: bool = False  # children receive the hidden state after the final norm


def parse_eagle3(checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> Eagle3Config | None:
    """None if the checkpoint is in none of EAGLE-3's layouts."""
    raw, name = checkpoint.config, checkpoint.name
    if SPECULATORS_TYPE in raw:
        layer_keys = {"num_hidden_layers": 1} | speculators_layer_keys(raw, name)
        settings = DrafterJson(name, layer_keys, raw)
        settings.require_verifier(target_name)
        backbone = settings.backbone(layer_keys)
        return _parse(settings, backbone, target, _AUX_LAYERS, offset=0, pass_normed=settings.flag("norm_output"))
    if is_deepspec_eagle3(raw):
        settings = DrafterJson(name, raw)
        return _parse(settings, settings.backbone(raw), target, "target_layer_ids", offset=1)
    if "draft_vocab_size" in raw or (raw.get("num_hidden_layers") == 1 and _has_flat_tensors(checkpoint)):
        return parse_flat_eagle3(raw, name, target)
    return None


def parse_flat_eagle3(raw: Mapping[str, Any], name: str, target: ModelConfig) -> Eagle3Config:
    settings = DrafterJson(name, raw, raw.get("eagle_config"))
    # SpecForge builds Llama's layer, but may keep the target's model_type.
    has_targets_type = "LlamaForCausalLMEagle3" in str(raw.get("architectures")) and raw.get("model_type") == "phi3"
    backbone = settings.backbone({**raw, "model_type": "llama"} if has_targets_type else raw, qk_norm=False)
    normed = settings.flag("norm_output", True)  # it means something else in the speculators layout
    return _parse(settings, backbone, target, _AUX_LAYERS, offset=1, prefix="midlayer", norm_before_head=normed)


def _has_flat_tensors(checkpoint: Checkpoint) -> bool:
    names = checkpoint.tensors().shapes
    found = any(name.startswith("midlayer.") for name in names)
    if "fc.weight" in names and not found:
        if "layers.0.hidden_norm.weight" in names:
            raise DrafterJson(checkpoint.name).unsupported("is an EAGLE-3 in a layout of its own")
        raise DraftwoodError(f"{checkpoint.name} is an EAGLE-1 or EAGLE-2 drafter. Use an EAGLE-3 one.")
    return found


def _window(settings: DrafterJson, backbone: ModelConfig) -> int:
    """Trainers give a window to Llama's layers too, which have none in transformers."""
    [slides] = settings.sliding_layers(backbone)
    if not settings.get("layer_types") and settings.get("model_type") == "llama":
        slides = settings.flag("use_sliding_window") and settings.flag("sliding_window")
    return settings.integer("sliding_window", backbone.layers[0].window or None, most=MAX_CONTEXT) if slides else 0


def _parse(
    settings: DrafterJson, backbone: ModelConfig, target: ModelConfig, ids_key: str, offset: int, **by_layout: Any
) -> Eagle3Config:
    settings.require_sizes(backbone, target)
    if (count := backbone.num_layers) != 1:
        raise DraftwoodError(f"The EAGLE-3 drafter {settings.name} has {count} layers. Use one that has 1.")
    config = Eagle3Config(
        backbone=replace(backbone, layers=(replace(backbone.layers[0], window=_window(settings, backbone)),)),
        aux_layers=settings.layer_ids(ids_key, offset, [2, target.num_layers // 2, target.num_layers - 3], target),
        feature_size=target.hidden_size,
        draft_vocab_size=settings.integer("draft_vocab_size", backbone.vocab_size, most=backbone.vocab_size),
        adjacent_rope_pairs=settings.has_adjacent_rope_pairs(),
        logit_scale=settings.number("logit_scale"),
        norm_each_feature=settings.flag("fc_norm"),
        norm_all_features=settings.flag("norm_before_fc"),
        norm_before_residual=settings.flag("norm_before_residual"),
        **by_layout,
    )
    settings.require_all_read("eagle_config")
    return config


def eagle3_shapes(config: Eagle3Config) -> TensorShapes:
    """Without the embedding and the vocabulary maps, which a checkpoint may leave out."""
    hidden = config.backbone.hidden_size
    features = len(config.aux_layers) * config.feature_size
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
        self._config, self._embedding = config, embedding
        self._eps = config.backbone.eps
        self._input_norm = load.vector("input_norm") if config.norm_all_features else None
        self._feature_norms = None
        if config.norm_each_feature:
            self._feature_norms = load.vector(*(f"fc_norm.{index}" for index in range(len(config.aux_layers))))
        self._fuse = load.matrix("fc")
        self._hidden_norm = load.vector(f"{config.prefix}.hidden_norm")
        self._layer = config.backbone.layers[0].build(load, config.prefix, 0)
        self._norm = load.vector("norm")
        self._head = load.matrix("lm_head")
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
        x = ops.elementwise("add", normed if config.norm_before_residual else feature, attended)
        x = layer.mlp_block(ops, ops.select(x))
        final = ops.norm(x, self._norm, self._eps)
        [logits] = ops.linear(final if config.norm_before_head else x, [self._head])
        return [self._scale_logits(ops, logits), final if config.pass_normed else x]
