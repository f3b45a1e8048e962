"""The promise and the sets, in simulations whose true error rates are known."""

import numpy as np
import pytest
import simulated
from scipy import stats
from simulated import is_within_chance

import outlines_mlx
from outlines_mlx.calibration import guarantees
from outlines_mlx.calibration.guarantees import Promise, Sample

pytestmark = pytest.mark.filterwarnings("ignore:nothing is accepted")


# For a confidence c that is uniform on 0 to 1: the chance of being wrong, and the true error rate
# above a threshold.
WORLDS = {
    "calibrated": (lambda c: 1 - c, lambda t: (1 - t) / 2),
    "just too wrong everywhere": (lambda c: 0.105 + 0 * c, lambda t: 0.105),
    "wrong when surest": (lambda c: 0.3 * c, lambda t: 0.15 * (1 + t)),
    "slowly worse": (lambda c: 0.2 - 0.15 * c, lambda t: 0.125 - 0.075 * t),
}


def test_the_binomial_distribution_is_scipys():
    for count in 0, 59, 20_000:
        expected = stats.binom.cdf(np.arange(count + 1), count, 0.05)
        assert guarantees.binomial_cdf(count, 0.05) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("fitting", [200, 0])
@pytest.mark.parametrize("world", WORLDS)
def test_a_threshold_breaks_its_promise_no_more_often_than_stated(world, fitting):
    chance, error_above = WORLDS[world]
    rng, promise, found = np.random.default_rng(0), Promise(0.1, 0.9), []
    for _ in range(300):
        confidences = rng.random(1000)
        wrong = rng.random(1000) < chance(confidences)
        sample = Sample(confidences, wrong, np.ones(1000, bool))
        found.append(guarantees.threshold(rng.random(fitting), sample, promise))
    found = [each for each in found if each is not None]
    assert is_within_chance(sum(error_above(each) > 0.1 for each in found), 300, 0.1)
    if world == "calibrated":  # The best threshold is 0.8, and only 200 rows are above it.
        assert len(found) > 150 and 0.8 < np.median(found) < 0.9


def test_calibrate_keeps_its_promise_and_its_sets_cover():
    rng = np.random.default_rng(0)
    broken, shares, coverages = 0, [], []
    for seed in range(30):
        calibration = outlines_mlx.calibrate(
            *simulated.labelled(500, seed), max_error=0.1, confidence=0.8
        )
        true, raw, _ = simulated.draw(rng, 400)
        new = [calibration.apply(each) for each in simulated.answers(raw)]
        odds = [dict(zip(simulated.OPTIONS, row, strict=True)) for row in true]
        errors = [1 - p[it.value] for it, p in zip(new, odds, strict=True) if it.accepted]
        broken += bool(errors) and np.mean(errors) > 0.1
        shares.append(len(errors) / len(new))
        coverages += [sum(map(p.get, it.plausible)) for it, p in zip(new, odds, strict=True)]
    assert is_within_chance(broken, 30, 0.2)
    assert np.mean(shares) > 0.5
    assert 0.895 < np.mean(coverages) < 0.92


def test_the_rows_needed_are_the_fewest_that_can_prove_it():
    promise = Promise(0.05, 0.95)
    assert promise.rows_needed == 59
    for count, expected in (58, None), (59, pytest.approx(0.999, abs=1e-5)):
        sure = np.full(count, 0.999)
        assert guarantees.threshold(sure, Sample(sure, sure < 0, sure > 0), promise) == expected


def test_no_row_both_fits_and_certifies():
    results, truths = simulated.labelled(200)
    first = outlines_mlx.calibrate(results, truths, max_error=0.3)
    for each in first.report._verdicts:
        truths[each.row] = "c"
    second = outlines_mlx.calibrate(results, truths, max_error=0.3)
    assert second.apply(results[0]).probabilities == first.apply(results[0]).probabilities
    assert first.thresholds[""] is not None and second.thresholds[""] is None
