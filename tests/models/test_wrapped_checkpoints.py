"""A checkpoint that runs through transformers is used whole or refused, and can make us fetch or run no code."""

import json
import os

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations import hub_kernels
from wrapped_models import TREES, force_wrapping, load, our_logits, their_logits, write

from draftwood import DraftwoodError

UP = "model.layers.1.mlp.up_proj.weight"
MLX = {"bits": 4, "group_size": 64}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [44, 20]}


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, "olmo2", dtype=torch.float32)


def edit_tensors(folder, changes):
    """A tensor of None is removed."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: each.clone() for name, each in tensors.items() if each is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def fp8_weight():
    return (10 * torch.randn(88, 60)).to(torch.float8_e4m3fn)


def test_scales_that_only_another_file_describes_are_not_dropped(folder, backend):
    edit_tensors(folder, {UP: fp8_weight(), f"{UP}_scale": torch.tensor(0.02)})
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(DraftwoodError, match=r"quantized.*up_proj\.weight_scale"):
        load(folder)


def test_fp8_blocks_are_dequantized(folder):
    weight, scales = fp8_weight(), 0.03 * torch.rand(2, 3)
    edit_tensors(folder, {UP: weight.float() * torch.kron(scales, torch.ones(44, 20))})
    expected = their_logits(folder)
    edit_tensors(folder, {UP: weight, f"{UP}_scale_inv": scales})
    tiny.edit_json(folder / "config.json", quantization_config=FP8)
    assert our_logits(load(folder, dtype="float32")) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("settings", "scales", "message"),
    [
        ({"quantization_config": FP8}, "_scale", "weight_scale_inv is missing"),
        ({"quantization_config": FP8 | {"weight_block_size": [64, 20]}}, "_scale_inv", "weight_block_size"),
        ({"quantization_config": {"quant_method": "modelopt"}}, "_scale", "modelopt"),
        ({"quantization_config": {"quant_method": "eetq"}}, "_scale", "eetq"),
        ({"quantization": MLX, "quantization_config": MLX}, "_scale", "MLX"),
    ],
)
def test_other_quantized_layouts_are_named(folder, settings, scales, message):
    edit_tensors(folder, {UP: fp8_weight(), UP + scales: torch.ones(2, 3)})
    tiny.edit_json(folder / "config.json", **settings)
    with pytest.raises(DraftwoodError, match=f"is quantized.*{message}"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}_scale": torch.ones(1)}, "weight_scale is unexpected"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(88, 60)}, r"layers\.2\.mlp\.up_proj\.weight is unexpected"),
        ({UP: torch.ones(88, 30)}, r"up_proj\.weight has shape \[88, 30\], not \[88, 60\]"),
        ({UP: torch.ones(88, 60, dtype=torch.int8)}, r"up_proj\.weight is int8"),
        ({UP: None}, r"up_proj\.weight is missing"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, backend, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(DraftwoodError, match=message):
        load(folder)


def test_tensors_that_change_nothing_are_left_out(folder, backend):
    expected = their_logits(folder)
    names = ["vision_model.fc.weight", "model.layers.2.eh_proj.weight", "v_head.summary.weight"]
    names += [f"model.layers.0.{name}" for name in ("attn.masked_bias", "self_attn.rotary_emb.inv_freq")]
    edit_tensors(folder, dict.fromkeys(names, torch.ones(2, 2)))
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert our_logits(load(folder)) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_the_weights_do_not_follow_their_file(folder, backend, name):
    if name.endswith("bin"):
        torch.save(load_file(folder / "model.safetensors"), folder / name)
        (folder / "model.safetensors").unlink()
    model = load(folder)
    before = our_logits(model)
    with (folder / name).open("r+b") as file:
        file.write(bytes((folder / name).stat().st_size))
    assert (our_logits(model) == before).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": "org/repo"},
        {"attn_implementation": {"": "org/repo"}},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe", "auto_map": {"AutoModelForCausalLM": "org/repo--code.Model"}},
    ],
    ids=str,
)
def test_no_kernel_is_fetched(tmp_path, backend, monkeypatch, settings):
    force_wrapping(monkeypatch)
    folder, asked = write(tmp_path, "mixtral", dtype=torch.float32, **TREES["mixtral"]), []
    expected = their_logits(folder)
    tiny.edit_json(folder / "config.json", **settings)

    def fetch(*args, **_):
        asked.append(args)
        raise OSError("no hub here")

    for name in ("get_kernel_hub", "_kernels_kernelize"):
        monkeypatch.setattr(hub_kernels, name, fetch)
    assert our_logits(load(folder)) == pytest.approx(expected, abs=2e-4)
    assert not asked


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_pickle_with_code_is_refused_in_plain_text(tmp_path, family):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write(tmp_path, family) / "model.safetensors").unlink()
    torch.save({"weight": Code()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(DraftwoodError, match=r"holds code \(\w+\.mkdir\)") as caught:
        load(tmp_path)
    assert str(caught.value).isprintable()
    assert "damaged" not in str(caught.value)
    assert not (tmp_path / "ran").exists()
