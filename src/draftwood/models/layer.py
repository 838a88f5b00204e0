"""One transformer layer, shared by the decoder and the draft networks."""

from draftwood.backends.base import Ops, Value
from draftwood.models.config import ModelConfig
from draftwood.models.weights import Loader


def layer_shapes(config: ModelConfig, prefix: str, attention_inputs: int | None = None) -> dict[str, tuple[int, ...]]:
    hidden, head_dim = config.hidden_size, config.cache.head_dim
    queries, keys, inputs = config.heads * head_dim, config.cache.heads * head_dim, attention_inputs or hidden
    modules: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, inputs),
        "self_attn.k_proj": (keys, inputs),
        "self_attn.v_proj": (keys, inputs),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (config.mlp_size, hidden),
        "mlp.up_proj": (config.mlp_size, hidden),
        "mlp.down_proj": (hidden, config.mlp_size),
    }
    if config.qk_norm:
        modules |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
    biases = {f"{prefix}.{name}.bias": shape[:1] for name, shape in modules.items() if name.endswith(config.biased)}
    return {f"{prefix}.{name}.weight": shape for name, shape in modules.items()} | biases


class Layer:
    def __init__(self, config: ModelConfig, load: Loader, prefix: str, index: int) -> None:
        self.index, self.window, self.eps = index, config.windows[index], config.eps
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
        return self.feed_forward(ops, self.attended(ops, x))

    def attended(self, ops: Ops, x: Value) -> Value:
        return ops.add(x, self.attention(ops, ops.norm(x, self.input_norm, self.eps)))

    def attention(self, ops: Ops, normed: Value) -> Value:
        queries, keys, values = ops.linear(normed, [self.q, self.k, self.v])
        self.store(ops, keys, values)
        if self.q_norm is not None:
            queries = ops.norm(queries, self.q_norm, self.eps)
        return ops.linear(ops.attend(queries, self.index, self.window), [self.o])[0]

    def store(self, ops: Ops, keys: Value, values: Value) -> None:
        ops.store(keys if self.k_norm is None else ops.norm(keys, self.k_norm, self.eps), values, self.index)

    def feed_forward(self, ops: Ops, x: Value) -> Value:
        gate, up = ops.linear(ops.norm(x, self.mlp_norm, self.eps), [self.gate, self.up])
        return ops.add(x, ops.linear(ops.swiglu(gate, up), [self.down])[0])
