"""Writes a checkpoint of a public model's shape with random weights: python benchmarks/real_shapes.py SHAPE FOLDER

It is for timing where the real weights are not at hand. It takes SmolLM2's tokenizer.
If FOLDER ends in .gguf, that file is written instead, with random Q4_K_M blocks and a made-up tokenizer.
"""

import json
import sys
from itertools import groupby
from pathlib import Path

import torch
from random_models import SHAPES, write_q4_k_m
from safetensors.torch import save_file
from transformers import AutoTokenizer

from draftwood.models.draft.mtp import mtp_shapes
from draftwood.models.registry import family_config
from draftwood.models.tensors import decoder_shapes

# llama.cpp's converter needs these spelled out.
_FOR_TRANSFORMERS = {
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "rms_norm_eps": 1e-6},
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], "rms_norm_eps": 1e-6},
    "qwen3_5_text": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "rms_norm_eps": 1e-6,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}


def main(shape: str, folder: str) -> None:
    if folder.endswith(".gguf"):
        write_q4_k_m(Path(folder), SHAPES[shape])
        return
    raw = SHAPES[shape] | _FOR_TRANSFORMERS[SHAPES[shape]["model_type"]]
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
