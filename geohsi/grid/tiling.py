"""The tile runner: mapping, reducing and gathering over spatial tiles, as Dask tasks."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from ..core.threads import get_active_scheduler, limit_blas_threads
from .chunks import TileLayout, rechunk_spatially
from .halos import Span, build_halo_tasks
from .scan_order import schedule_in_scan_order

type Arrays = da.Array | list[da.Array]
TileWindow = tuple[slice, slice]  # rows and columns in the whole array, without the halo

_REDUCTION_FAN_IN = 4


def add_halo(
    array: da.Array, tiles: TileLayout, halo: int = 0, edge: str = "reflect", fill_value: float = 0
) -> da.Array:
    """Rechunk ``(..., y, x)`` so that each block is one tile with `halo` pixels on each side."""
    if halo == 0:
        return rechunk_spatially(array, *tiles)
    array = rechunk_spatially(array, *array.chunks[-2:])
    name = f"halo-{tokenize(array, tiles, halo, edge, fill_value)}"
    boxes = {
        _get_block_key(array, index, name): spans for index, spans in _list_spans(tiles).items()
    }
    tasks = build_halo_tasks(array, boxes, halo, edge, fill_value)
    padded_sizes = tuple(tuple(size + 2 * halo for size in sizes) for sizes in tiles)
    graph = HighLevelGraph.from_collections(name, tasks, [array])
    return da.Array(graph, name, array.chunks[:-2] + padded_sizes, dtype=array.dtype)


def map_tiles(
    function: Callable[..., np.ndarray],
    arrays: Arrays,
    *constants: object,
    tiles: TileLayout,
    leading: tuple[int, ...],
    dtype: Any = np.float32,
    halo: int = 0,
    edge: str = "reflect",
    fill_value: float = 0,
    pass_window: bool = False,
) -> da.Array:
    """Lazily apply ``function(tile, *constants)`` to each tile.

    Parameters
    ----------
    function
        Returns ``(*leading, y, x)`` of `dtype`, without the halo.
    arrays
        An array ``(..., y, x)``; or a list of them, in which case `function` gets a list of tiles.
    *constants
        Each is stored in the graph once.
    tiles
        The heights and widths of the tiles.
    halo, edge, fill_value
        The overlap in pixels, and what lies beyond the array; see `build_halo_tasks`.
    pass_window
        Also pass the tile's `TileWindow`, as the keyword argument ``window``.
    """
    name, tasks, inputs = _build_tile_tasks(
        function, arrays, constants, tiles, len(leading), halo, edge, fill_value, pass_window
    )
    graph = HighLevelGraph.from_collections(name, tasks, inputs)
    chunks = (*((size,) for size in leading), *tiles)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def reduce_tiles(
    function: Callable[..., Any],
    combine: Callable[[Any, Any], Any],
    arrays: Arrays,
    *constants: object,
    tiles: TileLayout,
    halo: int = 0,
    edge: str = "reflect",
    fill_value: float = 0,
    pass_window: bool = False,
) -> Delayed:
    """Lazily apply ``function(tile, *constants)`` to each tile, and merge the results.

    `combine` merges two results, in row-major order of the tiles. It runs as a tree, so the results
    are never all in memory. To collect them, return lists and pass `operator.add`. The other
    arguments are those of `map_tiles`.
    """
    name, tasks, inputs = _build_tile_tasks(
        function, arrays, constants, tiles, 0, halo, edge, fill_value, pass_window
    )
    graph = HighLevelGraph.from_collections(name, tasks, inputs)
    return reduce_as_tree(combine, [Delayed(key, graph, layer=name) for key in tasks])


def reduce_as_tree(combine: Callable[[Any, Any], Any], parts: list[Delayed]) -> Delayed:
    """Return the lazy `functools.reduce` of `parts`, a few at a time."""
    while len(parts) > 1:
        starts = range(0, len(parts), _REDUCTION_FAN_IN)
        groups = (parts[start : start + _REDUCTION_FAN_IN] for start in starts)
        parts = [dask.delayed(reduce)(combine, group) for group in groups]
    return parts[0]


def build_gather_tasks(
    function: Callable[..., Any],
    arrays: Arrays,
    rows: np.ndarray,
    columns: np.ndarray,
    *extras: np.ndarray,
    tiles: TileLayout,
    halo: int = 0,
    edge: str = "reflect",
    pass_window: bool = False,
) -> tuple[list[Delayed], np.ndarray]:
    """Lazily call ``function(tile, rows, columns, *extras)`` for the tiles that hold some pixels.

    Each call gets the elements of `rows`, `columns` and `extras` that belong to its tile. Its rows
    and columns count from the corner of the tile without the halo. With a halo, a tile is cropped
    to the bounding box of its pixels. The other arguments are those of `map_tiles`.

    Returns
    -------
    tasks : list of dask.delayed.Delayed
        One for each tile that holds pixels.
    order : numpy.ndarray
        The index that restores the given order of the pixels from the concatenated results.
    """
    row_starts, column_starts = (np.cumsum([0, *sizes]) for sizes in tiles)
    tile_rows = row_starts.searchsorted(rows, "right") - 1
    tile_columns = column_starts.searchsorted(columns, "right") - 1
    tile_numbers = tile_rows * len(column_starts) + tile_columns
    sorter = np.argsort(tile_numbers, kind="stable")
    groups = {
        (int(tile_rows[group[0]]), int(tile_columns[group[0]])): group
        for group in np.split(sorter, np.flatnonzero(np.diff(tile_numbers[sorter])) + 1)
    }
    if halo:
        spans = {i: (_get_span(rows[g]), _get_span(columns[g])) for i, g in groups.items()}
    else:
        spans = {
            (i, j): (_get_bounds(row_starts, i), _get_bounds(column_starts, j)) for i, j in groups
        }
    inputs = [_cut_tiles(array, spans, tiles, halo, edge) for array in _as_list(arrays)]
    name, tasks = f"gather-{uuid.uuid4().hex}", []
    for index, group in groups.items():
        call = _TileCall(function, arrays, _to_window(spans[index]) if pass_window else None)
        (top, _), (left, _) = spans[index]
        arguments = [one[index] for one in inputs] + [rows[group] - top, columns[group] - left]
        arguments += [extra[group] for extra in extras]
        delayed_call = dask.delayed(call, name=name, traverse=False)
        tasks.append(delayed_call(*arguments, dask_key_name=(name, *index)))
    return tasks, np.argsort(sorter)


def compute_tile_tasks(tasks: Sequence[Delayed]) -> list[Any]:
    """Compute tasks with the keys ``(name, tile row, tile column)``, in scan order."""
    names = dict.fromkeys(task.key[0] for task in tasks)
    scene_indexes = {name: index for index, name in enumerate(names)}
    positions: dict[Any, Any] = {
        task.key: (scene_indexes[task.key[0]], *task.key[1:]) for task in tasks
    }
    with schedule_in_scan_order(positions):
        return list(dask.compute(*tasks, scheduler=get_active_scheduler()))


def gather_pixels(
    function: Callable[..., Any], array: da.Array, *pixels: np.ndarray, tiles: TileLayout
) -> tuple[list[Any], np.ndarray]:
    """Return the computed results of `build_gather_tasks`, and its `order`."""
    tasks, order = build_gather_tasks(function, array, *pixels, tiles=tiles)
    return compute_tile_tasks(tasks), order


def select_pixels(array: np.ndarray | da.Array, rows: np.ndarray, columns: np.ndarray) -> Delayed:
    """Return the lazy ``array[..., rows, columns]``, which reads only the chunks that it needs."""
    if len(rows) == 0:
        return dask.delayed(np.empty((*array.shape[:-2], 0), array.dtype), pure=False)
    if not isinstance(array, da.Array):
        return dask.delayed(array[..., rows, columns], pure=False)
    tasks, order = build_gather_tasks(_index_tile, array, rows, columns, tiles=array.chunks[-2:])
    return dask.delayed(np.concatenate)(tasks, axis=-1)[..., order]


@dataclass
class _TileCall:
    """Calls a function on one tile, or on a list of tiles, with BLAS limited to one thread."""

    function: Callable[..., Any]
    list_length: int | None
    window: TileWindow | None

    def __init__(self, function: Callable[..., Any], arrays: Arrays, window: TileWindow | None):
        self.function, self.window = function, window
        self.list_length = len(arrays) if isinstance(arrays, list) else None

    def __call__(self, *arguments: Any) -> Any:
        if self.list_length is not None:
            arguments = (list(arguments[: self.list_length]), *arguments[self.list_length :])
        keywords = {} if self.window is None else {"window": self.window}
        with limit_blas_threads():
            return self.function(*arguments, **keywords)


def _build_tile_tasks(
    function: Callable[..., Any],
    arrays: Arrays,
    constants: Sequence[object],
    tiles: TileLayout,
    leading_ndim: int,
    halo: int,
    edge: str,
    fill_value: float,
    pass_window: bool,
) -> tuple[str, dict[Any, Task], list[Any]]:
    """Return the name of a graph layer, its task for each tile, and its input collections."""
    padded = [add_halo(array, tiles, halo, edge, fill_value) for array in _as_list(arrays)]
    shared = [_store_constant(value) for value in constants]
    # The name depends only on the contents, so that another process can resume the job.
    token = tokenize(function, padded, [one.key for one in shared], leading_ndim, pass_window)
    name = f"{getattr(function, '__name__', 'tile').strip('_')}-{token}"
    tasks = {}
    for index, spans in _list_spans(tiles).items():
        key = (name, *(0,) * leading_ndim, *index)
        input_keys = [_get_block_key(array, index) for array in padded]
        input_keys += [constant.key for constant in shared]
        call = _TileCall(function, arrays, _to_window(spans) if pass_window else None)
        tasks[key] = Task(key, call, *map(TaskRef, input_keys))
    return name, tasks, [*padded, *shared]


def _store_constant(value: object) -> Delayed:
    name = f"constant-{tokenize(value)}"
    return Delayed(name, HighLevelGraph.from_collections(name, {name: DataNode(name, value)}))


def _cut_tiles(
    array: da.Array,
    spans: dict[tuple[int, int], tuple[Span, Span]],
    tiles: TileLayout,
    halo: int,
    edge: str,
) -> dict[tuple[int, int], Delayed]:
    """Return the lazy tile of each of `spans`."""
    if halo == 0:
        array = rechunk_spatially(array, *tiles)
        return {i: Delayed(_get_block_key(array, i), array.dask, layer=array.name) for i in spans}
    array, name = rechunk_spatially(array, *array.chunks[-2:]), f"box-{uuid.uuid4().hex}"
    tasks = build_halo_tasks(array, {(name, *i): box for i, box in spans.items()}, halo, edge)
    graph = HighLevelGraph.from_collections(name, tasks, [array])
    return {index: Delayed((name, *index), graph, layer=name) for index in spans}


def _list_spans(tiles: TileLayout) -> dict[tuple[int, int], tuple[Span, Span]]:
    """Return the rows and columns of each tile, by its index."""
    row_spans, column_spans = (list(pairwise(accumulate(sizes, initial=0))) for sizes in tiles)
    return {
        (i, j): (rows, columns)
        for i, rows in enumerate(row_spans)
        for j, columns in enumerate(column_spans)
    }


def _get_block_key(array: da.Array, index: tuple[int, int], name: str = "") -> tuple[Any, ...]:
    return name or array.name, *(0,) * (array.ndim - 2), *index


def _as_list(arrays: Arrays) -> list[da.Array]:
    return arrays if isinstance(arrays, list) else [arrays]


def _to_window(spans: tuple[Span, Span]) -> TileWindow:
    return slice(*spans[0]), slice(*spans[1])


def _get_span(indexes: np.ndarray) -> Span:
    return int(indexes.min()), int(indexes.max()) + 1


def _get_bounds(starts: np.ndarray, index: int) -> Span:
    return int(starts[index]), int(starts[index + 1])


def _index_tile(tile: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return tile[..., rows, columns]
