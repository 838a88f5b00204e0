"""How llama.cpp's converter stores a family, where that differs from how it stores Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Settings: TypeAlias = Mapping[str, Any]
TENSOR_NAMES = "tensor names"  # a key that is added to the metadata for `GgufLayout.config`
# The stacked experts and their router, as Qwen's families name them.
EXPERT_TENSORS = {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in ("gate", "up", "gate_up", "down")},
}
EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


@dataclass(frozen=True)
class GgufLayout:
    architecture: str
    permutes_qk: bool = False  # whether it reorders the query and key rows, which loading then undoes
    # Its name of a module, or of one tensor, -> ours. A layer's are given without the layer's prefix.
    tensors: Mapping[str, str] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)  # required metadata -> the key of a config.json
    follows: tuple[str, ...] = ()  # further metadata that `config` takes into account
    # From the metadata under the architecture's name and the config so far, the keys to add or change.
    config: Callable[[Settings, Settings], Settings] = lambda metadata, config: {}
