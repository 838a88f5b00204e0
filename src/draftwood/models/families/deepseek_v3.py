"""DeepSeek-V3: latent attention, experts with a sigmoid router after the first layers, and an MTP head.

The KV cache holds one latent and one rotated key for all heads. Each head's key projection is folded into its query,
and its value projection comes after attention. Prefill takes that form too, so that it rounds as decoding does.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from draftwood.backends.base import Ops, Value
from draftwood.cache.specs import CacheSpec, KVSpec
from draftwood.core.errors import Unsupported
from draftwood.models.config import ConfigJson
from draftwood.models.experts import ExpertsConfig
from draftwood.models.gguf_metadata import (
    EXPERT_TENSORS,
    MTP_TENSORS,
    GgufLayout,
    Settings,
    layers_with,
    sigmoid_experts_config,
)
from draftwood.models.layers import Layer, LayerConfig
from draftwood.models.loader import Loader, TensorShapes, under
from draftwood.models.rope import halves_from_pairs, yarn_magnitude
from draftwood.weights.formats import StoredTensor
from draftwood.weights.source import WeightSource

DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "n_shared_experts": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
}
_LOW_RANK_EPS = 1e-6  # whatever the config's
# The MTP head is stored as the layer after the last. Its modules -> ours, in the order in which they are replaced.
_MTP_MODULES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
    "shared_head.head": "lm_head",
    "embed_tokens": "embed_tokens",
}


@dataclass(frozen=True, kw_only=True)
class LatentConfig(LayerConfig):
    """`head_dim` is the width of a head's rotated part."""

    latent_size: int
    query_rank: int  # 0 if queries come straight from the input
    unrotated_dim: int
    value_dim: int
    interleaved: bool  # whether the checkpoint's RoPE pairs neighbouring channels

    @property
    def cache_spec(self) -> CacheSpec:
        return KVSpec(1, self.head_dim + self.latent_size, value_dim=self.latent_size, latent=True)

    @property
    def sizes(self) -> list[int]:
        return [*super().sizes, self.latent_size, self.query_rank, self.unrotated_dim, self.value_dim]

    @property
    def width(self) -> int:
        return max(super().width, self.hidden_size + 3 * self.heads * self.latent_size)

    @property
    def query_module(self) -> str:
        return "q_b_proj" if self.query_rank else "q_proj"

    def mixer_shapes(self, inputs: int) -> TensorShapes:
        heads, latent, rank = self.heads, self.latent_size, self.query_rank
        shapes: TensorShapes = {"q_a_proj.weight": (rank, inputs), "q_a_layernorm.weight": (rank,)} if rank else {}
        shapes |= {
            f"{self.query_module}.weight": (heads * (self.head_dim + self.unrotated_dim), rank or inputs),
            "k_rope_proj.weight": (self.head_dim, inputs),
            "kv_a_proj.weight": (latent, inputs),
            "kv_a_layernorm.weight": (latent,),
            "k_b_proj.weight": (heads * latent, self.unrotated_dim),
            "v_b_proj.weight": (heads * self.value_dim, latent),
            "o_proj.weight": (self.hidden_size, heads * self.value_dim),
        }
        return under("self_attn", shapes)

    def rearrange(self, weights: WeightSource, prefix: str) -> None:
        """Put each head's rotated part first, and part the projections that the checkpoint joins."""
        stem, latent = f"{prefix}.self_attn", self.latent_size
        order = halves_from_pairs if self.interleaved else np.asarray
        rows = np.arange(self.heads * (self.unrotated_dim + self.head_dim)).reshape(self.heads, -1)
        rows = np.concatenate([order(rows[:, self.unrotated_dim :]), rows[:, : self.unrotated_dim]], 1)
        queries = f"{stem}.{self.query_module}.weight"
        weights.select_rows(queries, self.query_rank or self.hidden_size, {queries: rows.ravel()})
        parts = {"kv_a_proj": np.arange(latent), "k_rope_proj": order(latent + np.arange(self.head_dim))}
        parts = {f"{stem}.{name}.weight": taken for name, taken in parts.items()}
        weights.select_rows(f"{stem}.kv_a_proj_with_mqa.weight", self.hidden_size, parts)

        rows = np.arange(self.heads * (self.unrotated_dim + self.value_dim)).reshape(self.heads, -1)
        keys, values = f"{stem}.k_b_proj.weight", f"{stem}.v_b_proj.weight"
        if weights.shapes.get(f"{stem}.kv_b_proj.weight") == (rows.size, latent):
            parts = {keys: rows[:, : self.unrotated_dim].ravel(), values: rows[:, self.unrotated_dim :].ravel()}
            weights.select_rows(f"{stem}.kv_b_proj.weight", latent, parts)
            shape = (self.heads * latent, self.unrotated_dim)
            weights.derive([keys], {keys: (shape, partial(_transposed_by_head, self.heads))})

    def fused(self, prefix: str) -> dict[str, list[str]]:
        """GGUF gives these an axis for the heads."""
        stacks = (f"{prefix}.self_attn.{name}_b_proj.weight" for name in "kv")
        return super().fused(prefix) | {name: [name] for name in stacks}

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        return _LatentAttention(self, load, prefix, index)


def _transposed_by_head(heads: int, matrix: StoredTensor) -> StoredTensor:
    rows, columns = matrix.shape
    stack = replace(matrix, shape=(heads, rows // heads, columns)).transposed()
    return replace(stack, shape=(heads * columns, rows // heads))


class _LatentAttention(Layer):
    config: LatentConfig

    def load_mixer(self, load: Loader, prefix: str) -> None:
        config, prefix = self.config, f"{prefix}.self_attn"
        assert self.rope is not None
        self.rope = self.query_rope = replace(self.rope, head_dim=config.head_dim + config.latent_size)
        self.attention = replace(self.attention, output_width=config.heads * config.latent_size)
        self.q_norm = self.k_norm = None
        first = "q_a_proj" if config.query_rank else "q_proj"
        self._inputs = load.linear(*(f"{prefix}.{name}" for name in (first, "k_rope_proj", "kv_a_proj")))
        self._query_norm = load.vector(f"{prefix}.q_a_layernorm") if config.query_rank else None
        self._query_up = load.linear(f"{prefix}.q_b_proj") if config.query_rank else None
        self._latent_norm = load.vector(f"{prefix}.kv_a_layernorm")
        self._keys_up = load.split(f"{prefix}.k_b_proj.weight", config.heads)
        self._values_up = load.split(f"{prefix}.v_b_proj.weight", config.heads)
        self.o = load.linear(f"{prefix}.o_proj")

    def mixer(self, ops: Ops, normed: Value) -> Value:
        queries, rotated_key, latent = self._inputs(ops, normed)
        if self._query_up:
            [queries] = self._query_up(ops, ops.norm(queries, self._query_norm, _LOW_RANK_EPS))
        queries = ops.linear_by_head(queries, self._keys_up, self.config.head_dim)
        latent = ops.norm(latent, self._latent_norm, _LOW_RANK_EPS)
        self.store(ops, ops.concat([rotated_key, latent]), latent)
        return self.o(ops, ops.linear_by_head(self.attend(ops, queries), self._values_up, 0))[0]


def _attention(config: ConfigJson) -> LayerConfig:
    if config.flag("attention_bias"):
        raise Unsupported("latent attention with biases is unsupported")
    base = config.changed(head_dim=config.size("qk_rope_head_dim"), num_key_value_heads=1).llama_layer()
    unrotated = config.size("qk_nope_head_dim", most=2**14)
    scale, rope = (base.head_dim + unrotated) ** -0.5, config.rope_parameters()
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2
    return LatentConfig(
        **vars(replace(base, scale=scale)),
        latent_size=config.size("kv_lora_rank", most=2**14),
        query_rank=config.size("q_lora_rank", 0, least=0),
        unrotated_dim=unrotated,
        value_dim=config.size("v_head_dim", most=2**14),
        interleaved=config.flag("rope_interleave"),
    )


def _experts(config: ConfigJson) -> ExpertsConfig:
    return config.sigmoid_experts(config.size("moe_intermediate_size") * config.size("n_shared_experts", 0, least=0))


def with_experts(config: ConfigJson, dense: LayerConfig) -> list[LayerConfig]:
    first = config.size("first_k_dense_replace", 0, least=0)
    kinds = config.per_layer("mlp_layer_types", ["dense" if i < first else "sparse" for i in range(config.num_layers)])
    sparse = replace(dense, experts=_experts(config))
    return [sparse if kind == "sparse" else dense for kind in kinds]


def with_mtp_head(config: ConfigJson, dense: LayerConfig) -> dict[str, Any]:
    stored = f"layers.{config.num_layers}"
    names = {f"{stored}.{theirs}": f"mtp.{ours}" for theirs, ours in _MTP_MODULES.items()}
    names |= {stored: "mtp.layers.0", "shared_experts": "shared_expert"}
    return {"mtp_layer": replace(dense, experts=_experts(config)), "module_names": names}


def layers(config: ConfigJson) -> list[LayerConfig]:
    return with_experts(config, _attention(config))


def model(config: ConfigJson) -> dict[str, Any]:
    reordered = ("q_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
    return with_mtp_head(config, _attention(config)) | {"unadaptable_modules": reordered}


def experts_from_gguf(metadata: Settings, config: Settings) -> dict[str, Any]:
    metadata.get("leading_dense_block_count")  # the tensors show it
    kinds = ["dense" if each else "sparse" for each in layers_with(metadata, config, "ffn_down")]
    return sigmoid_experts_config(metadata) | {"mlp_layer_types": kinds}


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    """Newer files give the cache's widths as the head's, and the unfolded ones under keys that end in `_mla`."""
    rotated, value_length = metadata["rope.dimension_count"], metadata["attention.value_length"]
    rope = config["rope_parameters"] | {"partial_rotary_factor": 1}
    if multiplier := metadata.get("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(multiplier / 0.1, 6))
    return experts_from_gguf(metadata, config) | {
        "rope_parameters": rope,
        "kv_lora_rank": metadata["attention.kv_lora_rank"],
        "q_lora_rank": metadata.get("attention.q_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": metadata.get("attention.key_length_mla", config["head_dim"]) - rotated,
        "v_head_dim": metadata.get("attention.value_length_mla", value_length),
    }


_ATTENTION_TENSORS = {name: f"{name}_proj" for name in ("q_a", "q_b", "k_b", "v_b", "kv_b")}
_ATTENTION_TENSORS |= {"kv_a_mqa": "kv_a_proj_with_mqa", "q_a_norm": "q_a_layernorm", "kv_a_norm": "kv_a_layernorm"}
GGUF = GgufLayout(
    "deepseek2",
    tensors={f"attn_{theirs}": f"self_attn.{ours}" for theirs, ours in _ATTENTION_TENSORS.items()}
    | EXPERT_TENSORS
    | MTP_TENSORS,
    partial_rope=True,
    config=_from_gguf,
)
