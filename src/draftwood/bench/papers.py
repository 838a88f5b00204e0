"""Comparing the published methods at their defaults, at equal budgets, and at their best for this machine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from draftwood.bench.trials import Benchmark, BenchPrompt
from draftwood.core.errors import DraftwoodError, warn
from draftwood.core.params import SamplingParams
from draftwood.loading.loaded import LoadedModel
from draftwood.methods import parse_method
from draftwood.methods.base import MAX_DEPTH

PAPERS = ("chain", "eagle", "cast", "ddtree", "caddtree", "taps", "dominotree", "dartree")
_BUDGETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_CHEAP_PASS = 1.3  # the search starts at the largest budget whose pass costs at most this many plain ones


@dataclass(frozen=True)
class Contender:
    """One bar of the comparison."""

    batch: int
    setting: str
    paper: str
    method: str  # with its settings, as --method takes it


def with_budget(paper: str, budget: int, depth: int) -> str:
    """The method that verifies at most `budget` draft tokens, and drafts no wider or deeper than those can use."""
    depth = min(depth, budget, MAX_DEPTH)
    width = max(1, budget // 2)
    width = max(width, math.ceil(budget / depth))  # a shallow tree must be able to use its budget
    eagle = f"total_token={budget + 1},depth={depth - 1},top_k={min(10, width)}"
    settings = {
        "chain": f"depth={depth}",
        "eagle": eagle,
        "cast": eagle,
        "caddtree": f"max_budget={budget},depth={depth}",
        "taps": f"budget={budget},beam={min(48, budget)},depth={depth}",
        "dartree": f"budget={budget},width={min(12, width)},depth={depth}",
    }
    return f"{paper}:{settings.get(paper, f'budget={budget},depth={depth}')}"


def plan_comparison(
    loaded: LoadedModel,
    batches: Sequence[int],
    budgets: Sequence[int],
    tuning_prompts: Sequence[BenchPrompt],
    params: SamplingParams,
    keep_full: bool,
    advance: Callable[[float], None],
) -> list[Contender]:
    """The best settings are found by replaying `tuning_prompts` against the cost table."""
    loaded.require_trees()
    papers = [paper for paper in PAPERS if _can_run(loaded, paper)]
    entries = []
    for batch in batches:
        copies = math.ceil(2 * batch / len(tuning_prompts)) if keep_full else 1
        replay = Benchmark(loaded, [*tuning_prompts] * copies, params, simulated=True, keep_full=keep_full)
        entries += [Contender(batch, "published defaults", paper, paper) for paper in papers]
        for budget in budgets:
            entries += [
                Contender(batch, f"budget {budget}", paper, with_budget(paper, budget, _default_depth(loaded, paper)))
                for paper in papers
                if paper != "chain"  # its budget is its depth
            ]
        for paper in papers:
            entries.append(Contender(batch, "best for this machine", paper, _best_method(loaded, replay, paper, batch)))
            advance(1 / len(papers) / len(batches))
    return entries


def _can_run(loaded: LoadedModel, paper: str) -> bool:
    try:
        loaded.engine(parse_method(paper))
    except DraftwoodError as error:
        warn(f"{paper} is left out: {error}")
        return False
    return True


def _default_depth(loaded: LoadedModel, paper: str) -> int:
    block = loaded.drafter.block_depth
    return min(block, 8) if block and paper in ("eagle", "cast") else block or 8


def _best_method(loaded: LoadedModel, replay: Benchmark, paper: str, batch: int) -> str:
    @cache
    def speed(method: str) -> float:
        trials = replay.run({method: loaded.engine(parse_method(method), batch)}, batch, lambda _: None)
        seconds = sum(sum(trial.seconds.values()) for trial in trials)
        return sum(trial.tokens for trial in trials) / seconds if seconds else 0.0

    verify = loaded.costs().verify
    block = loaded.drafter.block_depth
    depths = sorted({min(depth, block or depth) for depth in _DEPTHS})
    depth = depths[-1] if block else _default_depth(loaded, paper)
    cheap = [each for each in _BUDGETS if verify(batch * (each + 1), batch) <= _CHEAP_PASS * verify(batch, batch)]
    budget = max([2, *cheap])
    best = _search(
        [MAX_DEPTH] if paper == "chain" else _BUDGETS,  # a chain's size is its depth
        depths,
        MAX_DEPTH if paper == "chain" else budget,
        min(depth, budget),
        lambda budget, depth: speed(with_budget(paper, budget, depth)),
    )
    return with_budget(paper, *best)


def _search(
    budgets: Sequence[int], depths: Sequence[int], budget: int, depth: int, speed: Callable[..., float]
) -> tuple[int, int]:
    """Climb the depth and the budget in turn, until neither moves. No tree is deeper than its budget."""
    before = None
    while (budget, depth) != before:
        before = (budget, depth)
        usable = [each for each in depths if each <= budget]
        depth = _climb(usable, max(each for each in usable if each <= depth), partial(speed, budget))
        budget = _climb(budgets, budget, partial(speed, depth=depth))
    return budget, depth


def _climb(values: Sequence[int], start: int, speed: Callable[[int], float]) -> int:
    """Step to the faster neighbour until there is none."""
    at = values.index(start)
    while True:
        neighbours = [index for index in (at, at - 1, at + 1) if 0 <= index < len(values)]
        if (best := max(neighbours, key=lambda index: speed(values[index]))) == at:
            return values[at]
        at = best
