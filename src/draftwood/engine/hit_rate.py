"""A drafter made for another model loads without complaint and only wastes time, so its hit rate is watched."""

from collections.abc import Sequence

from draftwood.core.errors import warn
from draftwood.drafters.base import Drafter, Round

_MIN_HITS = {20: 1, 200: 10}  # draft tokens seen -> the hits needed by then
_MAX_TEMPERATURE = 1.0  # above this temperature even a good drafter rarely hits


class HitRateMonitor:
    def __init__(self, drafter: Drafter, target: str) -> None:
        self._drafter, self._target = drafter.name, target
        self._drafted = self._hits = 0
        self._silenced = drafter.drafts_from_ngrams  # an n-gram drafter suits every model

    def record(self, round: Round, emitted: Sequence[int]) -> None:
        """Compare each root's best draft token, verified or not, with the token that followed."""
        if not round.draft_rows:
            return
        for request, drafted, token in zip(round.requests, round.first_draft_tokens.tolist(), emitted, strict=True):
            if request.temperature <= _MAX_TEMPERATURE and request.max_depth > 0 and drafted >= 0:
                self._drafted += 1
                self._hits += drafted == token
                if self._hits < _MIN_HITS.get(self._drafted, 0) and not self._silenced:
                    self._silenced = True
                    warn(
                        f"The drafter {self._drafter} is almost never right. Check that it was made for "
                        f"{self._target}. If so, it is undertrained: train it again with a new --out, more --minutes "
                        "and more prompts. Until then, use the drafter 'auto' or 'lookup'."
                    )
