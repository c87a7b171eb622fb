"""What a product reader returns: the rasters and cloud masks of one satellite overpass."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..core.errors import GeohsiError
from ..core.fingerprint import Fingerprint, compute_fingerprint
from ..grid import Grid
from ..grid.resample import Window, resample_window
from .files import File
from .formats.gdal import get_dataset_grid
from .raster import Raster, WindowKey
from .sensor_table import MaskRule

# The states of a mask pixel. They are resampled as classes, among which 0 is nodata.
_NOT_IMAGED, _CLOUD, _LOW_CONFIDENCE, _CLEAR = range(4)


@dataclass(frozen=True)
class Mask:
    """A cloud mask in the first band of a raster file.

    Attributes
    ----------
    file
        The raster, which covers the same area as its image, at any resolution.
    rule
        Which values are clear.
    buffer
        The distance from a cloud, in pixels of the image, within which no pixel is clear.
    confidence_band, min_confidence
        A band number from 1, and the least value that a clear pixel has in that band.
    fill_band
        The number from 1 of a band whose lowest bit marks pixels outside the footprint. Without
        it, the file's nodata value marks them. They get no buffer.
    """

    file: File
    rule: MaskRule
    buffer: int = 0
    confidence_band: int | None = None
    min_confidence: int = 0
    fill_band: int | None = None
    fingerprint: Fingerprint = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fingerprint", compute_fingerprint(*self.file.fingerprint_paths))

    def read_clear_pixels(self, image_grid: Grid, window: Window) -> np.ndarray:
        """Return a boolean array (y, x) that is true at the clear pixels of `window`."""
        halo = self.buffer
        rows, columns = (slice(axis.start - halo, axis.stop + halo) for axis in window)
        with self.file.open_dataset() as dataset:
            states = resample_window(
                lambda rows, columns: self._read_states(dataset, rows, columns),
                self._read_grid(dataset, image_grid),
                image_grid,
                (rows, columns),
                "classes",
            )
        assert states is not None
        is_clear = states[0] == _CLEAR
        if not halo:
            return is_clear

        from scipy.ndimage import maximum_filter

        is_near_cloud = maximum_filter(states[0] == _CLOUD, 2 * halo + 1)
        return (is_clear & ~is_near_cloud)[halo:-halo, halo:-halo]

    def _list_band_numbers(self) -> list[int]:
        numbers = [1]
        if self.confidence_band and self.min_confidence:
            numbers.append(self.confidence_band)
        if self.fill_band and self.buffer:
            numbers.append(self.fill_band)
        return numbers

    def _read_states(self, dataset: Any, rows: slice, columns: slice) -> np.ndarray:
        """Return the state of each pixel, as float32 (1, y, x) on the mask's grid."""
        numbers = self._list_band_numbers()
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        bands = dict(zip(numbers, dataset.read(numbers, window=window), strict=True))
        is_clear = self.rule.is_clear(bands[1])
        states = np.where(is_clear, np.float32(_CLEAR), np.float32(_CLOUD))
        if self.confidence_band in bands:
            states[is_clear & (bands[self.confidence_band] < self.min_confidence)] = _LOW_CONFIDENCE
        if self.buffer:
            if self.fill_band:
                is_fill = (bands[self.fill_band] & 1) == 1
            else:
                is_fill = bands[1] == dataset.nodata
            states[is_fill & ~is_clear] = _NOT_IMAGED
        return states[None]

    def _read_grid(self, dataset: Any, image_grid: Grid) -> Grid:
        """Return the mask's grid, after checking that it has the image's extent within a pixel."""
        grid = get_dataset_grid(dataset)
        if grid.transform is None:
            raise GeohsiError(f"The mask {self.file} has no georeferencing, unlike its image.")
        has_same_extent = grid == image_grid or np.allclose(
            image_grid.find_pixel_bounds(grid), (0, 0, *grid.shape), rtol=0, atol=1
        )
        if not has_same_extent or dataset.count < max(self._list_band_numbers()):
            raise GeohsiError(
                f"The mask {self.file} ({dataset.count} bands of {dataset.height} x "
                f"{dataset.width} pixels) does not fit its image ({image_grid.shape[0]} x "
                f"{image_grid.shape[1]} pixels)."
            )
        return grid


@dataclass(frozen=True, eq=False)
class Acquisition:
    """The bands of several rasters, concatenated on the finest of their grids.

    Attributes
    ----------
    rasters
        The selected bands, in order.
    date
        The UTC date, which a series needs.
    masks
        A pixel is NaN unless it is clear in all of these.
    files
        All files of the product, selected or not. They are not reported as unread.
    requires_all_bands
        Whether a pixel that is NaN in one band is NaN in all.
    """

    rasters: Sequence[Raster]
    date: np.datetime64 | None = None
    masks: Sequence[Mask] = ()
    files: Sequence[File] = ()
    requires_all_bands: bool = True

    @property
    def name(self) -> str:
        """Its name in messages."""
        return self.rasters[0].name

    @cached_property
    def grid(self) -> Grid:
        """The finest grid of its rasters."""
        return max((raster.grid for raster in self.rasters), key=lambda grid: grid.shape)

    @property
    def band_count(self) -> int:
        """The number of bands."""
        return sum(raster.band_count for raster in self.rasters)

    @property
    def band_names(self) -> list[str]:
        """The names of the bands that have one."""
        return [name for raster in self.rasters for name in raster.band_names or ()]

    def concatenate_band_attribute(self, attribute: str) -> np.ndarray | None:
        """Concatenate a per-band array of the rasters, or return None if one lacks it."""
        arrays = [getattr(raster, attribute) for raster in self.rasters]
        if any(array is None for array in arrays):
            return None
        return np.concatenate(arrays)

    def select_bands(self, names: Sequence[str]) -> Self:
        """Return the acquisition with only the bands `names`, in that order."""
        if list(names) == self.band_names:
            return self
        raster_by_name = {
            name: raster.select_bands([index])
            for raster in self.rasters
            for index, name in enumerate(raster.band_names or ())
        }
        return replace(self, rasters=[raster_by_name[name] for name in names])

    def __dask_tokenize__(self) -> str:
        raster_tokens = [raster.__dask_tokenize__() for raster in self.rasters]
        return repr((raster_tokens, self.masks, self.requires_all_bands))

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        """Return calibrated float32 values (band, y, x), with NaN where they are not clear."""
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        is_clear = np.ones(shape, bool)
        for mask in self.masks:
            is_clear &= mask.read_clear_pixels(self.grid, (rows, columns))
        if not is_clear.any():
            return np.full((self.band_count, *shape), np.nan, np.float32)

        arrays = []
        for raster in self.rasters:
            if raster.grid == self.grid:
                arrays.append(raster.read(rows, columns))
                continue
            array = resample_window(raster.read, raster.grid, self.grid, (rows, columns), "spectra")
            if array is None:
                array = np.full((raster.band_count, *shape), np.nan, np.float32)
            arrays.append(array)
        values = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        if self.requires_all_bands:
            is_clear &= np.isfinite(values).all(axis=0)
        if not is_clear.all():
            np.copyto(values, np.nan, where=~is_clear)
        return values


def mask_stored_values(raster: Raster, invalid_values: Collection[float]) -> Raster:
    """Return `raster` with `invalid_values` as nodata, in addition to its own nodata value."""
    pixels = raster.pixels
    masked_pixels = _MaskedPixels(pixels, tuple(invalid_values), pixels.shape, pixels.dtype)
    return replace(raster, pixels=masked_pixels)


@dataclass(frozen=True)
class _MaskedPixels:
    """A lazy array that masks `invalid_values` in whatever is read from `pixels`."""

    pixels: Any
    invalid_values: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    ndim = 3

    def __getitem__(self, key: WindowKey) -> np.ndarray:
        stored = self.pixels[key]
        for value in self.invalid_values:
            is_invalid = np.ma.getdata(stored) == value
            if is_invalid.any():
                stored = np.ma.masked_where(is_invalid, stored, copy=False)
        return stored
