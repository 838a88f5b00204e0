"""What a fresh process imports. PyTorch and transformers take seconds, and the native back end needs neither."""

import json
import os
import re
import subprocess
import sys

import pytest
import serving
import tiny

from draftwood import LLM, SamplingParams

SLOW = {"torch", "transformers", "scipy", "triton"}
HI = [{"role": "user", "content": "Hi"}]


def imported(stderr):
    return set(re.findall(r"^import time:.*\| +(\w+)", stderr, re.MULTILINE))


def python(*arguments, cache=None, stdin=""):
    environment = os.environ | ({"DRAFTWOOD_CACHE": str(cache)} if cache else {})
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    done = subprocess.run(
        command, env=environment, input=stdin, capture_output=True, text=True, errors="replace", timeout=300
    )
    assert "draftwood" in imported(done.stderr)
    return done, imported(done.stderr)


def test_the_first_start_and_later_ones_give_the_bits_of_a_process_with_pytorch(tmp_path, similar):
    model = tiny.write_model(tmp_path / "model", "smollm3", head_dim=128, rope_theta=5e6, **tiny.SMOLLM3)
    script = f"""
import json, sys
from draftwood import LLM, SamplingParams
children = []
sys.addaudithook(lambda event, details: event == "subprocess.Popen" and children.append(details))
llm = LLM({str(model)!r}, {str(similar)!r}, "chain", "cpu")
[output] = llm.chat({HI}, SamplingParams(max_tokens=200, ignore_eos=True))
print(json.dumps([repr(output.logprobs), len(children)]))
"""
    [expected] = LLM(model, method="plain", device="cpu").chat(HI, SamplingParams(max_tokens=200, ignore_eos=True))
    children = []
    for start in ("first", "later", "after damage"):
        if start == "after damage":
            [stored] = tmp_path.glob("cache/resolved/resolve_tokenizer-*")
            stored.write_text(stored.read_text()[:-9])
        done, modules = python("-c", script, cache=tmp_path / "cache")
        logprobs, count = json.loads(done.stdout)
        assert (logprobs, modules & SLOW) == (repr(expected.logprobs), set())
        children.append(count)
    assert children == [3, 0, 1]  # the tokenizer, and each model's RoPE frequencies


@pytest.mark.parametrize("drafter", ["lookup", "similar", "domino", "eagle3"])
def test_generate_and_chat(drafter, target, every_drafter, scorers, costs):
    options = ["--drafter", every_drafter[drafter], "--max-tokens", 8, "--costs", costs, "--device", "cpu"]
    for command in (
        ["generate", target, "Hi", "--quantize", "int8"],
        ["chat", target, "--method", f"taps:scorer={scorers[drafter]}"],
    ):
        done, modules = python("-m", "draftwood", *command, *options, stdin="Hi\n" * (command[0] == "chat"))
        assert (done.returncode, "tokens per round" in done.stderr, modules & SLOW) == (0, True, set())


def test_serve(target, tmp_path):
    with serving.serve(tmp_path, target, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        assert server.chat("Hi", max_tokens=4, response_format={"type": "json_object"}).usage.completion_tokens
    modules = imported(server.log.read_text())
    assert ("fastapi" in modules, modules & SLOW) == (True, set())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate ./nowhere Hi", "not a folder"),
        ("generate MODEL Hi --method chian", "Did you mean 'chain'"),
        ("generate MODEL Hi --quantize int9", "Did you mean 'int8'"),
        ("generate MODEL Hi --device cdua", "Cannot use the device"),
        ("chat MODEL --dtype flaot16", "Did you mean 'float16'"),
        ("chat MODEL --drafter ./nowhere", "not a folder"),
        ("explain MODEL Hi --costs nowhere.json", "Cannot use the cost table"),
        ("serve ./nowhere", "not a folder"),
        ("serve MODEL --quantize int9", "Did you mean 'int8'"),
        ("bench ./nowhere", "not a folder"),
        ("profile MODEL --dtype flaot16", "Did you mean 'float16'"),
        ("train taps ./nowhere", "not a folder"),
        ("train domino ./nowhere --data PROMPTS --out unused", "not a folder"),
    ],
)
def test_bad_input_is_refused_before_anything_slow(line, message, target, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi")
    words = [{"MODEL": target, "PROMPTS": tmp_path / "prompts.txt"}.get(word, word) for word in line.split()]
    done, modules = python("-m", "draftwood", *words, cache=tmp_path / "cache")
    assert (done.returncode, message in done.stderr, modules & {*SLOW, "fastapi"}) == (1, True, set())
    assert not (tmp_path / "cache").exists()  # so no child process has run either
