"""A small model drafting for a target with another tokenizer."""

import itertools
import random

import internals
import numpy as np
import pytest
import tapes
import tiny
import tiny_tokenizers
import torch
from fake_drafters import RandomTrees
from tiny_tokenizers import ADDED, KINDS, SIZE, random_text
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from draftwood import LLM, DraftwoodError, Growth, Round, SamplingParams
from draftwood.core.batch import PAGE_SIZE, SliceMask
from draftwood.core.drafting import Level, Query
from draftwood.core.ngrams import RecycledPredictions
from draftwood.drafters.base import DraftRequest
from draftwood.loading.drafter_choice import translator_for
from draftwood.loading.source import ModelSource
from draftwood.methods import METHODS
from draftwood.methods.taps.scorer import scorer_shapes
from draftwood.methods.taps.store import save_scorer
from draftwood.models.language_model import ModelOutput
from draftwood.weights.checkpoint import Checkpoint

PAIRS = list(itertools.permutations(KINDS, 2))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def write(seed, kind):
        sizes = {"vocab_size": SIZE, "eos_token_id": None, "max_position_embeddings": 2048}
        return tiny_tokenizers.write(tiny.write_model(tmp_path_factory.mktemp("kind"), seed=seed, **sizes), kind)

    return {kind: write(seed, kind) for seed, kind in enumerate(KINDS)}


def test_its_passes_are_captured_in_graphs(folders, make, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "graphs")
    target, drafter = (folders[kind] for kind in KINDS[:2])
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    loaded = internals.loaded(llm := make(drafter, "chain:depth=2", target, dtype="float32"))
    graphs = loaded.target.backend.graphs
    graphs.record = tapes.record
    [expected] = make("lookup", "plain", target, dtype="float32").generate("the cat", params)
    assert llm.generate("the cat", params)[0].token_ids == expected.token_ids
    assert loaded.drafter.small.cache.key in {key[0] for key, entry in graphs._entries.items() if entry.replay}


def translator(folders, target, drafter):
    return translator_for(ModelSource(folders[target]).tokenizer, SIZE, Checkpoint(folders[drafter]), SIZE)


def ids(kind, text):
    return tiny_tokenizers.tokenizer(kind).encode(text).ids


@pytest.mark.parametrize("kind", KINDS)
def test_text_cut_at_any_byte_keeps_every_byte(folders, kind):
    vocabulary = translator(folders, kind, KINDS[KINDS.index(kind) - 1]).target
    text = random_text(10, 25, ADDED).encode() + "é你😀".encode()
    for cut in range(len(text)):
        assert vocabulary.decode(vocabulary.encode(text[:cut]) + vocabulary.encode(text[cut:])) == text
    whole = ids(kind, random_text(11, 200))
    assert vocabulary.encode(vocabulary.decode(whole)) == whole


@pytest.mark.parametrize(("target", "drafter"), PAIRS)
def test_translating_round_by_round_equals_translating_at_once(folders, target, drafter):
    pair, draw = translator(folders, target, drafter), random.Random(0)
    for seed in range(4):
        tokens = ids(target, random_text(20 + seed, 40, ADDED))
        done, translated = 1, pair.translate(tokens[:1])
        while done < len(tokens):
            before, new = list(translated), tokens[done : done + draw.choice([1, 1, 2, 5])]
            unchanged, done = pair.extend(translated, new), done + len(new)
            assert translated[:unchanged] == before[:unchanged]
            assert pair.drafter.decode(translated) == pair.target.decode(tokens[:done])
        assert translated == pair.translate(tokens)


def test_a_round_translates_no_more_of_a_long_text_than_of_a_short_one(folders, monkeypatch):
    pair, lengths = translator(folders, "digit groups", "metaspace"), []
    tokens = ids("digit groups", "你好" * 2000)  # no space to restart at
    translated, encode = pair.translate(tokens[:-3]), pair.drafter.encode
    monkeypatch.setattr(pair.drafter, "encode", lambda text: lengths.append(len(text)) or encode(text))
    pair.extend(translated, tokens[-3:])
    assert 0 < sum(lengths) < 200


@pytest.mark.parametrize(("target", "drafter"), [("digit groups", "metaspace"), ("unigram", "single digits")])
def test_the_drafter_sees_a_conversation_in_its_own_template(folders, target, drafter):
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": f"the {role} model"} for role in roles]
    pair = translator(folders, target, drafter)
    seen = pair.drafter.decode(pair.translate(ModelSource(folders[target]).prompt(messages, False, {}))).decode()
    expected = ModelSource(folders[drafter]).tokenizer.render(messages, {"add_generation_prompt": True}, None)
    assert seen.replace(" ", "") == expected.replace(" ", "")


class Reciter:
    """In place of the small model. It knows one text in its own tokens, and is lost if given any other tokens."""

    def __init__(self, model, text):
        self.config, self.text, self.written = model.config, text, np.zeros(2**16, int)

    def copy(self, sources, targets):
        self.written[targets] = self.written[sources]

    def __call__(self, batch, cache):
        logits = []
        for seq in batch.slices:
            mask = SliceMask.of(seq)
            self.written[mask.slots[mask.kv_indices]] = mask.tokens
            for visible in mask.visible[len(seq.tokens) - seq.num_logits :]:
                seen, row = self.written[mask.slots[visible]].tolist(), np.zeros(SIZE, np.float32)
                if seen == self.text[: len(seen)] and len(seen) < len(self.text):
                    row[self.text[len(seen)]] = 30
                logits.append(row)
        return ModelOutput(np.array(logits).reshape(-1, SIZE), None)


def best_path(drafter, request, depth):
    query, path = Query(top_k=4), []
    children = drafter.begin([request], query)
    while len(path := [*path, int(children.tokens[0, 0, 0])]) < depth:
        children = drafter.expand(
            [request], Level(np.array([[path]]), np.zeros((1, 1), int), np.ones((1, 1), bool)), query
        )
    return path


@pytest.mark.parametrize(("target", "drafter"), PAIRS)
def test_a_drafter_that_knows_the_text_has_nearly_every_path_accepted(folders, target, drafter):
    cross = internals.load(folders[target], folders[drafter], dtype="float32").drafter
    tokens, depth = ids(target, random_text(30, 120)), 5
    cross.small.model = Reciter(cross.small.model, translator(folders, target, drafter).translate(tokens))
    cross.small.cache.copy = cross.small.model.copy
    state, done, whole = cross.open(), 8, []
    while done + depth < len(tokens):
        path = best_path(cross, DraftRequest(tokens[:done], state, depth), depth)
        accepted = next((place for place, token in enumerate(path) if token != tokens[done + place]), depth)
        whole.append(accepted == depth)
        done += accepted + 1
    assert np.mean(whole) >= 0.85  # the rest are runs of spaces that the two cut differently


def test_what_the_drafter_has_predicted_before_saves_it_passes(folders):
    target, drafter = "digit groups", "metaspace"
    cross = internals.load(folders[target], folders[drafter], dtype="float32").drafter
    tokens, results = ids(target, random_text(30, 120)), []
    reciter = cross.small.model = Reciter(cross.small.model, translator(folders, target, drafter).translate(tokens))
    cross.small.cache.copy = reciter.copy
    recycling = Query(top_k=4, lookahead_threshold=0.1, recycled=RecycledPredictions())
    for query in (Query(top_k=4), recycling, recycling):
        state, passes, right = cross.open(), 0, 0
        for done in range(8, len(tokens) - 5, 5):
            growth = Growth(round := Round(cross, [DraftRequest(tokens[:done], state, 4)]), query, 4)
            while growth.deepen(1):
                pass
            recycling.recycled.record_pending()
            passes += len(round.draft_rows)
            right += tokens[done : done + 4] in growth.trees(4)[0].paths()
        cross.close(state)
        results.append((passes, right))
    (plain_passes, plain_right), _, (passes, right) = results
    assert passes < 0.6 * plain_passes
    assert right > 0.75 * plain_right > 0  # these toy tokenizers split most words, so some merges are missed


def test_fertility_follows_the_latest_text(folders):
    cross = internals.load(folders["digit groups"], folders["single digits"]).drafter
    numbers = [
        token for token, piece in enumerate(cross.translator.target.pieces) if len(piece) == 2 and piece.isdigit()
    ]
    letters = ids("digit groups", "x") * 40
    texts = numbers[:1] * 40 + letters, letters + numbers[:1] * 40
    assert [cross.fertility(DraftRequest(text, None, 1)) for text in texts] == [1, 2]


def requests(kind):
    prompts = [ids(kind, random_text(40 + words, words, ADDED)) for words in (1, 12, 60, 300)]
    prompts[1] += [SIZE - 1, *ids(kind, "<|end|></s>😀")[:-1]]  # padding, special tokens, and part of a character
    settings = ({"temperature": index % 2, "seed": index, "logprobs": 2} for index in range(4))
    return prompts, [SamplingParams(max_tokens=16, ignore_eos=True, **each) for each in settings]


@pytest.mark.parametrize(("target", "drafter"), PAIRS)
def test_the_output_is_plain_decodings(make, folders, target, drafter):
    prompts, params = requests(target)
    expected = make("lookup", "plain", folders[target]).generate(prompts, params)
    llm = make(folders[drafter], RandomTrees(0), folders[target])
    outputs = llm.generate(prompts, params)
    assert outputs == expected
    assert llm.generate(prompts[1], params[1]) == expected[1:2]
    assert sum(output.stats.drafted for output in outputs) > 50


@pytest.mark.parametrize("runs_on", ["auto", "pytorch", "graphs"])
def test_with_every_method(make, folders, tmp_path, monkeypatch, runs_on):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", runs_on)
    shapes = scorer_shapes(tiny.SIZES["hidden_size"], 0)
    save_scorer(tmp_path / "scorer.safetensors", {name: torch.full(shape, 0.01) for name, shape in shapes.items()}, {})
    (prompts, params), model = requests("digit groups"), folders["digit groups"]
    expected = [each.token_ids for each in make("lookup", "plain", model).generate(prompts[:3], params[:3])]
    for method in sorted(METHODS.keys() - {"plain", "taps"} | {f"taps:scorer={tmp_path}/scorer.safetensors"}):
        outputs = make(folders["metaspace"], method, model).generate(prompts[:3], params[:3])
        assert [each.token_ids for each in outputs] == expected
        assert sum(output.stats.drafted for output in outputs) > 0


def test_a_reused_prefix_gives_the_same_drafts_for_less_prefill(make, folders, monkeypatch):
    cold, warm = (make(folders["unigram"], "chain:depth=3", folders["digit groups"]) for _ in range(2))
    internals.engine(warm).reuse_prefixes(4)
    text, params = ids("digit groups", random_text(50, 60)), SamplingParams(max_tokens=8, ignore_eos=True)
    warm.generate(text[:-5], params)
    small, rows = internals.loaded(warm).drafter.small, []
    model = small.model

    class Counting:
        config = model.config

        def __call__(self, batch, cache):
            rows.append(len(batch.flat().tokens))
            return model(batch, cache)

    monkeypatch.setattr(small, "model", Counting())
    [output], [expected] = warm.generate(text, params), cold.generate(text, params)
    assert (output, output.stats.drafted) == (expected, expected.stats.drafted)
    assert output.stats.reused_tokens >= len(text) - 6
    assert rows[0] < 2 * PAGE_SIZE < len(text)


def test_a_small_cache_changes_nothing(make, folders, monkeypatch):
    prompts, params = requests("metaspace")
    expected = make("lookup", "plain", folders["metaspace"]).generate(prompts, params)
    internals.limit_caches(monkeypatch, drafter=3)
    llm = make(folders["single digits"], RandomTrees(1), folders["metaspace"])
    assert llm.generate(prompts, params) == expected
    assert internals.loaded(llm).drafter.small.cache.pool.used == 0


def test_under_a_grammar(make, folders):
    def answer(llm):
        constraint = internals.vocabulary(llm).compile({"type": "array", "items": {"type": "integer"}, "minItems": 9})
        params = SamplingParams(max_tokens=30, temperature=1, seed=0)
        return internals.run(llm, [internals.inputs(llm).generation([5, 6], params, constraint=constraint)])

    [output] = answer(make(folders["metaspace"], "ddtree", folders["digit groups"]))
    assert [output] == answer(make("lookup", "plain", folders["digit groups"]))
    assert output.text.startswith("[")


def test_a_drafter_with_a_short_context_keeps_within_it(make, folders, tmp_path):
    sizes = {"vocab_size": SIZE, "max_position_embeddings": 256, "eos_token_id": None}
    drafter = tiny_tokenizers.write(tiny.write_model(tmp_path, "gpt2", **sizes), "single digits")  # learned positions
    prompts, params = requests("digit groups")
    outputs = make(drafter, "chain", folders["digit groups"]).generate(prompts, params)
    assert outputs == make("lookup", "plain", folders["digit groups"]).generate(prompts, params)
    assert outputs[-1].stats.drafted > 0


def test_a_tokenizer_that_loses_text_is_refused(make, target_copy):
    words = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(target_copy)
    with pytest.raises(DraftwoodError, match="neither byte-level BPE nor SentencePiece"):
        make(target_copy)


def test_real_models_with_different_tokenizers(smollm, costs):
    prompt, params = "The first ten prime numbers are 2, 3, 5,", SamplingParams(max_tokens=24, temperature=0)
    [output] = LLM(smollm, "distilgpt2", "ddtree", device="cpu", costs=costs).generate(prompt, params)
    assert [output] == LLM(smollm, method="plain", device="cpu").generate(prompt, params)
    assert output.stats.tokens_per_round > 1.4
