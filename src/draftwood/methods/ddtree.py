"""DDTree (arXiv 2604.12989): the `budget` most probable paths."""

from dataclasses import dataclass

from draftwood.core.drafting import Method, Query, Round
from draftwood.core.tree import Tree
from draftwood.methods.growth import Growth
from draftwood.methods.settings import MAX_DEPTH, MAX_NODES, setting


@dataclass(frozen=True)
class DDTree(Method):
    budget: int = setting(16, 1, MAX_NODES)
    depth: int | None = setting(None, 1, MAX_DEPTH)

    def build(self, round: Round) -> list[Tree]:
        return Growth(round, Query(top_k=self.budget, corrected=False), self.depth).best_first(self.budget)
