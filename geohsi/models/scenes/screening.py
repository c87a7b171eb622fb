"""Checking a seeded sample of a scene against a model, once, before the whole scene is mapped."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import dask
import dask.array as da
import numpy as np

from ...core.errors import Argument, GeohsiError, GeohsiWarning
from ...core.threads import get_active_scheduler
from ...grid.tiling import select_pixels
from ...spectral.band_matching import MIN_PRESENT_FRACTION, BandMatch, impute_missing_bands
from ...spectral.projection import Projection
from ..scale_check import describe_mismatch

# Each patch costs the reading of a chunk. Most scenes pass on a few, and sparse ones need many.
_SMALL_PATCH_COUNT, LARGE_PATCH_COUNT, _MAX_PATCH_COUNT = 4, 64, 256
# A patch is wide if its central pixels need their full context.
NARROW_PATCH_SIDE, WIDE_PATCH_SIDE = 16, 48

_MAX_PIXEL_COUNT = 2048
_MIN_PIXEL_COUNT = 32  # to conclude that a band is constant
_MAX_HEIGHT_OFFSET = 10  # in ranges of the training heights
_MIN_REPORTED_FRACTION = 0.01  # of the pixels, for a warning about partly missing bands


@dataclass(frozen=True, eq=False)
class SceneSample:
    """Small square patches of a scene, side by side: ``(band, y, x)`` and ``(layer, y, x)``."""

    spectra: np.ndarray
    heights: np.ndarray | None
    patch_width: int
    is_whole_scene: bool

    @classmethod
    def read(
        cls,
        spectra: da.Array,
        heights: da.Array | None,
        patch_count: int,
        side: int = NARROW_PATCH_SIDE,
    ) -> Self:
        """Read patches at seeded positions, which do not depend on the chunks."""
        rng, shape = np.random.default_rng(0), np.array(spectra.shape[1:])
        patch_shape = np.minimum(shape, side)
        cell_side = 2 ** math.ceil(math.log2(side))  # so that a patch lies within one chunk
        corners = rng.integers(shape, size=(patch_count, 2)) // cell_side * cell_side
        corners = np.unique(np.minimum(corners, shape - patch_shape), axis=0)
        row_offsets, column_offsets = (np.arange(side) for side in patch_shape)
        patch_rows = row_offsets[:, None, None] + corners[:, :1]
        patch_columns = column_offsets + corners[:, 1:]
        rows, columns = np.broadcast_arrays(patch_rows, patch_columns)
        arrays = [spectra] if heights is None else [spectra, heights]
        lazy = [select_pixels(array, rows.ravel(), columns.ravel()) for array in arrays]
        values = [
            part.reshape(len(part), patch_shape[0], -1).astype(np.float32)
            for part in dask.compute(*lazy, scheduler=get_active_scheduler())
        ]
        height_values = None if heights is None else values[1]
        sample = cls(values[0], height_values, int(patch_shape[1]), bool(shape.max() <= side))
        is_sparse = sample.pixels.shape[1] < _MIN_PIXEL_COUNT and shape.prod() > rows.size
        if patch_count == LARGE_PATCH_COUNT and is_sparse:
            return cls.read(spectra, heights, _MAX_PATCH_COUNT)
        return sample

    @property
    def pixels(self) -> np.ndarray:
        """A bounded number of the spectra ``(band, pixel)`` that have any data."""
        pixels = self.spectra.reshape(len(self.spectra), -1)
        indexes = np.flatnonzero(np.isfinite(pixels).any(axis=0))
        return pixels[:, np.random.default_rng(0).permutation(indexes)[:_MAX_PIXEL_COUNT]]

    def find_empty_bands(self) -> np.ndarray:
        """Return which bands have no data, although others have."""
        has_data = np.isfinite(self.spectra).any(axis=(1, 2))
        return ~has_data & has_data.any()

    def find_constant_bands(self) -> np.ndarray:
        """Return which bands have a single value, although others vary."""
        pixels = self.pixels
        low, high = (f.reduce(pixels, 1, initial=np.nan) for f in (np.fmin, np.fmax))
        return (low == high) & (pixels.shape[1] >= _MIN_PIXEL_COUNT) & (low < high).any()


@dataclass(frozen=True, eq=False)
class SceneScreening:
    """What a model requires of a scene's bands and values.

    Attributes
    ----------
    match, good_band
        Where the model's bands are in the scene, and which of the scene's are marked good.
    projection, examples
        The model's projection, and its example spectra.
    is_partial
        Which of the model's bands covered only part of its training scenes.
    height_ranges
        The minimum and maximum of each LiDAR layer in training, by index.
    check
        Whether values on another scale are an error.
    """

    match: BandMatch
    good_band: np.ndarray
    projection: Projection
    examples: np.ndarray
    is_partial: np.ndarray
    height_ranges: dict[int, np.ndarray]
    check: bool

    def adapt_projection(
        self, spectra: da.Array, heights: da.Array | None
    ) -> tuple[Projection, np.ndarray, SceneSample]:
        """Return the model's projection and examples in the scene's bands, and a small sample."""
        heights = heights if self.check else None
        sample = SceneSample.read(spectra, heights, _SMALL_PATCH_COUNT, WIDE_PATCH_SIDE)
        small_sample = sample
        if not self._passes_without_doubt(sample):
            sample = SceneSample.read(spectra, heights, LARGE_PATCH_COUNT)
        is_usable = self._find_usable_bands(sample)
        resampling, examples = self._fit_resampling(is_usable)
        if mismatch := self._describe_mismatch(sample, resampling, examples):
            raise GeohsiError(
                f"{mismatch} Correct that, or pass ",
                Argument("check", False),
                " to map the scene as it is.",
            )
        self._warn_of_missing_bands(sample, is_usable)
        if resampling is None:
            return replace(self.projection, bands=self.match.nearest), examples, small_sample
        weights = self.projection.matrix @ resampling.weights
        return replace(resampling, weights=weights), examples, small_sample

    def _passes_without_doubt(self, sample: SceneSample) -> bool:
        is_usable = self._find_usable_bands(sample)
        has_lost_bands = (is_usable != self.good_band)[self.match.nearest].any()
        complete_bands = self.match.nearest[~self.is_partial]
        has_gaps = not np.isfinite(sample.pixels[complete_bands]).all()
        if sample.pixels.shape[1] < _MIN_PIXEL_COUNT or has_lost_bands or has_gaps:
            return False
        return self._describe_mismatch(sample, *self._fit_resampling(is_usable)) is None

    def _find_usable_bands(self, sample: SceneSample) -> np.ndarray:
        should_vary, may_be_empty = np.zeros((2, len(self.good_band)), bool)
        should_vary[self.match.nearest] = (self.examples != self.examples[:, :1]).mean(axis=1) > 0.9
        may_be_empty[self.match.nearest] = self.is_partial
        is_dead = sample.find_constant_bands() & should_vary & self.check
        return self.good_band & ~(sample.find_empty_bands() & ~may_be_empty) & ~is_dead

    def _fit_resampling(self, is_usable: np.ndarray) -> tuple[Projection | None, np.ndarray]:
        if not (self.match.find_missing(is_usable) | self.match.is_shifted).any():
            return None, self.examples
        return self.match.fit_resampling(is_usable, self.projection.mean, self.examples)

    def _describe_mismatch(
        self, sample: SceneSample, resampling: Projection | None, examples: np.ndarray
    ) -> str | None:
        pixels = sample.pixels
        if not self.check or pixels.size == 0:
            return None
        bands = self.match.nearest if resampling is None else resampling.bands
        pixels = impute_missing_bands(pixels[bands], examples)
        if resampling is not None:
            pixels = replace(resampling, bands=np.arange(len(bands)))(pixels)
            pixels = pixels + self.projection.mean[:, None]
        if mismatch := describe_mismatch(pixels, self.examples):
            return f"Compared with the model's training data, the values are {mismatch}."
        for layer, (low, high) in self.height_ranges.items():
            assert sample.heights is not None
            heights = sample.heights[layer][np.isfinite(sample.heights[layer])]
            outliers = heights[
                np.abs(heights - (low + high) / 2) > _MAX_HEIGHT_OFFSET * (high - low)
            ]
            if len(outliers) > len(heights) / 4:
                return (
                    f"The LiDAR has values near {np.median(outliers):.5g}, and the model was "
                    f"trained on {low:.5g} to {high:.5g}, so its units or its zero level differ."
                )
        return None

    def _warn_of_missing_bands(self, sample: SceneSample, is_usable: np.ndarray) -> None:
        is_missing = self.match.find_missing(is_usable)
        if is_missing.any():
            message = (
                f"The scene lacks {self.match.format_bands(is_missing)}, or has no good values "
                "there. The model's are interpolated from the neighbouring bands."
            )
            warnings.warn(message, GeohsiWarning, stacklevel=2)
        has_gap = ~np.isfinite(sample.pixels[self.match.nearest])
        has_gap[is_missing | self.is_partial] = False
        if description := describe_partial_bands(has_gap, self.match.format_bands):
            warnings.warn(description, GeohsiWarning, stacklevel=2)


def describe_partial_bands(has_gap: np.ndarray, format_bands: Callable[..., str]) -> str | None:
    """Return a warning for a sample ``(band, pixel)`` of gaps, if they are not negligible."""
    fraction = has_gap.any(axis=0).sum() / max(has_gap.shape[1], 1)
    if fraction < _MIN_REPORTED_FRACTION:
        return None
    return (
        f"About {fraction:.0%} of the scene has no data in {format_bands(has_gap.any(axis=1), 8)}. "
        "Those values are interpolated from each pixel's other bands. A pixel with under "
        f"{MIN_PRESENT_FRACTION:.0%} of the bands is nodata."
    )
