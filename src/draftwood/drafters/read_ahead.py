"""Speculation inside the drafter.

A small model's pass costs about as much for a few rows as for one. So each pass also takes the tokens that would follow
its best node if the text repeated itself, and where the drafter then agrees, the next level needs no pass.
"""

from dataclasses import replace

import numpy as np

from draftwood.backends.base import Top
from draftwood.core.arrays import Bools
from draftwood.core.drafting import Children, DraftRequest
from draftwood.drafters.caching import scatter

_LONGEST = 8

Path = tuple[int, ...]  # from the root down, the root left out


class ReadAhead:
    """The nodes that have been read in one request's round."""

    def __init__(self, request: DraftRequest, least_chance: float, vocab_size: int) -> None:
        self._request, self._least_chance, self._vocab_size = request, least_chance, vocab_size
        self._cells: dict[Path, int] = {(): -1}  # indices in the state's `parents`
        self._rows: dict[Path, Top] = {}
        self._next: dict[Path, int] = {}  # the token that was read after each, if any

    def unread(self, paths: list[Path]) -> list[Path]:
        """What a pass should take so that `paths`, best first, are read. Parents come before their children."""
        missing = [path for path in paths if path not in self._rows]
        if missing:
            request, path = self._request, missing[0]
            most = min(_LONGEST, request.max_depth - len(path) - 1)
            for token, _ in request.repeats.continuation(request.tokens, path, self._least_chance, most):
                if token >= self._vocab_size:
                    break
                missing.append(path := (*path, token))
        return missing

    def place(self, paths: list[Path]) -> None:
        """Give nodes below the root their cells."""
        parents = self._request.state.parents
        for path in paths:
            self._cells[path] = len(parents)
            parents.append(self._cells[path[:-1]])
            self._next[path[:-1]] = path[-1]

    def store(self, paths: list[Path], top: Top) -> None:
        self._rows |= {path: Top(*(each[row] for each in top)) for row, path in enumerate(paths)}

    def children(self, paths: list[Path], nodes: Bools) -> Children:
        """`paths` are those of the true entries of `nodes`."""
        top = Top(*map(np.array, zip(*(self._rows[path] for path in paths), strict=True)))
        read = np.full(nodes.shape, -1)
        read[nodes] = [self._next.get(path, -1) for path in paths]
        return replace(scatter(nodes, top), read=read)
