"""Models, machines and plug-ins that are a little off."""

import json
import random
import resource
import subprocess
import warnings
from dataclasses import replace
from functools import partial

import drafts
import huggingface_hub.constants
import internals
import numpy as np
import pytest
import sentencepiece
import tiny
import tiny_tokenizers
import torch
from command import start
from fake_drafters import Oracle
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftwood import LLM, Children, DraftwoodError, DraftwoodWarning, Method, SamplingParams
from draftwood.backends import machine
from draftwood.backends.torch.backend import torch_backend
from draftwood.core.batch import SequenceSlice
from draftwood.loading.cost_cache import cost_path
from draftwood.loading.source import ModelSource
from draftwood.text.detokenizer import Detokenizer

HELLO, SHORT = [{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=6)
START = 257  # a special token that is no end token


def test_a_chat_stops_at_the_tokenizers_end_token_too(target_copy):
    for name in ("config.json", "generation_config.json"):
        tiny.edit_json(target_copy / name, eos_token_id=0)
    llm, params = LLM(target_copy, method="plain", device="cpu"), replace(SHORT, logit_bias={tiny.END: 100})
    assert llm.chat(HELLO, params)[0].token_ids == [tiny.END]
    assert llm.chat(HELLO, replace(params, ignore_eos=True))[0].finish_reason == "length"
    assert llm.generate("Hello", params)[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("<|start|>", "ab", 3),
        ("b<|start|>c", "a", 4),
        ("<|start|>d", "abcd", 7),
        ("bc", "a", 4),
        ("d<|start|><|pad|>", "abc", 7),
    ],
)
def test_a_stop_string_may_hold_special_tokens(plain, stop, text, tokens):
    tokenizer = internals.loaded(plain).tokenizer
    detokenizer, streamed = Detokenizer(tokenizer.decode, [1], [stop], 0), []
    for token in tokenizer.encode("ab<|start|>cd<|start|><|pad|>", 99):
        stopped = detokenizer.push(token)
        streamed.append(detokenizer.take())
        if stopped:
            break
    assert ("".join(streamed), detokenizer.text, len(streamed)) == (text, text, tokens)


def test_a_special_token_stops_a_generation(plain):
    [output] = plain.generate("a", replace(SHORT, logit_bias={START: 100}, stop="<|start|>"))
    assert (output.token_ids, output.text, output.finish_reason) == ([START], "", "stop")


@pytest.mark.parametrize("kind", ["single digits", "prepended space"])
def test_long_runs_of_special_tokens_or_broken_bytes_take_linear_work(kind):
    tokenizer, draw, work = tiny_tokenizers.tokenizer(kind), random.Random(0), []

    def decode(tokens, special=False):
        work.append(len(tokens))
        return tokenizer.decode(tokens, skip_special_tokens=not special)

    words, character = tokenizer.encode("so it is").ids, tokenizer.encode("\U00010348").ids[-4:]
    special = next(token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special)
    for run in ([special], character[:1], character[1:2], character[:3], [*character[:2], special]):
        tokens = [*words, *run * draw.randint(300, 330), *words]
        detokenizer = Detokenizer(decode, [], [], 0)
        for token in tokens:
            detokenizer.push(token)
        detokenizer.finish()
        assert max(work) < 64
        assert detokenizer.text == tokenizer.decode(tokens)


def test_shortening_a_run_of_broken_bytes_joins_no_new_character():
    def decode(tokens, special=False):
        return bytes(tokens).decode(errors="replace")

    draw, pieces = random.Random(0), ["\ufffd".encode()] * 3 + [b"\x80", b"\xe2", b"\xf0\x9f", b"\xf0\x9f\x98"]
    for _ in range(300):
        detokenizer, tokens = Detokenizer(decode, [], [], 0), b"".join(draw.choices(pieces, k=draw.randint(5, 60)))
        for token in tokens:
            detokenizer.push(token)
        detokenizer.finish()
        assert detokenizer.text == decode(tokens)


def test_a_bad_row_of_a_batch_is_named(plain):
    with pytest.raises(DraftwoodError, match=r"index 2: .*context"):
        plain.chat([HELLO, HELLO, [{"role": "user", "content": "a" * 600}]])
    with pytest.raises(DraftwoodError, match=r"index 1: .*logit_bias"):
        plain.generate(["a", "b"], [SHORT, SamplingParams(logit_bias={999: 1})])


def test_piped_text_is_not_dropped_silently(target, plain, tmp_path):
    (note := tmp_path / "note.txt").write_text("A note.\n")
    common = ("generate", target, "Sum up", "--method", "plain", "--raw", "--json", "--max-tokens", 6)
    with note.open() as file:
        assert "--file -" in start(*common, stdin=file).communicate(timeout=120)[1]
        assert file.read() == "A note.\n"
    printed, said = start(*common, "--file", "-", "--file", note, stdin=subprocess.PIPE).communicate("Piped", 120)
    assert json.loads(printed)["token_ids"] == plain.generate("Piped\n\nA note.\n\nSum up", SHORT)[0].token_ids
    assert "warning" not in said


def test_a_byte_level_tokenizer_that_declares_llamas_class(target_copy):
    tiny.edit_json(target_copy / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    tokenizer = ModelSource(target_copy).tokenizer
    assert tokenizer.decode(tokenizer.encode("Hello world", 99)) == "Hello world"


def test_only_a_tokenizer_model(target_copy):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (target_copy / name).unlink()
    words = [tiny_tokenizers.random_text(seed, 20) for seed in range(50)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_prefix=target_copy / "tokenizer",
        vocab_size=150,
        model_type="bpe",
        minloglevel=2,
    )
    (target_copy / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(str(target_copy / "tokenizer.model")).encode("the sea")
    assert ModelSource(target_copy).tokenizer.encode("the sea", 99, add_special_tokens=False) == expected


def test_mistrals_own_tokenizer_is_not_preferred(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, "mistral")
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    assert ModelSource(folder).tokenizer.chat_template == tiny.TEMPLATE


def test_a_model_that_another_program_cached_in_part_loads_offline(plain, tmp_path, monkeypatch):
    repository = tmp_path / "models--org--tiny"
    snapshot = tiny.write_model(repository / "snapshots" / ("a" * 40), shard="40KB")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", partial(pytest.fail, "params.json is not cached"))
    assert LLM("org/tiny", method="plain", device="cpu").generate("a", SHORT) == plain.generate("a", SHORT)


def test_a_drafter_with_a_head_size_of_its_own(plain, make, tmp_path):
    folder = drafts.write_drafter(tmp_path, "eagle3")
    tiny.edit_json(folder / "config.json", num_attention_heads=8, num_key_value_heads=4, head_dim=6)  # hidden size 60
    assert make(folder).generate("a", SHORT) == plain.generate("a", SHORT)


def test_the_last_layers_features_are_the_same_through_transformers(target):
    live = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    features = []
    for source in (target, ModelSource(live, AutoTokenizer.from_pretrained(target))):
        loaded = internals.load(source, device="auto")
        output = internals.forward(loaded, SequenceSlice([0], 0, [1, 2, 3], 1), aux_layers=(1, 2))
        features.append(loaded.target.backend.to_host(output.features))
    np.testing.assert_allclose(*features, atol=1e-3)


def test_a_drafter_on_another_back_end_is_part_of_the_cost_tables_name(target, similar, monkeypatch):
    source = ModelSource(AutoModelForCausalLM.from_pretrained(target), AutoTokenizer.from_pretrained(target))
    loaded = internals.load(source, similar, device="auto")
    before = cost_path(loaded.target, loaded.drafter)
    monkeypatch.setattr(loaded.drafter.backend, "describe", lambda: "more threads")
    assert cost_path(loaded.target, loaded.drafter) != before


def test_the_cache_respects_a_limit_on_the_address_space(tmp_path):
    model = tiny.write_model(tmp_path, max_position_embeddings=2**22)
    limit = partial(resource.setrlimit, resource.RLIMIT_AS, (4 * 2**30, 4 * 2**30))
    process = start(
        "generate", model, "Hi", "--method", "plain", "--max-tokens", 2, "--device", "cpu", preexec_fn=limit
    )
    assert (process.communicate(timeout=120)[1].count("2 tokens, the first"), process.returncode) == (1, 0)


def test_every_pool_stays_within_a_cpu_quota(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("765000 100000")
    monkeypatch.setattr(machine, "_control_groups", lambda _: [tmp_path])
    monkeypatch.setattr(machine, "_physical_cores", lambda: 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    monkeypatch.delenv("DRAFTWOOD_THREADS", raising=False)
    torch_backend("cpu", "auto", "float32")
    assert (machine.usable_cores(), chosen) == (7, [7])


def test_a_drafter_may_abstain(make):
    class Abstains(Oracle):
        def expand(self, requests, level, query):
            return Children.empty(*level.live.shape, query.top_k)

    with warnings.catch_warnings(action="error", category=DraftwoodWarning):
        assert make(Abstains([])).generate("a", SamplingParams(max_tokens=40, ignore_eos=True))[0].stats.rounds == 39


def test_path_logprobs_of_the_wrong_length_are_named(make):
    class TooFew(Method):
        def build(self, round):
            return [replace(tree, path_logprobs=np.zeros(0)) for tree in round.root_only()]

    with pytest.raises(DraftwoodError, match=r"TooFew.*path_logprobs"):
        make("lookup", TooFew()).generate("a", SHORT)
