import json
import re
import sys

import internals
import pytest
import torch
from paths import ROOT


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture
def check(device, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    internals.profile_briefly(monkeypatch)
    for name in ("DRAFTWOOD_BACKEND", "DRAFTWOOD_CACHE"):  # it sets both
        monkeypatch.setenv(name, "")
    from gpu_check import main

    def check(*options):
        path = tmp_path / "report.json"
        monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--tiny", "--device", device, f"--out={path}", *options])
        assert main() == 0
        return json.loads(path.read_text())

    return check


@pytest.mark.parametrize(("shape", "figure"), [("Qwen3.5-27B", "16 rows over 1"), ("Qwen3-30B-A3B", "8 rows over")])
def test_the_check_takes_a_hybrid_and_a_mixture_of_experts(check, shape, figure):
    report = check(f"--shape={shape}")
    assert any(figure in each["figure"] and each["measured"] for each in report["targets"])
    assert any("draft tokens were accepted" in each for each in report["checks"])


def test_the_check_runs_on_tiny_models(check, device, capsys):
    report = check()
    printed = capsys.readouterr().out
    assert printed.count("graphs give eager plain decoding's tokens") == 11
    assert "transformers ms" in printed
    assert "overhead" in printed
    assert "Targets" in printed
    unmeasured = [each["figure"] for each in report["targets"] if each["measured"] is None]
    assert len(report["targets"]) == 11
    assert unmeasured == ["Q4_K_M: memory for the weights over the file"] * (device == "cpu")
    assert len(report["checks"]) > 11 and all(report["checks"].values())
    forced = printed[printed.index("FORCED acceptance") : printed.index("Targets")]
    assert re.search(r"domino\W+chain\W+7\.11\W+5\.00", forced)  # all of the tiny drafter's block
    assert len(re.findall(r"\d\.\d\dx", forced)) == 10
