"""Phi-3 and Phi-4: a Llama with fused projections, and RoPE that may be partial or LongRoPE."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from draftwood.backends.base import Ops, Value
from draftwood.models.config import ConfigJson
from draftwood.models.gguf_metadata import GgufLayout, Settings
from draftwood.models.layers import Layer, LayerConfig
from draftwood.models.loader import Loader, TensorShapes

DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


@dataclass(frozen=True)
class FusedConfig(LayerConfig):
    """The projections stay fused, as LoRA adapters expect."""

    @property
    def widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]

    def mixer_shapes(self, inputs: int) -> TensorShapes:
        output = (self.hidden_size, self.widths[0])
        return {"self_attn.qkv_proj.weight": (sum(self.widths), inputs), "self_attn.o_proj.weight": output}

    def mlp_shapes(self) -> TensorShapes:
        hidden, size = self.hidden_size, self.mlp_size
        return {"mlp.gate_up_proj.weight": (2 * size, hidden), "mlp.down_proj.weight": (hidden, size)}

    def sections(self) -> dict[str, list[int]]:
        return {"self_attn.qkv_proj": self.widths, "mlp.gate_up_proj": [self.mlp_size] * 2}

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        return _FusedLayer(self, load, prefix, index)


class _FusedLayer(Layer):
    config: FusedConfig
    q_norm = k_norm = None

    def load_mixer(self, load: Loader, prefix: str) -> None:
        self._qkv = load.linear(f"{prefix}.self_attn.qkv_proj")
        self.o = load.linear(f"{prefix}.self_attn.o_proj")

    def mixer(self, ops: Ops, normed: Value) -> Value:
        queries, keys, values = ops.split(self._qkv(ops, normed)[0], self.config.widths)
        self.store(ops, keys, values)
        return self.o(ops, self.attend(ops, queries))[0]

    def load_mlp(self, load: Loader, prefix: str) -> Callable[[Ops, Value], Value]:
        gate_up = load.linear(f"{prefix}.gate_up_proj")
        down = load.linear(f"{prefix}.down_proj")
        size = self.config.mlp_size

        def mlp(ops: Ops, x: Value) -> Value:
            gate, up = ops.split(gate_up(ops, x)[0], [size, size])
            return down(ops, ops.elementwise("swiglu", gate, up))[0]

        return mlp


def layers(config: ConfigJson) -> list[LayerConfig]:
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its early names
        config = config.changed(rope_scaling=rope | {"rope_type": "longrope"})
    layer = FusedConfig(**vars(config.llama_layer(partial_rope=True)))
    return [replace(layer, window=config.window())] * config.num_layers


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    rope = dict(config["rope_parameters"])
    trained = metadata.get("rope.scaling.original_context_length")
    if "short_factor" in rope:
        rope |= {"rope_type": "longrope", "attention_factor": metadata.get("rope.scaling.attn_factor")}
    window = metadata.get("attention.sliding_window")
    return {"rope_parameters": rope, "original_max_position_embeddings": trained, "sliding_window": window}


GGUF = GgufLayout(
    "phi3",
    tensors={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    partial_rope=True,
    config=_from_gguf,
)
