"""Gemma 4. Beyond Gemma 3 it has wider heads in the full layers, last layers that read earlier layers' keys and values,
an embedding for each layer, and in some sizes experts beside the MLP.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from draftwood.backends.base import Ops, Router, Value
from draftwood.cache.specs import CacheSpec
from draftwood.core.errors import DraftwoodError, Unsupported
from draftwood.models.config import ConfigJson, LayerInputs
from draftwood.models.experts import Mlp, RoutedExperts
from draftwood.models.families import gemma3_text as gemma3
from draftwood.models.families.gemma3_text import FULL, SLIDING, GemmaConfig, GemmaLayer
from draftwood.models.gguf_metadata import EXPERT_KEYS, EXPERT_TENSORS, TENSOR_NAMES, Settings
from draftwood.models.layers import Layer, LayerConfig
from draftwood.models.loader import Loader, TensorShapes, divided

DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "per_layer_config": None,  # a family that does not list this key refuses it
}
_DEFAULT_ROPES: dict[str, Settings] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads", "intermediate_size"}
_KV_MODULES = ("self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm")
_EXPERT_NORMS = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(GemmaConfig):
    kv_layer: int | None  # the layer whose keys and values it reads, if it has none of its own
    values_from_keys: bool
    layer_input_size: int

    @property
    def cache_spec(self) -> CacheSpec:
        return super().cache_spec if self.kv_layer is None else None

    @property
    def sizes(self) -> list[int]:
        return [*super().sizes, int(self.kv_layer is None), int(self.values_from_keys), self.layer_input_size]

    def mixer_shapes(self, inputs: int) -> TensorShapes:
        lacking = _KV_MODULES if self.kv_layer is not None else _KV_MODULES[1:2] * self.values_from_keys
        return {name: shape for name, shape in super().mixer_shapes(inputs).items() if not name.startswith(lacking)}

    def mlp_shapes(self) -> TensorShapes:
        hidden, size = self.hidden_size, self.layer_input_size
        shapes = GemmaConfig.mlp_shapes(replace(self, experts=None)) | {"layer_scalar": (1,)}
        if self.experts:
            shapes |= self.experts.shapes(hidden) | {f"{name}.weight": (hidden,) for name in _EXPERT_NORMS}
            shapes["router.proj.weight"] = (self.experts.count, hidden)
            shapes |= {"router.scale": (hidden,), "router.per_expert_scale": (self.experts.count,)}
        if size:
            shapes |= {"per_layer_input_gate.weight": (size, hidden), "per_layer_projection.weight": (hidden, size)}
            shapes["post_per_layer_input_norm.weight"] = (hidden,)
        return shapes

    def fused(self, prefix: str) -> dict[str, list[str]]:
        return self.experts.fused(prefix) if self.experts else {}

    def unused(self, prefix: str) -> list[str]:
        return [f"{prefix}.{module}.weight" for module in _KV_MODULES if self.kv_layer is not None]

    def shard(self, ranks: int) -> Self:
        return replace(super().shard(ranks), mlp_size=divided(self.mlp_size, ranks, "the MLP's intermediate size"))

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        return _Gemma4Layer(self, load, prefix, index if self.kv_layer is None else self.kv_layer)


class _Gemma4Layer(GemmaLayer):
    config: Gemma4Config

    def __init__(self, config: Gemma4Config, load: Loader, prefix: str, index: int) -> None:
        super().__init__(config, load, prefix, index)
        self._scalar = load.constant(load.numbers(f"{prefix}.layer_scalar"))
        if config.experts:
            self._router_logits = load.linear(f"{prefix}.router.proj")
            self._router_norm = load.constant(load.numbers(f"{prefix}.router.scale") * config.hidden_size**-0.5)
            scales = load.constant(load.numbers(f"{prefix}.router.per_expert_scale"))
            self._router = Router(config.experts.top_k, config.experts.normalize, scales)
            self._experts = RoutedExperts(config.experts, load, prefix, config.activation)
            self._expert_norms = [load.vector(f"{prefix}.{name}") for name in _EXPERT_NORMS]
        if config.layer_input_size:
            self._input_gate = load.linear(f"{prefix}.per_layer_input_gate")
            self._input_projection = load.linear(f"{prefix}.per_layer_projection")
            self._input_output_norm = load.vector(f"{prefix}.post_per_layer_input_norm")

    def load_mixer(self, load: Loader, prefix: str) -> None:
        config = self.config
        prefix = f"{prefix}.self_attn"
        names = "q" if config.kv_layer is not None else "qk" if config.values_from_keys else "qkv"
        self._projections = load.linear(*(f"{prefix}.{name}_proj" for name in names))
        self.o = load.linear(f"{prefix}.o_proj")
        self.q_norm = load.vector(f"{prefix}.q_norm")
        if config.kv_layer is None:
            self.k_norm = load.vector(f"{prefix}.k_norm")
            self._v_norm = load.constant(np.ones(config.head_dim))

    def load_mlp(self, load: Loader, prefix: str) -> Callable[[Ops, Value], Value]:
        return Mlp(load, prefix, self.config.activation)

    def mixer(self, ops: Ops, normed: Value) -> Value:
        queries, *own = self._projections(ops, normed)
        if own:
            self.store(ops, own[0], ops.norm(own[-1], self._v_norm, self.eps))
        return self.o(ops, self.attend(ops, queries))[0]

    def feed_forward(self, ops: Ops, x: Value) -> Value:
        dense = super().feed_forward(ops, x)
        if not self.config.experts:
            return dense
        after_dense, before, after = self._expert_norms
        [logits] = self._router_logits(ops, ops.norm(x, self._router_norm, self.eps))
        sparse = self._experts(ops, ops.norm(x, before, self.eps), *ops.route(logits, self._router))
        return ops.elementwise("add", ops.norm(dense, after_dense, self.eps), ops.norm(sparse, after, self.eps))

    def mlp_block(self, ops: Ops, x: Value, *inputs: Value) -> Value:
        x = super().mlp_block(ops, x)
        if inputs:
            gated = ops.elementwise("geglu", *self._input_gate(ops, x), *inputs)
            [added] = self._input_projection(ops, gated)
            x = ops.elementwise("add", x, ops.norm(added, self._input_output_norm, self.eps))
        return ops.scale(x, self._scalar)


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Each layer's input mixes a row of a table with a projection of the token's ordinary embedding."""

    vocab_size: int
    hidden_size: int
    layers: int
    size: int
    eps: float
    tables = ("model.embed_tokens_per_layer.weight",)

    def shapes(self) -> TensorShapes:
        return {
            self.tables[0]: (self.vocab_size, self.layers * self.size),
            "model.per_layer_model_projection.weight": (self.layers * self.size, self.hidden_size),
            "model.per_layer_projection_norm.weight": (self.size,),
        }

    def build(self, load: Loader) -> LayerInputs:
        table = load.linear("model.embed_tokens_per_layer")
        projection = load.linear("model.per_layer_model_projection")
        norm = load.constant(load.numbers("model.per_layer_projection_norm.weight") * 0.5**0.5)
        table_scale = load.constant((self.size / 2) ** 0.5)

        def inputs(ops: Ops, embedded: Value) -> list[Value]:
            # Scaling a norm's input by 1 / sqrt(hidden_size) is the same as multiplying its eps by hidden_size.
            projected = ops.norm(projection(ops, embedded)[0], norm, self.eps * self.hidden_size)
            mixed = ops.elementwise("add", projected, ops.scale(table.embed(ops), table_scale))
            return ops.split(mixed, [self.size] * self.layers)

        return inputs


def layer_types(config: ConfigJson) -> list[str]:
    return [*config.layer_types(SLIDING, period=6)[:-1], FULL]  # the last is full whatever the list says


def layer(config: ConfigJson, index: int, kind: str, kv_layer: int | None) -> Gemma4Config:
    values_from_keys = config.flag("attention_k_eq_v") and kind == FULL
    changes: dict[str, Any]
    if (listed := config.get("per_layer_config")) is not None:
        changes = next((each for key, each in listed.items() if int(key) == index), {})
        if others := sorted(changes.keys() - _PER_LAYER_KEYS):
            raise Unsupported(f"{others[0]} in per_layer_config is unsupported")
    else:
        kv_heads = config.get("num_global_key_value_heads") if values_from_keys else None
        changes = {"head_dim": config.get("global_head_dim")} if kind == FULL else {}
        changes |= {"num_key_value_heads": kv_heads} if kv_heads else {}
    base = gemma3.gemma_layer(config.changed(**changes), kind, (config.get("rope_parameters") or _DEFAULT_ROPES)[kind])
    wide = config.flag("use_double_wide_mlp") and kv_layer is not None
    experts = config.experts("top_k_experts", normalize=True) if config.flag("enable_moe_block") else None
    return Gemma4Config(
        **vars(replace(base, scale=1.0, mlp_size=base.mlp_size * (1 + wide), experts=experts)),
        kv_layer=kv_layer,
        values_from_keys=values_from_keys,
        layer_input_size=config.size("hidden_size_per_layer_input", 0, least=0),
    )


def layers(config: ConfigJson) -> list[LayerConfig]:
    if config.get("rope_scaling"):
        raise Unsupported("rope_scaling is unsupported; give rope_parameters for each layer type")
    kinds = layer_types(config)
    own = config.num_layers - config.size("num_kv_shared_layers", 0, least=0, most=config.num_layers - 1)
    last = {kind: index for index, kind in enumerate(kinds[:own])}
    if set(kinds) - last.keys():
        raise DraftwoodError("num_kv_shared_layers leaves a kind of layer with no keys and values to read")
    return [layer(config, index, kind, None if index < own else last[kind]) for index, kind in enumerate(kinds)]


def model(config: ConfigJson) -> dict[str, Any]:
    changes = gemma3.model(config) | {"unadaptable_modules": ("embed_tokens_per_layer",)}
    if not (size := config.size("hidden_size_per_layer_input", 0, least=0)):
        return changes
    if (vocab_size := config.size("vocab_size_per_layer_input")) < config.size("vocab_size"):
        raise Unsupported("a vocab_size_per_layer_input below vocab_size is unsupported")
    inputs = PerLayerEmbedding(
        vocab_size, config.size("hidden_size"), config.num_layers, size, config.number("rms_norm_eps")
    )
    return changes | {"layer_inputs": inputs}


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    sliding = metadata["attention.sliding_window_pattern"]

    def of_layer(key: str, index: int) -> Any:
        return metadata[key][index] if isinstance(metadata[key], list) else metadata[key]

    per_layer = {
        index: {
            "head_dim": metadata["attention.key_length" + "_swa" * slides],
            "num_key_value_heads": of_layer("attention.head_count_kv", index),
            "intermediate_size": of_layer("feed_forward_length", index),
        }
        for index, slides in enumerate(sliding)
    }
    experts = {key: metadata.get(name) for name, key in _EXPERT_KEYS.items()}
    return {
        **gemma3.gemma_from_gguf(metadata, config),
        **experts,
        "per_layer_config": per_layer,
        "vocab_size_per_layer_input": config["vocab_size"],
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input"),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers"),
        "attention_k_eq_v": f"blk.{sliding.index(False)}.attn_v.weight" not in metadata[TENSOR_NAMES],
        "enable_moe_block": bool(experts["num_experts"]),
    }


_EXPERT_KEYS = EXPERT_KEYS | {"expert_used_count": "top_k_experts"}
GGUF = replace(
    gemma3.GGUF,
    architecture="gemma4",
    tensors={
        **gemma3.GGUF.tensors,
        **{name: ours.removeprefix("mlp.") for name, ours in EXPERT_TENSORS.items()},
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # Ollama's name
        **dict(zip(("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"), _EXPERT_NORMS, strict=True)),
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    config=_from_gguf,
)
