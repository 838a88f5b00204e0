"""Draft networks: every public layout, their state after side branches, and wrong checkpoints."""

import shutil

import drafts
import internals
import numpy as np
import pytest
import tiny
import torch
from draft_reference import Reference
from fake_drafters import RandomTrees
from safetensors.torch import load_file, save_file

from draftwood import LLM, DraftRequest, DraftwoodError, Method, Query, SamplingParams, Tree
from draftwood.drafters.lookup import LookupDrafter
from draftwood.methods import parse_method
from draftwood.models.draft.block import parse_block
from draftwood.models.registry import family_config

TOKENS = np.random.default_rng(0).integers(256, size=300).tolist()  # longer than one prefill chunk
KINDS = ["dflash", "domino", "dspark", "eagle3"]


def scored_paths(tree):
    return dict(zip(map(tuple, tree.paths()), tree.logprobs, strict=True))


@pytest.mark.parametrize("layout", drafts.LAYOUTS)
def test_layouts_match_a_plain_reference(make, backend, target, networks, layout):
    llm = make(networks[layout], "chain", dtype="float32")
    for tokens in (TOKENS[:2], TOKENS):
        chain, logprobs = Reference(target, networks[layout], tokens).chain()
        tree = llm.draft(tokens)
        assert tree.paths()[-1] == list(chain)
        assert tree.logprobs == pytest.approx(np.cumsum(logprobs), abs=2e-3)


@pytest.mark.parametrize("layout", KINDS)
def test_an_int8_drafter_drafts_much_the_same(make, networks, layout):
    exact, rough = (make(networks[layout], "ddtree:budget=8,depth=1", dtype=dtype) for dtype in ("float32", "auto"))
    pairs = [[scored_paths(llm.draft(TOKENS[:length])) for llm in (exact, rough)] for length in range(5, 25)]
    assert np.mean([len(ours.keys() & theirs.keys()) for ours, theirs in pairs]) > 6.5
    assert any(ours != theirs for ours, theirs in pairs)


class SideBranches(Method):
    """Lets a real method draft, then verifies the true text behind decoys, with pauses in the drafting."""

    def __init__(self, inner, texts):
        self.inner, self.texts, self.random, self.drafted = inner, texts, np.random.default_rng(0), []

    def build(self, round):
        if self.random.random() < 0.7:
            self.inner.build(round)  # a round may begin twice
            self.drafted += zip([list(each.tokens) for each in round.requests], self.inner.build(round), strict=True)
        return [self.tree(list(request.tokens)) for request in round.requests]

    def tree(self, text):
        whole = next(each for each in self.texts if each[: len(text)] == text)
        tokens, parents, depths = [text[-1]], [-1], [0]
        for token in whole[len(text) :][: self.random.integers(6)]:
            parents += [len(tokens) - 1] * 3
            tokens += [(token + 1) % 256, (token + 2) % 256, token]
            depths += [depths[-1] + 1] * 3
        return Tree(*map(np.array, (tokens, parents, depths)), np.zeros(len(tokens)), np.zeros(len(tokens)))


@pytest.mark.parametrize("drafter", [*KINDS, "dflash2", "dspine", "similar", "lookup"])
def test_after_side_branches_the_state_equals_a_fresh_one(plain, make, backend, every_drafter, drafter, monkeypatch):
    prompts, params = (
        [TOKENS[:1], TOKENS[5:36], TOKENS[9:17], TOKENS[20:]],
        SamplingParams(max_tokens=30, ignore_eos=True),
    )
    monkeypatch.setattr(LookupDrafter, "target_top_k", 0)  # recycling is meant to outlast its round
    expected = [output.token_ids for output in plain.generate(prompts, params)]
    method = SideBranches(parse_method("dominotree:budget=10"), list(map(list.__add__, prompts, expected)))
    outputs = make(every_drafter[drafter], method).generate(prompts, params)
    assert [output.token_ids for output in outputs] == expected
    assert all(output.stats.tokens_per_round > 2 for output in outputs)
    fresh = make(every_drafter[drafter], "dominotree:budget=10")

    def answer_length(tokens):
        return len(tokens) - len(next(each for each in prompts if tokens[: len(each)] == each))

    # Later, max_tokens cuts the tree short.
    compared = [(tokens, tree) for tokens, tree in method.drafted if answer_length(tokens) < 20]
    assert len(compared) > 10
    for tokens, tree in compared:
        assert scored_paths(tree) == pytest.approx(scored_paths(fresh.draft(tokens)), abs=2e-3)


@pytest.mark.parametrize("layout", KINDS)
@pytest.mark.parametrize("method", ["random", "dominotree"])
def test_a_full_drafter_cache_only_stops_the_drafting(plain, make, networks, layout, method, monkeypatch):
    internals.limit_caches(monkeypatch, drafter=3)
    prompts, params = [TOKENS[:20], TOKENS[:200], TOKENS[3:30]], SamplingParams(max_tokens=50, ignore_eos=True)
    llm = make(networks[layout], RandomTrees(0) if method == "random" else method)
    outputs = llm.generate(prompts, params)
    assert outputs == plain.generate(prompts, params)
    assert [output.stats.drafted > 0 for output in outputs[:2]] == [True, False]
    assert internals.loaded(llm).drafter.cache.pool.used == 0


@pytest.mark.parametrize("drafter", [*KINDS, "dflash2", "dspine", "similar"])
def test_a_backlog_is_reported_and_a_batch_clears_it_over_several_rounds(every_drafter, target, drafter, monkeypatch):
    model = internals.load(target, every_drafter[drafter])
    monkeypatch.setattr(model.target.backend, "prefill_rows", 100)
    drafter, query = model.drafter, Query(top_k=3)

    def request(tokens):
        state = drafter.open()
        drafter.observe(state, tokens[:-1], model.runner.features(tokens[:-1], drafter.feature_layers))
        return DraftRequest(tokens, state, 4)

    requests, backlogs, skipped = [request(TOKENS), request(TOKENS[:9])], [], []
    for _ in range(3):
        backlogs.append([drafter.backlog(each) // 100 for each in requests])
        children = drafter.begin(requests, query)
        skipped.append((children.logprobs[:, 0, 0] == -np.inf).tolist())
    assert (backlogs, skipped) == ([[2, 0], [1, 0], [0, 0]], [[True, False], [True, False], [False, False]])
    assert np.array_equal(children.logprobs[0], drafter.begin([request(TOKENS)], query).logprobs[0])


@pytest.mark.parametrize("method", ["auto", "cast"])
@pytest.mark.parametrize("drafter", ["domino", "eagle3", "similar", "lookup"])
def test_asking_for_a_draft_changes_no_later_round(make, every_drafter, drafter, method):
    def trees(meddle):
        llm, built = make(every_drafter[drafter], method), []
        engine = internals.engine(llm)
        engine.add(
            internals.inputs(llm).generation(TOKENS[:9] * 3, SamplingParams(max_tokens=50, ignore_eos=True)).request
        )
        while engine.busy:
            built += [tree.paths() for tree in engine.step().trees]
            for length in (5, 30, 70) * meddle:
                llm.draft(TOKENS[:length])
        assert len(built) > 3
        return built

    assert trees(meddle=True) == trees(meddle=False)


def test_a_flat_eagle3_pickle_is_known_by_its_tensors(make, tmp_path):
    def whole_vocabulary(config, tensors):
        del config["draft_vocab_size"], tensors["d2t"], tensors["t2d"]
        tensors["lm_head.weight"] = torch.eye(drafts.V, drafts.H)

    folder = drafts.write_drafter(tmp_path, "eagle3", whole_vocabulary)
    expected = make(folder).draft(TOKENS).paths()
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert len(expected) == 8
    assert make(folder).draft(TOKENS).paths() == expected


def nested(**changes):
    return lambda config, _: config["dflash_config"].update(changes)


def top(**changes):
    return lambda config, _: config.update(changes)


@pytest.mark.parametrize(
    ("layout", "edit", "message"),
    [
        ("dflash", lambda _, tensors: tensors.pop("norm.weight"), "norm.weight is missing"),
        ("dflash", lambda _, tensors: tensors.update(stray=torch.ones(1)), "stray is unexpected"),
        ("domino", nested(emb_dim=5), r"embed_proj.0.weight has shape \[13, 81\], not \[5, 81\]"),
        ("early domino", nested(projector_type=None), "embed_proj.0.weight is unexpected"),
        ("dflash", nested(future=False), "sets future, which"),
        ("dflash", nested(rope_theta=7), "sets rope_theta, which"),
        ("dflash", nested(attention_mode="mla"), "sets attention_mode to 'mla'"),
        ("deepseek dspark", top(residual_multiplier=0.5), "sets residual_multiplier, which"),
        ("speculators", top(final_logit_softcapping=30), "sets final_logit_softcapping, which"),
        ("speculators", top(layer_types=["chunked_attention"]), "layer type 'chunked_attention' is unsupported"),
        ("eagle3", top(eagle_config={"parallel_draft_step": 2}), "sets parallel_draft_step to 2"),
        ("eagle3", top(target_layer_ids=[0, 1, 1]), "sets target_layer_ids, which"),
        ("domino", nested(projector_type="future"), "Unknown projector_type 'future'"),
        ("domino", nested(gru_hidden_dim="wide"), "gru_hidden_dim must be a whole number"),
        ("dflash", nested(mask_token_id=drafts.V), "mask_token_id must be"),
        ("dflash", nested(target_layer_ids=[0, 2]), r"another model: it reads the layers \[0, 2\]"),
        ("dflash", nested(target_layer_ids=3), "must be a list"),
        ("dflash", top(num_target_layers=36), "another model: it expects a depth of 36"),
        ("dflash", top(hidden_size=64), "another model: it expects a hidden size of 64"),
        ("dflash", top(layer_types=["sliding_attention"] * 2), "sliding_window must be"),
        ("dflash", top(layer_types=["linear_attention"] * 2), "layer type 'linear_attention' is unsupported"),
        ("dflash", nested(attention_sink_bias=True), "sets attention_sink_bias"),
        ("dflash", nested(inject_layer_ids=[1]), "inject_layer_ids"),
        ("dflash", top(partial_rotary_factor=0.5), "sets partial_rotary_factor"),
        ("dflash", top(rope_parameters={"partial_rotary_factor": 0.5}), "sets partial_rotary_factor"),
        ("dflash2", nested(conv_group_size=7), "conv_group_size must divide"),
        ("speculators dflash", lambda _, tensors: tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
        ("speculators dflash", top(speculators_model_type="xpress"), "Unknown speculators_model_type 'xpress'"),
        ("deepseek dspark", top(model_type="gemma4_text"), "layers of the model_type 'gemma4_text'"),
        ("deepseek eagle3", top(num_target_layers=36), "another model: it expects a depth of 36"),
        ("deepseek eagle3", top(architectures=None), "is an EAGLE-3 in a layout of its own"),
        ("dspark", nested(markov_head_type="rnn"), "Unknown markov_head_type 'rnn'"),
        ("eagle3", top(vocab_size=300), "another model: it expects a vocabulary of 300"),
        ("eagle3", top(target_hidden_size=64), "another model"),
        ("eagle3", top(num_hidden_layers=2), "has 2 layers"),
        ("eagle3", lambda _, tensors: tensors.pop("d2t"), "d2t is missing"),
        ("eagle3", lambda _, tensors: tensors.update(d2t=tensors["d2t"].float()), "integer offsets"),
        ("eagle3", lambda _, tensors: tensors.update(d2t=tensors["t2d"].nonzero()[:, 0]), "integer offsets"),
        ("speculators", top(speculators_model_type="medusa"), "Unknown speculators_model_type"),
    ],
)
def test_a_wrong_checkpoint_is_named_at_load(make, tmp_path, layout, edit, message):
    with pytest.raises(DraftwoodError, match=message):
        make(drafts.write_drafter(tmp_path, layout, edit))


@pytest.mark.parametrize(
    ("layout", "edit"),
    [
        ("dspark", nested(attention_mode="gqa", confidence_head_alpha=1.0, pure_draft_prefix_len=0)),
        ("deepseek dspark", top(num_anchors=512, initializer_range=0.02, attention_dropout=0.1, pad_token_id=3)),
        ("eagle3", top(sliding_window=2, use_sliding_window=False, target_model_type="gemma3_text", ttt_length=7)),
    ],
)
@pytest.mark.filterwarnings("error::draftwood.DraftwoodWarning")
def test_keys_that_change_nothing_are_accepted(make, networks, tmp_path, layout, edit):
    drafted = make(drafts.write_drafter(tmp_path, layout, edit)).draft(TOKENS[:20])
    assert scored_paths(drafted) == scored_paths(make(networks[layout]).draft(TOKENS[:20]))


@pytest.mark.parametrize("kind", ["auto", "pytorch", "graphs"])
@pytest.mark.parametrize(
    ("layout", "window"),
    [
        ("speculators", top(transformer_layer_config=drafts.EAGLE_LAYER | drafts.EAGLE_WINDOW)),
        ("deepseek eagle3", top(**drafts.EAGLE_WINDOW)),
        ("eagle3", top(sliding_window=5, use_sliding_window=True)),
    ],
)
def test_an_eagle3_keeps_to_its_window(make, target, tmp_path, monkeypatch, layout, window, kind):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", kind)
    folder = drafts.write_drafter(tmp_path, layout, window)
    chain, logprobs = Reference(target, folder, TOKENS[:40]).chain()
    tree = make(folder, "chain", dtype="float32").draft(TOKENS[:40])
    assert tree.paths()[-1] == list(chain)
    assert tree.logprobs == pytest.approx(np.cumsum(logprobs), abs=2e-3)


def test_a_draft_network_takes_no_adapter(make, tmp_path):
    folder = drafts.write_drafter(tmp_path, "dflash")
    (folder / "adapter_config.json").write_text("{}")
    save_file({"base_model.model.fc.lora_A.weight": torch.ones(8, 120)}, folder / "adapter_model.safetensors")
    with pytest.raises(DraftwoodError, match="takes no adapter"):
        make(folder)


def test_a_mask_embedding_is_refused(make, tmp_path):
    folder = drafts.write_drafter(tmp_path, "dflash")
    (folder / "mask_embedding.pt").touch()
    with pytest.raises(DraftwoodError, match=r"mask_embedding\.pt"):
        make(folder)


@pytest.mark.parametrize(
    ("outer", "inner", "masks"),
    [
        (drafts.SLIDING, {}, [(3, True), (0, False)]),
        (drafts.SLIDING | {"use_sliding_window": None}, {"swa_window_size": 7}, [(7, True), (0, False)]),
        (drafts.SLIDING | {"layer_types": None, "max_window_layers": 1}, {}, [(0, False), (3, True)]),
        (drafts.SLIDING | {"is_causal": True}, {"causal": False}, [(3, True), (0, True)]),
        (drafts.SLIDING, {"causal": False}, [(3, False), (0, False)]),
        (drafts.SLIDING, {"sliding_window_non_causal": True}, [(3, False), (0, False)]),
        (drafts.SLIDING, {"use_swa": True}, [(3, True), (0, False)]),
        ({"sliding_window": 3, "layer_types": ["full_attention"] * 2}, {"use_swa": True}, [(3, False), (3, False)]),
        ({"sliding_window": 3}, {"causal": True}, [(0, True), (0, True)]),
    ],
)
def test_each_spelling_gives_its_windows_and_causality(outer, inner, masks):
    raw = drafts.BLOCK | outer | {"dflash_config": drafts.NESTED | inner}
    layers = parse_block(raw, "drafter", family_config(drafts.BLOCK, "target")).backbone.layers
    assert [(layer.window, layer.causal) for layer in layers] == masks


@pytest.mark.parametrize(
    ("kind", "layout", "changes", "scale"),
    [
        ("qwen3.5", "dflash2", {}, 1.7),
        ("lfm2", "dspark", {}, 1),
        ("gemma3", "sliding dflash", {}, 1),  # as `draftwood train` stores one
        ("gemma3", "sliding dflash", {"transformers_version": "5.0"}, drafts.H**0.5),
        ("gemma3", "speculators dflash", {"transformers_version": "5.0"}, 1),
    ],
)
def test_block_drafters_read_hybrids_and_gemma(make, tmp_path, kind, layout, changes, scale):
    model = tiny.write_model(tmp_path / "target", **tiny.KINDS[kind])
    folder = drafts.write_drafter(tmp_path / "drafter", layout, top(num_target_layers=None, **changes))
    llm, reference = make(folder, "chain", model, dtype="float32"), Reference(model, folder, TOKENS[:40])
    reference.config["input_embedding_scale"] = scale
    chain, logprobs = reference.chain()
    tree = llm.draft(TOKENS[:40])
    assert tree.paths()[-1] == list(chain)
    assert tree.logprobs == pytest.approx(np.cumsum(logprobs), abs=2e-3)


def test_a_speculator_names_the_size_that_it_was_made_for(make, target, tmp_path):
    folder = drafts.write_drafter(
        tmp_path / "drafter", "speculators", top(speculators_config={"verifier": {"name_or_path": "Qwen/Qwen3-14B"}})
    )
    assert make(folder, model=shutil.copytree(target, tmp_path / "my-14b-tune")).draft(TOKENS).paths()
    with pytest.raises(DraftwoodError, match="another model: its config names Qwen/Qwen3-14B"):
        make(folder, model=shutil.copytree(target, tmp_path / "Qwen3-32B"))


def test_a_draft_network_is_refused_as_a_target(networks):
    with pytest.raises(DraftwoodError, match="is a drafter"):
        LLM(networks["domino"])
