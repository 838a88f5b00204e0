"""Training answers, and runs, belong to the exact weights that wrote them."""

import hashlib
import json
import os
import shutil
import stat

import gguf_files
import peft
import pytest
import tiny
import torch
from command import call
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from draftwood import LLM, SamplingParams
from draftwood.loading.source import ModelSource
from draftwood.train.checkpoint import RunFolder
from draftwood.train.students import choose_aux_layers

PROMPTS = ["red fox", "a blue jay", "seven toads"]
TOKENS = 12


class Workplace:
    def __init__(self, folder, capsys, model):
        self.folder, self._capsys = folder, capsys
        self.model, self.lora, self.raw, self.temperature = model, None, True, 0.0
        (folder / "prompts.txt").write_text("\n".join(PROMPTS))

    def train(self, out, steps=1):
        """The exit status and stderr."""
        words = ["--data", self.folder / "prompts.txt", "--out", self.folder / out, "--cache", self.folder / "cache"]
        words += ["--max-tokens", TOKENS, "--block-size", 4, "--batch", 2, "--steps", steps, "--device", "cpu"]
        words += ["--temperature", self.temperature, *["--raw"] * self.raw, *["--lora", self.lora] * bool(self.lora)]
        return call(self._capsys, "train", "dflash", self.model, *words)[::2]

    def drafter(self, out):
        status, err = self.train(out)
        assert status == 0, err
        return (self.folder / out / "model.safetensors").read_bytes()

    def stop(self, out):
        """Leaves a run that has taken one step."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunFolder, "save_drafter", interrupt)
            assert self.train(out)[0] == 130

    def answers(self):
        return {path: path.read_bytes() for path in sorted(self.folder.glob("cache/*/*.safetensors"))}

    def add_adapter(self):
        torch.manual_seed(0)
        self.lora, config = self.folder / "lora", peft.LoraConfig(r=2, lora_alpha=2, init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(self.model), config).save_pretrained(self.lora)

    def as_version_1(self):
        """Rewrites the answers and any stopped run as Draftwood stored them at version 1."""
        weights = [self.model if self.model.is_file() else self.model / "model.safetensors"]
        weights += [self.lora / "adapter_model.safetensors"] if self.lora else []
        files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in weights]
        key = json.dumps([files, choose_aux_layers(ModelSource(self.model).config), TOKENS, self.temperature])
        [folder] = self.folder.glob("cache/*")
        folder.rename(folder.with_name(hashlib.sha256(key.encode()).hexdigest()[:24]))
        for path in [*self.answers(), *self.folder.glob("*/state.safetensors")]:
            rewrite(path, lambda _, about: about.get("identity", {}).pop("checkpoint", None))


@pytest.fixture
def work(tmp_path, capsys, target_copy):
    return Workplace(tmp_path, capsys, target_copy)


def interrupt(*_):
    raise KeyboardInterrupt


def rewrite(path, change):
    """With no checksum."""
    with safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["about"])
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    change(tensors, about)
    save_file(tensors, path, {"version": "1", "about": json.dumps(about)})


def overwrite(path, content):
    """The file keeps its size and time."""
    status = path.stat()
    assert len(content) == status.st_size
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def other_alpha(work):
    work.add_adapter()
    return lambda: tiny.edit_json(work.lora / "adapter_config.json", lora_alpha=16)


def other_weights(work):
    other = tiny.write_model(work.folder / "other", noise=0.002) / "model.safetensors"
    return lambda: overwrite(work.model / "model.safetensors", other.read_bytes())


def other_gguf_weights(work):
    other = tiny.write_model(work.folder / "other", noise=0.002)
    for name, folder in (("model.gguf", work.model), ("other.gguf", other)):
        gguf_files.write(work.folder / name, folder)
    work.model = work.folder / "model.gguf"
    return lambda: overwrite(work.model, (work.folder / "other.gguf").read_bytes())


def other_config(work):
    return lambda: tiny.edit_json(work.model / "config.json", rms_norm_eps=0.1)


def other_sampling(work):
    work.temperature = 1.0
    return lambda: tiny.edit_json(work.model / "generation_config.json", do_sample=True, top_k=2)


@pytest.mark.parametrize("prepare", [other_alpha, other_weights, other_gguf_weights, other_config, other_sampling])
def test_a_changed_model_gets_new_answers_and_continues_no_run(prepare, work):
    change = prepare(work)
    work.stop("stopped")
    before = work.answers()
    change()
    work.stop("again")
    assert before.items() < work.answers().items()
    assert len(work.answers()) == 2 * len(PROMPTS)
    status, err = work.train("stopped", steps=2)
    assert (status, "other weights" in err) == (1, True)


def test_a_copied_model_keeps_its_answers_and_they_are_private(work):
    work.stop("first")
    before, work.model = work.answers(), shutil.copytree(work.model, work.folder / "copy")
    work.stop("second")
    assert work.answers() == before
    assert {stat.S_IMODE(each.stat().st_mode) for path in before for each in (path, path.parent)} == {0o600, 0o700}


def test_a_changed_a_truncated_and_a_misplaced_answer_are_made_again(work):
    expected = work.drafter("first")
    originals = {path: load_file(path)["features"].clone() for path in work.answers()}
    (first, content), (second, other), (third, _) = work.answers().items()
    first.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    second.write_bytes(other[:-9])
    third.write_bytes(content)
    assert work.drafter("second") == expected
    assert all(load_file(path)["features"].equal(features) for path, features in originals.items())


def test_a_damaged_state_is_not_continued(work):
    work.stop("out")
    content = (state := work.folder / "out/state.safetensors").read_bytes()
    state.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    status, err = work.train("out", steps=2)
    assert (status, "it is damaged" in err) == (1, True)


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_old_answers_and_runs_are_continued_despite_rounding(temperature, work, monkeypatch):
    work.temperature = temperature
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRAFTWOOD_BACKEND", "pytorch")
        work.stop("out")
    work.as_version_1()
    before = work.answers()
    assert work.train("out", steps=2)[0] == 0
    assert work.answers() == before
    monkeypatch.setattr(ModelSource, "load", interrupt)  # they are rescored only once
    work.stop("next")
    assert (work.folder / "next/state.safetensors").exists()


@pytest.mark.parametrize(("nats", "answers"), [(0.25, 3), (0.6, 6)])
def test_old_answers_of_a_k_quant_are_used_though_its_activations_were_rounded_otherwise(nats, answers, work):
    wide = tiny.write_model(work.folder / "wide", **gguf_files.SIZES)
    work.model = gguf_files.write(work.folder / "model.gguf", wide, ["Q4_K"])
    work.stop("stopped")
    work.as_version_1()
    for path in work.answers():
        rewrite(path, lambda tensors, _: (tensors["logprobs"].sub_(nats), tensors["features"].mul_(1.06)))
    work.stop("again")
    assert len(work.answers()) == answers


@pytest.mark.parametrize("prepare", [other_alpha, other_weights, other_sampling])
def test_old_answers_of_another_model_are_kept_but_not_used(prepare, work):
    change = prepare(work)
    work.stop("stopped")
    work.as_version_1()
    before = work.answers()
    change()
    work.stop("again")
    assert before.items() < work.answers().items()
    assert len(work.answers()) == 2 * len(PROMPTS)
    if prepare is other_alpha:
        assert "other weights" in work.train("stopped", steps=2)[1]


def test_each_old_answer_is_judged_alone_and_again_if_it_changes(work):
    expected = work.drafter("first")
    work.as_version_1()
    first, second, _ = work.answers()
    rewrite(first, lambda tensors, _: tensors["features"][-1].neg_())
    assert (work.drafter("second"), len(work.answers())) == (expected, 4)
    rewrite(second, lambda tensors, _: tensors["likely"].fill_(10**6))
    assert (work.drafter("third"), len(work.answers())) == (expected, 5)


def test_a_chats_answer_ends_at_the_tokenizers_end_token(work):
    """As in a fine-tune whose configs still name its base's end token."""
    work.raw = False
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    params = SamplingParams(max_tokens=TOKENS, temperature=0)
    llm = LLM(work.model, method="plain", device="cpu")
    token = next(each for each in llm.chat(chats[0], params)[0].token_ids[2:] if each < 256)
    name = ModelSource(work.model).tokenizer.backend_tokenizer().id_to_token(token)
    tiny.edit_json(work.model / "tokenizer_config.json", eos_token=name)
    outputs = LLM(work.model, method="plain", device="cpu").chat(chats, params)
    assert outputs[0].stats.tokens < TOKENS
    work.stop("out")
    lengths = [len(load_file(path)["likely"]) for path in work.answers()]
    assert sorted(lengths) == sorted(each.stats.tokens for each in outputs)
