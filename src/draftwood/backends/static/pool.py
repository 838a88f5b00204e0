"""The key/value cache as one tensor that never moves."""

from collections.abc import Sequence

import torch

from draftwood.backends.base import Cache, CacheShape
from draftwood.core.pages import PAGE_SIZE


class StaticCache(Cache):
    def __init__(self, shape: CacheShape, pages: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(pages)
        self.shape, self.key = shape, object()  # graphs that point into it are filed under the key
        self.frequencies = torch.tensor(shape.frequencies, dtype=torch.float32, device=device)
        # Padding writes to the spare slot, and reads the blank one.
        self.spare_slot, self.blank_slot = pages * PAGE_SIZE, pages * PAGE_SIZE + 1
        # [layers, slots, keys or values, heads, head_dim]
        size = (shape.layers, self.blank_slot + 1, 2, shape.heads, shape.head_dim)
        self.layers = torch.empty(size, device=device, dtype=dtype)
        self.layers[:, self.spare_slot :] = 0

    def move(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        self.layers.index_copy_(1, targets, self.layers.index_select(1, sources))

    @torch.inference_mode()
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.move(*torch.tensor([list(sources), list(targets)], device=self.layers.device))
