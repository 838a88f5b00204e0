"""DDTree (arXiv 2604.12989): the `budget` most probable paths."""

from dataclasses import dataclass

from draftwood.core.drafting import Query
from draftwood.core.plan import Plan
from draftwood.drafters.base import Round
from draftwood.methods.base import MAX_DEPTH, MAX_NODES, Method, setting


@dataclass(frozen=True)
class DDTree(Method):
    budget: int = setting(16, 1, MAX_NODES)
    depth: int | None = setting(None, 1, MAX_DEPTH)

    def plan(self, round: Round) -> Plan:
        widths = (self.budget,) * round.depth(self.depth)
        return Plan(Query(top_k=self.budget, corrected=False), widths, self.budget, best_first=True)
