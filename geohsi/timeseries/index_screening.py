"""Screening of a vegetation index for the haze, shadow and snow that a provider's mask missed.

Unlike `cloud_detection`, it has no fitted parameters, and assumes that the index changes
slowly. So it keeps
the bright bare soil between two crops, even where that lasts for only two dates.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr

from ..spectral.indices import MAX_REFLECTANCE, SpectralIndex, find_band
from .pixelwise import compute_clear_quantile

# The haze-optimised transform, blue - red / 2, is near 0 over vegetation and soil.
_CLEAR_HAZE_LEVEL = 0.01
_MAX_HAZE_RISE = 0.04

# Spike heights and dip depths are fractions of a pixel's index range. Durations are measured
# between the clear dates before and after.
_MIN_SPIKE_HEIGHT = 1.0
_MIN_DIP_DEPTH = 0.15
_MAX_DIP_DAYS, _MAX_DIP_DATE_COUNT = 20, 4
_MAX_OUTLIER_DAYS, _MAX_GREEN_DIP_DATE_COUNT = 45, 3


@dataclass(frozen=True, eq=False)
class ScreenedIndex:
    """Computes a vegetation index, with NaN under haze, shadow or snow.

    Attributes
    ----------
    index
        The index, bound to the series' bands.
    blue, red
        The indexes of the blue and red bands, which detect haze and snow; None if absent.
    """

    index: SpectralIndex
    blue: int | None
    red: int | None

    @classmethod
    def from_array(cls, cube: xr.DataArray, index: SpectralIndex) -> Self:
        """Find the bands of `cube` that the screening uses."""
        return cls(index, find_band(cube, "B"), find_band(cube, "R"))

    def compute(self, values: np.ndarray, days: np.ndarray) -> np.ndarray:
        """Return the screened index (time, pixel) of `values` (time, band, pixel)."""
        index_values = self.index.evaluate_series(values)
        if self.blue is not None and self.red is not None:
            index_values[detect_haze(values[:, self.blue], values[:, self.red])] = np.nan
        index_values[detect_outliers(index_values, days)] = np.nan
        return index_values


def detect_haze(blue: np.ndarray, red: np.ndarray) -> np.ndarray:
    """Return a mask (time, pixel) of unusually high values of the haze-optimised transform."""
    haze = blue - red / 2
    clear_levels = compute_clear_quantile(haze, 0.25).clip(min=_CLEAR_HAZE_LEVEL)
    is_reflectance = np.fmax.reduce(red) < MAX_REFLECTANCE
    return (haze > clear_levels + _MAX_HAZE_RISE) & is_reflectance


def detect_outliers(values: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Return the spikes and dips of an index (time, pixel) that are too brief to be vegetation.

    A spike is one date far above the clear dates on either side. A dip is a few dates well below
    them. It may last longer if both sides are green: in the upper half of the pixel's range.
    """
    # Concatenate all pixels' clear values, so that temporal neighbours are at fixed offsets.
    is_clear = np.isfinite(values.T)
    clear_values, clear_counts = values.T[is_clear], is_clear.sum(axis=1)
    pixel_offsets = np.arange(len(is_clear)) * (days[-1] - days[0] + 2 * _MAX_OUTLIER_DAYS)
    clear_days = (days + pixel_offsets[:, None])[is_clear]

    has_close_neighbours = clear_days[2:] - clear_days[:-2] <= _MAX_OUTLIER_DAYS
    neighbours = np.maximum(clear_values[:-2], clear_values[2:])
    despiked = clear_values.copy()
    np.minimum(despiked[1:-1], neighbours, out=despiked[1:-1], where=has_close_neighbours)
    clear_counts = clear_counts[clear_counts > 0]
    first_indexes = clear_counts.cumsum() - clear_counts
    lowest = np.minimum.reduceat(despiked, first_indexes).repeat(clear_counts)
    ranges = np.maximum.reduceat(despiked, first_indexes).repeat(clear_counts) - lowest
    is_outlier = clear_values - despiked > _MIN_SPIKE_HEIGHT * ranges

    is_green = (clear_values > lowest + ranges / 2) & ~is_outlier
    min_neighbour_values = clear_values + _MIN_DIP_DEPTH * ranges
    for date_count in range(1, _MAX_DIP_DATE_COUNT + 1):
        before, after = np.s_[: -date_count - 1], np.s_[date_count + 1 :]
        durations = clear_days[after] - clear_days[before]
        is_brief = durations <= _MAX_DIP_DAYS
        if date_count <= _MAX_GREEN_DIP_DATE_COUNT:
            is_brief |= is_green[before] & is_green[after] & (durations <= _MAX_OUTLIER_DAYS)
        neighbour_values = np.minimum(clear_values[before], clear_values[after])
        for offset in range(1, date_count + 1):
            inside = np.s_[offset : offset + len(neighbour_values)]
            is_outlier[inside] |= is_brief & (neighbour_values > min_neighbour_values[inside])

    mask = np.zeros_like(is_clear)
    mask[is_clear] = is_outlier
    return mask.T
