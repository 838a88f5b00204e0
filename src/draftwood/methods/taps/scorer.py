"""TAPS's scorer: for each parent, a softmax over its pooled children and an "other" that stands for the rest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from draftwood.backends.base import Backend, Matrix, Ops, Value, Vector
from draftwood.core.array_ops import HOST, ArrayOps
from draftwood.core.arrays import Array, Floats
from draftwood.methods.taps.candidates import SCALARS, CandidatePool
from draftwood.weights.formats import StoredTensor

PROJECTION, DEPTHS, DEPTH_WIDTH, _INNER = 32, 32, 8, 64
_EPS = 1e-5
_UNPROJECTED_WIDTH = DEPTH_WIDTH + SCALARS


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
        cls,
        name: str,
        tensors: Mapping[str, Any],
        vector: Callable[..., Vector],
        matrix: Callable[..., Matrix],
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
        self._backend, self._tensors = backend, tensors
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
        compile, hidden = partial(xp.compile, self._backend), None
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
