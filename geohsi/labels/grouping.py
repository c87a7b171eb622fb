"""Grouping labels that are not independent: overlapping scenes, and square blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import xarray as xr
from rasterio.crs import CRS

from ..core.errors import check_integer
from ..grid import Grid
from .samples import LabelledPixels

_FOLD_COUNT = 5
_BLOCKS_PER_SIDE = 8
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 16, 128
_SCATTERED_BLOCK_SIZE = 4
_MAX_CLASS_FRACTION_IN_FOLD_BLOCK = 0.75


def assign_blocks(
    samples: LabelledPixels, block_size: int | None = None, max_class_fraction: float = 1
) -> np.ndarray:
    """Assign each sample to a square block of its scene.

    Parameters
    ----------
    samples
        The labelled pixels.
    block_size
        The width of a block in pixels. By default an eighth of the scene's labelled extent, from 16
        to 128.
    max_class_fraction
        A block with a larger fraction of any class is divided into quadrants, recursively.

    Returns
    -------
    ndarray of shape (sample_count,)
        Consecutive block indexes from 0.
    """
    positions = np.stack([samples.rows, samples.columns])
    scenes = np.unique(samples.scene_indexes, return_inverse=True)[1]
    origins, extents = _compute_scene_extents(positions, scenes)
    if block_size is None:
        nominal_sizes = np.sqrt(extents.prod(axis=0)) / _BLOCKS_PER_SIDE
        nominal_sizes = nominal_sizes.clip(_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE)
        # Blocks divide the extent evenly, so that a small plot is a single block.
        sizes = extents / np.maximum(np.round(extents / nominal_sizes), 1)
    else:
        sizes = np.full(extents.shape, check_integer("block", block_size))

    block_coordinates = (positions - origins[:, scenes]) / sizes[:, scenes]
    blocks = _factorize_keys(scenes, *block_coordinates.astype(int))
    classes = samples.class_indexes
    max_counts = (max_class_fraction * np.bincount(classes)).clip(1)
    for _ in range(int(np.log2(sizes.max())) + 1):
        block_classes = _factorize_keys(blocks, classes)
        exceeds_limit = np.bincount(block_classes)[block_classes] > max_counts[classes]
        if not exceeds_limit.any():
            break
        block_coordinates *= 2
        is_divided = np.isin(blocks, blocks[exceeds_limit])
        quadrants = np.where(is_divided, block_coordinates.astype(int) % 2, 0)
        blocks = _factorize_keys(blocks, *quadrants)
    return blocks


def assign_folds(
    samples: LabelledPixels, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Assign whole blocks to five folds, greedily balancing the classes.

    A block is divided only if it has most of a class, so that a class of one polygon can be tested.
    Points that are scattered over one scene get small blocks, since the map lies between them.

    Returns
    -------
    folds, blocks : ndarray of shape (sample_count,)
        The fold of each sample, and its block under the default block size.
    """
    is_scattered = not np.ptp(samples.scene_indexes) and samples.has_adjacent_label.mean() < 0.5
    block_size = _SCATTERED_BLOCK_SIZE if is_scattered else None
    blocks = assign_blocks(samples, block_size, _MAX_CLASS_FRACTION_IN_FOLD_BLOCK)
    classes = samples.class_indexes
    block_fractions = np.zeros((blocks.max() + 1, classes.max() + 1), np.float32)
    np.add.at(block_fractions, (blocks, classes), 1 / np.bincount(classes)[classes])

    block_count, class_count = block_fractions.shape
    fold_fractions = np.zeros((_FOLD_COUNT, class_count))
    block_folds = np.zeros(block_count, int)
    # The largest blocks go first, each to the fold with the least of its classes.
    for block in np.lexsort([rng.random(block_count), -block_fractions.max(axis=1)]):
        tie_breakers = 1e-6 * fold_fractions.sum(axis=1)
        fold = np.argmin(fold_fractions @ block_fractions[block] + tie_breakers)
        block_folds[block] = fold
        fold_fractions[fold] += block_fractions[block]
    return block_folds[blocks], assign_blocks(samples)


def _compute_scene_extents(
    positions: np.ndarray, scenes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the origin and the size, each (2, scene_count), of the labelled part of each scene."""
    minima = np.full((2, scenes.max() + 1), positions.max())
    maxima = np.full((2, scenes.max() + 1), positions.min())
    for axis in (0, 1):
        np.minimum.at(minima[axis], scenes, positions[axis])
        np.maximum.at(maxima[axis], scenes, positions[axis])
    return minima, maxima - minima + 1


def _factorize_keys(*keys: np.ndarray) -> np.ndarray:
    """Return consecutive indexes from 0 for the distinct combinations of non-negative `keys`."""
    combined = np.ravel_multi_index(keys, [key.max() + 1 for key in keys])
    return np.unique(combined, return_inverse=True)[1]


@dataclass(frozen=True)
class Sites:
    """The connected components of scenes that overlap.

    Attributes
    ----------
    grids
        The grid of each scene, or None for a table.
    reference_scenes : ndarray of shape (scene_count,)
        The index of the first scene in each scene's site.
    """

    grids: Sequence[Grid | None]
    reference_scenes: np.ndarray

    @classmethod
    def from_scenes(
        cls, scenes: Sequence[xr.DataArray | xr.Dataset], samples: LabelledPixels | None = None
    ) -> Self:
        """Group `scenes`. Without georeferencing, scenes with equal `samples` are one site."""
        grids = [None if "sample" in scene.dims else Grid.from_xarray(scene) for scene in scenes]
        pairs = _find_overlapping_pairs(grids)
        if samples is not None:
            pairs += _find_identically_labelled_pairs(grids, samples)
        reference_scenes = np.arange(len(grids))
        for pair in pairs:
            first, second = sorted(reference_scenes[list(pair)])
            reference_scenes[reference_scenes == second] = first
        return cls(grids, reference_scenes)

    def to_site_coordinates(self, samples: LabelledPixels) -> LabelledPixels:
        """Return `samples` with the scene index, row and column of their site's first scene."""
        rows, columns = samples.rows.copy(), samples.columns.copy()
        for index, reference in enumerate(self.reference_scenes.tolist()):
            grid, reference_grid = self.grids[index], self.grids[reference]
            if index != reference and grid and reference_grid and grid.transform:
                in_scene = samples.scene_indexes == index
                centres = columns[in_scene] + 0.5, rows[in_scene] + 0.5
                columns[in_scene], rows[in_scene] = np.floor(
                    grid.transform_pixels(reference_grid, *centres)
                )
        scenes = self.reference_scenes[samples.scene_indexes]
        return replace(samples, scene_indexes=scenes, rows=rows, columns=columns)


def _find_overlapping_pairs(grids: Sequence[Grid | None]) -> list[tuple[int, int]]:
    """Return the index pairs of georeferenced grids that share a pixel."""
    georeferenced = {index: grid for index, grid in enumerate(grids) if grid and grid.transform}
    if len(georeferenced) < 2:
        return []
    indexes, wgs84 = list(georeferenced), CRS.from_epsg(4326)
    is_global, boxes = [], []
    for grid in georeferenced.values():
        is_global.append(bool(grid.crs and (grid.crs.is_projected or grid.crs.is_geographic)))
        boxes.append(grid.transform_bounds(wgs84 if is_global[-1] else None))

    # Bounding boxes rule out most pairs cheaply. Local coordinates are compared only to each other.
    bounds = np.array(boxes)
    starts_before_end = (bounds[:, None, :2] < bounds[:, 2:]).all(axis=2)
    may_overlap = starts_before_end & starts_before_end.T & np.equal.outer(is_global, is_global)
    pairs = [(indexes[i], indexes[j]) for i, j in np.argwhere(np.triu(may_overlap, 1))]
    return [(i, j) for i, j in pairs if _grids_overlap(georeferenced[i], georeferenced[j])]


def _grids_overlap(first: Grid, second: Grid) -> bool:
    """Return whether `first` reaches any pixel of `second`."""
    top, left, bottom, right = first.find_pixel_bounds(second)
    return top < second.shape[0] and left < second.shape[1] and bottom > 0 and right > 0


def _find_identically_labelled_pairs(
    grids: Sequence[Grid | None], samples: LabelledPixels
) -> list[tuple[int, int]]:
    """Pair each scene without georeferencing with the first one that has the same labels."""
    first_scenes: dict[bytes, int] = {}
    pairs = []
    for index, grid in enumerate(grids):
        if grid is None or grid.transform:
            continue
        scene_samples = samples.select_scene(index)
        if len(scene_samples):
            key = np.stack([scene_samples.rows, scene_samples.columns, scene_samples.codes])
            pairs.append((first_scenes.setdefault(key.tobytes(), index), index))
    return pairs
