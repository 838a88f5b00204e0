"""Naming in the log, once each, the fields that requests have and the server ignores."""

import logging
import threading
from collections.abc import Iterable

from draftwood.server import limits

log = logging.getLogger("draftwood")


class UnknownFields:
    def __init__(self) -> None:
        self._named, self._lock = set[str](), threading.Lock()

    def note(self, names: Iterable[str]) -> None:
        """A client chooses the names, so they are cut short and escaped."""
        for name in dict.fromkeys(name[: limits.FIELD_NAME_LENGTH] for name in names):
            with self._lock:
                if name in self._named or len(self._named) >= limits.UNKNOWN_FIELDS:
                    continue
                self._named.add(name)
                last = len(self._named) == limits.UNKNOWN_FIELDS
            log.warning("Ignoring the unknown field %a in requests.%s", name, " No more will be named." * last)
