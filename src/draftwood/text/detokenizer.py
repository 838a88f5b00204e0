"""From accepted tokens to text that is safe to show: whole characters, and no part of a stop string."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
_CONTEXT = 4  # tokens
_LONGEST_CHARACTER = 4  # bytes


class Detokenizer:
    """Takes tokens one at a time, so its result cannot depend on where rounds end."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str], min_tokens: int
    ) -> None:
        self.text = ""
        self._decode, self._stops = decode, stops
        self._tokens_before_stops = min_tokens
        # A token's text depends on its neighbours, so each is decoded after a few whose text is already known.
        # Those must start at a whole character, or a tokenizer with byte tokens garbles them all.
        contexts = (list(prompt[-length:]) for length in range(_CONTEXT, _CONTEXT + _LONGEST_CHARACTER))
        self._window = next((each for each in contexts if not decode(each).endswith(_REPLACEMENT)), [])
        self._prefix_tokens, self._read_offset = len(self._window), len(decode(self._window))
        self._taken = 0
        self._ended = False

    def push(self, token: int) -> bool:
        """Returns true if the token completes a stop string."""
        self._window.append(token)
        self._tokens_before_stops -= 1
        decoded = self._decode(self._window)
        fresh = decoded.rstrip(_REPLACEMENT)[self._read_offset :]
        self._read_offset += len(fresh)
        if fresh and not decoded.endswith(_REPLACEMENT):
            del self._window[: self._prefix_tokens]
            self._prefix_tokens, self._read_offset = len(self._window), len(self._decode(self._window))
        return self._append(fresh)

    def finish(self) -> None:
        if not self._ended:
            self.text += self._decode(self._window)[self._read_offset :]
            self._ended = True

    def take(self) -> str:
        """The text that became final since the last call."""
        start, self._taken = self._taken, len(self.text) - (0 if self._ended else self._possible_stop_length())
        return self.text[start : self._taken]

    def _append(self, fresh: str) -> bool:
        known = len(self.text)
        self.text += fresh
        if self._tokens_before_stops < 0:
            starts = (self.text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops)
            if found := [start for start in starts if start >= 0]:
                self.text, self._ended = self.text[: min(found)], True
        return self._ended

    def _possible_stop_length(self) -> int:
        """The length of the longest suffix that could be the start of a stop string."""
        held = self.text[self._taken :]
        for start in range(max(0, len(held) - max(map(len, self._stops), default=0) + 1), len(held)):
            if any(stop.startswith(held[start:]) for stop in self._stops):
                return len(held) - start
        return 0
