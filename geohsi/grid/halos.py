"""Dask tasks that cut overlapping tiles out of an array, copying each value once.

`dask.array.map_overlap` copies each block several times, mishandles arrays that are narrower than
the halo, and has no equivalent of NumPy's ``"reflect"`` padding.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef

from ..core.errors import get_option

Span = tuple[int, int]  # start and stop
_Copies = tuple[tuple[slice, slice], ...]  # pairs of a source slice and a destination slice

EDGE_MODES: dict[str, Any] = {"reflect": "reflect", "wrap": "wrap", "zero": None}  # for numpy.pad


def build_halo_tasks(
    array: da.Array,
    boxes: Mapping[Any, tuple[Span, Span]],
    halo: int,
    edge: str,
    fill_value: float = 0,
) -> dict[Any, Task]:
    """Return a graph in which each key of `boxes` computes that box with a halo.

    Parameters
    ----------
    array
        ``(..., y, x)``, chunked only along the last two axes.
    boxes
        The rows and columns of each tile, by Dask key.
    halo
        The number of pixels to add on each side.
    edge
        A key of `EDGE_MODES`. With ``"zero"``, pixels beyond the array are `fill_value`.
    """
    mode = get_option("edge", edge, EDGE_MODES)
    find_row_segments, find_column_segments = (
        cache(_PaddedAxis(sizes, halo, mode).find_segments) for sizes in array.chunks[-2:]
    )
    leading_index = (0,) * (array.ndim - 2)
    tasks = {}
    for key, (rows, columns) in boxes.items():
        pieces, copies = [], []
        for y, x in product(find_row_segments(rows), find_column_segments(columns)):
            block = TaskRef((array.name, *leading_index, y.block_index, x.block_index))
            piece_key = (f"piece-{key[0]}", *key[1:], y.block_index, x.block_index)
            # A small piece is copied, so that its block can be freed before the tile is assembled.
            is_small = y.block_fraction * x.block_fraction < 0.5
            tasks[piece_key] = Task(piece_key, _slice_block, block, y.source, x.source, is_small)
            pieces.append(TaskRef(piece_key))
            copies.append((y.copies, x.copies))
        shape = (*array.shape[:-2], *(stop - start + 2 * halo for start, stop in (rows, columns)))
        assembler = _TileAssembler(shape, copies, None if mode else fill_value)
        tasks[key] = Task(key, assembler, *pieces)
    return tasks


@dataclass(frozen=True)
class _Segment:
    """The part of one block that a tile needs along one axis."""

    block_index: int
    source: slice
    block_fraction: float
    copies: _Copies


class _PaddedAxis:
    """Maps each index of a padded axis to its source index, or to -1 for constant padding."""

    def __init__(self, chunk_sizes: tuple[int, ...], halo: int, mode: Any) -> None:
        self.chunk_sizes, self.halo = chunk_sizes, halo
        self.chunk_starts = np.cumsum([0, *chunk_sizes])
        indexes = np.arange(sum(chunk_sizes))
        if mode:
            self.source_indexes = np.pad(indexes, halo, mode)
        else:
            self.source_indexes = np.pad(indexes, halo, constant_values=-1)

    def find_segments(self, span: Span) -> list[_Segment]:
        """Return a segment for each block that `span` and its halo take values from."""
        source_indexes = self.source_indexes[span[0] : span[1] + 2 * self.halo]
        block_indexes = self.chunk_starts.searchsorted(source_indexes, "right") - 1
        segments = []
        for block_index in np.unique(block_indexes[block_indexes >= 0]).tolist():
            destinations = np.flatnonzero(block_indexes == block_index)
            sources = source_indexes[destinations] - self.chunk_starts[block_index]
            start, stop = int(sources.min()), int(sources.max()) + 1
            sources -= start
            breaks = np.flatnonzero((np.diff(sources) != 1) | (np.diff(destinations) != 1)) + 1
            copies = tuple(
                (
                    slice(sources[first], sources[end - 1] + 1),
                    slice(destinations[first], destinations[end - 1] + 1),
                )
                for first, end in pairwise([0, *breaks, len(sources)])
            )
            fraction = (stop - start) / self.chunk_sizes[block_index]
            segments.append(_Segment(block_index, slice(start, stop), fraction, copies))
        return segments


@dataclass(frozen=True)
class _TileAssembler:
    """Copies pieces of blocks into one tile, which keeps their memory order."""

    shape: tuple[int, ...]
    copies: list[tuple[_Copies, _Copies]]  # for each piece, along rows and along columns
    fill_value: float | None

    def __call__(self, *pieces: np.ndarray) -> np.ndarray:
        tile = np.empty_like(max(pieces, key=np.size), shape=self.shape)
        if self.fill_value is not None and sum(piece.size for piece in pieces) < tile.size:
            tile.fill(self.fill_value)
        for piece, copies in zip(pieces, self.copies, strict=True):
            for (rows, tile_rows), (columns, tile_columns) in product(*copies):
                tile[..., tile_rows, tile_columns] = piece[..., rows, columns]
        return tile


def _slice_block(block: np.ndarray, rows: slice, columns: slice, copy: bool) -> np.ndarray:
    piece = block[..., rows, columns]
    return piece.copy("K") if copy else piece
