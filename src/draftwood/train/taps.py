"""Fitting TAPS's scorer to traces."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from draftwood.backends.torch.linear import DenseLinear
from draftwood.backends.torch.ops import RowOps
from draftwood.core.arrays import Floats, Ints
from draftwood.core.errors import DraftwoodError
from draftwood.methods.taps.scorer import DEPTHS, CandidatePool, Head, drafter_logits, head_inputs, scorer_shapes
from draftwood.train.traces import Trace, merge

_EPOCHS = 30
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 1e-4
_LARGEST_BATCH = 64  # rounds
_HELD_OUT_SHARE = 0.1
_PATH_LOSS_WEIGHT = 0.5
_MIN_PROB = 1e-6
_MIN_ROUNDS, _AMPLE_ROUNDS = 10, 30_000


@dataclass(frozen=True)
class Fit:
    tensors: dict[str, Tensor]
    loss: float  # on held-out rounds
    drafter_loss: float  # the same, had the drafter's own probabilities been the scores


class TrainableScorer:
    """The network of `Scorer`, with gradients."""

    def __init__(self, traces: Sequence[Trace], embed: Callable[[Ints], Floats], seed: int) -> None:
        self._vocabulary = np.unique(np.concatenate([trace.pool.tokens for trace in traces]))
        self._embeddings = torch.tensor(embed(self._vocabulary))
        hidden = torch.tensor(np.concatenate([trace.pool.hidden for trace in traces[:100]]))
        # The norms of embeddings and hidden states differ a hundredfold between models. Training scales them to about
        # 1, or to less if there are few rounds, which the projections would otherwise overfit.
        length = min(1, len(traces) / _AMPLE_ROUNDS)
        self._scales = {
            f"{name}.weight": length / max(float(rows.norm(dim=1).mean()), 1e-6)
            for name, rows in (("token", self._embeddings), ("hidden", hidden))
        }
        random = torch.Generator().manual_seed(seed)
        self.parameters = dict[str, Tensor]()
        for name, shape in scorer_shapes(self._embeddings.shape[1], hidden.shape[1]).items():
            drawn = torch.randn(shape, generator=random) * (
                0 if name.endswith(("bias", "out.weight")) else shape[-1] ** -0.5
            )
            self.parameters[name] = (torch.ones(shape) if ".norm." in name else drawn).requires_grad_()

    def tensors(self) -> dict[str, Tensor]:
        return {name: each * self._scales.get(name, 1) for name, each in self.parameters.items()}

    def logits(self, pool: CandidatePool) -> Tensor:
        """Each draft token's logit minus its parent's "other" logit."""
        tensors = self.tensors()
        distinct, places = np.unique(pool.tokens, return_inverse=True)
        tokens = functional.linear(self._embeddings[self._vocabulary.searchsorted(distinct)], tensors["token.weight"])
        hidden = None
        if "hidden.weight" in tensors:
            hidden = functional.linear(torch.tensor(pool.hidden), tensors["hidden.weight"])
        depths = tensors["depth.weight"][np.minimum(pool.depths, DEPTHS - 1)]
        edges, others = head_inputs(pool, tokens[places], depths, torch.tensor(pool.scalars), hidden)
        ops: Any = RowOps()
        edge, other = (
            Head.of(name, tensors, lambda vector: vector, DenseLinear.of)(ops, torch.cat(parts, 1))[0][:, 0]
            for name, parts in (("edge", edges), ("other", others))
        )
        learned: Tensor = edge - other[pool.parents]
        return (torch.tensor(drafter_logits(pool), dtype=learned.dtype) + learned)[pool.roots :].clamp(-30, 30)


def _sibling_sums(pool: CandidatePool, values: Tensor) -> Tensor:
    """For each node, the sum over its children of one value per draft token."""
    return values.new_zeros(len(pool.tokens)).index_add(0, torch.tensor(pool.parents[pool.roots :]), values)


def _path_probs(pool: CandidatePool, probs: Tensor) -> Tensor:
    """For each draft token, the product of `probs` from the root down to it."""
    paths = torch.cat([probs.new_ones(pool.roots), probs])
    for level in pool.levels[1:]:
        paths = torch.cat([paths[: level.start], paths[level] * paths[pool.parents[level]], paths[level.stop :]])
    return paths[pool.roots :]


def predicted_probs(pool: CandidatePool, logits: Tensor) -> Tensor:
    weights = logits.exp()
    return weights / (1 + _sibling_sums(pool, weights)[pool.parents[pool.roots :]])


def loss_of(trace: Trace, probs: Tensor) -> Tensor:
    """The mean over parents of KL(target, `probs`), plus half the cross-entropy of the path probabilities."""
    pool = trace.pool
    labels = torch.tensor(trace.probs[trace.pool.roots :], dtype=probs.dtype)
    parents = np.unique(pool.parents[pool.roots :])
    predicted, target = (
        torch.cat([each, 1 - _sibling_sums(pool, each)[parents]]).clamp(_MIN_PROB, 1 - _MIN_PROB)
        for each in (probs, labels)
    )
    divergence = (target * (target / predicted).log()).sum() / len(parents)
    paths = _path_probs(pool, probs).clamp(_MIN_PROB, 1 - _MIN_PROB)
    path_loss = functional.binary_cross_entropy(paths, _path_probs(pool, labels).clamp(0, 1))
    return divergence + _PATH_LOSS_WEIGHT * path_loss


def fit_scorer(
    traces: Sequence[Trace], embed: Callable[[Ints], Floats], seed: int, deadline: float, tick: Callable[[], None]
) -> Fit:
    """Keeps the epoch with the best held-out loss. `embed` gives rows of the target's embedding table."""
    if len(traces) < _MIN_ROUNDS:
        raise DraftwoodError(
            f"Only {len(traces)} rounds were traced, and a scorer needs {_MIN_ROUNDS}. Give more minutes or prompts."
        )
    # Neighbouring rounds share a prompt, so the held-out ones are taken together, from the end.
    count = len(traces) - math.ceil(_HELD_OUT_SHARE * len(traces))
    held_out = merge(traces[count:])
    scorer = TrainableScorer(traces, embed, seed)
    random = np.random.default_rng(seed)
    steps = math.ceil(count / int(np.clip(count // 64, 4, _LARGEST_BATCH)))  # few rounds still need many steps
    optimizer = torch.optim.AdamW(scorer.parameters.values(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _EPOCHS * steps)
    drafter_loss = float(loss_of(held_out, torch.tensor(held_out.pool.scalars[held_out.pool.roots :, 0]).exp()))

    def loss(trace: Trace) -> Tensor:
        return loss_of(trace, predicted_probs(trace.pool, scorer.logits(trace.pool)))

    fits = []
    for _ in range(_EPOCHS):
        for batch in np.array_split(random.permutation(count), steps):
            optimizer.zero_grad()
            loss(merge([traces[index] for index in batch])).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            fits.append(Fit(scorer.tensors(), float(loss(held_out)), drafter_loss))
        tick()
        if time.monotonic() > deadline:
            break
    return min(fits, key=lambda fit: fit.loss)
