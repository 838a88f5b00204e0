"""A stand-in for CUDA graphs on a CPU: PyTorch's operations are recorded on a tape and replayed."""

import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
        if kernel._schema.is_mutable:
            self.undo.append((args[0], args[0].clone()))
        result = kernel(*args, **kwargs or {})
        self.calls.append((kernel, args, kwargs or {}, result))
        return result

    def replay(self):
        for kernel, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(work):
    with Tape() as tape, HostReads(_READS | _FROM_HOST) as transfers:
        work()
    assert transfers.count == 0
    for tensor, before in reversed(tape.undo):  # a capture runs nothing
        tensor.copy_(before)
    return tape.replay


def trace_without_data(region, inputs):
    """Fake tensors have no values, so a host read or a shape that depends on one raises."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, HostReads(_READS | _FROM_HOST) as transfers:
        region(*(mode.from_tensor(each) for each in inputs))
    assert transfers.count == 0
