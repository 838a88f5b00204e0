"""One request with its text, and the result that users get."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from draftwood.engine.driver import Driver
from draftwood.engine.request import Request, Stats
from draftwood.text.detokenizer import Detokenizer


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]  # an end token is included here, though not in `text`
    logprobs: list[dict[int, float]]  # per token: its id, then any alternatives, each with its log-probability
    finish_reason: str  # "stop" or "length"
    stats: Stats = field(compare=False)


@dataclass(frozen=True)
class Generation:
    request: Request
    detokenizer: Detokenizer

    def take_text(self) -> str:
        if self.request.error:
            raise self.request.error
        if self.request.finish_reason:
            self.detokenizer.finish()
        return self.detokenizer.take()

    def output(self) -> Output:
        request = self.request
        if request.error:
            raise request.error
        if request.finish_reason is None:
            raise RuntimeError("the request has not finished")
        self.detokenizer.finish()
        return Output(self.detokenizer.text, request.output, request.logprobs, request.finish_reason, request.stats)


def run_all(driver: Driver, generations: Sequence[Generation]) -> list[Output]:
    requests, outputs = [generation.request for generation in generations], list[Output]()

    def collect() -> list[Output] | None:
        while len(outputs) < len(requests) and requests[len(outputs)].finish_reason:
            outputs.append(generations[len(outputs)].output())
        return outputs if len(outputs) == len(requests) else None

    try:
        driver.submit(requests)
        return driver.wait(requests, collect)
    except BaseException:
        driver.cancel(requests, wait=True)
        raise


def stream_text(driver: Driver, generation: Generation) -> Generator[str, None, None]:
    """Closing the iterator cancels the request."""
    requests, finished = [generation.request], False

    def next_piece() -> tuple[str, bool] | None:
        piece = generation.take_text(), generation.request.finish_reason is not None
        return piece if any(piece) else None

    try:
        driver.submit(requests)
        while not finished:
            text, finished = driver.wait(requests, next_piece)
            if text:
                yield text
    except BaseException:
        driver.cancel(requests, wait=True)
        raise
