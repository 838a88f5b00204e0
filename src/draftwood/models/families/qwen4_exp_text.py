"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5-MoE with hyper-connections, sparse attention and an n-gram table."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from draftwood.backends.base import Ops, SparseSpec, Value
from draftwood.cache.specs import CacheSpec, KVSpec, StateSpec
from draftwood.core.errors import DraftwoodError, Unsupported
from draftwood.models.config import ConfigJson
from draftwood.models.experts import ExpertsConfig
from draftwood.models.families import qwen3_5_moe_text, qwen3_5_text
from draftwood.models.families.qwen3_5_text import DeltaNetConfig, GatedAttention, GatedAttentionConfig
from draftwood.models.gguf_metadata import Settings
from draftwood.models.hyper_connections import AROUND_MIXER, AROUND_MLP, MIXER, StreamsConfig
from draftwood.models.layers import Layer, LayerConfig
from draftwood.models.loader import Loader, TensorShapes, under
from draftwood.models.ngram_table import CONSTANTS, GGUF_TABLE, NgramConfig
from draftwood.weights.formats import StoredTensor
from draftwood.weights.source import WeightSource

DEFAULTS = qwen3_5_moe_text.DEFAULTS | {
    "partial_rotary_factor": 1,
    "num_experts_per_tok": 10,
    "num_experts": 512,
    "norm_topk_prob": True,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "split_ngram_parts": 512,
}
_INDEXER = "self_attn.indexer"
_INDEXER_TENSORS = ("index_qk_proj", "q_proj", "k_proj", "q_layernorm", "k_layernorm")
_HASH_END = "text_eos_token_id"
_HASH_CONSTANTS = "_ngram_constants"  # a key of a config that was made from GGUF's metadata
_OUTPUT_GATES = {"silu": "swiglu", "sigmoid": "sigmoid_gate"}
_MODULE_NAMES = {
    f"{AROUND_MIXER}.hc_norm": "input_layernorm",
    f"{AROUND_MLP}.hc_norm": "post_attention_layernorm",
    f"{MIXER}.hc_norm": "norm",
}


@dataclass(frozen=True, kw_only=True)
class SparseAttentionConfig(GatedAttentionConfig):
    index_heads: int
    index_dim: int
    sparse: SparseSpec

    @property
    def extra_cache_specs(self) -> list[CacheSpec]:
        """Every token stores the index key of the group that ends with it, since in a tree any of them may end one."""
        pooling = StateSpec.convolution(self.index_dim, self.sparse.group_size)
        return [KVSpec(1, self.index_dim, value_dim=1), pooling, *super().extra_cache_specs]

    def mixer_shapes(self, inputs: int) -> TensorShapes:
        shapes: TensorShapes = {f"{name}_layernorm.weight": (self.index_dim,) for name in "qk"}
        shapes["q_proj.weight"] = (self.index_heads * self.index_dim, inputs)
        return super().mixer_shapes(inputs) | under(_INDEXER, shapes | {"k_proj.weight": (self.index_dim, inputs)})

    def fused(self, prefix: str) -> dict[str, list[str]]:
        stem = f"{prefix}.{_INDEXER}"
        return super().fused(prefix) | {f"{stem}.index_qk_proj": [f"{stem}.{name}_proj.weight" for name in "qk"]}

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        return _SparseAttention(self, load, prefix, index)


class _SparseAttention(GatedAttention):
    config: SparseAttentionConfig

    def load_mixer(self, load: Loader, prefix: str) -> None:
        super().load_mixer(load, prefix)
        config, stem, size = self.config, f"{prefix}.{_INDEXER}", self.config.sparse.group_size
        self._index_inputs = load.linear(f"{stem}.q_proj", f"{stem}.k_proj")
        self._index_norms = [self.load_norm(load, f"{stem}.{name}_layernorm") for name in "qk"]
        self._mean = load.constant(np.full((config.index_dim, size), 1 / size))
        self._no_bias = load.constant(np.zeros(config.index_dim))
        assert self.rope is not None
        self._index_rope = replace(self.rope, head_dim=config.index_dim)
        self._group_rope = replace(self._index_rope, position_offset=1 - size)  # a group is at its first position

    def mixer(self, ops: Ops, normed: Value) -> Value:
        config = self.config
        index_queries, raw_keys = self._index_inputs(ops, normed)
        index_keys = ops.norm(ops.convolve(raw_keys, self._mean, self._no_bias), self._index_norms[1], self.eps)
        unread_values, _ = ops.split(raw_keys, [1, config.index_dim - 1])
        ops.store(ops.rope(index_keys, self._group_rope), unread_values, config.sparse.layer)
        index_queries = ops.rope(ops.norm(index_queries, self._index_norms[0], self.eps), self._index_rope)

        queries_and_gates, keys, values = self.qkv(ops, normed)
        queries, gates = ops.split(queries_and_gates, [config.head_dim] * 2)
        self.store(ops, keys, values)
        assert self.rope is not None
        queries = ops.rope(ops.norm(queries, self.q_norm, self.eps), self.rope)
        attended = ops.sparse_attend(queries, index_queries, self.index, self.attention, config.sparse)
        return self.o(ops, ops.elementwise("sigmoid_gate", gates, attended))[0]


@dataclass(frozen=True)
class _MtpConfig(GatedAttentionConfig):
    """It attends densely, which beyond the dense range can only cost acceptance."""

    def rearrange(self, weights: WeightSource, prefix: str) -> None:
        parts, square = ["mtp.fc_embedding.weight", "mtp.fc_hidden.weight"], (self.hidden_size,) * 2
        if all(weights.shapes.get(name) == square for name in parts):
            weights.derive(parts, {"mtp.fc.weight": ((self.hidden_size, 2 * self.hidden_size), _side_by_side)})

    def unused(self, prefix: str) -> list[str]:
        return [f"{prefix}.{_INDEXER}.{name}.weight" for name in _INDEXER_TENSORS]


def _side_by_side(first: StoredTensor, second: StoredTensor) -> StoredTensor:
    return StoredTensor.of(np.concatenate([first.numpy(), second.numpy()], 1)).converted(first.encoding)


def _experts(config: ConfigJson) -> ExpertsConfig:
    routed = config.experts("num_experts_per_tok", config.flag("norm_topk_prob"))
    return replace(routed, shared_size=config.size("shared_expert_intermediate_size"), shared_gate=True)


def _streams(config: ConfigJson) -> StreamsConfig:
    return StreamsConfig(config.size("hc_count", least=2, most=64), config.size("hc_lowrank"))


def _ngrams(config: ConfigJson) -> NgramConfig:
    ends = config.get("eos_token_id" if config.get(_HASH_END) is None else _HASH_END)
    keys = config.changed(eos_token_id=ends[0] if isinstance(ends, list) else ends)
    return NgramConfig(
        vocab_size=config.size("vocab_size"),
        end_token=keys.size("eos_token_id", least=0, most=config.size("vocab_size") - 1),
        order=config.size("ngram_size", least=2, most=8),
        heads=config.size("heads_per_ngram", most=256),
        width=config.size("ple_embed_dim", config.size("hidden_size")),
        kernel_size=config.size("ple_conv_kernel_size", least=2, most=16),
        shards=config.size("split_ngram_parts", most=2**12),
        constants=config.get(_HASH_CONSTANTS),
    )


def _sparse(config: ConfigJson, layer: LayerConfig, cache_layer: int) -> LayerConfig:
    if config.get("indexer_kv_heads") not in (1, None):
        raise Unsupported("indexer_kv_heads must be 1")
    size = config.size("indexer_compress_ratio", least=2, most=256)
    sparse = SparseSpec(cache_layer, size, config.size("indexer_budget", least=size) // size)
    assert layer.rope is not None
    index_dim = config.size("indexer_head_dim", least=layer.rope.rotated, most=2**14)
    heads = config.size("indexer_n_heads", most=32)
    return SparseAttentionConfig(**vars(layer), index_heads=heads, index_dim=index_dim, sparse=sparse)


def layers(config: ConfigJson) -> list[LayerConfig]:
    if (gate := config.get("output_gate_type") or "silu") not in _OUTPUT_GATES:
        raise Unsupported(f"the output_gate_type {gate!r} is unsupported")
    if kinds := config.get("layer_types"):
        kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
    with_table = config.get("ple_layer_ids") or ()
    found, cache_layers = [], config.num_layers
    for index, layer in enumerate(qwen3_5_text.layers(config.changed(layer_types=kinds), _experts(config))):
        layer = replace(layer, streams=_streams(config), ngrams=_ngrams(config) if index + 1 in with_table else None)
        if isinstance(layer, DeltaNetConfig):
            layer = replace(layer, output_gate=_OUTPUT_GATES[gate])
        else:
            layer = _sparse(config, layer, cache_layers)
        cache_layers += len(layer.extra_cache_specs)
        found.append(layer)
    return found


def model(config: ConfigJson) -> dict[str, Any]:
    changes = qwen3_5_text.model(config, _experts(config))
    return {
        "mtp_layer": _MtpConfig(**vars(replace(changes["mtp_layer"], streams=_streams(config)))),
        "unadaptable_modules": (*changes["unadaptable_modules"], "index_qk_proj"),
        "module_names": _MODULE_NAMES,
    }


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    found = dict(_MOE.config(metadata, config)) | {"output_gate_type": "sigmoid"}  # as llama.cpp assumes
    layers = range(config["num_hidden_layers"])
    ratios = metadata["attention.compress_ratios"][: len(layers)]
    if len({*ratios} - {0}) != 1:
        raise DraftwoodError("its attention.compress_ratios give no sparse layers, or several ratios. Convert it again")
    found |= {"layer_types": ["full_attention" if ratio else "linear_attention" for ratio in ratios]}
    found |= {"indexer_compress_ratio": max(ratios)}
    if "ple.layers" not in metadata:
        return found
    if len(metadata["ple.layers"]) != 1:
        raise DraftwoodError("it has an n-gram table for several layers, which is unsupported")
    metadata.get("ple.image_token_id")  # it concerns only images
    stored = ("ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets")
    return found | {
        "ple_layer_ids": [metadata["ple.layers"][0] + 1],
        "ngram_size": metadata["ple.ngram_size"],
        "heads_per_ngram": metadata["ple.heads_per_ngram"],
        "ple_conv_kernel_size": metadata["ple.conv_kernel"],
        "ple_embed_dim": metadata["embedding_length_per_layer_input"] * len(metadata["ple.head_offsets"]),
        "split_ngram_parts": 1,
        _HASH_END: metadata["ple.eos_token_id"],
        _HASH_CONSTANTS: {ours: metadata[key] for ours, key in zip(CONSTANTS, stored, strict=True)},
    }


_MOE = qwen3_5_moe_text.GGUF
_PARTS = {"down": "input_mix_weight_down", "up": "input_mix_weight_up", "inject": "block_inject_weight"}
_PARTS |= {"norm": "hc_norm", "down_inject": "down_inject"}
_CONNECTIONS = {"hc_attn": AROUND_MIXER, "hc_ffn": AROUND_MLP, "output_hc": f"model.{MIXER}"}
_CONNECTIONS |= {"nextn.hc_head": f"mtp.{MIXER}"}
GGUF = replace(
    _MOE,
    architecture="qwen4exp",
    tensors={
        **_MOE.tensors,
        **{f"{a}_{b}": f"{ours}.{part}" for a, ours in _CONNECTIONS.items() for b, part in _PARTS.items()},
        **{f"indexer.{name}_proj": f"{_INDEXER}.{name}_proj" for name in "qk"},
        **{f"indexer.{name}_norm": f"{_INDEXER}.{name}_layernorm" for name in "qk"},
        **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
        **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        "per_layer_token_embd": GGUF_TABLE,
    },
    keys={
        **_MOE.keys,
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
    },
    config=_from_gguf,
)
