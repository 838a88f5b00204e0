"""The interface of a drafter, and `Round`, through which a method calls it.

A drafter says which children a node might have. A method decides which nodes to ask about, and which to verify.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from draftwood.core.arrays import Activations, Bools, Floats, Ints
from draftwood.core.drafting import Children, Level, Query
from draftwood.core.grammar_drafts import GrammarLookahead, constrained_children
from draftwood.core.ngrams import NgramIndex
from draftwood.core.prediction import Prediction
from draftwood.core.sampling import ResolvedParams
from draftwood.core.tree import Tree

if TYPE_CHECKING:
    from draftwood.cache.kv_cache import SequenceCache
    from draftwood.costs.table import Costs

DEFAULT_DEPTH = 8
Emitted = Sequence[Sequence[int]]  # by request: the tokens that a round emitted


@dataclass(frozen=True)
class DraftRequest:
    """What drafters and methods may read of a request. A new one is made for every round."""

    tokens: Sequence[int]  # the prompt and the output so far; the last one is the root
    state: Any  # from the drafter's `open`
    max_depth: int  # a deeper draft token could never be emitted
    # The engine's own, for the built-in methods and drafters.
    sampling: ResolvedParams | None = None
    ngrams: NgramIndex = field(default_factory=NgramIndex)
    scratch: dict[object, Any] = field(default_factory=dict, compare=False)  # each drafter's state for this round
    target_sequence: "SequenceCache | None" = None  # with the keys and values of every token but the root
    prediction: Prediction | None = None
    grammar: GrammarLookahead | None = None
    # What a drafter learns from one request may reach another only if their `memory` is equal. Otherwise the count of
    # accepted tokens would tell one client about another's text.
    memory: Hashable = None

    @property
    def temperature(self) -> float:
        return self.sampling.temperature if self.sampling else 0.0


class Drafter(ABC):
    """Proposes children. A round may never be verified, so drafting must not change what later rounds propose."""

    name: str = "custom"
    feature_layers: tuple[int, ...] = ()  # for `observe`: j is the target's residual stream after j layers
    block_depth: int | None = None  # set if `begin` drafts a whole block of this depth, and nothing deeper
    hidden_size: int = 0  # set if it can give `Children.hidden`
    window: float = np.inf  # the most tokens that it attends to, which caps its context in the cost table
    # The rest are for the built-in drafters.
    checkpoint_folder: Path | None = None
    kv_pages: float = np.inf  # the capacity of its own KV cache
    drafts_from_ngrams = False  # if so, it suits every model, and `auto` adds no n-gram drafts of its own
    capturable = False  # whether its levels can be drafted inside a CUDA graph
    target_top_k = 0  # set it to have `observe_target` called

    def open(self) -> Any:
        """Make the state of a new request."""
        return None

    def observe(self, state: Any, tokens: Sequence[int], features: Activations | None) -> None:  # noqa: B027
        """Take tokens that the target has committed, with the outputs of `feature_layers` side by side."""

    @abstractmethod
    def begin(self, requests: Sequence[DraftRequest], query: Query) -> Children:
        """Start a round: the children of each request's root, as a level of one node."""

    @abstractmethod
    def expand(self, requests: Sequence[DraftRequest], level: Level, query: Query) -> Children:
        """The children of the live nodes of `level`, which lies one below the level asked about last."""

    def end_drafting(self, requests: Sequence[DraftRequest]) -> None:  # noqa: B027
        """The round's trees are built, and verification comes next."""

    def backlog(self, request: DraftRequest) -> int:
        """Tokens that the next `begin` must prefill beyond the usual few. Each is priced as a row of `expand`."""
        return 0

    def fertility(self, request: DraftRequest) -> float:
        """How many of its own tokens it has lately needed for each of the target's."""
        return 1.0

    def fork(self, state: Any, tokens: Sequence[int]) -> Any:
        """The state of a new request that starts with `tokens`, the first of those that `state` has observed.

        A drafter that reads features and does not define this works, but its requests reuse no prefixes.
        """
        if self.feature_layers:
            raise NotImplementedError
        forked = self.open()
        self.observe(forked, tokens, None)
        return forked

    def close(self, state: Any) -> None:  # noqa: B027
        """Free a request's state."""

    def identity(self) -> object:
        """Whatever decides this drafter's speed, as JSON values. Cost tables are stored under it."""
        return f"{type(self).__module__}.{type(self).__qualname__}"

    def observe_target(self, request: DraftRequest, tree: Tree, top_tokens: Ints, top_logprobs: Floats) -> None:  # noqa: B027
        """Take the target's best `target_top_k` tokens at every node of the request's verified tree."""

    def mark_evictable(self, state: Any) -> None:  # noqa: B027
        """The request has ended, and its state is kept only for `fork`. Its memory may be taken back if needed."""

    def for_new_engine(self) -> "Drafter":
        """A drafter that learns from outputs returns a fresh one, so that a benchmark's engines share no answers."""
        return self

    def for_profiling(self) -> "Drafter":
        """A drafter that takes several passes for a level returns one that takes a single such pass."""
        return self


@dataclass
class Round:
    """What a method builds one round's trees from."""

    drafter: Drafter
    requests: Sequence[DraftRequest]
    costs: "Costs | None" = None  # present if the method `needs_costs`
    other_rows: int = 0  # prefill rows that share the target pass
    draft_wall_seconds: float = 0.0  # seconds spent in the drafter
    draft_rows: list[int] = field(default_factory=list)  # rows of each drafter step so far
    level_passes: list[int] = field(default_factory=list)  # how many of those steps each level took
    first_draft_tokens: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # each root's best child, or -1
    # Called after verification. A built-in method learns only here, so a tree that is never verified changes nothing.
    reviewers: list[Callable[[Emitted], None]] = field(default_factory=list)
    # The same requests with another drafter, if the method hands the round to that one. The plan then runs on it.
    delegate: "Round | None" = None

    def __post_init__(self) -> None:
        # The mean number of tokens in a request's KV cache.
        self.context = sum(len(request.tokens) - 1 for request in self.requests) / len(self.requests)

    def begin(self, query: Query) -> Children:
        started = time.perf_counter()
        children = self.drafter.begin(self.requests, query)
        self.draft_wall_seconds += time.perf_counter() - started
        self._count_passes(children.pass_rows or [self.batch])
        children = self._constrained(children, np.zeros((self.batch, 1, 0), np.int64), np.ones((self.batch, 1), bool))
        self.first_draft_tokens = np.where(children.logprobs[:, 0, 0] > -np.inf, children.tokens[:, 0, 0], -1)
        if children.skipped is not None:
            self.first_draft_tokens = np.where(children.skipped[:, 0], -1, self.first_draft_tokens)
        return children

    def expand(self, level: Level, query: Query) -> Children:
        started = time.perf_counter()
        children = self.drafter.expand(self.requests, level, query)
        self.draft_wall_seconds += time.perf_counter() - started
        if query.corrected or not self.drafter.block_depth:  # otherwise `begin` has done all the work
            self._count_passes([int(level.live.sum())] if children.pass_rows is None else children.pass_rows)
        return self._constrained(children, level.paths, level.live)

    def _constrained(self, children: Children, paths: Ints, live: Bools) -> Children:
        """The children after each request's grammar is applied."""
        if not any(request.grammar for request in self.requests):
            return children
        shape = (*live.shape, children.tokens.shape[2])
        tokens = np.broadcast_to(children.tokens, shape).copy()
        logprobs = np.broadcast_to(children.logprobs, shape).copy()
        # A drafter could not expand a forced child of a node that it has skipped.
        for node in map(tuple, np.argwhere(children.expanded(live)).tolist()):
            if grammar := self.requests[node[0]].grammar:
                tokens[node], logprobs[node] = constrained_children(
                    grammar, paths[node].tolist(), tokens[node], logprobs[node]
                )
        looked_ahead = children.looked_ahead
        if looked_ahead is not None:  # the grammar has reordered the children
            looked_ahead = ((tokens[..., None] == children.tokens[:, :, None]) & looked_ahead[:, :, None]).any(3)
        return replace(children, tokens=tokens, logprobs=logprobs, looked_ahead=looked_ahead)

    def _count_passes(self, pass_rows: Sequence[int]) -> None:
        self.draft_rows += filter(None, pass_rows)
        self.level_passes.append(len(pass_rows))

    def review(self, emitted: Emitted) -> None:
        for reviewer in self.reviewers:
            reviewer(emitted)

    def close(self) -> None:
        """Drop the drafter's and the method's state, whose reference cycles would keep logits until the next GC."""
        self.reviewers.clear()
        for request in self.requests:
            request.scratch.clear()

    @property
    def acting(self) -> "Round":
        """The round that really drafts: the delegate if there is one, else this one."""
        return self.delegate or self

    @property
    def batch(self) -> int:
        return len(self.requests)

    def depth(self, wanted: int | None = None) -> int:
        """How deep to draft: `wanted`, capped at the drafter's block. By default, the whole block or 8."""
        block = self.drafter.block_depth
        return min(wanted, block or wanted) if wanted else block or DEFAULT_DEPTH

    def root_only(self) -> list[Tree]:
        return [Tree.root_only(request.tokens[-1]) for request in self.requests]

    def verify_seconds(self, guesses: ArrayLike) -> Floats:
        """The price of the target pass with this many draft tokens over the whole batch."""
        return self._verify_prices(np.add(guesses, len(self.requests) + self.other_rows))

    def begin_seconds(self) -> float:
        return float(self.table.begin(self.batch, self.batch, min(self.context, self.drafter.window)))

    def expand_seconds(self, nodes: ArrayLike) -> Floats:
        return self._expand_prices(nodes)

    def drafted_seconds(self) -> float:
        """The price of the drafter steps taken so far."""
        if not self.draft_rows:
            return 0.0
        roots, *steps = self.expand_seconds([self.batch, *self.draft_rows]).tolist()
        return self.begin_seconds() + float(sum(steps) - roots)

    @cached_property
    def _verify_prices(self) -> Callable[[ArrayLike], Floats]:
        return self.table.verify.at(len(self.requests), self.context)

    @cached_property
    def _expand_prices(self) -> Callable[[ArrayLike], Floats]:
        return self.table.expand.at(self.batch, min(self.context, self.drafter.window))

    @property
    def table(self) -> "Costs":
        """The cost table."""
        if self.costs is None:
            raise RuntimeError("a method that prices its trees must set needs_costs")
        return self.costs
