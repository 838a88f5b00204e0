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
from draftwood.text.tokenizer import ChatPrompt

_TEMPLATE_DATE = datetime(2026, 1, 15)


@dataclass(frozen=True)
class EncodedPrompt:
    tokens: tuple[int, ...]
    category: str
    chat: bool = False  # whether the tokens come from the chat template

    @property
    def prompt(self) -> list[int]:
        """What to generate from, so that the answer ends where it would in `generate` or a server."""
        return ChatPrompt(self.tokens) if self.chat else list(self.tokens)


def mix_prompts(prompts: Iterable[FilePrompt], seed: int) -> list[FilePrompt]:
    """Shuffled and deduplicated. Categories are interleaved in proportion to the square roots of their sizes."""
    groups: defaultdict[str, list[FilePrompt]] = defaultdict(list)
    for prompt in {json.dumps(prompt.messages): prompt for prompt in prompts}.values():
        groups[prompt.category].append(prompt)
    shuffler = random.Random(seed)
    keyed = []
    for group in groups.values():
        shuffler.shuffle(group)
        keyed += [((place + shuffler.random()) / math.sqrt(len(group)), each) for place, each in enumerate(group)]
    return [prompt for _, prompt in sorted(keyed, key=lambda pair: pair[0])]


def encode_prompts(
    prompts: Sequence[FilePrompt], source: ModelSource, raw: bool, template_options: Mapping[str, Any]
) -> list[EncodedPrompt]:
    # Some templates write the date, which would change the tokens every day and so miss the cached answers.
    items = (
        EncodedPrompt(tuple(source.file_prompt(each, raw, template_options, _TEMPLATE_DATE)), each.category, not raw)
        for each in prompts
    )
    return list({item.tokens: item for item in items}.values())
