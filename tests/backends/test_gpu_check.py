import json
import re
import sys

import internals
import pytest
import torch
from paths import ROOT


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_check_runs_on_tiny_models(device, monkeypatch, capsys, tmp_path):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--tiny", "--device", device, f"--out={tmp_path}/report.json"])
    internals.profile_briefly(monkeypatch)
    for name in ("DRAFTWOOD_BACKEND", "DRAFTWOOD_CACHE"):  # it sets both
        monkeypatch.setenv(name, "")
    from gpu_check import main

    assert main() == 0
    printed = capsys.readouterr().out
    assert printed.count("graphs give eager plain decoding's tokens") == 11
    assert "transformers ms" in printed
    assert "overhead" in printed
    assert "Targets" in printed
    report = json.loads((tmp_path / "report.json").read_text())
    unmeasured = [each["figure"] for each in report["targets"] if each["measured"] is None]
    assert len(report["targets"]) == 11
    assert unmeasured == ["Q4_K_M: memory for the weights over the file"] * (device == "cpu")
    assert len(report["checks"]) > 11 and all(report["checks"].values())
    forced = printed[printed.index("FORCED acceptance") : printed.index("Targets")]
    assert re.search(r"domino\W+chain\W+7\.11\W+5\.00", forced)  # all of the tiny drafter's block
    assert len(re.findall(r"\d\.\d\dx", forced)) == 10
