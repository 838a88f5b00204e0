"""Triton's interpreter, made to round as a GPU does.

Triton chooses between compiling and interpreting when it is imported, so conftest.py imports this before any test.
"""

import os
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest
import torch

from draftwood.weights.formats import StoredTensor

if find_spec("triton") and not torch.cuda.is_available():
    with patch.dict(os.environ, TRITON_INTERPRET="1"):
        import triton.language as tl
        from triton.runtime import interpreter

        import draftwood.backends.cuda.triton.ops
        import draftwood.backends.cuda.triton.tree_ops  # noqa: F401

# A test of the kernels must not pass on PyTorch's instead. NumPy warns about the interpreter's masked lanes.
no_fallback = pytest.mark.filterwarnings("error:The Triton kernels", "ignore::RuntimeWarning")
_patched = set()


def floats(handle):
    """The interpreter keeps bfloat16 as its bits."""
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def ordered_dot(builder, a, b, start, *_, order=slice(None)):
    """Its own `tl.dot` is NumPy's matmul, which orders its sums by the shapes. This adds one product after another."""
    total = start.data.copy()
    for column, row in zip(floats(a).T[order], floats(b)[order], strict=True):
        total += column[:, None] * row
    return interpreter.TensorHandle(total, start.dtype.scalar)


def _call_from_kernel(function, *arguments, **options):
    """Its own patches all of `triton.language` again for each call, which is most of a test's time."""
    if function.fn.__module__.startswith("triton") and function.fn not in _patched:
        interpreter._patch_lang(function.fn)
        _patched.add(function.fn)
    return function.rewrite()(*arguments, **options)


def no_launches():
    kind = "jit.JITFunction" if torch.cuda.is_available() else "interpreter.InterpretedFunction"
    return patch(f"triton.runtime.{kind}.run", lambda *_, **__: None)


def start(monkeypatch):
    cast = interpreter.InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, kind):
        """Its own cast to bfloat16 cuts the other bits off."""
        if kind.scalar == tl.bfloat16:
            bits = StoredTensor.of(floats(source).reshape(1, -1)).converted("bfloat16").data.view(np.uint16)
            return interpreter.TensorHandle(bits.reshape(source.data.shape), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(floats(source), tl.float32)
        return cast(builder, source, kind)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", ordered_dot)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", _call_from_kernel)
    # The interpreter is slow, so these checks at load run only in their own tests.
    monkeypatch.setattr("draftwood.backends.cuda.runner.tree_kernels_agree", lambda *_: True)
    monkeypatch.setattr("draftwood.backends.cuda.backend.CudaGraphBackend.check_kernels", lambda *_: None)
