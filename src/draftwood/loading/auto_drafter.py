"""What `drafter="auto"` tries, in order: a drafter made for this model, a small sibling, and a general small model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from draftwood.loading.source import ModelSource

# A target's whole name -> the public draft network that reads its features. A fine-tune's features are different.
_MADE_FOR = {
    r"Qwen3-(4|8)B": r"Huang2020/Qwen3-\1B-Domino-b16",
    r"Qwen3-(1\.7|14|32)B": r"AngelSlim/Qwen3-\1B_eagle3",
    r"(?:Meta-)?Llama-3\.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    r"gemma-4-(E2B|E4B|26B-A4B|31B)-it": r"google/gemma-4-\1-it-assistant",
}
_GGUF = r"(?:-i1)?-GGUF(?::.*)?|[-.](?:UD-|i1-)?(?:I?Q|B?F)\d\w*(?:-\d+-of-\d+)?\.gguf"


@dataclass(frozen=True)
class _SmallModel:
    base: str
    parameters: float
    instruct_suffix: str = "-Instruct"

    def name_for(self, target: ModelSource) -> str:
        return self.base + (self.instruct_suffix if target.tokenizer.chat_template else "")


_SMOLLM2 = _SmallModel("HuggingFaceTB/SmolLM2-135M", 135e6)
# A family is known by its `model_type`, and if that is shared, by the ids that its tokenizer gives to "Hello world".
_SIBLINGS: dict[tuple[str, tuple[int, ...] | None], _SmallModel] = {
    ("llama", (19556, 905)): _SMOLLM2,
    ("llama", (9906, 1917)): _SmallModel("meta-llama/Llama-3.2-1B", 1.24e9),
    ("qwen2", (9707, 1879)): _SmallModel("Qwen/Qwen2.5-0.5B", 494e6),
    **{(family, (9707, 1879)): _SmallModel("Qwen/Qwen3-0.6B", 596e6, "") for family in ("qwen3", "qwen3_moe")},
    **{(family, None): _SmallModel("Qwen/Qwen3.5-0.8B", 752e6, "") for family in ("qwen3_5_text", "qwen3_5_moe_text")},
    ("gpt2", (15496, 995)): _SmallModel("distilbert/distilgpt2", 82e6, ""),
}
_QWEN_CODER = _SmallModel("Qwen/Qwen2.5-Coder-0.5B", 494e6)
_SIBLING_RATIO = 4  # a target must have this many times its sibling's parameters
# The least that a target must have for a general model to pay. docs/benchmarks.md has the figures. On a GPU a pass
# costs by its layers more than by its weights, and the small model has about as many as a target.
_LEAST_PARAMETERS, _LEAST_PARAMETERS_ON_GPU = 1e9, 20e9
_LARGER, _LEAST_BYTES_FOR_LARGER = _SmallModel("HuggingFaceTB/SmolLM2-360M", 362e6), 24e9


class Suggestion(NamedTuple):
    drafter: str
    reason: str


def suggestions(target: ModelSource, device: str, bytes_per_weight: float) -> Iterator[Suggestion]:
    """Best first. There are none for a model too small to gain from another."""
    parameters = target.config.parameters
    if not target.adapter and (drafter := made_for(target.name)):
        yield Suggestion(drafter, "made for this model")
    ids = tuple(target.tokenizer.encode("Hello world", 16, False))
    sibling = _SIBLINGS.get((target.model_type, ids)) or _SIBLINGS.get((target.model_type, None))
    if sibling and target.model_type == "qwen2" and "coder" in target.name.lower():  # only the name tells
        sibling = _QWEN_CODER
    if sibling and parameters >= _SIBLING_RATIO * sibling.parameters:
        yield Suggestion(sibling.name_for(target), "a small model of the same family")
    reason = f"a general small model, sized for {parameters * bytes_per_weight / 1e9:.1f} GB of weights"
    if device == "cpu" and parameters * bytes_per_weight >= _LEAST_BYTES_FOR_LARGER:
        yield Suggestion(_LARGER.name_for(target), reason)
    if sibling != _SMOLLM2 and parameters >= (_LEAST_PARAMETERS if device == "cpu" else _LEAST_PARAMETERS_ON_GPU):
        yield Suggestion(_SMOLLM2.name_for(target), reason)


def made_for(model: str) -> str | None:
    """Recognises a hub id, a folder or GGUF file named after one, and a snapshot in the hub's cache."""
    for pattern, drafter in _MADE_FOR.items():
        if found := re.search(rf"(?:^|/|--)(?:Qwen_|google_)?{pattern}(?:{_GGUF}|(?:/snapshots/\w+)?/*)$", model, re.I):
            return found.expand(drafter)
    return None
