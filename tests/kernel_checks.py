"""Triton decides between compiling and interpreting when it is imported, so each check runs in a process of its own."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from draftwood.backends.cuda import kernels
from draftwood.backends.cuda.kernel_check import kernel_error
from draftwood.backends.cuda.triton_ops import TritonAttention, TritonOps
from draftwood.backends.torch.backend import TorchBackend
from draftwood.backends.torch.ops import RowOps
from draftwood.cache.specs import KVSpec

_TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.int64: "i64", torch.int32: "i32"}
TRITON = TritonOps(None, SimpleNamespace(rope=None, store=None, attend=None))
_SHARED_MEMORY = 99 * 1024  # the least that any card from sm_80 on allows a program


def rowwise(ops, device, dtype):
    """On slices of wider rows, as a fused matmul gives them."""
    numbers = torch.randn(3, 2500, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    x, y = numbers[:, 7:1107], numbers[:, 1200:2300]
    return ops.norm(x, y[0], 1e-6), ops.norm(x, y[0, :100], 0.1), ops.elementwise("swiglu", x, y)


def compare(device):
    """Odd sizes, a window, a group too large for one program, several blocks of keys, no RoPE, and a causal block."""
    cases = [
        {"spec": KVSpec(2, 10), "heads": 6, "context": 6},
        {"spec": KVSpec(1, 16), "heads": 1, "context": 70, "window": 3},  # shorter than the block
        {"spec": KVSpec(1, 8), "heads": 10, "context": 3, "rope": False, "causal": True},
    ]
    for case in cases:
        error = kernel_error(TritonAttention, TorchBackend(torch.device(device), torch.float32), **case)
        assert error < 1e-4, (case, error)
    for ours, theirs in zip(*(rowwise(ops, device, torch.float32) for ops in (TRITON, RowOps())), strict=True):
        torch.testing.assert_close(ours, theirs)
    print("matched", len(cases))


class CompileOnly:
    """Compiles a kernel for the exact arguments that it would be launched with."""

    def __init__(self, kernel, capability, done):
        self.kernel, self.capability, self.done = kernel, capability, done

    def __getitem__(self, grid):
        return self

    def __call__(self, *arguments, num_stages=3, num_warps=4, **constants):
        if (key := (self.kernel, self.capability, constants.get("ROPE"))) in self.done:
            return
        self.done.add(key)
        kinds = [
            f"*{_TYPES[each.dtype]}" if torch.is_tensor(each) else "i32" if isinstance(each, int) else "fp32"
            for each in arguments
        ]
        signature = dict(zip(self.kernel.arg_names, kinds, strict=False)) | dict.fromkeys(constants, "constexpr")
        source, target = ASTSource(self.kernel, signature, constants), GPUTarget("cuda", self.capability, 32)
        compiled = triton.compile(source, target, {"num_stages": num_stages, "num_warps": num_warps})
        assert compiled.asm["cubin"]
        assert f"sm_{self.capability}" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= _SHARED_MEMORY


def build():
    """At Qwen3-4B's sizes."""
    originals, done = {name: getattr(kernels, name) for name in ("store", "attend", "merge", "norm", "swiglu")}, set()
    for capability in (80, 90):
        for name, kernel in originals.items():
            setattr(kernels, name, CompileOnly(kernel, capability, done))
        for rope in (True, False):
            kernel_error(
                TritonAttention, TorchBackend(torch.device("cpu"), torch.bfloat16), KVSpec(8, 128), 32, 20, rope=rope
            )
        rowwise(TRITON, "cpu", torch.bfloat16)
    print("compiled", len(done))


if __name__ == "__main__":
    build() if sys.argv[1] == "build" else compare(sys.argv[1])
