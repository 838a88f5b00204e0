"""Weights that stay quantized on a GPU. With no GPU, the kernels run in Triton's interpreter."""

import gguf
import interpreter
import numpy as np
import pytest
import torch
from gguf_files import random_blocks

from draftwood.backends.cuda.backend import CudaGraphBackend
from draftwood.backends.native import NativeBackend
from draftwood.backends.torch.codes import PACKINGS
from draftwood.backends.torch.linear import joined
from draftwood.weights.formats import BLOCK_FORMATS, INT4, INT5, INT8, StoredTensor

pytestmark = interpreter.no_fallback


@pytest.fixture
def backend(triton_device):
    return CudaGraphBackend(torch.device(triton_device), torch.float16)


def kernels():
    return pytest.importorskip("draftwood.backends.cuda.triton.matmul")


def dequantized(stored):
    return torch.from_numpy(gguf.dequantize(stored.rows(), gguf.GGMLQuantizationType[stored.encoding]))


def test_every_type_that_the_gguf_package_dequantizes_stays_packed():
    known = {kind.name for kind in gguf.quants._type_traits} - {"BF16"}
    assert known == BLOCK_FORMATS.keys() == PACKINGS.keys() - {"int8"}


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_type_matches_the_gguf_package(triton_device, monkeypatch, kind, dtype):
    """The small blocks' rows do not fill their last 256, and the matrix is loaded in three chunks."""
    backend = CudaGraphBackend(torch.device(triton_device), dtype)
    inputs = 512 if gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] == 256 else 320
    monkeypatch.setattr("draftwood.backends.torch.linear.CHUNK_WEIGHTS", 30 * inputs)
    stored = random_blocks(kind, (70, inputs))
    expected, matrix = dequantized(stored).to(backend.device), backend.matrix(stored)
    assert torch.equal(matrix.dequantized(slice(None)), expected)
    ids = torch.tensor([69, 0, 31, 31, 5], device=backend.device)
    assert torch.equal(kernels().lookup(backend.graphs.card, matrix, ids), expected[ids].to(dtype))
    # A product with rows of the identity matrix reads the weights back, through the matmul's own unpacking.
    columns = torch.arange(3, inputs, inputs // 15, device=backend.device)
    ones = torch.eye(inputs, dtype=dtype, device=backend.device)[columns]
    product = kernels().matmul(backend.graphs.card, ones, [matrix]).sum(0)
    # It rounds a block's scales to 16 bits too.
    error = (product.float() - expected.T[columns]).abs()
    assert (error <= torch.finfo(backend.dtype).eps * expected.abs().amax(1)).all()


@pytest.mark.parametrize("capability", [80, 75], ids=["tensor cores", "without"])
def test_one_launch_multiplies_by_matrices_of_several_types(backend, capability):
    card = backend.graphs.card._replace(capability=capability)
    random = np.random.default_rng(0)
    dense = StoredTensor.of(random.normal(0, 0.1, (20, 512)).astype(np.float16))
    stored = [random_blocks("Q4_K", (70, 512)), random_blocks("Q4_K", (24, 512), 1), random_blocks("Q6_K", (24, 512))]
    biases = [StoredTensor.of(random.normal(size=each.shape[0]).astype(np.float16)) for each in stored]
    matrices = backend.matrices([*zip(stored, biases, [None] * 3, strict=True), (dense, None, None)])
    assert [each.outputs for each in joined(matrices)] == [94, 24, 20]
    x = torch.randn(3, 512, generator=torch.Generator().manual_seed(0)).half()
    weights = torch.cat([*map(dequantized, stored), torch.from_numpy(dense.numpy())])
    bias = torch.cat([*(torch.from_numpy(each.numpy()) for each in biases), torch.zeros(20)])
    expected = x.float() @ weights.T + bias
    found = kernels().matmul(card, x.to(backend.device), joined(matrices))
    assert len(found) == 2  # split-K
    torch.testing.assert_close(found.sum(0).cpu(), expected, atol=0.01, rtol=0)
    fallback = torch.cat([each.apply(x.to(backend.device)) for each in matrices], 1)
    torch.testing.assert_close(fallback.float().cpu(), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(("format", "inputs"), [(INT8, 90), (INT4, 512), (INT4, 90), (INT5, 256), (INT5, 96)], ids=str)
def test_quantize_rounds_as_the_cpu_does(backend, format, inputs):
    """Sums in another order tip a near-tie between two grids now and then."""
    numbers = np.random.default_rng(0).standard_t(5, (40, inputs)).astype(np.float32) * 0.02
    numbers[3] = 0
    stored, native, ids = StoredTensor.of(numbers), NativeBackend(), np.arange(40)
    theirs = native.lookup(native.matrix(stored, None, format), ids)
    matrix = backend.matrix(stored, None, format)
    ours = matrix.dequantized(slice(None))
    assert np.isclose(ours.cpu().numpy(), theirs, atol=1e-7).mean() >= (1 if format == INT8 else 0.95)
    assert np.linalg.norm(ours.cpu().numpy() - numbers) < 1.01 * np.linalg.norm(theirs - numbers)
    assert torch.equal(kernels().lookup(backend.graphs.card, matrix, torch.tensor(ids).to(ours.device)), ours.half())


@pytest.mark.parametrize("format", [INT8, INT4], ids=str)
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_rounding_hides_no_weight_that_is_not_finite(backend, format, damage):
    numbers = np.ones((2, 256), np.float32)
    numbers[1, 40] = damage
    rows = backend.matrix(StoredTensor.of(numbers), None, format).dequantized(slice(None))
    assert rows.isfinite().all(1).tolist() == [True, False]


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
def test_it_takes_little_more_memory_than_the_file(backend, kind):
    stored = random_blocks(kind, (8, 2560))
    matrix = backend.matrix(stored)
    held = matrix.nbytes
    assert held == backend.weight_format(kind).bytes_per_weight * 8 * 2560
    assert (
        held
        <= (1.03 if kind[:2] in ("Q4", "Q5", "Q6", "Q8") else 1.34 if kind == "TQ1_0" else 1.25) * stored.data.nbytes
    )
