"""DominoTree (arXiv 2607.08642): best-first search, with each node's children scored on its own path."""

from dataclasses import dataclass

from draftwood.core.drafting import Query
from draftwood.core.plan import Plan
from draftwood.drafters.base import Round
from draftwood.methods.base import MAX_DEPTH, MAX_NODES, Method, setting


@dataclass(frozen=True)
class DominoTree(Method):
    budget: int = setting(16, 1, MAX_NODES)
    top_k: int = setting(8, 1, MAX_NODES)
    candidates: int = setting(64, 0, MAX_NODES)  # 0 is the whole vocabulary
    depth: int | None = setting(None, 1, MAX_DEPTH)

    def plan(self, round: Round) -> Plan:
        query = Query(min(self.top_k, self.budget), candidates=self.candidates)
        return Plan(query, (self.budget,) * round.depth(self.depth), self.budget, best_first=True)
