"""Parsing tool calls that wrap JSON in <tool_call> tags, from streamed text."""

import json
import secrets
from typing import Any

from draftwood.text.reasoning import END_THINK, THINK, next_tag

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def parse_json(text: object) -> object:
    try:
        return json.loads(text, parse_constant=int) if isinstance(text, str) else None  # int refuses NaN
    except (ValueError, RecursionError):
        return None


class ToolCallParser:
    """Splits one answer into content and calls, however its text is chunked.

    A malformed call stays content, and so does one that the model only considers in its reasoning.
    """

    def __init__(self, opened: bool, parallel: bool, reasoning: bool = False) -> None:
        """The prompt may have `opened` a call, or begun the `reasoning`."""
        self._reasoning = reasoning
        self.count = 0
        self._inside, self._parallel = opened, parallel
        self._buffer = ""  # inside a call, its text so far; outside, a suffix that may start one
        self._opening = ""  # the spaces and tag that opened the call
        self._previous = " "  # the character before the buffer

    def read(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        content, calls, searched = "", list[dict[str, Any]](), max(0, len(self._buffer) - len(CLOSE))
        self._buffer += text
        while True:
            if self._inside:
                end = self._end_of_call(searched)
                if end < 0 and not last:
                    return content, calls
                body, closing = (self._buffer, "") if end < 0 else (self._buffer[:end], CLOSE)
                found = self._calls(body)
                content += self._opening + body + closing if found is None else ""
                calls += found or []
                self._take(len(body + closing))
                self._inside = False
            before, tag, after = (self._buffer, "", "") if self._reasoning else self._buffer.partition(OPEN)
            if switch := next_tag(self._previous + before, self._reasoning, 1):
                content += self._take(switch.end() - 1)
                self._reasoning = not self._reasoning
                continue
            if not tag:
                break
            content += before.rstrip()
            self._opening, self._buffer, self._inside, searched = before[len(before.rstrip()) :] + tag, after, True, 0
        if last:
            return content + (self._buffer.rstrip() if self.count else self._buffer), calls
        tags = (END_THINK,) if self._reasoning else (OPEN, THINK)
        partial = max(size for tag in tags for size in range(len(tag)) if self._buffer.endswith(tag[:size]))
        return content + self._take(len(self._buffer[: len(self._buffer) - partial].rstrip())), calls

    def _take(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        self._previous = taken[-1:] or self._previous
        return taken

    def _end_of_call(self, start: int) -> int:
        """A closing tag inside a JSON string closes nothing."""
        while (end := self._buffer.find(CLOSE, start)) >= 0:
            if self._buffer[:end].replace("\\\\", "").replace('\\"', "").count('"') % 2 == 0:
                break
            start = end + 1
        return end

    def _calls(self, body: str) -> list[dict[str, Any]] | None:
        parsed = parse_json(body)
        listed: list[Any] = parsed if isinstance(parsed, list) else [parsed]
        if not listed or not all(
            isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments", {}), dict)
            for call in listed
        ):
            return None
        calls = []
        for call in listed if self._parallel else listed[: not self.count]:
            function = {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False)}
            calls.append(
                {"index": self.count, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            )
            self.count += 1
        return calls
