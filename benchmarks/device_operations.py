"""Counts what one round asks of a GPU outside the networks' passes. It needs no GPU.

    python benchmarks/device_operations.py [DRAFTER METHOD]

The CUDA-graph back end runs a tiny model on the CPU, with its Triton kernels in Triton's interpreter, and with a block
of 16 as Qwen3-4B's drafters have. A kernel launch is one operation, and so is each PyTorch call that computes or
copies. Views and allocations are not counted. Domino's correction counts as outside the networks.
"""

import os

os.environ |= {"TRITON_INTERPRET": "1", "DRAFTWOOD_BACKEND": "graphs"}

import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from random_models import SHAPES, tiny, write_models
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import GridExecutor

from draftwood import SamplingParams
from draftwood.backends.cuda.runner import GraphRunner
from draftwood.backends.cuda.tree_ops import TreeOps
from draftwood.loading.loaded import LoadedModel
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method
from draftwood.models.decoder import Decoder
from draftwood.models.draft.block import BlockNetwork
from draftwood.models.draft.eagle3 import Eagle3Network
from draftwood.processing.input import InputProcessor

_FREE = ("empty", "new_empty", "empty_like", "_unsafe_view", "lift_fresh", "detach_")


class Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()
        self._hidden = 0  # how many `opaque` calls are running

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        result = operation(*args, **kwargs or {})
        # A cast or a reshape may or may not copy.
        aliases = operation.is_view and all(
            each.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
            for each in (result if isinstance(result, list | tuple) else [result])
        )
        if not (self._hidden or aliases or name in _FREE):
            self.counts[name] += 1
        return result

    def opaque(self, function: Callable, name: Callable[..., str] | None = None) -> Callable:
        """The function's own operations are not counted. With a `name`, it counts as one."""

        def wrapped(*arguments, **options):
            if name and not self._hidden:
                self.counts[name(*arguments)] += 1
            self._hidden += 1
            try:
                return function(*arguments, **options)
            finally:
                self._hidden -= 1

        return wrapped


def main(drafter: str = "domino", method: str = "dartree") -> None:
    operations = Operations()
    GridExecutor.__call__ = operations.opaque(GridExecutor.__call__, lambda own, *_: f"Triton {own.fn.__name__}")
    networks = [(Decoder, "network"), (BlockNetwork, "draft"), (BlockNetwork, "store_context")]
    for owner, name in (*networks, (Eagle3Network, "draft"), (Eagle3Network, "fuse")):
        setattr(owner, name, operations.opaque(getattr(owner, name)))
    # The interpreter's products round differently for each shape, so it would fail the check for batch invariance.
    GraphRunner.check_pass = lambda *_: None
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DRAFTWOOD_CACHE"] = folder
        paths = write_models(Path(folder), tiny(SHAPES["Qwen3-4B"]), torch.device("cpu"), block_size=16)
        loaded = LoadedModel(ModelSource(paths["target"]), [], LoadOptions(paths[drafter], "cpu", dtype="float16"))
        engine = loaded.engine(parse_method(method))
        graphs = loaded.target.backend.graphs
        if graphs.pass_ops.name != "Triton":
            sys.exit("error: The Triton kernels cannot run, so the count would be of PyTorch's operations.")
        params = SamplingParams(max_tokens=99, temperature=0, ignore_eos=True)
        engine.add(InputProcessor(loaded).generation([1, 2, 3], params).request)
        kernels, graphs.tree_ops = graphs.tree_ops, TreeOps()  # to warm up, since the interpreter is slow
        for _ in range(3):
            engine.step().checked()
        graphs.tree_ops = kernels
        operations.counts.clear()
        with operations:
            engine.step().checked()
    print(loaded.target.backend.describe())
    print(", ".join(f"{name} {count}" for name, count in operations.counts.most_common()))
    print(f"{operations.counts.total()} operations in a round of {method} with {drafter}")


if __name__ == "__main__":
    main(*sys.argv[1:])
