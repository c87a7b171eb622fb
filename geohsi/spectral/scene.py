"""The arrays of a scene in a fixed axis order, whatever the user has done to the xarray object."""

from dataclasses import dataclass
from typing import Self

import dask.array as da
import numpy as np
import xarray as xr

from ..core.errors import GeohsiError, format_list
from ..grid.chunks import TileLayout, plan_tiles
from ..io.calibration import StoredValues, find_stored_values
from ..io.formats.arrays import decode_array

Scene = xr.Dataset | xr.DataArray

_CHUNK_SIZE = 2**23  # values
_MIN_CHUNK_PIXELS = 4096


@dataclass(frozen=True)
class SceneArrays:
    """The lazy values of a scene, with all bands in each chunk, and its band metadata.

    Attributes
    ----------
    spectra, lidar
        Physical values ``(band, y, x)`` and ``(layer, y, x)``, in the same spatial chunks.
    wavelength
        The band centres in nanometres, if known.
    good_band
        False for the bands that are marked bad.
    band_numbers
        The ``band`` coordinate, if it holds integers.
    stored
        The integers that `spectra` is decoded from, if available.
    """

    spectra: da.Array
    lidar: da.Array | None
    wavelength: np.ndarray | None
    good_band: np.ndarray
    band_numbers: np.ndarray | None
    stored: StoredValues | None = None

    @classmethod
    def from_xarray(cls, scene: Scene) -> Self:
        """Extract the arrays from a Dataset of `open_scene`, or from a DataArray of spectra."""
        if not isinstance(scene, xr.Dataset | xr.DataArray):
            raise GeohsiError(f"Expected a scene from open_scene, not {type(scene).__name__}.")
        if isinstance(scene, xr.Dataset) and "spectra" not in scene:
            raise GeohsiError(
                f"A scene has a variable named spectra; this has {format_list(scene) or 'none'}. "
                "Pass it through geohsi.open_scene."
            )
        source = scene["spectra"] if isinstance(scene, xr.Dataset) else scene
        array = transpose_bands_first(source)
        spectra, lidar = convert_to_dask(array), None
        if isinstance(scene, xr.Dataset) and "lidar" in scene:
            lidar = convert_to_dask(transpose_bands_first(scene["lidar"]))
            lidar = lidar.rechunk((-1, *spectra.chunks[1:]))

        wavelength = np.atleast_1d(array["wavelength"]) if "wavelength" in array.coords else None
        good_band = np.ones(len(array), bool)
        if "good_band" in array.coords:
            good_band = np.atleast_1d(array["good_band"]).astype(bool)
        index = array.indexes.get(array.dims[0])
        has_numbers = index is not None and index.dtype.kind in "iu"
        band_numbers = np.asarray(index, np.int64) if has_numbers else None
        stored = find_stored_values(source)
        if stored is not None and stored.decoded_name != spectra.name:
            stored = None
        return cls(spectra, lidar, wavelength, good_band, band_numbers, stored)

    @property
    def layer_count(self) -> int:
        """The number of LiDAR layers."""
        return 0 if self.lidar is None else len(self.lidar)

    @property
    def tiles(self) -> TileLayout:
        """The spatial chunks."""
        return self.spectra.chunks[1:]


def transpose_bands_first(array: xr.DataArray) -> xr.DataArray:
    """Return `array` as ``(band, y, x)``, whatever its first dimension is called."""
    if not {"y", "x"} <= set(array.dims) or array.ndim > 3:
        raise GeohsiError(
            f"Expected dimensions (band, y, x), not ({format_list(array.dims)}). "
            "geohsi.open_scene renames other layouts."
        )
    if 0 in array.shape:
        raise GeohsiError(f"The selection is empty: {dict(array.sizes)}.")
    if array.ndim == 2:
        array = array.expand_dims("_")
    return array.transpose(..., "y", "x")


def convert_to_dask(array: xr.DataArray) -> da.Array:
    """Return physical values with all bands in each chunk. Tiny spatial chunks are merged."""
    array = decode_array(array)
    tiles = plan_tiles(array.shape, max(int(np.sqrt(_CHUNK_SIZE / len(array))), 64))
    if array.chunks is None:
        return da.from_array(array.to_numpy(), (-1, *tiles), name=False)
    heights, widths = array.chunks[1:]
    if max(heights) * max(widths) >= _MIN_CHUNK_PIXELS:
        tiles = (heights, widths)
    return array.data.rechunk((-1, *tiles), method="tasks")
