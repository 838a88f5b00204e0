"""RoPE frequencies, with the scalings that stretch a model's context."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from draftwood.core.errors import Unsupported


def rope_frequencies(settings: Mapping[str, Any], head_dim: int, context: int) -> tuple[tuple[float, ...], float]:
    """Each channel pair's radians per position, and the factor on cosines and sines.

    Computed in float32, as the models were trained: at long positions the rounding is visible.
    """
    kind, theta = settings.get("rope_type", "default"), settings["rope_theta"]
    frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    trained = settings.get("original_max_position_embeddings") or context
    factor = settings.get("factor") or context / trained
    scale = 1.0
    # Each scaling is the share of a frequency that is kept; the rest is slowed down by `factor`.
    if kind == "default":
        return tuple(frequencies.tolist()), scale
    if kind == "linear":
        kept = torch.zeros_like(frequencies)
    elif kind == "llama3":
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = (trained * frequencies / (2 * math.pi) - low) / (high - low)
    elif kind == "yarn":
        kept, scale = _yarn_kept(settings, head_dim, trained), _yarn_scale(settings, factor)
    else:
        raise Unsupported(f"the RoPE type {kind!r} is none of default, linear, llama3 and yarn")
    kept = kept.clamp(0, 1)
    return tuple((frequencies / factor * (1 - kept) + frequencies * kept).tolist()), scale


def _yarn_kept(settings: Mapping[str, Any], head_dim: int, trained: int) -> torch.Tensor:
    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(trained / (2 * math.pi * times), settings["rope_theta"])

    first, last = pair_that_turns(settings.get("beta_fast") or 32), pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - (torch.arange(head_dim // 2, dtype=torch.float32) - first) / ((last - first) or 1e-3)


def _yarn_scale(settings: Mapping[str, Any], factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return magnitude(settings["mscale"]) / magnitude(settings["mscale_all_dim"])
    return magnitude(1)
