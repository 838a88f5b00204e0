"""Choosing the fastest wrapper for a transformers model that passes its self-check.

The check is that the model gives the same logits with our masks and cache as in an ordinary forward pass.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from draftwood.core.arrays import Activations
from draftwood.core.batch import PAGE_SIZE, ForwardBatch, SequenceSlice, pages_for
from draftwood.core.errors import DraftwoodError, brief
from draftwood.models.config import ModelConfig
from draftwood.models.hf.base import HFModel, Packing
from draftwood.models.hf.config import attention_kinds
from draftwood.models.hf.masked import MASKED_KINDS, MaskedModel
from draftwood.models.hf.native_attention import NativeAttentionModel
from draftwood.models.hf.sequential import SequentialModel
from draftwood.weights.formats import FLOAT_FORMATS

_ALORA_REASON = "its aLoRA adapter looks for its invocation tokens in each pass, so each must hold the whole text"
_RECURRENT = ("rwkv", "xlstm", "recurrent_gemma")  # their configs list no kinds of layers
_PROMPT, _PATH, _DECOYS = 6, 7, 18  # the lengths of the self-check's parts, in tokens
_FARTHEST = 16384  # the position of the sequence that shares its pass
_NOISE_FACTOR = 2  # a tree's `_error` may be this many times that between two plain passes
# That tolerance has a floor, since two plain passes may happen to round alike, and a ceiling, above which no model's
# rounding explains an error. A wrong position or mask is far above it.
_BOUNDS = {torch.float32: (2e-4, 1e-3), torch.float16: (0.005, 0.02), torch.bfloat16: (0.03, 0.12)}
_QUANTIZED_BOUNDS = (0.06, 0.12)  # such a matrix rounds its inputs to 8 bits, which magnifies the least difference


def wrap(model: Any, name: str, config: ModelConfig, packing: Packing | None = None) -> HFModel:
    if any(getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values()):
        return SequentialModel(model, name, config, packing, _ALORA_REASON, cached=False)
    if not (reason := _known_obstacle(model)):
        if packing:
            with suppress(Exception):  # the next wrapper leaves attention to the model
                native = NativeAttentionModel(model, name, config, packing)
                _check_tree(native)
                return native
        try:
            masked = MaskedModel(model, name, config, packing)
            _check_tree(masked)
            return masked
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model that takes no tree mask can fail in any way
            reason = f"it failed the self-check: {brief(error)}"
    try:
        cached_model = SequentialModel(model, name, config, packing, reason, cached=True)
        _check_steps(cached_model)
        return cached_model
    except Exception as error:
        reason += f"; and it must prefill the whole text for each token, since its cache failed too: {brief(error)}"
    uncached = SequentialModel(model, name, config, packing, reason, cached=False)
    try:
        uncached.forward([[0, 0]], 1, use_cache=False).logits[0, -1]
    except Exception as error:
        raise DraftwoodError(f"{name} does not run as a causal language model: {brief(error)}.") from error
    return uncached


def _known_obstacle(model: Any) -> str | None:
    if getattr(model, "_is_stateful", False) or model.config.model_type in _RECURRENT:
        return "it has recurrent layers, whose state cannot branch"
    if others := [kind for kind in attention_kinds(model.config) if kind not in MASKED_KINDS]:
        return f"it has layers of the kind {others[0]!r}, which are recurrent or take no tree mask"
    if getattr(model.config.get_text_config(decoder=True), "attn_temperature_tuning", False):
        return "it scales attention by a token's index in the pass rather than by its position"
    if "flash" in (implementation := str(model.config._attn_implementation)):
        return f"{implementation} takes no tree mask; load the model with attn_implementation='sdpa'"
    return None


def _tokens(model: HFModel, count: int, seed: int) -> list[int]:
    """Low ids are common words, for which rounding errors are smallest."""
    most = min(model.config.vocab_size, 2000)
    return list(map(int, np.random.default_rng(seed).integers(most // 8, most, count)))


def _check_tree(model: HFModel) -> None:
    """Raises unless a path's logits are the same from inside a tree.

    The path follows decoy nodes and is batched with a far longer sequence. That exposes anything that uses a key's KV
    index instead of its position: ALiBi, or a sliding window that the model applies itself.
    """
    text, decoys = _tokens(model, _PROMPT + _PATH, 0), _tokens(model, _DECOYS, 1)
    root, *path = text[_PROMPT:]
    parents = [-1, *[0] * _DECOYS, 0, *range(_DECOYS + 1, _DECOYS + len(path))]
    tree = SequenceSlice([0, 1], _PROMPT, [root, *decoys, *path], len(parents), parents)
    far = max(0, min(model.config.context, _FARTHEST) - 2 * PAGE_SIZE) // PAGE_SIZE * PAGE_SIZE
    neighbour = SequenceSlice([0] * pages_for(far) + [2], far, decoys, 1)
    cache = model.new_cache(3)
    model(ForwardBatch([SequenceSlice([0], 0, text[:_PROMPT])]), cache)
    if isinstance(model, MaskedModel):  # it would run sequences of such different lengths apart
        logits = model.run_batch([tree, neighbour], cache, ())[0].logits
    else:
        logits = model(ForwardBatch([neighbour, tree]), cache).logits[1:]
    plain = _plain_logits(model, [text], len(path))
    error = _error(logits[_DECOYS + 1 :], plain)
    floor, ceiling = _bounds(model)
    if not error <= floor:
        with sdpa_kernel(SDPBackend.MATH):  # with another kernel and other shapes, it rounds differently
            again = _plain_logits(model, [text * 3] * 2, len(path) + 2 * len(text))[: len(path)]
        _require_within(error, min(ceiling, _NOISE_FACTOR * _error(again, plain)), "a tree pass")


def _check_steps(model: HFModel) -> None:
    """Raises unless the model's own cache works when it is handed back token by token."""
    text = _tokens(model, _PROMPT + _PATH, 0)
    cache = model.new_cache(1)
    sequence = cache.new_sequence()
    steps = []
    for tokens in [text[:_PROMPT], *([token] for token in text[_PROMPT:])]:
        steps.append(model(ForwardBatch([sequence.slice(tokens, 1)]), cache))
        sequence.commit(range(len(tokens)))
    logits = model.backend.stack([step.logits for step in steps[1:]])
    _require_within(_error(logits, _plain_logits(model, [text], _PATH)), _bounds(model)[1], "a cached pass")


def _bounds(model: HFModel) -> tuple[float, float]:
    if any(format.name not in FLOAT_FORMATS for format in model.formats):
        return _QUANTIZED_BOUNDS
    return _BOUNDS.get(torch.float16 if model.kv_dtype else model.dtype, _BOUNDS[torch.bfloat16])


def _plain_logits(model: HFModel, texts: list[list[int]], count: int) -> Tensor:
    """Of the first text's last `count` tokens."""
    logits: Tensor = model.forward(texts, count, use_cache=False).logits[0, -count:].float().cpu()
    return logits


def _error(logits: Activations, plain: Tensor) -> float:
    """The median row's std(difference) / std(logits)."""
    return float(((torch.as_tensor(logits).float().cpu() - plain).std(1) / plain.std(1)).median())


def _require_within(error: float, tolerance: float, what: str) -> None:
    if not error <= tolerance:
        raise ValueError(f"the logits of {what} differ from a plain pass's by {error:.1%} of their spread")
