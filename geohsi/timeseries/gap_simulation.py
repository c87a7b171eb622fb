"""Simulated gaps in a sample of pixels, and prediction intervals from the errors in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from .series import SeriesSample
from .smoothing import accumulate_recurrence

MAX_DEPTH = 255  # days; deeper dates are treated as this deep
DEPTH_INDEX_COUNT = 2 * (MAX_DEPTH + 1)
_INFINITE_DISTANCE = 10**9  # days to the clear date that does not exist beyond each end

_PIXEL_COUNT = 384
_SCATTERED_FRACTION = 0.12
_MAX_GAP_DAYS = 120
_SPARSE_PIXEL_COUNT = 192

COVERAGE = 0.9  # of a prediction interval
# The knots at which error quantiles are estimated.
_INTERIOR_KNOTS, _EXTERIOR_KNOTS = (2, 8, 24, 64), (8, 32, 96, 192)  # days of depth
_COUNT_KNOTS = (0, 1, 3, 6)  # clear dates near a date's time of year
_COUNT_STEP = 0.25
# Every error has this much weight at every knot, so that a knot with no errors of its own has some.
_MIN_COUNT_WEIGHT, _MIN_DEPTH_WEIGHT = 1e-3, 1e-2

_VALIDATION_BLOCK_DAYS = 16
_VALIDATION_FRACTION = 0.15
_MIN_VALIDATION_DATE_COUNT = 3


@dataclass(frozen=True, eq=False)
class FillSample(SeriesSample):
    """The pixels on which a fill is fitted, in random order.

    Attributes
    ----------
    values : ndarray of shape (time, band, pixel)
        `observed` with NaN for the detected clouds and shadows, if the fill removes those.
    observed : ndarray of shape (time, band, pixel)
        The values as the series has them.
    """

    observed: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        """The rows and columns, as an array (2, pixel)."""
        return np.stack([self.rows, self.columns])


@dataclass(frozen=True, eq=False)
class SimulatedGaps:
    """Series with some dates hidden, and the values that an estimator should recover.

    Attributes
    ----------
    inputs, targets : ndarray of shape (time, band, pixel)
    is_hidden : ndarray of shape (time, pixel)
    days : ndarray of shape (time,)
    """

    inputs: np.ndarray
    targets: np.ndarray
    is_hidden: np.ndarray
    days: np.ndarray

    @cached_property
    def is_scored(self) -> np.ndarray:
        """The mask (time, band, pixel) of the hidden values in series that keep some value."""
        has_input = np.isfinite(self.inputs).any(axis=0)
        return self.is_hidden[:, None] & np.isfinite(self.targets) & has_input

    @cached_property
    def depth_indexes(self) -> np.ndarray:
        """The `compute_depth_indexes` (time, pixel) of the inputs."""
        return compute_depth_indexes(self.inputs, self.days)


@dataclass(frozen=True, eq=False)
class ErrorQuantiles:
    """The 90th percentile of normalised absolute errors, given how much is known of a pixel.

    Errors grow with the depth in a gap, and as the pixel has fewer clear dates at that time of
    year.

    Attributes
    ----------
    table : ndarray of shape (band, count index, depth index)
    """

    table: np.ndarray

    @classmethod
    def fit(
        cls, errors: np.ndarray, clear_counts: np.ndarray, depth_indexes: np.ndarray, span_days: int
    ) -> Self:
        """Estimate weighted quantiles at the knots, and interpolate between them.

        Parameters
        ----------
        errors : ndarray of shape (example, band)
            Normalised absolute errors; NaN where a band was not scored.
        clear_counts : ndarray of shape (example, band)
            From `SeasonalDecomposition.count_clear_dates`.
        depth_indexes : ndarray of shape (example,)
            From `compute_depth_indexes`.
        span_days : int
            The length of the series, which no simulated gap can exceed.
        """
        counts = np.arange(0, _COUNT_KNOTS[-1] + _COUNT_STEP, _COUNT_STEP)
        count_basis = _build_hat_basis(counts, _COUNT_KNOTS)
        depth_basis = build_depth_basis(_INTERIOR_KNOTS, _EXTERIOR_KNOTS)
        depth_weights = depth_basis[:, depth_indexes] + _MIN_DEPTH_WEIGHT
        # A band with no error, as in a series of one date, keeps an infinite interval.
        table = np.full((errors.shape[1], len(counts), DEPTH_INDEX_COUNT), np.inf, "f4")
        for band in np.flatnonzero(np.isfinite(errors).any(axis=0)):
            count_indexes = _compute_count_indexes(clear_counts[:, band])
            weights = (count_basis[:, None, count_indexes] + _MIN_COUNT_WEIGHT) * depth_weights
            quantiles = _compute_weighted_quantiles(errors[:, band], weights)
            # On each side of the depth basis, an interval never narrows as the depth grows.
            by_side = quantiles.reshape(len(_COUNT_KNOTS), 2, -1)
            monotonic = np.maximum.accumulate(by_side, axis=-1).reshape(quantiles.shape)
            table[band] = count_basis.T @ monotonic @ depth_basis
        # Deeper than any simulated gap, the error is taken to grow like a random walk's.
        depths = np.arange(DEPTH_INDEX_COUNT) % (MAX_DEPTH + 1)
        table *= np.sqrt(np.maximum(depths / max(span_days, 1), 1))
        return cls(table)

    def look_up(self, clear_counts: np.ndarray, depth_indexes: np.ndarray) -> np.ndarray:
        """Return the quantile (time, band, pixel) for each value of some series.

        Parameters
        ----------
        clear_counts : ndarray of shape (time, band or 1, pixel)
        depth_indexes : ndarray of shape (time, pixel)
        """
        bands = np.arange(len(self.table))[:, None]
        return self.table[bands, _compute_count_indexes(clear_counts), depth_indexes[:, None]]


def simulate_gaps(sample: FillSample, seed: int) -> SimulatedGaps:
    """Hide scattered dates of each pixel, and either one long gap or all from some date on.

    Each pixel gets its own gaps. All pixels of a date share its haze, so one gap for all would be
    a single example.
    """
    rng = np.random.default_rng(seed)
    elapsed_days = (sample.days - sample.days[0])[:, None]
    span_days = np.ptp(sample.days)
    centres, lengths = rng.random((2, _PIXEL_COUNT))
    gap_days = lengths * min(_MAX_GAP_DAYS, span_days / 3)
    is_in_gap = np.abs(elapsed_days - centres * span_days) < gap_days / 2
    is_after_cutoff = elapsed_days > span_days * (0.6 + 0.4 * centres)
    is_truncated = np.arange(_PIXEL_COUNT) % 3 == 0
    is_scattered = rng.random(is_in_gap.shape) < _SCATTERED_FRACTION
    return _hide_dates(sample, np.where(is_truncated, is_after_cutoff, is_in_gap) | is_scattered)


def simulate_sparse_series(sample: FillSample, seed: int) -> SimulatedGaps:
    """Keep up to a third of each pixel's clear dates: random, consecutive or in one season."""
    rng = np.random.default_rng(seed)
    pixels = np.arange(_SPARSE_PIXEL_COUNT)
    is_clear = np.isfinite(sample.values.take(pixels, axis=-1, mode="wrap")).any(axis=1)
    centres = sample.days[0] + rng.random(len(pixels)) * np.ptp(sample.days)
    distances = np.abs(sample.days[:, None] - centres)
    seasonal_distances = np.abs((distances + 182) % 365 - 182)
    sort_keys = np.choose(pixels % 3, [rng.random(is_clear.shape), distances, seasonal_distances])
    ranks = np.where(is_clear, sort_keys, np.inf).argsort(axis=0).argsort(axis=0)
    max_kept_counts = (is_clear.sum(axis=0) / 3).clip(min=1)
    kept_counts = np.floor(max_kept_counts ** rng.random(len(pixels)))  # log-uniform
    return _hide_dates(sample, ranks >= kept_counts)


def select_validation_dates(days: np.ndarray, clear_fractions: np.ndarray) -> np.ndarray:
    """Select the dates that pretraining never uses as targets.

    They depend on the calendar alone, so they are also a fair test of a model trained earlier.

    Parameters
    ----------
    days : ndarray of shape (time,)
        Days since 1970.
    clear_fractions : ndarray of shape (time,)

    Returns
    -------
    ndarray of shape (time,)
        All False if fewer than three clear dates, or more than half of them, would be selected.
    """
    # Multiples of the golden ratio spread the selected blocks evenly over any span.
    blocks = days // _VALIDATION_BLOCK_DAYS
    is_selected = blocks * (np.sqrt(5) - 1) / 2 % 1 < _VALIDATION_FRACTION
    is_clear = clear_fractions > 0
    if _MIN_VALIDATION_DATE_COUNT <= (is_selected & is_clear).sum() <= is_clear.sum() / 2:
        return is_selected
    return np.zeros(len(days), bool)


def compute_depth_indexes(values: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Compute how deep in a gap each date lies, as an index into a table of depths.

    Between clear dates that are a and b days away, the depth is ``a * b / (a + b)``, like the
    variance of a Brownian bridge. Beyond the first or last clear date it is the distance to that
    date, and the index is offset by ``MAX_DEPTH + 1``.

    Parameters
    ----------
    values : ndarray of shape (time, band, pixel)
    days : ndarray of shape (time,)

    Returns
    -------
    ndarray of shape (time, pixel)
        Integers below `DEPTH_INDEX_COUNT`; 0 where any band is clear.
    """
    is_missing = (~np.isfinite(values).any(axis=1)).astype(np.float32)
    steps = np.diff(days, prepend=-_INFINITE_DISTANCE, append=_INFINITE_DISTANCE)
    steps = steps.astype(np.float32)[:, None]
    days_before, days_after = is_missing * steps[:-1], is_missing * steps[1:]
    accumulate_recurrence(days_before, is_missing)
    accumulate_recurrence(days_after[::-1], is_missing[::-1])
    gap_days = days_before + days_after
    depths = np.minimum(days_before * days_after / (gap_days + np.float32(1e-9)), MAX_DEPTH)
    is_extrapolated = gap_days > _INFINITE_DISTANCE / 2
    return (depths.round() + np.float32(MAX_DEPTH + 1) * is_extrapolated).astype(np.intp)


def build_depth_basis(interior_knots: Sequence[int], exterior_knots: Sequence[int]) -> np.ndarray:
    """Return the basis (knot, depth index) that interpolates between knots, in days of depth.

    The interior knots are for gaps between clear dates, and the exterior ones for extrapolation.
    """
    depths = np.arange(MAX_DEPTH + 1)
    interior = _build_hat_basis(depths, interior_knots)
    exterior = _build_hat_basis(depths, exterior_knots)
    return np.block([[interior, np.zeros_like(interior)], [np.zeros_like(exterior), exterior]])


def _build_hat_basis(points: np.ndarray, knots: Sequence[int]) -> np.ndarray:
    """Return the weights (knot, point) of linear interpolation on the scale of ``log1p``."""
    rows = [np.interp(np.log1p(points), np.log1p(knots), unit) for unit in np.eye(len(knots))]
    return np.array(rows, np.float32)


def _hide_dates(sample: FillSample, is_hidden: np.ndarray) -> SimulatedGaps:
    """Hide `is_hidden` (time, pixel) in the sample's first pixels, repeated if they are too few."""
    pixels = np.arange(is_hidden.shape[1])
    inputs = np.where(is_hidden[:, None], np.nan, sample.values.take(pixels, axis=-1, mode="wrap"))
    # Brief snow that was taken for cloud is still a value that a fill should come close to.
    targets = sample.observed.take(pixels, axis=-1, mode="wrap")
    return SimulatedGaps(inputs, targets, is_hidden, sample.days)


def _compute_count_indexes(clear_counts: np.ndarray) -> np.ndarray:
    """Round `clear_counts` to indexes into the count axis of `ErrorQuantiles.table`."""
    return (clear_counts.clip(0, _COUNT_KNOTS[-1]) / _COUNT_STEP).round().astype(np.intp)


def _compute_weighted_quantiles(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the `COVERAGE` quantile of the finite `errors` for each row of `weights`."""
    order = np.argsort(errors)[: np.isfinite(errors).sum()]
    cumulative = np.cumsum(weights[..., order], axis=-1, dtype=np.float64)
    return errors[order][(cumulative >= COVERAGE * cumulative[..., -1:]).argmax(axis=-1)]
