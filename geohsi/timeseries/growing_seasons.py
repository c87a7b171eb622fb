"""Growing seasons of a vegetation index: the smooth curve, its peaks and its threshold crossings.

Throughout, `values` is float32 of shape (time, pixel) with NaN in its gaps, and `days` holds the
dates as increasing day numbers. Each pixel is treated independently.
"""

from dataclasses import dataclass
from enum import IntFlag
from typing import Self

import numpy as np

from .pixelwise import compute_clear_quantile
from .smoothing import WhittakerSolver, smooth_leave_one_out, split_gaps

STEP_DAYS = 4  # between the points of a curve

_BANDWIDTH_DAYS = 6.0

_MIN_AMPLITUDE = 0.1
_MIN_RELATIVE_AMPLITUDE = 0.25  # of the peak's value
_MIN_SIGNAL_TO_NOISE = 6.0
_DORMANT_FRACTION = 0.2  # of the time around a peak
# A peak that has a higher one this near is a second season only after a deep trough.
_SECOND_SEASON_DAYS = 270
_DEEP_TROUGH = 0.2
_RELATIVE_DEEP_TROUGH = 0.6  # of the peak's value

_PEAK_FRACTION = 0.9  # of the amplitude: the peak's date is midway between its two crossings
_MAX_LIMB_STEP_COUNT = 365 // STEP_DAYS
_BASE_WINDOW_DAYS = 92  # beyond half the amplitude; a sinusoid reaches its minimum there
_EDGE_DAYS = 24
_MAX_BASE_DIFFERENCE = 0.2  # of the amplitude


class SeasonQuality(IntFlag):
    """The bits of the quality flag. 0 is a complete season whose dates are well observed."""

    START_IN_GAP = 1
    PEAK_IN_GAP = 2
    END_IN_GAP = 4
    INCOMPLETE = 8
    NO_SEASON = 16
    TOO_FEW_DATES = 32


@dataclass(frozen=True)
class SeasonCriteria:
    """The arguments of `extract_phenology` that define a season."""

    threshold: float
    min_amplitude: float | None
    max_gap_days: float

    def compute_min_heights(
        self, peak_values: np.ndarray, noise: np.ndarray, is_second: np.ndarray
    ) -> np.ndarray:
        """Return how far each peak must rise above its surroundings to be a season."""
        if self.min_amplitude is not None:
            return np.full_like(peak_values, self.min_amplitude)
        deep_troughs = np.minimum(_DEEP_TROUGH, _RELATIVE_DEEP_TROUGH * peak_values)
        heights = np.maximum(_MIN_SIGNAL_TO_NOISE * noise, deep_troughs * is_second)
        # Between sparse dates a crop's own growth counts as noise, hence the upper bound.
        heights = heights.clip(_MIN_AMPLITUDE, _DEEP_TROUGH)
        return np.maximum(heights, _MIN_RELATIVE_AMPLITUDE * peak_values)


@dataclass(frozen=True, eq=False)
class Seasons:
    """The seasons of some pixels, in order of pixel and then date. Each array is (season,).

    Attributes
    ----------
    pixels
        The index of each season's pixel.
    start, peak, end
        Day numbers, or NaN beyond the series.
    maximum
        The day on which the curve is highest, which exists even where `peak` does not.
    amplitude, integral
        The height of the curve above its base, and its area above it from `start` to `end`.
    quality
        `SeasonQuality` bits.
    """

    pixels: np.ndarray
    start: np.ndarray
    peak: np.ndarray
    end: np.ndarray
    maximum: np.ndarray
    amplitude: np.ndarray
    integral: np.ndarray
    quality: np.ndarray


def find_seasons(values: np.ndarray, days: np.ndarray, criteria: SeasonCriteria) -> Seasons:
    """Find and measure the seasons of each pixel.

    Parameters
    ----------
    values : ndarray of shape (time, pixel)
        A screened vegetation index. Each pixel has several clear dates.
    days : ndarray of shape (time,)
    criteria : SeasonCriteria
    """
    clear_days = _ClearDays.from_values(values, days)
    curves, noise = fit_curves(values, days)
    pixels, steps = _find_peaks(curves, noise, criteria)
    maxima, maximum_days = curves[pixels, steps], days[0] + STEP_DAYS * steps

    first_days, last_days = clear_days.get_span(pixels)
    rise = _Limbs.from_peaks(curves, pixels, steps, -1, maximum_days - first_days)
    fall = _Limbs.from_peaks(curves, pixels, steps, 1, last_days - maximum_days)
    # Where the series ends before the curve reaches its base, the other side's base stands in.
    is_rise_cut, is_fall_cut = rise.is_cut_off(fall), fall.is_cut_off(rise)
    rise_bases = np.where(is_rise_cut, fall.minima, rise.minima)
    fall_bases = np.where(is_fall_cut, rise.minima, fall.minima)
    bases = (rise_bases + fall_bases) / 2
    amplitude = maxima - bases

    start = maximum_days - rise.find_crossings(rise_bases, criteria.threshold)
    end = maximum_days + fall.find_crossings(fall_bases, criteria.threshold)
    peak_fraction = max(_PEAK_FRACTION, criteria.threshold)
    days_before = rise.find_crossings(rise_bases, peak_fraction)
    days_after = fall.find_crossings(fall_bases, peak_fraction)
    peak = maximum_days + (days_after - days_before) / 2
    integral = _integrate_curves(curves, pixels, start - days[0], end - days[0]) - bases * (
        end - start
    )

    is_steep = rise.is_steep_at_edge(amplitude) | fall.is_steep_at_edge(amplitude)
    quality = SeasonQuality.INCOMPLETE * (is_rise_cut | is_fall_cut | is_steep)
    for dates, flag in zip((start, peak, end), SeasonQuality, strict=False):
        quality |= flag * (clear_days.measure_gaps(pixels, dates) > criteria.max_gap_days)

    # A curve that still climbs at an end of the series has an unknown amplitude.
    is_level = rise.is_level_at_edge(fall, amplitude) & fall.is_level_at_edge(rise, amplitude)
    is_season = np.isfinite(peak) | is_level
    fields = pixels, start, peak, end, maximum_days, amplitude, integral, quality
    return Seasons(*(field[is_season] for field in fields))


def fit_curves(values: np.ndarray, days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Smooth `values` with a Whittaker smoother.

    Returns
    -------
    curves : ndarray of shape (pixel, step)
        The smooth values every `STEP_DAYS` from the first date on.
    noise : ndarray of shape (pixel,)
        The median absolute leave-one-out residual.
    """
    zero_filled, is_clear = split_gaps(values[:, None])
    clear_counts = np.isfinite(values).sum(axis=0)
    # Weights in days make the smoother's bandwidth independent of how often a pixel is observed.
    weights = is_clear * ((days[-1] - days[0]) / clear_counts).astype(np.float32)
    strength = _BANDWIDTH_DAYS**2
    smoothed = WhittakerSolver(weights, days, strength).solve(zero_filled)[:, 0]
    predicted = smooth_leave_one_out(zero_filled, weights, days, strength)[:, 0]
    noise = compute_clear_quantile(np.abs(values - predicted), 0.5)

    curve_days = np.arange(days[0], days[-1] + STEP_DAYS, STEP_DAYS)
    positions = np.interp(curve_days, days, np.arange(len(days)))
    earlier = positions.astype(int).clip(max=len(days) - 2)
    fractions = (positions - earlier).astype(np.float32)[:, None]
    curves = smoothed[earlier] * (1 - fractions) + smoothed[earlier + 1] * fractions
    return curves.T.copy(), noise


def _find_peaks(
    curves: np.ndarray, noise: np.ndarray, criteria: SeasonCriteria
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel and the step of each prominent peak, including any at a curve's ends."""
    from scipy.signal import find_peaks

    # One call handles all curves. NaN separates them, and -inf lets an end be a peak.
    pixel_count, step_count = curves.shape
    padded = np.empty((pixel_count, step_count + 4))
    padded[:, [0, -1]], padded[:, [1, -2]] = np.nan, -np.inf
    # The ramp breaks ties, since two equal peaks would both count as prominent.
    padded[:, 2:-2] = curves * (1 + 1e-12 * np.arange(step_count))
    min_prominence = criteria.min_amplitude or _MIN_AMPLITUDE
    indexes, properties = find_peaks(
        padded.ravel(), prominence=min_prominence, wlen=2 * _MAX_LIMB_STEP_COUNT
    )
    pixels, steps = np.divmod(indexes - 2, padded.shape[1])
    peak_values = curves[pixels, steps]

    only_peaks = np.full_like(curves, -np.inf)
    only_peaks[pixels, steps] = peak_values
    radius = _SECOND_SEASON_DAYS // STEP_DAYS
    windows = (steps[:, None] + np.arange(-radius, radius + 1)).clip(0, step_count - 1)
    is_second = only_peaks[pixels[:, None], windows].max(axis=1) > peak_values
    # A trough counts only down to a level that lasts, since a run of missed clouds makes one too.
    rank = int(_DORMANT_FRACTION * windows.shape[1])
    dormant_values = np.partition(curves[pixels[:, None], windows], rank)[:, rank]
    heights = np.minimum(properties["prominences"], peak_values - dormant_values)
    is_kept = heights >= criteria.compute_min_heights(peak_values, noise[pixels], is_second)
    return pixels[is_kept], steps[is_kept]


@dataclass(frozen=True, eq=False)
class _Limbs:
    """One side of each peak: the curve from the peak down to its minimum before the next peak.

    Attributes
    ----------
    values : ndarray of shape (peak, step)
        The curve at each distance from the peak, held constant beyond its minimum.
    minima, minimum_distances, edge_distances : ndarray of shape (peak,)
        The minimum, and the days from the peak to it and to the pixel's outermost clear date. The
        last is infinite if another peak lies between.
    """

    values: np.ndarray
    minima: np.ndarray
    minimum_distances: np.ndarray
    edge_distances: np.ndarray

    @classmethod
    def from_peaks(
        cls,
        curves: np.ndarray,
        pixels: np.ndarray,
        steps: np.ndarray,
        direction: int,
        edge_distances: np.ndarray,
    ) -> Self:
        """Cut out the side in `direction`, which is -1 for the rise and 1 for the fall."""
        neighbours = np.roll(np.arange(len(pixels)), -direction)
        neighbour_distances = direction * (steps[neighbours] - steps)
        has_neighbour = (pixels[neighbours] == pixels) & (neighbour_distances > 0)
        edge_step_counts = np.ceil(edge_distances.clip(0) / STEP_DAYS).astype(int)
        lengths = np.where(has_neighbour, neighbour_distances, edge_step_counts)

        distances = np.arange(_MAX_LIMB_STEP_COUNT)
        offsets = direction * np.minimum(distances, lengths[:, None])
        values = curves[pixels[:, None], steps[:, None] + offsets]
        # The base is the dormant level next to the season, not midwinter's snow.
        half_levels = (values[:, 0] + values.min(axis=1)) / 2
        half_steps = _find_crossing_steps(values - half_levels[:, None])
        values[distances > half_steps[:, None] + _BASE_WINDOW_DAYS // STEP_DAYS] = np.inf
        minima, minimum_steps = values.min(axis=1), values.argmin(axis=1)
        values = np.where(distances > minimum_steps[:, None], minima[:, None], values)
        edge_distances = np.where(has_neighbour, np.inf, edge_distances)
        return cls(values, minima, STEP_DAYS * minimum_steps, edge_distances)

    def is_cut_off(self, opposite: "_Limbs") -> np.ndarray:
        """Return whether the series ends before the curve nears the base of the other side."""
        heights = self.minima - opposite.minima
        amplitudes = self.values[:, 0] - opposite.minima
        is_still_falling = self.edge_distances - self.minimum_distances <= _EDGE_DAYS
        is_still_green = np.isfinite(self.edge_distances) & (heights > amplitudes / 2)
        return is_still_green | (is_still_falling & (heights > _MAX_BASE_DIFFERENCE * amplitudes))

    def is_steep_at_edge(self, amplitudes: np.ndarray) -> np.ndarray:
        """Return whether the curve falls by half its amplitude in the outermost `_EDGE_DAYS`."""
        distances = (self.edge_distances - _EDGE_DAYS).clip(0, self.minimum_distances)
        values = self.values[np.arange(len(distances)), distances.astype(int) // STEP_DAYS]
        return values - self.minima > amplitudes / 2

    def is_level_at_edge(self, opposite: "_Limbs", amplitudes: np.ndarray) -> np.ndarray:
        """Return whether the curve stays near its maximum for the outermost `_EDGE_DAYS`."""
        remaining_days = (_EDGE_DAYS - self.edge_distances).clip(0, _EDGE_DAYS)
        steps = (remaining_days // STEP_DAYS).astype(int)
        drops = opposite.values[:, 0] - opposite.values[np.arange(len(steps)), steps]
        return drops <= (1 - _PEAK_FRACTION) * amplitudes

    def find_crossings(self, bases: np.ndarray, fraction: float) -> np.ndarray:
        """Return the days from the peak to `fraction` of the amplitude, or NaN if never reached."""
        levels = bases + fraction * (self.values[:, 0] - bases)
        heights = self.values - levels[:, None]
        steps = _find_crossing_steps(heights)
        rows = np.arange(len(steps))
        above, below = heights[rows, steps], heights[rows, steps + 1]
        with np.errstate(divide="ignore", invalid="ignore"):
            distances = STEP_DAYS * (steps + above / (above - below))
        return np.where((below <= 0) & (self.minima < levels), distances, np.nan)


def _find_crossing_steps(heights: np.ndarray) -> np.ndarray:
    """Return for each row the last step before it falls below 0.

    Of several crossings it takes the one with the largest net area before it.
    """
    return heights[:, :-1].cumsum(axis=1).argmax(axis=1)


@dataclass(frozen=True, eq=False)
class _ClearDays:
    """For each date and pixel (time, pixel), the nearest clear day before and after, inclusive."""

    days: np.ndarray
    previous: np.ndarray
    following: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray, days: np.ndarray) -> Self:
        clear_days = np.where(np.isfinite(values), days.astype(np.float32)[:, None], np.nan)
        following = np.fmin.accumulate(clear_days[::-1])[::-1]
        return cls(days, np.fmax.accumulate(clear_days), following)

    def get_span(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and the last clear day of `pixels`."""
        return self.following[0, pixels], self.previous[-1, pixels]

    def measure_gaps(self, pixels: np.ndarray, event_days: np.ndarray) -> np.ndarray:
        """Return the days between the clear dates around each event, or NaN if it has no date."""
        later = self.days.searchsorted(event_days).clip(1, len(self.days) - 1)
        gaps = self.following[later, pixels] - self.previous[later - 1, pixels]
        return np.where(np.isnan(event_days), np.nan, gaps)


def _integrate_curves(
    curves: np.ndarray, pixels: np.ndarray, start_days: np.ndarray, end_days: np.ndarray
) -> np.ndarray:
    """Return the area under each pixel's curve between two days, which count from its start."""
    areas = np.cumsum(curves, axis=1, dtype=np.float64) - curves / 2  # the trapezoidal rule
    positions = np.stack([start_days, end_days]) / STEP_DAYS
    steps = np.nan_to_num(positions).astype(int).clip(0, curves.shape[1] - 2)
    fractions = positions - steps
    earlier, later = curves[pixels, steps], curves[pixels, steps + 1]
    totals = areas[pixels, steps] + fractions * (earlier + fractions * (later - earlier) / 2)
    return STEP_DAYS * (totals[1] - totals[0])
