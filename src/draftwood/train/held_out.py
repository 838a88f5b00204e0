"""Tokens per round on prompts that a drafter was not trained on.

The drafter runs as at inference. The target's answers are known, so its passes are replayed.
"""

from collections import Counter
from collections.abc import Sequence

from draftwood.core.params import SamplingParams
from draftwood.engine.engine import Engine
from draftwood.engine.replay import ReplayedRequest, ReplayRunner
from draftwood.loading.loaded import LoadedModel
from draftwood.methods import parse_method
from draftwood.train.answers import AnswerStore
from draftwood.train.mix import EncodedPrompt

METHODS = ("chain", "dominotree:budget=16")


def tokens_per_round(
    loaded: LoadedModel, store: AnswerStore, items: Sequence[EncodedPrompt]
) -> list[dict[str, object]]:
    """A row for all prompts, whose category is None, and then one for each category."""
    params, prompts = SamplingParams(temperature=0, max_tokens=store.max_tokens), Counter[str | None]()
    tokens, rounds = Counter[str | None](), {method: Counter[str | None]() for method in METHODS}
    for item in items:
        answer = store.load(item.tokens)
        known, features = answer.tokens.tolist(), answer.features.float().numpy()
        prompts.update([None, item.category])
        tokens.update(dict.fromkeys([None, item.category], len(answer.top_tokens) - 1))
        for method in METHODS:
            engine = Engine(ReplayRunner(loaded.target, loaded.cache), loaded.drafter, parse_method(method))
            request = ReplayedRequest(known, answer.prompt_length, params, loaded.context, features)
            engine.add(request)
            while engine.busy:
                engine.step().checked()
            rounds[method].update(dict.fromkeys([None, item.category], request.stats.rounds))
    return [
        {"category": category, "prompts": count}
        | {method: round(tokens[category] / rounds[method][category], 3) for method in METHODS}
        for category, count in prompts.most_common()
    ]
