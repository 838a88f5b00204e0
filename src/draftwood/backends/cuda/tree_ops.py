"""Growing, laying out and accepting trees in PyTorch: the fallback for the tree kernels, and their reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors
from draftwood.backends.cuda.ops import FusedOps
from draftwood.backends.cuda.sampling import gumbel_noise
from draftwood.backends.torch.backend import TorchBackend
from draftwood.backends.torch.linear import LinearMethod
from draftwood.backends.torch.ops import RowOps, top_of
from draftwood.core.array_ops import ArrayOps
from draftwood.core.calibrated_scores import calibrated_scores
from draftwood.core.drafting import Children
from draftwood.core.plan import Beam, Candidates


class CandidateTensors:
    """A `Candidates` that is being filled. Its fields, [requests, nodes], are planes of two tensors."""

    def __init__(self, roots: Tensor, root_scores: Tensor, max_depths: Tensor, nodes: int) -> None:
        self.ints = roots.new_zeros(4, len(roots), nodes)
        self.floats = roots.new_zeros(3, len(roots), nodes, dtype=torch.float32)
        # `level_parents` count from the start of the level above. `expandable` are the scores, or -inf for a leaf.
        self.tokens, self.parents, self.depths, self.level_parents = self.ints
        self.scores, self.logprobs, self.expandable = self.floats
        self.max_depths = max_depths
        self.tokens[:, 0] = roots
        self.expandable[:, 0] = root_scores


def gather_parents(rows: Tensor, parents: Tensor) -> Tensor:
    """Each node's parent's row: from [requests, parent nodes, width] to [requests, nodes, width]."""
    return rows.gather(1, parents[:, :, None].expand(-1, -1, rows.shape[2]))


class TreeOps:
    """Tensors are [requests, nodes, ...] unless noted."""

    row_ops: Any = FusedOps()  # for a drafter's correction

    def top(self, logits: Tensor, count: int, with_entropy: bool) -> tuple[Tensor, Tensor, Any]:
        """The fields of `TopLogprobs`, over the last axis."""
        return top_of(logits, count, logits.shape[-1], with_entropy)

    def correct(
        self, code: Tensor, table: LinearMethod, ids: Tensor, logprobs: Tensor, top_k: int
    ) -> tuple[Tensor, Tensor]:
        """Each node's best children, normalised over the candidates `ids` and `logprobs`: [requests, candidates]."""
        shifts = code.float() @ self.row_ops.lookup(table, ids).float().mT
        corrected = (logprobs[:, None] + shifts).log_softmax(2)
        best, ranks = corrected.nan_to_num(-torch.inf, neginf=-torch.inf).topk(top_k)
        return ids[:, None].expand(-1, code.shape[1], -1).gather(2, ranks), best

    def calibrate(self, beam: Beam, children: Children, frontier: Tensor) -> tuple[Tensor, Tensor]:
        return calibrated_scores(beam, children, frontier > -torch.inf)

    def rank(
        self, candidates: CandidateTensors, children: Children, steps: Tensor, above: int, level: slice, depth: int
    ) -> None:
        """Fill the columns `level` with the best children. Their parents' columns start at `above`."""
        tokens, logprobs = children.tokens, children.logprobs
        assert isinstance(tokens, Tensor) and isinstance(logprobs, Tensor)
        _, nodes, top_k = steps.shape
        scores = candidates.expandable[:, above : above + nodes, None] + steps.float().clamp(max=0)
        scores, chosen = scores.flatten(1).nan_to_num(-torch.inf, neginf=-torch.inf).topk(level.stop - level.start)
        parents = chosen // top_k
        logprobs = candidates.logprobs.gather(1, above + parents) + logprobs.flatten(1).gather(1, chosen)
        ints = [tokens.flatten(1).gather(1, chosen), above + parents, torch.full_like(parents, depth), parents]
        candidates.ints[:, :, level] = torch.stack(ints)
        expandable = scores.where(candidates.max_depths[:, None] > depth, -torch.inf)
        candidates.floats[:, :, level] = torch.stack([scores, logprobs, expandable])

    def select(self, candidates: Candidates, sizes: Tensor | None, nodes: int) -> Tensor:
        """Each request's best `nodes`, of which the root and `sizes` others count.

        A request's row has the five fields of `Tree`, one after another, and then the tree's size.
        """
        scores = candidates.scores.float()
        order = scores.argsort(dim=1, descending=True, stable=True)
        tokens, parents, *rest = (each.gather(1, order[:, :nodes]) for each in candidates)
        parents = order.argsort(1).gather(1, parents)
        parents[:, 0] = -1
        count = (scores > -torch.inf).sum(1).clamp(max=nodes)
        count = count if sizes is None else count.minimum(sizes + 1)
        # float32 is exact for ids below 2 ** 24.
        return torch.cat([each.float() for each in (tokens, parents, *rest, count[:, None])], 1)

    def lay_out(self, trees: Tensor, rows: BatchTensors) -> None:
        """Write the trees' tokens, offsets and parents into a batch that has an empty slice for each."""
        fields = trees[:, :-1].unflatten(1, (len(Candidates._fields), -1)).long()
        nodes = fields.shape[2]
        sizes = trees[:, -1].long() * rows.causal  # which is 0 for padding
        rows.offsets[1:] = sizes.cumsum(0)
        numbers = torch.arange(len(rows.tokens), device=trees.device)
        sequences = (numbers[:, None] >= rows.offsets[1:-1]).sum(1)
        rows.tokens[:] = fields[sequences, 0, (numbers - rows.offsets[sequences]).clamp(max=nodes - 1)]
        rows.parents[:, :nodes] = fields[:, 1].where(torch.arange(nodes, device=trees.device) < sizes[:, None], -1)

    def metadata(self, rows: BatchTensors, longest: int, spare_slot: int) -> AttentionMetadata:
        return AttentionMetadata.of(rows, longest, spare_slot)

    def accept(self, metadata: AttentionMetadata, chosen: Tensor, spare_slot: int) -> Tensor:
        """For each row, the slots to move its keys and values from and to: [2, rows]. Every row is a tree's node.

        As in `core.tree.accept`, of siblings with the token that was `chosen`, the last is accepted.
        """
        rows, sequences = metadata.rows, metadata.sequences
        numbers = torch.arange(len(chosen), device=chosen.device)
        roots = rows.offsets[sequences]
        depths = metadata.positions - rows.committed[sequences]
        is_draft = (numbers < rows.offsets[-1]) & (depths > 0)
        parents = (roots + rows.parents[sequences, (numbers - roots) * is_draft]).clamp(0, len(chosen) - 1)
        matches = is_draft & (chosen[parents] == rows.tokens)
        followed = torch.zeros_like(numbers).scatter_reduce_(0, parents, numbers * matches, "amax")
        rejected = is_draft & (followed[parents] != numbers)
        accepted = is_draft & ~((metadata.path_depths > 0) & rejected[metadata.tree_rows]).any(1)
        slots = torch.stack([metadata.slots, metadata.slots[(roots + depths) * accepted]])
        return slots.where(accepted, spare_slot)


class DeviceArrayOps(ArrayOps):
    """What a plan's rule computes with, inside a graph."""

    where = staticmethod(torch.where)
    exp = staticmethod(torch.exp)
    minimum = staticmethod(torch.minimum)
    maximum = staticmethod(torch.maximum)
    concat = staticmethod(torch.cat)
    searchsorted = staticmethod(torch.searchsorted)
    broadcast_to = staticmethod(torch.broadcast_to)
    gumbel_noise = staticmethod(gumbel_noise)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)

    def constant(self, numbers: np.ndarray) -> Tensor:
        return torch.tensor(numbers, device=self._device)

    def log(self, x: Tensor) -> Tensor:
        return x.log()

    def max(self, x: Tensor) -> Tensor:
        return x.amax(-1, keepdim=True)

    def take(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.gather(1, columns)

    def sorted(self, x: Tensor) -> Tensor:
        return x.sort(descending=True).values

    def order(self, x: Tensor) -> Tensor:
        return x.argsort(dim=-1, descending=True, stable=True)

    def sum_by(self, indices: Tensor, values: Tensor, count: int) -> Tensor:
        return values.new_zeros(count, dtype=torch.float32).scatter_add_(0, indices, values.float())

    def compile(self, backend: Any, build: Callable[[Any], Callable[..., Sequence[Any]]], width: int) -> Any:
        network = build(TorchBackend(self._device, torch.float32))
        return lambda rows: network(RowOps(), rows.float())[0]
