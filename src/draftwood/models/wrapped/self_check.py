"""Whether a wrapped model, driven our way, gives the logits of its own plain passes."""

import numpy as np
import torch
from torch import Tensor

from draftwood.core.pages import PAGE_SIZE, pages_for
from draftwood.core.span import Segment, Span
from draftwood.models.wrapped.base import Wrapped
from draftwood.models.wrapped.masked import MaskedModel
from draftwood.models.wrapped.paged import PagedCache

_PROMPT, _PATH, _DECOYS = 6, 7, 18
_FARTHEST = 16384
# Of the logits' spread, in the median row. Rounding stays well below; one wrong position or mask is well above.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.12}


def _tokens(model: Wrapped, count: int, seed: int) -> list[int]:
    """Low ids are common words, on which rounding is at its mildest."""
    most = min(model.config.vocab_size, 2000)
    return list(map(int, np.random.default_rng(seed).integers(most // 8, most, count)))


def check_tree(model: MaskedModel) -> None:
    """Raises unless a path's logits are the same from inside a tree.

    The path lies behind decoys and beside a far longer sequence. That exposes whatever goes by a key's place in the
    cache and not by its position: ALiBi, or a window of the model's own making.
    """
    text, decoys = _tokens(model, _PROMPT + _PATH, 0), _tokens(model, _DECOYS, 1)
    root, *path = text[_PROMPT:]
    parents = [-1, *[0] * _DECOYS, 0, *range(_DECOYS + 1, _DECOYS + len(path))]
    tree = Segment([0, 1], _PROMPT, [root, *decoys, *path], len(parents), parents)
    far = max(0, min(model.config.context, _FARTHEST) - 2 * PAGE_SIZE) // PAGE_SIZE * PAGE_SIZE
    neighbour = Segment([0] * pages_for(far) + [2], far, decoys, 1)
    cache = PagedCache(3)
    model(Span([Segment([0], 0, text[:_PROMPT])]), cache)
    logits = model.run_batch([tree, neighbour], cache, ())[0].logits
    _compare(model, logits[_DECOYS + 1 :], text, "a tree pass")


def check_steps(model: Wrapped) -> None:
    """Raises unless the model's own cache works when it is handed back token by token."""
    text, cache = _tokens(model, _PROMPT + _PATH, 0), model.new_cache(1)
    model(Span([Segment([0], 0, text[:_PROMPT], 1)]), cache)
    steps = [model(Span([Segment([0], at, text[at : at + 1], 1)]), cache) for at in range(_PROMPT, len(text))]
    _compare(model, torch.cat([step.logits for step in steps]), text, "a cached pass")


def _compare(model: Wrapped, ours: Tensor, text: list[int], what: str) -> None:
    theirs = model.forward([text], len(ours), use_cache=False).logits[0, -len(ours) :].float().cpu()
    error = float(((ours.float().cpu() - theirs).std(1) / theirs.std(1)).median())
    if not error <= _TOLERANCES.get(model.backend.dtype, _TOLERANCES[torch.bfloat16]):
        raise ValueError(f"the logits of {what} differ from a plain pass's by {error:.1%} of their spread")
