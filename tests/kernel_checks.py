"""Triton decides between compiling and interpreting when it is imported, so each check runs in a process of its own."""

import itertools
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import drafts
import internals
import pytest
import tiny
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from draftwood import LLM, SamplingParams
from draftwood.backends.cuda import kernels, tree_kernels
from draftwood.backends.cuda.kernel_check import kernel_error, tree_kernels_agree
from draftwood.backends.cuda.tree_ops import TreeOps
from draftwood.backends.cuda.triton_ops import TritonAttention, TritonOps
from draftwood.backends.cuda.triton_tree_ops import TritonTreeOps
from draftwood.backends.torch.backend import TorchBackend
from draftwood.backends.torch.ops import RowOps
from draftwood.cache.specs import KVSpec
from draftwood.methods.auto import search

_TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64", torch.int64: "i64", torch.int32: "i32"}
TRITON = TritonOps(None, SimpleNamespace(rope=None, store=None, attend=None))
_FLAGS = ("ROPE", "HAS_OFFSET", "HAS_SIZES", "SAMPLED", "NGRAMS")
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


def rounds(folder, device, dtype, ops):
    """The trees of a few rounds that use every kernel of `ops`, for a batch that needs padding."""
    os.environ["DRAFTWOOD_BACKEND"], search._MAX_DEPTH, trees = "static", 3, []  # the interpreter is slow
    target, prompts = tiny.write_model(folder / "target"), [[5, 6, 7, 8, 5, 6, 7, 9, 5, 6, 7], [3, 4, 3], [200]]
    tiny.COSTS.save(folder / "costs.json")
    for drafter, method, temperature, count in [
        (drafts.write_drafter(folder / "domino", "domino"), "dartree:budget=9,width=3,candidates=9,depth=4", 0, 3),
        (drafts.write_drafter(folder / "dspark", "dspark"), "cast:depth=2,top_k=3,breadth_threshold=0", 0, 1),
        (drafts.write_drafter(folder / "dflash", "dflash"), "auto", 0, 1),
        (tiny.write_model(folder / "similar", noise=0.015), "auto", 0.7, 2),
    ]:
        llm = LLM(target, drafter, method, device=device, dtype=dtype, costs=folder / "costs.json")
        internals.loaded(llm).target.backend.tree_ops, engine = ops, internals.engine(llm)
        params = SamplingParams(max_tokens=6, temperature=temperature, top_k=5, top_p=0.9, seed=0, ignore_eos=True)
        for prompt in prompts[:count]:
            engine.add(internals.loaded(llm).generation(prompt, params).request)
        for tree in (tree for _ in range(3) for tree in engine.step().checked().trees):
            trees.append(dict(zip(map(tuple, tree.paths()), (tree.scores + tree.path_logprobs)[1:], strict=True)))
    return trees


def compare_trees(device):
    assert all(tree_kernels_agree(TritonTreeOps(), torch.device(device), seed) for seed in range(3))
    results = []
    for ops in (TritonTreeOps(), TreeOps()):
        with tempfile.TemporaryDirectory() as folder:
            results.append(rounds(Path(folder), device, "float32", ops))
    assert sum(map(len, results[0])) > 100
    for ours, theirs in zip(*results, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
    print("matched the trees")


class CompilingTreeOps:
    """Launches each kernel, which only compiles it, and gives PyTorch's result."""

    def __getattr__(self, name):
        return lambda *arguments: [getattr(ops, name)(*arguments) for ops in (TritonTreeOps(), TreeOps())][1]


class CompileOnly:
    """Compiles a kernel for the exact arguments that it would be launched with."""

    def __init__(self, kernel, capability, done):
        self.kernel, self.capability, self.done = kernel, capability, done

    def __getitem__(self, grid):
        return self

    def __call__(self, *arguments, num_stages=3, num_warps=4, **constants):
        if (key := (self.kernel, self.capability, *(constants.get(name) for name in _FLAGS))) in self.done:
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
    """The networks' kernels at Qwen3-4B's sizes, and the others at a tiny model's."""
    names = [(kernels, name) for name in ("store", "attend", "merge", "norm", "swiglu")]
    names += [(tree_kernels, name) for name in vars(TritonTreeOps) if not name.startswith("_")]
    originals, done = {key: getattr(*key) for key in names}, set()
    for capability in (80, 90):
        for (module, name), kernel in originals.items():
            setattr(module, name, CompileOnly(kernel, capability, done))
        for rope in (True, False):
            kernel_error(
                TritonAttention, TorchBackend(torch.device("cpu"), torch.bfloat16), KVSpec(8, 128), 32, 20, rope=rope
            )
        rowwise(TRITON, "cpu", torch.bfloat16)
        with tempfile.TemporaryDirectory() as folder:
            rounds(Path(folder), "cpu", "bfloat16", CompilingTreeOps())
    assert {key[:2] for key in done} == set(itertools.product(originals.values(), (80, 90)))
    print("compiled", len(originals))


if __name__ == "__main__":
    {"build": build, "compare": compare, "trees": compare_trees}[sys.argv[1]](*sys.argv[2:])
