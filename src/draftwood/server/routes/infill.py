"""llama.cpp's /infill, which editors call for code completion."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, model_validator

from draftwood.engine.request import Stats
from draftwood.processing.output import ChoiceUpdate
from draftwood.server import limits
from draftwood.server.bodies.base import Body, Items, Parts, Refused
from draftwood.server.bodies.generation import GenerationRequest
from draftwood.server.builders import Builder, TokenFormatter
from draftwood.server.requests import InferenceRequest, PreparedRequest, RawPrompts
from draftwood.server.wire import Json
from draftwood.text.infill import Infill

_SAMPLER = "infill"  # llama.cpp's, which merges the probabilities of tokens that start alike


class OtherFile(Body):
    harmless = ("time",)
    filename: str = "file"
    text: str


class InfillRequest(GenerationRequest):
    harmless = (*GenerationRequest.harmless, "t_max_prompt_ms")  # llama.cpp ignores it too
    refused: ClassVar[Refused] = {**GenerationRequest.refused, "reasoning_format": ("auto", "deepseek", "none")}
    input_prefix: str
    input_suffix: str
    input_extra: Parts[OtherFile] = Field([])
    prompt: str = ""  # the start of the line, which follows the prefix
    n_cmpl: int = Field(1, ge=1, le=limits.CHOICES)
    n_indent: int = Field(0, ge=0)  # the answer ends before a line that is indented less
    t_max_predict_ms: float = 0  # after this long, it ends at the next line break
    response_fields: Items[str] = Field([], max_length=64)  # paths such as "timings/prompt_n"
    _names_sampler: bool = False

    @model_validator(mode="after")
    def _without_sampler(self) -> "InfillRequest":
        """llama.cpp's editor plug-ins always ask for it, so it cannot be refused."""
        samplers = (self.model_extra or {}).get("samplers")
        if isinstance(samplers, list) and _SAMPLER in samplers:
            self._names_sampler = True
            (self.model_extra or {}).pop("samplers")
        return self

    def left_out(self) -> Iterator[str]:
        return iter([f"sampler {_SAMPLER}"] if self._names_sampler else [])

    @property
    def choices_per_prompt(self) -> int:
        return self.n_cmpl

    @property
    def only_prefills(self) -> bool:
        """Editors ask for no token, so that the other files are in the prefix cache when they are needed."""
        return 0 in (self.n_predict, self.max_tokens)

    def translate(self) -> InferenceRequest:
        files = [(each.filename, each.text) for each in self.input_extra]
        prompts = RawPrompts([Infill(self.input_prefix + self.prompt, self.input_suffix, files)])
        body = self.model_copy(update={"n_predict": None, "max_tokens": 1}) if self.only_prefills else self
        return self._request(prompts, "input_prefix", body._params(n=self.n_cmpl), None)


class _Completion:
    """One choice's text. The indentation of a new line is held back until it is known to be deep enough."""

    def __init__(self, body: InfillRequest) -> None:
        self.pieces: list[str] = []
        self.ended = body.only_prefills
        self._body = body
        self._indentation: str | None = None  # of the line that has just begun
        self._started = 0.0

    def add(self, text: str, last: bool) -> str:
        """Returns what can be sent."""
        body, sent = self._body, len(self.pieces)
        self._started = self._started or time.monotonic()
        is_late = 0 < body.t_max_predict_ms < 1000 * (time.monotonic() - self._started)
        for piece in re.findall(r"\r?\n|[ \t]+|[^\n]", text):
            if self.ended:
                break
            if self._indentation is not None and not piece.strip(" \t"):
                self._indentation += piece
            elif piece.endswith("\n"):  # a blank line may have any indentation
                self.pieces += [self._indentation or "", piece]
                self._indentation, self.ended = "", is_late
            elif self._indentation is not None and len(self._indentation) < body.n_indent and piece != "\r":
                self.ended = True
            else:
                self.pieces += [self._indentation or "", piece]
                self._indentation = None
        if last and not self.ended:
            self.pieces.append(self._indentation or "")
        return "".join(self.pieces[sent:])


class InfillBuilder(Builder[InfillRequest]):
    def __init__(self, body: InfillRequest, prepared: PreparedRequest, model: str, formatter: TokenFormatter) -> None:
        super().__init__(body, prepared, model, formatter)
        self._completions = [_Completion(body) for _ in range(self._count)]
        self._tokens: list[list[int]] = [[] for _ in range(self._count)]
        self._results: dict[int, Json] = {}

    def start(self) -> list[Json]:
        return []

    def heartbeat(self) -> list[Json]:
        return [self._chunk(self._unfinished_choice(), "")]

    def keep(self, events: Sequence[Json]) -> None:
        """`full_response` needs none of them."""

    def full_response(self) -> Any:
        texts = ("".join(each.pieces) for each in self._completions)
        results = [self._chosen(self._results[index] | {"content": text}) for index, text in enumerate(texts)]
        return results if self._count > 1 else results[0]

    def _events(self, update: ChoiceUpdate) -> list[Json]:
        index, completion = update.choice, self._completions[update.choice]
        if index in self._results:
            return []
        self._tokens[index] += update.tokens
        text = completion.add(update.text, last=update.finish_reason is not None)
        events = [self._chunk(index, text)] if text else []
        if completion.ended or update.finish_reason:
            self._stats[index] = stats = replace(update.stats)  # the engine may go on for a moment
            self._results[index] = self._result(index, stats, "length" if completion.ended else update.finish_reason)
            events.append(self._chosen(self._results[index]))
        return events

    def _chunk(self, index: int, text: str) -> Json:
        return {"index": index, "content": text, "stop": False}

    def _result(self, index: int, stats: Stats, reason: str | None) -> Json:
        word = self._stop_string(self._tokens[index]) if reason == "stop" else None
        generated = 0 if self._body.only_prefills else len(self._tokens[index])
        timings = {"cache_n": stats.reused_tokens}
        timings |= _timing("prompt", stats.prompt_tokens - stats.reused_tokens, stats.prefill_seconds)
        timings |= _timing("predicted", generated, stats.decode_seconds)
        return self._chunk(index, "") | {
            "stop": True,
            "stop_type": "limit" if reason == "length" else "word" if word else "eos",
            "stopping_word": word or "",
            "model": self._model,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_predicted": generated,
            "tokens_cached": stats.prompt_tokens + generated,
            "truncated": False,
            "timings": timings | {"draft_n": stats.drafted, "draft_n_accepted": stats.accepted},
        }

    def _chosen(self, result: Json) -> Json:
        """Only the `response_fields`, each under its whole path."""
        flat = result | {f"timings/{name}": value for name, value in result["timings"].items()}
        wanted = self._body.response_fields
        return {path: flat[path] for path in wanted if path in flat} if wanted else result


def _timing(stage: str, tokens: int, seconds: float) -> dict[str, Any]:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{stage}_per_second": tokens / seconds if seconds else 0.0,
    }
