"""The order in which prompts are answered, so that a run cut short by its budget still has a fair mix."""

import json
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from draftwood.loading.source import ModelSource
from draftwood.text.prompt_files import FilePrompt

_TEMPLATE_DATE = datetime(2026, 1, 15)


@dataclass(frozen=True)
class Item:
    tokens: tuple[int, ...]
    category: str


def mixed(prompts: Iterable[FilePrompt], seed: int) -> list[FilePrompt]:
    """Shuffled, without repeats. Until one runs out, categories take turns by the square roots of their sizes."""
    groups: defaultdict[str, list[FilePrompt]] = defaultdict(list)
    for prompt in {json.dumps(prompt.messages): prompt for prompt in prompts}.values():
        groups[prompt.category].append(prompt)
    shuffler, turns = random.Random(seed), []
    for group in groups.values():
        shuffler.shuffle(group)
        turns += [((place + shuffler.random()) / math.sqrt(len(group)), each) for place, each in enumerate(group)]
    return [prompt for _, prompt in sorted(turns, key=lambda turn: turn[0])]


def encoded(
    prompts: Sequence[FilePrompt], source: ModelSource, raw: bool, template_options: Mapping[str, Any]
) -> list[Item]:
    # Some templates write the date, which would make tomorrow's prompts different ones.
    items = (
        Item(tuple(source.file_prompt(each, raw, template_options, _TEMPLATE_DATE)), each.category) for each in prompts
    )
    return list({item.tokens: item for item in items}.values())
