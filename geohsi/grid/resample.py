"""Resampling a raster onto a window of another grid, with results independent of the window."""

import math
from collections.abc import Callable
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
from rasterio.warp import Resampling, reproject

from .grid import Grid

Window = tuple[slice, slice]  # rows and columns
WindowReader = Callable[[slice, slice], np.ndarray]  # returns floats (layer, y, x) for a window
ValueKind = Literal["spectra", "heights", "classes"]


class _ResamplingMethods(NamedTuple):
    upsampling: Resampling
    downsampling: Resampling


_METHODS = {
    "spectra": _ResamplingMethods(Resampling.nearest, Resampling.average),
    "heights": _ResamplingMethods(Resampling.bilinear, Resampling.average),
    "classes": _ResamplingMethods(Resampling.nearest, Resampling.mode),
}
_MIN_DOWNSAMPLING_RATIO = 1.5  # source pixels per target pixel
_MAX_BLOCK_SIDE = 256  # in target pixels
_MAX_BLOCK_SOURCE_PIXELS = 2**20
_KERNEL_MARGIN = 2  # in source pixels
_PLACEHOLDER_CRS = "EPSG:3857"  # GDAL requires a CRS, even if neither grid has one


def resample_window(
    read: WindowReader, source: Grid, target: Grid, window: Window, value_kind: ValueKind
) -> np.ndarray | None:
    """Resample a raster onto a window of `target`.

    Parameters
    ----------
    read
        Reads a window of the raster.
    source, target
        The raster's grid, and the grid to resample onto.
    window
        The rows and columns of `target` to compute.
    value_kind
        Selects the resampling method.

    Returns
    -------
    ndarray of shape (n_layers, n_rows, n_columns), or None
        NaN outside the raster. None if the whole window is outside it.
    """
    tile = target.window(*window)
    offset = tile.find_offset(source)
    if offset is not None:
        return _read_aligned(read, source, offset, tile.shape)
    method = _select_method(source, target, value_kind)
    if method == Resampling.nearest:
        return _resample_nearest(read, source, tile)
    return _warp_by_blocks(read, source, target, window, method)


def find_source_window(
    source: Grid, target: Grid, window: Window, value_kind: ValueKind
) -> Window | None:
    """Return a window of `source` that contains every pixel that `resample_window` reads."""
    if target.find_offset(source) is not None:
        return _find_covering_window(target.window(*window), source, margin=0)
    if _select_method(source, target, value_kind) != Resampling.nearest:
        side = _compute_block_side(source, target)
        rows, columns = window
        window = _expand_to_blocks(rows, side), _expand_to_blocks(columns, side)
    # The extra margin allows for the curvature of the edges after reprojection.
    return _find_covering_window(target.window(*window), source, margin=4 * _KERNEL_MARGIN)


def compute_resolution_ratio(source: Grid, target: Grid) -> float:
    """Return the number of source pixels per target pixel, at the centre of `source`."""
    y, x = source.shape[0] / 2, source.shape[1] / 2
    columns, rows = source.transform_pixels(
        target, np.array([x, x + 1, x]), np.array([y, y, y + 1])
    )
    jacobian = np.nan_to_num([columns[1:] - columns[0], rows[1:] - rows[0]])
    area = abs(np.linalg.det(jacobian))
    return 1 / area if 0 < area < np.inf else 1


def _select_method(source: Grid, target: Grid, value_kind: ValueKind) -> Resampling:
    if compute_resolution_ratio(source, target) > _MIN_DOWNSAMPLING_RATIO:
        return _METHODS[value_kind].downsampling
    return _METHODS[value_kind].upsampling


def _compute_block_side(source: Grid, target: Grid) -> int:
    """Return the side of the blocks that are warped at once: a power of 2, in target pixels."""
    max_target_pixels = _MAX_BLOCK_SOURCE_PIXELS / compute_resolution_ratio(source, target)
    exponent = math.floor(math.log2(max_target_pixels) / 2)
    return min(2 ** max(exponent, 0), _MAX_BLOCK_SIDE)


def _expand_to_blocks(span: slice, side: int) -> slice:
    return slice(span.start // side * side, math.ceil(span.stop / side) * side)


def _find_covering_window(tile: Grid, source: Grid, margin: int) -> Window | None:
    """Return the window of `source` under `tile` and a margin, or None if it is empty."""
    top, left, bottom, right = tile.find_pixel_bounds(source)
    return _clip_window(source, top - margin, left - margin, bottom + margin, right + margin)


def _clip_window(grid: Grid, top: int, left: int, bottom: int, right: int) -> Window | None:
    rows = slice(max(top, 0), min(bottom, grid.shape[0]))
    columns = slice(max(left, 0), min(right, grid.shape[1]))
    return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None


def _read_aligned(
    read: WindowReader, source: Grid, offset: tuple[int, int], shape: tuple[int, int]
) -> np.ndarray | None:
    top, left = offset
    bottom, right = top + shape[0], left + shape[1]
    window = _clip_window(source, top, left, bottom, right)
    if window is None:
        return None
    rows, columns = window
    values = read(rows, columns)
    row_padding = rows.start - top, bottom - rows.stop
    column_padding = columns.start - left, right - columns.stop
    if not any(row_padding + column_padding):
        return values
    return np.pad(values, [(0, 0), row_padding, column_padding], constant_values=np.nan)


def _resample_nearest(read: WindowReader, source: Grid, tile: Grid) -> np.ndarray | None:
    rows, columns = tile.find_nearest_pixels(source)
    is_valid_row = (rows >= 0) & (rows < source.shape[0])
    is_valid_column = (columns >= 0) & (columns < source.shape[1])
    is_inside = is_valid_row & is_valid_column
    if not is_inside.any():
        return None
    valid_rows, valid_columns = rows[is_valid_row], columns[is_valid_column]
    top, left = valid_rows.min(), valid_columns.min()
    values = read(slice(top, valid_rows.max() + 1), slice(left, valid_columns.max() + 1))
    rows = np.where(is_valid_row, rows - top, 0)
    columns = np.where(is_valid_column, columns - left, 0)
    is_separable = rows.shape[1] == 1 and columns.shape[0] == 1
    if is_separable:
        values = values.take(columns[0], axis=2).take(rows[:, 0], axis=1)
    else:
        values = values.reshape(len(values), -1).take(rows * values.shape[2] + columns, axis=1)
    values[:, ~is_inside] = np.nan
    return values


def _warp_by_blocks(
    read: WindowReader, source: Grid, target: Grid, window: Window, method: Resampling
) -> np.ndarray | None:
    """Warp fixed blocks of `target`, since GDAL's approximate transform depends on the extent."""
    rows, columns = window
    height, width = rows.stop - rows.start, columns.stop - columns.start
    side = _compute_block_side(source, target)
    tops, lefts = (range(span.start // side * side, span.stop, side) for span in window)
    result = None
    for top, left in product(tops, lefts):
        block = target.window(slice(top, top + side), slice(left, left + side))
        source_window = _find_covering_window(block, source, _KERNEL_MARGIN)
        if source_window is None:
            continue
        warped = _warp_layers(read(*source_window), source.window(*source_window), block, method)
        if result is None:
            result = np.full((len(warped), height, width), np.nan, warped.dtype)
        result_rows, block_rows = _intersect_with_block(rows, top, side)
        result_columns, block_columns = _intersect_with_block(columns, left, side)
        result[:, result_rows, result_columns] = warped[:, block_rows, block_columns]
    return result


def _intersect_with_block(span: slice, block_start: int, side: int) -> tuple[slice, slice]:
    """Return the overlap of `span` and a block, relative to the start of each."""
    start, stop = max(span.start, block_start), min(span.stop, block_start + side)
    relative_to_span = slice(start - span.start, stop - span.start)
    return relative_to_span, slice(start - block_start, stop - block_start)


def _warp_layers(layers: np.ndarray, source: Grid, block: Grid, method: Resampling) -> np.ndarray:
    warped = np.full((len(layers), *block.shape), np.nan, layers.dtype)
    default_crs = source.crs or block.crs or _PLACEHOLDER_CRS
    # Layers are warped separately, because each has its own nodata mask.
    for layer, destination in zip(layers, warped, strict=True):
        reproject(
            np.ascontiguousarray(layer),
            destination,
            src_transform=source.transform,
            src_crs=source.crs or default_crs,
            src_nodata=np.nan,
            dst_transform=block.transform,
            dst_crs=block.crs or default_crs,
            dst_nodata=np.nan,
            resampling=method,
            XSCALE=1,  # otherwise GDAL derives the width of the bilinear kernel from each block
            YSCALE=1,
        )
    return warped
