"""The order in which prompts are answered, so that a run cut short by its budget still has a fair mix."""

import json
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from draftwood.llm.prompt_files import Prompt
from draftwood.llm.source import Source

_TEMPLATE_DATE = datetime(2026, 1, 15)


@dataclass(frozen=True)
class Item:
    tokens: tuple[int, ...]
    category: str


def mixed(prompts: Iterable[Prompt], seed: int) -> list[Prompt]:
    """Shuffled, without repeats. Until one runs out, categories take turns by the square roots of their sizes."""
    groups: defaultdict[str, list[Prompt]] = defaultdict(list)
    for prompt in {json.dumps(prompt.messages): prompt for prompt in prompts}.values():
        groups[prompt.category].append(prompt)
    shuffler, turns = random.Random(seed), []
    for group in groups.values():
        shuffler.shuffle(group)
        turns += [((place + shuffler.random()) / math.sqrt(len(group)), each) for place, each in enumerate(group)]
    return [prompt for _, prompt in sorted(turns, key=lambda turn: turn[0])]


def encoded(prompts: Sequence[Prompt], source: Source, raw: bool, template_options: Mapping[str, Any]) -> list[Item]:
    # Some templates write the date, which would make tomorrow's prompts different ones.
    options = {**template_options, "strftime_now": _TEMPLATE_DATE.strftime}
    items = (Item(tuple(each.encode(source, raw, options)), each.category) for each in prompts)
    return list({item.tokens: item for item in items}.values())
