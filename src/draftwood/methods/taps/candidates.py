"""TAPS's candidate pool, as the flat arrays that its scorer reads."""

import math
from dataclasses import dataclass

import numpy as np

from draftwood.core.arrays import Array, Floats, Ints
from draftwood.core.drafting import Children
from draftwood.core.plan import Beam, Pool

SCALARS = 7
_ABSENT = -1000.0  # the log-probability of a node that is only padding
_FLOOR = -30  # children's log-probabilities are clipped to this, so that padding gives finite features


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


def padded_pool(beam: Beam, pool: Pool, hidden_size: int, deepest: int) -> CandidatePool:
    """Every node of `pool`, padding included, column after column. Its arrays are those of `beam.xp`."""
    xp, batch, rows = beam.xp, len(pool.tokens), beam.xp.arange(len(pool.tokens))[:, None]
    # A block drafter has one distribution per depth, and any other has one per parent.
    shared = all(each.hidden is not None and each.hidden.shape[1] == 1 for each in beam.proposals)
    sources = (pool.depths - 1).clip(min=0) if shared else pool.parents
    counts = [1 if shared else each.shape[1] for each in beam.frontiers]
    parts = [_distributions(beam, each, count, hidden_size) for each, count in zip(beam.proposals, counts, strict=True)]
    summaries, hidden = (xp.concat(each, 1) for each in zip(*parts, strict=True))

    paths = pool.scores.clip(min=_ABSENT)
    edges = xp.where(pool.scores > -math.inf, paths - xp.take(paths, pool.parents), _ABSENT)
    columns = [each[:, :, None] for each in (edges, pool.depths / deepest, paths, paths / pool.depths.clip(min=1))]
    scalars = xp.concat([columns[0], summaries[rows, sources], *columns[1:]], 2) * (pool.depths > 0)[:, :, None]
    return CandidatePool(
        tokens=pool.tokens.T.reshape(-1),
        parents=(pool.parents * batch + rows).T.reshape(-1),
        depths=pool.depths.T.reshape(-1),
        scalars=scalars.swapaxes(0, 1).reshape(-1, SCALARS),
        hidden=hidden.reshape(batch * sum(counts), hidden_size),
        proposers=(rows * sum(counts) + sources).T.reshape(-1),
    )


def gather_pool(beam: Beam, hidden_size: int, deepest: int) -> CandidatePool:
    """Without padding, for training."""
    pool = beam.pool()
    padded, present = padded_pool(beam, pool, hidden_size, deepest), (pool.scores > -np.inf).T.ravel()
    used, proposers = np.unique(padded.proposers[present], return_inverse=True)
    return CandidatePool(
        padded.tokens[present],
        (present.cumsum() - 1)[padded.parents[present]],
        padded.depths[present],
        padded.scalars[present].astype(np.float32),
        padded.hidden[used].astype(np.float32),
        proposers,
    )


def _distributions(beam: Beam, children: Children, count: int, hidden_size: int) -> tuple[Array, Array]:
    """For each of `count` parents: the entropy, gap and mass of its children, and its hidden state."""
    xp, shape = beam.xp, (len(children.tokens), count, 1)
    logprobs = xp.broadcast_to(children.logprobs[:, :count], (*shape[:2], children.logprobs.shape[2])).clip(min=_FLOOR)
    probs = xp.exp(logprobs)
    entropy = -(probs * logprobs).sum(2) if children.entropy is None else children.entropy[:, :count]
    gap = logprobs[:, :, :1] - (logprobs[:, :, 1:2] if logprobs.shape[2] > 1 else _FLOOR)
    summary = xp.concat([xp.broadcast_to(entropy[:, :, None], shape), gap, probs.sum(axis=2, keepdims=True)], 2)
    hidden = 0 * gap if children.hidden is None else children.hidden
    return summary, xp.broadcast_to(hidden, (*shape[:2], hidden_size))
