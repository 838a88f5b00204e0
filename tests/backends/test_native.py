"""The native back end: the same bits however the work is split, and no unchecked input."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import gguf_files
import internals
import numpy as np
import pytest
import tiny
import torch

from draftwood.backends import machine
from draftwood.backends.base import AttentionSpec, RopeSpec
from draftwood.backends.native import NativeBackend, instruction_sets
from draftwood.backends.torch.ops import ELEMENTWISE
from draftwood.core.batch import ForwardBatch, SequenceSlice
from draftwood.weights.formats import INT8
from draftwood.weights.pickles import from_torch


@pytest.fixture(params=instruction_sets())
def native(request, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_INSTRUCTIONS", request.param)
    return NativeBackend()


def product(backend, weight, quantize=False):
    matrix = backend.matrix(from_torch(weight), from_torch(torch.ones(len(weight))), INT8 if quantize else None)
    return backend.compile(lambda ops, x: ops.linear(x, [matrix]), [weight.shape[1]])


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_row_is_the_same_in_any_tile(native, dtype, quantize):
    torch.manual_seed(0)
    weight, x = torch.randn(77, 1100).to(dtype), torch.randn(300, 1100)
    x[5] *= 1000  # must not disturb its neighbours' 8-bit scales
    run = product(native, weight, quantize)
    [whole] = run(x.numpy())
    expected = (x.double() @ weight.double().T + 1).numpy()
    errors = np.linalg.norm(whole - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < (0.016 if quantize else 2e-6)
    for rows in range(1, 36):
        assert np.array_equal(run(x[rows : 2 * rows].numpy())[0], whole[rows : 2 * rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 1), (32, 7), (64, 64), (77, 1100)])
def test_packing_keeps_every_weight(native, dtype, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert np.array_equal(native.lookup(native.matrix(from_torch(weight)), np.arange(shape[0])), weight.float())


def test_matrices_that_share_an_input_may_differ_in_format(native):
    weight, x = from_torch(torch.randn(40, 70).bfloat16()), np.random.default_rng(0).random((5, 70), np.float32)
    matrices = [native.matrix(weight, None, each) for each in (INT8, None, None, INT8)]
    together = native.compile(lambda ops, x: ops.linear(x, matrices), [70])(x)
    alone = [native.compile(lambda ops, x, each=each: ops.linear(x, [each]), [70])(x)[0] for each in matrices]
    assert np.array_equal(together, alone)
    assert not np.array_equal(together[0], together[1])


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_operations_match_pytorchs(native, name):
    count = {"silu": 1, "tanh": 1, "relu2": 1, "signed_sqrt": 1, "gru": 7}.get(name, 2)
    operands = 4 * torch.randn(count, 3, 45, generator=torch.Generator().manual_seed(0))
    [ours] = native.compile(lambda ops, *x: [ops.elementwise(name, *x)], [45] * count)(*operands.numpy())
    np.testing.assert_allclose(ours, ELEMENTWISE[name](*operands), rtol=1e-5, atol=1e-5)


def test_the_largest_8_bit_sums_do_not_overflow(native):
    random = np.random.default_rng(0)
    weight = torch.tensor([[1.0] * 64, [-1.0] * 64, [1.0, -1.0] * 32])
    x = np.concatenate([random.uniform(0.9, 1, (200, 64)), random.integers(-1, 2, (200, 64))]).astype(np.float32)
    x[:100] *= -1
    np.testing.assert_allclose(product(native, weight, True)(x)[0], x @ weight.numpy().T + 1, atol=0.5)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("window", [None, 5, 40])
def test_a_tree_node_has_the_bits_of_a_prefill(native, window, quantize, tmp_path):
    model = tiny.write_model(tmp_path, "mistral", sliding_window=window, head_dim=48)
    loaded = internals.load(model, quantize=quantize)
    random = np.random.default_rng(0)

    def logits(*slices):
        return internals.forward(loaded, *slices).logits

    for length in (0, 1, 31, 32, 70):
        prompt, tokens = random.integers(256, size=length).tolist(), random.integers(256, size=45).tolist()
        parents = [-1, *(int(random.integers(max(0, node - 4), node)) for node in range(1, 45))]
        pages = random.permutation(8).tolist()
        for start in range(0, length, 13):
            logits(SequenceSlice(pages, start, prompt[start : start + 13]))
        in_tree = logits(SequenceSlice([20], 0, [1, 2, 3]), SequenceSlice(pages, length, tokens, 45, parents))
        paths = []
        for node, parent in enumerate(parents):
            paths.append([*(prompt if parent < 0 else paths[parent]), tokens[node]])
            assert np.array_equal(logits(SequenceSlice(range(10, 16), 0, paths[node], 1))[0], in_tree[node])


def test_threads_and_forks_change_nothing(target):
    script = f"""
import os
from draftwood import LLM, SamplingParams
llm = LLM({str(target)!r}, method="plain", device="cpu")
def run(): print(llm.generate("abc" * 30, SamplingParams(max_tokens=20))[0].logprobs, flush=True)
run()
if os.fork() == 0:
    run()
    os._exit(0)
os.wait()
"""
    lines = []
    for threads in ("1", "7"):
        environment = os.environ | {"DRAFTWOOD_THREADS": threads}
        lines += subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=120).splitlines()
    assert len(lines) == 4
    assert len(set(lines)) == 1


THREADED = """
import sys
from draftwood import LLM, SamplingParams
for model in sys.argv[2:]:
    llm = LLM(model, model, "ddtree:budget=20", device="cpu", quantize="int4", costs=sys.argv[1], prefixes=0)
    prompts = [[3 + length % 7] * length for length in (1, 40, 300)]
    for batch in (prompts, prompts[1:2]):
        print([each.logprobs for each in llm.generate(batch, SamplingParams(max_tokens=24, ignore_eos=True))])
"""


def test_far_more_threads_than_cores_neither_hang_nor_change_a_bit(tmp_path, costs):
    """The system preempts threads all the time, so the pool also takes some out of use along the way."""
    models = [tiny.write_model(tmp_path / "dense", **gguf_files.SIZES | {"intermediate_size": 4096})]
    models += [tiny.write_model(tmp_path / "hybrid", **tiny.KINDS["qwen3.5"])]
    command = [sys.executable, "-c", THREADED, costs, *models]
    one, *many = (
        subprocess.check_output(command, env=os.environ | {"DRAFTWOOD_THREADS": threads}, timeout=300)
        for threads in ("1", "16", "64")
    )
    assert many == [one, one]
    assert len(one.splitlines()) == 4


def test_decoding_takes_five_barriers_a_layer(tmp_path):
    script = """
import sys
from draftwood.core.batch import ForwardBatch
import internals
loaded = internals.load(sys.argv[1], dtype="float32")
sequence, runtime = loaded.cache.new_sequence(), loaded.target.backend._runtime
sequence.reserve(1)
before = runtime.barriers
loaded.target(ForwardBatch([sequence.slice([5], 1)]), loaded.cache)
print(runtime.barriers - before)
"""
    sizes = {"num_hidden_layers": 3, "hidden_size": 512, "head_dim": 128, "num_attention_heads": 4}
    model = tiny.write_model(tmp_path, **sizes, num_key_value_heads=2, intermediate_size=512)
    environment = os.environ | {"DRAFTWOOD_THREADS": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert int(subprocess.check_output([sys.executable, "-c", script, model], env=environment)) == 3 * 5 + 1


def test_the_normalizer_keeps_the_weight_of_many_unlikely_tokens(native):
    logits = np.full(150_001, -17, np.float32)
    logits[[0, 77]] = 0, -np.inf
    assert native.log_sum_exp(logits) == pytest.approx(np.logaddexp.reduce(logits.astype(float)), abs=1e-5)


def test_top_logprobs_match_pytorch(native):
    logits = torch.randn(3, 1001, generator=torch.Generator().manual_seed(0)) * 5
    tokens, logprobs, entropy = native.top_logprobs(logits.numpy(), 40, 999)
    expected = logits[:, :999].log_softmax(-1).topk(40)
    assert np.array_equal(tokens, expected.indices)
    np.testing.assert_allclose(logprobs, expected.values, atol=1e-5)
    np.testing.assert_allclose(entropy, torch.distributions.Categorical(logits=logits[:, :999]).entropy(), atol=1e-5)


@pytest.mark.parametrize("token", [-1, 3])
def test_a_lookup_checks_its_ids(native, token):
    with pytest.raises(ValueError, match="out of range"):
        native.lookup(native.matrix(from_torch(torch.ones(3, 4))), np.array([token]))


@pytest.mark.parametrize(
    "damage",
    [
        {"tokens": [1, tiny.VOCAB_SIZE]},
        {"tokens": [1, -1]},
        {"tokens": [1]},
        {"kv_indices": [0, 32]},
        {"prefix_lengths": [1, 33]},
        {"prefix_lengths": [0, 1]},
        {"pages": [10**7]},
        {"logits_indices": [2]},
        {"branches": [99]},
        {"branches": [0]},
        {"branch_offsets": [0, 2, 1]},
        {"row_offsets": [0, 3]},
        {"page_offsets": [0]},
    ],
    ids=str,
)
def test_a_bad_batch_is_refused(plain, damage):
    loaded, batch = internals.loaded(plain), ForwardBatch([SequenceSlice([0], 0, [1, 2], 1, [-1])])
    assert loaded.target(batch, loaded.cache).logits.shape == (1, tiny.VOCAB_SIZE)
    with pytest.raises(ValueError, match=r"range|differ|order|ascend"):
        loaded.target(SimpleNamespace(flat=lambda: replace(batch.flat(), **damage)), loaded.cache)


def test_bad_shapes_are_refused(native, plain):
    matrix = native.matrix(from_torch(torch.ones(4, 5)))
    with pytest.raises(ValueError, match="does not fit"):
        native.compile(lambda ops, x: ops.linear(x, [matrix]), [6])
    with pytest.raises(ValueError, match="wrong shape"):
        product(native, torch.ones(4, 5))(np.ones((2, 6), np.float32))
    with pytest.raises(ValueError, match="needs a batch"):
        native.compile(lambda ops, x: [ops.attend(x, 0, AttentionSpec(1.0))], [6])(np.ones((2, 6), np.float32))
    with pytest.raises(ValueError, match="number of operands"):
        native.compile(lambda ops, x: [ops.elementwise("add", x)], [6])
    with pytest.raises(ValueError, match="do not fit the heads"):
        native.compile(lambda ops, x: [ops.rope(x, RopeSpec((1.0, 0.5), 4))], [6])
    with pytest.raises(ValueError, match="slot out of range"):
        internals.loaded(plain).cache.copy([0], [2**30])


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/ours", {"jobs/cpu.max": "365000 100000", "jobs/ours/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}),
    ],
)
def test_a_container_quota_limits_threads(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("DRAFTWOOD_THREADS", raising=False)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(machine, "_physical_cores", lambda: 64)
    assert machine.usable_cores() == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's description of the cores")
@pytest.mark.parametrize(
    ("capacities", "expected"),
    [([None] * 6, 5), ([1024, 1024, 620, 620, 620, 620], 5), ([1024, 1024, 870, 280, 280, 280], 2)],
)
def test_threads_go_to_physical_cores_that_are_fast_enough(capacities, expected, tmp_path, monkeypatch):
    for cpu, capacity in enumerate(capacities):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text("0-1" if cpu < 2 else str(cpu))
        if capacity:
            (tmp_path / f"cpu{cpu}/cpu_capacity").write_text(f"{capacity}\n")
    monkeypatch.setattr(machine, "_CPUS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "none")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    assert machine.allowed_cores() == expected
