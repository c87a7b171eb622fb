"""PRISMA L2D: HDF5, with a cube (y, band, x) for each of two detectors. It has no cloud mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from ...core.errors import GeohsiError
from ...core.fingerprint import compute_fingerprint
from ...grid import Grid
from ..acquisition import Acquisition
from ..files import File
from ..formats.hdf5 import Hdf5Array, open_hdf5
from ..options import ReadOptions
from ..raster import Raster, WindowKey, check_size
from ..readers import register_reader

_CUBE_PATHS = (
    "HDFEOS/SWATHS/PRS_L2D_HCO/Data Fields/VNIR_Cube",
    "HDFEOS/SWATHS/PRS_L2D_HCO/Data Fields/SWIR_Cube",
)
_MAX_STORED_VALUE = 65535
_PIXEL_METRES = 30.0
# Every read inflates a zip member from its start, so reads must be few and large.
_ROWS_PER_ZIP_READ = 96


@register_reader(r"\.he5$", series=False)
def read_prisma(files: Sequence[File], options: ReadOptions) -> list[Acquisition]:
    """Return an acquisition for each L2D file, with both detectors' bands by rising wavelength."""
    return [
        Acquisition([_read_raster(file)], files=[file], requires_all_bands=False)
        for file in files
        if _is_l2d_file(file)
    ]


def _is_l2d_file(file: File) -> bool:
    try:
        with open_hdf5(file) as hdf5:
            return any(path in hdf5 for path in _CUBE_PATHS)
    except GeohsiError:
        if file.name.upper().startswith("PRS_L2D_"):
            raise
        return False


def _read_raster(file: File) -> Raster:
    with open_hdf5(file) as hdf5:
        vnir, swir = (
            Hdf5Array.from_dataset(file, hdf5[path], axes=(1, 0, 2)) for path in _CUBE_PATHS
        )
        if vnir.shape[1:] != swir.shape[1:]:
            raise ValueError(f"its cubes are {vnir.shape[1:]} and {swir.shape[1:]} pixels.")
        check_size((vnir.shape[0] + swir.shape[0], *vnir.shape[1:]), file)
        vnir_bands = _read_band_parameters(hdf5.attrs, "Vnir", vnir.shape[0])
        swir_bands = _read_band_parameters(hdf5.attrs, "Swir", swir.shape[0])
        grid = _read_grid(hdf5.attrs, (vnir.shape[1], vnir.shape[2]))
    wavelength, scale, offset = np.hstack([vnir_bands, swir_bands])
    order = [int(band) for band in np.argsort(wavelength, kind="stable") if wavelength[band] > 0]
    return Raster(
        str(file),
        _MergedPixels(file, tuple(order), (len(order), *grid.shape), vnir.dtype),
        grid,
        block_shape=(_ROWS_PER_ZIP_READ, grid.shape[1]) if file.member else swir.block_shape,
        nodata=np.nan,
        gain=scale[order],
        offset=offset[order],
        wavelength=wavelength[order],
        fingerprint=compute_fingerprint(*file.fingerprint_paths, part=file.member or ""),
    )


def _read_band_parameters(attrs: Any, detector: str, band_count: int) -> np.ndarray:
    """Return the wavelength (0 if unused), scale and offset of a detector's bands, as (3, band)."""
    wavelength = np.ravel(attrs[f"List_Cw_{detector}"]).astype(np.float64)
    if len(wavelength) != band_count:
        raise ValueError(
            f"it lists {len(wavelength)} wavelengths for {band_count} {detector} bands."
        )
    is_used = np.ravel(attrs.get(f"List_Cw_{detector}_Flags", 1)) != 0
    minimum = _get_number(attrs, f"L2Scale{detector}Min")
    maximum = _get_number(attrs, f"L2Scale{detector}Max")
    scale = np.full(band_count, (maximum - minimum) / _MAX_STORED_VALUE)
    return np.array([np.where(is_used, wavelength, 0), scale, np.full(band_count, minimum)])


def _read_grid(attrs: Any, shape: tuple[int, int]) -> Grid:
    """Return the grid. Its corners are stored too coarsely to derive the pixel size from them."""
    west = _get_number(attrs, "Product_ULcorner_easting")
    north = _get_number(attrs, "Product_ULcorner_northing")
    east = _get_number(attrs, "Product_LRcorner_easting")
    south = _get_number(attrs, "Product_LRcorner_northing")
    span = tuple(np.round(np.divide((north - south, east - west), _PIXEL_METRES)))
    if span == (shape[0] - 1, shape[1] - 1):  # the corners are the centres of pixels
        west, north = west - _PIXEL_METRES / 2, north + _PIXEL_METRES / 2
    elif span != shape:
        raise ValueError(
            f"its corners do not span {shape[0]} x {shape[1]} pixels of {_PIXEL_METRES:g} m."
        )
    transform = Affine(_PIXEL_METRES, 0, west, 0, -_PIXEL_METRES, north)
    return Grid(shape, transform, CRS.from_epsg(int(_get_number(attrs, "Epsg_Code"))))


def _get_number(attrs: Any, name: str) -> float:
    return float(np.asarray(attrs[name]).item())


@dataclass(frozen=True)
class _MergedPixels:
    """A lazy array (band, y, x) of the bands `order` of the two concatenated cubes.

    A pixel that is 0 in all bands of a detector is outside its footprint. In one band, 0 is data.
    """

    file: File
    order: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    ndim = 3

    def __getitem__(self, key: WindowKey) -> np.ndarray:
        with open_hdf5(self.file) as hdf5:
            cubes = [hdf5[path][key[1], :, key[2]].swapaxes(0, 1) for path in _CUBE_PATHS]
        bands = np.array(self.order)[key[0]]
        is_outside = [np.broadcast_to(~cube.any(axis=0), cube.shape) for cube in cubes]
        return np.ma.MaskedArray(np.concatenate(cubes)[bands], np.concatenate(is_outside)[bands])
