import re
import sys
from pathlib import Path

import internals
import pytest
import torch


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_check_runs_on_tiny_models(device, monkeypatch, capsys):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--tiny", "--device", device])
    internals.profile_briefly(monkeypatch)
    for name in ("DRAFTWOOD_BACKEND", "DRAFTWOOD_CACHE"):  # it sets both
        monkeypatch.setenv(name, "")
    from gpu_check import main

    assert main() == 0
    printed = capsys.readouterr().out
    assert printed.count("graphs give the eager tokens") == 8
    assert "transformers ms" in printed
    assert "overhead" in printed
    forced = printed[printed.index("FORCED acceptance") :]
    assert re.search(r"domino\W+chain\W+7\.11\W+5\.00", forced)  # all of the tiny drafter's block
    assert len(re.findall(r"\d\.\d\dx", forced)) == 10
