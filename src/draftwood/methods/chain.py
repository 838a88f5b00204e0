"""Classic speculative decoding: the drafter's best token at each depth."""

from dataclasses import dataclass

from draftwood.core.drafting import Query
from draftwood.core.plan import Plan
from draftwood.drafters.base import Round
from draftwood.methods.base import MAX_DEPTH, Method, setting


@dataclass(frozen=True)
class Chain(Method):
    depth: int | None = setting(None, 1, MAX_DEPTH)  # 4, or a block drafter's whole block
    corrected: bool = setting(True)  # false leaves out Domino's or DSpark's correction

    def plan(self, round: Round) -> Plan:
        depth = round.depth(self.depth or round.drafter.block_depth or 4)
        return Plan(Query(top_k=1, corrected=self.corrected, candidates=0), (1,) * depth, budget=depth)
