"""TAPS's candidate pool, as the flat arrays that its scorer reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftwood.core.arrays import Floats, Ints
from draftwood.core.drafting import Children
from draftwood.methods.growth import Growth

SCALARS = 7


@dataclass(frozen=True)
class Pool:
    """The nodes of several trees, sorted by depth, so the roots come first. Each array is [nodes] unless noted."""

    tokens: Ints
    parents: Ints  # a root is its own parent
    depths: Ints
    # [nodes, 7], all 0 for a root: the edge's log-probability; the entropy, top-2 gap and top-k mass of the
    # distribution that it came from; depth over the deepest; the path's log-probability, and that over the depth.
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


def like_scores(growth: Growth, values: Floats) -> Floats:
    """One value per node of the pool that was gathered from `growth`, laid out like its scores."""
    padded = growth.scores.T.copy()
    padded[padded > -np.inf] = values[len(growth.scores) :]
    return padded.T


def gather_pool(roots: Ints, growth: Growth, proposals: Sequence[Children], hidden_size: int, deepest: int) -> Pool:
    """`proposals` has the children that each level of `growth` was chosen from."""
    batch, levels = len(roots), growth.levels
    present = (growth.scores > -np.inf).T
    if not levels:
        none = np.zeros(batch, np.int64)
        return Pool(roots, np.arange(batch), none, np.zeros((batch, SCALARS)), np.zeros((1, hidden_size)), none)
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
    summaries = np.concatenate([_summary(*pair) for pair in zip(proposals, counts, strict=True)], axis=1)
    hidden = np.concatenate([_hidden(*pair, hidden_size) for pair in zip(proposals, counts, strict=True)], axis=1)

    scalars = np.zeros((batch + len(depths), SCALARS), np.float32)
    paths = np.concatenate([np.zeros(batch), growth.scores[owners, columns]])
    scalars[batch:, 0], scalars[batch:, 1:4] = paths[batch:] - paths[parents], summaries[owners, sources]
    scalars[batch:, 4], scalars[:, 5], scalars[batch:, 6] = depths / deepest, paths, paths[batch:] / depths
    return Pool(
        tokens=np.concatenate([roots, of_nodes([level.tokens for level in levels])]),
        parents=np.concatenate([np.arange(batch), parents]),
        depths=np.concatenate([0 * roots, depths]),
        scalars=scalars,
        hidden=hidden.reshape(batch * sum(counts), hidden_size).astype(np.float32, copy=False),
        proposers=np.concatenate([0 * roots, owners * sum(counts) + sources]),
    )


def _shared(children: Children) -> bool:
    return children.hidden is not None and children.hidden.shape[1] == 1


def _summary(children: Children, nodes: int) -> Floats:
    """[requests, nodes, 3]: entropy, gap and mass. A drafter that gives no entropy gets its listed children's."""
    logprobs = np.maximum(children.logprobs[:, :nodes], -30)
    chances, summary = np.exp(logprobs), np.empty((*logprobs.shape[:2], 3), np.float32)
    summary[..., 0] = -(chances * logprobs).sum(axis=2) if children.entropy is None else children.entropy[:, :nodes]
    summary[..., 1] = logprobs[..., 0] - (logprobs[..., 1] if logprobs.shape[2] > 1 else -30)
    summary[..., 2] = chances.sum(axis=2)
    return summary


def _hidden(children: Children, nodes: int, width: int) -> Floats:
    return np.zeros((len(children.tokens), nodes, width), np.float32) if children.hidden is None else children.hidden
