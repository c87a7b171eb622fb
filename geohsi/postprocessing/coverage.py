"""The pixels under each of many geometries, with the fraction of each pixel that it covers.

Geometries are in pixel coordinates: x is the column and y is the row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..grid.coverage import iterate_coverage
from ..grid.scanline import Footprints, PixelRuns, Shape, explode_geometries

# Fractions are rounded to multiples of 1 / _FRACTION_STEPS, so that a pixel that a polygon only
# touches gets exactly 0.
_FRACTION_STEPS = 2.0**32
_MAX_BATCH_VALUES = 2**20
_VALUES_PER_VERTEX = 8  # a vertex needs about as much memory as this many pixel values


@dataclass(frozen=True)
class PixelSample:
    """The pixels under some geometries, grouped by geometry.

    Attributes
    ----------
    geometry_indexes : ndarray of shape (n_geometries,)
        The geometries that cover any pixel.
    pixel_counts : ndarray of shape (n_geometries,)
        The number of consecutive entries that each of them has in the arrays below.
    pixel_indexes : ndarray of shape (n_pixels,)
        Flat indexes into the window.
    fractions : ndarray of shape (n_pixels,)
        The covered fraction of each pixel, above 0 and at most 1.
    """

    geometry_indexes: np.ndarray
    pixel_counts: np.ndarray
    pixel_indexes: np.ndarray
    fractions: np.ndarray

    @classmethod
    def from_runs(cls, runs: PixelRuns, fractions: np.ndarray) -> Self:
        """Expand `runs`, whose owners are geometry indexes, without those that cover nothing."""
        lengths = runs.stops - runs.starts
        order = np.flatnonzero((fractions > 0) & (lengths > 0))
        order = order[runs.owners[order].argsort(kind="stable")]
        starts, lengths, owners = runs.starts[order], lengths[order], runs.owners[order]
        pixel_indexes = (starts - lengths.cumsum() + lengths).repeat(lengths)
        pixel_indexes += np.arange(len(pixel_indexes))
        first_runs = np.flatnonzero(np.diff(owners, prepend=-1))
        pixel_counts = np.add.reduceat(lengths, first_runs)
        return cls(
            owners[first_runs], pixel_counts, pixel_indexes, fractions[order].repeat(lengths)
        )

    def reduce(self, values: np.ndarray, ufunc: np.ufunc = np.add) -> np.ndarray:
        """Reduce `values` of shape (..., n_pixels) to shape (..., n_geometries)."""
        starts = self.pixel_counts.cumsum() - self.pixel_counts
        return ufunc.reduceat(values, starts, axis=-1)


def repair_geometries(geometries: np.ndarray) -> np.ndarray:
    """Return valid geometries, in which overlapping parts count once."""
    import shapely

    geometries = geometries.copy()
    is_invalid = ~shapely.is_valid(geometries)
    geometries[is_invalid] = shapely.make_valid(geometries[is_invalid], method="structure")
    # The parts of a valid collection may still overlap.
    is_collection = shapely.get_type_id(geometries) == shapely.GeometryType.GEOMETRYCOLLECTION
    geometries[is_collection] = shapely.union_all(geometries[is_collection, None], axis=1)
    return geometries


def iterate_pixel_samples(
    geometries: np.ndarray, rows: slice, columns: slice, layer_count: int
) -> Iterator[PixelSample]:
    """Yield the pixels of a window that lie under `geometries`, in batches of bounded size.

    A polygon gets the exact fraction of each pixel that it covers. A point or a line gets the
    pixels that it touches, with a fraction of 1. A geometry may appear in several batches.

    Parameters
    ----------
    geometries : ndarray of shape (n_geometries,)
        Non-empty geometries from `repair_geometries`. They may overlap or leave the window.
    rows, columns : slice
        The window.
    layer_count : int
        The number of values that the caller reads at each pixel, which limits the batch size.
    """
    import shapely

    height, width = shape = rows.stop - rows.start, columns.stop - columns.start
    geometries = shapely.transform(geometries, lambda xy: xy - (columns.start, rows.start))
    corners = shapely.bounds(geometries).reshape(-1, 2, 2).clip(0, (width, height))
    costs = (corners[:, 1] - corners[:, 0] + 1).prod(axis=1) * layer_count
    costs += shapely.get_num_coordinates(geometries) * _VALUES_PER_VERTEX
    batch_starts = np.flatnonzero(np.diff(costs.cumsum() // _MAX_BATCH_VALUES)) + 1
    for batch in np.split(np.arange(len(geometries)), batch_starts):
        for runs, fractions in _iterate_runs(geometries[batch], shape):
            sample = PixelSample.from_runs(runs.map_owners(batch), fractions)
            if len(sample.pixel_indexes):
                yield sample


def _iterate_runs(geometries: np.ndarray, shape: Shape) -> Iterator[tuple[PixelRuns, np.ndarray]]:
    """Yield runs of pixels and their fractions: first the polygons', then the other geometries'."""
    import shapely

    parts, owners = explode_geometries(geometries)
    is_polygon = shapely.get_dimensions(parts) == 2
    for coverage in iterate_coverage(parts[is_polygon], owners[is_polygon], shape):
        yield coverage.runs, np.rint(coverage.fractions * _FRACTION_STEPS) / _FRACTION_STEPS

    others = np.flatnonzero(shapely.get_dimensions(geometries) < 2)
    if len(others):
        runs = Footprints.from_geometries(geometries[others], shape).touched_runs
        runs = runs.merge_overlaps(shape).map_owners(others)
        yield runs, np.ones(len(runs))
