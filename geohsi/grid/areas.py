"""The ground area of the pixels of a grid."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pyproj import CRS, Transformer

from .grid import Grid

_SQUARE_METRES_PER_HECTARE = 1e4
_MAX_AREA_DISTORTION = 0.01  # below this, every pixel has the projection's nominal area
_MAX_LATTICE_SHAPE = (257, 17)


@dataclass(frozen=True)
class PixelAreas:
    """Pixel areas, measured on a coarse lattice and interpolated bilinearly.

    Attributes
    ----------
    lattice : ndarray of shape (n_lattice_rows, n_lattice_columns)
        The areas of evenly spaced pixels, from the grid's first row and column to its last.
    shape : tuple of int
        The shape of the grid.
    unit : {"ha", "pixels"}
        Areas are pixel counts if the grid has no CRS.
    """

    lattice: np.ndarray
    shape: tuple[int, int]
    unit: str

    @classmethod
    def from_grid(cls, grid: Grid) -> Self:
        """Measure a grid. As in a GIS, a distortion under 1 %, such as UTM's, is ignored."""
        if not grid.crs or grid.transform is None:
            return cls(np.ones((1, 1)), grid.shape, "pixels")
        crs = CRS.from_wkt(grid.crs.to_wkt())
        metres_per_unit = crs.axis_info[0].unit_conversion_factor
        nominal_area = abs(grid.transform.determinant) * metres_per_unit**2
        lattice = np.full((1, 1), nominal_area)
        if crs.is_geographic:
            lattice = _measure_lattice(grid, crs)
        elif crs.is_projected:
            # Pixels that lie off the globe cannot be measured.
            measured = np.nan_to_num(_measure_lattice(grid, crs), nan=nominal_area)
            if np.abs(measured / nominal_area - 1).max() >= _MAX_AREA_DISTORTION:
                lattice = measured
        return cls(lattice / _SQUARE_METRES_PER_HECTARE, grid.shape, "ha")

    @property
    def is_uniform(self) -> bool:
        """Whether all pixels have the same area."""
        return self.lattice.size == 1

    def compute_window(self, rows: slice, columns: slice) -> np.ndarray:
        """Return the area of each pixel of a window, of shape (n_rows, n_columns)."""
        by_column = _interpolate_rows(self.lattice.T, columns, self.shape[1])
        return _interpolate_rows(np.ascontiguousarray(by_column.T), rows, self.shape[0])


def _interpolate_rows(lattice: np.ndarray, rows: slice, row_count: int) -> np.ndarray:
    """Return `rows` of `lattice` after linear resampling to `row_count` rows."""
    positions = np.arange(*rows.indices(row_count)) * (len(lattice) - 1) / max(row_count - 1, 1)
    if len(lattice) == 1:
        return lattice.repeat(len(positions), axis=0)
    lower = positions.astype(int)
    steps = np.diff(lattice, axis=0, append=lattice[-1:])
    return lattice[lower] + steps[lower] * (positions - lower)[:, None]


def _measure_lattice(grid: Grid, crs: CRS) -> np.ndarray:
    """Return the lattice pixels' areas in square metres, on the ellipsoid of `crs`."""
    assert grid.transform is not None
    assert crs.ellipsoid is not None
    height, width = grid.shape
    rows = np.linspace(0, height - 1, min(height, _MAX_LATTICE_SHAPE[0]))
    columns = np.linspace(0, width - 1, min(width, _MAX_LATTICE_SHAPE[1]))
    corners: Any = columns[:, None] + [0, 1, 1, 0], rows[:, None, None] + [0, 0, 1, 1]
    x, y = np.array(grid.transform @ corners)
    if crs.is_geographic:  # a pixel may be centred on a pole
        max_latitude = np.pi / 2 / crs.axis_info[0].unit_conversion_factor
        y = y.clip(-max_latitude, max_latitude)

    radius = crs.ellipsoid.semi_major_metre
    equal_area_crs = CRS(proj="cea", a=radius, b=crs.ellipsoid.semi_minor_metre)
    x, y = Transformer.from_crs(crs, equal_area_crs, always_xy=True).transform(x, y)
    with np.errstate(invalid="ignore"):
        # Unwrap pixels that cross the antimeridian.
        half_equator = np.pi * radius
        x = (x - x[..., :1] + half_equator) % (2 * half_equator) - half_equator
        # A quadrilateral's area is half the cross product of its diagonals.
        dx, dy = x[..., 2:] - x[..., :2], y[..., 2:] - y[..., :2]
        return np.abs(dx[..., 0] * dy[..., 1] - dx[..., 1] * dy[..., 0]) / 2
