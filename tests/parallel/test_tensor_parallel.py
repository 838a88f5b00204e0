"""Several gloo ranks against one. Starting a process takes seconds, so most tests run their workers on threads."""

import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace

import built_in
import gguf_files
import internals
import numpy as np
import psutil
import pytest
import tiny
from adapters import SETTINGS, TOKENS, write_adapter
from command import call
from fake_drafters import Oracle, RandomTrees
from family_variants import MODELS
from paths import DATA
from serving import eventually, serve

import draftwood.parallel.worker
from draftwood import LLM, DraftwoodError, SamplingParams
from draftwood.core.batch import SequenceSlice
from draftwood.loading.cost_cache import cost_path
from draftwood.loading.source import ModelSource
from draftwood.parallel.launch import Channel, Peer
from draftwood.parallel.rank import Rank

pytestmark = pytest.mark.filterwarnings("ignore:The context is limited", "ignore::UserWarning:peft")
# Four ranks divide these, and share the KV heads. They do not divide the vocabulary.
SIZES = {"num_attention_heads": 12, "num_key_value_heads": 2, "intermediate_size": 96}
EXPERTS = {"moe_intermediate_size": 44}
DELTA_NET = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
FAMILIES = {
    "llama with biases, tied": {"num_key_value_heads": 4, "head_dim": 10},
    "mistral": {},
    "ministral3": {},
    "qwen2": {"head_dim": 10},
    "qwen3, sharded": {"num_key_value_heads": 1},
    "smollm3": {"head_dim": 10},
    "qwen3 moe, some dense layers": EXPERTS | {"head_dim": 10},
    "qwen3.5": DELTA_NET,
    "qwen3.5 moe": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 36},
    "lfm2 with biases": {"head_dim": 10, "block_multiple_of": 8},
    "gemma3": {},
    "gemma4": {},
    "gemma4 moe": EXPERTS,
    "gemma4 unified": {},
    "phi3": {"head_dim": 10},
    "gpt-oss": {},
    "mixtral": {"head_dim": 10},
    "qwen3-next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 36},
    "glm4 moe": {"moe_intermediate_size": 36},
    "glm4 moe lite": {"moe_intermediate_size": 36, "num_key_value_heads": 12, "q_lora_rank": None},
    "deepseek v3": {"moe_intermediate_size": 36, "num_key_value_heads": 12},
    "nemotron-h moe": {"moe_intermediate_size": 36, "moe_shared_expert_intermediate_size": 36}
    | {"mamba_num_heads": 12, "n_groups": 4},
    "granite 4": {"head_dim": 10, "mamba_n_heads": 12, "mamba_n_groups": 4, "shared_intermediate_size": 36},
}
CONVERTED = DATA / "converted"
PROMPTS = [[*range(10, 50), *range(first, first + count)] for first, count in ((60, 3), (90, 14), (130, 21))]
GREEDY = SamplingParams(max_tokens=36, ignore_eos=True)
PARAMS = [GREEDY, replace(GREEDY, temperature=0.8, seed=1), GREEDY]
SHORT = SamplingParams(max_tokens=4, ignore_eos=True)


def write_family(folder, name):
    return tiny.write_model(folder, **MODELS[name] | SIZES | FAMILIES[name])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("divisible"), **SIZES, head_dim=10)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    built_in.add_mtp_head(folder := write_family(tmp_path_factory.mktemp("hybrid"), "qwen3.5"))
    return folder


class WorkerThread(threading.Thread):
    """In the place of a process."""

    returncode = 1

    def kill(self):
        pass

    def wait(self, timeout=None):
        return self.returncode


@pytest.fixture
def threads(monkeypatch):
    def spawn(main, rank, size):
        ours, theirs = socket.socketpair()
        worker = WorkerThread(target=main, args=[theirs.detach(), rank, size], name=f"rank {rank}", daemon=True)
        worker.start()
        return Peer(rank, Channel(ours), worker)

    monkeypatch.setattr("draftwood.loading.tensor_parallel.spawn", spawn)
    # Never undone, since a worker that has failed may get there after its test.
    draftwood.parallel.worker._exit = lambda *_: threading.Event().wait()
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "pytorch")


def logits(source, size=1, **options):
    loaded = internals.load(source, dtype="float32", kv_tokens=64, tensor_parallel_size=size, **options)
    output = internals.forward(loaded, SequenceSlice([1], 0, TOKENS, len(TOKENS)), aux_layers=(0, 1))
    loaded.target.close()
    return np.hstack([loaded.target.backend.to_host(each) for each in (output.logits, output.features)])


def tokens_of(llm, prompts=PROMPTS, params=PARAMS):
    return [each.token_ids for each in llm.generate(prompts, params)]


def children():
    return set(psutil.Process().children())


def listening(processes):
    return {each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"}


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def check_trees_batches_and_preemption(model, size):
    """Returns the `LLM`, still open."""
    expected = tokens_of(LLM(model, method="plain", device="cpu", dtype="float32", kv_dtype="float32"))
    drafter = Oracle([prompt + answer for prompt, answer in zip(PROMPTS, expected, strict=True)], lambda _, at: at % 2)
    llm = LLM(model, drafter, RandomTrees(0), "cpu", "float32", kv_tokens=128, tensor_parallel_size=size)
    outputs = llm.generate(PROMPTS, PARAMS)
    assert [each.token_ids for each in outputs] == expected
    assert all(each.stats.drafted > each.stats.accepted > 0 for each in outputs)
    assert internals.engine(llm).scheduler.preemptions
    [first] = llm.generate(PROMPTS[1], SHORT)
    [again] = llm.generate(PROMPTS[1], SHORT)
    assert (again.token_ids, again.stats.reused_tokens > 32) == (first.token_ids, True)
    return llm


def test_two_ranks_give_one_ranks_tokens_and_close(model):
    before, sockets = children(), listening([psutil.Process()])
    llm = check_trees_batches_and_preemption(model, 2)
    [worker] = children() - before
    assert {each.ip for each in listening([psutil.Process(), worker]) - sockets} == {"127.0.0.1"}
    assert os.getpgid(worker.pid) != os.getpgid(0)  # or Ctrl-C would reach it
    llm.close()
    assert not worker.is_running()
    assert listening([psutil.Process()]) <= sockets


def test_four_ranks_give_one_ranks_tokens_until_one_dies(model):
    before = children()
    llm = check_trees_batches_and_preemption(model, 4)
    workers = sorted(children() - before, key=lambda worker: worker.cmdline()[-1][-5:])
    workers[1].suspend()  # the pass starts, and the other ranks wait in its first collective
    threading.Timer(0.3, workers[1].kill).start()
    for _ in range(2):
        with pytest.raises(DraftwoodError, match="All ranks have stopped, because rank 2 was ended by signal 9"):
            tokens_of(llm)
    eventually(lambda: not any(worker.is_running() for worker in workers))


def test_a_frozen_rank_is_an_error_too(model, monkeypatch):
    before = children()
    llm = LLM(model, method="plain", device="cpu", tensor_parallel_size=2)
    [worker] = children() - before
    monkeypatch.setattr("draftwood.parallel.supervisor.PASS_SECONDS", 0)
    worker.suspend()
    with pytest.raises(DraftwoodError, match="as if a rank were frozen"):
        tokens_of(llm)
    eventually(lambda: not worker.is_running())


def test_every_family_is_sharded():
    refused = {"qwen4_exp_text", "qwen4_moe_text"}
    sharded = {MODELS[name].get("family") for name in FAMILIES}
    assert sharded | refused == {each.get("family") for each in MODELS.values()}


def test_hyper_connections_are_refused_by_name(tmp_path):
    with pytest.raises(DraftwoodError, match=r"hyper-connections cannot be split\. Choose from: 1\."):
        internals.load(tiny.write_model(tmp_path, **tiny.KINDS["qwen4"]), tensor_parallel_size=2)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(name, tmp_path, threads):
    source = ModelSource(write_family(tmp_path, name))
    expected = logits(source)
    for size in (2, 4):
        np.testing.assert_allclose(logits(source, size), expected, atol=5e-4, err_msg=f"{size} ranks")


@pytest.mark.parametrize("name", ["qwen35", "qwen3moe", "phi3"])
def test_gguf_files(name, threads):
    source = ModelSource(CONVERTED / f"{name}.gguf")
    np.testing.assert_allclose(logits(source, 2), logits(source), atol=5e-4)


@pytest.mark.filterwarnings("ignore:This back end has no kernels")
def test_a_cut_through_quantized_blocks(tmp_path, threads):
    folder = tiny.write_model(tmp_path, **SIZES, hidden_size=96)
    source = ModelSource(gguf_files.write(tmp_path / "model.gguf", folder, ["Q4_0", "Q8_0"]))
    np.testing.assert_allclose(logits(source, 4), logits(source), atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["all layers", "on both tables"])
def test_lora(name, model, tmp_path, threads):
    settings = SETTINGS[name] | {"lora_bias": name == "all layers"}
    expected = write_adapter(tmp_path, model, **settings)
    np.testing.assert_allclose(logits(ModelSource(model, lora=tmp_path), 4)[:, : tiny.VOCAB_SIZE], expected, atol=5e-4)


def test_recurrent_layers_with_trees_batches_and_preemption(hybrid, threads):
    check_trees_batches_and_preemption(hybrid, 2).close()


def test_the_cuda_graph_back_end_compacts_every_ranks_cache(model, threads, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "graphs")
    with check_trees_batches_and_preemption(model, 2) as llm:
        assert internals.loaded(llm).target.backend.captures_graphs


@pytest.mark.parametrize("backend", ["pytorch", "graphs"])
@pytest.mark.parametrize("name", ["eagle3", "domino", "similar", "mtp"])
def test_drafters_draft_what_they_do_on_one_rank(name, backend, model, hybrid, every_drafter, threads, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", backend)
    target, drafter = (hybrid, name) if name == "mtp" else (model, every_drafter[name])
    results = []
    for size in (1, 2):
        with LLM(target, drafter, "chain:depth=3", "cpu", "float32", kv_tokens=256, tensor_parallel_size=size) as llm:
            results.append((llm.draft(PROMPTS[0]), tokens_of(llm, PROMPTS, SHORT)))
    (tree, tokens), (our_tree, our_tokens) = results
    assert (len(our_tree), our_tree.paths(), our_tokens) == (4, tree.paths(), tokens)
    np.testing.assert_allclose(our_tree.logprobs, tree.logprobs, atol=1e-3)


def test_each_size_has_its_own_cost_table_and_a_rank_only_its_shard(model, threads, monkeypatch):
    internals.profile_briefly(monkeypatch)
    one, two = (internals.load(model, "lookup", tensor_parallel_size=size) for size in (1, 2))
    two.costs()
    assert [cost_path(each.target, each.drafter).exists() for each in (one, two)] == [False, True]
    assert 2 * two.target.page_bytes == one.target.page_bytes
    shard = two.target._rank.shard
    assert [len(each.weight) for each in (shard.embedding, shard.head, shard._layers[0].qkv.matrices[0])] == [
        136,
        136,
        60,
    ]


def test_collecting_the_model_ends_its_workers(model, threads):
    before = set(threading.enumerate())
    llm = LLM(model, method="plain", device="cpu", tensor_parallel_size=2)
    [worker] = [each for each in set(threading.enumerate()) - before if isinstance(each, WorkerThread)]
    tokens_of(llm, PROMPTS, SHORT)
    assert worker.is_alive()
    del llm
    eventually(lambda: gc.collect() is None or not worker.is_alive())


def test_a_workers_error_reaches_the_user_with_its_cause(model, threads, monkeypatch):
    def load(self, checkpoint, config, settings, placement, store, load=Rank.__init__):
        if placement.rank == 2:
            raise MemoryError("no room for the shard")
        load(self, checkpoint, config, settings, placement, store)

    monkeypatch.setattr(Rank, "__init__", load)
    with pytest.raises(DraftwoodError, match="rank 2 failed: MemoryError: no room for the shard"):
        LLM(model, method="plain", device="cpu", tensor_parallel_size=4)


def test_ranks_with_other_weights_are_refused(model, tmp_path, threads, monkeypatch):
    other = ModelSource(tiny.write_model(tmp_path, seed=1, **SIZES, head_dim=10)).checkpoint
    monkeypatch.setattr("draftwood.loading.tensor_parallel.open_checkpoint", lambda **_: other)
    with pytest.raises(DraftwoodError, match="Ranks 0 and 1 differ in their weights"):
        LLM(model, method="plain", device="cpu", tensor_parallel_size=2)


def test_a_drafter_that_reads_the_kv_cache_is_refused_and_the_workers_end(tmp_path, threads):
    target, before = write_family(tmp_path / "target", "gemma4"), set(threading.enumerate())
    built_in.write_assistant(tmp_path / "assistant", "gemma4", False)
    with pytest.raises(DraftwoodError, match=r"cannot read the KV cache.*tensor parallelism") as kept:
        LLM(target, tmp_path / "assistant", "chain", "cpu", tensor_parallel_size=2)
    eventually(lambda: not any(isinstance(each, WorkerThread) for each in set(threading.enumerate()) - before))
    assert kept.traceback


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {},
            {"tensor_parallel_size": 5},
            r"5 does not divide the number of attention heads \(12\).*from: 1, 2, 4, 6, 12",
        ),
        ({}, {"tensor_parallel_size": 3}, r"3 neither divides the number of KV heads \(2\)"),
        ({"intermediate_size": 91}, {}, r"2 does not divide the MLP's intermediate size \(91\)"),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": 7}, {}, r"an expert's intermediate size \(7\)"),
        ({"model_type": "olmo2"}, {}, "runs through transformers, and tensor parallelism needs"),
        ({}, {"tensor_parallel_size": 0}, "tensor_parallel_size must be a whole number from 1"),
        ({}, {"quantize": "int8"}, "quantize='int8' does not work with tensor parallelism"),
        ({}, {"drafter": "self"}, "'self' does not work with tensor parallelism"),
        ({}, {"kv_dtype": "float16"}, "Leave out kv_dtype"),
    ],
)
def test_refusals(changes, options, message, model, tmp_path, threads):
    tiny.edit_json(shutil.copytree(model, tmp_path / "model") / "config.json", **changes)
    with pytest.raises(DraftwoodError, match=message):
        LLM(tmp_path / "model", **{"method": "plain", "device": "cpu", "tensor_parallel_size": 2} | options)


def test_commands_refuse_replicas_and_another_world_size(model, capsys, monkeypatch):
    status, _, error = call(capsys, "serve", model, "--tensor-parallel-size", 2, "--replicas", 2)
    assert (status, "A replica has one device" in error) == (1, True)
    for name, value in {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    status, _, error = call(capsys, "generate", model, "Hi", "--tensor-parallel-size", 2)
    assert (status, "torchrun has started 4 processes" in error) == (1, True)


SCRIPT = """
import os, sys
from draftwood import LLM, DraftwoodError, SamplingParams
llm = LLM(sys.argv[1], method="plain", device="cpu", tensor_parallel_size=2)
def answer():
    print(llm.generate([5, 6, 7], SamplingParams(max_tokens=4, ignore_eos=True))[0].token_ids, flush=True)
answer()
"""
FORKS = """
def fork(then):
    if not (child := os.fork()):
        try:
            answer()
        except DraftwoodError as error:
            print(error, flush=True)
        then()
        sys.exit()
    return child
assert os.waitpid(fork(lambda: None), 0)[1] == 0
answer()
fork(sys.stdin.read)
sys.stdin.read()
"""


def test_a_plain_script_that_forks_and_is_killed_leaves_no_worker(model, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT + FORKS)
    with subprocess.Popen([sys.executable, script, model], stdin=-1, stdout=-1, text=True) as process:
        first, refusal, second, _ = (process.stdout.readline() for _ in range(4))
        assert json.loads(first) == json.loads(second) == tokens_of(LLM(model, method="plain"), [5, 6, 7], SHORT)[0]
        assert "does not work in a forked child" in refusal
        [worker] = [each for each in psutil.Process(process.pid).children() if "-c" in each.cmdline()]
        process.kill()
        eventually(lambda: has_ended(worker))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads thread names from /proc")
def test_no_thread_of_the_collectives_outlives_an_orderly_end(model, tmp_path):
    """One that frees a tensor while the interpreter exits aborts the process."""
    report = """
import atexit, os, pathlib
def gloo_threads():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print(any("gloo_run" in name for name in names), flush=True)
atexit.register(gloo_threads)
"""
    (script := tmp_path / "script.py").write_text(report + SCRIPT + "gloo_threads()")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    run = subprocess.run([*launcher, script, model], stdout=-1, text=True, timeout=240, check=True)
    assert (run.stdout.count("True"), run.stdout.count("False")) == (1, 2)


def test_under_torchrun_on_two_machines_only_rank_0_acts(model, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with ExitStack() as stack:
        nodes = []
        for node in range(2):
            arguments = [*launcher, f"--master-port={port}", f"--node-rank={node}", script, model]
            nodes.append(stack.enter_context(subprocess.Popen(arguments, stdout=-1, text=True, env=environment)))
            stack.callback(nodes[-1].terminate)
        results = [(node.communicate(timeout=240)[0], node.returncode) for node in nodes]
    [expected] = tokens_of(LLM(model, method="plain"), [5, 6, 7], SHORT)
    assert results == [(f"{expected}\n", 0), ("", 0)]


def test_the_server_answers_with_errors_once_a_rank_has_died(model, tmp_path):
    with serve(tmp_path, model, "--method", "plain", "--tensor-parallel-size", 2) as server:
        [worker] = server.family()[1:]
        worker.send_signal(signal.SIGTERM)  # only rank 0 heeds it, so that it can drain
        text = server.complete("Hi", max_tokens=4, extra_body={"ignore_eos": True}).choices[0].text
        assert text == LLM(model, method="plain").generate("Hi", SHORT)[0].text
        assert {each.ip for each in listening(server.family())} == {"127.0.0.1"}
        worker.suspend()
        in_flight = server.send("/v1/completions", {"prompt": "Hi"})
        eventually(lambda: server.metric("requests_running"))
        worker.kill()
        assert in_flight.getresponse().status in (500, 503)
        assert [server.raw("/health")[0], server.raw("/v1/completions", {"prompt": "Hi"})[0]] == [503, 503]
    assert "rank 1 was ended by signal 9" in server.log.read_text()
