"""From trials to figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftwood.bench.trials import BASELINE, Trial
from draftwood.engine.loop import STAGES

FORMAT_VERSION = 1
_RESAMPLES = 2000


@dataclass(frozen=True)
class Figures:
    method: str
    batch: int
    category: str | None  # None covers every prompt
    tokens_per_second: float
    speedup: float
    interval: tuple[float, float] | None  # 95%, over prompts; None if there was only one batch of them
    tokens_per_round: float
    rows_per_round: float
    stage_seconds: dict[str, float]  # per pass
    identical: bool


def summarize(trials: Sequence[Trial]) -> list[Figures]:
    """For each batch size and method: every category at batch 1, then all prompts together."""
    figures = []
    for batch in dict.fromkeys(trial.batch for trial in trials):
        sized = [trial for trial in trials if trial.batch == batch]
        categories = list(dict.fromkeys(trial.category for trial in sized))
        for category in [*categories, None] if len(categories) > 1 else [None]:
            chosen = [trial for trial in sized if category in (None, trial.category)]
            plain = [trial for trial in chosen if trial.method == BASELINE]
            for method in dict.fromkeys(trial.method for trial in chosen):
                ours = [trial for trial in chosen if trial.method == method]
                if any(trial.tokens for trial in ours) and any(trial.tokens for trial in plain):
                    figures.append(_figures(ours, plain, category))
    return figures


def _figures(ours: list[Trial], plain: list[Trial], category: str | None) -> Figures:
    # [trials, 4]: our tokens and seconds, then the baseline's on the same prompts.
    pairs = np.array(
        [
            (a.tokens, sum(a.seconds.values()), b.tokens, sum(b.seconds.values()))
            for a, b in zip(ours, plain, strict=True)
            if a.tokens and b.tokens
        ]
    )
    totals = pairs.sum(axis=0)
    interval = None
    if len(pairs) > 1:
        drawn = pairs[np.random.default_rng(0).integers(len(pairs), size=(_RESAMPLES, len(pairs)))].sum(axis=1)
        low, high = np.quantile(drawn[:, 0] / drawn[:, 1] / (drawn[:, 2] / drawn[:, 3]), [0.025, 0.975])
        interval = float(low), float(high)
    rounds, passes = sum(trial.rounds for trial in ours), sum(trial.passes for trial in ours)
    return Figures(
        method=ours[0].method,
        batch=ours[0].batch,
        category=category,
        tokens_per_second=float(totals[0] / totals[1]),
        speedup=float(totals[0] / totals[1] / (totals[2] / totals[3])),
        interval=interval,
        tokens_per_round=sum(trial.tokens for trial in ours) / rounds,
        rows_per_round=sum(trial.rows for trial in ours) / rounds,
        stage_seconds={stage: sum(trial.seconds[stage] for trial in ours) / passes for stage in STAGES},
        identical=not any(trial.differing for trial in ours),
    )
