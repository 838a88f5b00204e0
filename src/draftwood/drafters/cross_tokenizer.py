"""A small language model whose tokenizer is not the target's. Methods see only the target's tokens.

The small model grows a tree in its own tokens, and each leaf of that tree is a *candidate* for the text to come. A node
of the target's tree holds the candidates whose text starts with the node's path. To expand it, they are grouped by the
target's token that their remaining text starts with. Each group is a child, with its share of the probability.

The small model runs on a likely candidate when its text is used up, or is likely to be the start of a longer target
token.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import exp, log
from typing import Any, NamedTuple

import numpy as np

from draftwood.core.arrays import Activations, Floats
from draftwood.core.drafting import Children, Level, Query
from draftwood.core.ngrams import RECYCLED_CONTEXT, NgramIndex, common_length
from draftwood.drafters.base import Drafter, DraftRequest
from draftwood.drafters.draft_round import DraftRound, RoundDrafter
from draftwood.drafters.lookahead import PathRunner, Top, TreePath
from draftwood.drafters.small_lm import SmallLMDrafter
from draftwood.drafters.translator import Translator

_EXTRA_CHILDREN = 4  # asked of the small model, since some of its children merge and some are impossible
_HEALED_TOKENS = 8  # how far back the drafter's token that the text ends inside may start
_HEALED_CHOICES = 4  # at each such start
_WORTH_A_PASS = 0.25  # a candidate's share of the probability at which it causes a pass
_WORTH_A_ROW = 0.08  # and at which it joins a pass that runs anyway
_WORTH_SETTLING = 0.12  # the least share that must be expected to become another target token, for a pass
_NEGLIGIBLE = 0.02  # the probability of a recycled prediction
_MAX_STEPS = 24  # for one level; at most half of them are passes
_UNLIKELY = log(0.01)  # the penalty on a text that would have merged with the target's last token
_RECENT_TOKENS = 32  # that its fertility is measured on
_TINY = 1e-30


@dataclass
class _TranslatedState:
    inner: Any  # the small model's
    tokens: list[int] = field(default_factory=list)  # the drafter's; just after a fork, those of the text forked from
    translated: int = 0  # how many of the target's tokens they stand for
    ngrams: NgramIndex = field(default_factory=NgramIndex)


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

    def fertility(self, request: DraftRequest) -> float:
        recent = request.tokens[-_RECENT_TOKENS:]
        return self.translator.count(recent) / len(recent)

    def new_round(self, requests: Sequence[DraftRequest], query: Query) -> DraftRound:
        return _CrossRound(self, requests, query)

    def translated(self, request: DraftRequest) -> DraftRequest:
        """The request as the small model sees it. Only the text that is new since the last call is translated."""
        state: _TranslatedState = request.state
        if not state.translated:
            old = state.tokens
            state.tokens = self.translator.translate(request.tokens)
            self.small.rewind(state.inner, common_length(old, state.tokens))
        elif new := request.tokens[state.translated :]:
            unchanged = self.translator.extend(state.tokens, new)
            self.small.rewind(state.inner, unchanged)
            state.ngrams.rewind(unchanged)
        state.translated = len(request.tokens)
        return DraftRequest(state.tokens, state.inner, request.max_depth, ngrams=state.ngrams, memory=request.memory)


class _Candidate(NamedTuple):
    prob: float
    text: bytes  # what is left of it after the path of the target's node
    path: TreePath | None  # the drafter's tokens; None if the candidate cannot go on


@dataclass
class _Node:
    """A node of the target's tree."""

    request: int
    prob: float = 0.0
    candidates: list[_Candidate] = field(default_factory=list)


class _CrossRound(DraftRound):
    def __init__(self, drafter: CrossTokenizerDrafter, requests: Sequence[DraftRequest], query: Query) -> None:
        self._small = drafter.small
        self._translator = drafter.translator
        self._query = query
        self._roots = [request.tokens[-1] for request in requests]  # in the target's tokens
        translated = [drafter.translated(request) for request in requests]
        self._tails = [self._unfinished_tail(request.tokens) for request in translated]
        # In the drafter's tokens. The tails are left out, and run as the first nodes of its tree.
        self._requests = [
            replace(request, tokens=request.tokens[: -len(tail)]) if tail else request
            for request, tail in zip(translated, self._tails, strict=True)
        ]
        self._rooms = [self._small.model.config.context - len(request.tokens) for request in self._requests]
        wider = replace(query, top_k=query.top_k + _EXTRA_CHILDREN)
        self._runner = PathRunner(self._small, self._requests, wider, min(self._rooms))
        self._proposed: dict[tuple[int, int], dict[int, _Node]] = {}  # (request, column) -> the children by token

    def begin(self) -> Children:
        _, logits = self._runner.begin(self._tails)
        return self._children({(index, 0): self._root(index, rows) for index, rows in logits.items()}, 1)

    def expand(self, level: Level) -> Children:
        parents, tokens = level.parents.tolist(), level.tokens.tolist()
        nodes = {}
        for index, column in np.argwhere(level.live).tolist():
            if node := self._proposed.get((index, parents[index][column]), {}).get(tokens[index][column]):
                nodes[index, column] = _Node(index, node.prob, node.candidates)
        return self._children(nodes, level.live.shape[1])

    def _unfinished_tail(self, tokens: Sequence[int]) -> TreePath:
        """The last tokens, as far back as one longer token could replace them."""
        vocabulary = self._translator.drafter
        counts = range(min(_HEALED_TOKENS, len(tokens) - 1), 0, -1)
        return tuple(
            next((tokens[-n:] for n in counts if vocabulary.has_extension(vocabulary.decode(tokens[-n:]))), ())
        )

    def _root(self, index: int, logits: Activations) -> _Node:
        """`logits` has a row for the token before the tail, and one for each of the tail's own."""
        vocabulary, draftable = self._translator.drafter, self._translator.draftable
        tail, tops = self._tails[index], self._runner.tops[index]
        rows: Floats = self._small.backend.to_host(logits[: len(tail)])
        # Token healing: the text may end inside one of the drafter's tokens.
        found: list[tuple[float, bytes, TreePath]] = []  # each candidate's log-probability, text and path
        logprob = 0.0
        for place, (token, row) in enumerate(zip(tail, rows, strict=True)):
            top = tops[tail[:place]]
            normalizer = float(row[top.tokens[0]]) - top.logprobs[0]
            known = vocabulary.decode(tail[place:])
            longer = vocabulary.extensions(known)
            for other in longer[(-row[longer]).argsort()[:_HEALED_CHOICES]].tolist():
                text = draftable[other][len(known) :]
                found.append((logprob + float(row[other]) - normalizer, text, (*tail[:place], other)))
            logprob += float(row[token]) - normalizer
        tokens, steps, _ = tops[tail]
        found += [(logprob + step, draftable[token], (*tail, token)) for token, step in zip(tokens, steps, strict=True)]
        merges = self._translator.merges
        found = [
            (score + _UNLIKELY * merges(self._roots[index], text), text, path)
            for score, text, path in found
            if text and score > -np.inf
        ]
        unlisted = logprob + log(max(_TINY, 1 - sum(map(exp, steps))))
        total = float(np.logaddexp.reduce([unlisted, *(each[0] for each in found)])) if found else 0.0
        return _Node(index, 1.0, [_Candidate(exp(score - total), text, path) for score, text, path in found])

    def _children(self, nodes: dict[tuple[int, int], _Node], width: int) -> Children:
        """`nodes` are keyed by request and column."""
        for _ in range(_MAX_STEPS):
            if not self._continue_candidates(list(nodes.values())):
                break
        children = Children.empty(len(self._requests), width, self._query.top_k)
        skipped = np.ones((len(self._requests), width), bool)
        looked_ahead = np.zeros(children.tokens.shape, bool)
        self._proposed = {place: self._grouped(node) for place, node in nodes.items()}
        for place, groups in self._proposed.items():
            best = sorted(groups, key=lambda token: -groups[token].prob)[: self._query.top_k]
            children.tokens[place][: len(best)] = best
            children.logprobs[place][: len(best)] = [log(groups[token].prob / nodes[place].prob) for token in best]
            looked_ahead[place][: len(best)] = [self._has_children(groups[token]) for token in best]
            skipped[place] = not best
        pass_rows = self._runner.take_pass_rows()
        return Children(
            children.tokens, children.logprobs, skipped=skipped, pass_rows=pass_rows, looked_ahead=looked_ahead
        )

    def _grouped(self, node: _Node) -> dict[int, _Node]:
        groups: dict[int, _Node] = defaultdict(lambda: _Node(node.request))
        for prob, text, path in node.candidates:
            target_token, length, _ = self._translator.first_token(text)
            if target_token >= 0 and prob > _TINY:
                group = groups[target_token]
                group.prob += prob
                group.candidates.append(_Candidate(prob, text[length:], path))
        return groups

    def _has_children(self, node: _Node) -> bool:
        """Whether most of what follows it is known without a further pass."""
        tops = self._runner.tops[node.request]
        return 2 * sum(prob for prob, text, path in node.candidates if text or path in tops) > node.prob

    def _continue_candidates(self, nodes: list[_Node]) -> bool:
        """Replace the likely unsettled candidates with their continuations. False if none could be or needed to be."""
        best: dict[int, float] = defaultdict(float)
        for node in nodes:
            best[node.request] = max(best[node.request], node.prob)
        missing: dict[int, list[tuple[float, TreePath]]] = defaultdict(list)  # by request
        continued = needs_pass = False
        for node in nodes:
            tops = self._runner.tops[node.request]
            candidates = []
            for candidate in node.candidates:
                prob, text, path = candidate
                # With no text, a node has no children at all. Otherwise a pass only refines them.
                share = prob / (best[node.request] if text else node.prob)
                if share < _WORTH_A_ROW or path is None or self._translator.first_token(text).settled:
                    candidates.append(candidate)
                elif path in tops:
                    candidates += self._continuations(candidate, tops[path])
                    continued = True
                else:
                    candidates.append(candidate)
                    if len(path) <= self._rooms[node.request]:
                        missing[node.request].append((-prob, path))
                        if share >= _WORTH_A_PASS and not needs_pass:
                            needs_pass = share * self._merge_chance(node.request, text, path) >= _WORTH_SETTLING
            node.candidates = candidates
        if continued or not needs_pass:
            return continued
        return self._runner.run({index: [path for _, path in sorted(paths)] for index, paths in missing.items()})

    def _merge_chance(self, index: int, text: bytes, path: TreePath) -> float:
        """That the drafter's next token would change the target's first token of `text`, going by the last time."""
        if not (text[-1:].isalpha() and self._query.recycled):  # digits and punctuation merge too irregularly
            return 1.0
        request = self._requests[index]
        predicted = self._query.recycled.after(request.memory, (*request.tokens[-RECYCLED_CONTEXT:], *path))
        first_token, draftable = self._translator.first_token, self._translator.draftable
        likely = [(text + draftable[token], prob) for token, prob in predicted if prob > _NEGLIGIBLE]
        merging = sum(prob for longer, prob in likely if first_token(longer).token != first_token(text).token)
        return merging / sum(prob for _, prob in likely) if likely else 1.0

    def _continuations(self, candidate: _Candidate, top: Top) -> list[_Candidate]:
        prob, text, path = candidate
        draftable = self._translator.draftable
        listed = [
            _Candidate(prob * exp(logprob), text + draftable[token], (*(path or ()), token))
            for token, logprob in zip(top.tokens, top.logprobs, strict=True)
            if draftable[token]
        ]
        # The unlisted continuations count for the text as it stands.
        return [*listed, _Candidate(prob - sum(each.prob for each in listed), text, None)]
