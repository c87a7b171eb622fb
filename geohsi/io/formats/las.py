"""LAS and LAZ files: their extent, CRS and units, and their points in batches."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyproj
from affine import Affine
from rasterio.crs import CRS

from ...core.errors import GeohsiError, GeohsiWarning, wrap_read_errors
from ...core.fingerprint import Fingerprint, compute_fingerprint
from ...grid import Grid
from ..files import File

LAS_SUFFIXES = (".las", ".laz")

_GROUND_CLASSES = (2, 9)  # ground and water
_NOISE_CLASSES = (7, 18)
_CRS_SIDECAR_SUFFIXES = (".prj", ".PRJ", ".wkt")
# GeoTIFF keys, in which LAS before 1.4 stores its CRS.
_PROJECTION_KEY, _XY_UNIT_KEY, _Z_CRS_KEY, _Z_UNIT_KEY = 3072, 3076, 4096, 4099
_METRES_BY_EPSG_UNIT = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}
_GROUND_SEARCH_BATCH_SIZE = 50_000


@dataclass(frozen=True)
class Points:
    """Arrays (point,): `x` and `y` as stored, `z` in metres, and whether each point is ground."""

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    is_ground: np.ndarray


@dataclass(frozen=True)
class PointCloud:
    """The header of a LAS or LAZ file.

    Attributes
    ----------
    file
        The file.
    extent
        Its bounding box and CRS, as a grid of one pixel.
    xy_scale
        The factor from stored x and y to the unit of its CRS.
    z_metres
        The length of the unit of z in metres.
    origin
        The state of the file and its CRS sidecar, so that a changed file is a different cloud.
    """

    file: File
    extent: Grid
    xy_scale: float
    z_metres: float
    origin: Fingerprint

    @classmethod
    def from_file(cls, file: File, default_crs: CRS | None) -> Self | None:
        """Read the header, or return None if `file` has no points.

        The CRS is the header's, or else that of a .prj or .wkt sidecar, or else `default_crs`.
        """
        with _open_las(file) as reader:
            header = reader.header
            if not header.point_count:
                return None
            records = header.vlrs.get("GeoKeyDirectoryVlr")
            geo_keys = {key.id: key.value_offset for record in records for key in record.geo_keys}
            stated_crs = header.parse_crs()
        # For a projection without an EPSG code, laspy returns its geographic base or nothing.
        has_projection = bool(geo_keys.get(_PROJECTION_KEY))
        if has_projection and not (stated_crs and stated_crs.is_projected):
            stated_crs = None

        paths = list(file.fingerprint_paths)
        if stated_crs is None and (sidecar := _find_crs_sidecar(file)):
            with wrap_read_errors(sidecar, pyproj.exceptions.CRSError):
                stated_crs = pyproj.CRS(sidecar.read_bytes().decode("utf-8-sig"))
            paths += sidecar.fingerprint_paths
        if stated_crs is None and has_projection:
            warnings.warn(
                f"{file} has a projection without an EPSG code, so the scene's CRS is assumed. If "
                "it is another, put it in a .prj file of the same name.",
                GeohsiWarning,
                stacklevel=2,
            )

        crs = CRS.from_wkt(stated_crs.to_2d().to_wkt()) if stated_crs else default_crs
        crs_metres = get_unit_metres(crs)
        xy_metres = _METRES_BY_EPSG_UNIT.get(geo_keys.get(_XY_UNIT_KEY, 0), crs_metres)
        xy_scale = xy_metres / crs_metres
        # The two kinds of feet are confused so often that the CRS is trusted over the key.
        if abs(xy_scale - 1) <= 1e-3:
            xy_scale = 1
        west, south = header.mins[:2] * xy_scale
        east, north = header.maxs[:2] * xy_scale
        extent = Grid((1, 1), Affine(east - west, 0, west, 0, south - north, north), crs)
        z_metres = _find_vertical_unit(stated_crs, geo_keys) or xy_metres
        return cls(file, extent, xy_scale, z_metres, compute_fingerprint(*paths))

    def read_batches(self, batch_size: int) -> Iterator[Points]:
        """Yield the points that are neither noise nor withheld, at most `batch_size` at a time."""
        with _open_las(self.file) as reader:
            missing_count = reader.header.point_count
            for batch in reader.chunk_iterator(batch_size):
                missing_count -= len(batch)
                classes = np.asarray(batch.classification)
                is_kept = ~np.isin(classes, _NOISE_CLASSES) & (np.asarray(batch.withheld) == 0)
                x, y, z = (np.asarray(batch[axis])[is_kept] for axis in "xyz")
                yield Points(x, y, z * self.z_metres, np.isin(classes[is_kept], _GROUND_CLASSES))
        if missing_count:
            raise GeohsiError(f"{self.file} is truncated: {missing_count:,} points are missing.")

    def has_ground(self) -> bool:
        """Return whether any point is classified as ground or water."""
        batches = self.read_batches(_GROUND_SEARCH_BATCH_SIZE)
        return any(points.is_ground.any() for points in batches)


def get_unit_metres(crs: CRS | None) -> float:
    """Return the length in metres of the unit of a projected `crs`, or 1 for any other."""
    return crs.linear_units_factor[1] if crs and crs.is_projected else 1


@contextmanager
def _open_las(file: File) -> Iterator[Any]:
    try:
        import laspy
    except ImportError as error:
        raise GeohsiError(f"Reading {file.name} needs laspy: pip install 'laspy[lazrs]'") from error

    with (
        file.open() as stream,
        wrap_read_errors(file, laspy.LaspyException, RuntimeError, EOFError),
        laspy.open(stream, closefd=False) as reader,
    ):
        yield reader


def _find_crs_sidecar(file: File) -> File | None:
    stem = file.name.rpartition(".")[0]
    sidecars = (file.resolve_sibling(stem + suffix) for suffix in _CRS_SIDECAR_SUFFIXES)
    return next((sidecar for sidecar in sidecars if sidecar.exists()), None)


def _find_vertical_unit(crs: pyproj.CRS | None, geo_keys: dict[int, int]) -> float | None:
    """Return the length of the unit of z in metres, if the file declares one."""
    if metres := _METRES_BY_EPSG_UNIT.get(geo_keys.get(_Z_UNIT_KEY, 0)):
        return metres
    axes = list(crs.axis_info) if crs else []
    code = geo_keys.get(_Z_CRS_KEY)
    if code and str(code) in pyproj.get_codes("EPSG", "VERTICAL_CRS"):
        axes += pyproj.CRS(code).axis_info
    return next((axis.unit_conversion_factor for axis in axes if axis.direction == "up"), None)
