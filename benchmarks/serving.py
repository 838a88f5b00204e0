"""The server from outside: python benchmarks/serving.py overhead|prefix|heavy|soak [MODEL]"""

import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from draftwood import LLM, SamplingParams
from draftwood.bench import DEFAULT_PROMPTS
from draftwood.server import limits
from draftwood.text.prompt_files import read_prompts

LARGE, SMALL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
PROMPTS = [prompt.messages for prompt in read_prompts(DEFAULT_PROMPTS)]


@contextmanager
def serve(model, *arguments):
    command = [sys.executable, "-m", "draftwood", "serve", model, "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+/v1", line)))
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=300, http_client=direct), process
        finally:
            process.terminate()
            print(process.stderr.read(), end="")


def timed(pieces):
    """The text, and the seconds from its first piece to its last."""
    arrivals = [(piece, time.perf_counter()) for piece in pieces if piece]
    return "".join(piece for piece, _ in arrivals), arrivals[-1][1] - arrivals[0][1]


def overhead(model=LARGE):
    """Decoding through the server and in this process, in turn."""
    llm, seconds = LLM(model), Counter()
    with serve(model, "--prefixes", "0") as (client, _):

        def served(messages):
            stream = client.chat.completions.create(
                model=model, messages=messages, max_tokens=64, temperature=0, stream=True
            )
            return timed(chunk.choices[0].delta.content for chunk in stream)

        def direct(messages):
            return timed(llm.stream(messages, SamplingParams(max_tokens=64, temperature=0)))

        for turn, messages in enumerate(PROMPTS):
            results = {way.__name__: way(messages) for way in (served, direct)[:: (-1) ** turn]}
            assert results["served"][0] == results["direct"][0]
            seconds.update({way: spent for way, (_, spent) in results.items()})
    print(f"{dict(seconds)}: the server runs at {seconds['direct'] / seconds['served']:.3f}x")


def prefix(model=LARGE):
    """Time to the first token after 1,000 tokens and 20 more: cold, then with the 1,000 reused."""
    draw, ratios = random.Random(0), []
    with serve(model) as (client, _):
        for _ in range(2):
            shared, times = draw.choices(range(100, 20_000), k=1000), []
            for _ in range(2):
                started = time.perf_counter()
                client.completions.create(
                    model=model, prompt=shared + draw.choices(range(100, 20_000), k=20), max_tokens=1
                )
                times.append(time.perf_counter() - started)
            ratios.append(times[1] / times[0])
            print(f"cold {times[0]:.2f} s, reused {times[1]:.2f} s")
    print(f"{statistics.mean(ratios):.3f}x")


def heavy_requests():
    def schema(properties):
        fields = {f"property_{index}": {"type": "string"} for index in range(properties)}
        inner = {"type": "object", "properties": fields, "additionalProperties": False}
        outer = {"type": "object", "properties": {"inner": inner}, "required": ["inner"]}
        return {"n": 31, "max_tokens": 40, "response_format": {"type": "json_schema", "json_schema": {"schema": outer}}}

    def messages(parts):
        return [{"role": "user", "content": [{"type": "text", "text": ""}] * parts}] * 10_000

    bodies = {
        "10,000 messages of 60 parts": {"messages": messages(60)},
        "10,000 messages of 7 parts": {"messages": messages(7)},
        "5 million lists": {"metadata": {"a": [[]] * 5 * 10**6}},
        "250,000 lists": {"metadata": {"a": [[]] * 250_000}, "max_tokens": 1},
        "8 million ids": {"prompt": [1] * 8 * 10**6},
        "2 million ids": {"prompt": [1] * 2 * 10**6},
        "n=128": {"n": 128, "max_tokens": 150, "ignore_eos": True},
        "2,000 optional properties": schema(2000),
        "490 optional properties": schema(490),
    }
    return {
        name: json.dumps(body if "messages" in body else {"prompt": "Hi"} | body, separators=(",", ":")).encode()
        for name, body in bodies.items()
    }


def send(client, body=None):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=600)
    route = "/health" if not body else "/v1/chat/completions" if body.startswith(b'{"messages') else "/v1/completions"
    connection.request("POST" if body else "GET", route, body, {"Content-Type": "application/json"})
    return connection


def status(client, body=None):
    with closing(send(client, body)) as connection:
        (response := connection.getresponse()).read()
        return response.status


def heavy(model):
    """The longest that /health and a 1-token request wait beside each heavy request. Give it a tiny model."""
    probes = {"/health": None, "1 token": b'{"prompt": "Hi", "max_tokens": 1}'}
    with serve(model) as (client, _), ThreadPoolExecutor(3) as threads:

        def longest_wait(probe, pending):
            waits = []
            while not (waits and pending.done()):
                started = time.perf_counter()
                assert status(client, probe) == 200
                waits.append(time.perf_counter() - started)
                time.sleep(0.01)
            return max(waits)

        for name, body in heavy_requests().items():
            started, pending = time.perf_counter(), threads.submit(status, client, body)
            waits = list(threads.map(longest_wait, probes.values(), [pending] * 2))
            print(
                f"{name:28} {pending.result()} after {time.perf_counter() - started:5.2f} s;",
                *(f"{probe} {wait:.3f} s" for probe, wait in zip(probes, waits, strict=True)),
            )


def soak(model=SMALL):
    """10,000 requests from 16 clients. 10% are cancelled midway, 10% malformed, 1% never read, and 0.5% heavy."""
    bodies, stalled = [body for name, body in heavy_requests().items() if name != "n=128"], []
    with serve(model) as (client, process):

        def ask(index):
            draw = random.Random(index)
            text = f"Question {index}: " + " ".join(draw.choice(PROMPTS)[0]["content"].split()[: draw.randint(2, 12)])
            body = {
                "model": model,
                "messages": [{"role": "user", "content": text}],
                "seed": index,
                "temperature": index % 2,
            }
            if index % 200 == 5:
                return f"heavy: {status(client, bodies[index // 200 % len(bodies)])}"
            if index % 100 == 9:
                endless = {"messages": body["messages"], "stream": True, "ignore_eos": True}
                stalled.append(send(client, json.dumps(endless | {"logprobs": True, "top_logprobs": 20}).encode()))
                return "never read"
            if index % 10 == 3:
                wrong = draw.choice([{"n": 0}, {"messages": "text"}, {"top_p": 2}, {"logit_bias": {"99999999": 1}}])
                try:
                    client.chat.completions.create(**body, extra_body=wrong)
                except openai.BadRequestError:
                    return "refused"
                return "wrongly accepted"
            if index % 10 == 7:
                with client.chat.completions.create(**body, stream=True, extra_body={"ignore_eos": True}) as stream:
                    for _ in range(3):
                        next(stream)
                return "cancelled"
            body["max_tokens"] = draw.randint(1, 16)
            if index % 3:
                *_, last = client.chat.completions.create(**body, stream=True)
            else:
                last = client.chat.completions.create(**body)
            return "answered" if last.choices[0].finish_reason else "cut short"

        outcomes = Counter()
        with ThreadPoolExecutor(16) as clients:
            for done, outcome in enumerate(clients.map(ask, range(10_000)), 1):
                outcomes[outcome] += 1
                if done % 1000 == 0:
                    print(f"{done}: {psutil.Process(process.pid).memory_info().rss / 1e6:.0f} MB", flush=True)
        time.sleep(3 * limits.STALL_SECONDS)  # for the last stalled readers to be dropped
        families = text_string_to_metric_families(client.get(str(client.base_url.join("/metrics")), cast_to=str))
        samples = [
            each for family in families for each in family.samples if re.search("_kv_|_requests_[^c]", each.name)
        ]
        print(dict(outcomes), *(f"{each.name} {json.dumps(each.labels)} {each.value:g}" for each in samples), sep="\n")


if __name__ == "__main__":
    {"overhead": overhead, "prefix": prefix, "heavy": heavy, "soak": soak}[sys.argv[1]](*sys.argv[2:])
