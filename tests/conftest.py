import shutil
from pathlib import Path

import pytest
import tiny

from draftwood import LLM, DraftwoodError
from draftwood.models.hub import Checkpoint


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
    return LLM(target, method="plain", device="cpu")


@pytest.fixture
def make(target, costs):
    def make(drafter, method="chain:depth=8", model=target, **options):
        return LLM(model, drafter, method, **{"device": "cpu", "costs": costs} | options)

    return make


@pytest.fixture(params=["auto", "pytorch"], ids=["native", "pytorch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_BACKEND", request.param)
    return request.param


@pytest.fixture(scope="session")
def smollm():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        Checkpoint(name).weight_files()
    except DraftwoodError as error:
        pytest.skip(str(error))
    return name
