"""The one decoding loop. A step: schedule, launch the round on the executor, wait for it, accept and commit.

On a GPU, the next step can be launched before the text of this one is detokenized, checked for stop strings and sent.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count

from draftwood.core.batch import MAX_BATCH
from draftwood.core.tree import Tree, accept
from draftwood.costs.live import LiveCosts
from draftwood.costs.table import Costs
from draftwood.drafters.base import Drafter, DraftRequest, Round
from draftwood.engine.executors import executor_for
from draftwood.engine.executors.host import LaunchedStep, StepOutput
from draftwood.engine.hit_rate import HitRateMonitor
from draftwood.engine.model_runner import ModelRunner, RunnerOutput
from draftwood.engine.prefixes import PrefixCache
from draftwood.engine.request import Request
from draftwood.engine.scheduler import Scheduler, SchedulerOutput
from draftwood.methods.base import Method

_IDLE_SECONDS = 0.001  # while every request waits for its grammar's mask


@dataclass
class _FailedLaunch:
    """The error from launching the next step early. It is raised when that step is due."""

    error: Exception
    preempted: list[Request]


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
        self.executor = executor_for(runner, drafter)
        self.drafter = drafter
        self.method = method
        self.costs = costs
        self.target, self.cache = runner.model, runner.cache
        self.scheduler = Scheduler(self.cache, drafter, self.target.backend.prefill_rows, max_batch)
        self.interrupted: list[Request] = []  # those in the last step that raised
        self._live_costs = LiveCosts(costs) if costs and live_costs else None
        self._hit_rate = HitRateMonitor(drafter, self.target.name)
        self._next_step: LaunchedStep | _FailedLaunch | None = None  # if it was launched early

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
        self._next_step = None
        for request in [*self.scheduler.running, *self.scheduler.waiting]:
            self.cancel(request)
        if self.scheduler.prefixes:
            self.scheduler.prefixes.clear()

    def step(self, prefill_first: bool = False, overlap: bool = False) -> StepOutput:
        """With `overlap`, a device may already be running the next step when this returns.

        Requests may still leave in between. Nothing else should use the device, or the steps' timings will be wrong.
        """
        early = self._next_step
        self._next_step = None
        # If one of its requests has left, that one may have been the cause, so the others try again.
        if isinstance(early, _FailedLaunch) and all(request in self.scheduler.waiting for request in early.preempted):
            raise early.error
        launched = early if isinstance(early, LaunchedStep) else self._launch(prefill_first)
        if launched is None:
            time.sleep(_IDLE_SECONDS)
            return StepOutput(SchedulerOutput([], []))
        overlap = overlap and self.executor.overlaps(self.method)
        step = launched.step
        try:
            with self._restarting_on_error(step):
                self._finish(launched, overlap)
            if overlap and self.scheduler.running:
                try:
                    self._next_step = self._launch(prefill_first)
                except Exception as error:  # this step's tokens must still reach their callers
                    self._next_step = _FailedLaunch(error, [r for r in self.interrupted if r in self.scheduler.waiting])
        finally:
            if step.round:
                step.round.close()
            self._check_stops(step)
        self._record_timings(launched)
        return step

    @contextmanager
    def _restarting_on_error(self, step: StepOutput | None) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if step:  # without any request that has been paused since its launch
                running = self.scheduler.running
                self.interrupted = [each for each in step.scheduled.requests if each in running or each.finish_reason]
            else:
                self.interrupted = self.scheduler.suspects()
            # The step may have been applied in part, so every request starts again from a clean prefill.
            self.scheduler.preempt_all()
            if step and step.round:
                step.round.close()
            raise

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
                self.drafter.observe(
                    state, tokens[:-1], self.executor.runner.features(tokens[:-1], self.drafter.feature_layers)
                )
            return self.executor.draft(round, self.method)[0]
        finally:
            round.close()
            self.drafter.close(state)

    def _launch(self, prefill_first: bool) -> LaunchedStep | None:
        started = time.perf_counter()
        with self._restarting_on_error(None):
            step = StepOutput(scheduled := self.scheduler.schedule(prefill_first))
        if not scheduled.requests:
            return None
        with self._restarting_on_error(step):
            if views := [request.for_drafting() for request in scheduled.decoding]:
                step.round = Round(self.drafter, views, self.costs, sum(rows for _, rows in scheduled.prefilling))
                step.grammars = [view.grammar for view in views]
            step.seconds["build"] = time.perf_counter() - started
            return self.executor.launch(step, self.method)

    def _finish(self, launched: LaunchedStep, defer_stops: bool) -> None:
        step = launched.step
        output = launched.wait()
        started = time.perf_counter()
        running = set(self.scheduler.running)
        for request in running:
            request.defers_stops = defer_stops
        self._commit_prefills(step, output, running)
        first_rows = self._drop_departed(step, running)
        if not output.sampled.finite() and self._drop_overflowing_trees(step, output, first_rows):
            output = self.executor.verify(step, self.method, step.trees, []).output
            output.sampled.wait()
            first_rows = list(accumulate(map(len, step.trees[:-1]), initial=0))
        self._commit_trees(step, output, first_rows)
        step.seconds["commit"] = time.perf_counter() - started

    def _drop_departed(self, step: StepOutput, running: set[Request]) -> list[int]:
        """Leave out the requests that have left since the launch. Returns the first row of each tree that stays."""
        decoding = step.scheduled.decoding
        first_rows = list(accumulate(map(len, step.trees), initial=0))
        kept = [index for index, request in enumerate(decoding) if request in running]
        prefilling = [each for each in step.scheduled.prefilling if each[0] in running]
        step.scheduled = SchedulerOutput([decoding[index] for index in kept], prefilling)
        step.trees = [step.trees[index] for index in kept]
        return [first_rows[index] for index in kept]

    def _drop_overflowing_trees(self, step: StepOutput, output: RunnerOutput, first_rows: list[int]) -> bool:
        """On PyTorch a mask does not hide a NaN, so one draft token that overflows would fail its whole request."""
        trees = step.trees
        step.trees = [
            tree if output.sampled.finite(slice(row, row + len(tree))) else tree.pruned(1, 0)
            for tree, row in zip(trees, first_rows, strict=True)
        ]
        return step.trees != trees

    def _commit_trees(self, step: StepOutput, output: RunnerOutput, first_rows: list[int]) -> None:
        sampled = output.sampled
        emitted = []
        for request, tree, row in zip(step.scheduled.decoding, step.trees, first_rows, strict=True):
            nodes = slice(row, row + len(tree))
            if self.executor.keep_logits:
                step.logits.append(sampled.rows[nodes])
            if sampled.top:
                view = DraftRequest(request.tokens, request.draft_state, request.max_depth, memory=request.memory)
                for drafter in step.target_observers:
                    best = nodes, slice(drafter.target_top_k)
                    drafter.observe_target(view, tree, sampled.top[0][best], sampled.top[1][best])
            path = accept(tree, partial(request.emit, sampled, row))
            step.paths.append(path)
            emitted.append(request.tokens[-len(path) :])
            self._commit_rows(request, path, output, row)
        if step.round and len(emitted) == step.round.batch:
            step.round.review(emitted)
            self.method.review(emitted)
            self._hit_rate.record(step.round, [tokens[0] for tokens in emitted])

    def _commit_prefills(self, step: StepOutput, output: RunnerOutput, running: set[Request]) -> None:
        row = sum(map(len, step.trees))
        logits_rows = count(row)
        for request, rows in step.scheduled.prefilling:
            logits_row = next(logits_rows) if request in output.prefilled else None
            if request in running:
                if request in output.prompt_logits:
                    backend = self.target.backend
                    request.score_prompt(backend.to_host(output.prompt_logits[request]), backend.log_sum_exp)
                if logits_row is not None:
                    request.finish_prefill(output.sampled, logits_row)
                self._commit_rows(request, range(rows), output, row)
            row += rows

    def _commit_rows(self, request: Request, rows: Sequence[int], output: RunnerOutput, first_row: int) -> None:
        """Keep these of the request's rows in the KV cache, and show them to the drafter."""
        if request.error:
            self.scheduler.remove(request, reusable=False)
            return
        start = request.cached
        sequence = request.sequence
        features = output.features
        sequence.commit(rows, output.sampled.compacted)
        sequence.reserve(sequence.room(len(request.tokens)))
        if features is not None and rows[-1] < len(rows):  # a slice spares a device the upload of indices
            features = self.target.backend.stack([features[first_row : first_row + len(rows)]])
        elif features is not None:
            features = features[[first_row + row for row in rows]]
        self.drafter.observe(request.draft_state, request.tokens[start : request.cached], features)
        if request.finish_reason:
            self.scheduler.remove(request)

    def _check_stops(self, step: StepOutput) -> None:
        """Run the deferred stop-string checks, and drop any tokens that were emitted after a stop string."""
        paths = dict(zip(step.scheduled.decoding, step.paths, strict=False))
        for request in step.scheduled.requests:
            try:
                surplus = request.check_stops()
            except Exception as error:
                surplus = 0
                request.fail(error, in_engine=True)
            if request.finish_reason and request.defers_stops:
                self.scheduler.remove(request)
            if surplus:
                request.drop_last_tokens(surplus)
                del paths.get(request, [])[-surplus:]

    def _record_timings(self, launched: LaunchedStep) -> None:
        step = launched.step
        round = step.round
        seconds = step.seconds
        for request, tree, path in zip(step.scheduled.decoding, step.trees, step.paths, strict=True):
            request.stats.add_round(sum(seconds.values()), len(tree) - 1, len(path) - 1)
        for request, _ in step.scheduled.prefilling:
            request.stats.prefill_seconds += sum(seconds.values())
        if self._live_costs and round and not round.other_rows:
            self._live_costs.observe(launched.verification.rows, round.batch, round.context, seconds["verify"])
            if round.draft_rows:  # each drafter step also costs the method's own time
                self._live_costs.observe_drafting(round.drafted_seconds(), seconds["draft"] + seconds["build"])
            self.costs = self._live_costs.current
