"""From a pass's packed rows to `Children`, which are padded to [requests, nodes]."""

from dataclasses import replace
from typing import Any

import numpy as np

from draftwood.backends.base import TopLogprobs
from draftwood.core.arrays import Bools, Floats, Ints
from draftwood.core.drafting import Children


def row_numbers(nodes: Bools) -> Ints:
    """For each true entry of `nodes`, its index among the packed rows."""
    return np.cumsum(nodes).reshape(nodes.shape) - 1


def spread(nodes: Bools, rows: Any, padding: float = 0) -> Any:
    """Unpack `rows`, one for each true entry of `nodes`, to [requests, nodes, ...]."""
    if nodes.all():
        return rows.reshape(*nodes.shape, *rows.shape[1:])
    padded = np.full((*nodes.shape, *rows.shape[1:]), padding, rows.dtype)
    padded[nodes] = rows
    return padded


def all_skipped(nodes: Bools) -> Children:
    return replace(Children.empty(nodes.shape[0], nodes.shape[1], 1), skipped=np.ones_like(nodes))


def scatter(nodes: Bools, top: TopLogprobs, hidden: Floats | None = None) -> Children:
    """`top` and `hidden` have a row for each true entry of `nodes`. The other nodes count as skipped."""
    rows = None if hidden is None else spread(nodes, hidden)
    tokens, logprobs = spread(nodes, top.tokens), spread(nodes, top.logprobs, -np.inf)
    return Children(tokens, logprobs, entropy=spread(nodes, top.entropy), hidden=rows, skipped=~nodes)
