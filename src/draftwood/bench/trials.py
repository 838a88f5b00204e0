"""Running methods side by side.

A machine's speed drifts within seconds, so the methods take turns round by round on the same prompts.
Everything after the first token is timed, the drafter's prefill included.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from draftwood.core.arrays import Floats
from draftwood.core.batch import pages_for
from draftwood.core.errors import DraftwoodError
from draftwood.core.params import SamplingParams, with_defaults
from draftwood.engine.engine import Engine
from draftwood.engine.replay import ReplayedRequest, ReplayRunner
from draftwood.engine.request import Request
from draftwood.engine.step import STAGES, StepOutput
from draftwood.loading.loaded import LoadedModel
from draftwood.methods.plain import Plain

BASELINE = "plain"
_TREE_TOKENS = 1024  # KV cache set aside for each request's draft tree


@dataclass(frozen=True)
class BenchPrompt:
    tokens: list[int]
    category: str


@dataclass
class Trial:
    """One method on one batch of prompts."""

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

    def add(self, step: StepOutput, simulated: bool) -> None:
        if step.round is None:
            return
        rows = sum(map(len, step.trees))
        self.tokens += sum(map(len, step.paths))
        self.rounds += len(step.paths)
        self.passes += 1
        self.rows += rows
        spent = step.seconds
        if simulated:
            spent = {
                "draft": step.round.drafted_seconds(),
                "verify": float(step.round.verify_seconds(rows - len(step.trees))),
            }
        for stage, seconds in spent.items():
            self.seconds[stage] += seconds


@dataclass(frozen=True)
class _MethodRun:
    """One method's engine and requests, for the batch at hand."""

    engine: Engine
    requests: list[Request]
    trial: Trial


class Benchmark:
    def __init__(
        self, loaded: LoadedModel, prompts: Sequence[BenchPrompt], params: SamplingParams, simulated: bool
    ) -> None:
        self._loaded, self._prompts, self._simulated = loaded, prompts, simulated
        self._params = with_defaults(params, loaded.source.defaults)
        self._drafter_learns = loaded.drafter.target_top_k > 0 and not simulated
        self._recorded: dict[int, Request] = {}
        self._features: dict[int, Floats] = {}  # of the batch at hand

    def require_room(self, batch: int) -> None:
        if not self._simulated and max(map(self._pages, self._batches(batch))) > self._loaded.cache.pool.capacity:
            raise DraftwoodError(f"The KV cache cannot hold a batch of {batch}. Lower --batch or --max-tokens.")

    def run(self, engines: Mapping[str, Engine], batch: int, advance: Callable[[int], None]) -> list[Trial]:
        """Every prompt under every method, `batch` at a time. `engines` includes the baseline."""
        if self._simulated:
            engines = {
                name: Engine(
                    ReplayRunner(each.target, each.cache), each.drafter, each.method, self._loaded.costs(), batch
                )
                for name, each in engines.items()
            }
        trials = []
        for turn, indices in enumerate(self._batches(batch)):
            if turn and 0 in indices and self._drafter_learns:  # it would remember the repeated prompts' answers
                engines = {name: self._loaded.engine(each.method, batch) for name, each in engines.items()}
            category = self._prompts[indices[0]].category if batch == 1 else "mixed"
            self._features.clear()
            runs = {
                name: _MethodRun(
                    engine, [self._request(index, engine) for index in indices], Trial(name, batch, indices, category)
                )
                for name, engine in engines.items()
            }
            self._interleave(list(runs.values()), turn, self._pages(indices))
            for run in runs.values():
                pairs = zip(indices, run.requests, runs[BASELINE].requests, strict=True)
                run.trial.differing = [index for index, ours, plain in pairs if ours.tokens != plain.tokens]
                trials.append(run.trial)
            advance(min(batch, len(self._prompts) - turn * batch))
        return trials

    def _batches(self, batch: int) -> list[list[int]]:
        """The last one is filled from the start, so that every batch has the size it claims."""
        count = len(self._prompts)
        return [[index % count for index in range(first, first + batch)] for first in range(0, count, batch)]

    def _pages(self, indices: Sequence[int]) -> int:
        context = self._loaded.context
        lengths = (len(self._prompts[index].tokens) + (self._params.max_tokens or context) for index in indices)
        return sum(pages_for(min(length, context)) + 1 for length in lengths)

    def _request(self, index: int, engine: Engine) -> Request:
        if not self._simulated:
            return self._loaded.generation(self._prompts[index].tokens, self._params).request
        if not self._recorded:
            self._record()
        if engine.drafter.feature_layers and index not in self._features:
            self._features[index] = engine.target.backend.to_host(
                engine.runner.features(self._recorded[index].tokens[:-1], engine.drafter.feature_layers)
            )
        live, features = self._recorded[index], self._features.get(index)
        return ReplayedRequest(live.tokens, live.stats.prompt_tokens, self._params, live.max_length, features)

    def _record(self) -> None:
        engine = self._loaded.engine(Plain())
        for index, prompt in enumerate(self._prompts):
            self._recorded[index] = self._loaded.generation(prompt.tokens, self._params).request
            engine.add(self._recorded[index])
        while engine.busy:
            engine.step().checked()

    def _interleave(self, runs: list[_MethodRun], turn: int, pages: int) -> None:
        """Always step the method that is furthest behind. Those that do not fit in the KV cache run afterwards."""
        runs = runs[turn % len(runs) :] + runs[: turn % len(runs)]
        pool = self._loaded.cache.pool
        together = max(1, (pool.capacity - len(runs[0].requests) * pages_for(_TREE_TOKENS)) // pages)
        for start in range(0, len(runs), together):
            wave = runs[start : start + together]
            for run in wave:
                for request in run.requests:
                    run.engine.add(request)
            while running := [run for run in wave if run.engine.busy]:
                run = min(running, key=lambda each: each.trial.tokens)
                run.trial.add(run.engine.step(prefill_first=True).checked(), self._simulated)
