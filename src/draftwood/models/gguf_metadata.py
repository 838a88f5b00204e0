"""A GGUF file's metadata as a config.json, and the `GgufLayout` by which a family adds to that.

Each key is followed, or known to be harmless, or refused by name.
"""

import math
import re
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from draftwood.core.errors import DraftwoodError
from draftwood.models.config import FROM_GGUF, MAX_LAYERS
from draftwood.weights.gguf import unsupported_key
from draftwood.weights.mapped_file import TensorInfo

Settings: TypeAlias = Mapping[str, Any]
TENSOR_NAMES = "tensor names"  # a key that is added to the metadata for `GgufLayout.config`
# The router, the stacked experts and the shared one.
EXPERT_TENSORS = {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in ("gate", "up", "gate_up", "down")},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
MTP_TENSORS = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
    "nextn.embed_tokens": "mtp.embed_tokens",
    "nextn.shared_head_head": "mtp.lm_head",
}
EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


@dataclass(frozen=True)
class GgufLayout:
    """How llama.cpp's converter stores a family, where that differs from how it stores Llama."""

    architecture: str
    other_architectures: tuple[str, ...] = ()  # further names of the same layout
    needs_experts: bool = False  # set if a family without experts has the same architecture
    permutes_qk: bool = False  # whether it reorders the query and key rows, which loading then undoes
    # Its name of a module, or of one tensor, -> ours. A layer's are given without the layer's prefix.
    tensors: Mapping[str, str] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)  # required metadata -> the key of a config.json
    partial_rope: bool = False  # whether RoPE may turn only a part of each head
    rope_theta: float = 1e4  # if the file gives none
    defaults: Settings = field(default_factory=dict)  # for other metadata that some files lack
    # From the metadata under the architecture's name and the config so far, the keys to add or change.
    # It must follow each key that it reads, since a file is refused only for keys that nothing has read.
    config: Callable[[Settings, Settings], Settings] = lambda metadata, config: {}


# The keys in these tables come after the architecture's name. First, llama.cpp's -> those of a config.json.
_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {"attention.head_count_kv": "num_key_value_heads", "attention.key_length": "head_dim"}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# Ollama's spellings, and llama.cpp's older one -> llama.cpp's.
_ALIASES = {
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scale_linear": "rope.scaling.factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# The values at which a key changes nothing, for the families that do not read it. Often 0 means "not set".
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0,),
    "expert_count": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.freq_scale": (1,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "ssm.v_head_reordered": (True,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
    "use_parallel_residual": (False,),
}
_HARMLESS = re.compile(
    # Sizes that the tensors show, and settings of layers that the model has only if other keys say so.
    r"vocab_size|expert_(shared_)?feed_forward_length|expert_used_count|rope\.freq_base_swa"
    r"|attention\.layer_norm_epsilon|rope\.scaling\.finetuned"
    # What concerns only embeddings, images and audio. For text, M-RoPE is ordinary RoPE.
    r"|pooling_type|(vision|audio|mm|clip)\..+|(image|video|audio|vision_start|vision_end)_token_(id|index)"
    r"|spatial_merge_size|n_deepstack_layers|(rope\.)?mrope_\w+|rope\.dimension_sections|rope\.section_order"
    # Where the file comes from. Ollama puts the architecture's name before these when it rewrites a file.
    r"|(general|split|quantize\.imatrix|imatrix|training|mradermacher|unsloth)\..+"
)
# Anyone can add a namespace. Text under a name that ends like this is a note on the file. All else may be a setting.
_NOTE = re.compile(
    r".+[._](at|by|on|author|build|comment|commit|contact|date|description|hash|id|license|name|notes?|organization"
    r"|repo|repository|revision|sha\d*|source|time|timestamp|tool|url|uuid|version)"
)


class _TrackedKeys(UserDict[str, Any]):
    """Remembers which keys were read, so that no family has to list those that it follows."""

    def __init__(self, values: Settings) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return self.data[key]


def sigmoid_experts_config(metadata: Settings) -> dict[str, Any]:
    """For `ConfigJson.sigmoid_experts`. Older files leave out the gating function, which its bias then shows."""
    has_bias = any(name.endswith("exp_probs_b.bias") for name in metadata[TENSOR_NAMES])
    if (function := metadata.get("expert_gating_func", 2 if has_bias else 1)) != 2:
        raise unsupported_key("expert_gating_func", function)
    return {
        "n_routed_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
        "moe_intermediate_size": metadata["expert_feed_forward_length"],
        "n_shared_experts": metadata.get("expert_shared_count", 0),
        "n_group": metadata.get("expert_group_count"),
        "topk_group": metadata.get("expert_group_used_count"),
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "routed_scaling_factor": metadata.get("expert_weights_scale"),
    }


def layers_with(metadata: Settings, config: Settings, *modules: str) -> list[bool]:
    """Which layers have one of these modules. The tensors tell it, where converters write the metadata wrongly."""
    layers = range(min(config["num_hidden_layers"], MAX_LAYERS))
    return [any(f"blk.{index}.{each}.weight" in metadata[TENSOR_NAMES] for each in modules) for index in layers]


def gguf_config(
    metadata: Settings, layout: GgufLayout, tensors: Mapping[str, TensorInfo], rope_factors: Settings
) -> dict[str, Any]:
    """`rope_factors` are the RoPE settings that are stored as tensors."""
    prefix = f"{layout.architecture}."
    own = _TrackedKeys({**layout.defaults, **_own_keys(metadata, prefix), TENSOR_NAMES: tensors.keys()})
    try:
        config = _llama_config(own, layout, tensors, rope_factors)
        config |= layout.config(own, config)
    except KeyError as error:
        raise DraftwoodError(f"it has no {prefix}{error.args[0]}. Download or convert it again") from error
    if "short_factor" in rope_factors and config["rope_parameters"].get("rope_type") != "longrope":
        raise DraftwoodError(f"the tensor rope_factors_short.weight is unsupported for {layout.architecture}")
    for key, value in metadata.items():
        if key.startswith(prefix):
            name = _ALIASES.get(key.removeprefix(prefix), key.removeprefix(prefix))
            is_known = name in own.read or bool(_HARMLESS.fullmatch(name)) or _is_neutral(name, own.data, config)
        else:  # the tokenizer checks its own keys
            is_note = isinstance(value, str) and _NOTE.fullmatch(key)
            is_known = key.startswith("tokenizer.") or bool(_HARMLESS.fullmatch(key) or is_note)
        if not is_known:
            raise unsupported_key(key, value)
    return config


def _own_keys(metadata: Settings, prefix: str) -> dict[str, Any]:
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for alias, key in _ALIASES.items():
        if alias in own and own.setdefault(key, own[alias]) != own[alias]:
            raise DraftwoodError(f"{prefix}{alias} and {prefix}{key} are one setting, but differ. Convert it again")
    if "attention.layer_norm_epsilon" in own:  # where the converter puts Nemotron's, although its norms are RMS too
        own.setdefault("attention.layer_norm_rms_epsilon", own["attention.layer_norm_epsilon"])
    if "expert_feed_forward_length" in own:  # a model with experts may have no other MLP
        own["feed_forward_length"] = own.get("feed_forward_length") or own["expert_feed_forward_length"]
    return own


def _llama_config(
    own: Settings, layout: GgufLayout, tensors: Mapping[str, TensorInfo], rope_factors: Settings
) -> dict[str, Any]:
    embedding = tensors["token_embd.weight"]
    config = {ours: own.get(key) for key, ours in _OPTIONAL.items()}
    config |= {ours: own[key] for key, ours in {**_REQUIRED, **layout.keys}.items()}
    config["num_hidden_layers"] -= own.get("nextn_predict_layers", 0)
    rope = {"rope_theta": layout.rope_theta, "rope_type": "linear", **rope_factors}
    rope |= {ours: own[key] for key, ours in _ROPE.items() if key in own}
    if rope["rope_type"] in ("", "none") or (rope["rope_type"] == "linear" and not rope.get("factor")):
        rope["rope_type"] = "default"
    if (rotated := own.get("rope.dimension_count")) is not None:
        if rotated != (head_dim := _head_dim(config)) and not layout.partial_rope:
            raise DraftwoodError(f"it applies RoPE to {rotated} of {head_dim} channels, which is unsupported")
        rope["partial_rotary_factor"] = rotated / head_dim
    return config | {
        FROM_GGUF: True,
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith(("attn_output.bias", "attn_out.bias")) for name in tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "sliding_window": None,
        "rope_parameters": rope,
        "dtype": embedding.encoding if embedding.encoding in ("float16", "float32") else "bfloat16",
    }


def _head_dim(config: Settings) -> int:
    return int(config["head_dim"] or config["hidden_size"] // config["num_attention_heads"])


def _is_neutral(key: str, own: Settings, config: Settings) -> bool:
    """Whether the model is the same without this key, which its family does not read."""
    value = own[key]
    match key:
        case "attention.value_length":
            return bool(value == _head_dim(config))
        case "attention.value_length_swa" | "rope.dimension_count_swa":
            return bool(value == own.get("attention.key_length_swa", _head_dim(config)))
        case "attention.sliding_window":
            return isinstance(value, int) and not 0 < value < config["max_position_embeddings"]
        case "attention.rope_pattern":
            return isinstance(value, list) and all(value)
        case "rope.scaling.yarn_attn_factor" if own.get("rope.scaling.type") == "yarn":
            # The converter fills it from `attention_factor`, which replaces YaRN's own factor, or from `attn_factor`,
            # which transformers and llama.cpp ignore. Only a value that equals or cancels YaRN's says which it was.
            usual = 1 + 0.1 * math.log(own.get("rope.scaling.factor", 1))
            return isinstance(value, float) and any(abs(value - each) < 1e-4 for each in (usual, 1 / usual))
    return value in _NEUTRAL.get(key, ())
