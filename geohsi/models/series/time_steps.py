"""The dates that a model of series needs, and resampling any dates to its fixed time steps."""

import math
from calendar import month_abbr
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...core.errors import GeohsiError, format_list
from ...grid.dates import DAYS_PER_YEAR
from ...timeseries.smoothing import compute_arcsinh_scales, interpolate_linear
from ..model_file import require

_TOLERANCE_DAYS = 20  # by which a step may miss the series before another year is used
_MAX_SPAN_DAYS = 40_000
# Relative to the smoother's scale. A stronger compression would let shadows outweigh the ground.
_ASINH_SCALE_FACTOR = 3
_REQUIRED_FRACTION = 1 / 3  # of the months and dates of the median labelled pixel
_MAX_REQUIRED_DATES = 3


@dataclass(frozen=True)
class CoverageRequirement:
    """The `months` in which labels were clear, and the minimum coverage of a mapped pixel."""

    months: tuple[int, ...] = ()
    min_month_count: int = 0
    min_date_count: int = 1

    @classmethod
    def fit(cls, values: np.ndarray, days: np.ndarray) -> Self:
        """Derive it from labelled series ``(time, band, pixel)``, of which some were clear."""
        is_clear = np.isfinite(values).all(axis=1)
        is_clear = is_clear[:, is_clear.any(axis=0)]
        months = tuple(np.unique(_get_months(days[is_clear.any(axis=1)])).tolist())
        month_count, date_count = (
            math.ceil(_REQUIRED_FRACTION * np.median(counts))
            for counts in cls(months)._count_coverage(is_clear, days)
        )
        return cls(months, month_count, min(date_count, _MAX_REQUIRED_DATES))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Invert `dataclasses.asdict`."""
        months, date_count = tuple(map(int, settings["months"])), int(settings["min_date_count"])
        require(
            set(months) <= set(range(1, 13)),
            f"settings['months'] must contain integers from 1 to 12, got {months}.",
        )
        require(date_count > 0, f"settings['min_date_count'] must be over 0, got {date_count}.")
        return cls(months, int(settings["min_month_count"]), date_count)

    def find_covered_pixels(self, values: np.ndarray, days: np.ndarray) -> np.ndarray:
        """Return which pixels of ``(time, band, pixel)`` have enough clear dates."""
        month_counts, date_counts = self._count_coverage(np.isfinite(values).all(axis=1), days)
        return (month_counts >= self.min_month_count) & (date_counts >= self.min_date_count)

    def check_dates(self, days: np.ndarray) -> None:
        """Raise an error if `days` miss much of the season, or would leave every pixel nodata."""
        near = {(month + step) % 12 for month in _get_months(days).tolist() for step in (-1, 0, 1)}
        missing = [month for month in self.months if month % 12 not in near]
        if len(missing) > len(self.months) / 3:
            problem = f"no date in or next to {format_list((month_abbr[m] for m in missing), 12)}"
        elif not self.find_covered_pixels(np.zeros((len(days), 1, 1)), days)[0]:
            problem = f"too few dates, as a pixel needs {self}"
        else:
            return
        raise GeohsiError(
            f"The model was trained on {len(self.months)} months of the year, and the series has "
            f"{problem}. Add dates, or train on the months that the series has."
        )

    def _count_coverage(self, is_clear: np.ndarray, days: np.ndarray) -> list[np.ndarray]:
        """Return each pixel's number of `months` with a clear date, and of clear dates."""
        months, month_counts = _get_months(days), np.zeros(is_clear.shape[1], int)
        for month in self.months:
            month_counts += is_clear[months == month].any(axis=0)
        return [month_counts, is_clear.sum(axis=0)]

    def __str__(self) -> str:
        return (
            f"{self.min_date_count} or more clear dates, in {self.min_month_count} or more months"
        )


@dataclass(frozen=True, eq=False)
class TimeSteps:
    """The fixed time steps of a model, and the scaling of its bands.

    Attributes
    ----------
    periods
        ``(step, 2)``: the first and the last day of each step, counted from 1970.
    scale
        ``(3, band, 1)``: each band's arcsinh scale, and its mean and standard deviation after that
        transform.
    """

    periods: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, days: np.ndarray, max_count: int | None = None) -> Self:
        """Make a step of each date of ``(time, band, pixel)``, or of `max_count` runs of dates."""
        runs = np.array_split(days, min(max_count or len(days), len(days)))
        asinh_scale = _ASINH_SCALE_FACTOR * compute_arcsinh_scales(values)
        transformed = np.ma.masked_invalid(np.arcsinh(values / asinh_scale))
        mean = np.asarray(transformed.mean(axis=(0, 2)))[:, None]
        std = np.asarray(transformed.std(axis=(0, 2)))[:, None]
        scale = np.stack([asinh_scale, mean, np.where(std > 1e-6, std, 1)])
        return cls(np.array([(run[0], run[-1]) for run in runs]), scale.astype(np.float32))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], band_count: int) -> Self | None:
        """Invert `to_arrays`. Return None if the model has no steps."""
        if "steps.periods" not in arrays:
            return None
        periods, scale = arrays["steps.periods"], arrays["steps.scale"]
        require(
            periods.dtype == np.int64
            and periods.shape[1:] == (2,)
            and (np.diff(periods.ravel()) >= 0).all()
            and int(periods.max()) - int(periods.min()) < _MAX_SPAN_DAYS,
            f"steps.periods must be increasing pairs of days within {_MAX_SPAN_DAYS:,} days.",
        )
        shape = (3, band_count, 1)
        is_valid = scale.shape == shape and np.isfinite(scale).all()
        require(is_valid, f"steps.scale must be finite and have shape {shape}.")
        return cls(periods, scale)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays for a model file."""
        return {"steps.periods": self.periods, "steps.scale": self.scale}

    def __len__(self) -> int:
        return len(self.periods)

    @property
    def days(self) -> np.ndarray:
        """The middle of each step."""
        return self.periods.sum(axis=1) // 2

    def build_resampler(self, days: np.ndarray) -> "StepResampler":
        """Return the resampler from `days`. A step is the mean of the linear interpolation."""
        step_days = np.concatenate([np.arange(first, last + 1) for first, last in self.periods])
        step_indexes = self.periods[:, 1].searchsorted(step_days)
        day_indexes, shifted_days = _shift_by_years(step_days, days)
        steps = step_indexes[day_indexes]
        day_weights = 1 / np.bincount(day_indexes)[day_indexes] / np.bincount(step_indexes)[steps]
        positions = np.interp(shifted_days, days, np.arange(len(days)))
        fractions, weights = positions % 1, np.zeros((len(self), len(days)), np.float32)
        np.add.at(weights, (steps, np.floor(positions).astype(int)), day_weights * (1 - fractions))
        np.add.at(weights, (steps, np.ceil(positions).astype(int)), day_weights * fractions)
        return StepResampler(days, weights, self.scale)


@dataclass(frozen=True, eq=False)
class StepResampler:
    """Converts series on `days` to a model's time steps, by `weights` ``(step, time)``."""

    days: np.ndarray
    weights: np.ndarray
    scale: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return standardised ``(pixel, step, band)`` from ``(time, band, pixel)`` with gaps."""
        asinh_scale, mean, std = self.scale
        filled = interpolate_linear(np.arcsinh(values / asinh_scale, order="C"), self.days)
        steps = (np.tensordot(self.weights, filled, 1) - mean) / std
        return np.ascontiguousarray(steps.transpose(2, 0, 1), np.float32)


def _get_months(days: np.ndarray) -> np.ndarray:
    return days.astype("datetime64[D]").astype("datetime64[M]").astype(int) % 12 + 1


def _shift_by_years(step_days: np.ndarray, days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shift `step_days` by whole years into the range of `days`. Return their indexes and days.

    They keep their order if they can. In a longer series they repeat, so that one falls in several
    years. In a shorter one, the nearest year replaces those that are missing.
    """
    first_year = np.floor((days[0] - step_days[-1]) / DAYS_PER_YEAR)
    last_year = np.ceil((days[-1] - step_days[0]) / DAYS_PER_YEAR)
    years = np.arange(first_year, last_year + 1)
    shifted = step_days + np.round(years * DAYS_PER_YEAR)[:, None]
    starts, ends = np.maximum(shifted[:, 0], days[0]), np.minimum(shifted[:, -1], days[-1])
    overlaps = ends - starts
    best_year = years[(overlaps - _TOLERANCE_DAYS * np.abs(years)).argmax()]
    keeps_order = (years - best_year) % (np.ptp(step_days) // DAYS_PER_YEAR + 1) == 0
    costs = np.abs(shifted - shifted.clip(days[0], days[-1]))
    costs += _TOLERANCE_DAYS * ~keeps_order[:, None]
    year_indexes, day_indexes = np.nonzero(costs == costs.min(axis=0))
    return day_indexes, shifted[year_indexes, day_indexes]
