"""RoPE frequencies, with the scalings that stretch a model's context."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from draftwood.backends.base import RopeSpec
from draftwood.core.arrays import Floats, Ints
from draftwood.core.errors import DraftwoodError, Unsupported, warn
from draftwood.core.first_use import cached_call
from draftwood.core.params import checked_number
from draftwood.models.torch_rope import rope_frequencies

_SCALINGS = ("linear", "llama3", "yarn", "longrope", "proportional")


class RopeConfig:
    """Frequencies are computed in float32, as the models were trained: at long positions the rounding shows."""

    def __init__(self, settings: Mapping[str, Any], head_dim: int, context: int) -> None:
        """`settings` are transformers' `rope_parameters`. Bad ones are refused at once."""
        self._settings, self._head_dim, self._context = settings, head_dim, context
        self._theta = checked_number("rope_theta", settings["rope_theta"], float, 0, math.inf)
        self._share = checked_number("partial_rotary_factor", settings["partial_rotary_factor"], float, 0, 1)
        # Proportional RoPE pairs the channels of the whole head, and leaves the slowest pairs unturned.
        self.rotated = head_dim if settings["rope_type"] == "proportional" else int(head_dim * self._share)
        if self.rotated % 2 or not self.rotated:
            raise Unsupported(f"RoPE on {self.rotated} channels of a head is unsupported")
        with np.errstate(all="ignore"):
            exponents = np.arange(0, self.rotated, 2, dtype=np.float32) / self.rotated
            self._numpy_spec = self._scaled(1 / (self._theta ** exponents.astype(np.float64)).astype(np.float32))
        if not np.isfinite([*self._numpy_spec.frequencies, self._numpy_spec.scale]).all():
            raise DraftwoodError("its RoPE settings give frequencies that are not finite")

    @property
    def context(self) -> int:
        return usable_context(self._settings, self._context)

    @cached_property
    def spec(self) -> RopeSpec:
        """transformers uses PyTorch's `pow`, whose vectorised kernels do not always round correctly.

        That changes the last bit of about one frequency in a hundred, so NumPy cannot stand in for it.
        """
        frequencies = cached_call(rope_frequencies, [self._theta, self.rotated], ["torch"])
        return self._numpy_spec if frequencies is None else self._scaled(np.array(frequencies, np.float32))

    def _scaled(self, frequencies: Floats) -> RopeSpec:
        """Each kind of scaling keeps a share of each frequency, and divides the rest by `factor`."""
        settings, kind = self._settings, self._settings["rope_type"]
        scale = 1.0
        if kind == "longrope" and "short_factor" not in settings:
            raise DraftwoodError("the RoPE type 'longrope' needs a short_factor")
        # GGUF stores Llama 3's scaling as such factors.
        factors = settings["short_factor"] if kind == "longrope" else settings.get("frequency_factors")
        if factors is not None:
            if np.shape(factors) != frequencies.shape:
                raise DraftwoodError(f"it needs {len(frequencies)} RoPE frequency factors")
            frequencies = np.divide(frequencies, factors, dtype=np.float32)
        trained = settings.get("original_max_position_embeddings") or self._context
        if kind == "proportional":
            frequencies = frequencies / np.float32(settings.get("factor", 1))
            frequencies[int(self._share * self._head_dim // 2) :] = 0
        elif kind == "longrope":
            stretch = max(1, settings.get("factor") or self._context / trained)
            scale = settings.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(trained))
        if kind in ("default", "proportional", "longrope"):
            return RopeSpec(tuple(frequencies.tolist()), self._head_dim, scale)
        if kind not in _SCALINGS:
            raise Unsupported(f"the RoPE type {kind!r} is none of default, {', '.join(_SCALINGS)}")
        factor = settings.get("factor") or (self._context / trained if kind == "yarn" else None)
        factor = checked_number("RoPE's factor", factor, float, 0, math.inf)
        if kind == "linear":
            kept = np.zeros_like(frequencies)
        elif kind == "llama3":
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            kept = (trained * frequencies / (2 * math.pi) - low) / (high - low)
        else:
            kept = _yarn_kept(settings, self.rotated, trained)
            scale = _yarn_scale(settings, factor)
        kept = kept.clip(0, 1)
        return RopeSpec(tuple((frequencies / factor * (1 - kept) + frequencies * kept).tolist()), self._head_dim, scale)


def halves_from_pairs(channels: Ints) -> Ints:
    """For a model whose RoPE pairs neighbouring channels: the last axis in our order, where they are half apart."""
    return np.concatenate([channels[..., ::2], channels[..., 1::2]], -1)


def usable_context(settings: Mapping[str, Any], context: int) -> int:
    """LongRoPE changes every position's rotation once a pass reaches past the original context.

    The text would then depend on the draft tokens and on the other requests.
    """
    original = settings.get("original_max_position_embeddings")
    if settings.get("rope_type") == "longrope" and original and original < context:
        warn(
            f"The context is limited to {original} tokens, since beyond that LongRoPE makes a text depend on its batch."
        )
        return int(original)
    # Models that are switched to YaRN often keep their old max_position_embeddings.
    if settings.get("rope_type") == "yarn" and settings.get("factor") and original:
        return max(context, int(settings["factor"] * original))
    return context


def _yarn_kept(settings: Mapping[str, Any], head_dim: int, trained: int) -> Floats:
    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(trained / (2 * math.pi * times), settings["rope_theta"])

    first = pair_that_turns(settings.get("beta_fast") or 32)
    last = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - (np.arange(head_dim // 2, dtype=np.float32) - first) / ((last - first) or 1e-3)


def _yarn_scale(settings: Mapping[str, Any], factor: float) -> float:
    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return yarn_magnitude(factor, settings["mscale"]) / yarn_magnitude(factor, settings["mscale_all_dim"])
    return yarn_magnitude(factor, 1)


def yarn_magnitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
