"""Drafters that take one forward pass for each level of the tree: small language models, EAGLE-3 and MTP."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from draftwood.backends.base import Ops, TopLogprobs, Value
from draftwood.core.arrays import Activations, Bools, Ints
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.core.drafting import Children, DraftRequest, Level, Query, Round
from draftwood.core.plan import DeviceTrees, Plan
from draftwood.drafters.children import all_skipped, row_numbers, scatter
from draftwood.drafters.network import DraftRound, NetworkDrafter

if TYPE_CHECKING:
    from draftwood.drafters.device.steps import AutoregressiveGrower

Ranker = Callable[[Activations, int], TopLogprobs]


class AutoregressiveDrafter(NetworkDrafter):
    """Each of its passes gives logits and hidden states."""

    draft_vocab_size: int  # only this many of its logits count
    target_ids: Ints | None = None  # the target's id for each of those, if it differs

    @abstractmethod
    def draft_level(self, batch: ForwardBatch, parent_hidden: Activations | None) -> list[Activations]:
        """One pass over draft nodes. A drafter that reads features gets each parent's hidden state in their place."""

    def level_network(self, ops: Ops, parent_hidden: Value) -> Sequence[Value]:
        """`draft_level` as a function over `Ops`, if it `grows_on_device`."""
        raise NotImplementedError

    def input_tokens(self, request: DraftRequest, start: int, stop: int) -> Sequence[int]:
        """A drafter that reads features pairs those of position t with the token at t + 1."""
        shift = 1 if self.feature_layers else 0
        return request.tokens[start + shift : stop + shift]

    def top(self, logits: Activations, count: int) -> TopLogprobs:
        top = self.backend.top_logprobs(logits, count, self.draft_vocab_size)
        return top if self.target_ids is None else top._replace(tokens=self.target_ids[top.tokens])

    def ranker(self, requests: Sequence[DraftRequest]) -> Ranker:
        """The function that turns one round's outputs into each row's best tokens."""
        return self.top

    def new_round(self, requests: Sequence[DraftRequest], query: Query) -> DraftRound:
        return _LevelRound(self, requests, query)

    def grow_on_device(self, round: Round, plan: Plan) -> DeviceTrees | None:
        if not self.grows_on_device:
            return None
        ready, outputs = self.catch_up(round.requests)
        return self._grower.grow(round, plan, *outputs) if ready.all() else None

    @cached_property
    def _grower(self) -> "AutoregressiveGrower":
        from draftwood.drafters.device.steps import AutoregressiveGrower

        return AutoregressiveGrower(
            self.device_executor, self.cache, self.level_network, self.draft_vocab_size, self.target_ids
        )


class _LevelRound(DraftRound):
    def __init__(self, drafter: AutoregressiveDrafter, requests: Sequence[DraftRequest], query: Query) -> None:
        self._drafter, self._requests, self._query, self._rank = drafter, requests, query, drafter.ranker(requests)
        # By request: the nodes in the drafter's KV cache, as in `SequenceSlice.parents`, and which of them each column
        # of the last level is.
        self._parents: list[list[int]] = [[] for _ in requests]
        self._last_level = [{0: -1} for _ in requests]
        # The hidden states of the last level, and each node's row among them.
        self._hidden: Activations = None
        self._hidden_rows = np.zeros(0, np.int64)

    def begin(self) -> Children:
        return self._children(*self._drafter.catch_up(self._requests))

    def expand(self, level: Level) -> Children:
        slices, placed = self._place(level)
        if not slices:
            return all_skipped(placed)
        parent_hidden = None
        if self._drafter.feature_layers:
            parent_hidden = self._hidden[self._hidden_rows[np.nonzero(placed)[0], level.parents[placed]]]
        return self._children(placed, self._drafter.draft_level(ForwardBatch(slices), parent_hidden))

    def _place(self, level: Level) -> tuple[list[SequenceSlice], Bools]:
        """Reserve room for the level's nodes, and say which got it. Where the cache is full, the rest stay leaves."""
        slices, placed = [], np.zeros_like(level.live)
        for index, (request, parents) in enumerate(zip(self._requests, self._parents, strict=True)):
            sequence, first = request.state.sequence, len(parents)
            start, columns = sequence.length + first, np.flatnonzero(level.live[index])
            columns = columns[: sequence.room(start + len(columns)) - start]
            parents += [self._last_level[index][parent] for parent in level.parents[index, columns].tolist()]
            self._last_level[index] = {column: first + offset for offset, column in enumerate(columns.tolist())}
            if len(columns):
                sequence.reserve(start + len(columns))
                slices.append(sequence.slice(level.tokens[index, columns].tolist(), len(columns), parents))
                placed[index, columns] = True
        return slices, placed

    def _children(self, nodes: Bools, outputs: list[Activations]) -> Children:
        if not outputs:
            return all_skipped(nodes)
        (logits, self._hidden), self._hidden_rows = outputs, row_numbers(nodes)
        hidden = self._drafter.backend.to_host(self._hidden) if self._query.hidden else None
        return scatter(nodes, self._rank(logits, self._query.top_k), hidden)
