"""Where a network runs."""

import os

import torch

from draftwood.backends.base import Backend
from draftwood.backends.pytorch import TorchBackend
from draftwood.backends.static.backend import StaticBackend
from draftwood.core.errors import DraftwoodError, brief, unknown, warn

DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_BACKENDS = ("auto", "pytorch", "static")


def choose_backend(device: str, dtype: str, stored: torch.dtype) -> Backend:
    """The fastest back end for our own networks on `device`. `stored` is the checkpoint's precision."""
    eager, forced = torch_backend(device, dtype, stored), os.environ.get("DRAFTWOOD_BACKEND") or "auto"
    if forced not in _BACKENDS:
        raise unknown("DRAFTWOOD_BACKEND", forced, _BACKENDS)
    if forced == "static" or (forced == "auto" and eager.device.type == "cuda"):
        return StaticBackend(eager.device, eager.dtype)
    return host_backend(dtype) if forced == "auto" and eager.device.type == "cpu" else eager


def host_backend(dtype: str) -> Backend:
    try:
        from draftwood.backends.native import NativeBackend
    except ImportError as error:
        warn(
            f"The native CPU extension is missing ({brief(error)}), so Draftwood runs on PyTorch, which is "
            "several times slower. Install a C++ compiler and Python's headers, then reinstall Draftwood."
        )
        return torch_backend("cpu", dtype, torch.float32)
    return NativeBackend(DTYPES[dtype])


def torch_backend(device: str, dtype: str, stored: torch.dtype) -> TorchBackend:
    if dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    place = usable_device(device)
    if place.type == "cpu":  # 16-bit arithmetic is slow there, and its rounding would flip near-ties
        stored = torch.float32
    elif place.type == "cuda" and stored != torch.float16:
        stored = torch.bfloat16 if torch.cuda.get_device_capability(place)[0] >= 8 else torch.float16
    return TorchBackend(place, DTYPES[dtype] or stored)


def usable_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=torch.device(name))
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise DraftwoodError(f"Cannot use the device {name!r}: {brief(error)}. Try 'auto' or 'cpu'.") from error
    return probe.device  # with its index, since each thread has a current GPU of its own
