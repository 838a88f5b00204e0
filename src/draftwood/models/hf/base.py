"""The base class of `MaskedModel` and `SequentialModel`, the two wrappers of a transformers model."""

import inspect
from typing import Any

import torch

from draftwood.backends.base import Matrix
from draftwood.backends.torch.backend import TorchBackend
from draftwood.backends.torch.ops import Linear
from draftwood.core.errors import DraftwoodError
from draftwood.models.config import ModelConfig
from draftwood.models.language_model import LanguageModel
from draftwood.weights.formats import WeightFormat

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by version and architecture


class HFModel(LanguageModel):
    backend: TorchBackend

    def __init__(self, model: Any, name: str, config: ModelConfig) -> None:
        self.model, self.name, self.config = model, name, config
        # Weights that `device_map` has offloaded are on no device. Its hooks move the inputs wherever they are needed.
        device = next((each.device for each in model.parameters() if not each.is_meta), torch.device("cpu"))
        self.backend = TorchBackend(device, model.dtype)
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # unwrap a PEFT adapter
        accepted = inspect.signature(inner.forward).parameters
        self._trims_logits = "logits_to_keep" in accepted
        self._cache_name = next((name for name in CACHE_NAMES if name in accepted), "past_key_values")

    @property
    def embedding(self) -> Matrix:
        return self._table(self.model.get_input_embeddings())

    def draft_head(self, quantized: WeightFormat | None) -> Matrix:
        return self._table(self.model.get_output_embeddings())

    def _table(self, module: Any) -> Linear:
        weight, shape = getattr(module, "weight", None), (self.config.vocab_size, self.config.hidden_size)
        if not isinstance(weight, torch.Tensor) or weight.is_meta or weight.shape != shape:
            raise DraftwoodError(
                f"The embedding or head of {self.name} is offloaded, quantized or of an unusual shape, and draft "
                "networks and the method 'taps' need them. Use a small language model or 'lookup' as the drafter."
            )
        return Linear(weight.detach().to(self.backend.device, self.backend.dtype))

    def identity(self) -> object:
        config, parameters = self.model.config, list(self.model.parameters())
        kinds = sorted({f"{each.device} {each.dtype}" for each in parameters})
        return [config.model_type, config._attn_implementation, sum(each.numel() for each in parameters), kinds]

    @torch.inference_mode()
    def forward(self, tokens: Any, last: int, cache: Any = None, **inputs: Any) -> Any:
        """One pass over `tokens`, [sequences, rows], with logits for at least the `last` rows."""
        inputs |= {"logits_to_keep": last} if self._trims_logits else {}
        inputs |= {} if cache is None else {self._cache_name: cache}
        # Dropout would make every pass differ, but the model's owner may be training it between passes.
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            return self.model(input_ids=torch.as_tensor(tokens, device=self.backend.device), return_dict=True, **inputs)
        finally:
            for module in training:
                module.training = True
