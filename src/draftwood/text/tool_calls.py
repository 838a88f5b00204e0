"""Parsing tool calls that wrap JSON in <tool_call> tags, from streamed text."""

import json
import secrets
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def parse_json(text: object) -> object:
    try:
        return json.loads(text, parse_constant=int) if isinstance(text, str) else None  # int refuses NaN
    except (ValueError, RecursionError):
        return None


class ToolCallParser:
    """Splits one answer into content and calls, the same way wherever its pieces end. A bad call stays content."""

    def __init__(self, opened: bool, parallel: bool) -> None:
        self.count = 0
        self._inside, self._parallel = opened, parallel
        self._held = ""  # inside a call, its text so far; outside, a tail that may lead to one
        self._lead = ""  # the spaces and tag that opened the call

    def read(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        content, calls, searched = "", list[dict[str, Any]](), max(0, len(self._held) - len(CLOSE))
        self._held += text
        while True:
            if self._inside:
                end = self._end_of_call(searched)
                if end < 0 and not last:
                    return content, calls
                body, closing = (self._held, "") if end < 0 else (self._held[:end], CLOSE)
                found = self._calls(body)
                content += self._lead + body + closing if found is None else ""
                calls += found or []
                self._held, self._inside = self._held[len(body + closing) :], False
            before, tag, after = self._held.partition(OPEN)
            if not tag:
                break
            content += before.rstrip()
            self._lead, self._held, self._inside, searched = before[len(before.rstrip()) :] + tag, after, True, 0
        if last:
            return content + (self._held.rstrip() if self.count else self._held), calls
        partial = next((size for size in range(len(OPEN) - 1, 0, -1) if self._held.endswith(OPEN[:size])), 0)
        sure = self._held[: len(self._held) - partial].rstrip()
        self._held = self._held[len(sure) :]
        return content + sure, calls

    def _end_of_call(self, start: int) -> int:
        """A closing tag inside a JSON string closes nothing."""
        while (end := self._held.find(CLOSE, start)) >= 0:
            if self._held[:end].replace("\\\\", "").replace('\\"', "").count('"') % 2 == 0:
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
