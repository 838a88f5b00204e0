import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import internals
import numpy as np
import peft
import pytest
import tiny
import torch
from command import call, start
from filelock import FileLock
from safetensors.torch import load_file

from draftwood import LLM, DraftwoodWarning, SamplingParams
from draftwood.bench import load_prompts
from draftwood.cli.charts import draw_losses
from draftwood.cli.train import report_verdict
from draftwood.core.drafting import Level, Query
from draftwood.drafters.base import DraftRequest
from draftwood.drafters.lookup import LookupDrafter
from draftwood.engine.engine import Engine
from draftwood.loading.source import ModelSource
from draftwood.loading.suggestions import Suggestion
from draftwood.text.prompt_files import FilePrompt
from draftwood.train.built_in_prompts import built_in_prompts
from draftwood.train.checkpoint import RunFolder
from draftwood.train.dataset import Answer, AnswerStore, Dataset
from draftwood.train.distributed import World
from draftwood.train.evaluation import Comparison, compare_with_auto, time_limit
from draftwood.train.loss import ExampleBuilder
from draftwood.train.prompts import EncodedPrompt, mix_prompts
from draftwood.train.settings import TrainingConfig
from draftwood.train.students import choose_aux_layers
from draftwood.train.trainer import Trainer

KINDS = ("domino", "dflash", "eagle3")
PROMPTS = ["red fox", "a blue jay", "seven toads", "one more"]
TOKENS = 24


@pytest.fixture
def arguments(target, tmp_path):
    data = tmp_path / "prompts.txt"
    data.write_text("\n".join(PROMPTS))

    def arguments(kind, *more, out="out", steps=3, model=target):
        places = ["--data", data, "--out", tmp_path / out, "--cache", tmp_path / "cache"]
        sizes = ["--max-tokens", TOKENS, "--block-size", 4, "--batch", 3, "--steps", steps]
        return ["train", kind, model, *places, *sizes, "--raw", "--device", "cpu", *more]

    return arguments


@pytest.fixture
def fixed_costs(monkeypatch):
    monkeypatch.setattr("draftwood.loading.loaded.machine_costs", lambda *_: tiny.COSTS)


@pytest.fixture
def comparable(arguments, fixed_costs, tmp_path, monkeypatch):
    """The arguments of a run that holds out five prompts, which is just enough to be compared."""
    monkeypatch.setattr("draftwood.train.run._HELD_OUT_EVERY", 2)
    (tmp_path / "ten.txt").write_text("\n".join(f"prompt {number}" for number in range(10)))
    return arguments("dflash", "--data", tmp_path / "ten.txt", "--max-tokens", 6, steps=1)


def record_of(tmp_path):
    return json.loads((tmp_path / "out/training.json").read_text())


def spy(monkeypatch, owner, name):
    """A list that gets the positional arguments of each call."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or real(*given, **named))
    return calls


def weights(folder):
    return load_file(folder / "model.safetensors")


def store_of(target, tmp_path):
    source = ModelSource(target)
    items = [EncodedPrompt(tuple(source.tokenizer.encode(prompt, 99)), "") for prompt in PROMPTS]
    return source, AnswerStore(tmp_path / "cache", source, choose_aux_layers(source.config), TOKENS, 0.0), items


@pytest.mark.parametrize("kind", KINDS)
def test_each_trainer_overfits_until_nearly_whole_blocks_are_accepted(kind, arguments, capsys, target, plain, tmp_path):
    status, out, _ = call(capsys, *arguments(kind, "--mlp-size", 256, "--learning-rate", 0.06, steps=150))
    assert status == 0
    assert "held-out" in out
    depth, params = 4 - (kind == "dflash"), SamplingParams(max_tokens=TOKENS, temperature=0)
    outputs = LLM(target, tmp_path / "out", f"chain:depth={depth}", "cpu", "float32").generate(PROMPTS, params)
    assert outputs == plain.generate(PROMPTS, params)
    held_out, *learned = sorted((each.stats for each in outputs), key=lambda stats: stats.tokens_per_round)
    # Not all: the labels are distributions, and a random target has near-ties.
    share = sum(stats.accepted for stats in learned) / sum(stats.drafted for stats in learned)
    assert share >= 0.8
    assert held_out.accepted < 0.3 * held_out.drafted
    assert record_of(tmp_path)["held_out"][0]["chain"] == pytest.approx(held_out.tokens_per_round, abs=0.11)


@pytest.mark.parametrize("kind", KINDS)
def test_training_and_inference_give_the_same_logits(kind, backend, arguments, capsys, target, tmp_path):
    assert call(capsys, *arguments(kind, *(["--draft-vocab-size", 200] * (kind == "eagle3"))))[0] == 0
    source, store, items = store_of(target, tmp_path)
    settings = TrainingConfig(kind, block_size=4, draft_vocab_size=200 * (kind == "eagle3")).sized_for(source.config)
    trainer = Trainer(source, settings, Dataset(store, items, 0), World(torch.device("cpu")))
    tensors = {name: each.detach().bfloat16().float() for name, each in trainer.tensors.items()}
    student, answer = trainer.student, store.load(items[0].tokens)
    RunFolder(tmp_path / "fresh").save_drafter(student.raw_config, tensors | student.fixed_tensors())
    example = trainer.example_builder.make(answer, torch.Generator())
    trained = student.logits(tensors, example)[-1].log_softmax(-1).numpy()

    loaded = internals.load(source, tmp_path / "fresh", dtype="float32")
    drafter, tokens, query = loaded.drafter, answer.tokens.tolist(), Query(len(example.sampled_vocab), candidates=0)
    for row in (0, 5, 11):
        anchor, state = int(example.anchors[row]), drafter.open()
        drafter.observe(
            state, tokens[:anchor], loaded.target.backend.from_host(answer.features[:anchor].float().numpy())
        )
        requests = [DraftRequest(tokens[: anchor + 1], state, 8)]
        for depth, expected in enumerate(trained[row]):
            level = Level(
                np.array([[tokens[anchor + 1 : anchor + 1 + depth]]]), np.zeros((1, 1), int), np.ones((1, 1), bool)
            )
            children = drafter.expand(requests, level, query) if depth else drafter.begin(requests, query)
            order = children.tokens[0, 0].argsort()
            assert children.tokens[0, 0, order].tolist() == example.sampled_vocab.tolist()
            np.testing.assert_allclose(children.logprobs[0, 0, order], expected, atol=2e-4)


def test_stored_answers_hold_the_targets_own_tokens_and_features(arguments, capsys, target, tmp_path):
    from transformers import AutoModelForCausalLM

    assert call(capsys, *arguments("dflash"))[0] == 0
    _, store, items = store_of(target, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    for item in items:
        answer = store.load(item.tokens)
        with torch.no_grad():
            output = model(answer.tokens[None, :-1], output_hidden_states=True)
        best = output.logits[0, answer.prompt_length - 1 :].log_softmax(-1).topk(16)
        assert answer.top_tokens[:, 0].tolist() == answer.tokens[answer.prompt_length :].tolist()
        torch.testing.assert_close(answer.logprobs, best.values, atol=1e-3, rtol=0)
        expected = torch.cat([output.hidden_states[layer][0] for layer in store.aux_layers], 1)
        torch.testing.assert_close(answer.features.float(), expected, atol=1e-3, rtol=1e-2)


def test_a_killed_and_resumed_run_equals_an_unbroken_one(arguments, capsys, tmp_path, monkeypatch):
    assert call(capsys, *arguments("domino", out="whole", steps=40))[0] == 0
    broken = arguments("domino", "--save-seconds", 0, steps=40)
    with start(*broken, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        log = tmp_path / "out" / "loss.csv"
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 4):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 3 < RunFolder(tmp_path / "out").record().step < 40
    next((tmp_path / "cache").glob("*/*.safetensors")).unlink()
    monkeypatch.setattr("draftwood.cli.train.draw_losses", draw_losses)
    assert call(capsys, *broken)[0] == 0
    assert (tmp_path / "out/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
    files = ["README.md", "config.json", "loss.csv", "loss.png", "model.safetensors", "training.json"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == files


def test_two_processes_on_gloo_match_one(arguments, capsys, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "-m", "draftwood", *map(str, arguments("domino", out="two", steps=6))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("held-out") == done.stdout.count("the automatic drafter") == 1
    assert call(capsys, *arguments("domino", steps=6))[0] == 0
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "out"), atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("writes", [2, 6, 10, 12, 13])
def test_a_full_disk_is_named_and_loses_nothing(writes, arguments, capsys, tmp_path):
    """The disk fills at the answers, the checkpoints, the drafter's files, the card and the record."""
    left = iter(range(writes))

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        status, _, err = call(capsys, *arguments("dflash", "--save-seconds", 0))
    assert status == 1
    assert "No space left on device" in err.splitlines()[-1]
    kept = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").glob("*/*")}
    assert len(kept) == min(writes, len(PROMPTS))
    assert call(capsys, *arguments("dflash"))[0] == call(capsys, *arguments("dflash", out="whole"))[0] == 0
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_finished_run_is_neither_repeated_nor_overwritten(arguments, capsys, tmp_path):
    first = call(capsys, *arguments("dflash"))
    written = (tmp_path / "out/model.safetensors").stat().st_mtime_ns
    assert call(capsys, *arguments("dflash"))[:2] == first[:2]
    for other, cause in [(arguments("domino"), "kind dflash"), (arguments("dflash", steps=9), "steps 3")]:
        status, _, err = call(capsys, *other)
        assert status == 1
        assert cause in err
    assert (tmp_path / "out/model.safetensors").stat().st_mtime_ns == written


def test_minutes_end_a_run_that_has_steps_left(arguments, capsys, tmp_path):
    assert call(capsys, *arguments("eagle3", "--minutes", 0.005, steps=10**9))[0] == 0
    assert 0 < record_of(tmp_path)["steps"] < 10**9


def test_bad_input_is_refused_with_its_cause(arguments, capsys, target_copy, tmp_path):
    def refusal(*words):
        status, _, err = call(capsys, *words)
        assert status == 1
        return err.splitlines()[-1]

    (tmp_path / "rows.jsonl").write_text('{"prompt": "fine"}\n{"prompt": "cut\n')
    assert "line 2" in refusal(*arguments("domino", "--data", tmp_path / "rows.jsonl"))
    (tmp_path / "one.txt").write_text("same\nsame\n")
    assert "needs 2" in refusal(*arguments("domino", "--data", tmp_path / "one.txt"))
    assert "no --gru-size" in refusal(*arguments("dflash", "--gru-size", 8))
    assert "at most the model's 259" in refusal(*arguments("eagle3", "--draft-vocab-size", 300))
    assert "already holds a config.json" in refusal(*arguments("domino", out=target_copy))
    (tmp_path / "loss.csv").write_text("Of another program")
    assert "already holds a loss.csv" in refusal(*arguments("domino", out=tmp_path))
    with FileLock(tmp_path / "out" / ".lock"):
        assert "Another run" in refusal(*arguments("domino"))
    (tmp_path / "out" / "state.safetensors").write_bytes(b"cut")
    assert "Delete its folder to train from the start" in refusal(*arguments("domino"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=10))
        assert "The answers need" in refusal(*arguments("domino", out="other"))


def test_the_card_records_the_run_and_keeps_text_as_text(arguments, capsys, tmp_path):
    rows = [{"prompt": prompt, "category": "<b>a|b</b>"} for prompt in PROMPTS]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    assert call(capsys, *arguments("domino", "--data", tmp_path / "rows.json", "--credit", "By [us](x)\n# Hi"))[0] == 0
    card = (tmp_path / "out/README.md").read_text()
    assert r"| \<b\>a\|b\</b\> | 1 |" in card
    assert r"Data: By \[us\](x) \# Hi" in card
    assert "--data rows.json" in card
    assert "| gru_size | 32 |" in card


def test_changed_weights_get_new_answers(target_copy, tmp_path):
    before = store_of(target_copy, tmp_path)[1].folder
    assert store_of(tiny.write_model(target_copy, seed=1), tmp_path)[1].folder != before


def test_a_large_category_does_not_drown_the_others():
    items = [
        FilePrompt([{"content": f"{number} of {size}"}], str(size), "")
        for size in (6400, 400)
        for number in range(size)
    ]
    order = mix_prompts(items + items[:9], seed=3)
    assert sorted(map(repr, order)) == sorted(map(repr, items))
    assert Counter(item.category for item in order[:500]) == {"6400": 400, "400": 100}


def test_the_sampled_vocabulary_estimates_the_whole_softmax_without_bias():
    random = torch.Generator().manual_seed(0)
    counts, logits = 1e4 / torch.arange(1, 20001), torch.randn(20000, generator=random)
    top_tokens = torch.randint(20000, (3, 16), generator=random)
    answer = Answer(torch.arange(5), torch.zeros(4, 1), top_tokens, torch.full((3, 16), -3.0))
    examples = [ExampleBuilder(counts, torch.arange(20000), 2, 2).make(answer, random) for _ in range(100)]
    assert max(len(each.sampled_vocab) for each in examples) < 1300
    sums = [(logits[each.sampled_vocab] + each.logit_offsets).exp().sum() for each in examples]
    assert float(torch.stack(sums).mean()) == pytest.approx(float(logits.exp().sum()), rel=0.03)
    assert examples[0].sampled_vocab[examples[0].labels[0]].equal(top_tokens[1:])
    assert examples[0].label_probs.sum(-1).round().tolist() == [[1, 1], [1, 0]]  # the last lies past the answer's end


@pytest.mark.parametrize("kind", KINDS)
def test_mixed_precision_as_on_a_gpu_gives_nearly_the_same_loss(kind, arguments, capsys, target, tmp_path):
    assert call(capsys, *arguments(kind))[0] == 0
    source, store, items = store_of(target, tmp_path)
    settings = replace(TrainingConfig(kind), block_size=4).sized_for(source.config)
    trainer = Trainer(source, settings, Dataset(store, items, 0), World(torch.device("cpu")))
    example = trainer.example_builder.make(store.load(items[0].tokens), torch.Generator())
    with torch.autocast("cpu", torch.bfloat16):
        rounded = example.losses(trainer.student.logits(trainer.tensors, example)[-1])
    rounded.sum().backward()
    torch.testing.assert_close(
        rounded, example.losses(trainer.student.logits(trainer.tensors, example)[-1]), atol=0, rtol=0.02
    )


def test_a_run_knows_its_models_weights_and_its_home_folder(arguments, capsys, target_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    words = arguments("dflash", "--out=~/v1.0", model=target_copy, steps=1)
    assert call(capsys, *words)[0] == 0
    assert "~/v1.0" in json.loads((tmp_path / "v1.0" / "training.json").read_text())["command"]
    tiny.write_model(target_copy, noise=0.01)
    assert "other weights" in call(capsys, *words)[2]


def test_a_run_with_lora_is_compared_once_on_prompts_it_never_saw(comparable, capsys, target, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    adapter = peft.LoraConfig(r=2, init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(target), adapter).save_pretrained(tmp_path / "lora")
    words = [*comparable, "--lora", tmp_path / "lora"]
    loads, datasets = spy(monkeypatch, ModelSource, "load"), spy(monkeypatch, Dataset, "__init__")
    added = spy(monkeypatch, Engine, "add")
    status, out, _ = call(capsys, *words)
    assert status == 0
    assert "Unclear whether it beats lookup" in out
    assert "only 5 and 25 were timed" in out
    assert [bool(source.adapter) for source, _ in loads] == [True, True]  # to answer, and for all the measuring
    assert [pair[::2] for pair in record_of(tmp_path)["comparison"]["pairs"]] == [[5, 5]] * 5
    timed = {tuple(request.tokens[: request.stats.prompt_tokens]) for _, request in added[-10:]}
    assert len(timed - {item.tokens for item in datasets[0][2]}) == 5
    assert call(capsys, *words)[:2] == (0, out)
    assert len(loads) == 2
    record = record_of(tmp_path)
    record["comparison"]["pairs"][0][0] = 500
    (tmp_path / "out/training.json").write_text(json.dumps(record))
    assert "only 5 and 25 were timed" in call(capsys, *words)[1]


def test_prompts_that_the_minutes_left_unanswered_are_compared_on(arguments, fixed_costs, capsys, tmp_path):
    (tmp_path / "many.txt").write_text("\n".join(f"prompt {number}" for number in range(9)))
    words = arguments("dflash", "--data", tmp_path / "many.txt", "--max-tokens", 4, steps=1)
    assert "and this run has 1" in call(capsys, *words, "--limit", 4, "--out", tmp_path / "few")[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("draftwood.train.run._ANSWERING_SHARE", 0)  # so only those four have answers
        assert "tokens/s" in call(capsys, *words, "--minutes", 1)[1]
    assert record_of(tmp_path)["unseen_prompts"] == [0, 4, 5, 6, 7, 8]


def test_the_drafters_take_turns_on_real_passes_until_the_time_is_up(target, similar, fixed_costs, monkeypatch):
    loaded, prompts = internals.load(target, similar), [[number, 7, 8] for number in range(1, 50)]
    monkeypatch.setattr("draftwood.train.evaluation.time", SimpleNamespace(monotonic=count().__next__))
    added, predictions = spy(monkeypatch, Engine, "add"), spy(monkeypatch, LookupDrafter, "observe_target")
    steps = spy(monkeypatch, Engine, "step")  # each takes a second on that clock
    comparison = compare_with_auto(loaded, [9], prompts, SamplingParams(max_tokens=8, temperature=1, seed=0), 100)
    assert len(steps) <= 100
    assert 3 < len(comparison.pairs) == len(added) // 2 - 2 < len(prompts)  # less the warm-up and the unfinished one
    assert predictions
    (ours, first), (theirs, second) = added[2:4]
    assert (ours.drafter, theirs.drafter.name, first.tokens) == (loaded.drafter, "lookup", second.tokens)
    assert comparison.pairs[0] == [7, first.stats.decode_seconds, 7, second.stats.decode_seconds]
    assert [engine for (engine,) in steps if engine in (ours, theirs)][:4] == [ours, theirs, ours, theirs]
    assert theirs.drafter is not added[1][0].drafter  # it has learned nothing from the warm-up
    assert [time_limit(minutes) for minutes in (1, 20, 600)] == [30, 60, 180]


@pytest.mark.parametrize(
    ("ratios", "finding", "advice"),
    [
        ([1.3, 1.4, 1.2, 1.3, 1.5], "Faster than lookup", "Use it with --drafter 'my drafter'"),
        ([0.7, 0.8, 0.7, 0.9, 0.8], "Slower than lookup", "Keep the automatic drafter"),
        ([1.6, 0.8, 1.5, 0.9, 1.3], "within the noise", "Nothing shows"),
        ([1.01] * 9, "within the noise", "Nothing shows"),
        ([2.0] * 4, "only 4 and 200 were timed", "Nothing shows"),
        ([], "only 0 and 0 were timed", "Nothing shows"),
    ],
)
def test_the_advice_follows_the_verdict(ratios, finding, advice, capsys):
    pairs = [[50, 1.0, 50, ratio] for ratio in ratios]
    report_verdict(lambda: Comparison("lookup", [], "a machine", 51, pairs), "my drafter")
    out, err = capsys.readouterr()
    assert finding in out
    assert err.splitlines()[-1].startswith(advice)


@pytest.mark.parametrize(
    ("error", "status", "cause"), [(MemoryError, 0, "failed: out of memory"), (KeyboardInterrupt, 130, "interrupted")]
)
def test_a_failed_comparison_loses_nothing_and_is_repeated(error, status, cause, comparable, capsys, tmp_path):
    def fail(*_):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LookupDrafter, "observe_target", fail)
        result = call(capsys, *comparable)
    assert result[0] == status
    assert cause in result[2].splitlines()[-1]
    assert "comparison" not in record_of(tmp_path)
    written = (tmp_path / "out/model.safetensors").stat().st_mtime_ns
    assert "on 5 unseen prompts" in call(capsys, *comparable)[1]
    assert (tmp_path / "out/model.safetensors").stat().st_mtime_ns == written


def test_a_rival_that_cannot_be_loaded_is_named_and_tried_again(comparable, capsys, similar, tmp_path, monkeypatch):
    rival = tmp_path / "rival"
    monkeypatch.setattr("draftwood.loading.drafter_choice.suggestions", lambda *_: [Suggestion(str(rival), "why")])
    with pytest.warns(DraftwoodWarning, match="Not drafting with"):
        _, out, err = call(capsys, *comparable)
    assert "lookup, the automatic drafter" in out
    assert f"Not compared with {rival}" in err
    assert "Use it with" not in err
    shutil.copytree(similar, rival)
    assert f"{rival}, the automatic drafter" in call(capsys, *comparable)[1]


@pytest.mark.parametrize(
    ("unrecorded", "verdict"),
    [
        (["comparison_checksum"], "only 5 and 25 were timed"),
        (["comparison_checksum", "comparison", "unseen_prompts"], "this run has 0 on record"),
    ],
    ids=["before checksums", "before the comparison"],
)
def test_an_earlier_releases_report_opens_whole(unrecorded, verdict, comparable, capsys, tmp_path, monkeypatch):
    table, _ = call(capsys, *comparable)[1].split("Unclear")
    record = {name: value for name, value in record_of(tmp_path).items() if name not in unrecorded}
    del record["identity"]["checkpoint"]
    (tmp_path / "out/training.json").write_text(json.dumps(record))
    files = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    loads = spy(monkeypatch, ModelSource, "load")
    status, out, _ = call(capsys, *comparable)
    assert (status, out.startswith(table), verdict in out, loads) == (0, True, True, [])
    assert files == {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert "the seed 0" in call(capsys, *comparable, "--seed", 1)[2]


def test_it_has_prompts_of_its_own(arguments, capsys, tmp_path):
    words = arguments("dflash", "--limit", 4)
    del words[3:5]  # --data
    assert call(capsys, *words)[0] == 0
    assert "built-in prompts" in (tmp_path / "out" / "README.md").read_text()
    texts = {each.messages[0]["content"] for each in built_in_prompts()}
    assert len(texts) > 1000
    assert texts.isdisjoint(each.messages[0]["content"] for each in load_prompts(Path("standard")) + load_prompts(None))
