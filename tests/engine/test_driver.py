"""Interrupts, forks, fair shares and mixed traffic."""

import gc
import os
import random
import shutil
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice

import gguf_files
import internals
import pytest
import tiny
import torch
from fake_drafters import Oracle, RandomTrees
from interrupts import interrupt

from draftwood import Method, SamplingParams
from draftwood.methods.plain import Plain
from draftwood.text.grammars import grammar
from draftwood.weights.formats import BLOCK_FORMATS

SHORT = SamplingParams(max_tokens=12, ignore_eos=True)


def test_interrupts_at_random_moments_leave_the_llm_whole(make, similar):
    assert len(interrupt(make(similar), 400)) == 400


def test_an_interrupt_that_does_not_wake_the_caller_still_stops_it(make):
    class Interrupting(Method):
        rounds = 0

        def build(self, round):
            self.rounds += 1
            if self.rounds == 3:
                signal.raise_signal(signal.SIGALRM)  # it goes to this thread, as a Ctrl-C may
            time.sleep(0.01)
            return round.root_only()

    method, before = Interrupting(), signal.signal(signal.SIGALRM, signal.default_int_handler)
    llm = make("lookup", method)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate("a", SamplingParams(max_tokens=400, ignore_eos=True))
    finally:
        signal.signal(signal.SIGALRM, before)
    assert method.rounds < 300


def test_an_llm_and_its_thread_end_with_their_last_reference(make, similar):
    threads, llm = set(threading.enumerate()), make(similar)
    llm.generate("a", SHORT)
    [thread], engine = set(threading.enumerate()) - threads, weakref.ref(internals.engine(llm))
    del llm
    for _ in range(100):
        if thread.is_alive():
            gc.collect()
            thread.join(0.1)
    assert (thread.is_alive(), engine()) == (False, None)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_another_thread_generates(make, similar):
    llm, stop = make(similar), threading.Event()
    expected = llm.generate("a", SHORT)

    def keep_generating():
        while not stop.is_set():
            assert llm.generate("a", SHORT) == expected

    with ThreadPoolExecutor(1) as pool:
        busy, statuses = pool.submit(keep_generating), []
        for _ in range(8):
            if not (child := os.fork()):
                signal.alarm(60)
                try:
                    outputs = ThreadPoolExecutor(4).map(llm.generate, "aaaa", [SHORT] * 4)
                    os._exit(int(list(outputs) != [expected] * 4))
                finally:
                    os._exit(2)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        busy.result()
    assert statuses == [0] * 8


def add_group(llm, engine, prompts, params):
    requests = [internals.inputs(llm).generation(prompt, params).request for prompt in prompts]
    for request in requests:
        request.group = id(requests)
        engine.add(request)
    return requests


@pytest.mark.parametrize("pages", [None, 12], ids=["places", "pages"])
def test_a_large_group_gives_way_to_a_small_one(make, plain, monkeypatch, pages):
    internals.limit_caches(monkeypatch, target=pages)
    llm, long = make("lookup"), replace(SHORT, max_tokens=60)
    engine = internals.loaded(llm).engine(Plain(), max_batch=8)
    many = add_group(llm, engine, [[index] for index in range(20)], long)
    for _ in range(5):
        engine.step()
    few = add_group(llm, engine, [[30], [31]], replace(SHORT, max_tokens=1))
    engine.step()
    assert [each.finish_reason for each in few] == ["length"] * 2
    while engine.busy:
        engine.step()
    assert [each.output for each in many] == [each.token_ids for each in plain.generate([[i] for i in range(20)], long)]


@pytest.mark.parametrize("groups", [1, 3])
def test_groups_with_one_place_each_take_turns_with_a_newcomer(make, groups):
    llm = make("lookup")
    engine = internals.loaded(llm).engine(Plain(), max_batch=groups)
    many = [add_group(llm, engine, [[index] for index in range(9)], SHORT) for _ in range(groups)]
    engine.step()
    [newcomer] = add_group(llm, engine, [[30]], SHORT)
    while not newcomer.output:
        engine.step()
    assert max(sum(bool(each.finish_reason) for each in group) for group in many) <= 2


def test_a_slow_grammar_sits_out_while_the_others_decode(plain, make, monkeypatch):
    schema = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 3, "maxItems": 3}
    compiled = internals.vocabulary(plain).compile(schema)
    [expected] = internals.run(plain, [internals.inputs(plain).generation([1], None, 0, compiled.copy())])
    gate, step = threading.Event(), grammar.Grammar._step
    monkeypatch.setattr(grammar, "_BURST_SECONDS", -1e9)
    monkeypatch.setattr(grammar.Grammar, "_step", lambda *arguments: gate.wait(60) and step(*arguments))
    llm = make(Oracle([[1, *expected.token_ids]]))
    slow = internals.inputs(llm).generation([1], None, 0, compiled.copy())
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(internals.run, llm, [slow])
        while not slow.request.output:
            time.sleep(0.01)
        assert llm.generate([2], SHORT) == plain.generate([2], SHORT)
        assert len(slow.request.output) == 1
        gate.set()
        assert result.result() == [expected]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("wide"), **gguf_files.SIZES)


@pytest.mark.parametrize("format", ["bfloat16", "float16", "float32", "int8", "int4", "gguf"])
def test_mixed_traffic_equals_solo_runs(make, wide, tmp_path, monkeypatch, format):
    options = {"model": wide} | {"quantize" if "int" in format else "dtype": format}
    if format == "gguf":
        options = {"model": gguf_files.write(tmp_path / "model.gguf", wide, list(BLOCK_FORMATS))}
    elif format == "float32":
        options = {"model": tiny.write_model(tmp_path / "model", dtype=torch.float32, **gguf_files.SIZES)}
    drafter = shutil.copytree(wide, tmp_path / "drafter")
    tiny.write_tokenizer(drafter, reverse=True)
    draw, solo = random.Random(format), make("lookup", "plain", **options)
    internals.limit_caches(monkeypatch, target=9)
    llm = make(drafter, RandomTrees(0), **options)
    internals.engine(llm).reuse_prefixes(4)
    starts = [draw.choices(range(256), k=70) for _ in range(2)]

    def request():
        prompt = draw.choice(starts)[: draw.randint(1, 70)] + draw.choices(range(256), k=draw.randint(0, 5))
        settings = {"temperature": draw.choice([0, 0.9]), "seed": draw.randrange(99), "logprobs": 2}
        return prompt, SamplingParams(
            max_tokens=draw.randint(1, 60), frequency_penalty=draw.choice([0, 0.5]), **settings
        )

    def ask(job):
        pieces, requests = job
        if pieces:  # it is cancelled after these
            with closing(llm.stream(*requests[0])) as stream:
                return "".join(islice(stream, pieces))
        return llm.generate(*map(list, zip(*requests, strict=True)))

    jobs = [(draw.choice([0, 0, 3]), [request() for _ in range(draw.randint(1, 5))]) for _ in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for (pieces, requests), result in zip(jobs, pool.map(ask, jobs), strict=True):
            expected = [solo.generate(*each)[0] for each in requests]
            assert expected[0].text.startswith(result) if pieces else result == expected
    cache = internals.loaded(llm).cache
    assert (internals.engine(llm).scheduler.preemptions > 0, cache.pool.used) == (True, cache.evictable_pages)
