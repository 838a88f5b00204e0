"""`draftwood serve`: its flags, starting and stopping."""

import socket

import openai
import pytest
import tiny
from command import call
from serving import serve

from draftwood import LLM, SamplingParams


def test_sigterm_drains(tmp_path):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=20_000)
    library = LLM(model, method="plain", device="cpu")
    [expected] = library.generate("go on", SamplingParams(max_tokens=2000, ignore_eos=True))
    with serve(tmp_path, model, "--method", "plain") as server:
        stream = server.complete("go on", max_tokens=2000, stream=True, extra_body={"ignore_eos": True})
        first = next(stream)
        server.process.terminate()
        assert "".join(each.choices[0].text for each in [first, *stream]) == expected.text
        assert server.process.wait(60) == 0
        with pytest.raises(openai.APIConnectionError):
            server.chat("too late")


def test_a_port_in_use_is_named(target, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = call(capsys, "serve", target, "--port", taken.getsockname()[1])
    assert (status, "Choose another --host or --port" in err) == (1, True)


def test_a_bad_origin_is_named(target, capsys):
    status, _, err = call(capsys, "serve", target, "--allow-origin", "localhost:3000/app")
    assert (status, "is not an origin" in err) == (1, True)


def test_the_operators_defaults_yield_to_a_requests_own(plain, target, tmp_path):
    defaults = ["--max-tokens", 7, "--temperature", 1, "--seed", 3, "--no-thinking"]
    with serve(tmp_path, target, "--method", "plain", *defaults) as server:
        own = {"max_tokens": 9, "temperature": 0, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
        texts = [server.chat("Hello", **options).choices[0].message.content for options in ({}, own)]
        assert server.chat("Hello", extra_body={"min_tokens": 11}).usage.completion_tokens == 11
    hello = [{"role": "user", "content": "Hello"}]
    [usual] = plain.chat(hello, SamplingParams(max_tokens=7, temperature=1, seed=3), {"enable_thinking": False})
    assert texts == [usual.text, plain.chat(hello, SamplingParams(max_tokens=9))[0].text]
