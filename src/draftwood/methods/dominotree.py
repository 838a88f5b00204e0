"""DominoTree (arXiv 2607.08642): best-first search, with each node's children scored on its own path."""

from dataclasses import dataclass

from draftwood.core.drafting import Method, Query, Round
from draftwood.core.tree import Tree
from draftwood.methods.growth import Growth
from draftwood.methods.settings import MAX_DEPTH, MAX_NODES, setting


@dataclass(frozen=True)
class DominoTree(Method):
    budget: int = setting(16, 1, MAX_NODES)
    top_k: int = setting(8, 1, MAX_NODES)
    candidates: int = setting(64, 0, MAX_NODES)  # 0 is the whole vocabulary
    depth: int | None = setting(None, 1, MAX_DEPTH)

    def build(self, round: Round) -> list[Tree]:
        query = Query(min(self.top_k, self.budget), candidates=self.candidates)
        return Growth(round, query, self.depth).best_first(self.budget)
