"""The interface of a method, which built-in methods and plug-ins share, and the helpers of the built-in ones."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median_high
from typing import TYPE_CHECKING, Any, ClassVar

from draftwood.core.buckets import row_bucket
from draftwood.core.errors import DraftwoodError
from draftwood.core.plan import Plan
from draftwood.core.tree import Tree
from draftwood.drafters.base import Drafter, Emitted, Round
from draftwood.methods.growth import grow

if TYPE_CHECKING:
    from draftwood.models.language_model import LanguageModel

_RECENT_ROUNDS = 10
_FIRST_DRAFT_TOKENS = 63  # the limit until a round has been observed
# The most that a setting may ask for.
MAX_DEPTH = 64
MAX_NODES = 4096
MAX_WIDTH = 256


class Method:
    """Decides each round's trees. It cannot change the output, only its speed.

    It defines `plan`, which any executor can run, or else `build`, which always runs on the host.
    """

    needs_costs: ClassVar[bool] = False
    needs_drafter: ClassVar[bool] = True

    def plan(self, round: Round) -> Plan | None:
        """The trees to grow. None drafts nothing."""
        raise DraftwoodError(f"The method {type(self).__name__} must define `plan` or `build`.")

    def build(self, round: Round) -> list[Tree]:
        """One tree per request."""
        return grow(round, self.plan(round))

    def review(self, emitted: Emitted) -> None:
        """Take the tokens that each request of the last round went on to emit in it."""

    def for_models(self, target: "LanguageModel", drafter: Drafter) -> "Method":
        """The method to run with this pair. One that needs weights of its own returns a copy with them loaded."""
        return self

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not getattr(Method, name)


@dataclass(frozen=True)
class FixedPlan(Method):
    """Runs a plan that has been made already."""

    fixed: Plan | None

    def plan(self, round: Round) -> Plan | None:
        return self.fixed


def filled_bucket(round: Round, draft_tokens: int) -> int:
    """The most draft tokens that fit in the padded pass that these would need."""
    others = round.batch + round.other_rows
    return row_bucket(others + draft_tokens) - others


class RecentSizes:
    """With fixed shapes, a pass's rows are set before its trees exist. They follow what recent rounds wanted."""

    def __init__(self) -> None:
        self._wanted = defaultdict[int, deque[int]](lambda: deque(maxlen=_RECENT_ROUNDS))  # by batch size

    def limit(self, round: Round, most: int) -> int:
        """How many draft tokens the whole batch may have this round. It is never more than `most`."""
        if not round.table.fixed_shapes:
            return most
        nearest = min(self._wanted, key=lambda batch: abs(batch - round.batch), default=None)
        wanted = _FIRST_DRAFT_TOKENS if nearest is None else median_high(self._wanted[nearest])
        return min(most, filled_bucket(round, max(round.batch, wanted)))

    def observe(self, round: Round, wanted: int) -> None:
        round.reviewers.append(lambda emitted: self._wanted[len(emitted)].append(wanted))


def setting(default: Any, least: float = -math.inf, most: float = math.inf, choices: tuple[str, ...] = ()) -> Any:
    """A dataclass field that users can set, with the values that it allows."""
    return field(default=default, metadata={"bounds": (least, most), "choices": choices})
