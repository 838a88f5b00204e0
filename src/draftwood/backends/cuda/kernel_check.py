"""Checking the kernels that the output depends on against PyTorch, on random numbers and scattered pages."""

import torch

from draftwood.backends.base import RopeSpec
from draftwood.backends.cuda.attention import Attention, SdpaAttention
from draftwood.backends.cuda.cache import CudaCache
from draftwood.backends.cuda.layout import AttentionMetadata, PaddedSizes
from draftwood.backends.cuda.tree_ops import TreeOps
from draftwood.backends.torch.backend import TorchBackend, made_current
from draftwood.cache.specs import KVSpec
from draftwood.core.batch import SequenceSlice, pages_for
from draftwood.core.plan import Pool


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
        cache = CudaCache([spec], 4 * pages, backend.device, backend.dtype)
        random = torch.Generator().manual_seed(0)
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


@torch.inference_mode()
def tree_kernels_agree(ops: TreeOps, device: torch.device, seed: int = 0) -> bool:
    """Whether `ops` selects, lays out and accepts random trees as `TreeOps` does. Siblings often share a token."""
    random, batch, count, nodes, spare_slot = torch.Generator().manual_seed(seed), 4, 40, 13, 10**6
    parents = (torch.rand(batch, count, generator=random) ** 0.5 * torch.arange(count)).long()
    depths, scores = torch.zeros_like(parents), torch.zeros(batch, count)
    for node in range(1, count):
        above = torch.arange(batch), parents[:, node]
        depths[:, node] = depths[above] + 1
        scores[:, node] = scores[above] - torch.randint(3, (batch,), generator=random)
    tokens = torch.randint(2, parents.shape, generator=random)
    chosen = torch.randint(2, (32,), generator=random)
    pool = Pool(*(each.to(device) for each in (tokens, parents, depths, scores, scores)))
    sizes, results = PaddedSizes(32, 32, batch, 16, 16, 4), []
    empty = sizes.pack([SequenceSlice([3 + index, index, 9 - index], 27 + 2 * index, []) for index in range(3)])
    for each in (ops, TreeOps()):
        with made_current(device):
            trees = each.select(pool, torch.tensor([20, 0, 9, 5], device=device), nodes)
            rows = sizes.unpack(torch.tensor(empty, device=device))
            each.lay_out(trees, rows)
            metadata = each.metadata(rows, sizes.longest, spare_slot)
            moves = each.accept(metadata, chosen.to(device), spare_slot)
        by_row = [value for value in vars(metadata).values() if isinstance(value, torch.Tensor)]
        results.append([trees, rows.tokens[:24], rows.offsets, rows.parents, *by_row, moves])
    return all(map(torch.equal, *results))
