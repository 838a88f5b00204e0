"""TAPS (arXiv 2606.00487): draft a wide pool, and keep the nodes that a learned scorer expects the target to reach."""

import math
from copy import copy
from dataclasses import dataclass, field, replace

from draftwood.core.drafting import Query
from draftwood.core.plan import Beam, Candidates, Plan, Rule, Selection
from draftwood.drafters.base import Drafter, Round
from draftwood.methods.base import MAX_DEPTH, MAX_NODES, MAX_WIDTH, Method, setting
from draftwood.methods.taps.scorer import Scorer, padded_pool
from draftwood.methods.taps.store import load_scorer
from draftwood.models.language_model import LanguageModel


@dataclass(frozen=True)
class _Rescoring(Rule):
    scorer: Scorer
    hidden_size: int
    deepest: int

    def select(self, beam: Beam, candidates: Candidates) -> Selection:
        if not beam.levels:
            return Selection(candidates)
        pool = padded_pool(beam, candidates, self.hidden_size, self.deepest)
        reach = self.scorer.log_reach(pool, len(beam.levels), beam.xp).reshape(-1, len(candidates.scores)).T
        return Selection(candidates._replace(scores=beam.xp.where(candidates.scores > -math.inf, reach, -math.inf)))


@dataclass
class Taps(Method):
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
        widths: list[int] = []
        room = self.pool
        while room > 0 and len(widths) < round.depth(self.depth):
            parents = widths[-1] if widths else 1
            widths.append(min(self.beam, room, parents * self.top_k))
            room -= widths[-1]
        return Plan(query, widths, self.budget)
