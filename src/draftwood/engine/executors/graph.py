"""The graph executor. One CUDA graph grows a plan's trees and another verifies them, with no host read in between."""

import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.base import Network
from draftwood.backends.cuda.runner import GraphRunner
from draftwood.backends.cuda.transfers import pack, pack_results, read_later, unpack
from draftwood.backends.cuda.tree_ops import CandidateTensors
from draftwood.backends.cuda.verify import DeviceSamplerOutput, verify
from draftwood.core.buckets import power_of_two
from draftwood.core.plan import Beam, Candidates, Confidences, Nodes, Plan
from draftwood.core.tree import Tree
from draftwood.drafters.base import Drafter, Round
from draftwood.engine.executors.graph_steps import Expand, FirstPass, steps_of
from draftwood.engine.executors.host import RoundExecutor, StepOutput, Verification
from draftwood.engine.model_runner import ModelRunner, RunnerOutput
from draftwood.engine.request import Request
from draftwood.methods.base import FixedPlan, Method

_OF_PLAN = "plan."  # starts the names of a plan's inputs, which thus never clash with the executor's


@dataclass(frozen=True)
class _DeviceTrees:
    """A plan's result, which the host has not read yet."""

    packed: Tensor  # flat, with the output of `TreeOps.select` first
    nodes: int  # the most in one tree, with its root
    batch_nodes: int  # the most in all trees together
    unpack: Callable[[np.ndarray], list[Tree]]  # takes `packed` once it has been read, and calls `Plan.finish`


class GraphExecutor(RoundExecutor):
    """What it cannot do in a graph, it leaves to the host: growing the trees, or only laying out their pass."""

    fixed_shapes = True

    def __init__(self, runner: ModelRunner, drafter: Drafter) -> None:
        super().__init__(runner, drafter)
        self._steps = steps_of(drafter)
        self._graphs = self._steps.graphs
        self._key = object()  # of its graphs, which point to tensors that it owns
        weakref.finalize(self, self._graphs.forget, self._key)
        self._unpackers: dict[Hashable, tuple[int, Callable[..., Any]]] = {}  # by graph, with `nodes`

    def draft(self, round: Round, method: Method) -> list[Tree]:
        return self._read(round, method, self._grow(round, method))

    def _prepare(self, step: StepOutput, method: Method) -> Callable[[], Verification]:
        if not (round := step.round):
            return super()._prepare(step, method)
        trees = self._grow(round, method)
        requests = step.scheduled.decoding
        network = self.runner.network(self.drafter.feature_layers, self._steps.backend)
        if (
            isinstance(trees, _DeviceTrees)
            and network
            and self._fits_unread(trees, len(requests))
            and not (step.scheduled.prefilling or self.keep_logits or any(step.grammars))
            and all(request.sampler.allowed() is None for request in requests)  # only the host knows a forced token
        ):
            if all(request.sequence.reserve(request.cached + trees.nodes) for request in requests):
                return partial(self._verify_unread, requests, trees, network)
            for request in requests:
                request.sequence.reserve(len(request.tokens))
        return self._prepare_trees(step, method, self._read(round, method, trees))

    def _fits_unread(self, trees: _DeviceTrees, batch: int) -> bool:
        """A larger pass is sized by the real trees. Recurrent layers need a record for every possible node."""
        rows = batch * trees.nodes if self.runner.cache.states else trees.batch_nodes
        return rows <= self._steps.backend.row_buckets[-1]

    def _read(self, round: Round, method: Method, trees: list[Tree] | _DeviceTrees) -> list[Tree]:
        if isinstance(trees, _DeviceTrees):
            return self._checked(round, method, trees.unpack(read_later(trees.packed)()))
        return trees

    def _grow(self, round: Round, method: Method) -> list[Tree] | _DeviceTrees:
        if method._overrides("build"):
            return super().draft(round, method)
        plan = method.plan(round)
        started = time.perf_counter()
        if (
            plan
            and plan.level_widths
            and not round.delegate
            and any(request.max_depth > 0 for request in round.requests)
        ):
            plan = replace(plan, level_widths=plan.level_widths[: self.drafter.block_depth])
            first = self._steps.first_pass(round, plan)
            try:
                trees = first and self._grow_in_graph(round, plan, first)
            finally:
                self.drafter.end_drafting(round.requests)
            round.draft_wall_seconds += time.perf_counter() - started
            if trees:
                return trees
        return super().draft(round, FixedPlan(plan))

    def _grow_in_graph(self, round: Round, plan: Plan, first: FirstPass) -> _DeviceTrees:
        """Inputs with rows for each request are padded to a batch size that is a power of two."""
        graphs = self._graphs
        batch = power_of_two(round.batch)
        own = {
            "roots": np.array([each.tokens[-1] for each in round.requests]),
            "max_depths": np.array([each.max_depth for each in round.requests]),
        }
        by_request = {**_prefixed(plan.by_request), **first.by_request, **own}
        arrays = {name: _padded(each, batch) for name, each in by_request.items()}
        arrays["root_scores"] = np.where(arrays["max_depths"] > 0, 0, -np.inf)
        numbers, layout = pack({**_prefixed(plan.inputs), **arrays}, graphs.device)
        # The key must not keep this round's requests alive, nor change with the lookahead, which no graph uses.
        query = replace(plan.query, lookahead_threshold=np.inf, recycled=None)
        shape = replace(plan, query=query, inputs={}, by_request={}, finish=Plan.finish)
        key = self._key, shape, layout, first.cache and first.cache.key

        def region(numbers: Tensor, logits: Tensor, hidden: Tensor) -> list[Tensor]:
            inputs = unpack(numbers, layout)
            beam = _DeviceBeam(graphs, plan, inputs, self._steps.expander(plan, inputs, logits, hidden))
            candidates, sizes, record = beam.run()
            nodes = min(plan.budget + 1, candidates.tokens.shape[1])
            trees = graphs.tree_ops.select(candidates, sizes, nodes)
            packed, unpacker = pack_results([trees, beam.levels[0].tokens[:, 0], record])
            self._unpackers[key] = nodes, unpacker
            return [packed]

        tensors = [(each, len(each) // round.batch * batch) for each in (first.logits, first.hidden)]
        [packed] = graphs.run(key, region, [(numbers, len(numbers)), *tensors])
        expanded = plan.frontier_sizes(plan.query.top_k)
        if self.drafter.block_depth and not plan.query.corrected:  # the block's one pass has done all the work
            expanded = expanded[:1]
        round.draft_rows += [round.batch * size for size in expanded]
        nodes, unpacker = self._unpackers[key]
        batch_nodes = round.batch + min(round.batch * (nodes - 1), plan.batch_budget or round.batch * plan.budget)
        return _DeviceTrees(packed.clone(), nodes, batch_nodes, partial(_unpack_trees, round, plan, unpacker))

    def _verify_unread(self, requests: list[Request], trees: _DeviceTrees, network: Network) -> Verification:
        """The round's one read from the device brings the trees and the sampled tokens together."""
        metadata = [request.sampling_metadata(Tree.root_only(0)) for request in requests]  # the tree is not read
        vocabulary = self.runner.model.config.vocab_size
        states = [request.sequence.state for request in requests]
        unread = trees.packed, trees.nodes, trees.batch_nodes
        sampled, features = verify(self._graphs, self.runner.cache, network, *unread, metadata, vocabulary, states)
        read = read_later(torch.cat([sampled.flatten(), trees.packed]))
        shape = sampled.shape

        @cache
        def results() -> tuple[np.ndarray, list[Tree]]:
            rows, grown = np.split(read(), [shape.numel()])
            unpacked = trees.unpack(grown)
            return rows.reshape(shape)[: sum(map(len, unpacked))], unpacked

        output = RunnerOutput(DeviceSamplerOutput(lambda: results()[0], 0), features)
        return Verification(output, trees.batch_nodes, lambda: results()[1])


def _prefixed(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {_OF_PLAN + name: each for name, each in arrays.items()}


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def _unpack_trees(round: Round, plan: Plan, unpacker: Callable[..., Any], packed: np.ndarray) -> list[Tree]:
    rows, round.first_draft_tokens, record = unpacker(packed, round.batch)
    trees = []
    for row in rows:
        fields = row[:-1].reshape(len(Candidates._fields), -1)[:, : int(row[-1])]
        trees.append(Tree(*fields[:3].astype(np.int64), *fields[3:].astype(np.float64)))
    plan.finish(trees, record)
    return trees


class _DeviceBeam(Beam):
    def __init__(self, graphs: GraphRunner, plan: Plan, inputs: Mapping[str, Tensor], expand: Expand) -> None:
        super().__init__(plan, graphs.xp, {name: inputs[_OF_PLAN + name] for name in (*plan.inputs, *plan.by_request)})
        self._ops = graphs.tree_ops
        self._expand = expand
        top_k = plan.query.top_k
        levels = zip(plan.level_widths, plan.frontier_sizes(top_k), strict=True)
        count = 1 + sum(min(width, parents * top_k) for width, parents in levels)
        self._nodes = CandidateTensors(inputs["roots"], inputs["root_scores"], inputs["max_depths"], count)
        self._newest = slice(0, 1)  # the newest level's columns

    def deepen(self, keep: int) -> bool:
        nodes = self._nodes
        first, end = self._newest.start, self._newest.stop
        expanded = slice(first, min(end, first + (self.plan.frontier_width or end)))
        frontier = nodes.expandable[:, expanded]
        children = self._expand(len(self.levels), nodes.tokens[:, expanded], nodes.level_parents[:, expanded])
        tokens, logprobs = (
            self.xp.broadcast_to(each, (*frontier.shape, each.shape[2]))
            for each in (children.tokens, children.logprobs)
        )
        children = replace(children, tokens=tokens, logprobs=logprobs)
        steps = logprobs  # what each child adds to its parent's score
        if self.plan.calibrated:
            steps, confidence = self._ops.calibrate(self, children, frontier)
            self.confidences.append(Confidences(tokens, confidence, frontier))
        level = self._newest = slice(end, end + min(keep, steps[0].numel()))
        self._ops.rank(nodes, children, steps, first, level, len(self.levels) + 1)
        fields = nodes.tokens, nodes.level_parents, nodes.scores, nodes.logprobs
        self.levels.append(Nodes(*(each[:, level] for each in fields)))
        self.proposals.append(children)
        self.frontiers.append(frontier)
        self.scores = nodes.scores[:, 1 : level.stop]
        return True

    def narrow(self, widths: Tensor) -> None:
        scores = self._nodes.expandable[:, self._newest]
        scores.masked_fill_(self.xp.arange(scores.shape[1]) >= widths[:, None], -torch.inf)

    def candidates(self) -> Candidates:
        return Candidates(*(getattr(self._nodes, name)[:, : self._newest.stop] for name in Candidates._fields))
