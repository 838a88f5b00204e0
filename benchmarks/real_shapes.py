"""Writes a checkpoint of a public model's shape with random weights: python benchmarks/real_shapes.py SHAPE FOLDER

It is for timing where the real weights are not at hand. It takes SmolLM2's tokenizer.
"""

import json
import sys
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from draftwood.models.draft.mtp import mtp_shapes
from draftwood.models.registry import family_config
from draftwood.models.tensors import decoder_shapes

_QWEN35 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "Qwen3.5-0.8B": _QWEN35 | dict(zip(_SIZES, (1024, 3584, 24, 8, 2), strict=True), linear_num_value_heads=16),
    "Qwen3.5-4B": _QWEN35 | dict(zip(_SIZES, (2560, 9216, 32, 16, 4), strict=True), linear_num_value_heads=32),
    "Qwen3-30B-A3B-quarter": dict(  # 12 of its 48 layers, and a third of its vocabulary
        zip(_SIZES, (2048, 6144, 12, 32, 4), strict=True),
        architectures=["Qwen3MoeForCausalLM"],
        model_type="qwen3_moe",
        vocab_size=49152,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
}


def main(shape: str, folder: str) -> None:
    raw = SHAPES[shape] | {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "dtype": "bfloat16"}
    config, path, places = family_config(raw, shape), Path(folder), {}
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(path)
    shapes = decoder_shapes(config) | (mtp_shapes(config.mtp_layer) if config.mtp_layer else {})
    torch.manual_seed(0)
    for shard, (_, names) in enumerate(groupby(shapes, lambda name: name.split(".")[:3])):
        tensors = {name: _random(name, shapes[name], 1 - config.layers[0].norm_offset) for name in names}
        save_file(tensors, path / f"model-{shard:05}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"model-{shard:05}.safetensors")
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (path / "config.json").write_text(json.dumps(raw))


def _random(name: str, shape: tuple[int, ...], norm_mean: float) -> torch.Tensor:
    """A token's own embedding outweighs what attention adds, or all tokens would choose the same experts."""
    spread = 1 if "embed_tokens" in name else shape[-1] ** -0.5
    return (torch.randn(shape) * spread + norm_mean * (len(shape) == 1)).bfloat16()


if __name__ == "__main__":
    main(*sys.argv[1:])
