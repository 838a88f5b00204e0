"""The response of Anthropic's /v1/messages."""

import json
from collections.abc import Iterator, Sequence

from draftwood.server.bodies.messages import MessagesRequest
from draftwood.server.builders.base import new_id
from draftwood.server.builders.blocks import BlockBuilder, OutputBlock
from draftwood.server.inference import Json

# Per kind of block: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # nothing checks it, but some clients drop a thinking block that has none


def _content(block: OutputBlock, signature: str = _SIGNATURE) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _usage(prompt: int, reused: int, generated: int) -> Json:
    """Here the input tokens leave out those that were read from the cache."""
    return {
        "input_tokens": prompt - reused,
        "cache_read_input_tokens": reused,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


class MessagesBuilder(BlockBuilder[MessagesRequest]):
    def start(self) -> list[Json]:
        message: Json = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(len(self._prepared.prompts[0]), 0, 0),
        }
        return [{"type": "message_start", "message": message}]

    def full_response(self, events: Sequence[Json]) -> Json:
        start, *_, end, _ = events
        results = {
            "content": list(map(_content, self._blocks)),
            "usage": end["usage"],
            "speculation": end["speculation"],
        }
        return {**start["message"], **end["delta"], **results}

    def _opened(self, block: OutputBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, signature="")}

    def _extended(self, block: OutputBlock, piece: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def _closed(self, block: OutputBlock, cut_short: bool) -> Iterator[Json]:
        if block.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signed}
        yield {"type": "content_block_stop", "index": block.index}

    def _finished(self, reason: str) -> Iterator[Json]:
        stats, stop = self._stats[0], None
        if reason == "length":
            reason = (
                "max_tokens" if stats.tokens == self._prepared.params.max_tokens else "model_context_window_exceeded"
            )
        elif self._calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if (stop := self._stop_sequence()) else "end_turn"
        usage = _usage(stats.prompt_tokens, stats.reused_tokens, stats.tokens)
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": reason, "stop_sequence": stop},
            "usage": usage | {"output_tokens_details": {"thinking_tokens": self._reasoning_tokens()}},
            "speculation": self._speculation(),
        }
        yield {"type": "message_stop"}

    def _stop_sequence(self) -> str | None:
        """Of the stop strings that the last token completed, the one that starts first."""
        stops = {stop.encode(): stop for stop in self._prepared.params.stop or ()}
        *earlier, last = map(self._formatter.bytes, self._tokens[-max(map(len, stops), default=1) :])
        before = b"".join(earlier)
        starts = {stop: (before + last).find(data, max(0, len(before) - len(data) + 1)) for data, stop in stops.items()}
        return min((stop for stop, start in starts.items() if start >= 0), key=starts.__getitem__, default=None)
