"""Speculation inside a small model's own passes, so that one pass can give several levels of the tree.

Its pass costs about as much for a few rows as for one. So each pass also runs a guess at what follows its best node,
from the text's n-grams and the model's own earlier predictions. Where the model then agrees, the next level needs
no pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from draftwood.backends.base import TopLogprobs
from draftwood.core.arrays import Activations, Bools
from draftwood.core.batch import ForwardBatch
from draftwood.core.drafting import Children, Level, Query
from draftwood.core.ngrams import RECYCLED_CONTEXT, RecycledPredictions
from draftwood.drafters.autoregressive import AutoregressiveDrafter
from draftwood.drafters.base import DraftRequest
from draftwood.drafters.draft_round import DraftRound, all_skipped, scatter

_MAX_LOOKAHEAD = 8

TreePath = tuple[int, ...]  # from the root down, the root left out


class Top(NamedTuple):
    """The model's best tokens after one node."""

    tokens: list[int]
    logprobs: list[float]
    entropy: float


class PathRunner:
    """Runs one round's draft tokens through the model, and keeps the results. A node is named by its path."""

    def __init__(
        self, drafter: AutoregressiveDrafter, requests: Sequence[DraftRequest], query: Query, max_depth: float = np.inf
    ) -> None:
        self._drafter = drafter
        self._requests = requests
        self._query = query
        self._max_depth = max_depth
        self._recycled = query.recycled or RecycledPredictions()
        # By request. The nodes are those in the drafter's KV cache, with `parents` as in `SequenceSlice`.
        self._parents: list[list[int]] = [[] for _ in requests]
        self._nodes: list[dict[TreePath, int]] = [{(): -1} for _ in requests]
        self.tops: list[dict[TreePath, Top]] = [{} for _ in requests]
        self._pass_rows: list[int] = []

    def begin(self, chains: Sequence[TreePath]) -> tuple[Bools, dict[int, Activations]]:
        """Catch up, and run each request's root and the chain below it.

        Returns which requests are ready, as `catch_up` does, and their logits: of the root, then of the chain's nodes.
        """
        chains = [(*chain, *self._guess(index, chain)) for index, chain in enumerate(chains)]
        ready, outputs = self._drafter.catch_up(self._requests, chains=chains)
        run: list[tuple[int, TreePath]] = []
        logits = {}
        for index in np.flatnonzero(ready).tolist():
            paths = [chains[index][:length] for length in range(len(chains[index]) + 1)]
            self._add_nodes(index, paths[1:])
            self._requests[index].state.draft_nodes = self._nodes[index]
            logits[index] = outputs[0][len(run) : len(run) + len(paths)]
            run += [(index, path) for path in paths]
        if run:
            self._store(run, outputs[0])
            self._pass_rows[-1] += sum(self._requests[index].state.prefilled - 1 for index in logits)
        return ready, logits

    def run(self, wanted: dict[int, list[TreePath]]) -> bool:
        """At most one pass, for these nodes of each request, best first. False if none was missing and had room."""
        run: list[tuple[int, TreePath]] = []
        slices = []
        for index, paths in wanted.items():
            if not (missing := [path for path in dict.fromkeys(paths) if path not in self.tops[index]]):
                continue
            guess = self._guess(index, missing[0])
            missing += [missing[0] + guess[: length + 1] for length in range(len(guess))]
            sequence = self._requests[index].state.sequence
            start = sequence.length + len(self._parents[index])
            if missing := missing[: sequence.room(start + len(missing)) - start]:
                sequence.reserve(start + len(missing))
                self._add_nodes(index, missing)
                slices.append(sequence.slice([path[-1] for path in missing], len(missing), self._parents[index]))
                run += [(index, path) for path in missing]
        if run:
            self._store(run, self._drafter.draft_level(ForwardBatch(slices), None)[0])
        return bool(run)

    def take_pass_rows(self) -> list[int]:
        """Of the passes since the last call."""
        rows, self._pass_rows = self._pass_rows, []
        return rows

    def _guess(self, index: int, path: TreePath) -> TreePath:
        """Forced tokens or else the likeliest ones, to follow `path`."""
        if self._query.lookahead_threshold > 1:
            return ()
        request = self._requests[index]
        most = int(min(_MAX_LOOKAHEAD, self._max_depth - len(path) - 1))
        forced = request.grammar.forced(path) if request.grammar else []
        guess: TreePath = ()
        joint = 1.0
        while len(guess) < most:
            if forced:
                probs = dict(forced[len(guess) : len(guess) + 1])
            else:
                probs = self._recycled.followers(request.memory, request.ngrams, request.tokens, path + guess)
            token = max(probs, key=probs.__getitem__, default=-1)
            joint *= probs.get(token, 0)
            if joint < self._query.lookahead_threshold or not 0 <= token < self._drafter.draft_vocab_size:
                break
            guess += (token,)
        return guess

    def _add_nodes(self, index: int, paths: list[TreePath]) -> None:
        nodes, parents = self._nodes[index], self._parents[index]
        for path in paths:
            nodes[path] = len(parents)
            parents.append(nodes[path[:-1]])

    def _store(self, run: list[tuple[int, TreePath]], logits: Activations) -> None:
        self._pass_rows.append(len(run))
        top = self._drafter.top(logits, self._query.top_k)
        rows = zip(run, *(each.tolist() for each in (*top, np.exp(top.logprobs))), strict=True)
        for (index, path), tokens, logprobs, entropy, probs in reversed(list(rows)):  # the best node is recorded last
            self.tops[index][path] = Top(tokens, logprobs, entropy)
            if self._query.recycled:
                request = self._requests[index]
                context = (*request.tokens[-RECYCLED_CONTEXT:], *path)
                self._recycled.pending.append((request.memory, context, list(zip(tokens, probs, strict=True))))


class LookaheadRound(DraftRound):
    """For a single request, and a model with the target's tokenizer."""

    def __init__(self, drafter: AutoregressiveDrafter, request: DraftRequest, query: Query) -> None:
        self._runner = PathRunner(drafter, [request], query, request.max_depth)

    def begin(self) -> Children:
        ready, _ = self._runner.begin([()])
        return self._children([()], np.ones_like(ready))

    def expand(self, level: Level) -> Children:
        paths = list(map(tuple, level.paths[level.live].tolist()))
        self._runner.run({0: paths})
        return self._children(paths, level.live)

    def _children(self, paths: list[TreePath], live: Bools) -> Children:
        """`paths` are those of the true entries of `live`. Where the KV cache was full, some have not been run."""
        [tops] = self._runner.tops
        nodes = live.copy()
        nodes[live] = [path in tops for path in paths]
        if not (paths := [path for path in paths if path in tops]):
            return all_skipped(live)
        tokens, logprobs, entropy = zip(*(tops[path] for path in paths), strict=True)
        children = scatter(nodes, TopLogprobs(np.array(tokens), np.array(logprobs, np.float32), np.array(entropy)))
        looked_ahead = np.zeros(children.tokens.shape, bool)
        looked_ahead[nodes] = [[(*path, token) in tops for token in tops[path].tokens] for path in paths]
        return replace(children, pass_rows=self._runner.take_pass_rows(), looked_ahead=looked_ahead)
