"""Labelled cubes and tables as training data."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...core.errors import GeohsiError, GeohsiWarning
from ...core.legend import normalize_band_name
from ...labels.samples import LabelledPixels
from ...timeseries.series import Series
from ...timeseries.smoothing import interpolate_linear
from ..options import FitPlan
from ..scale_check import check_same_scale
from ..training_set import check_trainable, concatenate_inputs, draw_labels
from .preprocessor import SeriesPreprocessor, draw_observations
from .time_steps import CoverageRequirement, TimeSteps
from .tokens import pack_clear_dates

_MAX_LABEL_COUNT, _MAX_VALUE_COUNT = 2**15, 2**26
_MAX_ENSEMBLE_FEATURES = 512  # steps times bands
_MAX_UNLABELLED_COUNT, _MAP_POSITION_COUNT = 4096, 1024


@dataclass(frozen=True)
class SeriesData:
    """The series of labelled pixels, in memory. Each source has its own dates.

    Attributes
    ----------
    series
        The sources that have labels, by index, in the same bands.
    labels, weights, map_positions
        See `TrainingData`.
    values
        For each source, ``(time, band, label)`` for its labels in the order of `labels`.
    """

    series: dict[int, Series]
    labels: LabelledPixels
    weights: np.ndarray
    map_positions: np.ndarray
    values: dict[int, np.ndarray]

    @classmethod
    def read(cls, sources: Sequence[xr.DataArray], labels: LabelledPixels, plan: FitPlan) -> Self:
        """Read a bounded number of the labels, and drop those that have too few clear dates."""
        options, pretrained = plan.options, plan.options.pretrained
        series = {
            i: Series.from_xarray(sources[i]) for i in np.unique(labels.scene_indexes).tolist()
        }
        bands = pretrained.preprocessor.bands if pretrained else series[min(series)].bands
        bands = _restrict_bands(bands, options.bands)
        series = {index: one.select_bands(bands) for index, one in series.items()}

        rng = np.random.default_rng(options.seed)
        series_size = max(len(one.days) for one in series.values()) * len(bands)
        indexes, weights = draw_labels(
            labels, min(_MAX_LABEL_COUNT, _MAX_VALUE_COUNT // series_size), rng
        )
        labels, weights = labels[np.sort(indexes)], weights[np.argsort(indexes)]
        values, usable_flags, positions = {}, [], [np.zeros((0, 3), int)]
        for index, one in series.items():
            own = labels.select_scene(index)
            if len(own) == 0:
                continue
            own_values = one.read_pixels(own.rows, own.columns).values
            own_values[np.isinf(own_values)] = np.nan
            usable_flags.append(_find_usable_labels(own_values, one.days))
            if usable_flags[-1].any():
                values[index] = own_values[..., usable_flags[-1]]
            if one.is_cube:
                pixels = rng.integers(one.values.shape[2:], size=(_MAP_POSITION_COUNT, 2))
                positions.append(np.c_[np.full(len(pixels), index), pixels])
        is_usable = np.concatenate(usable_flags)
        labels = check_trainable(labels, is_usable, pretrained)

        if options.check:
            check_same_scale({i: draw_observations(part) for i, part in values.items()}, "series")
            if pretrained is not None:
                pretrained.preprocessor.check_scale(values[min(values)])
        series = {index: series[index] for index in values}
        return cls(series, labels, weights[is_usable], np.vstack(positions), values)

    def fit_preprocessor(self, indexes: np.ndarray, plan: FitPlan) -> SeriesPreprocessor:
        """The source with the most labels defines the time steps. Others move by whole years."""
        source_index = int(np.bincount(self.labels.scene_indexes[indexes]).argmax())
        values, days = self._select_values(source_index, indexes), self.series[source_index].days
        coverage = CoverageRequirement.fit(values, days)
        pretrained = plan.options.pretrained
        if pretrained is not None and pretrained.target is not None:
            preprocessor = pretrained.preprocessor
            if plan.spec.takes_tokens:
                preprocessor = replace(preprocessor, steps=None)
        else:
            steps = None if plan.spec.takes_tokens else _fit_steps(values, days, plan)
            bands = self.series[source_index].bands
            preprocessor = SeriesPreprocessor(bands, draw_observations(values), coverage, steps)
        for series in self.series.values():
            preprocessor.coverage.check_dates(series.days)
        return preprocessor

    def read_inputs(self, preprocessor: Any, indexes: np.ndarray, plan: FitPlan) -> Any:
        source_indexes = self.labels.scene_indexes[indexes]
        parts = [
            _convert_values(preprocessor, self._select_values(i, indexes), self.series[i].days)
            for i in np.unique(source_indexes).tolist()
        ]
        return concatenate_inputs(parts)[np.argsort(np.argsort(source_indexes, kind="stable"))]

    def sample_unlabelled(self, preprocessor: Any, count: int, seed: int) -> Tensor:
        parts = []
        for series in self.series.values():
            pixel_count = max(min(count, _MAX_UNLABELLED_COUNT) // len(self.series), 1)
            values = series.draw_sample(seed, pixel_count).values
            is_covered = preprocessor.coverage.find_covered_pixels(values, series.days)
            parts.append(_convert_values(preprocessor, values[..., is_covered], series.days))
        return torch.cat(parts)

    def read_baseline_features(self) -> tuple[np.ndarray, str]:
        first, parts = min(self.values), []
        steps = TimeSteps.fit(self.values[first], self.series[first].days)
        for index, values in self.values.items():
            days = self.series[index].days
            filled = interpolate_linear(np.ascontiguousarray(values), days)
            resampled = np.tensordot(steps.build_resampler(days).weights, filled, 1)
            parts.append(resampled.reshape(-1, values.shape[-1]).T)
        return np.vstack(parts), "linearly filled series"

    def _select_values(self, source_index: int, indexes: np.ndarray) -> np.ndarray:
        """Return the series of those labels at `indexes` that belong to one source."""
        own_indexes = indexes[self.labels.scene_indexes[indexes] == source_index]
        first_index = self.labels.scene_indexes.searchsorted(source_index)
        return self.values[source_index][..., own_indexes - first_index]


def _restrict_bands(bands: tuple[str, ...], other: Any) -> tuple[str, ...]:
    """Return those of `bands` that `other`, a series or a list of names, has too."""
    if other is None:
        return bands
    names = other["band"].to_numpy() if isinstance(other, xr.DataArray) else np.ravel(other)
    keys = {normalize_band_name(str(name)) for name in names}
    if not (shared := tuple(band for band in bands if normalize_band_name(band) in keys)):
        raise GeohsiError(f"The series has the bands {bands}, and none of {names.tolist()}.")
    return shared


def _find_usable_labels(values: np.ndarray, days: np.ndarray) -> np.ndarray:
    was_clear = CoverageRequirement().find_covered_pixels(values, days)
    if not was_clear.any():
        return was_clear
    coverage = CoverageRequirement.fit(values, days)
    is_usable = coverage.find_covered_pixels(values, days)
    if dropped_count := was_clear.sum() - is_usable.sum():
        message = (
            f"{dropped_count:,} of {len(is_usable):,} labels are left out because they have too "
            f"few clear dates. A pixel needs {coverage}."
        )
        warnings.warn(message, GeohsiWarning, stacklevel=2)
    return is_usable


def _fit_steps(values: np.ndarray, days: np.ndarray, plan: FitPlan) -> TimeSteps:
    if not plan.spec.is_ensemble:
        return TimeSteps.fit(values, days)
    # The clear part of a mostly cloudy date is often shadow or haze.
    clear_counts = np.isfinite(values).all(axis=1).sum(axis=1)
    is_used = clear_counts >= clear_counts.max() / 2
    return TimeSteps.fit(
        values[is_used], days[is_used], _MAX_ENSEMBLE_FEATURES // values.shape[1] + 1
    )


def _convert_values(
    preprocessor: SeriesPreprocessor, values: np.ndarray, days: np.ndarray
) -> Tensor:
    if preprocessor.steps is None:
        return pack_clear_dates(values, days)
    return torch.from_numpy(preprocessor.steps.build_resampler(days)(values))
