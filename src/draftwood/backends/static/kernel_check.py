"""Checking an attention kernel against SDPA, on random keys and scattered pages."""

import torch

from draftwood.backends.base import CacheShape
from draftwood.backends.pytorch import TorchBackend, made_current
from draftwood.backends.static.attention import Attention, SdpaAttention
from draftwood.backends.static.layout import Layout, Sizes
from draftwood.backends.static.pool import StaticCache
from draftwood.core.pages import pages_for
from draftwood.core.span import Segment


@torch.inference_mode()
def kernel_error(
    kernel: type[Attention], backend: TorchBackend, shape: CacheShape, heads: int, context: int = 70, window: int = 0
) -> float:
    """The largest difference between `kernel` and SDPA, on a prompt beside a tree, a block and a row."""
    pages = pages_for(context) + 1
    parents = [-1, *(node // 3 for node in range(18))]
    tables = [list(range(index, 4 * pages, 4))[::-1] for index in range(4)]
    prompts = [Segment(table, 0, [0] * (context - index)) for index, table in enumerate(tables[:3])]
    mixed = [
        Segment(tables[0], context + 4, [0] * (len(parents) - 4), parents=parents),
        Segment(tables[1], context - 1, [0] * 5, causal=False),
        Segment(tables[2], context - 2, [0], parents=[-1]),
        Segment(tables[3], 0, [0] * 9),
    ]
    first_level = [Segment(tables[0], context, [0] * 4, parents=parents[:4])]
    results = []
    for kind in (kernel, SdpaAttention):
        cache, random = StaticCache(shape, 4 * pages, backend.device, backend.dtype), torch.Generator().manual_seed(0)
        cache.layers[:, : cache.spare_slot] = torch.nan
        outputs = []
        for segments in (prompts, first_level, mixed):
            sizes = Sizes.of(segments, kind.least_pages)
            rows = sizes.unpack(torch.from_numpy(sizes.pack(segments)).to(backend.device))
            attention = kind(Layout.of(rows, sizes.longest, cache.spare_slot), cache)
            widths = [count * shape.head_dim for count in (heads, shape.heads, shape.heads)]
            queries, keys, values = backend.vector(torch.randn(sizes.rows, sum(widths), generator=random)).split(
                widths, 1
            )
            with made_current(backend.device):
                attention.store(keys, values, 0)
                outputs.append(attention.attend(queries, 0, window)[: sum(len(each.tokens) for each in segments)])
        results.append(torch.cat(outputs).float())
    return float((results[0] - results[1]).abs().max())
