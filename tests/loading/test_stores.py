"""Models in Ollama's store and LM Studio's folder, both made up here, and chat templates that the user gives."""

import hashlib
import json
import shutil
import socket

import gguf_files
import huggingface_hub.constants
import pytest
import tiny
from command import call
from paths import DATA

from draftwood import LLM, DraftwoodError, DraftwoodWarning, SamplingParams
from draftwood.loading.source import ModelSource

HI = [{"role": "user", "content": "Hi"}]
SHORT = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def file(target, tmp_path_factory):
    return gguf_files.write(tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf", target)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty one, and no network."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr("draftwood.weights.stores._SERVICE_STORE", home / "service")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))
    return home


def install(store, name="registry.ollama.ai/library/tiny/latest", **layers):
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, content in layers.items():
        data = content.read_bytes() if hasattr(content, "read_bytes") else content.encode()
        (store / "blobs" / f"sha256-{(digest := hashlib.sha256(data).hexdigest())}").write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest


def in_lm_studio(models, file):
    (folder := models / "maker" / "tiny-GGUF").mkdir(parents=True)
    shutil.copy(file, folder)
    (folder / "mmproj-tiny-F16.gguf").touch()
    return folder


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def prompt_text(source, messages=HI):
    return source.tokenizer.decode(source.prompt(messages, False, {}), special=True)


def test_both_stores_load_by_name_and_stay_as_they_were(file, home, costs):
    install(home / ".ollama" / "models", model=file, license="MIT", template="{{ .Prompt }}")
    in_lm_studio(home / ".lmstudio" / "models", file)
    before, expected = contents(home), LLM(file, device="cpu", costs=costs).chat(HI, SHORT)
    for name in (
        "ollama:tiny",
        "ollama:library/Tiny:latest",
        "lmstudio:maker/tiny-GGUF",
        "lmstudio:maker/tiny-GGUF:f32",
    ):
        assert LLM(name, device="cpu", costs=costs).chat(HI, SHORT) == expected
    assert LLM(file, "ollama:tiny", "chain", device="cpu", costs=costs).chat(HI, SHORT) == expected
    assert contents(home) == before


def test_stores_that_were_moved(file, home, tmp_path, monkeypatch):
    install(home / "service", "hf.co/org/repo/Q4_K_M", model=file)
    assert ModelSource("ollama:hf.co/org/repo:Q4_K_M").config.num_layers == 2
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "disk"))
    install(tmp_path / "disk", "registry.ollama.ai/me/mine/v2", model=file)
    assert ModelSource("ollama:me/mine:v2").files.weight_files()[0].is_relative_to(tmp_path / "disk")

    (home / ".lmstudio-home-pointer").write_text(f"{tmp_path / 'studio'}\r\n")
    folder = in_lm_studio(tmp_path / "studio" / "models", file)
    assert ModelSource("lmstudio:maker/tiny-GGUF").files.folder == folder
    (tmp_path / "studio" / "settings.json").write_text(json.dumps({"downloadsFolder": str(tmp_path / "big")}))
    folder = in_lm_studio(tmp_path / "big", file)
    assert ModelSource("lmstudio:maker/tiny-GGUF").files.folder == folder


def test_an_ollama_model_has_its_system_prompt_and_parameters(file, home):
    given = {"temperature": 0.6, "top_k": 20, "repeat_penalty": 1.1, "num_predict": -1, "num_ctx": 4096, "mirostat": 0}
    given["stop"] = ["<|start|>", "User:"]
    install(home / ".ollama" / "models", model=file, system="Be brief.", params=json.dumps(given))
    source = ModelSource("ollama:tiny")
    expected = SamplingParams(temperature=0.6, top_k=20, repetition_penalty=1.1, repeat_last_n=64, stop=["User:"])
    assert (source.defaults, source.end_tokens) == (expected, {257, tiny.END})
    assert prompt_text(source).startswith("<|start|>system\nBe brief.<|end|><|start|>user\nHi")
    assert "brief" not in prompt_text(source, [{"role": "system", "content": "Ramble."}, *HI])


def test_what_an_ollama_model_sets_and_we_do_not_follow_is_named(file, home):
    install(store := home / ".ollama" / "models", model=file, params='{"mirostat": 2, "typical_p": 1}', messages="[]")
    with pytest.warns(DraftwoodWarning, match="example messages"), pytest.warns(match=r"tiny: mirostat\.$"):
        ModelSource("ollama:tiny")
    for params in ('{"top_p": 7}', "[1]", "{", '{"seed": "a"}', '{"stop": [[]]}'):
        install(store, model=file, params=params)
        with pytest.raises(DraftwoodError, match="Cannot use the parameters of ollama:tiny"):
            ModelSource("ollama:tiny")


def test_an_ollama_models_adapter_is_applied(home, costs):
    base, adapter = DATA / "converted" / "mixtral.gguf", DATA / "converted" / "adapters" / "mixtral.gguf"
    install(home / ".ollama" / "models", model=base, adapter=adapter)
    ours, expected, alone = (
        LLM(model, method="plain", device="cpu", lora=lora).generate("ab", SHORT)
        for model, lora in (("ollama:tiny", None), (base, adapter), (base, None))
    )
    assert ours == expected != alone


def test_a_file_with_no_template_takes_its_familys_or_asks_for_one(file, home, tmp_path):
    bare = gguf_files.rewrite(tmp_path / "bare.gguf", file, {"tokenizer.chat_template": None})
    install(store := home / ".ollama" / "models", model=bare, template="<start_of_turn>{{ .Role }}", system="Rules.")
    turns = [*HI, {"role": "assistant", "content": "Yes?"}, *HI]
    assert prompt_text(ModelSource("ollama:tiny"), turns) == (
        "<start_of_turn>user\nRules.<end_of_turn>\n"
        "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\nYes?<end_of_turn>\n"
        "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"
    )
    install(store, model=bare, template="[INST] {{ .Prompt }}")
    with pytest.raises(DraftwoodError, match="--chat-template"):
        prompt_text(ModelSource("ollama:tiny"))
    assert prompt_text(ModelSource("ollama:tiny", chat_template="Q: {{ messages[0].content }}")) == "Q: Hi"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_template_from_a_file(target, tmp_path, encoding, capsys):
    (path := tmp_path / "mine.jinja").write_bytes("Q\r\n{{ messages[0].content }}é\r\n".encode(encoding))
    assert prompt_text(ModelSource(target, chat_template=path)) == "Q\nHié"
    common = ["--max-tokens", 5, "--method", "plain", "--device", "cpu"]
    given = call(capsys, "generate", target, "Hi", "--chat-template", path, *common)
    assert given[:2] == call(capsys, "generate", target, "Q\nHié", "--raw", *common)[:2]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("chatml", "Cannot read the file chatml"),
        ("{{ range .Messages }}{{ end }}", "Go template"),
        ('{"chat_template": "{{ messages }}"}', "text alone"),
        ("", "Jinja text or a file"),
    ],
)
def test_what_is_no_jinja_template_is_refused(target, template, message):
    with pytest.raises(DraftwoodError, match=message):
        ModelSource(target, chat_template=template)


@pytest.mark.parametrize("digest", ["sha256:../../../tiny.gguf", "/etc/passwd", f"sha256:{'a' * 64}/../x", None])
def test_a_manifest_cannot_name_a_file_outside_its_store(file, home, digest):
    manifest = install(home / ".ollama" / "models", model=file)
    manifest.write_text(json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": digest}]}))
    with pytest.raises(DraftwoodError, match="no valid digest"):
        ModelSource("ollama:tiny")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ollama:../tiny", "no name of an Ollama model"),
        ("ollama:tiny:7b", "ollama:tiny:7b is not in .*ollama pull tiny:7b"),
        ("ollama:cloud", "has no GGUF file"),
        ("lmstudio:../..", "no name of an LM Studio model"),
        ("lmstudio:maker/other", "LM Studio has no maker/other"),
    ],
)
def test_a_name_that_leads_nowhere(file, home, name, message):
    install(home / ".ollama" / "models", model=file)
    install(home / ".ollama" / "models", "registry.ollama.ai/library/cloud/latest")
    with pytest.raises(DraftwoodError, match=message):
        ModelSource(name)


def test_list_gives_names_that_load(file, target, home, capsys):
    assert call(capsys, "list", "--json")[:2] == (0, "[]\n")
    install(home / ".ollama" / "models", model=file)
    install(home / ".ollama" / "models", "registry.ollama.ai/library/broken/latest").write_text("{")
    in_lm_studio(home / ".lmstudio" / "models", file)
    for name, files in (("plain", target), ("tiny-GGUF", file.parent)):
        shutil.copytree(files, home / "hub" / f"models--org--{name}" / "snapshots" / ("a" * 40))
        (refs := home / "hub" / f"models--org--{name}" / "refs").mkdir()
        (refs / "main").write_text("a" * 40)
    with pytest.warns(DraftwoodWarning, match="broken"):
        listed = json.loads(call(capsys, "list", "--json")[1])
    size = file.stat().st_size
    assert [tuple(each.values()) for each in listed] == [
        ("org/plain", (target / "model.safetensors").stat().st_size, "bfloat16"),
        ("org/tiny-GGUF:F32", size, "F32"),
        ("ollama:tiny:latest", size, "float32"),
        ("lmstudio:maker/tiny-GGUF:F32", size, "F32"),
    ]
    assert {ModelSource(each["name"]).config.hidden_size for each in listed} == {60}
    with pytest.warns(DraftwoodWarning):
        assert "ollama:tiny:latest" in call(capsys, "list")[1]
