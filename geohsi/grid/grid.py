"""The pixel grid of an xarray object, and conversions of pixel coordinates between grids."""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import Any, Self

import numpy as np
import rioxarray  # noqa: F401  (registers `.rio`)
import xarray as xr
from affine import Affine
from pyproj import Transformer
from rasterio.crs import CRS
from rasterio.warp import transform_bounds

from ..core.errors import GeohsiError

Bounds = tuple[float, float, float, float]  # west, south, east, north

# In pixels.
_ALIGNMENT_TOLERANCE = 1e-2
_ROUNDING_TOLERANCE = 1e-6
_MAX_PIXEL_INDEX = 2**30  # replaces the infinite coordinates of points outside a projection

_PARENT_SIZE_ATTRIBUTE = "whole"  # on x and y; Zarr stores contain this name


@dataclass(frozen=True)
class Grid:
    """The shape of a raster and, if it is georeferenced, its transform and CRS.

    The ``x`` and ``y`` coordinates of an xarray object are normally map coordinates. If the grid is
    rotated or not georeferenced, they are pixel coordinates, which preserve the offset of a crop.

    Attributes
    ----------
    shape
        The height and width in pixels.
    transform
        From (column, row) to map coordinates.
    crs
        The coordinate reference system.
    parent
        Only without georeferencing: the shape of the raster that this one was cropped from, and
        the transform to that raster's pixel coordinates.
    """

    shape: tuple[int, int]
    transform: Affine | None = None
    crs: CRS | None = None
    parent: tuple[tuple[int, int], Affine] | None = field(default=None, compare=False)

    @classmethod
    def from_xarray(cls, obj: xr.DataArray | xr.Dataset) -> Self:
        """Return the grid of an object with ``y`` and ``x`` dimensions, which may be a crop."""
        expectation = "Expected an xarray object with y and x dimensions"
        if not isinstance(obj, xr.DataArray | xr.Dataset):
            raise GeohsiError(f"{expectation}, got {type(obj).__name__}.")
        if not {"y", "x"} <= set(obj.dims):
            raise GeohsiError(f"{expectation}, got the dimensions {tuple(obj.dims)}.")
        shape = (obj.sizes["y"], obj.sizes["x"])
        if 0 in shape:
            raise GeohsiError(f"The selection is empty: {shape[0]} x {shape[1]} pixels.")

        crs, stored = obj.rio.crs, _read_stored_transform(obj)
        if "x" not in obj.coords or "y" not in obj.coords:
            return cls(shape, _shift_transform_to_crop(stored, obj), crs)
        has_pixel_units = obj.x.attrs.get("units") == "pixel"
        if stored is None and not crs and (has_pixel_units or obj.x.dtype.kind in "iu"):
            parent_height = obj.y.attrs.get(_PARENT_SIZE_ATTRIBUTE)
            parent_width = obj.x.attrs.get(_PARENT_SIZE_ATTRIBUTE)
            if parent_height is None or parent_width is None:
                return cls(shape)
            crop_transform = _infer_transform(obj, Affine.identity())
            return cls(shape, parent=((parent_height, parent_width), crop_transform))
        if stored is not None and (has_pixel_units or _is_rotated(stored)):
            return cls(shape, stored @ _infer_transform(obj, Affine.identity()), crs)

        grid = cls(shape, _infer_transform(obj, stored), crs)
        if stored is not None:
            # The stored transform has no rounding error, but is out of date after a crop.
            stored_grid = cls(shape, stored, crs)
            if stored_grid.find_offset(grid, _ROUNDING_TOLERANCE) == (0, 0):
                return stored_grid
        return grid

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        coefficients = None if self.transform is None else self.transform[:6]
        return self.shape, coefficients, self.crs.wkt if self.crs else ""

    @property
    def resolution_key(self) -> tuple[Any, ...]:
        """The CRS and the signed pixel size, which all tiles of one product share."""
        if self.transform is None:
            return self.crs, None
        return self.crs, (self.transform.a, self.transform.e)

    @property
    def bounds(self) -> Bounds:
        """The bounding box in map coordinates."""
        assert self.transform is not None
        corners = product((0, self.shape[1]), (0, self.shape[0]))
        xs, ys = zip(*(self.transform @ corner for corner in corners), strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    def transform_bounds(self, crs: CRS | None) -> Bounds:
        """Return the bounding box in `crs`, or `bounds` if either CRS is missing."""
        if not self._differs_in_crs(crs):
            return self.bounds
        return transform_bounds(self.crs, crs, *self.bounds)

    def window(self, rows: slice, columns: slice) -> "Grid":
        """Return the grid of a window, which may extend beyond this grid."""
        shift = Affine.translation(columns.start, rows.start)
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        return Grid(shape, None if self.transform is None else self.transform @ shift, self.crs)

    def align_longitudes(self, other: "Grid") -> "Grid":
        """Shift a geographic grid by the multiple of 360 degrees that is closest to `other`."""
        if not (self.crs and self.crs == other.crs and self.crs.is_geographic and self.transform):
            return self
        west, _, east, _ = self.bounds
        other_west, _, other_east, _ = other.bounds
        centre_distance = (other_west + other_east) / 2 - (west + east) / 2
        shift = Affine.translation(360 * round(centre_distance / 360), 0)
        return Grid(self.shape, shift @ self.transform, self.crs)

    def find_offset(
        self, other: "Grid", tolerance: float = _ALIGNMENT_TOLERANCE
    ) -> tuple[int, int] | None:
        """Return the (row, column) of this grid's origin in `other`, or None unless they align.

        Two grids align if their pixels coincide to within `tolerance` pixels.
        """
        if self._differs_in_crs(other.crs):
            return None
        corners = np.array([[0, self.shape[1], 0], [0, 0, self.shape[0]]])  # columns, then rows
        offsets = np.array(self.transform_pixels(other, *corners)) - corners
        origin_offset = offsets[:, :1].round()
        if np.abs(offsets - origin_offset).max() > tolerance:
            return None
        return int(origin_offset[1, 0]), int(origin_offset[0, 0])

    def find_pixel_bounds(self, other: "Grid") -> tuple[int, int, int, int]:
        """Return this grid's (top, left, bottom, right) in the pixels of `other`, unclipped."""
        height, width = self.shape
        # Reprojection bends the edges, so points between the corners are included.
        points = np.meshgrid(np.linspace(0, width, 5), np.linspace(0, height, 5))
        columns, rows = self.transform_pixels(other, *points)
        indexes = np.reshape([rows, columns], (2, -1)).clip(-_MAX_PIXEL_INDEX, _MAX_PIXEL_INDEX)
        top, left = np.floor(indexes.min(axis=1) + _ALIGNMENT_TOLERANCE).astype(int).tolist()
        bottom, right = np.ceil(indexes.max(axis=1) - _ALIGNMENT_TOLERANCE).astype(int).tolist()
        return top, left, bottom, right

    def find_nearest_pixels(self, other: "Grid") -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and columns of `other` that contain the centres of this grid's pixels.

        Both arrays broadcast to `shape`, and may hold indexes outside `other`.
        """
        rows, columns = np.ogrid[: self.shape[0], : self.shape[1]]
        offset = self.find_offset(other)
        if offset is not None:
            return rows + offset[0], columns + offset[1]
        is_separable = _is_axis_aligned(self.transform) and _is_axis_aligned(other.transform)
        if self._differs_in_crs(other.crs) or not is_separable:
            return _reproject_pixel_centres(self, other)
        other_columns, _ = self.transform_pixels(other, columns + 0.5, 0)
        _, other_rows = self.transform_pixels(other, 0, rows + 0.5)
        return _to_pixel_indexes(other_rows), _to_pixel_indexes(other_columns)

    def transform_pixels(self, other: "Grid", columns: Any, rows: Any) -> tuple[Any, Any]:
        """Convert fractional columns and rows of this grid to those of `other`."""
        assert self.transform is not None
        assert other.transform is not None
        xs, ys = self.transform @ (columns, rows)
        if self._differs_in_crs(other.crs):
            xs, ys = _get_transformer(self.crs, other.crs).transform(xs, ys)
        return ~other.transform @ (xs, ys)

    def build_coords(self) -> dict[str, Any]:
        """Return the xarray coordinates from which `from_xarray` recovers this grid."""
        rows, columns = (np.arange(size) + 0.5 for size in self.shape)
        transform = self.transform
        coords: dict[str, Any] = {}
        if transform is None or _is_rotated(transform):
            for dim, centres in (("y", rows), ("x", columns)):
                attrs = {"units": "pixel", _PARENT_SIZE_ATTRIBUTE: len(centres)}
                coords[dim] = (dim, centres, attrs)
        else:
            coords["y"] = transform.f + transform.e * rows
            coords["x"] = transform.c + transform.a * columns
        if transform is not None:
            template = xr.DataArray().rio.write_transform(transform)
            if self.crs:
                template = template.rio.write_crs(self.crs)
            coords["spatial_ref"] = template.spatial_ref.variable
        return coords

    def check_overlap(self, scene: "Grid", name: str) -> None:
        """Raise a `GeohsiError` if the raster `name`, on this grid, does not overlap `scene`."""
        west, south, east, north = self.transform_bounds(scene.crs)
        scene_west, scene_south, scene_east, scene_north = scene.bounds
        distances = {
            "east": west - scene_east,
            "west": scene_west - east,
            "north": south - scene_north,
            "south": scene_south - north,
        }
        direction = max(distances, key=distances.__getitem__)
        if distances[direction] < 0:
            return
        if not scene.crs:
            raise GeohsiError(f"{name} does not overlap the scene.")
        location = f"to the {direction}"
        if scene.crs.is_projected and np.isfinite(distances[direction]):
            kilometres = distances[direction] * scene.crs.linear_units_factor[1] / 1000
            location = f"{kilometres:,.1f} km {direction}"
        raise GeohsiError(
            f"{name} does not overlap the scene: it lies {location}. "
            f"Check its CRS ({self.crs or 'none'})."
        )

    def _differs_in_crs(self, crs: CRS | None) -> bool:
        """Return whether both this grid's CRS and `crs` are known, and differ."""
        return bool(self.crs and crs and self.crs != crs)


def get_spatial_coords(
    obj: xr.DataArray | xr.Dataset, reserved_names: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return the coordinates of `obj` that a per-pixel or per-sample result inherits.

    A table's columns are coordinates. Those among `reserved_names` get the prefix ``field_``.
    """
    spatial_dims = {"sample"} if "sample" in obj.dims else {"y", "x"}
    return {
        f"field_{name}" if name in reserved_names else str(name): coord.variable
        for name, coord in obj.coords.items()
        if set(coord.dims) <= spatial_dims and (coord.dims or name == "spatial_ref")
    }


def _is_rotated(transform: Affine) -> bool:
    return transform.b != 0 or transform.d != 0


def _is_axis_aligned(transform: Affine | None) -> bool:
    """Return whether columns run along x and rows along y, up to rounding."""
    return transform is not None and transform.is_rectilinear and transform.a != 0


@lru_cache(maxsize=64)
def _get_transformer(source: CRS, target: CRS) -> Transformer:
    return Transformer.from_crs(source.to_wkt(), target.to_wkt(), always_xy=True)


@lru_cache(maxsize=8)
def _reproject_pixel_centres(grid: Grid, other: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Transform every pixel exactly, since GDAL's approximation depends on a tile's extent."""
    rows, columns = np.indices(grid.shape) + 0.5
    coordinates = np.clip(
        grid.transform_pixels(other, columns, rows), -_MAX_PIXEL_INDEX, _MAX_PIXEL_INDEX
    )
    other_columns, other_rows = _to_pixel_indexes(coordinates, np.int32)
    return other_rows, other_columns


def _to_pixel_indexes(coordinates: np.ndarray, dtype: Any = int) -> np.ndarray:
    return np.floor(coordinates + _ROUNDING_TOLERANCE).astype(dtype)


def _read_stored_transform(obj: xr.DataArray | xr.Dataset) -> Affine | None:
    """Return the grid mapping's transform. An identity without a CRS means that there is none."""
    grid_mapping = obj.coords.get(obj.rio.grid_mapping)
    if grid_mapping is None or "GeoTransform" not in grid_mapping.attrs:
        return None
    stored = Affine.from_gdal(*map(float, grid_mapping.attrs["GeoTransform"].split()))
    return None if stored.is_identity and not obj.rio.crs else stored


def _shift_transform_to_crop(
    stored: Affine | None, obj: xr.DataArray | xr.Dataset
) -> Affine | None:
    """Locate a crop of a rotated raster by rioxarray's 2-D coordinates ``xc`` and ``yc``."""
    if stored is None or "xc" not in obj.coords or "yc" not in obj.coords:
        return stored
    xs, ys = (obj[name].transpose("y", "x").to_numpy() for name in ("xc", "yc"))
    columns, _ = ~stored @ (xs[0], ys[0])
    _, rows = ~stored @ (xs[:, 0], ys[:, 0])
    centres = xr.Dataset(coords={"x": columns.round(3), "y": rows.round(3)})
    return stored @ _infer_transform(centres, Affine.identity())


def _infer_transform(obj: xr.DataArray | xr.Dataset, fallback: Affine | None) -> Affine:
    """Return the transform of the pixel centres. An axis of length 1 uses `fallback`'s step."""
    x_origin, x_step = _infer_axis(obj["x"], fallback.a if fallback else 1)
    y_origin, y_step = _infer_axis(obj["y"], fallback.e if fallback else -1)
    return Affine(x_step, 0, x_origin, 0, y_step, y_origin)


def _infer_axis(coordinate: xr.DataArray, fallback_step: float) -> tuple[float, float]:
    """Return the outer edge of the first pixel, and the signed pixel size."""
    centres = coordinate.to_numpy().astype(np.float64)
    step = (centres[-1] - centres[0]) / (len(centres) - 1) if len(centres) > 1 else fallback_step
    steps = np.diff(centres)
    if step == 0 or np.abs(steps - step).max(initial=0) > abs(step) / 2:
        smallest, largest = (steps.min(), steps.max()) if len(steps) else (step, step)
        raise GeohsiError(
            f"The {coordinate.name} coordinates are not evenly spaced: "
            f"their steps range from {smallest:g} to {largest:g}."
        )
    return centres[0] - step / 2, step
