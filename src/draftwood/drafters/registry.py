"""The kinds of drafter that come from a checkpoint."""

from dataclasses import dataclass
from typing import Any

from draftwood.drafters.assistant import AssistantDrafter
from draftwood.drafters.base import Drafter
from draftwood.drafters.block import BlockDrafter
from draftwood.drafters.cross_tokenizer import CrossTokenizerDrafter
from draftwood.drafters.eagle3 import Eagle3Drafter
from draftwood.drafters.mtp import MtpDrafter
from draftwood.drafters.network import CheckpointDrafter
from draftwood.drafters.small_lm import SmallLMDrafter
from draftwood.drafters.translator import Translator
from draftwood.models.config import ModelConfig
from draftwood.models.language_model import LanguageModel
from draftwood.weights.checkpoint import Checkpoint

# The last takes whatever the others do not recognise.
_KINDS = (AssistantDrafter, MtpDrafter, BlockDrafter, Eagle3Drafter, SmallLMDrafter)


@dataclass(frozen=True)
class DrafterCheckpoint:
    """A drafter whose config has been read and checked, and whose weights have not."""

    checkpoint: Checkpoint
    kind: type[CheckpointDrafter]
    config: Any  # from `kind.recognise`
    translator: Translator | None = None  # set for a small model whose tokenizer is not the target's

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> "DrafterCheckpoint":
        candidates = (cls(checkpoint, kind, kind.recognise(checkpoint, target, target_name)) for kind in _KINDS)
        return next(each for each in candidates if each.config is not None)

    def load(self, target: LanguageModel, dtype: str) -> Drafter:
        if self.translator:
            return CrossTokenizerDrafter(SmallLMDrafter(self.checkpoint, self.config, target, dtype), self.translator)
        return self.kind(self.checkpoint, self.config, target, dtype)
