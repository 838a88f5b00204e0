"""The steps of a round between the networks' passes, in PyTorch: the fallback for their kernels, and the reference."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors
from draftwood.backends.torch.ops import ELEMENTWISE
from draftwood.core.calibrated_scores import calibrated_scores
from draftwood.core.drafting import Children
from draftwood.core.plan import Beam, Pool


class PoolTensors(NamedTuple):
    """A `Pool` that is being filled."""

    ints: Tensor  # [4, requests, nodes]: tokens, parents, depths, and parents as columns of the level above
    floats: Tensor  # [3, requests, nodes]: scores, logprobs, and scores with -inf for nodes that are not to be expanded
    max_depths: Tensor  # [requests]


def split_trees(trees: Tensor) -> tuple[Tensor, Tensor]:
    """From `TreeOps.select`: the fields of `Tree` as [requests, 5, nodes], and each tree's size."""
    return trees[:, :-1].unflatten(1, (len(Pool._fields), -1)), trees[:, -1]


def gather_parents(rows: Tensor, parents: Tensor) -> Tensor:
    """Each node's parent's row: from [requests, parent nodes, width] to [requests, nodes, width]."""
    return rows.gather(1, parents[:, :, None].expand(-1, -1, rows.shape[2]))


class TreeOps:
    """Tensors are [requests, nodes, ...] unless noted."""

    def gru(self, token_gates: Tensor, state_gates: Tensor, states: Tensor, parents: Tensor) -> Tensor:
        """Each node's state. `state_gates` and `states` are those of the level above."""
        gates = *token_gates.chunk(3, 2), *gather_parents(state_gates, parents).chunk(3, 2)
        return ELEMENTWISE["gru"](*gates, gather_parents(states, parents))

    def code(self, code: Tensor, offset: Tensor | None) -> Tensor:
        """Domino's code is the SiLU of two parts, of which `offset`, [requests, code], is shared by a level."""
        return code if offset is None else functional.silu(code + offset[:, None])

    def correct(
        self, code: Tensor, offset: Tensor | None, table: Tensor, ids: Tensor, logprobs: Tensor, top_k: int
    ) -> tuple[Tensor, Tensor]:
        """Each node's best children, normalised over the candidates `ids` and `logprobs`: [requests, candidates]."""
        shifts = self.code(code, offset).float() @ table[ids].float().mT
        corrected = (logprobs[:, None] + shifts).log_softmax(2)
        best, ranks = corrected.nan_to_num(-torch.inf, neginf=-torch.inf).topk(top_k)
        return ids[:, None].expand(-1, code.shape[1], -1).gather(2, ranks), best

    def calibrate(self, beam: Beam, children: Children, frontier: Tensor) -> tuple[Tensor, Tensor]:
        return calibrated_scores(beam, children, frontier > -torch.inf)

    def rank(self, pool: PoolTensors, children: Children, steps: Tensor, above: int, level: slice, depth: int) -> None:
        """Fill the columns `level` with the best children. Their parents' columns start at `above`."""
        tokens, logprobs, (_, nodes, top_k) = children.tokens, children.logprobs, steps.shape
        assert isinstance(tokens, Tensor) and isinstance(logprobs, Tensor)
        scores = pool.floats[2, :, above : above + nodes, None] + steps.float().clamp(max=0)
        scores, chosen = scores.flatten(1).nan_to_num(-torch.inf, neginf=-torch.inf).topk(level.stop - level.start)
        parents = chosen // top_k
        logprobs = pool.floats[1].gather(1, above + parents) + logprobs.flatten(1).gather(1, chosen)
        ints = [tokens.flatten(1).gather(1, chosen), above + parents, torch.full_like(parents, depth), parents]
        pool.ints[:, :, level] = torch.stack(ints)
        expandable = scores.where(pool.max_depths[:, None] > depth, -torch.inf)
        pool.floats[:, :, level] = torch.stack([scores, logprobs, expandable])

    def select(self, pool: Pool, sizes: Tensor | None, nodes: int) -> Tensor:
        """Each request's best `nodes`, of which the root and `sizes` others count. See `split_trees`."""
        scores = pool.scores.float()
        order = scores.argsort(dim=1, descending=True, stable=True)
        tokens, parents, *rest = (each.gather(1, order[:, :nodes]) for each in pool)
        parents = order.argsort(1).gather(1, parents)
        parents[:, 0] = -1
        count = (scores > -torch.inf).sum(1).clamp(max=nodes)
        count = count if sizes is None else count.minimum(sizes + 1)
        # float32 is exact for ids below 2 ** 24.
        return torch.cat([each.float() for each in (tokens, parents, *rest, count[:, None])], 1)

    def lay_out(self, trees: Tensor, rows: BatchTensors) -> None:
        """Write the trees' tokens, offsets and parents into a batch that has an empty slice for each."""
        fields, sizes = (each.long() for each in split_trees(trees))
        nodes, total, sizes = fields.shape[2], len(rows.tokens), sizes * rows.causal  # which is 0 for padding
        rows.offsets[1:] = sizes.cumsum(0)
        numbers = torch.arange(total, device=trees.device)
        sequences = (numbers[:, None] >= rows.offsets[1:-1]).sum(1)
        rows.tokens[:] = fields[sequences, 0, (numbers - rows.offsets[sequences]).clamp(max=nodes - 1)]
        rows.parents[:, :nodes] = fields[:, 1].where(torch.arange(nodes, device=trees.device) < sizes[:, None], -1)

    def metadata(self, rows: BatchTensors, longest: int, spare_slot: int) -> AttentionMetadata:
        return AttentionMetadata.of(rows, longest, spare_slot)

    def accept(self, metadata: AttentionMetadata, chosen: Tensor, spare_slot: int) -> Tensor:
        """For each row, the slots to move its keys and values from and to: [2, rows]. Every row is a tree's node.

        As in `core.acceptance.accept`, of siblings with the token that was `chosen`, the last is accepted.
        """
        rows, sequences = metadata.rows, metadata.sequences
        numbers, roots = torch.arange(len(chosen), device=chosen.device), rows.offsets[sequences]
        depths = metadata.positions - rows.committed[sequences]
        is_draft = (numbers < rows.offsets[-1]) & (depths > 0)
        parents = (roots + rows.parents[sequences, (numbers - roots) * is_draft]).clamp(0, len(chosen) - 1)
        matches = is_draft & (chosen[parents] == rows.tokens)
        followed = torch.zeros_like(numbers).scatter_reduce_(0, parents, numbers * matches, "amax")
        rejected = is_draft & (followed[parents] != numbers)
        accepted = is_draft & ~((metadata.ranks > 0) & rejected[metadata.tree_rows]).any(1)
        slots = torch.stack([metadata.slots, metadata.slots[(roots + depths) * accepted]])
        return slots.where(accepted, spare_slot)
