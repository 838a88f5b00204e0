"""A drafter made for another model loads without complaint and only wastes time, so its record is watched."""

from collections.abc import Sequence

from draftwood.core.drafting import LOOKUP, Round
from draftwood.core.errors import warn

_LEAST_HITS = {20: 1, 200: 10}  # after this many guesses
_HOTTEST = 1.0  # above this temperature even a good drafter rarely hits


class DrafterWatch:
    def __init__(self, drafter: str, target: str) -> None:
        self._drafter, self._target = drafter, target
        self._guesses = self._hits = 0
        self._settled = drafter == LOOKUP  # which is made for no model

    def note(self, round: Round, emitted: Sequence[int]) -> None:
        """Compare each root's first guess, verified or not, with the token that followed."""
        for request, guess, token in zip(round.requests, round.first_guesses.tolist(), emitted, strict=True):
            if request.temperature <= _HOTTEST and request.max_depth > 0 and guess >= 0:
                self._guesses += 1
                self._hits += guess == token
                if self._hits < _LEAST_HITS.get(self._guesses, 0) and not self._settled:
                    self._settled = True
                    warn(
                        f"The drafter {self._drafter} is almost never right. Check that it was made for "
                        f"{self._target}, or use the drafter 'lookup'."
                    )
