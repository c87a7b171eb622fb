"""Reading vector files and GeoDataFrames, and projecting their features onto a grid."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ...core.errors import Argument, GeohsiError, format_list, wrap_read_errors
from ...grid import Grid
from ...grid.scanline import rasterize_geometries
from ..files import File

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

# Files with these suffixes are never tried as rasters. Other vector formats are tried last.
_VECTOR_SUFFIXES = (
    ".shp",
    ".gpkg",
    ".geojson",
    ".json",
    ".kml",
    ".kmz",
    ".gpx",
    ".fgb",
    ".gdb",
    ".zip",
)
_PARQUET_SUFFIXES = (".parquet", ".geoparquet")
_KML_STYLE_COLUMNS = ["altitudeMode", "tessellate", "extrude", "visibility", "drawOrder", "icon"]
_GPX_VERTEX_LAYERS = {"route_points", "track_points"}  # they repeat the lines of other layers
_COPY_BUFFER_BYTES = 2**24


def is_vector(source: Any) -> bool:
    """Return whether `source` is a data frame, or a path with the suffix of a vector format."""
    if isinstance(source, str | os.PathLike):
        return File.from_path(source).suffix in (*_VECTOR_SUFFIXES, *_PARQUET_SUFFIXES, ".feather")
    return isinstance(source, pd.DataFrame | pd.Series)


def holds_features(source: Any) -> bool:
    """Return whether `source` is a local file in which GDAL finds a layer with geometries."""
    import geopandas

    try:
        layers = geopandas.list_layers(Path(source).expanduser().resolve(strict=True))
    except (OSError, RuntimeError, TypeError, ValueError):
        return False
    return not layers.dropna().empty


def read_vector(
    source: Any, layer: str | None = None, *, key_as_index: bool = False
) -> tuple["GeoDataFrame", str]:
    """Read a vector file, or validate a GeoDataFrame or GeoSeries.

    Parameters
    ----------
    source
        A path, a URL or a geopandas object.
    layer
        The layer to read. By default the only one with features, or all folders of a KML.
    key_as_index
        Use the file's primary key, if it has one, as the index.

    Returns
    -------
    features : geopandas.GeoDataFrame
        In the source's CRS.
    name : str
        What messages call the source.
    """
    import geopandas
    from shapely.errors import ShapelyError

    features, name = source, f"The {type(source).__name__}"
    if isinstance(source, geopandas.GeoSeries):
        features = geopandas.GeoDataFrame(geometry=source)
    elif isinstance(source, str | os.PathLike):
        file = File.from_path(source)
        name = str(file)
        with (
            wrap_read_errors(name, RuntimeError, TypeError, ImportError, ShapelyError),
            _get_local_path(file) as path,
        ):
            features = _read_file(path, name, layer, key_as_index)
    if not isinstance(features, geopandas.GeoDataFrame) or not features.active_geometry_name:
        raise GeohsiError(f"{name} holds no geometry.")
    return features, name


def read_features(source: Any, grid: Grid) -> "GeoDataFrame":
    """Return the features of a vector file or GeoDataFrame in the grid's CRS; it must have some."""
    features, name = read_vector(source)
    if features.empty:
        raise GeohsiError(f"{name} holds no geometry.")
    return reproject_features(features, grid, name)


def reproject_features(features: "GeoDataFrame", grid: Grid, name: str) -> "GeoDataFrame":
    """Reproject `features` to the grid's CRS. If either lacks a CRS, they stay unchanged."""
    if grid.transform is None:
        raise GeohsiError(f"{name} cannot be placed on pixels that have no georeferencing.")
    if not (features.crs and grid.crs):
        return features
    with wrap_read_errors(name, RuntimeError):
        return features.to_crs(grid.crs.to_wkt())


def to_pixel_coordinates(geometries: Any, grid: Grid) -> Any:
    """Transform shapely geometries from the grid's CRS to its columns and rows."""
    import shapely

    assert grid.transform is not None
    inverse = ~grid.transform
    return shapely.transform(geometries, lambda points: np.column_stack(inverse @ tuple(points.T)))


def find_covered_pixels(geometry: Any, grid: Grid) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the pixels of one geometry in the grid's CRS.

    Returns
    -------
    rows, columns : ndarray of shape (pixel_count,)
        The pixels whose centres it contains, or else the one pixel that it lies in.
    fraction : float
        The fraction of its area that is on the grid.
    """
    import shapely

    no_pixels = np.zeros(0, dtype=np.int64)
    if geometry is None or geometry.is_empty or not np.isfinite(geometry.bounds).all():
        return no_pixels, no_pixels, 0.0
    height, width = grid.shape
    geometry = shapely.make_valid(to_pixel_coordinates(geometry, grid))
    clipped = geometry.intersection(shapely.box(0, 0, width, height))
    if clipped.is_empty or (geometry.area and not clipped.area):
        return no_pixels, no_pixels, 0.0
    runs = rasterize_geometries(np.array([clipped]), grid.shape)
    rows, columns = np.divmod(runs.list_pixels(), width)
    return rows, columns, clipped.area / geometry.area if geometry.area else 1.0


@contextmanager
def _get_local_path(file: File) -> Iterator[Path]:
    """Yield the file's path. A URL is downloaded first, so that GDAL never logs its token."""
    if not file.is_remote:
        yield Path(file.path)
        return
    with TemporaryDirectory() as directory:
        path = Path(directory, f"features{file.suffix}")
        with file.open() as stream, path.open("wb") as copy:
            shutil.copyfileobj(stream, copy, _COPY_BUFFER_BYTES)
        yield path


def _read_file(path: Path, name: str, layer: str | None, key_as_index: bool) -> pd.DataFrame:
    """Read a local vector file, with the arguments of `read_vector`."""
    import geopandas

    suffix = path.suffix.lower()
    if suffix in _PARQUET_SUFFIXES:
        return geopandas.read_parquet(path)
    if suffix == ".feather":
        return geopandas.read_feather(path)
    File(path).list_members()  # refuses an archive with unsafe paths or sizes

    is_kml = suffix in (".kml", ".kmz")
    layers = _select_layers(path, name, layer, allow_several=is_kml)
    if len(layers) > 1:
        frames = [
            geopandas.read_file(path, layer=folder).assign(folder=folder) for folder in layers
        ]
        features = pd.concat(frames, ignore_index=True)
    elif key_as_index and not is_kml:
        features = _read_with_key(path, layers[0])
    else:
        features = geopandas.read_file(path, layer=layers[0])

    if suffix in (".geojson", ".json"):
        _check_geojson_complete(path, len(features))
    if (is_kml or suffix == ".gpx") and len(features):  # both have dozens of standard columns
        features = features.drop(columns=_KML_STYLE_COLUMNS, errors="ignore")
        features = features.dropna(axis=1, how="all")
    return features


def _select_layers(
    path: Path, name: str, layer: str | None, allow_several: bool
) -> list[str | None]:
    """Return `layer` if it exists, or else the layers with features; None means GDAL's default."""
    import geopandas

    layers = list(geopandas.list_layers(path).dropna()["name"])
    if layer is not None and layer in layers:
        return [layer]
    if layer is None and len(layers) > 1:
        if path.suffix.lower() == ".gpx":
            layers = [candidate for candidate in layers if candidate not in _GPX_VERTEX_LAYERS]
        layers = [
            candidate
            for candidate in layers
            if len(geopandas.read_file(path, layer=candidate, rows=1))
        ]
    if layer is not None or (len(layers) > 1 and not allow_several):
        raise GeohsiError(
            f"{name} has the layers {format_list(layers, 30)}. Name one with ",
            Argument("layer"),
            ", or save it in a file of its own.",
        )
    return layers or [None]


def _check_geojson_complete(path: Path, read_count: int) -> None:
    """Refuse a FeatureCollection with invalid members, which GDAL skips without a warning."""
    contents = path.read_bytes()
    if contents.count(b'"geometry"') <= read_count:  # spares valid files a second parse
        return
    members = json.loads(contents).get("features", ())
    if len(members) > read_count:
        raise ValueError(
            f'{len(members) - read_count} of its {len(members)} features lack "type": "Feature".'
        )


def _read_with_key(path: Path, layer: str | None) -> pd.DataFrame:
    """Read a layer indexed by its primary key or ids, which GDAL omits from the columns."""
    import geopandas
    import pyogrio

    features = geopandas.read_file(path, layer=layer, fid_as_index=True)
    key_column = pyogrio.read_info(path, layer=layer)["fid_column"]
    has_generated_ids = not key_column and features.index.equals(pd.RangeIndex(len(features)))
    index_name = key_column or "id"
    if has_generated_ids or index_name.casefold() in features.columns.str.casefold():
        return features.reset_index(drop=True)
    return features.rename_axis(index_name)
