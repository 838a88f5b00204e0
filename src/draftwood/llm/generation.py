"""One request with its text, and the result that users get."""

from dataclasses import dataclass, field

from draftwood.engine.request import Request, Stats
from draftwood.llm.detokenizer import Detokenizer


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
