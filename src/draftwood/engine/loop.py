"""The one decoding loop. A step: schedule, build trees, one target pass, accept, commit."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, islice

import numpy as np

from draftwood.backends.base import Cache
from draftwood.core.acceptance import accept
from draftwood.core.arrays import Activations, Floats
from draftwood.core.costs import Costs
from draftwood.core.drafting import Drafter, DraftRequest, Method, Round
from draftwood.core.errors import DraftwoodError
from draftwood.core.live_costs import LiveCosts
from draftwood.core.pages import MAX_BATCH, slots_of
from draftwood.core.span import Segment, Span
from draftwood.core.tree import Tree
from draftwood.drafters.caching import CachingDrafter
from draftwood.drafters.lookup import RECYCLED, LookupDrafter
from draftwood.engine.drafter_watch import DrafterWatch
from draftwood.engine.prefixes import Prefixes
from draftwood.engine.request import Request
from draftwood.engine.scheduler import Plan, Scheduler
from draftwood.engine.verdicts import Verdicts, reach_verdicts
from draftwood.models.language_model import LanguageModel, PassOutput

STAGES = ("draft", "build", "verify", "commit")


@dataclass
class Step:
    """What one step did. The lists have one entry per decoding request."""

    plan: Plan
    round: Round | None = None
    trees: list[Tree] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # nodes walked, root first
    logits: list[Floats] = field(default_factory=list)  # the target's, one row per node, if `keep_logits`
    seconds: dict[str, float] = field(default_factory=dict)  # by stage

    def checked(self) -> "Step":
        """For callers to whom one request's failure is everyone's."""
        for request in self.plan.requests:
            if request.error:
                raise request.error
        return self


class Engine:
    def __init__(
        self,
        target: LanguageModel,
        cache: Cache,
        drafter: Drafter,
        method: Method,
        costs: Costs | None = None,
        max_batch: int = MAX_BATCH,
        follow_clock: bool = False,
    ) -> None:
        """With `follow_clock`, the time that passes really take corrects `costs`."""
        self.target, self.cache, self.drafter, self.method, self.costs = target, cache, drafter, method, costs
        self.scheduler = Scheduler(cache.pool, drafter, target.backend.prefill_rows, max_batch)
        self._live_costs = LiveCosts(costs) if costs and follow_clock else None
        self.interrupted: list[Request] = []  # those in the last step that raised
        self.keep_logits = False
        self._recycler = drafter if method.needs_drafter and isinstance(drafter, LookupDrafter) else None
        self._watch = DrafterWatch(drafter.name, target.name)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def reuse_prefixes(self, kept: int) -> None:
        """Keep this many finished sequences for later requests to start from. No other engine may share the caches."""
        if self.target.plain_only:
            return
        prefixes = self.scheduler.prefixes = Prefixes(self.cache.pool, self.drafter, kept)
        self.cache.pool.reclaim = prefixes.reclaim
        if isinstance(self.drafter, CachingDrafter):
            self.drafter.cache.pool.reclaim = prefixes.reclaim

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        request.finish_reason = request.finish_reason or "abort"
        self.scheduler.remove(request)

    def step(self, prefill_first: bool = False) -> Step:
        started, plan = time.perf_counter(), None
        try:
            plan = self.scheduler.plan(prefill_first)
            return self._run(Step(plan), started)
        except BaseException:
            self.interrupted = plan.requests if plan else list(islice(self.scheduler.waiting, 1))
            # Half of a round may have been applied. Those who still want their requests get a clean prefill.
            self.scheduler.restart_all()
            raise

    def isolate(self, error: Exception) -> list[Request]:
        """The last step raised. Its requests try again one at a time, and only one that fails alone gets the error."""
        queued = {*self.scheduler.running, *self.scheduler.waiting}
        for request in self.interrupted:
            lost = request not in queued and not request.finish_reason  # even releasing it failed
            if lost or len(self.interrupted) == 1:
                request.fail(error)
                self.scheduler.remove(request, sound=False)
        self.scheduler.isolate(self.interrupted)
        return self.interrupted

    def draft(self, tokens: Sequence[int], max_depth: int) -> Tree:
        """The tree for the last of `tokens`, outside any request."""
        state = self.drafter.open()
        try:
            if len(tokens) > 1:
                self.drafter.observe(state, tokens[:-1], self.features(tokens[:-1]))
            return self._checked_trees(Round(self.drafter, [DraftRequest(tokens, state, max_depth)], self.costs))[0]
        finally:
            self.drafter.close(state)

    def features(self, tokens: Sequence[int]) -> Activations | None:
        """What the drafter taps of the target, for text outside any request."""
        if not self.drafter.feature_layers:
            return None
        backend, pages = self.target.backend, list[int]()
        try:
            if not self.cache.pool.try_resize(pages, len(tokens)):
                raise DraftwoodError("The key/value cache is full. Finish or close the other requests first.")
            chunks = [
                Segment(pages, start, tokens[start : start + backend.prefill_rows])
                for start in range(0, len(tokens), backend.prefill_rows)
            ]
            return backend.stack(
                [self.target(Span([chunk]), self.cache, self.drafter.feature_layers).features for chunk in chunks]
            )
        finally:
            self.cache.pool.resize(pages, 0)

    def _run(self, step: Step, started: float) -> Step:
        self._build_trees(step)
        built = time.perf_counter()
        output, verdicts = self._verify(step)
        if not verdicts.finite:
            output, verdicts = self._verify_without_spoilt_trees(step, output, verdicts)
        verified = time.perf_counter()
        self._commit(step, output, verdicts)
        ended, drafting = time.perf_counter(), step.round.draft_clock if step.round else 0.0
        step.seconds = dict(
            zip(STAGES, (drafting, built - started - drafting, verified - built, ended - verified), strict=True)
        )
        self._record(step, ended - started)
        return step

    def _build_trees(self, step: Step) -> None:
        requests, pool = step.plan.decoding, self.cache.pool
        if not requests:
            return
        views = [request.for_drafting() for request in requests]
        step.round = Round(self.drafter, views, self.costs, sum(rows for _, rows in step.plan.prefilling))
        for request, built in zip(requests, self._checked_trees(step.round), strict=True):
            tree = built.pruned(
                pool.room(request.pages, request.cached + len(built)) - request.cached, request.max_depth
            )
            pool.resize(request.pages, request.cached + len(tree))
            step.trees.append(tree)

    def _checked_trees(self, round: Round) -> list[Tree]:
        """Methods and drafters can come from outside the package."""
        trees = self.method.build(round)
        builder = f"The method {type(self.method).__name__} with the drafter {self.drafter.name}"
        if len(trees) != len(round.requests):
            raise DraftwoodError(f"{builder} built {len(trees)} trees for {len(round.requests)} requests.")
        for request, tree in zip(round.requests, trees, strict=True):
            if fault := tree.fault(request.tokens[-1], self.target.config.vocab_size):
                raise DraftwoodError(f"{builder} built a bad tree: {fault}.")
        return trees

    def _verify(self, step: Step) -> tuple[PassOutput, Verdicts]:
        segments = [
            Segment(request.pages, request.cached, tree.tokens.tolist(), len(tree), tree.parents.tolist())
            for request, tree in zip(step.plan.decoding, step.trees, strict=True)
        ]
        trees = list(zip(step.plan.decoding, step.trees, strict=True))
        for request, rows in step.plan.prefilling:
            end = request.cached + rows
            last = end == len(request.tokens)
            segments.append(Segment(request.pages, request.cached, request.tokens[request.cached : end], int(last)))
            if last:
                trees.append((request, Tree.root_only(request.tokens[-1])))
        output = self.target(Span(segments), self.cache, self.drafter.feature_layers)
        best = RECYCLED if step.trees and self._recycler else 0
        return output, reach_verdicts(self.target.backend, self.cache, output.logits, trees, self.keep_logits, best)

    def _verify_without_spoilt_trees(
        self, step: Step, output: PassOutput, verdicts: Verdicts
    ) -> tuple[PassOutput, Verdicts]:
        """On PyTorch a mask does not hide a NaN, so a guess that overflows would fail a text that it is not in."""
        trees, ends = step.trees, accumulate(map(len, step.trees))
        step.trees = [
            tree if np.isfinite(verdicts.rows[end - len(tree) : end, 0]).all() else tree.pruned(1, 0)
            for tree, end in zip(trees, ends, strict=True)
        ]
        return (output, verdicts) if step.trees == trees else self._verify(step)

    def _commit(self, step: Step, output: PassOutput, verdicts: Verdicts) -> None:
        row = 0  # trees come first in the pass, and all of their rows have logits
        for request, tree in zip(step.plan.decoding, step.trees, strict=True):
            if self.keep_logits:
                step.logits.append(verdicts.rows[row : row + len(tree)])
            if self._recycler and verdicts.best:
                (tokens, logprobs), nodes = verdicts.best, slice(row, row + len(tree))
                self._recycler.recycle(request.tokens, tree, tokens[nodes], logprobs[nodes])
            step.paths.append(self._walk(request, tree, verdicts, row))
            if not verdicts.compacted and not request.error:
                self._move_cells(request, step.paths[-1])
            self._keep(request, step.paths[-1], output, row)
            row += len(tree)
        if step.paths:
            self.method.review(
                [each.tokens[-len(path) :] for each, path in zip(step.plan.decoding, step.paths, strict=True)]
            )
        last_rows = count(row)
        for request, rows in step.plan.prefilling:
            if request.cached + rows == len(request.tokens):
                verdicts.emit(request, next(last_rows))
            self._keep(request, range(rows), output, row)
            row += rows

    def _walk(self, request: Request, tree: Tree, verdicts: Verdicts, first_row: int) -> list[int]:
        return accept(tree, lambda node: verdicts.emit(request, first_row + node))

    def _keep(self, request: Request, rows: Sequence[int], output: PassOutput, first_row: int) -> None:
        """Commit these of the request's rows, whose cells are in their places, and tell the drafter."""
        if request.error:
            self.scheduler.remove(request, sound=False)
            return
        start = request.cached
        request.cached += len(rows)
        self.cache.pool.resize(request.pages, self.cache.pool.room(request.pages, len(request.tokens)))
        features = output.features
        if features is not None and rows[-1] < len(rows):  # a slice spares a device the upload of indices
            features = self.target.backend.stack([features[first_row : first_row + len(rows)]])
        elif features is not None:
            features = features[[first_row + row for row in rows]]
        self.drafter.observe(request.draft_state, request.tokens[start : request.cached], features)
        if request.finish_reason:
            self.scheduler.remove(request)

    def _move_cells(self, request: Request, rows: Sequence[int]) -> None:
        if moves := [(request.cached + row, request.cached + place) for place, row in enumerate(rows) if row != place]:
            self.cache.copy(*(slots_of(request.pages, cells) for cells in zip(*moves, strict=True)))

    def _record(self, step: Step, seconds: float) -> None:
        for request, tree, path in zip(step.plan.decoding, step.trees, step.paths, strict=True):
            request.stats.add_round(seconds, len(tree) - 1, len(path) - 1)
        for request, _ in step.plan.prefilling:
            request.stats.prefill_seconds += seconds
        if self._live_costs and step.round and not step.plan.prefilling:
            rows = sum(map(len, step.trees))
            self._live_costs.observe(rows, len(step.trees), step.round.context, step.seconds["verify"])
            if step.round.draft_rows:  # each step also costs the method's own time
                spent = step.seconds["draft"] + step.seconds["build"]
                self._live_costs.observe_drafting(step.round.drafted_seconds(), spent)
            self.costs = self._live_costs.current
        if step.round and step.round.draft_rows:
            after_roots = [each.tokens[-len(path)] for each, path in zip(step.plan.decoding, step.paths, strict=True)]
            self._watch.note(step.round, after_roots)
