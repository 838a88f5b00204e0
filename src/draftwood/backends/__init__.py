"""Where a network runs. PyTorch is imported only if the chosen back end needs it."""

import ctypes
import os
import sys
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

from draftwood.backends.base import Backend
from draftwood.backends.host import host_backend
from draftwood.core.errors import DraftwoodError, unknown
from draftwood.weights.formats import FLOAT_FORMATS

_DTYPES = ("auto", *FLOAT_FORMATS)
_BACKENDS = ("auto", "pytorch", "graphs")  # "graphs" runs the CUDA-graph back end on any device
_DEVICE_TYPES = ("auto", "cpu", "cuda", "mps", "xpu", "hpu", "hip", "xla", "mtia", "maia", "ipu", "lazy", "vulkan")


def check_backend_options(device: str, dtype: str) -> None:
    """Catches misspellings without importing PyTorch, unless a plug-in of PyTorch could add the device."""
    if dtype not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    if (forced := _forced_backend()) not in _BACKENDS:
        raise unknown("DRAFTWOOD_BACKEND", forced, _BACKENDS)
    known = str(device).partition(":")[0] in _DEVICE_TYPES
    if not (known or sys.modules.get("torch") or entry_points(group="torch.backends")):
        raise DraftwoodError(f"Cannot use the device {device!r}: PyTorch has no such type. Try 'auto' or 'cpu'.")


def choose_backend(device: str, dtype: str, stored: str) -> Backend:
    """The fastest back end for our own networks on `device`. `stored` is the model's `default_dtype`."""
    forced = _forced_backend()
    if forced == "auto" and (device == "cpu" or (device == "auto" and not _has_gpu_driver())):
        return host_backend(dtype)
    from draftwood.backends.cuda.backend import CudaGraphBackend
    from draftwood.backends.torch.backend import torch_backend

    eager = torch_backend(device, dtype, stored)
    if wants_graphs(eager.device.type):
        return CudaGraphBackend(eager.device, eager.dtype)
    return host_backend(dtype) if forced == "auto" and eager.device.type == "cpu" else eager


def wants_graphs(device_type: str) -> bool:
    """Whether the CUDA-graph back end is the one to use."""
    return (forced := _forced_backend()) == "graphs" or (forced == "auto" and device_type == "cuda")


def _forced_backend() -> str:
    return os.environ.get("DRAFTWOOD_BACKEND") or "auto"


def _has_gpu_driver() -> bool:
    """NVIDIA's, or AMD's for ROCm. Without one, `torch.cuda.is_available()` would be false."""
    with suppress(OSError):
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return True
    return any(Path(node).exists() for node in ("/dev/kfd", "/dev/dxg"))  # the second is a GPU under WSL
