"""How each value of GGUF's `tokenizer.ggml.pre` splits text into words. A file names that, but does not store it.

The patterns are those of the models' own tokenizers. llama.cpp simplifies a few, so that they do not split camelCase.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has made
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says
    byte_level: bool = True  # if not, tokens are characters, with bytes as the fallback, as in SentencePiece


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
_KANA_AND_HAN = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASCII_SYMBOLS = r"!-/:-@\[-`{-~"
_DEEPSEEK_WORDS = rf"[{_ASCII_SYMBOLS}][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
_SYMBOLS = r" ?[\p{P}\p{S}]+"
_DEEPSEEK_V3 = rf"{_DEEPSEEK_WORDS}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_OTHERS = r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
_LINES = r"[^\n]+|\n+"
_BLOOM = r" ?[^(\s|.,!?" "\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
# Digits in threes, counted from the right. The first cut, at a multiple of three, bounds the second one's look-ahead.
_THOUSANDS = r"\p{N}{1,510}", r"\p{N}{1,3}(?=(?:\p{N}{3})*\z)"
_JAIS_SPACES = "|".join(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1)) + r"|\s{1,2}(?!\S)|\s"
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
    f"|[\u3105-\u312f]+|{_KANA_AND_HAN}"
)
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    "\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_KIMI_WORDS = _CASED_WORDS.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")


def _like_gpt4(digits: int, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: int, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}|{_OTHERS}[\r\n/]*|{_SPACES}",)


def _split(*patterns: str) -> PreTokenizer:
    return PreTokenizer(patterns)


_GPT4O = _by_case(3, _ENDINGS + "?")
_BY_NAMES = {
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(_like_gpt4(3), True, True),
    "glm4 glm5": PreTokenizer(_like_gpt4(3), True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_like_gpt4(3)),
    "minicpm5": PreTokenizer((r"\p{N}{1,3}", *_like_gpt4(3)), True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez kormo f2llmv2 domyn-edge solar-open grok-2": _split(
        *_like_gpt4(1)
    ),
    "qwen35": PreTokenizer(_like_gpt4(1, r"\p{L}\p{M}")),
    "laguna": _split(_LINES, *_like_gpt4(1)),
    "ufakzeka": _split(rf"{_LEAD}\p{{L}}+|\p{{N}}|{_OTHERS}[\r\n]*|{_SPACES}"),
    "bailingmoe bailingmoe2 llada-moe": _split(rf"{_WORDS}|\p{{N}}|{_OTHERS}[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"),
    "seed-coder": _split(rf"{_WORDS}|\p{{N}}|{_OTHERS}|{_SPACES}"),
    "jais-2": _split(rf"{_WORDS}|\p{{N}}{{1,3}}|{_OTHERS}[\r\n]*|\s*[\r\n]+|{_JAIS_SPACES}"),
    "k2-horizon": _split(rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}\u200c\u200d]+|\p{{N}}{{1,3}}|{_OTHERS}[\r\n]*|{_SPACES}"),
    "exaone-moe": _split(
        rf"{_ENDINGS}|{_LEAD}\p{{L}}\p{{M}}*(?: ?\p{{L}}\p{{M}}*)*|\p{{N}}|{_OTHERS}[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
    ),
    "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion exaone4 a.x-4.0 granite-docling": _split(_GPT2),
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe modern-bert": _split(_GPT2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _split(r"\p{N}", _GPT2),
    "chameleon": PreTokenizer(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", r"\p{N}", rf"[\p{{P}}{_ASCII_SYMBOLS}]", _GPT2),
        adds_bos=True,
    ),
    "tekken pixtral nemotron-3.5-embed": PreTokenizer(_by_case(1), True, True),
    "tekken-num3": PreTokenizer((*_THOUSANDS, *_by_case(3)), True, True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer(_GPT4O),
    "inkling2 granite-embed-multi-97m": PreTokenizer(_GPT4O, True),
    "tiny_aya cohere2moe": _split(*_THOUSANDS, *_GPT4O),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, *_by_case(1, _ENDINGS + "?")), True),
    "flint": _split(r"\p{N}{1,3}", _KANA_AND_HAN, rf"{_CASED_WORDS}|{_SYMBOLS}[\r\n]*|{_SPACES}"),
    "kimi-k2": _split(rf"\p{{Han}}+|{_KIMI_WORDS}|\p{{N}}{{1,3}}|{_OTHERS}[\r\n]*|{_SPACES}"),
    "superbpe": _split(*_THOUSANDS),
    "zonos3": _split(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),
    "bloom poro-chat gpt3-finnish": _split(_BLOOM),
    "viking": _split(_BLOOM, r"\p{N}"),
    "falcon": _split(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "default": _split(r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    "deepseek-coder": _split(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"),
    "deepseek-llm": _split(
        r"[\r\n]", _CASED, "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", r"\s+$", _CJK, r"\p{N}+"
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": _split(r"\p{N}{1,3}", _KANA_AND_HAN, _DEEPSEEK_V3),
    "spark2_5": _split(r"\p{N}{1,3}", _KANA_AND_HAN, rf"{_DEEPSEEK_WORDS}|{_SYMBOLS}|[\r\n]|\s+(?!\S)|\s+", r"\p{N}"),
    "afmoe": _split(*_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK_V3),
    "gemma4 granite-embed-multi-311m sarvam-moe domyn-small": PreTokenizer((_LINES,), byte_level=False),
    "mmbert": PreTokenizer(("\u2581?[^\n\u2581]+|\u2581|\n+",), byte_level=False),
    "soprano": PreTokenizer((r"\p{N}", r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"), byte_level=False),
    "whitespace": PreTokenizer((r"\S+",), byte_level=False),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
