"""Rasters of object ids. Unlike a class map, one has no legend and any number of values."""

import dask.array as da
import numpy as np
import xarray as xr

from ..core.errors import GeohsiError
from ..core.values import build_value_array, get_quantity
from ..grid import Grid, get_spatial_coords
from ..grid.mosaic import align_to_grid
from ..io.formats.gdal import QUANTITY_TAG
from .opening import get_nodata

OBJECT_ID = "object_id"  # the quantity of such a raster, which its files keep
NO_OBJECT = -1  # the nodata after `convert_to_ids`, since other software may number from 0


def build_id_array(ids: da.Array, like: xr.DataArray | xr.Dataset) -> xr.DataArray:
    """Return `ids` ``(y, x)``, with 0 for no object, on the grid of `like`."""
    array = build_value_array(ids, ("y", "x"), get_spatial_coords(like), OBJECT_ID)
    return array.rename(OBJECT_ID).assign_attrs(nodata=0)


def holds_object_ids(array: xr.DataArray) -> bool:
    """Return whether `array` comes from a segmentation, directly or through a file."""
    # rioxarray copies a file's tags into the attrs.
    is_marked = OBJECT_ID in (get_quantity(array), array.attrs.get(QUANTITY_TAG))
    return is_marked and array.dtype != bool


def convert_to_ids(array: xr.DataArray, name: str) -> xr.DataArray:
    """Return lazy int64 ids ``(y, x)`` for an array from `open_array`, validated when computed."""
    if array.ndim != 2:
        raise GeohsiError(f"{name} must hold one band of object ids, got {dict(array.sizes)}.")
    nodata = 0 if holds_object_ids(array) else get_nodata(array)
    ids = array.data.map_blocks(_convert_block, nodata, name, meta=np.empty((0, 0), np.int64))
    return xr.DataArray(ids, array.coords, ("y", "x"), OBJECT_ID, {"nodata": NO_OBJECT})


def align_ids(ids: xr.DataArray, grid: Grid, name: str) -> xr.DataArray:
    """Lazily resample `ids` from `convert_to_ids` to `grid`."""
    values = ids.data[None].astype(np.float64)
    aligned = align_to_grid(values, Grid.from_xarray(ids), grid, name=name, value_kind="classes")
    array = xr.DataArray(aligned[0], grid.build_coords(), ("y", "x"), attrs=ids.attrs)
    return convert_to_ids(array, name)


def _convert_block(block: np.ndarray, nodata: float | None, name: str) -> np.ndarray:
    is_object = np.isfinite(block) & (block != nodata)
    is_invalid = block < 0
    if block.dtype.kind == "f":
        # Above this limit, neighbouring whole numbers round to the same float.
        max_exact = 2.0 ** (np.finfo(block.dtype).nmant + 1)
        is_invalid |= (block != block.round()) | (block >= max_exact)
    is_invalid &= is_object
    if is_invalid.any():
        raise GeohsiError(
            f"{name} holds {block[is_invalid][0]:.10g}, but object ids are whole numbers from 0 "
            f"that {block.dtype} stores exactly. If it marks missing pixels, declare it as nodata."
        )
    ids = np.where(is_object, block, 0).astype(np.int64)
    ids[~is_object] = NO_OBJECT
    return ids
