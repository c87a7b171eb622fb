"""NEON's airborne reflectance: HDF5, with `<site>/Reflectance/Reflectance_Data` as (y, x, band)."""

from dataclasses import replace
from typing import Any

import numpy as np
from rasterio.crs import CRS

from ...core.errors import GeohsiError
from ...grid import Grid
from ..files import File, fingerprint_files
from ..raster import Raster, check_size
from .envi import Header
from .hdf5 import Hdf5Array, open_hdf5
from .units import convert_to_nanometres

_DATASET_PATH = "Reflectance/Reflectance_Data"


def is_neon(file: File) -> bool:
    """Return whether an HDF5 file has NEON's layout."""
    with open_hdf5(file) as root:
        return _find_reflectance(root) is not None


def read_neon(file: File) -> Raster:
    """Return the file's reflectance. Bands in its water-vapour windows are marked as bad."""
    with open_hdf5(file) as root:
        dataset = _find_reflectance(root)
        pixels = Hdf5Array.from_dataset(file, dataset, axes=(1, 2, 0))
        check_size(pixels.shape, file)
        band_count, height, width = pixels.shape
        metadata = dataset.parent["Metadata"]
        centres = metadata["Spectral_Data/Wavelength"]
        if centres.size != band_count:
            raise GeohsiError(f"{file} has {band_count} bands and {centres.size} wavelengths.")
        wavelengths = convert_to_nanometres(np.ravel(centres))
        attrs = {**dataset.parent.attrs, **dataset.attrs}
        windows = [limits for key, limits in attrs.items() if key.startswith("Band_Window_")]
        in_window = [(low <= wavelengths) & (wavelengths <= high) for low, high in windows]
        return Raster(
            str(file),
            pixels,
            _read_grid(metadata["Coordinate_System"], (height, width), file),
            pixels.block_shape,
            nodata=float(_get_scalar(attrs.get("Data_Ignore_Value", -9999))),
            gain=1 / (float(_get_scalar(attrs.get("Scale_Factor", 1))) or 1),
            wavelength=wavelengths,
            good_band=~np.any(in_window, axis=0) if windows else None,
            fingerprint=fingerprint_files(file),
        )


def _find_reflectance(root: Any) -> Any:
    paths = (f"{site}/{_DATASET_PATH}" for site in root)
    return next((root[path] for path in paths if path in root), None)


def _read_grid(coordinate_system: Any, shape: tuple[int, int], file: File) -> Grid:
    """Parse ``Map_Info``, which has the syntax of ENVI's ``map info``."""
    map_info = _get_scalar(coordinate_system["Map_Info"]).decode().strip("{ }")
    grid = Header(file, {"map info": map_info}).get_grid(shape)
    if "EPSG Code" not in coordinate_system:
        return grid
    return replace(grid, crs=CRS.from_epsg(int(_get_scalar(coordinate_system["EPSG Code"]))))


def _get_scalar(value: Any) -> Any:
    """Unwrap a single value, which NEON stores either as a scalar or as an array of size 1."""
    if np.size(value) != 1:
        raise ValueError(f"expected a single value, got {np.size(value)}.")
    return np.asarray(value).item()
