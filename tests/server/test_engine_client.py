"""The engine's thread, where a test can plant faults and count rounds."""

import json
import queue
import threading
from contextlib import contextmanager

import internals
import pytest
from fake_drafters import Oracle

from draftwood import DraftwoodError, Method, SamplingParams
from draftwood.drafters.lookup import LookupDrafter
from draftwood.processing.output import OutputProcessor
from draftwood.server.engine_client import EngineClient
from draftwood.server.errors import ApiError

PARAMS = SamplingParams(max_tokens=40, ignore_eos=True)


@contextmanager
def engine_client(llm):
    client = EngineClient(internals.engine(llm), capacity=9)
    try:
        yield client
    finally:
        client.stop()
    assert internals.loaded(llm).cache.pool.used == 0


def outcomes(llm, generations):
    with engine_client(llm) as client:
        updates, results = queue.Queue(), [[] for _ in generations]
        client.submit(OutputProcessor(internals.loaded(llm).tokenizer, generations), updates.put)
        errors, ended = [], 0
        while ended < len(generations):
            if isinstance(update := updates.get(timeout=60), ApiError):
                errors.append(update)
            else:
                results[update.choice] += update.tokens
            ended += isinstance(update, ApiError) or update.finish_reason is not None
    return results, errors


def test_a_request_that_breaks_the_drafter_touches_no_other(plain, make, caplog):
    class FailsOnOnePrompt(LookupDrafter):
        def begin(self, requests, query):
            if any(request.tokens[0] == 13 and len(request.tokens) > 5 for request in requests):
                raise KeyError("a " + "private prompt")
            return super().begin(requests, query)

    llm, prompts = make(FailsOnOnePrompt()), [[12], [13], [14]]
    results, errors = outcomes(llm, [internals.inputs(llm).generation(prompt, PARAMS) for prompt in prompts])
    assert results[::2] == [each.token_ids for each in plain.generate(prompts[::2], PARAMS)]
    assert [each.status for each in errors] == [500]
    assert ("KeyError" in caplog.text, "a private prompt" in caplog.text) == (True, False)


def test_after_one_failed_round_everyone_finishes_and_the_batch_forms_again(plain, make):
    batches = []

    class FailsOnce(Method):
        def build(self, round):
            batches.append(round.batch)
            return round.root_only()

        def review(self, emitted):
            if len(batches) == 2:  # the round in which the first request ends
                raise OSError

    llm, params = make("lookup", FailsOnce()), [SamplingParams(max_tokens=3), PARAMS, PARAMS]
    results, errors = outcomes(llm, [internals.inputs(llm).generation([1], each) for each in params])
    assert (results, errors) == ([each.token_ids for each in plain.generate([[1]] * 3, params)], [])
    assert batches[:6] == [3, 3, 1, 1, 2, 2]


def test_a_grammar_that_gives_up_restarts_nobody(plain, make, similar):
    class GivesUp:
        ready = True

        def allowed(self):
            raise DraftwoodError("Too complex.")

    llm = make(similar)
    results, errors = outcomes(
        llm, [internals.inputs(llm).generation([1], PARAMS, 0, each) for each in (None, GivesUp())]
    )
    assert results[0] == plain.generate([1], PARAMS)[0].token_ids
    assert (errors, internals.engine(llm).scheduler.preemptions) == ([ApiError(400, "Too complex.")], 0)


def test_a_cancelled_request_runs_no_further_round(make, similar):
    llm, updates, seen = make(similar), [], threading.Event()
    generation = internals.inputs(llm).generation([1], SamplingParams(ignore_eos=True))
    with engine_client(llm) as client:

        def deliver(update):
            updates.append(update)
            if len(updates) == 3:
                client.cancel([generation])
                seen.set()

        client.submit(OutputProcessor(internals.loaded(llm).tokenizer, [generation]), deliver)
        assert seen.wait(60)
    assert (len(updates), generation.request.stats.rounds, generation.request.finish_reason) == (3, 2, "abort")


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_grammar_holds_on_side_branches_behind_illegal_draft_tokens(plain, make, temperature):
    schema = {"type": "array", "items": {"enum": ["red", "green", 7]}, "minItems": 5, "maxItems": 5}
    grammar, params = (
        internals.vocabulary(plain).compile(schema),
        SamplingParams(temperature=temperature, seed=0),
    )

    def run(llm):
        return internals.run(llm, [internals.inputs(llm).generation([1], params, 0, grammar.copy())])[0]

    expected, [illegal] = run(plain), internals.loaded(plain).tokenizer.encode("!", 9)
    output = run(
        make(Oracle([[1, *expected.token_ids]], lambda *_: 1, decoy=illegal, confidence=0.5), "ddtree:budget=40")
    )
    assert output == expected
    assert (len(json.loads(output.text)), output.finish_reason, output.stats.tokens_per_round > 2) == (5, "stop", True)
