"""N-gram speculation inside the drafter, for a single request.

A small model's pass costs about as much for a few rows as for one. So each pass also takes an n-gram draft of what
follows its best node. Where the model then agrees with that draft, the next level needs no pass.
"""

from dataclasses import replace
from itertools import takewhile

import numpy as np

from draftwood.backends.base import TopLogprobs
from draftwood.core.arrays import Activations, Bools
from draftwood.core.batch import ForwardBatch
from draftwood.core.drafting import Children, DraftRequest, Level, Query
from draftwood.drafters.autoregressive import AutoregressiveDrafter
from draftwood.drafters.children import all_skipped, scatter
from draftwood.drafters.network import DraftRound

_MAX_LOOKAHEAD = 8

TreePath = tuple[int, ...]  # from the root down, the root left out


def lookahead_tokens(drafter: AutoregressiveDrafter, request: DraftRequest, query: Query, path: TreePath) -> list[int]:
    """Forced tokens or an n-gram draft, to follow `path`."""
    max_tokens = min(_MAX_LOOKAHEAD, request.max_depth - len(path) - 1)
    forced = request.grammar.forced(path)[: max(0, max_tokens)] if request.grammar else []
    drafted = forced or request.ngrams.continuation(request.tokens, path, query.lookahead_threshold, max_tokens)
    return list(takewhile(lambda token: token < drafter.draft_vocab_size, (token for token, _ in drafted)))


class LookaheadRound(DraftRound):
    def __init__(self, drafter: AutoregressiveDrafter, request: DraftRequest, query: Query) -> None:
        self._drafter, self._request, self._query = drafter, request, query
        self._parents: list[int] = []  # of the nodes in the drafter's KV cache, as in `SequenceSlice`
        self._nodes: dict[TreePath, int] = {(): -1}  # indices into `_parents`
        self._tops: dict[TreePath, TopLogprobs] = {}  # of the nodes that have been run

    def begin(self) -> Children:
        paths = self._paths_to_run([()])
        ready, outputs = self._drafter.catch_up([self._request], chains=[[path[-1] for path in paths[1:]]])
        if not outputs:
            return all_skipped(ready)
        self._add_nodes(paths[1:])
        self._store(paths, outputs[0])
        return self._children([()], ready, rows=len(paths))

    def expand(self, level: Level) -> Children:
        paths = list(map(tuple, level.paths[level.live].tolist()))
        sequence = self._request.state.sequence
        new = self._paths_to_run(paths)
        if not paths or (new and not sequence.reserve(sequence.length + len(self._parents) + len(new))):
            return all_skipped(level.live)
        if new:
            self._add_nodes(new)
            batch = ForwardBatch([sequence.slice([path[-1] for path in new], len(new), self._parents)])
            self._store(new, self._drafter.draft_level(batch, None)[0])
        return self._children(paths, level.live, rows=len(new))

    def _paths_to_run(self, paths: list[TreePath]) -> list[TreePath]:
        """Those of `paths` that have not been run, then the lookahead below the best of them."""
        missing = [path for path in paths if path not in self._tops]
        if missing:
            path = missing[0]
            for token in lookahead_tokens(self._drafter, self._request, self._query, path):
                missing.append(path := (*path, token))
        return missing

    def _add_nodes(self, paths: list[TreePath]) -> None:
        for path in paths:
            self._nodes[path] = len(self._parents)
            self._parents.append(self._nodes[path[:-1]])

    def _store(self, paths: list[TreePath], logits: Activations) -> None:
        top = self._drafter.top(logits, self._query.top_k)
        self._tops |= {path: TopLogprobs(*(each[row] for each in top)) for row, path in enumerate(paths)}

    def _children(self, paths: list[TreePath], nodes: Bools, rows: int) -> Children:
        """`paths` are those of the true entries of `nodes`."""
        top = TopLogprobs(*map(np.array, zip(*(self._tops[path] for path in paths), strict=True)))
        return replace(scatter(nodes, top), pass_rows=[rows] if rows else [])
