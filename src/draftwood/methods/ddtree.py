"""DDTree (arXiv 2604.12989): the `budget` most probable paths."""

from dataclasses import dataclass

from draftwood.core.drafting import Query, Round
from draftwood.core.plan import Plan
from draftwood.methods.planned import PlannedMethod
from draftwood.methods.settings import MAX_DEPTH, MAX_NODES, setting


@dataclass(frozen=True)
class DDTree(PlannedMethod):
    budget: int = setting(16, 1, MAX_NODES)
    depth: int | None = setting(None, 1, MAX_DEPTH)

    def plan(self, round: Round) -> Plan:
        keeps = (self.budget,) * round.depth(self.depth)
        return Plan(Query(top_k=self.budget, corrected=False), keeps, self.budget, best_first=True)
