"""Scanline rasterisation of geometries to runs of pixels, vectorised over all geometries.

GDAL burns one feature after another into a dense array and keeps the last. Its memory therefore
grows with the raster's area, and it cannot report overlaps or polygons without a pixel centre.

All geometries are in pixel coordinates: x is the column, and y is the row.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .run_length import RunLengthRaster

Shape = tuple[int, int]

NO_OWNER = -1
SEVERAL_OWNERS = -2

_LINE_SAMPLING_STEP = 0.25  # pixels
_BORDER_TOLERANCE = 1e-6  # pixels; keeps a point on a pixel border in one pixel despite rounding


@dataclass(frozen=True)
class PixelRuns:
    """Half-open ranges of flat pixel indexes, which may overlap.

    Attributes
    ----------
    starts, stops : ndarray of shape (run_count,)
        The first pixel of each run, and the pixel after its last.
    owners : ndarray of shape (run_count,)
        The non-negative index of the geometry or class that each run belongs to.
    """

    starts: np.ndarray
    stops: np.ndarray
    owners: np.ndarray

    @classmethod
    def from_points(cls, points: np.ndarray, owners: np.ndarray, shape: Shape) -> Self:
        """Return a one-pixel run for each of `points` (n, 2) that lies on the raster."""
        height, width = shape
        points = np.floor(points + _BORDER_TOLERANCE)
        is_inside = ((points >= 0) & (points < (width, height))).all(axis=1)
        columns, rows = points[is_inside].astype(np.int64).T
        starts = rows * width + columns
        return cls(starts, starts + 1, owners[is_inside])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: np.ndarray) -> "PixelRuns":
        return PixelRuns(self.starts[index], self.stops[index], self.owners[index])

    def __add__(self, other: "PixelRuns") -> "PixelRuns":
        return PixelRuns(
            np.concatenate([self.starts, other.starts]),
            np.concatenate([self.stops, other.stops]),
            np.concatenate([self.owners, other.owners]),
        )

    def map_owners(self, lookup: np.ndarray) -> "PixelRuns":
        """Return the same runs with `lookup[owner]` as their owner."""
        return replace(self, owners=lookup[self.owners])

    def merge_overlaps(self, shape: Shape) -> "PixelRuns":
        """Return the union of each owner's runs, sorted by owner and start."""
        if not len(self):
            return self
        stride = _get_owner_stride(shape)
        starts = np.sort(self.owners * stride + self.starts)
        stops = np.sort(self.owners * stride + self.stops)
        has_gap_after = stops[:-1] < starts[1:]
        owners, starts = np.divmod(starts[np.append(True, has_gap_after)], stride)
        return PixelRuns(starts, stops[np.append(has_gap_after, True)] % stride, owners)

    def find_pixels(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (pixel, run index) pairs for the sorted `pixels` that lie in a run."""
        pixel_indexes, run_indexes = expand_ranges(
            pixels.searchsorted(self.starts), pixels.searchsorted(self.stops)
        )
        return pixels[pixel_indexes], run_indexes

    def list_pixels(self) -> np.ndarray:
        """Return the sorted flat indexes of all pixels in any run."""
        return np.unique(expand_ranges(self.starts, self.stops)[0])

    def split_raster(self, shape: Shape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cut the raster into intervals at every start and stop.

        Returns
        -------
        offsets : ndarray of shape (interval_count + 1,)
            The flat pixel indexes that bound the intervals.
        first_intervals, stop_intervals : ndarray of shape (run_count,)
            The half-open range of intervals that each run spans.
        """
        bounds = np.concatenate([self.starts, self.stops, [0, shape[0] * shape[1]]])
        offsets, intervals = np.unique(bounds, return_inverse=True)
        return offsets, intervals[: len(self)], intervals[len(self) : 2 * len(self)]

    def rasterize_owners(self, shape: Shape) -> RunLengthRaster:
        """Return each pixel's only owner, `NO_OWNER` or `SEVERAL_OWNERS`."""
        runs = self.merge_overlaps(shape)
        offsets, first_intervals, stop_intervals = runs.split_raster(shape)

        def sum_over_runs(weights: np.ndarray | None) -> np.ndarray:
            entering = np.bincount(first_intervals, weights, len(offsets))
            leaving = np.bincount(stop_intervals, weights, len(offsets))
            return np.cumsum(entering - leaving)[:-1].astype(np.int32)

        owner_counts = sum_over_runs(None)
        owners = sum_over_runs(runs.owners)
        owners[owner_counts == 0] = NO_OWNER
        owners[owner_counts > 1] = SEVERAL_OWNERS
        return RunLengthRaster(offsets, owners, shape)

    def rasterize_codes(
        self, classes: np.ndarray, codes: np.ndarray, nodata: int, shape: Shape
    ) -> tuple[RunLengthRaster, int]:
        """Return a raster of `codes[classes[owner]]`, and the number of pixels in two classes.

        Those pixels, and the pixels in no run, are `nodata`.
        """
        return encode_classes(self.map_owners(classes).rasterize_owners(shape), codes, nodata)


class RunIndex:
    """A search structure that tells whether a pixel lies in a run of a given owner."""

    def __init__(self, runs: PixelRuns, shape: Shape) -> None:
        runs = runs.merge_overlaps(shape)
        self._stride = _get_owner_stride(shape)
        bounds = np.column_stack([runs.starts, runs.stops])
        self._keys = (runs.owners[:, None] * self._stride + bounds).ravel()

    def contains(self, owners: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Return whether `pixels[i]` lies in a run of `owners[i]`, for each i."""
        # The keys alternate between starts and stops.
        return self._keys.searchsorted(owners * self._stride + pixels, "right") % 2 == 1


@dataclass(frozen=True)
class Footprints:
    """The pixels of geometries. The owner of a run is the index of its geometry.

    Attributes
    ----------
    centre_runs
        The pixels whose centres lie in polygons.
    small_polygon_runs
        One pixel for each polygonal geometry that contains no pixel centre.
    touched_runs
        The pixels that points and lines touch.
    """

    centre_runs: PixelRuns
    small_polygon_runs: PixelRuns
    touched_runs: PixelRuns

    @classmethod
    def from_geometries(cls, geometries: np.ndarray, shape: Shape) -> Self:
        """Rasterise an array of shapely geometries of any type."""
        import shapely

        parts, owners = explode_geometries(geometries)
        is_polygon = shapely.get_dimensions(parts) == 2
        centre_runs = scan_polygons(parts[is_polygon], owners[is_polygon], shape)

        small_owners = np.setdiff1d(owners[is_polygon], centre_runs.owners)
        interior_points = shapely.point_on_surface(geometries[small_owners])
        return cls(
            centre_runs,
            _trace_points_and_lines(interior_points, small_owners, shape),
            _trace_points_and_lines(parts[~is_polygon], owners[~is_polygon], shape),
        )

    @property
    def all_runs(self) -> PixelRuns:
        """The runs of all three kinds."""
        return self.centre_runs + self.small_polygon_runs + self.touched_runs


def rasterize_geometries(
    geometries: np.ndarray, shape: Shape, *, include_small_polygons: bool = True
) -> PixelRuns:
    """Rasterise geometries independently of each other.

    A polygon gets the pixels whose centres it contains. Points and lines get those that they touch.

    Parameters
    ----------
    geometries : ndarray of shape (geometry_count,)
        Shapely geometries, or None.
    shape
        The raster's height and width.
    include_small_polygons
        Give a polygon that contains no pixel centre the pixel that it lies in.

    Returns
    -------
    runs : PixelRuns
        The owner of a run is the index of its geometry.
    """
    footprints = Footprints.from_geometries(geometries, shape)
    if include_small_polygons:
        return footprints.all_runs
    return footprints.centre_runs + footprints.touched_runs


def encode_classes(
    classes: RunLengthRaster, codes: np.ndarray, nodata: int
) -> tuple[RunLengthRaster, int]:
    """Return a raster of `codes[classes]`, and the number of pixels that are `SEVERAL_OWNERS`."""
    has_class = classes.values >= 0
    values = np.full(len(has_class), nodata, codes.dtype)
    class_indexes = classes.values[has_class]
    values[has_class] = codes[class_indexes]
    conflict_count = int(classes.lengths[classes.values == SEVERAL_OWNERS].sum())
    return replace(classes, values=values), conflict_count


def explode_geometries(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the single-part members of `geometries`, and the index of each one's geometry."""
    import shapely

    parts, owners = geometries, np.arange(len(geometries))
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        parts, parents = shapely.get_parts(parts, return_index=True)
        owners = owners[parents]
    return parts, owners


def scan_polygons(polygons: np.ndarray, owners: np.ndarray, shape: Shape) -> PixelRuns:
    """Return the pixels whose centres lie in single-part `polygons`, by the even-odd rule.

    A centre on a border belongs to one side only, so adjacent polygons never share a pixel.
    """
    import shapely

    height, width = shape
    rings, ring_polygons = shapely.get_rings(polygons, return_index=True)
    vertices, vertex_rings = shapely.get_coordinates(rings, return_index=True)
    edges = np.flatnonzero(
        vertex_rings[:-1] == vertex_rings[1:]
    )  # the index of each edge's first vertex

    vertex_rows = _find_next_centre(vertices[:, 1], height)
    start_rows, end_rows = vertex_rows[edges], vertex_rows[edges + 1]
    rows, crossed = expand_ranges(
        np.minimum(start_rows, end_rows), np.maximum(start_rows, end_rows)
    )
    (x0, y0), (x1, y1) = vertices[edges].T, vertices[edges + 1].T
    crossing_xs = x0[crossed] + (
        (rows + 0.5 - y0[crossed]) * (x1 - x0)[crossed] / (y1 - y0)[crossed]
    )
    crossings = rows * width + _find_next_centre(crossing_xs, width)

    # Sorted along the rows of each polygon, consecutive crossings enter and leave it.
    stride = _get_owner_stride(shape)
    keys = np.sort(ring_polygons[vertex_rings[edges]][crossed] * stride + crossings)
    polygon_indexes, starts = np.divmod(keys[::2], stride)
    runs = PixelRuns(starts, starts + keys[1::2] - keys[::2], owners[polygon_indexes])
    return runs[runs.starts < runs.stops]


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the members of all half-open ranges, and the index of each member's range."""
    lengths = stops - starts
    range_indexes = np.arange(len(lengths)).repeat(lengths)
    shifts = stops - lengths.cumsum()
    return np.arange(len(range_indexes)) + shifts[range_indexes], range_indexes


def _trace_points_and_lines(geometries: np.ndarray, owners: np.ndarray, shape: Shape) -> PixelRuns:
    """Return a one-pixel run for each point, and for closely spaced samples along each line."""
    import shapely

    height, width = shape
    geometries = geometries.copy()
    is_line = shapely.get_dimensions(geometries) == 1
    lines = shapely.clip_by_rect(geometries[is_line], -1, -1, width + 1, height + 1)
    geometries[is_line] = shapely.segmentize(lines, _LINE_SAMPLING_STEP)
    points, geometry_indexes = shapely.get_coordinates(geometries, return_index=True)
    return PixelRuns.from_points(points, owners[geometry_indexes], shape)


def _find_next_centre(positions: np.ndarray, size: int) -> np.ndarray:
    """Return the index of the first pixel whose centre lies beyond each position."""
    return np.floor(positions + 0.5).clip(0, size).astype(np.int64)


def _get_owner_stride(shape: Shape) -> int:
    """Return the factor that makes `owner * stride + pixel` a sort key."""
    return shape[0] * shape[1] + 1
