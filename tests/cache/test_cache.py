"""Pages, sequences and eviction, over storage that records what each slot holds."""

import random

import pytest

from draftwood.cache.kv_cache import KVCache
from draftwood.core.batch import PAGE_SIZE, slots_of


class Slots(KVCache):
    def __init__(self, pages):
        super().__init__(pages)
        self.values = {}

    def copy(self, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            self.values[target] = self.values[source]

    def write(self, sequence, values):
        """As a pass does, after the committed tokens."""
        indices = range(sequence.length, sequence.length + len(values))
        self.values |= zip(slots_of(sequence.pages, indices), values, strict=True)

    def read(self, sequence):
        return [self.values[slot] for slot in slots_of(sequence.pages, range(sequence.length))]

    def filled(self, length):
        sequence = self.new_sequence()
        assert sequence.reserve(length)
        self.write(sequence, range(length))
        sequence.commit(range(length))
        return sequence


def test_pages_are_reused_lowest_first():
    cache = Slots(4)
    first, second = cache.filled(33), cache.filled(32)
    first.release()
    assert second.reserve(64)
    assert (second.pages, cache.pool.used, second.room(999)) == ([2, 0], 2, 128)


def test_only_a_reservation_that_succeeds_evicts_and_the_oldest_goes_first():
    cache = Slots(3)
    old, recent, running = (cache.filled(PAGE_SIZE) for _ in range(3))
    recent.mark_evictable()
    old.mark_evictable()
    recent.fork(0)  # which counts as a use
    assert (running.room(999), running.reserve(3 * PAGE_SIZE + 1)) == (3 * PAGE_SIZE, False)
    assert (old.evicted, recent.evicted) == (False, False)
    assert running.reserve(2 * PAGE_SIZE)
    assert (old.evicted, recent.evicted, cache.evictable_pages) == (True, False, 1)


def test_a_fork_never_evicts_its_source():
    cache = Slots(2)
    source = cache.filled(40)
    source.mark_evictable()
    forked = source.fork(40)
    assert (source.evicted, cache.read(forked)) == (False, list(range(PAGE_SIZE)))


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_of_operations_keeps_each_text_and_leaks_no_page(seed):
    draw, cache, texts, finished = random.Random(seed), Slots(12), {}, set()
    for _ in range(600):
        sequence = draw.choice([*texts, cache.new_sequence()])
        text, action = texts.setdefault(sequence, []), draw.random()
        if action < 0.2:
            forked = sequence.fork(draw.randint(0, len(text)))
            texts[forked] = text[: forked.length]
        elif action < 0.45:
            sequence.release()
            del texts[sequence]
        elif action < 0.55:
            sequence.mark_evictable()
            finished.add(sequence)
        elif sequence not in finished and sequence.reserve(len(text) + 50):
            rows, path = [draw.random() for _ in range(50)], sorted(draw.sample(range(50), draw.randint(1, 50)))
            cache.write(sequence, rows)
            sequence.commit(path)
            text += [rows[row] for row in path]
        assert all(each in finished for each in texts if each.evicted)
        texts = {each: text for each, text in texts.items() if not each.evicted}
        assert all(cache.read(each) == text for each, text in texts.items())
        assert cache.pool.used == len({page for each in texts for page in each.pages})
    assert any(each.evicted for each in finished)
