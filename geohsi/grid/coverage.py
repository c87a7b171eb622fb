"""The exact fraction of each pixel that polygons cover, as runs of pixels.

This is the signed-area accumulation of font rasterisers. Edges are cut at the pixel borders, and
the cumulative sum of the pieces' signed heights along a row is the covered fraction. Time and
memory grow with the polygons' perimeter. With exactextract they would grow with their area.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .scanline import PixelRuns, Shape, expand_ranges, explode_geometries

_PIECES_PER_STRIP = 2**17
_MAX_STRIP_COUNT = 256  # each strip filters all edges


@dataclass(frozen=True)
class Coverage:
    """Runs of pixels, and the fraction of each of their pixels that the run's owner covers."""

    runs: PixelRuns
    fractions: np.ndarray

    def sample_pixels(self, pixels: np.ndarray) -> "Coverage":
        """Return a one-pixel run for each owner that covers part of one of the sorted `pixels`."""
        pixels, run_indexes = self.runs.find_pixels(pixels)
        runs = PixelRuns(pixels, pixels + 1, self.runs.owners[run_indexes])
        return Coverage(runs, self.fractions[run_indexes])


def extract_valid_polygons(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the polygons in `geometries`, repaired, and the index of each one's geometry."""
    import shapely

    parts, owners = explode_geometries(geometries)
    parts = parts.copy()
    is_invalid = ~shapely.is_valid(parts)
    parts[is_invalid] = shapely.make_valid(parts[is_invalid])
    parts, parents = explode_geometries(parts)
    has_area = shapely.area(parts) > 0
    return parts[has_area], owners[parents][has_area]


def iterate_coverage(polygons: np.ndarray, owners: np.ndarray, shape: Shape) -> Iterator[Coverage]:
    """Yield the coverage of successive strips of rows, so that memory stays bounded.

    Parameters
    ----------
    polygons : ndarray of shape (polygon_count,)
        Valid single-part polygons in pixel coordinates.
    owners : ndarray of shape (polygon_count,)
        The fractions of polygons that have the same owner are added up.
    shape
        The raster's height and width.

    Yields
    ------
    Coverage
        Every pixel that an edge crosses is a run of its own. The other runs are fully covered.
    """
    height, width = shape
    edges, edge_polygons = _extract_oriented_edges(polygons)
    xs, ys = edges[:, ::2].clip(0, width), edges[:, 1::2]
    first_rows = np.floor(ys.min(axis=1)).clip(0, height).astype(np.int64)
    stop_rows = (np.floor(ys.max(axis=1)) + 1).clip(0, height).astype(np.int64)

    piece_count = (stop_rows - first_rows).sum() + np.ptp(xs, axis=1).sum()
    strip_count = min(int(piece_count) // _PIECES_PER_STRIP + 1, _MAX_STRIP_COUNT)
    row_bounds = np.linspace(
        first_rows.min(initial=height), stop_rows.max(initial=0), strip_count + 1
    )
    for top, bottom in pairwise(row_bounds.round().astype(np.int64)):
        in_strip = np.flatnonzero((first_rows < bottom) & (stop_rows > top))
        rows, edge_indexes = expand_ranges(
            first_rows[in_strip].clip(top, bottom), stop_rows[in_strip].clip(top, bottom)
        )
        if len(rows):
            edge_indexes = in_strip[edge_indexes]
            yield _accumulate_areas(
                edges[edge_indexes], rows, owners[edge_polygons[edge_indexes]], shape
            )


def _extract_oriented_edges(polygons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return edges (x0, y0, x1, y1) whose y grows on a polygon's left side, and their polygons."""
    import shapely

    rings, ring_polygons = shapely.get_rings(polygons, return_index=True)
    is_exterior = np.diff(ring_polygons, prepend=-1) != 0
    is_reversed = shapely.is_ccw(rings) == is_exterior
    vertices, vertex_rings = shapely.get_coordinates(rings, return_index=True)
    first_vertices = np.flatnonzero(vertex_rings[:-1] == vertex_rings[1:])
    edge_rings = vertex_rings[first_vertices]
    starts = np.where(is_reversed[edge_rings], first_vertices + 1, first_vertices)
    ends = np.where(is_reversed[edge_rings], first_vertices, first_vertices + 1)
    return np.column_stack([vertices[starts], vertices[ends]]), ring_polygons[edge_rings]


def _clip_edges_to_rows(
    edges: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the smallest x, the largest x and the signed height of each edge within its row."""
    x0, y0, x1, y1 = edges.T
    start_ys, end_ys = y0.clip(rows, rows + 1), y1.clip(rows, rows + 1)
    slopes = np.divide(x1 - x0, y1 - y0, out=np.zeros(len(rows)), where=y1 != y0)
    start_xs = x0 + (start_ys - y0) * slopes
    end_xs = x1 + (end_ys - y1) * slopes
    return np.minimum(start_xs, end_xs), np.maximum(start_xs, end_xs), end_ys - start_ys


def _accumulate_areas(
    edges: np.ndarray, rows: np.ndarray, owners: np.ndarray, shape: Shape
) -> Coverage:
    """Return the coverage of complete rows, given one entry for each edge in each of its rows."""
    height, width = shape
    lefts, rights, heights = _clip_edges_to_rows(edges, rows)

    # Columns -1 and `width` collect whatever lies to the left and the right of the raster.
    first_columns = np.floor(lefts).clip(-1, width).astype(np.int64)
    last_columns = np.floor(rights).clip(-1, width).astype(np.int64)
    columns, parents = expand_ranges(first_columns, last_columns + 1)
    piece_lefts = np.where(columns == first_columns[parents], lefts[parents], columns)
    piece_rights = np.where(columns == last_columns[parents], rights[parents], columns + 1)
    widths = (rights - lefts)[parents]
    piece_heights = heights[parents] * np.divide(
        piece_rights - piece_lefts, widths, out=np.ones(len(widths)), where=widths > 0
    )
    areas_left_of_pieces = piece_heights * ((piece_lefts + piece_rights) / 2 - columns)

    padded_width = width + 2
    row_keys = (owners * height + rows) * padded_width
    cell_keys, cells = np.unique(row_keys[parents] + columns + 1, return_inverse=True)
    # Rings are closed, so the cumulative sum returns to 0 at the end of each owner's row.
    fractions_after = np.bincount(cells, piece_heights).cumsum()
    fractions = fractions_after - np.bincount(cells, areas_left_of_pieces)

    owner_rows, padded_columns = np.divmod(cell_keys, padded_width)
    cell_owners, cell_rows = np.divmod(owner_rows, height)
    pixels = cell_rows * width + padded_columns - 1
    is_on_raster = (padded_columns > 0) & (padded_columns <= width)
    boundary_runs = PixelRuns(pixels, pixels + 1, cell_owners)[is_on_raster]
    interior_runs = PixelRuns(pixels[:-1] + 1, pixels[1:], cell_owners[:-1])[
        fractions_after[:-1] > 0.5
    ]
    return Coverage(
        boundary_runs + interior_runs,
        np.append(fractions[is_on_raster].clip(0, 1), np.ones(len(interior_runs))),
    )
