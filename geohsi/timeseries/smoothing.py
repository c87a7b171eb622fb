"""Interpolation and Whittaker smoothing of series with gaps and unevenly spaced dates.

Throughout, `values` is float32 of shape (time, band, pixel) with NaN in its gaps, and `days` holds
the dates as increasing day numbers.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

_BATCH_VALUE_COUNT = 2**18
_MIN_BATCH_PIXEL_COUNT = 1024
_INFINITE_TIME = np.float32(1e30)  # finite, so that multiplying it by 0 gives 0

_CANDIDATE_STRENGTHS = 2.0 ** np.arange(-1, 9)  # days
_FOLD_COUNT = 8
_FIT_PIXEL_COUNT = 96
_ARCSINH_SCALE_FACTOR = 0.3  # times a band's median
_RESIDUAL_STRENGTH = 100.0  # days: smooths the size of residuals into a typical one for the season
_REWEIGHTING_COUNT = 2
_HALF_SHRINKAGE_CHANGE = 0.7  # in typical errors


def interpolate_linear(values: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Fill gaps by linear interpolation, and with the nearest clear value beyond the ends.

    Parameters
    ----------
    values : ndarray of shape (time, band, pixel)
    days : ndarray of shape (time,)

    Returns
    -------
    ndarray of shape (time, band, pixel)
        NaN only for a series with no clear value.
    """
    filled, is_clear = split_gaps(values)
    is_missing = 1 - is_clear
    times = (days - days[0]).astype(np.float32)[:, None, None]

    # The backward pass carries the next clear value, and its time, into each gap.
    next_times = is_clear * times
    next_times[-1] += is_missing[-1] * _INFINITE_TIME
    accumulate_recurrence(filled[::-1], is_missing[::-1])
    accumulate_recurrence(next_times[::-1], is_missing[::-1])

    # The forward pass moves from each date towards that value, in proportion to the time elapsed.
    fractions = np.ones_like(next_times)
    np.divide(np.diff(times, axis=0), next_times[1:] - times[:-1], out=fractions[1:])
    fractions[next_times == next_times[0]] = 1
    filled *= fractions
    accumulate_recurrence(filled, 1 - fractions)

    is_empty = next_times[0] == _INFINITE_TIME
    if is_empty.any():
        filled[:, np.broadcast_to(is_empty, filled.shape[1:])] = np.nan
    return filled


class WhittakerSolver:
    """A first-order Whittaker smoother for fixed weights, factorised once.

    It minimises ``sum(weights * residuals**2) + strength * sum(steps**2 / diff(days))``. The
    tridiagonal system is solved as the information filter and smoother of a random walk.

    Parameters
    ----------
    weights : ndarray of shape (time, band or 1, pixel)
        0 in the gaps.
    days : ndarray of shape (time,)
    strength : float
        The roughness penalty, in days.
    """

    def __init__(self, weights: np.ndarray, days: np.ndarray, strength: float) -> None:
        self._weights = weights
        self._step_variances = (np.abs(np.diff(days)) / strength).astype(np.float32)
        self._precisions = weights.copy()
        self._decays = np.zeros_like(weights)
        for date, variance in enumerate(self._step_variances, start=1):
            previous = self._precisions[date - 1]
            np.reciprocal(1 + variance * previous, out=self._decays[date])
            self._precisions[date] += self._decays[date] * previous

    def solve(self, values: np.ndarray) -> np.ndarray:
        """Smooth finite `values` (time, band, pixel). A series with no weight gives NaN."""
        smoothed = self._filter_forward(values)
        smoothed[:-1] *= self._step_variances[:, None, None] * self._decays[1:]
        with np.errstate(invalid="ignore"):
            smoothed[-1] /= self._precisions[-1]
        scratch = np.empty_like(smoothed[0])
        for date in range(len(smoothed) - 1, 0, -1):
            smoothed[date - 1] += np.multiply(smoothed[date], self._decays[date], out=scratch)
        return smoothed

    def predict_from_past(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted sum of the values before each date, and the sum of their weights."""
        sums = np.roll(self._filter_forward(values), 1, axis=0)
        return sums * self._decays, np.roll(self._precisions, 1, axis=0) * self._decays

    def _filter_forward(self, values: np.ndarray) -> np.ndarray:
        sums = values * self._weights
        accumulate_recurrence(sums, self._decays)
        return sums


def smooth_leave_one_out(
    values: np.ndarray, weights: np.ndarray, days: np.ndarray, strength: float
) -> np.ndarray:
    """Return at each date what `WhittakerSolver` would give there if that date had no weight.

    Parameters
    ----------
    values : ndarray of shape (time, band, pixel)
        Finite, in the gaps too.
    weights : ndarray of shape (time, band or 1, pixel)
    days : ndarray of shape (time,)
    strength : float

    Returns
    -------
    ndarray of shape (time, band, pixel)
        NaN where no other date has weight.
    """
    forward = WhittakerSolver(weights, days, strength)
    backward = WhittakerSolver(weights[::-1], days[::-1], strength)
    past_sums, past_weights = forward.predict_from_past(values)
    future_sums, future_weights = backward.predict_from_past(values[::-1])
    with np.errstate(invalid="ignore"):
        return (past_sums + future_sums[::-1]) / (past_weights + future_weights[::-1])


@dataclass(frozen=True, eq=False)
class WhittakerSmoother:
    """A robust Whittaker smoother, which gives hazy and other outlying dates less weight.

    It works on compressed values, ``arcsinh(values / scales)``.

    Attributes
    ----------
    strength : float
        The roughness penalty, in days.
    scales : ndarray of shape (band, 1)
        From `compute_arcsinh_scales`.
    typical_errors : ndarray of shape (band, 1)
        The median absolute error of linear interpolation on the compressed values.
    """

    strength: float
    scales: np.ndarray
    typical_errors: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, days: np.ndarray) -> Self:
        """Choose the strength by cross-validation over whole dates.

        Parameters
        ----------
        values : ndarray of shape (time, band, pixel)
            Pixels in random order, since only the first ones are used.
        days : ndarray of shape (time,)
        """
        values = values[..., :_FIT_PIXEL_COUNT]
        scales = compute_arcsinh_scales(values)
        # The folds lie side by side along the pixel axis, so that one call smooths them all.
        is_in_fold = np.arange(len(days))[:, None] % _FOLD_COUNT == np.arange(_FOLD_COUNT)
        is_held_out = np.repeat(is_in_fold, values.shape[-1], axis=1)[:, None]
        targets = np.tile(values, _FOLD_COUNT)
        inputs = np.where(is_held_out, np.nan, targets)

        interpolated = interpolate_linear(inputs, days)
        errors = np.abs(np.arcsinh(interpolated / scales) - np.arcsinh(targets / scales))
        is_scored = is_held_out & np.isfinite(errors)
        typical_errors = _compute_band_medians(errors, is_scored, default=0).clip(min=1e-4)

        @cache
        def compute_loss(index: int) -> float:
            smoother = cls(float(_CANDIDATE_STRENGTHS[index]), scales, typical_errors)
            smoothed = smoother.smooth(inputs, days)
            return np.abs(smoothed[is_scored] - targets[is_scored]).sum(dtype=np.float64)

        def is_loss_rising(index: int) -> bool:
            return compute_loss(index) <= compute_loss(index + 1)

        # The loss has one minimum, so bisection on its slope finds it.
        best_index = bisect_left(range(len(_CANDIDATE_STRENGTHS) - 1), True, key=is_loss_rising)
        return cls(float(_CANDIDATE_STRENGTHS[best_index]), scales, typical_errors)

    def smooth(self, values: np.ndarray, days: np.ndarray) -> np.ndarray:
        """Return the smooth curve (time, band, pixel), in the gaps and at the clear dates."""
        compressed, weights = self.compute_robust_weights(values, days)
        return self.expand(WhittakerSolver(weights, days, self.strength).solve(compressed))

    def predict_leave_one_out(self, values: np.ndarray, days: np.ndarray) -> np.ndarray:
        """Estimate each date of `values` (time, band, pixel) from the other dates."""
        compressed, weights = self.compute_robust_weights(values, days)
        return self.expand(smooth_leave_one_out(compressed, weights, days, self.strength))

    def compute_robust_weights(
        self, values: np.ndarray, days: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Weigh each date by its residual, with iteratively reweighted least squares.

        Returns
        -------
        compressed : ndarray of shape (time, band, pixel)
            0 in the gaps.
        weights : ndarray of shape (time, band or 1, pixel)
            0 in the gaps.
        """
        zero_filled, is_clear = split_gaps(values)
        compressed = self.compress(zero_filled)
        is_any_band_clear = is_clear.max(axis=1, keepdims=True)
        seasonal_solver = WhittakerSolver(is_any_band_clear, days, _RESIDUAL_STRENGTH)
        weights = is_clear
        for _ in range(_REWEIGHTING_COUNT):
            residuals = WhittakerSolver(weights, days, self.strength).solve(compressed)
            residuals -= compressed
            residuals /= self.typical_errors
            if is_clear.shape[1] > 1:  # otherwise a gap spans all bands and gets no weight anyway
                residuals[is_clear == 0] = 0
            sizes = np.sqrt(compute_mean_squares(residuals))
            # A date is an outlier only for its season: in snow, every date is far from the curve.
            typical_sizes = np.exp(seasonal_solver.solve(np.log(sizes + 0.1)))
            weights = is_clear / np.sqrt(1 + np.square(sizes / typical_sizes))
        return compressed, weights

    def compute_date_residuals(
        self, values: np.ndarray, days: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Measure how far each date as a whole lies from the smooth curves, as haze makes it.

        Returns
        -------
        medians : ndarray of shape (time, band, 1)
            The median compressed residual over the pixels; 0 on a date with no clear pixel.
        deviations : ndarray of shape (time,)
            The mean absolute deviation from those medians, in typical errors.
        """
        smoothed = self.smooth(values, days)
        residuals = np.ma.masked_invalid(self.compress(values) - self.compress(smoothed))
        medians = np.ma.median(residuals, axis=2, keepdims=True).filled(0).astype(np.float32)
        deviations = np.abs(residuals - medians) / self.typical_errors
        return medians, deviations.mean(axis=(1, 2)).filled(0)

    def temper(self, baseline: np.ndarray, corrected: np.ndarray) -> np.ndarray:
        """Shrink `corrected` (..., band, pixel) to `baseline` where they differ only by noise."""
        start = self.compress(baseline)
        change = self.compress(corrected) - start
        noise_variance = (_HALF_SHRINKAGE_CHANGE * self.typical_errors) ** 2
        return self.expand(start + change * change**2 / (change**2 + noise_variance))

    def compress(self, values: np.ndarray) -> np.ndarray:
        """Return ``arcsinh(values / scales)`` for `values` (..., band, pixel)."""
        scaled = values / self.scales
        return np.arcsinh(scaled, out=scaled)

    def expand(self, compressed: np.ndarray) -> np.ndarray:
        """Return the inverse of `compress`."""
        values = np.sinh(compressed)
        values *= self.scales
        return values

    def compute_expansion_slope(self, values: np.ndarray) -> np.ndarray:
        """Return the change in `values` (..., band, pixel) for one unit of the compressed scale."""
        return np.sqrt(np.square(values) + np.square(self.scales))


def compute_arcsinh_scales(values: np.ndarray) -> np.ndarray:
    """Return for each band the value at which ``arcsinh(value / scale)`` turns logarithmic.

    Haze, shadow and snow scale reflectance more than they shift it, so errors are more uniform
    after this transform. Unlike a logarithm, it accepts zero and negative values.

    Parameters
    ----------
    values : ndarray of shape (time, band, pixel)
        Pixels in random order, since only the first ones are used.

    Returns
    -------
    ndarray of shape (band, 1)
    """
    magnitudes = np.abs(values[..., :_FIT_PIXEL_COUNT])
    is_valid = np.isfinite(magnitudes) & (magnitudes > 0)
    return _ARCSINH_SCALE_FACTOR * _compute_band_medians(magnitudes, is_valid, default=1)


def split_gaps(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `values` (time, band, pixel) into finite values and weights.

    Returns
    -------
    zero_filled : ndarray of shape (time, band, pixel)
        The values, with 0 in the gaps.
    is_clear : ndarray of shape (time, band or 1, pixel)
        1.0 where a value is finite and 0.0 elsewhere. It has one band if all bands share their
        gaps, which lets a solver factorise one system for all of them.
    """
    is_clear = np.isfinite(values)
    # Multiplying the bit patterns clears NaN too, and is quicker than np.where.
    zero_filled = (values.view(f"i{values.itemsize}") * is_clear).view(values.dtype)
    if (is_clear == is_clear[:, :1]).all():
        is_clear = is_clear[:, :1]
    return zero_filled, is_clear.astype(np.float32)


def compute_mean_squares(residuals: np.ndarray) -> np.ndarray:
    """Return the mean square over the bands of `residuals`, with shape (time, 1, pixel)."""
    return np.einsum("tbp,tbp->tp", residuals, residuals)[:, None] / residuals.shape[1]


def accumulate_recurrence(series: np.ndarray, factors: np.ndarray) -> None:
    """Apply ``series[t] += factors[t] * series[t - 1]`` in place, for increasing t."""
    scratch = np.empty_like(series[0])
    for previous, current, factor in zip(series[:-1], series[1:], factors[1:], strict=True):
        current += np.multiply(previous, factor, out=scratch)


def apply_in_batches(
    function: Callable[[np.ndarray], np.ndarray], values: np.ndarray
) -> np.ndarray:
    """Apply `function` to batches of pixels that are small enough to stay in the CPU cache.

    Parameters
    ----------
    function : callable
        Maps (time, band, pixel) to (..., pixel), and treats each pixel independently.
    values : ndarray of shape (time, band, pixel)
    """
    pixel_count = values.shape[-1]
    min_batch_size = max(_BATCH_VALUE_COUNT // values[..., 0].size, _MIN_BATCH_PIXEL_COUNT)
    batch_count = pixel_count // min_batch_size
    if batch_count <= 1:
        return function(values)
    batches = np.array_split(values, batch_count, axis=-1)
    return np.concatenate([function(np.ascontiguousarray(batch)) for batch in batches], axis=-1)


def _compute_band_medians(values: np.ndarray, where: np.ndarray, default: float) -> np.ndarray:
    """Return each band's median (band, 1) of the selected values, or `default` if it has none."""
    medians = np.full((values.shape[1], 1), default, np.float32)
    for band in range(values.shape[1]):
        if where[:, band].any():
            medians[band] = np.median(values[:, band][where[:, band]])
    return medians
