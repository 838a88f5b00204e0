"""Checking that a wrapped model gives the same logits with our masks and cache as in an ordinary forward pass."""

from typing import cast

import numpy as np
import torch

from draftwood.core.arrays import Activations
from draftwood.core.batch import PAGE_SIZE, ForwardBatch, SequenceSlice, pages_for
from draftwood.models.hf.base import HFModel
from draftwood.models.hf.masked import MaskedModel
from draftwood.models.hf.paged import PagedCache
from draftwood.weights.formats import FLOAT_FORMATS

_PROMPT, _PATH, _DECOYS = 6, 7, 18
_FARTHEST = 16384
# On the median row's std(error) / std(logits). Rounding stays well below; a wrong position or mask is far above.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.12}


def _tokens(model: HFModel, count: int, seed: int) -> list[int]:
    """Low ids are common words, for which rounding errors are smallest."""
    most = min(model.config.vocab_size, 2000)
    return list(map(int, np.random.default_rng(seed).integers(most // 8, most, count)))


def check_tree(model: HFModel) -> None:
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
        logits = model.run_batch([tree, neighbour], cast(PagedCache, cache), ())[0].logits
    else:
        logits = model(ForwardBatch([neighbour, tree]), cache).logits[1:]
    _compare(model, logits[_DECOYS + 1 :], text, "a tree pass")


def check_steps(model: HFModel) -> None:
    """Raises unless the model's own cache works when it is handed back token by token."""
    text, cache = _tokens(model, _PROMPT + _PATH, 0), model.new_cache(1)
    sequence, steps = cache.new_sequence(), []
    for tokens in [text[:_PROMPT], *([token] for token in text[_PROMPT:])]:
        steps.append(model(ForwardBatch([sequence.slice(tokens, 1)]), cache))
        sequence.commit(range(len(tokens)))
    _compare(model, model.backend.stack([step.logits for step in steps[1:]]), text, "a cached pass")


def _tolerance(model: HFModel) -> float:
    # A packed, quantized matrix rounds its inputs to 8 bits, which is as many as bfloat16 keeps.
    if any(format.name not in FLOAT_FORMATS for format in model.formats):
        return _TOLERANCES[torch.bfloat16]
    return _TOLERANCES.get(torch.float16 if model.kv_dtype else model.dtype, _TOLERANCES[torch.bfloat16])


def _compare(model: HFModel, ours: Activations, text: list[int], what: str) -> None:
    theirs = model.forward([text], len(ours), use_cache=False).logits[0, -len(ours) :].float().cpu()
    error = float(((torch.as_tensor(ours).float().cpu() - theirs).std(1) / theirs.std(1)).median())
    if not error <= _tolerance(model):
        raise ValueError(f"the logits of {what} differ from a plain pass's by {error:.1%} of their spread")
