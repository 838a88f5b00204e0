"""OpenAI's batch JSONL. Each line is a request, and goes through the server's own code without a socket."""

import json
from contextlib import aclosing
from typing import Any

from draftwood.batch.results import OPENAI_ID
from draftwood.core.errors import DraftwoodError
from draftwood.server.bodies.generation import GenerationRequest
from draftwood.server.errors import ApiError
from draftwood.server.parsing import parse_body
from draftwood.server.routes.chat import ChatRequest
from draftwood.server.routes.completions import CompletionRequest
from draftwood.server.routes.responses import ResponsesRequest
from draftwood.server.service import Service
from draftwood.server.wire import Json, WireFormat, encode
from draftwood.text.records import Row

_ROUTES: dict[str, type[GenerationRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
}


async def answer_request(service: Service, index: int, row: Row) -> dict[str, Any]:
    custom_id = row.record.get("custom_id") if isinstance(row.record, dict) else None
    status, failure = 200, None
    try:
        async with aclosing(service.answer(_request(row))) as answer:
            [response] = await anext(answer)
        body = json.loads(b"".join(map(bytes, encode(response))))
    except ApiError as error:
        if error.status >= 500:
            raise DraftwoodError(f"{row.where}: {error.message} Repeat the command to continue.") from error
        status, body = error.status, WireFormat().error(error)
        message = error.message if error.message.startswith(row.where) else f"{row.where}: {error.message}"
        failure = {"code": error.code or "invalid_request", "message": message}
    answered: Json = {"status_code": status, "request_id": f"req_{index}", "body": body}
    return {"id": f"{OPENAI_ID}{index}", "custom_id": custom_id, "response": answered, "error": failure}


def _request(row: Row) -> GenerationRequest:
    """Its `model` is not looked at, so that a file which was written for OpenAI runs as it is."""
    line = row.record
    if isinstance(line, DraftwoodError):
        raise ApiError(400, str(line), code="invalid_json_line")
    if not (isinstance(line, dict) and line.get("custom_id") is not None and isinstance(line.get("body"), dict)):
        raise ApiError(400, "Each line needs a custom_id, a url, and an object as its body.")
    if line.get("method", "POST") != "POST" or str(line.get("url")) not in _ROUTES:
        raise ApiError(400, f"The method must be POST, and the url one of {', '.join(_ROUTES)}.", "url", "invalid_url")
    body = parse_body(_ROUTES[line["url"]], json.dumps(line["body"]).encode())
    assert isinstance(body, GenerationRequest)
    if body.stream:
        raise ApiError(400, "A batch's answers are not streamed. Leave out stream.", "stream")
    return body
