"""The KV cache as one tensor, allocated at load, since captured graphs keep its address."""

from collections.abc import Sequence

import torch

from draftwood.cache.kv_cache import KVCache
from draftwood.cache.specs import CacheSpec, common_spec
from draftwood.core.batch import PAGE_SIZE


class CudaCache(KVCache):
    def __init__(self, specs: Sequence[CacheSpec], pages: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(pages)
        if (spec := common_spec(specs)) is None:
            raise NotImplementedError("this back end needs the same KV shape in every layer")
        self.spec, self.key = spec, object()  # the key identifies the graphs that use this cache
        # Padding rows write to the spare slot, and read the blank one, which holds zeros.
        self.spare_slot, self.blank_slot = pages * PAGE_SIZE, pages * PAGE_SIZE + 1
        # [layers, slots, keys or values, heads, head_dim]
        size = (len(specs), self.blank_slot + 1, 2, self.spec.heads, self.spec.head_dim)
        self.layers = torch.empty(size, device=device, dtype=dtype)
        self.layers[:, self.spare_slot :] = 0

    def move(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        self.layers.index_copy_(1, targets, self.layers.index_select(1, sources))

    @torch.inference_mode()
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.move(*torch.tensor([list(sources), list(targets)], device=self.layers.device))
