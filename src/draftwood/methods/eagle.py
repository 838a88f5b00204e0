"""EAGLE-2's dynamic tree: a beam search of width `top_k`, then a reranking of every node that it drafted."""

from dataclasses import dataclass

from draftwood.core.drafting import Method, Query, Round
from draftwood.core.tree import Tree
from draftwood.methods.growth import Growth
from draftwood.methods.settings import MAX_DEPTH, MAX_NODES, MAX_WIDTH, setting


@dataclass(frozen=True)
class Eagle(Method):
    total_token: int = setting(60, 2, MAX_NODES)  # the root counts
    depth: int = setting(7, 0, MAX_DEPTH)  # expansions after the first level
    top_k: int = setting(10, 1, MAX_WIDTH)

    def build(self, round: Round) -> list[Tree]:
        growth = Growth(round, Query(self.top_k), self.depth + 1)
        growth.ahead(self.top_k**2, self.top_k)
        while growth.deepen(keep=self.top_k**2):
            growth.narrow(self.top_k)
        return growth.trees(self.total_token - 1)
