"""What Draftwood keeps in its cache folder is checked before use."""

import json
import os
import shutil
import stat
from dataclasses import replace

import pytest
import tiny
from command import call
from safetensors.numpy import load_file, save_file

from draftwood import LLM, DraftwoodError, SamplingParams

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(model):
    [output] = LLM(model, method="plain", device="cpu").chat(HI, SamplingParams(max_tokens=8, logprobs=1))
    return output.stats.prompt_tokens, output.logprobs


def swap(first, second):
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rope_frequencies", lambda result: [0.5, *result[1:]]),
        ("resolve_tokenizer", lambda result: result | {"templates": "Well: " + result["templates"]}),
    ],
)
def test_a_changed_value_is_resolved_again(name, change, target, cache):
    expected = answer(target)
    [path] = cache.glob(f"resolved/{name}-*")
    original = path.read_bytes()
    tiny.edit_json(path, result=change(json.loads(original)["result"]))
    assert answer(target) == expected
    assert path.read_bytes() == original
    written = path.stat().st_ino
    assert (answer(target), path.stat().st_ino) == (expected, written)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_swapped_files_are_resolved_again(target, cache, tmp_path):
    models = target, tiny.write_model(tmp_path / "other", rope_theta=50.0)
    expected = list(map(answer, models))
    swap(*cache.glob("resolved/rope_frequencies-*"))
    assert list(map(answer, models)) == expected


def test_a_template_edited_with_its_size_and_time_kept_is_resolved_again(target_copy, tmp_path):
    before, path = answer(target_copy), target_copy / "chat_template.jinja"
    status = path.stat()
    path.write_text("{{ messages[0].content }}{#".ljust(status.st_size - 2) + "#}")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != answer(target_copy) == answer(shutil.copytree(target_copy, tmp_path / "fresh"))


def test_a_changed_or_swapped_cost_table_is_measured_again(target, similar, cache, monkeypatch):
    runs = []

    def measure(*_):
        runs.append(1)
        return replace(tiny.COSTS, verify=tiny.COSTS.verify * len(runs))

    def measurements():
        before = len(runs)
        for drafter in (similar, "lookup"):
            LLM(target, drafter, device="cpu")
        return len(runs) - before

    monkeypatch.setattr("draftwood.loading.loaded.measure_costs", measure)
    assert [measurements(), measurements()] == [2, 0]
    first, second = cache.glob("costs/*")
    swap(first, second)
    assert [measurements(), measurements()] == [2, 0]
    tiny.edit_json(first, verify=json.loads(first.read_text())["verify"] | {"per_request": 9.0})
    LLM(target, similar, device="cpu", costs=first)  # a table that the user gives is theirs to edit
    assert [measurements(), measurements()] == [1, 0]


def test_a_cached_scorer_is_used_only_intact_and_with_its_weights(make, target_copy, similar, capsys, tmp_path):
    drafter = shutil.copytree(similar, tmp_path / "drafter")
    (tmp_path / "prompts.txt").write_text("red fox\na blue jay\nseven toads")
    options = ["--data", tmp_path / "prompts.txt", "--max-tokens", 20, "--nodes", 2, "--device", "cpu"]
    status, out, _ = call(capsys, "train", "taps", target_copy, "--drafter", drafter, *options)
    assert status == 0
    scorer = tmp_path / out.strip()
    changes = {
        scorer: "it is damaged",
        target_copy / "model.safetensors": "other weights of the model",
        drafter / "model.safetensors": "other weights of the drafter",
    }
    for path, message in changes.items():
        make(drafter, "taps", target_copy)
        original = path.read_bytes()
        path.write_bytes(original[:-4] + bytes([original[-4] ^ 1]) + original[-3:])
        with pytest.raises(DraftwoodError, match=f"{message}.*draftwood train taps"):
            make(drafter, "taps", target_copy)
        make(drafter, f"taps:scorer={scorer}", target_copy)
        path.write_bytes(original)
    save_file(load_file(scorer), scorer, {"version": "1", "about": "{}"})  # with no checksum and no record of weights
    assert make(drafter, "taps", target_copy).draft([5, 6, 7]).paths()
