"""Qwen3.5: Gated DeltaNet in three layers of four, and gated attention in the fourth."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from draftwood.backends.base import DeltaHeads, Ops, Value
from draftwood.cache.specs import CacheSpec, StateSpec
from draftwood.core.errors import DraftwoodError
from draftwood.models.config import FROM_GGUF, ConfigJson
from draftwood.models.experts import ExpertsConfig
from draftwood.models.gguf_metadata import MTP_TENSORS, TENSOR_NAMES, GgufLayout, Settings
from draftwood.models.layers import ATTENTION_PROJECTIONS, Layer, LayerConfig
from draftwood.models.loader import Loader, TensorShapes, divided, under

DEFAULTS = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_L2_EPS = 1e-6
_RAW_MTP = "_raw_mtp"  # set for a GGUF file that keeps the MTP head as the checkpoint has it, as Ollama's may


@dataclass(frozen=True)
class GatedAttentionConfig(LayerConfig):
    def mixer_shapes(self, inputs: int) -> TensorShapes:
        return super().mixer_shapes(inputs) | {"self_attn.q_proj.weight": (2 * self.heads * self.head_dim, inputs)}

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        return GatedAttention(self, load, prefix, index)


class GatedAttention(Layer):
    def mixer(self, ops: Ops, normed: Value) -> Value:
        queries_and_gates, keys, values = self.qkv(ops, normed)
        queries, gates = ops.split(queries_and_gates, [self.config.head_dim] * 2)  # within each head
        self.store(ops, keys, values)
        return self.o(ops, ops.elementwise("sigmoid_gate", gates, self.attend(ops, queries)))[0]


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(LayerConfig):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int
    from_gguf: bool  # llama.cpp's converter stores -exp(A_log)
    # For Qwen3.5, it also assigns the value heads to the key heads round-robin. We keep that order, since quantized
    # blocks span heads.
    round_robin: bool
    output_gate: str = "swiglu"

    @property
    def widths(self) -> list[int]:
        """Of the queries, the keys and the values."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]

    @property
    def cache_spec(self) -> CacheSpec:
        delta_rule = StateSpec.delta_rule(self.value_heads, self.key_dim, self.value_dim)
        return StateSpec.convolution(sum(self.widths), self.kernel_size) + delta_rule

    @property
    def sizes(self) -> list[int]:
        return [*super().sizes, *self.widths, self.key_dim]

    def mixer_shapes(self, inputs: int) -> TensorShapes:
        shapes = {
            "in_proj_qkv.weight": (sum(self.widths), inputs),
            "in_proj_z.weight": (self.widths[2], inputs),
            "in_proj_a.weight": (self.value_heads, inputs),
            "in_proj_b.weight": (self.value_heads, inputs),
            "conv1d.weight": (sum(self.widths), 1, self.kernel_size),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_dim,),
            "out_proj.weight": (self.hidden_size, self.widths[2]),
        }
        return under("linear_attn", shapes)

    def fused(self, prefix: str) -> dict[str, list[str]]:
        stem = f"{prefix}.linear_attn.in_proj_"
        pairs = (("qkv", "z"), ("b", "a"))
        return super().fused(prefix) | {f"{stem}{a}_{b}": [f"{stem}{a}.weight", f"{stem}{b}.weight"] for a, b in pairs}

    def shard(self, ranks: int) -> Self:
        layer = super().shard(ranks)
        key_heads = divided(self.key_heads, ranks, "the number of DeltaNet key heads")
        return replace(layer, key_heads=key_heads, value_heads=self.value_heads // ranks)

    def sections(self) -> dict[str, list[int]]:
        turns = self.value_heads // self.key_heads if self.round_robin else 1
        heads, values = ([count // turns] * turns for count in (self.value_heads, self.widths[2]))
        sections = dict.fromkeys(("in_proj_qkv", "conv1d"), self.widths[:2] + values)
        sections |= dict.fromkeys(("in_proj_z", "out_proj"), values)
        sections |= dict.fromkeys(("in_proj_a", "in_proj_b", "A_log", "dt_bias"), heads)
        return {f"linear_attn.{name}": lengths for name, lengths in sections.items()}

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        return _DeltaNet(self, load, prefix, index)


class _DeltaNet(Layer):
    config: DeltaNetConfig

    def load_mixer(self, load: Loader, prefix: str) -> None:
        config = self.config
        prefix = f"{prefix}.linear_attn"
        self._inputs = load.linear(*(f"{prefix}.in_proj_{name}" for name in ("qkv", "z", "a", "b")))
        self.o = load.linear(f"{prefix}.out_proj")
        self._output_norm = load.vector(f"{prefix}.norm")
        self._kernel = load.constant(load.numbers(f"{prefix}.conv1d.weight"))
        self._no_bias = load.constant(np.zeros(sum(config.widths)))
        # With these weights an RMS norm gives keys the length 1, and queries 1 / sqrt(key_dim).
        self.q_norm, self.k_norm = (
            load.constant(np.full(config.key_dim, config.key_dim**power)) for power in (-1, -0.5)
        )
        heads = np.arange(config.value_heads)
        stored = load.numbers(f"{prefix}.A_log")
        group = config.value_heads // config.key_heads
        key_heads = heads % config.key_heads if config.round_robin else heads // group
        rates = load.constant(-stored if config.from_gguf else np.exp(stored))
        biases = load.constant(load.numbers(f"{prefix}.dt_bias"))
        self._heads = DeltaHeads(config.key_dim, key_heads.tolist(), rates, biases)

    def mixer(self, ops: Ops, normed: Value) -> Value:
        mixed, gates, decay_inputs, beta_inputs = self._inputs(ops, normed)
        mixed = ops.elementwise("silu", ops.convolve(mixed, self._kernel, self._no_bias))
        queries, keys, values = ops.split(mixed, self.config.widths)
        eps = _L2_EPS / self.config.key_dim
        queries, keys = ops.norm(queries, self.q_norm, eps), ops.norm(keys, self.k_norm, eps)
        read = ops.delta_rule(queries, keys, values, decay_inputs, beta_inputs, self._heads)
        normed = ops.norm(read, self._output_norm, self.eps)
        return self.o(ops, ops.elementwise(self.config.output_gate, gates, normed))[0]


def attention_layer(config: ConfigJson, experts: ExpertsConfig | None = None) -> LayerConfig:
    """For text, the three axes of M-RoPE hold the same position, which makes it ordinary RoPE."""
    layer = GatedAttentionConfig(**vars(config.llama_layer(partial_rope=True)))
    biased = ATTENTION_PROJECTIONS * config.flag("attention_bias")
    return replace(layer, qk_norm=True, biased=biased, norm_offset=float(not config.flag(FROM_GGUF)), experts=experts)


def layers(config: ConfigJson, experts: ExpertsConfig | None = None) -> list[LayerConfig]:
    attention = attention_layer(config, experts)
    delta_net = DeltaNetConfig(
        **vars(replace(attention, rope=None, biased=())),
        key_heads=config.size("linear_num_key_heads"),
        value_heads=config.size("linear_num_value_heads", most=2**14),
        key_dim=config.size("linear_key_head_dim", most=2**14),
        value_dim=config.size("linear_value_head_dim", most=2**14),
        kernel_size=config.size("linear_conv_kernel_dim", least=2, most=256),
        from_gguf=config.flag(FROM_GGUF),
        round_robin=config.flag(FROM_GGUF),
    )
    if delta_net.value_heads % delta_net.key_heads:
        raise DraftwoodError("linear_num_key_heads must divide linear_num_value_heads")
    kinds = config.layer_types("linear_attention", config.size("full_attention_interval"))
    return [attention if kind == "full_attention" else delta_net for kind in kinds]


def model(config: ConfigJson, experts: ExpertsConfig | None = None) -> dict[str, Any]:
    reordered = config.flag(FROM_GGUF) and config.get("linear_num_key_heads") != config.get("linear_num_value_heads")
    unadaptable = ("linear_attn",) * reordered + ("norm",) * config.flag(FROM_GGUF)  # GGUF adds 1 to a norm's weights
    mtp_layer = attention_layer(config.changed(**{FROM_GGUF: False}) if config.get(_RAW_MTP) else config, experts)
    return {"mtp_layer": mtp_layer, "unadaptable_modules": unadaptable}


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    recurrent = metadata.get("attention.recurrent_layers")
    kv_heads = config["num_key_value_heads"]
    if isinstance(kv_heads, list):  # Ollama lists them by layer, with 0 for a DeltaNet
        recurrent = recurrent or [not each for each in kv_heads]
        kv_heads = max(kv_heads)
    return {
        _RAW_MTP: any(name.startswith("mtp.") for name in metadata[TENSOR_NAMES]),
        "num_key_value_heads": kv_heads,
        "linear_value_head_dim": metadata["ssm.inner_size"] // metadata["ssm.time_step_rank"],
        "full_attention_interval": metadata.get("full_attention_interval", 4),
        "layer_types": recurrent and ["linear_attention" if each else "full_attention" for each in recurrent],
    }


GGUF = GgufLayout(
    "qwen35",
    tensors={
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_beta_alpha": "linear_attn.in_proj_b_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_dt": "linear_attn.dt_bias",  # Ollama's name
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        **MTP_TENSORS,
    },
    keys={
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    partial_rope=True,
    config=_from_gguf,
)
