"""PyTorch's pickled checkpoints. Only tensors are read from them, never code."""

from pathlib import Path

import torch

from draftwood.weights.formats import StoredTensor


def from_torch(tensor: torch.Tensor) -> StoredTensor:
    data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return StoredTensor(data, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


class PickleFile:
    def __init__(self, path: Path) -> None:
        self._tensors = torch.load(path, map_location="cpu", weights_only=True)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, name: str) -> StoredTensor:
        return from_torch(self._tensors[name])
