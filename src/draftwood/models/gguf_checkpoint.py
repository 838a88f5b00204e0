"""A GGUF model as the checkpoint that it was converted from: with a config, and tensors under transformers' names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from draftwood.core.errors import DraftwoodError, warn
from draftwood.models.registry import FAMILIES, family_config, family_module
from draftwood.weights.formats import StoredTensor
from draftwood.weights.gguf import GgufFile, unpermuted
from draftwood.weights.hub import Checkpoint
from draftwood.weights.source import Shapes

_ROPE_FACTORS = "rope_freqs.weight"  # Llama 3's scaling, which the converter stores as a tensor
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
_TENSOR = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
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
        self.encodings = {_our_name(name): info.encoding for name, info in self._infos.items()}
        self.config = self._config()
        for key in (each.format(self.config["model_type"]) for each in _NOT_FOLLOWED):
            if self.metadata.get(key):
                warn(f"Draftwood does not follow {key} in {name}.")
        head_dim = family_config(self.config, name, self.config_name).layers[0].head_dim
        if (rotated := self.metadata.get(f"{self.config['model_type']}.rope.dimension_count", head_dim)) != head_dim:
            raise DraftwoodError(f"{name} applies RoPE to {rotated} of {head_dim} channels, which is unsupported.")
        self._permuted = head_dim * getattr(family_module(self.config["model_type"]), "GGUF_PERMUTES_QK", False)

    def weight_files(self) -> list[Path]:
        return list(self._files)

    def open_weights(self, path: Path) -> "_RenamedFile":
        return _RenamedFile(self._files[path], self._permuted)

    def generation_config(self) -> tuple[dict[str, Any], str]:
        """A model that names a temperature samples."""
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

    def _config(self) -> dict[str, Any]:
        if (architecture := self.metadata.get("general.architecture")) not in FAMILIES:
            raise DraftwoodError(
                f"{self.name} has the architecture {architecture!r}, and from GGUF only {', '.join(FAMILIES)} run. "
                "Use the model's Hugging Face checkpoint."
            )
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)}
        lacking = [prefix + key for key in _REQUIRED if key not in own]
        if lacking := lacking + list({"token_embd.weight"} - self._infos.keys()):
            raise DraftwoodError(f"{self.name} has no {lacking[0]}. Download or convert it again.")
        for key, neutral in _NEUTRAL.items():
            if own.get(key, neutral) != neutral:
                raise DraftwoodError(
                    f"{self.name} sets {prefix}{key} to {own[key]}, which is unsupported in GGUF. "
                    "Use the model's Hugging Face checkpoint."
                )
        qkv_bias_alone = "blk.0.attn_q.bias" in self._infos and "blk.0.attn_output.bias" not in self._infos
        if "blk.0.attn_qkv.weight" in self._infos or (qkv_bias_alone and architecture != "qwen2"):
            raise DraftwoodError(
                f"{self.name} has fused attention projections, or biases on only some of them, which is unsupported "
                f"for {architecture}. Use the model's Hugging Face checkpoint."
            )
        embedding = self._infos["token_embd.weight"]
        return {ours: own.get(key) for key, ours in (_REQUIRED | _OPTIONAL).items()} | {
            "model_type": architecture,
            "vocab_size": embedding.shape[0],
            "tie_word_embeddings": "output.weight" not in self._infos,
            "attention_bias": "blk.0.attn_output.bias" in self._infos,
            "mlp_bias": "blk.0.ffn_down.bias" in self._infos,
            "sliding_window": None,
            "rope_parameters": self._rope_parameters(own),
            "dtype": embedding.encoding if embedding.encoding in ("float16", "float32") else "bfloat16",
        }

    def _rope_parameters(self, own: Mapping[str, Any]) -> dict[str, Any]:
        rope = {"rope_theta": 10000.0, "rope_type": "linear"} | {_ROPE[key]: own[key] for key in _ROPE if key in own}
        if rope["rope_type"] == "none" or (rope["rope_type"] == "linear" and not rope.get("factor")):
            rope["rope_type"] = "default"
        for file in self._files.values():
            if _ROPE_FACTORS in file.tensors:
                if file.tensors[_ROPE_FACTORS].size > 2**16:
                    raise DraftwoodError(f"The tensor {_ROPE_FACTORS} of {self.name} is too large. Convert it again.")
                rope["frequency_factors"] = file.read(_ROPE_FACTORS).numpy().tolist()
        return rope


class _RenamedFile:
    def __init__(self, file: GgufFile, permuted_head_dim: int) -> None:
        self._file, self._head_dim = file, permuted_head_dim
        self._names = {_our_name(name): name for name in file.tensors if name != _ROPE_FACTORS}
        self.shapes: Shapes = {ours: file.tensors[name].shape for ours, name in self._names.items()}

    def read(self, name: str) -> StoredTensor:
        tensor = self._file.read(self._names[name])
        return unpermuted(tensor, self._head_dim) if self._head_dim and re.search(r"\.[qk]_proj\.", name) else tensor


def _our_name(name: str) -> str:
    """An unknown tensor keeps its name, under which it is refused."""
    if not (found := _TENSOR.fullmatch(name)) or found[2] not in _MODULES:
        return name
    return f"model.layers.{found[1]}." * bool(found[1]) + f"{_MODULES[found[2]]}.{found[3]}"


def _as_written(value: Any) -> Any:
    """0.6, where the file's float32 is 0.6000000238."""
    return float(f"{value:.7g}") if isinstance(value, float) else value
