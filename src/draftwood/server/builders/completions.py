"""The response of /v1/completions."""

from collections.abc import Sequence
from functools import cached_property

from draftwood.server.bodies.completions import CompletionRequest
from draftwood.server.builders.choices import ChoicesBuilder
from draftwood.server.builders.tokens import Logprobs, finite, top_logprobs
from draftwood.server.engine_client import ChoiceUpdate
from draftwood.server.inference import Json


def _characters(piece: bytes) -> int:
    """A character is counted at its first byte."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)


class CompletionBuilder(ChoicesBuilder[CompletionRequest]):
    id_prefix, chunk_object, response_object = "cmpl-", "text_completion", "text_completion"

    @cached_property
    def _echoes(self) -> list[str]:
        return [echo for echo in self._prepared.echoes for _ in range(self._body.n)]

    @cached_property
    def _offsets(self) -> list[int]:
        """Where each choice's next token starts, in characters."""
        return list(map(len, self._echoes)) or [0] * self._count

    def _opening(self) -> list[Json]:
        if self._body.logprobs is not None:  # the echo waits for its log-probabilities
            return []
        return [
            {"index": index, "text": echo, "logprobs": None, "finish_reason": None}
            for index, echo in enumerate(self._echoes)
        ]

    def _delta(self, update: ChoiceUpdate) -> Json | None:
        text, logprobs, scores = update.text, None, self._prompt_logprobs(update)
        if (count := self._body.logprobs) is not None:
            tokens, offsets = update.tokens, self._advance(update)
            listed: list[Logprobs | None] = [*update.logprobs]
            if self._body.echo and update.prompt_logprobs is not None:
                prompt, echo = self._prepared.prompts[update.choice // self._body.n], self._echoes[update.choice]
                text, tokens, listed = echo + text, prompt + tokens, update.prompt_logprobs + listed
                offsets = self._echo_offsets(prompt, echo) + offsets
            logprobs = self._logprobs(tokens, listed, count) | {"text_offset": offsets}
        if not (text or logprobs or scores or update.finish_reason):
            return None
        return {
            "index": update.choice,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": update.finish_reason,
        } | scores

    def _merge(self, deltas: Sequence[Json]) -> Json:
        parts = [each["logprobs"] for each in deltas if each["logprobs"]]
        logprobs = {key: [item for part in parts for item in part[key]] for key in parts[0]} if parts else None
        scores = {key: each[key] for each in deltas for key in each.keys() & {"prompt_logprobs"}}
        return {"text": "".join(each["text"] for each in deltas), "logprobs": logprobs} | scores

    def _logprobs(self, tokens: list[int], listed: list[Logprobs | None], count: int) -> Json:
        """The first token of a prompt has none."""
        chosen: list[float | None] = []
        tops: list[dict[str, float] | None] = []
        for token, candidates in zip(tokens, listed, strict=True):
            if candidates is None:
                chosen.append(None)
                tops.append(None)
                continue
            chosen.append(logprob := finite(candidates[token]))
            top: dict[str, float] = {}
            for each, value in (top_logprobs(candidates, count) | {token: logprob}).items():
                top.setdefault(self._formatter.text(each), value)  # of two with the same text, the likelier stays
            tops.append(top)
        return {"tokens": list(map(self._formatter.text, tokens)), "token_logprobs": chosen, "top_logprobs": tops}

    def _advance(self, update: ChoiceUpdate) -> list[int]:
        offsets = []
        for token in update.tokens:
            offsets.append(self._offsets[update.choice])
            self._offsets[update.choice] += _characters(self._formatter.bytes(token))
        return offsets

    def _echo_offsets(self, prompt: list[int], echo: str) -> list[int]:
        """What the tokenizer added, such as a start token or a first space, is not in the echo and takes no room."""
        data, read, offsets, characters = echo.encode(), 0, [], 0
        for piece in map(self._formatter.bytes, prompt):
            offsets.append(characters)
            found = next((each for each in (piece, piece.removeprefix(b" ")) if data.startswith(each, read)), b"")
            read, characters = read + len(found), characters + _characters(found)
        return offsets
