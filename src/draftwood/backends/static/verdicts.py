"""The end of a round on the device: choose each node's token, follow the accepted paths, close the cache's gaps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.static.backend import StaticBackend
from draftwood.backends.static.layout import ancestry
from draftwood.backends.static.pool import StaticCache
from draftwood.backends.static.sampling import Draws, draw, signed
from draftwood.core.arrays import Ints
from draftwood.core.buckets import ROW_BUCKETS, power_of_two, row_bucket
from draftwood.core.pages import slots_of
from draftwood.core.sampling import Recipe
from draftwood.core.tree import Tree

_WHOLE_NUMBERS, _FRACTIONS = 7, 4  # columns that the host sends for each row
_DRAWN_TOGETHER = 128  # rows; bounds the memory of a draw over the whole vocabulary


@dataclass(frozen=True)
class Case:
    """One request's rows of the logits."""

    tree: Tree
    text: Sequence[int]  # up to the root
    pages: Sequence[int]
    recipe: Recipe
    alternatives: int


class _Plan(NamedTuple):
    sampled: bool
    ranked: int  # as in `draw`
    alternatives: int


def judge(backend: StaticBackend, cache: StaticCache, logits: Tensor, cases: Sequence[Case]) -> np.ndarray:
    """For each row: the highest logit, the chosen token, its log-probability, then ids and theirs for the best few."""
    count, vocabulary = logits.shape
    rows = row_bucket(count)
    sampled = [case.recipe for case in cases if case.recipe.temperature]
    filtered = any(each.top_k or each.top_p < 1 or each.min_p for each in sampled)
    # Twice top_k leaves room for the tokens that tie with the last.
    ranked = max(power_of_two(2 * each.top_k or vocabulary, 64) for each in sampled) if filtered else 0
    plan = _Plan(bool(sampled), min(ranked, vocabulary), min(max(case.alternatives for case in cases), vocabulary))
    inputs = [(logits, rows), backend.upload(_table(cases, rows, vocabulary, cache.spare_slot))]
    if any(case.recipe.repetition_penalty != 1 for case in cases):
        length = power_of_two(max(len(case.text) for case in cases), 1024)
        texts = np.array([np.pad(case.text, (0, length - len(case.text)), "edge") for case in cases])
        inputs.append((backend.upload(texts)[0], power_of_two(len(cases))))
    [verdicts] = backend.graphs.run((cache.key, plan), partial(_region, plan, cache), inputs, rows <= ROW_BUCKETS[-1])
    return backend.read(verdicts[:count])


def _table(cases: Sequence[Case], rows: int, vocabulary: int, spare_slot: int) -> Ints:
    """Its columns are those that `_region` names. A padding row is a root whose cell is the spare slot."""
    table, first = np.zeros((rows, _WHOLE_NUMBERS + _FRACTIONS), np.int64), 0
    fractions = table.view(np.float64)[:, _WHOLE_NUMBERS:]
    table[:, 1], table[:, 2], table[:, 3], fractions[:, 3] = -1, spare_slot, np.arange(rows), 1
    for index, case in enumerate(cases):
        tree, recipe, here = case.tree, case.recipe, slice(first, first + len(case.tree))
        root_cell = len(case.text) - 1
        table[here, 0], table[first + 1 : here.stop, 1] = tree.tokens, first + tree.parents[1:]
        if len(walked := set(tree.nodes_by_edge().values())) < len(tree):
            # Of twins, the host walks the last. Rounding could lead the other's subtree elsewhere.
            table[[first + node for node in range(len(tree)) if node not in walked], 0] = -1
        table[here, 2] = slots_of(case.pages, range(root_cell, root_cell + len(tree)))
        top_k = min(recipe.top_k or vocabulary, vocabulary)
        table[here, 3:_WHOLE_NUMBERS] = first, index, signed((recipe.key + len(case.text)) % 2**64), top_k
        fractions[here] = recipe.temperature, recipe.top_p, recipe.min_p, recipe.repetition_penalty
        first = here.stop
    return table


def _region(
    plan: _Plan, cache: StaticCache, logits: Tensor, table: Tensor, texts: Tensor | None = None
) -> list[Tensor]:
    tokens, parents, slots, roots, owners, keys, top_k = table[:, :_WHOLE_NUMBERS].unbind(1)
    temperature, top_p, min_p, penalty = table.view(torch.float64)[:, _WHOLE_NUMBERS:].unbind(1)
    on_path = ancestry(parents[None], torch.zeros_like(roots), torch.arange(len(roots), device=roots.device)) > 0
    depths = on_path.sum(1) - 1

    scores = logits = logits.float()
    if texts is not None:  # a node has seen its request's text and its own path
        seen = torch.zeros(len(texts), logits.shape[1], dtype=torch.bool, device=logits.device).scatter_(1, texts, True)
        seen = seen[owners].scatter_(1, tokens.where(on_path, tokens[:, None]).clamp(min=0), True)
        factor = penalty.float()[:, None]
        scores = torch.where(seen, torch.where(logits > 0, logits / factor, logits * factor), logits)
    if plan.sampled:
        columns = [each[:, None].split(_DRAWN_TOGETHER) for each in (keys + depths, top_k, temperature, top_p, min_p)]
        pieces = zip(scores.split(_DRAWN_TOGETHER), *columns, strict=True)
        chosen = torch.cat([draw(piece, Draws(*rest), plan.ranked) for piece, *rest in pieces])
    else:
        chosen = scores.argmax(1)

    wrong = (parents >= 0) & (chosen[parents.clamp(min=0)] != tokens)
    moved = ~(on_path & wrong).any(1) & (depths > 0)
    cache.move(slots.where(moved, cache.blank_slot), slots[roots + depths].where(moved, cache.spare_slot))

    logprobs = logits.log_softmax(1)
    best = logprobs.topk(plan.alternatives)[::-1] if plan.alternatives else ()
    columns = [logits.amax(1, keepdim=True), chosen[:, None], logprobs.gather(1, chosen[:, None]), *best]
    return [torch.cat([each.float() for each in columns], 1)]  # ids stay exact, being below 2 ** 24
