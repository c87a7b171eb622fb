"""Opening class maps, probabilities and values, from arrays or from files of any software.

A pixel is missing if it is NaN, masked, or equal to the declared nodata. Without a declared nodata,
0 is a class, as it is to GDAL. Dates and durations are opened as days, as files store them.
"""

import math
import os
import uuid
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Literal

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import GeohsiError, build_argument_error, format_list, get_option
from ..core.legend import Legend, drop_inherited_legend, is_derived, validate_class_codes
from ..core.values import build_value_array, get_quantity
from ..grid import Grid
from ..grid.dates import DATE_UNITS, encode_dates
from ..io.formats.arrays import (
    decode_array,
    get_storage,
    is_packed,
    rename_spatial_dims,
    select_variable,
    transpose_to_raster,
)
from ..io.formats.cf import is_as_stored
from ..io.formats.detection import Source
from ..io.raster import Raster
from ..io.series import open_series
from ..io.sources import Sources
from ..io.tiles import list_raster_parts, mosaic_rasters, read_rasters
from ..io.writers.cog import is_geotiff_directory

Holds = Literal["classes", "values"]

# Maps are processed in tiles of a fixed size, so that sums do not depend on the input's chunks.
TILE_SIZE = 1024
# Stands in for the nodata of a map that has none: class codes are never negative.
NO_CODE = -1

_DEFAULT_NODATA = -9999  # the value that the file readers treat as missing if none is declared
_NODATA_ATTRS = ("nodata", "_FillValue", "missing_value")
# A lazy `.dt.year` and the like declares integers, but computes NaN for NaT.
_DATE_FIELDS = ("year", "quarter", "month", "day", "dayofyear", "days")
_MAP_ATTRS = ("class_codes", "class_names", "class_colors", "window")


def open_map(source: Source, variable: str | None = None) -> xr.DataArray:
    """Open a class map as lazy integer codes, as `convert_to_map` returns them."""
    array, name = open_array(source, variable, "classes")
    if get_quantity(array) and array.dtype.kind == "f":
        raise GeohsiError(f"{name} holds values of {get_quantity(array)}, not classes.")
    return convert_to_map(array, name)


def open_results(
    source: Source, variable: str | None, holds: Holds | None
) -> dict[str, xr.DataArray]:
    """Apply `open_result` to each variable of a Dataset with dates, or else to the one raster.

    Such a Dataset comes from `extract_phenology` or `detect_changes`, and may be a Zarr store or a
    directory of GeoTIFFs. The keys are the variables' names, or an empty string for one raster.
    """
    variables = _list_dated_variables(source)
    if not variables:
        if variable is None and isinstance(source, xr.Dataset) and "fraction" in source:
            variable = "fraction"  # of `unmix_spectra`, and not its residual
        return {"": open_result(source, variable, holds)}
    if variable is None and len(variables) == 1:
        (variable,) = variables
    if variable is not None:
        if variable not in variables:
            raise build_argument_error("variable", f"one of {format_list(variables, 12)}", variable)
        return {"": open_result(variables[variable], None, holds)}
    variables.pop("quality", None)  # phenology's bit flags, whose mean is meaningless
    return {name: open_result(raster, None, None) for name, raster in variables.items()}


def open_result(source: Source, variable: str | None, holds: Holds | None) -> xr.DataArray:
    """Open a raster as a lazy map, as probabilities or as values.

    Returns
    -------
    xarray.DataArray
        Codes ``(y, x)`` from `convert_to_map`, probabilities ``(label, y, x)``, or values from
        `convert_to_values`: ``(band, y, x)`` or ``(time, band, y, x)``.
    """
    array, name = open_array(source, variable, holds)
    # Probabilities have class codes as labels, and the fractions of `unmix_spectra` have names.
    if "label" in array.dims and array.label.dtype.kind in "iuf" and holds != "values":
        return array
    if holds == "classes" or (holds is None and _is_map_by_default(array)):
        return convert_to_map(array, name)

    values = convert_to_values(array, name)
    extra_dims = [dim for dim in values.dims[:-2] if dim != "time"]
    if extra_dims != ["band"]:
        values = values.drop_vars("band", errors="ignore")  # the scalar that `sel(band=)` leaves
        values = (
            values.rename({extra_dims[0]: "band"}) if extra_dims else values.expand_dims("band")
        )
    return values.transpose(..., "band", "y", "x")


def open_array(
    source: Source, variable: str | None = None, holds: Holds | None = None
) -> tuple[xr.DataArray, str]:
    """Return a lazy array ``(..., y, x)`` with its nodata unapplied, and its name for messages."""
    if holds is not None:
        get_option("holds", holds, dict.fromkeys(("classes", "values")))
    items = Sources.from_argument(source).entries
    parts = list_raster_parts(items)
    if len(parts) == 1 and isinstance(parts[0][0], xr.Dataset | xr.DataArray):
        name = parts[0][1]
        array = _orient_array(select_variable(parts[0][0], name, variable, (4, 2, 3)), name)
    elif holds != "classes" and any(item.is_container for item in items):
        array, name = open_series(source), items[0].name
    else:
        rasters = read_rasters(source, variable)
        if holds != "classes" and len({raster.grid for raster in rasters}) < len(rasters):
            # Files on the same grid are dates. In a mosaic, the first would hide the others.
            array, name = open_series(source), items[0].name
        else:
            array, name = _join_rasters(rasters, holds)

    if array.dtype.kind in "mM":
        array = _convert_to_days(array)
    elif array.name in _DATE_FIELDS and array.dtype == np.int64 and array.chunks:
        array = array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        raise GeohsiError(f"{name} holds {array.dtype} values, not real numbers.")
    Grid.from_xarray(array)  # raises if the coordinates form no grid
    if array.ndim == 3 and len(array) == 1 and array.dims[0] not in ("label", "time"):
        array = array.squeeze(array.dims[0], drop=True)
    if array.chunks is None:
        array = array.chunk(TILE_SIZE, token=uuid.uuid4().hex)
    return array, name


def convert_to_map(array: xr.DataArray, name: str) -> xr.DataArray:
    """Return lazy integer codes ``(y, x)``, which are validated as they are computed.

    The attrs hold the legend, and ``nodata`` unless no pixel can be missing.
    """
    if "label" in array.dims:
        raise GeohsiError(f"{name} holds probabilities. Convert them with geohsi.most_likely.")
    if holds_dates(array):
        raise GeohsiError(f"{name} holds dates, not classes. Use its .dt.year for a map of years.")
    if array.size > array.sizes["y"] * array.sizes["x"]:
        layer_count = np.prod(array.shape[:-2])
        raise GeohsiError(f"{name} has {layer_count} bands or dates; a class map has one.")
    array = _drop_inherited_nodata(array.squeeze(array.dims[:-2], drop=True), name)

    input_nodata, dtype = get_nodata(array), array.dtype
    if dtype.kind in "bf":
        dtype = np.dtype(np.uint8 if dtype.kind == "b" else np.uint32)
    nodata = input_nodata if _can_store(dtype, input_nodata) else None
    if nodata is None and array.dtype.kind == "f":
        nodata = np.iinfo(dtype).max  # replaces NaN
    meta = np.empty((0, 0), dtype)
    codes = array.data.map_blocks(_convert_block, input_nodata, nodata, meta.dtype, name, meta=meta)

    source_attrs = drop_inherited_legend(array).attrs
    attrs = {key: value for key, value in source_attrs.items() if key in _MAP_ATTRS}
    # Even an empty list marks the array as a map, so that a mask of it does not keep its nodata.
    attrs["class_codes"] = list(attrs.get("class_codes", ()))
    if nodata is not None:
        attrs["nodata"] = int(nodata)
    result = xr.DataArray(codes, array.coords, ("y", "x"), "classes", attrs)
    result.encoding["dtype"] = dtype
    return result


def convert_to_values(array: xr.DataArray, name: str) -> xr.DataArray:
    """Return lazy floats with the array's valid range, nodata and scale applied."""
    if is_packed(array) and array.dtype.kind == "f" and not is_as_stored(array):
        raise GeohsiError(
            f"{name} was computed from packed values and inherited their scale_factor and "
            "add_offset, which may no longer apply. Open its source with mask_and_scale=True, or "
            "remove them with drop_attrs()."
        )
    values = decode_array(_drop_inherited_nodata(drop_inherited_legend(array), name))
    return values.astype(np.result_type(values.dtype, np.float32))


def holds_dates(array: xr.DataArray) -> bool:
    """Return whether an array from `open_array` holds days since 1970."""
    return array.dtype.kind == "f" and str(array.attrs.get("units")) == DATE_UNITS


def get_nodata(array: xr.DataArray) -> float | None:
    """Return the declared nodata value, or None if only NaN marks missing pixels."""
    # `rio.nodata` would raise for an inherited value that the array's dtype cannot hold.
    nodata = get_storage(array)["nodata"]
    if nodata is None or array.dtype == bool:
        return None
    nodata = float(np.ravel(nodata)[0])
    return None if math.isnan(nodata) else nodata


def drop_nodata(array: xr.DataArray) -> xr.DataArray:
    """Return the array without the attrs that declare a nodata value."""
    attrs = {key: value for key, value in array.attrs.items() if key not in _NODATA_ATTRS}
    return array.drop_attrs(deep=False).assign_attrs(attrs)


def has_inherited_zero_nodata(array: xr.DataArray) -> bool:
    """Return whether the array declares a nodata of 0 only because xarray copied the attribute."""
    # rioxarray sets scale_factor on whatever it reads.
    is_computed = is_derived(array) or ("scale_factor" in array.attrs and not is_as_stored(array))
    return is_computed and get_nodata(array) == 0


def _list_dated_variables(source: Source) -> dict[str, Source]:
    """Return the rasters of a Dataset by name, in memory or on disk, if any of them holds dates."""
    if isinstance(source, str | os.PathLike) and is_geotiff_directory(Path(source)):
        paths = sorted(Path(source).glob("*.tif"))
        has_dates = any(np.dtype(read_rasters(path, None)[0].dtype).kind == "M" for path in paths)
        return {path.stem: path for path in paths} if has_dates else {}

    parts = list_raster_parts(Sources.from_argument(source).entries)
    if len(parts) != 1 or not isinstance(dataset := parts[0][0], xr.Dataset):
        return {}
    names = sorted(str(name) for name, array in dataset.items() if {"y", "x"} <= set(array.dims))
    if not any(dataset[name].dtype.kind == "M" for name in names):
        return {}
    return {name: select_variable(dataset, parts[0][1], name, ()) for name in names}


def _convert_to_days(array: xr.DataArray) -> xr.DataArray:
    """Return durations as float64 days, or dates as days since 1970."""
    if array.dtype.kind == "m":
        return xr.DataArray(array.data / np.timedelta64(1, "D"), array.coords, array.dims)
    attrs = {"units": DATE_UNITS}
    return xr.DataArray(encode_dates(array.data), array.coords, array.dims, attrs=attrs)


def _drop_inherited_nodata(array: xr.DataArray, name: str) -> xr.DataArray:
    """Remove the nodata that a mask or a recoded map inherited, under which its 0 would be lost."""
    if array.dtype == bool or (has_inherited_zero_nodata(array) and _is_zero_a_class(array, name)):
        return drop_nodata(array)
    return array


def _is_zero_a_class(array: xr.DataArray, name: str) -> bool:
    """Tell a mask or a recoded map from a masked map. Only the values differ, so compute them."""
    data = da.asarray(array.data, name=False)
    source_codes = set(array.attrs.get("class_codes", ()))
    if array.dtype.kind == "f" or not source_codes:
        # The first chunk is usually enough to rule out a 0/1 mask.
        return _is_binary(data.blocks[(0,) * data.ndim]) and _is_binary(data)

    values = set(da.unique(data).compute().tolist())
    if 0 not in values:
        return False
    if len(values) <= 2 or not values <= {0, *source_codes}:
        return True
    if {value + 1 for value in values} <= source_codes:  # either `map - 1` or `map.where(..., 0)`
        raise GeohsiError(
            f"{name} was computed from a map with nodata=0, so its 0 may be nodata or a class. "
            "Name its classes with geohsi.with_legend."
        )
    return False


def _is_binary(data: da.Array) -> bool:
    return bool(((data == 0) | (data == 1) | np.isnan(data)).all())


def _is_map_by_default(array: xr.DataArray) -> bool:
    """Return whether the array has a legend, or is a single layer of plain integers."""
    if "class_codes" in array.attrs:
        return True
    if array.size > array.sizes["y"] * array.sizes["x"]:
        return False
    is_integer = array.dtype.kind in "iu" and not is_packed(array) and not get_quantity(array)
    return is_integer or array.dtype == bool


def _orient_array(array: xr.DataArray, name: str) -> xr.DataArray:
    """Return the array with its spatial dimensions last and named y and x."""
    if array.ndim == 4 and "time" in array.dims:
        return rename_spatial_dims(array, name).transpose("time", ..., "y", "x")
    if set(array.dims) == {"year", "season", "y", "x"}:
        pairs = product(array.year.to_numpy(), array.season.to_numpy())
        array = array.stack(year_season=("year", "season"), create_index=False)
        array["year_season"] = [f"year {year}, season {season}" for year, season in pairs]
    return rename_spatial_dims(transpose_to_raster(array, name), name)


def _join_rasters(tiles: list[Raster], holds: Holds | None) -> tuple[xr.DataArray, str]:
    """Return the mosaic of `tiles`, with the legend, quantity or band names of their files."""
    first = tiles[0]
    for tile in tiles:
        if tile.class_names != first.class_names:
            raise GeohsiError(
                f"{tile.name} and {first.name} name their classes differently. Join them with "
                "geohsi.open_labels first."
            )
    stored_dtype = np.result_type(*(tile.pixels.dtype for tile in tiles))
    float_dtype = np.result_type(np.float32, stored_dtype)
    mosaic = mosaic_rasters([replace(tile, dtype=float_dtype) for tile in tiles], "classes")
    values, coords = mosaic.to_dask(), mosaic.grid.build_coords()
    named_codes = [code for code, name in first.class_names.items() if name]
    legend = Legend.from_codes(
        first.class_codes or named_codes, first.class_names, first.class_colors
    )
    is_scaled = np.any(first.gain != 1) or np.any(first.offset)

    if stored_dtype.kind == "f" and len(first.class_codes) == mosaic.band_count > 1:
        probabilities = values[np.argsort(first.class_codes)]
        array = xr.DataArray(probabilities, coords | legend.to_coords(), ("label", "y", "x"))
    elif mosaic.band_count > 1:
        bands = list(mosaic.band_names or range(1, mosaic.band_count + 1))
        array = xr.DataArray(values, coords | {"band": bands}, ("band", "y", "x"))
    elif first.quantity:
        array = build_value_array(values[0], ("y", "x"), coords, first.quantity)
    elif stored_dtype.kind in "iu" and holds != "values" and not is_scaled:
        dtype, nodata = _choose_code_dtype(tiles, stored_dtype)
        if len(tiles) == 1:
            values = replace(
                first, is_decoded=True
            ).to_dask()  # skips the round trip through floats
        meta = np.empty((0, 0), dtype)
        codes = values[0].map_blocks(_fill_missing, nodata, dtype, mosaic.name, meta=meta)
        array = xr.DataArray(codes, coords, ("y", "x"))
        legend = legend.select_codes(code for code in legend.codes if code != nodata)
        if legend.codes:
            array.attrs |= legend.to_attrs()
        if nodata is not None:
            array.attrs["nodata"] = nodata
        array.encoding["dtype"] = dtype  # the legend is the array's own, not inherited
    else:
        array = xr.DataArray(values[0], coords, ("y", "x"))
    if np.dtype(first.dtype).kind == "M":
        array.attrs["units"] = DATE_UNITS
    if first.model_window_size:
        array.attrs["window"] = first.model_window_size
    return array, mosaic.name


def _choose_code_dtype(tiles: list[Raster], dtype: np.dtype) -> tuple[np.dtype, int | None]:
    """Return a dtype and a nodata value that can mark every missing pixel of integer `tiles`."""
    declared = {None if tile.nodata is None else np.ravel(tile.nodata)[0] for tile in tiles}
    nodata = declared.pop()
    if not declared and _can_store(dtype, nodata):
        return dtype, int(nodata)  # type: ignore[arg-type]
    if len(tiles) > 1 or np.ma.isMaskedArray(tiles[0].pixels[:, :1, :1]):
        # Gaps between tiles, or a mask band, need a value that no class can have.
        dtype = np.dtype(np.int16 if dtype.itemsize == 1 else np.int64)
    return dtype, _DEFAULT_NODATA if _can_store(dtype, _DEFAULT_NODATA) else None


def _can_store(dtype: np.dtype, value: float | None) -> bool:
    """Return whether the integer `dtype` holds `value` exactly."""
    if value is None or not float(value).is_integer():
        return False
    return np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max


def _fill_missing(
    block: np.ndarray, nodata: float | None, dtype: np.dtype, name: str
) -> np.ndarray:
    """Cast `block` to the integer `dtype`, with `nodata` in its masked and non-finite pixels."""
    is_missing, block = np.ma.getmask(block), np.ma.getdata(block)
    if block.dtype.kind == "f":
        is_missing = is_missing | ~np.isfinite(block)
    if not is_missing.any():
        return block.astype(dtype, copy=False)
    if nodata is None:
        raise GeohsiError(f"{name} has values outside its valid range. Declare a nodata value.")
    codes = np.where(is_missing, 0, block).astype(dtype)
    codes[is_missing] = nodata
    return codes


def _convert_block(
    block: np.ndarray, input_nodata: float | None, nodata: float | None, dtype: np.dtype, name: str
) -> np.ndarray:
    """Validate the codes of `block`, and cast it to `dtype` with `nodata` in its missing pixels."""
    if block.dtype.kind == "f" and input_nodata is not None:
        block = np.where(block == input_nodata, np.nan, block)
    if block.dtype not in (bool, np.uint8):  # any byte is a valid code
        flat = block.ravel()  # hashing only the first value of each run is faster
        is_run_start = np.ones(len(flat), bool)
        is_run_start[1:] = flat[1:] != flat[:-1]
        values = pd.unique(flat[is_run_start])
        validate_codes(values[np.isfinite(values) & (values != input_nodata)], name)
    return _fill_missing(block, nodata, dtype, name)


def validate_codes(values: np.ndarray, name: str) -> np.ndarray:
    """Return the distinct `values` as int64, or raise if they cannot be a map's class codes."""
    values = values.astype(np.float64)
    if (values < 0).any() and (values == values.round()).all():
        raise GeohsiError(
            f"{name} holds {values.min():.10g}, but class codes start at 0. If that value marks "
            "missing pixels, declare it as the nodata."
        )
    return validate_class_codes(values, name)
