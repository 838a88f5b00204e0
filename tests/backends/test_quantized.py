"""The block formats' kernels, `int4`, the 16-bit KV cache and the drafter `self`, on every instruction set."""

import gguf
import gguf_files
import internals
import numpy as np
import pytest
import tiny
import torch
from fake_drafters import RandomTrees
from random_requests import random_requests, solo
from safetensors.torch import load_file, save_file

from draftwood import LLM, DraftwoodError, SamplingParams
from draftwood.backends.native import NativeBackend, instruction_sets
from draftwood.core.batch import SequenceSlice
from draftwood.weights.formats import BLOCK_FORMATS, INT4, INT5, StoredTensor


@pytest.fixture(params=instruction_sets())
def native(request, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_INSTRUCTIONS", request.param)
    return NativeBackend()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("wide"), **gguf_files.SIZES)


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
def test_the_weights_are_ggufs_and_a_row_is_the_same_in_any_tile(native, kind):
    tensor, x = gguf_files.random_blocks(kind, (77, 768)), np.random.default_rng(0).normal(size=(300, 768))
    weights, matrix = gguf.dequantize(tensor.rows(), gguf.GGMLQuantizationType[kind]), native.matrix(tensor)
    assert np.array_equal(native.lookup(matrix, np.arange(77)), weights)

    x[:2], x[2], x[5] = [[1], [-1]], 0, 1000 * x[5]  # the largest integer sums, no scale, and a loud neighbour
    x, run = x.astype(np.float32), native.compile(lambda ops, x: ops.linear(x, [matrix]), [768])
    [whole], expected = run(x), x.astype(float) @ weights.T
    np.testing.assert_allclose(whole[:3], expected[:3], atol=1e-3)
    typical = np.outer(np.sqrt(np.square(x).mean(axis=1)), np.linalg.norm(weights, axis=1))
    errors = np.abs(whole - expected)[3:] / typical[3:]
    assert np.sqrt(np.square(errors).mean()) < 0.008  # rounding the inputs to 8 bits costs about 0.006
    assert errors.max() < 0.04
    for rows in range(1, 36):
        assert np.array_equal(run(x[rows : 2 * rows])[0], whole[rows : 2 * rows])


@pytest.mark.parametrize(("kind", "code"), [("Q4_K", 0xFF), ("Q5_K", 0xFF), ("Q6_K", 0xFF), ("Q6_K", 0)])
def test_the_extreme_codes_do_not_overflow(native, kind, code):
    tensor = gguf_files.random_blocks(kind, (32, 256))
    blocks = tensor.rows().copy()
    blocks[:, slice(0, 192) if kind == "Q6_K" else slice(4, None)] = code
    matrix = native.matrix(StoredTensor(blocks.ravel(), kind, tensor.shape))
    x = np.ones((20, 256), np.float32) * np.resize([[1], [-1]], (20, 1)).astype(np.float32)
    expected = x @ gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]).T
    [products] = native.compile(lambda ops, x: ops.linear(x, [matrix]), [256])(x)
    np.testing.assert_allclose(products, expected, rtol=1e-4, atol=1e-4)


def test_a_row_must_be_whole_blocks(native):
    tensor = gguf_files.random_blocks("Q4_K", (2, 256))
    with pytest.raises(ValueError, match="whole numbers or blocks"):
        native.matrix(type(tensor)(tensor.data[:-2], "Q4_K", (2, 256)))


@pytest.mark.parametrize("inputs", [512, 576, 45])
@pytest.mark.parametrize(("format", "rival"), [(INT4, "Q4_0"), (INT5, "Q5_0")])
def test_the_scale_search_beats_plain_rounding(native, format, rival, inputs):
    weights = np.random.default_rng(0).standard_t(6, (70, 576)).astype(np.float32) / 50
    weights[0], weights[1], weights[2] = 0, 0.5, abs(weights[2])
    kind = gguf.GGMLQuantizationType[rival]
    theirs, weights = gguf.dequantize(gguf.quantize(weights, kind), kind)[:, :inputs], weights[:, :inputs]
    ours = native.lookup(native.matrix(StoredTensor.of(weights), None, format), np.arange(70))
    assert np.square(ours - weights).mean() < 0.75 * np.square(theirs - weights).mean()


@pytest.mark.parametrize("kind", [*BLOCK_FORMATS, "F16", "BF16", "int4"])
def test_speculation_is_exact_alone_and_in_a_batch(native, make, wide, tmp_path, kind):
    model = wide if kind == "int4" else gguf_files.write(tmp_path / "model.gguf", wide, [kind])
    options = {"model": model, "quantize": "int4" if kind == "int4" else None}
    prompts, params = random_requests(3, 3)
    params[0] = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=2)
    expected, llm = (
        solo(make("lookup", "plain", **options), prompts, params),
        make(model, "ddtree:budget=12", **options),
    )
    outputs = llm.generate(prompts, params)
    assert outputs == expected == solo(llm, prompts, params)
    assert sum(output.stats.accepted for output in outputs) > 0


def test_a_16_bit_cache_is_half_the_size_and_nearly_the_same(native, target):
    full, half = (internals.load(target, kv_dtype=dtype) for dtype in ("auto", "float16"))
    assert full.target.page_bytes == 2 * half.target.page_bytes
    wide, narrow = (internals.forward(each, SequenceSlice(range(3), 0, range(90), 90)).logits for each in (full, half))
    assert 0 < np.abs(wide - narrow).max() < 0.03


def test_the_cache_has_16_bits_by_default_only_for_gguf_and_int4(wide, tmp_path):
    file = gguf_files.write(tmp_path / "model.gguf", wide)
    cases = [
        (wide, {}),
        (wide, {"quantize": "int8"}),
        (file, {"kv_dtype": "float32"}),
        (file, {}),
        (wide, {"quantize": "int4"}),
    ]
    sizes = [internals.load(model, **options).target.page_bytes for model, options in cases]
    assert [sizes[0] // size for size in sizes] == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("method", ["auto", "chain:depth=4", RandomTrees(0)])
def test_the_model_drafts_for_itself(plain, make, method):
    prompts, params = random_requests(1, 6)
    llm = make("self", method)
    internals.engine(llm).reuse_prefixes(0)
    outputs = llm.generate(prompts, params)
    assert outputs == solo(plain, prompts, params) == solo(llm, prompts, params)
    assert sum(output.stats.accepted for output in outputs) > 10
    assert internals.loaded(llm).cache.pool.used == 0


def test_self_prefills_nothing(make, monkeypatch):
    llm, rows = make("self", "chain:depth=3"), []
    model = internals.loaded(llm).drafter.model
    counted = lambda batch, cache: rows.append(len(batch.flat().tokens)) or model(batch, cache)  # noqa: E731
    monkeypatch.setattr(internals.loaded(llm).drafter, "model", counted)
    [output] = llm.generate(list(range(200)), SamplingParams(max_tokens=60, ignore_eos=True))
    assert set(rows) == {1}
    assert output.stats.tokens_per_round > 1.8
    assert len(llm.draft(list(range(200)))) == 4  # outside a request, it does prefill


def test_self_shares_a_small_cache(plain, make, monkeypatch):
    prompts, params = [[index + 1] * 20 for index in range(6)], SamplingParams(max_tokens=100, ignore_eos=True)
    internals.limit_caches(monkeypatch, target=7)
    assert make("self", "ddtree").generate(prompts, params) == plain.generate(prompts, params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drafter": "self"}, "'self' needs a model in 16 or 32 bits.*quantized already .Q4_0"),
        ({"quantize": "int8"}, "quantized already"),
        ({"kv_dtype": "fp8"}, "kv_dtype"),
    ],
)
def test_options_that_do_not_fit(make, wide, tmp_path, options, message):
    with pytest.raises(DraftwoodError, match=message):
        make(**{"drafter": "lookup", "model": gguf_files.write(tmp_path / "a.gguf", wide, ["Q4_0"])} | options)


@pytest.mark.parametrize("options", [{"drafter": "self"}, {"quantize": "int4"}, {"kv_dtype": "float16"}])
def test_options_that_need_the_native_back_end(make, monkeypatch, options):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "pytorch")
    with pytest.raises(DraftwoodError, match="needs the native CPU back end"):
        make(**{"drafter": "lookup"} | options)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("instructions", instruction_sets())
def test_a_weight_that_is_not_finite_is_an_error_in_every_format(tmp_path, monkeypatch, instructions, quantize):
    monkeypatch.setenv("DRAFTWOOD_INSTRUCTIONS", instructions)
    path = tiny.write_model(tmp_path, dtype=torch.float16, intermediate_size=256) / "model.safetensors"
    whole = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for module in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.down_proj"):
        for value in (torch.inf, torch.nan):
            damaged = whole[name := f"model.layers.0.{module}.weight"].clone()
            damaged[3, 5] = value
            save_file(whole | {name: damaged}, path)
            with pytest.raises(DraftwoodError, match="not finite"):
                LLM(tmp_path, method="plain", device="cpu", quantize=quantize).generate(
                    "abcdef", SamplingParams(max_tokens=4)
                )
