"""Comparing methods and servers fairly."""

from pathlib import Path

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.jsonl")
FORMAT_VERSION = 1  # of the reports
