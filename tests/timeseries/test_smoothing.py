import numpy as np
import pytest

from geohsi.timeseries.seasonality import SeasonalDecomposition
from geohsi.timeseries.smoothing import (
    WhittakerSmoother,
    WhittakerSolver,
    apply_in_batches,
    interpolate_linear,
    smooth_leave_one_out,
    split_gaps,
)
from tests.helpers import make_seasonal_cube

CUBE = make_seasonal_cube()
VALUES = CUBE.values.reshape(40, 4, -1)
DAYS = CUBE.time.values.astype("datetime64[D]").astype(int)


def test_linear_interpolation_equals_numpys():
    series = VALUES[:, 2, 5]
    is_clear = np.isfinite(series)
    expected = np.interp(DAYS, DAYS[is_clear], series[is_clear])
    np.testing.assert_allclose(interpolate_linear(VALUES, DAYS)[:, 2, 5], expected, rtol=1e-5)


def test_the_solver_minimises_the_penalised_least_squares():
    values = VALUES.copy()
    values[7:9, 2] = np.nan  # a gap in one band only
    zero_filled, weights = split_gaps(values)
    differences = np.diff(np.eye(40), axis=0)
    penalty = 12 * differences.T @ np.diag(1 / np.diff(DAYS)) @ differences
    expected = np.linalg.solve(np.diag(weights[:, 2, 5]) + penalty, zero_filled[:, 2, 5])
    actual = WhittakerSolver(weights, DAYS, 12).solve(zero_filled)
    np.testing.assert_allclose(actual[:, 2, 5], expected, rtol=1e-5)


@pytest.mark.parametrize("date", [0, 17, 39])
def test_leave_one_out_equals_smoothing_without_that_date(date):
    zero_filled, weights = split_gaps(VALUES)
    actual = smooth_leave_one_out(zero_filled, weights, DAYS, 12)
    weights[date] = 0
    expected = WhittakerSolver(weights, DAYS, 12).solve(zero_filled)
    np.testing.assert_allclose(actual[date], expected[date], rtol=1e-5)


def test_cross_validation_chooses_a_higher_strength_for_noisier_series():
    noisy = VALUES + np.random.default_rng(0).normal(0, 0.1, VALUES.shape).astype("f4")
    assert (
        WhittakerSmoother.fit(noisy, DAYS).strength > WhittakerSmoother.fit(VALUES, DAYS).strength
    )


def test_one_hazy_date_barely_moves_the_smooth_curve():
    smoother = WhittakerSmoother.fit(VALUES, DAYS)
    hazy = VALUES.copy()
    hazy[20] += 0.3
    changes = smoother.smooth(hazy, DAYS) - smoother.smooth(VALUES, DAYS)
    assert np.abs(changes).mean(axis=(1, 2)).max() < 0.02


def test_batches_give_the_same_result_as_one_call():
    values = np.tile(VALUES, 30)
    actual = apply_in_batches(lambda batch: interpolate_linear(batch, DAYS), values)
    np.testing.assert_array_equal(actual, interpolate_linear(values, DAYS))


def test_the_climatology_recovers_a_season_despite_outliers_and_a_missing_summer():
    days = np.arange(0, 1460, 6)
    season = np.sin(2 * np.pi * days / 365.25).astype("f4")[:, None, None]
    values = season.copy()
    values[::11] += 5
    values[(days > 400) & (days < 550)] = np.nan
    typical_errors = np.full((1, 1), 0.05, "f4")
    decomposition = SeasonalDecomposition.fit(
        *split_gaps(values), days, typical_errors, np.ones(len(days))
    )
    assert np.abs(decomposition.climatology - season).mean() < 0.1
