"""The end of a round on the device: sample each node's token, accept paths, and compact the KV cache."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.base import Network
from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.grammar_masks import GrammarMasks
from draftwood.backends.cuda.layout import AttentionMetadata, PaddedSizes
from draftwood.backends.cuda.packing import Layout, pack, unpack
from draftwood.backends.cuda.penalties import adjusted, penalty_inputs
from draftwood.backends.cuda.sampling import SamplingTensors, draw, signed
from draftwood.core.batch import SequenceSlice
from draftwood.core.buckets import ROW_BUCKETS, power_of_two, row_bucket
from draftwood.core.errors import DraftwoodError
from draftwood.core.plan import DeviceTrees
from draftwood.core.sampler_output import SamplerOutput, SamplingMetadata
from draftwood.core.sampling import Sampler, non_finite_logits_error
from draftwood.core.tree import Tree

if TYPE_CHECKING:
    from draftwood.backends.cuda.backend import CudaGraphBackend

_SAMPLE_CHUNK = 128  # rows sampled at a time, which bounds the memory for a large vocabulary


class DeviceSamplerOutput(SamplerOutput):
    """Each row holds the highest logit, the chosen token, its log-probability, the top ids, and their logprobs."""

    def __init__(
        self, read: Callable[[], tuple[np.ndarray, list[Tree]]], top_k: int, masks: GrammarMasks | None = None
    ) -> None:
        self._read, self._top_k, self._masks, self.compacted = read, top_k, masks, True

    def wait(self) -> list[Tree]:
        self.rows, trees = self._read()
        ids, logprobs = (each[:, : self._top_k] for each in np.split(self.rows[:, 3:], 2, axis=1))
        self.top = (ids.astype(np.int64), logprobs) if self._top_k else None
        return trees

    def choose(self, row: int, sampler: Sampler) -> tuple[int, dict[int, float]]:
        max_logit, token, logprob, *top = self.rows[row].tolist()
        if not math.isfinite(max_logit):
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
    num_sorted: int  # as in `draw`
    alternatives: int  # top logprobs per row


def sample(
    backend: "CudaGraphBackend", cache: CudaCache, logits: Tensor, requests: Sequence[SamplingMetadata], top_k: int
) -> SamplerOutput:
    """For trees that the host knows, after the model's pass."""
    count, vocabulary = logits.shape
    slices = [_slice(each, each.tree.tokens.tolist(), each.tree.parents.tolist()) for each in requests]
    sizes = PaddedSizes.of(slices, backend.attention.min_pages)
    variant, numbers = _prepare(sizes, sizes.pack(slices), requests, vocabulary, top_k)
    masks = GrammarMasks(requests, vocabulary) if any(each.sampler.constrained for each in requests) else None
    inputs = [
        backend.upload(numbers),
        (logits, sizes.rows),
        *([(backend.upload(masks.bits)[0], sizes.rows)] if masks else []),
    ]

    def region(numbers: Tensor, logits: Tensor, masks: Tensor | None = None) -> list[Tensor]:
        inputs = unpack(numbers, variant.layout)
        metadata = backend.tree_ops.metadata(sizes.unpack(inputs["batch"]), sizes.longest, cache.spare_slot)
        return [_sample_and_accept(backend, cache, variant, logits, metadata, inputs, masks)]

    [packed] = backend.run((cache.key, variant), region, inputs, sizes.rows <= ROW_BUCKETS[-1])
    read = backend.read_later(packed[:count])
    return DeviceSamplerOutput(lambda: (read(), []), top_k, masks)


def verify(
    backend: "CudaGraphBackend",
    cache: CudaCache,
    network: Network,
    trees: DeviceTrees,
    requests: Sequence[SamplingMetadata],
    vocabulary: int,
) -> tuple[SamplerOutput, Tensor | None]:
    """For trees that are still on the device: the model's pass and all that follows, in one graph.

    It also gives the pass's features. No request may have a grammar, and each has pages for `trees.nodes`.
    """
    rows = row_bucket(trees.batch_nodes)
    tree = power_of_two(trees.nodes)
    batch = power_of_two(len(requests))
    pages = power_of_two(max(len(each.pages) for each in requests), backend.attention.min_pages)
    sizes = PaddedSizes(rows, rows, batch, min(rows, tree), tree, pages)
    empty = sizes.pack([_slice(each, [], []) for each in requests])
    empty[rows : 2 * rows] = np.arange(rows)  # every row needs logits
    variant, numbers = _prepare(sizes, empty, requests, vocabulary, 0)
    selected = trees.packed[: batch * (5 * trees.nodes + 1)].view(batch, -1)

    def region(numbers: Tensor, selected: Tensor) -> list[Tensor]:
        inputs = unpack(numbers, variant.layout)
        batch = sizes.unpack(inputs["batch"])
        backend.tree_ops.lay_out(selected, batch)
        metadata = backend.tree_ops.metadata(batch, sizes.longest, cache.spare_slot)
        logits, _, *features = network(backend.ops(metadata, cache))
        return [_sample_and_accept(backend, cache, variant, logits, metadata, inputs, None), *features]

    inputs = [backend.upload(numbers), (selected, batch)]
    packed, *features = backend.run((cache.key, network, variant), region, inputs, rows <= ROW_BUCKETS[-1])
    read, shape = backend.read_later(torch.cat([packed.flatten(), trees.packed])), packed.shape

    def results() -> tuple[np.ndarray, list[Tree]]:
        sampled, grown = np.split(read(), [math.prod(shape)])
        unpacked = trees.unpack(grown)
        return sampled.reshape(shape)[: sum(map(len, unpacked))], unpacked

    return DeviceSamplerOutput(results, 0), features[0].clone() if features else None


def _slice(request: SamplingMetadata, tokens: Sequence[int], parents: Sequence[int]) -> SequenceSlice:
    return SequenceSlice(request.pages, len(request.tokens) - 1, tokens, len(tokens), parents)


def _prepare(
    sizes: PaddedSizes, batch: np.ndarray, requests: Sequence[SamplingMetadata], vocabulary: int, top_k: int
) -> tuple[_Variant, np.ndarray]:
    requests = [*requests, *[requests[-1]] * (sizes.sequences - len(requests))]
    inputs = {"batch": batch, **penalty_inputs(requests)}
    params = [each.sampler.resolved for each in requests]
    if sampled := [each for each in params if each.temperature]:
        keys = [signed((own.key + len(each.tokens)) % 2**64) for own, each in zip(params, requests, strict=True)]
        inputs |= {
            "keys": np.array(keys),
            "top_k": np.array([min(each.top_k or vocabulary, vocabulary) for each in params]),
        }
        inputs["filters"] = np.array([(each.temperature, each.top_p, each.min_p) for each in params], float)
    filtered = any(each.top_k or each.top_p < 1 or each.min_p for each in sampled)
    # Twice top_k leaves room for the tokens that tie with the last.
    num_sorted = max(power_of_two(2 * each.top_k or vocabulary, 64) for each in sampled) if filtered else 0
    alternatives = max(top_k, *(request.sampler.num_logprobs for request in requests))
    numbers, layout = pack(inputs)
    return _Variant(sizes, layout, min(num_sorted, vocabulary), min(alternatives, vocabulary)), numbers


def _sample_and_accept(
    backend: "CudaGraphBackend",
    cache: CudaCache,
    variant: _Variant,
    logits: Tensor,
    metadata: AttentionMetadata,
    inputs: Mapping[str, Tensor],
    masks: Tensor | None,
) -> Tensor:
    logits, sequences = logits.float(), metadata.sequences
    scores = adjusted(logits, metadata, inputs, masks)
    if "keys" in inputs:
        keys = (inputs["keys"] - metadata.rows.committed)[sequences] + metadata.positions
        columns = keys[:, None], inputs["top_k"][sequences, None], *inputs["filters"][sequences].split(1, 1)
        pieces = zip(*(each.split(_SAMPLE_CHUNK) for each in (scores, *columns)), strict=True)
        chosen = torch.cat([draw(piece, SamplingTensors(*rest), variant.num_sorted) for piece, *rest in pieces])
    else:
        chosen = scores.argmax(1)
    if variant.sizes.tree > 1:
        cache.move(*backend.tree_ops.accept(metadata, chosen, cache.spare_slot))

    logprobs = logits.log_softmax(1)
    best = logprobs.topk(variant.alternatives)[::-1] if variant.alternatives else ()
    results = [logits.amax(1, keepdim=True), chosen[:, None], logprobs.gather(1, chosen[:, None]), *best]
    return torch.cat([each.float() for each in results], 1)  # float32 holds ids below 2 ** 24 exactly
