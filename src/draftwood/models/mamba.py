"""The Mamba-2 mixer, which Nemotron-H and Granite 4 share."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from draftwood.backends.base import DeltaHeads, Ops, Value
from draftwood.cache.specs import CacheSpec, StateSpec
from draftwood.core.errors import DraftwoodError, Unsupported
from draftwood.models.config import FROM_GGUF, ConfigJson
from draftwood.models.gguf_metadata import TENSOR_NAMES, Settings
from draftwood.models.layers import Layer, LayerConfig
from draftwood.models.loader import Loader, TensorShapes, divided, under

MAMBA_TENSORS = {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}


@dataclass(frozen=True, kw_only=True)
class MambaConfig(LayerConfig):
    state_heads: int
    state_head_dim: int
    state_size: int
    groups: int  # of heads that share B and C
    kernel_size: int
    from_gguf: bool  # llama.cpp's converter stores -exp(A_log)

    @property
    def widths(self) -> list[int]:
        """Of x, B and C."""
        return [self.state_heads * self.state_head_dim] + [self.groups * self.state_size] * 2

    @property
    def cache_spec(self) -> CacheSpec:
        state = StateSpec.delta_rule(self.state_heads, self.state_size, self.state_head_dim)
        return StateSpec.convolution(sum(self.widths), self.kernel_size) + state

    @property
    def sizes(self) -> list[int]:
        return [*super().sizes, *self.widths, self.state_size]

    @property
    def width(self) -> int:
        return max(super().width, self.hidden_size + 3 * sum(self.widths))

    def mixer_shapes(self, inputs: int) -> TensorShapes:
        inner, convolved = self.widths[0], sum(self.widths)
        shapes = {
            "in_proj.weight": (inner + convolved + self.state_heads, inputs),
            "conv1d.weight": (convolved, 1, self.kernel_size),
            "norm.weight": (inner,),
            "out_proj.weight": (self.hidden_size, inner),
        }
        return under("mamba", shapes | dict.fromkeys(("A_log", "D", "dt_bias"), (self.state_heads,)))

    def shard(self, ranks: int) -> Self:
        """The gated norm spans a group, so a rank needs whole groups."""
        groups = divided(self.groups, ranks, "the number of Mamba groups")
        return replace(super().shard(ranks), groups=groups, state_heads=self.state_heads // ranks)

    def sections(self) -> dict[str, list[int]]:
        return {"mamba.in_proj": [self.widths[0], *self.widths, self.state_heads], "mamba.conv1d": self.widths}

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        return MambaLayer(self, load, prefix, index)


class MambaLayer(Layer):
    config: MambaConfig

    def load_mixer(self, load: Loader, prefix: str) -> None:
        config, prefix = self.config, f"{prefix}.mamba"
        self._inputs = load.linear(f"{prefix}.in_proj")
        self.o = load.linear(f"{prefix}.out_proj")
        self._output_norm = load.vector(f"{prefix}.norm")
        self._kernel = load.constant(load.numbers(f"{prefix}.conv1d.weight"))
        has_bias = "conv1d" in config.biased
        self._bias = load.constant(load.numbers(f"{prefix}.conv1d.bias") if has_bias else np.zeros(sum(config.widths)))
        self._skip = load.constant(load.numbers(f"{prefix}.D").repeat(config.state_head_dim))
        stored = load.numbers(f"{prefix}.A_log")
        rates = load.constant(-stored if config.from_gguf else np.exp(stored))
        groups = np.arange(config.state_heads) // (config.state_heads // config.groups)
        biases = load.constant(load.numbers(f"{prefix}.dt_bias"))
        self._heads = DeltaHeads(config.state_size, groups.tolist(), rates, biases)

    def mixer(self, ops: Ops, normed: Value) -> Value:
        config = self.config
        inner = config.widths[0]
        gates, mixed, steps = ops.split(self._inputs(ops, normed)[0], [inner, sum(config.widths), config.state_heads])
        mixed = ops.elementwise("silu", ops.convolve(mixed, self._kernel, self._bias))
        x, keys, queries = ops.split(mixed, config.widths)
        read = ops.elementwise("add", ops.state_space(queries, keys, x, steps, self._heads), ops.scale(x, self._skip))
        gated = ops.elementwise("swiglu", gates, read)
        return self.o(ops, ops.norm(gated, self._output_norm, self.eps, inner // config.groups))[0]


def mamba_layer(config: ConfigJson, base: LayerConfig) -> MambaConfig:
    """`config` has Granite's keys."""
    limits = [each["__float__"] if isinstance(each, dict) else each for each in config.get("time_step_limit") or ()]
    if limits and list(map(float, limits)) != [0, math.inf]:
        raise Unsupported("a time_step_limit is unsupported")
    biased = ("conv1d",) * config.flag("mamba_conv_bias") + ("in_proj", "out_proj") * config.flag("mamba_proj_bias")
    layer = MambaConfig(
        **vars(replace(base, rope=None, biased=biased)),
        state_heads=config.size("mamba_n_heads", most=2**14),
        state_head_dim=config.size("mamba_d_head", most=2**14),
        state_size=config.size("mamba_d_state", most=2**14),
        groups=config.size("mamba_n_groups"),
        kernel_size=config.size("mamba_d_conv", least=2, most=256),
        from_gguf=config.flag(FROM_GGUF),
    )
    if layer.state_heads % layer.groups:
        raise DraftwoodError("the number of Mamba groups must divide that of its heads")
    return layer


def mamba_from_gguf(metadata: Settings) -> dict[str, Any]:
    """With Granite's keys."""
    names = metadata[TENSOR_NAMES]
    return {
        "mamba_n_heads": metadata["ssm.time_step_rank"],
        "mamba_d_head": metadata["ssm.inner_size"] // metadata["ssm.time_step_rank"],
        "mamba_d_state": metadata["ssm.state_size"],
        "mamba_n_groups": metadata["ssm.group_count"],
        "mamba_d_conv": metadata["ssm.conv_kernel"],
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in names),
        "mamba_proj_bias": any(name.endswith("ssm_in.bias") for name in names),
    }
