"""On the Triton kernels, a row's bits depend only on its own tokens. With no GPU, they run in Triton's interpreter."""

from functools import partial
from itertools import pairwise

import internals
import interpreter
import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from draftwood.backends.base import AttentionSpec
from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors, CudaCache, PaddedSizes
from draftwood.backends.cuda.ops import SdpaOps
from draftwood.backends.cuda.sampling import best_tokens
from draftwood.backends.torch.ops import BatchOps
from draftwood.cache.specs import KVSpec
from draftwood.core.batch import ForwardBatch, SequenceSlice

pytestmark = interpreter.no_fallback
# A hidden size over 256 gives the matmuls split-K. The second layer has a sliding window.
SIZES = {
    "hidden_size": 264,
    "intermediate_size": 60,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 24,
}
SIZES |= {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "vocab_size": 60, "eos_token_id": 0}
TEXT = np.random.default_rng(0).integers(60, size=140).tolist()
PARENTS = [-1, 0, 0, 2, 1, 3, 5, 3, 6]  # the deepest path's keys are not at their positions


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("qwen3"), "qwen3", initializer_range=0.08, **SIZES)


@pytest.fixture
def load(folder, triton_device, monkeypatch):
    """Passes of over 24 rows take the kernels' path for many rows, which otherwise needs hundreds."""
    monkeypatch.setattr("draftwood.backends.cuda.triton.matmul._MAX_SPLIT_ROWS", 24)
    monkeypatch.setattr("draftwood.backends.cuda.triton.attention._MAX_SPLIT_ROWS", 24)

    def load(dtype="bfloat16"):
        model = internals.load(folder, device=triton_device, dtype=dtype, kv_tokens=1024)
        assert model.target.backend.graphs.pass_ops.name == "Triton"
        for layer in model.cache.layers.values():
            layer[: model.cache.spare_slot] = torch.nan  # which must never be read
        return model

    return load


def logits(model, *slices):
    return internals.forward(model, *slices).logits.cpu()


def plain_logits(model, pages, start, tokens, parents):
    """Each node alone, as plain decoding reaches it. Depth first, so that its ancestors' keys are the ones in place."""
    rows = {}

    def visit(node, position):
        rows[node] = logits(model, SequenceSlice(pages, position, [tokens[node]], 1, [-1]))[0]
        for child in (child for child, parent in enumerate(parents) if parent == node):
            visit(child, position + 1)

    visit(0, start)
    return torch.stack([rows[node] for node in range(len(tokens))])


@pytest.mark.parametrize(("dtype", "start"), [("bfloat16", 125), ("float16", 29)])
def test_every_node_equals_plain_decoding_alone_and_in_a_batch(load, folder, dtype, start):
    """The trees cross position 32, where a page ends, and 128, where a block and a chunk do too."""
    model, pages, tokens = load(dtype), [9, 2, 7, 4, 0], TEXT[-len(PARENTS) :]
    logits(model, SequenceSlice(pages, 0, TEXT[:start]))
    tree = SequenceSlice(pages, start, tokens, len(tokens), PARENTS)
    alone = logits(model, tree)
    beside_trees = logits(model, SequenceSlice([11], 0, [5, 6, 7], 0, [-1, 0, 0]), tree)
    beside_a_prefill = logits(model, SequenceSlice([12], 0, TEXT[:19]), tree)
    plain = plain_logits(model, pages, start, tokens, PARENTS)
    for found in (alone, beside_trees, beside_a_prefill):
        assert torch.equal(found, plain)
    deepest = TEXT[:start] + [tokens[node] for node in (0, 2, 3, 5, 6, 8)]
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([deepest])).logits[0, -1]
    assert (plain[-1] - reference).std() < (0.03 if dtype == "bfloat16" else 0.005) * reference.std()


def test_any_prefill_split_gives_the_same_bits_in_any_pages(load):
    model, text = load(), TEXT[:70]
    whole = logits(model, SequenceSlice([0, 1, 2], 0, text, len(text)))
    ends = [0, 1, 18, 32, 63, 66, 69]
    parts = [logits(model, SequenceSlice([8, 5, 6], a, text[a:b], b - a)) for a, b in pairwise(ends)]
    decoded = logits(model, SequenceSlice([8, 5, 6], 69, text[69:], 1, [-1]))
    assert torch.equal(torch.cat([*parts, decoded]), whole)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the fault is planted in the interpreter")
def test_a_sum_whose_order_depends_on_the_row_count_is_seen(load, monkeypatch):
    def planted(builder, a, b, *rest):
        backwards = a.data.shape[0] >= 64 and b.data.shape[1] > 16  # in the matmul, if it has over 16 rows
        return interpreter.ordered_dot(builder, a, b, *rest, order=slice(None, None, -1 if backwards else 1))

    model = load("float16")
    tree = SequenceSlice([0], 0, TEXT[:3], 3, [-1, 0, 1])
    others = SequenceSlice([1], 0, TEXT[:14], 0, [-1] + [0] * 13)
    alone = logits(model, tree)
    assert torch.equal(logits(model, others, tree), alone)
    monkeypatch.setattr(interpreter.interpreter.InterpreterBuilder, "create_dot", planted)
    assert torch.equal(logits(model, tree), alone)
    assert not torch.equal(logits(model, others, tree), alone)


def attended(ops, backend, cache, seq, numbers, spec):
    """The attention of one slice, whose rows have these queries, keys and values."""
    sizes = PaddedSizes.of([seq], ops.min_pages)
    arrays = {name: torch.from_numpy(each).to(backend.device) for name, each in sizes.arrays([seq]).items()}
    metadata = AttentionMetadata.of(BatchTensors.of(arrays), sizes.longest, cache.spare_slot)
    padded = torch.nn.functional.pad(numbers, (0, 0, 0, sizes.rows - len(numbers))).to(backend.device, backend.dtype)
    kv = cache.specs[0]
    queries, keys, values = padded.tensor_split([-kv.numbers_per_token, -kv.heads * kv.dims[1]], 1)
    running = ops(metadata, cache, backend.graphs.card, sizes.trees_only)
    running.store(keys, values, 0)
    return running.attend(queries, 0, spec)[: len(numbers)].cpu()


@pytest.mark.parametrize(("start", "window"), [(2301, 0), (2045, 300), (4606, 2)])
def test_attention_far_into_a_context(triton_device, monkeypatch, start, window):
    """Where the chunks have grown, and across the end of one. In float32, which rounds no difference away."""
    ops = pytest.importorskip("draftwood.backends.cuda.triton.ops").TritonOps
    backend = CudaGraphBackend(torch.device(triton_device), torch.float32)
    random, pages = torch.Generator().manual_seed(0), list(range(150))[::-1]
    cache = CudaCache([KVSpec(1, 16)], len(pages), backend.device, backend.dtype)
    cache.layers[0].copy_(torch.randn(cache.layers[0].shape, generator=random))
    numbers = torch.randn(len(PARENTS), 4 * 16, generator=random)
    path, spec = [0, 2, 3, 5, 6, 8], AttentionSpec(0.25, window)
    run = partial(attended, backend=backend, cache=cache, spec=spec)
    tree = SequenceSlice(pages, start, [0] * len(PARENTS), 0, PARENTS)
    text = SequenceSlice(pages, start, [0] * len(path))
    expected = run(ops, seq=tree, numbers=numbers)
    torch.testing.assert_close(expected, run(SdpaOps, seq=tree, numbers=numbers), atol=1e-5, rtol=0)
    assert torch.equal(run(ops, seq=text, numbers=numbers[path]), expected[path])
    last = SequenceSlice(pages, start + len(path) - 1, [0], 0, [-1])
    assert torch.equal(run(ops, seq=last, numbers=numbers[-1:]), expected[-1:])
    monkeypatch.setattr("draftwood.backends.cuda.triton.attention._MAX_SPLIT_ROWS", 0)
    assert torch.equal(run(ops, seq=text, numbers=numbers[path]), expected[path])
    assert torch.equal(run(ops, seq=tree, numbers=numbers), expected)


@pytest.mark.parametrize("spec", [AttentionSpec(0.3), AttentionSpec(0.3, 3), AttentionSpec(0.3, 0, True)], ids=str)
def test_a_drafters_block_and_levels(triton_device, spec):
    """Odd sizes, more heads than one program takes, a bidirectional block, and a tree that two passes write."""
    ops = pytest.importorskip("draftwood.backends.cuda.triton.ops").TritonOps
    backend = CudaGraphBackend(torch.device(triton_device), torch.float32)
    passes = [SequenceSlice([1], 0, [0] * 3), SequenceSlice([1], 3, [0] * 5, causal=False)]
    passes += [SequenceSlice([1], 3, [0] * 3, 0, [-1, -1]), SequenceSlice([1], 6, [0] * 2, 0, [-1, -1, 1, 0])]
    results = []
    for kind in (ops, SdpaOps):
        cache, random = CudaCache([KVSpec(1, 10)], 2, backend.device, backend.dtype), torch.Generator().manual_seed(0)
        numbers = [torch.randn(len(each.tokens), 12 * 10, generator=random) for each in passes]
        results.append([attended(kind, backend, cache, *each, spec) for each in zip(passes, numbers, strict=True)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["sinks", "soft cap", "narrow values"])
def test_other_kinds_of_attention(triton_device, monkeypatch, kind):
    """Across the end of a chunk, against PyTorch with and without graphs."""
    ops = pytest.importorskip("draftwood.backends.cuda.triton.ops").TritonOps
    backend = CudaGraphBackend(torch.device(triton_device), torch.float32)
    random, pages = torch.Generator().manual_seed(0), [4, 2, 0, 1, 3]
    kv = KVSpec(2, 24, value_dim=10 if kind == "narrow values" else None)
    sinks = torch.tensor([3.0, -1.0, 5.0, 0.0], device=backend.device) if kind == "sinks" else None
    spec = AttentionSpec(0.25, softcap=1.5 * (kind == "soft cap"), sinks=sinks, output_width=4 * kv.dims[1])
    cache = CudaCache([kv], len(pages), backend.device, backend.dtype)
    cache.layers[0].copy_(torch.randn(cache.layers[0].shape, generator=random))
    numbers = torch.randn(len(PARENTS), 4 * 24 + kv.numbers_per_token, generator=random)
    path, run = [0, 2, 3, 5, 6, 8], partial(attended, backend=backend, cache=cache, spec=spec)
    tree, text = SequenceSlice(pages, 125, [0] * len(PARENTS), 0, PARENTS), SequenceSlice(pages, 125, [0] * len(path))
    found = run(ops, seq=tree, numbers=numbers)
    torch.testing.assert_close(found, run(SdpaOps, seq=tree, numbers=numbers), atol=1e-5, rtol=0)
    eager = BatchOps(ForwardBatch([tree]), cache).attend(numbers[:, : 4 * 24].to(backend.device), 0, spec)
    torch.testing.assert_close(found, eager.cpu(), atol=1e-5, rtol=0)
    monkeypatch.setattr("draftwood.backends.cuda.triton.attention._MAX_SPLIT_ROWS", 0)
    assert torch.equal(run(ops, seq=text, numbers=numbers[path]), found[path])


def test_the_log_softmax_of_a_row_is_the_same_in_any_batch(triton_device):
    graphs = CudaGraphBackend(torch.device(triton_device), torch.bfloat16).graphs
    rows = (8 * torch.randn(3, 9001, generator=torch.Generator().manual_seed(0))).bfloat16().to(triton_device)
    rows[1, :5000] = -torch.inf
    ranked = partial(graphs.pass_ops.ranked, graphs.card)
    found, _ = ranked(rows, 1)
    torch.testing.assert_close(found, rows.double().logsumexp(1, keepdim=True).float())
    assert torch.equal(ranked(rows[2:].clone(), 5)[0], found[2:])
    for damage in (torch.nan, torch.inf):
        rows[0, 77] = damage
        assert ranked(rows[:2], 1)[0].isfinite().flatten().tolist() == [False, True]


def test_the_lower_id_wins_a_tie_however_many_are_ranked(triton_device):
    graphs = CudaGraphBackend(torch.device(triton_device), torch.bfloat16).graphs
    scores = torch.randint(-300, 3, (4, 4100), generator=torch.Generator().manual_seed(0)).float()
    scores[0] = -scores[0].abs()  # with -0
    scores[0, ::700], scores[1, :4097], scores[2, 4095:] = 0, -torch.inf, 2
    expected = scores.argsort(dim=1, descending=True, stable=True)
    for count in (1, 20, 4100):
        assert torch.equal(best_tokens(scores, count), expected[:, :count])
        _, found = graphs.pass_ops.ranked(graphs.card, scores.to(triton_device), count)
        assert torch.equal(found.cpu(), expected[:, :count])
