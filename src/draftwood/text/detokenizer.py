"""From accepted tokens to text that is safe to show: whole characters, and no part of a stop string."""

from collections.abc import Container, Sequence
from typing import Protocol

_REPLACEMENT = "\ufffd"
_CONTEXT = 4  # tokens
_LONGEST_CHARACTER = 4  # bytes
_KEPT_TOKENS = 16  # at each end of a long run of tokens that never ends in a whole character
_SURROGATES = range(0xD800, 0xE000)  # no decoded text has these, so they can stand for special tokens
_WITHOUT_SURROGATES = dict.fromkeys(_SURROGATES)


class _Everything:
    def __contains__(self, _: object) -> bool:
        return True


EVERY_SPECIAL_TOKEN = _Everything()


class Decode(Protocol):
    def __call__(self, tokens: Sequence[int], special: bool = False) -> str: ...


class Detokenizer:
    """Incremental detokenization. It takes tokens one at a time, so its result cannot depend on where rounds end."""

    def __init__(
        self, decode: Decode, prompt: Sequence[int], stops: Sequence[str], min_tokens: int, shown: Container[str] = ()
    ) -> None:
        """Special tokens are left out of the text, except those in `shown`."""
        self._text = ""  # with a surrogate for each special token that is part of a stop string
        self._decode, self._stops, self._shown = decode, list(stops), shown
        self._stop_count = len(stops)
        self._placeholders: dict[str, str] = {}
        self._tokens_before_stops = min_tokens
        # A token's text depends on its neighbours, so each is decoded after a few whose text is already known.
        # Those must start at a whole character, or a tokenizer with byte tokens garbles them all.
        contexts = (list(prompt[-length:]) for length in range(_CONTEXT, _CONTEXT + _LONGEST_CHARACTER))
        self._window = next((each for each in contexts if not decode(each).endswith(_REPLACEMENT)), [])
        self._mark_window_read()
        self._taken = 0
        self._ended = False

    @property
    def text(self) -> str:
        return self._visible(self._text)

    def push(self, token: int) -> bool:
        """Returns true if the token completes a stop string."""
        self._window.append(token)
        self._tokens_before_stops -= 1
        decoded = self._decode(self._window)
        fresh = decoded.rstrip(_REPLACEMENT)[self._read_offset :]
        if not fresh and not self._decode([token, token]):  # twice, since a first space can be stripped
            self._window.pop()
            return self._append(self._placeholder(self._decode([token], special=True)))
        self._read_offset += len(fresh)
        if fresh and not decoded.endswith(_REPLACEMENT):
            del self._window[: self._prefix_tokens]
            self._mark_window_read()
        elif len(self._window) > self._prefix_tokens + 3 * _KEPT_TOKENS:
            fresh += self._shorten_window(decoded)
        return self._append(fresh)

    def finish(self) -> None:
        if not self._ended:
            self._text += self._decode(self._window)[self._read_offset :]
            self._ended = True

    def take(self) -> str:
        """The text that became final since the last call."""
        start = self._taken
        self._taken = len(self._text) - (0 if self._ended else self._possible_stop_length())
        return self._visible(self._text[start : self._taken])

    def _mark_window_read(self) -> None:
        self._prefix_tokens = len(self._window)
        self._read_offset = len(self._decode(self._window))  # in characters

    def _visible(self, text: str) -> str:
        return text.translate(_WITHOUT_SURROGATES) if self._placeholders else text

    def _placeholder(self, special: str) -> str:
        """What a special token adds to the text that stop strings are matched against."""
        if special in self._shown:
            return special
        if special and special not in self._placeholders and any(special in stop for stop in self._stops):
            self._placeholders[special] = chr(_SURROGATES[len(self._placeholders) % len(_SURROGATES)])
            # It may also be spelled out in ordinary tokens, so the stop strings as given stay too.
            latest = self._stops[-self._stop_count :]
            self._stops[self._stop_count :] = [stop.replace(special, self._placeholders[special]) for stop in latest]
        return self._placeholders.get(special, "")

    def _shorten_window(self, decoded: str) -> str:
        """Drop the middle of a run of broken bytes, and return the text that no later byte can change.

        The run's start stays, since with byte fallback one bad byte decides how the whole run decodes.
        """
        unread = decoded[self._read_offset :]
        held = min(len(unread), _LONGEST_CHARACTER - 1)
        del self._window[self._prefix_tokens + _KEPT_TOKENS : -_KEPT_TOKENS]
        self._read_offset = len(self._decode(self._window)) - held
        return unread[: len(unread) - held]

    def _append(self, fresh: str) -> bool:
        known = len(self._text)
        self._text += fresh
        if self._tokens_before_stops < 0:
            starts = (self._text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops)
            if found := [start for start in starts if start >= 0]:
                self._text, self._ended = self._text[: min(found)], True
        return self._ended

    def _possible_stop_length(self) -> int:
        """The length of the longest suffix that could be the start of a stop string."""
        held = self._text[self._taken :]
        for start in range(max(0, len(held) - max(map(len, self._stops), default=0) + 1), len(held)):
            if any(stop.startswith(held[start:]) for stop in self._stops):
                return len(held) - start
        return 0
