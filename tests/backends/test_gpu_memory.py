"""Fitting a model on a small GPU. The CUDA-graph back end runs on the CPU here, and its free memory is made up."""

import weakref

import gguf_files
import internals
import interpreter
import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftwood import LLM, DraftwoodError, DraftwoodWarning, SamplingParams
from draftwood.backends import choose_backend
from draftwood.backends.base import ModelSizes
from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.cuda.memory import least_bytes, plan_memory, temporary_bytes
from draftwood.backends.torch.backend import torch_backend
from draftwood.core.batch import PAGE_SIZE
from draftwood.loading.source import ModelSource
from draftwood.parallel.shard import Cut
from draftwood.weights.formats import INT4, StoredTensor
from draftwood.weights.gguf import BlockTensor

QWEN3_8B = ModelSizes(151936, 4096 + 12288, 36 * 2 * 1024 * 2 * PAGE_SIZE)


class PeakMemory(TorchDispatchMode):
    """Of the tensors that are made inside it."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = {each.untyped_storage() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        self._live |= {each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)} - given
        self.peak = max(self.peak, sum(each.nbytes() for each in self._live))
        return result


@pytest.fixture
def small_gpu(monkeypatch):
    """Makes `auto` and `cuda` choose a card with this many bytes free."""

    def with_free(free):
        def choose(device, dtype, stored):
            if device == "cpu":
                return choose_backend(device, dtype, stored)
            backend = CudaGraphBackend(torch.device("cpu"), torch.float32)
            backend.device_name = "cuda:0"
            backend.free_bytes = lambda: free
            return backend

        monkeypatch.setattr("draftwood.loading.source.choose_backend", choose)

    return with_free


def test_an_8b_model_in_4_bits_gets_a_useful_context_on_an_8_gb_card():
    free = 8 * 2**30 - int(0.9e9) - int(1.03 * 5.03e9)  # after the driver, a desktop and Qwen3-8B's Q4_K_M file
    plan = plan_memory(QWEN3_8B, free)
    assert least_bytes(QWEN3_8B) < free
    assert plan.max_rows >= 32 and plan.prefill_rows >= 256
    assert plan.cache_share * free / QWEN3_8B.page_bytes * PAGE_SIZE > 8000
    assert plan.cache_share * free + temporary_bytes(QWEN3_8B, plan.max_rows) < free


def test_a_large_card_has_no_limit_that_a_full_batch_would_meet():
    assert plan_memory(QWEN3_8B, 60 * 10**9) == (2048, 2048, 512, 0.6)


@pytest.mark.parametrize(
    "settings", [{}, {"top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 1, "logprobs": 5}]
)
def test_the_estimate_covers_the_temporary_tensors_of_a_pass(tmp_path, monkeypatch, costs, settings):
    """Eager runs and graphs each have a pool, so one run may take half of it."""
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "graphs")
    model = tiny.write_model(tmp_path, vocab_size=20_000, num_hidden_layers=1)
    llm = LLM(model, "lookup", "plain", "cpu", "bfloat16", costs=costs, kv_tokens=2048)
    engine, params = internals.engine(llm), SamplingParams(temperature=1, max_tokens=4, ignore_eos=True, **settings)
    for token in range(32):
        engine.add(internals.inputs(llm).generation([token], params).request)
    with PeakMemory() as memory:
        for _ in range(2):
            engine.step().checked()
    estimate = temporary_bytes(ModelSizes(20_000, 150, 0), 32)
    assert estimate / 8 < memory.peak < estimate / 2


def test_trees_shrink_to_the_rows_that_fit(target, similar, plain, small_gpu, costs):
    small_gpu(least_bytes(ModelSizes(tiny.VOCAB_SIZE, 150, 10240)) + 10**6)
    llm = LLM(target, similar, "ddtree:budget=40,depth=3", "cuda", costs=costs)
    backend = internals.loaded(llm).target.backend
    assert (backend.graphs.limit, backend.max_rows, internals.loaded(llm).context) == (64, 32, 512)
    engine, params = internals.engine(llm), SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    prompts = [[5, 6, 7], [8, 9], [200]]
    requests = [internals.inputs(llm).generation(prompt, params).request for prompt in prompts]
    for request in requests:
        engine.add(request)
    rows = []
    while engine.busy:
        rows.append(sum(map(len, engine.step().checked().trees)))
    assert 24 < max(rows) <= 32
    assert [each.output for each in requests] == [each.token_ids for each in plain.generate(prompts, params)]


def test_a_model_that_does_not_fit_takes_the_cpu_only_if_the_device_is_auto(target, plain, small_gpu):
    small_gpu(10**8)
    with pytest.raises(DraftwoodError, match=r"needs 0\.3 GB of memory on cuda:0 .* 0\.2 GB is missing"):
        LLM(target, method="plain", device="cuda")
    with pytest.warns(DraftwoodWarning, match=r"Running on the CPU.* 0\.2 GB is missing"):
        llm = LLM(target, method="plain")
    assert internals.loaded(llm).target.backend.is_native
    assert llm.generate("a", SamplingParams(max_tokens=5)) == plain.generate("a", SamplingParams(max_tokens=5))


def test_an_automatic_drafter_must_leave_room_for_a_useful_context(target, similar, small_gpu, monkeypatch, costs):
    small_gpu(least_bytes(ModelSizes(tiny.VOCAB_SIZE, 150, 10240)) + 350_000)  # the drafter's weights take 275,000
    monkeypatch.setattr("draftwood.loading.drafter_choice.suggestions", lambda *_: [(str(similar), "a sibling")])
    assert internals.loaded(LLM(target, similar, device="cuda", costs=costs)).drafter.capturable
    with pytest.warns(DraftwoodWarning, match="Not drafting with .* is missing"):
        assert internals.loaded(LLM(target, device="cuda", costs=costs)).drafter.drafts_from_ngrams


@interpreter.no_fallback
@pytest.mark.parametrize("kind", ["Q4_K", "int4"])
def test_loading_makes_no_widened_copy(triton_device, monkeypatch, kind):
    monkeypatch.setattr("draftwood.backends.torch.linear.CHUNK_WEIGHTS", 2**14)
    monkeypatch.setattr(BlockTensor, "numpy", pytest.fail)  # which would dequantize it on the host
    shape = (2048, 512)
    stored = gguf_files.random_blocks(kind, shape) if kind == "Q4_K" else StoredTensor.of(np.ones(shape, np.float16))
    backend = CudaGraphBackend(torch.device(triton_device), torch.bfloat16)
    with PeakMemory() as memory:
        backend.matrix(stored, None, INT4)
    assert 0.5 < memory.peak / np.prod(shape) < 1.2  # bytes for each weight


@interpreter.no_fallback
def test_a_model_without_graphs_refuses_to_be_quantized_on_a_gpu(triton_device, tmp_path):
    model = tiny.write_model(tmp_path, **tiny.KINDS["qwen3 moe"])
    with pytest.raises(DraftwoodError, match="does not work with float32"):
        internals.load(model, device=triton_device, dtype="float32", quantize="int8")


def test_a_ranks_part_of_a_row_stays_packed_if_it_is_whole_blocks():
    stored = gguf_files.random_blocks("Q4_K", (3, 1024))
    for run, packed in ((slice(512, 1024), True), (slice(128, 640), False)):
        part = Cut(1, [run], 512).of(stored)
        assert isinstance(part, BlockTensor) == packed
        np.testing.assert_array_equal(part.numpy(), stored.numpy()[:, run])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, torch.bfloat16),
        ({"dtype": torch.float16}, torch.float16),
        (tiny.KINDS["gemma3"] | {"dtype": torch.float16}, torch.bfloat16),
        ({"family": "gemma2", "head_dim": 10, "dtype": torch.float16}, torch.bfloat16),  # through transformers
    ],
)
def test_only_a_float16_model_runs_in_float16_on_any_card(tmp_path, monkeypatch, settings, expected):
    config = ModelSource(tiny.write_model(tmp_path, **settings)).config
    monkeypatch.setattr("draftwood.backends.torch.backend.usable_device", lambda _: torch.device("cuda:0"))
    assert torch_backend("cuda", "auto", config.default_dtype).dtype == expected


def test_float16_is_refused_for_a_model_that_overflows_it(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, **tiny.KINDS["gemma3"])
    internals.load(folder, dtype="float16")  # the native back end computes in float32
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "graphs")
    for ranks in (1, 2):
        with pytest.raises(DraftwoodError, match="overflow float16"):
            internals.load(folder, dtype="float16", tensor_parallel_size=ranks)
