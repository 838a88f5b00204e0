"""Granite 4: Mamba-2 or attention, a shared MLP that may have experts beside it, and four constant multipliers.

In GGUF, Granite's models with only attention have the same tensors, and so they run here too.
"""

from dataclasses import dataclass, replace
from typing import Any

from draftwood.core.errors import Unsupported
from draftwood.models.config import ConfigJson
from draftwood.models.gguf_metadata import EXPERT_TENSORS, GgufLayout, Settings, layers_with
from draftwood.models.layers import ATTENTION_PROJECTIONS, LayerConfig
from draftwood.models.mamba import MAMBA_TENSORS, MambaConfig, mamba_from_gguf, mamba_layer

DEFAULTS = {
    "embedding_multiplier": 1.0,
    "logits_scaling": 1.0,
    "residual_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_head": "auto",
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
_IS_ATTENTION = {"attention": True, "full_attention": True, "mamba": False, "linear_attention": False}


@dataclass(frozen=True)
class _AttentionConfig(LayerConfig):
    def fused(self, prefix: str) -> dict[str, list[str]]:
        stem = f"{prefix}.mlp.shared_expert" if self.experts else f"{prefix}.mlp"
        gate_and_up = [f"{stem}.gate_proj.weight", f"{stem}.up_proj.weight"]
        return super().fused(prefix) | {f"{stem}.gate_up_proj": gate_and_up}


@dataclass(frozen=True, kw_only=True)
class _MambaConfig(MambaConfig, _AttentionConfig):
    pass


def layers(config: ConfigJson) -> list[LayerConfig]:
    base = config.llama_layer()
    base = replace(
        base,
        mlp_size=config.size("shared_intermediate_size", least=0),
        rope=base.rope if config.get("position_embedding_type") == "rope" else None,
        scale=config.number("attention_multiplier"),
        residual_scale=config.number("residual_multiplier"),
        biased=ATTENTION_PROJECTIONS * config.flag("attention_bias"),
    )
    if config.get("num_local_experts"):
        sizes = config.changed(moe_intermediate_size=config.get("intermediate_size"))
        base = replace(base, experts=replace(sizes.experts("num_experts_per_tok", True), shared_size=base.mlp_size))
    if config.get("mamba_d_head") == "auto":
        inner = config.size("mamba_expand") * base.hidden_size
        config = config.changed(mamba_d_head=inner // config.size("mamba_n_heads"))
    kinds = config.per_layer("layer_types", config.get("layers_block_type") or ["mamba"] * config.num_layers)
    if others := [kind for kind in kinds if kind not in _IS_ATTENTION]:
        raise Unsupported(f"the layer type {others[0]!r} is unsupported")
    attention, mamba = _AttentionConfig(**vars(base)), _MambaConfig(**vars(mamba_layer(config, base)))
    return [attention if _IS_ATTENTION[kind] else mamba for kind in kinds]


def model(config: ConfigJson) -> dict[str, Any]:
    names = {
        "block_sparse_moe.router.layer": "mlp.gate",
        "block_sparse_moe.router": "mlp.gate",
        "block_sparse_moe.experts": "mlp.experts",
        "block_sparse_moe": "mlp.experts",
        "shared_mlp": "mlp.shared_expert" if config.get("num_local_experts") else "mlp",
        "input_linear": "gate_up_proj",
        "output_linear": "down_proj",
    }
    return {
        "module_names": names,
        "embedding_scale": config.number("embedding_multiplier"),
        "logit_scale": 1 / config.number("logits_scaling"),
        "unadaptable_modules": ("gate_up_proj",),
    }


def _from_gguf(metadata: Settings, config: Settings) -> Settings:
    is_mamba = layers_with(metadata, config, "ssm_in")
    experts = metadata.get("expert_count", 0)
    shared = metadata.get("expert_shared_feed_forward_length") or (0 if experts else config["intermediate_size"])
    kv_heads = config["num_key_value_heads"]
    return (mamba_from_gguf(metadata) if "ssm.conv_kernel" in metadata else {"mamba_d_head": 1}) | {
        "layer_types": ["mamba" if each else "attention" for each in is_mamba],
        "num_key_value_heads": max(kv_heads) if isinstance(kv_heads, list) else kv_heads,
        "position_embedding_type": "rope" if metadata.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": experts,
        "num_experts_per_tok": metadata.get("expert_used_count"),
        "shared_intermediate_size": shared,
        "embedding_multiplier": metadata.get("embedding_scale") or 1,
        "residual_multiplier": metadata.get("residual_scale") or 1,
        "attention_multiplier": metadata.get("attention.scale"),
        "logits_scaling": metadata.get("logit_scale") or 1,
    }


GGUF = GgufLayout(
    "granitehybrid",
    other_architectures=("granite", "granitemoe"),
    permutes_qk=True,
    tensors=EXPERT_TENSORS | MAMBA_TENSORS,
    config=_from_gguf,
)
