"""TAPS (arXiv 2606.00487): draft a wide pool, and keep the nodes that a learned scorer expects the target to reach."""

from copy import copy
from dataclasses import dataclass, field

import numpy as np

from draftwood.core.drafting import Drafter, Method, Query, Round
from draftwood.core.tree import Tree
from draftwood.methods.growth import Growth
from draftwood.methods.settings import MAX_DEPTH, MAX_NODES, MAX_WIDTH, setting
from draftwood.methods.taps.candidates import CandidatePool, gather_pool, to_score_layout
from draftwood.methods.taps.scorer import Scorer
from draftwood.methods.taps.store import load_scorer
from draftwood.models.language_model import LanguageModel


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

    def build(self, round: Round) -> list[Tree]:
        growth, pool = self.draft_pool(round)
        if not growth.levels:
            return round.root_only()
        return growth.trees(self.budget, to_score_layout(growth, self.loaded_scorer.log_reach(pool)))

    def draft_pool(self, round: Round) -> tuple[Growth, CandidatePool]:
        """A beam search on the drafter's own scores."""
        query = Query(self.top_k, corrected=False, hidden=round.drafter.hidden_size > 0)
        growth = Growth(round, query, self.depth)
        growth.ahead([min(self.beam, room) for room in range(self.pool, 0, -self.beam)])
        while (room := self.pool - growth.scores.shape[1]) > 0 and growth.deepen(min(self.beam, room)):
            pass
        roots = np.array([request.tokens[-1] for request in round.requests])
        return growth, gather_pool(roots, growth, round.drafter.hidden_size, round.depth())
