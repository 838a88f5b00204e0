"""Checkpoints of Qwen3-4B's shape with random weights: a target, and a drafter of each kind. Nothing is downloaded."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from draftwood.methods.taps.scorer import scorer_shapes
from draftwood.methods.taps.store import save_scorer
from draftwood.models.draft.block import block_shapes, parse_block
from draftwood.models.draft.eagle3 import eagle3_shapes, parse_flat_eagle3
from draftwood.models.registry import family_config
from draftwood.models.tensors import decoder_shapes
from draftwood.weights.hub import SCORER_FILE
from draftwood.weights.source import Shapes

QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
TINY = QWEN3_4B | {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 256}
# Scales a drafter's logits, which are otherwise so flat that no tree would be more than a few levels deep.
_CONFIDENCE = 20
# Where a block has its 16-bit factors, and the spread of the integers that they multiply.
_FACTORS = {"Q4_0": ([0], 5), "Q4_K": ([0, 2], 320), "Q6_K": ([208], 1400)}


def write_models(folder: Path, config: dict, device: torch.device, block_size: int = 0) -> dict[str, Path]:
    target, small = family_config(config, "target"), config is TINY
    hidden, vocabulary = target.hidden_size, target.vocab_size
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


def write_q4_k_m(path: Path, config: dict) -> Path:
    """With the mix of types that llama.cpp gives that name. Any bytes are valid codes, so only scales need care."""
    layers = config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(config["rope_theta"])
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*alphabet, "ab", *(f"t{token}" for token in range(len(alphabet) + 1, config["vocab_size"]))])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(0)

    edge = layers // 8
    wider = [layer for layer in range(layers) if layer < edge or layer >= 7 * layers // 8 or (layer - edge) % 3 == 2]
    six_bits = ("token_embd", *(f"blk.{layer}.{name}" for layer in wider for name in ("attn_v", "ffn_down")))
    names, random = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, layers), np.random.default_rng(0)
    for name, shape in decoder_shapes(family_config(config, "target")).items():
        name = names.get_name(name, try_suffixes=(".weight",))
        if len(shape) == 1:
            writer.add_tensor(name, random.normal(1, 0.02, shape).astype(np.float32))
            continue
        kind = "Q4_0" if shape[1] % 256 else "Q6_K" if name.startswith(six_bits) else "Q4_K"
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        blocks = random.integers(256, size=(shape[0], shape[1] // weights, size), dtype=np.uint8)
        places, spread = _FACTORS[kind]
        for place in places:
            factors = random.normal(0, shape[1] ** -0.5 / spread, (*blocks.shape[:2], 1))
            blocks[..., place : place + 2] = factors.astype(np.float16).view(np.uint8)
        writer.add_tensor(name, blocks.reshape(shape[0], -1), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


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
