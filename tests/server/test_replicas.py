import ipaddress
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import openai
import psutil
import pytest
import tiny
from serving import eventually, serve

from draftwood import LLM, DraftwoodError, SamplingParams
from draftwood.server.replicas import _require_loopback


@pytest.mark.parametrize("ip", ["0.0.0.0", "::", "192.0.2.1", "::ffff:192.0.2.1"])
def test_a_local_ray_that_listens_beyond_loopback_is_refused(ip):
    def process(ip, status="LISTEN"):
        """A mock: no socket is opened."""
        sockets = [SimpleNamespace(status=status, laddr=SimpleNamespace(ip=ip, port=7))]
        return SimpleNamespace(net_connections=lambda: sockets)

    harmless = [process("127.0.0.1"), process("::1"), process("::ffff:127.0.0.1"), process(ip, "ESTABLISHED")]
    _require_loopback(harmless)
    with pytest.raises(DraftwoodError, match=f"listens on {ip} port 7"):
        _require_loopback([*harmless, process(ip)])


def test_killing_one_replica_loses_only_its_requests(tmp_path, monkeypatch):
    # Ray's workers run at a niceness of 15, so beside another test they would take minutes to start.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=50_000)
    [expected] = LLM(model, method="plain", device="cpu").generate(
        "go on", SamplingParams(max_tokens=300, ignore_eos=True)
    )
    with serve(tmp_path, model, "--method", "chain", "--replicas", 2) as server:
        eventually(lambda: server.log.read_text().count("KV cache") == 2)
        family = server.family()
        listening = []
        for process in family:
            with suppress(psutil.NoSuchProcess):
                listening += [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"]
        assert len(listening) > 4
        for address in map(ipaddress.ip_address, listening):
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
        with pytest.raises(openai.BadRequestError, match="prompt is empty"):
            server.complete("")
        hello = [{"role": "user", "content": "Hello"}]
        said = server.chat(hello, max_tokens=9).choices[0].message.content
        assert server.client.responses.create(model="tiny", input=hello, max_output_tokens=9).output_text == said
        with server.anthropic.messages.stream(model="tiny", messages=hello, max_tokens=9) as stream:
            assert stream.get_final_text() == said
        context = server.post("/tokenize", {"prompt": "a"})["max_model_len"]
        assert server.client.models.retrieve("tiny").max_model_len == context

        def loads():
            return Counter({each.labels["replica"]: int(each.value) for each in server.samples("requests_running")})

        streams = []
        while len(+loads()) < 2:
            streams.extend([server.endless(), server.endless()])
            eventually(lambda: loads().total() == len(streams))
        (victim, lost), (survivor, spared) = loads().most_common()
        [process] = [each for each in family if victim.endswith(f":{each.pid}")]
        checked = threading.Event()

        def outcome(stream):
            """The error's code, or else the start of the text."""
            text = ""
            try:
                while not checked.is_set() or len(text) < len(expected.text):
                    text += next(stream).choices[0].text
            except openai.APIError as error:
                return error.code
            finally:
                stream.close()
            return text[: len(expected.text) - 4]

        def rounds():
            return server.metric("round_seconds_count", replica=survivor)

        # The streams are read together, since one that waited would pile up output for as long as it did.
        with ThreadPoolExecutor(len(streams)) as readers:
            outcomes = [readers.submit(outcome, stream) for stream in streams]
            try:
                process.kill()
                eventually(lambda: sum(each.done() for each in outcomes) >= lost)
                rounds_before = rounds()
                eventually(lambda: rounds() > rounds_before)
                assert loads()[survivor] == spared
            finally:
                checked.set()
        assert Counter(each.result() for each in outcomes) == {"replica_lost": lost, expected.text[:-4]: spared}
        for _ in range(4):
            assert (
                server.complete("go on", max_tokens=300, extra_body={"ignore_eos": True}).choices[0].text
                == expected.text
            )
        eventually(lambda: loads()[survivor] == 0)
        eventually(lambda: len(loads().keys() - {victim}) == 2, 120)  # Ray starts another
        family = server.family()
    assert server.process.returncode == 0
    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in family))
