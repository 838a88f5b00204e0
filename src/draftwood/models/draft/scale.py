"""The constant factors that a draft network's config may put on its embedding, values or logits."""

from draftwood.backends.base import Ops, Value
from draftwood.models.loader import Loader


class Scale:
    """A factor of 1 adds no operation."""

    def __init__(self, load: Loader, factor: float) -> None:
        self._factor = None if factor == 1 else load.constant(factor)

    def __call__(self, ops: Ops, x: Value) -> Value:
        return x if self._factor is None else ops.scale(x, self._factor)
