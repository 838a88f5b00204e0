"""Timing one streamed answer of an OpenAI-compatible server, from the outside."""

import json
import re
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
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
    def __init__(
        self, url: str, api_key: str | None = None, model: str | None = None, preferred: str | None = None
    ) -> None:
        """Without `model`, the server is asked for its models, and must list `preferred` or only one."""
        self.url = _base_url(url)
        self._api_key = (api_key or "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):  # the HTTP client's error would quote it
            raise DraftwoodError(f"The key for {self.url} has characters that HTTP does not allow. Check it.")
        self.model = model or self._listed_model(preferred)

    def stream(self, route: str, body: Mapping[str, Any]) -> TimedAnswer:
        body = {**body, "model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        pieces = list[str]()
        times = list[float]()
        usage = dict[str, int]()
        ended = False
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

    def _listed_model(self, preferred: str | None) -> str:
        with self._open("models") as response:
            names = [str(each["id"]) for each in json.load(response)["data"]]
        if preferred and preferred in names:
            return preferred
        if len(names) != 1:
            listed = ", ".join(names[:8]) or "none"
            raise DraftwoodError(f"{self.url} lists {len(names)} models ({listed}). Choose with --against-model.")
        return names[0]

    @contextmanager
    def _open(self, route: str, body: Mapping[str, Any] | None = None) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        url = f"{self.url}/{route}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if self._api_key:  # a redirect may lead to another host, so it gets no key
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


def rival_endpoints(urls: Sequence[str], keys: Sequence[str], models: Sequence[str]) -> dict[str, Endpoint]:
    """The servers to race, by name. Keys and models pair with `urls` in order, and an empty one means none.

    A single key may serve several URLs of one server. A single model serves those of several URLs that list it.
    """
    urls = list(map(_base_url, urls))
    preferred = None
    if len(keys) == 1 and (not keys[0] or len({urlsplit(url)[:2] for url in urls}) == 1):
        keys = [keys[0]] * len(urls)
    if not models or len(models) == 1 < len(urls):
        preferred = next(iter(models), None)
        models = [""] * len(urls)
    for option, values in (("--against-key (or DRAFTWOOD_AGAINST_KEY)", keys), ("--against-model", models)):
        if len(values) != len(urls):
            raise DraftwoodError(
                f"There are {len(urls)} of --against and {len(values)} of {option}, so it is unclear which server each "
                f"is for. Give {option.split()[0]} once per URL, in the same order, and '' where a server needs none."
            )
    endpoints = [Endpoint(*each, preferred) for each in zip(urls, keys, models, strict=True)]
    if preferred and preferred not in (each.model for each in endpoints):
        raise DraftwoodError(f"No server lists the model {preferred}. Give --against-model once per URL.")
    return {each.url if urls.count(each.url) == 1 else f"{each.url} ({each.model})": each for each in endpoints}


def _base_url(url: str) -> str:
    """The base that OpenAI's clients take. A URL without a path gets /v1."""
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
    return f"{parts.scheme}://{parts.netloc}{path}"


def _text(choice: Mapping[str, Any]) -> str:
    """Reasoning counts alike whether a server sends it within tags, in its own field, or under both of its names."""
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    return re.sub("</?think>", "", reasoning + (delta.get("content") or choice.get("text") or ""))
