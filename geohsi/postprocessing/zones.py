"""Opening the zones of `zonal_stats`: vector features, or a raster of object ids."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import xarray as xr
from affine import Affine

from ..grid import Grid
from ..io.features import FeatureReader
from ..io.files import File
from .object_ids import align_ids, convert_to_ids
from .opening import open_array
from .polygons import trace_objects

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".img", ".hdr", ".nc", ".zarr")


@dataclass(frozen=True)
class Zones:
    """The geometries to summarise a raster in.

    Attributes
    ----------
    features
        The geometries with their own columns, indexed by their key or object id.
    name
        What messages call them.
    grid
        The raster's grid. If neither it nor the ids have a transform, it has the identity.
    """

    features: "GeoDataFrame"
    name: str
    grid: Grid


def open_zones(source: Any, reader: FeatureReader, grid: Grid) -> Zones:
    """Read vector features with `reader`, or trace a raster of ids, for a raster on `grid`."""
    if not _is_raster(source):
        table = reader.read_table(source, reader.read_text(source), keep_keys=True)
        features = table.features.reset_index(drop=True) if table.is_csv else table.features
        return Zones(features, table.name, grid)

    array, name = open_array(source, holds="classes")
    ids = convert_to_ids(array, name)
    if grid.transform is None or Grid.from_xarray(ids).transform is None:
        ids = align_ids(ids, grid, name)
        grid = Grid(grid.shape, grid.transform or Affine.identity(), grid.crs)
    return Zones(trace_objects(ids), name, grid)


def _is_raster(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return File.from_path(source).suffix in _RASTER_SUFFIXES
    return isinstance(source, xr.DataArray | xr.Dataset)
