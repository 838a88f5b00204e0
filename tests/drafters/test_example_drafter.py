"""The drafter in examples/, on the model that it was trained for."""

import json

import internals
import pytest
from paths import ROOT

from draftwood import DraftwoodError, SamplingParams
from draftwood.engine.driver import Driver
from draftwood.loading.source import ModelSource
from draftwood.methods import parse_method
from draftwood.processing.input import InputProcessor
from draftwood.processing.run import run_all
from draftwood.train.checkpoint import RunFolder

FOLDER = ROOT / "examples" / "drafters" / "smollm2-360m-domino"
METHODS = ["cast:total_token=5", "caddtree:max_budget=4", "taps:budget=4", "dominotree:budget=4", "dartree:budget=4"]


def test_it_is_small_and_its_record_still_opens():
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 40e6
    assert RunFolder(FOLDER).finished()["identity"]["kind"] == "domino"


def test_all_five_methods_draft_well_with_it(costs):
    try:
        source = ModelSource(json.loads((FOLDER / "training.json").read_text())["identity"]["model"])
        source.files.weight_files()
    except DraftwoodError as error:
        pytest.skip(str(error))
    loaded = internals.load(source, FOLDER, costs=costs)
    question = "A baker has 12 trays of 8 rolls and sells 30 rolls. How many rolls are left?"
    prompt, params = source.prompt([{"role": "user", "content": question}], False, {}), SamplingParams(max_tokens=32)
    plain, *others = (
        run_all(Driver(loaded.engine(parse_method(method))), [InputProcessor(loaded).generation(prompt, params)])[0]
        for method in ["plain", *METHODS]
    )
    assert others == [plain] * len(METHODS)
    assert min(each.stats.tokens_per_round for each in others) > 1.2
