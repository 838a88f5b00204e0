"""A round's draft tree, and the one rule by which its tokens are accepted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from draftwood.core.arrays import Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class Tree:
    """Draft continuations, as flat arrays with one entry per node.

    Node 0 is the root: the last emitted token. Scores never rise along a path and nodes are sorted by
    score, so parents come before their children and every prefix of the arrays is a tree.
    """

    tokens: Ints
    parents: Ints  # -1 for the root
    depths: Ints
    scores: Floats  # what the method ranked by, on a log scale
    path_logprobs: Floats  # the drafter's own, summed from the root

    @classmethod
    def root_only(cls, token: int) -> "Tree":
        return cls(np.array([token]), np.array([-1]), np.array([0]), np.zeros(1), np.zeros(1))

    def __len__(self) -> int:
        return len(self.tokens)

    def paths(self) -> list[list[int]]:
        """Each draft node's tokens from the root down to it, the root left out."""
        paths: list[list[int]] = [[]]
        for token, parent in zip(self.tokens[1:].tolist(), self.parents[1:].tolist(), strict=True):
            paths.append([*paths[parent], token])
        return paths[1:]

    @property
    def logprobs(self) -> list[float]:
        """The drafter's log-probability of each of `paths()`."""
        return [float(logprob) for logprob in self.path_logprobs[1:]]

    def validation_error(self, root: int, vocab_size: int) -> str | None:
        """What is wrong with this tree, if anything. Only a wrong root could change the output."""
        arrays = (self.tokens, self.parents, self.depths)
        if not all(isinstance(each, np.ndarray) for each in vars(self).values()):
            return "its fields are not NumPy arrays"
        if any(each.shape != self.scores.shape or each.dtype.kind != "i" for each in arrays) or self.scores.ndim != 1:
            return "its tokens, parents and depths are not integer arrays of one length"
        if self.path_logprobs.shape != self.scores.shape:
            return "its path_logprobs do not have one entry for each node"
        if not len(self) or self.tokens[0] != root or self.parents[0] != -1 or self.depths[0] != 0:
            return "its first node is not the request's last token, with the parent -1 and the depth 0"
        if len(self) > 1:
            if not all(0 <= parent <= index for index, parent in enumerate(self.parents[1:].tolist())):
                return "a node comes before its parent"
            if (self.depths[1:] != self.depths[self.parents[1:]] + 1).any():
                return "a node's depth is not one more than its parent's"
            if self.tokens.min() < 0 or self.tokens.max() >= vocab_size:
                return f"it has a token id outside 0 to {vocab_size - 1}"
        return None

    def nodes_by_edge(self) -> dict[tuple[int, int | None], int]:
        """(parent, token) -> node. Of siblings with the same token, the last."""
        return {edge: node for node, edge in enumerate(zip(self.parents.tolist(), self.tokens.tolist(), strict=True))}

    def with_path(self, tokens: Sequence[int], scores: Floats) -> "Tree":
        """The tree with one more path merged in. The new nodes' log-probabilities are derived from `scores`."""
        nodes = self.nodes_by_edge()
        last = shared = 0
        while shared < len(tokens) and (last, tokens[shared]) in nodes:
            last, shared = nodes[last, tokens[shared]], shared + 1
        if shared == len(tokens):
            return self
        new_scores = np.minimum(scores[shared:], self.scores[last])
        offsets = np.arange(len(tokens) - shared)
        all_tokens = np.concatenate([self.tokens, tokens[shared:]])
        parents = np.concatenate([self.parents, [last], len(self) + offsets[:-1]])
        depths = np.concatenate([self.depths, shared + 1 + offsets])
        all_scores = np.concatenate([self.scores, new_scores])
        logprobs = np.concatenate([self.path_logprobs, self.path_logprobs[last] + new_scores - self.scores[last]])
        order = np.argsort(-all_scores, kind="stable")
        parents[1:] = np.argsort(order)[parents[1:]]
        return Tree(all_tokens[order], parents[order], depths[order], all_scores[order], logprobs[order])

    def pruned(self, size: int, depth: int) -> "Tree":
        """The best `size` nodes, root included, among those no deeper than `depth`."""
        if len(self) <= size and self.depths.max() <= depth:
            return self
        kept: Bools = self.depths <= depth
        kept &= np.cumsum(kept) <= size
        return self.subtree(kept)

    def leaves(self) -> list[int]:
        """Best first."""
        return sorted(set(range(len(self))) - set(self.parents.tolist()))

    def subtree(self, kept: Bools) -> "Tree":
        """`kept` must include each of its nodes' ancestors."""
        parents = (np.cumsum(kept) - 1)[self.parents[kept]]
        parents[0] = -1
        return Tree(self.tokens[kept], parents, self.depths[kept], self.scores[kept], self.path_logprobs[kept])


def accept(tree: Tree, emit: Callable[[int], int | None]) -> list[int]:
    """Walk down from the root while the target agrees, and return the nodes walked, root first.

    `emit(node)` emits the target's own token at that node and returns it, or None to end the round there.
    No draft probability is read, so a tree changes only how many tokens a round yields.
    """
    children = tree.nodes_by_edge()
    path = [0]
    while (child := children.get((path[-1], emit(path[-1])))) is not None:
        path.append(child)
    return path
