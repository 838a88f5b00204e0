"""The target's answers on disk, with its features and top tokens. Every kind of drafter trains on the same files."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from draftwood.backends.torch.backend import to_torch
from draftwood.loading.source import ModelSource
from draftwood.train.storage import save_tensors
from draftwood.weights.tensor_files import open_tensors

TOP_K = 16
_REMEDY = "Delete it, and the prompt is answered again."
# From a tensor's name in the file to its field of `Answer`.
_FIELDS = {"tokens": "tokens", "features": "features", "likely": "top_tokens", "logprobs": "logprobs"}


@dataclass(frozen=True)
class Answer:
    tokens: Tensor  # [length]: the prompt, then the answer
    features: Tensor  # [length - 1, aux_layers * hidden]
    top_tokens: Tensor  # [answer length, TOP_K]: the target's most probable tokens at each answer position
    logprobs: Tensor  # the same shape: their log-probabilities

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.top_tokens)


@dataclass(frozen=True)
class AnswerCost:
    """What it took to generate an answer. The field names are keys in the answer's file."""

    tokens: int  # of the answer alone
    seconds: float
    run: str  # the folder of the run that generated it


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


class AnswerStore:
    """One file per prompt, named by a hash of its tokens, in a folder named by a hash of the weights and settings."""

    def __init__(
        self, root: Path, source: ModelSource, aux_layers: tuple[int, ...], max_tokens: int, temperature: float
    ) -> None:
        self.aux_layers, self.max_tokens, self.temperature = aux_layers, max_tokens, temperature
        # Features in bfloat16, each top token in int64 with its log-probability in float32, and the token itself.
        self.token_bytes = 2 * len(aux_layers) * source.config.hidden_size + 12 * TOP_K + 8
        # A folder's weights can be replaced under the same name; a hub snapshot's path holds its revision.
        replaceable = source.files.local or source.files.adapter
        weights = [
            (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns if replaceable else 0)
            for path in source.files.all_weight_files()
        ]
        self.folder = root / digest(weights, aux_layers, max_tokens, temperature)

    def _path(self, prompt: Sequence[int]) -> Path:
        return self.folder / f"{digest(*prompt)}.safetensors"

    def cost(self, prompt: Sequence[int]) -> AnswerCost | None:
        """None if the prompt has no answer yet."""
        if not (path := self._path(prompt)).exists():
            return None
        with open_tensors(path, _REMEDY) as (_, about):
            return AnswerCost(int(about["tokens"]), float(about["seconds"]), str(about["run"]))

    def save(self, answer: Answer, cost: AnswerCost) -> None:
        tensors = {name: getattr(answer, field) for name, field in _FIELDS.items()}
        save_tensors(self._path(answer.tokens[: answer.prompt_length].tolist()), tensors, vars(cost))

    def load(self, prompt: Sequence[int]) -> Answer:
        with open_tensors(self._path(prompt), _REMEDY) as (file, _):
            return Answer(**{_FIELDS[name]: to_torch(file.read(name)).clone() for name in file.shapes})
