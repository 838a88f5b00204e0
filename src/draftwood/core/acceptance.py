"""The one rule by which draft tokens are accepted."""

from collections.abc import Callable

from draftwood.core.tree import Tree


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
