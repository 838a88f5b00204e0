"""The target's answers on disk, with its features and likely tokens. Every kind of drafter learns from the same."""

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

LIKELY_TOKENS = 16
_REMEDY = "Delete it, and the prompt is answered again."


@dataclass(frozen=True)
class Answer:
    tokens: Tensor  # [length]: the prompt, then the answer
    features: Tensor  # [length - 1, aux_layers * hidden]
    likely: Tensor  # [answer length, LIKELY_TOKENS]: the target's best tokens in each answer token's place
    logprobs: Tensor  # theirs

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.likely)


@dataclass(frozen=True)
class Receipt:
    """What an answer cost, and which run paid."""

    tokens: int  # of the answer alone
    seconds: float
    run: str


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


class AnswerStore:
    """One file per prompt, named by its tokens, in a folder named by whatever else decides the answer."""

    def __init__(
        self, root: Path, source: ModelSource, aux_layers: tuple[int, ...], max_tokens: int, temperature: float
    ) -> None:
        self.aux_layers, self.max_tokens, self.temperature = aux_layers, max_tokens, temperature
        self.token_bytes = 2 * len(aux_layers) * source.config.hidden_size + 12 * LIKELY_TOKENS + 8
        # A folder's weights can be replaced under the same name; a hub snapshot's path holds its revision.
        weights = [
            (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns * source.files.local)
            for path in source.files.weight_files()
        ]
        self.folder = root / digest(weights, aux_layers, max_tokens, temperature)

    def _path(self, prompt: Sequence[int]) -> Path:
        return self.folder / f"{digest(*prompt)}.safetensors"

    def receipt(self, prompt: Sequence[int]) -> Receipt | None:
        """None if the prompt has no answer yet."""
        if not (path := self._path(prompt)).exists():
            return None
        with open_tensors(path, _REMEDY) as (_, about):
            return Receipt(int(about["tokens"]), float(about["seconds"]), str(about["run"]))

    def save(self, answer: Answer, receipt: Receipt) -> None:
        save_tensors(self._path(answer.tokens[: answer.prompt_length].tolist()), vars(answer), vars(receipt))

    def load(self, prompt: Sequence[int]) -> Answer:
        with open_tensors(self._path(prompt), _REMEDY) as (file, _):
            return Answer(**{name: to_torch(file.read(name)).clone() for name in file.shapes})
