"""The loss: the target's distribution at each depth after some anchors, over a sample of the vocabulary.

The head costs several times the rest of a small drafter. So only the tokens of the text, and those that the
target finds likely in it, are all scored. The others are drawn at random and weighted by their chance, which keeps
the softmax's sum unbiased.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftwood.train.answers import Answer

_SHARPENING = 0.6  # a temperature: between the target's own distribution and its greedy choice
_LEAST_LIKELY = 2e-3
_DRAWN_TOKENS = 1024


@dataclass(frozen=True)
class Lesson:
    """One answer, ready for a pass. A drafter's logits for it are [anchors, depths, shortlist]."""

    tokens: Tensor  # [length]
    features: Tensor  # [length - 1, aux_layers * hidden]
    anchors: Tensor  # ascending positions, each the root of a round
    shortlist: Tensor  # ascending token ids
    offsets: Tensor  # [shortlist]: minus the log of each one's chance of being listed
    labels: Tensor  # [anchors, depths, likely tokens]: places in the shortlist
    chances: Tensor  # the target's, for those; all 0 where there is nothing to learn

    def to(self, device: torch.device) -> "Lesson":
        return Lesson(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def following(self, depths: int) -> Tensor:
        """[anchors, depths]: each anchor and the tokens after it. The last token stands in past the end."""
        places = self.anchors[:, None] + torch.arange(depths, device=self.anchors.device)
        return self.tokens[places.clamp(max=len(self.tokens) - 1)]

    def losses(self, logits: Tensor) -> Tensor:
        """Cross-entropy by depth, summed over the anchors."""
        logprobs = (logits.float() + self.offsets).log_softmax(-1)
        return -(logprobs.gather(-1, self.labels) * self.chances).sum((0, 2))


class Lessons:
    def __init__(self, counts: Tensor, vocabulary: Tensor, anchors: int, depths: int) -> None:
        """`counts` says how common each token is. `vocabulary` lists those that the drafter can guess."""
        self._anchors, self._depths = anchors, depths
        self._allowed = torch.zeros(len(counts), dtype=torch.bool).index_fill(0, vocabulary, True)
        self._rates = torch.zeros(len(counts))
        self._rates[vocabulary] = _drawing_rates(counts[vocabulary])

    def make(self, answer: Answer, random: torch.Generator) -> Lesson:
        anchors = torch.randperm(len(answer.likely) - 1, generator=random)[: self._anchors].sort().values
        guessed = anchors[:, None] + 1 + torch.arange(self._depths)  # places in the answer
        rows = guessed.clamp(max=len(answer.likely) - 1)
        likely, chances = answer.likely[rows], (answer.logprobs[rows] / _SHARPENING).softmax(-1)
        allowed = self._allowed[likely]
        chances = chances * (allowed & allowed[..., :1] & (chances > _LEAST_LIKELY) & (guessed == rows)[..., None])
        chances = chances / chances.sum(-1, keepdim=True).clamp(min=_LEAST_LIKELY)
        # A rare token is a likely mistake only where the text is about it, and there it must always be scored.
        rates = self._rates.index_fill(0, torch.cat([answer.likely.flatten(), answer.tokens]), 1) * self._allowed
        shortlist = (torch.rand(len(rates), generator=random) < rates).nonzero()[:, 0]
        labels = torch.searchsorted(shortlist, likely).clamp(max=len(shortlist) - 1)
        anchors = anchors + answer.prompt_length
        return Lesson(answer.tokens, answer.features, anchors, shortlist, -rates[shortlist].log(), labels, chances)


def _drawing_rates(counts: Tensor) -> Tensor:
    """Common tokens are the usual wrong guesses, so they are drawn most. The rare must be drawn sometimes too."""
    if len(counts) <= _DRAWN_TOKENS:
        return torch.ones_like(counts)
    weights = (counts + 0.02 * counts.mean()) ** 0.75
    for _ in range(8):  # what the commonest get above 1 goes to the others
        weights = (weights * _DRAWN_TOKENS / weights.sum()).clamp(max=1)
    return weights
