"""Racing servers. They take turns on the same prompts through one client, so a drifting machine slows them alike."""

import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from statistics import median
from typing import Any

from draftwood.bench.client import Endpoint, TimedAnswer
from draftwood.core.errors import DraftwoodError
from draftwood.core.intervals import ratio_interval

OURS = "draftwood"
_WARM_UP = "Say hello."


@dataclass(frozen=True)
class Turn:
    """One server's answers to the prompts that were sent together. The lists have an entry for each."""

    server: str
    prompts: list[int]  # indices into the prompt file
    seconds: float  # from the first request to the end of the last answer
    tokens: list[int]
    prompt_tokens: list[int | None]
    first_token_seconds: list[float]
    decode_seconds: list[float]  # from the first text to the last
    same_text: list[bool]  # as Draftwood's, apart from whitespace


@dataclass(frozen=True)
class Ratio:
    """Draftwood's speed over the other server's."""

    value: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Standing:
    server: str
    decode_tokens_per_second: float | None  # of one request; None if each answer came in one piece
    first_token_seconds: float  # the median
    end_to_end_tokens_per_second: float  # of all requests together
    decode_ratio: Ratio | None
    end_to_end_ratio: Ratio | None
    same_answers: int


def race(
    servers: Mapping[str, Endpoint],
    conversations: Sequence[list[dict[str, Any]]],
    settings: Mapping[str, Any],
    batch: int,
    raw: bool,
    count_tokens: Callable[[str], int],
    advance: Callable[[float], None],
) -> list[Turn]:
    """`count_tokens` serves for a server that reports no usage."""

    def ask(server: Endpoint, messages: list[dict[str, Any]], **changes: Any) -> TimedAnswer:
        if raw:
            return server.stream(
                "completions", {**settings, **changes, "prompt": "\n".join(each["content"] for each in messages)}
            )
        return server.stream("chat/completions", {**settings, **changes, "messages": messages})

    for server in servers.values():
        ask(server, [{"role": "user", "content": _WARM_UP}], max_tokens=8)
    turns = []
    names = list(servers)
    with ThreadPool(batch) as threads:  # its threads are daemons, so Ctrl-C does not wait for the answers
        for number, first in enumerate(range(0, len(conversations), batch)):
            chosen = conversations[first : first + batch]
            results = {}
            for name in names[number % len(names) :] + names[: number % len(names)]:
                started = time.perf_counter()
                answers = threads.map(partial(ask, servers[name]), chosen, chunksize=1)
                results[name] = answers, time.perf_counter() - started
                advance(len(chosen) / len(conversations) / len(names))
            for name in names:
                answers, seconds = results[name]
                turns.append(
                    Turn(
                        name,
                        list(range(first, first + len(chosen))),
                        seconds,
                        [each.tokens or count_tokens(each.text) for each in answers],
                        [each.prompt_tokens for each in answers],
                        [each.first_seconds for each in answers],
                        [each.last_seconds - each.first_seconds for each in answers],
                        [_visible(a.text) == _visible(b.text) for a, b in zip(answers, results[OURS][0], strict=True)],
                    )
                )
    return turns


def _visible(text: str) -> str:
    """Servers that split off reasoning trim the whitespace around it."""
    return "".join(text.split())


def standings(turns: Sequence[Turn]) -> list[Standing]:
    by_server = {turn.server: [each for each in turns if each.server == turn.server] for turn in turns}
    results = []
    for server, own in by_server.items():
        if (overall := _speed(own, _end_to_end)) is None:
            raise DraftwoodError(f"Every answer of {server} was empty, so there was nothing to time.")
        rivals = [] if server == OURS else by_server[OURS]
        results.append(
            Standing(
                server,
                _speed(own, _decoding),
                median(seconds for turn in own for seconds in turn.first_token_seconds),
                overall,
                _ratio(rivals, own, _decoding),
                _ratio(rivals, own, _end_to_end),
                sum(sum(turn.same_text) for turn in own),
            )
        )
    return results


_Measure = Callable[[Turn], tuple[float, float]]  # tokens and seconds


def _decoding(turn: Turn) -> tuple[float, float]:
    streamed = [tokens - 1 for tokens, seconds in zip(turn.tokens, turn.decode_seconds, strict=True) if seconds]
    return sum(streamed), sum(turn.decode_seconds)


def _end_to_end(turn: Turn) -> tuple[float, float]:
    return sum(turn.tokens), turn.seconds


def _speed(turns: Sequence[Turn], measure: _Measure) -> float | None:
    tokens, seconds = map(sum, zip(*map(measure, turns), strict=True))
    return tokens / seconds if tokens > 0 else None


def _ratio(ours: Sequence[Turn], theirs: Sequence[Turn], measure: _Measure) -> Ratio | None:
    pairs = [(*measure(a), *measure(b)) for a, b in zip(ours, theirs, strict=False)]
    pairs = [pair for pair in pairs if min(pair) > 0]
    return Ratio(*ratio_interval(pairs)) if pairs else None


@contextmanager
def own_server(model: str, options: Sequence[str]) -> Iterator[tuple[Endpoint, dict[str, str]]]:
    """Draftwood's server as a child process, so that a race times it exactly as it times the others.

    Also yields what the server has logged about itself, such as its `Model` and `Drafter`.
    """
    key = secrets.token_hex(16)
    about = {}
    command = [sys.executable, "-P", "-m", "draftwood", "serve", *options]
    command += ["--port=0", f"--name={OURS}", "--drain-seconds=0", "--", model]
    environment = os.environ | {"DRAFTWOOD_API_KEY": key}
    with ExitStack() as stack:
        with suppress(ValueError):  # only the main thread may do this. Without it, SIGTERM would orphan the server
            before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
            stack.callback(signal.signal, signal.SIGTERM, before)
        server = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace")
        stack.callback(server.wait)
        stack.callback(server.terminate)
        assert server.stderr
        for line in server.stderr:
            if address := re.fullmatch(rf"Serving {OURS} at (\S+)\n", line):
                break
            if line.startswith("error: "):
                raise DraftwoodError(line.removeprefix("error: ").rstrip())
            name, _, value = line.rstrip().partition(": ")
            about[name] = value
            sys.stderr.write(line)
        else:
            raise DraftwoodError(f"Draftwood's server ended with status {server.wait()} before it could answer.")
        threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
        yield Endpoint(address[1], key, OURS), about
