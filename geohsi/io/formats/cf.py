"""CF metadata that xarray does not apply: valid ranges, grid mappings and coordinate units."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyproj
import xarray as xr

from ...core.errors import wrap_read_errors
from .units import get_height_unit_metres

ValidRange = tuple[float, float]

UNBOUNDED_RANGE = (-np.inf, np.inf)

_RANGE_ATTRS = ("valid_range", "valid_min", "valid_max")
_CRS_ATTRS = ("spatial_ref", "crs_wkt", "esri_pe_string", "epsg_code", "proj4", "proj4text")
# NetCDF's fill values for unwritten data. Bytes have none, and that of floats is masked as huge.
_DEFAULT_FILL_VALUES = {"i2": 1 - 2**15, "u2": 2**16 - 1, "i4": 1 - 2**31, "u4": 2**32 - 1}
_FLOAT_TOLERANCE = 1e-6  # relative; covers the rounding of unpacking in float32
# One entry of an extended grid mapping, such as `utm: x y` in `utm: x y wgs84: lat lon`.
_MAPPING_ENTRY_PATTERN = re.compile(r"([^\s:]+)\s*:((?:\s*[^\s:]++(?!\s*:))*)")


def is_as_stored(array: xr.DataArray) -> bool:
    """Return whether the array still holds the values that were read from a file.

    xarray keeps attrs through arithmetic, but keeps the encoding only through operations that leave
    values unchanged, such as slicing and concatenation.
    """
    return "dtype" in array.encoding or "rasterio_dtype" in array.encoding


def mask_invalid_values(array: xr.DataArray) -> xr.DataArray:
    """Return the array with NaN outside its declared valid range, lazily if it is chunked.

    A valid range describes stored values. One that a computed array has inherited, as NDVI does
    from reflectance, is removed without being applied.
    """
    attrs = {key: value for key, value in array.attrs.items() if key not in _RANGE_ATTRS}
    is_packed_integer = array.dtype.kind in "iu" and _get_scale_and_offset(array.attrs) != (1, 0)
    if not (is_as_stored(array) or is_packed_integer):
        result = array.copy(deep=False)  # `drop_attrs` would copy the values
        result.attrs = attrs
        return result
    low, high = get_valid_range(array)
    if (low, high) == UNBOUNDED_RANGE:
        return array
    return array.where((array >= low) & (array <= high)).drop_attrs(deep=False).assign_attrs(attrs)


def get_valid_range(array: xr.DataArray, *, netcdf: bool = False) -> ValidRange:
    """Return the minimum and maximum valid value, in the units that the array now holds.

    Parameters
    ----------
    array
        An array with CF attrs, either still packed or unpacked by xarray.
    netcdf
        Whether it comes from a NetCDF file, whose default fill value is then excluded too. This is
        also detected from the encoding's source.
    """
    attrs, encoding = array.attrs, array.encoding
    stored_dtype = np.dtype(encoding.get("dtype", array.dtype))
    with wrap_read_errors(f"The valid range of {array.name or 'the array'}", TypeError):
        bounds = attrs.get("valid_range", (attrs.get("valid_min"), attrs.get("valid_max")))
        if isinstance(bounds, str):  # as in GDAL's metadata
            bounds = [float(word) for word in re.findall(r"[^\s,{}\[\]]+", bounds)]
        lower_bound, upper_bound = bounds
        low = _convert_bound(lower_bound, -1, array, stored_dtype)
        high = _convert_bound(upper_bound, 1, array, stored_dtype)

    is_netcdf = netcdf or str(encoding.get("source")).endswith((".nc", ".nc4"))
    fill_value = _DEFAULT_FILL_VALUES.get(stored_dtype.str[1:])
    if is_netcdf and fill_value and not (attrs | encoding).keys() & {"_FillValue", "_Unsigned"}:
        if fill_value < 0:
            low = max(low, fill_value + 0.5)
        else:
            high = min(high, fill_value - 0.5)
    if array.dtype.kind in "iu":  # a limit that no value can pass needs no masking
        low = -np.inf if low <= np.iinfo(array.dtype).min else low
        high = np.inf if high >= np.iinfo(array.dtype).max else high
    scale, offset = _get_scale_and_offset(encoding)
    low, high = sorted((low * scale + offset, high * scale + offset))
    return low, high


def attach_grid_mapping(
    array: xr.DataArray, variables: Mapping[Any, Any], name: str
) -> xr.DataArray:
    """Attach the array's grid mapping from `variables` as `spatial_ref`, for rioxarray."""
    mapping_name = _get_mapping_name(array)
    if mapping_name not in variables:
        return array
    attrs = {key: _decode_text(value) for key, value in variables[mapping_name].attrs.items()}
    if not attrs.keys() & {"spatial_ref", "crs_wkt"}:
        crs = _parse_crs(attrs, f"The grid mapping {mapping_name!r} of {name}")
        if crs is not None:
            attrs["crs_wkt"] = crs.to_wkt()
    array = array.drop_vars(mapping_name, errors="ignore").assign_coords(spatial_ref=((), 0, attrs))
    array.attrs = array.attrs | {"grid_mapping": "spatial_ref"}
    array.encoding = {key: value for key, value in array.encoding.items() if key != "grid_mapping"}
    return array


def convert_to_crs_units(array: xr.DataArray) -> xr.DataArray:
    """Convert `y` and `x` from kilometres or scan angles to the unit of the projected CRS."""
    for dim in ("y", "x"):
        units = str(array[dim].attrs.get("units")).lower()
        if not units.startswith(("k", "rad")):
            continue
        crs = array.rio.crs
        if not (crs and crs.is_projected):
            continue
        if units.startswith("rad"):  # the scan angles of a geostationary satellite
            mapping_attrs = array[array.rio.grid_mapping].attrs
            metres_per_unit = float(mapping_attrs.get("perspective_point_height", 1))
        else:
            metres_per_unit = get_height_unit_metres(units)
        metres = array[dim].to_numpy().astype(float) * metres_per_unit
        array = array.assign_coords({dim: metres / crs.linear_units_factor[1]})
    return array


def _convert_bound(bound: Any, sign: int, array: xr.DataArray, stored_dtype: np.dtype) -> float:
    """Return a lower (`sign` -1) or upper bound in stored units, with a margin for rounding."""
    if bound is None or stored_dtype.kind not in "iuf":
        return sign * np.inf
    value, metadata = float(np.asarray(bound).item()), array.attrs | array.encoding
    scale, offset = _get_scale_and_offset(metadata)
    is_packed = (scale, offset) != (1, 0)
    if stored_dtype.kind == "f":
        with np.errstate(over="ignore"):
            value = float(stored_dtype.type(value))
        margin = _FLOAT_TOLERANCE * (abs(value) + abs(offset / scale))
    else:
        if str(metadata.get("_Unsigned")).lower() == "true":
            if "_Unsigned" in array.attrs:  # the values are still signed
                return sign * np.inf
            if value < 0:
                value += 2 ** (8 * stored_dtype.itemsize)
        # By the CF conventions, float bounds on packed integers are in unpacked units.
        is_float = np.asarray(bound).dtype.kind == "f"
        if is_packed and is_float and _could_be_unpacked(array, stored_dtype):
            value = (value - offset) / scale
        margin = 0.5
    return value + sign * margin if is_packed else value


def _could_be_unpacked(array: xr.DataArray, stored_dtype: np.dtype) -> bool:
    """Return whether the bounds, once packed, fit the dtype. GDAL and JSON lose their types."""
    scale, offset = _get_scale_and_offset(array.attrs | array.encoding)
    bounds = np.hstack([array.attrs[key] for key in _RANGE_ATTRS if key in array.attrs])
    largest_packed = np.abs((bounds.astype(float) - offset) / scale).max()
    return bool(scale > 0 and largest_packed <= 2 ** (8 * stored_dtype.itemsize))


def _get_scale_and_offset(metadata: Mapping[Any, Any]) -> tuple[float, float]:
    scale = float(np.ravel(metadata.get("scale_factor", 1))[0])
    offset = float(np.ravel(metadata.get("add_offset", 0))[0])
    return scale or 1.0, offset


def _get_mapping_name(array: xr.DataArray) -> str:
    """Return the name of the grid mapping for the array's own axes, without its group path."""
    name = str(array.encoding.get("grid_mapping", array.attrs.get("grid_mapping", "spatial_ref")))
    for entry_name, axes in _MAPPING_ENTRY_PATTERN.findall(name):
        if {axis.rpartition("/")[2] for axis in axes.split()} & set(array.dims):
            name = entry_name
    return name.strip().rpartition("/")[2]


def _parse_crs(attrs: dict[str, Any], description: str) -> pyproj.CRS | None:
    with wrap_read_errors(description, pyproj.exceptions.CRSError):
        for key in _CRS_ATTRS:
            if key in attrs:
                return pyproj.CRS(attrs[key])
        if "grid_mapping_name" not in attrs:
            return None
        try:
            return pyproj.CRS.from_cf(attrs)
        except KeyError as error:
            raise ValueError(f"it lacks {error}.") from None


def _decode_text(value: Any) -> Any:
    """Decode text as UTF-8. h5netcdf assumes ASCII, and leaves a degree sign as surrogates."""
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    return value.decode(errors="replace") if isinstance(value, bytes) else value
