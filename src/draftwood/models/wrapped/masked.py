"""A transformers model that checks trees: it gets our masks, positions and cache, and is itself left as it is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.base import Cache
from draftwood.core.arrays import Bools, Ints
from draftwood.core.pages import PAGE_SIZE
from draftwood.core.span import Segment, Span, View
from draftwood.models.config import ModelConfig
from draftwood.models.language_model import PassOutput
from draftwood.models.wrapped.base import Wrapped
from draftwood.models.wrapped.config import attention_kinds
from draftwood.models.wrapped.paged import PagedCache, PassCache

MASKED_KINDS = ("full_attention", "sliding_attention", "chunked_attention")
_FREE_PADDING = np.array([16, 4096])  # rows, and cells


class MaskedModel(Wrapped):
    def __init__(self, model: Any, name: str, config: ModelConfig) -> None:
        super().__init__(model, name, config)
        self._kinds, cache = attention_kinds(model.config), PagedCache(1)
        self(Span([Segment([0], 0, [0])]), cache)
        if not cache.tables:
            raise ValueError("it does not keep its keys and values in the cache that it is given")
        self.page_bytes = PAGE_SIZE * sum(table[0].nbytes for table in cache.tables.values())

    def new_cache(self, pages: int) -> Cache:
        return PagedCache(pages)

    def __call__(self, span: Span, cache: Cache, taps: tuple[int, ...] = ()) -> PassOutput:
        assert isinstance(cache, PagedCache)
        outputs: dict[int, PassOutput] = {}
        for group in _alike(span.segments):
            outputs |= zip(group, self.run_batch([span.segments[index] for index in group], cache, taps), strict=True)
        ordered = [outputs[index] for index in sorted(outputs)]
        features = self.backend.stack([each.features for each in ordered]) if taps else None
        return PassOutput(self.backend.stack([each.logits for each in ordered]), features)

    def run_batch(self, segments: Sequence[Segment], cache: PagedCache, taps: tuple[int, ...]) -> list[PassOutput]:
        """As one batch, padded on the left by repeating each sequence's first row."""
        views, device = list(map(View.of, segments)), self.backend.device
        width, cells = max(len(view.cells) for view in views), max(len(view.slots) for view in views)
        sources = [np.arange(len(view.cells) - width, len(view.cells)) for view in views]
        rows = [each.clip(min=0) for each in sources]
        tokens = np.stack([view.tokens[each] for view, each in zip(views, rows, strict=True)])
        positions = np.stack([view.positions[view.cells[each]] for view, each in zip(views, rows, strict=True)])
        visible = np.stack([_widened(view.visible[each], cells) for view, each in zip(views, rows, strict=True)])
        cell_positions = np.stack([_widened(view.positions, cells) for view in views])
        masks = {kind: self._mask(kind, visible, positions, cell_positions) for kind in self._kinds}

        read = np.stack([np.pad(view.slots, (0, cells - len(view.slots)), "edge") for view in views])
        written = np.concatenate([view.slots[view.cells] for view in views])
        window = PassCache(cache, np.flatnonzero(np.stack(sources) >= 0), written, read)
        window.past = cells - width
        output = self.forward(
            tokens,
            max(1, *(segment.wanted for segment in segments)),
            attention_mask=masks if len(masks) > 1 else masks.popitem()[1],
            # A drafter's own context may be shorter than its target's.
            position_ids=torch.as_tensor(positions.clip(max=self.config.context - 1), device=device),
            cache=window,
            use_cache=True,
            output_hidden_states=bool(taps),
        )
        logits = output.logits.to(device)
        # Gemma 3n keeps several streams, of which the first is the residual one.
        streams = [output.hidden_states[tap].to(device) for tap in taps]
        features = torch.cat([each[0] if each.ndim == 4 else each for each in streams], -1) if taps else None
        return [
            PassOutput(
                logits[index, logits.shape[1] - segment.wanted :],
                None if features is None else features[index, -len(segment.tokens) :].to(self.backend.dtype),
            )
            for index, segment in enumerate(segments)
        ]

    def _mask(self, kind: str, visible: Bools, positions: Ints, cell_positions: Ints) -> Tensor:
        """[sequences, 1, rows, cells], to be added to the scores."""
        size, own, others = self._kinds[kind], positions[:, :, None], cell_positions[:, None, :]
        if size:
            visible = visible & (own - others < size if kind == "sliding_attention" else own // size == others // size)
        hidden = torch.as_tensor(~visible[:, None], device=self.backend.device)
        return hidden.to(self.backend.dtype) * torch.finfo(self.backend.dtype).min


def _widened(array: np.ndarray, width: int) -> np.ndarray:
    padded = np.zeros((*array.shape[:-1], width), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


def _alike(segments: Sequence[Segment]) -> list[list[int]]:
    """Indices in groups whose padding, in rows and in cells, at most doubles them."""
    sizes = np.array([(len(each.tokens), each.start + len(each.tokens)) for each in segments])
    groups: list[list[int]] = []
    for index in np.argsort(-sizes[:, 1], kind="stable").tolist():
        for group in groups:
            joined = sizes[[*group, index]]
            if (joined.max(0) * len(joined) <= 2 * joined.sum(0) + _FREE_PADDING).all():
                group.append(index)
                break
        else:
            groups.append([index])
    return groups
