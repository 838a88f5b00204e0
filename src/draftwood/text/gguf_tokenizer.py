"""The tokenizer, chat template and end tokens in a GGUF file's metadata. Text gets the ids that llama.cpp gives it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.text.gguf_pretokenizers import PRE_TOKENIZERS
from draftwood.text.tokenizer_backends import FastTokenizer

_SPACE = "\u2581"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # token types
# GGUF has keys for only three end tokens, so the usual ones are recognised by their text, whatever their type.
_ENDS = ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"]
_ENDS += [
    "<|fim_pad|>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<EOT>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
]
_NO_STRIP = ("<unk>", "<s>", "<|endoftext|>")
_TEMPLATE = "tokenizer.chat_template"


def gguf_tokenizer(name: str, metadata: Mapping[str, Any]) -> FastTokenizer:
    prefix = "tokenizer.ggml."
    settings = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    # Phi-3's special tokens swallow the whitespace after them, which only the model's name tells.
    settings["strips_after_special"] = bool(re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE))
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": value
        for key, value in metadata.items()
        if key.startswith(_TEMPLATE) and isinstance(value, str) and value
    }
    try:
        return _tokenizer(name, settings, templates)
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = f"it has no {prefix}{error.args[0]}" if isinstance(error, KeyError) else brief(error)
        raise DraftwoodError(f"Cannot use the tokenizer in {name}: {cause}.") from error


def _tokenizer(name: str, settings: Mapping[str, Any], templates: Mapping[str, str]) -> FastTokenizer:
    kind, tokens = settings["model"], settings["tokens"]
    types = settings.get("token_type") or [_NORMAL] * len(tokens)
    typed = [(text, _CONTROL if text in _ENDS else type) for text, type in zip(tokens, types, strict=True)]
    vocabulary = {text: token for token, (text, type) in enumerate(typed) if text and type != _UNUSED}
    if kind == "llama":
        merges = _merges(vocabulary, settings.get("scores") or [0] * len(tokens))
        tokenizer, adds_bos = _sentencepiece(vocabulary, settings, merges), True
        settings = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **settings}
    elif kind == "gpt2":
        tokenizer, adds_bos = _byte_level(name, vocabulary, settings)
    elif kind == "gemma4":
        settings = {"add_space_prefix": False, **settings, "add_bos_token": True}  # public files wrongly say false
        tokenizer, adds_bos = _sentencepiece(vocabulary, settings, _listed_merges(vocabulary, settings)), True
    else:
        raise ValueError(f"its kind {kind!r} is unsupported. Use the model's Hugging Face checkpoint")
    strips = settings["strips_after_special"]
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False, special=type != _USER_DEFINED, rstrip=strips and text not in _NO_STRIP)
            for text, type in typed
            if text and type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )

    roles = ("bos", "eos", "eot", "eom", "unknown", "padding")
    ids: dict[str, Any] = {
        role: token for role in roles if (token := settings.get(f"{role}_token_id")) in range(len(tokens))
    }
    if "eos_token_id" in settings and "eos" not in ids:
        warn(f"The end token of {name}, {settings['eos_token_id']!r}, is not in its vocabulary, and is left out.")
    added = {role: role in ids and settings.get(f"add_{role}_token", adds_bos and role == "bos") for role in roles[:2]}
    tokenizer.post_processor = processors.TemplateProcessing(
        ["bos"] * bool(added["bos"]) + ["$A"] + ["eos"] * bool(added["eos"]),
        special_tokens=[
            {"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]} for role in added if added[role]
        ],
    )
    variables = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    special = {variable: tokens[ids[role]] for role, variable in variables.items() if role in ids}
    ends = [ids[role] for role in ("eos", "eot", "eom") if role in ids]
    # In Qwen's vocabulary, "</s>" is ordinary text.
    ends += [token for token, (text, type) in enumerate(typed) if type == _CONTROL and text in (*_ENDS, "</s>")]
    made = FastTokenizer(name, None, tokenizer, False, ids.get("eos"), templates or "", special)
    made.end_tokens = ends
    return made


def _byte_level(name: str, vocabulary: dict[str, int], settings: Mapping[str, Any]) -> tuple[Tokenizer, bool]:
    if not (pre := settings.get("pre")):
        warn(f"{name} names no pre-tokenizer, so its answers may be poor. Use a file from a newer converter.")
    if (rules := PRE_TOKENIZERS.get(pre or "default")) is None:
        raise ValueError(f"its pre-tokenizer {pre!r} is unknown. Use the model's Hugging Face checkpoint")
    tokenizer = Tokenizer(models.BPE(vocabulary, _listed_merges(vocabulary, settings), ignore_merges=rules.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    if settings.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, rules.adds_bos


def _listed_merges(vocabulary: Mapping[str, int], settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in settings["merges"])
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _sentencepiece(vocabulary: dict[str, int], settings: Mapping[str, Any], merges: list[tuple[str, str]]) -> Tokenizer:
    unknown = settings["tokens"][settings.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    prefixed = bool(settings.get("add_space_prefix", True))
    escape = normalizers.Replace(" ", _SPACE)
    tokenizer.normalizer = normalizers.Sequence([*[normalizers.Prepend(_SPACE)] * prefixed, escape])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * prefixed])
    return tokenizer


def _merges(vocabulary: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scored token, and of equals the leftmost."""
    found = [
        (-scores[token], -cut, token, text[:cut], text[cut:])
        for text, token in vocabulary.items()
        for cut in range(1, min(len(text), 256))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    return [(left, right) for *_, left, right in sorted(found)]
