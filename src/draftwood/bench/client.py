"""Timing one streamed answer of an OpenAI-compatible server, from the outside."""

import json
import re
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from draftwood.core.errors import DraftwoodError, brief

_SILENT_SECONDS = 1800  # a long prompt's prefill on a slow CPU is silent for minutes
_ERROR_BYTES = 300
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would be timed too


@dataclass(frozen=True)
class TimedAnswer:
    text: str
    tokens: int | None  # both counts are the server's own, if it gives them
    prompt_tokens: int | None
    first_seconds: float  # from the request to the first text,
    last_seconds: float  # and to the last


class Endpoint:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        """`url` is the base that OpenAI's clients take. One without a path gets /v1."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("it needs http or https, and a host")
            if parts.username is not None or parts.query:
                raise ValueError("it may have no password or query, and a key goes in --against-key")
        except ValueError as error:
            raise DraftwoodError(
                f"Cannot use the URL of --against: {brief(error)}. Give one like http://127.0.0.1:8080/v1."
            ) from error
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        self.url, self._api_key = f"{parts.scheme}://{parts.netloc}{path}", api_key
        self.model = model or self._only_model()

    def stream(self, route: str, body: Mapping[str, Any]) -> TimedAnswer:
        body = {**body, "model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        pieces, times, usage, ended = list[str](), list[float](), dict[str, int](), False
        started = time.perf_counter()
        with self._open(route, body) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    ended = True
                    break
                event = json.loads(data)
                if event.get("error"):
                    raise ValueError(f"it sent the error {json.dumps(event['error'])[:_ERROR_BYTES]}")
                counts = event.get("usage") or {}
                usage |= {key: int(counts[key]) for key in ("completion_tokens", "prompt_tokens") if counts.get(key)}
                for choice in event.get("choices") or ():
                    ended |= bool(choice.get("finish_reason"))
                    if piece := _text(choice):
                        pieces.append(piece)
                        times.append(time.perf_counter() - started)
            if not ended:
                raise ValueError("its answer was no event stream, or broke off")
            times = times or [time.perf_counter() - started]
            text = "".join(pieces)
        return TimedAnswer(text, usage.get("completion_tokens"), usage.get("prompt_tokens"), times[0], times[-1])

    def _only_model(self) -> str:
        with self._open("models") as response:
            names = [str(each["id"]) for each in json.load(response)["data"]]
        if len(names) != 1:
            listed = ", ".join(names[:8]) or "none"
            raise DraftwoodError(f"{self.url} lists {len(names)} models ({listed}). Choose with --against-model.")
        return names[0]

    @contextmanager
    def _open(self, route: str, body: Mapping[str, Any] | None = None) -> Iterator[HTTPResponse]:
        data, url = None if body is None else json.dumps(body).encode(), f"{self.url}/{route}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with _direct.open(request, timeout=_SILENT_SECONDS) as response:
                yield response
        except HTTPError as error:
            words = " ".join(error.read(_ERROR_BYTES).decode(errors="replace").split())
            advice = " Give its key with --against-key." if error.code in (401, 403) else ""
            raise DraftwoodError(f"{url} answered {error.code}: {words or error.reason}.{advice}") from error
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", None) or brief(error)
            raise DraftwoodError(f"Cannot reach {url}: {cause}. See whether that server is running.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DraftwoodError(f"{url} does not answer as OpenAI's API does: {brief(error)}.") from error


def _text(choice: Mapping[str, Any]) -> str:
    """Reasoning counts alike whether a server sends it within tags, in its own field, or under both of its names."""
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    return re.sub("</?think>", "", reasoning + (delta.get("content") or choice.get("text") or ""))
