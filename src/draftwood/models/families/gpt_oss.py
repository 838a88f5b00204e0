"""gpt-oss: attention with sinks, every other layer with a short window, and experts with biases, often in MXFP4."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from draftwood.core.errors import Unsupported
from draftwood.models.config import FROM_GGUF, ConfigJson
from draftwood.models.experts import MLP_PROJECTIONS
from draftwood.models.gguf_metadata import EXPERT_TENSORS, GgufLayout, Settings
from draftwood.models.layers import ATTENTION_PROJECTIONS, Layer, LayerConfig
from draftwood.models.loader import Loader, TensorShapes
from draftwood.weights.formats import StoredTensor
from draftwood.weights.gguf import BlockTensor
from draftwood.weights.source import WeightSource

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_ACTIVATION = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # "clamped_swiglu" has these built in
DEFAULTS = _ACTIVATION | {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts_per_tok": 4,
    "num_experts": 128,
    "quantization_config": None,
}
_BLOCK, _BLOCK_BYTES = 32, 16


def _mxfp4(blocks: StoredTensor, exponents: StoredTensor) -> StoredTensor:
    """In GGUF's layout, where a byte holds the elements j and j + 16 of a block. In safetensors it holds neighbours."""
    first, second = np.split(blocks.data.reshape(-1, _BLOCK_BYTES), 2, 1)
    packed = np.empty((len(first), 1 + _BLOCK_BYTES), np.uint8)
    packed[:, 0] = exponents.data
    packed[:, 1::2] = first & 15 | second << 4
    packed[:, 2::2] = first >> 4 | second & 240
    return BlockTensor(packed.ravel(), "MXFP4", (blocks.shape[0], blocks.shape[1] * _BLOCK))


def _projection(rows: np.ndarray, *stored: StoredTensor) -> StoredTensor:
    """These rows of one expert's matrix or bias. A matrix of floats is stored transposed."""
    if len(stored) == 2:
        return _mxfp4(*(each.take(rows) for each in stored))
    return (stored[0].transposed() if len(stored[0].shape) == 2 else stored[0]).take(rows)


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(LayerConfig):
    from_gguf: bool

    def mixer_shapes(self, inputs: int) -> TensorShapes:
        return super().mixer_shapes(inputs) | {"self_attn.sinks": (self.heads,)}

    def rearrange(self, weights: WeightSource, prefix: str) -> None:
        if self.from_gguf:
            return
        stem, hidden, size = f"{prefix}.mlp.experts", self.hidden_size, self.mlp_size
        interleaved = {"gate_proj": np.arange(0, 2 * size, 2), "up_proj": np.arange(1, 2 * size, 2)}
        self._unstack(weights, stem, "gate_up_proj", interleaved, hidden)
        self._unstack(weights, stem, "down_proj", {"down_proj": np.arange(hidden)}, size)

    def _unstack(self, weights: WeightSource, stem: str, stack: str, rows: dict[str, np.ndarray], inputs: int) -> None:
        """Give each expert its own tensors. Those of another shape are left for `WeightSource.check` to refuse."""
        assert self.experts is not None
        count, outputs, blocks = self.experts.count, sum(map(len, rows.values())), inputs // _BLOCK
        layouts: list[tuple[str, tuple[int, ...], TensorShapes]] = [
            ("weight", (inputs,), {"": (inputs, outputs)}),
            ("weight", (inputs,), {"_blocks": (outputs, blocks, _BLOCK_BYTES), "_scales": (outputs, blocks)}),
            ("bias", (), {"_bias": (outputs,)}),
        ]
        for kind, width, stored in layouts:
            if any(weights.shapes.get(f"{stem}.{stack}{end}") != (count, *shape) for end, shape in stored.items()):
                continue
            for end, shape in stored.items():
                weights.split(f"{stem}.{stack}{end}", {f"{stem}.{e}.{stack}{end}": shape for e in range(count)})
            for expert in range(count):
                parts = {
                    f"{stem}.{expert}.{name}.{kind}": ((len(taken), *width), partial(_projection, taken))
                    for name, taken in rows.items()
                }
                weights.derive([f"{stem}.{expert}.{stack}{end}" for end in stored], parts)

    def fused(self, prefix: str) -> dict[str, list[str]]:
        """GGUF stacks the experts' biases as it does their weights."""
        stacks = super().fused(prefix) if self.from_gguf else {}
        of_experts = {stem: names for stem, names in stacks.items() if ".experts." in stem}
        biases = {f"{stem}.bias": [f"{name[:-6]}bias" for name in names] for stem, names in of_experts.items()}
        return stacks | biases

    def build(self, load: Loader, prefix: str, index: int) -> Layer:
        layer = Layer(self, load, prefix, index)
        layer.attention = replace(layer.attention, sinks=load.constant(load.numbers(f"{prefix}.self_attn.sinks")))
        return layer


def layers(config: ConfigJson) -> list[LayerConfig]:
    for key, value in _ACTIVATION.items():
        if config.get(key) != value:
            raise Unsupported(f"{key} must be {value}")
    has_rope = config.get("rope_scaling") or config.get("rope_parameters")
    config = config.changed(moe_intermediate_size=config.get("intermediate_size"), hidden_act="silu")
    base = (config if has_rope else config.changed(rope_parameters=_YARN)).llama_layer()
    layer = replace(
        GptOssConfig(**vars(base), from_gguf=config.flag(FROM_GGUF)),
        biased=(*ATTENTION_PROJECTIONS * config.flag("attention_bias"), *MLP_PROJECTIONS, "mlp.gate"),
        activation="clamped_swiglu",
        experts=config.experts("num_experts_per_tok", normalize=True),  # the same as a softmax over the chosen ones
    )
    windows = config.windows([index % 2 == 0 for index in range(config.num_layers)])
    return [replace(layer, window=window) for window in windows]


def model(config: ConfigJson) -> dict[str, Any]:
    changes: dict[str, Any] = {"module_names": {"mlp.router": "mlp.gate"}, "overflows_float16": True}
    if not (quantization := config.get("quantization_config")):
        return changes
    if quantization.get("quant_method") != "mxfp4":
        raise Unsupported("its quantization is not MXFP4")
    return changes | {"expert_encoding": "MXFP4", "stored": "bfloat16"}


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    rope = config["rope_parameters"]
    if rope.get("factor"):  # Ollama leaves out the type
        rope = {"truncate": False, **rope, "rope_type": "yarn"}
    return {"sliding_window": metadata["attention.sliding_window"], "rope_parameters": rope}


GGUF = GgufLayout(
    "gpt-oss",
    other_architectures=("gptoss",),
    tensors=EXPERT_TENSORS
    | {"post_attention_norm": "post_attention_layernorm", "attn_sinks.weight": "self_attn.sinks"}
    | {"attn_out": "self_attn.o_proj", "attn_sinks": "self_attn.sinks"},  # Ollama's names
    keys={"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
    config=_from_gguf,
)
