"""LFM2: most layers have a short gated convolution in place of attention."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from draftwood.backends.base import Ops, Value
from draftwood.cache.specs import CacheSpec, StateSpec
from draftwood.models.config import ConfigJson
from draftwood.models.gguf_metadata import TENSOR_NAMES, GgufLayout, Settings
from draftwood.models.layers import Layer, LayerConfig
from draftwood.models.loader import Loader, TensorShapes, divided

DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
}
_MODULE_NAMES = {
    "embedding_norm": "norm",
    "operator_norm": "input_layernorm",
    "self_attn.q_layernorm": "self_attn.q_norm",
    "self_attn.k_layernorm": "self_attn.k_norm",
    "self_attn.out_proj": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}


@dataclass(frozen=True, kw_only=True)
class ConvolutionConfig(LayerConfig):
    channels: int
    kernel_size: int

    @property
    def cache_spec(self) -> CacheSpec:
        return StateSpec.convolution(self.channels, self.kernel_size)

    @property
    def sizes(self) -> list[int]:
        return [*super().sizes, self.kernel_size]

    def mixer_shapes(self, inputs: int) -> TensorShapes:
        return {
            "conv.in_proj.weight": (3 * self.channels, inputs),
            "conv.conv.weight": (self.channels, 1, self.kernel_size),
            "conv.out_proj.weight": (self.hidden_size, self.channels),
        }

    def shard(self, ranks: int) -> Self:
        return replace(super().shard(ranks), channels=divided(self.channels, ranks, "a convolution's channels"))

    def sections(self) -> dict[str, list[int]]:
        return {"conv.in_proj": [self.channels] * 3}

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        return _ConvolutionLayer(self, load, prefix, index)


class _ConvolutionLayer(Layer):
    config: ConvolutionConfig

    def load_mixer(self, load: Loader, prefix: str) -> None:
        self._inputs = load.linear(f"{prefix}.conv.in_proj")
        self.o = load.linear(f"{prefix}.conv.out_proj")
        bias = load.numbers(f"{prefix}.conv.conv.bias") if self.config.biased else np.zeros(self.config.channels)
        self._kernel = load.constant(load.numbers(f"{prefix}.conv.conv.weight"))
        self._bias = load.constant(bias)

    def mixer(self, ops: Ops, normed: Value) -> Value:
        input_gate, output_gate, x = ops.split(self._inputs(ops, normed)[0], [self.config.channels] * 3)
        mixed = ops.convolve(ops.elementwise("multiply", input_gate, x), self._kernel, self._bias)
        return self.o(ops, ops.elementwise("multiply", output_gate, mixed))[0]


def layers(config: ConfigJson) -> list[LayerConfig]:
    config = config.changed(rms_norm_eps=config.get("norm_eps"), intermediate_size=_mlp_size(config))
    attention = replace(config.llama_layer(), qk_norm=True)
    biased = ("in_proj", "conv", "out_proj") * config.flag("conv_bias")
    kernel_size = config.size("conv_L_cache", least=2, most=256)
    base = replace(attention, rope=None, biased=biased)
    convolution = ConvolutionConfig(**vars(base), channels=base.hidden_size, kernel_size=kernel_size)
    if config.get("layer_types") is None and (listed := config.get("full_attn_idxs")) is not None:
        return [attention if index in listed else convolution for index in range(config.num_layers)]
    return [convolution if kind == "conv" else attention for kind in config.layer_types("conv", period=1)]


def model(config: ConfigJson) -> dict[str, Any]:
    tied = config.flag("tie_word_embeddings" if config.get("tie_embedding") is None else "tie_embedding")
    return {"eps": config.number("norm_eps"), "tied_head": tied, "module_names": _MODULE_NAMES}


def _mlp_size(config: ConfigJson) -> int:
    size = config.size("block_ff_dim", config.size("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim"):
        return size
    if config.get("block_ffn_dim_multiplier") is None:
        return 2 * size // 3
    multiple = config.size("block_multiple_of")
    return -(-int(config.number("block_ffn_dim_multiplier") * (2 * size // 3)) // multiple) * multiple


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    kv_heads = metadata["attention.head_count_kv"]  # by layer
    return {
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in metadata[TENSOR_NAMES]),
    }


GGUF = GgufLayout(
    "lfm2",
    tensors={"token_embd_norm": "model.norm"}
    | {f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
    keys={"shortconv.l_cache": "conv_L_cache"},
    config=_from_gguf,
)
