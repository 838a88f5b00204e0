"""The one thread that runs the engine. Others only post to it, so requests join and leave between rounds."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from draftwood.engine.loop import Engine, Step
from draftwood.engine.request import Request, Stats
from draftwood.llm.generation import Generation
from draftwood.server.errors import ApiError, as_api_error, no_engine, overloaded
from draftwood.server.metrics import Metrics


@dataclass(frozen=True)
class Piece:
    """What one choice gained in one round."""

    choice: int
    text: str
    tokens: list[int]
    logprobs: list[dict[int, float]]
    finish_reason: str | None
    stats: Stats  # final once there is a reason


Deliver = Callable[[Piece | ApiError], None]


@dataclass
class _Seat:
    generation: Generation
    choice: int
    deliver: Deliver
    arrived: float = field(default_factory=time.monotonic)
    sent: int = 0  # tokens


class Worker:
    def __init__(self, engine: Engine, capacity: int) -> None:
        """`capacity` counts the choices that run and those that wait."""
        self._engine, self._capacity, self.metrics = engine, capacity, Metrics(engine)
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._seats: dict[Request, _Seat] = {}
        self._submitted = self._released = 0  # each is written by one thread only
        self._thread = threading.Thread(target=self._run, name="draftwood engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def require_room(self, count: int) -> None:
        if count > self._capacity:
            raise ApiError(400, f"This server takes {self._capacity} choices at once. Ask for fewer.", "n")
        if not self.alive:
            raise no_engine()
        if self._submitted - self._released + count > self._capacity:
            raise overloaded()

    def submit(self, generations: list[Generation], deliver: Deliver) -> None:
        """`deliver` is called on the engine's thread."""
        self.require_room(len(generations))
        self._submitted += len(generations)
        seats = [_Seat(generation, choice, deliver) for choice, generation in enumerate(generations)]
        self._inbox.put(lambda: self._seat(seats))

    def cancel(self, generations: list[Generation]) -> None:
        self._inbox.put(lambda: self._leave([generation.request for generation in generations]))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            while not (self._engine.busy and self._inbox.empty()):
                if (task := self._inbox.get()) is None:
                    return
                task()
            try:
                step = self._engine.step()
            except Exception as error:
                self._isolate(error)
            else:
                self._report(step)

    def _seat(self, seats: list[_Seat]) -> None:
        for seat in seats:
            self._seats[seat.generation.request] = seat
            self._engine.add(seat.generation.request)

    def _leave(self, requests: list[Request]) -> None:
        for request in requests:
            if seat := self._seats.pop(request, None):
                self._engine.cancel(request)
                self._released += 1
                self.metrics.finished(request, time.monotonic() - seat.arrived)

    def _report(self, step: Step) -> None:
        self.metrics.stepped(step)
        for request in step.plan.requests:
            self._send(request)

    def _send(self, request: Request) -> None:
        seat, piece = self._seats[request], None
        new = request.tokens[request.stats.prompt_tokens + seat.sent :]
        try:
            if new or request.finish_reason:
                text = seat.generation.take_text()
                piece = Piece(
                    seat.choice, text, new, request.logprobs[seat.sent :], request.finish_reason, request.stats
                )
        except Exception as error:
            request.finish_reason = "error"
            seat.deliver(as_api_error(error))
        if new and not seat.sent:
            self.metrics.first_token.observe(time.monotonic() - seat.arrived)
        seat.sent += len(new)
        if request.finish_reason:
            self._leave([request])
        if piece:
            seat.deliver(piece)

    def _isolate(self, error: Exception) -> None:
        for request in self._engine.isolate(error):
            if request.error:
                request.error = as_api_error(error, status=500)
            self._send(request)
