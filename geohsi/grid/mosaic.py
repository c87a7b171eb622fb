"""Lazy mosaics of scenes, LiDAR, labels and daily images. The first tile with data wins."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Any, Protocol

import dask.array as da
import numpy as np
from affine import Affine
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from ..core.errors import GeohsiError
from .dates import decode_dates, encode_dates
from .grid import Grid
from .resample import (
    ValueKind,
    Window,
    WindowReader,
    compute_resolution_ratio,
    find_source_window,
    resample_window,
)

_ROUNDING_MARGIN = 2  # pixels
_MAX_ROTATION_SINE = 0.1  # between neighbouring UTM zones
_ALIGNED_CHUNK_VALUES = 2**22
_MIN_ALIGNED_CHUNK_SIZE = 32


class Tile(Protocol):
    """A raster of floats (layer, y, x) whose windows are read inside a task."""

    @property
    def name(self) -> str: ...
    @property
    def grid(self) -> Grid: ...
    @property
    def band_count(self) -> int: ...
    def read(self, rows: slice, columns: slice, /) -> np.ndarray: ...


@dataclass(frozen=True)
class LazyTile:
    """A tile whose `values` (layer, y, x) are computed by other tasks."""

    name: str
    grid: Grid
    values: da.Array

    @property
    def band_count(self) -> int:
        """The number of layers."""
        return len(self.values)

    def __dask_tokenize__(self) -> str:
        return self.values.name

    def build_reader_task(self, window: Window) -> Task:
        """Return a task whose result reads any part of `window`, as `Tile.read` does."""
        row_edges, column_edges = _compute_edges(self.values.chunks[1:])
        block_rows = _find_overlapping_chunks(row_edges, window[0].start, window[0].stop)
        block_columns = _find_overlapping_chunks(column_edges, window[1].start, window[1].stop)

        def refer_to_row(layer: int, row: int) -> List:
            return List(
                *(TaskRef((self.values.name, layer, row, column)) for column in block_columns)
            )

        layers = [
            List(*(refer_to_row(layer, row) for row in block_rows))
            for layer in range(self.values.numblocks[0])
        ]
        top, left = row_edges[block_rows[0]], column_edges[block_columns[0]]
        return Task(None, _make_block_reader, List(*layers), top, left)


def compute_union(grids: Sequence[Grid], base: Grid | None = None) -> Grid:
    """Return a grid that covers all `grids`, with the pixels of `base` or else the most common."""
    grid_counts = Counter(grids)
    resolution_counts = Counter(grid.resolution_key for grid in grids)
    base = base or max(
        grid_counts, key=lambda grid: (resolution_counts[grid.resolution_key], grid_counts[grid])
    )
    if len(grid_counts) == 1:
        return base
    boxes = np.array([grid.align_longitudes(base).find_pixel_bounds(base) for grid in grid_counts])
    has_base_crs = np.array([grid.crs == base.crs for grid in grid_counts])
    low, high = boxes[has_base_crs, :2].min(axis=0), boxes[has_base_crs, 2:].max(axis=0)
    # The same area, clipped in another zone, overhangs by its rotated corners. Only a footprint
    # that overhangs by more than the rotation explains enlarges the grid.
    before, after = low - boxes[:, :2], boxes[:, 2:] - high
    overhangs = np.maximum(before, after)
    sines = np.array(
        [0 if grid.crs == base.crs else _compute_rotation_sine(grid, base) for grid in grid_counts]
    )
    tolerances = _ROUNDING_MARGIN + sines[:, None] * (high - low)[::-1]
    covered_boxes = boxes[has_base_crs | (overhangs > tolerances).any(axis=1)]
    top, left = covered_boxes[:, :2].min(axis=0).tolist()
    bottom, right = covered_boxes[:, 2:].max(axis=0).tolist()
    return base.window(slice(top, bottom), slice(left, right))


def build_mosaic(
    steps: Sequence[Sequence[Tile | LazyTile]],
    grid: Grid,
    chunk_shape: tuple[int, int],
    value_kind: ValueKind = "spectra",
    dtype: Any = np.float32,
) -> da.Array:
    """Lazily mosaic the tiles of each step, such as a date, on one grid.

    Parameters
    ----------
    steps
        For each step, its tiles in order of priority. All have the same number of layers.
    grid
        The grid of the result.
    chunk_shape
        The rows and columns of a chunk. Its task refers only to the tiles that overlap it.
    way
        What the values are, which chooses the resampling method.
    dtype
        The floating-point type of the result.

    Returns
    -------
    dask.array.Array
        The mosaics (step, layer, y, x), with NaN where no tile has data.
    """
    tiles = [tile for step in steps for tile in step]
    layer_count, dtype = tiles[0].band_count, np.dtype(dtype)
    chunks = normalize_chunks((1, -1, *chunk_shape), (len(steps), layer_count, *grid.shape))
    edges = _compute_edges(chunks[2:])
    row_slices, column_slices = ([slice(*pair) for pair in pairwise(ends)] for ends in edges)

    placements: dict[Any, _Placement] = {}
    readers_by_chunk: dict[tuple[int, ...], list[tuple[Grid, Any]]] = defaultdict(list)
    for step_index, step in enumerate(steps):
        for tile in step:
            grid_key = (tile.grid, tile.grid.parent)
            if grid_key not in placements:
                placements[grid_key] = _place_tile(tile, grid, edges)
            placement = placements[grid_key]
            source, target = placement.source, placement.target
            for row, column in placement.chunk_indexes:
                chunk_window = (row_slices[row], column_slices[column])
                readers = readers_by_chunk[step_index, row, column]
                if not isinstance(tile, LazyTile):
                    readers.append((source, tile.read))
                elif source_window := find_source_window(source, target, chunk_window, value_kind):
                    readers.append((source, tile.build_reader_task(source_window)))
    if not any(readers_by_chunk.values()):
        source.check_overlap(target, tiles[-1].name)

    source_grids = [placement.source for placement in placements.values()]
    name = f"mosaic-{tokenize(steps, grid, source_grids, chunks, value_kind)}"
    graph = {}
    for step_index, row, column in np.ndindex(len(steps), len(row_slices), len(column_slices)):
        readers = readers_by_chunk.get((step_index, row, column), [])
        window = (row_slices[row], column_slices[column])
        plan = _ChunkPlan(
            [source for source, _ in readers], target, window, value_kind, layer_count, dtype
        )
        key = (name, step_index, 0, row, column)
        graph[key] = Task(key, plan.compute_chunk, *(read for _, read in readers))
    dependencies = [tile.values for tile in tiles if isinstance(tile, LazyTile)]
    layers = HighLevelGraph.from_collections(name, graph, dependencies)
    return da.Array(layers, name, chunks, meta=np.empty((0,) * 4, dtype))


def align_to_grid(
    values: da.Array, source_grid: Grid, grid: Grid, *, name: str, value_kind: ValueKind
) -> da.Array:
    """Lazily resample floats or dates (layer, y, x) from `source_grid` to `grid`.

    The result is NaN beyond the source. `name` is what messages call the values, and `value_kind`
    says what they are, which chooses the resampling method.
    """
    if values.dtype.kind == "M":  # a mean of dates would be a date on which nothing happened
        days = align_to_grid(
            encode_dates(values), source_grid, grid, name=name, value_kind="classes"
        )
        return decode_dates(days)
    tile = LazyTile(name, source_grid, values)
    source, target = _georeference_grids(tile, grid)
    offset = target.find_offset(source)
    if offset is not None and min(offset) >= 0:
        (top, left), (height, width) = offset, grid.shape
        crop = values[:, top : top + height, left : left + width]
        if crop.shape[1:] == grid.shape:
            return crop
    pixel_count = (
        _ALIGNED_CHUNK_VALUES / len(values) / max(compute_resolution_ratio(source, target), 1)
    )
    size = max(2 ** int(np.log2(pixel_count) / 2), _MIN_ALIGNED_CHUNK_SIZE)
    return build_mosaic([[tile]], grid, (size, size), value_kind, values.dtype)[0]


def align_cube(values: da.Array, source_grid: Grid, grid: Grid, *, name: str) -> da.Array:
    """Lazily resample floats (time, band, y, x) from `source_grid` to `grid`."""
    values = values.rechunk({1: -1})
    if source_grid == grid and source_grid.parent == grid.parent:
        return values
    parts = []
    for index in range(values.numblocks[0]):
        layers = values.blocks[index].reshape(-1, *source_grid.shape)
        aligned = align_to_grid(layers, source_grid, grid, name=name, value_kind="spectra")
        parts.append(aligned.reshape(-1, values.shape[1], *grid.shape))
    return da.concatenate(parts)


def fill_missing_pixels(values: np.ndarray, fallback: np.ndarray) -> None:
    """Copy `fallback` into the pixels of `values` (layer, y, x) that are NaN in every layer."""
    np.copyto(values, fallback, where=np.isnan(values).all(axis=0))


@dataclass(frozen=True)
class _Placement:
    """A tile's grid and the mosaic's, both with transforms, and the chunks that it overlaps."""

    source: Grid
    target: Grid
    chunk_indexes: list[tuple[int, int]]


@dataclass(frozen=True)
class _ChunkPlan:
    """One `window` of the `target` grid, and the grids of the tiles that overlap it."""

    source_grids: list[Grid]
    target: Grid
    window: Window
    value_kind: ValueKind
    layer_count: int
    dtype: np.dtype

    def compute_chunk(self, *readers: Any) -> np.ndarray:
        """Return the chunk (1, layer, y, x), given a function that reads each tile."""
        shape = (self.layer_count, *(axis.stop - axis.start for axis in self.window))
        values = None
        for source, read in zip(self.source_grids, readers, strict=True):
            overlap = self._find_overlap(source)
            rows, columns = (
                slice(inner.start - outer.start, inner.stop - outer.start)
                for inner, outer in zip(overlap, self.window, strict=True)
            )
            if values is not None and not np.isnan(values[0, rows, columns]).any():
                continue
            tile_values = resample_window(read, source, self.target, overlap, self.value_kind)
            if tile_values is None:
                continue
            if values is None and tile_values.shape == shape:
                # Later tiles modify it, and it may be a view of another task's result.
                values = tile_values.copy() if len(readers) > 1 else tile_values
                continue
            if values is None:
                values = np.full(shape, np.nan, self.dtype)
            fill_missing_pixels(values[:, rows, columns], tile_values)
        if values is None:  # a broadcast NaN takes no memory
            values = np.broadcast_to(self.dtype.type(np.nan), shape)
        return values[None]

    def _find_overlap(self, source: Grid) -> Window:
        """Return the part of the window that a tile covers, or all of it if their pixels differ."""
        offset = source.find_offset(self.target)
        if offset is None:
            return self.window
        rows, columns = (
            slice(max(axis.start, start), min(axis.stop, start + size))
            for axis, start, size in zip(self.window, offset, source.shape, strict=True)
        )
        return rows, columns


def _compute_rotation_sine(grid: Grid, base: Grid) -> float:
    """Return the absolute sine of the angle between the rows of two grids."""
    columns, rows = grid.transform_pixels(base, np.array([0, grid.shape[1]]), np.zeros(2))
    sine = abs(np.sin(np.arctan2(rows[1] - rows[0], columns[1] - columns[0])))
    return min(float(np.nan_to_num(sine)), _MAX_ROTATION_SINE)


def _make_block_reader(blocks: list[Any], top: int, left: int) -> WindowReader:
    """Return a reader of nested `blocks` (layer, y, x) whose first pixel is at `top`, `left`."""
    is_single_block = len(blocks) == len(blocks[0]) == len(blocks[0][0]) == 1
    values = blocks[0][0][0] if is_single_block else np.block(blocks)

    def read(rows: slice, columns: slice) -> np.ndarray:
        rows = slice(rows.start - top, rows.stop - top)
        return values[:, rows, columns.start - left : columns.stop - left]

    return read


def _compute_edges(chunks: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return for each axis the offsets at which its chunks start, and its length."""
    return [list(accumulate(sizes, initial=0)) for sizes in chunks]


def _find_overlapping_chunks(edges: list[int], start: int, stop: int) -> range:
    """Return the indexes of the chunks that overlap the pixels ``[start, stop)``."""
    first = max(bisect_right(edges, start) - 1, 0)
    return range(first, min(bisect_left(edges, stop), len(edges) - 1))


def _place_tile(tile: Tile | LazyTile, grid: Grid, edges: list[list[int]]) -> _Placement:
    source, target = _georeference_grids(tile, grid)
    top, left, bottom, right = source.find_pixel_bounds(target)
    rows = _find_overlapping_chunks(edges[0], top, bottom)
    columns = _find_overlapping_chunks(edges[1], left, right)
    return _Placement(source, target, list(product(rows, columns)))


def _georeference_grids(tile: Tile | LazyTile, target: Grid) -> tuple[Grid, Grid]:
    """Return the tile's grid and `target`, with transforms even if they lack georeferencing."""
    source = tile.grid
    if source.transform and target.transform:
        return source.align_longitudes(target), target
    source_parent, source_transform = source.parent or (source.shape, Affine.identity())
    target_parent, target_transform = target.parent or (target.shape, Affine.identity())
    are_crops_of_one_raster = source_parent == target_parent
    if are_crops_of_one_raster and not source.transform and not target.transform:
        return Grid(source.shape, source_transform), Grid(target.shape, target_transform)
    if source.shape != target.shape:
        hint = ", with rows and columns swapped" if source.shape == target.shape[::-1] else ""
        raise GeohsiError(
            f"{tile.name} has {source.shape[0]} x {source.shape[1]} pixels and the scene "
            f"{target.shape[0]} x {target.shape[1]}{hint}. Unless both are georeferenced, "
            "their shapes must be equal."
        )
    shared = target if target.transform else Grid(source.shape, Affine.identity())
    return shared, shared
