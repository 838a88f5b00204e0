"""A beam search captured as one CUDA graph. It ranks nodes as `Growth.deepen` does; the drafter expands them."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.base import Backend
from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.cuda.graphs import Padded
from draftwood.core.beam import Beam, GrownLevels, Nodes
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import Children, DraftRequest


class DeviceChildren(NamedTuple):
    """`Children` on the device. A node axis of length 1 stands for every node."""

    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor
    hidden: Tensor  # 0 wide unless it was asked for


# Takes a depth, and its nodes' tokens and parents as [requests, nodes]. It is called for each depth in turn, from 0.
Expand = Callable[[int, Tensor, Tensor], DeviceChildren]
_INT_FIELDS = (0, 4, 5, 6)  # among a level's fields: those of `DeviceChildren`, then those of `Nodes`
_FIELDS = 9


class DeviceBeam:
    def __init__(self, backend: Backend) -> None:
        """`backend` must capture graphs."""
        self.backend = cast(CudaGraphBackend, backend)
        self._shapes: dict[Hashable, list[tuple[int, ...]]] = {}  # by graph key: of the fields packed in its output

    def grow(
        self,
        key: tuple[Hashable, ...],
        requests: Sequence[DraftRequest],
        beam: Beam,
        start: Callable[..., Expand],
        inputs: Sequence[Padded],
    ) -> GrownLevels:
        """`start` makes an `Expand` from the `inputs`, which are padded to a batch size that is a power of two."""
        batch = power_of_two(len(requests))
        key = (*key, beam, batch)
        roots, _ = self.backend.upload(np.array([[each.tokens[-1], each.max_depth] for each in requests]))

        def region(roots: Tensor, *rest: Tensor) -> list[Tensor]:
            fields = _search(start(*rest), roots[:, :1], roots[:, 1:], beam)
            self._shapes[key] = [each.shape[1:] for each in fields]
            return [torch.cat([each.flatten(1).float() for each in fields], 1)]  # float32 is exact for ids < 2 ** 24

        [packed] = self.backend.graphs.run(key, region, [(roots, batch), *inputs])
        return _unpacked(self.backend.read(packed[: len(requests)]), self._shapes[key], beam)


def _search(expand: Expand, tokens: Tensor, max_depths: Tensor, beam: Beam) -> list[Tensor]:
    parents, fields = torch.zeros_like(tokens), list[Tensor]()
    scores = paths = torch.zeros(tokens.shape, device=tokens.device)
    for depth, keep in enumerate(beam.keeps):
        step = expand(depth, tokens[:, : beam.width], parents[:, : beam.width])
        candidates = scores[:, : beam.width, None].where(
            max_depths[:, :, None] > depth, -torch.inf
        ) + step.logprobs.clamp(max=0)
        scores, chosen = candidates.flatten(1).topk(min(keep, candidates[0].numel()))
        parents, ranks = chosen // candidates.shape[2], chosen % candidates.shape[2]
        own = ranks if step.tokens.shape[1] == 1 else chosen
        tokens = step.tokens.flatten(1).gather(1, own)
        paths = paths.gather(1, parents) + step.logprobs.flatten(1).gather(1, own)
        fields += [*step, tokens, parents, ranks, scores, paths]
    return fields


def _unpacked(packed: np.ndarray, shapes: Sequence[tuple[int, ...]], beam: Beam) -> GrownLevels:
    fields, end = list[Any](), 0
    for index, shape in enumerate(shapes):
        field = packed[:, end : (end := end + math.prod(shape))].reshape(len(packed), *shape)
        fields.append(field.astype(np.int64) if index % _FIELDS in _INT_FIELDS else field)
    grown, width = [], 1
    for first in range(0, len(fields), _FIELDS):
        tokens, logprobs, entropy, hidden, *nodes = fields[first : first + _FIELDS]
        if tokens.shape[1] < width:
            tokens, logprobs = (np.broadcast_to(each, (len(each), width, each.shape[2])) for each in (tokens, logprobs))
        children = Children(tokens, logprobs, entropy=entropy, hidden=hidden if hidden.size else None)
        grown.append((children, Nodes(*nodes)))
        width = min(beam.width, nodes[0].shape[1])
    return grown
