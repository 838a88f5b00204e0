"""The loss: cross-entropy against the target's distribution at each depth after each anchor, with a sampled softmax.

The LM head costs several times the rest of a small drafter. So only the text's own tokens and the target's top tokens
are always scored. The others are sampled, and weighted by 1 / their inclusion probability, which keeps the softmax's
denominator unbiased.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftwood.train.dataset import Answer

_LABEL_TEMPERATURE = 0.6  # sharpens the target's distribution towards its greedy choice
_MIN_LABEL_PROB = 2e-3  # labels below this probability are dropped
_SAMPLED_TOKENS = 1024


@dataclass(frozen=True)
class TrainingExample:
    """One answer, ready for a pass. A drafter's logits for it are [anchors, depths, sampled_vocab]."""

    tokens: Tensor  # [length]
    features: Tensor  # [length - 1, aux_layers * hidden]
    anchors: Tensor  # ascending positions, each the root of a round
    sampled_vocab: Tensor  # ascending token ids
    logit_offsets: Tensor  # [sampled_vocab]: -log(the probability that the token was sampled)
    labels: Tensor  # [anchors, depths, TOP_K]: indices into `sampled_vocab`
    label_probs: Tensor  # the same shape: the target's probabilities; all 0 where the loss is masked

    def to(self, device: torch.device) -> "TrainingExample":
        return TrainingExample(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def teacher_tokens(self, depths: int) -> Tensor:
        """[anchors, depths]: each anchor and the tokens after it. Past the end, the last token repeats."""
        positions = self.anchors[:, None] + torch.arange(depths, device=self.anchors.device)
        return self.tokens[positions.clamp(max=len(self.tokens) - 1)]

    def losses(self, logits: Tensor) -> Tensor:
        """Cross-entropy by depth, summed over the anchors."""
        logprobs = (logits.float() + self.logit_offsets).log_softmax(-1)
        return -(logprobs.gather(-1, self.labels) * self.label_probs).sum((0, 2))


class ExampleBuilder:
    def __init__(self, counts: Tensor, vocabulary: Tensor, anchors: int, depths: int) -> None:
        """`counts` says how common each token is. `vocabulary` lists those that the drafter can draft."""
        self._anchors, self._depths = anchors, depths
        self._allowed = torch.zeros(len(counts), dtype=torch.bool).index_fill(0, vocabulary, True)
        self._inclusion = torch.zeros(len(counts))
        self._inclusion[vocabulary] = _inclusion_probs(counts[vocabulary])

    def make(self, answer: Answer, random: torch.Generator) -> TrainingExample:
        anchors = torch.randperm(len(answer.top_tokens) - 1, generator=random)[: self._anchors].sort().values
        predicted = anchors[:, None] + 1 + torch.arange(self._depths)  # positions in the answer
        rows = predicted.clamp(max=len(answer.top_tokens) - 1)
        top_tokens = answer.top_tokens[rows]
        label_probs = (answer.logprobs[rows] / _LABEL_TEMPERATURE).softmax(-1)
        allowed = self._allowed[top_tokens]
        # A position has no loss if it is past the answer's end, or if the drafter cannot draft its best token.
        has_loss = (predicted == rows)[..., None] & allowed[..., :1]
        label_probs = label_probs * (has_loss & allowed & (label_probs > _MIN_LABEL_PROB))
        label_probs = label_probs / label_probs.sum(-1, keepdim=True).clamp(min=_MIN_LABEL_PROB)
        # A rare token is a probable wrong draft only in a text about it, so there it is always scored.
        inclusion = (
            self._inclusion.index_fill(0, torch.cat([answer.top_tokens.flatten(), answer.tokens]), 1) * self._allowed
        )
        sampled_vocab = (torch.rand(len(inclusion), generator=random) < inclusion).nonzero()[:, 0]
        labels = torch.searchsorted(sampled_vocab, top_tokens).clamp(max=len(sampled_vocab) - 1)
        anchors = anchors + answer.prompt_length
        return TrainingExample(
            answer.tokens, answer.features, anchors, sampled_vocab, -inclusion[sampled_vocab].log(), labels, label_probs
        )


def _inclusion_probs(counts: Tensor) -> Tensor:
    """Each token's inclusion probability: never 0, and highest for common tokens, which are the usual wrong drafts."""
    if len(counts) <= _SAMPLED_TOKENS:
        return torch.ones_like(counts)
    weights = (counts + 0.02 * counts.mean()) ** 0.75
    for _ in range(8):  # cap at 1, and spread the excess over the other tokens
        weights = (weights * _SAMPLED_TOKENS / weights.sum()).clamp(max=1)
    return weights
