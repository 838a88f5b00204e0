"""Reading what earlier releases stored: a run's report or checkpoint that lacks later fields, and its answers.

An old answer's file does not say which weights wrote it, so the target *rescores* it, by reading the whole answer as a
prompt. That gives the same features, log-probabilities and choices of token as writing it did, up to rounding.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from draftwood.core.arrays import Floats
from draftwood.core.batch import ForwardBatch
from draftwood.loading.loaded import LoadedModel
from draftwood.train.dataset import Answer, AnswerStore, answer_request
from draftwood.train.evaluation import comparison_checksum
from draftwood.train.prompts import EncodedPrompt
from draftwood.weights.formats import BLOCK_FORMATS

_CHUNK = 224  # tokens in a pass
_RESCORED_ANSWERS = 4  # to tell whether a run that recorded no `checkpoint` had these weights


class Difference(NamedTuple):
    """Between a stored answer and what the target computes for it."""

    logprobs: float  # the root mean square, in nats
    features: float  # the root mean square over tokens, each relative to its features' norm
    tokens: float  # the share that the target would not have written

    def within(self, limit: "Difference") -> bool:
        return all(own <= most for own, most in zip(self, limit, strict=True))


# What rounding can explain. Features are stored in bfloat16, so they can differ by its last bit on any processor.
_IN_32_BITS = Difference(logprobs=1e-3, features=2e-3, tokens=0.01)
_IN_16_BITS = Difference(logprobs=0.2, features=0.05, tokens=0.1)
# A model in GGUF's types rounds its activations to 8 bits, and earlier releases did so in other groups. That moves
# SmolLM2-1.7B in Q4_K_M by up to 0.26 nats, 7% of its features and 9% of its tokens.
_IN_8_BITS = Difference(logprobs=0.4, features=0.12, tokens=0.2)


@dataclass(frozen=True)
class RunMigration:
    """Adds the missing fields to a stored run, in memory. It leaves a run of this release as it is."""

    identity: Mapping[str, Any]  # of the run that the command asks for
    store: AnswerStore
    items: Sequence[EncodedPrompt]
    load_target: Callable[[], LoadedModel]

    def update_report(self, report: dict[str, Any], weights: Path) -> None:
        self.update_identity(report["identity"])
        report.setdefault("unseen_prompts", [])  # any prompt may have been trained on
        if "comparison" in report and "comparison_checksum" not in report and weights.is_file():
            report["comparison_checksum"] = comparison_checksum(report["comparison"], weights)

    def update_identity(self, stored: dict[str, Any]) -> None:
        """A run gets this model's `checkpoint` digest only if its answers, if any are left, came from these weights."""
        differing = [name for name, value in self.identity.items() if stored.get(name) != value]
        if "checkpoint" not in stored and differing == ["checkpoint"] and self._has_same_weights():
            stored["checkpoint"] = self.identity["checkpoint"]

    def _has_same_weights(self) -> bool:
        found = ((item, old) for item in self.items if (old := self.store.old_answer(item.tokens)))
        sample = list(islice(found, _RESCORED_ANSWERS))
        if not sample:
            return True
        loaded = self.load_target()
        # The answers may come from other sampling settings, or from a GPU.
        limit = max(_rounding(loaded), _IN_16_BITS)._replace(tokens=1)
        return any(_rescore(loaded, self.store, item.prompt, old).within(limit) for item, old in sample)


def target_wrote(loaded: LoadedModel, store: AnswerStore, prompt: Sequence[int], answer: Answer) -> bool:
    """Whether the target, with today's settings, would write this answer and end it there."""
    written = answer.tokens[len(prompt) :].tolist()
    room = answer_request(loaded, store, prompt).max_length - len(prompt)
    ends = (count for count, token in enumerate(written[:room], 1) if token in store.end_tokens)
    return len(written) == next(ends, room) and _rescore(loaded, store, prompt, answer).within(_rounding(loaded))


def _rounding(loaded: LoadedModel) -> Difference:
    if loaded.target.format.name in BLOCK_FORMATS:
        return _IN_8_BITS
    return _IN_32_BITS if loaded.target.backend.device_name == "cpu" else _IN_16_BITS


def _rescore(loaded: LoadedModel, store: AnswerStore, prompt: Sequence[int], answer: Answer) -> Difference:
    sampler = answer_request(loaded, store, prompt).sampler
    tokens = answer.tokens.tolist()
    features = []
    logprobs = list[torch.Tensor]()
    others = 0
    for chunk_features, logits in _passes(loaded, store, tokens[:-1], len(prompt) - 1):
        features.append(torch.tensor(chunk_features).bfloat16().float())
        for row in logits:
            token = tokens[len(prompt) + len(logprobs)]
            others += sampler.choose(row) != token
            sampler.advance(token)
            logprobs.append(torch.tensor(row).log_softmax(0)[answer.top_tokens[len(logprobs)]])
    ours = torch.cat(features)
    relative = (ours - answer.features.float()).norm(dim=1) / ours.norm(dim=1).clamp(min=1e-6)
    return Difference(_rms(torch.stack(logprobs) - answer.logprobs), _rms(relative), others / len(logprobs))


def _passes(
    loaded: LoadedModel, store: AnswerStore, tokens: list[int], first_logits: int
) -> Iterator[tuple[Floats, Floats]]:
    """For each chunk of `tokens`: its features, and its logits from the position `first_logits` on."""
    backend = loaded.target.backend
    sequence = loaded.cache.new_sequence()
    try:
        while chunk := tokens[sequence.length : sequence.length + _CHUNK]:
            end = sequence.length + len(chunk)
            if not sequence.reserve(end):
                raise MemoryError
            rows = max(0, min(len(chunk), end - first_logits))
            output = loaded.target(ForwardBatch([sequence.slice(chunk, rows)]), loaded.cache, store.aux_layers)
            sequence.commit(range(len(chunk)))
            yield backend.to_host(output.features), backend.to_host(output.logits) if rows else np.zeros((0, 0))
    finally:
        sequence.release()


def _rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())
