"""Comparing methods fairly."""

from pathlib import Path

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.jsonl")
