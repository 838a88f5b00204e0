"""TAPS's scorer, and the pool of candidate nodes that it reads.

For each parent, the scorer gives a softmax over its pooled children and an "other" that stands for the rest.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from draftwood.backends.base import Backend, Matrix, Ops, Value, Vector
from draftwood.core.array_ops import HOST, ArrayOps
from draftwood.core.arrays import Array, Floats, Ints
from draftwood.core.drafting import Children
from draftwood.core.plan import Beam, Candidates
from draftwood.weights.formats import StoredTensor

SCALARS = 7
_ABSENT = -1000.0  # the log-probability of a node that is only padding
_FLOOR = -30  # children's log-probabilities are clipped to this, so that padding gives finite features
PROJECTION = 32  # the width of a token or a hidden state, once projected
DEPTHS, DEPTH_WIDTH = 32, 8  # the shape of the depth embedding
_INNER = 64  # a head's hidden width
_EPS = 1e-5
_UNPROJECTED_WIDTH = DEPTH_WIDTH + SCALARS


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


def padded_pool(beam: Beam, candidates: Candidates, hidden_size: int, deepest: int) -> CandidatePool:
    """Every candidate, padding included, column after column. Its arrays are those of `beam.xp`."""
    xp = beam.xp
    batch = len(candidates.tokens)
    rows = xp.arange(batch)[:, None]
    # A block drafter has one distribution per depth, and any other has one per parent.
    shared = all(each.hidden is not None and each.hidden.shape[1] == 1 for each in beam.proposals)
    sources = (candidates.depths - 1).clip(min=0) if shared else candidates.parents
    counts = [1 if shared else each.shape[1] for each in beam.frontiers]
    parts = [_distributions(beam, each, count, hidden_size) for each, count in zip(beam.proposals, counts, strict=True)]
    summaries, hidden = (xp.concat(each, 1) for each in zip(*parts, strict=True))

    paths = candidates.scores.clip(min=_ABSENT)
    edges = xp.where(candidates.scores > -math.inf, paths - xp.take(paths, candidates.parents), _ABSENT)
    depths = candidates.depths
    columns = [each[:, :, None] for each in (edges, depths / deepest, paths, paths / depths.clip(min=1))]
    scalars = xp.concat([columns[0], summaries[rows, sources], *columns[1:]], 2) * (depths > 0)[:, :, None]
    return CandidatePool(
        tokens=candidates.tokens.T.reshape(-1),
        parents=(candidates.parents * batch + rows).T.reshape(-1),
        depths=candidates.depths.T.reshape(-1),
        scalars=scalars.swapaxes(0, 1).reshape(-1, SCALARS),
        hidden=hidden.reshape(batch * sum(counts), hidden_size),
        proposers=(rows * sum(counts) + sources).T.reshape(-1),
    )


def gather_pool(beam: Beam, hidden_size: int, deepest: int) -> CandidatePool:
    """Without padding, for training."""
    candidates = beam.candidates()
    padded = padded_pool(beam, candidates, hidden_size, deepest)
    present = (candidates.scores > -np.inf).T.ravel()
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
    xp = beam.xp
    shape = (len(children.tokens), count, 1)
    logprobs = xp.broadcast_to(children.logprobs[:, :count], (*shape[:2], children.logprobs.shape[2])).clip(min=_FLOOR)
    probs = xp.exp(logprobs)
    entropy = -(probs * logprobs).sum(2) if children.entropy is None else children.entropy[:, :count]
    gap = logprobs[:, :, :1] - (logprobs[:, :, 1:2] if logprobs.shape[2] > 1 else _FLOOR)
    summary = xp.concat([xp.broadcast_to(entropy[:, :, None], shape), gap, probs.sum(axis=2, keepdims=True)], 2)
    hidden = 0 * gap if children.hidden is None else children.hidden
    return summary, xp.broadcast_to(hidden, (*shape[:2], hidden_size))


def scorer_shapes(embedding_size: int, hidden_size: int) -> dict[str, tuple[int, ...]]:
    """A drafter without hidden states has `hidden_size` 0. Layer norm biases are folded into the next layer."""
    shapes: dict[str, tuple[int, ...]] = {
        "token.weight": (PROJECTION, embedding_size),
        "depth.weight": (DEPTHS, DEPTH_WIDTH),
    }
    if hidden_size:
        shapes["hidden.weight"] = (PROJECTION, hidden_size)
    for name, tokens in (("edge", 2), ("other", 1)):
        inputs = (tokens + bool(hidden_size)) * PROJECTION + _UNPROJECTED_WIDTH
        shapes |= {f"{name}.norm.weight": (inputs,), f"{name}.inner.weight": (_INNER, inputs)}
        shapes |= {f"{name}.inner.bias": (_INNER,), f"{name}.out.weight": (1, _INNER), f"{name}.out.bias": (1,)}
    return shapes


@dataclass(frozen=True)
class Head:
    """Layer norm, linear, SiLU, linear."""

    norm: Vector
    inner: Matrix
    out: Matrix

    @classmethod
    def of(
        cls, name: str, tensors: Mapping[str, Any], vector: Callable[..., Vector], matrix: Callable[..., Matrix]
    ) -> "Head":
        inner, out = (
            matrix(tensors[f"{name}.{part}.weight"], tensors[f"{name}.{part}.bias"]) for part in ("inner", "out")
        )
        return cls(vector(tensors[f"{name}.norm.weight"]), inner, out)

    def __call__(self, ops: Ops, inputs: Value) -> list[Value]:
        [inner] = ops.linear(ops.norm(ops.center(inputs), self.norm, _EPS), [self.inner])
        return ops.linear(ops.elementwise("silu", inner), [self.out])


def head_inputs(
    pool: CandidatePool, tokens: Any, depths: Any, scalars: Any, hidden: Any
) -> tuple[list[Any], list[Any]]:
    """For every node, the input parts of the "edge" head, as a child, and of the "other" head, as a parent.

    `tokens`, `depths` and `scalars` have a row per node and `hidden` one per row of `pool.hidden`, all projected.
    """
    edges = [tokens, tokens[pool.parents], depths, scalars]
    others = [tokens, depths, 0 * scalars[:, :1], scalars[:, 1:]]
    if hidden is not None:
        own = 0 * pool.proposers  # the row that proposed each node's children; a root counts among its own
        own[pool.parents] = pool.proposers
        edges.append(hidden[pool.proposers])
        others.append(hidden[own])
    return edges, others


def drafter_logits(pool: CandidatePool, xp: ArrayOps = HOST) -> Array:
    """Each node's logit minus its parent's "other" logit, by the drafter's own probabilities.

    The heads learn a residual on this, so they start as good as the drafter. A few minutes of traces are too few to
    reach that from scratch.
    """
    logprobs = pool.scalars[:, 0]
    return logprobs - xp.log((1 - _sibling_sums(pool, xp, xp.exp(logprobs))).clip(min=_EPS))


def _sibling_sums(pool: CandidatePool, xp: ArrayOps, values: Array) -> Array:
    return xp.sum_by(pool.parents, values * (pool.depths > 0), len(values))[pool.parents]


class _Weights(NamedTuple):
    tokens: Array
    depths: Array
    hidden: Callable[[Array], Array] | None
    edge: Callable[[Array], Array]
    other: Callable[[Array], Array]


class Scorer:
    def __init__(self, tensors: Mapping[str, Floats], backend: Backend, embedding: Matrix) -> None:
        self._backend = backend
        self._tensors = tensors
        # One product projects the target's whole embedding table: [vocabulary, 32].
        projection = tensors["token.weight"]
        [tokens] = backend.compile(partial(_project, embedding), [projection.shape[1]])(backend.from_host(projection))
        self._tokens = np.ascontiguousarray(backend.to_host(tokens).T)
        self._weights = {HOST: self._place(HOST)}

    def log_reach(self, pool: CandidatePool, depth: int, xp: ArrayOps = HOST) -> Array:
        """The log-probability that each node is accepted, along with all its ancestors. `depth` is the deepest."""
        if xp not in self._weights:
            self._weights[xp] = self._place(xp)
        weights = self._weights[xp]
        hidden = weights.hidden and weights.hidden(pool.hidden)
        depths = weights.depths[pool.depths.clip(max=DEPTHS - 1)]
        edges, others = head_inputs(pool, weights.tokens[pool.tokens], depths, pool.scalars, hidden)
        learned = weights.edge(xp.concat(edges, 1))[:, 0] - weights.other(xp.concat(others, 1))[pool.parents, 0]
        learned = xp.where(learned == learned, learned, 0)  # false for a NaN
        logits = (drafter_logits(pool, xp) + learned).clip(-100, 60)
        own = (logits - xp.log(1 + _sibling_sums(pool, xp, xp.exp(logits)))).clip(max=0) * (pool.depths > 0)
        reach = own
        for _ in range(depth - 1):
            reach = own + reach[pool.parents]
        return reach

    def _place(self, xp: ArrayOps) -> _Weights:
        stored = {name: StoredTensor.of(tensor) for name, tensor in self._tensors.items()}
        compile = partial(xp.compile, self._backend)
        hidden = None
        if (weight := stored.get("hidden.weight")) is not None:
            hidden = compile(lambda backend: partial(_project, backend.matrix(weight)), weight.shape[1])
        edge, other = (
            compile(partial(_head, name, stored), len(self._tensors[f"{name}.norm.weight"]))
            for name in ("edge", "other")
        )
        return _Weights(xp.constant(self._tokens), xp.constant(self._tensors["depth.weight"]), hidden, edge, other)


def _project(matrix: Matrix, ops: Ops, x: Value) -> list[Value]:
    return ops.linear(x, [matrix])


def _head(name: str, tensors: Mapping[str, StoredTensor], backend: Backend) -> Head:
    return Head.of(name, tensors, backend.vector, backend.matrix)
