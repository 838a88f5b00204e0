"""Qwen4's mixture of experts, which is `qwen4_exp` with defaults for its indexer. In GGUF it is that family."""

from draftwood.models.families import qwen4_exp_text
from draftwood.models.families.qwen4_exp_text import layers, model

__all__ = ["DEFAULTS", "layers", "model"]
DEFAULTS = qwen4_exp_text.DEFAULTS | {
    "indexer_n_heads": 4,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
