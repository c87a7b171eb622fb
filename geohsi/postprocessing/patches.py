"""Connected-component labelling. A patch is a 4-connected set of pixels with one code."""

import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Patches:
    """The code, the pixel count and the flat index of the first pixel of each patch."""

    codes: np.ndarray
    sizes: np.ndarray
    first_pixels: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: np.ndarray) -> Self:
        return type(self)(self.codes[index], self.sizes[index], self.first_pixels[index])

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Join several tables of patches."""
        return cls(
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.first_pixels for part in parts]),
        )


@dataclass(frozen=True)
class CompressedTile:
    """A tile in the form in which it waits for the other tiles."""

    data: bytes
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def from_array(cls, tile: np.ndarray) -> Self:
        """Compress an array of integers."""
        return cls(zlib.compress(tile.tobytes(), level=1), tile.dtype, tile.shape)

    def to_array(self) -> np.ndarray:
        """Return the array, which is read-only."""
        return np.frombuffer(zlib.decompress(self.data), self.dtype).reshape(self.shape)


def label_patches(tile: np.ndarray) -> tuple[np.ndarray, Patches]:
    """Label the patches of all codes at once, including those of nodata.

    The runs of equal pixels in each row are the nodes of a graph, which links vertically adjacent
    runs of the same code.

    Returns
    -------
    patch_ids : ndarray of shape (height, width)
        The index of each pixel's patch in `patches`.
    patches : Patches
    """
    is_run_start = np.ones(tile.shape, bool)
    np.not_equal(tile[:, 1:], tile[:, :-1], out=is_run_start[:, 1:])
    run_starts = np.flatnonzero(is_run_start)
    run_lengths = np.diff(run_starts, append=tile.size)
    run_ids = np.arange(len(run_starts), dtype=np.int32).repeat(run_lengths)

    # Two runs that overlap do so at the start of one of them, so one link for each pair is enough.
    upper_pixels = np.flatnonzero((tile[:-1] == tile[1:]) & (is_run_start[:-1] | is_run_start[1:]))
    lower_pixels = upper_pixels + tile.shape[1]
    patch_count, run_patches = find_components(
        len(run_starts), run_ids[upper_pixels], run_ids[lower_pixels]
    )

    first_pixels = np.full(patch_count, tile.size)
    np.minimum.at(first_pixels, run_patches, run_starts)
    sizes = np.bincount(run_patches, run_lengths).astype(np.int64)
    patch_ids = run_patches.repeat(run_lengths).reshape(tile.shape)
    return patch_ids, Patches(tile.take(first_pixels), sizes, first_pixels)


def find_components(
    node_count: int, sources: np.ndarray, targets: np.ndarray
) -> tuple[int, np.ndarray]:
    """Return the number of connected components of an undirected graph, and that of each node."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.ones(len(sources), bool)
    graph = coo_array((edges, (sources, targets)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)


def list_next_tiles(index: int, tile_count: int, column_count: int) -> list[tuple[int, int]]:
    """Return the axis and the index of the tiles below and to the right of tile `index`."""
    next_tiles = []
    if index + column_count < tile_count:
        next_tiles.append((0, index + column_count))
    if (index + 1) % column_count:
        next_tiles.append((1, index + 1))
    return next_tiles
