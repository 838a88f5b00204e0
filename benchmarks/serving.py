"""The server from outside: python benchmarks/serving.py soak [MODEL], or heavy [NAMES]"""

import http.client
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from tempfile import TemporaryDirectory

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from draftwood.bench import DEFAULT_PROMPTS
from draftwood.server import limits
from draftwood.text.prompt_files import read_prompts

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
            print(process.stderr.read(), end="", file=sys.stderr)


def heavy_requests():
    """By name. They are sized for a context of 131,072 tokens, and those that are not refused run for long."""

    def constrained(kind, value, n=1):
        return {"structured_outputs": {kind: value}, "n": n, "max_tokens": 200, "temperature": 1}

    def strings(count):
        return {f"property_{index}": {"type": "string", "maxLength": 9 + index} for index in range(count)}

    def closed(fields, required=True):
        return {
            "type": "object",
            "properties": fields,
            "required": list(fields) * required,
            "additionalProperties": False,
        }

    def chain(rules):
        return "root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(rules)) + f'r{rules} ::= "b"'

    def messages(parts):
        return [{"role": "user", "content": [{"type": "text", "text": ""}] * parts}] * 10_000

    words, endless = "The quick brown fox jumps over the lazy dog. ", {"ignore_eos": True, "temperature": 1}
    top = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
    scored = {"echo": True, "logprobs": 20, "prompt_logprobs": 20}
    bodies = {
        "grammar: nested repeats": constrained("regex", "((a{1000}){1000}){1000}"),
        "grammar: the same, late": constrained("regex", "[xy]{40}((a{1000}){1000}){1000}"),
        "grammar: 100,000 forced bytes": constrained("regex", "(a{1000}){100}"),
        "grammar: many lexer states": constrained("regex", "(.*a.{200}){20}"),
        "grammar: 8,500 chained rules": constrained("grammar", chain(8500)),
        "grammar: 500 chained rules": constrained("grammar", chain(500)),
        "grammar: ambiguous": constrained("grammar", "start: a\na: a a | /[a-z ]/"),
        "grammar: 3,072 properties": constrained("json", closed({f"o{i}": closed(strings(24)) for i in range(128)})),
        "grammar: 490 optional, n=31": constrained("json", closed({"inner": closed(strings(490), False)}), n=31),
        "prompt: 4 MB of words": {"prompt": words * 90_000},
        "prompt: 4 MB with no spaces": {"messages": [{"role": "user", "content": "x1y2" * 10**6}]},
        "prompt: 16 MB": {"prompt": words * 360_000},
        "prompt: 4 MB of spaces": {"prompt": " " * 4 * 10**6, "max_tokens": 1},
        "prompt: 130,000 tokens": {"prompt": words * 13_000, "max_tokens": 1},
        "prompt: 128 of 16,000 tokens": {"prompt": [words * 1600] * 128, "max_tokens": 1},
        "prompt: a prediction of 4 MB": {"prediction": words * 90_000},
        "prompt: 2 million ids": {"prompt": [1] * 2 * 10**6},
        "prompt: 10,000 messages of 7 parts": {"messages": messages(7)},
        "body: 10,000 messages of 60 parts": {"messages": messages(60)},
        "body: 5 million lists": {"metadata": {"a": [[]] * 5 * 10**6}},
        "body: 250,000 lists": {"metadata": {"a": [[]] * 250_000}, "max_tokens": 1},
        "answer: 524,288 log-probabilities": top | endless | {"n": 128, "max_tokens": 195},
        "answer: twice that, of prompts": scored | {"prompt": [list(range(195))] * 128, "max_tokens": 0},
        "answer: 262,144 tokens detokenized": {"tokens": [100] * 2**18},
    }
    routes = {"messages": "/v1/chat/completions", "tokens": "/detokenize"}
    for name, body in bodies.items():
        route = next((route for field, route in routes.items() if field in body), "/v1/completions")
        yield name, request(route, {"prompt": "Hi"} | body if route == "/v1/completions" else body)


def request(route, body):
    return route, json.dumps(body, separators=(",", ":")).encode()


def send(client, route, body):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=600)
    connection.request("POST", route, body, {"Content-Type": "application/json"})
    return connection


def status(client, route, body, seconds=600):
    """The client leaves if it has no answer within `seconds`."""
    with closing(send(client, route, body)) as connection, suppress(TimeoutError):
        connection.sock.settimeout(seconds)
        response = connection.getresponse()
        while response.read(2**20):
            pass
        return response.status
    return "left"


def usage(process):
    """The memory in MB and the CPU seconds, of a process and its children."""
    memory = seconds = 0
    for each in (own := psutil.Process(process.pid), *own.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            memory += each.memory_info().rss / 1e6
            seconds += sum(each.cpu_times()[:4])
    return memory, seconds


def write_tiny_model(folder, real_tokenizer):
    """Random weights, so small that the server's own work is what shows."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    if not real_tokenizer:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        bytewise = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
        bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=bytewise, chat_template=tokenizer.chat_template, eos_token=tokenizer.eos_token
        )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=2**17, **sizes, **ends)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def heavy(only=""):
    """What 8 heavy requests at once cost another client and the server. `only` is a regex for the names to run.

    Each kind gets a new server. Answers come from a model with a token for each byte, which writes them soonest.
    """
    hello = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    probes = [hello, hello | {"response_format": {"type": "json_object"}}]
    print(f"{'':36}{'outcomes':22}{'took':>7}{'extra wait':>12}{'extra memory':>14}{'CPU after':>11}")
    with TemporaryDirectory() as folder, ThreadPoolExecutor(8 + len(probes)) as threads:
        real, bytewise = (write_tiny_model(f"{folder}/{kind}", kind) for kind in (True, False))

        def longest_wait(client, probe, pending):
            waits = []
            while len(waits) < 3 or not all(each.done() for each in pending):
                started = time.perf_counter()
                assert status(client, *request("/v1/chat/completions", probe)) == 200
                waits.append(time.perf_counter() - started)
                time.sleep(0.05)
            return max(waits) if pending else min(waits)

        for name, heavy_request in (each for each in heavy_requests() if re.search(only, each[0])):
            model, patience = (bytewise, 600) if name.startswith("answer") else (real, 6)
            with serve(model, "--method", "plain") as (client, process):
                idle_wait = min(longest_wait(client, probe, []) for probe in probes)
                peak = idle_memory = usage(process)[0]
                started = time.perf_counter()
                pending = [threads.submit(status, client, *heavy_request, patience) for _ in range(8)]
                waits = [threads.submit(longest_wait, client, probe, pending) for probe in probes]
                while wait(waits, 0.02).not_done:
                    peak = max(peak, usage(process)[0])
                took = time.perf_counter() - started
                time.sleep(0.5)
                spent = usage(process)[1]
                time.sleep(0.5)
                outcomes = ", ".join(f"{n} x {each}" for each, n in Counter(map(Future.result, pending)).items())
                print(
                    f"{name:36}{outcomes:22}{took:5.1f} s{max(map(Future.result, waits)) - idle_wait:10.2f} s"
                    f"{peak - idle_memory:11.0f} MB{(usage(process)[1] - spent) / 0.5:11.0%}",
                    flush=True,
                )


def soak(model=SMALL):
    """10,000 requests from 16 clients. 10% are cancelled midway, 10% malformed, 1% never read, and 0.5% heavy."""
    bodies, stalled = [each for name, each in heavy_requests() if not name.startswith("answer")], []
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
                return f"heavy: {status(client, *bodies[index // 200 % len(bodies)], seconds=8)}"
            if index % 100 == 9:
                endless = {"messages": body["messages"], "stream": True, "ignore_eos": True}
                endless |= {"logprobs": True, "top_logprobs": 20}
                stalled.append(send(client, *request("/v1/chat/completions", endless)))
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
    {"heavy": heavy, "soak": soak}[sys.argv[1]](*sys.argv[2:])
