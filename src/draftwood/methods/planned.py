"""Methods that state a plan, and the host's execution of one."""

import time
from abc import abstractmethod
from collections import defaultdict, deque
from statistics import median_high

import numpy as np

from draftwood.core.array_ops import HOST
from draftwood.core.arrays import Array, Bools, Floats
from draftwood.core.buckets import row_bucket
from draftwood.core.calibrated_scores import calibrated_scores
from draftwood.core.drafting import Children, Method, Round
from draftwood.core.plan import Beam, DeviceTrees, Plan, Pool
from draftwood.core.tree import Tree
from draftwood.methods.growth import Growth, best_trees

_RECENT_ROUNDS = 10
_FIRST_DRAFT_TOKENS = 63  # the limit until a round has been observed


class PlannedMethod(Method):
    @abstractmethod
    def plan(self, round: Round) -> Plan | None:
        """None if nothing is to be drafted."""

    def build(self, round: Round) -> list[Tree]:
        trees = self._execute(round)
        return trees.read() if isinstance(trees, DeviceTrees) else trees

    def _execute(self, round: Round) -> list[Tree] | DeviceTrees:
        if (plan := self.plan(round)) is None:
            return round.root_only()
        if plan.keeps and any(request.max_depth > 0 for request in round.requests):
            started = time.perf_counter()
            grown = round.drafter.grow_on_device(round, plan)
            round.draft_wall_seconds += time.perf_counter() - started
            if grown:
                return grown
        beam = HostBeam(round, plan)
        pool, sizes = beam.run()
        trees = best_trees(pool, plan.budget if sizes is None else sizes)
        plan.finish(trees, beam.notes)
        return trees


def build_without_reading(method: Method, round: Round) -> list[Tree] | DeviceTrees:
    """`method.build`, except that trees which a device grows stay there."""
    if isinstance(method, PlannedMethod) and type(method).build is PlannedMethod.build:
        return method._execute(round)
    return method.build(round)


class HostBeam(Beam):
    def __init__(self, round: Round, plan: Plan) -> None:
        super().__init__(plan, HOST, {**plan.inputs, **plan.by_request})
        growth = self._growth = Growth(round, plan.query, len(plan.keeps))
        self.levels, self.proposals = growth.levels, growth.proposals

    def deepen(self, keep: int) -> bool:
        growth, plan, frontier = self._growth, self.plan, self._growth.frontier_scores
        more = growth.deepen(keep, self._calibrated if plan.calibrated else None)
        if len(self.frontiers) < len(self.levels):
            self.frontiers.append(frontier)
        if more and plan.width and plan.width < keep:
            growth.narrow(plan.width)
        if more and plan.best_first:
            growth.narrow_to_best(plan.budget)
        return more

    def narrow(self, widths: Array) -> None:
        self._growth.narrow(widths)

    def pool(self) -> Pool:
        return self._growth.pool()

    @property
    def scores(self) -> Array:
        return self._growth.scores

    def _calibrated(self, children: Children, live: Bools) -> Floats:
        expanded = children.expanded(live)
        scores, confidence = calibrated_scores(self, children, expanded)
        self.notes["confidence"].append(confidence)
        self.notes["expanded"].append(np.where(expanded, 0, -np.inf))
        return np.asarray(scores)


def filled_bucket(round: Round, draft_tokens: int) -> int:
    """The most draft tokens that fit in the padded pass that these would need."""
    others = round.batch + round.other_rows
    return row_bucket(others + draft_tokens) - others


class RecentSizes:
    """With fixed shapes, a pass's rows are set before its trees exist. They follow what recent rounds wanted."""

    def __init__(self) -> None:
        self._wanted = defaultdict[int, deque[int]](lambda: deque(maxlen=_RECENT_ROUNDS))  # by batch size

    def limit(self, round: Round, most: int) -> int:
        """How many draft tokens the whole batch may have this round. It is never more than `most`."""
        if not round.table.fixed_shapes:
            return most
        nearest = min(self._wanted, key=lambda batch: abs(batch - round.batch), default=None)
        wanted = _FIRST_DRAFT_TOKENS if nearest is None else median_high(self._wanted[nearest])
        return min(most, filled_bucket(round, max(round.batch, wanted)))

    def note(self, round: Round, wanted: int) -> None:
        round.reviewers.append(lambda emitted: self._wanted[len(emitted)].append(wanted))
