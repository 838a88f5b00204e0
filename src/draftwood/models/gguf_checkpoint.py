"""A GGUF model as the checkpoint that it was converted from: with a config, and tensors under transformers' names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError, warn
from draftwood.models.config import reading_config
from draftwood.models.config_json import FROM_GGUF
from draftwood.models.gguf_layout import TENSOR_NAMES, GgufLayout
from draftwood.models.registry import FAMILIES, family_config, family_module
from draftwood.models.tensors import MTP, MTP_LAYER
from draftwood.weights.formats import StoredTensor
from draftwood.weights.gguf import GgufFile, unpermuted
from draftwood.weights.hub import Checkpoint
from draftwood.weights.source import Shapes

# RoPE settings that the converter stores as tensors.
_ROPE_FACTORS = {
    "rope_freqs.weight": "frequency_factors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_TENSOR = re.compile(r"(?:blk\.(\d{1,9})\.)?((.*?)(\.weight|\.bias)?)", re.DOTALL)
# Keys after the architecture's name -> those of a config.json.
_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.rope_pattern": "no_rope_layers",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# Any other value of these would change the model in a way that the families do not follow.
_NEUTRAL = {
    "expert_count": 0,
    "attention.causal": True,
    "attention.scale": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    n: n for n in ("top_k", "top_p", "min_p")
}
# These are left out with a warning. Converters fill the first from keys with different meanings, so llama.cpp too
# derives YaRN's attention factor from its scaling factor alone.
_NOT_FOLLOWED = ("{}.rope.scaling.yarn_attn_factor", "general.sampling.mirostat", "general.sampling.xtc_probability")


class GgufCheckpoint(Checkpoint):
    config_name = "metadata"
    owns_folder = False

    def __init__(self, name: str, paths: Sequence[Path], local: bool) -> None:
        self.name, self.local, self.folder = name, local, paths[0].parent
        if missing := [path for path in paths if not path.is_file()]:
            raise DraftwoodError(f"{missing[0]} is missing, and is a part of {name}. Put every part in one folder.")
        self._files = {path: GgufFile(path) for path in paths}
        self.metadata = self._files[paths[0]].metadata
        self._require_one_whole_model()
        self._infos = {name: info for file in self._files.values() for name, info in file.tensors.items()}
        self._architecture = self.metadata.get("general.architecture")
        model_type, self._layout = self._family()
        self.config = {"model_type": model_type, **self._config()}
        self.encodings = {self._our_name(name): info.encoding for name, info in self._infos.items()}
        for key in (each.format(self._architecture) for each in _NOT_FOLLOWED):
            if self.metadata.get(key):
                warn(f"Draftwood does not follow {key} in {name}.")
        head_dim = family_config(self.config, name, self.config_name).layers[0].head_dim
        self._permuted_head_dim = head_dim if self._layout.permutes_qk else 0

    def weight_files(self) -> list[Path]:
        return list(self._files)

    def open_weights(self, path: Path) -> "_RenamedFile":
        file = self._files[path]
        names = {self._our_name(name): name for name in file.tensors if name not in _ROPE_FACTORS}
        return _RenamedFile(file, names, self._permuted_head_dim)

    def generation_config(self) -> tuple[dict[str, Any], str]:
        """Sampling is on by default if the metadata gives a temperature."""
        keys = {ours: f"general.sampling.{key}" for key, ours in _SAMPLING.items()}
        settings = {ours: _as_written(self.metadata[key]) for ours, key in keys.items() if key in self.metadata}
        return settings | {"do_sample": "temperature" in settings}, f"the metadata of {self.name}"

    def _require_one_whole_model(self) -> None:
        if (kind := self.metadata.get("general.type", "model")) != "model":
            raise DraftwoodError(f"{self.name} is a GGUF file of the type {kind!r}. Give a language model's file.")
        for index, (path, file) in enumerate(self._files.items()):
            number, count = file.metadata.get("split.no", 0), file.metadata.get("split.count") or 1
            if (number, count) != (index, len(self._files)):
                raise DraftwoodError(
                    f"{path} is the part with the index {number} of a model in {count} parts. "
                    "Put every part in one folder, under its original name."
                )

    def _family(self) -> tuple[str, GgufLayout]:
        layouts = {each: layout for each in FAMILIES if (layout := getattr(family_module(each), "GGUF", None))}
        for model_type, layout in layouts.items():
            if layout.architecture == self._architecture:
                return model_type, layout
        known = ", ".join(layout.architecture for layout in layouts.values())
        raise DraftwoodError(
            f"{self.name} has the architecture {self._architecture!r}, and from GGUF only {known} run. "
            "Use the model's Hugging Face checkpoint."
        )

    def _config(self) -> dict[str, Any]:
        prefix, layout = f"{self._architecture}.", self._layout
        own = {key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)}
        if "expert_feed_forward_length" in own:  # a model with experts may have no other MLP
            own.setdefault("feed_forward_length", own["expert_feed_forward_length"])
        lacking = [prefix + key for key in (*_REQUIRED, *layout.keys) if key not in own]
        if lacking := lacking + list({"token_embd.weight"} - self._infos.keys()):
            raise DraftwoodError(f"{self.name} has no {lacking[0]}. Download or convert it again.")
        self._require_supported(own)
        embedding = self._infos["token_embd.weight"]
        config: dict[str, Any] = {
            ours: own.get(key) for key, ours in {**_REQUIRED, **_OPTIONAL, **layout.keys}.items()
        } | {
            FROM_GGUF: True,
            "vocab_size": embedding.shape[0],
            "tie_word_embeddings": "output.weight" not in self._infos,
            "attention_bias": any(name.endswith("attn_output.bias") for name in self._infos),
            "mlp_bias": "blk.0.ffn_down.bias" in self._infos,
            "sliding_window": None,
            "rope_parameters": self._rope_parameters(own),
            "dtype": embedding.encoding if embedding.encoding in ("float16", "float32") else "bfloat16",
        }
        with reading_config(self.name, self.config_name):
            config["num_hidden_layers"] -= own.get("nextn_predict_layers", 0)
            if (rotated := own.get("rope.dimension_count")) is not None:
                head_dim = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
                if rotated != head_dim and "rope.dimension_count" not in layout.follows:
                    raise DraftwoodError(f"it applies RoPE to {rotated} of {head_dim} channels, which is unsupported")
                config["rope_parameters"]["partial_rotary_factor"] = rotated / head_dim
            try:
                return config | dict(layout.config(own | {TENSOR_NAMES: self._infos.keys()}, config))
            except KeyError as error:
                raise DraftwoodError(f"it has no {prefix}{error.args[0]}") from error

    def _require_supported(self, own: Mapping[str, Any]) -> None:
        architecture, layout = self._architecture, self._layout
        for key, neutral in _NEUTRAL.items():
            if own.get(key, neutral) != neutral and key not in (*layout.keys, *layout.follows):
                raise DraftwoodError(
                    f"{self.name} sets {architecture}.{key} to {own[key]}, which is unsupported in GGUF. "
                    "Use the model's Hugging Face checkpoint."
                )
        # In a block with no attn_output, attn_qkv is a Gated DeltaNet's.
        fused = architecture != "phi3" and any(
            name.endswith(".attn_qkv.weight") and name.replace("qkv", "output") in self._infos for name in self._infos
        )
        qkv_bias_alone = "blk.0.attn_q.bias" in self._infos and "blk.0.attn_output.bias" not in self._infos
        if fused or (qkv_bias_alone and architecture != "qwen2"):
            raise DraftwoodError(
                f"{self.name} has fused attention projections, or biases on only some of them, which is unsupported "
                f"for {architecture}. Use the model's Hugging Face checkpoint."
            )

    def _our_name(self, name: str) -> str:
        """An unknown tensor keeps its name, under which it is refused. The layer after the last is the MTP head."""
        found, names = _TENSOR.fullmatch(name), _MODULES | dict(self._layout.tensors)
        assert found is not None
        layer, tensor, module, suffix = found.groups("")
        if tensor not in names and module not in names:
            return name
        ours = names.get(tensor) or names[module] + suffix
        if not layer or ours.startswith(MTP):
            return ours
        is_mtp = int(layer) == self.config["num_hidden_layers"] < self.metadata[f"{self._architecture}.block_count"]
        return f"{MTP_LAYER}.{ours}" if is_mtp else f"model.layers.{layer}.{ours}"

    def _rope_parameters(self, own: Mapping[str, Any]) -> dict[str, Any]:
        rope = {"rope_theta": 10000.0, "rope_type": "linear"} | {_ROPE[key]: own[key] for key in _ROPE if key in own}
        if rope["rope_type"] == "none" or (rope["rope_type"] == "linear" and not rope.get("factor")):
            rope["rope_type"] = "default"
        for file in self._files.values():
            for name in file.tensors.keys() & _ROPE_FACTORS.keys():
                if file.tensors[name].size > 2**16:
                    raise DraftwoodError(f"The tensor {name} of {self.name} is too large. Convert it again.")
                rope[_ROPE_FACTORS[name]] = file.read(name).numpy().tolist()
        return rope


class _RenamedFile:
    def __init__(self, file: GgufFile, names: Mapping[str, str], permuted_head_dim: int) -> None:
        """`names` maps our tensor names to the file's."""
        self._file, self._names, self._head_dim = file, names, permuted_head_dim
        self.shapes: Shapes = {ours: file.tensors[name].shape for ours, name in self._names.items()}

    def read(self, name: str) -> StoredTensor:
        tensor = self._file.read(self._names[name])
        return unpermuted(tensor, self._head_dim) if self._head_dim and re.search(r"\.[qk]_proj\.", name) else tensor


def _as_written(value: Any) -> Any:
    """0.6, where the file's float32 is 0.6000000238."""
    return float(f"{value:.7g}") if isinstance(value, float) else value
