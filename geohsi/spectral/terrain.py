"""Heights above the local ground, from a digital surface model."""

import math
from collections.abc import Sequence

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from ..core.errors import build_argument_error
from ..grid import Grid
from ..grid.tiling import map_tiles

Surface = bool | Sequence[bool] | None

MAX_GROUND_WINDOW = 151  # pixels

_MAX_OBJECT_WIDTH = 150  # metres; a wider building or crown counts as a hill
_MIN_GROUND_WINDOW, _DEFAULT_GROUND_WINDOW = 9, 41  # pixels
_MIN_GROUND_FRACTION = 0.001  # of the pixels; fewer zeros than that are padding
_TILE_SIDE = 512


def choose_ground_windows(
    lidars: Sequence[da.Array], grid: Grid, surface: Surface
) -> tuple[int, ...]:
    """Return the width of the structuring element for each layer, or 0 to leave it unchanged.

    Parameters
    ----------
    lidars
        Parts ``(layer, y, x)`` of the LiDAR of one or more scenes.
    grid
        Gives the pixel size.
    surface
        Which layers are surface models. By default all are, except those with a mode at 0.
    """
    layer_count = len(lidars[0])
    if surface is None:
        counts = dask.compute(*map(_count_low_heights, lidars))
        near_zero, near_one, total = np.sum(counts, axis=0)
        has_zero_mode = (near_zero > 1.5 * near_one) & (near_zero > _MIN_GROUND_FRACTION * total)
        surface = (~has_zero_mode).tolist()
    if np.shape(surface) not in ((), (layer_count,)) or np.asarray(surface).dtype != bool:
        expected = f"True, False or one of them for each of the {layer_count} LiDAR layer(s)"
        raise build_argument_error("surface", expected, surface)
    width = _DEFAULT_GROUND_WINDOW
    if grid.transform and grid.crs and grid.crs.is_projected:
        pixel_metres = abs(grid.transform.determinant) ** 0.5 * grid.crs.linear_units_factor[1]
        width = int(
            np.clip(_MAX_OBJECT_WIDTH / pixel_metres, _MIN_GROUND_WINDOW, MAX_GROUND_WINDOW)
        )
        width = width // 2 * 2 + 1
    return tuple(width if flag else 0 for flag in np.broadcast_to(surface, layer_count))


def subtract_ground(lidar: da.Array, windows: tuple[int, ...]) -> da.Array:
    """Return lazy heights ``(layer, y, x)`` above the local ground, in the same chunks.

    The ground is a morphological opening with a square structuring element of each layer's width
    in `windows`. The element may extend past the data, so that a plane is its own ground.
    """
    if not any(windows):
        return lidar
    sides = tuple(size * math.ceil(_TILE_SIDE / size) for size in lidar.chunksize[1:])
    heights = map_tiles(
        _subtract_opening,
        lidar.astype(np.float32),
        windows,
        tiles=normalize_chunks(sides, lidar.shape[1:]),
        leading=(len(lidar),),
        halo=max(windows) - 1,
        edge="zero",
        fill_value=np.nan,
    )
    return heights.rechunk(lidar.chunks, method="tasks")


def _count_low_heights(lidar: da.Array) -> da.Array:
    """Count the heights of each layer that are within 0.5 m of 0 m, of 1 m, and all of them."""
    masks = abs(lidar) < 0.5, abs(lidar - 1) < 0.5, da.isfinite(lidar)
    return da.stack([mask.sum(axis=(1, 2)) for mask in masks])


def _subtract_opening(tile: np.ndarray, windows: tuple[int, ...]) -> np.ndarray:
    from scipy.ndimage import maximum_filter, minimum_filter

    halo = max(windows) - 1
    centre = tuple(slice(halo, size - halo) for size in tile.shape[1:])
    heights = tile[:, *centre].copy()
    for layer, height, width in zip(tile, heights, windows, strict=True):
        if width:
            erosion = minimum_filter(np.where(np.isfinite(layer), layer, np.inf), width)
            with np.errstate(invalid="ignore"):
                height -= maximum_filter(erosion, width)[centre]
    return heights
