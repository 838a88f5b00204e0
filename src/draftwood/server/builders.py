"""Building a response from the engine's updates: a stream's events, and from those the whole response."""

import secrets
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Generic, TypeVar

from draftwood.engine.request import Stats
from draftwood.loading.loaded import LoadedModel
from draftwood.processing.output import ChoiceUpdate
from draftwood.server.bodies.generation import ChoicesRequest
from draftwood.server.requests import PreparedRequest
from draftwood.server.wire import EncodedList, Json
from draftwood.text.tool_calls import Kind, ToolCall

Logprobs = dict[int, float]  # a token and its alternatives, each with its log-probability
_MIN_LOGPROB = -9999.0  # JSON has no infinity
BodyType = TypeVar("BodyType")
ChoicesBody = TypeVar("ChoicesBody", bound=ChoicesRequest)


def finite(logprob: float) -> float:
    return max(logprob, _MIN_LOGPROB)


def top_logprobs(candidates: Logprobs, count: int) -> Logprobs:
    """The `count` likeliest, in that order."""
    ranked = sorted(candidates.items(), key=lambda pair: (-pair[1], pair[0]))
    return {token: finite(logprob) for token, logprob in ranked[:count]}


class TokenFormatter:
    """How responses show tokens and list their log-probabilities."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._tokenizer = loaded.tokenizer
        self.bytes = cache(loaded.vocabulary.token_bytes)

    def text(self, token: int) -> str:
        return self.bytes(token).decode(errors="backslashreplace")

    def count(self, text: str) -> int:
        """How many tokens the text has on its own."""
        return len(self._tokenizer.encode(text, sys.maxsize, add_special_tokens=False))

    def prompt_logprobs(
        self, prompt: Sequence[int], scores: Sequence[Logprobs | None], count: int
    ) -> Iterator[Json | None]:
        """In vLLM's shape. A token that is not among the `count` likeliest has no rank."""
        for token, candidates in zip(prompt, scores, strict=True):
            if candidates is None:
                yield None
                continue
            ranks = {each: rank for rank, each in enumerate(top_logprobs(candidates, count), 1)}
            yield {
                str(each): {
                    "logprob": finite(candidates[each]),
                    "rank": ranks.get(each),
                    "decoded_token": self.text(each),
                }
                for each in (token, *ranks)
            }


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Builder(ABC, Generic[BodyType]):
    def __init__(self, body: BodyType, prepared: PreparedRequest, model: str, formatter: TokenFormatter) -> None:
        self._body, self._prepared, self._model, self._formatter = body, prepared, model, formatter
        self._created = int(time.time())
        self._count = len(prepared.outputs.generations)
        self._stats: dict[int, Stats] = {}  # of the choices that have finished

    @property
    def done(self) -> bool:
        return len(self._stats) == self._count

    @abstractmethod
    def start(self) -> list[Json]:
        """The events that come before any output."""

    @abstractmethod
    def heartbeat(self) -> list[Json]:
        """Events that change nothing. Many clients' timeouts do not count a comment in the stream as activity."""

    def events_for(self, update: ChoiceUpdate) -> list[Json]:
        if update.finish_reason:
            self._stats[update.choice] = update.stats
        return self._events(update)

    @abstractmethod
    def keep(self, events: Sequence[Json]) -> None:
        """Takes the events of a response that is not streamed, and keeps only what `full_response` needs."""

    @abstractmethod
    def full_response(self) -> Json:
        """The response that is not streamed."""

    @abstractmethod
    def _events(self, update: ChoiceUpdate) -> list[Json]: ...

    def _unfinished_choice(self) -> int:
        return next(choice for choice in range(self._count) if choice not in self._stats)

    def _has_calls(self, choice: int) -> bool:
        return any(call.whole for call in self._prepared.outputs.parsers[choice].calls)

    def _stop_string(self, tokens: Sequence[int]) -> str | None:
        """Of the stop strings that an answer's last token completed, the one that starts first."""
        stops = {stop.encode(): stop for stop in self._prepared.params.stop or ()}
        *earlier, last = map(self._formatter.bytes, tokens[-max(map(len, stops), default=1) :])
        before = b"".join(earlier)
        starts = {stop: (before + last).find(data, max(0, len(before) - len(data) + 1)) for data, stop in stops.items()}
        return min((stop for stop, start in starts.items() if start >= 0), key=starts.__getitem__, default=None)

    def _total(self, name: str, every: int = 1) -> Any:
        """The sum of a field of `Stats`. With `every=n`, a prompt counts once and not for each of its choices."""
        return sum(getattr(stats, name) for choice, stats in self._stats.items() if choice % every == 0)

    def _speculation(self) -> Json:
        totals = {
            name: self._total(name) for name in ("rounds", "drafted", "accepted", "prefill_seconds", "decode_seconds")
        }
        later_tokens = self._total("tokens") - self._count  # each choice's first token comes from its prefill
        return totals | {"tokens_per_round": later_tokens / totals["rounds"] if totals["rounds"] else 1.0}


def _append(merged: Json, delta: Json) -> None:
    for key, value in delta.items():
        if merged.get(key) is None:
            merged[key] = value
        elif isinstance(value, dict):
            _append(merged[key], value)
        elif isinstance(value, str | list | EncodedList):
            merged[key] += value


class ChoicesBuilder(Builder[ChoicesBody]):
    """What chat completions and completions share: chunks that each hold one choice's delta."""

    id_prefix: str
    chunk_object: str  # the values of the field `object`
    response_object: str
    _generated = 0  # tokens so far

    @abstractmethod
    def _opening(self) -> list[Json]:
        """Each choice's first delta, if it has one before any output."""

    @abstractmethod
    def _empty_delta(self, index: int) -> Json: ...

    @abstractmethod
    def _delta(self, update: ChoiceUpdate) -> Json | None:
        """None if there is nothing to send yet."""

    def _whole_choice(self, merged: Json) -> Json:
        """From all of a choice's deltas, merged into one."""
        return merged

    def start(self) -> list[Json]:
        return list(map(self._chunk, self._opening()))

    def heartbeat(self) -> list[Json]:
        return [self._chunk(self._empty_delta(self._unfinished_choice()))]

    def keep(self, events: Sequence[Json]) -> None:
        for delta in (delta for chunk in events for delta in chunk["choices"]):
            _append(self._choices[delta["index"]], delta)

    def full_response(self) -> Json:
        return self._head | {
            "object": self.response_object,
            "choices": list(map(self._whole_choice, self._choices)),
            "usage": self._usage(),
            "speculation": self._speculation(),
        }

    def _events(self, update: ChoiceUpdate) -> list[Json]:
        """The last delta carries the speculation statistics, and the usage follows it if it was asked for."""
        self._generated += len(update.tokens)
        if (delta := self._delta(update)) is None:
            return []
        chunk = self._chunk(delta)
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = _token_counts(sum(map(len, self._prepared.prompts)), self._generated)
        if not self.done:
            return [chunk]
        chunk["speculation"] = self._speculation()
        if not self._body.stream_options.include_usage:
            return [chunk]
        return [chunk, chunk | {"choices": [], "usage": self._usage()}]

    @cached_property
    def _choices(self) -> list[Json]:
        return [{} for _ in range(self._count)]

    @cached_property
    def _head(self) -> Json:
        return {"id": new_id(self.id_prefix), "created": self._created, "model": self._model}

    def _chunk(self, delta: Json) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [delta]}

    def _prompt_logprobs(self, update: ChoiceUpdate) -> Json:
        """vLLM's field, if it was asked for and this is the choice's first update."""
        if update.prompt_logprobs is None or (count := self._body.prompt_logprobs) is None:
            return {}
        prompt = self._prepared.prompts[update.choice // self._body.n]
        return {"prompt_logprobs": EncodedList(self._formatter.prompt_logprobs(prompt, update.prompt_logprobs, count))}

    def _usage(self) -> Json:
        counts = _token_counts(self._total("prompt_tokens", every=self._body.n), self._total("tokens"))
        return counts | {"prompt_tokens_details": {"cached_tokens": self._total("reused_tokens", every=self._body.n)}}


def _token_counts(prompt: int, generated: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


@dataclass
class OutputBlock:
    kind: Kind
    index: int
    call: ToolCall | None = None
    closed: bool = False
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockBuilder(Builder[BodyType]):
    """What /v1/responses and /v1/messages share: one answer as a run of blocks, each opened, filled and closed."""

    def __init__(self, body: BodyType, prepared: PreparedRequest, model: str, formatter: TokenFormatter) -> None:
        super().__init__(body, prepared, model, formatter)
        self._blocks: list[OutputBlock] = []  # only the last one can be open
        self._tokens: list[int] = []
        self._latest: dict[str, Json] = {}  # event of each type

    def keep(self, events: Sequence[Json]) -> None:
        self._latest |= {event["type"]: event for event in events}

    @abstractmethod
    def _opened(self, block: OutputBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _extended(self, block: OutputBlock, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: OutputBlock, cut_short: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _finished(self, reason: str) -> Iterator[Json]: ...

    def _events(self, update: ChoiceUpdate) -> list[Json]:
        reason = update.finish_reason
        self._tokens += update.tokens
        events: list[Json] = []
        for kind, text, call, _ in self._prepared.outputs.parse(update).parts:
            if not (block := self._open_block) or (block.kind, block.call) != (kind, call):
                events += self._open(kind, call)
            self._blocks[-1].pieces.append(text)
            events += self._extended(self._blocks[-1], text)
        if reason == "stop" and all(block.kind == "reasoning" for block in self._blocks):
            events += self._open("text")  # an agent's loop ends only at a message, even an empty one
        if reason or ((block := self._open_block) and block.call and block.call.whole):
            events += self._close(cut_short=reason == "length")
        return [*events, *self._finished(reason)] if reason else events

    @property
    def _open_block(self) -> OutputBlock | None:
        return next((block for block in self._blocks[-1:] if not block.closed), None)

    def _open(self, kind: Kind, call: ToolCall | None = None) -> Iterator[Json]:
        yield from self._close(cut_short=False)
        self._blocks.append(OutputBlock(kind, len(self._blocks), call))
        yield from self._opened(self._blocks[-1])

    def _close(self, cut_short: bool) -> Iterator[Json]:
        if block := self._open_block:
            block.closed = True
            yield from self._closed(block, not block.call.whole if block.call else cut_short)

    def _reasoning_tokens(self) -> int:
        counted = sum(self._formatter.count(block.text) for block in self._blocks if block.kind == "reasoning")
        return min(counted, len(self._tokens))
