"""How to load a model: the options that `LLM` and every command share."""

import os
from dataclasses import dataclass
from pathlib import Path

from draftwood.backends import check_backend_options
from draftwood.backends.machine import MAX_THREADS
from draftwood.core.batch import PAGE_SIZE
from draftwood.core.errors import DraftwoodError, unknown
from draftwood.core.params import checked_number
from draftwood.core.plugins import SEPARATOR
from draftwood.costs.table import read_costs
from draftwood.drafters.base import Drafter
from draftwood.drafters.lookup import LOOKUP
from draftwood.drafters.mtp import MTP_HEAD
from draftwood.drafters.self_draft import SELF
from draftwood.weights.formats import QUANTIZED_FORMATS, WeightFormat
from draftwood.weights.names import check_location

Location = str | os.PathLike[str]
_KEYWORDS = ("auto", LOOKUP, MTP_HEAD, SELF)  # drafters that are not files
MAX_RANKS = 256
_KV_DTYPES = ("auto", "float16", "float32")


@dataclass(frozen=True)
class LoadOptions:
    drafter: Location | Drafter = "auto"
    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None
    costs: Location | None = None
    kv_tokens: int | None = None  # by default, the KV cache takes a share of the free memory
    kv_dtype: str = "auto"
    tensor_parallel_size: int = 1
    max_model_len: int | None = None  # by default, the model's own context
    threads: int | None = None

    def checked(self) -> "LoadOptions":
        """Refuses all that can be refused before the model is opened."""
        if self.quantize is not None and self.quantize not in list(QUANTIZED_FORMATS):
            raise unknown("quantize", self.quantize, QUANTIZED_FORMATS)
        if self.kv_dtype not in _KV_DTYPES:
            raise unknown("kv_dtype", self.kv_dtype, _KV_DTYPES)
        if self.kv_tokens is not None:
            checked_number("kv_tokens", self.kv_tokens, int, PAGE_SIZE, 2**30)
        if self.max_model_len is not None:
            checked_number("max_model_len", self.max_model_len, int, 2, 2**30)
        if self.threads is not None:
            checked_number("threads", self.threads, int, 1, MAX_THREADS)
        check_backend_options(self.device, self.dtype)
        if checked_number("tensor_parallel_size", self.tensor_parallel_size, int, 1, MAX_RANKS) > 1:
            self._refuse_quantizing()
        is_pipe = isinstance(self.costs, str | os.PathLike) and Path(self.costs).is_fifo()  # it can be read only once
        if self.costs is not None and not is_pipe:
            read_costs(self.costs)
        if not (isinstance(self.drafter, Drafter) or self.drafter in _KEYWORDS or SEPARATOR in str(self.drafter)):
            check_location(self.drafter)
        return self

    def _refuse_quantizing(self) -> None:
        if self.quantize or self.drafter == SELF:
            option = f"quantize={self.quantize!r}" if self.quantize else f"The drafter {SELF!r}"
            raise DraftwoodError(f"{option} does not work with tensor parallelism. Leave one out, or use a GGUF file.")

    @property
    def quantized(self) -> WeightFormat | None:
        return QUANTIZED_FORMATS[self.quantize] if self.quantize else None
