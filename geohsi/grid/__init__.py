"""Where pixels lie: the grid of an xarray object, and moving rasters between grids."""

from .grid import Grid, get_spatial_coords
from .mosaic import align_to_grid

__all__ = ["Grid", "align_to_grid", "get_spatial_coords"]
