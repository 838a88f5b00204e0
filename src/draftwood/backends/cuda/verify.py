"""The end of a round on the device: sample each node's token, accept paths, and compact the KV cache."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.layout import ancestry
from draftwood.backends.cuda.sampling import SamplingTensors, draw, signed
from draftwood.core.arrays import Ints
from draftwood.core.batch import slots_of
from draftwood.core.buckets import ROW_BUCKETS, power_of_two, row_bucket
from draftwood.core.sampler_output import SamplerOutput, SamplingMetadata
from draftwood.core.sampling import Sampler, non_finite_logits_error

if TYPE_CHECKING:
    from draftwood.backends.cuda.backend import CudaGraphBackend

_INT_COLUMNS, _FLOAT_COLUMNS = 7, 4  # columns of the table that the host sends
_SAMPLE_CHUNK = 128  # rows sampled at a time, which bounds the memory for a large vocabulary


class DeviceSamplerOutput(SamplerOutput):
    """Each row holds the highest logit, the chosen token, its log-probability, the top ids, and their logprobs."""

    def choose(self, row: int, sampler: Sampler) -> tuple[int, dict[int, float]]:
        max_logit, token, logprob, *top = self.rows[row].tolist()
        if not math.isfinite(max_logit):
            raise non_finite_logits_error()
        ids, logprobs = top[: len(top) // 2][: sampler.num_logprobs], top[len(top) // 2 :]
        return int(token), {int(token): logprob} | dict(zip(map(int, ids), logprobs, strict=False))


class _Variant(NamedTuple):
    """What the graph has to compute. Each variant is captured separately."""

    sampled: bool
    num_sorted: int  # as in `draw`
    alternatives: int  # top logprobs per row


def verify(
    backend: "CudaGraphBackend", cache: CudaCache, logits: Tensor, requests: Sequence[SamplingMetadata], top_k: int
) -> SamplerOutput:
    count, vocabulary = logits.shape
    rows = row_bucket(count)
    sampled = [request.sampler.resolved for request in requests if request.sampler.resolved.temperature]
    filtered = any(each.top_k or each.top_p < 1 or each.min_p for each in sampled)
    # Twice top_k leaves room for the tokens that tie with the last.
    num_sorted = max(power_of_two(2 * each.top_k or vocabulary, 64) for each in sampled) if filtered else 0
    alternatives = max(top_k, *(request.sampler.num_logprobs for request in requests))
    variant = _Variant(bool(sampled), min(num_sorted, vocabulary), min(alternatives, vocabulary))
    inputs = [(logits, rows), backend.upload(_table(requests, rows, vocabulary, cache.spare_slot))]
    if any(request.sampler.resolved.repetition_penalty != 1 for request in requests):
        length = power_of_two(max(len(request.tokens) for request in requests), 1024)
        texts = np.array([np.pad(request.tokens, (0, length - len(request.tokens)), "edge") for request in requests])
        inputs.append((backend.upload(texts)[0], power_of_two(len(requests))))
    [packed] = backend.graphs.run(
        (cache.key, variant), partial(_region, variant, cache), inputs, rows <= ROW_BUCKETS[-1]
    )
    output = backend.read(packed[:count])
    ids, logprobs = np.split(output[:, 3:], 2, axis=1)
    top = (ids[:, :top_k].astype(np.int64), logprobs[:, :top_k]) if top_k else None
    return DeviceSamplerOutput(output, top, compacted=True)


def _table(requests: Sequence[SamplingMetadata], rows: int, vocabulary: int, spare_slot: int) -> Ints:
    """A row for each node, with the columns that `_region` unpacks. A padding row is a root in the spare slot."""
    table, first = np.zeros((rows, _INT_COLUMNS + _FLOAT_COLUMNS), np.int64), 0
    floats = table.view(np.float64)[:, _INT_COLUMNS:]
    table[:, 1], table[:, 2], table[:, 3], floats[:, 3] = -1, spare_slot, np.arange(rows), 1
    for index, request in enumerate(requests):
        tree, sampling, here = request.tree, request.sampler.resolved, slice(first, first + len(request.tree))
        root_index = len(request.tokens) - 1
        table[here, 0], table[first + 1 : here.stop, 1] = tree.tokens, first + tree.parents[1:]
        if len(walked := set(tree.nodes_by_edge().values())) < len(tree):
            # Of siblings with the same token, the host accepts the last, so the device must accept no other.
            table[[first + node for node in range(len(tree)) if node not in walked], 0] = -1
        table[here, 2] = slots_of(request.pages, range(root_index, root_index + len(tree)))
        top_k = min(sampling.top_k or vocabulary, vocabulary)
        table[here, 3:_INT_COLUMNS] = first, index, signed((sampling.key + len(request.tokens)) % 2**64), top_k
        floats[here] = sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty
        first = here.stop
    return table


def _region(
    variant: _Variant, cache: CudaCache, logits: Tensor, table: Tensor, texts: Tensor | None = None
) -> list[Tensor]:
    tokens, parents, slots, roots, request_indices, keys, top_k = table[:, :_INT_COLUMNS].unbind(1)
    temperature, top_p, min_p, penalty = table.view(torch.float64)[:, _INT_COLUMNS:].unbind(1)
    on_path = ancestry(parents[None], torch.zeros_like(roots), torch.arange(len(roots), device=roots.device)) > 0
    depths = on_path.sum(1) - 1

    scores = logits = logits.float()
    if texts is not None:  # the repetition penalty covers the request's text and the node's own path
        seen = torch.zeros(len(texts), logits.shape[1], dtype=torch.bool, device=logits.device).scatter_(1, texts, True)
        seen = seen[request_indices].scatter_(1, tokens.where(on_path, tokens[:, None]).clamp(min=0), True)
        factor = penalty.float()[:, None]
        scores = torch.where(seen, torch.where(logits > 0, logits / factor, logits * factor), logits)
    if variant.sampled:
        columns = [each[:, None].split(_SAMPLE_CHUNK) for each in (keys + depths, top_k, temperature, top_p, min_p)]
        pieces = zip(scores.split(_SAMPLE_CHUNK), *columns, strict=True)
        chosen = torch.cat([draw(piece, SamplingTensors(*rest), variant.num_sorted) for piece, *rest in pieces])
    else:
        chosen = scores.argmax(1)

    rejected = (parents >= 0) & (chosen[parents.clamp(min=0)] != tokens)
    accepted = ~(on_path & rejected).any(1) & (depths > 0)
    cache.move(slots.where(accepted, cache.blank_slot), slots[roots + depths].where(accepted, cache.spare_slot))

    logprobs = logits.log_softmax(1)
    best = logprobs.topk(variant.alternatives)[::-1] if variant.alternatives else ()
    columns = [logits.amax(1, keepdim=True), chosen[:, None], logprobs.gather(1, chosen[:, None]), *best]
    return [torch.cat([each.float() for each in columns], 1)]  # float32 holds ids below 2 ** 24 exactly
