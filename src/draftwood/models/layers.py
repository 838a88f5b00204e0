"""The transformer layer of Llama and its relatives, which the draft networks use too."""

from dataclasses import dataclass

import numpy as np

from draftwood.backends.base import Ops, Value, Vector
from draftwood.cache.specs import KVSpec
from draftwood.models.loader import Loader
from draftwood.models.rope import RopeConfig

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class LayerConfig:
    """A family with another kind of layer subclasses this and `Layer`, and overrides `shapes` and `build`."""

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

    @property
    def cache_spec(self) -> KVSpec:
        return KVSpec(self.kv_heads, self.head_dim)

    @property
    def sizes(self) -> list[int]:
        """Those that decide speed."""
        return [self.hidden_size, self.mlp_size, self.heads, self.kv_heads, self.head_dim, self.window]

    @property
    def attention_scale(self) -> float:
        return float(1 / np.sqrt(np.float32(self.head_dim)))  # each step rounded to float32

    def shapes(self, prefix: str, attention_inputs: int | None = None) -> dict[str, tuple[int, ...]]:
        hidden, queries, keys = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        inputs = attention_inputs or hidden
        modules: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, inputs),
            "self_attn.k_proj": (keys, inputs),
            "self_attn.v_proj": (keys, inputs),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.mlp_size, hidden),
            "mlp.up_proj": (self.mlp_size, hidden),
            "mlp.down_proj": (hidden, self.mlp_size),
        }
        if self.qk_norm:
            modules |= {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        biases = {f"{prefix}.{name}.bias": shape[:1] for name, shape in modules.items() if name.endswith(self.biased)}
        return {f"{prefix}.{name}.weight": shape for name, shape in modules.items()} | biases

    def build(self, load: Loader, prefix: str, index: int) -> "Layer":
        return Layer(self, load, prefix, index)


class Layer:
    def __init__(self, config: LayerConfig, load: Loader, prefix: str, index: int) -> None:
        self.config, self.index, self.eps = config, index, config.eps
        self.rope = config.rope.spec if config.rope else None
        # Matrices load in the order of use, which is then their order in memory.
        self.input_norm = load.vector(f"{prefix}.input_layernorm")
        self.q, self.k, self.v = load.matrices(*(f"{prefix}.self_attn.{name}_proj" for name in "qkv"))
        self.o = load.matrix(f"{prefix}.self_attn.o_proj")
        self.q_norm = load.vector(f"{prefix}.self_attn.q_norm") if config.qk_norm else None
        self.k_norm = load.vector(f"{prefix}.self_attn.k_norm") if config.qk_norm else None
        self.mlp_norm = load.vector(f"{prefix}.post_attention_layernorm")
        self.gate, self.up = load.matrices(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj")
        self.down = load.matrix(f"{prefix}.mlp.down_proj")

    def __call__(self, ops: Ops, x: Value) -> Value:
        return self.mlp_block(ops, self.attention_block(ops, x))

    def attention_block(self, ops: Ops, x: Value) -> Value:
        return ops.elementwise("add", x, self.attention(ops, ops.norm(x, self.input_norm, self.eps)))

    def mlp_block(self, ops: Ops, x: Value) -> Value:
        gate, up = ops.linear(ops.norm(x, self.mlp_norm, self.eps), [self.gate, self.up])
        return ops.elementwise("add", x, *ops.linear(ops.elementwise("swiglu", gate, up), [self.down]))

    def attention(self, ops: Ops, normed: Value) -> Value:
        queries, keys, values = ops.linear(normed, [self.q, self.k, self.v])
        self.store(ops, keys, values)
        queries = self._norm_and_rope(ops, queries, self.q_norm)
        return ops.linear(ops.attend(queries, self.index, self.config.attention_scale, self.config.window), [self.o])[0]

    def store(self, ops: Ops, keys: Value, values: Value) -> None:
        ops.store(self._norm_and_rope(ops, keys, self.k_norm), values, self.index)

    def _norm_and_rope(self, ops: Ops, heads: Value, norm: Vector | None) -> Value:
        heads = heads if norm is None else ops.norm(heads, norm, self.eps)
        return heads if self.rope is None else ops.rope(heads, self.rope)
