"""The public interface, and what it says to bad input."""

import gc
import os
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import internals
import pytest
import tiny
import torch
from fake_drafters import Oracle, never
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from draftwood import LLM, Children, DraftwoodError, DraftwoodWarning, SamplingParams
from draftwood.drafters.lookup import LookupDrafter
from draftwood.loading.source import ModelSource
from draftwood.text.detokenizer import Detokenizer

SHORT = SamplingParams(max_tokens=12)
HELLO = [{"role": "user", "content": "Hello"}]


def test_one_or_many_as_text_or_ids(plain, target):
    ids = AutoTokenizer.from_pretrained(target).encode("one")
    [one], [two] = plain.generate("one", SHORT), plain.generate("two", SHORT)
    assert one != two
    assert plain.generate(ids, SHORT) == plain.generate(torch.tensor(ids), SHORT) == [one]
    assert plain.generate([ids, "two"], SHORT) == [one, two]
    assert one.stats.tokens_per_round == 1
    assert one.stats.prefill_seconds > 0 < one.stats.decode_seconds


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}])
def test_chat_applies_the_template(plain, target, options):
    ids = AutoTokenizer.from_pretrained(target).apply_chat_template(HELLO, **options)["input_ids"]
    [expected] = plain.generate(ids, SHORT)
    assert plain.chat([HELLO, HELLO], SHORT, chat_template_kwargs=options) == [expected] * 2
    assert "".join(plain.stream(HELLO, SHORT, chat_template_kwargs=options)) == expected.text


def test_text_is_what_the_tokenizer_decodes(plain, target):
    tokenizer = AutoTokenizer.from_pretrained(target)
    for output in plain.generate(["a"] * 20, [SamplingParams(max_tokens=30, temperature=5, seed=n) for n in range(20)]):
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)


def test_a_leading_space_survives_a_tokenizer_that_strips_it():
    words = ["", " one", " two"]
    detokenizer = Detokenizer(
        lambda tokens, special=False: "".join(words[token] for token in tokens).lstrip(), [1], (), 0
    )
    for token in (2, 0, 1):
        detokenizer.push(token)
    assert detokenizer.take() == " two one"


def test_draft_shows_the_tree(make):
    tree = make("lookup", "chain:depth=3").draft([1, 2, 3, 4, 5, 1, 2])
    assert tree.paths() == [[3], [3, 4], [3, 4, 5]]
    assert 0 > tree.logprobs[0] > tree.logprobs[1] > tree.logprobs[2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate([[]]), "empty"),
        (lambda llm: llm.chat([{"role": "user", "content": ""}]), "empty"),
        (lambda llm: llm.generate("x" * 512), "context of 512"),
        (lambda llm: llm.generate("x" * 10**6), "over the limit of 512 tokens"),
        (lambda llm: llm.generate("x" * 10**8), "over the limit of 4,194,304"),
        (lambda llm: llm.stream([1, 259]), "token id 259"),
        (lambda llm: llm.draft([-1]), "token id -1"),
        (lambda llm: llm.generate([1, 2.5]), "list of token ids"),
        (lambda llm: llm.generate(HELLO), "use `chat`"),
        (lambda llm: llm.generate("\ud800"), "Unicode"),
        (lambda llm: llm.chat("Hello"), "list of messages"),
        (lambda llm: llm.chat([{"content": "Hello"}]), "role"),
        (lambda llm: llm.generate("x", {"max_tokens": 1}), "SamplingParams"),
        (lambda llm: llm.generate(["x", "y"], [SHORT]), "1 params for 2"),
        (lambda llm: llm.generate("x", SamplingParams(logit_bias={999: 1})), "logit_bias has the token id 999"),
    ],
)
def test_bad_requests(plain, call, message):
    with pytest.raises(DraftwoodError, match=message):
        call(plain)
    assert not internals.engine(plain).busy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "chian"}, "Did you mean 'chain'"),
        ({"method": "chain:dept=3"}, "Did you mean 'depth'"),
        ({"method": "chain:depth=0"}, "depth must be a whole number from 1"),
        ({"method": "chain:depth=two"}, "depth must be"),
        ({"method": "chain:depth"}, "with a value"),
        ({"method": "auto:depth=3"}, "There are none"),
        ({"dtype": "int4"}, "Unknown dtype"),
        ({"quantize": "int3"}, "Unknown quantize"),
        ({"device": "abacus"}, "Cannot use the device"),
        ({"drafter": "./nowhere"}, "not a folder"),
        ({"drafter": "not a name"}, "neither a folder nor a hub id"),
        ({"costs": "nowhere.json"}, "Cannot use the cost table"),
    ],
    ids=str,
)
def test_bad_options(target, options, message):
    with pytest.raises(DraftwoodError, match=message):
        LLM(target, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "tortoise"}, "architecture 'tortoise', which transformers does not know"),
        ({"model_type": "t5"}, "architecture 't5'"),
        ({"model_type": "gpt2"}, "is missing"),
        ({"quantization_config": {"bits": 4}}, "quantized in a way that Draftwood does not run"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "is unexpected"),
        ({"intermediate_size": 91}, r"has shape \[60, 90\], not \[60, 91\]"),
        ({"intermediate_size": 10**7, "num_hidden_layers": 1000}, "GB of memory"),
    ],
    ids=str,
)
def test_bad_configs(target_copy, change, message):
    tiny.edit_json(target_copy / "config.json", **change)
    with pytest.raises(DraftwoodError, match=message) as caught:
        LLM(target_copy, method="plain")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json"])
def test_truncated_files(target_copy, name):
    (target_copy / name).write_bytes((target_copy / name).read_bytes()[:-40])
    with pytest.raises(DraftwoodError, match=r"(?i)download it again"):
        LLM(target_copy, method="plain")


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(tiny.write_model(tmp_path, shard="40KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(DraftwoodError, match=f"{shard.name} is missing"):
        LLM(tmp_path, method="plain")


def test_pickled_weights_load_and_pickled_code_does_not(plain, target_copy):
    torch.save(load_file(target_copy / "model.safetensors"), target_copy / "pytorch_model.bin")
    (target_copy / "model.safetensors").unlink()
    assert LLM(target_copy, method="plain", device="cpu").generate("a", SHORT) == plain.generate("a", SHORT)
    torch.save({"model.norm.weight": print}, target_copy / "pytorch_model.bin")
    with pytest.raises(DraftwoodError, match="holds code"):
        LLM(target_copy, method="plain")


def test_weights_that_give_nan_are_reported(make, target_copy):
    tensors = load_file(target_copy / "model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * torch.nan}, target_copy / "nan")
    (target_copy / "nan").replace(target_copy / "model.safetensors")
    assert make(target_copy, "auto").generate("a", SHORT)[0].stats.tokens == 12  # harmless in a drafter
    with pytest.raises(DraftwoodError, match="not finite"):
        make("lookup", model=target_copy).generate("a", SHORT)


def test_a_leading_space_survives_a_prompt_that_ends_in_byte_tokens():
    def decode(tokens):
        """As SentencePiece does: one bad byte spoils its whole run."""
        run, text = bytes(token for token in tokens if token < 256), " word" * tokens.count(256)
        valid = run.decode(errors="ignore").encode() == run
        return ((run.decode() if valid else "\ufffd" * len(run)) + text).lstrip(" ")

    detokenizer = Detokenizer(decode, list("😀\n".encode()), (), 0)
    detokenizer.push(256)
    assert detokenizer.take() == " word"


def test_a_failing_request_does_not_fail_another_callers(plain, make):
    class Picky(LookupDrafter):
        def begin(self, requests, query):
            if any(each.tokens[0] == 13 for each in requests):
                raise RuntimeError("unlucky")
            return super().begin(requests, query)

    llm = make(Picky())
    params = SamplingParams(max_tokens=12, logit_bias={40: 100})
    stream = llm.stream([13, 1], params)
    next(stream)
    with pytest.warns(DraftwoodWarning, match="unlucky"):
        assert llm.generate([1, 2], SHORT) == plain.generate([1, 2], SHORT)
    with pytest.raises(RuntimeError, match="unlucky"):
        list(stream)


def test_a_fault_that_shows_only_in_a_batch_reaches_the_caller(make):
    class Lonely(LookupDrafter):
        def begin(self, requests, query):
            assert len(requests) == 1, "too many"
            return super().begin(requests, query)

    with pytest.raises(AssertionError, match="too many"):
        make(Lonely()).generate([[1], [2]], SHORT)


def test_a_short_call_does_not_wait_for_another_threads_long_one(make):
    rounds, started = [], threading.Event()

    class Counting(LookupDrafter):
        def begin(self, requests, query):
            rounds.append(started.set())
            time.sleep(0.001)  # lets the other thread run
            return Children.empty(len(requests), 1, 1)

    llm = make(Counting())
    with ThreadPoolExecutor() as threads:
        long = threads.submit(llm.generate, [1], SamplingParams(max_tokens=500, ignore_eos=True))
        assert started.wait(60)
        for _ in range(25):
            llm.generate([2], SamplingParams(max_tokens=1))
            time.sleep(0.001)
        assert len(rounds) < 400
    assert len(long.result()[0].token_ids) == 500


@pytest.mark.parametrize("backend", ["auto", "pytorch", "graphs"])
def test_a_draft_token_that_gives_nan_spoils_nothing(make, tmp_path, backend, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", backend)
    model = tiny.write_model(tmp_path, tie_word_embeddings=False)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][99] = torch.nan
    save_file(tensors, model / "nan")
    (model / "nan").replace(model / "model.safetensors")
    prompts, options = [[1, 2, 3], [4, 5]], {"model": model, "dtype": "float32"}
    expected = make("lookup", "plain", **options).generate(prompts, SHORT)
    outputs = make(Oracle([], never, decoy=99), "chain:depth=3", **options).generate(prompts, SHORT)
    assert [each.token_ids for each in outputs] == [each.token_ids for each in expected]


def test_arguments_of_the_wrong_type_are_named(make):
    with pytest.raises(DraftwoodError, match="costs must name a file"):
        make("lookup", costs={"version": 1})
    with pytest.raises(DraftwoodError, match="ignore_eos must be"):
        SamplingParams(ignore_eos="false")


@pytest.mark.parametrize("cached", [["config.json"], ["config.json", "generation_config.json", "model.safetensors"]])
def test_a_partly_cached_model_is_completed(target, tmp_path, monkeypatch, cached):
    def snapshot_download(name, allow_patterns, local_files_only=False, **_):
        for path in target.iterdir():
            if path.name in cached or (not local_files_only and any(map(path.match, allow_patterns))):
                shutil.copy(path, tmp_path)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert ModelSource("some/model").tokenizer.chat_template == tiny.TEMPLATE
    assert (tmp_path / "generation_config.json").is_file()


@pytest.mark.parametrize("method", ["auto", "cast", "chain"])
@pytest.mark.parametrize("drafter", ["similar", "dflash"])
def test_a_drafter_is_freed_without_the_garbage_collector(make, every_drafter, drafter, method):
    gc.disable()
    try:
        llm = make(every_drafter[drafter], method)
        llm.generate("a", SHORT)
        llm.draft([1, 2])
        held = weakref.ref(internals.loaded(llm).drafter)
        del llm
        assert held() is None
    finally:
        gc.enable()


def test_files_named_like_a_drafter_do_not_matter(plain, make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("auto", "lookup"):
        (tmp_path / name).touch()
        assert make(name).generate("a", SHORT) == plain.generate("a", SHORT)


def test_a_cost_table_may_come_from_a_pipe(plain, make):
    source, sink = os.pipe()
    os.write(sink, tiny.COSTS.to_json().encode())
    os.close(sink)
    assert make("lookup", "auto", costs=f"/dev/fd/{source}").generate("a", SHORT) == plain.generate("a", SHORT)
    os.close(source)
