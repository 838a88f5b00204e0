"""Faster generation for Hugging Face language models, with the same output.

Only these names are public, and of their members only those that the manual lists.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from draftwood.core.drafting import Children, Level, Query
from draftwood.core.errors import DraftwoodError, DraftwoodWarning
from draftwood.core.params import SamplingParams
from draftwood.core.plan import Frontier, Plan, Rule, Selection
from draftwood.core.tree import Tree
from draftwood.drafters.base import Drafter, DraftRequest, Round

if TYPE_CHECKING:
    from draftwood.engine.request import Stats
    from draftwood.llm import LLM
    from draftwood.methods.base import Method
    from draftwood.methods.growth import Growth
    from draftwood.processing.output import Output

__all__ = ["LLM", "DraftwoodError", "DraftwoodWarning", "Output", "SamplingParams", "Stats", "Tree"]
# For plug-ins.
__all__ += ["Children", "DraftRequest", "Drafter", "Level", "Query"]
__all__ += ["Frontier", "Growth", "Method", "Plan", "Round", "Rule", "Selection"]

# Imported on first use: `draftwood --help` needs none of them.
_LAZY = {
    "LLM": "llm",
    "Output": "processing.output",
    "Stats": "engine.request",
    "Growth": "methods.growth",
    "Method": "methods.base",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("draftwood")
    if name not in _LAZY:
        raise AttributeError(f"module 'draftwood' has no attribute {name!r}")
    return getattr(import_module(f"draftwood.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
