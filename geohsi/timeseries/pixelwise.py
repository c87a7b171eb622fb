"""Tiles and statistics for the products that treat each pixel's series independently."""

import math

import dask.array as da
import numpy as np

from ..grid.chunks import TileLayout, plan_tiles

_MIN_TILE_PIXEL_COUNT = 256
_MAX_TILE_SIZE = 2**22  # values


def plan_pixel_tiles(values: da.Array, date_count: int) -> TileLayout:
    """Return tiles of `values` (time, band, y, x) for tasks that each read `date_count` dates.

    No tile straddles two chunks, unless the chunks are tiny. Such a tile would keep a whole row of
    chunks in memory until the next row of tiles.
    """
    side = max(math.isqrt(_MAX_TILE_SIZE // (date_count * values.shape[1])), 8)
    heights, widths = values.chunks[2:]
    if max(heights) * max(widths) < _MIN_TILE_PIXEL_COUNT:
        return plan_tiles(values.shape, side, worker_count=1)
    row_tiles = [plan_tiles((height, max(widths)), side, worker_count=1)[0] for height in heights]
    column_tiles = [plan_tiles((max(heights), width), side, worker_count=1)[1] for width in widths]
    return sum(row_tiles, ()), sum(column_tiles, ())


def compute_clear_quantile(values: np.ndarray, quantile: float) -> np.ndarray:
    """Return what `numpy.nanquantile` gives along the first axis, many times faster."""
    ordered = np.moveaxis(values, 0, -1).copy()
    ordered.sort()  # NaN goes last
    last_ranks = (len(values) - 1 - np.isnan(values).sum(axis=0)).clip(0)
    positions = quantile * last_ranks[..., None]
    lower = np.take_along_axis(ordered, np.floor(positions).astype(int), axis=-1)
    upper = np.take_along_axis(ordered, np.ceil(positions).astype(int), axis=-1)
    fractions = (positions % 1).astype(values.dtype)
    return (lower + fractions * (upper - lower))[..., 0]
