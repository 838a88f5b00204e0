"""DARTree (arXiv 2608.13524): a supertree of fixed width, scored on each path, then pruned."""

import math
from dataclasses import dataclass

from draftwood.core.drafting import Query
from draftwood.core.plan import Beam, Candidates, Plan, Rule, Selection
from draftwood.drafters.base import Round
from draftwood.methods.base import MAX_DEPTH, MAX_NODES, Method, setting


@dataclass(frozen=True)
class _DepthBonus(Rule):
    bonus: float

    def select(self, beam: Beam, candidates: Candidates) -> Selection:
        return Selection(candidates._replace(scores=candidates.scores + self.bonus * candidates.depths))


@dataclass(frozen=True)
class DARTree(Method):
    budget: int = setting(64, 1, MAX_NODES)
    width: int = setting(12, 1, MAX_NODES)
    candidates: int = setting(64, 0, MAX_NODES)  # 0 is the whole vocabulary
    depth_bonus: float = setting(-0.2, -100, 0)  # a positive one could rank a child above its parent
    variant: str = setting("pruned", choices=("pruned", "fixed"))
    depth: int | None = setting(None, 1, MAX_DEPTH)

    def plan(self, round: Round) -> Plan:
        widths = self._widths(round.depth(self.depth))
        top_k = min(max(widths), self.candidates or MAX_NODES)
        query = Query(top_k, candidates=self.candidates)
        return Plan(query, widths, self.budget, rule=_DepthBonus(self.depth_bonus))

    def _widths(self, depth: int) -> list[int]:
        if self.variant == "pruned":
            return [min(self.width, self.budget, self.candidates or MAX_NODES)] * depth
        widths: list[int] = []
        while (left := self.budget - sum(widths)) > 0:
            widths.append(math.ceil(left / (depth - len(widths))))
        return widths
