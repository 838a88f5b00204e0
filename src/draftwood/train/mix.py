"""The order in which prompts are answered, so that a run cut short by its budget still has a fair mix."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Item:
    tokens: tuple[int, ...]
    category: str


def mixed(items: Iterable[Item], seed: int) -> list[Item]:
    """Shuffled, without repeats. Until one runs out, categories take turns by the square roots of their sizes."""
    groups: defaultdict[str, list[Item]] = defaultdict(list)
    for item in {item.tokens: item for item in items}.values():
        groups[item.category].append(item)
    shuffler, turns = random.Random(seed), []
    for group in groups.values():
        shuffler.shuffle(group)
        turns += [((place + shuffler.random()) / math.sqrt(len(group)), item) for place, item in enumerate(group)]
    return [item for _, item in sorted(turns, key=lambda turn: turn[0])]
