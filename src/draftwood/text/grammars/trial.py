"""Trying a grammar out, to see what it costs. A worker process runs this file, so it imports nothing of Draftwood's."""

import json
import random
import re
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

_STEPS = 32
_END = 256
_TOKEN_NAME = re.compile(r"<[^<>\s]{1,200}>")
_TOKEN_IDS = re.compile(r"<\[\^?[\d,\- ]+\]>")


class _Bytes:
    """A tokenizer with a token for each byte, which is made in a moment."""

    eos_token_id = _END
    bos_token_id = None

    def __init__(self, special_tokens: frozenset[str]) -> None:
        self.tokens = [bytes([byte]) for byte in range(_END)]
        self.tokens += [b"\xff" + name.encode(errors="replace") for name in ("<end of text>", *sorted(special_tokens))]
        self.special_token_ids = list(range(_END, len(self.tokens)))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@lru_cache(maxsize=1)
def _tokenizer(special_tokens: frozenset[str]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes(special_tokens)), slices=[])


def try_out(source: str) -> str:
    """Compiles the grammar, and follows it for a few random bytes. Returns llguidance's error, if any."""
    source = _TOKEN_IDS.sub(f"<[{_END}]>", source)
    texts = (each.get("lark_grammar", "") for each in json.loads(source)["grammars"])
    tokenizer = _tokenizer(frozenset(name for text in texts for name in _TOKEN_NAME.findall(text)))
    matcher = LLMatcher(tokenizer, source, log_level=0)
    draw = random.Random(0)
    for _ in range(_STEPS):
        allowed = [match.start() for match in re.finditer(b"[^\0]", matcher.compute_logit_bias()[:_END])]
        if not allowed:
            break
        matcher.consume_token(draw.choice(allowed))
    return matcher.get_error()[:1000]


def as_lark(grammar: str) -> str:
    """From GBNF or Lark. The conversion takes quadratic time on some grammars."""
    return any_to_lark(grammar)
