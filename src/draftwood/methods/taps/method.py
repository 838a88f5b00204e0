"""TAPS (arXiv 2606.00487): draft a wide pool, and keep the nodes that a learned scorer expects the target to reach."""

import math
from copy import copy
from dataclasses import dataclass, field, replace

from draftwood.core.drafting import Drafter, Query, Round
from draftwood.core.plan import Beam, Plan, Pool, Rule
from draftwood.methods.planned import PlannedMethod
from draftwood.methods.settings import MAX_DEPTH, MAX_NODES, MAX_WIDTH, setting
from draftwood.methods.taps.candidates import padded_pool
from draftwood.methods.taps.scorer import Scorer
from draftwood.methods.taps.store import load_scorer
from draftwood.models.language_model import LanguageModel


@dataclass(frozen=True)
class _Rescoring(Rule):
    scorer: Scorer
    hidden_size: int
    deepest: int

    def select(self, beam: Beam, pool: Pool) -> tuple[Pool, None]:
        if not beam.levels:
            return pool, None
        reach = self.scorer.log_reach(
            padded_pool(beam, pool, self.hidden_size, self.deepest), len(beam.levels), beam.xp
        )
        scores = beam.xp.where(pool.scores > -math.inf, reach.reshape(-1, len(pool.scores)).T, -math.inf)
        return pool._replace(scores=scores), None


@dataclass
class Taps(PlannedMethod):
    budget: int = setting(64, 1, MAX_NODES)
    top_k: int = setting(64, 2, MAX_WIDTH)
    beam: int = setting(48, 1, MAX_WIDTH)
    pool: int = setting(768, 1, MAX_NODES)
    depth: int | None = setting(None, 1, MAX_DEPTH)
    scorer: str | None = setting(None)  # a file or folder from `draftwood train taps`
    loaded_scorer: Scorer = field(init=False, repr=False)  # set by `for_models`

    def for_models(self, target: LanguageModel, drafter: Drafter) -> "Taps":
        method = copy(self)  # the user's instance may serve other models too
        method.loaded_scorer = load_scorer(self.scorer, target, drafter)
        return method

    def plan(self, round: Round) -> Plan:
        rule = _Rescoring(self.loaded_scorer, round.drafter.hidden_size, round.depth())
        return replace(self.pool_plan(round), rule=rule)

    def pool_plan(self, round: Round) -> Plan:
        """A beam search on the drafter's own scores."""
        query = Query(self.top_k, corrected=False, hidden=round.drafter.hidden_size > 0)
        keeps, room, width = list[int](), self.pool, 1
        while room > 0 and len(keeps) < round.depth(self.depth):
            keeps.append(width := min(self.beam, room, width * self.top_k))
            room -= width
        return Plan(query, tuple(keeps), self.budget)
