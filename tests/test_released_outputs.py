"""Tokens and log-probabilities that the first release (8f6e781) gave with the portable kernels.

Log-probabilities pass through NumPy's exp and log, whose last bits depend on the processor, so they get a tolerance
here. `benchmarks/against_release.py` compares them bit for bit on one machine.
"""

import json
import platform

import pytest
from paths import DATA

from draftwood import LLM, SamplingParams

RECORDS = json.loads((DATA / "released_outputs.json").read_text())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the portable kernels round differently elsewhere")
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: f"{record['model']} {record['options']}")
def test_the_output_is_the_releases(record, request, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_INSTRUCTIONS", "portable")
    model = DATA / "golden" / "target" if record["model"] == "golden" else request.getfixturevalue(record["model"])
    llm = LLM(model, "lookup", "chain", device="cpu", **record["options"])
    outputs = llm.generate(record["prompts"], [SamplingParams(**each) for each in record["params"]])
    assert [each.token_ids for each in outputs] == record["tokens"]
    for output, expected in zip(outputs, record["logprobs"], strict=True):
        assert [next(iter(each.values())) for each in output.logprobs] == pytest.approx(expected, abs=1e-5)
