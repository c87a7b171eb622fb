"""NetCDF, classic or HDF5, as a raster or as a lazy Dataset."""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.array.core import normalize_chunks
from dask.base import tokenize

from ...core.errors import wrap_read_errors
from ...core.fingerprint import FingerprintedArray
from ..files import File, fingerprint_files, make_natural_sort_key
from ..raster import Raster, WindowKey, check_size
from .arrays import build_raster, inherit_crs, select_variable_name, transpose_to_raster
from .cf import UNBOUNDED_RANGE, ValidRange, attach_grid_mapping, get_valid_range
from .hdf5 import HDF5_ERRORS
from .units import convert_to_nanometres

CLASSIC_SIGNATURES = (b"CDF\1", b"CDF\2")

_GDAL_BAND_NAME = re.compile(r"Band\d+")
_READ_ERRORS = (*HDF5_ERRORS, IndexError, AttributeError, OverflowError, MemoryError)
_XARRAY_OPTIONS: dict[str, Any] = {
    "decode_times": False,
    "decode_timedelta": False,
    "create_default_indexes": False,  # which would read coordinates before their size is checked
    "cache": False,
}


def read_netcdf(file: File, variable: str | None, ranks: tuple[int, ...]) -> Raster:
    """Return the variable `group/name`, or else the only one of the first of `ranks` that occurs.

    GDAL's `Band1`, `Band2` and so on count as one variable. Coordinates may lie in other groups.
    """
    name = str(file)
    with _open_groups(file) as groups:
        arrays = {
            f"{group}/{key}".lstrip("/"): dataset[key]
            for group, dataset in groups.items()
            for key in dataset.variables
        }
        paths = _select_variables(arrays, name, variable, ranks)
        array = arrays[paths[0]]
        check_size(array.shape, file)
        array = array.assign_coords(_find_coordinates(array, arrays))
        scalars = {other.name: other for other in arrays.values() if other.size == 1}
        array = transpose_to_raster(
            inherit_crs(attach_grid_mapping(array, scalars, name), groups["/"]), name
        )

        # GDAL stores a north-up raster from the bottom, and flips it back on reading.
        y, x = array.dims[-2:]
        is_flipped = "GDAL" in groups["/"].attrs and bool(array[y][0] < array[y][-1])
        if is_flipped:
            array = array.isel({y: slice(None, None, -1)})

        shape = array.shape if array.ndim == 3 else (len(paths), *array.shape)
        pixels = _RasterPixels(
            file,
            tuple((path, get_valid_range(arrays[path], netcdf=True)) for path in paths),
            array.dims,
            shape,
            np.result_type(*(arrays[path].dtype for path in paths)).newbyteorder("="),
            is_flipped,
        )
        stored_chunks = array.encoding.get("preferred_chunks", {})
        block = stored_chunks.get(y, 1), stored_chunks.get(x, shape[2])
        raster = build_raster(array, name, pixels, block)

        band_attrs = [arrays[path].attrs for path in paths]
        if array.ndim == 2 and all("wavelength" in attrs for attrs in band_attrs):
            centres = [attrs["wavelength"] for attrs in band_attrs]
            units = str(band_attrs[0].get("wavelength_units"))
            raster = replace(raster, wavelength=convert_to_nanometres(centres, units))
    return replace(raster, fingerprint=fingerprint_files(file, part=",".join(paths)))


def open_netcdf_dataset(file: File) -> xr.Dataset:
    """Return the root group with dates decoded and grid mappings applied. Images are lazy."""
    variables = {}
    with _open_groups(file) as groups:
        root = groups["/"]
        for name, variable in root.variables.items():
            if variable.ndim < 2:
                check_size((max(variable.size, 1),), file)
                variables[name] = xr.coders.CFDatetimeCoder().decode(variable.load(), name).load()
            elif variable.dtype.kind in "biuf":
                check_size(variable.shape, file)
                variables[name] = _make_lazy_variable(file, str(name), variable)
    coords = {name: variables.pop(name) for name in root.coords if name in variables}
    dataset = xr.Dataset(variables, coords)

    arrays = {}
    for name, array in dataset.data_vars.items():
        if array.ndim > 1:
            arrays[name] = attach_grid_mapping(array, dataset.variables, str(file))
        elif array.ndim == 1:
            arrays[name] = array.reset_coords(drop=True)
    return xr.Dataset(arrays, attrs=root.attrs)


@contextmanager
def _open_groups(file: File) -> Iterator[dict[str, xr.Dataset]]:
    """Open every group of `file` by its path, without reading any variable."""
    with wrap_read_errors(file, *_READ_ERRORS), ExitStack() as stack:
        with file.open() as stream:
            is_classic = stream.read(4) in CLASSIC_SIGNATURES
        source: Any = stack.enter_context(file.open_path_or_stream())
        if is_classic:
            groups = {"/": xr.open_dataset(source, engine="scipy", **_XARRAY_OPTIONS)}
        else:
            groups = xr.open_groups(source, engine="h5netcdf", phony_dims="sort", **_XARRAY_OPTIONS)
        yield {path: stack.enter_context(group) for path, group in groups.items()}


def _get_variable(groups: Mapping[str, xr.Dataset], path: str) -> xr.Variable:
    group, _, name = path.rpartition("/")
    return groups[f"/{group}"].variables[name]


def _select_variables(
    arrays: Mapping[str, xr.DataArray], name: str, variable: str | None, ranks: tuple[int, ...]
) -> list[str]:
    """Return the path of the variable to read, or of each of GDAL's bands."""
    bounds_names = {array.attrs.get("bounds") for array in arrays.values()}
    images = {
        path: array
        for path, array in arrays.items()
        if array.ndim > 1 and array.name not in bounds_names and array.name not in array.coords
    }
    gdal_bands = sorted(filter(_GDAL_BAND_NAME.fullmatch, images), key=make_natural_sort_key)
    have_same_dims = len({images[path].dims for path in gdal_bands}) == 1
    if not variable and have_same_dims and images[gdal_bands[0]].ndim == 2:
        return gdal_bands
    return [select_variable_name(images, name, variable, ranks)]


def _find_coordinates(array: xr.DataArray, arrays: Mapping[str, xr.DataArray]) -> dict[Any, Any]:
    """Return the variables of any group that lie along one dimension of `array`."""
    return {
        other.name: other.variable.load()
        for other in arrays.values()
        if other.ndim == 1 and other.sizes.items() <= array.sizes.items()
    }


def _make_lazy_variable(file: File, path: str, variable: xr.Variable) -> xr.Variable:
    """Return `variable` backed by Dask, in chunks that consist of whole stored chunks."""
    dtype = variable.dtype.newbyteorder("=")
    stored_chunks = variable.encoding.get("chunksizes")
    chunks = normalize_chunks("auto", variable.shape, dtype=dtype, previous_chunks=stored_chunks)
    pixels = _VariablePixels(file, path, variable.shape, dtype)
    origin = fingerprint_files(file, part=path)
    values = da.from_array(
        FingerprintedArray(pixels, origin) if origin else pixels,
        chunks,
        name=f"read-{tokenize(origin or uuid.uuid4().hex, chunks)}",
        asarray=False,
        fancy=False,
        meta=np.empty((0,) * variable.ndim, dtype),
    )
    # The source's suffix says that NetCDF's default fill values apply.
    encoding = variable.encoding | {"source": file.name}
    return xr.Variable(variable.dims, values, variable.attrs, encoding)


@dataclass(frozen=True)
class _VariablePixels:
    """A lazy array of the variable at `path`, decoded by xarray. Each read opens the file."""

    file: File
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        with _open_groups(self.file) as groups:
            return np.array(_get_variable(groups, self.path)[key], self.dtype)


@dataclass(frozen=True)
class _RasterPixels:
    """A lazy array (band, y, x) of one variable, or of one for each band. Each read opens the file.

    `variables` has the path and valid range of each, and `dims` their names for (band,) y and x.
    """

    file: File
    variables: tuple[tuple[str, ValidRange], ...]
    dims: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    is_flipped: bool
    ndim = 3

    def __getitem__(self, key: WindowKey) -> np.ndarray:
        with _open_groups(self.file) as groups:
            if len(self.dims) == 3:
                return self._read_variable(groups, 0, key)
            indices = np.arange(self.shape[0])[key[0]]
            bands = [self._read_variable(groups, index, key[1:])[None] for index in indices]
        return bands[0] if len(bands) == 1 else np.ma.concatenate(bands)

    def _read_variable(
        self, groups: Mapping[str, xr.Dataset], index: int, key: tuple[Any, ...]
    ) -> np.ndarray:
        path, limits = self.variables[index]
        variable = _get_variable(groups, path)
        if self.is_flipped:
            variable = variable.isel({self.dims[-2]: slice(None, None, -1)})
        # Any other dimension has the length 1.
        indexers = dict.fromkeys(variable.dims, 0) | dict(zip(self.dims, key, strict=True))
        values = np.array(variable.isel(indexers).load().transpose(*self.dims), self.dtype)
        if limits == UNBOUNDED_RANGE:
            return values
        is_invalid = (values < limits[0]) | (values > limits[1])
        return np.ma.array(values, mask=is_invalid) if is_invalid.any() else values
