"""EAGLE-2's dynamic tree: a beam search of width `top_k`, then a reranking of every node that it drafted."""

from dataclasses import dataclass

from draftwood.core.drafting import Query, Round
from draftwood.core.plan import Plan
from draftwood.methods.planned import PlannedMethod
from draftwood.methods.settings import MAX_DEPTH, MAX_NODES, MAX_WIDTH, setting


@dataclass(frozen=True)
class Eagle(PlannedMethod):
    total_token: int = setting(60, 2, MAX_NODES)  # the root counts
    depth: int = setting(7, 0, MAX_DEPTH)  # expansions after the first level
    top_k: int = setting(10, 1, MAX_WIDTH)

    def plan(self, round: Round) -> Plan:
        keeps = (self.top_k**2,) * round.depth(self.depth + 1)
        return Plan(Query(self.top_k), keeps, self.total_token - 1, width=self.top_k)
