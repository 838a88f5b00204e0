"""Damaged weights files are refused, and those that only look damaged are not."""

import json
import shutil
import struct

import damage
import gguf
import gguf_files
import pytest
import tiny
import torch
from damage import PARAMS, PROMPT, tokens
from safetensors.torch import load_file, save_file

from draftwood import LLM, DraftwoodError


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("wide"), **gguf_files.SIZES, num_hidden_layers=1)


@pytest.fixture(params=["gguf", "safetensors"])
def model_and_file(request, wide, tmp_path):
    if request.param == "gguf":
        return (gguf_files.write(tmp_path / "model.gguf", wide, ["Q8_0", "Q4_K", "F16"]),) * 2
    folder = shutil.copytree(wide, tmp_path / "model")
    return folder, folder / "model.safetensors"


def zero(file, start, end=None):
    data = bytearray(file.read_bytes())
    data[start:end] = bytes(len(data[start:end]))
    file.write_bytes(data)


def retype(file, name, kind):
    field = next(tensor.field for tensor in gguf.GGUFReader(file).tensors if tensor.name == name)
    with file.open("r+b") as opened:
        opened.seek(field.offset + sum(part.nbytes for part in field.parts[:4]))
        opened.write(struct.pack("<I", gguf.GGMLQuantizationType[kind]))


def test_random_damage_is_refused_or_changes_nothing(model_and_file):
    cases = list(damage.fuzz(model_and_file[0], 100))
    assert any(outcome == "refused" for _, outcome, _ in cases)
    assert [case for case in cases if case[1] == "wrong"] == []


@pytest.mark.parametrize(
    ("stored", "claimed", "name"),
    [
        ("F32", "F16", "blk.0.attn_q.weight"),  # a gap
        ("F32", "F16", "output_norm.weight"),  # bytes after the last tensor
        ("Q5_K", "Q4_K", "blk.0.ffn_up.weight"),
        ("F16", "BF16", "blk.0.attn_q.weight"),  # from here on, both have the same size
        ("BF16", "F16", "blk.0.attn_q.weight"),
        ("Q4_K", "Q4_0", "blk.0.attn_q.weight"),
        ("Q5_0", "Q5_K", "blk.0.attn_q.weight"),
    ],
)
def test_a_wrong_type_is_named(wide, tmp_path, stored, claimed, name):
    retype(file := gguf_files.write(tmp_path / "model.gguf", wide, [stored]), name, claimed)
    with pytest.raises(DraftwoodError, match=f"damaged: .*{name}"):
        tokens(file)


def test_a_file_whose_second_half_is_zeros_is_refused(model_and_file):
    model, file = model_and_file
    zero(file, file.stat().st_size // 2)
    with pytest.raises(DraftwoodError, match=r"damaged.*zero bytes"):
        tokens(model)


def test_a_hole_is_refused(model_and_file):
    model, file = model_and_file
    zero(file, file.stat().st_size // 3 + 77, file.stat().st_size * 2 // 3)
    with pytest.raises(DraftwoodError, match=r"damaged.*zero bytes"):
        tokens(model)


def test_a_final_norm_of_zeros_is_refused(target_copy):
    zero(target_copy / "model.safetensors", -2 * tiny.SIZES["hidden_size"])
    with pytest.raises(DraftwoodError, match=r"model\.norm\.weight is all zeros"):
        tokens(target_copy)


def test_zeros_that_real_models_have_are_no_damage(tmp_path):
    """Each tensor ends a file of its own."""
    folder = tiny.write_model(tmp_path, **tiny.KINDS["gemma3"], attention_bias=True, num_hidden_layers=1)
    weights = load_file(folder / "model.safetensors")
    shards = {}
    for name, tensor in weights.items():
        if name.endswith(("norm.weight", "bias", "o_proj.weight")):
            tensor[:] = 0
        elif name.endswith(("embed_tokens.weight", "gate_proj.weight", "up_proj.weight")):  # padded rows
            tensor[-20:] = 0
        elif name.endswith("down_proj.weight"):  # the matching columns
            tensor[:, -20:] = 0
        elif name.endswith("q_proj.weight"):  # pruned
            tensor *= torch.rand(tensor.shape, generator=torch.manual_seed(0)) < 0.1
            tensor[-1, -20:] = 0
        shards[name] = name.replace("up_proj", "gate_proj") + ".safetensors"
    (folder / "model.safetensors").unlink()
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in shards if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert len(tokens(folder)) == PARAMS.max_tokens


@pytest.mark.filterwarnings("ignore:This back end has no kernels")
def test_a_file_that_changes_after_loading_has_no_effect(model_and_file, backend):
    model, file = model_and_file
    llm = LLM(model, method="plain", device="cpu", prefixes=0)
    expected = llm.generate([PROMPT], PARAMS)
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert llm.generate([PROMPT], PARAMS) == expected
    file.write_bytes(b"")
    assert llm.generate([PROMPT], PARAMS) == expected
