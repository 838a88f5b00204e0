"""A device's execution of a plan, as one CUDA graph. The drafter expands the nodes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.base import Backend
from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.cuda.graphs import Padded
from draftwood.backends.cuda.packing import Layout, pack, pack_results, padded, unpack, unpack_results
from draftwood.backends.cuda.tree_ops import PoolTensors
from draftwood.core.buckets import power_of_two
from draftwood.core.drafting import Children, Round
from draftwood.core.plan import Beam, DeviceTrees, Nodes, Notes, Plan, Pool
from draftwood.core.tree import Tree

# Takes a depth, and its nodes' tokens and parents as [requests, nodes]. It is called for each depth in turn, from 0.
# In the `Children` that it gives, the arrays are tensors, and a node axis of length 1 stands for every node.
Expand = Callable[[int, Tensor, Tensor], Children]


class DeviceBeam(Beam):
    def __init__(self, backend: CudaGraphBackend, plan: Plan, inputs: Mapping[str, Tensor], expand: Expand) -> None:
        super().__init__(plan, backend.xp, inputs)
        self._ops, self._expand, roots = backend.tree_ops, expand, inputs["roots"]
        frontiers = zip(plan.keeps, plan.frontiers(plan.query.top_k), strict=True)
        shape = len(roots), 1 + sum(min(keep, nodes * plan.query.top_k) for keep, nodes in frontiers)
        ints, floats = roots.new_zeros(4, *shape), roots.new_zeros(3, *shape, dtype=torch.float32)
        ints[0, :, 0], floats[2, :, 0] = roots, inputs["root_scores"]
        self._pool, self._newest = PoolTensors(ints, floats, inputs["max_depths"]), slice(0, 1)

    def deepen(self, keep: int) -> bool:
        (ints, floats, _), first, end = self._pool, self._newest.start, self._newest.stop
        nodes = slice(first, min(end, first + (self.plan.width or end)))
        children, frontier = self._expand(len(self.levels), ints[0, :, nodes], ints[3, :, nodes]), floats[2, :, nodes]
        tokens, logprobs = (
            self.xp.broadcast_to(each, (*frontier.shape, each.shape[2]))
            for each in (children.tokens, children.logprobs)
        )
        children, steps = replace(children, tokens=tokens, logprobs=logprobs), logprobs
        if self.plan.calibrated:
            steps, confidence = self._ops.calibrate(self, children, frontier)
            self.notes["confidence"].append(confidence)
            self.notes["expanded"].append(frontier)
        level = self._newest = slice(end, end + min(keep, steps[0].numel()))
        self._ops.rank(self._pool, children, steps, first, level, len(self.levels) + 1)
        self.levels.append(Nodes(ints[0, :, level], ints[3, :, level], floats[0, :, level], floats[1, :, level]))
        self.proposals.append(children)
        self.frontiers.append(frontier)
        return True

    def narrow(self, widths: Tensor) -> None:
        scores = self._pool.floats[2, :, self._newest]
        scores.masked_fill_(self.xp.arange(scores.shape[1]) >= widths[:, None], -torch.inf)

    def pool(self) -> Pool:
        return Pool(*self._pool.ints[:3, :, : self._newest.stop], *self._pool.floats[:2, :, : self._newest.stop])

    @property
    def scores(self) -> Tensor:
        return self._pool.floats[0, :, 1 : self._newest.stop]


class DeviceExecutor:
    def __init__(self, backend: Backend) -> None:
        """`backend` must capture graphs."""
        self.backend = cast(CudaGraphBackend, backend)
        self._layouts: dict[Hashable, Layout] = {}  # of each graph's output

    def run(
        self,
        owner: Hashable,
        round: Round,
        plan: Plan,
        start: Callable[..., Expand],
        tensors: Sequence[Tensor],
        by_request: Mapping[str, np.ndarray],
    ) -> DeviceTrees:
        """`start` makes an `Expand` from a mapping that includes `by_request`, and from the `tensors`.

        All of those have rows for each request in turn, and are padded to a batch size that is a power of two.
        """
        backend, batch = self.backend, power_of_two(round.batch)
        max_depths = np.array([each.max_depth for each in round.requests])
        own = {"roots": np.array([each.tokens[-1] for each in round.requests]), "max_depths": max_depths}
        arrays = {name: padded(each, batch) for name, each in {**plan.by_request, **by_request, **own}.items()}
        arrays["root_scores"] = np.where(arrays["max_depths"] > 0, 0, -np.inf)
        numbers, input_layout = pack({**plan.inputs, **arrays})
        # The key must not keep this round's requests alive, nor change with the lookahead, which no graph uses.
        query = replace(plan.query, lookahead_threshold=np.inf)
        key = owner, replace(plan, query=query, inputs={}, by_request={}, finish=Plan.finish), input_layout

        def region(numbers: Tensor, *rest: Tensor) -> list[Tensor]:
            inputs = unpack(numbers, input_layout)
            beam = DeviceBeam(backend, plan, inputs, start(inputs, *rest))
            pool, sizes = beam.run()
            trees = backend.tree_ops.select(pool, sizes, min(plan.budget + 1, pool.tokens.shape[1]))
            notes = {f"{name} {i}": each for name, kept in beam.notes.items() for i, each in enumerate(kept)}
            packed, self._layouts[key] = pack_results({"trees": trees, "first": beam.levels[0].tokens[:, 0], **notes})
            return [packed]

        inputs: list[Padded] = [(each, len(each) // round.batch * batch) for each in tensors]
        [packed] = backend.run(key, region, [backend.upload(numbers), *inputs])
        expanded = plan.frontiers(plan.query.top_k)
        if round.drafter.block_depth and not plan.query.corrected:  # the block's one pass has done all the work
            expanded = expanded[:1]
        round.draft_rows += [round.batch * size for size in expanded]
        layout = self._layouts[key]
        _, trees_shape, _ = layout[0]
        nodes = trees_shape[1] // len(Pool._fields)
        batch_nodes = round.batch + min(round.batch * (nodes - 1), plan.batch_budget or round.batch * plan.budget)
        return DeviceTrees(backend, packed.clone(), nodes, batch_nodes, partial(_trees, round, plan, layout))


def _trees(round: Round, plan: Plan, layout: Layout, packed: np.ndarray) -> list[Tree]:
    results = {name: each[: round.batch] for name, each in unpack_results(packed, layout).items()}
    rows, round.first_draft_tokens, trees = results.pop("trees"), results.pop("first"), []
    notes: Notes = defaultdict(list)
    for name in sorted(results, key=lambda name: int(name.split()[1])):
        notes[name.split()[0]].append(results[name])
    for row in rows:
        fields: Any = row[:-1].reshape(len(Pool._fields), -1)[:, : int(row[-1])]
        trees.append(Tree(*fields[:3].astype(np.int64), *fields[3:].astype(np.float64)))
    plan.finish(trees, notes)
    return trees
