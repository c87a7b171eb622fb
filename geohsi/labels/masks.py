"""Boolean masks over the pixels of a scene or cube, or the samples of a table."""

from typing import Any

import numpy as np
import xarray as xr

from ..core.errors import Argument, GeohsiError
from ..core.legend import get_label_nodata
from ..grid import Grid, get_spatial_coords
from ..io.features import FeatureReader
from .opening import build_raster_labels, open_labels
from .samples import resample_labels
from .sources import concatenate_features, read_sources


def open_pixel_mask(mask: Any, like: xr.Dataset | xr.DataArray, argument: str) -> xr.DataArray:
    """Return a mask as booleans ``(y, x)`` or ``(sample,)`` on the pixels of `like`.

    Parameters
    ----------
    mask
        An array or raster file that is true, or not 0, in the masked pixels; or polygons.
    like
        A scene, cube or table.
    argument
        The name of the argument, for messages.
    """
    if "sample" in like.dims:
        values = np.asarray(mask)
        if values.shape != (like.sizes["sample"],) or values.dtype.kind not in "biu":
            raise GeohsiError(
                Argument(argument, subject=True),
                f" must have a boolean for each of the {like.sizes['sample']} samples, but has "
                f"{values.dtype} values of shape {values.shape}.",
            )
        return xr.DataArray(values.astype(bool), get_spatial_coords(like), ("sample",))

    if isinstance(mask, np.ndarray):
        mask = xr.DataArray(mask, dims=("y", "x")[: mask.ndim])
    if isinstance(mask, xr.DataArray):
        if set(mask.dims) != {"y", "x"}:
            raise GeohsiError(
                Argument(argument, subject=True),
                f" must have the dimensions y and x, not {mask.dims}.",
            )
        is_set = mask.notnull() & (mask != 0) & (mask != get_label_nodata(mask))
        labels = is_set.astype(np.uint8).drop_attrs(deep=False)
    else:
        labels = _open_mask_source(mask, like)
    codes, _ = resample_labels(labels, Grid.from_xarray(like))
    return xr.DataArray(codes > 0, get_spatial_coords(like), ("y", "x"))


def _open_mask_source(source: Any, like: xr.Dataset | xr.DataArray) -> xr.DataArray:
    """Return labels that are positive inside polygons, or where a raster is not 0."""
    tables, tiles = read_sources(source, Grid.from_xarray(like), FeatureReader(), None)
    if tiles:
        return build_raster_labels(tiles, like, None, 0)
    features, _ = concatenate_features(tables, Grid.from_xarray(like))
    return open_labels(features[[features.geometry.name]].assign(label=1), like=like)
