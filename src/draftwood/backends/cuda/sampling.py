"""`Sampler` on the device, for all rows at once. It draws the same Gumbel noise, and so the same tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftwood.core.sampling import SPLITMIX_INCREMENT, SPLITMIX_ROUNDS


class SamplingTensors(NamedTuple):
    """Each row's sampling parameters, as [rows, 1] tensors."""

    keys: Tensor  # of the noise: a hash of the seed and choice, plus the position
    top_k: Tensor  # the vocabulary's size if unset
    temperature: Tensor  # 0 is greedy
    top_p: Tensor
    min_p: Tensor


def signed(word: int) -> int:
    """A uint64 as an int64. PyTorch has arithmetic only for the latter, which wraps in the same way."""
    return word - 2**64 if word >= 2**63 else word


def _logical_shift(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << 64 - bits) - 1)


def _scramble(words: Tensor) -> Tensor:
    for bits, multiplier in SPLITMIX_ROUNDS:
        words = (words ^ _logical_shift(words, bits)) * signed(multiplier)
    return words


def _key_at(keys: Tensor) -> Tensor:
    """`ResolvedParams.key_at`, from the sum of the key and the position."""
    keys = _scramble(keys + signed(SPLITMIX_INCREMENT))
    return keys ^ _logical_shift(keys, 31)


def gumbel_noise(keys: Tensor, tokens: Tensor) -> Tensor:
    words = _scramble(tokens * signed(SPLITMIX_INCREMENT) + keys)
    return -(-((_logical_shift(words, 12).double() + 0.5) * 2.0**-52).log()).log()


def draw(scores: Tensor, params: SamplingTensors, num_sorted: int) -> Tensor:
    """Sample one token per row from its `num_sorted` best. With 0, no row has a filter and nothing is sorted."""
    if num_sorted:
        values, tokens = scores.topk(num_sorted)
    else:
        values, tokens = scores, torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    logweights = (values.double() - values.amax(1, keepdim=True)) / params.temperature.clamp(min=1e-9)
    if num_sorted:
        floor = values.gather(1, (params.top_k - 1).clamp(0, num_sorted - 1))
        logweights = logweights.masked_fill(values < floor, -torch.inf)
        sums = logweights.exp().cumsum(1)
        last = (sums < params.top_p * sums[:, -1:]).sum(1, keepdim=True).clamp(max=num_sorted - 1)
        cut = logweights.gather(1, last).where(params.top_p < 1, -torch.inf).maximum(params.min_p.log())
        logweights = logweights.masked_fill(logweights < cut, -torch.inf)
    drawn = tokens.gather(1, (logweights + gumbel_noise(_key_at(params.keys), tokens)).argmax(1, keepdim=True))
    return drawn.where(params.temperature > 0, scores.argmax(1, keepdim=True))[:, 0]
