"""Drafters that take one forward pass for each level of the tree: small language models, EAGLE-3 and MTP."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from draftwood.backends.base import Ops, TopLogprobs, Value
from draftwood.core.arrays import Activations, Bools
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.core.drafting import Children, Level, Query
from draftwood.drafters.base import DraftRequest
from draftwood.drafters.draft_round import DraftRound, LevelStates, all_skipped, scatter
from draftwood.drafters.network import NetworkDrafter

# (A pass's outputs, the nodes that its rows belong to, a count) -> that many of each row's best tokens.
Ranker = Callable[[Activations, Bools, int], TopLogprobs]


class AutoregressiveDrafter(NetworkDrafter):
    """Each of its passes gives logits and hidden states."""

    @abstractmethod
    def draft_level(self, batch: ForwardBatch, parent_hidden: Activations | None) -> list[Activations]:
        """One pass over draft nodes. A drafter that reads features gets each parent's hidden state in their place."""

    def level_network(self, ops: Ops, parent_hidden: Value) -> Sequence[Value]:
        """`draft_level` as a function over `Ops`, if it is `capturable`."""
        raise NotImplementedError

    def top(self, logits: Activations, count: int) -> TopLogprobs:
        top = self.backend.top_logprobs(logits, count, self.draft_vocab_size)
        return top if self.target_ids is None else top._replace(tokens=self.target_ids[top.tokens])

    def ranker(self, requests: Sequence[DraftRequest]) -> Ranker:
        """The function that turns one round's outputs into each row's best tokens."""
        return lambda logits, nodes, count: self.top(logits, count)

    def new_round(self, requests: Sequence[DraftRequest], query: Query) -> DraftRound:
        return _LevelRound(self, requests, query)


class _LevelRound(DraftRound):
    _hidden: LevelStates  # of the last level, if the drafter reads features

    def __init__(self, drafter: AutoregressiveDrafter, requests: Sequence[DraftRequest], query: Query) -> None:
        self._drafter = drafter
        self._requests = requests
        self._query = query
        self._rank = drafter.ranker(requests)
        # By request: the nodes in the drafter's KV cache, as in `SequenceSlice.parents`, and which of them each column
        # of the last level is.
        self._parents: list[list[int]] = [[] for _ in requests]
        self._last_level = [{0: -1} for _ in requests]

    def begin(self) -> Children:
        return self._children(*self._drafter.catch_up(self._requests))

    def expand(self, level: Level) -> Children:
        slices, placed = self._place(level)
        if not slices:
            return all_skipped(placed)
        parent_hidden = self._hidden.of_parents(placed, level.parents) if self._drafter.feature_layers else None
        return self._children(placed, self._drafter.draft_level(ForwardBatch(slices), parent_hidden))

    def _place(self, level: Level) -> tuple[list[SequenceSlice], Bools]:
        """Reserve room for the level's nodes, and say which got it. Where the cache is full, the rest stay leaves."""
        slices = []
        placed = np.zeros_like(level.live)
        for index, (request, parents) in enumerate(zip(self._requests, self._parents, strict=True)):
            sequence = request.state.sequence
            first = len(parents)
            start = sequence.length + first
            columns = np.flatnonzero(level.live[index])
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
        logits, hidden = outputs
        if self._drafter.feature_layers:
            self._hidden = LevelStates(nodes, hidden)
        top = self._rank(logits, nodes, self._query.top_k)
        return scatter(nodes, top, self._drafter.backend.to_host(hidden) if self._query.hidden else None)
