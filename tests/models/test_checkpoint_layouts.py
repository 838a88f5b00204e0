"""One model stored in different ways: by llama.cpp's converter, inside a multimodal model, with fused experts."""

import json
import shutil

import built_in
import gguf
import gguf_files
import internals
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from paths import DATA
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from draftwood import DraftwoodError, SamplingParams
from draftwood.core.batch import SequenceSlice
from draftwood.loading.source import ModelSource
from draftwood.weights import fp8
from draftwood.weights.gguf import GgufFile
from draftwood.weights.gguf_location import local_gguf

pytestmark = pytest.mark.filterwarnings("ignore:The context is limited", "ignore::UserWarning:peft")
CONVERTED = DATA / "converted"
EXPECTED = dict(np.load(CONVERTED / "expected.npz"))
TOKENS = list(range(3, 250, 3))
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 60}
MULTIMODAL = {
    "qwen3_5": (tiny.KINDS["qwen3.5"], _QWEN_VISION),
    "qwen3_5_moe": (tiny.KINDS["qwen3.5 moe"], _QWEN_VISION),
    "gemma3": (tiny.KINDS["gemma3"] | {"final_logit_softcapping": None}, _VISION),
    "gemma4": (
        tiny.KINDS["gemma4"] | {"pad_token_id": 0},
        _VISION | {"num_key_value_heads": 2, "position_embedding_size": 8},
    ),
    "lfm2_vl": (tiny.KINDS["lfm2"], _VISION),
    "mistral3": ({"family": "mistral"}, _VISION | {"model_type": "pixtral"}),
}


def logits(model, lora=None, wrapped=False, **options):
    loaded = internals.load(ModelSource(model, lora=lora), **options)
    assert loaded.target.config.wrapped == wrapped
    return loaded.target.backend.to_host(internals.forward(loaded, SequenceSlice(range(3), 0, TOKENS, 2)).logits)


@torch.no_grad()
def their_logits(model):
    return model.eval()(input_ids=torch.tensor([TOKENS])).logits[0, -2:]


def multimodal(folder, model_type):
    text, vision = MULTIMODAL[model_type]
    text = tiny.SIZES | {key.replace("family", "model_type"): value for key, value in text.items()}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(vision))
    return saved(folder, transformers.AutoModelForImageTextToText, config)


def saved(folder, kind, config):
    torch.manual_seed(0)
    tiny.randomize(model := kind.from_config(config, dtype=torch.float32, experts_implementation="eager"))
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return model


@pytest.mark.parametrize("name", [name for name in EXPECTED if not name.endswith("mtp")])
def test_a_converted_model_has_the_logits_of_its_checkpoint(name, backend):
    np.testing.assert_allclose(logits(CONVERTED / f"{name}.gguf", kv_dtype="float32"), EXPECTED[name], atol=5e-4)


@pytest.mark.parametrize(
    ("name", "head"),
    [*((name[:-4], "auto") for name in EXPECTED if name.endswith(" mtp")), ("qwen35", CONVERTED / "qwen35-mtp.gguf")],
)
def test_a_converted_mtp_head_drafts_as_before(make, name, head):
    tree = make(head, "chain:depth=1", CONVERTED / f"{name}.gguf", dtype="float32", kv_dtype="float32").draft(TOKENS)
    expected = EXPECTED[f"{name} mtp"]
    assert (tree.paths(), tree.logprobs) == ([[expected.argmax()]], pytest.approx([expected.max()], abs=1e-3))


def test_ollamas_gpt_oss_has_other_names(tmp_path):
    reader, renamed = gguf.GGUFReader(original := CONVERTED / "gpt-oss.gguf"), {}
    theirs = {"gpt-oss.": "gptoss.", "attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_": "ffn_"}
    for name in (*reader.fields, *(each.name for each in reader.tensors)):
        for old in filter(name.__contains__, theirs):
            renamed[name] = name.replace(old, theirs[old])
    missing = ("expert_feed_forward_length", "rope.scaling.type", "rope.scaling.yarn_truncate")
    metadata = {"general.architecture": "gptoss"} | {f"gptoss.{key}": None for key in missing}
    assert np.array_equal(logits(gguf_files.rewrite(tmp_path / "blob", original, metadata, renamed)), logits(original))


def test_ollamas_gemma3_lacks_its_epsilon_and_has_a_token_with_no_embedding(make, tmp_path):
    stored = GgufFile(original := CONVERTED / "gemma3.gguf").metadata
    more = {"tokenizer.ggml.tokens": ["<image_soft_token>"], "tokenizer.ggml.token_type": [3]}
    metadata = {key: stored[key] + each for key, each in more.items()} | {
        "gemma3.attention.layer_norm_rms_epsilon": None
    }
    params = SamplingParams(max_tokens=5, temperature=0, structured_outputs={"regex": "[a-z]+"})
    files = gguf_files.rewrite(tmp_path / "blob", original, metadata), original
    ours, expected = (make("lookup", "plain", each).generate("a", params)[0].token_ids for each in files)
    assert ours == expected


def test_an_mtp_head_that_is_kept_as_in_the_checkpoint(make, tmp_path):
    """Its norms lack the 1 that the converter adds."""
    original = CONVERTED / "qwen35.gguf"
    weights = internals.load(original).target.weights
    head = {name: weights.read(name).numpy() for name in weights.shapes if name.startswith("mtp.")}
    head = {name: each - ("norm" in name) for name, each in head.items()}
    unused = {name: f"v.{name}" for name in GgufFile(original).tensors if name.startswith("blk.3.")}
    metadata = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": None}
    file = gguf_files.rewrite(tmp_path / "blob", original, metadata, unused, head)
    tree = make("mtp", "chain:depth=1", file, dtype="float32", kv_dtype="float32").draft(TOKENS)
    assert tree.logprobs == pytest.approx([EXPECTED["qwen35 mtp"].max()], abs=1e-3)


def test_a_converted_adapter_has_the_logits_of_pefts(tmp_path):
    base, adapter = CONVERTED / "mixtral.gguf", CONVERTED / "adapters" / "mixtral.gguf"
    expected = np.load(adapter.with_suffix(".npy"))
    np.testing.assert_allclose(logits(base, adapter, kv_dtype="float32"), expected, atol=1e-3)
    for model, lora, message in (
        (CONVERTED / "lfm2.gguf", adapter, "for the architecture 'llama', and the model has 'lfm2'"),
        (tiny.write_model(tmp_path), adapter, "is no GGUF file"),
        (base, base, "no LoRA adapter"),
        (adapter, None, "Give its base as the model"),
    ):
        with pytest.raises(DraftwoodError, match=message):
            logits(model, lora)


def test_an_mtp_head_alone_is_refused_as_the_model():
    with pytest.raises(DraftwoodError, match=r"qwen35-mtp\.gguf holds only an MTP head.*this as the drafter"):
        internals.load(CONVERTED / "qwen35-mtp.gguf")


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_checkpoint_loads_as_its_text_model(model_type, tmp_path):
    expected = their_logits(multimodal(tmp_path, model_type))
    np.testing.assert_allclose(logits(tmp_path), expected, atol=5e-4)


def test_phi4_multimodal_loads_as_its_text_model(tmp_path):
    audio = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_blocks": 1,
        "num_attention_heads": 2,
        "nemo_conv_channels": 16,
    }
    audio |= {"ext_pw_out_channel": 16, "depthwise_separable_out_channel": 16}
    config = transformers.AutoConfig.for_model(
        "phi4_multimodal", **tiny.SIZES, pad_token_id=None, vision_config=dict(_VISION), audio_config=audio
    )
    expected = their_logits(saved(tmp_path, transformers.AutoModelForCausalLM, config))
    np.testing.assert_allclose(logits(tmp_path), expected, atol=5e-4)


def test_experts_may_be_stored_fused_or_one_by_one(tmp_path):
    folder = tiny.write_model(tmp_path / "one", **tiny.KINDS["qwen3 moe"])
    fused = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    file = shutil.copytree(folder, tmp_path / "other") / "model.safetensors"
    assert fused.keys() != load_file(file).keys()
    save_file(fused, file)
    assert np.array_equal(logits(folder), logits(file.parent))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    save_file(fused | {name: fused[name].mT.contiguous()}, file)
    with pytest.raises(DraftwoodError, match=r"layers\.1\.mlp\.experts\.0\.gate_proj\.weight is missing"):
        logits(file.parent)


def restored(folder, tensors, **config):
    """A copy of the model with other tensors."""
    copy = shutil.copytree(folder, folder.with_name("copy"))
    save_file(tensors, copy / "model.safetensors")
    tiny.edit_json(copy / "config.json", **config)
    return copy


def test_mxfp4_experts_stay_packed_with_the_same_weights(tmp_path):
    dense = tiny.write_model(tmp_path / "dense", **tiny.KINDS["gpt-oss"], hidden_size=64, intermediate_size=96)
    tensors = load_file(dense / "model.safetensors")
    packed = {name: each for name, each in tensors.items() if each.ndim < 3}
    for name in tensors.keys() - packed:
        experts, inputs, outputs = tensors[name].shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, codes.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(codes, scales)
    save_file(tensors, dense / "model.safetensors")
    stored = restored(dense, packed, quantization_config={"quant_method": "mxfp4"})
    theirs, ours = (internals.load(each).target for each in (dense, stored))
    assert ours.format.name == "MXFP4"
    for name in theirs.weights.shapes:
        assert np.array_equal(ours.weights.read(name).numpy(), theirs.weights.read(name).numpy())
    assert np.median(np.abs(logits(stored) - logits(dense))) < 0.03 * logits(dense).std()


_CHANNELS = {"quant_method": "compressed-tensors", "format": "float-quantized"}


@pytest.mark.parametrize(
    ("settings", "suffix", "block", "dtype"),
    [
        ({"quant_method": "fp8", "weight_block_size": [32, 16]}, "_scale_inv", (32, 16), torch.float8_e4m3fn),
        ({"quant_method": "fp8"}, "_scale", None, torch.float8_e5m2),
        (_CHANNELS, "_scale", (1, 999), torch.float8_e4m3fn),
    ],
)
def test_fp8_matrices_load_with_their_scales(settings, suffix, block, dtype, tmp_path):
    """No block divides its matrix."""
    dense = tiny.write_model(tmp_path / "dense", **tiny.KINDS["deepseek v3"])
    tensors = load_file(dense / "model.safetensors")
    stored = dict(tensors)
    for name in [name for name in tensors if "proj" in name]:
        rows, columns = tensors[name].shape
        stored[name] = (10 * torch.randn(rows, columns)).to(dtype)
        scales = 0.03 * torch.rand((-(-rows // block[0]), -(-columns // block[1])) if block else ())
        stored |= {name + suffix: scales, name.replace("weight", "input_scale"): torch.ones(())}
        spread = torch.kron(scales, torch.ones(block))[:rows, :columns] if block else scales
        tensors[name] = (stored[name].float() * spread).bfloat16()
    save_file(tensors, dense / "model.safetensors")
    copy = restored(dense, stored, quantization_config=settings)
    assert np.array_equal(logits(copy), logits(dense))
    save_file({key: each for key, each in stored.items() if key != name + suffix}, copy / "model.safetensors")
    with pytest.raises(DraftwoodError, match="is F8_E"):
        logits(copy)


def test_stacked_fp8_experts_are_dequantized_one_by_one(tmp_path, monkeypatch):
    dense = tiny.write_model(tmp_path / "dense", **tiny.KINDS["qwen3 moe"])
    tensors = transformers.AutoModelForCausalLM.from_pretrained(dense).state_dict()
    stored = dict(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        stored[name] = (10 * torch.randn(tensors[name].shape)).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = 0.03 * torch.rand(len(tensors[name]), 1, 1)
        tensors[name] = (stored[name].float() * stored[f"{name}_scale_inv"]).bfloat16()
    save_file(tensors, dense / "model.safetensors")
    counts, dequantized = set(), fp8._dequantized
    monkeypatch.setattr(fp8, "_dequantized", lambda *given: counts.add(given[2].shape[0]) or dequantized(*given))
    assert np.array_equal(logits(restored(dense, stored, quantization_config={"quant_method": "fp8"})), logits(dense))
    assert counts == {1}


@pytest.mark.parametrize(("modules", "wrapped"), [(["q_a_proj", "o_proj"], False), (["q_b_proj", "kv_b_proj"], True)])
def test_an_adapter_of_reordered_projections_runs_through_transformers(modules, wrapped, tmp_path):
    base = tiny.write_model(tmp_path / "base", **tiny.KINDS["glm4 moe lite"], dtype=torch.float32)
    settings = peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False)
    adapted = peft.get_peft_model(built_in.reference(base), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(logits(base, tmp_path / "adapter", wrapped), their_logits(adapted), atol=2e-3)


@pytest.mark.parametrize(
    ("model_type", "modules"),
    [
        ("gemma3", ["q_proj", "down_proj"]),
        ("lfm2_vl", ["w1", "in_proj", "out_proj"]),
        ("qwen3_5", ["q_proj", "in_proj_qkv"]),
    ],
)
def test_an_adapter_of_a_multimodal_model(model_type, modules, tmp_path):
    settings = peft.LoraConfig(r=4, target_modules=modules, alpha_pattern={modules[0]: 20}, init_lora_weights=False)
    adapted = peft.get_peft_model(multimodal(tmp_path / "base", model_type), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(logits(tmp_path / "base", tmp_path / "adapter"), their_logits(adapted), atol=2e-3)
    if model_type == "qwen3_5":
        with pytest.raises(DraftwoodError, match="changes the modules 'linear_attn'"):
            logits(CONVERTED / "qwen35.gguf", tmp_path / "adapter")


@pytest.mark.parametrize("prefix", ["model.text_model.", "thinker.model.", ""])
def test_text_layers_of_an_adapter_under_an_unknown_prefix_are_refused(prefix, tmp_path):
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(multimodal(tmp_path / "base", "gemma3"), settings).save_pretrained(tmp_path / "adapter")
    tensors = load_file(file := tmp_path / "adapter" / "adapter_model.safetensors")
    moved = {name.replace("model.language_model.layers.1", f"{prefix}layers.1"): tensors[name] for name in tensors}
    save_file(moved, file)
    with pytest.raises(DraftwoodError, match=rf"no place for its tensor .*{prefix}layers\.1\.self_attn"):
        logits(tmp_path / "base", tmp_path / "adapter")


def test_an_adapter_may_add_tokens_to_a_multimodal_model(tmp_path):
    model = multimodal(tmp_path / "base", "qwen3_5")
    model.resize_token_embeddings(model.config.text_config.vocab_size + 5, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    np.testing.assert_allclose(logits(tmp_path / "base", tmp_path / "adapter"), their_logits(adapted), atol=2e-3)


@pytest.mark.parametrize(
    ("model_type", "settings", "base", "module"),
    [
        ("gemma3", {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}, CONVERTED / "gemma3.gguf", "norm"),
        ("gemma4", {"target_modules": ["embed_tokens_per_layer"]}, "base", "embed_tokens_per_layer"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(model_type, settings, base, module, tmp_path):
    model = multimodal(tmp_path / "base", model_type)
    peft.get_peft_model(model, peft.LoraConfig(r=4, **settings)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(DraftwoodError, match=f"changes the modules '{module}'"):
        logits(tmp_path / base, tmp_path / "adapter")


def test_what_is_wrong_with_a_multimodal_checkpoint_is_named(tmp_path):
    multimodal(tmp_path, "mistral3")
    config, weights = json.loads((file := tmp_path / "config.json").read_text()), tmp_path / "model.safetensors"
    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(DraftwoodError, match="is stored quantized"):
        logits(tmp_path)
    untied = {"tie_word_embeddings": False}
    file.write_text(json.dumps(config | untied | {"text_config": config["text_config"] | untied}))
    save_file({name: each for name, each in load_file(weights).items() if "lm_head" not in name}, weights)
    with pytest.raises(DraftwoodError, match=r"lm_head\.weight is missing"):
        logits(tmp_path)


def test_a_chat_template_may_be_the_processors(tmp_path):
    folder = tiny.write_model(tmp_path)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert ModelSource(folder).tokenizer.chat_template == tiny.TEMPLATE


def test_a_folder_may_hold_the_mtp_head_beside_its_model(tmp_path):
    shutil.copy(CONVERTED / "qwen35.gguf", tmp_path / "Q-F32.gguf")
    shutil.copy(CONVERTED / "qwen35-mtp.gguf", tmp_path / "mtp-Q-F32.gguf")
    assert local_gguf(tmp_path) == local_gguf(f"{tmp_path}:F32") == [tmp_path / "Q-F32.gguf"]
    assert local_gguf(f"{tmp_path}:mtp-Q-F32.gguf") == [tmp_path / "mtp-Q-F32.gguf"]
