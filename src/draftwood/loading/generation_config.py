"""What a model's generation config says about sampling and stopping."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from draftwood.core.errors import DraftwoodError, brief
from draftwood.core.params import SamplingParams
from draftwood.text.tokenizer import is_token_id

_SAME_NAME = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# Settings that change the text in ways that `SamplingParams` cannot, each with its values that have no effect.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"), (0,)),
    **dict.fromkeys(("begin_suppress_tokens", "force_words_ids", "constraints", "dola_layers"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), ()),
    "min_length": (0, 1),  # it counts the prompt
}
_UNSUPPORTED_IF_SAMPLING = {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}
_UNSUPPORTED_IF_GREEDY = {"penalty_alpha": (0,)}
_OPT_OUT = "DRAFTWOOD_GENERATION_CONFIG"
_MAX_BIAS = 100


def generation_defaults(
    settings: Mapping[str, Any], other_ends: Sequence[Any], where: str, vocab_size: int
) -> tuple[SamplingParams, frozenset[int]]:
    """Default settings, and the end tokens: its own, or else the first of `other_ends` that is set.

    As in transformers, a model is greedy unless it says `do_sample`.
    """
    declared = (settings.get("eos_token_id"), *other_ends)
    ends: Any = next((value for value in declared if value is not None), [])
    ends = ends if isinstance(ends, list) else [ends]
    if not all(map(is_token_id, ends)):
        raise DraftwoodError(f"The eos_token_id in or beside {where} must be a token id or a list of them. Correct it.")
    temperature = settings.get("temperature")
    try:
        biases = _biases(settings, ends)
        single = {tokens[0]: bias for _, tokens, bias in biases if len(tokens) == 1 and tokens[0] < vocab_size}
        params = SamplingParams(
            temperature=(1.0 if temperature is None else temperature) if settings.get("do_sample") else 0.0,
            min_tokens=settings.get("min_new_tokens"),
            stop=settings.get("stop_strings") or None,
            logit_bias=single or None,
            **{name: settings[name] for name in _SAME_NAME if name in settings},
        )
    except (ValueError, TypeError) as error:
        raise DraftwoodError(f"Cannot use {where}: {brief(error)}.") from error
    neutral = _UNSUPPORTED | (_UNSUPPORTED_IF_SAMPLING if settings.get("do_sample") else _UNSUPPORTED_IF_GREEDY)
    unsupported = {name for name, values in neutral.items() if settings.get(name) not in (None, *values)}
    unsupported |= {f"{name} of several tokens" for name, tokens, _ in biases if len(tokens) > 1}
    if unsupported and os.environ.get(_OPT_OUT) != "supported":
        raise DraftwoodError(
            f"Draftwood does not follow {', '.join(sorted(unsupported))} in {where}. "
            f"Remove that there, or set {_OPT_OUT}=supported to generate without it."
        )
    return params, frozenset(ends)


def _biases(settings: Mapping[str, Any], ends: Sequence[int]) -> list[tuple[str, Sequence[int], float]]:
    """Each setting's sequences of tokens, with their biases. Bans come last, and so win."""
    given = settings.get("sequence_bias") or ()
    pairs = given.items() if isinstance(given, Mapping) else given
    words = [word for word in settings.get("bad_words_ids") or () if len(word) != 1 or word[0] not in ends]
    return [
        *(("sequence_bias", tokens, max(-_MAX_BIAS, min(bias, _MAX_BIAS))) for tokens, bias in pairs),
        *(("bad_words_ids", word, -_MAX_BIAS) for word in words),
        *(("suppress_tokens", [token], -_MAX_BIAS) for token in settings.get("suppress_tokens") or ()),
    ]
