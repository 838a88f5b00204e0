"""The training data: the target's answers on disk, with its features and top tokens, and the order of training on them.

Every kind of drafter trains on the same files.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftwood.backends.torch.linear import to_torch
from draftwood.core.errors import DraftwoodError
from draftwood.core.files import is_intact, store_record, stored_record
from draftwood.core.params import SamplingParams
from draftwood.engine.request import Request
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.source import ModelSource
from draftwood.processing.input import InputProcessor
from draftwood.train.checkpoint import naming_write_errors, save_tensors
from draftwood.train.prompts import EncodedPrompt
from draftwood.weights.checkpoint import defining_files, whole_digest
from draftwood.weights.safetensors import open_tensors

FORMAT_VERSION = 2  # of the folder of answers
TOP_K = 16
_REMEDY = "Repeat the command, and the prompt is answered again."
# From a tensor's name in the file to its field of `Answer`.
_FIELDS = {"tokens": "tokens", "features": "features", "likely": "top_tokens", "logprobs": "logprobs"}
_STATISTICS_SAMPLE = 2048  # answers; more would hardly move the estimates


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
    """One file per prompt, named by a hash of its tokens, in a folder named by a hash of the model and settings.

    *Old* answers, of version 1, have no checksum, and their folder is named by the weight files' sizes and times. They
    stay there. Once rescoring has shown that the model wrote one, a receipt with its hash goes into our folder.
    """

    def __init__(
        self,
        root: Path,
        source: ModelSource,
        aux_layers: tuple[int, ...],
        max_tokens: int,
        temperature: float,
        chat: bool = False,
    ) -> None:
        """`chat` says that the prompts come from the chat template."""
        self.aux_layers, self.max_tokens, self.temperature = aux_layers, max_tokens, temperature
        self._vocab_size = source.config.vocab_size
        self._feature_size = len(aux_layers) * source.config.hidden_size
        # Features in bfloat16, each top token in int64 with its log-probability in float32, and the token itself.
        self.token_bytes = 2 * self._feature_size + 12 * TOP_K + 8
        self.end_tokens = {*source.end_tokens}
        if chat and source.tokenizer.end_token is not None:
            self.end_tokens.add(source.tokenizer.end_token)
        # The tokenizer and the chat template decide an answer only through the prompt's tokens and the end tokens.
        generation, _ = source.files.generation_config()
        self.model_digest = digest(whole_digest(defining_files(source.files)), generation, sorted(self.end_tokens))
        self.folder = root / digest(FORMAT_VERSION, self.model_digest, aux_layers, max_tokens, temperature)
        replaceable = source.files.local or source.files.adapter
        sizes_and_times = [
            (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns if replaceable else 0)
            for path in source.files.all_weight_files()
        ]
        self._old_folder = root / digest(sizes_and_times, aux_layers, max_tokens, temperature)

    def cost(self, prompt: Sequence[int]) -> AnswerCost | None:
        """None if the prompt has no intact answer."""
        if not (path := self._intact_file(prompt)):
            return None
        with open_tensors(path, _REMEDY) as (_, about):
            return _cost(about)

    def has_file(self, prompt: Sequence[int]) -> bool:
        return self._path(prompt).exists() or self._receipt(prompt).exists()

    def save(self, answer: Answer, cost: AnswerCost) -> None:
        tensors = {name: getattr(answer, field) for name, field in _FIELDS.items()}
        path = self._path(answer.tokens[: answer.prompt_length].tolist())
        save_tensors(path, tensors, vars(cost), self._key(path))

    def load(self, prompt: Sequence[int]) -> Answer:
        if not (path := self._intact_file(prompt)):
            raise DraftwoodError(f"{self._path(prompt)} was damaged or deleted during this run. {_REMEDY}")
        return _read(path)

    def old_answer(self, prompt: Sequence[int]) -> Answer | None:
        """One that is well formed, but which other weights may have written."""
        with suppress(DraftwoodError):
            answer = _read(self._old_path(prompt))
            length = answer.tokens.numel()
            top = (length - len(prompt), min(TOP_K, self._vocab_size))
            shapes = [each.shape for each in vars(answer).values()]
            if shapes == [(length,), (length - 1, self._feature_size), top, top] and length > len(prompt):
                ids = torch.cat([answer.tokens, answer.top_tokens.flatten()])
                in_range = ids.dtype == torch.int64 and ((ids >= 0) & (ids < self._vocab_size)).all()
                return answer if in_range and ids[: len(prompt)].tolist() == list(prompt) else None
        return None

    def adopt(self, prompt: Sequence[int]) -> None:
        """From now on, use the prompt's old answer."""
        receipt = {"version": FORMAT_VERSION, "digest": whole_digest([self._old_path(prompt)])}
        with naming_write_errors(path := self._receipt(prompt)):
            store_record(path, receipt, self._key(path))

    def _intact_file(self, prompt: Sequence[int]) -> Path | None:
        path, old, receipt = self._path(prompt), self._old_path(prompt), self._receipt(prompt)
        if path.is_file() and is_intact(path.read_bytes(), self._key(path)):
            return path
        adopted = stored_record(receipt, self._key(receipt))
        return old if adopted and old.is_file() and adopted["digest"] == whole_digest([old]) else None

    def _path(self, prompt: Sequence[int]) -> Path:
        return self.folder / f"{digest(*prompt)}.safetensors"

    def _old_path(self, prompt: Sequence[int]) -> Path:
        return self._old_folder / self._path(prompt).name

    def _receipt(self, prompt: Sequence[int]) -> Path:
        return self._path(prompt).with_suffix(".json")

    def _key(self, path: Path) -> list[str]:
        """With this in its checksum, a file does not pass for another prompt's or model's."""
        return [self.folder.name, path.name]


def _read(path: Path) -> Answer:
    with open_tensors(path, _REMEDY) as (file, about):
        _cost(about)  # raises if it is damaged
        return Answer(**{field: to_torch(file.read(name)).clone() for name, field in _FIELDS.items()})


def _cost(about: Mapping[str, Any]) -> AnswerCost:
    return AnswerCost(int(about["tokens"]), float(about["seconds"]), str(about["run"]))


class Dataset:
    """The training set: the answers in shuffled order, and statistics over them."""

    def __init__(self, store: AnswerStore, items: Sequence[EncodedPrompt], seed: int) -> None:
        self._store, self._items, self._seed = store, items, seed

    def __len__(self) -> int:
        return len(self._items)

    def sample(self, index: int) -> tuple[Answer, torch.Generator]:
        """The answer at `index` of an endless run of shuffled epochs, and a random generator to use with it.

        Both depend only on the seed and `index`, so neither a restart nor the number of processes changes them.
        """
        epoch, position = divmod(index, len(self))
        item = self._items[_shuffled(self._seed, epoch, len(self))[position]]
        seed = int(np.random.default_rng([self._seed, 1, index]).integers(2**62))
        return self._store.load(item.tokens), torch.Generator().manual_seed(seed)

    def statistics(self, vocab_size: int) -> tuple[Tensor, Tensor]:
        """Each token's expected count under the target's distributions, and the RMS of each feature column."""
        counts = torch.zeros(vocab_size)
        squares = []
        for item in self._items[:_STATISTICS_SAMPLE]:
            answer = self._store.load(item.tokens)
            counts.index_add_(0, answer.top_tokens.flatten(), answer.logprobs.exp().flatten())
            # The prompt is left out, since its first token's features can be a thousand times the rest.
            squares.append(answer.features[answer.prompt_length :].float().square().mean(0))
        return counts, torch.stack(squares).mean(0).sqrt().clamp(min=1e-6)


@lru_cache(maxsize=4)
def _shuffled(seed: int, epoch: int, count: int) -> list[int]:
    return list(np.random.default_rng([seed, 0, epoch]).permutation(count))


def answer_request(loaded: LoadedModel, store: AnswerStore, prompt: Sequence[int]) -> Request:
    params = SamplingParams(
        temperature=store.temperature,
        repetition_penalty=1.0,
        max_tokens=store.max_tokens,
        logprobs=min(TOP_K, loaded.source.config.vocab_size),
        seed=int(digest(*prompt)[:12], 16),
    )
    return InputProcessor(loaded).generation(prompt, params).request
