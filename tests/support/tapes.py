"""A stand-in for CUDA graphs on a CPU: PyTorch's operations are recorded on a tape and replayed."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from draftwood.backends.cuda.graphs import captured

_READS = {"numpy", "tolist", "item", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_FROM_HOST = {"tensor", "as_tensor", "from_numpy"}

# With a CUDA build and no GPU, the first thread to enter this mode installs a device guard that is freed when that
# thread ends. It must not be an engine's thread.
with FakeTensorMode():
    pass


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    def __init__(self, names=_READS):
        super().__init__()
        self.count, self._names = 0, names

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in self._names
        return function(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    """Like a graph, it replays the same kernels on the same memory, and none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if kernel is torch.ops.aten.index_copy_.default:  # a copy of the whole KV cache would be slow
            table, dim, index, _ = args
            self.undo.append(partial(table.index_copy_, dim, index.clone(), table.index_select(dim, index)))
        elif kernel._schema.is_mutable:
            self.undo.append(partial(args[0].copy_, args[0].clone()))
        result = kernel(*args, **kwargs or {})
        if not (kernel.is_view and all(_same_memory(each, args[0]) for each in _tensors(result))):  # a cast may copy
            self.calls.append((kernel, args, kwargs or {}, _tensors(result)))
        return result

    def replay(self):
        for kernel, args, kwargs, results in self.calls:
            for old, new in zip(results, _tensors(kernel(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _tensors(result):
    return [each for each in (result if isinstance(result, list | tuple) else [result]) if torch.is_tensor(each)]


def _same_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@contextmanager
def record():
    with Tape() as tape, HostReads(_READS | _FROM_HOST) as transfers:
        yield tape.replay
    assert transfers.count == 0
    for undo in reversed(tape.undo):  # a capture runs nothing
        undo()


def trace_without_data(region, inputs):
    """Fake tensors have no values, so a host read or a shape that depends on one raises. Returns how many graphs."""
    graphs = []
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, HostReads(_READS | _FROM_HOST) as transfers:
        captured(lambda: nullcontext(graphs.append(None)), lambda: region(*map(mode.from_tensor, inputs)))
    assert transfers.count == 0
    return len(graphs)
