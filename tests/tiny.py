"""Tiny random checkpoints, written by transformers."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from draftwood.costs.table import Costs, Curve

VOCAB_SIZE = 259  # every byte, and three special tokens
END = 258
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "<|start|>assistant\n{% if enable_thinking is defined and not enable_thinking %}(no thinking){% endif %}"
)
# No size is a multiple of a vector's width.
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 60,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": END,
}
SMOLLM3 = {"num_hidden_layers": 4, "pad_token_id": None}  # the fourth layer has no RoPE
# Rows are cheap here, as on a GPU.
COSTS = Costs(Curve([1, 16, 64], [0], [[1.0, 1.1, 2.5]]), Curve.constant(0.02), Curve([1, 64], [0], [[0.02, 0.05]]))


def write_tokenizer(folder, reverse=False, template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|pad|>", "<|start|>", "<|end|>"])
    specials = {"eos_token": "<|end|>", "pad_token": "<|pad|>", "unk_token": "<|pad|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **specials).save_pretrained(folder)


def write_model(folder, family="llama", seed=0, dtype=torch.bfloat16, noise=0.0, shard="1GB", **settings):
    """With `noise`, a model that often agrees with the one of the same seed."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | settings), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at 1 and biases at 0, which would hide mistakes
                parameter += 0.2 * torch.randn_like(parameter)
        for parameter in model.parameters():
            parameter += noise * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
