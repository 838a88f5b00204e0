"""A drafter made for another model loads without complaint and only wastes time, so its hit rate is watched."""

from collections.abc import Sequence

from draftwood.core.drafting import Drafter, Round
from draftwood.core.errors import warn

_LEAST_HITS = {20: 1, 200: 10}  # after this many draft tokens
_HOTTEST = 1.0  # above this temperature even a good drafter rarely hits


class DrafterWatch:
    def __init__(self, drafter: Drafter, target: str) -> None:
        self._drafter, self._target = drafter.name, target
        self._drafted = self._hits = 0
        self._settled = drafter.drafts_from_ngrams  # such a drafter suits every model

    def note(self, round: Round, emitted: Sequence[int]) -> None:
        """Compare each root's best draft token, verified or not, with the token that followed."""
        if not round.draft_rows:
            return
        for request, drafted, token in zip(round.requests, round.first_draft_tokens.tolist(), emitted, strict=True):
            if request.temperature <= _HOTTEST and request.max_depth > 0 and drafted >= 0:
                self._drafted += 1
                self._hits += drafted == token
                if self._hits < _LEAST_HITS.get(self._drafted, 0) and not self._settled:
                    self._settled = True
                    warn(
                        f"The drafter {self._drafter} is almost never right. Check that it was made for "
                        f"{self._target}, or use the drafter 'lookup'."
                    )
