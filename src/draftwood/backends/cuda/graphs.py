"""Running code in CUDA graphs. The target, the drafter, tree building and sampling share one `GraphCache`.

A *region* is a function that can be captured: it takes tensors and never reads one on the host. Its first call runs
eagerly, as a warm-up, and its second is captured. Shapes that occur only once therefore cost no capture.

A step that needs the host goes through `eagerly`. The region then becomes piecewise graphs, with that step between.
"""

import gc
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftwood.backends.cuda.memory import MAX_GRAPHS
from draftwood.backends.torch.backend import made_current
from draftwood.core.errors import brief, warn

Region = Callable[..., Sequence[Tensor]]
Step = Callable[[], None]
Recorder = Callable[[], AbstractContextManager[Step]]  # captures its block without running it, and yields the replay
Padded = tuple[Tensor, int]  # an input, and the rows to which it is padded with zeros


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Garbage collection could destroy another model's graphs, which is not allowed during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class CudaRecorder:
    def __init__(self) -> None:
        self._pool: Any = None
        self._first: Any = None
        self._stream: Any = None

    @contextmanager
    def __call__(self) -> Iterator[Step]:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which empties the allocator's cache each time and so takes far longer than a round.
        stream = self._stream = self._stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _gc_disabled():
            # Graphs run one at a time and copy their results to other buffers, so they can share one memory pool.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                yield graph.replay
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        if self._first is None:  # a pool lives only as long as one of its graphs does
            self._first, self._pool = graph, graph.pool()


_break_graph = ContextVar[Callable[[Step], None] | None]("break_graph", default=None)  # set during a capture


def eagerly(step: Step) -> None:
    """Runs a step that no graph can hold. It writes its results into tensors that exist already."""
    if break_graph := _break_graph.get():
        break_graph(step)
    else:
        step()


def captured(record: Recorder, work: Step) -> Step:
    """The replay of `work`."""
    steps: list[Step] = []
    with ExitStack() as graph:

        def break_graph(step: Step) -> None:
            graph.close()
            steps.extend([step, graph.enter_context(record())])

        steps.append(graph.enter_context(record()))
        before = _break_graph.set(break_graph)
        try:
            work()
        finally:
            _break_graph.reset(before)

    def replay() -> None:
        for step in steps:
            step()

    return replay


@dataclass
class _Entry:
    inputs: list[Tensor]
    outputs: list[Tensor]
    thread: int  # the one that warmed it up: cuBLAS handles are per thread, and a capture cannot create them
    replay: Step | None = None
    too_large: bool = False


class GraphCache:
    def __init__(self, device: torch.device) -> None:
        self.record: Recorder | None = CudaRecorder() if device.type == "cuda" else None
        self.device = device
        self.limit = MAX_GRAPHS
        self._entries: OrderedDict[tuple[Hashable, ...], _Entry] = OrderedDict()  # least recently used first
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._forgotten: set[Hashable] = set()

    @property
    def captured(self) -> int:
        return sum(entry.replay is not None for entry in self._entries.values())

    def forget(self, owner: Hashable) -> None:
        """Drop the graphs whose key starts with `owner`. A finalizer may call this at any moment."""
        self._forgotten.add(owner)

    @torch.inference_mode()
    def run(
        self, key: tuple[Hashable, ...], region: Region, inputs: Sequence[Padded], capture: bool = True
    ) -> list[Tensor]:
        """`key` and the inputs' padded shapes must decide what `region` does. The next run overwrites its results."""
        self._drop_forgotten()
        shapes = [((rows, *tensor.shape[1:]), tensor.dtype) for tensor, rows in inputs]
        key = (*key, *shapes)
        with made_current(self.device):
            entry = self._entries.pop(key, None)
            buffers = entry.inputs if entry else [self._buffer("in", i, *shape) for i, shape in enumerate(shapes)]
            for buffer, (tensor, rows) in zip(buffers, inputs, strict=True):
                buffer[: len(tensor)].copy_(tensor, non_blocking=True)
                if len(tensor) < rows:
                    buffer[len(tensor) :].zero_()
            if entry is None:
                results = list(region(*buffers))
                if not capture:
                    return results
                outputs = [self._buffer("out", i, each.shape, each.dtype).copy_(each) for i, each in enumerate(results)]
                entry = _Entry(buffers, outputs, threading.get_ident())
            else:
                self._capture_and_replay(entry, region)
        self._entries[key] = entry
        if len(self._entries) > self.limit:
            self._entries.popitem(last=False)
        return entry.outputs

    def _capture_and_replay(self, entry: _Entry, region: Region) -> None:
        def work() -> None:
            for output, result in zip(entry.outputs, region(*entry.inputs), strict=True):
                output.copy_(result)

        if self.record and not (entry.replay or entry.too_large) and entry.thread == threading.get_ident():
            try:
                entry.replay = captured(self.record, work)
            except torch.OutOfMemoryError:  # smaller ones may still fit
                entry.too_large = True
                torch.cuda.empty_cache()
                warn("A CUDA graph does not fit in memory, so passes of its size run eagerly, which is slower.")
            except Exception as error:  # the driver's, PyTorch's or Triton's
                self.record = None
                warn(f"Capturing a CUDA graph failed ({brief(error)}), so passes run eagerly, which is slower.")
        entry.thread = threading.get_ident()
        (entry.replay or work)()

    def _buffer(self, role: str, index: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Graphs share input and output buffers. When a larger one replaces it, older graphs keep the old one."""
        size = math.prod(shape) * dtype.itemsize
        held = self._buffers.get((role, index))
        if held is None or len(held) < size:
            room = max(size, 256 if held is None else 2 * len(held))
            held = self._buffers[role, index] = torch.empty(room, dtype=torch.uint8, device=self.device)
        return held[:size].view(dtype).view(tuple(shape))

    def _drop_forgotten(self) -> None:
        while self._forgotten:
            owner = self._forgotten.pop()
            for key in [key for key in self._entries if key[0] == owner]:
                del self._entries[key]
