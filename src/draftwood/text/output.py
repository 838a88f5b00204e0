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
    requests, outputs = [generation.request for generation in generations], []
    with driver.submitted(requests):
        for generation in generations:
            while not driver.advance(generation.request, requests):
                pass
            outputs.append(generation.output())
    return outputs


def stream_text(driver: Driver, generation: Generation) -> Generator[str, None, None]:
    """Closing the iterator cancels the request."""
    request, finished = generation.request, False
    with driver.submitted([request]):
        while not finished:
            driver.advance(request, [request])
            with driver.turn():
                text, finished = generation.take_text(), request.finish_reason is not None
            if text:
                yield text
