"""Telling a draft network's config.json from a model's, and reading what all of its layouts share."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from draftwood.core.errors import DraftwoodError, unknown
from draftwood.core.params import checked_number
from draftwood.models.config import MAX_SIZE, ConfigJson, ModelConfig, reading_config
from draftwood.models.registry import family_config

SPECULATORS_TYPE = "speculators_model_type"  # the key that marks the layout of the `speculators` library
BLOCK_SPECULATORS = ("dflash", "dflash2", "dspark")
_MODEL_SIZE = re.compile(r"[-_]([\d.]+)b(?![a-z\d])")  # as in "qwen3-4b"
_LAYER_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")  # whose layers the draft networks can be made of
# What those families read.
_LAYER_KEYS = re.compile(
    r"model_type|(torch_)?dtype|(vocab|hidden|intermediate)_size|num_(hidden_layers|(attention|key_value)_heads)"
    r"|head_dim|hidden_act|rms_norm_eps|(attention|mlp)_bias|rope_(theta|scaling|parameters)|no_rope_layer(s|_interval)"
    r"|(original_)?max_position_embeddings|layer_types|(use_)?sliding_window|max_window_layers"
)
# Keys that no draft network here follows, each with the values at which it changes nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "drafter_mlp": (True,),
    "next_layer_regular": (True,),
    "parallel_draft_step": (1,),
    "partial_rotary_factor": (1,),
    "position_embedding_type": ("rope",),
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "use_mtp_layernorm": (False,),
}
_HARMLESS_KEYS = re.compile(
    # What transformers stores with every model, and where a file comes from.
    r"_.*|architectures|auto_map|model_type|(torch_)?dtype|use_cache|tie_\w+|\w+_token_(id|index)|\w+_version"
    r"|\w+_implementation|base_model_\w+_plan|id2label|label2id|return_dict|output_(attentions|hidden_states)"
    r"|(max_)?length(_penalty)?|num_(beams|beam_groups|return_sequences)|temperature|top_[kp]|typical_p"
    r"|repetition_penalty|\w*name_or_path|target_model(_type|_name|_path)?|target_num_hidden_layers|stock_drafter"
    # Training.
    r"|(\w+_)?(train|training|loss|dropout|lr)(_\w+)?|pretraining_tp|initializer_range|gradient_checkpointing"
    r"|ttt_length|\w+_anchors|\w+_requires_grad|fresh_fraction|selected_prefix_(teacher_\w+|\w*checkpointing)"
    # Parts that have tensors of their own, by which they are loaded or refused.
    r"|\w*(experts?|moe|router)(_\w+)?|decoder_sparse_step|norm_topk_prob|draft_num_hidden_layers"
    r"|projector_type|emb_dim|gru_hidden_dim|markov_\w+|\w*confidence_head\w*|has_lm_head|parallel_draft_heads_\w+"
)


def is_block_drafter(raw: Mapping[str, Any]) -> bool:
    if SPECULATORS_TYPE in raw:
        return raw[SPECULATORS_TYPE] in BLOCK_SPECULATORS
    architectures = str(raw.get("architectures"))
    return "dflash_config" in raw or bool(re.search("DFlash|DominoDraft|DSpark|DSpine", architectures))


def is_deepspec_eagle3(raw: Mapping[str, Any]) -> bool:
    """DeepSeek's layout, named after its training library."""
    return "Eagle3Model" in str(raw.get("architectures")) and "target_layer_ids" in raw


def is_draft_network(raw: Mapping[str, Any]) -> bool:
    return is_block_drafter(raw) or is_deepspec_eagle3(raw) or SPECULATORS_TYPE in raw or "draft_vocab_size" in raw


@dataclass(frozen=True)
class DraftConfig:
    """What the block drafters and EAGLE-3 have in common."""

    backbone: ModelConfig
    aux_layers: tuple[int, ...]
    draft_vocab_size: int
    adjacent_rope_pairs: bool
    logit_scale: float  # applied before any softcap


class DrafterJson:
    """Exporters differ on which keys are nested, so each section's keys override those of the sections before it."""

    def __init__(self, name: str, *sections: object) -> None:
        self.name = name
        self._keys_read = {SPECULATORS_TYPE, "transformer_layer_config"}
        mappings = [section for section in sections if isinstance(section, Mapping)]
        self._values = {key: value for section in mappings for key, value in section.items() if value is not None}

    def get(self, key: str, default: Any = None) -> Any:
        self._keys_read.add(key)
        return self._values.get(key, default)

    def require_all_read(self, own_section: str = "") -> None:
        """Trainers keep adding keys, and some change the computation without changing any tensor.

        Outside the drafter's own section, configs carry over many switches of their target's that are turned off.
        """
        own = self.get(own_section, {})
        for key, value in self._values.items():
            is_on = value or (isinstance(own, Mapping) and key in own)
            if is_on and key not in self._keys_read and not _HARMLESS_KEYS.fullmatch(key):
                raise DraftwoodError(
                    f"The drafter {self.name} sets {key}, which Draftwood does not follow. Use another one, or "
                    "'lookup'. If the key changes nothing, delete it from the drafter's config.json."
                )

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        with reading_config(self.name):
            return int(checked_number(key, self.get(key, default), int, least, most))

    def number(self, key: str, default: float = 1.0, least: float = 0.0) -> float:
        with reading_config(self.name):
            return float(checked_number(key, self.get(key, default), float, least, math.inf))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, default))

    def first_flag(self, *keys: str) -> bool | None:
        """Of several spellings of one setting, the first that is given."""
        given = [value for value in map(self.get, keys) if value is not None]
        return bool(given[0]) if given else None

    def choice(self, key: str, choices: Mapping[Any, str]) -> str:
        value = self.get(key)
        if not isinstance(value, str | None) or value not in choices:
            with reading_config(self.name):
                raise unknown(key, value, filter(None, choices))
        return choices[value]

    def layer_ids(self, key: str, offset: int, default: Sequence[int], target: ModelConfig) -> tuple[int, ...]:
        """`offset` is 1 where an id names the layer whose output is taken."""
        ids = self.get(key, [layer - offset for layer in default])
        with reading_config(self.name):
            if not isinstance(ids, list) or not ids:
                raise DraftwoodError(f"{key} must be a list of layers")
            aux_layers = tuple(
                checked_number(f"Each of {key}", each, int, -MAX_SIZE, MAX_SIZE) + offset for each in ids
            )
        if not all(0 <= layer <= target.num_layers for layer in aux_layers):
            raise self.other_target(f"it reads the layers {ids} and the model has {target.num_layers}")
        return aux_layers

    def backbone(self, layer_keys: Mapping[str, Any], **layer_changes: Any) -> ModelConfig:
        """The network's layers, from the section that describes them as a model's config.json would."""
        for key, neutral in _NEUTRAL_VALUES.items():
            if (value := self.get(key, neutral[0])) not in neutral:
                raise self.unsupported(f"sets {key} to {value!r}")
        layer_keys = {key: value for key, value in layer_keys.items() if _LAYER_KEYS.fullmatch(key)}
        self._keys_read |= {key for key, value in layer_keys.items() if self._values.get(key) == value}
        rope = layer_keys.get("rope_scaling") or layer_keys.get("rope_parameters")
        if isinstance(rope, dict) and (share := rope.get("partial_rotary_factor", 1)) != 1:
            raise self.unsupported(f"sets partial_rotary_factor to {share!r}")
        if (model_type := layer_keys.get("model_type")) not in _LAYER_FAMILIES:
            raise self.unsupported(f"has layers of the model_type {model_type!r}")
        config = family_config(layer_keys, self.name)
        return replace(config, layers=tuple(replace(layer, **layer_changes) for layer in config.layers))

    def sliding_layers(self, backbone: ModelConfig) -> list[bool]:
        """Those that `layer_types` marks, whatever the family. Without that list, those that the family marks."""
        if not (kinds := self.get("layer_types")):
            return [bool(layer.window) for layer in backbone.layers]
        with reading_config(self.name):
            listed = ConfigJson({"num_hidden_layers": backbone.num_layers, "layer_types": kinds}, {})
            return [kind == "sliding_attention" for kind in listed.layer_types("sliding_attention", 1)]

    def has_adjacent_rope_pairs(self) -> bool:
        return self.first_flag("is_neox_style", "rope_is_neox_style") is False

    def require_same(self, what: str, expected: int, actual: int) -> None:
        if expected != actual:
            raise self.other_target(f"it expects {what} of {expected} and the model's is {actual}")

    def require_sizes(self, backbone: ModelConfig, target: ModelConfig) -> None:
        self.require_same("a hidden size", self.integer("target_hidden_size", backbone.hidden_size), target.hidden_size)
        self.require_same("a vocabulary", backbone.vocab_size, target.vocab_size)
        self.require_same("a depth", self.integer("num_target_layers", target.num_layers), target.num_layers)

    def require_verifier(self, target_name: str) -> None:
        """Two sizes of one family can have the same width. Only the names' sizes are compared, so fine-tunes pass."""
        verifier = DrafterJson(self.name, self.get("speculators_config")).get("verifier")
        made_for = str(verifier.get("name_or_path")) if isinstance(verifier, dict) else ""
        expected, actual = (set(_MODEL_SIZE.findall(name.lower())) for name in (made_for, target_name))
        if expected and actual and not expected & actual:
            raise self.other_target(f"its config names {made_for}")

    def other_target(self, cause: str) -> DraftwoodError:
        return DraftwoodError(
            f"The drafter {self.name} was made for another model: {cause}. Use one made for this model, or 'lookup'."
        )

    def unsupported(self, what: str) -> DraftwoodError:
        return DraftwoodError(f"The drafter {self.name} {what}, which is unsupported. Use another one, or 'lookup'.")


def speculators_layer_keys(raw: Mapping[str, Any], name: str) -> dict[str, Any]:
    with reading_config(name):
        if raw[SPECULATORS_TYPE] not in (known := ("eagle3", *BLOCK_SPECULATORS)):
            raise unknown(SPECULATORS_TYPE, raw[SPECULATORS_TYPE], known)
        if not isinstance(keys := raw.get("transformer_layer_config"), dict):
            raise DraftwoodError("it has no transformer_layer_config")
    return keys
