"""The kinds of drafter that come from a checkpoint."""

from dataclasses import dataclass
from typing import Any, cast

from draftwood.core.drafting import Drafter
from draftwood.drafters.assistant import AssistantDrafter
from draftwood.drafters.block import BlockDrafter
from draftwood.drafters.cross.drafter import CrossTokenizerDrafter
from draftwood.drafters.cross.translator import Translator
from draftwood.drafters.eagle3 import Eagle3Drafter
from draftwood.drafters.mtp import MtpDrafter
from draftwood.drafters.small_lm import SmallLMDrafter
from draftwood.models.config import ModelConfig
from draftwood.models.language_model import LanguageModel
from draftwood.weights.hub import Checkpoint

# Each is made with (checkpoint, config, target, dtype). The last takes whatever the others do not recognise.
_KINDS: tuple[Any, ...] = (AssistantDrafter, MtpDrafter, BlockDrafter, Eagle3Drafter, SmallLMDrafter)


@dataclass(frozen=True)
class DrafterCheckpoint:
    """A drafter whose config has been read and checked, and whose weights have not."""

    checkpoint: Checkpoint
    kind: Any
    config: Any
    translator: Translator | None = None  # set if its tokenizer is not the target's

    @classmethod
    def recognise(cls, checkpoint: Checkpoint, target: ModelConfig, target_name: str) -> "DrafterCheckpoint":
        candidates = (cls(checkpoint, kind, kind.recognise(checkpoint, target, target_name)) for kind in _KINDS)
        return next(each for each in candidates if each.config is not None)

    def load(self, target: LanguageModel, dtype: str) -> Drafter:
        drafter = self.kind(self.checkpoint, self.config, target, dtype)
        return CrossTokenizerDrafter(drafter, self.translator) if self.translator else cast(Drafter, drafter)
