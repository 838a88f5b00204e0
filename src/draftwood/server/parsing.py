"""Parsing and validating a body off the event loop.

A parser holds the GIL until it has finished, so a body's values are counted before any is parsed.
"""

import json
import logging
import re
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, get_type_hints

import numpy as np
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError

from draftwood.server import limits
from draftwood.server.bodies.base import RequestBody
from draftwood.server.errors import ApiError, unsupported
from draftwood.server.threads import off_loop
from draftwood.server.wire import while_connected

log = logging.getLogger("draftwood")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_ALTERNATIVE = re.compile(r"(constrained-)?str|.*\[.*|[A-Z]\w*")  # how pydantic names one member of a union


class IgnoredNames:
    """Names in the log, once each, what requests have and the server ignores."""

    def __init__(self, message: str) -> None:
        self._message = message
        self._named: set[str] = set()
        self._lock = threading.Lock()

    def note(self, names: Iterable[str]) -> None:
        """A client chooses the names, so they are cut short and escaped."""
        for name in dict.fromkeys(name[: limits.FIELD_NAME_LENGTH] for name in names):
            with self._lock:
                if name in self._named or len(self._named) >= limits.UNKNOWN_FIELDS:
                    continue
                self._named.add(name)
                last = len(self._named) == limits.UNKNOWN_FIELDS
            log.warning("%s%s", self._message % name, " No more will be named." * last)


_unknown_fields = IgnoredNames("Ignoring the unknown field %a in requests.")
_left_out = IgnoredNames("Requests offer the %s, which this server does not have. They are served without it.")


class ParsingRoute(APIRoute):
    """An endpoint's one argument, `body`, still describes it in the OpenAPI document."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if (model := get_type_hints(self.endpoint).get("body")) is None:
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            data = await request.body()
            body = await while_connected(request.receive, off_loop(len(data), parse_body, model, data))
            if body is None:
                return Response(status_code=400)  # nobody reads it
            body._client = request.state.client
            response: Response = await self.endpoint(body)
            return response

        return handle


def parse_body(model: type[RequestBody], data: bytes) -> RequestBody:
    _check_json_limits(data)
    try:
        body = model.model_validate(json.loads(data))
    except ValidationError as error:
        raise _explain(error.errors(include_url=False)) from None
    except json.JSONDecodeError as error:
        raise ApiError(400, f"The body is not valid JSON: {error.msg} at character {error.pos}.") from None
    except ValueError:
        raise ApiError(400, "The body is not valid JSON: it is not UTF-8, or a number has too many digits.") from None
    _unknown_fields.note(body.drop_undeclared())
    _left_out.note(body.left_out())
    body._size = len(data)
    return body


def _check_json_limits(data: bytes) -> None:
    marks = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    changes = _DEPTH_CHANGE[marks]
    if changes.cumsum(dtype=np.int32).max(initial=0) > limits.JSON_DEPTH:
        raise ApiError(400, f"The JSON is nested deeper than the limit of {limits.JSON_DEPTH}.")
    for what, count, most in (
        ("values", np.count_nonzero(marks == ord(",")), limits.JSON_VALUES),
        ("objects, lists and keys", np.count_nonzero((changes > 0) | (marks == ord(":"))), limits.JSON_OBJECTS),
    ):
        if count > most:
            raise ApiError(400, f"The JSON has {count:,} {what}, over the limit of {most:,}. Send less.")


def _explain(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    """A union field fails once per alternative. Report the failure of the alternative that was probably meant."""
    problem = max((each for each in problems[:100] if each["loc"][:1] == problems[0]["loc"][:1]), key=_progress)
    steps = [str(step)[: limits.FIELD_NAME_LENGTH] for step in problem["loc"]]
    place = ".".join(step for step in steps if not _ALTERNATIVE.fullmatch(step))
    # A kind of content, item or tool that is not ours, such as an image or a web search.
    if problem["type"] == "union_tag_invalid":
        return _unsupported_type(f"{place}.type", problem["ctx"]["tag"], problem["ctx"]["expected_tags"])
    if problem["type"] == "literal_error" and steps[-1] == "type" and isinstance(problem["input"], str):
        return _unsupported_type(place, problem["input"], problem["ctx"]["expected"])
    return ApiError(400, f"{place or 'The body'}: {problem['msg']}.", place or None)


def _progress(problem: Mapping[str, Any]) -> tuple[bool, int]:
    """How far validation got. It got nowhere if the value, or its first item, has another type than the alternative."""
    last = problem["loc"][-1] if problem["loc"] else 0
    at_start = last == 0 or bool(_ALTERNATIVE.fullmatch(str(last)))
    return not (at_start and problem["type"].endswith("_type")), len(problem["loc"])


def _unsupported_type(place: str, given: str, expected: str) -> ApiError:
    return unsupported(place, f"It takes {expected}, not {given[: limits.FIELD_NAME_LENGTH]!r}.")
