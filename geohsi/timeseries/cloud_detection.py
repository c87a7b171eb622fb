"""Detection of the clouds and shadows that a provider's mask missed.

They are spikes: bright or dark against both the earlier and the later dates. A harvest or a flood
lasts, so it differs from one side only.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
import xarray as xr

from ..core.errors import build_argument_error
from ..grid.tiling import map_tiles
from .series import Series

HALO = 2  # pixels: the radius of the window in which neighbours vote

# Brightness is in units of each band's median, and turns logarithmic above this many medians.
_LOG_SCALE = 3
_THRESHOLD_FACTOR = 12.5  # times the median change of brightness between consecutive clear dates
_THRESHOLD_BOUNDS = (0.25, 1.1)
_HALF_WEIGHT_DAYS = 300  # a difference between dates this far apart counts half
_PAIR_WEIGHT = 0.9  # of the evidence for two cloudy dates in a row
_SHADOW_WEIGHT = 1.5  # there is less range below the ground's brightness than above it

# At the ends of a series. See `CloudDetector._test_spectrum`.
_DARK_BAND_TOLERANCE = 1.25
_MIN_DARK_BAND_RISE = 0.65
_ENDPOINT_MARGIN = 2  # a rise that exceeds the threshold by this much is cloud in any spectrum

# A lower threshold applies on a date where most clear pixels of a cell exceed it.
_HAZE_THRESHOLD_FACTOR = 2 / 3
_HAZE_THRESHOLD_BOUNDS = (0.25, 0.6)
_MIN_CELL_SIDE, _MAX_CELLS_PER_AXIS = 48, 4

# See `CloudDetector.find_thin_cloud`.
_MAX_THIN_CLOUD_THRESHOLD = 0.65
_MAX_THIN_CLOUD_TRANSMITTANCE = 0.8

_SNOW_THRESHOLD_FACTOR = 2.5
_MIN_SNOW_CORRELATION = 0.8
_MIN_SNOW_CONTRAST = 0.5

_MIN_PIXEL_COUNT = 32  # for any statistic of one date
_DATE_SAMPLE_SIZE = 2048  # pixels for the statistics of each date
_GLOBAL_SAMPLE_SIZE = 256  # pixels for the statistics of all dates together


def screen(
    cube: xr.DataArray, *, mask: xr.DataArray | None = None, sensitivity: float = 1, seed: int = 0
) -> xr.DataArray:
    """Mark the clouds and shadows that the provider's mask missed, lazily.

    A value is marked if it is much brighter, or much darker, than on both the earlier and the
    later clear dates. On a pixel's first or last date it must also have a cloud's spectrum. The
    thresholds are fitted at the call, on a sample of pixels. A change that lasts for three clear
    dates, such as a harvest or a flood, is not marked.

    Parameters
    ----------
    mask
        True where values are to be ignored. It broadcasts by dimension name.
    sensitivity
        Divides the thresholds. 2 also marks light haze, light shadows and more clear values.
    seed
        Seeds the sample.

    Returns
    -------
    xarray.DataArray
        Boolean ``(time, y, x)`` or ``(sample, time)``, ready for ``mask=`` or ``cube.where(~...)``.
        It is False where the cube has no value.
    """
    if not (isinstance(sensitivity, Real) and 0 < sensitivity < np.inf):
        raise build_argument_error("sensitivity", "a number above 0", sensitivity)
    series = Series.from_xarray(cube, mask)
    sample = series.draw_sample(seed).require_clear_pixels()
    positions = np.stack([sample.rows, sample.columns]) if series.is_cube else None
    detector = CloudDetector.fit(
        sample.values, sample.days, sensitivity=sensitivity, positions=positions
    )
    detections = map_tiles(
        _detect_in_cube_tile if series.is_cube else _detect_in_table_tile,
        series.values,
        detector,
        tiles=series.tiles,
        leading=(len(series.days),),
        halo=HALO if series.is_cube else 0,
        edge="zero",
        fill_value=np.nan,
    )
    result = series.wrap_layers(detections.astype(bool), "missed", "time")
    result = result.assign_coords(time=series.source.time.to_numpy())
    result = result.reindex(time=cube.time.to_numpy(), copy=False)
    return result.transpose(*(dim for dim in cube.dims if dim != "band"))


@dataclass(frozen=True, eq=False)
class CloudDetector:
    """Detects clouds and shadows as spikes in the brightness of each pixel's series.

    Attributes
    ----------
    days : ndarray of shape (time,)
        The dates, as increasing day numbers.
    band_scales : ndarray of shape (band,)
        The value at which each band's brightness turns logarithmic. It is negative for an index
        that clouds lower, such as NDVI.
    thresholds : ndarray of shape (time, 1)
        The height above which a spike is a cloud or a shadow, on each date.
    is_snowy : ndarray of shape (time,)
        Whether each date is bright because of snow.
    """

    days: np.ndarray
    band_scales: np.ndarray
    thresholds: np.ndarray
    is_snowy: np.ndarray

    @classmethod
    def fit(
        cls,
        values: np.ndarray,
        days: np.ndarray,
        *,
        sensitivity: float = 1,
        positions: np.ndarray | None = None,
    ) -> Self:
        """Fit the thresholds to a sample of pixels.

        Parameters
        ----------
        values : ndarray of shape (time, band, pixel)
            Pixels in random order, with NaN in the gaps.
        days : ndarray of shape (time,)
            The dates, as increasing day numbers.
        sensitivity : float
            Divides the thresholds.
        positions : ndarray of shape (2, pixel), optional
            The pixels' rows and columns. Without them the pixels are not taken to share an
            atmosphere, and no date counts as hazy.
        """
        values = values[..., :_DATE_SAMPLE_SIZE]
        magnitudes = np.abs(values[..., :_GLOBAL_SAMPLE_SIZE]).swapaxes(0, 1)
        medians = [_compute_median(band[band > 0], default=1) for band in magnitudes]
        band_scales = _LOG_SCALE * np.array(medians, np.float32)
        brightness = _compute_brightness(values, band_scales)

        rises = _compute_rises(brightness[:, :_GLOBAL_SAMPLE_SIZE], days)
        before, after = rises[:, 0]
        if len(band_scales) == 1 and not _has_upward_spikes(before, after):
            band_scales, brightness = -band_scales, -brightness
        # A cloud on one side of a value does not inflate the smaller of its two changes.
        median_change = _compute_median(np.fmin(np.abs(before), np.abs(after)), default=0)
        threshold = np.clip(_THRESHOLD_FACTOR * median_change, *_THRESHOLD_BOUNDS)
        haze_threshold = np.clip(_HAZE_THRESHOLD_FACTOR * threshold, *_HAZE_THRESHOLD_BOUNDS)
        threshold, haze_threshold = threshold / sensitivity, haze_threshold / sensitivity

        thresholds = np.full((len(days), 1), threshold, np.float32)
        provisional = cls(days, band_scales, thresholds, np.zeros(len(days), bool))
        heights, _ = provisional._compute_spikes(values)
        if positions is not None:
            cells = _assign_cells(positions[:, :_DATE_SAMPLE_SIZE])
            is_hazy = _find_hazy_dates(brightness, heights, haze_threshold, cells)
            thresholds[is_hazy] = haze_threshold
        is_snowy = _find_snowy_dates(brightness, heights > haze_threshold, threshold)
        thresholds[is_snowy] = _SNOW_THRESHOLD_FACTOR * threshold
        return cls(days, band_scales, thresholds, is_snowy)

    def compute_scores(self, values: np.ndarray) -> np.ndarray:
        """Compute the height of each value's spike, in units of its date's threshold.

        Parameters
        ----------
        values : ndarray of shape (time, band, pixel)

        Returns
        -------
        ndarray of shape (time, pixel)
            Above 1 for a cloud or a shadow. NaN in a gap, and for a pixel's only clear date.
        """
        heights, depths = self._compute_spikes(values)
        return np.fmax(heights, _SHADOW_WEIGHT * depths) / self.thresholds

    def detect_in_pixels(self, values: np.ndarray) -> np.ndarray:
        """Return the mask (time, pixel) of clouds and shadows in `values` (time, band, pixel)."""
        return self.compute_scores(values) > 1

    def detect_in_images(self, images: np.ndarray) -> np.ndarray:
        """Return the mask (time, y, x) of clouds and shadows in `images` (time, band, y, x).

        Neighbours vote, which adds the thin edge of a cloud and drops isolated pixels. So the
        outer `HALO` pixels of a tile may differ from the same pixels of the whole image.
        """
        date_count, band_count, height, width = images.shape
        scores = self.compute_scores(images.reshape(date_count, band_count, -1))
        scores = scores.reshape(date_count, height, width)
        mask = np.zeros(scores.shape, bool)
        for date in np.flatnonzero((scores > 1).any(axis=(1, 2))):
            votes = _sum_windows(np.nan_to_num(scores[date].clip(0) - 1, copy=False))
            mask[date] = ((scores[date] > 0.5) & (votes > 0)) | (scores[date] > 2)
        return mask

    def find_thin_cloud(
        self, observed: np.ndarray, expected: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Test whether groups of one date's pixels lie under thin cloud as a whole.

        Thin cloud brightens the ground and lowers its contrast. Snow in a forest raises the
        contrast. A harvest raises red far more than blue, or lowers near infrared.

        Parameters
        ----------
        observed, expected : ndarray of shape (band, pixel)
            The date's clear values, and estimates of them from other dates.
        weights : ndarray of shape (group, pixel)
            The weight of each pixel in each group. Each row sums to 1.

        Returns
        -------
        ndarray of shape (group,)
        """
        both, is_dark = np.stack([observed, expected]), self._is_dark_band
        actual, ground = _compute_brightness(both[:, is_dark], self.band_scales[is_dark])
        rises = actual - ground
        threshold = min(float(np.median(self.thresholds)), _MAX_THIN_CLOUD_THRESHOLD)
        is_brighter = weights @ rises > threshold

        if not is_brighter.any():
            return is_brighter

        # The raised pixels are also tested alone, since the edge of a cloud adds contrast.
        actual, ground = _compute_brightness(both, self.band_scales)
        slopes = np.fmin(
            _fit_slopes(actual, ground, weights),
            _fit_slopes(actual, ground, weights * (rises > threshold / 2)),
        )
        has_less_contrast = slopes < _MAX_THIN_CLOUD_TRANSMITTANCE

        changes = weights @ (observed - expected).T * np.sign(self.band_scales)
        is_white, is_additive = self._test_spectrum(changes)
        darkest_rise = changes[:, np.abs(self.band_scales).argmin()]
        is_grey = darkest_rise > _MIN_DARK_BAND_RISE * changes[:, is_dark].max(axis=1)
        return is_brighter & has_less_contrast & (is_white | (is_additive & is_grey))

    @property
    def _is_dark_band(self) -> np.ndarray:
        """The two bands with the lowest medians, and any that is about as dark."""
        magnitudes = np.abs(self.band_scales)
        return magnitudes <= _DARK_BAND_TOLERANCE * np.sort(magnitudes)[:2].max()

    def _compute_spikes(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the heights of upward spikes and the depths of downward ones, as (time, pixel)."""
        brightness = _compute_brightness(values, self.band_scales)
        heights, depths = _compute_interior_spikes(brightness, self.days)
        for order in (np.s_[:], np.s_[::-1]):
            self._score_first_dates(
                heights[order], values[order], brightness[order], self.days[order]
            )
        return heights, depths

    def _score_first_dates(
        self, heights: np.ndarray, values: np.ndarray, brightness: np.ndarray, days: np.ndarray
    ) -> None:
        """Raise `heights` in place at each pixel's first two clear dates, if they are cloud.

        With no earlier date to compare with, only the spectrum tells a cloud from bare ground.
        """
        pixels = np.arange(brightness.shape[1])
        dates, is_found = _find_first_clear_dates(np.isfinite(brightness), count=4)
        spectra = values[dates, :, pixels]  # (rank, pixel, band)
        levels = np.where(is_found, brightness[dates, pixels], np.nan)
        clear_days = days[dates]

        def compute_rise(rank: int, reference: int) -> np.ndarray:
            distance = abs(clear_days[rank] - clear_days[reference])
            rise = (levels[rank] - levels[reference]) / (1 + distance / _HALF_WEIGHT_DAYS)
            is_white, is_additive = self._test_spectrum(spectra[rank] - spectra[reference])
            has_cloud_spectrum = is_white & is_additive & (len(self.band_scales) > 1)
            return np.where(has_cloud_spectrum, rise, rise - _ENDPOINT_MARGIN)

        # The median over three dates, since any one of them may be hazy or in shadow.
        first, second, third = (compute_rise(0, reference) for reference in (1, 2, 3))
        lower, upper = np.fmin(first, second), np.fmax(first, second)
        upper = np.minimum(upper, third)
        single = np.fmax(lower, upper)
        pair_rises = [compute_rise(rank, reference) for rank in (0, 1) for reference in (2, 3)]
        pair = _PAIR_WEIGHT * np.fmin.reduce(pair_rises)
        for rank, height in enumerate([np.fmax(single, pair), pair]):
            index = dates[rank], pixels
            previous = heights[index]
            heights[index] = np.fmax(previous, height)

    def _test_spectrum(self, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Test `changes` (pixel, band) for the two properties of the light that a cloud adds.

        It is white: the darkest bands, which are the visible ones, rise about as much as any. And
        it is additive: no band falls by more than those rise. A harvest raises red and shortwave
        infrared far more than blue, and lowers near infrared.
        """
        dark_rise = changes[:, self._is_dark_band].min(axis=1)
        is_white = dark_rise > _MIN_DARK_BAND_RISE * changes.max(axis=1)
        return is_white, changes.min(axis=1) > -dark_rise


def mask_clouds(values: np.ndarray, is_cloud: np.ndarray) -> np.ndarray:
    """Return `values` (time, band, ...) with NaN where `is_cloud` (time, ...).

    A pixel that would lose all its clear dates keeps them.
    """
    has_other_date = (np.isfinite(values).all(axis=1) & ~is_cloud).any(axis=0)
    return np.where((is_cloud & has_other_date)[:, None], np.float32(np.nan), values)


def _compute_brightness(values: np.ndarray, band_scales: np.ndarray) -> np.ndarray:
    """Return the mean (time, pixel) of the bands on a signed logarithmic scale."""
    brightness = np.empty((len(values), values.shape[-1]), np.float32)
    for date, image in enumerate(values):  # one date at a time stays in the CPU cache
        scaled = image / band_scales[:, None]
        np.copysign(np.log(np.abs(scaled) + 1), scaled).sum(axis=0, out=brightness[date])
    brightness[np.isinf(brightness)] = np.nan
    brightness *= (1 + _LOG_SCALE) / len(band_scales)
    return brightness


def _compute_rises(brightness: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Return how far each value lies above the two nearest clear values on each side.

    The axes are (earlier or later, nearest or second nearest, time, pixel).
    """
    rises = np.empty((2, 2, *brightness.shape), np.float32)
    is_clear = np.isfinite(brightness)
    for side, direction in enumerate((1, -1)):
        times = (direction * (days - days[0]) / _HALF_WEIGHT_DAYS).astype(np.float32)
        last_levels, last_times = np.full((2, 2, brightness.shape[1]), np.nan, np.float32)
        for date in range(len(days))[::direction]:
            discount = times[date] + 1 - last_times
            differences = brightness[date] - last_levels
            np.divide(differences, discount, out=rises[side, :, date])
            for history, latest in ((last_levels, brightness[date]), (last_times, times[date])):
                np.copyto(history[1], history[0], where=is_clear[date])
                np.copyto(history[0], latest, where=is_clear[date])
    return rises


def _has_upward_spikes(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether the largest spikes point up, from the rises over both neighbours."""
    peaks = np.fmin(before, after).clip(min=0)
    dips = np.fmax(before, after).clip(max=0)
    return bool(np.nansum(peaks**3 + dips**3) > 0)


def _compute_interior_spikes(
    brightness: np.ndarray, days: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return how far each value (time, pixel) lies above, and below, both sides."""
    is_clear = np.isfinite(brightness)
    clear_counts = is_clear.sum(axis=0, dtype=np.float32).clip(min=1)
    mean_brightness = np.where(is_clear, brightness, 0).sum(axis=0) / clear_counts
    rises = _compute_rises(brightness, days)
    heights, depths = np.empty_like(brightness), np.empty_like(brightness)
    for date in range(len(days)):
        (before, second_before), (after, second_after) = rises[:, :, date]
        cloud = np.minimum(before, after)
        # Skipping a date on both sides at once would mark the middle of a three-date change.
        with_previous = np.minimum(_PAIR_WEIGHT * second_before, after)
        with_next = np.minimum(before, _PAIR_WEIGHT * second_after)
        cloud_pair = np.fmax(with_previous, with_next)
        heights[date] = np.fmax(cloud, cloud_pair)
        # A bare date between two snowy ones is no shadow, since it is as bright as the mean.
        larger_rise = np.maximum(before, after)
        above_mean = brightness[date] - mean_brightness
        depths[date] = -np.maximum(larger_rise, above_mean)
    return heights, depths


def _find_first_clear_dates(is_clear: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indexes (count, pixel) of each pixel's first clear dates, and which exist."""
    remaining = is_clear.T.copy()
    pixels = np.arange(len(remaining))
    dates = np.empty((count, len(pixels)), np.intp)
    is_found = np.empty((count, len(pixels)), bool)
    for rank in range(count):
        dates[rank] = remaining.argmax(axis=1)
        is_found[rank] = remaining[pixels, dates[rank]]
        remaining[pixels, dates[rank]] = False
    return dates, is_found


def _fit_slopes(actual: np.ndarray, ground: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the slope of `actual` on `ground` (pixel,) for each row of `weights`, or NaN."""
    with np.errstate(divide="ignore", invalid="ignore"):
        centred = ground - (weights @ ground / weights.sum(axis=1))[:, None]
        return (weights * centred) @ actual / (weights * centred**2).sum(axis=1)


def _assign_cells(positions: np.ndarray) -> np.ndarray:
    """Return the index of each pixel's cell in a coarse grid over `positions` (2, pixel)."""
    offsets = positions - positions.min(axis=1, keepdims=True)
    extents = offsets.max(axis=1, keepdims=True) + 1
    cell_counts = (extents // _MIN_CELL_SIDE).clip(1, _MAX_CELLS_PER_AXIS)
    cell_rows, cell_columns = offsets * cell_counts // extents
    return cell_rows * _MAX_CELLS_PER_AXIS + cell_columns


def _find_hazy_dates(
    brightness: np.ndarray, heights: np.ndarray, threshold: float, cells: np.ndarray
) -> np.ndarray:
    """Return for each date whether most of some cell is brighter and has lost contrast."""
    is_hazy = np.zeros(len(brightness), bool)
    for cell in np.unique(cells):
        is_scored = np.isfinite(heights) & (cells == cell)
        scored_counts = is_scored.sum(axis=1)
        bright_counts = (is_scored & (heights > threshold)).sum(axis=1)
        is_candidate = (scored_counts >= _MIN_PIXEL_COUNT) & (bright_counts > scored_counts / 2)
        for date in np.flatnonzero(is_candidate):
            actual = brightness[date, is_scored[date]]
            ground = actual - heights[date, is_scored[date]]
            is_hazy[date] |= _fit_slopes(actual, ground, np.ones((1, len(actual))))[0] < 1
    return is_hazy


def _find_snowy_dates(
    brightness: np.ndarray, is_bright: np.ndarray, threshold: float
) -> np.ndarray:
    """Return whether the bright pixels of each date show a pattern that recurs on another date."""
    is_snowy = np.zeros(len(brightness), bool)
    for date in np.flatnonzero(is_bright.sum(axis=1) >= _MIN_PIXEL_COUNT).tolist():
        is_snowy[date] = _has_recurring_pattern(brightness[:, is_bright[date]], date, threshold)
    return is_snowy


def _has_recurring_pattern(brightness: np.ndarray, date: int, threshold: float) -> bool:
    """Return whether another bright date shows the spatial pattern of `date` (time, pixel).

    Snow covers the same pixels each time, and no two clouds do. The ground's own pattern is
    regressed out, since it shows through any haze. Snow shows through thin cloud too, but with
    less contrast.
    """
    is_clear = np.isfinite(brightness)
    pixel_count = brightness.shape[1]
    ground = np.sort(brightness, axis=0)[is_clear.sum(axis=0) // 2, np.arange(pixel_count)]
    clear_counts = is_clear.sum(axis=1)
    is_raised = np.where(is_clear, brightness - ground, 0).sum(axis=1) > threshold * clear_counts
    is_comparable = clear_counts >= max(_MIN_PIXEL_COUNT, pixel_count / 4)
    is_comparable[date] = False

    contrasts = []
    for other in np.flatnonzero(is_raised & is_comparable):
        shared = is_clear[other]
        patterns = ground[shared], brightness[date, shared], brightness[other, shared]
        covariance = np.cov(patterns)
        explained = np.outer(covariance[0, 1:], covariance[0, 1:]) / (covariance[0, 0] + 1e-9)
        partial = covariance[1:, 1:] - explained + 1e-9 * np.eye(2)
        if partial[0, 1] > _MIN_SNOW_CORRELATION * np.sqrt(partial[0, 0] * partial[1, 1]):
            variance_ratio = covariance[1, 1] / covariance[2, 2]
            contrasts.append(variance_ratio**0.5)
    return bool(contrasts) and min(contrasts) > _MIN_SNOW_CONTRAST


def _sum_windows(image: np.ndarray) -> np.ndarray:
    """Sum each pixel's window in a fixed order, so that rounding does not depend on the tile."""
    height, width = image.shape
    padded = np.pad(image, HALO)
    shifts = range(2 * HALO + 1)
    row_shifts = [padded[shift : shift + height] for shift in shifts]
    column_sums = np.sum(row_shifts, axis=0)
    column_shifts = [column_sums[:, shift : shift + width] for shift in shifts]
    return np.sum(column_shifts, axis=0)


def _compute_median(values: np.ndarray, default: float) -> float:
    """Return the median of the finite `values`, or `default` if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else default


def _detect_in_cube_tile(tile: np.ndarray, detector: CloudDetector) -> np.ndarray:
    return detector.detect_in_images(tile)[:, HALO:-HALO, HALO:-HALO].astype(np.float32)


def _detect_in_table_tile(tile: np.ndarray, detector: CloudDetector) -> np.ndarray:
    return detector.detect_in_pixels(tile[..., 0])[..., None].astype(np.float32)
