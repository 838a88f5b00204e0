"""Bookkeeping for drafters that are networks with a cache of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from draftwood.backends.base import Backend, Cache, Top, cache_pages
from draftwood.backends.static.backend import StaticBackend
from draftwood.core.arrays import Activations, Bools, Floats, Ints
from draftwood.core.beam import BeamDrafter
from draftwood.core.drafting import Children, Drafter, DraftRequest, Level
from draftwood.core.pages import PAGE_SIZE, PagePool
from draftwood.core.span import Segment
from draftwood.drafters.device_beam import DeviceBeam

_SCRATCH_CELLS = 8192


@dataclass
class CachedSequence:
    """Committed cells, then this round's expanded nodes."""

    pages: list[int] = field(default_factory=list)
    cached: int = 0
    # The target's features for the cells after `cached`. They wait for the next `begin`, so a pause costs no time.
    pending: list[Activations] = field(default_factory=list)
    last_feature: Activations = None  # lets EAGLE-3 begin again with nothing new
    parents: list[int] = field(default_factory=list)  # as in `Segment`
    last_level: dict[int, int] = field(default_factory=dict)  # column -> index in `parents`


class CachingDrafter(Drafter, BeamDrafter):
    def __init__(
        self, name: str, backend: Backend, new_cache: Callable[[int], Cache], page_bytes: int, context: int
    ) -> None:
        self.name, self.backend = name, backend
        self.cache = new_cache(cache_pages(backend, page_bytes, context + _SCRATCH_CELLS, share=0.2))
        self.on_device = isinstance(backend, StaticBackend)

    def open(self) -> CachedSequence:
        return CachedSequence()

    def observe(self, state: CachedSequence, tokens: Sequence[int], features: Activations | None) -> None:
        if features is not None:
            state.pending.append(features)

    def fork(self, state: CachedSequence, tokens: Sequence[int]) -> CachedSequence:
        cells = min(state.cached, len(tokens))
        forked = CachedSequence(self.cache.pool.fork(state.pages, cells))
        forked.cached = min(cells, len(forked.pages) * PAGE_SIZE)
        if self.feature_layers and forked.cached < cells:  # the features of the lost cells are gone
            self.close(forked)
            raise NotImplementedError
        for features in state.pending:  # shared, not copied
            if cells < len(tokens):
                forked.pending.append(features[: len(tokens) - cells])
            cells += len(features)
        return forked

    def close(self, state: CachedSequence) -> None:
        self.cache.pool.resize(state.pages, 0)

    @cached_property
    def search(self) -> DeviceBeam:
        assert isinstance(self.backend, StaticBackend)
        return DeviceBeam(self.backend)

    def start_round(self, requests: Sequence[DraftRequest], extra_cells: int) -> Bools:
        """Drop the last round's scratch, and give each request a cell per token and `extra_cells` more.

        Returns which requests got them, as a level of roots. The rest go without guesses.
        """
        pool, fitting = self.cache.pool, np.zeros((len(requests), 1), bool)
        for request in requests:
            request.state.parents, request.state.last_level = [], {0: -1}
            pool.resize(request.state.pages, request.state.cached)
        for index, request in enumerate(requests):
            cells = len(request.tokens) + extra_cells
            fitting[index] = cells > 0 and pool.try_resize(request.state.pages, cells)
        return fitting


def chosen(requests: Sequence[DraftRequest], roots: Bools) -> list[DraftRequest]:
    return list(compress(requests, roots[:, 0].tolist()))


def chunks(start: int, end: int, size: int) -> list[range]:
    return [range(first, min(end, first + size)) for first in range(start, end, size)]


def level_segments(
    requests: Sequence[DraftRequest], level: Level, tokens: Ints, pool: PagePool
) -> tuple[list[Segment], Bools]:
    """Give the level's nodes cells, and say which got one. Where the cache is full, the rest stay leaves."""
    segments, placed = [], np.zeros_like(level.live)
    for index, request in enumerate(requests):
        state: CachedSequence = request.state
        start = state.cached + len(state.parents)
        columns = np.flatnonzero(level.live[index])
        columns = columns[: pool.room(state.pages, start + len(columns)) - start]
        first = len(state.parents)
        state.parents += [state.last_level[parent] for parent in level.parents[index, columns].tolist()]
        state.last_level = {column: first + offset for offset, column in enumerate(columns.tolist())}
        if len(columns):
            pool.resize(state.pages, start + len(columns))
            segments.append(Segment(state.pages, start, tokens[index, columns].tolist(), len(columns), state.parents))
            placed[index, columns] = True
    return segments, placed


def row_numbers(nodes: Bools) -> Ints:
    """Each true entry's place among them all."""
    return np.cumsum(nodes).reshape(nodes.shape) - 1


def spread(nodes: Bools, rows: Any, padding: float = 0) -> Any:
    """Lay one row per true entry of `nodes` over the padded level."""
    if nodes.all():
        return rows.reshape(*nodes.shape, *rows.shape[1:])
    padded = np.full((*nodes.shape, *rows.shape[1:]), padding, rows.dtype)
    padded[nodes] = rows
    return padded


def all_skipped(nodes: Bools) -> Children:
    return replace(Children.empty(nodes.shape[0], nodes.shape[1], 1), skipped=np.ones_like(nodes))


def scatter(nodes: Bools, top: Top, hidden: Floats | None = None) -> Children:
    rows = None if hidden is None else spread(nodes, hidden)
    tokens, logprobs = spread(nodes, top.tokens), spread(nodes, top.logprobs, -np.inf)
    return Children(tokens, logprobs, entropy=spread(nodes, top.entropy), hidden=rows, skipped=~nodes)
