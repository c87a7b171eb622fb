"""Segmenting an image in overlapping tiles, and numbering the objects across the tiles.

Each tile is segmented with a halo, and split into the connected pieces that lie inside it. The
upper or left tile of each seam decides, from its halo, which pieces continue across that seam. So
every object is connected and has one id, even where two tiles disagree about their overlap.
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import dask
import dask.array as da
import numpy as np
from dask.array.core import slices_from_chunks
from dask.base import tokenize
from dask.task_spec import Task

from ..grid.chunks import plan_tiles
from ..grid.tiling import TileWindow, add_halo, compute_tile_tasks
from ..postprocessing.patches import CompressedTile, find_components, label_patches, list_next_tiles

# Maps an image (..., y, x), and its window in the whole image, to integers (y, x); 0 for no object.
Segmenter = Callable[[np.ndarray, TileWindow], np.ndarray]

_MIN_TILE_SIDE, _MAX_TILE_SIDE = 384, 1024
_TILE_SIDE_IN_HALOS = 6


@dataclass(frozen=True)
class _TilePieces:
    """The connected pieces of objects in one tile.

    Attributes
    ----------
    indexes
        The piece of each pixel: 0 for none, then the pieces on the tile's edge, then the others.
    edge_count, interior_count
        The number of pieces of each kind.
    first_lines, last_lines
        The indexes along the first and the last row (axis 0) and column (axis 1). The last lines
        hold 0 where the object does not continue into the next tile.
    """

    indexes: CompressedTile
    edge_count: int
    interior_count: int
    first_lines: tuple[np.ndarray, np.ndarray]
    last_lines: tuple[np.ndarray, np.ndarray]


def segment_in_tiles(segmenter: Segmenter, image: da.Array, halo: int) -> da.Array:
    """Segment `image` (..., y, x) now, and return uint32 ids ``(y, x)`` from 1, without gaps.

    The ids are kept compressed, and a chunk is expanded when it is computed. The tiles depend only
    on the shape of `image` and on `halo`, so its chunks have no effect.
    """
    shape = image.shape[-2:]
    side = int(np.clip(_TILE_SIDE_IN_HALOS * halo, _MIN_TILE_SIDE, _MAX_TILE_SIDE))
    layout = plan_tiles(shape, side, worker_count=1)
    blocks = add_halo(image, layout, halo, edge="zero").to_delayed().ravel()
    indexes, task_name = list(np.ndindex(*map(len, layout))), f"segment-{uuid.uuid4().hex}"
    tasks = []
    for index, block, window in zip(indexes, blocks, slices_from_chunks(layout), strict=True):
        segment_tile = dask.delayed(partial(_segment_tile, segmenter, halo, shape, window))
        tasks.append(segment_tile(block, dask_key_name=(task_name, *index)))
    tiles = compute_tile_tasks(tasks)

    edge_ids, first_interior_ids = _number_pieces(tiles, len(layout[1]))
    # A name that follows the contents lets another process resume an interrupted write.
    name = f"object-ids-{tokenize(layout, [tile.indexes.data for tile in tiles], edge_ids)}"
    graph = {
        (name, *index): Task((name, *index), _expand_ids, *arguments)
        for index, *arguments in zip(indexes, tiles, edge_ids, first_interior_ids, strict=True)
    }
    return da.Array(graph, name, layout, meta=np.empty((0, 0), np.uint32))


def _segment_tile(
    segmenter: Segmenter,
    halo: int,
    image_shape: tuple[int, int],
    window: TileWindow,
    tile: np.ndarray,
) -> _TilePieces:
    """Segment the part of a `tile` with its halo that lies inside the image."""
    rows, columns = window
    top, bottom = max(rows.start - halo, 0), min(rows.stop + halo, image_shape[0])
    left, right = max(columns.start - halo, 0), min(columns.stop + halo, image_shape[1])
    inside = (
        slice(top - rows.start + halo, bottom - rows.start + halo),
        slice(left - columns.start + halo, right - columns.start + halo),
    )
    labels = np.zeros(tile.shape[-2:], np.int32)
    labels[inside] = segmenter(tile[..., *inside], (slice(top, bottom), slice(left, right)))
    core = labels[halo:-halo, halo:-halo]
    return _split_into_pieces(core, labels[-halo, halo:-halo], labels[halo:-halo, -halo])


def _split_into_pieces(
    labels: np.ndarray, next_row: np.ndarray, next_column: np.ndarray
) -> _TilePieces:
    """Return the pieces of a tile's `labels`, given the labels just below and right of it."""
    patch_ids, patches = label_patches(labels)
    is_on_edge = np.zeros(len(patches), bool)
    is_on_edge[patch_ids[[0, -1]]] = is_on_edge[patch_ids[:, [0, -1]]] = True
    edge_patches = np.flatnonzero(is_on_edge & (patches.codes != 0))
    interior_patches = np.flatnonzero(~is_on_edge & (patches.codes != 0))

    order = np.concatenate([edge_patches, interior_patches])
    patch_indexes = np.zeros(len(patches), np.min_scalar_type(len(order)))
    patch_indexes[order] = np.arange(1, len(order) + 1)
    indexes = patch_indexes.take(patch_ids)
    return _TilePieces(
        CompressedTile.from_array(indexes),
        len(edge_patches),
        len(interior_patches),
        (indexes[0].copy(), indexes[:, 0].copy()),  # views would keep the tile in memory
        (indexes[-1] * (labels[-1] == next_row), indexes[:, -1] * (labels[:, -1] == next_column)),
    )


def _number_pieces(
    tiles: list[_TilePieces], column_count: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return for each tile the ids of its edge pieces, and that of its first interior piece."""
    offsets = np.cumsum([0, *(tile.edge_count for tile in tiles)])
    links = [np.zeros((2, 0), np.int64)]
    for index, tile in enumerate(tiles):
        for axis, next_index in list_next_tiles(index, len(tiles), column_count):
            pairs = np.stack([tile.last_lines[axis], tiles[next_index].first_lines[axis]])
            pairs = pairs[:, pairs.all(axis=0)]
            is_new_pair = np.diff(pairs, prepend=0).any(axis=0)
            links.append(pairs[:, is_new_pair] + offsets[[index, next_index], None] - 1)

    edge_object_count, components = find_components(offsets[-1], *np.concatenate(links, axis=1))
    edge_ids = np.split(components + 1, offsets[1:-1])
    interior_counts = [tile.interior_count for tile in tiles[:-1]]
    return edge_ids, np.cumsum([edge_object_count + 1, *interior_counts])


def _expand_ids(tile: _TilePieces, edge_ids: np.ndarray, first_interior_id: int) -> np.ndarray:
    interior_ids = first_interior_id + np.arange(tile.interior_count)
    ids = np.concatenate([[0], edge_ids, interior_ids]).astype(np.uint32)
    return ids.take(tile.indexes.to_array())
