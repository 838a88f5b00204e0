"""The configs of the public draft networks, recognised and translated once."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from draftwood.core.errors import DraftwoodError, unknown
from draftwood.core.params import checked_number
from draftwood.models.config import MAX_SIZE, ModelConfig, reading_config
from draftwood.models.registry import family_config
from draftwood.weights.hub import Checkpoint
from draftwood.weights.source import WeightSource

MAX_BLOCK = 256
_PROJECTORS = {None: "dflash", "domino": "domino", "causal_v5": "domino", "dspark": "dspark"}


@dataclass(frozen=True)
class BlockConfig:
    """DFlash, or its backbone under Domino's or DSpark's correction."""

    kind: str
    backbone: ModelConfig
    aux_layers: tuple[int, ...]
    block_size: int
    mask_token: int
    shifted: bool  # the root's own row predicts the next token
    uncorrected_depths: int = 0
    gru_size: int = 0
    correction_size: int = 0  # 0 if there is no correction
    confidence_inputs: int = 0  # input width of DSpark's confidence head, which drafting does not use

    @property
    def depth(self) -> int:
        return self.block_size - (not self.shifted)


@dataclass(frozen=True)
class Eagle3Config:
    backbone: ModelConfig  # of one layer
    prefix: str  # of the layer's tensors
    aux_layers: tuple[int, ...]
    feature_size: int
    draft_vocab_size: int
    norm_each_feature: bool
    norm_all_features: bool
    norm_before_residual: bool
    norm_before_head: bool
    pass_normed: bool  # children receive the hidden state after the final norm


def is_block_drafter(raw: Mapping[str, Any]) -> bool:
    architectures = str(raw.get("architectures"))
    return "dflash_config" in raw or any(name in architectures for name in ("DFlash", "DominoDraft", "DSpark"))


def is_draft_network(raw: Mapping[str, Any]) -> bool:
    return is_block_drafter(raw) or "speculators_model_type" in raw or "draft_vocab_size" in raw


def parse_eagle3(checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> Eagle3Config | None:
    """None if the checkpoint is in neither of EAGLE-3's layouts."""
    raw, name = checkpoint.config, checkpoint.name
    if "speculators_model_type" in raw:
        with reading_config(name):
            if raw["speculators_model_type"] != "eagle3":
                raise unknown("speculators_model_type", raw["speculators_model_type"], ["eagle3"])
            if not isinstance(raw.get("transformer_layer_config"), dict):
                raise DraftwoodError("it has no transformer_layer_config")
        layer = family_config({"num_hidden_layers": 1} | raw["transformer_layer_config"], name)
        _require_verifier(_DrafterJson(name, raw, raw.get("speculators_config")), target_name)
        return _eagle3(_DrafterJson(name, raw), layer, target, flat=False)
    if "draft_vocab_size" in raw or (raw.get("num_hidden_layers") == 1 and _has_eagle3_tensors(checkpoint)):
        return parse_flat_eagle3(raw, name, target)
    return None


def parse_flat_eagle3(raw: Mapping[str, Any], name: str, target: ModelConfig) -> Eagle3Config:
    config = family_config(raw, name)
    layer = replace(config, layers=tuple(replace(each, qk_norm=False) for each in config.layers))
    return _eagle3(_DrafterJson(name, raw, raw.get("eagle_config")), layer, target, flat=True)


def _require_verifier(settings: "_DrafterJson", target_name: str) -> None:
    """Two sizes of one family can have the same width. Only the names' sizes are compared, so fine-tunes pass."""
    verifier = settings.values.get("verifier")
    made_for = str(verifier.get("name_or_path")) if isinstance(verifier, dict) else ""
    its, ours = (set(re.findall(r"[-_]([\d.]+)b(?![a-z\d])", name.lower())) for name in (made_for, target_name))
    if its and ours and not its & ours:
        raise settings.other_target(f"its config names {made_for}")


def _has_eagle3_tensors(checkpoint: Checkpoint) -> bool:
    names = WeightSource.of(checkpoint).shapes
    found = any(name.startswith("midlayer.") for name in names)
    if "fc.weight" in names and not found:
        raise DraftwoodError(f"{checkpoint.name} is an EAGLE-1 or EAGLE-2 drafter. Use an EAGLE-3 one.")
    return found


class _DrafterJson:
    """Exporters differ on which keys are nested, so a nested section's keys override the top-level ones."""

    def __init__(self, name: str, raw: Mapping[str, Any], nested: object = None) -> None:
        self.name = name
        sections = [raw, nested] if isinstance(nested, dict) else [raw]
        self.values = {key: value for section in sections for key, value in section.items() if value is not None}

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        with reading_config(self.name):
            return int(checked_number(key, self.values.get(key, default), int, least, most))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.values.get(key, default))

    def choice(self, key: str, choices: Mapping[Any, str]) -> str:
        value = self.values.get(key)
        if not isinstance(value, str | None) or value not in choices:
            with reading_config(self.name):
                raise unknown(key, value, filter(None, choices))
        return choices[value]

    def layer_ids(self, key: str, offset: int, default: list[int], target: ModelConfig) -> tuple[int, ...]:
        """`offset` is 1 where an id names the layer whose output is taken."""
        ids = self.values.get(key, [layer - offset for layer in default])
        with reading_config(self.name):
            if not isinstance(ids, list) or not ids:
                raise DraftwoodError(f"{key} must be a list of layers")
            aux_layers = tuple(
                checked_number(f"Each of {key}", each, int, -MAX_SIZE, MAX_SIZE) + offset for each in ids
            )
        if not all(0 <= layer <= target.num_layers for layer in aux_layers):
            raise self.other_target(f"it reads the layers {ids} and the model has {target.num_layers}")
        return aux_layers

    def require_same(self, what: str, its: int, targets: int) -> None:
        if its != targets:
            raise self.other_target(f"it expects {what} of {its} and the model's is {targets}")

    def other_target(self, cause: str) -> DraftwoodError:
        return DraftwoodError(
            f"The drafter {self.name} was made for another model: {cause}. Use one made for this model, or 'lookup'."
        )


def spread_layers(count: int, layers: int) -> list[int]:
    """DFlash's default: evenly from the second layer to the third from last."""
    if count == 1:
        return [layers // 2 + 1]
    return [round(1 + index * (layers - 4) / (count - 1)) + 1 for index in range(count)]


def parse_block(raw: Mapping[str, Any], name: str, target: ModelConfig) -> BlockConfig:
    settings, backbone = _DrafterJson(name, raw, raw.get("dflash_config")), family_config(raw, name)
    settings.require_same("a hidden size", backbone.hidden_size, target.hidden_size)
    settings.require_same("a vocabulary", backbone.vocab_size, target.vocab_size)
    settings.require_same("a depth", settings.integer("num_target_layers", target.num_layers), target.num_layers)
    if any(layer.window for layer in backbone.layers) or "sliding_attention" in settings.values.get("layer_types", ()):
        raise DraftwoodError(
            f"The drafter {settings.name} has sliding windows, on whose meaning its trainers disagree. "
            "Use one with full attention, or 'lookup'."
        )
    is_dspark = "DSpark" in str(settings.values.get("architectures"))
    config = BlockConfig(
        kind="dspark" if is_dspark else settings.choice("projector_type", _PROJECTORS),
        backbone=backbone,
        aux_layers=settings.layer_ids(
            "target_layer_ids", 1, spread_layers(backbone.num_layers, target.num_layers), target
        ),
        block_size=settings.integer("block_size", least=2, most=MAX_BLOCK),
        mask_token=settings.integer("mask_token_id", least=0, most=target.vocab_size - 1),
        shifted=False,
    )
    if config.kind == "domino":
        return replace(
            config,
            shifted=settings.flag("shift_label"),
            uncorrected_depths=settings.integer("pure_draft_prefix_len", 0, least=0),
            gru_size=settings.integer("gru_hidden_dim"),
            correction_size=settings.integer("emb_dim"),
        )
    if config.kind == "dspark":
        rank = settings.integer("markov_rank", 0, least=0)
        if rank:
            settings.choice("markov_head_type", {None: "", "vanilla": ""})
        inputs = backbone.hidden_size + rank * settings.flag("confidence_head_with_markov", True)
        confidence_inputs = inputs * settings.flag("enable_confidence_head")
        return replace(config, shifted=True, correction_size=rank, confidence_inputs=confidence_inputs)
    return config


def _eagle3(settings: _DrafterJson, layer: ModelConfig, target: ModelConfig, flat: bool) -> Eagle3Config:
    feature_size = settings.integer("target_hidden_size", layer.hidden_size)
    settings.require_same("a hidden size", feature_size, target.hidden_size)
    settings.require_same("a vocabulary", layer.vocab_size, target.vocab_size)
    if layer.num_layers != 1:
        raise DraftwoodError(f"The EAGLE-3 drafter {settings.name} has {layer.num_layers} layers. Use one that has 1.")
    default_layers = [2, target.num_layers // 2, target.num_layers - 3]
    return Eagle3Config(
        backbone=layer,
        prefix="midlayer" if flat else "layers.0",
        aux_layers=settings.layer_ids("eagle_aux_hidden_state_layer_ids", int(flat), default_layers, target),
        feature_size=feature_size,
        draft_vocab_size=settings.integer("draft_vocab_size", layer.vocab_size, most=layer.vocab_size),
        norm_each_feature=settings.flag("fc_norm"),
        norm_all_features=settings.flag("norm_before_fc"),
        norm_before_residual=settings.flag("norm_before_residual"),
        # The two layouts mean different things by this key.
        norm_before_head=not flat or settings.flag("norm_output", True),
        pass_normed=not flat and settings.flag("norm_output"),
    )
