"""Where a network runs."""

import os

import torch

from draftwood.backends.base import Backend
from draftwood.backends.pytorch import TorchBackend
from draftwood.core.errors import DraftwoodError, brief, unknown, warn

DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def choose_backend(device: str, dtype: str, stored: torch.dtype) -> Backend:
    """The fastest back end for `device`. `stored` is the checkpoint's precision."""
    if dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    forced = os.environ.get("DRAFTWOOD_BACKEND") or "auto"
    if forced not in ("auto", "pytorch"):
        raise unknown("DRAFTWOOD_BACKEND", forced, ("auto", "pytorch"))
    place = usable_device(device)
    if place.type != "cpu":
        return TorchBackend(place, DTYPES[dtype] or stored)
    if forced == "auto":
        try:
            from draftwood.backends.native import NativeBackend
        except ImportError as error:
            warn(
                f"The native CPU extension is missing ({brief(error)}), so Draftwood runs on PyTorch, which is "
                "several times slower. Install a C++ compiler and Python's headers, then reinstall Draftwood."
            )
        else:
            return NativeBackend(DTYPES[dtype])
    # 16-bit arithmetic on a CPU is slow, and its rounding would flip near-ties.
    return TorchBackend(place, DTYPES[dtype] or torch.float32)


def usable_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise DraftwoodError(f"Cannot use the device {name!r}: {brief(error)}. Try 'auto' or 'cpu'.") from error
    return device
