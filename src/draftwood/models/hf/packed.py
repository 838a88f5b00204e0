"""A weight that looks like a float32 tensor to a model's code, but lives in the native back end's packed matrices.

PyTorch hands every use of it to `__torch_function__`. Products and row look-ups run on our kernels, so no module needs
replacing, and subclasses and adapters keep their own `forward`. Any other use gets an unpacked copy.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from draftwood.backends.base import Backend, Matrix, Ops, Value
from draftwood.weights.formats import StoredTensor, WeightFormat, block_format

_UNPACKED_TOGETHER = 2**22  # numbers


class PackedMatrix:
    """[outputs, inputs], with the program that multiplies by it."""

    def __init__(self, backend: Backend, weight: StoredTensor, quantized: WeightFormat | None) -> None:
        self.outputs, self.inputs = weight.shape
        self.format = block_format(backend.weight_format(weight.encoding, quantized), self.inputs)
        self.matrix = backend.matrix(weight, None, quantized)
        self._backend = backend
        self._product = backend.compile(partial(_product, self.matrix), [self.inputs])

    def multiply(self, x: Tensor) -> Tensor:
        """[..., inputs] to [..., outputs]. NumPy reshapes, since its calls cost a fraction of PyTorch's."""
        rows = x.numpy(force=True)
        shape = (*rows.shape[:-1], self.outputs)
        if not rows.size:
            return x.new_zeros(shape)
        [product] = self._product(np.ascontiguousarray(rows, np.float32).reshape(-1, rows.shape[-1]))
        return torch.from_numpy(product.reshape(shape))

    def rows(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self._backend.lookup(self.matrix, ids.numpy().ravel())).view(*ids.shape, self.inputs)

    def runs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The ids and values of all its rows, a few at a time."""
        for ids in torch.arange(self.outputs).split(max(1, _UNPACKED_TOGETHER // self.inputs)):
            yield ids, self.rows(ids)

    def unpacked(self, dtype: torch.dtype = torch.float32) -> Tensor:
        dense = torch.empty(self.outputs, self.inputs, dtype=dtype)
        for ids, rows in self.runs():
            dense[ids] = rows.to(dtype)
        return dense


def _product(matrix: Matrix, ops: Ops, x: Value) -> list[Value]:
    return ops.linear(x, [matrix])


class PackedStorage:
    """What a weight and its transpose share: one matrix, or one for each expert."""

    def __init__(self, matrices: Sequence[PackedMatrix]) -> None:
        self.matrices = matrices
        self.copy: Tensor | None = None  # [matrices, outputs, inputs], once the model has used it in another way
        self._copy_version = 0

    @property
    def is_stale(self) -> bool:
        """Whether the model has written to the copy, as RWKV does to rescale its layers."""
        return self.copy is not None and self.copy._version != self._copy_version

    def dense(self) -> Tensor:
        if self.copy is None:
            with torch.inference_mode(False):  # an inference tensor would not count the writes to it
                parts = [matrix.unpacked() for matrix in self.matrices]
                self.copy = torch.stack(parts) if len(parts) > 1 else parts[0][None]
            self._copy_version = self.copy._version
        return self.copy


class PackedWeight(Tensor):
    """[outputs, inputs], or [inputs, outputs] if `transposed`. If `stacked`, an axis of experts comes first."""

    packed: PackedStorage
    transposed: bool
    stacked: bool
    _is_param = True  # so that PyTorch takes it for a Parameter
    _is_hf_initialized = True  # so that transformers does not fill it with noise

    @staticmethod
    def __new__(cls: Any, packed: PackedStorage, transposed: bool, stacked: bool) -> "PackedWeight":
        first = packed.matrices[0]
        shape = [len(packed.matrices)] * stacked + [first.outputs, first.inputs][:: -1 if transposed else 1]
        weight: PackedWeight = Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=torch.device("cpu")
        )
        weight.packed, weight.transposed, weight.stacked = packed, transposed, stacked
        return weight

    def dense(self) -> Tensor:
        dense = self.packed.dense() if self.stacked else self.packed.dense()[0]
        return dense.mT if self.transposed else dense

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, {self.packed.matrices[0].format.name})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (handler := _HANDLERS.get(func)) and (result := handler(*args, **kwargs)) is not None:
            return result
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(PackedWeight, PackedWeight.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def packed_matrix(weight: object, transposed: bool = False) -> PackedMatrix | None:
    """The matrix behind `weight`, if it is a single one in that layout and still holds the weight's values."""
    if isinstance(weight, PackedWeight) and weight.transposed == transposed and not weight.stacked:
        return None if weight.packed.is_stale else weight.packed.matrices[0]
    return None


# Each handler has the signature of PyTorch's function, and returns None for a use that our kernels do not cover.


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor | None:
    if not (matrix := packed_matrix(weight, transposed)) or isinstance(input, PackedWeight):
        return None
    product = matrix.multiply(input)
    return product if bias is None else product.add_(bias)


def _matmul(input: Tensor, other: Tensor, **options: Any) -> Tensor | None:
    return None if options else _linear(input, other, transposed=True)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Tensor | None:
    return None if options else _linear(mat1, mat2, input, transposed=True)


def _bmm(input: Tensor, mat2: Tensor, **options: Any) -> Tensor | None:
    """Llama 4 gives every expert every row, and zeroes the rows that are not routed to it. Those are skipped."""
    if options or not (isinstance(mat2, PackedWeight) and mat2.transposed) or mat2.packed.is_stale:
        return None
    matrices = mat2.packed.matrices
    routed = input.any(-1)
    output = input.new_zeros(*input.shape[:2], matrices[0].outputs)
    for expert in routed.any(-1).nonzero().flatten().tolist():
        output[expert, routed[expert]] = matrices[expert].multiply(input[expert, routed[expert]])
    return output


def _embedding(input: Tensor, weight: Tensor, max_norm: float | None = None, **_for_gradients: Any) -> Tensor | None:
    return matrix.rows(input) if (matrix := packed_matrix(weight)) and max_norm is None else None


def _equal(input: Tensor, other: Tensor) -> bool | None:
    """transformers compares a head with the embedding before it ties them, if the checkpoint has both."""
    if not ((one := packed_matrix(input)) and (two := packed_matrix(other))):
        return None
    return input.shape == other.shape and all(torch.equal(rows, two.rows(ids)) for ids, rows in one.runs())


def _transpose(weight: PackedWeight) -> Tensor | None:
    return None if weight.stacked else PackedWeight(weight.packed, not weight.transposed, False)


def _convert(method: Callable[..., Any], weight: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """A conversion to float32 on the CPU changes nothing."""
    if not isinstance(weight, PackedWeight):
        return None
    probe = torch.empty(0, dtype=torch.float32, device="cpu")
    return weight if method(probe, *args, **kwargs) is probe else None


def _getters(*names: str) -> list[Any]:
    return [getattr(Tensor, name).__get__ for name in names]


_HANDLERS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: _addmm,
    torch.bmm: _bmm,
    torch.equal: _equal,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    **dict.fromkeys([Tensor.t, *_getters("T")], _transpose),
    **dict.fromkeys([Tensor.detach, *_getters("data")], lambda weight: weight),
    **{method: partial(_convert, method) for method in (Tensor.to, Tensor.type, Tensor.float, Tensor.contiguous)},
}
_METADATA = {
    *_getters("shape", "ndim", "dtype", "device", "layout", "is_meta", "is_cpu", "is_cuda"),
    *_getters("requires_grad", "grad", "grad_fn", "is_leaf"),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.element_size, Tensor.is_floating_point),
    *(Tensor.requires_grad_, Tensor.requires_grad.__set__),  # type: ignore[attr-defined]
}


def has_experts_interface(module: Any) -> bool:
    return all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "down_proj"))


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward pass of transformers' experts interface, on packed weights. Each used expert is read once.

    It maps [rows, hidden] to the same, given [rows, top_k] experts and weights.
    """
    choices = top_k_index.numpy().ravel()
    order = np.argsort(choices, kind="stable")
    order = order[choices[order] < len(module.down_proj)]  # a higher id stands for no expert
    used, counts = (each.tolist() for each in np.unique(choices[order], return_counts=True))
    places, experts = torch.from_numpy(order), torch.from_numpy(choices[order])

    def project(name: str, rows: Tensor) -> Tensor:
        matrices = getattr(module, name).packed.matrices
        output = torch.cat([matrices[each].multiply(run) for each, run in zip(used, rows.split(counts), strict=True)])
        return output.add_(getattr(module, f"{name}_bias")[experts]) if module.has_bias else output

    outputs = hidden_states.new_zeros(len(choices), hidden_states.shape[1])
    if used:
        rows = hidden_states[places // top_k_index.shape[1]]
        if module.has_gate:
            rows = module._apply_gate(project("gate_up_proj", rows))
        else:
            rows = module.act_fn(project("up_proj", rows))
        rows = project("down_proj", rows)
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, experts)
        outputs[places] = rows
    return (outputs.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1)
