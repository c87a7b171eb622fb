"""Planning spatial tiles, and rechunking a Dask array so that each block is one."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import dask.array as da
from dask.system import CPU_COUNT

ChunkSizes = int | tuple[int, ...]
TileLayout = tuple[tuple[int, ...], tuple[int, ...]]  # the tiles' heights and widths

MAX_CHUNK_SIZE = 2**27  # values, over all bands and dates

_MAX_RETAINED_BYTES = 100e6  # in a row of tiles
_TILE_OVERHEAD_ROWS = 16  # the cost of a tile's halo and task, in rows


def rechunk_spatially(array: da.Array, heights: ChunkSizes, widths: ChunkSizes) -> da.Array:
    """Rechunk ``(..., y, x)`` to one chunk along the leading axes, in bounded memory."""
    leading_chunks = (-1,) * (array.ndim - 2)
    if math.prod(array.shape[:-2] + array.chunksize[-2:]) <= MAX_CHUNK_SIZE:
        # Merging dates before cutting tiles takes a task for each tile, not each tile and date.
        array = _rechunk_directly(array, leading_chunks + array.chunks[-2:])
    return _rechunk_directly(array, (*leading_chunks, heights, widths))


def plan_tiles(
    shape: Sequence[int], side: int, min_height: int = 32, worker_count: int = CPU_COUNT
) -> TileLayout:
    """Return equal tiles of about ``side**2`` pixels, or shorter ones if that balances the load."""
    height, width = shape[-2:]
    column_count = math.ceil(width / max(side, side * side // height))
    min_row_count = math.ceil(height / max(side, side * side // width))
    max_row_count = max(min_row_count, min(min_row_count + worker_count, height // min_height))

    def estimate_duration(row_count: int) -> float:
        round_count = math.ceil(row_count * column_count / worker_count)
        return round_count * (height / row_count + _TILE_OVERHEAD_ROWS)

    row_count = min(range(min_row_count, max_row_count + 1), key=estimate_duration)
    return _split_evenly(height, row_count), _split_evenly(width, column_count)


def plan_halo_tiles(
    array: da.Array, side: int, halo: int, worker_count: int = CPU_COUNT
) -> TileLayout:
    """Return `plan_tiles`, or for a large array, tiles whose halos end at chunk boundaries.

    Such a tile needs only thin strips of earlier chunks and nothing of later ones, so no whole
    chunk is retained until the next row of tiles.
    """
    bytes_per_tile_row = array.nbytes / min(array.shape[-2:]) * side
    if halo == 0 or bytes_per_tile_row < _MAX_RETAINED_BYTES:
        return plan_tiles(array.shape, side, worker_count=worker_count)
    heights, widths = array.chunks[-2:]
    return _align_halos(heights, side, halo), _align_halos(widths, side, halo)


def _align_halos(chunk_sizes: tuple[int, ...], side: int, halo: int) -> tuple[int, ...]:
    """Return sizes near `side` of tiles that end `halo` pixels before a chunk does."""
    length, side = sum(chunk_sizes), max(side, 4 * halo)
    parts = (part for size in chunk_sizes for part in _split_evenly(size, round(size / side) or 1))
    halo_ends = [halo]
    for end, next_end in pairwise(accumulate(parts)):
        is_large_enough = end - halo_ends[-1] > 0.4 * side
        is_next_too_large = next_end - halo_ends[-1] > side
        if is_large_enough and is_next_too_large and length - end > 2 * halo:
            halo_ends.append(end)
    return tuple(stop - start for start, stop in pairwise([*halo_ends, length + halo]))


def _split_evenly(size: int, part_count: int) -> tuple[int, ...]:
    quotient, remainder = divmod(size, part_count)
    return (quotient + 1,) * remainder + (quotient,) * (part_count - remainder)


def _rechunk_directly(array: da.Array, chunks: tuple[ChunkSizes, ...]) -> da.Array:
    # A high threshold prevents intermediate chunkings, which would couple distant tiles.
    return array.rechunk(chunks, threshold=2**30, method="tasks")
