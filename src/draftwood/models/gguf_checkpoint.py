"""A GGUF model as the checkpoint that it was converted from: with a config, and tensors under transformers' names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from draftwood.core.errors import DraftwoodError
from draftwood.models.config import reading_config
from draftwood.models.embedding_models import embedding_model_error
from draftwood.models.gguf_metadata import GgufLayout, gguf_config
from draftwood.models.layers import LayerConfig
from draftwood.models.registry import FAMILIES, family_config, family_module
from draftwood.models.rope import halves_from_pairs
from draftwood.models.tensors import MTP, MTP_LAYER
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import StoredTensor
from draftwood.weights.gguf import GgufFile, unsupported_key
from draftwood.weights.source import Shapes

# RoPE settings that the converter stores as tensors.
_ROPE_FACTORS = {
    "rope_freqs.weight": "frequency_factors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
MODULES = {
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
_NON_TEXT = ("v.", "mm.", "a.")  # Ollama keeps vision and audio networks in the model's file
_TENSOR = re.compile(r"(?:blk\.(\d{1,9})\.)?((.*?)(\.weight|\.bias)?)", re.DOTALL)
# Keys after "general.sampling." -> those of a generation config.
_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
}
_SAMPLERS_OFF = {"mirostat": 0, "xtc_probability": 0, "penalty_last_n": -1}  # our penalty counts the whole text
_SAMPLER_DETAILS = ("mirostat_tau", "mirostat_eta", "xtc_threshold")


class GgufCheckpoint(Checkpoint):
    config_name = "metadata"
    owns_folder = False

    def __init__(self, name: str, paths: Sequence[Path], local: bool) -> None:
        self.name, self.local, self.folder = name, local, paths[0].parent
        if missing := [path for path in paths if not path.is_file()]:
            raise DraftwoodError(f"{missing[0]} is missing, and is a part of {name}. Put every part in one folder.")
        self._files = {path: GgufFile(path) for path in paths}
        self.metadata = {key: value for file in reversed(self._files.values()) for key, value in file.metadata.items()}
        self._infos = {name: info for file in self._files.values() for name, info in file.tensors.items()}
        self._require_one_whole_model()
        self._infos = {name: info for name, info in self._infos.items() if not name.startswith(_NON_TEXT)}
        self._architecture = self.metadata.get("general.architecture")
        self._refuse_embedding_model()
        model_type, self._layout = self._family()
        if "token_embd.weight" not in self._infos:
            raise DraftwoodError(f"{self.name} has no token_embd.weight. Download or convert it again.")
        rope_factors = self._rope_factors()
        with reading_config(name, self.config_name):
            self.config = {"model_type": model_type} | gguf_config(
                self.metadata, self._layout, self._infos, rope_factors
            )
        self.encodings = {self.our_name(name): info.encoding for name, info in self._infos.items()}
        if len(self.encodings) < len(self._infos):
            [(twice, _)] = Counter(map(self.our_name, self._infos)).most_common(1)
            raise DraftwoodError(f"{name} has two tensors for {twice}. Convert it again.")
        layer = family_config(self.config, name, self.config_name).layers[0]
        self.permuted = layer if self._layout.permutes_qk else None

    def weight_files(self) -> list[Path]:
        return list(self._files)

    def open_weights(self, path: Path) -> "RenamedFile":
        file = self._files[path]
        names = {
            self.our_name(name): name for name in file.tensors if name in self._infos and name not in _ROPE_FACTORS
        }
        return RenamedFile(file, names, self.permuted)

    def generation_config(self) -> tuple[dict[str, Any], str]:
        """Sampling is on by default if the metadata gives a temperature."""
        prefix = "general.sampling."
        given = {key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)}
        if given.get("penalty_repeat", 1) == 1:
            given.pop("penalty_last_n", None)
        with reading_config(self.name, self.config_name):
            for key, value in given.items():
                if key not in (*_SAMPLING, *_SAMPLER_DETAILS) and value != _SAMPLERS_OFF.get(key):
                    raise unsupported_key(prefix + key, value)
        settings = {ours: _as_written(given[key]) for key, ours in _SAMPLING.items() if key in given}
        settings["do_sample"] = "temperature" in settings
        settings["suppress_tokens"] = self.metadata.get("tokenizer.ggml.suppress_tokens")
        return settings, f"the metadata of {self.name}"

    def _require_one_whole_model(self) -> None:
        if (kind := self.metadata.get("general.type", "model")) != "model":
            remedy = "Give its base as the model, and it as the lora" if kind == "adapter" else "Give a language model"
            raise DraftwoodError(f"{self.name} is a GGUF file of the type {kind!r}. {remedy}.")
        for index, (path, file) in enumerate(self._files.items()):
            number, count = file.metadata.get("split.no", 0), file.metadata.get("split.count") or 1
            if (number, count) != (index, len(self._files)):
                raise DraftwoodError(
                    f"{path} is the part with the index {number} of a model in {count} parts. "
                    "Put every part in one folder, under its original name."
                )
        stored = sum(len(file.tensors) for file in self._files.values())
        if not len(self._infos) == stored == self.metadata.get("split.tensors.count", stored):
            raise DraftwoodError(f"The parts of {self.name} lack or repeat some tensors. Download them again.")

    def _refuse_embedding_model(self) -> None:
        pools = self.metadata.get(f"{self._architecture}.pooling_type")
        if pools or re.search("bert|embed", str(self._architecture)):
            raise embedding_model_error(self.name)

    def _family(self) -> tuple[str, GgufLayout]:
        layouts = {each: layout for each in FAMILIES if (layout := getattr(family_module(each), "GGUF", None))}
        has_experts = bool(self.metadata.get(f"{self._architecture}.expert_count"))
        for model_type, layout in sorted(layouts.items(), key=lambda each: not each[1].needs_experts):
            is_named = self._architecture in (layout.architecture, *layout.other_architectures)
            if is_named and (has_experts or not layout.needs_experts):
                return model_type, replace(layout, architecture=self._architecture)
        known = ", ".join(sorted({layout.architecture for layout in layouts.values()}))
        raise DraftwoodError(
            f"{self.name} has the architecture {self._architecture!r}, and from GGUF only {known} run. "
            "Use the model's Hugging Face checkpoint."
        )

    def our_name(self, name: str) -> str:
        """An unknown tensor keeps its name, under which it is refused. The layer after the last is the MTP head."""
        found = _TENSOR.fullmatch(name)
        names = MODULES | dict(self._layout.tensors)
        assert found is not None
        layer, tensor, module, suffix = found.groups("")
        if module == "attn_qkv" and f"blk.{layer}.attn_output.weight" in self._infos:  # else it is a DeltaNet's
            names[module] = "self_attn.qkv_proj"
        if tensor not in names and module not in names:
            return name
        ours = names.get(tensor) or names[module] + suffix
        if not layer or ours.startswith(MTP):
            return ours
        is_mtp = int(layer) == self.config["num_hidden_layers"] < self.metadata[f"{self._architecture}.block_count"]
        return f"{MTP_LAYER}.{ours}" if is_mtp else f"model.layers.{layer}.{ours}"

    def _rope_factors(self) -> dict[str, list[float]]:
        rope = {}
        for file in self._files.values():
            for name in file.tensors.keys() & _ROPE_FACTORS.keys():
                if file.tensors[name].size > 2**16:
                    raise DraftwoodError(f"The tensor {name} of {self.name} is too large. Convert it again.")
                rope[_ROPE_FACTORS[name]] = file.read(name).numpy().tolist()
        if rope.keys() not in (set(), {"frequency_factors"}, {"short_factor", "long_factor"}):
            raise DraftwoodError(f"{self.name} has RoPE tensors that do not fit together: {', '.join(sorted(rope))}.")
        return rope


class RenamedFile:
    def __init__(self, file: GgufFile, names: Mapping[str, str], permuted: LayerConfig | None) -> None:
        """`names` maps our tensor names to the file's. `permuted` is set if its query and key rows are reordered."""
        self._file, self._names, self._permuted = file, names, permuted
        self.shapes: Shapes = {ours: file.tensors[name].shape for ours, name in self._names.items()}

    def read(self, name: str) -> StoredTensor:
        tensor = self._file.read(self._names[name])
        if not (layer := self._permuted) or not re.search(r"\.(q|k|qkv)_proj\.(?!lora_A)", name):
            return tensor
        if tensor.shape[0] % layer.head_dim:  # it is refused for its shape
            return tensor
        rows = np.arange(tensor.shape[0])
        rotated = (layer.heads + layer.kv_heads) * layer.head_dim  # the values come after those
        rows[:rotated] = halves_from_pairs(rows[:rotated].reshape(-1, layer.head_dim)).ravel()
        return tensor.take(rows)


def _as_written(value: Any) -> Any:
    """0.6, where the file's float32 is 0.6000000238."""
    return float(f"{value:.7g}") if isinstance(value, float) else value
