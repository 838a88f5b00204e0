"""The one decoding loop. A step: schedule, draft, verify in one forward pass, accept, commit.

A step has two halves: `_launch` queues its work on the device, and `_finish` reads the result. On a GPU, the next step
can be launched before the text of this one is detokenized, checked for stop strings and sent.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, count

from draftwood.cache.prefixes import PrefixCache
from draftwood.core.acceptance import accept
from draftwood.core.batch import MAX_BATCH
from draftwood.core.buckets import ROW_BUCKETS
from draftwood.core.drafting import Drafter, DraftRequest, Method, Round
from draftwood.core.errors import DraftwoodError
from draftwood.core.grammar_drafts import without_forbidden
from draftwood.core.plan import DeviceTrees
from draftwood.core.tree import Tree
from draftwood.costs.live import LiveCosts
from draftwood.costs.table import Costs
from draftwood.engine.hit_rate import HitRateMonitor
from draftwood.engine.model_runner import ModelRunner, Prefilling, RunnerOutput
from draftwood.engine.request import Request
from draftwood.engine.scheduler import Scheduler, SchedulerOutput
from draftwood.engine.step import STAGES, FailedLaunch, LaunchedStep, StepOutput
from draftwood.methods.planned import build_without_reading

_IDLE_SECONDS = 0.001  # while every request waits for its grammar's mask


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
        self._next_step: LaunchedStep | FailedLaunch | None = None  # if it was launched early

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
        early, self._next_step = self._next_step, None
        # If one of its requests has left, that one may have been the cause, so the others try again.
        if isinstance(early, FailedLaunch) and all(request in self.scheduler.waiting for request in early.preempted):
            raise early.error
        launched = early if isinstance(early, LaunchedStep) else self._launch(prefill_first)
        if launched is None:
            time.sleep(_IDLE_SECONDS)
            return StepOutput(SchedulerOutput([], []))
        # A plug-in's `review` expects every round's whole batch, which a request that leaves in between would break.
        overlap = overlap and self.target.backend.captures_graphs and type(self.method).review is Method.review
        step = launched.step
        try:
            with self._restarting_on_error(step):
                self._finish(launched, overlap)
            if overlap and self.scheduler.running:
                try:
                    self._next_step = self._launch(prefill_first)
                except Exception as error:  # this step's tokens must still reach their callers
                    self._next_step = FailedLaunch(error, [r for r in self.interrupted if r in self.scheduler.waiting])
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
                self.drafter.observe(state, tokens[:-1], self.runner.features(tokens[:-1], self.drafter.feature_layers))
            return self._checked(round, self._build(round))[0]
        finally:
            round.close()
            self.drafter.close(state)

    def _launch(self, prefill_first: bool) -> LaunchedStep | None:
        backend, started = self.target.backend, time.perf_counter()
        before = backend.timestamp()
        with self._restarting_on_error(None):
            step = StepOutput(self.scheduler.schedule(prefill_first))
        if not step.scheduled.requests:
            return None
        with self._restarting_on_error(step):
            device_trees = self._draft(step) if step.scheduled.decoding else None
            host_seconds, drafted = time.perf_counter() - started, backend.timestamp()
            if device_trees:
                output = self.runner.verify(step.scheduled.decoding, device_trees, self.drafter.feature_layers)
            else:
                output = self._verify(step, step.scheduled.prefilling)
        rows = device_trees.batch_nodes if device_trees else sum(map(len, step.trees))
        return LaunchedStep(step, output, rows, host_seconds, (before, drafted, backend.timestamp()))

    def _draft(self, step: StepOutput) -> DeviceTrees | None:
        """Fill in `step.trees` and reserve their pages, or return the trees if they can stay on the device."""
        requests = step.scheduled.decoding
        views = [request.for_drafting() for request in requests]
        step.round = Round(self.drafter, views, self.costs, sum(rows for _, rows in step.scheduled.prefilling))
        trees = self._build(step.round)
        if (
            isinstance(trees, DeviceTrees)
            and self.runner.can_verify(trees)
            and trees.batch_nodes <= ROW_BUCKETS[-1]  # a larger pass has no graph, so it is sized by the real trees
            and not (step.scheduled.prefilling or self.keep_logits or any(view.grammar for view in views))
        ):
            if all(request.sequence.reserve(request.cached + trees.nodes) for request in requests):
                return trees
            for request in requests:
                request.sequence.reserve(len(request.tokens))
        for request, view, built in zip(requests, views, self._checked(step.round, trees), strict=True):
            built = without_forbidden(built, view.grammar) if view.grammar else built
            tree = built.pruned(request.sequence.room(request.cached + len(built)) - request.cached, request.max_depth)
            request.sequence.reserve(request.cached + len(tree))
            step.trees.append(tree)
        return None

    def _build(self, round: Round) -> list[Tree] | DeviceTrees:
        try:
            return build_without_reading(self.method, round)
        finally:
            self.drafter.end_drafting(round.requests)

    def _checked(self, round: Round, trees: list[Tree] | DeviceTrees) -> list[Tree]:
        """Validate the trees, since methods and drafters can be plug-ins."""
        trees = trees.read() if isinstance(trees, DeviceTrees) else trees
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

    def _finish(self, launched: LaunchedStep, defer_stops: bool) -> None:
        step, output = launched.step, launched.output
        device_trees, started = output.sampled.wait(), time.perf_counter()
        step.trees = step.trees or device_trees
        running = set(self.scheduler.running)
        for request in running:
            request.defers_stops = defer_stops
        self._commit_prefills(step, output, running)
        first_rows = self._drop_departed(step, running)
        if not output.sampled.finite() and self._drop_overflowing_trees(step, output, first_rows):
            output, first_rows = self._verify(step, []), list(accumulate(map(len, step.trees[:-1]), initial=0))
            output.sampled.wait()
        self._commit_trees(step, output, first_rows)
        step.seconds["commit"] = time.perf_counter() - started

    def _drop_departed(self, step: StepOutput, running: set[Request]) -> list[int]:
        """Leave out the requests that have left since the launch. Returns the first row of each tree that stays."""
        decoding, first_rows = step.scheduled.decoding, list(accumulate(map(len, step.trees), initial=0))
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
        sampled, emitted = output.sampled, []
        for request, tree, row in zip(step.scheduled.decoding, step.trees, first_rows, strict=True):
            nodes = slice(row, row + len(tree))
            if self.keep_logits:
                step.logits.append(sampled.rows[nodes])
            if sampled.top:
                self.drafter.observe_target(request.tokens, tree, sampled.top[0][nodes], sampled.top[1][nodes])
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
                    request.score_prompt(self.target.backend.to_host(output.prompt_logits[request]))
                if logits_row is not None:
                    request.finish_prefill(output.sampled, logits_row)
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
        step, (before, drafted, verified) = launched.step, launched.timestamps
        between = self.target.backend.seconds_between
        building = launched.host_seconds - (step.round.draft_wall_seconds if step.round else 0.0)
        drafting = max(0.0, between(before, drafted) - building) if step.round else 0.0
        stages = drafting, building, between(drafted, verified), step.seconds["commit"]
        step.seconds = dict(zip(STAGES, stages, strict=True))
        for request, tree, path in zip(step.scheduled.decoding, step.trees, step.paths, strict=True):
            request.stats.add_round(sum(stages), len(tree) - 1, len(path) - 1)
        for request, _ in step.scheduled.prefilling:
            request.stats.prefill_seconds += sum(stages)
        if self._live_costs and step.round and not step.round.other_rows:
            self._live_costs.observe(launched.rows, step.round.batch, step.round.context, step.seconds["verify"])
            if step.round.draft_rows:  # each drafter step also costs the method's own time
                self._live_costs.observe_drafting(step.round.drafted_seconds(), drafting + building)
            self.costs = self._live_costs.current
