"""The decomposition of each pixel's series into a climatology and anomalies."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..grid.dates import DAYS_PER_YEAR
from .smoothing import WhittakerSolver, compute_mean_squares

_BIN_COUNT = 73  # bins of five days in a year
_WRAP_BIN_COUNT = 30  # bins repeated at both ends of the year, so that its curve is periodic
_REWEIGHTING_COUNT = 2
_RESIDUAL_VARIANCE_FLOOR = 0.2  # in squared typical errors
_COUNT_WINDOW_DAYS = 45

# Strengths of Whittaker smoothers, in days.
_CLIMATOLOGY_STRENGTH = 15.0
_NOISE_STRENGTH = 120.0
TREND_STRENGTH = 400.0


@dataclass(frozen=True, eq=False)
class SeasonalDecomposition:
    """Each pixel's climatology, a robust curve through all years at once, and its anomalies.

    Attributes
    ----------
    days : ndarray of shape (time,)
    is_clear : ndarray of shape (time, band or 1, pixel)
        1.0 where there is a value and 0.0 in the gaps.
    robust_weights : ndarray of shape (time, band or 1, pixel)
        Lower for a value that is far from the climatology and the trend; 0 in the gaps.
    weights : ndarray of shape (time, band or 1, pixel)
        The robust weights times the dates' own weights.
    climatology, anomalies : ndarray of shape (time, band, pixel)
        They add up to the values. The anomalies have no meaning in the gaps.
    """

    days: np.ndarray
    is_clear: np.ndarray
    robust_weights: np.ndarray
    weights: np.ndarray
    climatology: np.ndarray
    anomalies: np.ndarray

    @classmethod
    def fit(
        cls,
        values: np.ndarray,
        is_clear: np.ndarray,
        days: np.ndarray,
        typical_errors: np.ndarray,
        date_weights: np.ndarray,
    ) -> Self:
        """Fit the climatology by iteratively reweighted least squares.

        Parameters
        ----------
        values : ndarray of shape (time, band, pixel)
            Finite, and best compressed by `WhittakerSmoother.compress`.
        is_clear : ndarray of shape (time, band or 1, pixel)
            From `split_gaps`.
        days : ndarray of shape (time,)
            Days since 1970.
        typical_errors : ndarray of shape (band, 1)
            The scale of each band's residuals.
        date_weights : ndarray of shape (time,)
            The prior reliability of each date.
        """
        prior_weights = date_weights.astype(np.float32)[:, None, None]
        weights = is_clear * prior_weights
        for _ in range(_REWEIGHTING_COUNT):
            residuals = values - compute_climatology(values, weights, days)
            trend = WhittakerSolver(weights, days, TREND_STRENGTH).solve(residuals)
            residuals -= trend
            residuals *= is_clear / typical_errors
            variances = np.nan_to_num(compute_mean_squares(residuals), copy=False)
            robust_weights = is_clear / np.sqrt(_RESIDUAL_VARIANCE_FLOOR + variances)
            weights = robust_weights * prior_weights
        # Without the trend, a drought in one year does not bend the shape of the season.
        climatology = compute_climatology(values - trend, weights, days)
        return cls(days, is_clear, robust_weights, weights, climatology, values - climatology)

    def smooth_anomalies(self, strength: float) -> np.ndarray:
        """Return the anomalies (time, band, pixel) smoothed with `strength`, in days."""
        return WhittakerSolver(self.weights, self.days, strength).solve(self.anomalies)

    def estimate_noise(self) -> np.ndarray:
        """Return the mean absolute residual (time, band, pixel) at each date's time of year."""
        residuals = np.abs(self.anomalies - self.smooth_anomalies(TREND_STRENGTH))
        return compute_climatology(residuals, self.is_clear, self.days, _NOISE_STRENGTH)

    def count_clear_dates(self) -> np.ndarray:
        """Count the clear dates of any year that lie near each date's time of year.

        A date counts less the further off it is, and not at all from 45 days. The result has the
        shape of `is_clear`.
        """
        bins = np.arange(_BIN_COUNT)
        offsets = (bins[:, None] - bins) % _BIN_COUNT
        distances = np.minimum(offsets, _BIN_COUNT - offsets) * (DAYS_PER_YEAR / _BIN_COUNT)
        kernel = (1 - distances / _COUNT_WINDOW_DAYS).clip(min=0).astype(np.float32)
        basis = _build_annual_basis(self.days)
        counts_by_bin = np.tensordot(basis.T, self.is_clear, axes=1)
        return np.tensordot(basis @ kernel, counts_by_bin, axes=1)


def compute_climatology(
    values: np.ndarray,
    weights: np.ndarray,
    days: np.ndarray,
    strength: float = _CLIMATOLOGY_STRENGTH,
) -> np.ndarray:
    """Smooth all years at once by day of year, and evaluate the periodic curve at `days`.

    Parameters
    ----------
    values : ndarray of shape (time, band, pixel)
        Finite, in the gaps too.
    weights : ndarray of shape (time, band or 1, pixel)
        0 in the gaps.
    days : ndarray of shape (time,)
        Days since 1970.
    strength : float
        The roughness penalty of the Whittaker smoother, in days.

    Returns
    -------
    ndarray of shape (time, band, pixel)
    """
    basis = _build_annual_basis(days)
    bin_weights = np.tensordot(basis.T, weights, axes=1)
    bin_means = np.tensordot(basis.T, values * weights, axes=1)
    bin_means /= bin_weights + np.float32(1e-20)
    bins = np.arange(-_WRAP_BIN_COUNT, _BIN_COUNT + _WRAP_BIN_COUNT)
    solver = WhittakerSolver(
        bin_weights[bins % _BIN_COUNT], bins * DAYS_PER_YEAR / _BIN_COUNT, strength
    )
    curve = solver.solve(bin_means[bins % _BIN_COUNT])[_WRAP_BIN_COUNT:-_WRAP_BIN_COUNT]
    return np.tensordot(basis, curve, axes=1)


def _build_annual_basis(days: np.ndarray) -> np.ndarray:
    """Return the weights (time, bin) that interpolate each date between two bins of the year."""
    offsets = days[:, None] / DAYS_PER_YEAR * _BIN_COUNT - np.arange(_BIN_COUNT)
    wrapped = (offsets + 1) % _BIN_COUNT - 1
    return (1 - np.abs(wrapped)).clip(min=0).astype(np.float32)
