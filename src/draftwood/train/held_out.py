"""Tokens per round (the acceptance length) on prompts that a drafter was not trained on.

The drafter runs as at inference. The target's answers are known, so its passes are replayed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from draftwood.core.params import SamplingParams
from draftwood.engine.engine import Engine
from draftwood.engine.replay import ReplayedRequest, ReplayRunner
from draftwood.loading.loaded import LoadedModel
from draftwood.methods import parse_method
from draftwood.train.answers import AnswerStore
from draftwood.train.mix import EncodedPrompt

_METHODS = ("chain", "dominotree:budget=16")


def tokens_per_round(
    loaded: LoadedModel, store: AnswerStore, items: Sequence[EncodedPrompt]
) -> list[dict[str, object]]:
    """A row for all prompts, whose category is None, and then one for each category."""
    params = SamplingParams(temperature=0, max_tokens=store.max_tokens)
    totals = defaultdict[str | None, Counter[str]](Counter)  # by category: prompts, tokens, and each method's rounds
    for item in items:
        answer = store.load(item.tokens)
        known, features = answer.tokens.tolist(), answer.features.float().numpy()
        counts = {"prompts": 1, "tokens": len(answer.top_tokens) - 1}  # prefill yields the first token
        for method in _METHODS:
            engine = Engine(ReplayRunner(loaded.target, loaded.cache), loaded.drafter, parse_method(method))
            request = ReplayedRequest(known, answer.prompt_length, params, loaded.context, features)
            engine.add(request)
            while engine.busy:
                engine.step().checked()
            counts[method] = request.stats.rounds
        for category in (None, item.category):
            totals[category].update(counts)
    return [
        {"category": category, "prompts": total["prompts"]}
        | {method: round(total["tokens"] / total[method], 3) for method in _METHODS}
        for category, total in sorted(totals.items(), key=lambda pair: -pair[1]["prompts"])
    ]


def held_out_table(rows: Iterable[Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The headings and cells that show the rows of `tokens_per_round`."""
    cells = [
        [
            "all" if row["category"] is None else row["category"],
            str(row["prompts"]),
            *(f"{row[method]:.2f}" for method in _METHODS),
        ]
        for row in rows
    ]
    return ["category", "prompts", *_METHODS], cells
