"""Running methods side by side, and summarising their speedups, tokens per round and time per stage.

A machine's speed drifts within seconds, so the methods take turns round by round on the same prompts.
Everything after the first token is timed, the drafter's prefill included.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from draftwood.core.arrays import Floats
from draftwood.core.batch import pages_for
from draftwood.core.errors import DraftwoodError
from draftwood.core.intervals import ratio_interval
from draftwood.core.params import SamplingParams, with_defaults
from draftwood.costs.table import Costs
from draftwood.drafters.base import Round
from draftwood.engine.engine import Engine
from draftwood.engine.executors.host import STAGES, StepOutput
from draftwood.engine.prefixes import Prefix, PrefixCache
from draftwood.engine.replay import ReplayedRequest, ReplayRunner
from draftwood.engine.request import Request
from draftwood.loading.loaded import LoadedModel
from draftwood.methods.plain import Plain
from draftwood.processing.input import InputProcessor

BASELINE = "plain"
_TREE_TOKENS = 1024  # KV cache set aside for each request's draft tree


@dataclass(frozen=True)
class BenchPrompt:
    tokens: list[int]
    category: str


@dataclass
class Trial:
    """One method on one batch of prompts. If the batch is kept full, the rounds in which that many requests finish."""

    method: str
    batch: int
    prompts: list[int]  # indices into the prompt file
    category: str
    tokens: int = 0  # after each request's first
    rounds: int = 0  # summed over requests
    passes: int = 0
    rows: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    differing: list[int] = field(default_factory=list)  # prompts whose output is not plain decoding's
    repriced_seconds: float = 0.0  # the same rounds' time by another machine's cost table, if one was given

    def add(self, step: StepOutput, simulated: bool, other_costs: Costs | None) -> None:
        if step.round is None:
            return
        rows = sum(map(len, step.trees))
        self.tokens += sum(map(len, step.paths))
        self.rounds += len(step.paths)
        self.passes += 1
        self.rows += rows
        draft_tokens = rows - len(step.trees)
        spent = _priced(step.round, draft_tokens) if simulated else step.seconds
        if other_costs:
            other = _priced(replace(step.round.acting, costs=other_costs, delegate=None), draft_tokens)
            drafting = 0.0 if step.round.acting.drafter.drafts_from_ngrams else other["draft"]
            self.repriced_seconds += other["verify"] + drafting
        for stage, seconds in spent.items():
            self.seconds[stage] += seconds


def _priced(round: Round, draft_tokens: int) -> dict[str, float]:
    return {"draft": round.acting.drafted_seconds(), "verify": float(round.verify_seconds(draft_tokens))}


@dataclass(frozen=True)
class _MethodRun:
    """One method's engine and requests, for the prompts at hand."""

    engine: Engine
    requests: list[Request]
    trials: list[Trial]  # one for each batch's worth of requests that finish
    least_left: int  # the run ends when fewer requests than this are unfinished

    @property
    def left(self) -> int:
        return len(self.engine.scheduler.running) + len(self.engine.scheduler.waiting)

    @property
    def tokens(self) -> int:
        return sum(trial.tokens for trial in self.trials)

    @property
    def progress(self) -> float:
        """From 0 to 1, as if every answer ran to its limit."""
        shares = (
            1 if each.finish_reason else each.stats.tokens / (each.max_length - each.stats.prompt_tokens)
            for each in self.requests
        )
        return sum(shares) / len(self.requests)

    def step(self, simulated: bool, other_costs: Costs | None) -> None:
        finished = len(self.requests) - self.left
        trial = self.trials[min(finished // self.trials[0].batch, len(self.trials) - 1)]
        trial.add(self.engine.step(prefill_first=True).checked(), simulated, other_costs)
        if self.left < self.least_left:
            self.engine.close()


class Benchmark:
    def __init__(
        self,
        loaded: LoadedModel,
        prompts: Sequence[BenchPrompt],
        params: SamplingParams,
        simulated: bool,
        keep_full: bool = False,
        other_costs: Costs | None = None,
    ) -> None:
        """With `keep_full`, a finished request is replaced at once, and a run ends when no prompt is left for that.

        With `other_costs`, every round is also priced by that table.
        """
        self._other_costs = other_costs
        self._loaded, self._prompts, self._simulated, self._keep_full = loaded, prompts, simulated, keep_full
        self._params = with_defaults(params, loaded.source.defaults)
        self._recorded: dict[int, Request] = {}
        self._features: dict[int, Floats] = {}  # of the batch at hand

    def require_room(self, batch: int) -> None:
        pages = max(self._pages(indices, batch) for indices in self._groups(batch))
        if not self._simulated and pages > self._loaded.cache.pool.capacity:
            raise DraftwoodError(f"The KV cache cannot hold a batch of {batch}. Lower --batch or --max-tokens.")
        if (states := self._loaded.cache.states) and batch > states.max_sequences:
            raise DraftwoodError(f"Memory holds recurrent states for {states.max_sequences} requests. Lower --batch.")

    def run(self, engines: Mapping[str, Engine], batch: int, advance: Callable[[float], None]) -> list[Trial]:
        """Every prompt under every method, `batch` at a time. `advance` takes the share that has just been done."""
        if self._simulated:
            engines = {
                name: Engine(
                    ReplayRunner(each.target, each.cache), each.drafter, each.method, self._loaded.costs(), batch
                )
                for name, each in engines.items()
            }
        trials = []
        groups = self._groups(batch)
        for turn, indices in enumerate(groups):
            if turn and 0 in indices and not self._simulated:  # they could remember the repeated prompts' answers
                engines = {name: self._loaded.engine(each.method, batch) for name, each in engines.items()}
            runs = {name: self._method_run(name, engine, indices, batch) for name, engine in engines.items()}
            for share in self._interleave(list(runs.values()), turn, self._pages(indices, batch)):
                advance(share / len(groups))
            for run in runs.values():
                _note_differences(run, runs.get(BASELINE, run))
                trials += run.trials
            if len(groups) > 1:
                self._features.clear()
        return trials

    def _groups(self, batch: int) -> list[list[int]]:
        """The prompts that are queued together. A last batch is filled from the start, to have the size it claims."""
        count = len(self._prompts)
        if self._keep_full and batch > 1:
            return [list(range(count))]
        return [[index % count for index in range(first, first + batch)] for first in range(0, count, batch)]

    def _pages(self, indices: Sequence[int], batch: int) -> int:
        context = self._loaded.context
        lengths = (len(self._prompts[index].tokens) + (self._params.max_tokens or context) for index in indices)
        return sum(pages_for(min(length, context)) + 1 for length in sorted(lengths)[-batch:])

    def _method_run(self, name: str, engine: Engine, indices: list[int], batch: int) -> _MethodRun:
        category = self._prompts[indices[0]].category if batch == 1 else "mixed"
        count = max(1, len(indices) // batch - 1)
        ends = [*range(0, count * batch, batch), len(indices)]
        trials = [Trial(name, batch, indices[start:end], category) for start, end in pairwise(ends)]
        requests = [self._request(index, engine) for index in indices]
        return _MethodRun(engine, requests, trials, batch if self._keep_full else 1)

    def _request(self, index: int, engine: Engine) -> Request:
        if not self._simulated:
            return InputProcessor(self._loaded).generation(self._prompts[index].tokens, self._params).request
        if not self._recorded:
            self._record()
        if engine.drafter.feature_layers and index not in self._features:
            self._features[index] = engine.target.backend.to_host(
                engine.executor.runner.features(self._recorded[index].tokens[:-1], engine.drafter.feature_layers)
            )
        live = self._recorded[index]
        features = self._features.get(index)
        return ReplayedRequest(live.tokens, live.stats.prompt_tokens, self._params, live.max_length, features)

    def _record(self) -> None:
        engine = self._loaded.engine(Plain())
        for index, prompt in enumerate(self._prompts):
            self._recorded[index] = InputProcessor(self._loaded).generation(prompt.tokens, self._params).request
            engine.add(self._recorded[index])
        while engine.busy:
            engine.step().checked()

    def _runs_that_fit(self, batch: int, pages: int) -> int:
        """All engines share the caches. If the drafter's were full, some requests would silently get no draft."""
        cache = self._loaded.cache
        room = min(cache.pool.capacity, self._loaded.drafter.kv_pages) - batch * pages_for(_TREE_TOKENS)
        runs = int(room) // pages
        return max(1, min(runs, cache.states.max_sequences // batch) if cache.states else runs)

    def _interleave(self, runs: list[_MethodRun], turn: int, pages: int) -> Iterator[float]:
        """Always step the method that is furthest behind. Those that do not fit in the KV cache run afterwards.

        Yields the share of all the work that has just been done.
        """
        runs = runs[turn % len(runs) :] + runs[: turn % len(runs)]
        together = self._runs_that_fit(runs[0].trials[0].batch, pages)
        for start in range(0, len(runs), together):
            wave = runs[start : start + together]
            self._share_prefill(wave)
            for run in wave:
                for request in run.requests:
                    run.engine.add(request)
            while running := [run for run in wave if run.engine.busy]:
                run = min(running, key=lambda each: each.tokens)
                before = run.progress
                run.step(self._simulated, self._other_costs)
                yield (run.progress - before) / len(runs)
            for run in wave:
                run.engine.close()
                run.engine.scheduler.prefixes = None

    def _share_prefill(self, runs: list[_MethodRun]) -> None:
        """The target's prefill is not timed, so it runs once for all methods. Each drafter still runs its own."""
        loaded, [request, *others] = self._loaded, runs[0].requests
        if self._simulated or others or loaded.cache.states or loaded.target.plain_only:
            return
        if len(runs) < 2 or any(run.engine.drafter.feature_layers for run in runs):
            return
        engine = loaded.engine(Plain())
        engine.add(first := Request(request.tokens, SamplingParams(), (), len(request.tokens) + 2))
        while not first.stats.tokens:
            engine.step().checked()
        for run in runs if first.cached else ():
            prefixes = run.engine.scheduler.prefixes = PrefixCache(run.engine.drafter, 1)
            prefixes.add(Prefix(request.text(), first.sequence.fork(first.cached), run.engine.drafter.open()))
        engine.close()


def _note_differences(run: _MethodRun, baseline: _MethodRun) -> None:
    """A request that the end of a run cut short is compared as far as it got."""
    places = [(trial, index) for trial in run.trials for index in trial.prompts]
    for (trial, index), *pair in zip(places, run.requests, baseline.requests, strict=True):
        length = min((len(each.tokens) for each in pair if each.finish_reason == "abort"), default=None)
        if pair[0].tokens[:length] != pair[1].tokens[:length]:
            trial.differing.append(index)


@dataclass(frozen=True)
class Summary:
    method: str
    batch: int
    category: str | None  # None covers every prompt
    tokens_per_second: float
    speedup: float
    interval: tuple[float, float] | None  # 95%, over trials; None if there were too few
    tokens_per_round: float
    rows_per_round: float
    stage_seconds: dict[str, float]  # per pass
    identical: bool
    repriced_speedup: float | None = None  # simulated, from `Trial.repriced_seconds`


def summarize(trials: Sequence[Trial]) -> list[Summary]:
    """For each batch size and method: every category at batch 1, then all prompts together."""
    summaries = []
    for batch in dict.fromkeys(trial.batch for trial in trials):
        sized = [trial for trial in trials if trial.batch == batch]
        categories = list(dict.fromkeys(trial.category for trial in sized))
        for category in [*categories, None] if len(categories) > 1 else [None]:
            chosen = [trial for trial in sized if category in (None, trial.category)]
            plain = [trial for trial in chosen if trial.method == BASELINE]
            for method in dict.fromkeys(trial.method for trial in chosen):
                ours = [trial for trial in chosen if trial.method == method]
                if any(a.tokens and b.tokens for a, b in zip(ours, plain, strict=True)):
                    summaries.append(_summary(ours, plain, category))
    return summaries


def _summary(ours: list[Trial], plain: list[Trial], category: str | None) -> Summary:
    pairs = [
        (a.tokens, sum(a.seconds.values()), b.tokens, sum(b.seconds.values()))
        for a, b in zip(ours, plain, strict=True)
        if a.tokens and b.tokens
    ]
    speedup, interval = ratio_interval(pairs)
    repriced = [
        (a.tokens, a.repriced_seconds, b.tokens, b.repriced_seconds)
        for a, b in zip(ours, plain, strict=True)
        if a.repriced_seconds and b.repriced_seconds
    ]
    rounds, passes = sum(trial.rounds for trial in ours), sum(trial.passes for trial in ours)
    return Summary(
        method=ours[0].method,
        batch=ours[0].batch,
        category=category,
        tokens_per_second=sum(pair[0] for pair in pairs) / sum(pair[1] for pair in pairs),
        speedup=speedup,
        interval=interval,
        tokens_per_round=sum(trial.tokens for trial in ours) / rounds,
        rows_per_round=sum(trial.rows for trial in ours) / rounds,
        stage_seconds={stage: sum(trial.seconds[stage] for trial in ours) / passes for stage in STAGES},
        identical=not any(trial.differing for trial in ours),
        repriced_speedup=ratio_interval(repriced)[0] if repriced else None,
    )
