"""The mean series of fields, or of classes."""

import warnings
from collections.abc import Iterable
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import Argument, GeohsiError, GeohsiWarning
from ..core.legend import Legend
from ..grid import Grid
from ..grid.chunks import rechunk_spatially
from ..grid.tiling import gather_pixels
from ..io.features import FeatureReader
from ..io.formats.vector import find_covered_pixels, reproject_features
from ..labels.opening import UnlabelledCodes, build_raster_labels
from ..labels.sources import concatenate_features, read_sources
from .series import Series

# The indexes of some fields, their sums (field, time, band) and clear pixel counts (field, time).
FieldSums = tuple[np.ndarray, np.ndarray, np.ndarray]


def extract(
    cube: xr.DataArray,
    polygons: Any,
    *,
    variable: str | None = None,
    unlabelled: UnlabelledCodes = 0,
    layer: str | None = None,
    crs: Any = None,
    coordinates: tuple[str, str] | str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> xr.DataArray:
    """Compute each field's mean series over its clear pixels. Only tiles under fields are read.

    Parameters
    ----------
    polygons
        Any source that `open_labels` reads. Fields may overlap. A point, or a field too small to
        hold a pixel's centre, gets the pixel that it lies in. In a raster, each class is a field.
    variable, unlabelled, layer, crs, coordinates, decimal, encoding
        As for `open_labels`.

    Returns
    -------
    xarray.DataArray
        A table ``(sample, time, band)``, NaN where none of a field was clear. The coordinate
        ``observed (sample, time)`` is the field's clear fraction, ``pixels`` counts its
        pixels in the cube, and the polygons' columns are coordinates too. For a raster,
        ``sample`` and ``class_code`` hold the codes, and ``class_name`` their names if it has any.
    """
    series, grid = Series.from_xarray(cube), Grid.from_xarray(cube)
    reader = FeatureReader(layer, crs, coordinates, decimal, encoding)
    tables, rasters = read_sources(polygons, grid, reader, variable)
    if rasters:
        return _extract_classes(series, build_raster_labels(rasters, cube, None, unlabelled))
    return _extract_features(series, grid, *concatenate_features(tables, grid))


def _extract_features(series: Series, grid: Grid, features: Any, name: str) -> xr.DataArray:
    """Return the mean series of each feature of a GeoDataFrame."""
    if features.empty:
        raise GeohsiError(f"{name} holds no geometry.")
    geometries = reproject_features(features, grid, name).geometry
    covered_pixels = [find_covered_pixels(geometry, grid) for geometry in geometries]
    rows, columns, inside_fractions = zip(*covered_pixels, strict=True)
    pixel_counts = np.array([len(field_rows) for field_rows in rows])
    if not pixel_counts.any():
        advice = [features.crs] if features.crs else ["none is stated; pass ", Argument("crs")]
        raise GeohsiError("No polygon overlaps the cube. Check their CRS (", *advice, ").")
    if outside_count := int((pixel_counts == 0).sum()):
        message = (
            f"{outside_count} of {len(pixel_counts)} polygons lie outside the cube, so their "
            "series are NaN."
        )
        warnings.warn(message, GeohsiWarning, stacklevel=3)

    field_indexes = np.repeat(np.arange(len(pixel_counts)), pixel_counts)
    positions = np.concatenate(rows), np.concatenate(columns)
    sums, _ = gather_pixels(
        _sum_by_field, series.values, *positions, field_indexes, tiles=series.tiles
    )
    attributes = features.drop(columns=features.geometry.name)
    return _build_table(series, attributes, sums, pixel_counts, inside_fractions)


def _extract_classes(series: Series, labels: xr.DataArray) -> xr.DataArray:
    """Return the mean series of each class, tile by tile, since every pixel may be labelled."""
    legend = Legend.from_attrs(labels.attrs)
    value_tiles, label_tiles = (
        rechunk_spatially(array, *series.tiles).to_delayed().ravel()
        for array in (series.values, da.asarray(labels.data, name=False))
    )
    codes = np.array(legend.codes)
    tile_counts = dask.compute(*(dask.delayed(_count_codes)(tile, codes) for tile in label_tiles))
    pixel_counts = np.sum(tile_counts, axis=0)
    codes, pixel_counts = codes[pixel_counts > 0], pixel_counts[pixel_counts > 0]
    tasks = [
        dask.delayed(_sum_by_class)(value_tile, label_tile, codes)
        for value_tile, label_tile, counts in zip(
            value_tiles, label_tiles, tile_counts, strict=True
        )
        if counts.any()
    ]
    attributes = pd.DataFrame({"class_code": codes}, index=codes)
    if legend.names:
        attributes["class_name"] = legend.select_codes(codes).names
    return _build_table(series, attributes, dask.compute(*tasks), pixel_counts)


def _count_codes(labels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    indexes = pd.Index(codes).get_indexer(labels.ravel())
    return np.bincount(indexes[indexes >= 0], minlength=len(codes))


def _sum_by_class(tile: np.ndarray, labels: np.ndarray, codes: np.ndarray) -> FieldSums:
    class_indexes = pd.Index(codes).get_indexer(labels.ravel())
    order = np.argsort(class_indexes, kind="stable")
    unlabelled_count = np.count_nonzero(class_indexes < 0)
    order = order[unlabelled_count:]
    rows, columns = np.divmod(order, labels.shape[1])
    return _sum_by_field(tile, rows, columns, class_indexes[order])


def _sum_by_field(
    tile: np.ndarray, rows: np.ndarray, columns: np.ndarray, field_indexes: np.ndarray
) -> FieldSums:
    """Sum the clear values of a tile's pixels, which are sorted by `field_indexes`."""
    values = tile[:, :, rows, columns]
    is_clear = np.isfinite(values).all(axis=1)
    unique_indexes, starts = np.unique(field_indexes, return_index=True)
    clear_values = np.where(is_clear[:, None], values, 0)
    sums = np.add.reduceat(clear_values, starts, axis=2, dtype=np.float64)
    clear_counts = np.add.reduceat(is_clear, starts, axis=1, dtype=int)
    return unique_indexes, np.moveaxis(sums, 2, 0), clear_counts.T


def _build_table(
    series: Series,
    attributes: pd.DataFrame,
    tile_sums: Iterable[FieldSums],
    pixel_counts: np.ndarray,
    inside_fractions: Any = 1,
) -> xr.DataArray:
    """Return the fields' means, given how many of their pixels, and what fraction, the cube has."""
    sums = np.zeros((len(pixel_counts), len(series.days), len(series.bands)))
    clear_counts = np.zeros(sums.shape[:2])
    for indexes, partial_sums, partial_counts in tile_sums:
        sums[indexes] += partial_sums
        clear_counts[indexes] += partial_counts
    means = sums / np.where(clear_counts > 0, clear_counts, np.nan)[..., None]

    fraction_per_pixel = np.array(inside_fractions) / pixel_counts.clip(1)
    reserved_coords = {
        "sample": attributes.index.to_numpy(),
        "time": series.source.time.to_numpy(),
        "band": list(series.bands),
        "pixels": ("sample", pixel_counts),
        "observed": (("sample", "time"), clear_counts * fraction_per_pixel[:, None]),
    }
    coords: dict[str, Any] = {
        f"field_{name}" if name in reserved_coords else str(name): ("sample", column.to_numpy())
        for name, column in attributes.items()
    }
    dims = ("sample", "time", "band")
    return xr.DataArray(
        means.astype(np.float32), coords | reserved_coords, dims, series.source.name
    )
