"""The real server, as a process of its own."""

import http.client
import json
import re
import time
from contextlib import closing, contextmanager
from functools import cached_property

import anthropic
import command
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

KEY = "open sesame"


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        eventually(lambda: "Serving" in log.read_text() or process.poll() is not None, 240)
        assert process.poll() is None, log.read_text()
        self.port = int(eventually(lambda: re.search(r"127\.0\.0\.1:(\d+)/v1", log.read_text()))[1])
        self.url = f"http://127.0.0.1:{self.port}"
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120, http_client=direct
        )

    @cached_property
    def anthropic(self):
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0, timeout=120, http_client=direct)

    def chat(self, text, **options):
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        return self.client.chat.completions.create(model="tiny", messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def endless(self, prompt="go on"):
        """A stream that only the context would end."""
        return self.complete(prompt, stream=True, extra_body={"ignore_eos": True})

    def send(self, path, body=None, method=None, source="127.0.0.1", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120, source_address=(source, 0))
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | {
            name.replace("_", "-"): value for name, value in headers.items()
        }
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        return connection

    def raw(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def post(self, path, body, **headers):
        status, text = self.raw(path, body, **headers)
        assert status == 200, text
        return json.loads(text)

    def samples(self, name):
        families = text_string_to_metric_families(self.raw("/metrics")[1])
        return [each for family in families for each in family.samples if each.name == f"draftwood_{name}"]

    def metric(self, name, **labels):
        return sum(each.value for each in self.samples(name) if labels.items() <= each.labels.items())

    def idle(self):
        return not any(map(self.metric, ("requests_running", "requests_waiting", "kv_used_tokens")))

    def family(self):
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]


@contextmanager
def serve(folder, model, *arguments, keys=(KEY,), **options):
    log = folder / "server.log"
    with log.open("w") as file:
        common = ["--port", 0, "--name", "tiny", "--device", "cpu", "--drain-seconds", 60]
        common += [f"--api-key={key}" for key in keys]
        process = command.start("serve", model, *common, *arguments, stdout=file, stderr=file, **options)
        try:
            yield Server(process, log)
        finally:
            process.terminate()
            process.wait(120)
