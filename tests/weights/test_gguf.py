"""GGUF files as models and drafters: what they compute, where they are found, and what is said of bad ones."""

import hashlib
import json
import random
import shutil
import struct
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import gguf_files
import internals
import numpy as np
import pytest
import tiny
import tiny_tokenizers
import torch
from command import start
from paths import DATA
from transformers import AutoModelForCausalLM

from draftwood import DraftwoodError, DraftwoodWarning, SamplingParams
from draftwood.core.batch import SequenceSlice
from draftwood.loading.source import ModelSource
from draftwood.text.gguf_tokenizer import gguf_tokenizer
from draftwood.weights.gguf import GgufFile
from draftwood.weights.gguf_location import local_gguf

TOKENS = list(range(3, 250, 4))
SHORT = SamplingParams(max_tokens=12, ignore_eos=True)
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None, "head_dim": 16},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "smollm3": tiny.SMOLLM3,
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("wide"), **gguf_files.SIZES)


@pytest.fixture
def file(target, tmp_path):
    return gguf_files.write(tmp_path / "tiny-F32.gguf", target)


def logits(model, **options):
    loaded = internals.load(model, **options)
    output = internals.forward(loaded, SequenceSlice(range(2), 0, TOKENS, len(TOKENS)))
    return loaded.target.backend.to_host(output.logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_logits_of_its_checkpoint(tmp_path, backend, family):
    folder = tiny.write_model(tmp_path, family, **FAMILIES[family])
    file = gguf_files.write(tmp_path / "model.gguf", folder, ["F32", "BF16"])
    assert np.array_equal(logits(file, kv_dtype="float32"), logits(folder))


@pytest.mark.filterwarnings("ignore:This back end has no kernels")
def test_a_mix_of_types_has_the_logits_that_transformers_gives_it(wide, tmp_path, backend):
    kinds = ["Q4_K", "Q6_K", "Q5_0", "Q8_0", "IQ4_XS", "Q3_K", "F16"]
    file = gguf_files.write(tmp_path / "model.gguf", wide, kinds)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    expected = theirs(torch.tensor([TOKENS])).logits[0].detach().numpy()
    error = np.linalg.norm(logits(file) - expected) / np.linalg.norm(expected)
    assert error < (1e-4 if backend == "pytorch" else 0.1)  # the native kernels round their inputs


def test_a_back_end_without_kernels_widens_with_a_warning(wide, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "pytorch")
    with pytest.warns(DraftwoodWarning, match=r"no kernels for Q2_K.* take \d+ MB, and the whole model \d+ MB"):
        logits(gguf_files.write(tmp_path / "model.gguf", wide, ["Q2_K", "Q4_0"]))


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"type": "linear", "factor": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        (
            {"type": "yarn", "factor": 4.0, "original_context_length": 128},
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        ),
    ],
)
def test_rope_scaling(tmp_path, keys, rope):
    folder = tiny.write_model(tmp_path, rope_parameters=rope | {"rope_theta": 500.0})
    metadata = {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
    file = gguf_files.write(tmp_path / "model.gguf", folder, metadata=metadata)
    assert np.array_equal(logits(file, kv_dtype="float32"), logits(folder))


@pytest.mark.parametrize("kind", ["single digits", "prepended space"])
def test_the_tokenizer_gives_the_originals_ids(tmp_path, kind):
    original = tiny_tokenizers.tokenizer(kind)
    folder = tiny_tokenizers.write(tiny.write_model(tmp_path, vocab_size=original.get_vocab_size()), kind)
    metadata = {"tokenizer.ggml.add_bos_token": False}
    ours = ModelSource(gguf_files.write(tmp_path / "model.gguf", folder, metadata=metadata)).tokenizer
    for seed in range(20):
        text = tiny_tokenizers.random_text(seed, 30, [*tiny_tokenizers.ADDED, "<|end|>", "</s>"])
        tokens = ours.encode(text, 1000)
        assert tokens == original.encode(text).ids
        assert ours.decode(tokens) == original.decode(tokens)


def test_the_template_the_end_tokens_and_the_sampling_come_from_the_file(make, plain, target, tmp_path):
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_p": 0.95, "tokenizer.ggml.eot_token_id": 7}
    metadata |= {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 257}
    file = gguf_files.write(tmp_path / "model.gguf", target, metadata=metadata)
    source, messages = ModelSource(file), [{"role": "user", "content": "Hi"}]
    assert (source.defaults.temperature, source.defaults.top_p, source.end_tokens) == (0.6, 0.95, {7, tiny.END})
    assert source.tokenizer.encode("a", 9)[0] == 257
    greedy = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    assert make("lookup", model=file, kv_dtype="float32").chat(messages, greedy) == plain.chat(messages, greedy)


def test_as_a_drafter(plain, make, file):
    [output] = make(file).generate("abc", SHORT)
    assert [output] == plain.generate("abc", SHORT)
    assert output.stats.tokens_per_round > 2


def test_a_file_is_found_by_its_magic_its_folder_its_type_or_any_part(target, file, tmp_path):
    expected = logits(file)
    (tmp_path / "mmproj-F16.gguf").touch()
    (tmp_path / "._tiny-F32.gguf").touch()  # as macOS leaves on other file systems
    assert local_gguf(tmp_path) == [file]
    assert np.array_equal(logits(shutil.copy(file, tmp_path / "sha256-1f")), expected)
    gguf_files.write(tmp_path / "tiny-Q4_K_M.gguf", target, split=8)
    for name in (tmp_path / "tiny-Q4_K_M-00002-of-00003.gguf", f"{tmp_path}:q4_k_m"):
        assert np.array_equal(logits(name), expected)
    with pytest.raises(DraftwoodError, match=r"several GGUF models.*F32, Q4_K_M"):
        ModelSource(tmp_path)
    with pytest.raises(DraftwoodError, match=r"no Q4_K\. "):
        ModelSource(f"{tmp_path}:Q4_K")
    (tmp_path / "tiny-Q4_K_M-00003-of-00003.gguf").rename(tmp_path / "renamed.gguf")
    with pytest.raises(DraftwoodError, match=r"00003-of-00003\.gguf is missing"):
        ModelSource(f"{tmp_path}:Q4_K_M")
    with pytest.raises(DraftwoodError, match="in 3 parts"):
        ModelSource(tmp_path / "renamed.gguf")


def test_a_folder_with_both_formats_means_the_safetensors(target_copy):
    gguf_files.write(target_copy / "model.gguf", target_copy)
    assert local_gguf(target_copy) is None


def test_a_plain_type_finds_unsloths_mix_of_it(file, tmp_path):
    for name in ("m-UD-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf", "m-UD-Q8_0.gguf", "m-Q8_0.gguf"):
        (tmp_path / name).write_bytes(file.read_bytes())
    assert [local_gguf(f"{tmp_path}:{tag}")[0].name for tag in ("q4_k_m", "Q8_0")] == [
        "m-UD-Q4_K_M.gguf",
        "m-Q8_0.gguf",
    ]


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_fused_attention_projections_and_other_networks_tensors(architecture, tmp_path):
    file = gguf_files.write(tmp_path / "model.gguf", tiny.write_model(tmp_path, architecture))
    stored = {each.name: each.data for each in gguf.GGUFReader(file).tensors}
    fused, unused = {"mm.0.weight": np.ones(4, np.float32), "a.blk.0.attn_q.weight": np.ones(4, np.float32)}, {}
    for name in [name for name in stored if ".attn_q." in name]:
        parts = [name.replace("attn_q", f"attn_{each}") for each in "qkv"]
        fused[name.replace("attn_q", "attn_qkv")] = np.concatenate([stored[each] for each in parts])
        unused |= {each: f"v.{each}" for each in parts}
    assert np.array_equal(logits(gguf_files.rewrite(tmp_path / "fused.gguf", file, {}, unused, fused)), logits(file))


@pytest.mark.parametrize(("template", "adds", "count"), [("", True, 1), ("{{ bos_token }}", True, 1), ("", False, 0)])
def test_a_chat_starts_with_one_bos_if_the_file_asks(target, tmp_path, template, adds, count):
    metadata = {"tokenizer.ggml.bos_token_id": 256, "tokenizer.ggml.add_bos_token": adds}
    original = gguf_files.write(tmp_path / "a.gguf", target, metadata=metadata)
    file = gguf_files.rewrite(tmp_path / "b.gguf", original, {"tokenizer.chat_template": template + tiny.TEMPLATE})
    assert ModelSource(file).prompt([{"role": "user", "content": "Hi"}], False, {})[: count + 1] == [
        *[256] * count,
        257,
    ]


def test_gpt_oss_goes_on_after_its_reasoning(target, tmp_path):
    tokens = GgufFile(file := gguf_files.write(tmp_path / "a.gguf", target)).metadata["tokenizer.ggml.tokens"]
    metadata = {"tokenizer.ggml.tokens": [*tokens[:256], "<|return|>", "<|call|>", "<|end|>"]}
    metadata |= {"tokenizer.ggml.eos_token_id": 256}
    assert ModelSource(gguf_files.rewrite(tmp_path / "b.gguf", file, metadata)).end_tokens == {256, 257}


SPLITS = json.loads((DATA / "pre_tokenizers.json").read_text("utf-8"))
# The texts on which llama.cpp's simpler pattern differs from the model's own.
SIMPLIFIED = dict.fromkeys(("cohere2moe", "flint", "tiny_aya", "youtu"), (1,)) | {"kimi-k2": (1, 9)}


@pytest.mark.parametrize("names", SPLITS["ids"], ids=lambda names: names.split()[0])
def test_each_pre_tokenizer_gives_llama_cpps_ids(names):
    for name in names.split():
        settings = {"model": "gpt2", "pre": name, "tokens": SPLITS["tokens"], "merges": SPLITS["merges"]}
        tokenizer = gguf_tokenizer(name, {f"tokenizer.ggml.{key}": value for key, value in settings.items()})
        ours = [tokenizer.encode(text, 999, False) for text in SPLITS["texts"]]
        differing = [index for index, ids in enumerate(SPLITS["ids"][names]) if ids != ours[index]]
        assert tuple(differing) == SIMPLIFIED.get(name, ())


@pytest.mark.parametrize("name", SPLITS["characters"]["ids"])
def test_each_pre_tokenizer_of_characters_gives_llama_cpps_ids(name):
    known = SPLITS["characters"]
    settings = {"model": "whitespace" if name == "whitespace" else "gpt2", "pre": name, "unknown_token_id": 0}
    settings |= {"tokens": known["tokens"], "merges": known["merges"]}
    tokenizer = gguf_tokenizer(name, {f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    assert [tokenizer.encode(text, 999, False) for text in SPLITS["texts"]] == known["ids"][name]


def test_a_pre_tokenizer_of_characters_falls_back_to_bytes():
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "a", "\n", "\u2581a", "a\n"]
    settings = {"model": "gpt2", "pre": "sarvam-moe", "tokens": tokens, "merges": ["a \n", "\u2581 a"]}
    tokenizer = gguf_tokenizer("", {f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    assert tokenizer.encode("a a\né", 99) == [257, 259, 258, 0xC3, 0xA9]
    assert tokenizer.decode([257, 259, 258, 0xC3, 0xA9]) == "a a\né"


def test_an_end_token_is_known_by_its_text_whatever_its_type(target, tmp_path):
    metadata = {"tokenizer.ggml.token_type": [1] * tiny.VOCAB_SIZE, "tokenizer.ggml.eos_token_id": 5}
    source = ModelSource(gguf_files.write(tmp_path / "model.gguf", target, metadata=metadata))
    assert (source.end_tokens, source.tokenizer.encode("<|end|>", 9)) == ({5, tiny.END}, [tiny.END])


def test_yarns_attention_factor_is_llama_cpps(target, tmp_path):
    yarn = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
    expected = logits(gguf_files.write(tmp_path / "a.gguf", target, metadata=yarn))
    key = "llama.rope.scaling.yarn_attn_factor"
    file = gguf_files.write(tmp_path / "b.gguf", target, metadata=yarn | {key: 0.87824886})  # as in DeepSeek's Qwen3
    assert np.array_equal(logits(file), expected)
    with pytest.raises(DraftwoodError, match=key):
        logits(gguf_files.write(tmp_path / "c.gguf", target, metadata=yarn | {key: 0.8}))


def test_a_drafter_does_not_take_the_tokenizer_that_lies_beside_it(target_copy, tmp_path):
    tiny.write_tokenizer(other := tiny.write_model(tmp_path / "other"), reverse=True)
    assert internals.load(target_copy, gguf_files.write(target_copy / "drafter.gguf", other)).drafter.small


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"general.architecture": ["llama"]}, "architecture"),
        ({"general.type": "adapter"}, "type 'adapter'"),
        ({"general.alignment": 0}, "alignment"),
        ({"tokenizer.ggml.pre": "next-year"}, "pre-tokenizer 'next-year' is unknown"),
        ({"tokenizer.ggml.model": "bert"}, "kind 'bert'"),
        ({"tokenizer.ggml.merges": None}, "no tokenizer.ggml.merges"),
        ({"llama.block_count": None}, "no llama.block_count"),
        ({"llama.block_count": 2**30}, "metadata of .*num_hidden_layers"),
        ({"llama.block_count": 3}, "do not match its metadata.*missing"),
        ({"llama.embedding_length": "wide"}, "hidden_size"),
        ({"llama.expert_count": 8}, "expert_used_count"),
        ({"llama.rope.dimension_count": 4}, "4 of 10 channels"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
    ],
)
def test_bad_metadata_is_named(target, tmp_path, metadata, message):
    with pytest.raises(DraftwoodError, match=message):
        internals.load(gguf_files.write(tmp_path / "model.gguf", target, metadata=metadata))


@pytest.mark.parametrize(
    ("after", "skip", "value", "message"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims .* tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**40), "claims .* keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**63), "claims a string"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**33), "claims .* items"),
        (b"token_embd.weight", 0, struct.pack("<I", 99), "99 dimensions"),
        (b"token_embd.weight", 4, struct.pack("<Q", 2**62), "token_embd.weight ends at"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "type 999, which GGUF does not have"),
        (b"token_embd.weight", 20, struct.pack("<I", 42), "^The tensor .* type Q2_0, which Draftwood does not know"),
        (b"token_embd.weight", 20, struct.pack("<I", 140), "^The tensor .* type number 140"),
        (b"token_embd.weight", 20, struct.pack("<I", 12), "cannot have the shape"),
        (b"token_embd.weight", 24, struct.pack("<Q", 32), "overlaps"),
    ],
)
def test_an_absurd_header_is_named(file, after, skip, value, message):
    data = bytearray(file.read_bytes())
    place = data.index(after) + len(after) + skip
    data[place : place + len(value)] = value
    file.write_bytes(data)
    with pytest.raises(DraftwoodError, match=message):
        ModelSource(file)


@pytest.mark.filterwarnings("ignore::draftwood.DraftwoodWarning")
def test_damage_anywhere_is_an_error_of_ours_or_harmless(file):
    whole, draw = file.read_bytes(), random.Random(0)
    header = whole.index(b"output_norm.weight") + 50
    for length in (0, 3, 10, 100, *draw.sample(range(header), 20), header + 100, len(whole) - 40):
        file.write_bytes(whole[:length])
        with pytest.raises(DraftwoodError, match="truncated or damaged"):
            ModelSource(file)
    for place in [*range(4, 600, 5), *draw.sample(range(header), 100)]:
        file.write_bytes(whole[:place] + bytes([draw.choice([0, 1, 9, 127, 255])]) + whole[place + 1 :])
        with suppress(DraftwoodError):
            logits(file)


def serve_hub(folder, fetched):
    commit = "a" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            if name and not (folder / name).is_file():
                return self.send_error(404)
            files = [
                {"type": "file", "path": str(each.relative_to(folder)), "size": 1, "oid": "0"}
                for each in folder.rglob("*.gguf")
            ]
            about = {"id": "org/tiny-GGUF", "sha": commit, "siblings": [{"rfilename": each["path"]} for each in files]}
            body = (
                (folder / name).read_bytes() if name else json.dumps(files if "/tree/" in self.path else about).encode()
            )
            self.send_response(200)
            for header in (
                ("X-Repo-Commit", commit),
                ("ETag", hashlib.sha256(body).hexdigest()),
                ("Content-Length", len(body)),
            ):
                self.send_header(*header)
            self.end_headers()
            return name, body

        def do_GET(self):
            name, body = self.do_HEAD()
            fetched.extend([name] * bool(name))
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def test_only_the_named_type_is_fetched_from_the_hub_and_only_once(target, tmp_path, monkeypatch):
    (repository := tmp_path / "repository" / "Q4_K_M").mkdir(parents=True)
    gguf_files.write(repository / "tiny-Q4_K_M.gguf", target, split=12)
    gguf_files.write(repository.parent / "tiny.Q8_0.gguf", target)
    server = serve_hub(repository.parent, fetched := [])
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)

    def generate(name):
        process = start("generate", name, "Hi", "--method", "plain", "--max-tokens", "3", "--json")
        output, errors = process.communicate(timeout=120)
        return errors if process.returncode else json.loads(output)["token_ids"]

    try:
        assert "Q4_K_M, Q8_0" in str(generate("org/tiny-GGUF"))
        assert len(tokens := generate("org/tiny-GGUF:Q4_K_M")) == 3
    finally:
        server.shutdown()
        server.server_close()
    assert fetched == [f"Q4_K_M/tiny-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert generate("org/tiny-GGUF:Q4_K_M") == tokens
