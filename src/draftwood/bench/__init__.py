"""Comparing methods and servers fairly. This file loads the prompts to compare them on."""

from pathlib import Path

from draftwood.core.errors import DraftwoodError
from draftwood.text.prompt_files import FilePrompt, read_prompts

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.jsonl")
_FILES = {"standard": "standard.jsonl", "short": "standard.jsonl", "long": "long.jsonl"}
_SHORT_CHARACTERS = 700


def load_prompts(location: Path | None) -> list[FilePrompt]:
    """From a file, or else the set of that name. None gives the eight default prompts."""
    if location is None:
        return read_prompts(DEFAULT_PROMPTS)
    name = str(location)
    if name not in _FILES or (location.exists() and not location.is_dir()):
        if name.isalpha() and not location.exists():
            raise DraftwoodError(f"There is no file {name}. Name a file, or a built-in set: {', '.join(_FILES)}.")
        return read_prompts(location)
    prompts = read_prompts(DEFAULT_PROMPTS.with_name(_FILES[name]))
    return [each for each in prompts if name != "short" or len(each.messages[0]["content"]) < _SHORT_CHARACTERS]
