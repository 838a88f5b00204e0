"""Whole models and rounds on the Triton kernels. With no GPU, they run in Triton's interpreter."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import gguf_files
import internals
import interpreter
import numpy as np
import pytest
import tiny
import torch
from adapters import write_adapter
from paths import ROOT

from draftwood import LLM, DraftwoodWarning, SamplingParams
from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.cuda.kernel_check import PassCheck, tree_kernels_agree
from draftwood.backends.cuda.ops import SdpaOps
from draftwood.backends.cuda.tree_ops import TreeOps
from draftwood.backends.torch.packed import PackedLinear
from draftwood.core.batch import SequenceSlice
from draftwood.loading.source import ModelSource

pytestmark = interpreter.no_fallback
CHECK_KERNELS = CudaGraphBackend.check_kernels
in_the_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="the fault is planted in the interpreter")


def graphs(model):
    return model.target.backend.graphs


def logits(model, tokens=(5, 6, 7, 8)):
    """Of a prefill, and then of a node."""
    *prompt, last = tokens
    passes = SequenceSlice([0], 0, prompt, len(prompt)), SequenceSlice([0], len(prompt), [last], 1, [-1])
    return np.concatenate([model.target.backend.to_host(internals.forward(model, each).logits) for each in passes])


def assert_matches_the_cpu(monkeypatch, source, device, backend="auto", **options):
    ours = internals.load(source, device=device, dtype="bfloat16", kv_tokens=64, **options)
    assert graphs(ours).pass_ops.name == "Triton"
    found = logits(ours)
    with monkeypatch.context() as patch:
        patch.setenv("DRAFTWOOD_BACKEND", backend)
        expected = logits(internals.load(source, **options))
    assert (found - expected).std() < 0.05 * expected.std()
    return ours


FAMILIES = {
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 1},
    "phi3, partial RoPE": tiny.KINDS["phi3"] | {"partial_rotary_factor": 0.6, "num_hidden_layers": 1},
    "smollm3, no RoPE": {"family": "smollm3", "num_hidden_layers": 1, "no_rope_layers": [0], "pad_token_id": None},
    # Layers of two KV shapes, some of which read another's cache, and norms on slices of a wider row.
    "gemma4": tiny.KINDS["gemma4"]
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 3},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_kind_of_layer(name, tmp_path, triton_device, monkeypatch):
    assert_matches_the_cpu(monkeypatch, tiny.write_model(tmp_path, **FAMILIES[name]), triton_device)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = gguf_files.SIZES | {"num_hidden_layers": 1, "intermediate_size": 256, "num_key_value_heads": 1}
    return tiny.write_model(tmp_path_factory.mktemp("wide"), **sizes)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_gguf_file_stays_packed_and_takes_an_adapter(wide, tmp_path, triton_device, monkeypatch):
    path = gguf_files.write(tmp_path / "model.gguf", wide, ("Q4_K", "Q6_K", "Q4_K", "Q8_0"))
    write_adapter(tmp_path / "adapter", wide, target_modules=["q_proj", "gate_proj", "down_proj"])
    source = ModelSource(path, lora=tmp_path / "adapter")
    model = assert_matches_the_cpu(monkeypatch, source, triton_device, "pytorch")  # which rounds no activations
    assert isinstance(model.target.embedding, PackedLinear) and isinstance(model.target.head, PackedLinear)
    assert np.abs(logits(model) - logits(internals.load(path, device=triton_device, dtype="bfloat16"))).mean() > 0.05


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantize(quantize, tmp_path, triton_device, monkeypatch):
    folder = tiny.write_model(tmp_path, num_hidden_layers=1)
    model = assert_matches_the_cpu(monkeypatch, folder, triton_device, quantize=quantize)
    assert isinstance(model.target.head, PackedLinear)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 40}
    return tiny.write_model(tmp_path_factory.mktemp("small"), vocab_size=60, eos_token_id=0, **sizes)


def test_speculation_batches_and_reused_prefixes_change_no_bit(small, triton_device, costs):
    """The drafter `self` has packed weights, and its trees grow in graphs."""
    prompts = [[5, 6, 7, 8, 5, 6, 7], [5, 6, 7, 8, 9]]
    greedy = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, logprobs=3, repetition_penalty=1.1)
    params = [greedy, replace(greedy, temperature=0.7, top_k=20, top_p=0.9, seed=1)]
    options = {"device": triton_device, "dtype": "bfloat16", "costs": costs}
    plain = LLM(small, method="plain", prefixes=0, **options)
    expected = [plain.generate(*each)[0] for each in zip(prompts, params, strict=True)]
    llm = LLM(small, "self", "ddtree:budget=4,depth=2", **options)
    assert isinstance(internals.loaded(llm).drafter.model.head, PackedLinear)
    batch, [again] = llm.generate(prompts, params), llm.generate(prompts[0], greedy)
    assert [*batch, again] == [*expected, expected[0]]
    assert sum(each.stats.accepted for each in batch) > 1
    assert again.stats.reused_tokens > 0


def rounds(llm, ops, temperature, count):
    """The trees of a few rounds, for a batch that needs padding."""
    graphs(internals.loaded(llm)).tree_ops = ops
    engine = internals.engine(llm)
    params = SamplingParams(max_tokens=6, temperature=temperature, top_k=5, top_p=0.9, seed=0, ignore_eos=True)
    for prompt in [[5, 6, 7, 8, 5, 6, 7, 9, 5, 6, 7], [3, 4, 3], [200]][:count]:
        engine.add(internals.inputs(llm).generation(prompt, params).request)
    trees = [tree for _ in range(3) for tree in engine.step().checked().trees]
    return [dict(zip(map(tuple, each.paths()), (each.scores + each.path_logprobs)[1:], strict=True)) for each in trees]


@pytest.mark.parametrize(
    ("drafter", "method", "temperature", "count"),
    [
        ("domino", "dartree:budget=9,width=3,candidates=9,depth=4", 0, 3),
        ("dspark", "cast:depth=2,top_k=3,breadth_threshold=0", 0, 1),
        ("dflash", "auto", 0, 1),
        ("similar", "auto", 0.7, 2),
    ],
)
def test_the_tree_kernels_grow_pytorchs_trees(
    make, every_drafter, triton_device, monkeypatch, drafter, method, temperature, count
):
    monkeypatch.setattr("draftwood.methods.auto.search._MAX_DEPTH", 3)  # the interpreter is slow
    load = partial(make, every_drafter[drafter], method, device=triton_device, dtype="float32")
    kernels = graphs(internals.loaded(llm := load())).tree_ops
    assert type(kernels) is not TreeOps
    found, expected = rounds(llm, kernels, temperature, count), rounds(load(), TreeOps(), temperature, count)
    assert sum(map(len, found)) > 4
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("drafter", ["dflash2", "domino", "dspine", "eagle3"])
def test_a_draft_network_runs_on_the_kernels(make, every_drafter, triton_device, drafter):
    drafted = []
    for ops in (None, SdpaOps):
        llm = make(every_drafter[drafter], "chain:depth=2", device=triton_device, dtype="float16")
        runner = graphs(internals.loaded(llm))
        runner.pass_ops = ops or runner.pass_ops
        drafted.append(llm.draft([5, 6, 7]))
    assert drafted[0].paths() == drafted[1].paths() != []
    assert drafted[0].logprobs == pytest.approx(drafted[1].logprobs, abs=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_the_tree_kernels_lay_out_and_accept_as_pytorch_does(triton_device, seed):
    backend = CudaGraphBackend(torch.device(triton_device), torch.float32)
    assert type(backend.graphs.tree_ops) is not TreeOps
    assert tree_kernels_agree(backend.graphs.tree_ops, backend.device, seed)


@pytest.fixture
def checked(small, triton_device, monkeypatch, tmp_path):
    """Loads a model with the check at load, which is cut short for the interpreter."""
    monkeypatch.setenv("DRAFTWOOD_CACHE", str(tmp_path))
    monkeypatch.setattr(CudaGraphBackend, "check_kernels", CHECK_KERNELS)
    if triton_device == "cpu":
        short = partial(PassCheck, length=18, watched=3, tree_rows=(1, 5), chunk_rows=(2,))
        monkeypatch.setattr("draftwood.backends.cuda.backend.PassCheck", short)
    return partial(internals.load, small, device=triton_device, dtype="float16")


def plant(monkeypatch, fault):
    """`fault` may change the operands of a `tl.dot`."""

    def dot(builder, a, b, *rest):
        return interpreter.ordered_dot(builder, a, replace(b, data=fault(a.data, b.data)), *rest)

    monkeypatch.setattr(interpreter.interpreter.InterpreterBuilder, "create_dot", dot)


def test_the_check_at_load_passes_and_is_kept(checked, monkeypatch, tmp_path):
    assert graphs(checked()).pass_ops.name == "Triton"
    [stored] = (tmp_path / "kernel_checks").iterdir()
    assert json.loads(stored.read_text())["failures"] == []
    runs = []
    monkeypatch.setattr(PassCheck, "run", lambda *_: runs.append(1))
    checked()
    assert not runs
    checked(quantize="int8")
    monkeypatch.setattr("draftwood.backends.cuda.runner.build_id", lambda: "another")
    checked()
    assert len(runs) == 2


@in_the_interpreter
def test_tiles_that_round_differently_are_not_used(checked, monkeypatch):
    plant(monkeypatch, lambda a, b: b * np.float16(1.002) if len(a) >= 64 and b.shape[1] > 16 else b)
    with pytest.warns(DraftwoodWarning, match=r"smallest tiles.*matmul kernel .*differs by 0\.\d+ between a prefill"):
        model = checked()
    assert (graphs(model).pass_ops.name, graphs(model).card.large_tiles) == ("Triton", False)


@in_the_interpreter
def test_a_wrong_kernel_is_named_and_pytorch_takes_over(checked, monkeypatch):
    expected = logits(checked(quantize="int8"))
    monkeypatch.setattr("draftwood.backends.cuda.runner.build_id", lambda: "faulty")
    plant(monkeypatch, lambda a, b: b * np.float16(1.1) if len(a) < 64 else b)
    for _ in range(2):  # the second time from the stored verdict
        with pytest.warns(DraftwoodWarning, match=r"attention kernel .* differs from PyTorch by \d+\.\d%"):
            model = checked(quantize="int8")
    assert graphs(model).pass_ops is SdpaOps
    np.testing.assert_allclose(logits(model), expected, atol=0.02)


def test_a_kernel_that_does_not_compile_for_one_region_spares_the_others(small, triton_device, monkeypatch):
    def fail(*_):
        raise pytest.importorskip("triton").OutOfResources(2, 1, "shared memory")

    model = internals.load(small, device=triton_device, dtype="float16")
    expected = logits(model)
    with monkeypatch.context() as patch, pytest.warns(DraftwoodWarning, match="passes of one size"):
        patch.setattr("draftwood.backends.cuda.triton.attention.attend", fail)
        found = logits(model, (5, 6))
    np.testing.assert_allclose(found, expected[:2], atol=0.02)
    assert graphs(model).pass_ops.name == "Triton"


def test_the_kernels_compile(triton_device, monkeypatch):
    """One card and one size. The script itself does all of them, and fails on a spill or a narrow load."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [sys.executable, ROOT / "benchmarks/compiled_kernels.py", "--cards=90", "--formats=Q4_K_M", "--rows=1"]
    command += ["--each", "--layers", "dense", "delta rule", "experts", "latent attention"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"for a tree: (\d+)", done.stdout) == ["8", "10", "10", "19"]
