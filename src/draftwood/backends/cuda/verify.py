"""The end of a round on the device: sample each node's token, accept paths, and compact the KV cache."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.base import Network
from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors, CudaCache, PaddedSizes, state_plans
from draftwood.backends.cuda.runner import GraphRunner
from draftwood.backends.cuda.sampling import choose_tokens, sampling_inputs
from draftwood.backends.cuda.transfers import Layout, pack, pinned, read_later, unpack
from draftwood.core.batch import SequenceSlice
from draftwood.core.buckets import ROW_BUCKETS, power_of_two, row_bucket
from draftwood.core.errors import DraftwoodError
from draftwood.core.sampling import Sampler, SamplerOutput, SamplingMetadata, non_finite_logits_error


class GrammarMasks:
    """A grammar's mask for every node of a tree, which the host works out while the model's pass runs.

    Below the root, a mask comes from looking ahead, which can fail or run out of time. So a node is accepted only if
    the mask that it was sampled with turns out to be the grammar's own.
    """

    def __init__(self, requests: Sequence[SamplingMetadata], vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._children: dict[tuple[int, int | None], int] = {}  # rows, by the parent's row and the token
        self.bits = np.full((sum(len(each.tree) for each in requests), -(-vocabulary // 8)), 255, np.uint8)
        first = 0
        for tree, tokens, _, sampler in requests:
            with suppress(DraftwoodError):  # choosing the root's token raises it again, for this request alone
                if (allowed := sampler.allowed()) is not None:
                    self._set(first, np.packbits(allowed, bitorder="little").tobytes())
                if lookahead := sampler.grammar_lookahead(tokens):
                    for row, path in enumerate(tree.paths(), first + 1):
                        if (mask := lookahead.mask(path)) is not None:
                            self._set(row, mask)
                    edges = tree.nodes_by_edge().items()
                    self._children |= {(first + above, token): first + node for (above, token), node in edges if node}
            first += len(tree)

    def _set(self, row: int, mask: bytes) -> None:
        self.bits[row] = np.frombuffer(mask[: self.bits.shape[1]].ljust(self.bits.shape[1], b"\0"), np.uint8)

    def was_right(self, parent: int, token: int, sampler: Sampler) -> bool:
        """Whether the child of this row with this token had the mask that `sampler` now has."""
        allowed = sampler.allowed()
        child = self._children.get((parent, token))
        if child is None:
            return allowed is None
        used = np.unpackbits(self.bits[child], count=self._vocabulary, bitorder="little").view(bool)
        return bool(used.all()) if allowed is None else np.array_equal(used, allowed)


class DeviceSamplerOutput(SamplerOutput):
    """Each row holds the logits' log-sum-exp, the chosen token, its logprob, the top ids, and their logprobs."""

    def __init__(self, read: Callable[[], np.ndarray], top_k: int, masks: GrammarMasks | None = None) -> None:
        self._read = read
        self._top_k = top_k
        self._masks = masks
        self.compacted = True

    def wait(self) -> None:
        self.rows = self._read()
        ids, logprobs = (each[:, : self._top_k] for each in np.split(self.rows[:, 3:], 2, axis=1))
        self.top = (ids.astype(np.int64), logprobs) if self._top_k else None

    def choose(self, row: int, sampler: Sampler) -> tuple[int, dict[int, float]]:
        normalizer, token, logprob, *top = self.rows[row].tolist()
        if not math.isfinite(normalizer):
            raise non_finite_logits_error()
        sampler.allowed()  # raises if the grammar has failed
        ids, logprobs = top[: len(top) // 2][: sampler.num_logprobs], top[len(top) // 2 :]
        return int(token), {int(token): logprob} | dict(zip(map(int, ids), logprobs, strict=False))

    def continues(self, row: int, sampler: Sampler) -> bool:
        try:
            if self._masks is None:
                return sampler.allowed() is None
            return self._masks.was_right(row, int(self.rows[row, 1]), sampler)
        except DraftwoodError:
            return False


class _Variant(NamedTuple):
    """What the graph has to compute. Each variant is captured separately."""

    sizes: PaddedSizes
    layout: Layout
    num_sorted: int  # from `sampling_inputs`
    alternatives: int  # top logprobs per row


def sample(
    graphs: GraphRunner, cache: CudaCache, logits: Tensor, requests: Sequence[SamplingMetadata], top_k: int
) -> SamplerOutput:
    """For trees that the host knows, after the model's pass."""
    count, vocabulary = logits.shape
    slices = [_slice(each, each.tree.tokens.tolist(), each.tree.parents.tolist()) for each in requests]
    sizes = PaddedSizes.of(slices, graphs.pass_ops.min_pages)
    variant, numbers = _prepare(graphs.device, sizes, sizes.arrays(slices), requests, vocabulary, top_k)
    padded = [(numbers, len(numbers)), (logits, sizes.rows)]
    masks = GrammarMasks(requests, vocabulary) if any(each.sampler.constrained for each in requests) else None
    if masks:
        padded.append((pinned(masks.bits, graphs.device), sizes.rows))

    def region(numbers: Tensor, logits: Tensor, masks: Tensor | None = None) -> list[Tensor]:
        inputs = unpack(numbers, variant.layout)
        metadata = graphs.tree_ops.metadata(BatchTensors.of(inputs), sizes.longest, cache.spare_slot)
        return [_sample_and_accept(graphs, cache, variant, logits, metadata, inputs, masks)]

    [packed] = graphs.run((cache.key, variant), region, padded, sizes.rows <= ROW_BUCKETS[-1])
    return DeviceSamplerOutput(read_later(packed[:count]), top_k, masks)


def verify(
    graphs: GraphRunner,
    cache: Any,
    network: Network,
    trees: Tensor,
    nodes: int,
    batch_nodes: int,
    requests: Sequence[SamplingMetadata],
    vocabulary: int,
    states: Sequence[Any],
) -> tuple[Tensor, Tensor | None]:
    """For trees that are still on the device: the model's pass and all that follows, in one graph.

    `trees` starts with the output of `TreeOps.select`: up to `nodes` in a tree, and `batch_nodes` in all.
    Each request has pages for `nodes`, no grammar, and its `SequenceCache.state` in `states`. It gives the rows of a
    `DeviceSamplerOutput`, and the features.
    """
    rows = row_bucket(batch_nodes)
    tree = power_of_two(nodes)
    batch = power_of_two(len(requests))
    pages = power_of_two(max(len(each.pages) for each in requests), graphs.pass_ops.min_pages)
    sizes = PaddedSizes(rows, rows, batch, min(rows, tree), tree, pages)
    empty = sizes.arrays([_slice(each, [], []) for each in requests])
    empty["logits_indices"] = np.arange(rows)  # every row needs logits
    largest = [
        replace(_slice(each, [0] * nodes, [-1] * nodes), state=own) for each, own in zip(requests, states, strict=True)
    ]
    empty |= state_plans(cache, largest, batch)
    variant, numbers = _prepare(graphs.device, sizes, empty, requests, vocabulary, 0)
    selected = trees[: batch * (5 * nodes + 1)].view(batch, -1)

    def region(numbers: Tensor, selected: Tensor) -> list[Tensor]:
        inputs = unpack(numbers, variant.layout)
        tensors = BatchTensors.of(inputs)
        graphs.tree_ops.lay_out(selected, tensors)
        ops, metadata = graphs.ops(tensors, sizes.longest, cache, trees_only=True)
        logits, _, *features = ops.run(network)
        return [_sample_and_accept(graphs, cache, variant, logits, metadata, inputs, None), *features]

    padded = [(numbers, len(numbers)), (selected, batch)]
    packed, *features = graphs.run((cache.key, network, variant), region, padded, rows <= ROW_BUCKETS[-1])
    return packed, features[0].clone() if features else None


def _slice(request: SamplingMetadata, tokens: Sequence[int], parents: Sequence[int]) -> SequenceSlice:
    return SequenceSlice(request.pages, len(request.tokens) - 1, tokens, len(tokens), parents)


def _prepare(
    device: torch.device,
    sizes: PaddedSizes,
    batch: Mapping[str, np.ndarray],
    requests: Sequence[SamplingMetadata],
    vocabulary: int,
    top_k: int,
) -> tuple[_Variant, Tensor]:
    requests = [*requests, *[requests[-1]] * (sizes.sequences - len(requests))]
    inputs, num_sorted = sampling_inputs(requests, vocabulary)
    reported = max(request.sampler.num_logprobs for request in requests)
    numbers, layout = pack({**batch, **inputs}, device)
    return _Variant(sizes, layout, num_sorted, min(max(top_k, reported), vocabulary)), numbers


def _sample_and_accept(
    graphs: GraphRunner,
    cache: CudaCache,
    variant: _Variant,
    logits: Tensor,
    metadata: AttentionMetadata,
    inputs: Mapping[str, Tensor],
    masks: Tensor | None,
) -> Tensor:
    normalizers, top = graphs.pass_ops.ranked(graphs.card, logits, max(1, variant.alternatives))

    def best(scores: Tensor, count: int) -> Tensor:
        is_known = scores is logits and count <= top.shape[1]
        return top[:, :count] if is_known else graphs.pass_ops.ranked(graphs.card, scores, count)[1]

    chosen = choose_tokens(logits, metadata, inputs, variant.num_sorted, masks, best)
    if variant.sizes.tree > 1:
        cache.move(*graphs.tree_ops.accept(metadata, chosen, cache.spare_slot))

    results = [normalizers, chosen[:, None], logits.gather(1, chosen[:, None]) - normalizers]
    if variant.alternatives:
        results += [top, logits.gather(1, top) - normalizers]
    return torch.cat([each.float() for each in results], 1)  # float32 holds ids below 2 ** 24 exactly
