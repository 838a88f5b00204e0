"""What a model's generation config says about sampling and stopping."""

from collections.abc import Mapping, Sequence
from typing import Any

from draftwood.core.errors import DraftwoodError, brief, warn
from draftwood.core.params import SamplingParams
from draftwood.text.tokenizer import is_token_id

_SAME_NAME = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# Each with the value at which it has no effect.
_UNSUPPORTED = {"num_beams": 1, "typical_p": 1} | dict.fromkeys(
    ("no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"), 0
)
_UNSUPPORTED |= dict.fromkeys(("min_length", "epsilon_cutoff", "eta_cutoff", "forced_eos_token_id", "stop_strings"), 0)


def generation_defaults(
    settings: Mapping[str, Any], other_ends: Sequence[Any], where: str
) -> tuple[SamplingParams, frozenset[int]]:
    """Default settings, and the end tokens: its own, or else the first of `other_ends` that is set.

    As in transformers, a model is greedy unless it says `do_sample`.
    """
    if ignored := [name for name, neutral in _UNSUPPORTED.items() if (settings.get(name) or neutral) != neutral]:
        warn(f"Draftwood does not follow {', '.join(ignored)} in {where}, so its text can differ from transformers'.")
    temperature = settings.get("temperature")
    try:
        params = SamplingParams(
            temperature=(1.0 if temperature is None else temperature) if settings.get("do_sample") else 0.0,
            min_tokens=settings.get("min_new_tokens"),
            **{name: settings[name] for name in _SAME_NAME if name in settings},
        )
    except DraftwoodError as error:
        raise DraftwoodError(f"Cannot use {where}: {brief(error)}.") from error
    declared = (settings.get("eos_token_id"), *other_ends)
    ends: Any = next((value for value in declared if value is not None), [])
    ends = ends if isinstance(ends, list) else [ends]
    if not all(map(is_token_id, ends)):
        raise DraftwoodError(f"The eos_token_id in or beside {where} must be a token id or a list of them. Correct it.")
    return params, frozenset(ends)
