"""Drafting under a grammar: what it forbids is never verified, and what it forces is drafted without the drafter."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.tree import Tree


class GrammarLookahead(Protocol):
    """One round's view of a request's grammar. Each `path` is of draft tokens below the root."""

    def allowed(self, path: Sequence[int], tokens: Ints) -> Bools:
        """Which of these tokens may follow."""

    def mask(self, path: Sequence[int]) -> bytes | None:
        """A bit for each token that may follow, lowest bit first. None if it cannot tell."""

    def valid_length(self, path: Sequence[int]) -> int: ...

    def forced(self, path: Sequence[int]) -> list[tuple[int, float]]:
        """The tokens that must or very probably will follow, each with its probability given those before it."""


def constrained_children(
    grammar: GrammarLookahead, path: Sequence[int], tokens: Ints, logprobs: Floats
) -> tuple[Ints, Floats]:
    """One node's children, renormalised without the forbidden ones, and with any forced token put among them."""
    probs = np.exp(logprobs)
    listed, probs = probs.sum(), probs * grammar.allowed(path, tokens)
    probs /= max(probs.sum() + max(0.0, 1 - listed), 1e-9)
    if forced := grammar.forced(path):
        token, prob = forced[0]
        same = np.flatnonzero(tokens == token)
        column, tokens = same[0] if len(same) else probs.argmin(), tokens.copy()
        probs *= 1 - prob
        tokens[column], probs[column] = token, prob + probs[same].sum()
    order = np.argsort(-probs, kind="stable")
    with np.errstate(divide="ignore"):
        return tokens[order], np.log(probs[order])


def without_forbidden(tree: Tree, grammar: GrammarLookahead) -> Tree:
    paths, kept = [[], *tree.paths()], np.ones(len(tree), bool)
    for leaf in tree.leaves():
        node, valid = leaf, grammar.valid_length(paths[leaf])
        while tree.depths[node] > valid:
            kept[node], node = False, tree.parents[node]
    return tree if kept.all() else tree.subtree(kept)
