"""No speculation: the same loop, with nothing but the root."""

from dataclasses import dataclass

from draftwood.drafters.base import Round
from draftwood.methods.base import Method


@dataclass(frozen=True)
class Plain(Method):
    needs_drafter = False

    def plan(self, round: Round) -> None:
        return None
