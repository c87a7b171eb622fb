"""Rasters from xarray objects, whatever their dimensions are called."""

import math
import uuid
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import xarray as xr
from affine import Affine
from rasterio.crs import CRS
from rioxarray.exceptions import RioXarrayError

from ...core.errors import Argument, GeohsiError, format_list, wrap_read_errors
from ...core.legend import Legend, drop_inherited_legend
from ...core.values import get_quantity
from ...grid import Grid
from ..raster import Raster, check_size, decode_values
from .cf import attach_grid_mapping, convert_to_crs_units, mask_invalid_values
from .units import (
    convert_to_nanometres,
    drop_vertical_crs,
    get_height_unit_metres,
    is_spectral_unit,
    parse_wavelengths,
)

_NODATA_ATTRS = ("_FillValue", "nodata", "missing_value")
_STORAGE_ATTRS = (*_NODATA_ATTRS, "scale_factor", "add_offset")
_GEOGRAPHIC_DIMS = {"y": {"lat", "latitude"}, "x": {"lon", "longitude"}}
_SWATH_DIMS = {"y": {"downtrack", "number_of_lines"}, "x": {"crosstrack", "pixels_per_line"}}
_OTHER_SPATIAL_DIMS = {
    "y": {"y", "northing", "row", "rows", "line", "lines"},
    "x": {"x", "easting", "col", "cols", "column", "columns", "sample", "samples"},
}
_WAVELENGTH_COORDS = ("wavelength", "wavelengths", "wl", "wavelength_3d")
_GOOD_BAND_COORDS = ("good_band", "good_wavelengths", "bbl")
_IN_MEMORY_CHUNK_SIDE = 256


def rename_spatial_dims[Xarray: xr.Dataset | xr.DataArray](obj: Xarray, name: str) -> Xarray:
    """Return `obj` with its spatial dimensions renamed to y and x. An error calls it `name`."""
    new_names = dict(zip(_find_spatial_dims(obj, name), "yx", strict=True))
    return cast(Xarray, obj.rename({old: new for old, new in new_names.items() if old != new}))


def transpose_to_raster(array: xr.DataArray, name: str) -> xr.DataArray:
    """Return `array` transposed to (band, y, x) or (y, x), without renaming its dimensions."""
    spatial_dims = _find_spatial_dims(array, name)
    for dim, size in array.sizes.items():
        if array.ndim > 3 and size == 1 and dim not in spatial_dims:
            array = array.isel({dim: 0}, drop=True)
    if array.ndim > 3:
        raise GeohsiError(
            f"{name} has dimensions ({format_list(array.dims)}); expected (band, y, x)."
        )
    return array.transpose(..., *spatial_dims)


def get_storage(array: xr.DataArray) -> dict[str, Any]:
    """Return the `nodata`, `gain` and `offset` in the attrs, which xarray has not applied."""
    attrs: Mapping[Any, Any] = array.attrs
    return {
        "nodata": next((attrs[key] for key in _NODATA_ATTRS if key in attrs), None),
        "gain": attrs.get("scale_factor", 1.0),
        "offset": attrs.get("add_offset", 0.0),
    }


def is_packed(array: xr.DataArray) -> bool:
    """Return whether `array` has a scale or offset that has not been applied."""
    return array.attrs.get("scale_factor", 1) != 1 or array.attrs.get("add_offset", 0) != 0


def decode_array(array: xr.DataArray) -> xr.DataArray:
    """Return `array` with the valid range, nodata, scale and offset of its attrs applied lazily."""
    array = mask_invalid_values(array)
    storage = get_storage(array)
    if not is_packed(array) and (storage["nodata"] is None or np.isnan(storage["nodata"])):
        return array
    decoded = xr.apply_ufunc(
        decode_values, array, kwargs=storage, dask="parallelized", output_dtypes=[np.float32]
    )
    decoded.attrs = {key: value for key, value in array.attrs.items() if key not in _STORAGE_ATTRS}
    return decoded


def select_variable(
    obj: xr.Dataset | xr.DataArray, name: str, variable: str | None, ranks: tuple[int, ...]
) -> xr.DataArray:
    """Return the array of `obj` that `select_variable_name` chooses, with its CRS."""
    if isinstance(obj, xr.DataArray):
        return attach_grid_mapping(obj, obj.coords, name)
    array = obj[select_variable_name(obj.data_vars, name, variable, ranks)].copy(deep=False)
    # The source's suffix says whether NetCDF's default fill values apply.
    array.encoding.setdefault("source", obj.encoding.get("source"))
    return inherit_crs(attach_grid_mapping(array, obj.variables, name), obj)


def select_variable_name(
    arrays: Mapping[Any, xr.DataArray], name: str, variable: str | None, ranks: tuple[int, ...]
) -> Any:
    """Return `variable`, or else the key of the only array of the first of `ranks` that occurs."""
    candidates = [variable] if variable else []
    for rank in ranks:
        if not candidates:
            candidates = [key for key, array in arrays.items() if _get_rank(array) == rank]
    if len(candidates) == 1 and candidates[0] in arrays:
        return candidates[0]
    contents = format_list(f"{key} ({format_list(array.dims)})" for key, array in arrays.items())
    raise GeohsiError(
        f"{name} holds: {contents or 'nothing'}. Name one with ", Argument("variable"), "."
    )


def inherit_crs(array: xr.DataArray, dataset: xr.Dataset) -> xr.DataArray:
    """Return `array` with the `crs` attribute of `dataset`, which is all that some readers set."""
    if "crs" not in dataset.attrs or "crs" in array.attrs:
        return array
    return array.assign_attrs(crs=dataset.attrs["crs"])


def read_array(array: xr.DataArray, name: str) -> Raster:
    """Return the raster in an array of two or three dimensions."""
    check_size(array.shape or (1,), name)
    array = transpose_to_raster(drop_inherited_legend(array), name)
    if array.chunks is None:  # it may be a lazily indexed file, which `.data` would load
        chunks = dict.fromkeys(array.dims[-2:], _IN_MEMORY_CHUNK_SIDE)
        array = array.chunk(chunks, token=uuid.uuid4().hex)
    pixels = mask_invalid_values(array).data
    if array.ndim == 2:
        pixels = pixels[None]
    return build_raster(array, name, pixels, pixels.chunksize[1:])


def build_raster(array: xr.DataArray, name: str, pixels: Any, block: tuple[int, int]) -> Raster:
    """Return a raster of `pixels`, with the metadata of `array`, which is in raster order."""
    if "label" in array.dims and "class_color" in array.coords:  # class probabilities
        legend = Legend.from_coords(array)
    else:
        legend = Legend.from_attrs(array.attrs)

    storage = get_storage(array)
    if storage["nodata"] is None and np.isfinite(array.encoding.get("_FillValue") or np.nan):
        storage["nodata"] = np.nan  # xarray has applied the declared value
    # rioxarray sets these where the bands differ.
    storage["gain"] = array.attrs.get("scales", storage["gain"])
    storage["offset"] = array.attrs.get("offsets", storage["offset"])

    with wrap_read_errors(name, RioXarrayError):
        good_band = _find_band_coordinate(array, _GOOD_BAND_COORDS)
        grid = _find_grid(array, name)
        wavelength = _find_wavelengths(array)
    return Raster(
        name,
        pixels,
        drop_vertical_crs(grid),
        block,
        metres_per_unit=get_height_unit_metres(array.attrs.get("units"), grid.crs),
        wavelength=wavelength,
        fwhm=_find_band_widths(array),
        good_band=None if good_band is None else np.atleast_1d(good_band).astype(np.float32) > 0,
        class_codes=legend.codes,
        model_window_size=array.attrs.get("window"),
        quantity=get_quantity(array),
        class_names=dict(zip(legend.codes, legend.names or (), strict=False)),
        class_colors=dict(zip(legend.codes, legend.colors, strict=True)),
        **storage,
    )


def get_grid(obj: xr.Dataset | xr.DataArray) -> Grid:
    """Return the grid of an object with dimensions y and x, allowing for stackstac's conventions.

    stackstac keeps its CRS in an `epsg` coordinate, and by default labels a pixel by its upper left
    corner and not by its centre.
    """
    grid = Grid.from_xarray(obj)
    if "epsg" not in obj.coords or grid.transform is None:
        return grid
    transform, stack_transform = grid.transform, obj.attrs.get("transform")
    if stack_transform is not None:
        column = (obj.x.data[0] - stack_transform[2]) / stack_transform[0]
        if abs(math.remainder(column, 1)) < 0.01:
            transform = transform @ Affine.translation(0.5, 0.5)
    return Grid(grid.shape, transform, grid.crs or CRS.from_epsg(int(obj.epsg)))


def _find_spatial_dims(obj: xr.Dataset | xr.DataArray, name: str) -> list[Any]:
    """Return the dimensions that are y and x: by their names, or else by their CF attributes."""
    spatial_dims = []
    for axis in "yx":
        known_names = _GEOGRAPHIC_DIMS[axis] | _SWATH_DIMS[axis] | _OTHER_SPATIAL_DIMS[axis]
        dims = [dim for dim in obj.dims if str(dim).lower() in known_names]
        if not dims:
            dims = [dim for dim in obj.dims if _is_cf_axis(obj[dim].attrs, axis)]
        if len(dims) != 1:
            raise GeohsiError(
                f"{name} has dimensions ({format_list(obj.dims)}). Rename the spatial ones to y "
                "and x, with xarray."
            )
        spatial_dims.append(dims[0])
    return spatial_dims


def _is_cf_axis(attrs: Mapping[Any, Any], axis: str) -> bool:
    standard_name = f"projection_{axis}_coordinate"
    return attrs.get("axis") == axis.upper() or attrs.get("standard_name") == standard_name


def _get_rank(array: xr.DataArray) -> int:
    """Return the number of dimensions. A cube of a single date counts as having three."""
    return 3 if array.ndim == 4 and 1 in array.shape else array.ndim


def _find_grid(array: xr.DataArray, name: str) -> Grid:
    y, x = array.dims[-2:]
    # A swath is in the sensor's geometry, whatever CRS its pixels' positions are listed in.
    if str(y).lower() in _SWATH_DIMS["y"] or array[y].ndim > 1:
        return Grid((array.sizes[y], array.sizes[x]))
    grid = get_grid(convert_to_crs_units(rename_spatial_dims(array, name)))
    if not grid.crs and str(y).lower() in _GEOGRAPHIC_DIMS["y"] and y in array.coords:
        return Grid.from_xarray(rename_spatial_dims(array, name).rio.write_crs(CRS.from_epsg(4326)))
    return grid


def _find_wavelengths(array: xr.DataArray) -> np.ndarray | None:
    """Return nanometres from a coordinate, from the band axis's unit, or from the bands' names."""
    centres = _find_band_coordinate(array, _WAVELENGTH_COORDS)
    if centres is not None:
        units = centres.attrs.get("units", array.attrs.get("wavelength_units", ""))
        return convert_to_nanometres(np.atleast_1d(centres), str(units))
    if array.ndim < 3:
        return None
    band_axis = array[array.dims[0]]
    units = str(band_axis.attrs.get("units"))
    if band_axis.dtype.kind in "iuf" and is_spectral_unit(units):
        return convert_to_nanometres(band_axis.to_numpy(), units)
    names = np.ravel(array.attrs.get("long_name", ()))
    if len(names) != len(band_axis):
        names = band_axis.to_numpy()
    return parse_wavelengths(names.astype(str).tolist())


def _find_band_widths(array: xr.DataArray) -> np.ndarray | None:
    """Return nanometres from an ``fwhm`` coordinate, if it states its unit."""
    widths = _find_band_coordinate(array, ("fwhm",))
    if widths is None or not is_spectral_unit(units := str(widths.attrs.get("units"))):
        return None
    return convert_to_nanometres(np.atleast_1d(widths), units)


def _find_band_coordinate(array: xr.DataArray, names: tuple[str, ...]) -> xr.DataArray | None:
    """Return the first coordinate along the bands that has one of `names`, in any letter case."""
    coords = {str(key).lower(): c for key, c in array.coords.items() if c.dims == array.dims[:-2]}
    return next((coords[name] for name in names if name in coords), None)
