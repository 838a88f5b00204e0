"""Which requests run in the next pass. There are no tensors here.

The batch is shared evenly among groups of requests, and groups with equal shares take turns. So the group with the
fewest running is admitted first, and the group with the most gives way when places or pages run out.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from draftwood.cache.kv_cache import KVCache, SequenceCache
from draftwood.core.batch import MAX_BATCH, PAGE_SIZE, UNSTABLE_TAIL
from draftwood.drafters.base import Drafter
from draftwood.engine.prefixes import Prefix, PrefixCache
from draftwood.engine.request import Request

_PREFILL_SHRINK = 8  # while others decode, prefill chunks are this many times smaller


class WaitingQueue:
    """A queue for each group of requests. The groups take turns, in order of arrival."""

    def __init__(self) -> None:
        self.groups: dict[Hashable, dict[Request, None]] = {}  # ordered sets
        self._count = 0  # kept, so that another thread can read it

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self.groups.values())

    def __contains__(self, request: Request) -> bool:
        return request in self.groups.get(request.group, ())

    def append(self, request: Request) -> None:
        self.groups.setdefault(request.group, {})[request] = None
        self._count += 1

    def prepend(self, request: Request) -> None:
        self.groups = {request.group: {request: None} | self.groups.pop(request.group, {})} | self.groups
        self._count += 1

    def admit(self, request: Request) -> None:
        """Remove it, and send the rest of its group to the back."""
        self.groups[request.group] = self.groups.pop(request.group)
        self.remove(request)

    def remove(self, request: Request) -> None:
        del self.groups[request.group][request]
        if not self.groups[request.group]:
            del self.groups[request.group]
        self._count -= 1


@dataclass(frozen=True)
class SchedulerOutput:
    decoding: list[Request]
    prefilling: list[tuple[Request, int]]  # with the number of prompt tokens that each gets

    @property
    def requests(self) -> list[Request]:
        return [*self.decoding, *(request for request, _ in self.prefilling)]


class Scheduler:
    def __init__(self, cache: KVCache, drafter: Drafter, prefill_rows: int, max_batch: int = MAX_BATCH) -> None:
        self.waiting = WaitingQueue()
        self.running: list[Request] = []  # oldest first; each has pages for all of its tokens
        self.prefixes: PrefixCache | None = None
        self.preemptions = 0
        self.prefill_rows = prefill_rows
        self._max_batch = min(max_batch, cache.states.max_sequences) if cache.states else max_batch
        self._isolated: dict[Request, int] = {}  # each runs alone until it has this many tokens
        self._did_not_fit: Request | None = None  # not retried until another leaves, since each try forks a prefix
        self._admitting: Request | None = None
        self._cache, self._drafter = cache, drafter

    def schedule(self, prefill_first: bool = False) -> SchedulerOutput:
        """With `prefill_first`, no request decodes until every prompt is prefilled."""
        self._make_room()
        self._admit()
        self._isolated = {
            each: end for each, end in self._isolated.items() if len(each.tokens) < end and not each.finish_reason
        }
        chosen = [request for request in self.running if request in self._isolated][:1] or self.running
        chosen = [request for request in chosen if request.sampler.ready]
        prompts = [request for request in chosen if not request.decoding]
        decoding = [] if prefill_first and prompts else [request for request in chosen if request.decoding]
        prefilling = []
        token_budget = self.prefill_rows // (_PREFILL_SHRINK if decoding else 1)
        # Short prompts go first, but the oldest always gets half of the token budget, so that neither kind starves.
        remaining = {request: len(request.tokens) - request.cached for request in prompts}
        reserved = {request: min(remaining[request], token_budget // 2) for request in prompts[:1]}
        token_budget -= sum(reserved.values())
        for request in sorted(prompts, key=remaining.__getitem__):
            extra = min(token_budget, remaining[request] - reserved.get(request, 0))
            token_budget -= extra
            if rows := reserved.get(request, 0) + extra:
                prefilling.append((request, rows))
        return SchedulerOutput(decoding, prefilling)

    def remove(self, request: Request, reusable: bool = True) -> None:
        """If its KV cache is `reusable`, that goes to the prefix cache."""
        if request in self.running:
            self.running.remove(request)
            self._did_not_fit = None
            if self.prefixes and reusable and request.cached:
                memory = request.memory if request.finish_reason else None  # a preempted request still needs it
                self.prefixes.add(Prefix(request.text(whole=True), *request.detach(), memory))
            else:
                self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def isolate(self, requests: Iterable[Request]) -> None:
        """Have each of these prefill and decode one round alone, so that a failure points at one of them."""
        self._isolated |= {request: len(request.tokens) + 2 for request in requests}

    def suspects(self) -> list[Request]:
        """After `schedule` has raised: the request that it was admitting, or else the next in line."""
        return [self._admitting] if self._admitting else list(islice(self.waiting, 1))

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(self.running[-1])

    def _preempt(self, request: Request, reusable: bool = False) -> None:
        """Preemption by recomputation: the request goes back to the queue, and is prefilled again later."""
        self.remove(request, reusable)
        if not request.finish_reason:
            self.waiting.prepend(request)
            self.preemptions += 1

    def _next_to_preempt(self) -> tuple[Request, int]:
        """The youngest of the largest group, and how many of that group are running."""
        sizes = Counter(request.group for request in self.running)
        request = max(reversed(self.running), key=lambda each: sizes[each.group])
        return request, sizes[request.group]

    def _make_room(self) -> None:
        """Reserve pages for each running request's tokens, and preempt requests until they fit."""
        self._admitting = None
        for request in list(self.running):
            while request in self.running and not request.sequence.reserve(len(request.tokens)):
                self._preempt(self._next_to_preempt()[0])
        if self.prefixes:
            self.prefixes.drop_evicted()

    def _admit(self) -> None:
        """Start waiting requests while they fit, and preempt from larger groups to even out the shares."""
        held_back: set[Request] = set()  # they wait for a prefix, and count towards the batch meanwhile
        while len(held_back) < len(self.waiting):
            places = Counter[Hashable](request.group for request in (*self.running, *held_back))
            heads = (next((r for r in queue if r not in held_back), None) for queue in self.waiting.groups.values())
            request = self._admitting = min(filter(None, heads), key=lambda each: places[each.group])
            if places.total() < self._max_batch and (request is not self._did_not_fit or not self.running):
                if self.prefixes and request.first_unscored is None and self._should_wait_for_prefix(request):
                    held_back.add(request)
                    continue
                if self._start(request):
                    continue
            if not self.running:
                return
            other, size = self._next_to_preempt()
            if size <= places[request.group] + 1:  # taking its place would make the shares no more even
                return
            self._preempt(other, reusable=True)

    def _start(self, request: Request) -> bool:
        self._attach(request)
        # Leave every running request a page to grow into, or the newcomer would soon be preempted.
        wanted = len(request.tokens) + PAGE_SIZE * len(self.running)
        if request.sequence.room(wanted) < wanted:
            self._release(request)
            self._did_not_fit = request
            return False
        self.waiting.admit(request)
        self.running.append(request)
        request.sequence.reserve(len(request.tokens))
        if not request.stats.tokens:
            request.stats.reused_tokens = request.cached
        return True

    def _should_wait_for_prefix(self, request: Request) -> bool:
        """Whether to wait, because a prompt that is being prefilled will give this one a much longer prefix."""
        text = request.text()
        for prefix in (_prefix_of(each) for each in self.running if not each.decoding):
            sequence = prefix.sequence
            common = prefix.text.shared_length(text)
            if sequence.length < common and common - sequence.resumable(common) >= PAGE_SIZE:
                _save_state_near(sequence, common)
                return True
        return False

    def _attach(self, request: Request) -> None:
        """Give it a KV cache and a drafter state: those of its longest cached prefix, or else empty ones."""
        # A preempted request must prefill at least one token, or it would decode before its drafter had any features.
        max_reused = len(request.tokens) - (2 if request.stats.tokens else 1)
        if request.first_unscored is not None:  # the prompt's log-probabilities need the logits from there on
            max_reused = request.first_unscored
        if not self.prefixes:
            request.attach(self._cache.new_sequence(), self._drafter.open())
            return
        text = request.text()
        running = list(map(_prefix_of, self.running))
        if found := self.prefixes.fork_longest(text, running, max_reused):
            request.attach(found.sequence, found.draft_state)
            request.memory = found.memory or request.memory
        else:
            request.attach(self._cache.new_sequence(), self._drafter.open())
        if state := request.sequence.recurrent:
            state.save_at.add(text.boundary(request.stats.prompt_tokens - UNSTABLE_TAIL) - 1)
            if request.branch_points is not None:
                # The next turn's prompt may spell this answer differently, from any token on.
                state.spares_after = request.stats.prompt_tokens
                for point in request.branch_points:
                    if point > PAGE_SIZE:
                        state.keep(text.boundary(point) - 1)
            # Where two prompts diverge, as after a system prompt, later ones probably will too.
            if (common := self.prefixes.longest_shared(text, running)) - request.cached >= PAGE_SIZE:
                _save_state_near(request.sequence, common)

    def _release(self, request: Request) -> None:
        sequence, draft_state = request.detach()
        sequence.release()
        self._drafter.close(draft_state)


def _save_state_near(sequence: SequenceCache, length: int) -> None:
    """Have its recurrent layers save their state at `length` tokens, unless they will just before."""
    if (state := sequence.recurrent) and not any(0 <= length - each < PAGE_SIZE for each in state.save_at):
        state.save_at.add(length)


def _prefix_of(request: Request) -> Prefix:
    return Prefix(request.text(), request.sequence, request.draft_state)
