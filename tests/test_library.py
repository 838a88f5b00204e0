"""What the library shares with the server: choices, prompt log-probabilities, structure, async calls and closing."""

import asyncio
import io
import json
import weakref
from dataclasses import replace
from typing import Literal

import internals
import pydantic
import pytest
import scripted_model
import tiny
import torch
from command import call
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftwood import LLM, DraftwoodError, DraftwoodWarning, SamplingParams
from draftwood.text.messages import template_tools

TEXT = [token % 251 for token in range(0, 2100, 7)]
PARAMS = SamplingParams(max_tokens=12, temperature=1, seed=0, ignore_eos=True)
ENDLESS = replace(PARAMS, max_tokens=480)
HELLO = [{"role": "user", "content": "Hello\nthere"}]


class Verdict(pydantic.BaseModel, extra="forbid"):
    label: Literal["good", "bad"]
    sure: bool


@pytest.fixture
def llm(make, similar):
    return make(similar, "auto", prefixes=None)


def test_choices_differ_and_the_first_is_the_only_one_of_n_1(llm, plain):
    [output], [single] = llm.generate("abc", replace(PARAMS, n=3)), plain.generate("abc", PARAMS)
    assert output.outputs[0] == single == single.outputs[0]
    assert output.text == single.text
    assert len({tuple(each.token_ids) for each in output.outputs}) == 3
    assert [output] == plain.generate("abc", replace(PARAMS, n=3))


@pytest.mark.parametrize("kind", [{}, tiny.KINDS["qwen3.5"]], ids=["llama", "hybrid"])
def test_prompt_logprobs_are_those_of_generation_bit_for_bit(make, tmp_path, kind, monkeypatch):
    internals.limit_caches(monkeypatch, target=16)
    llm = make("lookup", "auto", tiny.write_model(tmp_path, **kind), prefixes=None)
    [first] = llm.generate(TEXT[:20], replace(PARAMS, max_tokens=280, logprobs=3))
    assert first.prompt_logprobs is None
    scoring, prompt = replace(PARAMS, prompt_logprobs=3), TEXT[:20] + first.token_ids
    outputs = llm.generate(
        [prompt, [5], prompt[:200], prompt], [replace(scoring, max_tokens=0), scoring, ENDLESS, scoring]
    )
    assert outputs[0].prompt_logprobs == outputs[3].prompt_logprobs
    assert (outputs[0].prompt_logprobs[0], outputs[0].prompt_logprobs[20:]) == (None, first.logprobs)
    assert (outputs[0].token_ids, outputs[0].text, outputs[0].finish_reason) == ([], "", "length")
    assert outputs[1].prompt_logprobs == [None]
    assert outputs[3].token_ids == llm.generate(prompt, PARAMS)[0].token_ids


@pytest.mark.parametrize("case", ["pytorch", "graphs", "gpt2", "mamba"])
def test_prompt_logprobs_are_those_of_transformers(make, tmp_path, monkeypatch, case):
    is_backend = case in ("pytorch", "graphs")
    monkeypatch.setenv("DRAFTWOOD_BACKEND", case if is_backend else "auto")
    tiny.write_model(tmp_path, "llama" if is_backend else case, dtype=torch.float32)
    [output] = make("auto", "plain", tmp_path).generate(TEXT, SamplingParams(max_tokens=0, prompt_logprobs=0))
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([TEXT])).logits[0, :-1]
    expected = logits.log_softmax(1)[range(len(TEXT) - 1), TEXT[1:]].tolist()
    assert [each[token] for each, token in zip(output.prompt_logprobs[1:], TEXT[1:], strict=True)] == pytest.approx(
        expected, abs=2e-3
    )


def test_structured_outputs(llm):
    def texts(run, prompt, **structure):
        params = SamplingParams(structured_outputs=structure, temperature=1, seed=0, n=3)
        return [each.text for each in run(prompt, params)[0].outputs]

    for run, prompt in ((llm.generate, "abc"), (llm.chat, HELLO)):
        assert all(map(Verdict.model_validate_json, texts(run, prompt, json=Verdict)))
        assert set(texts(run, prompt, choice=["yes", "no"])) <= {"yes", "no"}
        assert all(len(each) == 3 and each.isdigit() for each in texts(run, prompt, regex="[0-9]{3}"))
        assert set(texts(run, prompt, grammar='start: "a" | "bc"')) <= {"a", "bc"}
    assert "".join(llm.stream("abc", SamplingParams(structured_outputs={"choice": ["only"]}))) == "only"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n": 0}, "n must be"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"prediction": [1]}, "prediction must be a text"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"regexp": "a"}}, "Did you mean 'regex'"),
        ({"structured_outputs": {"json": "{"}}, "Cannot read the JSON schema"),
        ({"structured_outputs": {"json": '{"maximum": NaN}'}}, "Cannot read the JSON schema"),
        ({"structured_outputs": {"json": {"name": "a", "schema": {"type": "null"}}}}, 'Give only its "schema"'),
        ({"structured_outputs": {"json": {"title": "a", "city": "string"}}}, "any JSON, despite its key 'city'"),
        ({"structured_outputs": {"choice": "ab"}}, "list of non-empty texts"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "Leave out ignore_eos"),
    ],
    ids=str,
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(DraftwoodError, match=message):
        SamplingParams(**settings)


def test_special_tokens_can_be_kept(plain):
    params = SamplingParams(max_tokens=2, logit_bias={257: 100})
    texts = [plain.generate("a", replace(params, skip_special_tokens=each))[0].text for each in (True, False)]
    assert texts == ["", "<|start|>" * 2]


def test_vllms_spellings(plain, capsys):
    parts = [{"role": "user", "content": [{"type": "text", "text": each} for each in ("Hello", "there")]}]
    expected = plain.chat([HELLO] * 2, PARAMS)
    assert not capsys.readouterr().err
    assert plain.chat([parts] * 2, sampling_params=PARAMS, use_tqdm=True) == expected
    assert "2/2" in capsys.readouterr().err
    with pytest.raises(DraftwoodError, match="only one"):
        plain.generate("a", PARAMS, sampling_params=PARAMS)
    with pytest.raises(DraftwoodError, match="Message 0 needs text"):
        plain.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])


def test_prefixes_are_reused_in_a_batch_and_across_calls(target, costs, plain):
    llm, prompts = LLM(target, device="cpu", costs=costs, kv_tokens=2048), [[*TEXT, row, row] for row in range(40)]
    outputs = llm.generate(prompts, PARAMS)
    assert outputs == plain.generate(prompts, PARAMS)
    assert sum(each.stats.reused_tokens < 250 for each in outputs) == 1
    assert llm.generate(TEXT, PARAMS)[0].stats.reused_tokens == len(TEXT) - 1
    assert internals.loaded(llm).cache.pool.capacity == 64


def test_a_loaded_model_may_be_trained_between_calls(target):
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    llm = LLM(model, method="plain", tokenizer=AutoTokenizer.from_pretrained(target))
    assert llm.generate([TEXT] * 2, PARAMS)[1].stats.reused_tokens
    assert not llm.generate(TEXT, PARAMS)[0].stats.reused_tokens


def test_async_calls_run_together(llm, plain):
    async def main():
        async def joined():
            return "".join([piece async for piece in llm.astream(HELLO, PARAMS)])

        return await asyncio.gather(llm.agenerate(["a", "b"], PARAMS), llm.achat(HELLO, PARAMS), joined())

    chat = plain.chat(HELLO, PARAMS)
    assert asyncio.run(main()) == [plain.generate(["a", "b"], PARAMS), chat, chat[0].text]
    with pytest.raises(DraftwoodError, match="empty"):
        asyncio.run(llm.agenerate(""))


@pytest.mark.parametrize("streamed", [False, True])
def test_cancelling_a_task_cancels_its_requests(make, streamed):
    llm = make("lookup")

    async def read():
        if streamed:
            return [piece async for piece in llm.astream([1], ENDLESS)]
        return await llm.agenerate([[1]] * 30, ENDLESS)

    async def main():
        task = asyncio.create_task(read())
        while not (running := list(internals.engine(llm).scheduler.running)):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        await llm.agenerate([1], PARAMS)
        return task.cancelled(), {each.finish_reason for each in running}

    assert asyncio.run(main()) == (True, {"abort"})
    assert internals.loaded(llm).cache.pool.used == 0


def test_closing_frees_the_model_and_ends_open_calls(llm):
    with llm:
        stream, model = llm.stream([1], ENDLESS), weakref.ref(internals.loaded(llm).target)
        next(stream)
        unread = llm.stream([1], ENDLESS)
    assert model() is None
    llm.close()
    for use in (lambda: list(stream), lambda: list(unread), lambda: llm.generate("a"), lambda: llm.draft([1])):
        with pytest.raises(DraftwoodError, match="has been closed"):
            use()


def test_generate_follows_a_schema_file(target, costs, tmp_path, capsys):
    (file := tmp_path / "schema.json").write_text(json.dumps(Verdict.model_json_schema()), "utf-8-sig")
    arguments = ["generate", target, "Hi", "--schema", file, "--costs", costs, "--device", "cpu"]
    assert Verdict.model_validate_json(call(capsys, *arguments)[1])
    file.write_text("{'type': 'object'}")
    assert "schema.json: Cannot read the JSON schema" in call(capsys, *arguments)[2]


def test_generate_says_when_the_json_is_cut_short(target, costs, tmp_path, capsys):
    (file := tmp_path / "schema.json").write_text(json.dumps(Verdict.model_json_schema()))
    arguments = ["generate", target, "Hi", "--schema", file, "--costs", costs, "--device", "cpu"]
    for limit in (["--max-tokens", 2], ["--stop", ":"]):
        status, _, err = call(capsys, *arguments, *limit)
        assert (status, "JSON is incomplete" in err, limit[0] in err) == (1, True, True)
    with pytest.warns(DraftwoodWarning, match="JSON is incomplete"):
        status, out, _ = call(capsys, *arguments, "--max-tokens", 2, "--json")
    assert (status, json.loads(out)["finish_reason"]) == (0, "length")


def test_json_stays_valid_on_a_stdout_that_is_not_utf_8(target, costs, tmp_path, capsys, monkeypatch):
    (file := tmp_path / "schema.json").write_text(json.dumps({"const": "Zürich 😀"}))
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii", "backslashreplace"))
    call(capsys, "generate", target, "Hi", "--schema", file, "--costs", costs, "--device", "cpu")
    assert json.loads(stdout.buffer.getvalue()) == "Zürich 😀"


def test_chat_checks_its_settings_and_takes_none_as_the_default(tmp_path):
    llm, hello = LLM(scripted_model.write(tmp_path), method="plain", device="cpu"), [{"role": "user", "content": "Hi"}]
    with pytest.raises(DraftwoodError, match="Did you mean 'none'"):
        llm.chat(hello, reasoning_effort="None")
    with pytest.raises(DraftwoodError, match="must be a dict"):
        llm.chat(hello, chat_template_kwargs="enable_thinking")
    tools = [{"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}]
    [default], [unset] = (
        llm.chat(hello, tools=tools),
        llm.chat(hello, tools=tools, tool_choice=None, parallel_tool_calls=None),
    )
    assert len(unset.tool_calls) == len(default.tool_calls) == 2


def test_a_tool_may_have_anthropics_shape():
    schema = {"type": "object", "required": ["city"]}
    assert template_tools([{"name": "f", "input_schema": schema}]) == template_tools(
        [{"name": "f", "parameters": schema}]
    )


def test_tools_and_reasoning_over_two_steps(tmp_path):
    def weather(city: str):
        """The weather.

        Args:
            city: Where.
        """

    llm, messages = LLM(scripted_model.write(tmp_path), "lookup", "chain"), [{"role": "user", "content": "Weather"}]
    [first] = llm.chat(messages, tools=[weather])
    assert first.reasoning == scripted_model.TOOL_THOUGHT
    assert [call["function"]["name"] for call in first.tool_calls] == ["weather"] * 2
    assert (
        tuple(json.loads(call["function"]["arguments"])["city"] for call in first.tool_calls) == scripted_model.CITIES
    )
    messages.append({"role": "assistant", "tool_calls": first.tool_calls})
    messages += [{"role": "tool", "tool_call_id": call["id"], "content": "Sun"} for call in first.tool_calls]
    for options in ({"tools": [weather]}, {}):
        [second] = llm.chat(messages, **options)
        assert (second.reasoning, second.tool_calls) == (scripted_model.THOUGHT, [])
        assert second.text.endswith(f"</think>\n\n{second.content}")
    assert (first.content, second.content) == (scripted_model.BEFORE_CALLS, scripted_model.ANSWER)
    [plain] = llm.chat(messages[:1])
    assert (plain.reasoning, plain.content) == (scripted_model.THOUGHT, scripted_model.ANSWER)
    [direct] = llm.chat(messages[:1], reasoning_effort="none")
    assert (direct.text, direct.reasoning) == (scripted_model.ANSWER, None)


def test_a_schema_file_keeps_reasoning_off_stdout(tmp_path, capsys):
    (file := tmp_path / "schema.json").write_text(json.dumps(Verdict.model_json_schema()))
    model = scripted_model.write(tmp_path / "model")
    _, out, err = call(capsys, "generate", model, "Hi", "--schema", file, "--method", "plain", "--device", "cpu")
    assert Verdict.model_validate_json(out)
    assert scripted_model.THOUGHT in err


def test_a_long_chain_of_rules_does_not_overflow_the_stack(plain):
    rules = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(12000))
    params = SamplingParams(max_tokens=3, structured_outputs={"grammar": f'start: r0\n{rules}r12000: "b"'})
    assert asyncio.run(plain.agenerate("a", params))[0].text == "aaa"


def test_tokenize_and_detokenize(plain):
    [output] = plain.generate("Grüße<|end|>", SamplingParams(max_tokens=1))
    assert plain.tokenize("Grüße<|end|>") == output.prompt_token_ids
    assert plain.detokenize(output.prompt_token_ids) == "Grüße<|end|>"
    assert plain.detokenize(output.prompt_token_ids, skip_special_tokens=True) == "Grüße"
    assert len(plain.tokenize("x" * 10**5)) == 10**5  # past the context
    for bad in ([259], [-1], "text", [1.5]):
        with pytest.raises(DraftwoodError, match="token id"):
            plain.detokenize(bad)


def test_max_model_len_and_threads(make, plain):
    llm = make("lookup", "chain", max_model_len=20, threads=3)
    params = SamplingParams(ignore_eos=True)
    assert llm.generate("Hello", params)[0].token_ids == plain.generate("Hello", params)[0].token_ids[:15]
    assert "3 threads" in internals.loaded(llm).target.backend.describe()
    for options, message in [
        ({"max_model_len": 513}, "only 512"),
        ({"max_model_len": 100, "kv_tokens": 64}, "holds only 64"),
        ({"threads": 0}, "threads must be"),
    ]:
        with pytest.raises(DraftwoodError, match=message):
            make("lookup", **options)
