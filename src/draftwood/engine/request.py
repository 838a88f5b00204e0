"""One generation's state."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from draftwood.cache.kv_cache import SequenceCache
from draftwood.core.arrays import Floats
from draftwood.core.errors import DraftwoodError
from draftwood.core.ngrams import NgramIndex
from draftwood.core.params import SamplingParams
from draftwood.core.prediction import Prediction
from draftwood.core.sampling import (
    Constraint,
    Sampler,
    SamplerOutput,
    SamplingMetadata,
    non_finite_logits_error,
    token_logprobs,
)
from draftwood.core.tree import Tree
from draftwood.drafters.base import DraftRequest
from draftwood.engine.prefixes import Scope, Text


@dataclass
class Stats:
    """Counts and times of one generation. Prefill yields the first token; rounds yield the rest."""

    prompt_tokens: int = 0
    reused_tokens: int = 0  # of the prompt, found in the prefix cache
    tokens: int = 0
    rounds: int = 0
    drafted: int = 0  # draft tokens verified
    accepted: int = 0  # draft tokens accepted
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    tokens_per_round: float = 1.0
    tokens_per_second: float = 0.0  # after the first token

    def add_round(self, seconds: float, drafted: int, accepted: int) -> None:
        self.rounds += 1
        self.drafted += drafted
        self.accepted += accepted
        self.decode_seconds += seconds
        self.tokens_per_round = (self.tokens - 1) / self.rounds
        self.tokens_per_second = (self.tokens - 1) / self.decode_seconds


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        end_tokens: Collection[int],
        context: int,
        on_token: Callable[[int], bool] | None = None,
        choice: int = 0,
        constraint: Constraint | None = None,
        prediction: Sequence[int] = (),
    ) -> None:
        """`on_token` sees each token other than an end token, and returns true to stop there."""
        self.tokens = list(prompt)  # the output is appended
        self.group: Hashable = None  # the same for all that came in one call, such as a request's `n` choices
        self.scope: Scope | None = None
        self.branch_points: Sequence[int] | None = None  # for a chat: where later prompts are likely to leave this one
        self.memory: Hashable = None  # see `DraftRequest`
        self.logprobs: list[dict[int, float]] = []
        # If they were asked for, an entry for each token of the prompt by the time that its prefill ends.
        self.prompt_logprobs: list[dict[int, float] | None] | None = None if params.prompt_logprobs is None else [None]
        self.finish_reason: str | None = None
        self.error: Exception | None = None  # if the reason is "error"
        self.failed_in_engine = False  # the error came from an engine step, not this request's sampling
        self.stats = Stats(prompt_tokens=len(prompt))
        self.max_length = min(context, len(prompt) + (context if params.max_tokens is None else params.max_tokens))
        self.sampler = Sampler(params, prompt, end_tokens, choice, constraint)
        self._end_tokens = end_tokens
        self._on_token = on_token
        self.defers_stops = False  # if so, `on_token` sees new tokens only in `check_stops`
        self._checked = len(prompt)  # how many tokens have been checked
        self._ngrams = NgramIndex()
        self._prompt_alternatives = params.prompt_logprobs or 0
        self._prediction = Prediction(prediction, len(prompt)) if prediction else None
        # Set only while the request is running.
        self._sequence: SequenceCache | None = None
        self.draft_state: Any = None

    def restrict(self, scope: Scope, shares_memory: bool) -> None:
        """Keep it apart from other clients' requests. With `shares_memory`, drafters learn across its whole scope."""
        self.scope = scope
        self.memory = scope.client if shares_memory else object()

    def text(self, whole: bool = False) -> Text:
        """For prefix caching. With `whole`, a match may end where the output now does."""
        ends = (self.stats.prompt_tokens, len(self.tokens)) if whole else (self.stats.prompt_tokens,)
        return Text(np.array(self.tokens), ends, self.scope)

    def attach(self, sequence: SequenceCache, draft_state: Any) -> None:
        self._sequence, self.draft_state = sequence, draft_state

    def detach(self) -> tuple[SequenceCache, Any]:
        held = self.sequence, self.draft_state
        self._sequence = self.draft_state = None
        return held

    @property
    def sequence(self) -> SequenceCache:
        assert self._sequence is not None, "the request is not running"
        return self._sequence

    @property
    def cached(self) -> int:
        """Tokens whose keys and values are in the cache."""
        return self._sequence.length if self._sequence else 0

    @property
    def output(self) -> list[int]:
        return self.tokens[self.stats.prompt_tokens :]

    @property
    def text_tokens(self) -> list[int]:
        """The output without its end token."""
        output = self.output
        return output[:-1] if output and output[-1] in self._end_tokens else output

    @property
    def first_unscored(self) -> int | None:
        """The first position whose logits the prompt's log-probabilities still need, if any."""
        scored = self.prompt_logprobs
        return len(scored) - 1 if scored is not None and len(scored) < self.stats.prompt_tokens else None

    @property
    def decoding(self) -> bool:
        return self.stats.tokens > 0 and self.cached == len(self.tokens) - 1

    @property
    def max_depth(self) -> int:
        """The deepest useful draft token: the target adds one more token, which must fit in `max_length` too."""
        return self.max_length - len(self.tokens) - 1

    def for_drafting(self) -> DraftRequest:
        sampling = self.sampler.resolved
        return DraftRequest(
            self.tokens,
            self.draft_state,
            self.max_depth,
            sampling,
            self._ngrams,
            target_sequence=self.sequence,
            prediction=self._prediction,
            grammar=self.sampler.grammar_lookahead(self.tokens),
            memory=self.memory,
        )

    def sampling_metadata(self, tree: Tree) -> SamplingMetadata:
        return SamplingMetadata(tree, self.tokens, self.sequence.pages, self.sampler)

    def fail(self, error: Exception, in_engine: bool = False) -> None:
        """End this request with an error. The rest of the batch continues."""
        self.finish_reason, self.error, self.failed_in_engine = "error", error, in_engine

    def score_prompt(self, logits: Floats, normalizer: Callable[[Floats], float]) -> None:
        """Take the logits of the positions from `first_unscored` on."""
        assert self.prompt_logprobs is not None
        if not np.isfinite(logits[:, 0]).all():
            self.fail(non_finite_logits_error())
            return
        for row, token in zip(logits, self.tokens[len(self.prompt_logprobs) :], strict=False):
            self.prompt_logprobs.append(token_logprobs(row, normalizer(row), token, self._prompt_alternatives))

    def finish_prefill(self, sampled: SamplerOutput, row: int) -> None:
        if len(self.tokens) < self.max_length and not self.error:
            self.emit(sampled, row)
        self.finish_reason = self.finish_reason or ("length" if len(self.tokens) >= self.max_length else None)

    def emit(self, sampled: SamplerOutput, first_row: int, node: int = 0) -> int | None:
        """Append the target's token at this node of the request's tree. Returns it, or None if the round ends here."""
        try:
            token, logprobs = sampled.choose(first_row + node, self.sampler)
            self.sampler.advance(token)
        except DraftwoodError as error:
            self.fail(error)
            return None
        self.tokens.append(token)
        self.logprobs.append(logprobs)
        self.stats.tokens += 1
        if token in self._end_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        if not self.defers_stops:
            self.check_stops()
        goes_on = not self.finish_reason and self.sampler.ready and sampled.continues(first_row + node, self.sampler)
        return token if goes_on else None

    def check_stops(self) -> int:
        """Show `on_token` the new tokens. If it stops at one, return how many were emitted after that."""
        while self._checked < len(self.tokens):
            token = self.tokens[self._checked]
            self._checked += 1
            if token not in self._end_tokens and self._on_token is not None and self._on_token(token):
                surplus = len(self.tokens) - self._checked
                self._checked = len(self.tokens)
                self.finish_reason, self.error = "stop", None
                return surplus
        return 0

    def drop_last_tokens(self, count: int) -> None:
        """Only for a request that has ended, since its sampler and KV cache are not rolled back."""
        del self.tokens[len(self.tokens) - count :], self.logprobs[len(self.logprobs) - count :]
        self.stats.tokens -= count
