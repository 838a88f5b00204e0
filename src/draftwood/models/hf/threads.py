"""Keeping PyTorch's threads off the cores while the native thread pool works.

After each parallel operation, OpenMP's threads spin for a while, on the cores that our next product needs.
`torch.set_num_threads` would also change the default of the host program's threads, so we ask the libraries directly.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_libraries = ctypes.CDLL(torch._C.__file__)  # a look-up also searches the libraries that it links
_set_openmp = getattr(_libraries, "omp_set_num_threads", None)
_set_mkl = getattr(_libraries, "MKL_Set_Num_Threads_Local", None)  # it returns the previous number


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """For the calling thread's operations only."""
    threads = torch.get_num_threads()  # this also makes PyTorch set up the thread now, and not in the pass
    with ExitStack() as restore:
        if _set_openmp:
            restore.callback(_set_openmp, threads)
            _set_openmp(1)
        if _set_mkl:
            restore.callback(_set_mkl, _set_mkl(1))
        yield
