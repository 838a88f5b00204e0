"""Building OpenAI's responses: streamed chunks, or the same deltas merged into one response."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from draftwood.engine.request import Stats
from draftwood.server.requests import PreparedRequest
from draftwood.server.schema import ChatRequest, CompletionRequest, GenerationRequest
from draftwood.server.worker import ChoiceUpdate

Json = dict[str, Any]
_MIN_LOGPROB = -9999.0  # JSON has no infinity


class ResponseBuilder(ABC):
    id_prefix: str
    chunk_kind: str
    whole_kind: str

    def __init__(
        self, body: GenerationRequest, prepared: PreparedRequest, model: str, token_bytes: Callable[[int], bytes]
    ) -> None:
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._body, self._token_bytes, self._count = body, token_bytes, len(prepared.generations)
        self._stats: dict[int, Stats] = {}

    @property
    def done(self) -> bool:
        return len(self._stats) == self._count

    @abstractmethod
    def opening(self) -> list[Json]:
        """Each choice's first delta, if it has one before any text."""

    @abstractmethod
    def delta(self, update: ChoiceUpdate) -> Json | None:
        """None if there is nothing to send yet."""

    @abstractmethod
    def merge(self, deltas: Sequence[Json]) -> Json:
        """One choice's deltas merged, without its index and finish reason."""

    def take(self, update: ChoiceUpdate) -> Json | None:
        if update.finish_reason:
            self._stats[update.choice] = update.stats
        return self.delta(update)

    def chunks(self, delta: Json) -> list[Json]:
        """The last delta carries the speculation statistics, and the usage follows it if it was asked for."""
        chunk = self._head | {"object": self.chunk_kind, "choices": [delta]}
        if not self.done:
            return [chunk]
        chunk["speculation"] = self._speculation()
        return [chunk, chunk | {"choices": [], "usage": self._usage()}][: 1 + self._body.stream_options.include_usage]

    def whole(self, deltas: Sequence[Json]) -> Json:
        by_choice: list[list[Json]] = [[] for _ in range(self._count)]
        for delta in deltas:
            by_choice[delta["index"]].append(delta)
        choices = [
            {"index": index, **self.merge(own), "finish_reason": own[-1]["finish_reason"]}
            for index, own in enumerate(by_choice)
        ]
        return self._head | {
            "object": self.whole_kind,
            "choices": choices,
            "usage": self._usage(),
            "speculation": self._speculation(),
        }

    def _total(self, name: str, every: int = 1) -> Any:
        return sum(getattr(stats, name) for choice, stats in self._stats.items() if choice % every == 0)

    def _usage(self) -> Json:
        prompt, generated = self._total("prompt_tokens", every=self._body.n), self._total("tokens")
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": self._total("reused_tokens", every=self._body.n)},
        }

    def _speculation(self) -> Json:
        totals = {
            name: self._total(name) for name in ("rounds", "drafted", "accepted", "prefill_seconds", "decode_seconds")
        }
        later_tokens = self._total("tokens") - self._count
        return totals | {"tokens_per_round": later_tokens / totals["rounds"] if totals["rounds"] else 1.0}

    def _token_text(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="backslashreplace")


def _best(logprobs: dict[int, float], count: int) -> list[tuple[int, float]]:
    ranked = sorted(logprobs.items(), key=lambda pair: (-pair[1], pair[0]))
    return [(token, max(logprob, _MIN_LOGPROB)) for token, logprob in ranked[:count]]


class ChatResponseBuilder(ResponseBuilder):
    id_prefix, chunk_kind, whole_kind = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def __init__(
        self, body: ChatRequest, prepared: PreparedRequest, model: str, token_bytes: Callable[[int], bytes]
    ) -> None:
        super().__init__(body, prepared, model, token_bytes)
        self._top_logprobs = body.top_logprobs if body.logprobs else None
        self._parsers = (
            [prepared.tool_call_parser() for _ in prepared.generations] if prepared.tool_call_parser else None
        )

    def opening(self) -> list[Json]:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **first} for index in range(self._count)]

    def delta(self, update: ChoiceUpdate) -> Json | None:
        content, calls, reason = update.text, list[Json](), update.finish_reason
        if self._parsers:
            content, calls = self._parsers[update.choice].read(update.text, last=reason is not None)
            reason = "tool_calls" if reason == "stop" and self._parsers[update.choice].count else reason
        delta = {key: value for key, value in (("content", content), ("tool_calls", calls)) if value}
        logprobs = None
        if self._top_logprobs is not None:
            entries = [
                self._entry(token, candidates[token])
                | {"top_logprobs": [self._entry(*pair) for pair in _best(candidates, self._top_logprobs)]}
                for token, candidates in zip(update.tokens, update.logprobs, strict=True)
            ]
            logprobs = {"content": entries}
        if not (delta or logprobs or reason):
            return None
        return {"index": update.choice, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def merge(self, deltas: Sequence[Json]) -> Json:
        content = "".join(each["delta"].get("content", "") for each in deltas)
        calls = [call for each in deltas for call in each["delta"].get("tool_calls", ())]
        message: Json = {"role": "assistant", "content": content}
        if calls:
            unnumbered = [{key: value for key, value in call.items() if key != "index"} for call in calls]
            message |= {"content": content or None, "tool_calls": unnumbered}
        entries = [entry for each in deltas if each["logprobs"] for entry in each["logprobs"]["content"]]
        return {"message": message, "logprobs": None if self._top_logprobs is None else {"content": entries}}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._token_text(token),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(self._token_bytes(token)),
        }


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix, chunk_kind, whole_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, body: CompletionRequest, prepared: PreparedRequest, model: str, token_bytes: Callable[[int], bytes]
    ) -> None:
        super().__init__(body, prepared, model, token_bytes)
        self._top_logprobs, self._echoes = body.logprobs, prepared.echoes
        self._offsets = [0] * self._count  # characters

    def opening(self) -> list[Json]:
        echoes = [echo for echo in self._echoes for _ in range(self._body.n)]
        return [
            {"index": index, "text": echo, "logprobs": None, "finish_reason": None} for index, echo in enumerate(echoes)
        ]

    def delta(self, update: ChoiceUpdate) -> Json | None:
        logprobs = None if self._top_logprobs is None else self._logprobs(update, self._top_logprobs)
        if not (update.text or logprobs or update.finish_reason):
            return None
        return {
            "index": update.choice,
            "text": update.text,
            "logprobs": logprobs,
            "finish_reason": update.finish_reason,
        }

    def merge(self, deltas: Sequence[Json]) -> Json:
        parts = [each["logprobs"] for each in deltas if each["logprobs"]]
        logprobs = {key: [item for part in parts for item in part[key]] for key in parts[0]} if parts else None
        return {"text": "".join(each["text"] for each in deltas), "logprobs": logprobs}

    def _logprobs(self, update: ChoiceUpdate, top_logprobs: int) -> Json:
        offsets = []
        for token in update.tokens:
            offsets.append(self._offsets[update.choice])
            # A character is counted at its first byte.
            self._offsets[update.choice] += sum(byte & 0xC0 != 0x80 for byte in self._token_bytes(token))
        pairs = list(zip(update.tokens, update.logprobs, strict=True))
        return {
            "tokens": list(map(self._token_text, update.tokens)),
            "token_logprobs": [max(candidates[token], _MIN_LOGPROB) for token, candidates in pairs],
            "top_logprobs": [
                {self._token_text(token): logprob for token, logprob in _best(candidates, top_logprobs + 1)}
                for _, candidates in pairs
            ],
            "text_offset": offsets,
        }
