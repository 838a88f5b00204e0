"""The check at load: the model's own network runs on the kernels, and each operation's result is examined.

One prefill is compared with PyTorch, operation by operation on the same inputs. Its last rows are then run again, in
trees and prefill chunks of sizes on both sides of every change of tile, and must give the same bits. Only a card can
show that: different tiles may select different tensor-core instructions, which need not round alike.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from draftwood.backends.base import Network
from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors, CudaCache, PaddedSizes, state_plans
from draftwood.backends.cuda.ops import Card, CudaOps, computed
from draftwood.backends.cuda.transfers import pack, unpack
from draftwood.backends.cuda.tree_ops import TreeOps
from draftwood.backends.torch.backend import made_current
from draftwood.backends.torch.cache import TorchCache, state_pool
from draftwood.backends.torch.ops import BatchOps
from draftwood.cache.recurrent import RecurrentState
from draftwood.cache.specs import CacheSpec
from draftwood.core.arrays import Ints
from draftwood.core.batch import ForwardBatch, SequenceSlice, pages_for
from draftwood.core.plan import Candidates

_TOLERANCE = 0.02  # of the error's norm over the result's. Rounding to bfloat16 alone gives about 0.003
_KERNELS = {
    "embed": "embedding",
    "linear": "matmul",
    "norm": "norm",
    "elementwise": "residual or activation",
    "attend": "attention",
    "sparse_attend": "sparse attention",
    "route": "routing",
    "experts": "experts",
    "convolve": "convolution",
    "delta_rule": "delta rule",
    "state_space": "Mamba-2",
    "linear_by_head": "matmul by head",
}
# Rounding could tip a sharp softmax, so the reference repeats all but these in float32.
_IN_16_BITS = ("linear", "linear_by_head", "experts")
_EXPERT_ROWS = 4  # that the reference repeats, since it dequantizes each expert that they use


class KernelMismatch(Exception):
    """Its message names the kernel, and says by how much it differed."""


@dataclass(frozen=True)
class PassCheck:
    """The defaults put the watched rows on both sides of position 256, where a page, a block and a chunk end."""

    network: Network
    specs: Sequence[CacheSpec]
    vocab_size: int
    device: torch.device
    dtype: torch.dtype
    length: int = 260
    watched: int = 6  # the text's last rows
    tree_rows: Sequence[int] = (1, 2, 8, 16, 32, 64, 192)
    chunk_rows: Sequence[int] = (3, 48)

    @torch.inference_mode()
    def run(self, kernels: type[CudaOps], card: Card) -> None:
        """Raises `KernelMismatch`."""
        text_pages = pages_for(self.length)
        pages = [*reversed(range(text_pages)), *range(text_pages, pages_for(self.length + max(self.tree_rows)))]
        states = partial(state_pool, self.specs, lambda: 2**60, self.device)
        cache = CudaCache(self.specs, len(pages), self.device, self.dtype, states())
        text = torch.randint(self.vocab_size, (self.length,), generator=torch.Generator().manual_seed(0)).tolist()
        whole = SequenceSlice(pages[:text_pages], 0, text, self.length)
        others = list(self._other_passes(pages, text))

        def results(
            card: Card, seq: SequenceSlice, watched: Sequence[int], reference: BatchOps | None = None
        ) -> list[tuple[str, Tensor]]:
            ops = _ObservedOps(_ops(kernels, seq, cache, card), reference, len(seq.tokens), watched)
            logits = computed(self.network(ops)[0])
            expected = logits[: self.length].float().logsumexp(1, keepdim=True) if reference else None
            ops.observe("log-softmax", kernels.ranked(card, logits, 1)[0], expected)
            return ops.results

        slices = [whole, *(seq for _, seq, _, _ in others)]
        with made_current(self.device):
            with kernels.compiling():
                for seq in _with_states(slices, cache):
                    results(card._replace(compile_only=True), seq, [0])
            reference_cache = TorchCache(self.specs, text_pages, self.device, torch.float32, states())
            reference = BatchOps(ForwardBatch([whole]), reference_cache)
            passes = _with_states(slices, cache)
            prefilled = results(card, next(passes), range(self.length)[-self.watched :], reference)
            for seq, (what, _, watched, part) in zip(passes, others, strict=True):
                for (kernel, ours), (_, expected) in zip(results(card, seq, watched), prefilled, strict=True):
                    if not torch.equal(ours, expected[part]):
                        difference = (ours.float() - expected[part].float()).abs().max()
                        raise KernelMismatch(f"{kernel} differs by {difference:.2g} between {what} and a long prefill")

    def _other_passes(self, pages: list[int], text: list[int]) -> Iterator[tuple[str, SequenceSlice, list[int], slice]]:
        """Each with its rows that are watched, and which of the watched positions those have."""
        for rows in self.chunk_rows:
            count = min(rows, self.watched)
            chunk = SequenceSlice(pages, self.length - rows, text[-rows:], rows)
            yield f"a prefill of {rows} rows", chunk, list(range(rows - count, rows)), slice(-count, None)
        root, *path = text[-self.watched :]
        for rows in self.tree_rows:
            # Other children of the root come first, so that the path's keys are not at their positions.
            others = max(0, rows - self.watched)
            nodes = [0, *range(1 + others, rows)]
            tokens = [root, *text[:others], *path][:rows]
            tree = SequenceSlice(pages, self.length - self.watched, tokens, rows, [-1, *[0] * others, *nodes[:-1]])
            yield f"a tree of {rows} rows", tree, nodes, slice(len(nodes))


def _with_states(slices: Sequence[SequenceSlice], cache: CudaCache) -> Iterator[SequenceSlice]:
    """The first saves the recurrent states from which the others go on. It must have run before they are taken."""
    if not cache.states:
        yield from slices
        return
    first = RecurrentState(cache.states)
    first.save_at = {seq.start for seq in slices}
    yield replace(slices[0], state=first)
    for seq in slices[1:]:
        state = RecurrentState(cache.states)
        state.resume(first, seq.start)
        yield replace(seq, state=state)


class _ObservedOps:
    """Passes each operation on, and keeps the watched rows of its result. A `reference` must agree with that result."""

    def __init__(self, ops: CudaOps, reference: BatchOps | None, rows: int, watched: Sequence[int]) -> None:
        self.results: list[tuple[str, Tensor]] = []
        self._ops = ops
        self._reference = reference
        self._rows = rows
        self._watched = list(watched)
        self._rotated: dict[int, Tensor] = {}  # the reference's results of `rope`, by the identity of the kernels'

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        result = getattr(self._ops, name)(*arguments)
        expected = None
        if self._reference and name in (*_KERNELS, "rope", "store"):
            expected = getattr(self._reference, name)(*(self._for_reference(name, each) for each in arguments))
            if name == "rope":
                self._rotated[id(result)] = expected.to(computed(arguments[0]).dtype)
        if name in _KERNELS:
            outputs, expected = (each if isinstance(each, list | tuple) else [each] for each in (result, expected))
            for index, output in enumerate(map(computed, outputs)):
                # Of two experts that are nearly tied, either may be chosen. Their weights show any other fault.
                is_compared = self._reference and output.is_floating_point()
                self.observe(_KERNELS[name], output, expected[index] if is_compared else None)
        return result

    def _for_reference(self, name: str, value: Any) -> Any:
        value = self._rotated.pop(id(value)) if id(value) in self._rotated else computed(value)
        if not isinstance(value, Tensor) or value.ndim < 2:
            return value
        rows = value[: _EXPERT_ROWS if name == "experts" else self._rows]
        return rows if name in _IN_16_BITS else rows.float()

    def observe(self, kernel: str, result: Tensor, expected: Tensor | None) -> None:
        label = f"the {kernel} kernel (operation {len(self.results) + 1}, {result.shape[1]} wide)"
        self.results.append((label, result[self._watched]))
        if expected is not None:
            ours, theirs = result[: len(expected)].float(), expected.float()
            error = float(torch.dist(ours, theirs) / theirs.norm().clamp(min=1e-20))
            if not error < _TOLERANCE:
                raise KernelMismatch(f"{label} differs from PyTorch by {error:.1%}")


def _ops(kind: type[CudaOps], seq: SequenceSlice, cache: CudaCache, card: Card) -> CudaOps:
    sizes = PaddedSizes.of([seq], kind.min_pages)
    rows = _on_device(sizes.arrays([seq]) | state_plans(cache, [seq], 1), cache.device)
    metadata = AttentionMetadata.of(rows, sizes.longest, cache.spare_slot)
    return kind(metadata, cache, card, sizes.trees_only)


@torch.inference_mode()
def tree_kernels_agree(ops: TreeOps, device: torch.device, seed: int = 0) -> bool:
    """Whether `ops` selects, lays out and accepts random trees as `TreeOps` does. Siblings often share a token."""
    random = torch.Generator().manual_seed(seed)
    batch, count, nodes = 4, 40, 13
    spare_slot = 10**6
    parents = (torch.rand(batch, count, generator=random) ** 0.5 * torch.arange(count)).long()
    depths, scores = torch.zeros_like(parents), torch.zeros(batch, count)
    for node in range(1, count):
        above = torch.arange(batch), parents[:, node]
        depths[:, node] = depths[above] + 1
        scores[:, node] = scores[above] - torch.randint(3, (batch,), generator=random)
    tokens = torch.randint(2, parents.shape, generator=random)
    chosen = torch.randint(2, (32,), generator=random)
    candidates = Candidates(*(each.to(device) for each in (tokens, parents, depths, scores, scores)))
    sizes = PaddedSizes(32, 32, batch, 16, 16, 4)
    empty = [SequenceSlice([3 + index, index, 9 - index], 27 + 2 * index, []) for index in range(3)]
    results = []
    for each in (ops, TreeOps()):
        with made_current(device):
            trees = each.select(candidates, torch.tensor([20, 0, 9, 5], device=device), nodes)
            rows = _on_device(sizes.arrays(empty), device)
            each.lay_out(trees, rows)
            metadata = each.metadata(rows, sizes.longest, spare_slot)
            moves = each.accept(metadata, chosen.to(device), spare_slot)
        by_row = [value for value in vars(metadata).values() if isinstance(value, torch.Tensor)]
        results.append([trees, rows.tokens[:24], rows.offsets, rows.parents, *by_row, moves])
    return all(map(torch.equal, *results))


def _on_device(arrays: Mapping[str, Ints], device: torch.device) -> BatchTensors:
    packed, layout = pack(arrays, device)
    return BatchTensors.of(unpack(packed.to(device), layout))
