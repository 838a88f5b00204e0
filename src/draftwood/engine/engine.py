"""The one decoding loop. A step: schedule, draft, verify in one forward pass, accept, commit."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, count

from draftwood.cache.prefixes import PrefixCache
from draftwood.core.acceptance import accept
from draftwood.core.arrays import Floats
from draftwood.core.batch import MAX_BATCH
from draftwood.core.drafting import Drafter, DraftRequest, Method, Round
from draftwood.core.errors import DraftwoodError
from draftwood.core.grammar_drafts import without_forbidden
from draftwood.core.tree import Tree
from draftwood.costs.live import LiveCosts
from draftwood.costs.table import Costs
from draftwood.engine.hit_rate import HitRateMonitor
from draftwood.engine.model_runner import ModelRunner, Prefilling, RunnerOutput
from draftwood.engine.request import Request
from draftwood.engine.scheduler import Scheduler, SchedulerOutput

STAGES = ("draft", "build", "verify", "commit")
_IDLE_SECONDS = 0.001  # while every request waits for its grammar's mask


@dataclass
class StepOutput:
    """What one step did. The lists have one entry per decoding request."""

    scheduled: SchedulerOutput
    round: Round | None = None
    trees: list[Tree] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # the accepted nodes, root first
    logits: list[Floats] = field(default_factory=list)  # the target's, one row per node, if `keep_logits`
    seconds: dict[str, float] = field(default_factory=dict)  # by stage

    def checked(self) -> "StepOutput":
        """Raises the error of any request that failed."""
        for request in self.scheduled.requests:
            if request.error:
                raise request.error
        return self


class Engine:
    def __init__(
        self,
        runner: ModelRunner,
        drafter: Drafter,
        method: Method,
        costs: Costs | None = None,
        max_batch: int = MAX_BATCH,
        live_costs: bool = False,
    ) -> None:
        """With `live_costs`, the time that passes really take corrects `costs`."""
        self.runner, self.drafter, self.method, self.costs = runner, drafter, method, costs
        self.target, self.cache = runner.model, runner.cache
        self.scheduler = Scheduler(self.cache, drafter, self.target.backend.prefill_rows, max_batch)
        self.interrupted: list[Request] = []  # those in the last step that raised
        self.keep_logits = False
        self._live_costs = LiveCosts(costs) if costs and live_costs else None
        self._hit_rate = HitRateMonitor(drafter, self.target.name)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def reuse_prefixes(self, kept: int) -> None:
        """Turn on prefix caching, and keep this many finished sequences for it."""
        if not self.target.plain_only:
            self.scheduler.prefixes = PrefixCache(self.drafter, kept)

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        request.finish_reason = request.finish_reason or "abort"
        self.scheduler.remove(request)

    def close(self) -> None:
        """Cancel every request, and release all that the drafter holds for them."""
        for request in [*self.scheduler.running, *self.scheduler.waiting]:
            self.cancel(request)
        if self.scheduler.prefixes:
            self.scheduler.prefixes.clear()

    def step(self, prefill_first: bool = False) -> StepOutput:
        started, step = time.perf_counter(), None
        try:
            step = StepOutput(self.scheduler.schedule(prefill_first))
            if step.scheduled.requests:
                return self._run(step, started)
            time.sleep(_IDLE_SECONDS)
            return step
        except BaseException:
            self.interrupted = step.scheduled.requests if step else self.scheduler.suspects()
            # The step may have been applied in part, so every request starts again from a clean prefill.
            self.scheduler.preempt_all()
            raise
        finally:
            if step and step.round:
                step.round.close()

    def isolate(self, error: Exception) -> list[Request]:
        """The last step raised. Its requests try again one at a time, and only one that fails alone gets the error."""
        queued = {*self.scheduler.running, *self.scheduler.waiting}
        for request in self.interrupted:
            lost = request not in queued and not request.finish_reason  # even releasing it failed
            if lost or len(self.interrupted) == 1:
                request.fail(error, in_engine=True)
                self.scheduler.remove(request, reusable=False)
        self.scheduler.isolate(self.interrupted)
        return self.interrupted

    def draft(self, tokens: Sequence[int], max_depth: int) -> Tree:
        """The tree for the last of `tokens`, outside any request."""
        state = self.drafter.open()
        round = Round(self.drafter, [DraftRequest(tokens, state, max_depth)], self.costs)
        try:
            if len(tokens) > 1:
                self.drafter.observe(state, tokens[:-1], self.runner.features(tokens[:-1], self.drafter.feature_layers))
            return self._checked_trees(round)[0]
        finally:
            round.close()
            self.drafter.close(state)

    def _run(self, step: StepOutput, started: float) -> StepOutput:
        self._build_trees(step)
        built = time.perf_counter()
        output = self._verify(step, step.scheduled.prefilling)
        verified = time.perf_counter()
        self._commit_prefills(step, output)
        if not output.sampled.finite() and self._drop_overflowing_trees(step, output):
            output = self._verify(step, [])
        self._commit_trees(step, output)
        ended, drafting = time.perf_counter(), step.round.draft_wall_seconds if step.round else 0.0
        step.seconds = dict(
            zip(STAGES, (drafting, built - started - drafting, verified - built, ended - verified), strict=True)
        )
        self._record(step, ended - started)
        return step

    def _build_trees(self, step: StepOutput) -> None:
        requests = step.scheduled.decoding
        if not requests:
            return
        views = [request.for_drafting() for request in requests]
        step.round = Round(self.drafter, views, self.costs, sum(rows for _, rows in step.scheduled.prefilling))
        for request, view, built in zip(requests, views, self._checked_trees(step.round), strict=True):
            built = without_forbidden(built, view.grammar) if view.grammar else built
            tree = built.pruned(request.sequence.room(request.cached + len(built)) - request.cached, request.max_depth)
            request.sequence.reserve(request.cached + len(tree))
            step.trees.append(tree)

    def _checked_trees(self, round: Round) -> list[Tree]:
        """Methods and drafters can come from outside the package."""
        try:
            trees = self.method.build(round)
        finally:
            self.drafter.end_drafting(round.requests)
        builder = f"The method {type(self.method).__name__} with the drafter {self.drafter.name}"
        if len(trees) != len(round.requests):
            raise DraftwoodError(f"{builder} built {len(trees)} trees for {len(round.requests)} requests.")
        for request, tree in zip(round.requests, trees, strict=True):
            if fault := tree.validation_error(request.tokens[-1], self.target.config.vocab_size):
                raise DraftwoodError(f"{builder} built a bad tree: {fault}.")
        return trees

    def _verify(self, step: StepOutput, prefilling: Prefilling) -> RunnerOutput:
        decoding = list(zip(step.scheduled.decoding, step.trees, strict=True))
        top_k = self.drafter.target_top_k if decoding and self.method.needs_drafter else 0
        return self.runner.run(decoding, prefilling, self.drafter.feature_layers, top_k, self.keep_logits)

    def _drop_overflowing_trees(self, step: StepOutput, output: RunnerOutput) -> bool:
        """On PyTorch a mask does not hide a NaN, so one draft token that overflows would fail its whole request."""
        trees, ends = step.trees, accumulate(map(len, step.trees))
        step.trees = [
            tree if output.sampled.finite(slice(end - len(tree), end)) else tree.pruned(1, 0)
            for tree, end in zip(trees, ends, strict=True)
        ]
        return step.trees != trees

    def _commit_trees(self, step: StepOutput, output: RunnerOutput) -> None:
        sampled, row, emitted = output.sampled, 0, []
        for request, tree in zip(step.scheduled.decoding, step.trees, strict=True):
            nodes = slice(row, row + len(tree))
            if self.keep_logits:
                step.logits.append(sampled.rows[nodes])
            if sampled.top:
                self.drafter.observe_target(request.tokens, tree, sampled.top[0][nodes], sampled.top[1][nodes])
            path = accept(tree, partial(request.emit, sampled, row))
            step.paths.append(path)
            emitted.append(request.tokens[-len(path) :])
            self._commit_rows(request, path, output, row)
            row += len(tree)
        if step.round:
            step.round.review(emitted)
            self.method.review(emitted)
            self._hit_rate.note(step.round, [tokens[0] for tokens in emitted])

    def _commit_prefills(self, step: StepOutput, output: RunnerOutput) -> None:
        row = sum(map(len, step.trees))
        logits_rows = count(row)
        for request, rows in step.scheduled.prefilling:
            if request in output.prompt_logits:
                request.score_prompt(self.target.backend.to_host(output.prompt_logits[request]))
            if request.cached + rows == len(request.tokens):
                request.finish_prefill(output.sampled, next(logits_rows))
            self._commit_rows(request, range(rows), output, row)
            row += rows

    def _commit_rows(self, request: Request, rows: Sequence[int], output: RunnerOutput, first_row: int) -> None:
        """Keep these of the request's rows in the KV cache, and show them to the drafter."""
        if request.error:
            self.scheduler.remove(request, reusable=False)
            return
        start, sequence, features = request.cached, request.sequence, output.features
        sequence.commit(rows, output.sampled.compacted)
        sequence.reserve(sequence.room(len(request.tokens)))
        if features is not None and rows[-1] < len(rows):  # a slice spares a device the upload of indices
            features = self.target.backend.stack([features[first_row : first_row + len(rows)]])
        elif features is not None:
            features = features[[first_row + row for row in rows]]
        self.drafter.observe(request.draft_state, request.tokens[start : request.cached], features)
        if request.finish_reason:
            self.scheduler.remove(request)

    def _record(self, step: StepOutput, seconds: float) -> None:
        for request, tree, path in zip(step.scheduled.decoding, step.trees, step.paths, strict=True):
            request.stats.add_round(seconds, len(tree) - 1, len(path) - 1)
        for request, _ in step.scheduled.prefilling:
            request.stats.prefill_seconds += seconds
        if self._live_costs and step.round and not step.scheduled.prefilling:
            rows = sum(map(len, step.trees))
            self._live_costs.observe(rows, len(step.trees), step.round.context, step.seconds["verify"])
            if step.round.draft_rows:  # each drafter step also costs the method's own time
                spent = step.seconds["draft"] + step.seconds["build"]
                self._live_costs.observe_drafting(step.round.drafted_seconds(), spent)
            self.costs = self._live_costs.current
