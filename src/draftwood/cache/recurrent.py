"""The states of recurrent layers, and how a pass takes one through a draft tree.

A state cannot be cut back, so it *absorbs* a token only once that token is certain to stay. For each later token, a
pass starts from the state of the token's parent, and leaves a small *record* from which the step can be repeated. The
next pass replays the records of the accepted path into the state. Every token thus takes the very step that plain
decoding would.

Another sequence can start only from a *saved* state, which is never written again.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from draftwood.cache.specs import CacheSpec, StateSpec, state_spec
from draftwood.core.batch import SequenceSlice

_MEMORY_SHARE = 0.08  # of the free memory, for the running sequences' states; and as much again for saved ones
_INITIAL_RECORDS = 16
_MAX_SAVED = 64

Zeros = Callable[[tuple[int, ...]], Any]  # makes a float32 array of the back end's


class StateStep(NamedTuple):
    """One token's update of a state, in every recurrent layer."""

    row: int  # in the sequence's slice; -1 to replay the record instead
    record: int  # the row of `records` to write or to replay; -1 for none
    source: int  # an index into `states`; the higher numbers are scratch states
    target: int  # likewise; -1 if nothing needs the new state


@dataclass(frozen=True)
class StatePlan:
    steps: list[StateStep]
    states: list[Any]  # each [state_size]
    scratch_states: int
    records: Any  # [records, record_size]


@dataclass(eq=False)
class SavedState:
    length: int  # in tokens
    values: Any  # None once it has been evicted


class StatePool:
    """Bounds the memory of a cache's recurrent states."""

    def __init__(self, spec: StateSpec, zeros: Zeros, free_bytes: int) -> None:
        self.spec, self.zeros, self.initial = spec, zeros, zeros((spec.state_size,))
        numbers = int(_MEMORY_SHARE * free_bytes) // 4
        self.max_sequences = max(1, numbers // (spec.state_size + _INITIAL_RECORDS * spec.record_size))
        self.max_saved = max(2, min(_MAX_SAVED, numbers // spec.state_size))
        self._saved = WeakKeyDictionary[SavedState, None]()  # least recently used first

    @classmethod
    def of(cls, specs: Sequence[CacheSpec], zeros: Zeros, free_bytes: Callable[[], int]) -> "StatePool | None":
        return cls(spec, zeros, free_bytes()) if (spec := state_spec(specs)) else None

    @property
    def saved(self) -> int:
        return len(self._saved)

    def mark_used(self, state: SavedState) -> None:
        self._saved.pop(state, None)
        self._saved[state] = None
        for oldest in list(self._saved)[: -self.max_saved]:
            del self._saved[oldest]
            oldest.values = None


class RecurrentState:
    """One sequence's state in all recurrent layers, with the records of the tokens that it has not absorbed."""

    def __init__(self, pool: StatePool) -> None:
        self._pool = pool
        self.length = 0  # tokens absorbed
        self.revisable = 0  # this many of the last committed tokens are left unabsorbed, so that they can be cut
        self.save_at: set[int] = set()  # lengths
        self._values: Any = pool.initial
        self._writable = False
        self._saved: list[SavedState] = []
        self._records = pool.zeros((0, pool.spec.record_size))
        self._record_rows: list[int] = []  # for each KV index from `length` on

    def resumable(self, length: int) -> int:
        """The most tokens, up to `length`, that one of its states has absorbed."""
        if self._values is not None and self.length <= length:
            return self.length
        return max((each.length for each in self._saved_up_to(length)), default=0)

    def resume(self, other: "RecurrentState", length: int) -> None:
        """Go on from the other's state after `other.resumable(length)` tokens. The other may be this one."""
        self._saved, self._record_rows = other._saved_up_to(length), []
        if other._values is not None and other.length <= length:
            self.length, self._values, other._writable = other.length, other._values, False
        elif latest := max(self._saved, key=lambda each: each.length, default=None):
            self.length, self._values = latest.length, latest.values
            self._pool.mark_used(latest)
        else:
            self.length, self._values = 0, self._pool.initial
        self._writable = False

    def commit(self, committed: int, path: Sequence[int]) -> None:
        """Keep these of the rows after the first `committed` tokens."""
        rows, first = self._record_rows, committed - self.length
        if 0 <= first < len(rows) and path and path[-1] >= len(path):
            rows[first:] = [rows[first + row] for row in path]

    def retire(self) -> None:
        """It will run no more, and is kept only for others to resume from."""
        if self._values is not None:
            self._save(self.length, self._values)
        self._values, self._records = None, self._pool.zeros((0, self._pool.spec.record_size))

    def skip_to(self, length: int) -> None:
        """For timing a pass: act as if `length` tokens had run, of which the last is yet to be absorbed."""
        self.length, self._record_rows = max(0, length - 1), [0]
        self._values, self._writable = self._pool.zeros((self._pool.spec.state_size,)), True
        self._records = self._pool.zeros((_INITIAL_RECORDS, self._pool.spec.record_size))
        self._values[:] = self._records[:] = 0  # or the pass would pay for mapping the memory

    def plan(self, seq: SequenceSlice) -> StatePlan:
        """The steps of a pass over this slice. The state is updated as if they had run, so the pass must follow."""
        if not self.length <= seq.start <= self.length + len(self._record_rows):
            raise ValueError(f"a recurrent state of {self.length} tokens cannot go on at {seq.start}")
        end = seq.start + len(seq.tokens)
        committed = end - len(seq.parents)
        absorbed = max(self.length, committed - self.revisable)
        first_recorded = max(seq.start, absorbed)
        records = dict(zip(range(self.length, seq.start), self._record_rows, strict=False))
        records |= zip(range(first_recorded, end), self._free_records(records, end - first_recorded), strict=True)

        def step(index: int, source: int, target: int) -> StateStep:
            return StateStep(max(index - seq.start, -1), records.get(index, -1), source, target)

        steps, states = [], [self._values]
        for index in range(self.length, absorbed):
            source = len(states) - 1
            if not self._writable:
                states.append(self._pool.zeros((self._pool.spec.state_size,)))
                self._writable = True
            steps.append(step(index, source, len(states) - 1))
            if index + 1 in self.save_at:
                self._save(index + 1, states[-1])
        parents = {index: index - 1 for index in range(absorbed, committed)}
        parents |= {committed + node: committed + parent for node, parent in enumerate(seq.parents)}
        walk = _depth_first(parents, absorbed - 1, range(first_recorded, end))
        steps += [step(index, len(states) - 1 + old, len(states) - 1 + new if new else -1) for index, old, new in walk]
        self.length, self._values = absorbed, states[-1]
        self._record_rows = [records[index] for index in range(absorbed, end)]
        return StatePlan(steps, states, max((new for *_, new in walk), default=0), self._records)

    def _free_records(self, taken: dict[int, int], wanted: int) -> list[int]:
        busy = set(taken.values())
        rows = list(islice((row for row in count() if row not in busy), wanted))
        if rows and rows[-1] >= len(old := self._records):
            self._records = self._pool.zeros((max(_INITIAL_RECORDS, 2 * rows[-1]), self._pool.spec.record_size))
            self._records[: len(old)] = old
        return rows

    def _save(self, length: int, values: Any) -> None:
        self._writable = False
        if length and all(each.length != length for each in self._saved_up_to(length)):
            self._saved.append(SavedState(length, values))
            self._pool.mark_used(self._saved[-1])

    def _saved_up_to(self, length: int) -> list[SavedState]:
        return [each for each in self._saved if each.length <= length and each.values is not None]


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


def plan_states(slices: Sequence[SequenceSlice], pool: StatePool) -> list[StatePlan]:
    """A slice with no state starts from the initial one, so it must hold its text from the first token."""
    return [(seq.state or RecurrentState(pool)).plan(seq) for seq in slices]
