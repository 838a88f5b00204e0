"""`Sampler`, for every row of a pass at once. It draws the same noise, and so the same tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftwood.core.sampling import GOLDEN, SCRAMBLING


class Draws(NamedTuple):
    """Each is [rows, 1]."""

    keys: Tensor  # the seed and choice, scrambled, plus the position
    top_k: Tensor  # the vocabulary's size where there is none
    temperature: Tensor  # 0 is greedy
    top_p: Tensor
    min_p: Tensor


def signed(word: int) -> int:
    """PyTorch has arithmetic only for signed words, which wrap in the same way."""
    return word - 2**64 if word >= 2**63 else word


def _shifted(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << 64 - bits) - 1)


def _mixed(words: Tensor) -> Tensor:
    for bits, multiplier in SCRAMBLING:
        words = (words ^ _shifted(words, bits)) * signed(multiplier)
    return words


def _noise(keys: Tensor, tokens: Tensor) -> Tensor:
    keys = _mixed(keys + signed(GOLDEN))
    words = _mixed(tokens * signed(GOLDEN) + (keys ^ _shifted(keys, 31)))
    return -(-((_shifted(words, 12).double() + 0.5) * 2.0**-52).log()).log()


def draw(scores: Tensor, draws: Draws, ranked: int) -> Tensor:
    """One token per row, among its `ranked` best. With 0, no row has a filter and nothing is sorted."""
    if ranked:
        values, tokens = scores.topk(ranked)
    else:
        values, tokens = scores, torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    logweights = (values.double() - values.amax(1, keepdim=True)) / draws.temperature.clamp(min=1e-9)
    if ranked:
        floor = values.gather(1, (draws.top_k - 1).clamp(0, ranked - 1))
        logweights = logweights.masked_fill(values < floor, -torch.inf)
        sums = logweights.exp().cumsum(1)
        last = (sums < draws.top_p * sums[:, -1:]).sum(1, keepdim=True).clamp(max=ranked - 1)
        cut = logweights.gather(1, last).where(draws.top_p < 1, -torch.inf).maximum(draws.min_p.log())
        logweights = logweights.masked_fill(logweights < cut, -torch.inf)
    drawn = tokens.gather(1, (logweights + _noise(draws.keys, tokens)).argmax(1, keepdim=True))
    return drawn.where(draws.temperature > 0, scores.argmax(1, keepdim=True))[:, 0]
