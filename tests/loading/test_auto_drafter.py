"""What `drafter="auto"` chooses, and how much of a long text a small model prefills."""

import logging
import shutil
import socket
import time
from dataclasses import replace
from types import SimpleNamespace

import gguf
import gguf_files
import huggingface_hub.constants
import internals
import pytest
import tiny
from paths import DATA
from transformers import AutoTokenizer

from draftwood import DraftwoodWarning, SamplingParams
from draftwood.core.drafting import Query
from draftwood.drafters.base import DraftRequest
from draftwood.loading import drafter_choice
from draftwood.loading.source import ModelSource
from draftwood.loading.suggestions import Suggestion, made_for, suggestions

SHORT = SamplingParams(max_tokens=12)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3, QWEN = [9906, 1917], [9707, 1879]  # "Hello world", by llama.cpp's vocabulary files


def suggested(name, model_type, billions, hello=(1, 2), chat=True, device="cpu", size=2):
    tokenizer = SimpleNamespace(encode=lambda *_: hello, chat_template=chat)
    config = SimpleNamespace(parameters=billions * 1e9)
    target = SimpleNamespace(name=name, model_type=model_type, tokenizer=tokenizer, config=config, adapter=None)
    target.checkpoint = None
    return [each.drafter for each in suggestions(target, device, size)]


def test_the_order_of_choices():
    assert suggested("Qwen/Qwen3-4B", "qwen3", 4, QWEN) == ["Huang2020/Qwen3-4B-Domino-b16", "Qwen/Qwen3-0.6B", SMOLLM2]
    assert suggested("me/tuned", "qwen3", 8, QWEN) == ["Qwen/Qwen3-0.6B", SMOLLM2]
    assert suggested("Qwen/Qwen2.5-Coder-7B-Instruct", "qwen2", 7, QWEN)[0] == "Qwen/Qwen2.5-Coder-0.5B-Instruct"
    llamas = ["meta-llama/Llama-3.2-1B", "unsloth/Llama-3.2-1B"]
    assert suggested("./base", "llama", 8, LLAMA3, chat=False) == [*llamas, SMOLLM2[:-9]]
    assert suggested("HuggingFaceTB/SmolLM3-3B", "smollm3", 3, LLAMA3) == [SMOLLM2]
    assert suggested("big", "gemma3", 27) == ["HuggingFaceTB/SmolLM2-360M-Instruct", SMOLLM2]
    assert suggested("big, in 4 bits", "gemma3", 27, size=0.6) == [SMOLLM2]
    assert suggested("small", "gemma3", 0.27) == []
    assert suggested("on a GPU", "gemma3", 4, device="cuda") == []


def test_a_fine_tune_in_a_folder_gets_its_sibling(smollm, tmp_path):
    AutoTokenizer.from_pretrained(smollm).save_pretrained(tiny.write_model(tmp_path))
    source = ModelSource(tmp_path)
    assert not list(suggestions(source, "cpu", 2))
    source.config = replace(source.config, vocab_size=3 * 10**7)  # as many weights as the 1.7B
    assert list(suggestions(source, "cpu", 2)) == [(SMOLLM2, "a small model of the same family")]


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("/models/Qwen3-1.7B/", "AngelSlim/Qwen3-1.7B_eagle3"),
        ("/hub/models--Qwen--Qwen3-4B/snapshots/31b7/", "Huang2020/Qwen3-4B-Domino-b16"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        ("Qwen/Qwen3-8B-GGUF:Q4_K_M", "tencent/Qwen3-8B-DSpine-b16"),
        ("models/Qwen3-4B-UD-Q4_K_XL-00001-of-00002.gguf", "Huang2020/Qwen3-4B-Domino-b16"),
        ("Qwen_Qwen3-4B.i1-Q4_0.gguf", "Huang2020/Qwen3-4B-Domino-b16"),
        ("google/gemma-4-12B-it-qat-q4_0-gguf", "google/gemma-4-12B-it-assistant"),
        ("unsloth/gemma-4-26b-a4b-it-qat-GGUF:UD-Q4_K_XL", "google/gemma-4-26B-A4B-it-assistant"),
        ("ollama:gemma4:e2b-it-q8_0", "google/gemma-4-E2B-it-assistant"),
        ("ollama:gemma4:26b", "google/gemma-4-26B-A4B-it-assistant"),
        ("ollama:gpt-oss", "z-lab/gpt-oss-20b-DFlash"),
        ("ollama:llama3.1:8b-instruct-q4_K_M", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
        ("ollama:hf.co/unsloth/Qwen3-14B-GGUF:Q4_K_M", "AngelSlim/Qwen3-14B_eagle3"),
        ("ollama:llama3.1:8b-text-q4_0", None),
        ("ollama:someone/qwen3:8b", None),
        ("Qwen3-8B-F16-tuned.gguf", None),
        ("Qwen/Qwen3-4B-Base", None),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", None),
    ],
)
def test_a_draft_network_is_only_for_its_own_model(model, drafter):
    assert next(iter(made_for(model)), None) == drafter


def test_an_mtp_head_beside_a_gguf_model_is_found_by_its_name(make, tmp_path):
    original = DATA / "converted" / "qwen35.gguf"
    head = [each.name for each in gguf.GGUFReader(original).tensors if each.name.startswith("blk.3.")]
    metadata = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": None}
    model = gguf_files.rewrite(tmp_path / "tiny-Q8_0.gguf", original, metadata, {name: f"v.{name}" for name in head})
    shutil.copy(model, tmp_path / "other-Q8_0.gguf")
    (tmp_path / "mtp-other-Q8_0.gguf").touch()
    assert internals.loaded(make("auto", model=model)).drafter.name == "lookup"
    shutil.copy(original.with_name("qwen35-mtp.gguf"), tmp_path / "mtp-tiny-BF16.gguf")
    assert internals.loaded(make("auto", model=model)).drafter.name == "mtp"


def suggest(monkeypatch, *names):
    monkeypatch.setattr(drafter_choice, "suggestions", lambda *_: [Suggestion(str(name), "why") for name in names])


def test_a_drafter_that_cannot_be_loaded_gives_way_to_the_next(plain, make, similar, target_copy, monkeypatch, caplog):
    (target_copy / "model.safetensors").write_bytes(b"damaged")
    suggest(monkeypatch, target_copy, similar)
    with pytest.warns(DraftwoodWarning, match="model.safetensors"), caplog.at_level(logging.INFO, "draftwood"):
        assert make("auto").generate("a", SHORT) == plain.generate("a", SHORT)
    assert caplog.messages[-1] == f"Drafter: {similar} (why)"


def test_a_silent_hub_is_waited_for_only_once(make, tmp_path, monkeypatch):
    suggest(monkeypatch, *(f"org/drafter{number}" for number in range(20)))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        started = time.monotonic()
        with pytest.warns(DraftwoodWarning, match="no reply within 1.5 seconds"):
            assert internals.loaded(make("auto")).drafter.name == "lookup"
    assert time.monotonic() - started < 15


@pytest.mark.parametrize(("allowed", "widened"), [(200, True), (20, False)])
def test_a_long_prompt_is_prefilled_only_once_the_answer_proves_long(tmp_path, allowed, widened):
    model = tiny.write_model(tmp_path, max_position_embeddings=4096)
    drafter, text = internals.load(model, model).drafter, [index % 251 for index in range(1000)]
    state, cached = drafter.open(), {}
    for length in (900, 920, 940):
        drafter.begin([DraftRequest(text[:length], state, allowed)], Query(top_k=2))
        cached[length] = state.sequence.length
    assert cached == {900: 320, 920: 340, 940: 940 if widened else 360}
