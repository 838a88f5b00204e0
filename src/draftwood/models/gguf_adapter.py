"""A LoRA adapter as llama.cpp's convert_lora_to_gguf.py stores it, under the names that PEFT gives its tensors."""

import re
from collections.abc import Mapping
from pathlib import Path

from draftwood.core.errors import DraftwoodError
from draftwood.models.gguf_checkpoint import GgufCheckpoint, RenamedFile
from draftwood.weights.checkpoint import Checkpoint
from draftwood.weights.formats import StoredTensor
from draftwood.weights.gguf import GgufFile
from draftwood.weights.lora import LoraAdapter
from draftwood.weights.source import EMBEDDING, WeightSource

_FACTOR = re.compile(r"(.+\.weight)\.lora_([ab])")
_EMBEDDING_DOWN = EMBEDDING.replace("weight", "lora_embedding_A")


class GgufAdapter(LoraAdapter):
    def __init__(self, name: str, path: Path, base: Checkpoint) -> None:
        self.files, self.name, self.path = None, name, path
        file = GgufFile(path)
        self._require_fit(file.metadata, base)
        assert isinstance(base, GgufCheckpoint)
        names = {_peft_name(base, stored): stored for stored in file.tensors}
        renamed = RenamedFile(file, names, base.permuted)
        self.weights = WeightSource(name, [path], "metadata", lambda _: renamed)
        if len(shape := self.weights.shapes.get(_EMBEDDING_DOWN, ())) == 2:
            self.weights.derive([_EMBEDDING_DOWN], {_EMBEDDING_DOWN: (shape[::-1], StoredTensor.transposed)})
        # Each pair has its own rank. With no alpha, llama.cpp does not scale their product.
        downs = {name: shape[0] for name, shape in self.weights.shapes.items() if re.search(r"\.lora_\w*A\b", name)}
        ranks = {re.escape(name.rpartition(".lora_")[0]): rank for name, rank in downs.items()}
        alpha = file.metadata.get("adapter.lora.alpha")
        self.config = {"rank_pattern": ranks} | ({"lora_alpha": alpha} if alpha else {"alpha_pattern": ranks})

    def _require_fit(self, metadata: Mapping[str, object], base: Checkpoint) -> None:
        if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
            raise DraftwoodError(f"{self.name} is a GGUF file, but no LoRA adapter.")
        if "adapter.alora.invocation_tokens" in metadata:
            raise self._unsupported("aLoRA")
        if not isinstance(base, GgufCheckpoint):
            raise DraftwoodError(
                f"{self.name} is a GGUF adapter, and {base.name} is no GGUF file. Give the model's GGUF file, or the "
                "adapter as PEFT saves it."
            )
        theirs, ours = (each.get("general.architecture") for each in (metadata, base.metadata))
        if theirs != ours:
            raise self.mismatch(f"it is for the architecture {theirs!r}, and the model has {ours!r}")


def _peft_name(base: GgufCheckpoint, stored: str) -> str:
    if not (found := _FACTOR.fullmatch(stored)):
        return base.our_name(stored)
    weight, part = base.our_name(found[1]), found[2].upper()
    return weight.removesuffix("weight") + (f"lora_embedding_{part}" if weight == EMBEDDING else f"lora_{part}.weight")
