"""Detecting the format of a raster file that no product reader claims."""

import os
from dataclasses import replace

import xarray as xr

from ...core.errors import Argument, GeohsiError
from ..files import File
from ..raster import Raster
from .arrays import read_array, select_variable
from .envi import Header, find_binary_file, find_header, read_envi
from .gdal import read_gdal
from .matlab import read_matlab
from .neon import is_neon, read_neon
from .netcdf import CLASSIC_SIGNATURES, read_netcdf

Source = str | os.PathLike | xr.Dataset | xr.DataArray
NamedSource = tuple[
    File | xr.Dataset | xr.DataArray, str
]  # a file or cube, and its name in messages

_HDF5_SIGNATURE = b"\x89HDF"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SELF_DESCRIBING_SUFFIXES = {".png", ".jp2", ".jpg", ".vrt", ".tif", ".tiff"}


def read_raster(part: NamedSource, variable: str | None, ranks: tuple[int, ...]) -> Raster:
    """Return the raster in a file of any format, or in an xarray object.

    Parameters
    ----------
    part
        The file or object, and its name in messages.
    variable
        The array to read, if it holds several.
    ranks
        Without `variable`, the numbers of dimensions to look for, in order of preference.
    """
    source, name = part
    if isinstance(source, File):
        return replace(_read_file(source, variable, ranks), name=name)
    return read_array(select_variable(source, name, variable, ranks), name)


def find_data_file(file: File) -> File:
    """Return the data file of an ENVI header, or any other `file` itself."""
    return find_binary_file(file) if file.suffix == ".hdr" else file


def _read_file(file: File, variable: str | None, ranks: tuple[int, ...]) -> Raster:
    if file.suffix == ".mat":
        return read_matlab(file, variable, ranks)
    data = find_data_file(file)
    with data.open() as stream:
        signature = stream.read(4)
    is_hdf5 = signature == _HDF5_SIGNATURE
    if signature in CLASSIC_SIGNATURES or (is_hdf5 and not is_neon(data)):
        return read_netcdf(data, variable, ranks)
    if variable is not None:
        raise GeohsiError(
            f"{file} holds a single raster, so ", Argument("variable"), " does not apply."
        )
    if is_hdf5:
        return read_neon(data)

    header_file = find_header(file) if data == file else file
    header = Header.read(header_file) if header_file else None
    if header is None:
        return read_gdal(data)
    if signature not in _TIFF_SIGNATURES and data.suffix not in _SELF_DESCRIBING_SUFFIXES:
        return read_envi(data, header)
    # Any other header describes a raw file of the same name.
    return read_gdal(data, header if header.describes_tiff else None)
