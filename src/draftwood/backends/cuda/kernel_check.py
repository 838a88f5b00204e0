"""Checking an attention kernel against SDPA, on random keys and scattered pages."""

import torch

from draftwood.backends.base import RopeSpec
from draftwood.backends.cuda.attention import Attention, SdpaAttention
from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.layout import AttentionMetadata, PaddedSizes
from draftwood.backends.torch.backend import TorchBackend, made_current
from draftwood.cache.specs import KVSpec
from draftwood.core.batch import SequenceSlice, pages_for


@torch.inference_mode()
def kernel_error(
    kernel: type[Attention],
    backend: TorchBackend,
    spec: KVSpec,
    heads: int,
    context: int = 70,
    window: int = 0,
    rope: bool = True,
    causal: bool = False,
) -> float:
    """The largest difference between `kernel` and SDPA, on a batch of a prefill, a tree, a block and a decode."""
    pages = pages_for(context) + 1
    parents = [-1, *(node // 3 for node in range(18))]
    tables = [list(range(index, 4 * pages, 4))[::-1] for index in range(4)]
    prompts = [SequenceSlice(table, 0, [0] * (context - index)) for index, table in enumerate(tables[:3])]
    mixed = [
        SequenceSlice(tables[0], context + 4, [0] * (len(parents) - 4), parents=parents),
        SequenceSlice(tables[1], context - 1, [0] * 5, causal=False),
        SequenceSlice(tables[2], context - 2, [0], parents=[-1]),
        SequenceSlice(tables[3], 0, [0] * 9),
    ]
    first_level = [SequenceSlice(tables[0], context, [0] * 4, parents=parents[:4])]
    rope_spec, results = RopeSpec(tuple(0.8**pair for pair in range(spec.head_dim // 2)), spec.head_dim, 1.1), []
    for kind in (kernel, SdpaAttention):
        cache, random = CudaCache([spec], 4 * pages, backend.device, backend.dtype), torch.Generator().manual_seed(0)
        cache.layers[:, : cache.spare_slot] = torch.nan
        outputs = []
        for slices in (prompts, first_level, mixed):
            sizes = PaddedSizes.of(slices, kind.min_pages)
            rows = sizes.unpack(torch.from_numpy(sizes.pack(slices)).to(backend.device))
            attention = kind(AttentionMetadata.of(rows, sizes.longest, cache.spare_slot), cache)
            widths = [count * spec.head_dim for count in (heads, spec.heads, spec.heads)]
            numbers = torch.randn(sizes.rows, sum(widths), generator=random).to(backend.device, backend.dtype)
            queries, keys, values = numbers.split(widths, 1)
            with made_current(backend.device):
                if rope:
                    queries, keys = attention.rope(queries, rope_spec), attention.rope(keys, rope_spec)
                attention.store(keys, values, 0)
                attended = attention.attend(queries, 0, spec.head_dim**-0.5, window, causal)
            outputs.append(attended[: sum(len(each.tokens) for each in slices)])
        results.append(torch.cat(outputs).float())
    return float((results[0] - results[1]).abs().max())
