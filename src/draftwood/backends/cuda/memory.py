"""Dividing the GPU's memory that the weights leave: between a pass's temporary tensors, the graphs and the KV cache.

Nearly all of the temporaries are the logits and what the sampler makes of them, so they grow with the vocabulary.
A model with recurrent layers also needs its states, and a record for each row of a tree.
"""

from typing import NamedTuple

import numpy as np

from draftwood.backends.base import CACHE_SHARE, ModelSizes
from draftwood.backends.cuda.sampling import CHUNK_ROWS
from draftwood.cache.recurrent import StatePool
from draftwood.core.batch import MAX_BATCH, pages_for
from draftwood.core.buckets import ROW_BUCKETS

# Eager runs and graphs have separate memory pools, so each of these counts its tensors twice.
_LOGIT_BYTES = 32  # for each logit of a pass
_DRAW_BYTES = 112  # more, for those of the rows that are sampled at one time
_ACTIVATION_BYTES = 8  # for each row of a prefill and column of `ModelSizes.width`
_GRAPH_BYTES = 2**22  # an estimate of what the driver keeps for a captured pass
MIN_GRAPHS, MAX_GRAPHS = 64, 512
_LEAST_CONTEXT = 1024
_ROW_LIMITS = [rows for rows in (*ROW_BUCKETS, *(2**bits for bits in range(11, 18))) if rows >= MAX_BATCH]


class MemoryPlan(NamedTuple):
    max_rows: int  # of a pass's trees
    prefill_rows: int
    graphs: int  # how many are kept
    cache_share: float  # of the free memory


def plan_memory(sizes: ModelSizes, free: int) -> MemoryPlan:
    """The graphs may take an eighth of what is free, and the temporaries a third of the rest."""
    graphs = min(MAX_GRAPHS, max(MIN_GRAPHS, free // 8 // _GRAPH_BYTES))
    left = free - graphs * _GRAPH_BYTES - _state_bytes(sizes, free)
    rows = max((rows for rows in _ROW_LIMITS if temporary_bytes(sizes, rows) <= left / 3), default=MAX_BATCH)
    left -= temporary_bytes(sizes, rows)
    return MemoryPlan(rows, _prefill_rows(rows), graphs, min(CACHE_SHARE, max(0, left) / max(1, free)))


def least_bytes(sizes: ModelSizes) -> int:
    """What a model needs beside its weights: room for a full batch's roots, a few graphs and a short context."""
    cache = pages_for(_LEAST_CONTEXT) * sizes.page_bytes + _state_bytes(sizes, 0)
    return temporary_bytes(sizes, MAX_BATCH) + MIN_GRAPHS * _GRAPH_BYTES + cache


def _state_bytes(sizes: ModelSizes, free: int) -> int:
    """They are allocated as they are first used, so this much must stay free."""
    return StatePool(sizes.state, free, np.zeros, lazy=False).most_bytes if sizes.state else 0


def temporary_bytes(sizes: ModelSizes, rows: int) -> int:
    logits = sizes.vocab_size * (_LOGIT_BYTES * rows + _DRAW_BYTES * min(rows, CHUNK_ROWS))
    records = 4 * sizes.state.record_size * rows if sizes.state else 0
    return logits + records + _ACTIVATION_BYTES * sizes.width * _prefill_rows(rows)


def _prefill_rows(max_rows: int) -> int:
    """A prompt's log-probabilities need logits for every row, at about an eighth of the memory of sampled ones."""
    return max(rows for rows in (*ROW_BUCKETS, 2048) if rows <= 8 * max_rows)
