"""The strongest lasting break in each pixel's seasonal curve.

The difference between the mean residuals before and after each date proposes a break. Two steps
then alternate: a robust regression with a shift at the break, and the posterior of the break's date
under that regression. All three use only the years around the break, so a clearing that regrows is
found in a long series too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from .harmonic_regression import (
    DEGREES_OF_FREEDOM,
    INDEPENDENT_INTERVAL_DAYS,
    INTERANNUAL_VARIANCES,
    TERM_ORDERS,
    TERM_PENALTIES,
    YEAR_DAYS,
    HarmonicDesign,
    HarmonicFit,
    Observations,
    compute_robust_weights,
    count_independent_bands,
    fit_whitening,
    invert_cholesky_factor,
    invert_gram,
    sum_band_products,
)

# The days before and after a date that are used. Whole years cancel any seasonal misfit.
_SEARCH_WINDOW = (2 * YEAR_DAYS, YEAR_DAYS)
_FIT_WINDOW = (3 * YEAR_DAYS, 2 * YEAR_DAYS)
_SEARCH_STEP_DAYS = 60
_MIN_REFINED_FRACTION = 0.7  # of the threshold; refinement rarely raises a lower score to it

# The ridge penalties of the terms that shift at a break: the constant and the first harmonic.
_SHIFT_PENALTIES = np.array([0.01, 0.5, 0.5])
# A departure of this many standard deviations per band towards the new curve counts as changed,
# however far that curve is. A gradual change is thus dated at its onset, not at its midpoint.
_ONSET_DEVIATIONS = 2
# Divides the log-likelihood of a date, since consecutive residuals are correlated.
_POSTERIOR_TEMPERATURE = 2.5
_DATE_QUANTILES = (0.5, 0.05, 0.95)
_MAX_ROUNDING_DAYS = 30  # a date moves forward to the next clear date, if that is this near

_MIN_SUPPORT = 0.25  # the log-likelihood ratio from which an observation adds to a state's duration
_MAX_DAYS_PER_VOTE = 60


@dataclass(frozen=True, eq=False)
class Breakpoints:
    """The strongest lasting break of each pixel. All but `scores` are NaN where there is none.

    Attributes
    ----------
    days : ndarray of shape (3, pixel)
        The date of the break and the ends of its 90 % credible interval, in days since 1970.
    scores : ndarray of shape (pixel,)
        The size of the shift in standard errors, as the root mean square over the bands.
    magnitudes : ndarray of shape (pixel, band)
        The mean departure from the old curve in the year after the break, in original units.
    """

    days: np.ndarray
    scores: np.ndarray
    magnitudes: np.ndarray


def find_breakpoints(
    observations: Observations, design: HarmonicDesign, threshold: float, min_duration: int
) -> Breakpoints:
    """Find the strongest lasting break of each pixel.

    Parameters
    ----------
    observations, design
        The series, and the regressors at their dates.
    threshold
        The score from which a shift is a break.
    min_duration
        The number of days for which both the old and the new state must be observed.
    """
    days, values, weights = observations.days, observations.values, observations.weights
    baseline = HarmonicFit.fit(design, values, weights, iteration_count=1)
    weights = weights * baseline.robust_weights
    proposed_days = _search_break(baseline.residuals, weights, days, min_duration)
    fit = _ShiftFit.fit(observations, design, weights, proposed_days)

    scores = fit.compute_scores()
    break_days = np.full((len(_DATE_QUANTILES), len(values)), np.nan)
    magnitudes = np.full(values.shape[:2], np.nan)
    # Most pixels are stable, and skipping their refinement halves the time.
    pixels = np.flatnonzero(scores >= _MIN_REFINED_FRACTION * threshold)
    if len(pixels):
        candidates = observations.select_pixels(pixels)
        refined = _refine_breaks(candidates, design, fit.select_pixels(pixels), min_duration)
        scores[pixels], is_break = refined.scores, refined.scores >= threshold
        break_days[:, pixels[is_break]] = refined.days[:, is_break]
        magnitudes[pixels[is_break]] = refined.magnitudes[is_break]
    return Breakpoints(break_days, scores, magnitudes)


@dataclass(frozen=True, eq=False)
class _ShiftFit:
    """A harmonic regression whose leading terms shift at a given date.

    Attributes
    ----------
    departures : ndarray of shape (pixel, band, time)
        The observations less the old curve, also after the break.
    whitening : ndarray of shape (pixel, band, band)
    shift : ndarray of shape (pixel, term, band)
        The change of the coefficients, whitened.
    shift_covariance : ndarray of shape (pixel, term, term)
    is_after, is_in_window : ndarray of shape (pixel, time)
        Whether each date follows the break, and whether it is near enough to be fitted.
    """

    departures: np.ndarray
    whitening: np.ndarray
    shift: np.ndarray
    shift_covariance: np.ndarray
    is_after: np.ndarray
    is_in_window: np.ndarray

    @classmethod
    def fit(
        cls,
        observations: Observations,
        design: HarmonicDesign,
        weights: np.ndarray,
        break_days: np.ndarray,
    ) -> Self:
        """Fit by least squares, with `weights` (pixel, time) and `break_days` (pixel,)."""
        offsets = observations.days.astype(np.float32) - break_days.astype(np.float32)[:, None]
        is_in_window = (offsets >= -_FIT_WINDOW[0]) & (offsets < _FIT_WINDOW[1])
        is_after = offsets >= 0
        values, weights, step = (
            observations.values,
            weights * is_in_window,
            is_after.astype(np.float32),
        )
        coefficients, shift, covariance = _solve_shift_model(design, values, weights, step)
        departures = values - design.evaluate(coefficients)
        residuals = departures - design.evaluate(shift) * step[:, None]
        whitening = fit_whitening(residuals, weights, len(TERM_ORDERS) + len(_SHIFT_PENALTIES))
        return cls(departures, whitening, shift @ whitening.mT, covariance, is_after, is_in_window)

    def select_pixels(self, pixels: np.ndarray) -> Self:
        """Return the fit of the pixels with these indexes."""
        return type(self)(*(getattr(self, field.name)[pixels] for field in fields(self)))

    def compute_scores(self) -> np.ndarray:
        """Return the root of the shift's Wald statistic per band, of shape (pixel,)."""
        inverse_factor = invert_cholesky_factor(
            self.shift_covariance, INTERANNUAL_VARIANCES[:, None]
        )
        norms = np.linalg.matrix_norm(inverse_factor @ self.shift)
        return norms / np.sqrt(count_independent_bands(self.departures))

    def compare_states(
        self, design: HarmonicDesign, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each observation's log-likelihood ratio for the new state, and robust weight.

        Both have the shape (pixel, time), and the ratios are 0 outside the window.
        """
        band_count = count_independent_bands(self.departures)
        departures, shifts = self.whitening @ self.departures, design.evaluate(self.shift)
        old_distances = sum_band_products(departures, departures)
        shift_sizes = np.sqrt(sum_band_products(shifts, shifts) + 1e-12)
        projections = sum_band_products(departures, shifts) / shift_sizes
        orthogonal_distances = np.abs(old_distances - projections**2)

        distances = orthogonal_distances + (projections - shift_sizes * self.is_after) ** 2
        variances = design.compute_seasonal_variances(
            distances, weights * self.is_in_window, band_count
        )
        robust_weights = compute_robust_weights(distances / variances, band_count) / variances

        onsets = _ONSET_DEVIATIONS * np.sqrt(band_count * variances)
        nearest = np.minimum(np.maximum(projections, onsets), shift_sizes)
        new_distances = orthogonal_distances + (projections - nearest) ** 2
        spreads = DEGREES_OF_FREEDOM * variances
        log_ratios = np.log((spreads + old_distances) / (spreads + new_distances))
        log_ratios *= (DEGREES_OF_FREEDOM + band_count) / 2
        return log_ratios * self.is_in_window, robust_weights


def _refine_breaks(
    observations: Observations, design: HarmonicDesign, fit: _ShiftFit, min_duration: int
) -> Breakpoints:
    """Date each break under `fit`, fit again, and date it again. No break is discarded."""
    days, weights = observations.days, observations.weights
    log_ratios, robust_weights = fit.compare_states(design, weights)
    (break_days,) = _compute_date_quantiles(observations, log_ratios, fit.is_in_window, [0.5])
    fit = _ShiftFit.fit(observations, design, weights * robust_weights, break_days)
    log_ratios, robust_weights = fit.compare_states(design, weights)
    break_days, earliest_days, latest_days = _compute_date_quantiles(
        observations, log_ratios, fit.is_in_window, _DATE_QUANTILES
    )

    is_after = days >= break_days[:, None]
    is_lasting = (
        _compute_durations(log_ratios, weights * fit.is_in_window, is_after, days) >= min_duration
    )
    is_first_year = is_after & (days < break_days[:, None] + YEAR_DAYS)
    first_year_weights = weights * robust_weights.clip(max=1) * is_first_year
    magnitudes = observations.convert_mean_departure(fit.departures, first_year_weights)

    next_clear_days = days[(is_after & observations.is_clear).argmax(axis=1)]
    is_near = np.abs(next_clear_days - break_days) <= _MAX_ROUNDING_DAYS
    break_days = np.where(is_near, next_clear_days, break_days)
    all_days = np.stack([break_days, earliest_days, np.maximum(latest_days, break_days)])
    return Breakpoints(all_days, fit.compute_scores() * is_lasting, magnitudes)


def _solve_shift_model(
    design: HarmonicDesign, values: np.ndarray, weights: np.ndarray, step: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the old coefficients and the shift, as (pixel, term, band), and its covariance."""
    gram, moments = design.compute_normal_equations(values, weights)
    later_gram, later_moments = design.compute_normal_equations(values, weights * step)
    term_count, shift_count = len(TERM_ORDERS), len(_SHIFT_PENALTIES)
    cross_gram = later_gram[:, :shift_count]
    gram = np.block([[gram, cross_gram.mT], [cross_gram, cross_gram[..., :shift_count]]])
    moments = np.concatenate([moments, later_moments[:, :shift_count]], axis=1)
    covariance = invert_gram(gram, np.concatenate([TERM_PENALTIES, _SHIFT_PENALTIES]))
    coefficients, shift = np.split(covariance @ moments, [term_count], axis=1)
    return coefficients, shift, covariance[:, term_count:, term_count:]


def _search_break(
    residuals: np.ndarray, weights: np.ndarray, days: np.ndarray, min_duration: int
) -> np.ndarray:
    """Return the day (pixel,) with the largest two-sample statistic of the whitened `residuals`."""
    margin = min(min_duration, (days[-1] - days[0]) // 2)
    candidates = np.arange(days[0] + margin, days[-1] - margin + 1, _SEARCH_STEP_DAYS)
    offsets = days[:, None] - candidates
    is_before = (offsets < 0) & (offsets >= -_SEARCH_WINDOW[0])
    is_after = (offsets >= 0) & (offsets < _SEARCH_WINDOW[1])
    weighted = (residuals * weights[:, None]).reshape(-1, len(days))

    means, inverse_weights = [], []
    for window in (is_before.astype(np.float32), is_after.astype(np.float32)):
        inverse_weight = 1 / (weights @ window + 1e-3)
        sums = (weighted @ window).reshape(len(weights), -1, len(candidates))
        means.append(sums * inverse_weight[:, None])
        inverse_weights.append(inverse_weight)
    differences = means[1] - means[0]
    statistics = sum_band_products(differences, differences) / sum(inverse_weights)
    return candidates[statistics.argmax(axis=1)]


def _compute_date_quantiles(
    observations: Observations,
    log_likelihood_ratios: np.ndarray,
    is_in_window: np.ndarray,
    probabilities: Sequence[float],
) -> list[np.ndarray]:
    """Return quantiles (pixel,) of the day of the break, under a prior that is uniform in time."""
    days = observations.days
    # Dense dates say little more about the size of a shift, but they do about its date.
    evidence = log_likelihood_ratios * np.sqrt(observations.interval_weights)
    # A break in the interval that ends at a date forgoes the evidence of all earlier dates.
    log_posterior = (evidence - evidence.cumsum(axis=1)) / _POSTERIOR_TEMPERATURE
    log_posterior -= log_posterior.max(axis=1, keepdims=True)
    intervals = np.diff(days, prepend=days[0] - 1)
    # The limit avoids denormal numbers, which are slow.
    masses = np.exp(log_posterior.clip(min=-50)) * is_in_window * intervals.astype(np.float32)
    cumulative = masses.cumsum(axis=1)

    pixels, quantiles = np.arange(len(evidence)), []
    for probability in probabilities:
        targets = probability * cumulative[:, -1]
        indexes = (cumulative >= targets[:, None]).argmax(axis=1)
        fractions = (cumulative[pixels, indexes] - targets) / (masses[pixels, indexes] + 1e-30)
        quantiles.append(days[indexes] - (fractions * intervals[indexes]).astype(int))
    return quantiles


def _compute_durations(
    log_likelihood_ratios: np.ndarray, weights: np.ndarray, is_after: np.ndarray, days: np.ndarray
) -> np.ndarray:
    """Return the net number of days (pixel,) that support the state with the shorter support."""
    support = np.where(is_after, log_likelihood_ratios, -log_likelihood_ratios)
    votes = (support - _MIN_SUPPORT).clip(-1, 1) * weights
    new_state = (votes * is_after).sum(axis=1)
    old_state = votes.sum(axis=1) - new_state
    # In a sparse series, such as annual composites, an observation represents more days.
    typical_interval = np.median(np.diff(days))
    days_per_vote = np.clip(typical_interval, INDEPENDENT_INTERVAL_DAYS, _MAX_DAYS_PER_VOTE)
    return np.minimum(old_state, new_state) * days_per_vote
