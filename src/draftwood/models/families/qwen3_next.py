"""Qwen3-Next: Qwen3.5's mixture of experts, with a DeltaNet's input projections stored key head by key head."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from draftwood.models.config import FROM_GGUF, ConfigJson
from draftwood.models.experts import ExpertsConfig
from draftwood.models.families import qwen3_5_moe_text, qwen3_5_text
from draftwood.models.layers import LayerConfig
from draftwood.weights.source import WeightSource

_MOE = qwen3_5_moe_text.GGUF
GGUF = replace(
    _MOE,
    architecture="qwen3next",
    tensors={**_MOE.tensors, "ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"},
)
DEFAULTS = qwen3_5_moe_text.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts_per_tok": 10,
    "num_experts": 512,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
}


@dataclass(frozen=True, kw_only=True)
class _DeltaNetConfig(qwen3_5_text.DeltaNetConfig):
    def rearrange(self, weights: WeightSource, prefix: str) -> None:
        stem = f"{prefix}.linear_attn.in_proj_"
        group = self.value_heads // self.key_heads
        queries, keys, values, gates = self._rows_of([self.key_dim] * 2 + [group * self.value_dim] * 2)
        parts = {f"{stem}qkv.weight": np.concatenate([queries, keys, values]), f"{stem}z.weight": gates}
        weights.select_rows(f"{stem}qkvz.weight", self.hidden_size, parts)
        betas, decays = self._rows_of([group] * 2)
        weights.select_rows(f"{stem}ba.weight", self.hidden_size, {f"{stem}b.weight": betas, f"{stem}a.weight": decays})

    def _rows_of(self, widths: list[int]) -> list[np.ndarray]:
        """Each part's rows in a matrix that has, for one key head after another, parts of these widths."""
        rows = np.arange(self.key_heads * sum(widths)).reshape(self.key_heads, -1)
        return [part.ravel() for part in np.split(rows, np.cumsum(widths)[:-1], 1)]


def layers(config: ConfigJson) -> list[LayerConfig]:
    step, dense_only = config.size("decoder_sparse_step"), config.get("mlp_only_layers") or ()
    found = []
    for index, layer in enumerate(qwen3_5_text.layers(config, _experts(config))):
        if isinstance(layer, qwen3_5_text.DeltaNetConfig):
            layer = _DeltaNetConfig(**vars(replace(layer, round_robin=False)))
        found.append(replace(layer, experts=None) if index in dense_only or (index + 1) % step else layer)
    return found


def model(config: ConfigJson) -> dict[str, Any]:
    unadaptable = ("in_proj_qkvz", "in_proj_ba") + ("norm",) * config.flag(FROM_GGUF)
    return {"mtp_layer": qwen3_5_text.attention_layer(config, _experts(config)), "unadaptable_modules": unadaptable}


def _experts(config: ConfigJson) -> ExpertsConfig:
    routed = config.experts("num_experts_per_tok", config.flag("norm_topk_prob"))
    return replace(routed, shared_size=config.size("shared_expert_intermediate_size"), shared_gate=True)
