"""The training data of TAPS's scorer: candidate pools, labelled with the target's probability of each edge.

A verified node labels all of its pooled children, verified or not, so a small tree labels much of a pool.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from draftwood.core.arrays import Floats
from draftwood.core.params import SamplingParams
from draftwood.core.sampling import GREEDY_BELOW
from draftwood.core.tree import Tree
from draftwood.drafters.base import Round
from draftwood.loading.loaded import LoadedModel
from draftwood.methods.base import Method
from draftwood.methods.growth import Growth, best_trees
from draftwood.methods.taps import Taps
from draftwood.methods.taps.scorer import CandidatePool, gather_pool
from draftwood.processing.input import InputProcessor


@dataclass(frozen=True)
class Trace:
    pool: CandidatePool
    probs: Floats  # the target's probability of each node, given its parent; 1 for a root


class _Tracer(Method):
    """Drafts TAPS's pool, and verifies its `nodes` best by the drafter's own scores."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._taps = Taps()

    def build(self, round: Round) -> list[Tree]:
        plan = self._taps.pool_plan(round)
        beam = Growth(round, plan.query, len(plan.level_widths), plan=plan)
        trees = best_trees(beam.run().candidates, self._nodes)
        if beam.levels:
            self.pool = gather_pool(beam, round.drafter.hidden_size, round.depth())
        return trees


def collect_traces(
    loaded: LoadedModel,
    prompts: Iterable[Sequence[int]],
    nodes: int,
    max_tokens: int,
    temperature: float,
    deadline: float,
    tick: Callable[[], None],
) -> list[Trace]:
    """Answer prompts greedily until `deadline`. `temperature` is that of the labels."""
    loaded.require_trees()
    tracer = _Tracer(nodes)
    traces = list[Trace]()
    engine = loaded.engine(tracer)
    engine.executor.keep_logits = True
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    for prompt in prompts:
        request = InputProcessor(loaded).generation(prompt, params).request
        engine.add(request)
        while engine.busy:
            if time.monotonic() > deadline:
                engine.cancel(request)
                return traces
            step = engine.step().checked()
            if step.trees and len(step.trees[0]) > 1:
                traces.append(label(tracer.pool, step.trees[0], step.logits[0], temperature))
            tick()
    return traces


def label(pool: CandidatePool, tree: Tree, logits: Floats, temperature: float) -> Trace:
    """The part of one request's pool whose parents are in `tree`."""
    edges = {
        edge: node for node, edge in enumerate(zip(pool.parents.tolist(), pool.tokens.tolist(), strict=True)) if node
    }
    in_pool = [0]
    for parent, token in zip(tree.parents[1:].tolist(), tree.tokens[1:].tolist(), strict=True):
        in_pool.append(edges[in_pool[parent], token])
    rows = np.full(len(pool.tokens), -1)
    rows[in_pool] = np.arange(len(tree))
    kept = rows[pool.parents] >= 0
    weights = np.exp((logits - logits.max(axis=1, keepdims=True)) / max(temperature, GREEDY_BELOW))
    probs = (weights / weights.sum(axis=1, keepdims=True))[rows[pool.parents[kept]], pool.tokens[kept]]
    probs[0] = 1
    used, proposers = np.unique(pool.proposers[kept], return_inverse=True)
    parents = (kept.cumsum() - 1)[pool.parents[kept]]
    return Trace(
        CandidatePool(pool.tokens[kept], parents, pool.depths[kept], pool.scalars[kept], pool.hidden[used], proposers),
        probs,
    )


def merge(traces: Sequence[Trace]) -> Trace:
    """One trace with a root for each of these, and its nodes in order of depth."""
    pools = [trace.pool for trace in traces]
    sizes = [len(pool.tokens) for pool in pools]
    order = np.concatenate([pool.depths for pool in pools]).argsort(kind="stable")

    def joined(name: str) -> np.ndarray:
        return np.concatenate([getattr(pool, name) for pool in pools])[order]

    first_nodes = np.cumsum([0, *sizes[:-1]]).repeat(sizes)[order]
    first_rows = np.cumsum([0, *(len(pool.hidden) for pool in pools[:-1])]).repeat(sizes)[order]
    parents = order.argsort()[joined("parents") + first_nodes]
    hidden = np.concatenate([pool.hidden for pool in pools])
    pool = CandidatePool(
        joined("tokens"), parents, joined("depths"), joined("scalars"), hidden, joined("proposers") + first_rows
    )
    return Trace(pool, np.concatenate([trace.probs for trace in traces])[order])
