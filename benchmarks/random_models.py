"""Checkpoints of public models' shapes with random weights, and a drafter of each kind. Nothing is downloaded."""

import json
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from draftwood.methods.taps.scorer import scorer_shapes
from draftwood.methods.taps.store import save_scorer
from draftwood.models.config import ConfigJson, ModelConfig
from draftwood.models.draft.block import block_shapes, parse_block
from draftwood.models.draft.eagle3 import eagle3_shapes, parse_flat_eagle3
from draftwood.models.draft.mtp import mtp_shapes
from draftwood.models.families import deepseek_v3
from draftwood.models.gguf_checkpoint import MODULES
from draftwood.models.registry import family_config, family_module
from draftwood.models.tensors import MTP_LAYER, decoder_shapes
from draftwood.weights.hub import SCORER_FILE
from draftwood.weights.source import Shapes

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
_SIZES += "num_attention_heads", "num_key_value_heads", "head_dim"


def _shape(model_type: str, *sizes: int, **more: object) -> dict:
    usual = {"model_type": model_type, "rope_theta": 1e6, "max_position_embeddings": 32768, "dtype": "bfloat16"}
    return usual | dict(zip(_SIZES, sizes, strict=True)) | more


def _experts(count: int, top_k: int, size: int) -> dict:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": size, "norm_topk_prob": True}


_NEMOTRON = {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856, "mamba_num_heads": 64}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 3712}
_NEMOTRON |= {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
SHAPES = {
    "Qwen3-4B": _shape("qwen3", 151936, 2560, 9728, 36, 32, 8, 128, tie_word_embeddings=True),
    "Qwen3.5-27B": _shape("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, 256, linear_num_value_heads=48),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, **_experts(128, 8, 768)),
    "Qwen3.5-0.8B": _shape("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256, linear_num_value_heads=16),
    "Qwen3.5-4B": _shape("qwen3_5_text", 248320, 2560, 9216, 32, 16, 4, 256, linear_num_value_heads=32),
    "Qwen3-30B-A3B-quarter": _shape("qwen3_moe", 49152, 2048, 6144, 12, 32, 4, 128, **_experts(128, 8, 768)),
    "gpt-oss-20b": _shape("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, num_local_experts=32, num_experts_per_tok=4),
    "GLM-4.7-Flash": _shape("glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, 64),
    "Nemotron-3-Nano-30B-A3B": _shape("nemotron_h", 131072, 2688, 1856, 52, 32, 2, 128, **_NEMOTRON),
}
SHAPES["gpt-oss-20b-third"] = SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 8, "vocab_size": 67029}
SHAPES["GLM-4.7-Flash-quarter"] = SHAPES["GLM-4.7-Flash"] | {"num_hidden_layers": 12, "vocab_size": 38720}
for _name in ("Qwen3.5-0.8B", "Qwen3.5-4B"):
    SHAPES[_name]["tie_word_embeddings"] = True
# Scales a drafter's logits, which are otherwise so flat that no tree would be more than a few levels deep.
_CONFIDENCE = 20
# Where a block has its 16-bit factors, and the spread of the integers that they multiply.
_FACTORS = {"Q4_0": ([0], 5), "Q4_K": ([0, 2], 320), "Q6_K": ([208], 1400), "Q8_0": ([0], 74)}
_POOL_BLOCKS = 2**17 - 1  # a tensor repeats this many, since drawing each byte would take minutes
_METADATA = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def tiny(config: dict) -> dict:
    """The same kinds of layers, for a rehearsal."""
    small = dict(zip(_SIZES, (300, 32, 64, 4, 2, 1, 16), strict=True), max_position_embeddings=256)
    if config["model_type"].startswith("qwen3_5"):
        small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        small |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    if "moe" in config["model_type"]:
        small |= _experts(4, 2, 32) | {"shared_expert_intermediate_size": 32}
    return config | small


def write_models(folder: Path, config: dict, device: torch.device, block_size: int = 0) -> dict[str, Path]:
    """A dense target in bfloat16, and its drafters."""
    target = family_config(config, "target")
    hidden, vocabulary = target.hidden_size, target.vocab_size
    small = hidden < 256
    paths = {name: folder / name for name in ("target", "dflash", "domino", "eagle3")}
    _write(paths["target"], config, decoder_shapes(target), device)
    words = Tokenizer(models.WordLevel({"?": 0}, "?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(paths["target"])

    block = config | {"num_hidden_layers": 1 if small else 5, "block_size": block_size or (4 if small else 16)}
    head = {"projector_type": "domino", "shift_label": True, "pure_draft_prefix_len": 1}
    head |= {"gru_hidden_dim": 16 if small else 1024, "emb_dim": 8 if small else 256}
    for name, extra in (("dflash", {}), ("domino", head)):
        raw = block | {"dflash_config": {"mask_token_id": vocabulary - 1} | extra}
        parsed = parse_block(raw, name, target)
        _write(paths[name], raw, block_shapes(parsed), device)
    scorer = {name: 0.01 * torch.randn(shape) for name, shape in scorer_shapes(hidden, hidden).items()}
    save_scorer(paths["dflash"] / SCORER_FILE, scorer, {})

    raw = config | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": min(32000, vocabulary)}
    shapes = eagle3_shapes(parse_flat_eagle3(raw, "eagle3", target))
    _write(paths["eagle3"], raw, shapes, device, d2t=torch.zeros(raw["draft_vocab_size"], dtype=torch.int64))
    return paths


def write_q4_k_m(path: Path, raw: dict) -> Path:
    """With the mix of types that llama.cpp gives that name, and any MTP head. gpt-oss gets MXFP4 and Q8_0."""
    config, family = family_config(raw, "target"), family_module(raw["model_type"])
    layout = getattr(family, "GGUF", deepseek_v3.GGUF)
    writer = gguf.GGUFWriter(path, layout.architecture)
    _add_metadata(writer, ConfigJson(raw, family.DEFAULTS), config, layout.keys)
    shapes = _gguf_shapes(config, layout.tensors)
    kinds = {name: _kind(name, shape, config) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[kinds[name]]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(name, shape, np.dtype("float32"), np.prod(shape) // weights * size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.write_tensor_data(_random_tensor(name, shape, kinds[name], config, random))
    writer.close()
    return path


def _add_metadata(writer: gguf.GGUFWriter, raw: ConfigJson, config: ModelConfig, keys: dict[str, str]) -> None:
    values = {key: raw.get(ours) for key, ours in (_METADATA | keys).items()}
    values["block_count"] = config.num_layers + bool(config.mtp_layer)
    values["rope.freq_base"] = float(raw.rope_parameters()["rope_theta"])
    if config.mtp_layer:
        values["nextn_predict_layers"] = 1
        values["rope.dimension_count"] = 2 * len(config.mtp_layer.rope.spec.frequencies)
    values |= _family_metadata(writer.arch, raw)
    for key, value in values.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{writer.arch}.{key}", value, kind)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*alphabet, "ab", *(f"t{token}" for token in range(len(alphabet) + 1, config.vocab_size))])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(0)


def _family_metadata(architecture: str, raw: ConfigJson) -> dict:
    if architecture.startswith("qwen35"):
        return {"ssm.inner_size": raw.get("linear_num_value_heads") * raw.get("linear_value_head_dim")}
    if architecture == "gpt-oss":
        sizes = {"attention.sliding_window": "sliding_window", "attention.value_length": "head_dim"}
        return {
            key: raw.get(ours) for key, ours in (sizes | {"expert_feed_forward_length": "intermediate_size"}).items()
        }
    if architecture != "deepseek2":
        return {}
    latent, rotated = raw.get("kv_lora_rank"), raw.get("qk_rope_head_dim")
    attention = {"head_count_kv": 1, "kv_lora_rank": latent, "q_lora_rank": raw.get("q_lora_rank")}
    attention |= {"key_length": latent + rotated, "key_length_mla": raw.get("qk_nope_head_dim") + rotated}
    attention |= {"value_length": latent, "value_length_mla": raw.get("v_head_dim")}
    experts = {"count": "n_routed_experts", "used_count": "num_experts_per_tok", "shared_count": "n_shared_experts"}
    experts |= {"feed_forward_length": "moe_intermediate_size", "weights_norm": "norm_topk_prob"}
    return (
        {f"attention.{key}": value for key, value in attention.items()}
        | {f"expert_{key}": raw.get(ours) for key, ours in experts.items()}
        | {"expert_gating_func": 2, "leading_dense_block_count": raw.get("first_k_dense_replace")}
    )


def _gguf_shapes(config: ModelConfig, own_names: dict[str, str]) -> Shapes:
    """Under GGUF's names, with the experts stacked. Of a family's names for one tensor, the first is llama.cpp's."""
    theirs = {ours: name for name, ours in [*MODULES.items(), *reversed(own_names.items())] if name != "attn_out"}
    shapes = {}
    for name, shape in (decoder_shapes(config) | (mtp_shapes(config.mtp_layer) if config.mtp_layer else {})).items():
        parts = name.replace(MTP_LAYER, f"model.layers.{config.num_layers}").split(".")
        layer = config.num_layers if name.startswith("mtp") else parts[2] if parts[1] == "layers" else None
        parts = parts[3:] if parts[1] == "layers" else parts
        if "experts" in parts:
            shape = (1 + int(parts.pop(2)), *shape)
        elif "k_rope_proj" in parts:  # it is stored with the next
            continue
        elif "kv_a_proj" in parts:
            parts[1], shape = "kv_a_proj_with_mqa", (shape[0] + config.layers[0].head_dim, shape[1])
        elif {"k_b_proj", "v_b_proj"} & {*parts}:
            shape = (config.layers[0].heads, shape[0] // config.layers[0].heads, shape[1])
        suffix = f".{parts.pop()}" if parts[-1] in ("weight", "bias") else ""
        shapes[f"blk.{layer}." * (layer is not None) + theirs[".".join(parts)] + suffix] = shape
    return shapes


def _kind(name: str, shape: tuple[int, ...], config: ModelConfig) -> str:
    if len(shape) == 1 or name.endswith("bias") or "conv1d" in name or "gate_inp" in name:
        return "F32"
    if config.layers[0].activation == "clamped_swiglu":
        return "MXFP4" if "exps" in name else "Q8_0"
    if shape[-1] % 256:
        return "Q4_0"
    if not name.startswith("blk"):
        return "Q6_K" if name.startswith("output") or config.tied_head else "Q4_K"
    layer, layers = int(name.split(".")[1]), config.num_layers
    is_wider = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return "Q6_K" if is_wider and any(each in name for each in ("attn_v", "attn_qkv", "ffn_down")) else "Q4_K"


def _random_tensor(
    name: str, shape: tuple[int, ...], kind: str, config: ModelConfig, random: np.random.Generator
) -> np.ndarray:
    """A token's own embedding outweighs what attention adds, or all tokens would choose the same experts."""
    spread = 8 if "token_embd" in name and not config.tied_head else shape[-1] ** -0.5
    if kind != "F32":
        pool = _random_blocks(kind, spread)
        count = np.prod(shape) // gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
        return pool.take(random.integers(_POOL_BLOCKS) + np.arange(count), 0, mode="wrap")
    numbers = random.normal("norm" in name or name.endswith(("ssm_a", "dt.bias")), spread, shape).astype(np.float32)
    return numbers * (-0.1 if name.endswith("ssm_a") else _CONFIDENCE if "shared_head_norm" in name else 1)


@cache
def _random_blocks(kind: str, spread: float) -> np.ndarray:
    """Any bytes are valid codes, so only the scales need care."""
    random = np.random.default_rng(0)
    _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(256, size=(_POOL_BLOCKS, size), dtype=np.uint8)
    if kind == "MXFP4":  # its scale is a power of two, and its values spread by about 3
        blocks[:, 0] = 127 + round(np.log2(spread / 3))
        return blocks
    places, largest = _FACTORS[kind]
    for place in places:
        factors = random.normal(0, spread / largest, (_POOL_BLOCKS, 1))
        blocks[:, place : place + 2] = factors.astype(np.float16).view(np.uint8)
    return blocks


def _write(folder: Path, config: dict, shapes: Shapes, device: torch.device, **more: torch.Tensor) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    random = torch.Generator(device).manual_seed(0)
    tensors = {}
    for name, shape in shapes.items():
        drawn = torch.randn(shape, generator=random, device=device) * shape[-1] ** -0.5
        drawn += len(shape) == 1  # a norm's weights lie around 1
        tensors[name] = (drawn * (_CONFIDENCE if name == "norm.weight" else 1)).bfloat16().cpu()
    save_file(tensors | more, folder / "model.safetensors", {"format": "pt"})
