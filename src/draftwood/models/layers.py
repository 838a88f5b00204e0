"""The transformer layer of Llama and its relatives, which the draft networks use too."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from draftwood.backends.base import AttentionSpec, Ops, Value, Vector
from draftwood.cache.specs import CacheSpec, KVSpec
from draftwood.core.errors import DraftwoodError
from draftwood.models.experts import ExpertsConfig, MixtureOfExperts, Mlp, mlp_shapes
from draftwood.models.hyper_connections import AROUND_MIXER, AROUND_MLP, MIXER, HyperConnection, StreamsConfig
from draftwood.models.loader import Loader, TensorShapes, divided, norm_weight, under
from draftwood.models.ngram_table import NgramConfig, NgramLayer
from draftwood.models.rope import RopeConfig
from draftwood.weights.source import WeightSource

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class LayerConfig:
    """A family with another kind of layer subclasses this and `Layer`, and overrides the parts that differ."""

    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: RopeConfig | None
    window: int = 0  # 0 is full attention
    qk_norm: bool = False
    biased: tuple[str, ...] = ()  # the projections that have a bias
    causal: bool = False  # whether it stays causal in a block drafter's pass, whose mask is bidirectional
    scale: float | None = None  # on the attention scores, if not 1 / sqrt(head_dim)
    norm_offset: float = 0.0  # added to the stored weights of its norms
    residual_scale: float = 1.0  # on what a sublayer adds to the residual stream
    activation: str = "swiglu"
    experts: ExpertsConfig | None = None
    # A layer may have only one of its two sublayers. That one's norm is then the input norm.
    has_mixer: bool = True
    has_mlp: bool = True
    streams: StreamsConfig | None = None  # with hyper-connections
    ngrams: NgramConfig | None = None  # a table that adds to the streams before the layer

    @property
    def cache_spec(self) -> CacheSpec:
        return KVSpec(self.kv_heads, self.head_dim) if self.has_mixer else None

    @property
    def extra_cache_specs(self) -> list[CacheSpec]:
        """What else it caches. A model lists these after all of its layers' own."""
        return [self.ngrams.state(self.residual_size)] if self.ngrams else []

    @property
    def residual_size(self) -> int:
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def sizes(self) -> list[int]:
        """The sizes that decide its speed."""
        experts = self.experts.sizes if self.experts else ()
        return [self.hidden_size, self.mlp_size, self.heads, self.kv_heads, self.head_dim, self.window, *experts]

    @property
    def parameters(self) -> int:
        """The number of active parameters, which one token uses."""
        total = sum(map(math.prod, self.shapes("").values()))
        if not (experts := self.experts):
            return total
        return total - experts.expert_parameters(self.hidden_size, self.activation) * (experts.count - experts.top_k)

    @property
    def width(self) -> int:
        """About the most activations that one row has at a time."""
        experts = self.experts
        return self.residual_size + (experts.top_k * (experts.size + self.hidden_size) if experts else self.mlp_size)

    @property
    def attention_scale(self) -> float:
        return self.scale or float(1 / np.sqrt(np.float32(self.head_dim)))  # each step rounded to float32

    def shapes(self, prefix: str, attention_inputs: int | None = None) -> TensorShapes:
        shapes: TensorShapes = {"input_layernorm.weight": (self.residual_size,)}
        if self.has_mixer:
            shapes |= self.mixer_shapes(attention_inputs or self.hidden_size)
        if self.has_mixer and self.has_mlp:
            shapes["post_attention_layernorm.weight"] = (self.residual_size,)
        if self.has_mlp:
            shapes |= self.mlp_shapes()
        if self.streams:
            for module in (AROUND_MIXER, AROUND_MLP):
                shapes |= self.streams.shapes(module, self.hidden_size)
        if self.ngrams:
            shapes |= self.ngrams.shapes(self.hidden_size, self.residual_size)
        modules = {name.removesuffix(".weight"): shape for name, shape in shapes.items()}
        biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if name.endswith(self.biased)}
        return under(prefix, shapes | biases)

    def final_shapes(self, prefix: str) -> TensorShapes:
        """The tensors of the `FinalNorm` after the last layer."""
        mixer = self.streams.shapes(MIXER, self.hidden_size) if self.streams else {}
        return under(prefix, {"norm.weight": (self.residual_size,), **mixer})

    def mixer_shapes(self, inputs: int) -> TensorShapes:
        """The tensors of the token mixer: attention, or what a family has in its place."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: TensorShapes = {
            "q_proj.weight": (queries, inputs),
            "k_proj.weight": (keys, inputs),
            "v_proj.weight": (keys, inputs),
            "o_proj.weight": (self.hidden_size, queries),
        }
        if self.qk_norm:
            shapes |= {"q_norm.weight": (self.head_dim,), "k_norm.weight": (self.head_dim,)}
        return under("self_attn", shapes)

    def mlp_shapes(self) -> TensorShapes:
        if self.experts:
            return under("mlp", self.experts.block_shapes(self.hidden_size, self.activation))
        return under("mlp", mlp_shapes(self.hidden_size, self.mlp_size, self.activation))

    def rearrange(self, weights: WeightSource, prefix: str) -> None:
        """Bring tensors that a checkpoint lays out in another way into the form of `shapes` or of `fused`."""
        if self.ngrams:
            self.ngrams.rearrange(weights, prefix)

    def fused(self, prefix: str) -> dict[str, list[str]]:
        """Tensors that a checkpoint may store in place of several of `shapes`, with those in row order."""
        stem = f"{prefix}.self_attn."
        fused = {f"{stem}qkv_proj{end}": [f"{stem}{name}_proj{end}" for name in "qkv"] for end in (".weight", ".bias")}
        if self.streams:
            for module in (AROUND_MIXER, AROUND_MLP):
                fused |= self.streams.fused(f"{prefix}.{module}")
        return fused | (self.experts.fused(f"{prefix}.mlp") if self.experts else {})

    def unused(self, prefix: str) -> list[str]:
        """Tensors that a checkpoint may store although the back end does not load them."""
        return self.ngrams.host_tensors(prefix) if self.ngrams else []

    def shard(self, ranks: int) -> Self:
        """The layer that each rank runs under tensor parallelism. A tensor is cut along the axis that is shorter there.

        If there are fewer KV heads than ranks, several ranks have the same one.
        """
        if self.streams and ranks > 1:
            raise DraftwoodError("a model with hyper-connections cannot be split")
        heads = divided(self.heads, ranks, "the number of attention heads")
        if self.kv_heads % ranks and ranks % self.kv_heads:
            raise DraftwoodError(f"{ranks} neither divides the number of KV heads ({self.kv_heads}) nor is a multiple")
        layer = replace(self, heads=heads, kv_heads=max(1, self.kv_heads // ranks))
        if self.experts:
            return replace(layer, experts=self.experts.shard(ranks))
        return replace(layer, mlp_size=divided(self.mlp_size, ranks, "the MLP's intermediate size"))

    def sections(self) -> dict[str, list[int]]:
        """For each fused module or tensor, the lengths of its parts along the sharded axis. Each is cut separately."""
        return {}

    def build(self, load: Loader, prefix: str, index: int) -> "Layer":
        return Layer(self, load, prefix, index)


class Scale:
    """Multiplies by a constant. A factor of 1 adds no operation."""

    def __init__(self, load: Loader, factor: float) -> None:
        self._factor = None if factor == 1 else load.constant(factor)

    def __call__(self, ops: Ops, x: Value) -> Value:
        return x if self._factor is None else ops.scale(x, self._factor)


class Softcap:
    """Bounds logits smoothly, as cap * tanh(logits / cap). A cap of 0 leaves them alone."""

    def __init__(self, load: Loader, cap: float) -> None:
        self._factors = (load.constant(1 / cap), load.constant(cap)) if cap else None

    def __call__(self, ops: Ops, logits: Value) -> Value:
        if self._factors is None:
            return logits
        return ops.scale(ops.elementwise("tanh", ops.scale(logits, self._factors[0])), self._factors[1])


class FinalNorm:
    """From the residual to the LM head's input. With hyper-connections, that is a last read of the streams."""

    def __init__(self, layer: LayerConfig, load: Loader, prefix: str, eps: float, scale: float = 1.0) -> None:
        self.weight, self._eps = norm_weight(load, f"{prefix}.norm", layer.norm_offset, scale), eps
        self._mixer = layer.streams and HyperConnection(
            layer.streams, load, f"{prefix}.{MIXER}", self.weight, layer.hidden_size, eps
        )

    def __call__(self, ops: Ops, x: Value) -> Value:
        return self._mixer.read(ops, x)[0] if self._mixer else ops.norm(x, self.weight, self._eps)


class Layer:
    def __init__(self, config: LayerConfig, load: Loader, prefix: str, index: int) -> None:
        self.config, self.index, self.eps = config, index, config.eps
        self.rope = self.query_rope = config.rope.spec if config.rope else None
        self.attention = AttentionSpec(config.attention_scale, config.window, config.causal)
        self.scale_residual = Scale(load, config.residual_scale)
        # Matrices load in the order of use, which is then their order in memory.
        self.input_norm = self.mlp_norm = self.load_norm(load, f"{prefix}.input_layernorm")
        if config.has_mixer:
            self.load_mixer(load, prefix)
        if config.has_mixer and config.has_mlp:
            self.mlp_norm = self.load_norm(load, f"{prefix}.post_attention_layernorm")
        if config.has_mlp:
            self.mlp = self.load_mlp(load, f"{prefix}.mlp")
        self._connections: list[HyperConnection] = []
        self._ngrams = None
        if streams := config.streams:
            for name, norm in ((AROUND_MIXER, self.input_norm), (AROUND_MLP, self.mlp_norm)):
                module = f"{prefix}.{name}"
                self._connections.append(HyperConnection(streams, load, module, norm, config.hidden_size, self.eps))
            if config.ngrams:
                sizes = streams.count, config.hidden_size
                self._ngrams = NgramLayer(config.ngrams, load, prefix, *sizes, self.eps, config.norm_offset)

    def load_norm(self, load: Loader, module: str) -> Vector:
        return norm_weight(load, module, self.config.norm_offset)

    def load_mixer(self, load: Loader, prefix: str) -> None:
        self.qkv = load.linear(*(f"{prefix}.self_attn.{name}_proj" for name in "qkv"))
        self.o = load.linear(f"{prefix}.self_attn.o_proj")
        self.q_norm = self.load_norm(load, f"{prefix}.self_attn.q_norm") if self.config.qk_norm else None
        self.k_norm = self.load_norm(load, f"{prefix}.self_attn.k_norm") if self.config.qk_norm else None

    def load_mlp(self, load: Loader, prefix: str) -> Callable[[Ops, Value], Value]:
        experts, activation = self.config.experts, self.config.activation
        return MixtureOfExperts(experts, load, prefix, activation) if experts else Mlp(load, prefix, activation)

    def __call__(self, ops: Ops, x: Value, *inputs: Value) -> Value:
        return self.mlp_block(ops, self.mixer_block(ops, x), *inputs)

    def mixer_block(self, ops: Ops, x: Value) -> Value:
        if not self.config.has_mixer:
            return x
        if self._connections:
            return self._connections[0].around(ops, self._ngrams(ops, x) if self._ngrams else x, self.mixer)
        mixed = self.mixer(ops, ops.norm(x, self.input_norm, self.eps))
        return ops.elementwise("add", x, self.scale_residual(ops, mixed))

    def mlp_block(self, ops: Ops, x: Value, *inputs: Value) -> Value:
        """The rest of the layer, which treats each row alone. `inputs` come from the model's `layer_inputs`."""
        if not self.config.has_mlp:
            return x
        if self._connections:
            return self._connections[1].around(ops, x, self.mlp)
        output = self.mlp(ops, ops.norm(x, self.mlp_norm, self.eps))
        return ops.elementwise("add", x, self.scale_residual(ops, output))

    def mixer(self, ops: Ops, normed: Value) -> Value:
        queries, keys, values = self.qkv(ops, normed)
        self.store(ops, keys, values)
        return self.o(ops, self.attend(ops, queries))[0]

    def store(self, ops: Ops, keys: Value, values: Value) -> None:
        keys = keys if self.k_norm is None else ops.norm(keys, self.k_norm, self.eps)
        ops.store(keys if self.rope is None else ops.rope(keys, self.rope), values, self.index)

    def attend(self, ops: Ops, queries: Value) -> Value:
        queries = queries if self.q_norm is None else ops.norm(queries, self.q_norm, self.eps)
        queries = queries if self.query_rope is None else ops.rope(queries, self.query_rope)
        return ops.attend(queries, self.index, self.attention)
