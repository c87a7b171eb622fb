"""Points that geohsi selects for labelling, and the record of how they were selected.

Labels keep that record in two coordinates with their own dimensions, so that it survives cropping,
masking and splitting: ``suggested`` and ``stratum``.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from affine import Affine

from ..core.errors import GeohsiError, GeohsiWarning, format_list
from ..core.legend import validate_class_codes
from ..grid import Grid, get_spatial_coords
from ..grid.scanline import encode_classes, rasterize_geometries
from ..io.features import FeatureTable
from ..io.formats.vector import reproject_features, to_pixel_coordinates

if TYPE_CHECKING:
    from geopandas import GeoDataFrame, GeoSeries

XarrayObject = xr.DataArray | xr.Dataset

NO_STRATUM = -1

_LOCATION_COORDINATES = (("x", "y"), ("lon", "lat"), ("longitude", "latitude"))
_SHAPEFILE_NAME_LENGTH = 10  # a Shapefile truncates the names of its columns
_FRACTION_TOLERANCE = 1e-4  # a spreadsheet may round the area fractions


def build_points(rows: np.ndarray, columns: np.ndarray, like: XarrayObject) -> "GeoDataFrame":
    """Return points at pixel centres, which `open_labels` can locate on `like` again.

    Parameters
    ----------
    rows, columns : ndarray of shape (point_count,)
        Indexes into `like`. A table counts as a scene with one column.
    like
        A scene, cube, map or table.

    Returns
    -------
    geopandas.GeoDataFrame
        ``row``, ``column`` and an empty ``label``; for a table with an index, also ``sample``.
        Without georeferencing the geometries are in pixel coordinates.
    """
    import geopandas

    attributes = pd.DataFrame({"row": rows, "column": columns}, dtype=np.int64)
    if "sample" in like.indexes:
        attributes["sample"] = like.indexes["sample"][rows]
    attributes["label"] = pd.Series([None] * len(rows), dtype=object)

    grid = get_pixel_grid(like)
    assert grid.transform is not None
    centres: Any = np.add(columns, 0.5), np.add(rows, 0.5)
    xs, ys = grid.transform @ centres
    crs = grid.crs
    if names := get_location_names(like):
        xs, ys = (like[name].to_numpy()[rows] for name in names)
        crs = like.rio.crs if names == ("x", "y") else "EPSG:4326"
    return geopandas.GeoDataFrame(attributes, geometry=geopandas.points_from_xy(xs, ys), crs=crs)


def get_location_names(table: XarrayObject) -> tuple[str, str] | None:
    """Return the names of the coordinates that locate the samples of a table, if it has any."""
    for names in _LOCATION_COORDINATES:
        if all(name in table.coords and table[name].dims == ("sample",) for name in names):
            return names
    return None


def get_stratum_area_fractions(labels: object) -> dict[int, float]:
    """Return the fraction of the map's area in each stratum of a validation sample.

    Parameters
    ----------
    labels
        From `open_labels`. The stratum of each label is in `LabelledPixels.design_strata`.

    Returns
    -------
    dict
        Fractions by the map's class code, including strata in which no point has been labelled.
        It is empty unless the points had the columns ``stratum`` and ``stratum_area_fraction``.
    """
    coordinate = getattr(labels, "coords", {}).get("stratum")
    attrs = {} if coordinate is None else coordinate.attrs
    return dict(zip(attrs.get("codes", ()), attrs.get("area_fractions", ()), strict=True))


def has_pixel_indexes(table: FeatureTable) -> bool:
    """Return whether the features have the columns that `build_points` gives them."""
    return {"row", "column"} <= set(table.attributes.columns)


def parse_flags(cells: Any) -> np.ndarray:
    """Return booleans from cells in which a file format has stored them as numbers or text."""
    texts = pd.Series(cells, dtype=object).astype(str).str.strip().str.lower()
    return texts.isin(["true", "t", "1", "1.0"]).to_numpy()


def locate_tables(
    tables: Sequence[FeatureTable], like: XarrayObject
) -> tuple[list[FeatureTable], Grid]:
    """Return `tables` and the grid to burn them on, which has pixel coordinates if `like` does."""
    if "sample" in like.dims:
        grid = get_pixel_grid(like)
        return [_replace_geometries(one, _locate_samples(one, like)) for one in tables], grid
    grid = Grid.from_xarray(like)
    if grid.transform is not None or not all(map(_is_in_pixel_coordinates, tables)):
        return list(tables), grid
    # `write_points` negates y, because QGIS draws an image without georeferencing below the x axis.
    geometries = [table.features.geometry.transform(_make_y_positive) for table in tables]
    return list(map(_replace_geometries, tables, geometries)), get_pixel_grid(like)


def get_label_coords(like: XarrayObject) -> dict[str, Any]:
    """Return the coordinates that new labels inherit, even if `like` is other labels."""
    coords = get_spatial_coords(like)
    return {name: value for name, value in coords.items() if name not in ("suggested", "stratum")}


def burn_selection(
    tables: Sequence[FeatureTable], grid: Grid, has_label: np.ndarray
) -> dict[str, xr.Variable]:
    """Return the coordinates ``suggested`` and ``stratum`` (y, x), if the features have them.

    `has_label` tells, for the features of all `tables`, which ones have been labelled.
    """
    coords: dict[str, xr.Variable] = {}
    is_suggested = parse_flags(_concatenate_column(tables, "suggested")) & has_label
    if is_suggested.any():
        indexes = np.where(is_suggested, 0, -1)
        flags = _burn_values(tables, grid, indexes, np.array([True]), False)
        coords["suggested"] = xr.Variable(("y", "x"), flags)

    strata, fractions = _read_design(tables)
    if len(fractions):
        codes = validate_class_codes(fractions.index.to_numpy(), "The column 'stratum'")
        codes = codes.astype(np.min_scalar_type(-codes.max() - 1))
        indexes = np.where(has_label, fractions.index.get_indexer(strata), -1)
        attrs = {"codes": codes.tolist(), "area_fractions": fractions.tolist()}
        # The sizes include points beyond the grid, on which the weights of the others depend.
        attrs["sample_sizes"] = np.bincount(indexes[indexes >= 0], minlength=len(codes)).tolist()
        values = _burn_values(tables, grid, indexes, codes, NO_STRATUM)
        coords["stratum"] = xr.Variable(("y", "x"), values, attrs)
    return coords


def get_pixel_grid(like: XarrayObject) -> Grid:
    """Return the grid of `like`, with a transform to pixel coordinates if it has no other."""
    if "sample" in like.dims:
        return Grid((like.sizes["sample"], 1), Affine.identity())
    grid = Grid.from_xarray(like)
    if grid.transform is not None:
        return grid
    return Grid(grid.shape, grid.parent[1] if grid.parent else Affine.identity())


def _is_in_pixel_coordinates(table: FeatureTable) -> bool:
    """Return whether the features are geohsi's own points on a source without georeferencing."""
    crs = table.features.crs
    return has_pixel_indexes(table) and (crs is None or crs.is_engineering)


def _make_y_positive(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points[:, 0], np.abs(points[:, 1])])


def _replace_geometries(table: FeatureTable, geometries: "GeoSeries") -> FeatureTable:
    features = table.features.set_crs(None, allow_override=True)
    features[features.geometry.name] = np.asarray(geometries)
    return replace(table, features=features)


def _locate_samples(points: FeatureTable, table: XarrayObject) -> "GeoSeries":
    """Return the pixel coordinates of `points` on a table, by ``sample`` or else by ``row``."""
    import geopandas

    attributes, index = points.attributes, table.indexes.get("sample")
    if "sample" in attributes and index is not None and index.is_unique:
        rows = index.astype(str).get_indexer(attributes["sample"].astype(str))
    elif "row" in attributes:
        rows = pd.to_numeric(attributes["row"], errors="coerce").to_numpy(float)
    else:
        raise GeohsiError(
            f"{points.name} must have the column 'row' or 'sample' to label a table, but has "
            f"{format_list(attributes.columns, 30) or 'none'}."
        )
    return geopandas.points_from_xy(np.full(len(rows), 0.5), rows + 0.5)


def _concatenate_column(tables: Sequence[FeatureTable], name: str) -> np.ndarray:
    """Return a column of all `tables` as objects, with None where a table lacks it."""
    parts = []
    for table in tables:
        columns = {str(key).lower(): cells for key, cells in table.attributes.items()}
        cells = columns.get(name, columns.get(name[:_SHAPEFILE_NAME_LENGTH]))
        parts.append([None] * len(table.attributes) if cells is None else cells.tolist())
    return np.array([cell for part in parts for cell in part], object)


def _read_design(tables: Sequence[FeatureTable]) -> tuple[pd.Series, pd.Series]:
    """Return the stratum of each feature or NaN, and the area fraction of each stratum."""

    def read_numbers(name: str) -> pd.Series:
        texts = pd.Series(_concatenate_column(tables, name)).astype(str)
        return pd.to_numeric(texts.str.replace(",", "."), errors="coerce").astype(float)

    fractions = read_numbers("stratum_area_fraction")
    strata = read_numbers("stratum").where(fractions.notna())
    groups = fractions.groupby(strata)
    if (groups.max() - groups.min() > _FRACTION_TOLERANCE).any():
        message = (
            "The points differ in the stratum_area_fraction of one stratum, so they were drawn "
            "from different maps and are not treated as a stratified sample."
        )
        warnings.warn(message, GeohsiWarning, stacklevel=4)
        return strata, fractions[:0]
    return strata, groups.first()


def _burn_values(
    tables: Sequence[FeatureTable], grid: Grid, indexes: np.ndarray, values: np.ndarray, fill: int
) -> Any:
    """Return ``values[indexes]`` at the pixels of the features whose index is not negative."""
    import shapely

    projected = [reproject_features(table.features, grid, table.name) for table in tables]
    geometries = np.concatenate([features.geometry.to_numpy() for features in projected])
    is_finite = np.isfinite(shapely.bounds(geometries)).all(axis=1)
    is_used = is_finite & (indexes >= 0)
    runs = rasterize_geometries(to_pixel_coordinates(geometries[is_used], grid), grid.shape)
    owners = runs.map_owners(indexes[is_used]).rasterize_owners(grid.shape)
    return encode_classes(owners, values, fill)[0].to_array()
