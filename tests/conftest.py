import shutil
from pathlib import Path

import drafts
import interpreter
import pytest
import tiny
import torch

from draftwood import LLM, DraftwoodError
from draftwood.methods.taps.scorer import scorer_shapes
from draftwood.methods.taps.store import save_scorer
from draftwood.weights.checkpoint import Checkpoint


@pytest.fixture(scope="session", autouse=True)
def private_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRAFTWOOD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("DRAFTWOOD_BACKEND", raising=False)
        yield


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def similar(tmp_path_factory):
    """A drafter that is right about half of the time."""
    return tiny.write_model(tmp_path_factory.mktemp("similar"), noise=0.015)


@pytest.fixture(scope="session")
def networks(tmp_path_factory):
    return {layout: drafts.write_drafter(tmp_path_factory.mktemp("network"), layout) for layout in drafts.LAYOUTS}


@pytest.fixture(scope="session")
def every_drafter(networks, similar):
    return networks | {"similar": similar, "lookup": "lookup"}


@pytest.fixture(scope="session")
def scorers(tmp_path_factory, every_drafter):
    """Untrained ones."""
    folder, random = tmp_path_factory.mktemp("scorers"), torch.Generator().manual_seed(0)
    paths = {name: folder / f"{name}.safetensors" for name in every_drafter}
    for name, path in paths.items():
        shapes = scorer_shapes(drafts.H, drafts.H * (name != "lookup"))
        save_scorer(path, {key: 0.2 * torch.randn(shape, generator=random) for key, shape in shapes.items()}, {})
    return paths


@pytest.fixture
def target_copy(target, tmp_path):
    return Path(shutil.copytree(target, tmp_path / "model"))


@pytest.fixture(scope="session")
def costs(tmp_path_factory):
    path = tmp_path_factory.mktemp("costs") / "costs.json"
    tiny.COSTS.save(path)
    return path


@pytest.fixture(scope="session")
def plain(target):
    return LLM(target, method="plain", device="cpu", prefixes=0)


@pytest.fixture
def make(target, costs):
    def make(drafter, method="chain:depth=8", model=target, **options):
        return LLM(model, drafter, method, **{"device": "cpu", "costs": costs, "prefixes": 0} | options)

    return make


@pytest.fixture(params=["auto", "pytorch"], ids=["native", "pytorch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", request.param)
    return request.param


@pytest.fixture
def triton_device(monkeypatch):
    """Where the CUDA-graph back end now runs Triton's kernels: a GPU if there is one, else Triton's interpreter."""
    pytest.importorskip("triton", reason="Triton is for Linux only")
    monkeypatch.setenv("DRAFTWOOD_BACKEND", "graphs")
    if torch.cuda.is_available():
        return "cuda"
    interpreter.start(monkeypatch)
    return "cpu"


@pytest.fixture(scope="session")
def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        Checkpoint(name).weight_files()
    except DraftwoodError as error:
        pytest.skip(str(error))
    return name
