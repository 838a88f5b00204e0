"""The base class of the wrappers of a transformers model."""

import ctypes
import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.base import Backend, Matrix
from draftwood.backends.torch.backend import TorchBackend
from draftwood.backends.torch.linear import DenseLinear
from draftwood.core.arrays import Activations
from draftwood.core.errors import DraftwoodError
from draftwood.models.config import ModelConfig
from draftwood.models.hf.packed import PackedWeight, packed_matrix
from draftwood.models.language_model import LanguageModel
from draftwood.models.loader import format_for, mean_format
from draftwood.weights.formats import FLOAT_FORMATS, WeightFormat
from draftwood.weights.pickles import from_torch

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by version and architecture
_libraries = ctypes.CDLL(torch._C.__file__)  # a look-up also searches the libraries that it links
_set_openmp = getattr(_libraries, "omp_set_num_threads", None)
_set_mkl = getattr(_libraries, "MKL_Set_Num_Threads_Local", None)  # it returns the previous number


@dataclass(frozen=True)
class Packing:
    """The back end that holds a model's packed matrices. The model's outputs, sampler and drafters use it too."""

    backend: Backend
    kv_dtype: str | None = None


class HFModel(LanguageModel):
    def __init__(self, model: Any, name: str, config: ModelConfig, packing: Packing | None) -> None:
        self.model, self.name, self.config, self._packing = model, name, config, packing
        # Weights that `device_map` has offloaded are on no device. Its hooks move the inputs wherever they are needed.
        self.device = next((each.device for each in model.parameters() if not each.is_meta), torch.device("cpu"))
        self.dtype: torch.dtype = model.dtype
        self.backend = packing.backend if packing else TorchBackend(self.device, self.dtype)
        self.kv_dtype = packing.kv_dtype if packing and packing.kv_dtype in self.backend.kv_dtypes[1:] else None
        self.formats = _count_formats(model)
        self.format = mean_format(self.formats)
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # unwrap a PEFT adapter
        accepted = inspect.signature(inner.forward).parameters
        self.trims_logits = "logits_to_keep" in accepted
        self._cache_name = next((name for name in CACHE_NAMES if name in accepted), "past_key_values")

    @property
    def embedding(self) -> Matrix:
        return self._matrix(self._table(self.model.get_input_embeddings()))

    def draft_head(self, quantized: WeightFormat | None) -> Matrix:
        """The LM head is most of a draft network's work, so a quantized copy is worth its memory."""
        head = self._table(self.model.get_output_embeddings())
        matrix = packed_matrix(head)
        if matrix and matrix.format.name in FLOAT_FORMATS and quantized in self.backend.quantized_formats:
            stored = from_torch(matrix.unpacked(getattr(torch, matrix.format.name)))
            return self.backend.matrix(stored, None, format_for("lm_head", quantized))
        return self._matrix(head)

    def training_tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        text = [list(range(min(32, self.config.vocab_size)))]
        hidden = self.forward(text, 1, use_cache=False, output_hidden_states=True).hidden_states[-1]
        embedding, head = map(self._table, (self.model.get_input_embeddings(), self.model.get_output_embeddings()))
        dense = self._dense(embedding)
        return dense, dense if head is embedding else self._dense(head), hidden

    def _table(self, module: Any) -> Tensor:
        weight = getattr(module, "weight", None)
        shape = (self.config.vocab_size, self.config.hidden_size)
        if not isinstance(weight, Tensor) or weight.is_meta or weight.shape != shape:
            raise DraftwoodError(
                f"The embedding or head of {self.name} is offloaded, quantized or of an unusual shape, and draft "
                "networks and the method 'taps' need them. Use a small language model or 'lookup' as the drafter."
            )
        return weight

    def _dense(self, table: Tensor) -> Tensor:
        return matrix.unpacked() if (matrix := packed_matrix(table)) else table.detach().to(self.device, self.dtype)

    def _matrix(self, table: Tensor) -> Matrix:
        if matrix := packed_matrix(table):
            return matrix.matrix
        return self.backend.matrix(from_torch(table)) if self._packing else DenseLinear.of(self._dense(table))

    def activations(self, rows: Tensor) -> Activations:
        """`rows` in the back end's array type."""
        return self.backend.from_host(rows.numpy()) if self._packing else rows

    def identity(self) -> object:
        config = self.model.config
        parameters = list(self.model.parameters())
        kinds = sorted({f"{each.device} {each.dtype}" for each in parameters})
        identity = [config.model_type, config._attn_implementation, sum(each.numel() for each in parameters), kinds]
        if self._packing:  # PyTorch's version, since the back end's build does not cover it
            formats = sorted([format.name, count] for format, count in self.formats.items())
            identity += [type(self).__name__, formats, self.kv_dtype, str(torch.__version__)]
        return identity

    @torch.inference_mode()
    def forward(self, tokens: Any, keep: int | Tensor, cache: Any = None, **inputs: Any) -> Any:
        """One pass over `tokens`, [sequences, rows]. If `trims_logits`, only the last `keep` rows, or the rows that it
        lists, get logits."""
        inputs |= {"logits_to_keep": keep} if self.trims_logits else {}
        inputs |= {} if cache is None else {self._cache_name: cache}
        with _one_torch_thread() if self._packing else _no_dropout(self.model):
            return self.model(input_ids=torch.as_tensor(tokens, device=self.device), return_dict=True, **inputs)

    def forward_with_features(
        self,
        tokens: Any,
        positions: Any,
        masks: dict[str, Tensor],
        cache: Any,
        keep: int | Tensor,
        aux_layers: tuple[int, ...],
    ) -> tuple[Tensor, Tensor | None]:
        """The logits and the features, [sequences, rows, layers * hidden], of a pass with a mask per kind of layer."""
        with self._last_layers_output(aux_layers) as replaced:
            output = self.forward(
                tokens,
                keep,
                cache,
                attention_mask=masks if len(masks) > 1 else next(iter(masks.values())),
                # A drafter's own context may be shorter than its target's.
                position_ids=torch.as_tensor(np.minimum(positions, self.config.context - 1), device=self.device),
                use_cache=True,
                output_hidden_states=bool(aux_layers),
            )
        logits = output.logits.to(self.device)
        if not aux_layers:
            return logits, None
        # Gemma 3n keeps several streams, of which the first is the residual one.
        streams = [replaced.get(layer, output.hidden_states[layer]).to(self.device) for layer in aux_layers]
        return logits, torch.cat([each[0] if each.ndim == 4 else each for each in streams], -1).to(self.dtype)

    @contextmanager
    def _last_layers_output(self, aux_layers: tuple[int, ...]) -> Iterator[dict[int, Tensor]]:
        """Captures it if it is wanted, since `hidden_states` has it only after the final norm."""
        count = self.config.num_layers
        captured = dict[int, Tensor]()

        def capture(_module: Any, _inputs: Any, output: Any) -> None:
            captured[count] = output[0] if isinstance(output, tuple) else output

        with ExitStack() as hooks:
            if count in aux_layers:
                modules = self.model.get_decoder().modules()
                layers = next(each for each in modules if isinstance(each, torch.nn.ModuleList) and len(each) == count)
                hooks.enter_context(layers[-1].register_forward_hook(capture))
            yield captured


def _count_formats(model: Any) -> Counter[WeightFormat]:
    """How many of its matrices' weights are in each format."""
    counts = Counter[WeightFormat]()
    for weight in model.parameters():
        if isinstance(weight, PackedWeight):
            counts[weight.packed.matrices[0].format] += weight.numel()
        elif weight.ndim > 1:
            counts[WeightFormat(str(weight.dtype).removeprefix("torch."), weight.dtype.itemsize)] += weight.numel()
    return counts


@contextmanager
def _no_dropout(model: Any) -> Iterator[None]:
    """Dropout would make every pass differ, but the model's owner may be training it between passes."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Keeps PyTorch's threads off the cores while the native thread pool works.

    After each parallel operation, OpenMP's threads spin for a while, on the cores that our next product needs.
    `torch.set_num_threads` would also change the default of the host program's threads, so we ask the libraries.
    """
    threads = torch.get_num_threads()  # this also makes PyTorch set up the thread now, and not in the pass
    with ExitStack() as restore:
        if _set_openmp:
            restore.callback(_set_openmp, threads)
            _set_openmp(1)
        if _set_mkl:
            restore.callback(_set_mkl, _set_mkl(1))
        yield
