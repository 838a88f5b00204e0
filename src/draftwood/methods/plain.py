"""No speculation: the same loop, with nothing but the root."""

from dataclasses import dataclass

from draftwood.core.drafting import Method, Round
from draftwood.core.tree import Tree


@dataclass(frozen=True)
class Plain(Method):
    needs_drafter = False

    def build(self, round: Round) -> list[Tree]:
        return round.root_only()
