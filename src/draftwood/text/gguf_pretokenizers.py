"""How each value of `tokenizer.ggml.pre` splits text into words, which a GGUF file names but does not store."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has made
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says


_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_NOT_CASED = (  # to DeepSeek's first tokenizer
    r"\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{a7ff}\x{ab30}-\x{ab68}"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}"
)
_CASED = rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_NOT_CASED}]]+"
_DEEPSEEK_V3 = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)


def _like_gpt4(digits: int, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: int, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_BY_NAMES = {
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(_like_gpt4(3), True, True),
    "glm4": PreTokenizer(_like_gpt4(3), True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_like_gpt4(3)),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez kormo": PreTokenizer(_like_gpt4(1)),
    "qwen35": PreTokenizer(_like_gpt4(1, r"\p{L}\p{M}")),
    "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion exaone4 a.x-4.0": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
    "tekken pixtral": PreTokenizer(_by_case(1), True, True),
    "gpt-4o llama4": PreTokenizer(_by_case(3, _ENDINGS + "?")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            _CASED,
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _CJK,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 hunyuan-dense": PreTokenizer((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3)),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
