"""Hyper-connections: the residual is several streams, which each sublayer reads and writes through gates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from draftwood.backends.base import Ops, Value, Vector
from draftwood.models.loader import Loader, TensorShapes, under

MIXER, AROUND_MIXER, AROUND_MLP = "hyper_connection_mixer", "attn_hyper_connection", "mlp_hyper_connection"
_DOWN, _UP, _INJECT = "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"


@dataclass(frozen=True)
class StreamsConfig:
    count: int
    rank: int  # of the product that gives the reading gates

    def shapes(self, module: str, hidden: int) -> TensorShapes:
        """Without the norm. The `MIXER` at the end only reads."""
        wide = self.count * hidden
        shapes = {f"{_DOWN}.weight": (self.rank, wide), f"{_UP}.weight": (wide, self.rank)}
        return under(module, shapes if module.endswith(MIXER) else shapes | {f"{_INJECT}.weight": (self.count, wide)})

    @staticmethod
    def fused(module: str) -> dict[str, list[str]]:
        return {f"{module}.down_inject": [f"{module}.{name}.weight" for name in (_DOWN, _INJECT)]}


class StreamMean:
    def __init__(self, load: Loader, count: int, hidden: int) -> None:
        self._widths, self._share = [hidden] * count, load.constant(1 / count)

    def __call__(self, ops: Ops, streams: Value) -> Value:
        return ops.scale(reduce(partial(ops.elementwise, "add"), ops.split(streams, self._widths)), self._share)


class HyperConnection:
    def __init__(self, config: StreamsConfig, load: Loader, module: str, norm: Vector, hidden: int, eps: float) -> None:
        self._norm, self._hidden, self._eps, self._count = norm, hidden, eps, config.count
        self._down = load.linear(f"{module}.{_DOWN}", *[f"{module}.{_INJECT}"] * (not module.endswith(MIXER)))
        self._up = load.linear(f"{module}.{_UP}")
        self._share, self._two = load.constant(1 / config.count), load.constant(2)
        self._mean = StreamMean(load, config.count, hidden)

    def read(self, ops: Ops, streams: Value) -> list[Value]:
        """A sublayer's input, and unless this is the `MIXER`, the logits of the gates for its output."""
        normed = ops.norm(streams, self._norm, self._eps, self._hidden)
        narrow, *injection = (ops.scale(each, self._share) for each in self._down(ops, normed))
        [gates] = self._up(ops, ops.elementwise("silu", narrow))
        return [self._mean(ops, ops.elementwise("sigmoid_gate", gates, normed)), *injection]

    def around(self, ops: Ops, streams: Value, sublayer: Callable[[Ops, Value], Value]) -> Value:
        x, injection = self.read(ops, streams)
        doubled = ops.scale(sublayer(ops, x), self._two)
        written = [ops.gate_rows(doubled, gate) for gate in ops.split(injection, [1] * self._count)]
        return ops.elementwise("add", streams, ops.concat(written))
