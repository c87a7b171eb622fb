"""Monitoring: a sequential test of new observations against the seasonal curve of the history.

An alert is a run of observations that depart from the curve in the same direction.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from .harmonic_regression import (
    INTERANNUAL_VARIANCES,
    HarmonicDesign,
    HarmonicFit,
    Observations,
    count_independent_bands,
    sum_band_products,
)

_ITERATION_COUNT = 3
# These are in standard deviations, as the root mean square over the bands.
_MIN_DEPARTURE = 1.0  # of an observation that starts or continues a run
_MAX_DEPARTURE = 3.0  # larger ones are clipped, so that one cloud cannot dominate a run

_MAX_MISS_COUNT = 2  # this many consecutive observations that do not continue a run end it
_MIN_CONFIRMING_COUNT = 4  # observations in a confirmed run


class AlertStatus(IntEnum):
    """The state of a pixel after the last date."""

    STABLE = 0
    PROVISIONAL = 1
    CONFIRMED = 2


@dataclass(frozen=True, eq=False)
class Alerts:
    """The first confirmed run of each pixel, or else the run that is open at the last date.

    Attributes
    ----------
    statuses : ndarray of shape (pixel,)
        Values of `AlertStatus`.
    days : ndarray of shape (2, pixel)
        The dates on which the alert began and was confirmed, in days since 1970, or NaN.
    scores : ndarray of shape (pixel,)
        The run's mean departure in standard errors, or 0 if there is no run.
    magnitudes : ndarray of shape (pixel, band)
        The alert's mean departure in original units, or NaN.
    """

    statuses: np.ndarray
    days: np.ndarray
    scores: np.ndarray
    magnitudes: np.ndarray


def find_alerts(
    observations: Observations,
    design: HarmonicDesign,
    history_weights: np.ndarray,
    history_length: int,
    threshold: float,
    min_duration: int,
) -> Alerts:
    """Test the dates after the first `history_length` against a fit to the history.

    Parameters
    ----------
    observations, design
        The series, and the regressors at their dates.
    history_weights : ndarray of shape (pixel, time)
        The weights of the fit, which are 0 on the new dates.
    threshold
        The score from which a run is an alert.
    min_duration
        The number of days after which an alert is confirmed.
    """
    days = observations.days
    fit = HarmonicFit.fit(design, observations.values, history_weights, _ITERATION_COUNT)
    # The curve's own variance is large in a season that the history did not observe.
    covariance = fit.covariance.astype(np.float32)
    variances = fit.variances + covariance.reshape(len(covariance), -1) @ design.term_products.T
    band_count = count_independent_bands(fit.residuals)
    departures = fit.residuals / np.sqrt(band_count * variances)[:, None]
    sizes = np.sqrt(sum_band_products(departures, departures))
    clipping_factors = _MAX_DEPARTURE / sizes.clip(min=_MAX_DEPARTURE)
    departures *= clipping_factors[:, None]
    weights = np.sqrt(observations.interval_weights) * ~observations.is_snow

    runs = _Runs(*departures.shape[:2])
    for index in range(history_length, len(days)):
        runs.update(departures[..., index].T, weights[:, index], days[index])
        runs.confirm(threshold, min_duration)

    scores = runs.compute_scores()
    statuses = np.where(scores >= threshold, AlertStatus.PROVISIONAL, AlertStatus.STABLE)
    statuses[runs.is_confirmed] = AlertStatus.CONFIRMED
    is_in_run = (days >= runs.first_days[:, None]) & (days <= runs.last_days[:, None])
    run_weights = weights * clipping_factors * is_in_run
    magnitudes = observations.convert_mean_departure(fit.departures, run_weights)
    has_alert = statuses != AlertStatus.STABLE
    magnitudes[~has_alert] = np.nan
    alert_days = np.where([has_alert, runs.is_confirmed], [runs.first_days, runs.last_days], np.nan)
    return Alerts(statuses, alert_days, scores, magnitudes)


class _Runs:
    """The current run of each pixel. A pixel without one has a total weight of 0."""

    def __init__(self, pixel_count: int, band_count: int) -> None:
        self.sums = np.zeros((band_count, pixel_count), np.float32)
        self.total_weights = np.zeros(pixel_count, np.float32)
        self.hit_counts, self.miss_counts = np.zeros((2, pixel_count), int)
        self.first_days, self.last_days = np.zeros((2, pixel_count), int)
        self.is_confirmed = np.zeros(pixel_count, bool)

    def update(self, departures: np.ndarray, weights: np.ndarray, day: int) -> None:
        """Add one date's `departures` (band, pixel). A confirmed run no longer changes."""
        is_observed = (weights > 0) & ~self.is_confirmed
        projections = (departures * self.sums).sum(axis=0)
        is_hit = is_observed & (projections > _MIN_DEPARTURE * _compute_norms(self.sums))
        self.miss_counts = (self.miss_counts + is_observed) * ~is_hit

        # One miss ends a run of one observation, which was probably a cloud.
        is_open = self.miss_counts < np.minimum(self.hit_counts, _MAX_MISS_COUNT)
        is_start = is_observed & ~is_open & (_compute_norms(departures) > _MIN_DEPARTURE)
        weights = weights * (is_start | (is_open & is_observed))
        self.sums = self.sums * is_open + departures * weights
        self.total_weights = self.total_weights * is_open + weights
        self.hit_counts = self.hit_counts * is_open + (is_hit | is_start)
        self.miss_counts[is_start] = 0
        self.first_days[is_start] = day
        self.last_days[is_hit | is_start] = day

    def confirm(self, threshold: float, min_duration: int) -> None:
        """Mark the runs that have lasted for `min_duration` days, and reach `threshold`."""
        has_lasted = self.last_days - self.first_days >= min_duration
        is_supported = (self.hit_counts >= _MIN_CONFIRMING_COUNT) & (self.miss_counts == 0)
        self.is_confirmed |= has_lasted & is_supported & (self.compute_scores() >= threshold)

    def compute_scores(self) -> np.ndarray:
        """Return the norm of each run's mean departure, divided by its standard error."""
        variances = self.total_weights + INTERANNUAL_VARIANCES[0] * self.total_weights**2
        return _compute_norms(self.sums) / np.sqrt(variances + 1e-9)


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.vector_norm(vectors, axis=0)
