"""Compiles the Triton kernels of a pass at real models' shapes for several GPUs, and reads the result. It needs no GPU.

    python benchmarks/compiled_kernels.py [--cards 80 90] [--layers experts] [--formats Q4_K_M] [--rows 1] [--each]

Each kind of layer of the real networks is traced on empty weights, and each launch is compiled in place of being run.
`make test` runs a small part of this.
"""

import argparse
import linecache
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise, product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
from random_models import SHAPES, tiny, write_models
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from draftwood import LLM, SamplingParams
from draftwood.backends.base import SparseSpec
from draftwood.backends.cuda.layout import AttentionMetadata, BatchTensors, CudaCache, PaddedSizes
from draftwood.backends.cuda.ops import Card, computed
from draftwood.backends.cuda.tree_ops import TreeOps
from draftwood.backends.cuda.triton.ops import TritonOps
from draftwood.backends.cuda.triton.tree_ops import TritonTreeOps
from draftwood.backends.torch.backend import LINEAR_METHODS
from draftwood.backends.torch.codes import PACKINGS
from draftwood.backends.torch.linear import DenseLinear
from draftwood.cache.specs import KVSpec
from draftwood.core.batch import SequenceSlice
from draftwood.models import ngram_table
from draftwood.models.layers import LayerConfig
from draftwood.models.loader import Loader
from draftwood.models.registry import family_config
from draftwood.weights.formats import WeightFormat

_QWEN3_8B = SHAPES["Qwen3-4B"] | {"hidden_size": 4096, "intermediate_size": 12288}
_HYBRID = family_config(SHAPES["Qwen3.5-27B"], "")
_NEMOTRON = family_config(SHAPES["Nemotron-3-Nano-30B-A3B"], "")
_QWEN4 = {"model_type": "qwen4_moe_text", "partial_rotary_factor": 0.25, "ple_layer_ids": [1], "eos_token_id": 0}
_QWEN4 = family_config(_QWEN4 | {"num_experts": 256, "num_experts_per_tok": 8}, "")
LAYERS = {
    "dense": family_config(_QWEN3_8B, "").layers[0],
    "delta rule": _HYBRID.layers[0],
    "gated attention": _HYBRID.layers[3],
    "experts": family_config(SHAPES["Qwen3-30B-A3B"], "").layers[0],
    "sinks": family_config(SHAPES["gpt-oss-20b"], "").layers[0],
    "latent attention": family_config(SHAPES["GLM-4.7-Flash"], "").layers[1],
    "n-gram table": _QWEN4.layers[0],
    "sparse attention": replace(_QWEN4.layers[3], sparse=SparseSpec(1, 4, 64)),  # past its dense range
    "Mamba-2": _NEMOTRON.layers[0],
    "ungated experts": _NEMOTRON.layers[1],
}
_VOCABULARY = 151936
# The most shared memory that a program may have, in KiB.
SHARED_MEMORY = {75: 64, 80: 163, 89: 99, 90: 227, 120: 99}
_TENSOR_CORES = re.compile(r"\b(?:wgmma|mma\.sync)\b")
_CPU = torch.device("cpu")


class Compiled(NamedTuple):
    name: str
    registers: int
    spilled: int  # bytes of stack
    shared: int  # KiB
    tensor_cores: str  # the instruction, if any
    weight_loads: list[int]  # the bytes that a thread loads at a time from a matrix's weights or codes, if it reads any
    widest_loads: list[int]  # what those could be: 16, or a thread's whole share of a plane that has few bits


class _Driver:
    """Stands for the GPU's driver, as far as compiling needs one."""

    def __init__(self, capability: int) -> None:
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability  # Triton keeps a target for each device
        self.get_current_stream = lambda device: 0


@contextmanager
def compiling(capability: int) -> Iterator[list]:
    """Launches only compile. The list gets each one's kernel."""
    kernels, run = [], JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernels.append(run(function, *arguments, grid=grid, warmup=True, **options))

    triton.runtime.driver.set_active(_Driver(capability))
    with patch.object(JITFunction, "run", compile_only):
        yield kernels


def inspected(kernel) -> Compiled:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    instructions = "+".join(sorted(set(_TENSOR_CORES.findall(kernel.asm["ptx"]))))
    shared = -(-kernel.metadata.shared // 1024)
    loads = _weight_loads(kernel), _widest_loads(kernel)
    return Compiled(kernel.name.lstrip("_"), registers, stack, shared, instructions, *loads)


def _widest_loads(kernel) -> list[int]:
    loads = r"%(?:words|weights|index)\w* = tt\.load .*tensor<(\d+)x(\d+)x!tt\.ptr<\D+(\d+)>"
    sizes = (math.prod(map(int, each)) // 8 for each in re.findall(loads, kernel.asm["ttir"]))
    return sorted({min(16, size // (32 * kernel.metadata.num_warps)) for size in sizes})


def _weight_loads(kernel) -> list[int]:
    """From the PTX, whose line numbers say which statement each load belongs to."""
    ptx = kernel.asm["ptx"]
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]+)"', ptx))
    widths, statement, inline = set(), "", False
    for line in ptx.splitlines():
        if "inline asm" in line:  # its own lines are numbered on from the statement's
            inline = "begin" in line
        elif place := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            statement = statement if inline else linecache.getline(files[place[1]], int(place[2]))
        elif re.search(r"(words|weights|index) = tl\.load\((w\.data|plane|w\.indices)", statement):
            if copy := re.search(r"cp\.async\.c[ag]\.shared\.global.*?\], (0x\w+|\d+)", line):
                widths.add(int(copy[1], 0))
            elif load := re.search(r"ld\.global\S*?(?:\.v(\d))?\.b(\d+)", line):
                widths.add(int(load[1] or 1) * int(load[2]) // 8)
    return sorted(widths)


class _EmptyLoader(Loader):
    def __init__(self, layer: LayerConfig, format_of: Callable[[str], str], dtype: torch.dtype) -> None:
        self._format_of = format_of
        self._dtype = dtype
        self._shapes = layer.shapes("layer") | {"lm_head.weight": (_VOCABULARY, layer.hidden_size)}

    def matrices(self, *modules: str) -> list:
        matrices = []
        for name, run in groupby(modules, self._format_of):
            outputs, inputs = zip(*(self._shapes[f"{module}.weight"] for module in run), strict=True)
            name = "Q5_0" if name.endswith("_K") and inputs[0] % 256 else name  # as llama.cpp quantizes such rows
            whole = LINEAR_METHODS[name].empty(sum(outputs), inputs[0], WeightFormat(name, 0), _CPU, self._dtype)
            if f"{modules[0]}.bias" in self._shapes:
                whole = replace(whole, bias=torch.empty(sum(outputs), dtype=self._dtype))
            matrices += [whole.part(*ends) for ends in pairwise(accumulate(outputs, initial=0))]
        return matrices

    def split(self, tensor: str, parts: int) -> list:
        modules = [f"{tensor}.{part}" for part in range(parts)]
        outputs, inputs = self._shapes[tensor]
        self._shapes |= {f"{module}.weight": (outputs // parts, inputs) for module in modules}
        return self.matrices(*modules)

    def constant_matrix(self, numbers: np.ndarray) -> DenseLinear:
        return DenseLinear.of(torch.empty(numbers.shape, dtype=self._dtype))

    def vector(self, module: str) -> torch.Tensor:
        return torch.empty(self._shapes[f"{module}.weight"], dtype=self._dtype)

    def numbers(self, tensor: str) -> np.ndarray:
        return np.zeros(self._shapes[tensor])

    def constant(self, numbers: np.ndarray) -> torch.Tensor:
        return torch.empty(np.size(numbers))


def compile_pass(capability: int, config: LayerConfig, format: str, rows: int) -> tuple[int, list]:
    """The launches of a layer, and the kernels of the whole pass. Over 1,024 rows are a prefill, and fewer a tree."""
    dtype = torch.float16 if format == "float16" else torch.bfloat16

    def format_of(module: str) -> str:
        if format != "Q4_K_M":
            return format
        if module.endswith(("mlp.gate", "inject_weight", "shared_expert_gate")):
            return "bfloat16"
        return "Q6_K" if module.endswith(("v_proj", "in_proj_qkv", "down_proj", "lm_head")) else "Q4_K"

    load = _EmptyLoader(config, format_of, dtype)
    with patch.object(ngram_table, "_Lookup", lambda table, *_: lambda x: np.zeros((len(x), table.width))):
        layer = config.build(load, "layer", 0)
    streams = config.residual_size // config.hidden_size
    head, final_norm = load.linear("lm_head"), torch.empty(config.hidden_size, dtype=dtype)
    seq = SequenceSlice(range(256), 512, [0] * rows, rows, [-1, *[0] * (rows - 1)] if rows <= 1024 else ())
    sizes = PaddedSizes.of([seq], TritonOps.min_pages)
    arrays = sizes.arrays([seq]) | {"state_plans": np.zeros((1, 128), np.int64)}
    batch = BatchTensors.of({name: torch.from_numpy(each) for name, each in arrays.items()})
    cache = CudaCache([config.cache_spec, *config.extra_cache_specs, KVSpec(1, 16)], 256, _CPU, dtype)
    card = Card(capability)
    # As at load: several threads compile, and what fails there is tried again by the launch itself.
    for threads in (TritonOps.compiling(), nullcontext()):
        ops = TritonOps(AttentionMetadata.of(batch, sizes.longest, cache.spare_slot), cache, card, sizes.trees_only)
        with compiling(capability) as kernels, threads:
            x = layer(ops, head.embed(ops).repeat(1, streams))
            before = len(kernels)
            x = layer(ops, x)
            launches = len(kernels) - before
            [logits] = head(ops, ops.norm(ops.split(x, [config.hidden_size] * streams)[0], final_norm, layer.eps))
            ops.ranked(card, computed(logits), 1)
    return launches, kernels


class _BothTreeOps:
    """Launches a kernel the first time, which only compiles it, and always gives PyTorch's result."""

    def __init__(self, kernels, reference) -> None:
        self._kernels, self._reference = kernels, reference
        self._launched: set[str] = set()

    @cached_property
    def row_ops(self) -> "_BothTreeOps":
        return _BothTreeOps(self._kernels.row_ops, self._reference.row_ops)

    def __getattr__(self, name: str) -> Callable:
        if name not in self._launched:
            self._launched.add(name)
            return lambda *arguments: [getattr(each, name)(*arguments) for each in (self._kernels, self._reference)][1]
        return getattr(self._reference, name)


def compile_rounds(capability: int, paths: dict[str, Path]) -> list:
    """The kernels that grow and accept trees. They follow a drafter's sizes, so these are a tiny one's."""
    with compiling(capability) as kernels:
        for method, temperature in (("dartree", 0), ("auto", 0.7)):
            llm = LLM(paths["target"], paths["domino"], method, "cpu", "bfloat16", costs="h200")
            llm._loaded.target.backend.graphs.tree_ops = _BothTreeOps(TritonTreeOps(), TreeOps())
            params = SamplingParams(max_tokens=8, temperature=temperature, top_k=5, prediction="? ?", ignore_eos=True)
            llm.generate([0, 1, 2, 3, 0, 1, 2, 3, 0], params)
    return kernels


def faults(capability: int, each: Compiled) -> list[str]:
    checks = {
        "spills registers": each.spilled,
        "needs too much shared memory": each.shared > SHARED_MEMORY[capability],
        "loads weights in narrow pieces": "matmul" in each.name
        and (not each.weight_loads or each.weight_loads != each.widest_loads),
        "uses no tensor cores": capability >= 80 and re.search("matmul|attend", each.name) and not each.tensor_cores,
    }
    return [f"sm_{capability}: {each.name} {what}" for what, failed in checks.items() if failed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", nargs="+", type=int, default=list(SHARED_MEMORY))
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--formats", nargs="+", help="by default Q4_K_M, and every other for some layers")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 32, 64, 2048])
    parser.add_argument("--each", action="store_true", help="also print every variant, and each layer's launches")
    options = parser.parse_args()
    passes = list(product(options.layers, options.formats or ["Q4_K_M"], options.rows))
    passes += [] if options.formats else product(("dense", "experts"), ["bfloat16"], options.rows)
    others = [name for name in ("float16", *PACKINGS) if name not in ("Q4_K", "Q6_K")]
    passes += [] if options.formats else [("dense", format, 16) for format in others]
    problems, launches = [], Counter[str]()
    folder = tempfile.TemporaryDirectory()
    os.environ |= {"DRAFTWOOD_BACKEND": "graphs", "DRAFTWOOD_CACHE": folder.name}
    paths = write_models(Path(folder.name), tiny(SHAPES["Qwen3-4B"]), _CPU)
    print("| Card | Kernel variants | Most registers | Spilled bytes | Most shared memory | Tensor cores |")
    for capability in options.cards:
        variants: dict[str, Compiled] = {}
        found = {"rounds": compile_rounds(capability, paths)}
        for layer, format, rows in passes:
            count, found[f"{layer}, {format}, {rows} rows"] = compile_pass(capability, LAYERS[layer], format, rows)
            kind = f"{layer}, for {'a tree' if rows <= 1024 else 'a prefill'}"
            launches[kind] = max(launches[kind], count)
        for where, kernels in found.items():
            for kernel in kernels:
                if kernel.hash not in variants:
                    each = variants[kernel.hash] = inspected(kernel)
                    problems += [f"{fault} ({where})" for fault in faults(capability, each)]
                    if options.each:
                        print(where, *each, flush=True)
        _, registers, spilled, shared, instructions, *_ = zip(*variants.values(), strict=True)
        used = ", ".join(sorted(set(instructions) - {""})) or "None"
        print(
            f"| sm_{capability} | {len(variants)} | {max(registers)} | {max(spilled)} | {max(shared)} KiB | {used} |",
            flush=True,
        )
    counts = [f"Launches in a layer, {kind}: {count}" for kind, count in launches.items() if options.each]
    for line in counts + problems:
        print(line)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
