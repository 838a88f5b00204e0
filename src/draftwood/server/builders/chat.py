"""The response of /v1/chat/completions."""

from collections.abc import Sequence

from draftwood.server.bodies.chat import ChatRequest
from draftwood.server.builders.choices import ChoicesBuilder
from draftwood.server.builders.tokens import finite, top_logprobs
from draftwood.server.engine_client import ChoiceUpdate
from draftwood.server.inference import Json
from draftwood.text.answer_parser import without_index

_REASONING_KEYS = ("reasoning_content", "reasoning")  # clients read one or the other


class ChatBuilder(ChoicesBuilder[ChatRequest]):
    id_prefix, chunk_object, response_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"

    def full_response(self, events: Sequence[Json]) -> Json:
        scores = {key: each[key] for each in events for key in each.keys() & {"prompt_logprobs"}}
        return super().full_response(events) | scores

    def _events(self, update: ChoiceUpdate) -> list[Json]:
        """The choices share one prompt, so its log-probabilities get a chunk of their own."""
        scores = self._prompt_logprobs(update) if update.choice == 0 else {}
        own_chunk = [self._chunk(self._choice(0, {})) | scores] if scores else []
        return own_chunk + super()._events(update)

    def _opening(self) -> list[Json]:
        return [self._choice(index, {"role": "assistant", "content": ""}) for index in range(self._count)]

    def _delta(self, update: ChoiceUpdate) -> Json | None:
        parser, reason = self._prepared.parsers[update.choice], update.finish_reason
        read = parser.read(update.text, last=reason is not None)
        reason = "tool_calls" if reason == "stop" and parser.call_count else reason
        fields = dict.fromkeys(_REASONING_KEYS, read.reasoning) | {
            "content": read.content,
            "tool_calls": read.tool_calls,
        }
        delta = {key: value for key, value in fields.items() if value}
        logprobs, count = None, self._body.top_logprobs
        if self._body.logprobs:
            entries = [
                self._entry(token, candidates[token])
                | {"top_logprobs": [self._entry(*pair) for pair in top_logprobs(candidates, count).items()]}
                for token, candidates in zip(update.tokens, update.logprobs, strict=True)
            ]
            logprobs = {"content": entries}
        return self._choice(update.choice, delta, logprobs, reason) if delta or logprobs or reason else None

    def _merge(self, deltas: Sequence[Json]) -> Json:
        content, reasoning = (
            "".join(each["delta"].get(key, "") for each in deltas) for key in ("content", "reasoning")
        )
        calls = [call for each in deltas for call in each["delta"].get("tool_calls", ())]
        message: Json = {"role": "assistant", "content": content}
        if reasoning:
            message |= dict.fromkeys(_REASONING_KEYS, reasoning)
        if calls:
            message |= {"content": content or None, "tool_calls": without_index(calls)}
        entries = [entry for each in deltas if each["logprobs"] for entry in each["logprobs"]["content"]]
        return {"message": message, "logprobs": {"content": entries} if self._body.logprobs else None}

    def _choice(self, index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._formatter.text(token),
            "logprob": finite(logprob),
            "bytes": list(self._formatter.bytes(token)),
        }
