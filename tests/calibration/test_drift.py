import pickle

import numpy as np
import pytest
import simulated

from outlines_mlx import calibrate, load_calibration


def notice(calibration, results):
    drift = calibration.drift()
    for each in results:
        drift.add(calibration.apply(each))
    return drift.notice


@pytest.fixture(scope="module")
def calibration():
    return calibrate(*simulated.labelled(600), max_error=0.2)


def test_it_seldom_cries_wolf_however_long_the_job():
    notices = [
        notice(
            calibrate(*simulated.labelled(120, seed), max_error=0.3),
            simulated.labelled(count, seed + 100)[0],
        )
        for seed, count in enumerate([0, 1, 10, 100, 1000] * 4)
    ]
    assert notices.count(None) >= 19


def test_rows_that_the_model_is_less_sure_of_are_noticed(calibration, tmp_path):
    calibration.save(tmp_path / "it.json")
    rows = simulated.labelled(400, 1)[0] + simulated.labelled(200, 2, spread=0.5)[0]
    said = notice(load_calibration(tmp_path / "it.json"), rows)
    assert said == notice(calibration, rows)
    assert "no longer look like the labelled ones" in said and "have a low confidence" in said


def test_another_mix_of_labels_is_noticed(calibration):
    rows = simulated.labelled(600, 1)[0]
    rows = rows[:200] + [each for each in rows if calibration.apply(each).value == "c"]
    assert "of them get 'c'" in notice(calibration, rows)


def test_its_memory_does_not_grow_and_it_refuses_raw_results(calibration):
    drift, sizes = calibration.drift(), []
    for seed in range(2):
        for each in simulated.labelled(1000, seed)[0]:
            drift.add(calibration.apply(each))
        sizes.append(len(pickle.dumps(drift)))
    assert np.ptp(sizes) < 10
    with pytest.raises(ValueError, match="not calibrated"):
        drift.add(each)
