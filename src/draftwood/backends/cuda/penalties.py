"""`Sampler`'s changes to the logits, on the device and for every node of a tree at once."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.cuda.layout import AttentionMetadata
from draftwood.core.buckets import power_of_two
from draftwood.core.sampler_output import SamplingMetadata

_MIN_TEXT, _MIN_IDS = 1024, 16  # padded lengths of a request's text, and of a list of token ids


def penalty_inputs(requests: Sequence[SamplingMetadata]) -> dict[str, np.ndarray]:
    """Arrays by request, for only those changes that some request needs."""
    adjustments, inputs = [request.sampler.adjustments for request in requests], {}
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
        lengths = np.array([len(each.tokens) for each in requests])
        output_starts = lengths - [each.num_output_tokens for each in adjustments]
        inputs |= {"count_penalties": count_penalties, "lengths": lengths, "output_starts": output_starts}
    if "repetition" in inputs or "count_penalties" in inputs:
        inputs["texts"] = _padded([each.tokens for each in requests], _MIN_TEXT)
    if any(each.min_tokens_left for each in adjustments):
        inputs["min_tokens_left"] = np.array([each.min_tokens_left for each in adjustments])
        inputs["end_ids"] = _padded([each.end_tokens or [0] for each in adjustments], _MIN_IDS)
    return inputs


def _padded(lists: Sequence[Sequence[int]], least: int) -> np.ndarray:
    """Each list is padded by repeating its last entry."""
    table = np.empty((len(lists), power_of_two(max(map(len, lists)), least)), np.int64)
    for row, numbers in zip(table, lists, strict=True):
        row[: len(numbers)], row[len(numbers) :] = numbers, numbers[-1]
    return table


def adjusted(scores: Tensor, metadata: AttentionMetadata, inputs: Mapping[str, Tensor], masks: Tensor | None) -> Tensor:
    """In the host's order. A node counts the tokens on its path as emitted. `masks` has a bit per row and token."""
    rows, sequences, vocabulary = metadata.rows, metadata.sequences, scores.shape[1]

    def sums(ids: Tensor, values: Tensor) -> Tensor:
        return scores.new_zeros(len(ids), vocabulary).scatter_add_(1, ids, values.float())[sequences]

    if "biases" in inputs:
        scores = scores + sums(inputs["bias_ids"], inputs["biases"])
    if "texts" in inputs:
        texts, path = inputs["texts"], (rows.tokens[metadata.tree_rows], (metadata.ranks > 1).float())
    if "repetition" in inputs:
        seen = sums(texts, torch.ones_like(texts)).scatter_add_(1, *path)
        factor = inputs["repetition"].float()
        factor = factor[sequences, None]
        scores = torch.where(seen > 0, torch.where(scores > 0, scores / factor, scores * factor), scores)
    if "count_penalties" in inputs:
        places = torch.arange(texts.shape[1], device=texts.device)
        emitted = (places >= inputs["output_starts"][:, None]) & (places < inputs["lengths"][:, None])
        counts = sums(texts, emitted).scatter_add_(1, *path)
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
