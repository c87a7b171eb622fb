"""Zonal statistics: the class areas or the mean values of a raster within each polygon.

Each pixel is weighted by its ground area and by the fraction of it that the polygon covers. Every
tile contributes partial sums for the polygons over it, and the partial sums are then combined.
"""

import math
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import dask
import numpy as np
import pandas as pd
import xarray as xr
from dask.array.core import slices_from_chunks

from ..core.errors import Argument, GeohsiError, GeohsiWarning, format_list
from ..core.legend import Legend
from ..grid import Grid
from ..grid.areas import PixelAreas
from ..grid.chunks import rechunk_spatially
from ..grid.dates import decode_dates
from ..grid.tiling import compute_tile_tasks
from ..io.features import FeatureReader
from ..io.formats.detection import Source
from ..io.formats.vector import reproject_features, to_pixel_coordinates
from ..io.writers.tables import make_unique_names
from .classes import build_class_columns, get_canonical_codes, get_class_name, sum_by_class
from .coverage import PixelSample, iterate_pixel_samples, repair_geometries
from .opening import NO_CODE, TILE_SIZE, Holds, holds_dates, open_results, validate_codes
from .zones import open_zones

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_MAX_TILE_VALUES = 2**23  # over all bands and dates
# Vertices are snapped to this many steps per pixel. An outline that follows pixel boundaries then
# stays on them after reprojection, and covers no sliver of the next pixel.
_SNAP_STEPS = 2**20
_MAX_PIXEL_COORDINATE = 2**31

Columns = list[tuple[str, Any]]


@dataclass(frozen=True)
class _PartialSums:
    """Named statistics of one tile, each of shape (..., n_geometries).

    The rows of ``statistics["class_areas"]`` belong to `codes`.
    """

    geometry_indexes: np.ndarray
    statistics: dict[str, np.ndarray]
    codes: np.ndarray | None = None


# Takes the pixel values (layer, pixel), the pixel sample and its weights. Returns which pixels hold
# data, the statistics, and any class codes.
_Reduction = tuple[np.ndarray, dict[str, np.ndarray], np.ndarray | None]
_Reducer = Callable[[np.ndarray, PixelSample, np.ndarray], _Reduction]


def zonal_stats(
    raster: Source,
    polygons: "Source | GeoDataFrame",
    *,
    holds: Holds | None = None,
    variable: str | None = None,
    layer: str | None = None,
    crs: Any = None,
    coordinates: tuple[str, str] | str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> "GeoDataFrame":
    """Compute the majority class and class areas, or the mean values, of each polygon.

    Each pixel is weighted by the fraction of it that the polygon covers. Polygons may overlap. Only
    the tiles under them are computed, once.

    Parameters
    ----------
    raster
        A class map, probabilities, values, dates, a series, or the result of `extract_phenology` or
        `detect_changes`, in memory or as a path. Without a declared nodata, 0 is a class. Codes
        that share a name are one class.
    polygons
        A GeoDataFrame, a vector file or a CSV, in any CRS. Points and lines get the pixels that
        they touch, and have no area. Or a raster of integer ids, such as `segment_objects` returns,
        as an array or a path; the result is then indexed by ``object_id``.
    holds
        ``"classes"`` or ``"values"``, for a raster from other software. By default, a single band
        of integers holds classes, and any other raster holds values.
    variable
        The array to read from a store or Dataset.
    layer, crs, coordinates, decimal, encoding
        How to read `polygons`, as for `open_labels`.

    Returns
    -------
    geopandas.GeoDataFrame
        The polygons with their own columns, indexed by the file's key if it has one, and:

        - ``pixels`` and ``area_ha`` that hold data, and ``coverage``, their fraction of the
          polygon. Without a CRS, ``area_pixels`` replaces ``area_ha``.
        - For a map: the majority class as ``class_code`` and ``class_name``, its ``class_share``,
          and ``area_ha_<name>`` for each class.
        - For probabilities: the same, for the class with the highest mean ``probability``.
        - For values: ``mean``, ``std``, ``min`` and ``max``, or ``mean_<band>`` for several bands.
        - For a series: ``mean_<band>_<date>``, or ``mean_<date>`` for a single band, and
          ``coverage_<date>``.
        - For dates: ``min``, ``max``, ``mean`` to the nearest day, and ``std`` in days. Several
          layers give ``mean_<layer>`` and ``coverage_<layer>``; a layer may be ``<year>_<season>``.
        - For a Dataset with dates: the columns of each variable except ``quality``, prefixed with
          its name, as in ``date_mean``.
    """
    arrays = open_results(raster, variable, holds)
    array = next(iter(arrays.values()))
    reader = FeatureReader(layer, crs, coordinates, decimal, encoding)
    zones = open_zones(polygons, reader, Grid.from_xarray(array))
    features, name, grid = zones.features, zones.name, zones.grid
    pixel_areas = PixelAreas.from_grid(grid)
    geometries = _convert_to_pixel_coordinates(features, name, grid)
    all_totals = _reduce_tiles(list(arrays.values()), geometries, pixel_areas)
    if not all_totals[0].parts:
        raise _build_no_overlap_error(features, name, grid)
    if not any(totals.combine("valid_pixels").any() for totals in all_totals):
        warnings.warn(f"{name} covers only pixels without data.", GeohsiWarning, stacklevel=2)

    pixel_counts = all_totals[0].combine("covered_pixels") + _compute_outside_area(geometries, grid)
    columns = []
    for (prefix, array), totals in zip(arrays.items(), all_totals, strict=True):
        new_columns = _build_columns(
            totals, array, pixel_counts, _is_polygon(geometries), pixel_areas
        )
        columns += [(f"{prefix}_{key}" if prefix else key, values) for key, values in new_columns]
    return _append_columns(features, name, columns)


def _convert_to_pixel_coordinates(features: "GeoDataFrame", name: str, grid: Grid) -> np.ndarray:
    """Return valid geometries in columns and rows, or None where there is no finite position."""
    import shapely

    if features.empty:
        raise GeohsiError(f"{name} holds no geometry.")
    geometries = reproject_features(features, grid, name).geometry.to_numpy().copy()
    geometries[~np.isfinite(shapely.bounds(geometries)).all(axis=1)] = None
    if grid.crs and grid.crs.is_geographic:  # the grid's longitudes may run from 0 to 360
        centres = shapely.bounds(geometries)[:, ::2].mean(axis=1)
        offsets = 360 * np.round((np.mean(grid.bounds[::2]) - centres) / 360)
        for offset in (-360, 360):
            shift = partial(np.add, (offset, 0))
            geometries[offsets == offset] = shapely.transform(geometries[offsets == offset], shift)
    geometries = shapely.transform(
        to_pixel_coordinates(geometries, grid), lambda xy: (xy * _SNAP_STEPS).round() / _SNAP_STEPS
    )
    geometries[~(np.abs(shapely.bounds(geometries)) < _MAX_PIXEL_COORDINATE).all(axis=1)] = None
    return repair_geometries(geometries)


def _is_polygon(geometries: np.ndarray) -> np.ndarray:
    import shapely

    return shapely.get_dimensions(geometries) == 2


def _compute_outside_area(geometries: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the area of each geometry, in pixels, that lies outside the grid."""
    import shapely

    height, width = grid.shape
    bounds, areas = shapely.bounds(geometries), np.zeros(len(geometries))
    is_outside = ((bounds < 0) | (bounds > (width, height, width, height))).any(axis=1)
    outside_parts = shapely.difference(geometries[is_outside], shapely.box(0, 0, width, height))
    areas[is_outside] = shapely.area(outside_parts)
    return areas


def _reduce_tiles(
    arrays: list[xr.DataArray], geometries: np.ndarray, pixel_areas: PixelAreas
) -> list["_Totals"]:
    """Compute each array's partial sums in every tile that lies under a geometry, in one pass."""
    import shapely

    reducers = [_choose_reducer(array) for array in arrays]
    layer_count = sum(math.prod(array.shape[:-2]) for array in arrays)
    tile_size = min(TILE_SIZE, 2 ** int(math.log2(_MAX_TILE_VALUES / layer_count) / 2))
    tiled = [rechunk_spatially(array.data, tile_size, tile_size) for array in arrays]
    # Optimising each array's graph alone would repeat the tasks that the arrays share.
    blocks = [array.to_delayed(optimize_graph=len(arrays) == 1).flat for array in tiled]

    tree, task_name, tasks = shapely.STRtree(geometries), f"zonal-{uuid.uuid4().hex}", []
    windows = slices_from_chunks(tiled[0].chunks)
    for (*_, rows, columns), *tiles in zip(windows, *blocks, strict=True):
        # The margin catches a point that a rounding error has put just outside its pixel.
        box = shapely.box(columns.start - 1, rows.start - 1, columns.stop, rows.stop)
        indexes = np.sort(tree.query(box))
        if len(indexes):
            # Bound with partial, so that Dask does not traverse or hash the geometries.
            reduce_tile = partial(
                _reduce_tile, reducers, pixel_areas, geometries[indexes], indexes, rows, columns
            )
            key = task_name, rows.start, columns.start
            tasks.append(dask.delayed(reduce_tile)(*tiles, dask_key_name=key))
    # Each tile's parts take the arrays in turn.
    parts = list(chain.from_iterable(compute_tile_tasks(tasks))) if tasks else []
    return [_Totals(parts[i :: len(arrays)], len(geometries)) for i in range(len(arrays))]


def _choose_reducer(array: xr.DataArray) -> _Reducer:
    if "label" in array.dims:
        codes = get_canonical_codes(array.label.to_numpy(), Legend.from_coords(array))
        return partial(_reduce_probabilities, codes)
    if array.ndim == 2:
        return partial(_reduce_classes, array.attrs.get("nodata", NO_CODE))
    return _reduce_values


def _reduce_tile(
    reducers: list[_Reducer],
    pixel_areas: PixelAreas,
    geometries: np.ndarray,
    geometry_indexes: np.ndarray,
    rows: slice,
    columns: slice,
    *tiles: np.ndarray,
) -> list[_PartialSums]:
    """Return the partial sums of each of `tiles` (..., y, x), for each batch of geometries."""
    stacks = [tile.reshape(-1, tile.shape[-2] * tile.shape[-1]) for tile in tiles]
    areas = None if pixel_areas.is_uniform else pixel_areas.compute_window(rows, columns)
    parts = []
    for sample in iterate_pixel_samples(geometries, rows, columns, sum(map(len, stacks))):
        if areas is None:
            weights = sample.fractions * pixel_areas.lattice.item()
        else:
            weights = sample.fractions * areas.take(sample.pixel_indexes)
        for reducer, layers in zip(reducers, stacks, strict=True):
            values = layers.take(sample.pixel_indexes, axis=1)
            is_valid, statistics, codes = reducer(values, sample, weights)
            statistics["covered_pixels"] = sample.reduce(sample.fractions)
            statistics["valid_pixels"] = sample.reduce(_zero_invalid(sample.fractions, is_valid))
            statistics["valid_area"] = sample.reduce(_zero_invalid(weights, is_valid))
            parts.append(_PartialSums(geometry_indexes[sample.geometry_indexes], statistics, codes))
    return parts


def _zero_invalid(values: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    return values if is_valid.all() else np.where(is_valid, values, 0)


def _reduce_classes(
    nodata: int, values: np.ndarray, sample: PixelSample, weights: np.ndarray
) -> _Reduction:
    if values.dtype == np.uint8:  # small enough to be their own indexes, which avoids hashing
        class_indexes, codes = values[0], np.arange(int(values.max()) + 1)
    else:
        class_indexes, codes = pd.factorize(values[0])
    class_areas = _sum_class_areas(class_indexes, len(codes), sample, weights)
    is_class = (codes != nodata) & class_areas.any(axis=1)
    return values[0] != nodata, {"class_areas": class_areas[is_class]}, codes[is_class]


def _reduce_probabilities(
    canonical_codes: np.ndarray, values: np.ndarray, sample: PixelSample, weights: np.ndarray
) -> _Reduction:
    probabilities = sum_by_class(values, canonical_codes)
    is_valid = np.isfinite(probabilities).all(axis=0)
    probabilities, weights = (_zero_invalid(array, is_valid) for array in (probabilities, weights))
    class_indexes = probabilities.argmax(axis=0)
    statistics = {
        "class_areas": _sum_class_areas(class_indexes, len(probabilities), sample, weights),
        "sums": sample.reduce(probabilities * weights),
    }
    return is_valid, statistics, np.unique(canonical_codes)


def _reduce_values(values: np.ndarray, sample: PixelSample, weights: np.ndarray) -> _Reduction:
    is_valid = np.isfinite(values)
    valid_values = _zero_invalid(values, is_valid)
    valid_weights = _zero_invalid(np.broadcast_to(weights, values.shape), is_valid)
    weighted_values = valid_values * valid_weights
    statistics = {
        "weights": sample.reduce(valid_weights),
        "sums": sample.reduce(weighted_values),
    }
    if len(values) == 1:
        finite_values = values if is_valid.all() else np.where(is_valid, values, np.nan)
        statistics["squares"] = sample.reduce(weighted_values * valid_values)
        statistics["min"] = sample.reduce(finite_values, np.fmin)
        statistics["max"] = sample.reduce(finite_values, np.fmax)
    return is_valid.any(axis=0), statistics, None


def _sum_class_areas(
    class_indexes: np.ndarray, class_count: int, sample: PixelSample, weights: np.ndarray
) -> np.ndarray:
    """Return the sum of `weights` by class and geometry, of shape (n_classes, n_geometries)."""
    geometry_count = len(sample.geometry_indexes)
    bins = (np.arange(geometry_count) * class_count).repeat(sample.pixel_counts) + class_indexes
    return np.bincount(bins, weights, geometry_count * class_count).reshape(geometry_count, -1).T


@dataclass(frozen=True)
class _Totals:
    """Combines the partial sums of all tiles, always in the same order."""

    parts: list[_PartialSums]
    geometry_count: int

    def combine(self, key: str, ufunc: np.ufunc = np.add, initial: float = 0) -> np.ndarray:
        """Return the statistic `key` of each geometry, of shape (..., n_geometries)."""
        shape = (*self.parts[0].statistics[key].shape[:-1], self.geometry_count)
        totals = np.full(shape, initial, np.float64)
        for part in self.parts:
            indexes = part.geometry_indexes
            totals[..., indexes] = ufunc(totals[..., indexes], part.statistics[key])
        return totals

    def combine_class_areas(self, legend: Legend) -> tuple[np.ndarray, np.ndarray]:
        """Return the canonical codes, and their areas of shape (n_classes, n_geometries)."""
        code_arrays: list[Any] = [legend.codes, *(part.codes for part in self.parts)]
        codes = validate_codes(np.concatenate(code_arrays), "The map")
        areas = np.zeros((len(codes), self.geometry_count))
        for part, part_codes in zip(self.parts, code_arrays[1:], strict=True):
            cells = np.ix_(codes.searchsorted(part_codes), part.geometry_indexes)
            areas[cells] += part.statistics["class_areas"]
        canonical_codes = get_canonical_codes(codes, legend)
        return np.unique(canonical_codes), sum_by_class(areas, canonical_codes)


def _build_columns(
    totals: _Totals,
    array: xr.DataArray,
    pixel_counts: np.ndarray,
    has_area: np.ndarray,
    pixel_areas: PixelAreas,
) -> Columns:
    """Return the columns of one raster. `pixel_counts` is the size of each whole geometry."""
    valid_pixels, area_column = totals.combine("valid_pixels"), f"area_{pixel_areas.unit}"
    coverage = valid_pixels / np.where(pixel_counts > 0, pixel_counts, 1)
    columns = [
        ("pixels", valid_pixels),
        (area_column, totals.combine("valid_area") * has_area),
        ("coverage", coverage),
    ]
    with np.errstate(invalid="ignore"):  # a polygon without data gets NaN
        if "time" in array.dims:
            statistics, details = _build_series_columns(totals, array, coverage)
        elif "band" in array.dims:
            statistics, details = _build_value_columns(totals, array), []
            if holds_dates(array) and array.sizes["band"] > 1:
                coverages = totals.combine("weights") / totals.combine("valid_area") * coverage
                names = "coverage_" + _get_band_names(array)
                details = list(zip(names, np.nan_to_num(coverages), strict=True))
        else:
            statistics, class_areas = _build_class_columns(totals, array)
            details = [(f"{area_column}_{key}", area * has_area) for key, area in class_areas]
    if holds_dates(array):
        statistics = [(key, _convert_to_dates(key, days)) for key, days in statistics]
    return [*statistics, *columns, *details]


def _convert_to_dates(statistic: str, days: np.ndarray) -> np.ndarray:
    """Return a statistic of days since 1970 as dates, or a standard deviation as it is."""
    if statistic == "std":
        return days
    return decode_dates(days if statistic in ("min", "max") else days.round())


def _build_value_columns(totals: _Totals, array: xr.DataArray) -> Columns:
    weights = totals.combine("weights")
    means = totals.combine("sums") / weights
    if len(means) > 1:
        bands = _get_band_names(array)
        return [(f"mean_{band}", mean) for band, mean in zip(bands, means, strict=True)]
    minimum = totals.combine("min", np.fmin, np.nan)[0]
    maximum = totals.combine("max", np.fmax, np.nan)[0]
    variance = (totals.combine("squares") / weights - means**2)[0]
    # A constant must give exactly its value and a deviation of 0, despite rounding.
    mean = means[0].clip(minimum, maximum)
    deviation = np.sqrt(np.where(minimum == maximum, 0, variance.clip(min=0)))
    return [("mean", mean), ("std", deviation), ("min", minimum), ("max", maximum)]


def _build_series_columns(
    totals: _Totals, array: xr.DataArray, coverage: np.ndarray
) -> tuple[Columns, Columns]:
    """Return the columns of each band's mean at each date, and of each date's coverage."""
    dates, bands = array.get_index("time").astype(str), _get_band_names(array)
    weights = totals.combine("weights").reshape(len(dates), len(bands), -1)
    means = totals.combine("sums").reshape(weights.shape) / weights
    prefixes = [f"mean_{band}" for band in bands] if len(bands) > 1 else ["mean"]
    mean_columns = [
        (f"{prefix}_{date}", means[date_index, band_index])
        for band_index, prefix in enumerate(prefixes)
        for date_index, date in enumerate(dates)
    ]
    coverages = np.nan_to_num(weights.max(axis=1) / totals.combine("valid_area") * coverage)
    return mean_columns, list(zip("coverage_" + dates, coverages, strict=True))


def _get_band_names(array: xr.DataArray) -> pd.Index:
    names = array.indexes.get("band", pd.RangeIndex(1, array.sizes["band"] + 1)).astype(str)
    return names.str.replace(r"^year (\d+), season (\d+)$", r"\1_\2", regex=True)


def _build_class_columns(totals: _Totals, array: xr.DataArray) -> tuple[Columns, Columns]:
    """Return the columns of each polygon's majority class, and each class's name and areas."""
    has_probabilities = "label" in array.dims
    legend = Legend.from_coords(array) if has_probabilities else Legend.from_attrs(array.attrs)
    codes, areas = totals.combine_class_areas(legend)
    class_areas = [
        (get_class_name(code, legend), area) for code, area in zip(codes, areas, strict=True)
    ]
    if not len(codes):  # the map has no legend, and no data under any polygon
        codes, areas = np.array([NO_CODE]), np.zeros((1, totals.geometry_count))

    total_area = areas.sum(axis=0)
    scores = totals.combine("sums") if has_probabilities else areas
    best = scores.argmax(axis=0), np.arange(totals.geometry_count)
    majority_codes = np.where(total_area > 0, codes[best[0]], np.nan)
    majority = list(build_class_columns(majority_codes, legend).items())
    if has_probabilities:
        majority.append(("probability", scores[best] / total_area))
    majority.append(("class_share", areas[best] / total_area))
    return majority, class_areas


def _append_columns(features: "GeoDataFrame", name: str, columns: Columns) -> "GeoDataFrame":
    """Return `features` with the new `columns`, which are renamed if their names are taken."""
    names = [column_name for column_name, _ in columns]
    unique_names = make_unique_names(names, [features.index.name, *features.columns])
    renamed = [new for old, new in zip(names, unique_names, strict=True) if new != old]
    if renamed:
        message = f"{name} keeps its own columns, so the new ones are named {format_list(renamed)}."
        warnings.warn(message, GeohsiWarning, stacklevel=3)
    arrays = [pd.Series(values).array for _, values in columns]
    table = pd.DataFrame(dict(zip(unique_names, arrays, strict=True)), index=features.index)
    return pd.concat([features, table], axis=1).set_geometry(features.geometry.name)


def _build_no_overlap_error(features: "GeoDataFrame", name: str, grid: Grid) -> GeohsiError:
    if not np.isfinite(features.total_bounds).all():
        return GeohsiError(f"{name} holds no geometry.")
    advice = "It declares no CRS, so the map's CRS was assumed. Pass the correct one as "
    if features.crs:
        advice = f"If its CRS ({features.crs.to_string():.60}) is wrong, pass the correct one as "
    return GeohsiError(
        f"{name} does not overlap the map. It spans {_format_bounds(features.total_bounds)}; the "
        f"map spans {_format_bounds(grid.transform_bounds(features.crs))}. {advice}",
        Argument("crs"),
        ".",
    )


def _format_bounds(bounds: Any) -> str:
    west, south, east, north = bounds
    return f"x {west:,.8g} to {east:,.8g}, y {south:,.8g} to {north:,.8g}"
