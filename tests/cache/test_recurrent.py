"""Trees, batches, preemption and prefix reuse on recurrent layers and experts, bit for bit."""

import random
import shutil
from dataclasses import replace

import internals
import numpy as np
import pytest
import tiny
from fake_drafters import Oracle, RandomTrees
from random_requests import random_requests, solo

from draftwood import SamplingParams
from draftwood.backends.native import instruction_sets
from draftwood.cache.specs import StateSpec, padded
from draftwood.core.batch import PAGE_SIZE

TEXT = random.Random(0).choices(range(256), k=400)
PARAMS = SamplingParams(max_tokens=12, temperature=1, seed=0, ignore_eos=True, logprobs=2)
HYBRIDS = ["qwen3.5", "lfm2", "nemotron-h"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: tiny.write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2200, **kind)
        for name, kind in tiny.KINDS.items()
    }


def run(model, sequence, tokens, parents=()):
    assert sequence.reserve(sequence.length + max(len(tokens), len(parents)))
    return model.target.backend.to_host(internals.forward(model, sequence.slice(tokens, len(tokens), parents)).logits)


def prefilled(model, tokens):
    run(model, sequence := model.cache.new_sequence(), tokens)
    sequence.commit(range(len(tokens)))
    return sequence


def random_tree(draw, size):
    parents, paths = [-1, *(draw.randrange(max(0, node - 4), node) for node in range(1, size))], [[0]]
    for node in range(1, size):
        paths.append([*paths[parents[node]], node])
    return draw.choices(range(256), k=size), parents, paths


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_node_has_the_logits_of_plain_decoding(models, kind, monkeypatch):
    tokens, parents, paths = random_tree(random.Random(1), 20)
    cases = [(each, {}) for each in instruction_sets()] + [("", {"quantize": each}) for each in ("int8", "int4")]
    for (instructions, options), prompt in zip(cases, [TEXT[:1], TEXT[:45]] * 9, strict=False):
        monkeypatch.setenv("DRAFTWOOD_INSTRUCTIONS", instructions)
        model = internals.load(models[kind], **options)
        in_tree = run(model, prefilled(model, prompt), tokens, parents)
        for node, path in enumerate(paths):
            plain = prefilled(model, prompt)
            for each in path:
                logits = run(model, plain, [tokens[each]], [-1])
                plain.commit([0])
            assert np.array_equal(logits[0], in_tree[node])


@pytest.mark.parametrize("kind", [*HYBRIDS, "qwen4"])
def test_a_tree_that_is_grown_in_several_passes(models, kind, backend):
    (tokens, parents, _), model = random_tree(random.Random(2), 30), internals.load(models[kind])
    whole, sequence = run(model, prefilled(model, TEXT[:9]), tokens, parents), prefilled(model, TEXT[:9])
    parts = [run(model, sequence, tokens[start:end], parents[:end]) for start, end in ((0, 1), (1, 7), (7, 30))]
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-4 * (backend == "pytorch"), rtol=0)


def used_numbers(model):
    """Of a state. A convolution's last panel of 32 channels is filled up with whatever lies behind its input."""
    used = []
    for layer in model.source.config.layers:
        if isinstance(layer.cache_spec, StateSpec):
            channels = sum(layer.widths) if hasattr(layer, "widths") else layer.channels
            panels = np.arange(padded(channels)).reshape(-1, 1, 32) < channels
            history = panels.repeat(layer.kernel_size - 1, 1).ravel()
            used += [*history, *[True] * (layer.cache_spec.state_size - len(history))]
    return np.array(used)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_the_state_after_2000_tokens_from_side_branches(models, kind):
    model, draw, text = internals.load(models[kind]), random.Random(3), [9]
    speculative = prefilled(model, text)
    while len(text) < 2000:
        tokens, parents, paths = random_tree(draw, 9)
        run(model, speculative, tokens, parents)
        speculative.commit(path := draw.choice([each for each in paths if each[-1] >= len(each)] or paths))
        text += [tokens[node] for node in path]
    plain = prefilled(model, text[:1])
    for token in text[1:]:
        run(model, plain, [token], [-1])
        plain.commit([0])
    sequences = speculative, plain, prefilled(model, text)
    logits = [run(model, each, [1], [-1]) for each in sequences]  # which absorbs the last path
    states = model.cache.states.states.rows[[each.recurrent._slot.index for each in sequences]]
    states = states[:, used_numbers(model)]
    assert len({each.tobytes() for each in logits}) == len({each.tobytes() for each in states}) == 1
    assert speculative.recurrent.length == len(text)
    assert states.any()


@pytest.mark.parametrize("kind", [*HYBRIDS, "qwen3.5 moe", "gemma4 moe"])
def test_batches_with_any_settings(models, make, kind, backend):
    prompts, params = random_requests(1, 5)
    expected = solo(make("lookup", "plain", models[kind]), prompts, params)
    texts = [prompt + output.token_ids for prompt, output in zip(prompts, expected, strict=True)]
    outputs = make(Oracle(texts, lambda _, at: at % 7 // 5), RandomTrees(1), models[kind]).generate(prompts, params)
    if backend == "pytorch":  # exact up to rounding
        outputs = [replace(ours, logprobs=theirs.logprobs) for ours, theirs in zip(outputs, expected, strict=True)]
    assert outputs == expected
    assert sum(each.stats.accepted for each in outputs) > 10


@pytest.mark.parametrize("kind", [*HYBRIDS, "qwen4"])
def test_prefixes_are_reused_from_saved_states(models, make, kind, backend):
    cold, warm = make("lookup", "plain", models[kind]), make("lookup", RandomTrees(0), models[kind])
    internals.engine(warm).reuse_prefixes(8)
    [first] = warm.generate(TEXT[:100], PARAMS)
    turns = [
        (TEXT[:100] + first.token_ids + [1, 2], range(100, 112)),  # the next turn
        (TEXT[:100], [92]),
        (TEXT[:96] + [0] * 9, [92]),  # the template dropped the prompt's end
        (TEXT[:65] + [0] * 30, [0]),
        (TEXT[:65] + [1] * 30, [64]),  # where the last two parted
    ]
    for prompt, reused in turns:
        [output], [expected] = warm.generate(prompt, PARAMS), cold.generate(prompt, PARAMS)
        assert output.token_ids == expected.token_ids
        assert backend == "pytorch" or output == expected
        assert output.stats.reused_tokens in reused


@pytest.fixture
def agent(models, make, tmp_path):
    """Chats with a hybrid that reuses prefixes, and returns the answer and how many tokens were reused."""
    model = shutil.copytree(models["qwen3.5"], tmp_path / "model")
    thought = "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}{{ message.thinking }}{% endif %}"
    tiny.write_tokenizer(model, template=tiny.TEMPLATE.replace("{{ message.content", thought + "{{ message.content"))
    cold, warm = make("lookup", "plain", model), make("lookup", RandomTrees(0), model)
    internals.engine(warm).reuse_prefixes(8)
    letters = dict.fromkeys(range(64, 90), 100)

    def chat(*messages, max_tokens=12):
        params = replace(PARAMS, logit_bias=letters, max_tokens=max_tokens)
        [output] = warm.chat(list(messages), params)
        assert [output] == cold.chat(list(messages), params)
        return output

    chat.states = internals.engine(warm).cache.states
    return chat


def says(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM = says("system", "Be brief. " * 30)


def test_a_second_conversation_reuses_the_system_prompt(agent):
    agent(SYSTEM, says("user", "One question. " * 9))
    assert agent(SYSTEM, says("user", "Another")).stats.reused_tokens > 300


def test_an_answer_that_comes_back_changed_is_reused_up_to_the_change(agent):
    first = agent(SYSTEM, says("user", "Go"), max_tokens=200)
    again = agent(SYSTEM, says("user", "Go"), says("assistant", first.text[:150] + "!"), says("user", "More"))
    assert 0 < first.stats.prompt_tokens + 150 - again.stats.reused_tokens <= PAGE_SIZE


def test_the_states_that_an_agent_returns_to_outlast_a_long_run_of_calls(agent):
    agent.states.max_saved = 6
    messages = [SYSTEM, says("user", "Fix it. " * 20)]
    asked = agent(*messages).stats.prompt_tokens
    for step in range(8):
        messages += [says("assistant", "Step", thinking="Hm. " * 9), says("tool", f"Result {step}")]
        agent(*messages, max_tokens=70)
    assert asked - agent(*messages, says("user", "Now this")).stats.reused_tokens <= 8
    assert agent(SYSTEM, says("user", "Another")).stats.reused_tokens > 300
    assert agent.states.saved <= 6


def test_a_batch_prefills_its_system_prompt_once(models, make):
    llm, prompts = make("lookup", model=models["qwen3.5"]), [TEXT[:300] + [row] * 20 for row in range(6)]
    expected = llm.generate(prompts, PARAMS)
    internals.engine(llm).reuse_prefixes(8)
    outputs = llm.generate(prompts, PARAMS)
    assert outputs == expected
    assert [each.stats.reused_tokens for each in outputs] == [0, *[299] * 5]


@pytest.mark.parametrize("seed", range(2))
def test_tight_memory_waits_preempts_and_evicts(models, make, seed, monkeypatch):
    draw, model = random.Random(seed), models["qwen3.5"]
    prompts = [
        TEXT[: draw.choice([1, 20, 33, 70, 170])] + draw.choices(range(3), k=draw.randrange(9)) for _ in range(16)
    ]
    params = [SamplingParams(max_tokens=draw.choice([1, 5, 75]), temperature=1, seed=index) for index in range(16)]
    expected = make("lookup", "plain", model).generate(prompts, params)
    internals.limit_caches(monkeypatch, target=8, drafter=4 + 3 * seed)
    monkeypatch.setattr("draftwood.cache.recurrent._MAX_SAVED", 2 + 4 * seed)
    llm = make(model, RandomTrees(seed), model)
    internals.engine(llm).reuse_prefixes(3)
    outputs, cache = llm.generate(prompts, params), internals.loaded(llm).cache
    assert outputs == expected
    assert internals.engine(llm).scheduler.preemptions
    assert sum(each.stats.reused_tokens for each in outputs) > 0
    assert cache.pool.used == cache.evictable_pages
    assert 0 < cache.states.saved <= 2 + 4 * seed


def test_the_batch_is_no_larger_than_its_states_fit(models, make, monkeypatch):
    monkeypatch.setattr("draftwood.cache.recurrent._MEMORY_SHARE", 0)
    llm, sizes = make("lookup", model=models["lfm2"]), []
    scheduler = internals.engine(llm).scheduler
    schedule = scheduler.schedule
    monkeypatch.setattr(scheduler, "schedule", lambda *_: sizes.append(len(scheduler.running)) or schedule())
    assert len(llm.generate([[1], [2], [3]], PARAMS)) == 3
    assert max(sizes) == 1


@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.parametrize("method", ["chain:depth=7", "eagle:total_token=60,depth=3,top_k=3", "auto"])
def test_a_hybrid_that_drafts_for_itself_is_always_right(models, make, kind, method):
    llm, params = (
        make(models[kind], method, models[kind], dtype="float32"),
        SamplingParams(max_tokens=41, ignore_eos=True),
    )
    internals.engine(llm).reuse_prefixes(4)
    for prompts in ([TEXT[:20] * 2], [TEXT[:20] * 2, [5], TEXT[:300]]):
        outputs = llm.generate(prompts, params)
        assert outputs == make("lookup", "plain", models[kind]).generate(prompts, params)
        assert outputs[0].stats.tokens_per_round >= (8 if method.startswith("chain") else 2.5)


def test_a_hybrid_drafts_for_another_tokenizer_and_from_its_own_copy(models, make, tmp_path, monkeypatch):
    other = tiny.write_model(tmp_path, **tiny.KINDS["qwen3.5"])
    tiny.write_tokenizer(other, reverse=True)
    model, prompts = models["qwen3.5"], ["A text to go on from. " * 3, "b"]
    expected = make("lookup", "plain", model).generate(prompts, PARAMS)
    assert make(other, RandomTrees(0), model).generate(prompts, PARAMS) == expected
    monkeypatch.setattr("draftwood.drafters.self_draft.INT4", None)  # an exact copy is always right
    params = SamplingParams(max_tokens=13, ignore_eos=True)
    outputs = make("self", "chain:depth=3", model).generate(prompts, params)
    assert outputs == make("lookup", "plain", model).generate(prompts, params)
    assert [each.stats.tokens_per_round for each in outputs] == [4, 4]
