"""Measuring a cost table by timing the same code that serves requests.

A shared machine's speed drifts, so all points are timed in turn, in several sweeps, and each keeps its best time.
That underestimates costs, which is the safe error: sizes that look cheap get used, so live timings soon correct them.
"""

import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from draftwood.core.batch import PAGE_SIZE, pages_for
from draftwood.core.buckets import row_bucket
from draftwood.core.drafting import Level, Query
from draftwood.core.params import SamplingParams
from draftwood.core.plan import Plan
from draftwood.core.tree import Tree
from draftwood.costs.table import Costs, Curve
from draftwood.drafters.base import Drafter, DraftRequest, Round
from draftwood.engine.executors import executor_for
from draftwood.engine.model_runner import ModelRunner
from draftwood.engine.request import Request
from draftwood.methods.base import FixedPlan
from draftwood.models.language_model import LanguageModel

_VERIFY_ROWS = (*range(1, 11), 12, 14, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_EXPAND_ROWS = (1, 2, 4, 8, 16, 64)
_MAX_COST_RATIO = 5  # passes that take this many 1-row passes end the table; larger ones are extrapolated
_SMALL_COST_RATIO = 2  # passes that take up to this many 1-row passes are always timed, and at least twice
_SHORT, _LONG = PAGE_SIZE, 24 * PAGE_SIZE  # contexts
_BATCH = 8
_NEW_TOKENS = 3  # what a drafter typically has to catch up on
_QUERY = Query(top_k=8)
_TIMED_LEVELS, _MIN_SHARE = 5, 0.1  # with fixed shapes
_MAX_SWEEPS = 9
_SECONDS = 14.0

Progress = Callable[[float], None]  # takes the fraction done


class _Timings:
    def __init__(self, warm_ups: int) -> None:
        self._warm_ups = warm_ups
        self._points: dict[Hashable, Callable[[], float]] = {}
        self._samples: dict[Hashable, list[float]] = {}

    def add(self, key: Hashable, measure: Callable[[], float]) -> float:
        for _ in range(self._warm_ups):
            measure()
        self._points[key], self._samples[key] = measure, [measure()]
        return self._samples[key][0]

    def sweep(self, longest: float = np.inf) -> None:
        """Time every point again, except those that have taken over `longest` seconds."""
        for key, measure in self._points.items():
            if self[key] <= longest:
                self._samples[key].append(measure())

    def sweep_seconds(self) -> float:
        return sum(samples[-1] for samples in self._samples.values())

    def __getitem__(self, key: Hashable) -> float:
        return min(self._samples[key])

    def curve(self, name: str, rows: list[int], long_rows: list[int], long: int) -> Curve:
        """Long contexts were timed at a few row counts, and attention's extra time is linear in rows."""
        short_times = np.array([self[name, count, 1, _SHORT] for count in rows])
        extras = [max(0.0, self[name, count, 1, long] - self[name, count, 1, _SHORT]) for count in long_rows]
        long_times = short_times + np.interp(rows, long_rows, np.maximum.accumulate(extras))
        alone = float(np.interp(_BATCH, rows, short_times))
        per_request = max(0.0, self[name, _BATCH, _BATCH, _SHORT] - alone) / (_BATCH - 1)
        seconds = [short_times.tolist(), long_times.tolist()]
        return Curve(rows, [_SHORT, long], seconds, per_request, extras[0] / (long - _SHORT))


class _TargetTimer:
    def __init__(self, target: LanguageModel, drafter: Drafter, long: int) -> None:
        cache = target.new_cache(pages_for(max(long + _VERIFY_ROWS[-1], _BATCH * 2 * PAGE_SIZE)))
        self.runner, self._drafter = ModelRunner(target, cache), drafter
        # Unwritten memory would read far too fast, and a real prefill would take most of our time.
        self.time(_SHORT, 1, 0)
        slots = range(_SHORT, max(long, _BATCH * 2 * PAGE_SIZE))
        cache.copy([slot % _SHORT for slot in slots], slots)

    def time(self, rows: int, batch: int, context: int) -> float:
        """Seconds to verify a batch of binary trees, sampling included."""
        runner, nodes = self.runner, np.arange(rows // batch)
        depths, scores = np.log2(nodes + 1).astype(np.int64), 0.0 * nodes
        # No two rows have the same token, or a mixture of experts would send them to the same experts for free.
        tokens = 7 * np.arange(batch * len(nodes)).reshape(batch, -1) % runner.model.config.vocab_size
        trees = [Tree(each, (nodes - 1) // 2, depths, scores, scores) for each in tokens]
        requests = [Request([0] * (context + 1), SamplingParams(), (), context + rows) for _ in range(batch)]
        for request in requests:
            request.attach(runner.cache.new_sequence(), None)
            request.sequence.reserve(context + len(nodes))
            request.sequence.skip_to(context)
        started = time.perf_counter()
        runner.run(
            list(zip(requests, trees, strict=True)), [], self._drafter.feature_layers, self._drafter.target_top_k
        ).sampled.wait()
        seconds = time.perf_counter() - started
        for request in requests:
            request.sequence.release()
        return seconds


class _DrafterTimer:
    def __init__(self, drafter: Drafter, runner: ModelRunner, exits: ExitStack) -> None:
        self.executor = executor_for(runner, drafter)
        self._drafter, self._target, self._exits = drafter, runner.model, exits
        self._random = np.random.default_rng(0)
        self._batches: dict[tuple[int, int], list[DraftRequest]] = {}

    def _advance(self, request: DraftRequest, count: int) -> DraftRequest:
        tokens = [*request.tokens, *self._tokens(count).tolist()]
        width = len(self._drafter.feature_layers) * self._target.config.hidden_size
        features = self._target.backend.from_host(self._random.standard_normal((count, width))) if width else None
        self._drafter.observe(request.state, tokens[-count - 1 : -1], features)
        return replace(request, tokens=tokens)

    def _tokens(self, count: int) -> np.ndarray:
        return self._random.integers(min(64, self._target.config.vocab_size), size=count)

    def time_begin(self, rows: int, batch: int, context: int) -> float:
        if (batch, context) not in self._batches:
            requests = [DraftRequest([0], self._drafter.open(), max_depth=2) for _ in range(batch)]
            for request in requests:
                self._exits.callback(self._drafter.close, request.state)
                self._exits.callback(request.scratch.clear)
            self._batches[batch, context] = [self._advance(request, context) for request in requests]
            self._drafter.begin(self._batches[batch, context], _QUERY)
        requests = self._batches[batch, context]
        started = time.perf_counter()
        requests[:] = [self._advance(request, _NEW_TOKENS) for request in requests]
        if self.executor.fixed_shapes:
            self._time_plan(requests, 1, levels=1)
        else:
            self._drafter.begin(requests, _QUERY)
        return time.perf_counter() - started

    def _time_plan(self, requests: list[DraftRequest], width: int, levels: int) -> float:
        started, plan = time.perf_counter(), Plan(replace(_QUERY, top_k=max(8, width)), (width,) * levels, width)
        self.executor.draft(Round(self._drafter, requests), FixedPlan(plan))
        return time.perf_counter() - started

    def time_expand(self, rows: int, batch: int, context: int) -> float:
        requests, shape = self._batches[batch, context], (batch, rows // batch)
        levels = min(_TIMED_LEVELS, self._drafter.block_depth or _TIMED_LEVELS)
        if self.executor.fixed_shapes and levels > 1:
            shallow, deep = (self._time_plan(requests, shape[1], count) for count in (1, levels))
            # The minimum of many noisy differences is too low, so it gets a floor.
            return max(deep - shallow, _MIN_SHARE * deep) / (levels - 1)
        live = np.broadcast_to(self._drafter.begin(requests, _QUERY).logprobs[:, :, 0] > -np.inf, shape)
        level = Level(self._tokens(rows).reshape(*shape, 1), np.zeros(shape, np.int64), live)
        started = time.perf_counter()
        self._drafter.expand(requests, level, _QUERY)
        return time.perf_counter() - started


def measure_costs(target: LanguageModel, drafter: Drafter, context_limit: int, progress: Progress) -> Costs:
    backend = target.backend
    started, timings = time.perf_counter(), _Timings(backend.warm_up_passes)
    long = max(2 * _SHORT, min(_LONG, context_limit // 2))

    def add(
        name: str, timer: Callable[[int, int, int], float], rows: int, batch: int = 1, context: int = _SHORT
    ) -> float:
        seconds = timings.add((name, rows, batch, context), partial(timer, rows, batch, context))
        progress(min(0.99, (time.perf_counter() - started) / _SECONDS))
        return seconds

    with ExitStack() as exits:
        verifier = _TargetTimer(target, drafter, long)
        drafting = _DrafterTimer(drafter.for_profiling(), verifier.runner, exits)
        verify_rows, fastest = [], np.inf
        for rows in backend.row_buckets or _VERIFY_ROWS:
            verify_rows.append(rows)
            seconds = add("verify", verifier.time, rows)
            fastest = min(fastest, seconds)
            late = time.perf_counter() - started > _SECONDS / 3  # a slow model must leave time for the other points
            if rows >= 16 and seconds > (_SMALL_COST_RATIO if late else _MAX_COST_RATIO) * fastest:
                break
        grids = {
            "verify": (verifier.time, verify_rows, [1, verify_rows[-1]]),
            "begin": (drafting.time_begin, [1], [1]),
            "expand": (drafting.time_expand, list(_EXPAND_ROWS), [1, _EXPAND_ROWS[-1]]),
        }
        for name, (timer, all_rows, long_rows) in grids.items():
            for rows in all_rows if name != "verify" else ():
                add(name, timer, rows)
            for rows in long_rows:
                add(name, timer, rows, context=long)
            add(name, timer, _BATCH, _BATCH)

        for sweeps in range(1, _MAX_SWEEPS):
            if time.perf_counter() - started + timings.sweep_seconds() > _SECONDS:
                if sweeps == 1:  # a slow model; the small passes, which set a tree's size, still need a second sample
                    timings.sweep(_SMALL_COST_RATIO * fastest)
                break
            timings.sweep()
            progress(min(0.99, max(sweeps / _MAX_SWEEPS, (time.perf_counter() - started) / _SECONDS)))
        about = {"fixed_shapes": True} if drafting.executor.fixed_shapes else {}
    progress(1.0)
    verify, begin, expand = (timings.curve(name, rows, ends, long) for name, (_, rows, ends) in grids.items())
    return Costs(_staircase(verify) if backend.row_buckets else verify, begin, expand, about)


def _staircase(curve: Curve) -> Curve:
    """Each row count costs as much as its padded bucket. One extra point keeps the slope for extrapolation."""
    rows = sorted({*curve.rows, *(count + 1 for count in curve.rows[:-1]), 2 * curve.rows[-1]})
    padded = [row_bucket(count) for count in rows]
    return replace(curve, rows=rows, seconds=[curve(padded, 1, context).tolist() for context in curve.contexts])
