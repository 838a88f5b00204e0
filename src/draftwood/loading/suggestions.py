"""The drafters that `drafter="auto"` tries for a model that has no MTP head in its own files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from draftwood.loading.source import ModelSource
from draftwood.models.gguf_checkpoint import GgufCheckpoint
from draftwood.weights.gguf_location import mtp_heads_beside
from draftwood.weights.stores import OLLAMA

# A target's whole name -> the public draft networks that read its features, best first. A fine-tune's features differ.
_MADE_FOR = {
    r"Qwen3-8B": ["tencent/Qwen3-8B-DSpine-b16", "Huang2020/Qwen3-8B-Domino-b16"],
    r"Qwen3-4B": ["Huang2020/Qwen3-4B-Domino-b16"],
    r"Qwen3-(1\.7|14|32)B": ["AngelSlim/Qwen3-{}B_eagle3"],
    r"Qwen3\.8-27B": ["tencent/Qwen3.8-27B-DSpine-b16"],
    r"Qwen3-Coder-Next": ["z-lab/Qwen3-Coder-Next-DFlash"],
    r"(?:Meta-)?Llama-3\.1-8B-Instruct": ["z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"],
    r"gemma-4-(E?\d+B(?:-A\d+B)?)-it": ["google/gemma-4-{}-it-assistant"],
    r"gpt-oss-(20|120)b": ["z-lab/gpt-oss-{}b-DFlash", "RedHatAI/gpt-oss-{}b-speculator.eagle3"],
}
_PUBLISHER = r"(?:^|/|--)(?:Qwen_|google_|openai_)?"
# What a name gains when the same weights are quantized.
_QUANTIZED = r"(?:[-._](?:qat|unquantized|GGUF|i1|UD|FP8|dynamic|(?:[IT]?Q|B?F|MXFP)\d\w*|\d+-of-\d+))*"
_ENDING = r"(?::.*|(?:/snapshots/\w+)?/*)$"
# Ollama's library names, each with what follows for a quantized build -> the model's own. Its qwen3:4b is a later one.
_OLLAMA_NAMES = {
    r"qwen3:(?:latest|8b)": "Qwen3-8B",
    r"qwen3:(1\.7|14|32)b": "Qwen3-{}B",
    r"qwen3\.8:(?:latest|27b)": "Qwen3.8-27B",
    r"qwen3-coder-next:(?:latest)?": "Qwen3-Coder-Next",
    r"llama3\.1:(?:latest|8b(?:-instruct)?)": "Llama-3.1-8B-Instruct",
    r"gemma4:latest": "gemma-4-E4B-it",
    r"gemma4:26b(?:-a4b)?(?:-it)?": "gemma-4-26B-A4B-it",
    r"gemma4:(e?\d+b)(?:-it)?": "gemma-4-{}-it",
    r"gpt-oss:(?:latest|20b)": "gpt-oss-20b",
    r"gpt-oss:120b": "gpt-oss-120b",
}


@dataclass(frozen=True)
class _SmallModel:
    base: str
    parameters: float
    instruct_suffix: str = "-Instruct"
    open_copy: str = ""  # the owner of a copy, if the original is gated

    def name_for(self, target: ModelSource) -> str:
        return self.base + (self.instruct_suffix if target.tokenizer.chat_template else "")


_SMOLLM2 = _SmallModel("HuggingFaceTB/SmolLM2-135M", 135e6)
# A family is known by its `model_type`, and if that is shared, by the ids that its tokenizer gives to "Hello world".
_SIBLINGS: dict[tuple[str, tuple[int, ...] | None], _SmallModel] = {
    ("llama", (19556, 905)): _SMOLLM2,
    ("llama", (9906, 1917)): _SmallModel("meta-llama/Llama-3.2-1B", 1.24e9, open_copy="unsloth"),
    ("qwen2", (9707, 1879)): _SmallModel("Qwen/Qwen2.5-0.5B", 494e6),
    **{(family, (9707, 1879)): _SmallModel("Qwen/Qwen3-0.6B", 596e6, "") for family in ("qwen3", "qwen3_moe")},
    **{(family, None): _SmallModel("Qwen/Qwen3.5-0.8B", 752e6, "") for family in ("qwen3_5_text", "qwen3_5_moe_text")},
    ("gpt2", (15496, 995)): _SmallModel("distilbert/distilgpt2", 82e6, ""),
}
_QWEN_CODER = _SmallModel("Qwen/Qwen2.5-Coder-0.5B", 494e6)
_SIBLING_RATIO = 4  # a target must have this many times its sibling's parameters
# The least that a target must have for a general model to pay. docs/drafters.md has the reasons. On a GPU a pass
# costs by its layers more than by its weights, and the small model has about as many as a target.
_LEAST_PARAMETERS, _LEAST_PARAMETERS_ON_GPU = 1e9, 20e9
_LARGER = _SmallModel("HuggingFaceTB/SmolLM2-360M", 362e6)
_LEAST_BYTES_FOR_LARGER = 24e9


class Suggestion(NamedTuple):
    drafter: str
    reason: str


def suggestions(target: ModelSource, device: str, bytes_per_weight: float) -> Iterator[Suggestion]:
    """Best first. There are none for a model too small to gain from another."""
    parameters = target.config.parameters
    if isinstance(target.checkpoint, GgufCheckpoint) and target.config.mtp_layer:
        for head in mtp_heads_beside(target.name, target.checkpoint.weight_files()[0])[:1]:
            yield Suggestion(head, "the model's MTP head")
    for drafter in () if target.adapter else made_for(target.name):
        yield Suggestion(drafter, "made for this model")
    ids = tuple(target.tokenizer.encode("Hello world", 16, False))
    sibling = _SIBLINGS.get((target.model_type, ids)) or _SIBLINGS.get((target.model_type, None))
    if sibling and target.model_type == "qwen2" and "coder" in target.name.lower():  # only the name tells
        sibling = _QWEN_CODER
    if sibling and parameters >= _SIBLING_RATIO * sibling.parameters:
        yield Suggestion(sibling.name_for(target), "a small model of the same family")
        if sibling.open_copy:
            copy = f"{sibling.open_copy}/{sibling.name_for(target).partition('/')[2]}"
            yield Suggestion(copy, "a copy of that model which is not gated")
    reason = f"a general small model, sized for {parameters * bytes_per_weight / 1e9:.1f} GB of weights"
    if device == "cpu" and parameters * bytes_per_weight >= _LEAST_BYTES_FOR_LARGER:
        yield Suggestion(_LARGER.name_for(target), reason)
    if sibling != _SMOLLM2 and parameters >= (_LEAST_PARAMETERS if device == "cpu" else _LEAST_PARAMETERS_ON_GPU):
        yield Suggestion(_SMOLLM2.name_for(target), reason)


def made_for(model: str) -> list[str]:
    """Recognises a hub id, a folder or GGUF file named after one, a snapshot in the hub's cache, and Ollama's names."""
    if model.startswith(OLLAMA):
        model = _from_ollama(model.removeprefix(OLLAMA))
    for pattern, drafters in _MADE_FOR.items():
        if found := re.search(_PUBLISHER + pattern + _QUANTIZED + _ENDING, model, re.IGNORECASE):
            return [each.format(*map(str.upper, found.groups())) for each in drafters]
    return []


def _from_ollama(name: str) -> str:
    """A model that Ollama pulled from the hub has its name already."""
    for pattern, model in _OLLAMA_NAMES.items():
        tagged = name if ":" in name else f"{name}:latest"
        if found := re.fullmatch(rf"{pattern}(?:-?(?:qat|q\d\w*|fp16|bf16))?", tagged, re.IGNORECASE):
            return model.format(*found.groups())
    return name if name.count("/") == 2 else ""
