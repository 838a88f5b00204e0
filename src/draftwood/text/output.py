"""`Generation` (an engine request with its detokenizer), its `Output`, and running generations on a `Driver`."""

from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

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
    prompt_logprobs: list[dict[int, float] | None] | None = None  # likewise; the first token has none
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list, compare=False)  # their ids are random
    content: str = field(default="", compare=False, repr=False)  # `text` without the reasoning and the calls
    _other_choices: tuple["Output", ...] = field(default=(), repr=False)

    @property
    def outputs(self) -> list["Output"]:
        """All `n` choices. This object's own fields are those of the first."""
        return [replace(self, _other_choices=()), *self._other_choices]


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

    def next_piece(self) -> tuple[str, bool] | None:
        """The new text and whether it is the last. None if there is no new text and the request goes on."""
        piece = self.take_text(), self.request.finish_reason is not None
        return piece if any(piece) else None

    def output(self) -> Output:
        request = self.request
        if request.error:
            raise request.error
        if request.finish_reason is None:
            raise RuntimeError("the request has not finished")
        self.detokenizer.finish()
        text, reason = self.detokenizer.text, request.finish_reason
        return Output(
            text, request.output, request.logprobs, reason, request.stats, request.prompt_logprobs, content=text
        )


class _Outputs:
    """Collects the outputs of generations, in their order, as they finish."""

    def __init__(self, generations: Sequence[Generation]) -> None:
        self._generations, self.requests = generations, [each.request for each in generations]
        self.outputs: list[Output] = []

    def all(self) -> list[Output] | None:
        """None until every request has finished."""
        while len(self.outputs) < len(self.requests) and self.requests[len(self.outputs)].finish_reason:
            self.outputs.append(self._generations[len(self.outputs)].output())
        return self.outputs if len(self.outputs) == len(self.requests) else None


def run_all(
    driver: Driver, generations: Sequence[Generation], on_finished: Callable[[], None] | None = None
) -> list[Output]:
    """`on_finished` is called once for each generation, on the engine's thread."""
    results = _Outputs(generations)
    try:
        driver.submit(
            results.requests, on_finished and (lambda request: on_finished() if request.finish_reason else None)
        )
        return driver.wait(results.requests, results.all)
    except BaseException:
        driver.cancel(results.requests, wait=True)
        raise


async def run_all_async(driver: Driver, generations: Sequence[Generation]) -> list[Output]:
    results = _Outputs(generations)
    try:
        driver.submit(results.requests)
        return await driver.wait_async(results.requests, results.all)
    except BaseException:
        driver.cancel(results.requests)
        raise


def stream_text(driver: Driver, generation: Generation) -> Generator[str, None, None]:
    """Closing the iterator cancels the request."""
    requests, finished = [generation.request], False
    try:
        driver.submit(requests)
        while not finished:
            text, finished = driver.wait(requests, generation.next_piece)
            if text:
                yield text
    except BaseException:
        driver.cancel(requests, wait=True)
        raise


async def stream_text_async(driver: Driver, generation: Generation) -> AsyncGenerator[str, None]:
    requests, finished = [generation.request], False
    try:
        driver.submit(requests)
        while not finished:
            text, finished = await driver.wait_async(requests, generation.next_piece)
            if text:
                yield text
    except BaseException:
        driver.cancel(requests)
        raise
