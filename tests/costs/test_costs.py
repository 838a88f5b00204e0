import json
import time
from dataclasses import replace
from types import SimpleNamespace

import internals
import numpy as np
import pytest
import tiny

from draftwood import LLM, DraftwoodError, DraftwoodWarning
from draftwood.costs.live import LiveCosts
from draftwood.costs.table import Costs, Curve, read_costs


def test_a_curve_interpolates_and_extends():
    curve = Curve([1, 2, 4], [100, 200], [[1, 5, 6], [2, 6, 9]], per_request=0.5, per_request_token=0.01)
    assert curve([1, 2, 3, 6]).tolist() == pytest.approx([1, 5, 5.5, 7])
    assert [curve(4, context=context) for context in (150, 400)] == pytest.approx([7.5, 15])
    assert curve(4, batch=3, context=100) == pytest.approx(9)


def test_live_timings_reshape_the_curve():
    measured = Curve([1, 2, 4, 8, 16], [0], [[50, 50, 50, 80, 160]])
    live = LiveCosts(Costs(measured, Curve.constant(1), Curve.constant(1)))
    for _ in range(20):
        live.observe(4, 1, 0, 78)
    assert live.current.verify([4, 16]) == pytest.approx([78, 160], rel=0.04)
    for seconds in (78_000, 78):  # a laptop's lid was closed
        live.observe(4, 1, 0, seconds)
    assert live.current.verify(4) < 90


def test_a_slow_compute_bound_pass_does_not_make_further_rows_look_free():
    measured = Curve([1, 5, 8, 12, 32], [0], [[50, 50, 80, 120, 320]])
    live = LiveCosts(Costs(measured, Curve.constant(1), Curve.constant(1)))
    for _ in range(40):
        live.observe(8, 1, 0, 104)
    assert live.current.verify([1, 8, 12, 32]) == pytest.approx([50, 104, 156, 416], rel=0.05)


def test_live_timings_correct_the_drafters_price_and_a_high_one_wears_off():
    live = LiveCosts(Costs(Curve.constant(50), Curve.constant(2), Curve.constant(1)))
    for _ in range(100):
        live.observe(1, 1, 0, 50)
        live.observe_drafting(float(live.current.begin(1) + live.current.expand(1)), 9)
    assert [live.current.begin(1), live.current.expand(1)] == pytest.approx([6, 3], rel=0.1)
    for _ in range(800):
        live.observe(1, 1, 0, 50)
    assert live.current.begin(1) < 2.1


def test_a_published_table(tmp_path):
    def model(scale):
        return {"draft_seconds": 5, "verify_seconds": {"1000": [20 * scale] * 2 + [40 * scale], "1": [10, 10, 20]}}

    path = tmp_path / "gpu.json"
    path.write_text(json.dumps({"rows": [1, 16, 32], "models": {"Small": model(1), "Large": model(2)}}))
    tables = read_costs(path), read_costs(path, "org/Large"), read_costs(f"{path}#Large", "org/Small")
    assert [each.verify(32, batch=4, context=1000) for each in tables] == [40, 80, 80]
    block, per_level = tables[0].for_drafter(16), tables[0].for_drafter(None)
    assert (block.begin([1, 2]).tolist(), block.expand(9)) == ([5, 10], 0)
    assert (per_level.begin(1), per_level.expand(32)) == (1, 2)
    with pytest.raises(DraftwoodError, match="Unknown model 'Huge'"):
        read_costs(f"{path}#Huge")


def test_the_first_format_still_opens(tmp_path):
    curve = {"rows": [1, 8], "contexts": [32], "seconds": [[0.1, 0.2]], "per_request": 0.01, "per_request_token": 0.0}
    (tmp_path / "v1.json").write_text(json.dumps({"version": 1, "verify": curve, "begin": curve, "expand": curve}))
    assert read_costs(tmp_path / "v1.json").verify(8, batch=2) == pytest.approx(0.21)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 99},
        {"verify": None},
        {"verify": {"rows": [1], "contexts": [0], "seconds": [[0]]}},
        {"begin": {"rows": [2, 1], "contexts": [0], "seconds": [[1, 1]]}},
        {"begin": {"rows": [1], "contexts": [0], "seconds": [[float("nan")]]}},
        {"begin": {"rows": [1], "contexts": [0], "seconds": [["1"]]}},
        {"begin": {"rows": [1], "contexts": [0], "seconds": [[1, 2]]}},
    ],
    ids=str,
)
def test_a_bad_table_is_refused(change, tmp_path):
    tiny.COSTS.save(tmp_path / "costs.json")
    tiny.edit_json(tmp_path / "costs.json", **change)
    with pytest.raises(DraftwoodError, match="Cannot use the cost table"):
        read_costs(tmp_path / "costs.json")


def test_a_table_is_measured_once_and_again_when_stale_or_damaged(target, similar, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_CACHE", str(tmp_path))
    runs = []
    monkeypatch.setattr("draftwood.loading.loaded.measure_costs", lambda *_: runs.append(1) or tiny.COSTS)

    def measures(drafter=similar):
        runs.clear()
        LLM(target, drafter, device="cpu")
        return bool(runs)

    assert [measures(), measures()] == [True, False]
    [path] = tmp_path.glob("costs/*")
    monkeypatch.setattr(type(internals.load(target, "lookup").target.backend), "build_id", lambda _: "another")
    assert [measures(), measures()] == [True, False]
    monkeypatch.setattr("draftwood.loading.cost_cache.time", SimpleNamespace(time=lambda: time.time() + 31 * 24 * 3600))
    assert [measures(), measures()] == [True, False]
    path.write_text(path.read_text()[:40])
    assert [measures(), measures(), measures("lookup")] == [True, False, True]
    monkeypatch.setenv("DRAFTWOOD_CACHE", str(path))
    with pytest.warns(DraftwoodWarning, match="Cannot store"):
        assert measures()


def test_profiling_covers_every_curve_and_holds_nothing(make, similar, backend):
    loaded = internals.loaded(make(similar))
    costs = loaded.costs(refresh=True)
    assert costs.verify.rows[:4] == [1, 2, 3, 4]
    assert all(np.min(curve.seconds) > 0 for curve in (costs.verify, costs.begin, costs.expand))
    assert loaded.drafter.cache.pool.used == 0


@pytest.mark.parametrize("real", [False, True])
def test_live_timings_remove_a_peak_unless_they_confirm_it(real):
    live = LiveCosts(Costs(Curve([1, 3, 8], [0], [[110, 67, 150]]), Curve.constant(1), Curve.constant(1)))
    for step in range(200):
        live.observe(3, 1, 0, 67)
        if real and step % 4 == 0:
            live.observe(1, 1, 0, 110)
    assert live.current.verify([1, 3]) == pytest.approx([110 if real else 67, 67], rel=0.05)


def test_a_table_with_peaks_is_measured_again_soon_but_only_once(target, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_CACHE", str(tmp_path))
    runs, uneven = [], replace(tiny.COSTS, verify=Curve([1, 3], [0], [[110, 67]]))
    monkeypatch.setattr("draftwood.loading.loaded.measure_costs", lambda *_: runs.append(1) or uneven)
    for now in (0, 7200, 14400):
        monkeypatch.setattr("draftwood.loading.cost_cache.time", SimpleNamespace(time=lambda now=now: now))
        LLM(target, "lookup", device="cpu")
    assert len(runs) == 2
