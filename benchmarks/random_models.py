"""Checkpoints of Qwen3-4B's shape with random weights: a target, and a drafter of each kind. Nothing is downloaded."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from draftwood.methods.taps.scorer import scorer_shapes
from draftwood.methods.taps.store import save_scorer
from draftwood.models.draft.block import block_shapes
from draftwood.models.draft.block_config import parse_block
from draftwood.models.draft.corrections import correction_shapes
from draftwood.models.draft.eagle3 import eagle3_shapes
from draftwood.models.draft.eagle3_config import parse_flat_eagle3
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
TINY = QWEN3_4B | {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 256}
# Scales a drafter's logits, which are otherwise so flat that no tree would be more than a few levels deep.
_CONFIDENCE = 20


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
        _write(paths[name], raw, block_shapes(parsed) | correction_shapes(parsed), device)
    scorer = {name: 0.01 * torch.randn(shape) for name, shape in scorer_shapes(hidden, hidden).items()}
    save_scorer(paths["dflash"] / SCORER_FILE, scorer, {})

    raw = config | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": min(32000, vocabulary)}
    shapes = eagle3_shapes(parse_flat_eagle3(raw, "eagle3", target))
    _write(paths["eagle3"], raw, shapes, device, d2t=torch.zeros(raw["draft_vocab_size"], dtype=torch.int64))
    return paths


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
