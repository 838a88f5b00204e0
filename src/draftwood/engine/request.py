"""One generation's state."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from draftwood.core.arrays import Floats
from draftwood.core.drafting import DraftRequest
from draftwood.core.errors import DraftwoodError
from draftwood.core.params import SamplingParams
from draftwood.core.repeats import Repeats
from draftwood.core.sampling import Constraint, Sampler, token_logprobs


@dataclass
class Stats:
    """Counts and times of one generation. Prefill yields the first token; rounds yield the rest."""

    prompt_tokens: int = 0
    reused_tokens: int = 0  # of the prompt, found in the cache
    tokens: int = 0
    rounds: int = 0
    drafted: int = 0  # guesses verified
    accepted: int = 0  # guesses emitted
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
    ) -> None:
        """`on_token` sees each token other than an end token, and returns true to stop there."""
        self.tokens = list(prompt)  # the output is appended
        self.logprobs: list[dict[int, float]] = []
        self.finish_reason: str | None = None
        self.error: Exception | None = None  # if the reason is "error"
        self.stats = Stats(prompt_tokens=len(prompt))
        self.max_length = min(context, len(prompt) + (params.max_tokens or context))
        self.sampler = Sampler(params, prompt, end_tokens, choice, constraint)
        self.alternatives = params.logprobs or 0
        self._end_tokens, self._on_token = end_tokens, on_token
        # Held while running.
        self.pages: list[int] = []
        self.cached = 0  # tokens whose keys and values are in the cache
        self.draft_state: Any = None
        self._repeats = Repeats()

    @property
    def output(self) -> list[int]:
        return self.tokens[self.stats.prompt_tokens :]

    @property
    def decoding(self) -> bool:
        return self.stats.tokens > 0 and self.cached == len(self.tokens) - 1

    @property
    def max_depth(self) -> int:
        """The deepest guess that would save a pass."""
        return self.max_length - len(self.tokens) - 1

    def for_drafting(self) -> DraftRequest:
        return DraftRequest(self.tokens, self.draft_state, self.max_depth, self.sampler.recipe, self._repeats)

    def emit(self, logits: Floats) -> int | None:
        """Choose and append the next token. Returns it, or None if it was the last."""
        try:
            token = self.sampler.choose(logits)
        except DraftwoodError as error:
            self.fail(error)
            return None
        return self.take(token, token_logprobs(logits, token, self.alternatives))

    def fail(self, error: Exception) -> None:
        """It concerns this request alone, and the batch goes on."""
        self.finish_reason, self.error = "error", error

    def take(self, token: int, logprobs: dict[int, float]) -> int | None:
        """`emit`, for a token that is already chosen."""
        try:
            self.sampler.advance(token)
        except DraftwoodError as error:
            self.fail(error)
            return None
        self.tokens.append(token)
        self.logprobs.append(logprobs)
        self.stats.tokens += 1
        if token in self._end_tokens or (self._on_token is not None and self._on_token(token)):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        return None if self.finish_reason else token
