"""Classic speculative decoding: the drafter's best token at each depth."""

from dataclasses import dataclass

from draftwood.core.drafting import Method, Query, Round
from draftwood.core.tree import Tree
from draftwood.methods.growth import Growth
from draftwood.methods.settings import MAX_DEPTH, setting


@dataclass(frozen=True)
class Chain(Method):
    depth: int | None = setting(None, 1, MAX_DEPTH)  # 4, or a block drafter's whole block
    corrected: bool = setting(True)  # false leaves out Domino's or DSpark's correction

    def build(self, round: Round) -> list[Tree]:
        query = Query(top_k=1, corrected=self.corrected, candidates=0)
        growth = Growth(round, query, self.depth or round.drafter.block_depth or 4)
        growth.ahead(keep=1)
        while growth.deepen(keep=1):
            pass
        return growth.trees(growth.max_depth)
