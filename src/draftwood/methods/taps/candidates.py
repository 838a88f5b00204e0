"""TAPS's candidate pool, as the flat arrays that its scorer reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftwood.core.arrays import Floats, Ints
from draftwood.core.drafting import Children
from draftwood.methods.growth import Growth

SCALARS = 7
_FLOOR = -30  # the log-probability of padding


@dataclass(frozen=True)
class CandidatePool:
    """The nodes of several trees, sorted by depth, so the roots come first. Each array is [nodes] unless noted."""

    tokens: Ints
    parents: Ints  # a root is its own parent
    depths: Ints
    # [nodes, 7], all 0 for a root: the edge's log-probability; the entropy, top-2 gap and top-k mass of the
    # distribution that it came from; depth / maximum depth; the path's log-probability; and that / depth.
    scalars: Floats
    hidden: Floats  # [rows, the drafter's hidden size], which may be 0 wide
    proposers: Ints  # the row of `hidden` that proposed each node

    @property
    def roots(self) -> int:
        return int(self.depths.searchsorted(1))

    @property
    def levels(self) -> list[slice]:
        """The nodes of each depth from 1."""
        starts = self.depths.searchsorted(np.arange(1, self.depths[-1] + 2)).tolist()
        return list(map(slice, starts, starts[1:]))


def to_score_layout(growth: Growth, values: Floats) -> Floats:
    """One value per node of the pool that was gathered from `growth`, laid out like its scores."""
    padded = growth.scores.T.copy()
    padded[padded > -np.inf] = values[len(growth.scores) :]
    return padded.T


def gather_pool(roots: Ints, growth: Growth, hidden_size: int, deepest: int) -> CandidatePool:
    batch, levels, proposals = len(roots), growth.levels, growth.proposals
    present = (growth.scores > -np.inf).T
    if not levels:
        none = np.zeros(batch, np.int64)
        return CandidatePool(
            roots, np.arange(batch), none, np.zeros((batch, SCALARS)), np.zeros((1, hidden_size)), none
        )
    columns, owners = present.nonzero()
    widths = [1, *(level.tokens.shape[1] for level in levels)]
    depths = growth.depths[columns]

    def of_nodes(arrays: Sequence[Ints]) -> Ints:
        return np.concatenate(arrays, axis=1)[owners, columns]

    # With the roots as column 0, the padded levels number their nodes column by column.
    numbers = np.concatenate([np.arange(batch), batch - 1 + present.cumsum()]).reshape(-1, batch)
    above = of_nodes([level.parents for level in levels])
    parents = numbers[np.cumsum([0, *widths])[depths - 1] + above, owners]

    # A block drafter has one distribution per depth, and any other has one per parent.
    counts = [1 if _shared(children) else children.tokens.shape[1] for children in proposals]
    sources = np.cumsum([0, *counts])[depths - 1] + np.minimum(above, np.array(counts)[depths - 1] - 1)
    used, proposers = np.unique(owners * sum(counts) + sources, return_inverse=True)
    summaries, hidden = _distributions(proposals, counts, used, hidden_size)

    scalars = np.zeros((batch + len(depths), SCALARS), np.float32)
    paths = np.concatenate([np.zeros(batch), growth.scores[owners, columns]])
    scalars[batch:, 0], scalars[batch:, 1:4] = paths[batch:] - paths[parents], summaries[proposers]
    scalars[batch:, 4], scalars[:, 5], scalars[batch:, 6] = depths / deepest, paths, paths[batch:] / depths
    return CandidatePool(
        tokens=np.concatenate([roots, of_nodes([level.tokens for level in levels])]),
        parents=np.concatenate([np.arange(batch), parents]),
        depths=np.concatenate([0 * roots, depths]),
        scalars=scalars,
        hidden=hidden,
        proposers=np.concatenate([0 * roots, proposers]),
    )


def _shared(children: Children) -> bool:
    return children.hidden is not None and children.hidden.shape[1] == 1


def _distributions(
    proposals: Sequence[Children], counts: list[int], used: Ints, hidden_size: int
) -> tuple[Floats, Floats]:
    """The entropy, gap, mass and hidden state of each distribution in `used`.

    `used` holds flat indices into [requests, sum(counts)].
    """
    shape, width = (len(proposals[0].tokens), sum(counts)), max(2, *(each.tokens.shape[2] for each in proposals))
    listed, entropy = np.full((*shape, width), _FLOOR, np.float32), np.full(shape, np.nan, np.float32)
    hidden, start = np.empty((*shape, hidden_size), np.float32), 0
    for children, count in zip(proposals, counts, strict=True):
        here = slice(start, start := start + count)
        listed[:, here, : children.tokens.shape[2]] = children.logprobs[:, :count]
        hidden[:, here] = 0 if children.hidden is None else children.hidden
        if children.entropy is not None:
            entropy[:, here] = children.entropy[:, :count]
    rows = np.divmod(used, shape[1])
    logprobs = np.maximum(listed[rows], _FLOOR)
    probs, given = np.exp(logprobs), entropy[rows]
    given = np.where(np.isnan(given), -(probs * logprobs).sum(axis=1), given)  # or else the listed children's
    return np.column_stack([given, logprobs[:, 0] - logprobs[:, 1], probs.sum(axis=1)]), hidden[rows]
