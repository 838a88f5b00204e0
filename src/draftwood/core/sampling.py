"""Choosing the target's next token.

A draw is the argmax of the scores plus Gumbel noise, and the noise is a hash of seed, choice index, position
and token. There is no generator state, so the text cannot depend on how the work was split into rounds.
"""

import math
import secrets
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.errors import DraftwoodError
from draftwood.core.grammar_drafts import GrammarLookahead
from draftwood.core.params import SamplingParams
from draftwood.core.tree import Tree

GREEDY_BELOW = 1e-5
_UINT64_MASK = 2**64 - 1
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15  # the increment of SplitMix64
SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # the shifts and multipliers of SplitMix64


def noise_key(*parts: int) -> int:
    key = 0
    for part in parts:
        key = (key + part + SPLITMIX_INCREMENT) & _UINT64_MASK
        for shift, multiplier in SPLITMIX_ROUNDS:
            key = (key ^ key >> shift) * multiplier & _UINT64_MASK
        key ^= key >> 31
    return key


def gumbel_noise(keys: ArrayLike, tokens: Ints) -> Floats:
    """The noise for `tokens`. Each of `keys` hashes a seed, a choice and a position, and they broadcast."""
    words = tokens.astype(np.uint64) * np.uint64(SPLITMIX_INCREMENT) + np.asarray(keys, np.uint64)
    for shift, multiplier in SPLITMIX_ROUNDS:
        words ^= words >> np.uint64(shift)
        words *= np.uint64(multiplier)
    uniform = ((words >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52  # strictly between 0 and 1
    noise: Floats = -np.log(-np.log(uniform))
    return noise


def non_finite_logits_error() -> DraftwoodError:
    return DraftwoodError("The model's logits are not finite. Its weights may be damaged; try dtype float32.")


def best_tokens(scores: Floats, count: int) -> Ints:
    """The `count` highest, best first; the lower id wins a tie."""
    contenders = np.flatnonzero(scores >= _kth_largest(scores, count))
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]


def _kth_largest(scores: Floats, rank: int) -> float:
    index = max(0, len(scores) - rank)
    return float(np.partition(scores, index)[index])


def log_sum_exp(logits: Floats) -> float:
    peak = float(logits.max())
    return peak + float(np.log(np.exp(logits - peak).sum()))


def token_logprobs(logits: Floats, normalizer: float, token: int, alternatives: int) -> dict[int, float]:
    """The model's own log-probabilities, before any penalty or temperature: `token` first, then the best."""
    tokens = [token, *best_tokens(logits, alternatives).tolist()] if alternatives else [token]
    return {listed: float(logits[listed]) - normalizer for listed in tokens}


class Constraint(Protocol):
    """A grammar's state for one request."""

    @property
    def ready(self) -> bool:
        """False while its next mask is being computed in the background."""

    @property
    def grammar(self) -> Any:
        """The `Grammar` that constrains the next token, if one does. Drafting looks ahead in it."""

    def allowed(self) -> Bools | None:
        """Which tokens may come next, or None if all may."""

    def advance(self, token: int) -> None: ...


class ResolvedParams(NamedTuple):
    """Sampling parameters with neutral values for those unset. With these, other code can reproduce a draw."""

    key: int  # a hash of the seed and the choice index
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float

    def key_at(self, position: int) -> int:
        return noise_key(self.key + position)


class Adjustments(NamedTuple):
    """What changes the logits before a draw, besides the repetition penalty and a grammar."""

    logit_bias: Mapping[int, float]
    frequency_penalty: float
    presence_penalty: float
    num_output_tokens: int  # these two penalties count only the output, not the prompt
    window: int  # unless it is 0, all three penalties count just this many last tokens instead
    end_tokens: Sequence[int]
    min_tokens_left: int  # end tokens are forbidden for this many more tokens


class Sampler:
    """Chooses one request's tokens, in order. It sees only what was emitted, never a draft token."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        choice: int = 0,
        constraint: Constraint | None = None,
    ):
        self._params, self._constraint = params, constraint
        self.num_logprobs = params.logprobs or 0  # alternatives to report
        self.resolved = ResolvedParams(
            key=noise_key(secrets.randbits(64) if params.seed is None else params.seed, choice),
            temperature=params.temperature if params.temperature and params.temperature >= GREEDY_BELOW else 0.0,
            top_k=max(0, params.top_k or 0),
            top_p=1.0 if params.top_p is None else params.top_p,
            min_p=params.min_p or 0.0,
            repetition_penalty=params.repetition_penalty or 1.0,
        )
        self._end_tokens = list(end_tokens)
        self._prompt_length = self._position = len(prompt)
        self._earliest_end = len(prompt) + (params.min_tokens or 0)
        self._seen = set(prompt)
        self._output_counts: Counter[int] = Counter()
        self._window = deque(prompt, min(params.repeat_last_n or 0, 2**31))
        penalized = params.frequency_penalty or params.presence_penalty or params.repetition_penalty not in (None, 1)
        self._adjusts = bool(constraint or params.logit_bias or penalized)

    def choose(self, logits: Floats) -> int:
        best = int(logits.argmax())  # a NaN counts as the highest
        if not math.isfinite(logits[best]):
            raise non_finite_logits_error()
        scores = self._adjusted(logits) if self._adjusts or self._position < self._earliest_end else logits
        if self.resolved.temperature:
            return self._draw(scores)
        return best if scores is logits else int(scores.argmax())

    @property
    def ready(self) -> bool:
        """Whether `choose` would not have to wait."""
        return self._constraint is None or self._constraint.ready

    def grammar_lookahead(self, text: Sequence[int]) -> GrammarLookahead | None:
        """For drafting what follows the text so far, if a grammar constrains that."""
        grammar = self._constraint and self._constraint.grammar
        return grammar.lookahead(text, ends_answer=grammar is self._constraint) if grammar else None

    @property
    def constrained(self) -> bool:
        return self._constraint is not None

    def allowed(self) -> Bools | None:
        """Which tokens may come next, or None if all may."""
        return self._constraint.allowed() if self._constraint else None

    @property
    def adjustments(self) -> Adjustments:
        return Adjustments(
            logit_bias=self._params.logit_bias or {},
            frequency_penalty=self._params.frequency_penalty or 0.0,
            presence_penalty=self._params.presence_penalty or 0.0,
            num_output_tokens=self._position - self._prompt_length,
            window=self._window.maxlen or 0,
            end_tokens=self._end_tokens,
            min_tokens_left=max(0, self._earliest_end - self._position) if self._end_tokens else 0,
        )

    def advance(self, token: int) -> None:
        if self._constraint:
            self._constraint.advance(token)
        self._position += 1
        self._seen.add(token)
        self._window.append(token)
        self._output_counts[token] += 1

    def _adjusted(self, logits: Floats) -> Floats:
        params, scores = self._params, logits.copy()
        if params.logit_bias:
            scores[list(params.logit_bias)] += np.fromiter(params.logit_bias.values(), np.float32)
        counted = Counter(self._window) if params.repeat_last_n else self._output_counts
        if (penalty := params.repetition_penalty) not in (None, 1):
            seen = np.fromiter(counted if params.repeat_last_n else self._seen, np.int64)
            scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        if params.frequency_penalty or params.presence_penalty:
            counts = np.fromiter(counted.values(), np.float32)
            penalties = counts * (params.frequency_penalty or 0) + (params.presence_penalty or 0)
            scores[list(counted)] -= penalties
        if (allowed := self.allowed()) is not None:
            scores[~allowed] = -np.inf
        if self._position < self._earliest_end:
            without_end = scores.copy()
            without_end[self._end_tokens] = -np.inf
            if without_end.max() > -np.inf:  # a grammar that is complete allows nothing but the end
                return without_end
        return scores

    def _draw(self, scores: Floats) -> int:
        """Filters apply in transformers' order: temperature, top-k, top-p, min-p."""
        sampling = self.resolved
        tokens = np.flatnonzero(scores >= (_kth_largest(scores, sampling.top_k) if sampling.top_k else -np.inf))
        logweights = (scores[tokens].astype(np.float64) - scores.max()) / sampling.temperature
        cut = np.log(sampling.min_p) if sampling.min_p else -np.inf
        if sampling.top_p < 1:
            cut = max(cut, _nucleus_cut(logweights, sampling.top_p))
        if cut > -np.inf:
            kept = logweights >= cut
            tokens, logweights = tokens[kept], logweights[kept]
        return int(tokens[(logweights + gumbel_noise(sampling.key_at(self._position), tokens)).argmax()])


def _nucleus_cut(logweights: Floats, top_p: float) -> float:
    """The lowest log-weight in the smallest set of best tokens that holds `top_p` of the mass."""
    weights = np.exp(logweights)
    total = weights.sum()
    # Tokens below this share cannot add up to the part left out, so they need no sorting.
    descending = -np.sort(-logweights[weights >= total * (1 - top_p) / len(weights) / 2])
    last = np.searchsorted(np.cumsum(np.exp(descending)), top_p * total)
    return float(descending[min(last, len(descending) - 1)])


class SamplingMetadata(NamedTuple):
    """One request's rows of the logits: one per node of its tree."""

    tree: Tree
    tokens: Sequence[int]  # the prompt and the output, up to the root
    pages: Sequence[int]
    sampler: Sampler


class SamplerOutput:
    """The logits on the host. A row is sampled only when acceptance reaches it, so penalties see no draft token."""

    def __init__(
        self,
        rows: Floats,
        top: tuple[Ints, Floats] | None = None,
        compacted: bool = False,
        normalizer: Callable[[Floats], float] = log_sum_exp,
    ) -> None:
        """`top` has the target's best tokens for each row, and their log-probabilities, if they were asked for.

        `compacted` is whether the accepted paths' keys and values have already been moved into place.
        """
        self.rows, self.top, self.compacted = rows, top, compacted
        self._normalizer = normalizer

    def wait(self) -> None:
        """Call this first. It waits for the device."""

    def finite(self, rows: slice = slice(None)) -> bool:
        """A NaN inside the model reaches all of a row, so it is enough to check one column."""
        return bool(np.isfinite(self.rows[rows, :1]).all())

    def choose(self, row: int, sampler: Sampler) -> tuple[int, dict[int, float]]:
        """The target's token at this row, and the log-probabilities that the request asked for."""
        logits = self.rows[row]
        token = sampler.choose(logits)
        return token, token_logprobs(logits, self._normalizer(logits), token, sampler.num_logprobs)

    def continues(self, row: int, sampler: Sampler) -> bool:
        """After `sampler` has advanced by this row's token: whether the child with that token may be accepted."""
        return True
