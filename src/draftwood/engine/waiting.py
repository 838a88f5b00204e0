"""The requests that wait for a place in the batch."""

from collections.abc import Hashable, Iterator
from itertools import chain

from draftwood.engine.request import Request


class WaitingQueue:
    """A queue for each group of requests. The groups take turns, in order of arrival."""

    def __init__(self) -> None:
        self.groups: dict[Hashable, dict[Request, None]] = {}  # ordered sets
        self._count = 0  # kept, so that another thread can read it

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self.groups.values())

    def __contains__(self, request: Request) -> bool:
        return request in self.groups.get(request.group, ())

    def append(self, request: Request) -> None:
        self.groups.setdefault(request.group, {})[request] = None
        self._count += 1

    def prepend(self, request: Request) -> None:
        self.groups = {request.group: {request: None} | self.groups.pop(request.group, {})} | self.groups
        self._count += 1

    def admit(self, request: Request) -> None:
        """Remove it, and send the rest of its group to the back."""
        self.groups[request.group] = self.groups.pop(request.group)
        self.remove(request)

    def remove(self, request: Request) -> None:
        del self.groups[request.group][request]
        if not self.groups[request.group]:
            del self.groups[request.group]
        self._count -= 1
