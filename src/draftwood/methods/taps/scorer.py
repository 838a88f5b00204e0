"""TAPS's scorer: for each parent, a softmax over its pooled children and an "other" that stands for the rest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from draftwood.backends.base import Backend, Matrix, Ops, Value, Vector
from draftwood.core.arrays import Activations, Floats, Ints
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
) -> tuple[list[Any], list[Any], Ints]:
    """The input parts of the "edge" head (per draft token) and of the "other" head (per parent), and the parents.

    `tokens`, `depths` and `scalars` have a row per node and `hidden` one per row of `pool.hidden`, all projected.
    They are NumPy's arrays when drafting and PyTorch's when training.
    """
    drafts = slice(pool.roots, None)
    parents, first_children = np.unique(pool.parents[drafts], return_index=True)
    own_scalars = scalars[parents]
    own_scalars[:, 0] = 0
    edges = [tokens[drafts], tokens[pool.parents[drafts]], depths[drafts], scalars[drafts]]
    others = [tokens[parents], depths[parents], own_scalars]
    if hidden is not None:
        edges.append(hidden[pool.proposers[drafts]])
        others.append(hidden[pool.proposers[drafts][first_children]])
    return edges, others, parents


def drafter_logits(pool: CandidatePool) -> Floats:
    """Each draft token's logit minus its parent's "other" logit, by the drafter's own probabilities.

    The heads learn a residual on this, so they start as good as the drafter. A few minutes of traces are too few to
    reach that from scratch.
    """
    logprobs, above = pool.scalars[pool.roots :, 0], pool.parents[pool.roots :]
    logits: Floats = logprobs - np.log(np.maximum(1 - np.bincount(above, np.exp(logprobs)), _EPS))[above]
    return logits


class Scorer:
    def __init__(self, tensors: Mapping[str, Floats], backend: Backend, embedding: Matrix) -> None:
        self._backend, self._depths = backend, tensors["depth.weight"]
        # One product projects the target's whole embedding table: [vocabulary, 32].
        projection = tensors["token.weight"]
        self._tokens = np.ascontiguousarray(self._linear(embedding, projection.shape[1])(projection).T)
        backend = self._backend = backend.for_host_work()
        stored = {name: StoredTensor.of(tensor) for name, tensor in tensors.items()}
        self._hidden = None
        if (weight := stored.get("hidden.weight")) is not None:
            self._hidden = self._linear(backend.matrix(weight), weight.shape[1])
        self._edge, self._other = (
            self._on_host(Head.of(name, stored, backend.vector, backend.matrix), len(tensors[f"{name}.norm.weight"]))
            for name in ("edge", "other")
        )

    def log_reach(self, pool: CandidatePool) -> Floats:
        """The log-probability that each node is accepted, along with all its ancestors."""
        reach = np.zeros(len(pool.tokens))
        if len(reach) == pool.roots:
            return reach
        hidden = None if self._hidden is None else self._hidden(pool.hidden)
        depths = self._depths[np.minimum(pool.depths, DEPTHS - 1)]
        edges, others, parents = head_inputs(pool, self._tokens[pool.tokens], depths, pool.scalars, hidden)
        above, baseline = pool.parents[pool.roots :], np.zeros(len(reach))
        baseline[parents] = self._other(np.concatenate(others, axis=1))[:, 0]
        learned = np.nan_to_num(self._edge(np.concatenate(edges, axis=1))[:, 0] - baseline[above])
        logits = (drafter_logits(pool) + learned).clip(-100, 100)
        reach[pool.roots :] = np.minimum(0, logits - np.log1p(np.bincount(above, np.exp(logits)))[above])
        for level in pool.levels[1:]:
            reach[level] += reach[pool.parents[level]]
        return reach

    def _linear(self, matrix: Matrix, width: int) -> Callable[[Floats], Floats]:
        return self._on_host(lambda ops, x: ops.linear(x, [matrix]), width)

    def _on_host(self, network: Callable[[Ops, Value], list[Activations]], width: int) -> Callable[[Floats], Floats]:
        backend, program = self._backend, self._backend.compile(network, [width])
        return lambda rows: backend.to_host(program(backend.from_host(rows))[0])
