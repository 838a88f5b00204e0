"""Muon for the matrices and Adam for the rest, with each tensor's step scaled by the typical size of its entries.

PyTorch's own Muon works on whole matrices in bfloat16, which on a CPU takes far longer than the passes do.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from draftwood.train.initialization import CORRECTION_TABLE

_MOMENTUM, _BETA2 = 0.9, 0.99
_WEIGHT_DECAY = 0.05
_EPSILON_SHARE = 0.1  # Adam's epsilon, as a share of the tensor's RMS gradient
_BAND_ROWS = 256  # rows that are made orthogonal together; the work per weight grows with it
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients
_NEWTON_SCHULZ_STEPS = 4


class Optimizer:
    def __init__(self, tensors: Mapping[str, Tensor], scales: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._scales = {name: scale.to(tensors[name].device) for name, scale in scales.items()}
        self.state = {f"momentum/{name}": torch.zeros_like(tensor) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            if tensor.ndim == 1 or name == CORRECTION_TABLE:
                self.state[f"squares/{name}"] = torch.zeros_like(tensor)

    @torch.no_grad()
    def step(self, number: int, rate: float) -> None:
        """Use and clear the gradients. `number` counts from 1."""
        for name, tensor in self._tensors.items():
            assert tensor.grad is not None
            gradient = tensor.grad
            scale = self._scales[name]
            momentum = self.state[f"momentum/{name}"].lerp_(gradient, 1 - _MOMENTUM)
            if (squares := self.state.get(f"squares/{name}")) is None:
                direction = _orthogonal(gradient.lerp_(momentum, _MOMENTUM).mul_(scale))
                tensor.mul_(1 - rate * _WEIGHT_DECAY)
            else:
                squares.lerp_(gradient.square_(), 1 - _BETA2)
                bias_correction = (1 - _BETA2**number) ** 0.5 / (1 - _MOMENTUM**number)
                # With the usual epsilon, Adam would turn the tiny gradients of tokens that never occur into full steps.
                epsilon = _EPSILON_SHARE * squares.mean().sqrt() + 1e-12
                direction = momentum / squares.sqrt().add_(epsilon) * bias_correction
            tensor.addcmul_(direction, scale, value=-rate)
            gradient.zero_()


def _orthogonal(matrix: Tensor) -> Tensor:
    """Newton-Schulz orthogonalisation of each band of rows, scaled so that entries are about 1 in size."""
    rows, columns = matrix.shape
    count = -(-rows // min(_BAND_ROWS, columns))
    bands = functional.pad(matrix, (0, 0, 0, -rows % count)).view(count, -1, columns)
    bands = bands / bands.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = bands @ bands.mT
        bands = torch.baddbmm(bands, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), bands, beta=a)
    return bands.flatten(0, 1)[:rows] * float(columns**0.5)
