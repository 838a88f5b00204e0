"""`Sampler` on the device, for every node of the trees at once. It draws the same Gumbel noise, and so the same tokens.

`sampling_inputs` runs on the host, and `choose_tokens` in a graph. A row's token does not depend on the other rows:
ties go to the lower id, and the only sums are of whole numbers.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.cuda.layout import AttentionMetadata
from draftwood.core.buckets import power_of_two
from draftwood.core.sampling import SPLITMIX_INCREMENT, SPLITMIX_ROUNDS, SamplingMetadata

_TIES = 32  # with `top_k`, a draw is among at most 2 * top_k + _TIES tokens, however many tie with the last
_WEIGHT_UNIT = 2.0**40  # for `top_p`, weights are summed as whole multiples of its inverse
_MIN_TEXT, _MIN_IDS = 1024, 16  # padded lengths of a request's text, and of a list of token ids
_NO_WINDOW = 2**31
CHUNK_ROWS = 128  # rows sampled at a time, which bounds the memory for a large vocabulary
_ADJUSTMENTS = ("biases", "repetition", "count_penalties", "min_tokens_left")  # the inputs that change the logits

Ranker = Callable[[Tensor, int], Tensor]  # as `best_tokens`


def sampling_inputs(requests: Sequence[SamplingMetadata], vocabulary: int) -> tuple[dict[str, np.ndarray], int]:
    """Arrays by request, for only those settings that some request uses, and how many tokens `_draw` must sort."""
    inputs = _penalty_inputs(requests)
    params = [each.sampler.resolved for each in requests]
    if sampled := [each for each in params if each.temperature]:
        keys = [_signed((own.key + len(each.tokens)) % 2**64) for own, each in zip(params, requests, strict=True)]
        inputs["keys"] = np.array(keys)
        inputs["top_k"] = np.array([min(each.top_k or vocabulary, vocabulary) for each in params])
        inputs["filters"] = np.array([(each.temperature, each.top_p, each.min_p) for each in params], float)
    if not any(each.top_k or each.top_p < 1 or each.min_p for each in sampled):
        return inputs, 0
    num_sorted = max(2 * each.top_k + _TIES if each.top_k else vocabulary for each in sampled)
    return inputs, min(power_of_two(num_sorted), vocabulary)


def best_tokens(scores: Tensor, count: int) -> Tensor:
    """Each row's highest scores, best first. The lower id wins a tie, which `topk` alone leaves open."""
    if count == 1:
        return scores.argmax(1, keepdim=True)
    parts = []
    for rows in scores.split(CHUNK_ROWS):
        bits = (rows.float() + 0.0).view(torch.int32)  # the sum turns -0 into 0
        ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers in the order of the floats
        keys = torch.add(torch.arange(0, -rows.shape[1], -1, device=rows.device), ordered, alpha=2**32)
        parts.append(keys.topk(count).indices)
    return torch.cat(parts)


def choose_tokens(
    logits: Tensor,
    metadata: AttentionMetadata,
    inputs: Mapping[str, Tensor],
    num_sorted: int,
    masks: Tensor | None,
    best: Ranker,
) -> Tensor:
    """A token for each row. `masks` has a bit per row and token, which is set if the token is allowed."""
    is_adjusted = masks is not None or any(name in inputs for name in _ADJUSTMENTS)
    scores = _adjusted(logits.float(), metadata, inputs, masks) if is_adjusted else logits
    if "keys" not in inputs:
        return best(scores, 1)[:, 0]
    sequences = metadata.sequences
    keys = (inputs["keys"] - metadata.rows.committed)[sequences] + metadata.positions
    columns = keys[:, None], inputs["top_k"][sequences, None], *inputs["filters"][sequences].split(1, 1)
    chunks = zip(*(each.split(CHUNK_ROWS) for each in (scores, *columns)), strict=True)
    return torch.cat([_draw(best, num_sorted, *chunk) for chunk in chunks])


def _penalty_inputs(requests: Sequence[SamplingMetadata]) -> dict[str, np.ndarray]:
    adjustments = [request.sampler.adjustments for request in requests]
    inputs = {}
    if any(each.logit_bias for each in adjustments):
        inputs["bias_ids"] = _padded([list(each.logit_bias) or [0] for each in adjustments], _MIN_IDS)
        inputs["biases"] = np.zeros(inputs["bias_ids"].shape)
        for row, each in zip(inputs["biases"], adjustments, strict=True):
            row[: len(each.logit_bias)] = list(each.logit_bias.values())
    repetition = np.array([each.sampler.resolved.repetition_penalty for each in requests], float)
    if (repetition != 1).any():
        inputs["repetition"] = repetition
    count_penalties = np.array([(each.frequency_penalty, each.presence_penalty) for each in adjustments], float)
    if count_penalties.any():
        inputs["count_penalties"] = count_penalties
    if "repetition" in inputs or "count_penalties" in inputs:
        inputs["texts"] = _padded([each.tokens for each in requests], _MIN_TEXT)
        inputs["lengths"] = lengths = np.array([len(each.tokens) for each in requests])
        inputs["windows"] = np.array([each.window or _NO_WINDOW for each in adjustments])
        output_starts = lengths - [each.num_output_tokens for each in adjustments]
        inputs["count_starts"] = np.where(inputs["windows"] == _NO_WINDOW, output_starts, 0)
    if any(each.min_tokens_left for each in adjustments):
        inputs["min_tokens_left"] = np.array([each.min_tokens_left for each in adjustments])
        inputs["end_ids"] = _padded([each.end_tokens or [0] for each in adjustments], _MIN_IDS)
    return inputs


def _padded(lists: Sequence[Sequence[int]], least: int) -> np.ndarray:
    """Each list is padded by repeating its last entry."""
    table = np.empty((len(lists), power_of_two(max(map(len, lists)), least)), np.int64)
    for row, numbers in zip(table, lists, strict=True):
        row[: len(numbers)] = numbers
        row[len(numbers) :] = numbers[-1]
    return table


def _adjusted(
    scores: Tensor, metadata: AttentionMetadata, inputs: Mapping[str, Tensor], masks: Tensor | None
) -> Tensor:
    """Biases, penalties and masks, in the host's order. A node counts the tokens on its path as emitted."""
    rows, sequences = metadata.rows, metadata.sequences
    vocabulary = scores.shape[1]

    def sums(ids: Tensor, values: Tensor) -> Tensor:
        return scores.new_zeros(len(ids), vocabulary).scatter_add_(1, ids, values.float())[sequences]

    def counts_from(start: Tensor | int) -> Tensor:
        """How often each token is in a row's window, not counting the text before `start`."""
        texts, lengths, windows = (inputs[name][sequences] for name in ("texts", "lengths", "windows"))
        depths = metadata.path_depths.amax(1, keepdim=True)  # the root's is 1
        first = (lengths[:, None] + depths - 1 - windows[:, None]).clamp(min=start)
        places = torch.arange(texts.shape[1], device=texts.device)
        in_text = (places >= first) & (places < lengths[:, None])
        on_path = metadata.path_depths > (depths - windows[:, None]).clamp(min=1)
        counts = torch.zeros_like(scores).scatter_add_(1, texts, in_text.float())
        return counts.scatter_add_(1, rows.tokens[metadata.tree_rows], on_path.float())

    if "biases" in inputs:
        scores = scores + sums(inputs["bias_ids"], inputs["biases"])
    if "repetition" in inputs:
        factor = inputs["repetition"].float()[sequences, None]
        scores = torch.where(counts_from(0) > 0, torch.where(scores > 0, scores / factor, scores * factor), scores)
    if "count_penalties" in inputs:
        counts = counts_from(inputs["count_starts"][sequences, None])
        frequency, presence = inputs["count_penalties"].float()[sequences].split(1, 1)
        scores = torch.where(counts > 0, scores - (counts * frequency + presence), scores)
    if masks is not None:
        bits = masks[:, :, None] >> torch.arange(8, device=masks.device, dtype=masks.dtype) & 1
        scores = scores.masked_fill(bits.flatten(1)[:, :vocabulary] == 0, -torch.inf)
    if "min_tokens_left" in inputs:
        without_end = scores.scatter(1, inputs["end_ids"][sequences], -torch.inf)
        early = metadata.positions - rows.committed[sequences] < inputs["min_tokens_left"][sequences]
        scores = without_end.where((early & (without_end.amax(1) > -torch.inf))[:, None], scores)
    return scores


def _signed(word: int) -> int:
    """A uint64 as an int64. PyTorch has arithmetic only for the latter, which wraps in the same way."""
    return word - 2**64 if word >= 2**63 else word


def _logical_shift(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & ((1 << 64 - bits) - 1)


def _scramble(words: Tensor) -> Tensor:
    for bits, multiplier in SPLITMIX_ROUNDS:
        words = (words ^ _logical_shift(words, bits)) * _signed(multiplier)
    return words


def _key_at(keys: Tensor) -> Tensor:
    """`ResolvedParams.key_at`, from the sum of the key and the position."""
    keys = _scramble(keys + _signed(SPLITMIX_INCREMENT))
    return keys ^ _logical_shift(keys, 31)


def gumbel_noise(keys: Tensor, tokens: Tensor) -> Tensor:
    words = _scramble(tokens * _signed(SPLITMIX_INCREMENT) + keys)
    return -(-((_logical_shift(words, 12).double() + 0.5) * 2.0**-52).log()).log()


def _draw(
    best: Ranker,
    num_sorted: int,
    scores: Tensor,
    keys: Tensor,
    top_k: Tensor,
    temperature: Tensor,
    top_p: Tensor,
    min_p: Tensor,
) -> Tensor:
    """Sample one token per row from its `num_sorted` best. With 0, no row has a filter and nothing is sorted.

    The settings are [rows, 1]. A key is a hash of the seed and choice, plus the position. A temperature of 0 is greedy.
    """
    if num_sorted:
        tokens = best(scores, num_sorted)
        values = scores.gather(1, tokens)
    else:
        values, tokens = scores, torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    logweights = (values.double() - values.amax(1, keepdim=True)) / temperature.clamp(min=1e-9)
    if num_sorted:
        floor = values.gather(1, (top_k - 1).clamp(0, num_sorted - 1))
        surplus = torch.arange(num_sorted, device=scores.device) >= 2 * top_k + _TIES  # sorted for another row's sake
        logweights = logweights.masked_fill((values < floor) | surplus, -torch.inf)
        sums = (logweights.exp() * _WEIGHT_UNIT).long().cumsum(1)
        last = (sums < top_p * sums[:, -1:]).sum(1, keepdim=True).clamp(max=num_sorted - 1)
        cut = logweights.gather(1, last).where(top_p < 1, -torch.inf).maximum(min_p.log())
        logweights = logweights.masked_fill(logweights < cut, -torch.inf)
    drawn = tokens.gather(1, (logweights + gumbel_noise(_key_at(keys), tokens)).argmax(1, keepdim=True))
    return drawn.where(temperature > 0, tokens[:, :1] if num_sorted else best(scores, 1))[:, 0]
