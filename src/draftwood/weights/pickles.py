"""PyTorch's pickled checkpoints. Only tensors are read from them, never code."""

import pickle
import re
from pathlib import Path

import torch

from draftwood.core.errors import DraftwoodError
from draftwood.weights.formats import StoredTensor


def from_torch(tensor: torch.Tensor) -> StoredTensor:
    data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return StoredTensor(data, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


class PickleFile:
    def __init__(self, path: Path) -> None:
        try:
            self._tensors = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # PyTorch's message advises running the file's code
            if not (code := re.search(r"GLOBAL ([\w.]+)", str(error))):
                raise pickle.UnpicklingError("it is no pickle of tensors") from error
            raise DraftwoodError(
                f"The weights file {path} holds code ({code[1]}), which Draftwood never runs. "
                "Use a copy of the model in safetensors."
            ) from error
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, name: str) -> StoredTensor:
        return from_torch(self._tensors[name])
