"""Which back end runs a checkpoint."""

from draftwood.backends import choose_backend, torch_backend
from draftwood.backends.base import Backend
from draftwood.core.errors import DraftwoodError
from draftwood.models.config import ModelConfig
from draftwood.models.decoder import Decoder
from draftwood.models.hub import Checkpoint
from draftwood.models.language_model import LanguageModel


def load_model(
    checkpoint: Checkpoint, config: ModelConfig, device: str, dtype: str, quantize: bool, beside: Backend | None = None
) -> LanguageModel:
    """`quantize` is a wish. Our own decoder runs on the back end `beside`, if there is one."""
    if not config.wrapped:
        return Decoder(checkpoint, config, beside or choose_backend(device, dtype, config.stored), quantize)
    from draftwood.models.wrapped.loading import load_pretrained, wrap  # slow to import

    return wrap(
        load_pretrained(checkpoint, config, torch_backend(device, dtype, config.stored)), checkpoint.name, config
    )


def load_small_drafter(checkpoint: Checkpoint, config: ModelConfig, target: LanguageModel, dtype: str) -> LanguageModel:
    """It takes nothing but tokens from its target, so each runs on the best back end for itself."""
    beside = None if target.config.wrapped else target.backend
    model = load_model(checkpoint, config, str(target.backend.device), dtype, dtype != "float32", beside)
    if model.plain_only:
        raise DraftwoodError(f"{model.name} cannot draft a tree: {model.plain_only}. Use another drafter, or 'lookup'.")
    return model
