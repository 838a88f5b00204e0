"""EAGLE-2's dynamic tree: a beam search of width `top_k`, then a reranking of every node that it drafted."""

from dataclasses import dataclass

from draftwood.core.drafting import Query
from draftwood.core.plan import Plan
from draftwood.drafters.base import Round
from draftwood.methods.base import MAX_DEPTH, MAX_NODES, MAX_WIDTH, Method, setting


@dataclass(frozen=True)
class Eagle(Method):
    total_token: int = setting(60, 2, MAX_NODES)  # the root counts
    depth: int = setting(7, 0, MAX_DEPTH)  # expansions after the first level
    top_k: int = setting(10, 1, MAX_WIDTH)

    def plan(self, round: Round) -> Plan:
        widths = (self.top_k**2,) * round.depth(self.depth + 1)
        return Plan(Query(self.top_k), widths, self.total_token - 1, frontier_width=self.top_k)
