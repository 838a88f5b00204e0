"""What transformers makes of a tokenizer's files. This file runs in a child process: see core/first_use.py."""

import json
from pathlib import Path
from typing import Any

_METHODS = ("encode", "_encode_plus", "decode", "_decode", "apply_chat_template")


def load_tokenizer(folder: str) -> Any:
    from transformers import AutoTokenizer

    # If mistral-common is installed, transformers would prefer its tokenizer, which has no chat template.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    if not tokenizer.chat_template and (of_processor := Path(folder, "chat_template.json")).is_file():
        tokenizer.chat_template = json.loads(of_processor.read_bytes())["chat_template"]
    return tokenizer


def resolve_tokenizer(folder: str) -> dict[str, Any]:
    """The arguments of `FastTokenizer`, or nothing if the tokenizer needs code that only transformers has."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = load_tokenizer(folder)
    if any(getattr(type(tokenizer), name, None) is not getattr(PreTrainedTokenizerFast, name) for name in _METHODS):
        return {}
    return {
        "serialized": tokenizer.backend_tokenizer.to_str(),
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "end_token": tokenizer.eos_token_id,
        "templates": tokenizer.chat_template or "",
        "special_tokens": tokenizer.special_tokens_map,
    }
