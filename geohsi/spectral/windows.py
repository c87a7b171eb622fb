"""The overlapping window around every pixel, as a lazy array."""

import dask.array as da
import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from ..core.errors import check_integer
from ..grid.chunks import plan_tiles
from ..grid.tiling import add_halo
from .scene import convert_to_dask, transpose_bands_first

_CHUNK_SIZE = 2**25  # values


def windows[SceneLike: (xr.Dataset, xr.DataArray)](
    scene: SceneLike, size: int, *, edge: str = "reflect"
) -> SceneLike:
    """Cut the window around every pixel, lazily.

    Parameters
    ----------
    size
        The width of a window in pixels, an odd number.
    edge
        What lies beyond the scene: ``"reflect"`` (about the edge pixel), ``"wrap"`` or ``"zero"``.

    Returns
    -------
    xarray.Dataset or xarray.DataArray
        Each variable as ``(y, x, band, window_y, window_x)``.
    """
    size = check_integer("A window's size", size, odd=True)
    if isinstance(scene, xr.Dataset):
        rasters = {name: array for name, array in scene.items() if {"y", "x"} <= set(array.dims)}
        return xr.Dataset(
            {name: windows(array, size, edge=edge) for name, array in rasters.items()}
        )

    array, halo = transpose_bands_first(scene), size // 2
    side = max(int(np.sqrt(_CHUNK_SIZE / len(array))) // size, 2 * size)
    tiles = plan_tiles(array.shape, side, min_height=side)
    values = convert_to_dask(array)
    data = da.blockwise(
        view_windows,
        "yxbij",
        add_halo(values, tiles, halo, edge),
        "byx",
        size=size,
        new_axes={"i": size, "j": size},
        adjust_chunks=dict(zip("yx", tiles, strict=True)),
        meta=np.empty((0,) * 5, values.dtype),
    )
    offsets = np.arange(-halo, halo + 1)
    dims = ("y", "x", array.dims[0], "window_y", "window_x")
    result = xr.DataArray(data, array.coords, dims, name=scene.name)
    result = result.assign_coords(window_y=offsets, window_x=offsets)
    return result if scene.ndim == 3 else result.isel({array.dims[0]: 0})


def view_windows(tile: np.ndarray, size: int) -> np.ndarray:
    """Return a view ``(y, x, band, size, size)`` of a tile ``(band, y, x)`` with a halo."""
    return np.moveaxis(sliding_window_view(tile, (size, size), axis=(1, 2)), 0, 2)
