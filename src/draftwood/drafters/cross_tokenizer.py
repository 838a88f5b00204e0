"""A small language model whose tokenizer is not the target's. Methods see only the target's tokens.

The small model grows a tree in its own tokens, and each leaf of that tree is a *candidate* for the text to come. A node
of the target's tree holds the candidates whose text starts with the node's path. To expand it, they are grouped by the
target's token that their remaining text starts with. Each group is a child, with its share of the probability.

The small model runs on a likely candidate when its text is used up, or could be the start of a longer target token.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import exp, log
from typing import Any, NamedTuple

import numpy as np

from draftwood.core.arrays import Activations, Floats
from draftwood.core.batch import ForwardBatch
from draftwood.core.drafting import Children, Level, Query
from draftwood.core.ngrams import common_length
from draftwood.drafters.base import Drafter, DraftRequest
from draftwood.drafters.draft_round import DraftRound, RoundDrafter
from draftwood.drafters.small_lm import SmallLMDrafter
from draftwood.drafters.translator import FirstToken, Translator

_EXTRA_CHILDREN = 4  # asked of the small model, since some of its children merge and some are impossible
_HEALED_TOKENS = 8  # how far back the drafter's token that the text ends inside may start
_HEALED_CHOICES = 4  # at each such start
_WORTH_A_PASS = 0.25  # a candidate's share of the probability at which it causes a pass
_WORTH_A_ROW = 0.08  # and at which it joins a pass that runs anyway
_MAX_PASSES = 12  # for one level
_UNLIKELY = log(0.01)  # the penalty on a text that would have merged with the target's last token
_TINY = 1e-30


@dataclass
class _TranslatedState:
    inner: Any  # the small model's
    tokens: list[int] = field(default_factory=list)  # the drafter's; just after a fork, those of the text forked from
    translated: int = 0  # how many of the target's tokens they stand for


class CrossTokenizerDrafter(RoundDrafter):
    def __init__(self, small: SmallLMDrafter, translator: Translator) -> None:
        small.draft_vocab_size = len(translator.drafter.pieces)
        small.capturable = False
        small.fit_own_context()  # it may need more tokens for a text than the target does
        self.small = small
        self.translator = translator
        self.name = small.name
        self.checkpoint_folder = small.checkpoint_folder
        self.window = small.window
        self.kv_pages = small.kv_pages

    def identity(self) -> object:
        return ["cross-tokenizer", self.small.identity()]

    def for_profiling(self) -> Drafter:
        return self.small

    def open(self) -> _TranslatedState:
        return _TranslatedState(self.small.open())

    def fork(self, state: _TranslatedState, tokens: Sequence[int]) -> _TranslatedState:
        """Nothing after `tokens` is kept: the drafter's prefill time would tell how far a guess at it is right."""
        kept = state.tokens[: common_length(state.tokens, self.translator.translate(tokens))]
        return _TranslatedState(self.small.fork(state.inner, kept), kept)

    def mark_evictable(self, state: _TranslatedState) -> None:
        self.small.mark_evictable(state.inner)

    def close(self, state: _TranslatedState) -> None:
        self.small.close(state.inner)

    def backlog(self, request: DraftRequest) -> int:
        return self.small.backlog(self.translated(request))

    def new_round(self, requests: Sequence[DraftRequest], query: Query) -> DraftRound:
        return _CrossRound(self, requests, query.top_k)

    def translated(self, request: DraftRequest) -> DraftRequest:
        """The request as the small model sees it. Only the text that is new since the last call is translated."""
        state: _TranslatedState = request.state
        if not state.translated:
            old = state.tokens
            state.tokens = self.translator.translate(request.tokens)
            self.small.rewind(state.inner, common_length(old, state.tokens))
        elif new := request.tokens[state.translated :]:
            self.small.rewind(state.inner, self.translator.extend(state.tokens, new))
        state.translated = len(request.tokens)
        return DraftRequest(state.tokens, state.inner, request.max_depth)


class _Candidate(NamedTuple):
    prob: float
    text: bytes  # what is left of it after the path of the target's node
    first: FirstToken  # of `text`
    token: int  # the drafter's last token, which it has not run on yet; -1 if the candidate cannot go on
    parent: int  # of that token, as in `SequenceSlice.parents`


@dataclass
class _Node:
    """A node of the target's tree."""

    request: int
    prob: float = 0.0
    candidates: list[_Candidate] = field(default_factory=list)


class _CrossRound(DraftRound):
    def __init__(self, drafter: CrossTokenizerDrafter, requests: Sequence[DraftRequest], top_k: int) -> None:
        self._small = drafter.small
        self._translator = drafter.translator
        self._top_k = top_k
        self._roots = [request.tokens[-1] for request in requests]  # in the target's tokens
        self._requests = [drafter.translated(request) for request in requests]  # in the drafter's
        # By request: the parent and the position of each node in the drafter's KV cache.
        self._parents: list[list[int]] = [[] for _ in requests]
        self._positions: list[dict[int, int]] = [{} for _ in requests]
        self._proposed: dict[tuple[int, int], dict[int, _Node]] = {}  # (request, column) -> the children by token

    def begin(self) -> Children:
        tails = [self._unfinished_tail(request.tokens) for request in self._requests]
        before = [
            replace(request, tokens=request.tokens[: -len(tail)]) if tail else request
            for request, tail in zip(self._requests, tails, strict=True)
        ]
        ready, outputs = self._small.catch_up(before, chains=tails)
        nodes = {}
        row = 0
        for index in np.flatnonzero(ready).tolist():
            tail = tails[index]
            length = self._requests[index].state.sequence.length
            self._parents[index] = list(range(-1, len(tail) - 1))
            self._positions[index] = {node: length + node for node in range(-1, len(tail))}
            nodes[index, 0] = self._root(index, tail, outputs[0][row : row + len(tail) + 1])
            row += len(tail) + 1
        return self._children(nodes, 1, [row] if row else [])

    def expand(self, level: Level) -> Children:
        parents, tokens = level.parents.tolist(), level.tokens.tolist()
        nodes = {}
        for index, column in np.argwhere(level.live).tolist():
            if node := self._proposed.get((index, parents[index][column]), {}).get(tokens[index][column]):
                nodes[index, column] = replace(node)
        return self._children(nodes, level.live.shape[1], [])

    def _unfinished_tail(self, tokens: Sequence[int]) -> Sequence[int]:
        """The last tokens, as far back as one longer token could replace them."""
        vocabulary = self._translator.drafter
        counts = range(min(_HEALED_TOKENS, len(tokens) - 1), 0, -1)
        return next((tokens[-n:] for n in counts if vocabulary.has_extension(vocabulary.decode(tokens[-n:]))), ())

    def _root(self, index: int, tail: Sequence[int], logits: Activations) -> _Node:
        """`logits` has a row for the token before `tail`, and one for each of its own."""
        vocabulary = self._translator.drafter
        top = self._small.top(logits, self._top_k + _EXTRA_CHILDREN)
        rows: Floats = self._small.backend.to_host(logits[:-1])
        # Token healing: the text may end inside one of the drafter's tokens.
        found: list[tuple[float, bytes, int, int]] = []  # each candidate's log-probability, text, token and parent
        logprob = 0.0
        for place, (token, row) in enumerate(zip(tail, rows, strict=True)):
            normalizer = float(row[top.tokens[place, 0]] - top.logprobs[place, 0])
            known = vocabulary.decode(tail[place:])
            longer = vocabulary.extensions(known)
            for other in longer[(-row[longer]).argsort()[:_HEALED_CHOICES]].tolist():
                text = self._translator.draftable[other][len(known) :]
                found.append((logprob + float(row[other]) - normalizer, text, other, place - 1))
            logprob += float(row[token]) - normalizer
        for token, step in zip(top.tokens[-1].tolist(), top.logprobs[-1].tolist(), strict=True):
            found.append((logprob + step, self._translator.draftable[token], token, len(tail) - 1))
        merges, first_token = self._translator.merges, self._translator.first_token
        found = [
            (score + _UNLIKELY * merges(self._roots[index], text), text, token, parent)
            for score, text, token, parent in found
            if text and score > -np.inf
        ]
        unlisted = logprob + log(max(_TINY, 1 - float(np.exp(top.logprobs[-1]).sum())))
        total = float(np.logaddexp.reduce([unlisted, *(each[0] for each in found)])) if found else 0.0
        return _Node(
            index, 1.0, [_Candidate(exp(score - total), text, first_token(text), *rest) for score, text, *rest in found]
        )

    def _children(self, nodes: dict[tuple[int, int], _Node], width: int, pass_rows: list[int]) -> Children:
        """`nodes` are keyed by request and column."""
        while len(pass_rows) < _MAX_PASSES and (rows := self._run(self._candidates_to_run(list(nodes.values())))):
            pass_rows.append(rows)
        children = Children.empty(len(self._requests), width, self._top_k)
        skipped = np.ones((len(self._requests), width), bool)
        self._proposed = {place: self._grouped(node) for place, node in nodes.items()}
        for place, groups in self._proposed.items():
            best = sorted(groups, key=lambda token: -groups[token].prob)[: self._top_k]
            children.tokens[place][: len(best)] = best
            children.logprobs[place][: len(best)] = [log(groups[token].prob / nodes[place].prob) for token in best]
            skipped[place] = not best
        return replace(children, skipped=skipped, pass_rows=pass_rows)

    def _grouped(self, node: _Node) -> dict[int, _Node]:
        groups: dict[int, _Node] = defaultdict(lambda: _Node(node.request))
        first_token = self._translator.first_token
        for prob, text, (target_token, length, _), token, parent in node.candidates:
            if target_token >= 0 and prob > _TINY:
                rest = text[length:]
                group = groups[target_token]
                group.prob += prob
                group.candidates.append(_Candidate(prob, rest, first_token(rest), token, parent))
        return groups

    def _candidates_to_run(self, nodes: list[_Node]) -> list[tuple[_Node, _Candidate]]:
        """The candidates for the next pass, in order of request. Empty if no pass is needed."""
        best: dict[int, float] = defaultdict(float)
        for node in nodes:
            best[node.request] = max(best[node.request], node.prob)
        wanted = []
        needed = False
        for node in nodes:
            for candidate in node.candidates:
                if candidate.token >= 0 and not candidate.first.settled:
                    # With no text, a node has no children at all. Otherwise a pass only refines them.
                    share = candidate.prob / (best[node.request] if candidate.text else node.prob)
                    if share >= _WORTH_A_ROW:
                        wanted.append((node, candidate))
                        needed |= share >= _WORTH_A_PASS
        return wanted if needed else []

    def _run(self, wanted: list[tuple[_Node, _Candidate]]) -> int:
        """Replace each candidate with its continuations, where the KV cache has room. Returns the rows of the pass."""
        placed = []
        tokens: dict[int, list[int]] = defaultdict(list)  # by request
        for node, candidate in wanted:
            parents, positions = self._parents[node.request], self._positions[node.request]
            sequence = self._requests[node.request].state.sequence
            position = positions[candidate.parent] + 1
            if position < self._small.model.config.context and sequence.reserve(sequence.length + len(parents) + 1):
                placed.append((node, candidate, len(parents)))
                positions[len(parents)] = position
                parents.append(candidate.parent)
                tokens[node.request].append(candidate.token)
        if not placed:
            return 0
        slices = [
            self._requests[index].state.sequence.slice(new, len(new), self._parents[index])
            for index, new in tokens.items()
        ]
        top = self._small.top(self._small.draft_level(ForwardBatch(slices), None)[0], self._top_k + _EXTRA_CHILDREN)
        draftable, first_token = self._translator.draftable, self._translator.first_token
        for (node, candidate, parent), best, probs in zip(
            placed, top.tokens.tolist(), np.exp(top.logprobs).tolist(), strict=True
        ):
            continued = [
                _Candidate(candidate.prob * prob, text, first_token(text), token, parent)
                for token, prob in zip(best, probs, strict=True)
                if draftable[token] and (text := candidate.text + draftable[token])
            ]
            # The unlisted continuations count for the text as it stands.
            unlisted = candidate._replace(prob=candidate.prob - sum(each.prob for each in continued), token=-1)
            node.candidates = [*(each for each in node.candidates if each is not candidate), *continued, unlisted]
        return len(placed)
