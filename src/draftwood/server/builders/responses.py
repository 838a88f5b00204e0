"""The response of /v1/responses. Its events get their sequence numbers as they are sent."""

import time
from collections.abc import Iterator, Sequence

from draftwood.server.bodies.responses import ResponsesRequest
from draftwood.server.builders.base import new_id
from draftwood.server.builders.blocks import BlockBuilder, OutputBlock
from draftwood.server.builders.tokens import TokenFormatter
from draftwood.server.inference import Json
from draftwood.server.requests import PreparedRequest

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "tools", "reasoning", "user"}


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}


def _part(block: OutputBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


class ResponsesBuilder(BlockBuilder[ResponsesRequest]):
    def __init__(
        self, body: ResponsesRequest, prepared: PreparedRequest, model: str, formatter: TokenFormatter
    ) -> None:
        super().__init__(body, prepared, model, formatter)
        self._id = new_id("")
        self._output: list[Json] = []  # the items that are done
        self._response: Json = body.model_dump(include=_ECHOED) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": model,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "text": {"format": body.text.format.model_dump(by_alias=True, exclude_defaults=True)},
            "temperature": prepared.params.temperature,
            "top_p": prepared.params.top_p,
            "metadata": body.metadata or {},
            "previous_response_id": None,
            "background": False,
            "store": False,
            "truncation": "disabled",
        }

    def start(self) -> list[Json]:
        return [_event(kind, response=self._response) for kind in ("created", "in_progress")]

    def full_response(self, events: Sequence[Json]) -> Json:
        response: Json = events[-1]["response"]
        return response

    def _opened(self, block: OutputBlock) -> Iterator[Json]:
        yield _event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            yield _event("content_part.added", **self._place(block), part=_part(block))

    def _extended(self, block: OutputBlock, piece: str) -> Iterator[Json]:
        yield self._text_event(block, "delta", delta=piece)

    def _closed(self, block: OutputBlock, cut_short: bool) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done", name=block.name, arguments=block.text)
        else:
            yield self._text_event(block, "done", text=block.text)
            yield _event("content_part.done", **self._place(block), part=_part(block))
        self._output.append(self._item(block, "incomplete" if cut_short else "completed"))
        yield _event("output_item.done", output_index=block.index, item=self._output[-1])

    def _finished(self, reason: str) -> Iterator[Json]:
        stats = self._stats[0]
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": stats.prompt_tokens + stats.tokens,
        }
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        results = {"output": self._output, "usage": usage, "speculation": self._speculation()}
        yield _event(ending["status"], response=self._response | results | ending)

    def _item_id(self, block: OutputBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}{self._id}{block.index}"

    def _item(self, block: OutputBlock, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _place(self, block: OutputBlock) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: OutputBlock, stage: str, **fields: object) -> Json:
        event = _event(f"{_TEXT_EVENTS[block.kind]}.{stage}", **self._place(block), **fields)
        return event | {"logprobs": []} if block.kind == "text" else event
