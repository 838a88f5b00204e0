"""Kinds of fault that users have met in other speculative engines."""

from dataclasses import replace

import internals
import numpy as np
import pytest
import tiny
from fake_drafters import Oracle, RandomTrees, never
from safetensors.torch import load_file, save_file

from draftwood import LLM, DraftwoodWarning, SamplingParams
from draftwood.core.batch import SequenceSlice

PROMPT = [10, 20, 30, 40]
LONG = SamplingParams(max_tokens=40, ignore_eos=True)
LETTERS = dict.fromkeys(range(64, 90), 100.0)  # a to z in the tiny tokenizer


@pytest.fixture(scope="module", params=[{}, tiny.KINDS["qwen3.5"]], ids=["llama", "hybrid"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def target(kind, tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("target"), **kind)


@pytest.fixture(scope="module")
def similar(kind, tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("similar"), noise=0.015, **kind)


@pytest.fixture(scope="module")
def plain(target):
    return LLM(target, method="plain", device="cpu")


@pytest.fixture
def against_plain(plain, make):
    """Runs an oracle that knows the text that `params` gives when nothing stops it, and compares with plain."""

    def run(params, prompt=PROMPT, method="chain:depth=8", **oracle):
        endless = replace(params, max_tokens=60, stop=None, stop_token_ids=None, ignore_eos=True)
        [expected] = plain.generate(prompt, params)
        texts = [prompt + plain.generate(prompt, endless)[0].token_ids, prompt + expected.token_ids]
        llm = make(Oracle(texts[::-1], **oracle), method)
        [output] = llm.generate(prompt, params)
        assert output == expected
        assert "".join(llm.stream(prompt, params)) == expected.text
        return output

    return run


def test_end_token_inside_an_accepted_path(plain, make, target_copy):
    tokens = plain.generate(PROMPT, LONG)[0].token_ids
    tiny.edit_json(target_copy / "generation_config.json", eos_token_id=tokens[2])
    llm = make(Oracle([PROMPT + tokens]), model=target_copy)
    [output] = llm.generate(PROMPT)
    assert (output.token_ids, output.finish_reason, output.stats.accepted) == (tokens[:3], "stop", 1)
    assert "".join(llm.stream(PROMPT)) == output.text == internals.loaded(plain).tokenizer.decode(tokens[:2])


@pytest.mark.parametrize("count", range(1, 6))
def test_no_length_overshoot(against_plain, count):
    output = against_plain(SamplingParams(max_tokens=count))
    assert (len(output.token_ids), len(output.logprobs), output.finish_reason) == (count, count, "length")


@pytest.mark.parametrize(("start", "end"), [(1, 3), (8, 13)], ids=["inside a path", "across rounds"])
@pytest.mark.parametrize("then_end", [False, True])
def test_stop_string(plain, against_plain, start, end, then_end):
    params = replace(LONG, logit_bias=LETTERS, presence_penalty=2, frequency_penalty=2)
    [whole] = plain.generate(PROMPT, params)
    ends = [whole.token_ids[end]] if then_end else None
    output = against_plain(replace(params, stop=whole.text[start:end], stop_token_ids=ends))
    assert (output.text, output.token_ids, output.finish_reason) == (whole.text[:start], whole.token_ids[:end], "stop")


@pytest.mark.parametrize("penalty", [-2, 2])
def test_penalties_see_only_emitted_tokens(plain, against_plain, penalty):
    params, prompt = replace(LONG, frequency_penalty=penalty), [7, 8] * 6
    later = plain.generate(prompt, params)[0].token_ids[-1]
    assert plain.generate(prompt, params) != plain.generate(prompt, LONG)
    assert against_plain(params, prompt).stats.tokens_per_round > 7
    assert against_plain(params, prompt, "chain:depth=2", rank=lambda _, at: at % 2, decoy=later).stats.drafted > 20


def test_min_tokens_counts_tokens_not_rounds(against_plain):
    output = against_plain(SamplingParams(min_tokens=12, logit_bias={tiny.END: 100}))
    assert (len(output.token_ids), output.token_ids[-1], output.stats.rounds) == (13, tiny.END, 2)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "min_p": 0.2, "seed": 1}])
def test_a_banned_favourite_never_appears(plain, against_plain, sampling):
    params = replace(LONG, **sampling)
    favourite = plain.generate(PROMPT, params)[0].token_ids[1]
    output = against_plain(
        replace(params, logit_bias={favourite: -100}), decoy=favourite, rank=never, method="chain:depth=1"
    )
    assert favourite not in output.token_ids


def test_logprobs_equal_a_rescoring_in_one_pass(plain, against_plain):
    output = against_plain(replace(LONG, max_tokens=32, logprobs=5, temperature=1.5, seed=0))
    text = SequenceSlice([0, 1], 0, PROMPT + output.token_ids[:-1], 32)
    logits = internals.forward(internals.loaded(plain), text).logits.astype(float)
    for token, entry, row in zip(output.token_ids, output.logprobs, logits, strict=True):
        assert set(entry) == {token, *np.argsort(-row)[:5]}
        assert next(iter(entry)) == token
        assert list(entry.values()) == pytest.approx(row[list(entry)] - np.log(np.exp(row).sum()), abs=1e-5)


def test_a_seed_holds_among_other_requests(make, similar):
    llm, hot = make(similar, "auto"), replace(LONG, temperature=2, seed=42)
    [alone] = llm.generate(PROMPT, hot)
    unseeded = replace(hot, seed=None)
    outputs = llm.generate([PROMPT] * 4, [unseeded, hot, replace(hot, seed=43), unseeded])
    assert outputs[1] == alone
    assert len({tuple(output.token_ids) for output in outputs}) == 4


def test_a_sliding_window_follows_position(make, tmp_path, backend):
    model = tiny.write_model(tmp_path, "mistral", sliding_window=8)
    [expected] = make("lookup", "plain", model).generate(PROMPT, LONG)
    half_wrong = Oracle([PROMPT + expected.token_ids], lambda _, position: position % 2)
    [output] = make(half_wrong, RandomTrees(1), model).generate(PROMPT, LONG)
    assert output.token_ids == expected.token_ids
    assert output.stats.accepted > 5


@pytest.mark.parametrize("sizes", [(259, 400), (400, 259)])
def test_vocabularies_padded_differently(make, tmp_path, sizes, backend):
    model, drafter = (tiny.write_model(tmp_path / str(size), vocab_size=size) for size in sizes)
    params, prompt = replace(LONG, max_tokens=20, temperature=3, seed=0), [sizes[0] - 1, 5]
    [output] = make(drafter, RandomTrees(0), model).generate(prompt, params)
    assert output.token_ids == make("lookup", "plain", model).generate(prompt, params)[0].token_ids
    assert output.stats.drafted > 50


def test_the_same_tokens_under_other_ids_draft_by_their_text(plain, make, target_copy):
    tiny.write_tokenizer(target_copy, reverse=True)
    weights, order = load_file(target_copy / "model.safetensors"), [*range(255, -1, -1), 256, 257, 258]
    weights |= {name: weights[name][order] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file(weights, target_copy / "model.safetensors")
    params = SamplingParams(max_tokens=40, ignore_eos=True)
    [output] = make(target_copy).generate("abc", params)
    assert [output] == plain.generate("abc", params)
    assert output.stats.tokens_per_round > 4


def test_a_tree_does_not_overrun_the_context(make, target_copy):
    tiny.edit_json(target_copy / "config.json", max_position_embeddings=64)
    prompt, params = list(range(60)), SamplingParams(ignore_eos=True)
    [expected] = make("lookup", "plain", target_copy).generate(prompt, params)
    assert (len(expected.token_ids), expected.finish_reason) == (4, "length")
    for method in ("chain:depth=32", RandomTrees(2), "auto"):
        assert make(Oracle([prompt + expected.token_ids]), method, target_copy).generate(prompt, params) == [expected]


@pytest.mark.parametrize("depth", range(1, 6))
def test_no_broken_characters(plain, make, monkeypatch, depth):
    text = "한국어 🌳 and 👩‍👧 끝"
    tokens = [*internals.loaded(plain).tokenizer.encode(text, 512), tiny.END]
    script = iter(tokens)
    monkeypatch.setattr("draftwood.core.sampling.Sampler.choose", lambda *_: next(script))
    pieces = list(make(Oracle([PROMPT + tokens]), f"chain:depth={depth}").stream(PROMPT))
    assert "".join(pieces) == text
    assert len(pieces) > 4


def test_a_ragged_batch(plain, make):
    prompts, params = [[accepted, 9] for accepted in (0, 2, 5)], replace(LONG, max_tokens=37)
    expected = [plain.generate(prompt, params)[0] for prompt in prompts]
    texts = [prompt + output.token_ids for prompt, output in zip(prompts, expected, strict=True)]
    oracle = Oracle(texts, lambda request, at: 0 if at - len(request.tokens) < request.tokens[0] else None)
    outputs = make(oracle).generate(prompts, params)
    assert outputs == expected
    assert [output.stats.tokens_per_round for output in outputs] == [1, 3, 6]


def test_closing_a_stream_frees_its_pages(make, similar):
    llm = make(similar)
    stream = llm.stream(PROMPT, replace(LONG, max_tokens=400))
    for _ in range(3):
        next(stream)
    assert internals.loaded(llm).cache.pool.used > 0
    stream.close()
    assert not internals.engine(llm).busy
    assert internals.loaded(llm).cache.pool.used == 0


def test_no_cache_leak(make, similar):
    llm = make(similar, "auto")
    ending = SamplingParams(min_tokens=3, logit_bias={tiny.END: 100})
    outputs = llm.generate([[index] * (index + 1) for index in range(70)], [ending, LONG] * 35)
    assert {output.finish_reason for output in outputs} == {"stop", "length"}
    streams = [llm.stream([index], replace(LONG, max_tokens=400)) for index in range(30)]
    for stream in streams:
        next(stream)
    for stream in streams:
        stream.close()
    assert internals.loaded(llm).cache.pool.used == internals.loaded(llm).drafter.cache.pool.used == 0


def test_a_drafter_catches_up_after_a_pause(make, target, monkeypatch):
    llm = make(target, "chain:depth=4", dtype="float32")
    chain = type(internals.engine(llm).method)
    build = chain.build
    paused = range(len(PROMPT) + 6, len(PROMPT) + 26)
    monkeypatch.setattr(
        chain,
        "build",
        lambda self, round: round.root_only() if len(round.requests[0].tokens) in paused else build(self, round),
    )
    [output] = llm.generate(PROMPT, replace(LONG, max_tokens=46))
    assert (output.stats.rounds, output.stats.accepted, output.stats.drafted) == (25, 20, 20)


@pytest.mark.parametrize("method", ["chain", "auto"])
def test_a_mismatched_drafter_is_reported(make, tmp_path, method):
    with pytest.warns(DraftwoodWarning, match="almost never right"):
        make(tiny.write_model(tmp_path, seed=1), method).generate(PROMPT, replace(LONG, max_tokens=120))


def test_every_round_emits_a_token(plain, make):
    prompt, params = [5, 6] * 20, replace(LONG, max_tokens=20, logit_bias={5: 100})
    [output] = make("lookup").generate(prompt, params)
    assert [output] == plain.generate(prompt, params)
    assert output.stats.drafted > output.stats.accepted
    assert output.stats.rounds + output.stats.accepted == 19
