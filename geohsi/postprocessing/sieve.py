"""The sieve filter, which enforces a minimum mapping unit on a map of any size.

In each round, every small patch links to the neighbouring class with which it shares the longest
border, and each group of linked patches takes the class of its largest patch. Ties are broken by
position, so the result depends neither on the tiling nor on how the classes are numbered.

A round has two steps. Each tile resolves the groups in its interior, and summarises the others. One
task then resolves those from all summaries, which are about as large as the tiles' perimeters.
"""

from dataclasses import dataclass, fields, replace
from itertools import accumulate
from operator import getitem
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from ..core.errors import check_integer
from ..core.legend import Legend
from ..grid.chunks import rechunk_spatially
from ..io.formats.detection import Source
from .classes import get_canonical_codes
from .opening import NO_CODE, TILE_SIZE, open_map
from .patches import CompressedTile, Patches, find_components, label_patches, list_next_tiles

_CODE_BITS = 32
_INT64_MAX = np.iinfo(np.int64).max


@dataclass(frozen=True)
class _SieveConfig:
    min_size: int
    nodata: int
    map_width: int


@dataclass(frozen=True)
class _Borders:
    """Stretches of border, each between a patch and one of its neighbours."""

    patch_ids: np.ndarray
    neighbour_ids: np.ndarray
    neighbour_codes: np.ndarray
    lengths: np.ndarray
    positions: np.ndarray  # the index of the first pixel edge among all those of the map

    def __getitem__(self, index: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def renumber(self, new_ids: np.ndarray) -> Self:
        """Return the borders with each patch id replaced by its entry in `new_ids`."""
        patch_ids, neighbour_ids = new_ids[self.patch_ids], new_ids[self.neighbour_ids]
        return replace(self, patch_ids=patch_ids, neighbour_ids=neighbour_ids)


@dataclass(frozen=True)
class _PendingTile:
    """A tile of indexes into the codes of its open groups, followed by `resolved_codes`."""

    indexes: CompressedTile
    resolved_codes: np.ndarray

    def resolve(self, open_codes: np.ndarray) -> np.ndarray:
        return np.concatenate([open_codes, self.resolved_codes]).take(self.indexes.to_array())


@dataclass(frozen=True)
class _TileSummary:
    """A tile's open groups: those that contain, or neighbour, a patch on the tile's edge.

    Attributes
    ----------
    edge_patches, interior_patches
        Each group's patch on the tile's edge, and its largest other patch. Where there is no such
        patch, the size is 0.
    borders
        The borders of the small edge patches, between group indexes.
    first_lines, last_lines
        The group indexes along the first and the last row (axis 0) and column (axis 1).
    top, left
        The tile's offset in the map.
    is_converged
        Whether each of the tile's other groups has a large patch or no neighbour.
    """

    edge_patches: Patches
    interior_patches: Patches
    borders: _Borders
    first_lines: tuple[np.ndarray, np.ndarray]
    last_lines: tuple[np.ndarray, np.ndarray]
    top: int
    left: int
    is_converged: bool


@dataclass(frozen=True)
class _Resolution:
    """The codes of each tile's open groups, and whether another round would change nothing."""

    open_codes: list[np.ndarray]
    is_converged: bool


# After convergence, the summary is replaced by the final codes of the tile's open groups.
_TileState = tuple[_PendingTile, _TileSummary | np.ndarray]


def sieve(map: Source, size: int) -> xr.DataArray:
    """Merge every patch of fewer than `size` pixels into its neighbours, lazily.

    A patch is a 4-connected set of pixels of one class. A small patch joins the class with which it
    shares the longest border, and small patches that join each other take the class of the largest.
    This is repeated until only islands in nodata are still small. Larger patches and nodata do not
    change.

    Parameters
    ----------
    map
        A class map, as an array or a path. Without a declared nodata, 0 is a class. Codes that
        share a name are one class.
    size
        The minimum number of pixels in a patch.

    Returns
    -------
    xarray.DataArray
        The map ``(y, x)`` with its legend. A patch may cross any number of chunks, so computing
        any part of the result computes the whole input, once.
    """
    size = check_integer("size", size)
    class_map = open_map(map)
    min_size = min(size, class_map.size)
    if min_size == 1:
        return class_map
    config = _SieveConfig(min_size, class_map.attrs.get("nodata", NO_CODE), class_map.shape[1])
    codes = rechunk_spatially(class_map.data, TILE_SIZE, TILE_SIZE)
    return class_map.copy(data=_build_graph(codes, Legend.from_attrs(class_map.attrs), config))


def _build_graph(codes: da.Array, legend: Legend, config: _SieveConfig) -> da.Array:
    """Return the lazy result of all rounds. Rounds after convergence only pass the tiles along."""
    token = tokenize(codes, legend, config)
    graph: dict[Any, Task] = {}

    def add_task(name: str, index: tuple[int, ...], *call: Any) -> TaskRef:
        key = (f"{name}-{token}", *index)
        graph[key] = Task(key, *call)
        return TaskRef(key)

    tops, lefts = (list(accumulate(sizes, initial=0)) for sizes in codes.chunks)
    blocks = list(np.ndindex(codes.numblocks))
    tiles = [TaskRef((codes.name, *block)) for block in blocks]
    states = [
        add_task("merge", (0, n), _start_first_round, tiles[n], tops[i], lefts[j], legend, config)
        for n, (i, j) in enumerate(blocks)
    ]
    round_count = (config.min_size - 1).bit_length()  # the smallest patch at least doubles in each
    for step in range(1, round_count + 1):
        summaries = [add_task("summary", (step, n), getitem, s, 1) for n, s in enumerate(states)]
        resolution = add_task(
            "seams", (step,), _resolve_seams, List(*summaries), codes.numblocks[1], config
        )
        if step < round_count:
            states = [
                add_task("merge", (step, n), _start_next_round, state, resolution, n, config)
                for n, state in enumerate(states)
            ]

    legend_codes = np.array(legend.codes)
    has_shared_names = (get_canonical_codes(legend_codes, legend) != legend_codes).any()
    for n, block in enumerate(blocks):
        original = None
        if has_shared_names:
            original = add_task("compress", (n,), CompressedTile.from_array, tiles[n])
        add_task("sieve", block, _finish_tile, states[n], resolution, n, original, legend)
    name = f"sieve-{token}"
    layers = HighLevelGraph.from_collections(name, graph, [codes])
    return da.Array(layers, name, codes.chunks, meta=np.empty((0, 0), codes.dtype))


def _start_first_round(
    tile: np.ndarray, top: int, left: int, legend: Legend, config: _SieveConfig
) -> _TileState:
    return _merge_interior(get_canonical_codes(tile, legend), top, left, config)


def _start_next_round(
    state: _TileState, resolution: _Resolution, tile_index: int, config: _SieveConfig
) -> _TileState:
    pending, summary = state
    open_codes = resolution.open_codes[tile_index]
    if resolution.is_converged:
        return pending, open_codes
    assert isinstance(summary, _TileSummary)
    return _merge_interior(pending.resolve(open_codes), summary.top, summary.left, config)


def _finish_tile(
    state: _TileState,
    resolution: _Resolution,
    tile_index: int,
    original: CompressedTile | None,
    legend: Legend,
) -> np.ndarray:
    """Return the sieved tile. A pixel whose class has not changed keeps its `original` code."""
    sieved = state[0].resolve(resolution.open_codes[tile_index])
    if original is None:
        return sieved
    codes = original.to_array()
    return np.where(sieved == get_canonical_codes(codes, legend), codes, sieved)


def _merge_interior(tile: np.ndarray, top: int, left: int, config: _SieveConfig) -> _TileState:
    """Merge the small patches that do not touch the tile's edge, and summarise the open groups."""
    patch_ids, patches = label_patches(tile)
    rows, columns = np.divmod(patches.first_pixels, tile.shape[1])
    patches = replace(patches, first_pixels=(rows + top) * config.map_width + columns + left)
    first_lines, last_lines = (patch_ids[0], patch_ids[:, 0]), (patch_ids[-1], patch_ids[:, -1])
    is_on_edge = np.zeros(len(patches), bool)
    is_on_edge[np.concatenate(first_lines + last_lines)] = True

    borders = _sum_by_class(_find_small_borders(patch_ids, patches, top, left, config))
    edge_borders = borders[is_on_edge[borders.patch_ids]]
    links = _select_longest(borders[~is_on_edge[borders.patch_ids]])
    group_count, group_ids = find_components(len(patches), links.patch_ids, links.neighbour_ids)
    # An edge patch has no link of its own yet, so a group contains at most one.
    edge_patches = replace(patches, sizes=patches.sizes * is_on_edge)
    interior_patches = replace(patches, sizes=patches.sizes * ~is_on_edge)
    edge_patches = _select_largest(edge_patches, group_ids, group_count)
    interior_patches = _select_largest(interior_patches, group_ids, group_count)

    is_open = edge_patches.sizes > 0
    is_open[group_ids[edge_borders.neighbour_ids]] = True
    is_final = is_open | (interior_patches.sizes >= config.min_size)
    resolved_codes, code_indexes = np.unique(interior_patches.codes, return_inverse=True)
    open_count = int(is_open.sum())
    indexes = np.where(is_open, is_open.cumsum() - 1, open_count + code_indexes)[group_ids]

    summary = _TileSummary(
        edge_patches[is_open],
        interior_patches[is_open],
        edge_borders.renumber(indexes),
        (indexes[first_lines[0]], indexes[first_lines[1]]),
        (indexes[last_lines[0]], indexes[last_lines[1]]),
        top,
        left,
        is_converged=bool(is_final[group_ids[links.patch_ids]].all()),
    )
    index_dtype = np.min_scalar_type(open_count + len(resolved_codes))
    compressed = CompressedTile.from_array(indexes.astype(index_dtype).take(patch_ids))
    return _PendingTile(compressed, resolved_codes), summary


def _resolve_seams(summaries: list[Any], column_count: int, config: _SieveConfig) -> _Resolution:
    """Join the edge patches across the seams between tiles, and merge those that are small."""
    if not isinstance(summaries[0], _TileSummary):
        return _Resolution(summaries, is_converged=True)
    # The open groups of all tiles are numbered consecutively. An edge patch is now only a piece.
    offsets = list(accumulate((len(summary.edge_patches) for summary in summaries), initial=0))
    pieces = Patches.concatenate([summary.edge_patches for summary in summaries])
    interior_patches = Patches.concatenate([summary.interior_patches for summary in summaries])
    border_parts, joined_pairs = [], [np.zeros((2, 0), int)]
    for index, summary in enumerate(summaries):
        border_parts.append(summary.borders.renumber(np.arange(offsets[index], offsets[index + 1])))
        for axis, next_index in list_next_tiles(index, len(summaries), column_count):
            before = summary.last_lines[axis] + offsets[index]
            after = summaries[next_index].first_lines[axis] + offsets[next_index]
            pairs = np.stack([before, after])
            is_same_code = pieces.codes[before] == pieces.codes[after]
            is_new_pair = np.diff(pairs, prepend=-1).any(axis=0)
            joined_pairs.append(pairs[:, is_same_code & is_new_pair])
            positions = _get_seam_positions(summary, axis, config)[~is_same_code]
            border_parts.append(
                _make_borders(pairs[:, ~is_same_code], positions, pieces.codes, config)
            )

    patch_count, patch_ids = find_components(len(pieces), *np.concatenate(joined_pairs, axis=1))
    sizes = np.bincount(patch_ids, pieces.sizes).astype(np.int64)
    borders = _Borders.concatenate(border_parts).renumber(patch_ids)
    links = _select_longest(_sum_by_class(borders[sizes[borders.patch_ids] < config.min_size]))
    group_count, group_ids = find_components(patch_count, links.patch_ids, links.neighbour_ids)

    piece_groups = group_ids[patch_ids]
    candidates = Patches.concatenate([replace(pieces, sizes=sizes[patch_ids]), interior_patches])
    largest = _select_largest(candidates, np.tile(piece_groups, 2), group_count)
    merged_groups = np.append(group_ids[links.patch_ids], piece_groups[interior_patches.sizes > 0])
    is_converged = all(summary.is_converged for summary in summaries) and bool(
        (largest.sizes[merged_groups] >= config.min_size).all()
    )
    return _Resolution(np.split(largest.codes[piece_groups], offsets[1:-1]), is_converged)


def _get_seam_positions(summary: _TileSummary, axis: int, config: _SieveConfig) -> np.ndarray:
    """Return the positions of the pixel edges after a tile's last row (axis 0) or column."""
    columns = summary.left + np.arange(len(summary.last_lines[0]))
    rows = summary.top + np.arange(len(summary.last_lines[1]))
    if axis == 0:
        return _get_edge_positions(rows[-1], columns, axis, config)
    return _get_edge_positions(rows, columns[-1], axis, config)


def _get_edge_positions(rows: Any, columns: Any, axis: int, config: _SieveConfig) -> np.ndarray:
    """Return a map-wide index of the edge below (axis 0) or to the right of each pixel."""
    return 2 * (rows * config.map_width + columns) + axis


def _find_small_borders(
    patch_ids: np.ndarray, patches: Patches, top: int, left: int, config: _SieveConfig
) -> _Borders:
    """Return a border for each pixel edge of each small patch within a tile."""
    is_small, width, parts = patches.sizes < config.min_size, patch_ids.shape[1], []
    for axis, stride in enumerate((width, 1)):
        is_border = np.diff(patch_ids, axis=axis) != 0
        rows, columns = np.divmod(np.flatnonzero(is_border), max(is_border.shape[1], 1))
        pixels = rows * width + columns
        pairs = patch_ids.take([pixels, pixels + stride])
        has_small = is_small[pairs].any(axis=0)
        rows, columns = rows[has_small] + top, columns[has_small] + left
        positions = _get_edge_positions(rows, columns, axis, config)
        borders = _make_borders(pairs[:, has_small], positions, patches.codes, config)
        parts.append(borders[is_small[borders.patch_ids]])
    return _Borders.concatenate(parts)


def _make_borders(
    pairs: np.ndarray, positions: np.ndarray, codes: np.ndarray, config: _SieveConfig
) -> _Borders:
    """Return both sides' borders for the patch ids `pairs` (2, n_edges), except next to nodata."""
    is_valid = (codes[pairs] != config.nodata).all(axis=0)
    pairs, positions = pairs[:, is_valid], positions[is_valid]
    patch_ids, neighbour_ids = pairs.ravel(), pairs[::-1].ravel()
    lengths = np.ones(len(patch_ids), np.int64)
    return _Borders(patch_ids, neighbour_ids, codes[neighbour_ids], lengths, np.tile(positions, 2))


def _sum_by_class(borders: _Borders) -> _Borders:
    """Return the first border of each patch with each class, with the total length of them all."""
    codes = borders.neighbour_codes.astype(np.int64)
    keys, key_ids = np.unique(
        borders.patch_ids.astype(np.int64) << _CODE_BITS | codes, return_inverse=True
    )
    first_borders = borders[_argmin_by_group(borders.positions, key_ids, len(keys))]
    return replace(first_borders, lengths=np.bincount(key_ids, borders.lengths).astype(np.int64))


def _select_longest(borders: _Borders) -> _Borders:
    """Return the longest border of each patch, or the first of equally long ones."""
    patch_ids, group_ids = np.unique(borders.patch_ids, return_inverse=True)
    return borders[_argmax_by_group(borders.lengths, borders.positions, group_ids, len(patch_ids))]


def _select_largest(patches: Patches, group_ids: np.ndarray, group_count: int) -> Patches:
    """Return the largest patch of each group, or the first of equally large ones."""
    return patches[_argmax_by_group(patches.sizes, patches.first_pixels, group_ids, group_count)]


def _argmax_by_group(
    values: np.ndarray, positions: np.ndarray, group_ids: np.ndarray, group_count: int
) -> np.ndarray:
    """Return the index of each group's maximum of `values`. The lowest position wins a tie."""
    maxima = np.zeros(group_count, np.int64)
    np.maximum.at(maxima, group_ids, values)
    positions = np.where(values == maxima[group_ids], positions, _INT64_MAX)
    return _argmin_by_group(positions, group_ids, group_count)


def _argmin_by_group(values: np.ndarray, group_ids: np.ndarray, group_count: int) -> np.ndarray:
    """Return the index of each group's minimum of `values`."""
    minima = np.full(group_count, _INT64_MAX)
    np.minimum.at(minima, group_ids, values)
    minimal_indexes = np.flatnonzero(values == minima[group_ids])
    indexes = np.empty(group_count, np.int64)
    indexes[group_ids[minimal_indexes]] = minimal_indexes
    return indexes
