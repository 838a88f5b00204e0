"""GGUF files for the tests, written by the `gguf` package."""

import json

import gguf
import numpy as np
import tiny
import torch
from safetensors.torch import load_file

from draftwood.weights.gguf import BlockTensor

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "initializer_range": 0.08}
# Where a block has its 16-bit floats, and about how large its integers get.
_FLOATS = {
    "Q4_0": ([0], 8),
    "Q4_1": ([0, 2], 15),
    "Q5_0": ([0], 16),
    "Q5_1": ([0, 2], 31),
    "Q8_0": ([0], 128),
    "Q4_K": ([0, 2], 500),
    "Q5_K": ([0, 2], 1000),
    "Q6_K": ([208], 2000),
    "IQ4_NL": ([0], 128),
    "IQ4_XS": ([0], 2000),
    "Q2_K": ([80, 82], 25),
    "Q3_K": ([108], 60),
    "TQ1_0": ([52], 1),
    "TQ2_0": ([64], 2),
    "IQ1_S": ([0], 10),
    "IQ1_M": ([], 1),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), ([0], 100)),
    **dict.fromkeys(("IQ3_XXS", "IQ3_S"), ([0], 300)),
    "MXFP4": ([], 1),
    "NVFP4": ([], 1),
}


def random_blocks(kind, shape, seed=0):
    """Any bytes are valid codes, so these cover what no quantizer would write, such as -128 and negative scales."""
    random, (places, largest) = np.random.default_rng(seed), _FLOATS[kind]
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(256, size=(np.prod(shape) // weights, size), dtype=np.uint8)
    blocks[: shape[1] // weights] = 255  # the first row has the largest codes
    for place in places:
        scales = random.uniform(-0.2, 0.2, (len(blocks), 1)) / largest
        blocks[:, place : place + 2] = scales.astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = 119 + blocks[:, 0] % 4
    elif kind == "NVFP4":
        blocks[:, :4] %= 20
    elif kind == "IQ1_M":  # the top nibble of its factor
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x20
    return BlockTensor(blocks.ravel(), kind, shape)


def write(path, folder, kinds=("F32",), split=0, metadata=None):
    """The checkpoint in `folder`, with its matrices in `kinds` by turns. Quantized ones get random weights."""
    config = json.loads((folder / "config.json").read_text())
    architecture = config["model_type"].replace("mistral", "llama")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    _add_tokenizer(writer, folder)
    _change(writer, metadata or {})

    number = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    for index, (name, tensor) in enumerate(sorted(load_file(folder / "model.safetensors").items())):
        if architecture in ("llama", "smollm3") and (".q_proj" in name or ".k_proj" in name):
            pairs = torch.arange(len(tensor)).view(-1, 2, head_dim // 2)
            tensor = tensor[pairs.mT.flatten()]
        kind = kinds[index % len(kinds)] if tensor.ndim == 2 else "F32"
        number = gguf.GGMLQuantizationType[kind]
        if kind in _FLOATS:
            data = random_blocks(kind, tuple(tensor.shape), index).rows()
        else:
            data = gguf.quantize(tensor.float().numpy(), number)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data, raw_dtype=number)
    return _finish(writer, path)


def rewrite(path, original, metadata=None, renamed=None, tensors=None):
    """A copy of a file. `renamed` holds the new names of keys and tensors, and `tensors` further ones."""
    reader, renamed = gguf.GGUFReader(original), renamed or {}
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert renamed.keys() <= {*fields, *(tensor.name for tensor in reader.tensors)}
    _change(writer, {renamed.get(key, key): field.contents() for key, field in fields.items()} | (metadata or {}))
    for tensor in reader.tensors:
        writer.add_tensor(renamed.get(tensor.name, tensor.name), tensor.data, raw_dtype=tensor.tensor_type)
    for name, tensor in (tensors or {}).items():
        writer.add_tensor(name, tensor)
    return _finish(writer, path)


def _change(writer, metadata):
    """None removes a key."""
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, folder):
    settings = json.loads((folder / "tokenizer.json").read_text())
    added = {each["content"]: each for each in settings["added_tokens"]}
    ids = settings["model"]["vocab"] | {text: each["id"] for text, each in added.items()}
    tokens, types = sorted(ids, key=ids.get), gguf.TokenType
    writer.add_token_list(tokens)
    special = {text: types.CONTROL if each["special"] else types.USER_DEFINED for text, each in added.items()}
    writer.add_token_types([special.get(text, types.NORMAL) for text in tokens])
    if settings["model"]["byte_fallback"]:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(token) for token in range(len(tokens))])
        writer.add_bos_token_id(ids["<s>"])
        writer.add_eos_token_id(ids["</s>"])
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_merges([" ".join(pair) for pair in settings["model"]["merges"]] or ["no merges"])
        writer.add_eos_token_id(ids["<|end|>"])
    writer.add_chat_template(tiny.TEMPLATE)
