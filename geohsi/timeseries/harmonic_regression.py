"""Robust harmonic regression of each pixel's series, which is the baseline for change detection.

Pixels are the first axis throughout, so that their small matrices are multiplied in batches.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ..grid.dates import DAYS_PER_YEAR

YEAR_DAYS = 365
# An observation represents the days since the previous clear one, up to this many. Otherwise daily
# images, whose errors are correlated, would count as far more evidence than they are.
INDEPENDENT_INTERVAL_DAYS = 20
# How much the constant and the first harmonic vary between years without a change, in units of the
# noise variance. More observations do not reduce it. The constant also follows sensor calibration.
INTERANNUAL_VARIANCES = np.array([0.25, 0.06, 0.06])
DEGREES_OF_FREEDOM = 3  # of the Student's t distribution of the residuals

# The order of each term: a constant, then the cosine and sine of three harmonics.
TERM_ORDERS = np.array([0, 1, 1, 2, 2, 3, 3])
# The ridge penalties keep the curve smooth through a season without observations.
TERM_PENALTIES = 0.02 * TERM_ORDERS**2 + 1e-4

_LOG_SCALE = 0.5  # values turn logarithmic above this fraction of their band's mean
_MIN_NOISE = 0.1  # on that scale, so about 10 % of a value
_SMALL_SAMPLE_NOISE = 0.25  # raises that minimum where few residual degrees of freedom are left
_MAX_INDEPENDENT_BAND_COUNT = 4
_SEASON_COUNT = 8  # knots of the noise variance as a function of the day of year
_SEASON_PRIOR_WEIGHT = 2  # observations' worth of shrinkage towards the annual variance

_MIN_SNOW_BAND_COUNT = 4  # bare soil is white too in only three bands
_MIN_SNOW_FLATNESS = 0.7  # the ratio of the usually darkest band to the brightest
_SNOW_WEIGHT = 0.25


@dataclass(frozen=True, eq=False)
class Observations:
    """The series of some pixels, on a scale where their errors are about equal in all bands.

    Attributes
    ----------
    values : ndarray of shape (pixel, band, time)
        The arcsinh of the data divided by `scales`, and 0 in the gaps.
    scales : ndarray of shape (pixel, band, 1)
        NaN for a band without data, which is ignored.
    days : ndarray of shape (time,)
        The dates, in days since 1970.
    is_clear : ndarray of shape (pixel, time)
    is_snow : ndarray of shape (pixel, time)
    interval_weights : ndarray of shape (pixel, time)
        The time that each observation represents, from 0 to 1 `INDEPENDENT_INTERVAL_DAYS`.
    """

    values: np.ndarray
    scales: np.ndarray
    days: np.ndarray
    is_clear: np.ndarray
    is_snow: np.ndarray
    interval_weights: np.ndarray

    @classmethod
    def from_values(
        cls, values: np.ndarray, spectra: np.ndarray, days: np.ndarray, history_length: int
    ) -> Self:
        """Prepare float32 `values` (pixel, band, time), which have NaN in their gaps.

        Snow is recognised in `spectra`: the same array, or the bands that an index was computed
        from. Statistics come from the first `history_length` dates, so later ones change nothing.
        """
        filled, is_clear = _split_gaps(values)
        means = _compute_mean_magnitudes(filled, is_clear, history_length)
        scales = np.where(means > 0, _LOG_SCALE * means, np.nan)[..., None]
        transformed = np.arcsinh(filled / np.nan_to_num(scales, nan=np.inf))
        if spectra is values:
            is_snow = _find_snow(filled, means, history_length)
        else:
            spectra, has_spectrum = _split_gaps(spectra)
            means = _compute_mean_magnitudes(spectra, has_spectrum, history_length)
            is_snow = _find_snow(spectra, means, history_length)
        weights = _compute_interval_weights(is_clear, days)
        return cls(transformed, scales, days, is_clear, is_snow, weights)

    @cached_property
    def weights(self) -> np.ndarray:
        """The weight (pixel, time) of each observation in a fit, before outliers are discounted."""
        return self.interval_weights * (1 - np.float32(1 - _SNOW_WEIGHT) * self.is_snow)

    def select_pixels(self, pixels: np.ndarray) -> Self:
        """Return the series of the pixels with these indexes."""
        names = ("values", "scales", "is_clear", "is_snow", "interval_weights")
        return replace(self, **{name: getattr(self, name)[pixels] for name in names})

    def select_first_dates(self, date_count: int) -> Self:
        """Return the start of the series."""
        names = ("values", "days", "is_clear", "is_snow", "interval_weights")
        return replace(
            self, **{name: getattr(self, name)[..., :date_count].copy() for name in names}
        )

    def convert_mean_departure(self, departures: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted mean (pixel, band) of `departures`, in original units."""
        differences = np.sinh(self.values) - np.sinh(self.values - departures)
        sums = differences @ weights[..., None] * self.scales
        return sums[..., 0] / weights.sum(axis=1, keepdims=True).clip(min=1e-9)


@dataclass(frozen=True, eq=False)
class HarmonicDesign:
    """The regressors at the dates of a series, which all of its pixels share.

    Attributes
    ----------
    terms : ndarray of shape (time, term)
        The terms of `TERM_ORDERS`.
    term_products : ndarray of shape (time, term * term)
    season_basis : ndarray of shape (time, season)
        Periodic linear B-splines of the day of year.
    """

    terms: np.ndarray
    term_products: np.ndarray
    season_basis: np.ndarray

    @classmethod
    def from_days(cls, days: np.ndarray) -> Self:
        """Build the design for `days` since 1970."""
        years = days[:, None] / DAYS_PER_YEAR
        angles = 2 * np.pi * years * TERM_ORDERS
        is_sine = np.diff(TERM_ORDERS, prepend=-1) == 0
        terms = np.where(is_sine, np.sin(angles), np.cos(angles)).astype(np.float32)
        term_products = terms[:, :, None] * terms[:, None]

        offsets = (years * _SEASON_COUNT - np.arange(_SEASON_COUNT)) % _SEASON_COUNT
        distances = np.minimum(offsets, _SEASON_COUNT - offsets)
        season_basis = (1 - distances).clip(min=0).astype(np.float32)
        return cls(terms, term_products.reshape(len(days), -1), season_basis)

    def compute_normal_equations(
        self, values: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the Gram matrices (pixel, term, term) and the moments (pixel, term, band)."""
        pixel_count, band_count, date_count = values.shape
        term_count = len(TERM_ORDERS)
        gram = (weights @ self.term_products).reshape(pixel_count, term_count, term_count)
        moments = (values * weights[:, None]).reshape(-1, date_count) @ self.terms
        return gram, moments.reshape(pixel_count, band_count, term_count).mT

    def evaluate(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the curves (pixel, band, time) of leading `coefficients` (pixel, term, band)."""
        pixel_count, term_count, band_count = coefficients.shape
        rows = coefficients.mT.astype(np.float32, order="C").reshape(-1, term_count)
        return (rows @ self.terms[:, :term_count].T).reshape(pixel_count, band_count, -1)

    def compute_seasonal_variances(
        self, distances: np.ndarray, weights: np.ndarray, band_count: int
    ) -> np.ndarray:
        """Return the noise variance (pixel, time) at each time of year, relative to the annual one.

        `distances` are the squared norms of the whitened residuals.
        """
        bounded = distances * compute_robust_weights(distances, band_count)
        season_sums = (weights * bounded) @ self.season_basis
        season_weights = weights @ self.season_basis
        annual = (season_sums.sum(axis=1) + 1e-9) / (season_weights.sum(axis=1) + 1e-9)
        ratios = season_sums / annual[:, None] + _SEASON_PRIOR_WEIGHT
        return ratios / (season_weights + _SEASON_PRIOR_WEIGHT) @ self.season_basis.T


@dataclass(frozen=True, eq=False)
class HarmonicFit:
    """One seasonal curve for each pixel and band, and the residuals from it.

    Attributes
    ----------
    departures : ndarray of shape (pixel, band, time)
        The observations less the curves. They are meaningless in the gaps.
    covariance : ndarray of shape (pixel, term, term)
        Of the coefficients, for noise of unit variance.
    residuals : ndarray of shape (pixel, band, time)
        The departures, whitened across the bands.
    variances : ndarray of shape (pixel, time)
        The seasonal variance of `residuals`.
    robust_weights : ndarray of shape (pixel, time)
        The factor on each observation's weight in the next iteration.
    """

    departures: np.ndarray
    covariance: np.ndarray
    residuals: np.ndarray
    variances: np.ndarray
    robust_weights: np.ndarray

    @classmethod
    def fit(
        cls, design: HarmonicDesign, values: np.ndarray, weights: np.ndarray, iteration_count: int
    ) -> Self:
        """Fit `values` (pixel, band, time) by iteratively reweighted least squares."""
        band_count, robust_weights = count_independent_bands(values), np.ones_like(weights)
        for _ in range(iteration_count):
            fit_weights = weights * robust_weights
            gram, moments = design.compute_normal_equations(values, fit_weights)
            covariance = invert_gram(gram, TERM_PENALTIES)
            departures = values - design.evaluate(covariance @ moments)
            residuals = fit_whitening(departures, fit_weights, len(TERM_ORDERS)) @ departures
            distances = sum_band_products(residuals, residuals)
            variances = design.compute_seasonal_variances(distances, weights, band_count)
            robust_weights = compute_robust_weights(distances / variances, band_count) / variances
        return cls(departures, covariance, residuals, variances, robust_weights)


def fit_whitening(residuals: np.ndarray, weights: np.ndarray, term_count: int) -> np.ndarray:
    """Return matrices (pixel, band, band) that decorrelate `residuals` (pixel, band, time).

    Haze and illumination move the bands together, so a change across them is easier to detect.
    """
    total_weights = weights.sum(axis=1).clip(min=1e-9)
    residual_degrees = np.maximum(total_weights - term_count, 0.3 * total_weights)
    scatter = (residuals * weights[:, None]) @ residuals.mT
    covariance = scatter / residual_degrees[:, None, None]
    min_variances = _MIN_NOISE**2 + (_SMALL_SAMPLE_NOISE / residual_degrees.clip(min=0.1)) ** 2
    redundancy = residuals.shape[1] / count_independent_bands(residuals)
    return invert_cholesky_factor(covariance, redundancy * min_variances).astype(np.float32)


def count_independent_bands(values: np.ndarray) -> int:
    """Return how many independent bands `values` (pixel, band, time) is taken to have.

    Further bands mostly repeat the others. Counting them would dilute every statistic per band.
    """
    return min(values.shape[1], _MAX_INDEPENDENT_BAND_COUNT)


def invert_gram(gram: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return the inverse of each of `gram` (pixel, term, term), with ridge `penalties` added."""
    inverse_factor = invert_cholesky_factor(gram, penalties[:, None])
    return np.ascontiguousarray(inverse_factor.mT) @ inverse_factor


def invert_cholesky_factor(matrices: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """Return the inverse Cholesky factor of each of `matrices` (pixel, n, n) plus `diagonal`.

    `diagonal` broadcasts to (n, pixel).

    This is Gaussian elimination beside an identity matrix, vectorised over the pixels. For such
    small matrices it is several times faster than `numpy.linalg`, which calls LAPACK for each.
    """
    pixel_count, size, _ = matrices.shape
    rows, indexes = np.zeros((size, 2 * size, pixel_count)), np.arange(size)
    rows[:, :size] = matrices.transpose(1, 2, 0)
    rows[indexes, indexes] += diagonal
    rows[indexes, size + indexes] = 1
    for pivot in range(size):
        columns = slice(pivot + 1, size + pivot + 1)  # the others are 0, or no longer needed
        rows[pivot, columns] /= np.sqrt(rows[pivot, pivot])
        rows[pivot + 1 :, columns] -= rows[pivot, pivot + 1 : size, None] * rows[pivot, columns]
    return np.ascontiguousarray(rows[:, size:].transpose(2, 0, 1))


def compute_robust_weights(distances: np.ndarray, band_count: int) -> np.ndarray:
    """Return the Student's t weights for squared Mahalanobis `distances`."""
    return (DEGREES_OF_FREEDOM + band_count) / (DEGREES_OF_FREEDOM + distances)


def sum_band_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the dot product (pixel, time) over the bands of two arrays (pixel, band, time)."""
    return np.einsum("pbt,pbt->pt", first, second)


def _split_gaps(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` with 0 on incomplete dates, and which dates (pixel, time) are complete."""
    is_finite = np.isfinite(values)
    has_band = is_finite.any(axis=2, keepdims=True)  # a band that is never observed is not a gap
    is_clear = (is_finite == has_band).all(axis=1) & has_band.any(axis=1)
    # Multiplying the bit patterns clears NaN too, and is quicker than np.where.
    bits = values.view(np.int32) * (is_finite & is_clear[:, None])
    return bits.view(np.float32), is_clear


def _compute_mean_magnitudes(
    values: np.ndarray, is_clear: np.ndarray, date_count: int
) -> np.ndarray:
    """Return the mean absolute value (pixel, band) of the clear among the first dates."""
    clear_counts = is_clear[:, :date_count].sum(axis=1, dtype=np.float32)
    sums = np.abs(values[..., :date_count]) @ np.ones(date_count, np.float32)
    return sums / clear_counts.clip(min=1)[:, None]


def _find_snow(spectra: np.ndarray, means: np.ndarray, history_length: int) -> np.ndarray:
    """Return which observations (pixel, time) are bright and white, as snow and clouds are.

    The band that is usually darkest is a visible one. Under snow it is nearly as bright as any
    band, and brighter than the pixel's mean over all bands. This needs no band names or units.
    """
    pixel_count, band_count, date_count = spectra.shape
    if band_count < _MIN_SNOW_BAND_COUNT:
        return np.zeros((pixel_count, date_count), bool)
    history = spectra[..., :history_length]
    darkest_counts = (history == history.min(axis=1, keepdims=True)).sum(axis=2, dtype=np.int16)
    visible = spectra[np.arange(pixel_count), darkest_counts.argmax(axis=1)]
    is_white = visible > _MIN_SNOW_FLATNESS * spectra.max(axis=1)
    return is_white & (visible > means.mean(axis=1, keepdims=True))


def _compute_interval_weights(is_clear: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Return the capped time since each pixel's previous clear date, and 0 in the gaps."""
    times = ((days - days[0]) / INDEPENDENT_INTERVAL_DAYS + 1).astype(np.float32)
    last_clear_times = np.maximum.accumulate(is_clear * times, axis=1)
    return np.diff(last_clear_times, axis=1, prepend=np.float32(0)).clip(max=1)
