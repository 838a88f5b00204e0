"""Running generations on a `Driver`, to their end or as a stream of text."""

from collections.abc import AsyncGenerator, Callable, Generator, Sequence

from draftwood.engine.driver import Driver
from draftwood.engine.request import Request
from draftwood.processing.output import Generation, Output


class _Outputs:
    """Collects the outputs of generations, in their order, as they finish."""

    def __init__(self, generations: Sequence[Generation]) -> None:
        self._generations = generations
        self.requests = [each.request for each in generations]
        self.outputs: list[Output] = []

    def all(self) -> list[Output] | None:
        """None until every request has finished."""
        while len(self.outputs) < len(self.requests) and self.requests[len(self.outputs)].finish_reason:
            self.outputs.append(self._generations[len(self.outputs)].output())
        return self.outputs if len(self.outputs) == len(self.requests) else None


def _waits_for_step(error: BaseException) -> bool:
    """Ctrl-C returns at once, since the step under way may be a prefill of several seconds."""
    return not isinstance(error, KeyboardInterrupt)


def run_all(
    driver: Driver, generations: Sequence[Generation], on_finished: Callable[[], None] | None = None
) -> list[Output]:
    """`on_finished` is called once for each generation, on the engine's thread."""

    def report(request: Request) -> None:
        if on_finished and request.finish_reason:
            on_finished()

    results = _Outputs(generations)
    try:
        driver.submit(results.requests, report if on_finished else None)
        return driver.wait(results.requests, results.all)
    except BaseException as error:
        driver.cancel(results.requests, wait=_waits_for_step(error))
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
    requests = [generation.request]
    finished = False
    try:
        driver.submit(requests)
        while not finished:
            text, finished = driver.wait(requests, generation.next_piece)
            if text:
                yield text
    except BaseException as error:
        driver.cancel(requests, wait=_waits_for_step(error))
        raise


async def stream_text_async(driver: Driver, generation: Generation) -> AsyncGenerator[str, None]:
    requests = [generation.request]
    finished = False
    try:
        driver.submit(requests)
        while not finished:
            text, finished = await driver.wait_async(requests, generation.next_piece)
            if text:
                yield text
    except BaseException:
        driver.cancel(requests)
        raise
