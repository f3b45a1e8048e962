import numpy as np
import pytest
from sequential import MODELS, is_false_promise, share_trial

from outlines_mlx.calibration import checks
from outlines_mlx.calibration.guarantees import Promise


@pytest.mark.parametrize("rows", [10, 100, 5000])
def test_the_checks_spend_the_risk_once_and_end_with_the_whole_sample(rows):
    planned = checks.plan(Promise(0.1, 0.95), 3, [True] * rows, rows)
    assert sum(each.risk_share for each in planned) == pytest.approx(1)
    assert planned == sorted(set(planned)) and planned[-1].sample == rows >= planned[-1].teaching


def test_stopping_at_the_first_certificate_keeps_the_promise_that_plain_tests_would_break():
    rng, promise = np.random.default_rng(0), Promise(0.1, 0.8)
    assert np.mean([is_false_promise(rng, promise, rows=300) for _ in range(150)]) <= 0.2
    assert np.mean([is_false_promise(rng, promise, 30, rows=300) for _ in range(40)]) > 0.4


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_job", [False, True])
def test_shares_cover_whatever_the_model(name, is_job):
    rng = np.random.default_rng(0)
    trials = [share_trial(rng, MODELS[name], 80, 1000, is_job) for _ in range(120)]
    covered, width, alone = np.mean(trials, axis=0)
    assert covered >= 0.92  # 95%, less one and a half standard errors.
    if name == "good":
        assert width < 0.8 * alone


def test_shares_cover_when_only_rows_of_one_value_are_skipped():
    rng = np.random.default_rng(0)
    assert np.mean([share_trial(rng, MODELS["biased"], skips=0.4)[0] for _ in range(60)]) >= 0.95
