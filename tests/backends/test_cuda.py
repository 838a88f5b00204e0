"""The CUDA-graph back end. Each test runs on the CPU, and again on a GPU where there is one."""

import itertools
import json
from contextlib import nullcontext
from dataclasses import replace

import built_in
import internals
import numpy as np
import pytest
import tapes
import tiny
import torch
from paths import ROOT

from draftwood import LLM, DraftwoodError, DraftwoodWarning, Method, SamplingParams, Tree
from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.cuda.graphs import GraphCache
from draftwood.backends.cuda.layout import ancestry
from draftwood.core.buckets import row_bucket
from draftwood.costs.table import Costs, Curve
from draftwood.engine.engine import Engine
from draftwood.engine.profiler import measure_costs
from draftwood.methods import parse_method
from draftwood.methods.auto import search
from draftwood.weights.formats import INT4

PROMPTS = [[5, 6, 7, 8, 5, 6, 7, 9, 5, 6, 7], list(range(30, 75)), [200]]
GREEDY = SamplingParams(max_tokens=14, temperature=0, ignore_eos=True)
EXACT = ["chain:depth=3", "ddtree:budget=9,depth=3", "dominotree:budget=7,top_k=3,candidates=9,depth=4"]
EXACT += ["dominotree:budget=5,top_k=3,candidates=0,depth=3", "dartree:budget=10,width=4,depth=4"]
EXACT += ["dartree:budget=7,variant=fixed,depth=3", "eagle:total_token=12,depth=2,top_k=3"]
EXAMPLE = f"{ROOT}/examples/plan.py::Wedge:width=5"
EXACT += ["taps:budget=8,top_k=4,beam=5,pool=13", EXAMPLE]
PRICED = ["caddtree:max_budget=12,depth=3", "cast:depth=3,top_k=3,breadth_threshold=1,depth_threshold=1", "auto"]
METHODS = [*EXACT, *PRICED]
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2, "logit_bias": {7: 2.0}}
PENALIZED = replace(GREEDY, **PENALTIES, min_tokens=14, stop_token_ids=[7])
_STEP = Curve([1, 64], [0], [[0.002, 0.02]])
# Under this table, a graph's levels and rows are paid for in full.
FIXED = Costs(Curve([1, 8, 9, 16, 17, 64], [0], [[1, 1, 1.02, 1.02, 1.2, 1.3]]), _STEP, _STEP, {"fixed_shapes": True})
DRAFTERS = ["similar", "domino", "dflash", "dspark", "eagle3"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def load(device, monkeypatch, make, every_drafter, scorers):
    def load(drafter, method, backend="graphs", **options):
        monkeypatch.setenv("DRAFTWOOD_BACKEND", backend)
        if method.startswith("taps"):
            method += f",scorer={scorers[drafter]}"
        llm = make(every_drafter.get(drafter, drafter), method, **{"device": device, "dtype": "float32"} | options)
        if backend == "graphs" and device == "cpu":
            graphs(llm).record = tapes.record
        return llm

    return load


class DuplicateSiblings(Method):
    """Drafts repeats of the last token, on two identical branches."""

    def build(self, round):
        parents, depths = np.array([-1, 0, 0, 1, 2]), np.array([0, 1, 1, 2, 2])
        return [
            Tree(np.full(5, each.tokens[-1]), parents, depths, -1.0 * depths, -1.0 * depths) for each in round.requests
        ]


def graphs(llm):
    return internals.loaded(llm).target.backend.graphs


def tokens(outputs):
    return [output.token_ids for output in outputs]


def grow(llm, method, requests, steps=None, costs=None):
    """On a new engine: the trees of that many steps or of all, and the first two rounds' reads from the device."""
    engine = internals.loaded(llm).engine(parse_method(method))
    engine.costs = costs or engine.costs
    for prompt, params in requests:
        engine.add(internals.inputs(llm).generation(prompt, params).request)
    trees, reads = [], []
    for number in itertools.count():
        if number == steps or not engine.busy:
            break
        counting = number in (1, 2)  # step 0 only prefills, and counting is slow
        with tapes.HostReads() if counting else nullcontext() as counter:
            trees += engine.step().checked().trees
        if counting:
            reads.append(counter.count)
    engine.scheduler.preempt_all()
    return trees, reads


def assert_same_trees(found, expected, field, tolerance, method):
    """The same paths, with the same `field` of each draft token. Trees that are only a root would prove nothing."""
    assert sum(len(tree) > 1 for tree in expected) >= 4, method
    assert max(tree.depths.max() for tree in expected) >= 2, method
    for pair in zip(found, expected, strict=True):
        ours, theirs = (dict(zip(map(tuple, tree.paths()), field(tree), strict=True)) for tree in pair)
        assert ours == pytest.approx(theirs, abs=tolerance), method


@pytest.mark.filterwarnings("error:Capturing:draftwood.DraftwoodWarning")
@pytest.mark.parametrize(
    ("method", "drafter", "params"),
    [
        *zip(METHODS * 2, itertools.cycle(DRAFTERS), [GREEDY] * len(METHODS) + [PENALIZED] * len(METHODS)),
        ("ddtree", "lookup", PENALIZED),
        ("plain", "lookup", PENALIZED),
    ],
    ids=lambda value: value if isinstance(value, str) else "greedy" if value is GREEDY else "penalized",
)
def test_replayed_graphs_give_the_eager_tokens_with_one_host_read_a_round(method, drafter, params, load, plain):
    llm = load(drafter, method)
    generations = [internals.inputs(llm).generation(prompt, params) for prompt in PROMPTS]
    engine = internals.engine(llm)
    engine.costs = FIXED if params is PENALIZED else engine.costs
    for generation in generations:  # each joins a batch that is already decoding
        engine.add(generation.request)
        engine.step()
    assert engine.busy
    while engine.busy:
        with tapes.HostReads() as reads:
            engine.step(overlap=params is PENALIZED).checked()
        assert reads.count == 1
    assert [each.request.output for each in generations] == tokens(plain.generate(PROMPTS, params))
    assert graphs(llm).captured >= 2
    assert engine.cache.pool.used == 0


@pytest.mark.parametrize(
    ("drafter", "methods"),
    [
        *(pytest.param(each, EXACT, id=each) for each in DRAFTERS),
        ("dflash2", EXACT[2:5]),
        ("dspine", EXACT[2:5]),
        ("speculators dspark", EXACT[1:4]),
    ],
)
def test_the_device_builds_the_hosts_trees_with_one_host_read_a_round(drafter, methods, load, scorers):
    """The methods include the plug-in of examples/plan.py. A round that grew on the host would take more reads."""
    ours, theirs = load(drafter, "chain"), load(drafter, "chain", backend="pytorch")
    params = [replace(GREEDY, max_tokens=length) for length in (9, 9, 4)]  # the last may not go as deep
    requests = list(zip(PROMPTS, params, strict=True))
    for method in methods:
        method += f",scorer={scorers[drafter]}" * method.startswith("taps")
        found, reads = grow(ours, method, requests, steps=3)
        expected, _ = grow(theirs, method, requests, steps=3)
        assert reads == [1, 1], method
        assert_same_trees(found, expected, lambda tree: tree.logprobs, 2e-3, method)


@pytest.mark.parametrize("costs_name", ["given", "fixed"])
@pytest.mark.parametrize(("drafter", "temperature"), [("similar", 0), ("similar", 0.8), ("domino", 1), ("eagle3", 0)])
def test_the_device_builds_the_hosts_trees_under_a_cost_table(drafter, temperature, costs_name, load, monkeypatch):
    """Over whole answers, so that what each method learns is compared too. The prompts repeat, for n-gram drafts."""
    if (drafter, temperature) != ("similar", 0):  # one case of all 16 levels is enough, since a graph runs each in full
        monkeypatch.setattr(search, "_MAX_DEPTH", 6)
    ours, theirs = load(drafter, "chain"), load(drafter, "chain", backend="pytorch")
    graphs(ours).record = None
    params = replace(GREEDY, max_tokens=20, temperature=temperature, top_p=0.9, seed=1)
    costs = FIXED if costs_name == "fixed" else None
    for method, prompts in [*itertools.product(PRICED, [PROMPTS]), ("auto", [PROMPTS[0] * 2])]:
        requests = [(prompt, params) for prompt in prompts]
        found, reads = grow(ours, method, requests, costs=costs)
        expected, _ = grow(theirs, method, requests, costs=costs)
        assert reads == [1, 1], method
        assert_same_trees(found, expected, lambda tree: tree.scores[1:], 5e-3, method)


@pytest.mark.parametrize(
    ("drafter", "method"),
    [("similar", "auto"), ("domino", PRICED[1]), ("dflash2", EXACT[4]), ("dflash", EXACT[7]), ("eagle3", PRICED[0])],
)
@pytest.mark.parametrize("device", ["cpu"])  # a Triton kernel cannot be launched on fake tensors
def test_every_region_traces_without_data(drafter, method, load, monkeypatch):
    monkeypatch.setattr(search, "_MAX_DEPTH", 4)  # fake tensors are slow, and further levels run the same code
    llm, run, traced = load(drafter, method), GraphCache.run, set()
    graphs(llm).record = None

    def tracing(self, key, region, inputs, *rest):
        outputs = run(self, key, region, inputs, *rest)  # as before a capture, this uploads the constants
        if (name := (region.__qualname__ if hasattr(region, "__qualname__") else key[1], key[1:2])) not in traced:
            traced.add(name)
            padded = [tensor.new_zeros(rows, *tensor.shape[1:], device=self.device) for tensor, rows in inputs]
            tapes.trace_without_data(region, padded)
        return outputs

    monkeypatch.setattr(GraphCache, "run", tracing)
    llm.generate(PROMPTS, replace(PENALIZED, max_tokens=4, min_tokens=3, temperature=1, top_p=0.9, logprobs=2))
    assert len(traced) >= 4  # the target, the drafter, the beam and the sampler


@pytest.mark.parametrize("read", [lambda x: x[x > 0], lambda x: x + int(x.sum()), lambda x: x + torch.tensor([1.0])])
def test_the_trace_would_notice_a_host_read(read):
    with pytest.raises((RuntimeError, AssertionError)):
        tapes.trace_without_data(read, [torch.ones(3)])


def test_the_device_samples_the_hosts_tokens(load, plain):
    settings = [
        {"temperature": 1.0},
        {"temperature": 0.7, "top_k": 5, "logprobs": 3},
        {"temperature": 1.3, "top_p": 0.8, "seed": 2**63 + 5},
        {"temperature": 0.9, "min_p": 0.1, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.3},
        {"temperature": 0, "repetition_penalty": 1.5, "logprobs": 1},
        {"temperature": 1.0, "frequency_penalty": 0.5, "logit_bias": dict.fromkeys(range(20, 40), 3.0)},
        {"temperature": 0, "presence_penalty": -1.5, "frequency_penalty": 0.4},
        {"temperature": 0, "repetition_penalty": 0.5, "frequency_penalty": 1.2, "repeat_last_n": 2},
        {"temperature": 0, "presence_penalty": -2, "frequency_penalty": 1.1, "repeat_last_n": 9},
        {"temperature": 1.0, "min_tokens": 6, "stop_token_ids": list(range(100)), "ignore_eos": False},
    ]
    params = [replace(GREEDY, **{"seed": 3} | each) for each in settings]
    llm, expected = load("similar", EXACT[1]), plain.generate([PROMPTS[0]] * len(params), params)
    alone = [llm.generate([PROMPTS[0]], each)[0] for each in params]
    assert sum(each.stats.accepted for each in alone[:5]) > 10
    for outputs in (alone, llm.generate([PROMPTS[0]] * len(params), params)):
        for output, reference in zip(outputs, expected, strict=True):
            assert output.token_ids == reference.token_ids
            for ours, theirs in zip(output.logprobs, reference.logprobs, strict=True):
                assert list(ours) == list(theirs)
                assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("has_time", [True, False])
@pytest.mark.parametrize(("drafter", "method"), [("similar", EXACT[1]), ("domino", "auto"), ("lookup", "plain")])
def test_a_grammar_applies_on_the_device(drafter, method, has_time, load, plain, monkeypatch):
    """Without time to look ahead, the draft nodes are sampled with no mask, and so none may be accepted."""
    monkeypatch.setattr("draftwood.text.grammars.grammar._BURST_SECONDS", 1e9)
    fields = {"first_field": {"enum": ["alpha", "beta"]}, "second_field": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    bound = [{"json": schema}, {"regex": "[a-z]{30}"}, None]
    params = [SamplingParams(structured_outputs=each, temperature=1, top_k=9, seed=2, max_tokens=60) for each in bound]
    llm, expected = load(drafter, method), plain.generate(PROMPTS, params)
    graphs(llm).record = None
    monkeypatch.setattr(internals.loaded(llm).target.backend, "sample_on_host", None)
    if not has_time:
        monkeypatch.setattr("draftwood.text.grammars.lookahead.MatcherLookahead.mask", lambda *_: None)
    outputs = llm.generate(PROMPTS, params)
    assert tokens(outputs) == tokens(expected)
    assert json.loads(outputs[0].text).keys() == fields.keys()
    assert (outputs[0].stats.accepted > 0) == (has_time and drafter != "lookup")


def test_the_next_round_starts_before_the_text_is_checked_for_a_stop_string(load, plain, monkeypatch):
    params = replace(GREEDY, max_tokens=40, logit_bias=dict.fromkeys(range(64, 90), 100), temperature=2, seed=1)
    text, llm, events = plain.generate(PROMPTS[0], params)[0].text, load("domino", "auto"), []
    params, graphs(llm).record = replace(params, prediction=text), None  # so that rounds run past the stop string
    internals.engine(llm).reuse_prefixes(4)
    for owner, name in ((Engine, "_launch"), (Engine, "_finish"), (Engine, "_check_stops")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, name=name, call=original: events.append(name) or call(*a))
    for start in (0, 3, 17, 37):
        both = [replace(params, stop=[text[start : start + 3]], logprobs=1), params]
        events.clear()
        outputs = llm.generate([PROMPTS[0]] * 2, both)
        assert events[:5] == ["_launch", "_finish", "_launch", "_check_stops", "_finish"]
        for ours, theirs in zip(outputs, plain.generate([PROMPTS[0]] * 2, both), strict=True):
            assert (ours.text, ours.token_ids, ours.finish_reason) == (
                theirs.text,
                theirs.token_ids,
                theirs.finish_reason,
            )
            assert len(ours.logprobs) == ours.stats.tokens == len(ours.token_ids)
            assert ours.stats.accepted + ours.stats.rounds + 1 == ours.stats.tokens
    assert outputs[1].stats.accepted > 5


@pytest.mark.parametrize("leaves_at", [0, 1, 3])
def test_a_request_can_leave_while_its_round_runs(leaves_at, load, plain):
    llm = load("eagle3", EXACT[6])
    graphs(llm).record = None
    engine, requests = (
        internals.engine(llm),
        [internals.inputs(llm).generation(each, GREEDY).request for each in PROMPTS],
    )
    for number in itertools.count():
        for request in requests[2 * number : 2 * number + 2]:  # the last one's prefill shares a round
            engine.add(request)
        engine.step(overlap=True).checked()
        if number == leaves_at:
            engine.cancel(requests[0])
            engine.scheduler.remove(requests[2])  # as when it is paused
            if number:
                engine.step(overlap=True)
                engine.add(requests[2])
        if not engine.busy:
            break
    assert [each.output for each in requests[1:]] == tokens(plain.generate(PROMPTS[1:], GREEDY))
    assert len(requests[0].output) < GREEDY.max_tokens
    assert engine.cache.pool.used == 0


def test_a_failure_to_start_the_next_round_loses_no_token_of_this_one(load, monkeypatch):
    llm = load("similar", "chain")
    engine = internals.engine(llm)
    short, long = (internals.inputs(llm).generation([5], replace(GREEDY, max_tokens=n)).request for n in (1, 9))
    monkeypatch.setattr(engine.drafter, "catch_up", lambda *_: 1 / 0)
    engine.add(short), engine.add(long)
    assert short in engine.step(overlap=True).scheduled.requests
    assert short.finish_reason == "length"
    with pytest.raises(ZeroDivisionError):
        engine.step(overlap=True)
    assert engine.interrupted == [long]


def started(llm, prompts):
    requests = [internals.inputs(llm).generation(each, GREEDY).request for each in prompts]
    for request in requests:
        internals.engine(llm).add(request)
    return internals.engine(llm), requests


def test_no_request_gets_the_error_of_one_that_has_left(load, plain, monkeypatch):
    engine, (faulty, healthy) = started(load("similar", "chain"), PROMPTS[:2])
    with monkeypatch.context() as patch:
        patch.setattr(engine.drafter, "catch_up", lambda *_: 1 / 0)
        engine.step(overlap=True)
    engine.cancel(faulty)
    while engine.busy:
        engine.step(overlap=True).checked()
    assert [healthy.output] == tokens(plain.generate(PROMPTS[1:2], GREEDY))


def test_a_paused_request_is_not_failed_with_the_round_that_it_left(load, monkeypatch):
    engine, (paused, running) = started(load("similar", "chain"), PROMPTS[:2])
    engine.step(overlap=True)
    engine.scheduler.remove(paused)
    monkeypatch.setattr("draftwood.backends.cuda.verify.DeviceSamplerOutput.wait", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.step(overlap=True)
    assert engine.interrupted == [running]


def test_a_detokenizer_that_raises_fails_only_its_own_request(load, plain):
    engine, (faulty, healthy) = started(load("similar", "chain"), PROMPTS[:2])
    faulty._on_token = lambda _: 1 / 0
    while engine.busy:
        engine.step(overlap=True)
    assert isinstance(faulty.error, ZeroDivisionError)
    assert [healthy.output] == tokens(plain.generate(PROMPTS[1:2], GREEDY))
    assert engine.cache.pool.used == 0


def test_a_plug_in_reviews_every_round_that_it_built(load):
    calls = []

    class Reviewing(DuplicateSiblings):
        def build(self, round):
            calls.append("build")
            return super().build(round)

        def review(self, emitted):
            calls.append("review")

    engine, (leaving, _) = started(load("lookup", "plain"), PROMPTS[:2])
    engine.method = Reviewing()
    engine.step(overlap=True)
    engine.cancel(leaving)
    engine.step(overlap=True)
    assert calls == ["build", "review"]


@pytest.mark.parametrize("fixed", [True, False])
def test_a_first_round_does_not_verify_the_largest_trees_that_the_settings_allow(fixed, load):
    engine, _ = started(load("dflash", "caddtree"), [[each] for each in range(5, 13)])
    engine.costs = Costs(Curve([1, 64, 128], [0], [[1, 1.01, 2]]), _STEP, _STEP, {"fixed_shapes": fixed})
    engine.step()
    assert 8 < engine._launch(False).verification.rows <= 128


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
        ("smollm3", tiny.SMOLLM3),
        ("gemma4", {}),
    ],
)
def test_other_families_and_reused_prefixes(family, settings, load, tmp_path):
    model = tiny.write_model(tmp_path, **tiny.KINDS.get(family, {"family": family}), **settings)
    expected = tokens(load("lookup", "plain", "pytorch", model=model).generate(PROMPTS, GREEDY))
    llm = load("similar", EXACT[1], model=model)
    internals.engine(llm).reuse_prefixes(3)
    first, second = (llm.generate(PROMPTS, GREEDY) for _ in range(2))
    assert tokens(first) == tokens(second) == expected
    assert second[1].stats.reused_tokens > 32
    assert graphs(llm).captured


@pytest.mark.filterwarnings("error:Capturing:draftwood.DraftwoodWarning")
@pytest.mark.parametrize(("kind", "settings"), [("gemma4", {}), ("gemma4 moe", {"enable_moe_block": False})])
def test_dense_gemma_4_runs_in_graphs_with_its_assistant(kind, settings, load, tmp_path):
    """The first has shared KV layers and a clustered LM head in its assistant. The second uses its keys as values."""
    model = tiny.write_model(tmp_path / "model", **tiny.KINDS[kind] | settings)
    assistant = built_in.write_assistant(tmp_path / "assistant", kind, ordered=kind == "gemma4")
    method = "eagle:total_token=8,depth=2,top_k=2"
    ours, theirs = load(assistant, method, model=model), load(assistant, method, "auto", model=model, device="cpu")
    params = replace(GREEDY, max_tokens=8, temperature=1, seed=0)  # a greedy random Gemma repeats its last token
    expected = load("lookup", "plain", "auto", model=model, device="cpu").generate(PROMPTS, params)
    assert tokens(ours.generate(PROMPTS, params)) == tokens(expected)
    assert graphs(ours).captured >= 2  # the model's pass and the sampler
    requests = [(prompt, params) for prompt in PROMPTS]
    (found, _), (expected, _) = (grow(llm, method, requests, steps=3) for llm in (ours, theirs))
    assert_same_trees(found, expected, lambda tree: tree.logprobs, 2e-3, method)


def test_ragged_batches_and_siblings_with_the_same_token(make, plain, monkeypatch, device):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "graphs")
    prompts = [list(range(200)), *([token] for token in range(9))]
    llm = make("lookup", DuplicateSiblings(), device=device, dtype="float32")
    assert tokens(llm.generate(prompts, GREEDY)) == tokens(plain.generate(prompts, GREEDY))


def test_a_failed_capture_warns_once_and_runs_eagerly(load, plain):
    def refuse():
        raise RuntimeError("operation not permitted when stream is capturing")

    llm = load("domino", "dartree")
    graphs(llm).record = refuse
    with pytest.warns(DraftwoodWarning, match="not permitted.*eagerly") as caught:
        assert tokens(llm.generate(PROMPTS, GREEDY)) == tokens(plain.generate(PROMPTS, GREEDY))
    assert sum("eagerly" in str(each.message) for each in caught) == 1


def test_logits_that_are_not_finite_fail_their_request(load):
    llm = load("lookup", "plain")
    internals.loaded(llm).target.head.weight[7] = torch.nan
    with pytest.raises(DraftwoodError, match="not finite"):
        llm.generate(PROMPTS, GREEDY)


def test_bfloat16_stays_within_rounding_of_float32(load, plain):
    [ours] = load("domino", "dartree", dtype="bfloat16").generate(PROMPTS[1], replace(GREEDY, logprobs=1))
    for place, token in enumerate(ours.token_ids):
        [exact] = plain.generate(PROMPTS[1] + ours.token_ids[:place], replace(GREEDY, max_tokens=1, logprobs=20))
        assert max(exact.logprobs[0].values()) - exact.logprobs[0][token] < 0.25


def test_costs_are_a_staircase_of_buckets_and_leave_no_graphs_behind(load, monkeypatch):
    internals.profile_briefly(monkeypatch)
    llm = load("domino", "chain")
    graphs(llm).record = None
    target = internals.loaded(llm).target
    costs = measure_costs(target, internals.loaded(llm).drafter, 512, lambda _: None)
    curve, rows = costs.verify, np.arange(1, 17)
    assert costs.fixed_shapes
    assert curve(rows) == pytest.approx(curve([row_bucket(count) for count in rows]))
    llm.generate([1], replace(GREEDY, max_tokens=1))
    owners = {key[0] for key in graphs(llm)._entries if type(key[0]) is object}
    assert owners == {internals.loaded(llm).cache.key, internals.loaded(llm).drafter.cache.key}


def test_the_drafter_self_keeps_its_two_caches_apart_in_graphs(load, plain, monkeypatch):
    """In a request it writes to the target's cache, and in `draft` to its own. Its packed weights run on PyTorch."""
    start = CudaGraphBackend.__init__

    def packing(backend, *arguments):
        start(backend, *arguments)
        backend._packs, backend.quantized_formats = True, (INT4,)

    monkeypatch.setattr(CudaGraphBackend, "__init__", packing)
    llm = load("self", "chain:depth=3", prefixes=4)
    before = llm.draft(PROMPTS[0]).paths()
    expected = tokens(plain.generate(PROMPTS[1], GREEDY))
    [output] = llm.generate(PROMPTS[1], GREEDY)
    assert [output.token_ids] == expected and output.stats.accepted > 0
    assert llm.draft(PROMPTS[0]).paths() == before
    assert tokens(llm.generate(PROMPTS[1], GREEDY)) == expected


def test_ancestry_gives_the_depths_on_each_nodes_path():
    random = np.random.default_rng(0)
    for size in (1, 2, 7, 33):
        parents = np.array([[random.integers(-1, node) for node in range(size)], np.arange(-1, size - 1)])
        for sequence, row in enumerate(parents):
            sequences = torch.full((size + 1,), sequence)
            depths, ancestors = ancestry(torch.tensor(parents), sequences, torch.arange(size + 1))
            assert not depths[size].any()
            for node in range(size):
                path = [node]
                while row[path[0]] >= 0:
                    path.insert(0, row[path[0]])
                assert depths[node].tolist() == [path.index(c) + 1 if c in path else 0 for c in range(size)]
                assert ancestors[node, : len(path)].tolist() == path[::-1]


@needs_gpu
def test_a_gpu_gets_graphs_triton_and_bfloat16_by_default(target):
    llm = LLM(target, method="plain")
    llm.generate(PROMPTS, GREEDY)
    assert internals.loaded(llm).target.backend.describe().endswith("bfloat16, graphs, Triton")
    assert graphs(llm).captured
