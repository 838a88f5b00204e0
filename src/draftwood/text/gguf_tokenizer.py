"""The tokenizer, chat template and end tokens in a GGUF file's metadata. Text gets the ids that llama.cpp gives it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from draftwood.core.errors import DraftwoodError, brief
from draftwood.text.pre_tokenizers import PRE_TOKENIZERS
from draftwood.text.tokenizer import FastTokenizer
from draftwood.weights.gguf import unsupported_key

_SPACE = "\u2581"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # token types
# GGUF has keys for only three end tokens, so the usual ones are recognised by their text, whatever their type.
_ENDS = ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"]
_ENDS += ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<EOT>", "<eos>", "<turn|>", "<|tool_response>"]
_ENDS += ["<\uff5cend\u2581of\u2581sentence\uff5c>"]
_HARMONY_ENDS = {"<|return|>", "<|call|>"}
_CHECKED_MERGES = 2000
_OF_CHARACTERS = [name for name, rules in PRE_TOKENIZERS.items() if not rules.byte_level]
_NO_STRIP = ("<unk>", "<s>", "<|endoftext|>")
_TEMPLATE = "tokenizer.chat_template"
_PREFIX = "tokenizer.ggml."
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# The keys that are followed, and then those that concern only other tasks or repeat what the first ones say.
_KNOWN_KEYS = re.compile(
    r"tokenizer\.(chat_template.*|huggingface\.json|ggml\.(model|pre|tokens|token_type|scores|merges|suppress_tokens"
    r"|add_space_prefix|normalizer\.nfc|metaspace\.prepend_scheme|\w+_token_ids?|add_\w+_token"
    r"|token_type_count|clean_spaces))"
)
# Those that are supported only if false or empty.
_OFF = ("remove_extra_whitespaces", "precompiled_charsmap", "normalizer.lowercase", "normalizer.strip_accents")


# For files that name none, as early converters and Ollama write them: the architectures, a special token's id and
# text by which their makers' own vocabulary is known, and its pre-tokenizer.
KNOWN_VOCABULARIES = [
    (("llama",), 128009, "<|eot_id|>", "llama-bpe"),
    (("qwen2", "qwen3", "qwen3moe"), 151643, "<|endoftext|>", "qwen2"),
    (("mistral3",), 3, "[INST]", "tekken"),
    (("gpt-oss", "gptoss"), 200006, "<|start|>", "gpt-4o"),
    (("lfm2",), 7, "<|im_end|>", "lfm2"),
]


def gguf_tokenizer(name: str, metadata: Mapping[str, Any]) -> FastTokenizer:
    settings = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    settings["architecture"] = metadata.get("general.architecture")
    # Phi-3's special tokens swallow the whitespace after them, which only the model's name tells.
    settings["strips_after_special"] = bool(re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE))
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": value
        for key, value in metadata.items()
        if key.startswith(_TEMPLATE) and isinstance(value, str) and value
    }
    try:
        for key, value in metadata.items():
            is_off = key.removeprefix(_PREFIX) in _OFF and not value
            if key.startswith("tokenizer.") and not (_KNOWN_KEYS.fullmatch(key) or is_off):
                raise unsupported_key(key, value)
        return _tokenizer(name, settings, templates)
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = f"it has no {_PREFIX}{error.args[0]}" if isinstance(error, KeyError) else brief(error)
        raise DraftwoodError(f"Cannot use the tokenizer in {name}: {cause}.") from error


def _tokenizer(name: str, settings: Mapping[str, Any], templates: Mapping[str, str]) -> FastTokenizer:
    kind, tokens = settings["model"], settings["tokens"]
    if (kind, settings.get("pre")) == ("llama", "gemma4"):  # as Ollama writes it
        kind = "gemma4"
    types = settings.get("token_type") or [_NORMAL] * len(tokens)
    typed = [(text, _CONTROL if text in _ENDS else type) for text, type in zip(tokens, types, strict=True)]
    vocabulary = {text: token for token, (text, type) in enumerate(typed) if text and type != _UNUSED}
    if kind == "llama":
        merges = _scored_merges(vocabulary, settings["scores"])
        tokenizer, adds_bos = _sentencepiece(vocabulary, settings, merges), True
        settings = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **settings}
    elif kind in ("gpt2", "whitespace") and settings.get("pre") in _OF_CHARACTERS:
        tokenizer, adds_bos = _characters(vocabulary, settings), False
    elif kind == "gpt2":
        tokenizer, adds_bos = _byte_level(vocabulary, settings)
    elif kind == "gemma4":
        settings = {"add_space_prefix": False, **settings, "add_bos_token": True}  # public files wrongly say false
        tokenizer, adds_bos = _sentencepiece(vocabulary, settings, _listed_merges(vocabulary, settings)), True
    else:
        raise ValueError(f"its kind {kind!r} is unsupported. Use the model's Hugging Face checkpoint")
    if settings.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [tokenizer.normalizer])])
    strips = settings["strips_after_special"]
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False, special=type != _USER_DEFINED, rstrip=strips and text not in _NO_STRIP)
            for text, type in typed
            if text and type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )

    roles = ("bos", *_END_ROLES, "unknown", "padding")
    ids: dict[str, Any] = {
        role: token for role in roles if (token := settings.get(f"{role}_token_id")) in range(len(tokens))
    }
    tokenizer.post_processor = _bos_and_eos(settings, ids, adds_bos)
    variables = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    special = {variable: tokens[ids[role]] for role, variable in variables.items() if role in ids}
    ends = [ids[role] for role in _END_ROLES if role in ids] + settings.get("eos_token_ids", [])  # the list is Ollama's
    # In Qwen's vocabulary, "</s>" is ordinary text.
    end_texts = {*_ENDS, "</s>"}
    if vocabulary.keys() >= _HARMONY_ENDS:  # there "<|end|>" parts the reasoning from the answer
        end_texts = end_texts - {"<|end|>"} | _HARMONY_ENDS
        ends = [token for token in ends if token != vocabulary.get("<|end|>")]
    ends += [token for token, (text, type) in enumerate(typed) if type == _CONTROL and text in end_texts]
    made = FastTokenizer(name, None, tokenizer, False, ids.get("eos"), templates or "", special)
    made.end_tokens = ends
    made.chat_start = special["bos_token"] if _adds_bos(settings, adds_bos) else ""
    return made


def _adds_bos(settings: Mapping[str, Any], by_default: bool) -> bool:
    return bool(settings.get("add_bos_token", by_default and "bos_token_id" in settings))


def _bos_and_eos(settings: Mapping[str, Any], ids: Mapping[str, int], adds_bos: bool) -> Any:
    """The post-processor that puts them around a text. `ids` has the special tokens that are in the vocabulary."""
    before = ["bos"] if _adds_bos(settings, adds_bos) else []
    after = ["eos"] if settings.get("add_eos_token") else []
    for role, is_needed in (("bos", before), ("eos", after or "eos_token_id" in settings)):
        if is_needed and role not in ids:
            key = f"{role}_token_id"
            raise ValueError(f"its {_PREFIX}{key}, {settings[key]!r}, is not in its vocabulary. Convert it again")
    added = [{"id": role, "ids": [ids[role]], "tokens": [settings["tokens"][ids[role]]]} for role in before + after]
    return processors.TemplateProcessing([*before, "$A", *after], special_tokens=added)


def _pre_tokenizer_name(settings: Mapping[str, Any]) -> str:
    """Converters write "default" for one that they do not know."""
    if (named := settings.get("pre") or "") not in ("", "default"):
        return str(named)
    for architectures, token, text, known in KNOWN_VOCABULARIES:
        if settings["architecture"] in architectures and settings["tokens"][token : token + 1] == [text]:
            return known
    if not named:
        raise ValueError(f"{_PREFIX}pre names no pre-tokenizer, so text would get wrong ids. Use a newer file")
    return "default"


def _byte_level(vocabulary: dict[str, int], settings: Mapping[str, Any]) -> tuple[Tokenizer, bool]:
    pre = _pre_tokenizer_name(settings)
    if (rules := PRE_TOKENIZERS.get(pre)) is None:
        raise ValueError(f"its pre-tokenizer {pre!r} is unknown. Use the model's Hugging Face checkpoint")
    # The originals of Llama 3's and Mistral's tokenizers ignore add_prefix_space.
    if settings.get("add_space_prefix") and not rules.whole_words:
        raise unsupported_key(f"{_PREFIX}add_space_prefix", True)
    if (scheme := settings.get("metaspace.prepend_scheme", "never")) != "never":
        raise unsupported_key(f"{_PREFIX}metaspace.prepend_scheme", scheme)
    tokenizer = Tokenizer(models.BPE(vocabulary, _listed_merges(vocabulary, settings), ignore_merges=rules.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if pre == "default":
        _require_whole_merges(tokenizer, settings["merges"][:_CHECKED_MERGES])
    return tokenizer, rules.adds_bos


def _characters(vocabulary: dict[str, int], settings: Mapping[str, Any]) -> Tokenizer:
    """BPE whose smallest tokens are characters."""
    pre, merges = settings["pre"], _listed_merges(vocabulary, settings)
    tokenizer = _sentencepiece(vocabulary, {"add_space_prefix": False, **settings}, merges)
    splits: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in PRE_TOKENIZERS[pre].patterns]
    if pre == "mmbert":  # every line starts with a space
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in vocabulary if not text.strip("\n")])
        splits.insert(0, pre_tokenizers.Metaspace(_SPACE, "always", split=False))
    elif pre == "soprano":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizers.Replace(Regex(r"\s+"), " ")])
        tokenizer.model.byte_fallback = False
    elif pre == "whitespace":
        tokenizer.normalizer = None
        tokenizer.model.unk_token = None
        splits = [pre_tokenizers.WhitespaceSplit()] if settings["model"] == "whitespace" else splits
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    return tokenizer


def _require_whole_merges(tokenizer: Tokenizer, merges: Sequence[str]) -> None:
    """BPE learns its merges inside words, so a pre-tokenizer that splits one is not the model's."""
    for merge in merges:
        text = tokenizer.decoder.decode(merge.split(" "))
        if text.isascii() and text.strip(" '") and len(tokenizer.pre_tokenizer.pre_tokenize_str(text)) > 1:
            raise ValueError(f"its pre-tokenizer 'default' splits its own token {text!r}. Use a newer file")


def _listed_merges(vocabulary: Mapping[str, int], settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in settings["merges"])
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _sentencepiece(vocabulary: dict[str, int], settings: Mapping[str, Any], merges: list[tuple[str, str]]) -> Tokenizer:
    unknown = settings["tokens"][settings.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    prefixed = bool(settings.get("add_space_prefix", True))
    scheme = settings.get("metaspace.prepend_scheme")
    if scheme and (prefixed or settings["model"] == "gemma4"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        prefixed = scheme != "never"
    else:
        escape = normalizers.Replace(" ", _SPACE)
        tokenizer.normalizer = normalizers.Sequence([*[normalizers.Prepend(_SPACE)] * prefixed, escape])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * prefixed])
    return tokenizer


def _scored_merges(vocabulary: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scored token, and of equals the leftmost."""
    found = [
        (-scores[token], -cut, token, text[:cut], text[cut:])
        for text, token in vocabulary.items()
        for cut in range(1, min(len(text), 256))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    return [(left, right) for *_, left, right in sorted(found)]
