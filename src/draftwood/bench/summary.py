"""Summarising trials: speedups with confidence intervals, tokens per round, and time per stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftwood.bench.trials import BASELINE, Trial
from draftwood.core.intervals import ratio_interval
from draftwood.engine.step import STAGES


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
    )
