"""Every native family on the Triton kernels, in graphs. With no GPU, they run in Triton's interpreter."""

import random

import built_in
import internals
import interpreter
import numpy as np
import pytest
import tapes
import tiny
import torch
from fake_drafters import Oracle, RandomTrees

from draftwood import LLM, DraftwoodWarning, SamplingParams
from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.cuda.graphs import GraphCache, eagerly
from draftwood.backends.cuda.kernel_check import PassCheck
from draftwood.backends.torch.packed import PackedLinear

pytestmark = interpreter.no_fallback
CHECK_KERNELS = CudaGraphBackend.check_kernels
TEXT = random.Random(0).choices(range(60), k=80)
PARENTS = [-1, 0, 0, 2, 1, 3, 4, 3]  # the walk must go back twice
PATHS = [[0, 2, 3, 5], [0, 2, 3, 7], [0, 1, 4, 6]]
# The interpreter takes its time for each program, so these have few layers and heads.
_FEW = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 40}
_FEW |= {"vocab_size": 60, "eos_token_id": 0}
_DELTA = {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
_DELTA |= {"linear_value_head_dim": 10}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
_CHANGES = {
    "qwen3.5": _DELTA,
    "qwen3.5 moe": _DELTA | {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen3 moe": {"num_hidden_layers": 1},
    "lfm2": {},
    "gemma4 moe": _GEMMA4 | {"num_experts": 3},
    "gpt-oss": {"num_local_experts": 3, "sliding_window": 3, "initializer_range": 0.2},
    "deepseek v3": {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_key_value_heads": 2}
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    "nemotron-h moe": {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "mamba_num_heads": 2}
    | {"n_routed_experts": 3, "num_experts_per_tok": 2},
    "qwen4": _DELTA
    | {"num_experts": 2, "num_experts_per_tok": 1, "hc_count": 2, "ple_layer_ids": [1], "indexer_budget": 4}
    | {"indexer_compress_ratio": 2},
    "granite 4": {"mamba_n_heads": 2, "mamba_expand": 1, "num_local_experts": 0},
}
# The other families only combine these operations in other ways. A GPU runs them too.
if torch.cuda.is_available():
    _CHANGES |= {name: {} for name in ("mixtral", "glm4 moe", "gemma3", "phi3")} | {"qwen3-next": _DELTA}
KINDS = {name: tiny.KINDS[name] | _FEW | changes for name, changes in _CHANGES.items()}
HYBRIDS = ["qwen3.5", "lfm2"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: tiny.write_model(tmp_path_factory.mktemp("model"), **kind) for name, kind in KINDS.items()}


@pytest.fixture(autouse=True)
def allow_float16(monkeypatch):
    """A tiny one does not overflow."""
    monkeypatch.setattr("draftwood.loading.source.ModelSource._require_range", lambda *_: None)


def graphs(model):
    return model.target.backend.graphs


def run(model, sequence, tokens, parents=(), beside=()):
    """The logits of each row."""
    assert sequence.reserve(sequence.length + max(len(tokens), len(parents)))
    output = internals.forward(model, *beside, sequence.slice(tokens, len(tokens), parents))
    return model.target.backend.to_host(output.logits)


def prefilled(model, tokens):
    logits = run(model, sequence := model.cache.new_sequence(), tokens)
    sequence.commit(range(len(tokens)))
    return sequence, logits


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_tree_a_prefill_and_plain_decoding_give_the_same_bits(models, kind, quantize, triton_device, monkeypatch):
    """After the tree, a side branch is accepted. A prefill of over 16 rows sorts them by expert."""
    model = internals.load(models[kind], device=triton_device, dtype="float16", quantize=quantize, kv_tokens=256)
    assert graphs(model).pass_ops.name == "Triton"
    assert isinstance(model.target.head, PackedLinear) == bool(quantize)
    prompt, tokens = TEXT[: 2 if quantize else 14], TEXT[-len(PARENTS) :]
    sequence, _ = prefilled(model, prompt)
    other = model.cache.new_sequence()
    other.reserve(2)
    in_tree = run(model, sequence, tokens, PARENTS, beside=[other.slice([7, 8])])
    sequence.commit(PATHS[0])
    after = run(model, sequence, [9], [-1])

    for path in PATHS:
        text = prompt + [tokens[node] for node in path] + [9]
        _, whole = prefilled(model, text)
        assert np.array_equal(whole[len(prompt) : -1], in_tree[path])
        assert np.array_equal(whole[-1:], after) == (path == PATHS[0])
    plain, _ = prefilled(model, text[:-3])
    for token, expected in zip(text[-3:], whole[-3:], strict=True):
        assert np.array_equal(run(model, plain, [token], [-1])[0], expected)
        plain.commit([0])

    monkeypatch.delenv("DRAFTWOOD_BACKEND")
    _, native = prefilled(internals.load(models[kind], quantize=quantize), text)
    assert np.median(np.abs(whole - native)) < (0.05 if quantize else 0.004) * native.std()  # it rounds inputs too


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_drafters_tree_that_is_grown_in_several_passes(models, kind, triton_device):
    """Its state leaves the last committed tokens unabsorbed."""
    model, tokens = internals.load(models[kind], device=triton_device, dtype="float16", kv_tokens=256), TEXT[:8]
    whole = run(model, prefilled(model, TEXT[:5])[0], tokens, PARENTS)
    sequence = model.cache.new_sequence()
    sequence.recurrent.revisable = 2
    run(model, sequence, TEXT[:5])
    sequence.commit(range(5))
    parts = [run(model, sequence, tokens[start:end], PARENTS[:end]) for start, end in ((0, 1), (1, 5), (5, 8))]
    assert np.array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize("kind", KINDS)
def test_preemption_and_saved_states_change_no_bit(models, kind, make, triton_device, monkeypatch):
    prompts = [TEXT[:29], TEXT[:22] + [1] * 7]
    params = SamplingParams(max_tokens=6, temperature=1, seed=0, ignore_eos=True, logprobs=2)
    options = {"model": models[kind], "device": triton_device, "dtype": "float16"}
    expected = make("lookup", "plain", **options).generate(prompts, params)
    texts = [prompt + output.token_ids for prompt, output in zip(prompts, expected, strict=True)]
    internals.limit_caches(monkeypatch, target=3)
    llm = make(Oracle(texts, lambda _, at: at % 3 // 2, vocab_size=60), "ddtree:budget=3,depth=2", **options)
    internals.engine(llm).reuse_prefixes(4)
    outputs = llm.generate(prompts, params)
    [again] = llm.generate(prompts[1], params)
    assert [*outputs, again] == [*expected, expected[1]]
    assert internals.engine(llm).scheduler.preemptions
    assert again.stats.reused_tokens > 0
    assert sum(each.stats.accepted for each in outputs) > 1


@pytest.fixture(scope="module")
def with_drafters(tmp_path_factory, models):
    """By family: a model, and the drafter that grows its trees in a graph."""
    pairs = {name: (folder, folder) for name, folder in models.items()}
    for name in ("qwen3.5", "qwen3.5 moe"):
        built_in.add_mtp_head(folder := tiny.write_model(tmp_path_factory.mktemp("model"), **KINDS[name]))
        pairs[f"{name}, MTP"] = folder, "mtp"
    gemma = tiny.write_model(
        tmp_path_factory.mktemp("model"), **tiny.KINDS["gemma4 moe"] | _GEMMA4 | {"num_hidden_layers": 2}
    )
    assistant = built_in.write_assistant(tmp_path_factory.mktemp("assistant"), "gemma4 moe", ordered=True)
    return pairs | {"gemma4 moe, assistant": (gemma, assistant)}


DRAFTED = [*KINDS, "qwen3.5, MTP", "qwen3.5 moe, MTP", "gemma4 moe, assistant"]


def started(make, model, drafter, device, prompts, method="eagle:total_token=4,depth=1,top_k=2"):
    llm = make(drafter, method, model, device=device, dtype="float16")
    params = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
    requests = [internals.inputs(llm).generation(each, params).request for each in prompts]
    for request in requests:
        internals.engine(llm).add(request)
    internals.engine(llm).step().checked()
    return llm, requests


@pytest.mark.parametrize("kind", ["qwen3.5", "qwen3.5, MTP", "gemma4 moe, assistant"])
def test_trees_grow_on_the_device_with_one_host_read_a_round(with_drafters, kind, make, triton_device, monkeypatch):
    model, drafter = with_drafters[kind]
    prompts = [[5, 6, 7], [8, 9], [3]]
    llm, requests = started(make, model, drafter, triton_device, prompts)
    trees = []
    while internals.engine(llm).busy:
        with tapes.HostReads() as reads:
            trees += internals.engine(llm).step().checked().trees
        assert reads.count == 1
    plain = make("lookup", "plain", model, device=triton_device, dtype="float16")
    params = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
    assert [each.output for each in requests] == [each.token_ids for each in plain.generate(prompts, params)]

    monkeypatch.delenv("DRAFTWOOD_BACKEND")
    native = make(drafter, "eagle:total_token=4,depth=1,top_k=2", model, dtype="float32")
    for tree, prompt, request in zip(trees, prompts, requests, strict=False):
        expected = native.draft(prompt + request.output[:1])
        assert tree.paths()[0] == expected.paths()[0]
        assert tree.scores == pytest.approx(expected.scores, abs=0.05)


@pytest.mark.parametrize("kind", DRAFTED)
def test_every_region_of_a_round_traces_without_data(with_drafters, kind, make, triton_device, monkeypatch):
    """A Triton kernel takes no fake tensors, so the trace leaves out the launches themselves."""
    llm, _ = started(make, *with_drafters[kind], triton_device, [[5, 6]])
    run, traced = GraphCache.run, {}

    def tracing(self, key, region, inputs, *rest):
        outputs = run(self, key, region, inputs, *rest)
        with interpreter.no_launches():
            padded = [each.new_zeros(rows, *each.shape[1:], device=self.device) for each, rows in inputs]
            traced[region.__qualname__.partition(".<locals>")[0]] = tapes.trace_without_data(region, padded)
        return outputs

    monkeypatch.setattr(GraphCache, "run", tracing)
    internals.engine(llm).step().checked()
    # Qwen4 leaves the graph for its n-gram table, and for sparse attention past this one's tiny dense range.
    assert traced["verify"] == traced["GraphExecutor._grow_in_graph"] == (3 if kind == "qwen4" else 1)


def test_an_eager_step_runs_between_two_graphs_in_every_replay():
    def region(x):
        doubled, ranked = 2 * x, torch.empty_like(x)
        eagerly(lambda: ranked.copy_(torch.tensor(sorted(doubled.tolist()), device=x.device)))
        traces.append(None)
        return [ranked + x]

    cache, traces = GraphCache(torch.device("cuda" if torch.cuda.is_available() else "cpu")), []
    cache.record = cache.record or tapes.record
    for seed in range(4):
        x = torch.rand(5, generator=torch.Generator().manual_seed(seed))
        assert torch.equal(cache.run(("key",), region, [(x, 5)])[0].cpu(), (2 * x).sort()[0] + x)
    assert (len(traces), cache.captured) == (2, 1)


@pytest.fixture
def checked(models, triton_device, monkeypatch, tmp_path):
    monkeypatch.setenv("DRAFTWOOD_CACHE", str(tmp_path))
    monkeypatch.setattr(CudaGraphBackend, "check_kernels", CHECK_KERNELS)
    if triton_device == "cpu":
        short = {"length": 7, "watched": 3, "tree_rows": (4,), "chunk_rows": (2,)}
        monkeypatch.setattr("draftwood.backends.cuda.backend.PassCheck", lambda *each: PassCheck(*each, **short))
    return lambda kind: LLM(models[kind], "lookup", RandomTrees(0), device=triton_device, dtype="float16")


@pytest.mark.parametrize("kind", KINDS if torch.cuda.is_available() else ["qwen3.5 moe"])
def test_the_check_at_load_passes(checked, kind):
    assert internals.loaded(checked(kind)).target.backend.kernels == "Triton"


def test_a_hybrid_whose_kernel_is_wrong_runs_on_pytorch(checked, models, monkeypatch, triton_device):
    kernels = pytest.importorskip("draftwood.backends.cuda.triton.recurrent")
    right = kernels.delta_rule
    monkeypatch.setattr(kernels, "delta_rule", lambda *arguments: 1.1 * right(*arguments))
    with pytest.warns(DraftwoodWarning, match="delta rule kernel .* differs from PyTorch"):
        llm = checked("qwen3.5 moe")
    assert internals.loaded(llm).target.backend.kernels == "eager"
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
    monkeypatch.delenv("DRAFTWOOD_BACKEND")
    expected = LLM(models["qwen3.5 moe"], method="plain", device="cpu").generate(TEXT[:5], params)
    assert llm.generate(TEXT[:5], params)[0].token_ids == expected[0].token_ids
