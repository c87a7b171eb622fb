"""The target area that `like=` names: the grid of an xarray object, or polygons to clip to."""

from dataclasses import dataclass
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from ..core.errors import Argument, GeohsiError
from ..grid import Grid
from ..grid.scanline import rasterize_geometries
from .formats.vector import read_features, to_pixel_coordinates


@dataclass(frozen=True)
class TargetArea:
    """A grid and, if it is clipped, the polygons in its pixel coordinates."""

    grid: Grid
    polygons: np.ndarray | None = None

    @classmethod
    def from_like(cls, like: Any, source_grid: Grid) -> Self:
        """Return the area of `like`. Polygons crop `source_grid` to the pixels that they cover."""
        if like is None:
            return cls(source_grid)
        if isinstance(like, xr.DataArray | xr.Dataset):
            return cls(Grid.from_xarray(like))

        polygons = _read_polygons(like, source_grid)
        runs = rasterize_geometries(to_pixel_coordinates(polygons, source_grid), source_grid.shape)
        if not len(runs.starts):
            raise GeohsiError(
                Argument("like"), " has no polygon that overlaps the imagery. Check its CRS."
            )
        rows, start_columns = np.divmod(runs.starts, source_grid.shape[1])
        stop_columns = start_columns + runs.stops - runs.starts
        grid = source_grid.window(
            slice(int(rows.min()), int(rows.max()) + 1),
            slice(int(start_columns.min()), int(stop_columns.max())),
        )
        return cls(grid, to_pixel_coordinates(polygons, grid))

    def clip_values(self, values: da.Array) -> da.Array:
        """Return `values` (..., y, x) with NaN at the pixels whose centres are in no polygon."""
        if self.polygons is None:
            return values
        runs = rasterize_geometries(self.polygons, self.grid.shape)
        inside, _ = runs.rasterize_codes(
            np.zeros(len(self.polygons), int), np.ones(1, bool), 0, self.grid.shape
        )
        is_inside = da.asarray(inside.to_array()).rechunk(values.chunks[-2:])
        return da.where(is_inside, values, np.array(np.nan).astype(values.dtype))


def _read_polygons(source: Any, grid: Grid) -> np.ndarray:
    """Return the polygons of a vector file, GeoDataFrame or geometry, in the CRS of `grid`."""
    import geopandas
    import shapely

    if isinstance(source, shapely.Geometry):
        source = geopandas.GeoSeries([source])
    geometries = read_features(source, grid).geometry.to_numpy()
    is_polygon = shapely.get_dimensions(geometries) == 2
    is_finite = np.isfinite(shapely.bounds(geometries)).all(axis=1)
    return geometries[is_polygon & is_finite]
