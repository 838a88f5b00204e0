"""The back end for a CPU: the native one, or PyTorch if the extension was not built."""

from functools import cache
from typing import Any

from draftwood.backends.base import Backend
from draftwood.core.errors import brief, warn


def host_backend(dtype: str) -> Backend:
    try:
        from draftwood.backends.native import NativeBackend
    except ImportError as error:
        from draftwood.backends.torch.backend import torch_backend

        warn(
            f"The native CPU extension is missing ({brief(error)}), so Draftwood runs on PyTorch, which is "
            "several times slower. Install a C++ compiler and Python's headers, then reinstall Draftwood."
        )
        return torch_backend("cpu", dtype, "float32")
    return NativeBackend(dtype)


@cache
def search_kernels() -> Any:
    """`Beam.kernels`, or None without the extension."""
    try:
        from draftwood.backends.native import SEARCH_KERNELS
    except ImportError:
        return None
    return SEARCH_KERNELS
