"""A canopy height model from point clouds: the highest return above a triangulated ground.

A file's points come in any order. So the first chunk that needs a file sorts its points into square
cells of the scene, in a temporary file, and each chunk then reads only the cells around it. The
ground is triangulated cell by cell, so that no height depends on the chunks.
"""

import math
import tempfile
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import IO, Any, Self

import numpy as np
from affine import Affine
from dask.base import tokenize

from ..core.errors import GeohsiError, GeohsiWarning, format_list
from ..core.fingerprint import compute_fingerprint
from ..grid import Grid
from .files import File
from .formats.las import PointCloud, get_unit_metres
from .raster import Raster, WindowKey

CellIndex = tuple[int, int]

_CELL_METRES = 64
_MAX_CELL_PIXELS = 1024
_MAX_GAP_METRES = 10
_METRES_PER_DEGREE = 111_000
_BATCH_SIZE = 500_000
# `position` is the row and column from the corner of the point's cell, in pixels.
_POINT_DTYPE = np.dtype([("position", "f4", 2), ("z", "f4"), ("is_ground", "?")])

# Ground points are averaged over squares, since triangulating them all would take far longer.
_FINE_SPACING_METRES, _COARSE_SPACING_METRES = 2, 16
# Around a cell, the fine ground is used within this margin, and the coarse ground beyond it.
_FINE_MARGIN_METRES = 12
_SEARCH_RADII = (1, 2, 4, 8)  # in cells
_MAX_SEARCH_CELLS = _SEARCH_RADII[-1]
# The far side of a gap in the ground is sought this many times as far as its near side.
_SEARCH_FACTOR = 3
# Beyond the triangulation, the slope of this many ground points is extrapolated for this distance.
_SLOPE_POINT_COUNT, _MAX_EXTRAPOLATION_METRES = 24, 20


def rasterize_point_clouds(files: Sequence[File], grid: Grid) -> Raster:
    """Return a lazy raster (1, y, x) on `grid`: each pixel's greatest height above the ground.

    Heights are in metres. `files` are LAS or LAZ, and share their ground points.
    """
    name = str(files[0]) if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"
    if grid.transform is None:
        raise GeohsiError(f"{name} cannot be aligned to pixels that have no georeferencing.")
    clouds = [cloud for file in files if (cloud := PointCloud.from_file(file, grid.crs))]
    if not clouds:
        raise GeohsiError(f"{name} holds no points.")
    boxes = np.array([cloud.extent.find_pixel_bounds(grid) for cloud in clouds])
    overlapping = [clouds[index] for index in _find_overlapping(boxes, (0, 0), grid.shape)]
    if not overlapping:
        clouds[0].extent.check_overlap(grid, name)
        raise GeohsiError(f"{name} does not overlap the scene.")

    if without_ground := [cloud.file.name for cloud in overlapping if not cloud.has_ground()]:
        message = f"{format_list(without_ground)} has no ground points (class 2)"
        if len(without_ground) == len(overlapping):
            raise GeohsiError(
                f"{message}, so heights above ground are unknown. Classify the ground first, as "
                "with PDAL's filters.smrf, or pass a raster of heights."
            )
        warnings.warn(f"{message}; those of other files are used.", GeohsiWarning, stacklevel=2)

    paths = [path for cloud in clouds for path in cloud.origin.paths]
    origin = compute_fingerprint(*paths, part=tokenize([str(file) for file in files], grid))
    pixels = _HeightPixels(clouds, boxes, _CellGrid.from_grid(grid))
    return Raster(name, pixels, grid, is_decoded=True, fingerprint=origin)


def _find_overlapping(boxes: np.ndarray, start: Any, stop: Any) -> list[int]:
    """Return the indices of the `boxes` (top, left, bottom, right) that overlap a window."""
    return np.flatnonzero(((boxes[:, :2] < stop) & (boxes[:, 2:] > start)).all(axis=1)).tolist()


@dataclass(frozen=True)
class _CellGrid:
    """Square cells of `side` pixels, from the scene's corner."""

    grid: Grid
    pixel_metres: tuple[float, float]  # height and width
    side: int

    @classmethod
    def from_grid(cls, grid: Grid) -> Self:
        transform = grid.transform
        assert transform is not None
        x_metres = y_metres = get_unit_metres(grid.crs)
        if grid.crs and grid.crs.is_geographic:
            _, south, _, north = grid.bounds
            y_metres = _METRES_PER_DEGREE
            x_metres = _METRES_PER_DEGREE * math.cos(math.radians((south + north) / 2))
        height = math.hypot(transform.b * x_metres, transform.e * y_metres)
        width = math.hypot(transform.a * x_metres, transform.d * y_metres)
        side = min(math.ceil(_CELL_METRES / max(height, width)), _MAX_CELL_PIXELS)
        return cls(grid, (height, width), side)

    @property
    def cell_metres(self) -> np.ndarray:
        return np.multiply(self.pixel_metres, self.side)

    def select_highest(self, points: np.ndarray) -> np.ndarray:
        """Return a cell's highest point in each pixel, or in each square metre of larger pixels.

        On a slope, the highest return of a large pixel is not the highest above the ground.
        """
        subdivisions = min(math.ceil(max(self.pixel_metres)), _MAX_CELL_PIXELS)
        side = self.side * subdivisions
        rows, columns = (points["position"].astype(float) * subdivisions).astype(int).T
        squares = rows * side + columns
        z, max_z = points["z"].astype(float), np.full(side**2, -np.inf)
        np.maximum.at(max_z, squares, z)
        return points[z == max_z[squares]]


class _CellFile:
    """The points of one cloud on and near the scene, sorted by cell into a temporary file."""

    def __init__(self, cloud: PointCloud, cells: _CellGrid) -> None:
        self._cloud, self._cells = cloud, cells
        self._lock = threading.Lock()

    def read_cell(self, cell: CellIndex) -> bytes:
        """Return the points of `cell`, as the bytes of an array of `_POINT_DTYPE`."""
        blocks = []
        with self._lock:
            stream, byte_ranges = self._sorted_points
            for start, size in byte_ranges.get(cell, ()):
                stream.seek(start)
                blocks.append(stream.read(size))
        return b"".join(blocks)

    @cached_property
    def _sorted_points(self) -> tuple[IO[bytes], dict[CellIndex, list[tuple[int, int]]]]:
        """The temporary file, and the start and size of each block of each cell."""
        stream = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, stream.close)
        byte_ranges = defaultdict(list)
        grid, side = self._cells.grid, self._cells.side
        stored_grid = Grid((1, 1), Affine.scale(self._cloud.xy_scale), self._cloud.extent.crs)
        padded_shape = tuple(np.array(grid.shape) // side + 1 + 2 * _MAX_SEARCH_CELLS)
        for batch in self._cloud.read_batches(_BATCH_SIZE):
            columns, rows = stored_grid.transform_pixels(grid, batch.x, batch.y)
            # Rounded, so that a point on a pixel's edge always falls on the same side of it.
            positions = np.column_stack([rows, columns]).round(4)
            cells = np.floor(positions / side)
            padded = cells + _MAX_SEARCH_CELLS
            kept = np.flatnonzero(((padded >= 0) & (padded < padded_shape)).all(axis=1))
            cell_numbers = np.ravel_multi_index(tuple(padded[kept].astype(int).T), padded_shape)
            order = kept[np.argsort(cell_numbers, kind="stable")]

            points = np.empty(len(order), _POINT_DTYPE)
            points["position"] = positions[order] - cells[order] * side
            points["z"], points["is_ground"] = batch.z[order], batch.is_ground[order]
            start = stream.tell()
            for number, count in zip(*np.unique(cell_numbers, return_counts=True), strict=True):
                row, column = divmod(int(number), int(padded_shape[1]))
                size = int(count) * _POINT_DTYPE.itemsize
                byte_ranges[row - _MAX_SEARCH_CELLS, column - _MAX_SEARCH_CELLS].append(
                    (start, size)
                )
                start += size
            stream.write(points.tobytes())
        return stream, byte_ranges


# Each process sorts a cloud once. The lock keeps two threads from each creating its file.
_get_cell_file = lru_cache(maxsize=64)(_CellFile)
_CELL_FILE_LOCK = threading.Lock()


@dataclass(frozen=True)
class _Cell:
    """A cell's highest points, and its ground as (point, 3): metres from its corner, and z."""

    highest_points: np.ndarray
    fine_ground: np.ndarray
    coarse_ground: np.ndarray


_LoadCell = Callable[[CellIndex], _Cell]


@dataclass(frozen=True)
class _HeightPixels:
    """A lazy array (1, y, x). `boxes` has each cloud's top, left, bottom and right in pixels."""

    clouds: list[PointCloud]
    boxes: np.ndarray
    cells: _CellGrid
    ndim = 3
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1, *self.cells.grid.shape

    def __getitem__(self, key: WindowKey) -> np.ndarray:
        rows, columns = np.arange(self.shape[1])[key[1]], np.arange(self.shape[2])[key[2]]
        if not (len(rows) and len(columns)):
            return np.empty((1, len(rows), len(columns)), self.dtype)[key[0]]
        side = self.cells.side
        gap_radius = min(math.ceil(_MAX_GAP_METRES / 2 / max(self.cells.pixel_metres)), side // 2)
        first_cell = (np.array([rows.min(), columns.min()]) - 2 * gap_radius) // side
        stop_cell = (np.array([rows.max(), columns.max()]) + 2 * gap_radius) // side + 1
        corner = first_cell * side
        heights = np.full((stop_cell - first_cell) * side, np.nan, self.dtype)

        is_outside = np.ones(heights.shape, bool)
        covered_cells: list[tuple[int, ...]] = []  # cloud by cloud, so that few are open at once
        for box in self.boxes[_find_overlapping(self.boxes, corner, stop_cell * side)]:
            top, left, bottom, right = (box.reshape(2, 2) - corner).clip(0, heights.shape).flat
            is_outside[top:bottom, left:right] = False
            covered_cells += product(
                range(top // side, math.ceil(bottom / side)),
                range(left // side, math.ceil(right / side)),
            )

        load_cell = lru_cache(maxsize=128)(self._load_cell)
        for row, column in dict.fromkeys(covered_cells):
            cell = (int(first_cell[0] + row), int(first_cell[1] + column))
            points = load_cell(cell).highest_points
            point_rows, point_columns = points["position"].astype(int).T
            indices = row * side + point_rows, column * side + point_columns
            np.fmax.at(heights, indices, self._compute_heights(cell, load_cell))
        heights = _fill_gaps(heights, is_outside, gap_radius)
        return heights[np.ix_(rows - corner[0], columns - corner[1])][None][key[0]]

    def _load_cell(self, cell: CellIndex) -> _Cell:
        corner, blocks = np.multiply(cell, self.cells.side), []
        for index in _find_overlapping(self.boxes, corner, corner + self.cells.side):
            with _CELL_FILE_LOCK:
                cell_file = _get_cell_file(self.clouds[index], self.cells)
            blocks.append(cell_file.read_cell(cell))
        points = np.frombuffer(b"".join(blocks), _POINT_DTYPE)
        ground_points = points[points["is_ground"]]
        ground = np.column_stack(
            [ground_points["position"] * self.cells.pixel_metres, ground_points["z"]]
        )
        fine_ground = _average_in_squares(ground, _FINE_SPACING_METRES)
        coarse_ground = _average_in_squares(fine_ground, _COARSE_SPACING_METRES)
        return _Cell(self.cells.select_highest(points), fine_ground, coarse_ground)

    def _compute_heights(self, cell: CellIndex, load_cell: _LoadCell) -> np.ndarray:
        """Return the height of each of the cell's highest points, or NaN if no ground is near."""
        from scipy.spatial import KDTree

        points = load_cell(cell).highest_points
        heights = np.zeros(len(points), self.dtype)
        is_above = ~points["is_ground"]
        if not is_above.any():
            return heights
        positions = points["position"][is_above] * self.cells.pixel_metres

        for radius in _SEARCH_RADII:
            ground = self._gather_ground(cell, radius, load_cell)
            tree = KDTree(ground[:, :2], balanced_tree=False)
            distances, nearest = tree.query(positions)
            if _SEARCH_FACTOR * distances.max() <= radius * self.cells.cell_metres.min():
                break

        ground_z = _interpolate_ground(ground, tree, positions, distances, nearest)
        heights[is_above] = (points["z"][is_above] - ground_z).clip(min=0)
        return heights

    def _gather_ground(self, cell: CellIndex, radius: int, load_cell: _LoadCell) -> np.ndarray:
        """Return the ground (point, 3) within `radius` cells of `cell`, from the cell's corner."""
        size = self.cells.cell_metres

        def is_in_fine_margin(ground: np.ndarray) -> np.ndarray:
            positions = ground[:, :2]
            overhangs = np.maximum(-positions, positions - size)
            return overhangs.max(axis=1) <= _FINE_MARGIN_METRES

        parts = []
        for step in product(range(-radius, radius + 1), repeat=2):
            neighbour = load_cell((cell[0] + step[0], cell[1] + step[1]))
            shift = (*(size * step), 0)
            coarse = neighbour.coarse_ground + shift
            parts.append(coarse[~is_in_fine_margin(coarse)])
            if ((np.abs(step) - 1) * size < _FINE_MARGIN_METRES).all():
                fine = neighbour.fine_ground + shift
                parts.append(fine[is_in_fine_margin(fine)])
        return np.vstack(parts)


def _average_in_squares(points: np.ndarray, spacing: float) -> np.ndarray:
    """Return the mean of the `points` (point, 3) in each square of `spacing` metres."""
    if not len(points):
        return points
    rows, columns = (points[:, :2] / spacing).astype(int).T
    squares = rows * (columns.max() + 1) + columns
    counts = np.bincount(squares)
    sums = np.column_stack([np.bincount(squares, values) for values in points.T])
    return sums[counts > 0] / counts[counts > 0, None]


def _interpolate_ground(
    ground: np.ndarray, tree: Any, positions: np.ndarray, distances: np.ndarray, nearest: np.ndarray
) -> np.ndarray:
    """Return the ground's z at `positions` (point, 2), linearly on its Delaunay triangulation.

    `tree` is the k-d tree of `ground` (point, 3), and `distances` and `nearest` are its answer
    for `positions`.
    """
    from scipy.spatial import Delaunay, QhullError

    if not len(ground):
        return np.full(len(positions), np.nan)
    try:
        triangulation = Delaunay(ground[:, :2])
    except QhullError:  # the points are fewer than three, or collinear
        return _extrapolate_ground(ground, tree, positions)

    start_triangles = triangulation.vertex_to_simplex[nearest]
    triangles, weights = _locate_points(triangulation, positions, start_triangles)
    vertices = ground[triangulation.simplices[triangles]]
    z = (weights * vertices[..., 2]).sum(axis=1)

    # Along the hull lie slivers, whose vertices are much farther away than the nearest ground.
    vertex_distances = np.linalg.norm(vertices[..., :2] - positions[:, None], axis=2)
    max_distances = _SEARCH_FACTOR * (distances + _FINE_SPACING_METRES)
    is_reliable = (weights * vertex_distances).sum(axis=1) <= max_distances
    z[~is_reliable] = _extrapolate_ground(ground, tree, positions[~is_reliable])
    return z


def _locate_points(
    triangulation: Any, positions: np.ndarray, start_triangles: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each position's triangle, and its barycentric weights (point, 3), NaN if outside.

    This is a visibility walk. SciPy's `find_simplex` first calls LAPACK once for every triangle,
    which takes ten times as long as the triangulation itself.
    """
    triangles = start_triangles.copy()
    weights = np.full((len(positions), 3), np.nan)
    active = np.arange(len(positions))
    for _ in range(len(triangulation.simplices)):
        corners = triangulation.points[triangulation.simplices[triangles[active]]]
        corners -= positions[active, None]
        first, second = corners[:, [1, 2, 0]], corners[:, [2, 0, 1]]
        # The signed area opposite each corner. Triangles are counterclockwise.
        areas = first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
        is_inside = areas.min(axis=1) >= -1e-9
        with np.errstate(invalid="ignore", divide="ignore"):
            weights[active[is_inside]] = areas[is_inside] / areas[is_inside].sum(1, keepdims=True)

        neighbours = triangulation.neighbors[triangles[active], areas.argmin(axis=1)]
        is_moving = ~is_inside & (neighbours >= 0)
        active = active[is_moving]
        if not len(active):
            break
        triangles[active] = neighbours[is_moving]
    return triangles, weights


def _extrapolate_ground(ground: np.ndarray, tree: Any, positions: np.ndarray) -> np.ndarray:
    """Return the z of the nearest ground point, continued along the least-squares local slope."""
    count = min(_SLOPE_POINT_COUNT, len(ground))
    distances, indices = tree.query(positions, list(range(1, count + 1)))
    neighbours = ground[indices]
    centred = neighbours - neighbours.mean(axis=1, keepdims=True)
    covariances = np.einsum("nki,nkj->nij", centred[..., :2], centred)
    # The ridge of 1 m² levels the slope in a direction in which the points do not spread.
    slopes = np.linalg.solve(covariances[..., :2] + np.eye(2), covariances[..., 2:])[..., 0]
    offsets = positions - neighbours[:, 0, :2]
    fractions = _MAX_EXTRAPOLATION_METRES / np.maximum(distances[:, 0], _MAX_EXTRAPOLATION_METRES)
    return neighbours[:, 0, 2] + fractions * (slopes * offsets).sum(axis=1)


def _fill_gaps(heights: np.ndarray, is_outside: np.ndarray, radius: int) -> np.ndarray:
    """Give the nearest height to gaps that a morphological closing of that `radius` removes.

    Those are gaps between returns, or between returns and the area that `is_outside` all clouds.
    """
    from scipy import ndimage

    is_known, size = ~np.isnan(heights), 2 * radius + 1
    if is_known.all() or not is_known.any():
        return heights
    is_enclosed = ndimage.grey_closing(is_known, size)
    is_at_edge = ndimage.grey_closing(is_known | is_outside, size) & ~is_outside
    is_at_edge &= ndimage.maximum_filter(is_known, size)
    is_gap = (is_enclosed | is_at_edge) & ~is_known
    if is_gap.any():
        rows, columns = ndimage.distance_transform_edt(
            ~is_known, return_distances=False, return_indices=True
        )
        heights[is_gap] = heights[rows[is_gap], columns[is_gap]]
    return heights
