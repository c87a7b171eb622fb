"""Edge-preserving smoothing of class probabilities with a bilateral filter."""

import dask.array as da
import numpy as np
import xarray as xr

from ..core.errors import GeohsiError, check_integer
from ..grid.chunks import plan_tiles
from ..grid.tiling import map_tiles
from .classes import validate_probabilities

_TILE_SIZE = 256
_MIN_CHUNK_SIZE = 32


def smooth(probabilities: xr.DataArray, size: int = 7) -> xr.DataArray:
    """Remove speckle from class probabilities with a bilateral filter, lazily.

    Each pixel becomes a weighted mean of its neighbours. A neighbour's weight falls with its
    distance and with the difference between the two pixels' probabilities, which preserves edges.

    Parameters
    ----------
    probabilities
        ``(label, y, x)``.
    size
        The width of the neighbourhood in pixels, an odd number.

    Returns
    -------
    xarray.DataArray
        Float32 probabilities like the input. NaN pixels stay NaN and affect no other pixel.
    """
    radius = check_integer("size", size, odd=True) // 2
    if set(validate_probabilities(probabilities).dims) != {"label", "y", "x"}:
        raise GeohsiError(
            f"probabilities must have dimensions (label, y, x), got {probabilities.dims}."
        )
    transposed = probabilities.transpose("label", "y", "x")
    values = da.asarray(transposed.data, name=False)
    tiles, min_tile_size = values.chunks[1:], max(_MIN_CHUNK_SIZE, radius)
    if transposed.chunks is None or min(map(min, tiles)) < min_tile_size:
        tiles = plan_tiles(values.shape, max(_TILE_SIZE, 4 * radius), min_height=min_tile_size)
    filtered = map_tiles(
        _filter_tile, values, radius, tiles=tiles, leading=(len(values),), halo=radius, edge="zero"
    )
    result = transposed.copy(data=filtered).transpose(*probabilities.dims)
    if "window" in result.attrs:  # each pixel now also depends on its neighbours' windows
        result.attrs["window"] += 2 * radius
    return result


def _filter_tile(tile: np.ndarray, radius: int) -> np.ndarray:
    """Return the filtered interior of a tile (label, y, x) that has a halo of `radius` pixels."""
    import torch

    from ..networks.bilateral import smooth_probabilities

    is_valid = tile.sum(axis=0) > 0  # false for NaN, and for the zeros outside the scene
    values = torch.from_numpy(np.where(is_valid, tile, 0).astype(np.float32))
    smoothed = smooth_probabilities(values, radius).numpy()
    height, width = smoothed.shape[1:]
    return np.where(is_valid[radius : radius + height, radius : radius + width], smoothed, np.nan)
