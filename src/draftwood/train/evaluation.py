"""Evaluating a new drafter on prompts that it was not trained on.

For tokens per round (the acceptance length), the drafter runs as at inference. The target's answers are known, so its
passes are replayed.

That cannot tell whether the drafter is faster than its *rival*, the one that `drafter="auto"` chooses: drafters differ
in cost, and a replay gives `lookup` and an MTP head none of the target's predictions to learn from. So both really
decode, with the `auto` method, one request at a time. A machine's speed drifts within seconds, so they take turns round
by round on the same prompt. Everything after the first token is timed, and that includes the drafter's prefill, which
runs in the first round that it drafts for.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from draftwood.core.intervals import LEAST_SAMPLES, ratio_interval
from draftwood.core.params import SamplingParams
from draftwood.engine.engine import Engine
from draftwood.engine.replay import ReplayedRequest, ReplayRunner
from draftwood.engine.request import Stats
from draftwood.loading.drafter_choice import DrafterChoice
from draftwood.loading.loaded import LoadedModel
from draftwood.methods import parse_method
from draftwood.methods.auto import Auto
from draftwood.processing.input import InputProcessor
from draftwood.train.dataset import AnswerStore, digest
from draftwood.train.prompts import EncodedPrompt
from draftwood.weights.checkpoint import whole_digest

_METHODS = ("chain", "dominotree:budget=16")  # whose tokens per round are reported
_LEAST_TOKENS = 200  # for a verdict; over fewer, `auto` is still learning its costs and the drafter's acceptance rate
_TIME_SHARE = 0.05  # of the training run's minutes
_LEAST_SECONDS, _MOST_SECONDS = 30, 180
_WARM_UP_SHARE = 0.2  # the most of the time that the warm-up may take
_WANTED_PROMPTS = 10  # answers are shortened so that this many fit in the time
_SHORT_ANSWER = 32  # tokens: the warm-up's length, and the least that answers are shortened to
_TREE_TOKENS = 1024  # KV cache set aside for each request's draft tree
# An error in either cost table affects every prompt alike, so the interval over prompts does not cover it.
_MARGIN = 1.02

log = logging.getLogger("draftwood")


def tokens_per_round(
    loaded: LoadedModel, store: AnswerStore, items: Sequence[EncodedPrompt]
) -> list[dict[str, object]]:
    """A row for all prompts, whose category is None, and then one for each category."""
    params = SamplingParams(temperature=0, max_tokens=store.max_tokens)
    totals = defaultdict[str | None, Counter[str]](Counter)  # by category: prompts, tokens, and each method's rounds
    for item in items:
        answer = store.load(item.tokens)
        known = answer.tokens.tolist()
        features = answer.features.float().numpy()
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


@dataclass(frozen=True)
class Comparison:
    """The field names are keys in `training.json`."""

    rival: str
    unavailable: list[str]  # drafters that `auto` prefers to the rival, but could not load
    machine: str
    max_tokens: int  # of each answer
    pairs: list[list[float]]  # for each prompt: the new drafter's tokens and seconds, then the rival's

    @property
    def speeds(self) -> tuple[float, float]:
        """Tokens per second with the new drafter, and with the rival."""
        tokens, seconds, rival_tokens, rival_seconds = map(sum, zip(*self.pairs, strict=True))
        return tokens / seconds, rival_tokens / rival_seconds

    @property
    def tokens(self) -> int:
        """That were timed with the new drafter."""
        return int(sum(pair[0] for pair in self.pairs))

    @property
    def interval(self) -> tuple[float, float] | None:
        """Of the ratio of speeds, at 95%. None if too few prompts or tokens were timed."""
        return ratio_interval(self.pairs)[1] if self.tokens >= _LEAST_TOKENS else None

    @property
    def verdict(self) -> Literal["faster", "slower", "unclear"]:
        if not (interval := self.interval):
            return "unclear"
        return "faster" if interval[0] > _MARGIN else "slower" if interval[1] < 1 / _MARGIN else "unclear"

    def finding(self) -> str:
        """The verdict in words, with its figures."""
        rival = f"{self.rival}, the automatic drafter"
        count = len(self.pairs)
        too_few = (
            f"Unclear whether it beats {rival}: a verdict needs {LEAST_SAMPLES} prompts and {_LEAST_TOKENS} tokens, "
            f"but only {count} and {self.tokens} were timed."
        )
        if not count:
            return too_few
        ours, theirs = self.speeds
        interval = self.interval
        headlines = {
            "faster": f"Faster than {rival}.",
            "slower": f"Slower than {rival}.",
            "unclear": f"Unclear whether it beats {rival}: the difference is within the noise."
            if interval
            else too_few,
        }
        spread = " (95%: {:.2f} to {:.2f})".format(*interval) if interval else ""
        return (
            f"{headlines[self.verdict]} It decodes at {ours / theirs:.2f}x that speed{spread}: {ours:.1f} against "
            f"{theirs:.1f} tokens/s, on {count} unseen prompt{'s' * (count > 1)} with answers of up to "
            f"{self.max_tokens} tokens ({self.machine})."
        )


def comparison_checksum(comparison: Mapping[str, Any], weights: Path) -> str:
    """It changes with the figures, and with the drafter that they are from."""
    return digest(whole_digest([weights]), comparison)


def time_limit(run_minutes: float) -> float:
    """The seconds of decoding to spend after a training run of this length."""
    return min(max(_TIME_SHARE * 60 * run_minutes, _LEAST_SECONDS), _MOST_SECONDS)


def kv_tokens_needed(prompts: Iterable[Sequence[int]], max_tokens: int, context: int) -> int:
    """For both drafters to answer any one of these prompts at the same time."""
    return 2 * (min(max(map(len, prompts)) + max_tokens, context) + _TREE_TOKENS)


def compare_with_auto(
    loaded: LoadedModel,
    warm_up: Sequence[int],
    prompts: Sequence[Sequence[int]],
    params: SamplingParams,
    seconds: float,
) -> Comparison:
    """Time `loaded`'s drafter and its rival on as many of `prompts` as fit in `seconds`.

    `warm_up` is a further prompt, which is not timed. `params` needs a seed, so that both write the same text.
    """
    choice = DrafterChoice("auto", loaded.source)
    rival = loaded.with_drafter(choice.load(loaded.target, "auto"))
    models = loaded, rival
    # This measures any cost table that is missing, before the clock starts.
    token_seconds = sum(float(model.costs().verify(1, 1, len(warm_up))) for model in models)
    # A limit on tokens is fairer than stopping on the clock, since `auto` weighs a drafter's prefill against the limit.
    affordable = int(seconds / min(_WANTED_PROMPTS, len(prompts)) / token_seconds)
    max_tokens = min(max(affordable, _SHORT_ANSWER), params.max_tokens or loaded.context)

    log.info("Timing it against %s for up to %.0f seconds. Ctrl-C skips this.", rival.drafter.name, seconds)
    started = time.monotonic()
    short = replace(params, max_tokens=min(max_tokens, _SHORT_ANSWER))
    _decode_in_turns(models, [warm_up], short, started + _WARM_UP_SHARE * seconds)
    answers = _decode_in_turns(models, prompts, replace(params, max_tokens=max_tokens), started + seconds)
    pairs = [
        [ours.tokens - 1, ours.decode_seconds, theirs.tokens - 1, theirs.decode_seconds]
        for ours, theirs in answers
        if ours.rounds and theirs.rounds
    ]
    return Comparison(rival.drafter.name, choice.unavailable, loaded.target.backend.describe(), max_tokens, pairs)


def _decode_in_turns(
    models: tuple[LoadedModel, LoadedModel], prompts: Iterable[Sequence[int]], params: SamplingParams, deadline: float
) -> list[tuple[Stats, Stats]]:
    """Each model's figures for each prompt that both finish by `deadline`.

    The engines are new, so neither has learned from earlier answers. Each then learns from its own, as a server does.
    """
    answers: list[tuple[Stats, Stats]] = []
    inputs = InputProcessor(models[0])
    with closing(models[0].engine(Auto())) as first, closing(models[1].engine(Auto())) as second:
        for index, prompt in enumerate(prompts):
            requests = {engine: inputs.generation(prompt, params).request for engine in (first, second)}
            for engine, request in requests.items():
                engine.add(request)
            order = (second, first) if index % 2 else (first, second)  # for ties
            while busy := [engine for engine in order if engine.busy]:
                if time.monotonic() > deadline:
                    return answers
                min(busy, key=lambda engine: requests[engine].stats.tokens).step().checked()
            answers.append((requests[first].stats, requests[second].stats))
    return answers
