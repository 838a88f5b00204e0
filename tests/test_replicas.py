import ipaddress
from collections import Counter
from contextlib import suppress

import openai
import psutil
import pytest
import tiny
from serving import eventually, serve

from draftwood import LLM, SamplingParams


def test_killing_one_replica_loses_only_its_requests(tmp_path):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=50_000)
    [expected] = LLM(model, method="plain", device="cpu").generate(
        "go on", SamplingParams(max_tokens=300, ignore_eos=True)
    )
    with serve(tmp_path, model, "--method", "chain", "--replicas", 2) as server:
        eventually(lambda: server.log.read_text().count("KV cache") == 2)
        family = server.family()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                for each in process.net_connections():
                    address = ipaddress.ip_address(each.laddr.ip)
                    assert each.status != "LISTEN" or (getattr(address, "ipv4_mapped", None) or address).is_loopback, (
                        process.cmdline()
                    )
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
        process.kill()

        def outcome(stream):
            """Reads until it is well past all that the dead replica can have sent."""
            text = ""
            try:
                while len(text) < max(most_sent, len(expected.text)):
                    text += next(stream).choices[0].text
            except openai.APIError as error:
                return error.code
            finally:
                stream.close()
            return text[: len(expected.text) - 4]

        most_sent = 6000
        assert Counter(map(outcome, streams)) == {"replica_lost": lost, expected.text[:-4]: spared}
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
