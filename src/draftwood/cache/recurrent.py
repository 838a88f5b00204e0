"""The states of recurrent layers, and how a pass takes one through a draft tree.

A state cannot be cut back, so it *absorbs* a token only once that token is certain to stay. For each later token, a
pass starts from the state of the token's parent, and leaves a small *record* from which the step can be repeated. The
next pass replays the records of the accepted path into the state. Every token thus takes the very step that plain
decoding would.

Another sequence can start only from a *saved* state, which is never written again. *Spare* ones are saved at each
page of an answer, and are the first to be evicted. States and records are rows of two tables, and a pass addresses
them by their slots.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from draftwood.cache.specs import CacheSpec, StateSpec, state_spec
from draftwood.core.batch import MAX_BATCH, PAGE_SIZE, SequenceSlice

_MEMORY_SHARE = 0.08  # of the free memory, for the running sequences' states; and as much again for saved ones
_INITIAL_RECORDS = 16
_MAX_SAVED = 64
_SPARES_IN_A_PASS = 2  # a pass holds every slot that it writes, even if that has been evicted since
_MOST_RESERVED = 256  # sequences

Zeros = Callable[[tuple[int, ...]], Any]  # makes a float32 array of the back end's


class StateStep(NamedTuple):
    """One token's update of a state, in every recurrent layer."""

    row: int  # in the sequence's slice; -1 to replay the record instead
    record: int  # the slot of the record to write or to replay; -1 for none
    source: int  # an index into the plan's `states`; the higher numbers are scratch states
    target: int  # likewise; -1 if nothing needs the new state


@dataclass(frozen=True)
class StatePlan:
    """What a pass does with one sequence's state. Tokens are named by their KV indices, and memory by its slots."""

    length: int  # how many tokens the state in `source` has absorbed
    source: int
    stores: Sequence[Sequence[int]]  # pairs in order: a length, and the slot for the state after that many tokens
    start: int  # the pass's first token
    first_recorded: int  # of the pass's tokens
    end: int
    parents: Sequence[int]  # as in `SequenceSlice`
    records: Sequence[int]  # for the tokens from `length` to `start`, and then from `first_recorded` on
    held: Sequence["Slot"] = ()  # no other sequence may get these before the pass has run

    @cached_property
    def states(self) -> list[int]:
        return list(dict.fromkeys([self.source, *(slot for _, slot in self.stores)]))

    @cached_property
    def steps(self) -> list[StateStep]:
        """The plan token by token, for a back end that does not walk the tree itself."""
        recorded = [*range(self.length, self.start), *range(self.first_recorded, self.end)]
        records = dict(zip(recorded, self.records, strict=True))

        def step(index: int, source: int, target: int) -> StateStep:
            return StateStep(max(index - self.start, -1), records.get(index, -1), source, target)

        steps, absorbed, current = [], self.length, 0
        for stop, slot in self.stores:
            target = self.states.index(slot)
            steps += [step(index, current if index == absorbed else target, target) for index in range(absorbed, stop)]
            absorbed, current = stop, target
        committed = self.end - len(self.parents)
        parents = {index: index - 1 for index in range(absorbed, committed)}
        parents |= {committed + node: committed + parent for node, parent in enumerate(self.parents)}
        walk = _depth_first(parents, absorbed - 1, range(self.first_recorded, self.end))
        return steps + [step(index, current + old, current + new if new else -1) for index, old, new in walk]

    @property
    def scratch_states(self) -> int:
        return max(0, max(step.target for step in self.steps) + 1 - len(self.states))


class Slot:
    """A row of a table. It is free again once nothing refers to it, since sequences share their saved states."""

    def __init__(self, index: int, free: list[int]) -> None:
        self.index = index
        self._free = free

    def __del__(self) -> None:
        self._free.append(self.index)


class _Table:
    def __init__(self, width: int, reserved: int, zeros: Zeros) -> None:
        """With no rows `reserved`, each is an array of its own, which never moves. A CUDA graph can point to it."""
        self.rows = zeros((reserved, width)) if reserved else []
        self._width = width
        self._zeros = zeros
        self._free: list[int] = []
        self._unused = count()

    def allocate(self) -> Slot:
        """It holds whatever its last user left. Only a slot that is new holds zeros."""
        return Slot(self._free.pop() if self._free else next(self._unused), self._free)

    def fitted(self, slot: int) -> Any:
        """The rows, with more of them if that slot is past their end."""
        if isinstance(old := self.rows, list):
            old += [self._zeros((self._width,)) for _ in range(len(old), slot + 1)]
        elif slot >= len(old):
            self.rows = self._zeros((max(slot + 1, 3 * len(old) // 2), self._width))
            self.rows[: len(old)] = old
        return self.rows


@dataclass(eq=False)
class SavedState:
    length: int  # in tokens
    slot: Slot | None  # None once it has been evicted
    spare_of: int | None = None  # for a spare one, the serial number of its sequence

    def eviction_order(self) -> tuple[int, int, int]:
        """Of spare ones. The oldest sequence's go first: every second one, then every second of the rest, and so on."""
        pages = self.length // PAGE_SIZE
        return self.spare_of or 0, pages & -pages, pages


class StatePool:
    """The slots of a cache's recurrent states and records, within a share of the memory."""

    def __init__(self, spec: StateSpec, free_bytes: int, zeros: Zeros, lazy: bool) -> None:
        """If `zeros` is `lazy`, its rows take no memory until they are written, so the tables start at full size."""
        numbers = int(_MEMORY_SHARE * free_bytes) // 4
        self.max_sequences = max(1, numbers // (spec.state_size + _INITIAL_RECORDS * spec.record_size))
        self.max_saved = max(2, min(_MAX_SAVED, numbers // spec.state_size))
        # A running sequence may read one state and write another. The records of trees are not counted.
        running = min(self.max_sequences, MAX_BATCH) * (2 * spec.state_size + _INITIAL_RECORDS * spec.record_size)
        self.most_bytes = 4 * ((1 + self.max_saved) * spec.state_size + running)
        sequences = min(self.max_sequences, _MOST_RESERVED)
        self.states = _Table(spec.state_size, lazy * (2 + sequences + self.max_saved), zeros)
        self.records = _Table(spec.record_size, lazy * sequences * _INITIAL_RECORDS, zeros)
        self.initial = self.states.allocate()  # never written
        self.serial_numbers = count()
        self._saved = WeakKeyDictionary[SavedState, None]()  # least recently used first

    @classmethod
    def of(
        cls, specs: Sequence[CacheSpec], free_bytes: Callable[[], int], zeros: Zeros = np.zeros, lazy: bool = False
    ) -> "StatePool | None":
        return cls(spec, free_bytes(), zeros, lazy) if (spec := state_spec(specs)) else None

    def plan(self, slices: Sequence[SequenceSlice]) -> list[StatePlan]:
        """A slice with no state starts from the initial one, so it must hold its text from the first token."""
        return [(seq.state or RecurrentState(self)).plan(seq) for seq in slices]

    def tables(self, plans: Sequence[StatePlan]) -> list[Any]:
        """The states and the records, each [slots, numbers], with every slot that these plans name."""
        last_record = max((slot for plan in plans for slot in plan.records), default=-1)
        return [self.states.fitted(max(max(plan.states) for plan in plans)), self.records.fitted(last_record)]

    @property
    def saved(self) -> int:
        return len(self._saved)

    def mark_used(self, state: SavedState) -> None:
        self._saved.pop(state, None)
        self._saved[state] = None
        spares = [each for each in self._saved if each.spare_of is not None]
        if len(self._saved) > self.max_saved or len(spares) > self.max_saved // 2:
            evicted = min(spares, key=SavedState.eviction_order) if spares else next(iter(self._saved))
            del self._saved[evicted]
            evicted.slot = None


class RecurrentState:
    """One sequence's state in all recurrent layers, with the records of the tokens that it has not absorbed."""

    def __init__(self, pool: StatePool) -> None:
        self._pool = pool
        self.length = 0  # tokens absorbed
        self.revisable = 0  # this many of the last committed tokens are left unabsorbed, so that they can be cut
        self.save_at: set[int] = set()  # lengths
        self.spares_after: float = math.inf  # a length
        self._serial_number = next(pool.serial_numbers)
        self._slot: Slot | None = pool.initial
        self._writable = False
        self._saved: list[SavedState] = []
        self._records: list[Slot] = []  # for each KV index from `length` on

    def resumable(self, length: int) -> int:
        """The most tokens, up to `length`, that one of its states has absorbed."""
        if self._slot is not None and self.length <= length:
            return self.length
        return max((each.length for each in self._saved_up_to(length)), default=0)

    def resume(self, other: "RecurrentState", length: int) -> None:
        """Go on from the other's state after `other.resumable(length)` tokens. The other may be this one."""
        self._saved, self._records = other._saved_up_to(length), []
        if other._slot is not None and other.length <= length:
            self.length, self._slot, other._writable = other.length, other._slot, False
        elif latest := max(self._saved, key=lambda each: each.length, default=None):
            self.length, self._slot = latest.length, latest.slot
            self._pool.mark_used(latest)
        else:
            self.length, self._slot = 0, self._pool.initial
        self._writable = False

    def keep(self, length: int) -> None:
        """Save a state at this length. If that is past, make the nearest one before it the last to be evicted."""
        if length > self.length:
            self.save_at.add(length)
        elif nearest := max(self._saved_up_to(length), key=lambda each: each.length, default=None):
            nearest.spare_of = None
            self._pool.mark_used(nearest)

    def commit(self, committed: int, path: Sequence[int]) -> None:
        """Keep these of the rows after the first `committed` tokens."""
        rows, first = self._records, committed - self.length
        if 0 <= first < len(rows) and path and path[-1] >= len(path):
            rows[first:] = [rows[first + row] for row in path]

    def retire(self) -> None:
        """It will run no more, and is kept only for others to resume from."""
        if self._slot is not None:
            self._save(self.length, self._slot)
        self._slot, self._records = None, []

    def skip_to(self, length: int) -> None:
        """For timing a pass: act as if `length` tokens had run, of which the last is yet to be absorbed."""
        self.length, self._records = max(0, length - 1), [self._pool.records.allocate()]
        self._slot, self._writable = self._pool.states.allocate(), True

    def plan(self, seq: SequenceSlice) -> StatePlan:
        """The steps of a pass over this slice. The state is updated as if they had run, so the pass must follow."""
        if self._slot is None or not self.length <= seq.start <= self.length + len(self._records):
            raise ValueError(f"a recurrent state of {self.length} tokens cannot go on at {seq.start}")
        end = seq.start + len(seq.tokens)
        absorbed = max(self.length, end - len(seq.parents) - self.revisable)
        first_recorded = max(seq.start, absorbed)
        del self._records[seq.start - self.length :]
        records = [*self._records, *(self._pool.records.allocate() for _ in range(first_recorded, end))]

        page_ends = range(self.length // PAGE_SIZE * PAGE_SIZE + PAGE_SIZE, absorbed + 1, PAGE_SIZE)
        spares = [each for each in page_ends[-_SPARES_IN_A_PASS:] if each > self.spares_after]
        stops = sorted(each for each in {*self.save_at, *spares, absorbed} if self.length < each <= absorbed)
        slots = [self._slot]
        for stop in stops:
            slots.append(slots[-1] if self._writable else self._pool.states.allocate())
            self._writable = True
            if stop in self.save_at or stop in spares:
                self._save(stop, slots[-1], None if stop in self.save_at else self._serial_number)
        source, *stored = (each.index for each in slots)
        stores = list(zip(stops, stored, strict=True))
        places = seq.start, first_recorded, end, tuple(seq.parents)
        plan = StatePlan(self.length, source, stores, *places, [each.index for each in records], [*slots, *records])
        self.length, self._slot = absorbed, slots[-1]
        self._records = records[len(records) - (end - absorbed) :]
        return plan

    def _save(self, length: int, slot: Slot, spare_of: int | None = None) -> None:
        self._writable = False
        if length and all(each.length != length for each in self._saved_up_to(length)):
            self._saved.append(SavedState(length, slot, spare_of))
            self._pool.mark_used(self._saved[-1])

    def _saved_up_to(self, length: int) -> list[SavedState]:
        return [each for each in self._saved if each.length <= length and each.slot is not None]


def _depth_first(parents: dict[int, int], root: int, wanted: range) -> list[tuple[int, int, int]]:
    """The wanted nodes and their ancestors, each with the numbers of the states that it reads and writes.

    State 0 is the root's, and is never written: a leaf gets 0 for no state. A last child overwrites its parent's.
    """
    children, needed = defaultdict[int, list[int]](list), set(wanted)
    for node in reversed(parents):
        if node in needed:
            needed.add(parents[node])
            children[parents[node]].append(node)
    walk, stack = [], [(child, 0, 1) for child in children[root]]
    while stack:
        node, source, target = stack.pop()
        walk.append((node, source, target if children[node] else 0))
        stack += [(child, target, target + bool(rank)) for rank, child in enumerate(children[node])]
    return walk
