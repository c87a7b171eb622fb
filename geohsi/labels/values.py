"""Opening continuous targets, such as heights or cover fractions, on a scene's grid."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import (
    Argument,
    GeohsiError,
    GeohsiWarning,
    build_argument_error,
    format_list,
    record_warnings,
)
from ..core.provenance import Provenance
from ..core.values import build_value_array
from ..grid import Grid, align_to_grid
from ..grid.run_length import MAX_IN_MEMORY_PIXELS
from ..io.features import FeatureReader, FeatureTable
from ..io.formats.detection import Source
from ..io.formats.numbers import find_missing_cells, parse_numbers
from ..io.raster import Raster
from ..io.tiles import mosaic_rasters
from .features import burn_values, describe_column, lower_article, select_columns
from .points import burn_selection, get_label_coords, locate_tables
from .sources import read_sources

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_DEFAULT_NODATA = -9999
_MAX_CLASS_NAME_COUNT = 50  # a raster of percentages may have a name for each of its 101 values
_MAX_MAGNITUDE = float(np.finfo(np.float32).max) / 2  # GIS tools write float32's limits as nodata

_NINES = [
    float(f"{'9' * digit_count}.{'9' * decimal_count}")
    for digit_count in range(2, 8)
    for decimal_count in range(4)
    if digit_count + decimal_count <= 7  # float32 would round more nines to a power of ten
]
_INTEGER_LIMITS = [2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31]
_MAGNITUDES = np.float32([*_NINES, *_INTEGER_LIMITS])
# 99 and 99.9 are ordinary percentages.
_CONVENTIONAL_SENTINELS = np.concatenate([-_MAGNITUDES, _MAGNITUDES[_MAGNITUDES > 100]])
_MIN_MAGNITUDE_RATIO = 2


@dataclass(frozen=True)
class _ValueRange:
    """The conventional sentinels among some values, and the extremes of 0 and all the others."""

    candidates: np.ndarray
    minimum: float
    maximum: float

    @classmethod
    def from_values(cls, values: np.ndarray, is_uint8: bool = False) -> Self:
        """Summarise `values`. If they were stored as uint8, 255 is a conventional sentinel too."""
        sentinels = np.float32([255]) if is_uint8 else _CONVENTIONAL_SENTINELS
        values = values[np.isfinite(values)]
        is_candidate = np.abs(values) >= np.abs(sentinels).min()
        is_candidate[is_candidate] = np.isin(values[is_candidate].astype(np.float32), sentinels)
        others = values[~is_candidate]
        return cls(np.unique(values[is_candidate]), others.min(initial=0), others.max(initial=0))


def open_values(
    source: "Source | Sequence[Source] | GeoDataFrame",
    *,
    like: xr.Dataset | xr.DataArray,
    column: str | None = None,
    quantity: str | None = None,
    variable: str | None = None,
    unlabelled: float | Sequence[float] | None = None,
    layer: str | None = None,
    crs: Any = None,
    coordinates: tuple[str, str] | str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    check: bool = True,
) -> xr.DataArray:
    """Read a measured quantity, such as canopy height, onto the grid of a scene or cube.

    Parameters
    ----------
    source
        Points, polygons or rasters, in any form that `open_labels` reads. A pixel gets the mean of
        the features that lie in it, or of a finer raster's pixels. The features of several files
        are joined.
    like
        The scene or cube. Only the part of a raster that covers it is read.
    column
        The column of features that holds the values, unless it is the only one or is called
        ``value``. Features with an empty cell are left out.
    quantity
        What to call the values in reports and files, such as ``"Canopy height (m)"``. By default
        the name of their column, band or file.
    unlabelled
        Values that mean unknown, besides a raster's nodata or else -9999. 0 is a value. Sentinels
        such as -999 are also recognised if they lie far outside the other values, unless this is
        an empty list.
    variable, layer, crs, coordinates, decimal, encoding
        As for `open_labels`.
    check
        Refuse constant values. Pass False for one plot among many, which may be constant.

    Returns
    -------
    xarray.DataArray
        float32 ``(y, x)``, NaN where the value is unknown, for `fit`, `split_labels` and `assess`.
        For features the attrs count ``features_outside``, ``features_without_value`` and
        ``small_polygons``. On a grid of over 33 million pixels the values are lazy.
    """
    grid = Grid.from_xarray(like)
    unknown_values = np.ravel([] if unlabelled is None else unlabelled)
    if unknown_values.dtype.kind not in "iuf":
        raise build_argument_error("unlabelled", "a number or a list of numbers", unlabelled)
    detect_sentinels = unlabelled is None or len(unknown_values) > 0
    reader = FeatureReader(layer, crs, coordinates, decimal, encoding)
    attrs: dict[str, Any] = {}
    coords = get_label_coords(like)
    with record_warnings() as raised_warnings:
        tables, tiles = read_sources(source, grid, reader, variable, column)
        if tiles:
            values = _resample_tiles(tiles, grid, unknown_values, detect_sentinels)
            default_quantity = tiles[0].quantity or variable or _get_raster_title(source, tiles)
            if check:
                _check_not_constant(values, tiles[0].name, min_count=1)
            if window := max(tile.model_window_size or 0 for tile in tiles):
                attrs["window"] = window  # of the model that predicted the values
        else:
            tables, grid = locate_tables(tables, like)
            columns = [
                _parse_value_column(table, cells, decimal)
                for table, cells in zip(
                    tables, select_columns(tables, column, "values"), strict=True
                )
            ]
            default_quantity, name = columns[0].name, describe_column(columns[0], tables)
            numbers = np.concatenate(columns)
            numbers[np.isin(numbers, [*unknown_values, _DEFAULT_NODATA])] = np.nan
            if detect_sentinels:
                sentinels = _find_sentinels([_ValueRange.from_values(numbers)], name)
                numbers[np.isin(numbers, sentinels)] = np.nan
            if check and len(numbers):  # the whole column, since a scene may contain one feature
                _check_not_constant(numbers, name, min_count=2)
            values, attrs = burn_values(tables, grid, numbers)
            coords |= burn_selection(tables, grid, np.isfinite(numbers))
    array = build_value_array(values, ("y", "x"), coords, str(quantity or default_quantity))
    return (
        Provenance.from_sources(source)
        .with_warnings(raised_warnings)
        .attach_to(array.assign_attrs(attrs))
    )


def _resample_tiles(
    tiles: list[Raster], grid: Grid, unknown_values: np.ndarray, detect_sentinels: bool
) -> np.ndarray | da.Array:
    """Return the mosaic of `tiles` on `grid`. Unknown values are masked before any averaging."""
    for tile in tiles:
        if tile.band_count != 1:
            raise GeohsiError(f"{tile.name} has {tile.band_count} bands; values have one.")
        class_names = [name for name in tile.class_names.values() if name]
        if 0 < len(class_names) <= _MAX_CLASS_NAME_COUNT:
            raise GeohsiError(
                f"{tile.name} holds classes ({format_list(class_names, 4)}), not values."
            )
    if detect_sentinels:
        unknown_values = np.append(
            unknown_values, _find_raster_sentinels(tiles, grid, unknown_values)
        )
    if len(unknown_values):
        tiles = [
            replace(
                tile, pixels=_mask_values(tile, unknown_values), is_decoded=True, band_indexes=None
            )
            for tile in tiles
        ]
    raster = mosaic_rasters(tiles, "spectra")
    values = align_to_grid(
        raster.to_dask(), raster.grid, grid, name=raster.name, value_kind="spectra"
    )[0]
    return values.compute() if values.size <= MAX_IN_MEMORY_PIXELS else values


def _mask_values(tile: Raster, unknown_values: np.ndarray) -> da.Array:
    """Return the tile's float32 values (band, y, x), with NaN for `unknown_values`."""
    values = tile.to_dask()
    if not len(unknown_values):
        return values
    is_unknown = da.isin(values, unknown_values.astype(values.dtype))
    return da.where(is_unknown, np.nan, values).astype(np.float32)


def _find_raster_sentinels(
    tiles: list[Raster], grid: Grid, unknown_values: np.ndarray
) -> np.ndarray:
    """Return the sentinels in the part of `tiles` that lies under `grid`."""
    tasks = []
    for tile in tiles:
        if tile.quantity:  # written by geohsi, with NaN for unknown values
            continue
        values = _mask_values(tile, unknown_values)
        if tile.grid.transform and grid.transform:
            top, left, bottom, right = np.maximum(grid.find_pixel_bounds(tile.grid), 0)
            values = values[:, top:bottom, left:right]
        summarize = dask.delayed(_ValueRange.from_values)
        is_uint8 = tile.pixels.dtype == np.uint8
        tasks += [summarize(block, is_uint8) for block in values.to_delayed().flat]
    return _find_sentinels(dask.compute(*tasks), tiles[0].name) if tasks else np.zeros(0)


def _find_sentinels(ranges: Sequence[_ValueRange], name: str) -> np.ndarray:
    """Return the values that mean "unknown", given the range of each part of a source.

    A conventional sentinel is taken for one if it is over twice as far from 0 as every other value
    of its sign. A negative one is returned, with a warning. A positive one may be a measurement, so
    it is an error.
    """
    candidates = np.unique(np.concatenate([part.candidates for part in ranges]))
    minimum = min(part.minimum for part in ranges)
    maximum = max(part.maximum for part in ranges)
    if len(ambiguous := candidates[candidates > _MIN_MAGNITUDE_RATIO * maximum]):
        value = _to_python_number(ambiguous[-1])
        raise GeohsiError(
            f"{name} holds {value}, but no other value above {maximum:g}. If it means unknown, "
            "pass ",
            Argument("unlabelled", value),
            "; if it is a measurement, pass ",
            Argument("unlabelled", []),
            ".",
        )
    sentinels = candidates[candidates < _MIN_MAGNITUDE_RATIO * minimum]
    if len(sentinels):
        warning = GeohsiWarning(
            f"{name}: {format_list(map(_to_python_number, sentinels))} is read as unknown. To "
            "keep it as a value, pass ",
            Argument("unlabelled", []),
            ".",
        )
        warnings.warn(warning, stacklevel=4)
    return sentinels


def _to_python_number(value: np.floating) -> int | float:
    """Return `value` as the number that a user would type."""
    return int(value) if value % 1 == 0 else float(str(value))


def _get_raster_title(source: object, tiles: list[Raster]) -> str:
    """Return the name of the array, of its band, or of the only file."""
    if isinstance(source, xr.DataArray | np.ndarray):
        return str(getattr(source, "name", None) or "value")
    if tiles[0].band_names:
        return tiles[0].band_names[0]
    return PurePath(tiles[0].name).stem if len(tiles) == 1 else "value"


def _parse_value_column(table: FeatureTable, cells: pd.Series, decimal: str | None) -> pd.Series:
    """Return a column of `table` as float64, with NaN for missing cells."""
    cells = cells.infer_objects()
    if pd.api.types.is_numeric_dtype(cells):
        numbers = pd.Series(cells.to_numpy(float, na_value=np.nan), name=cells.name)
    else:
        text = cells.dropna().astype(str).str.strip()
        text = text[~find_missing_cells(text)]
        if text.str.endswith("%").all():
            text = text.str.removesuffix("%")
        numbers = parse_numbers(
            text, lower_article(table.name), decimal=decimal, default_decimal=table.default_decimal
        ).reindex(cells.index)
    return numbers.where(numbers.abs() < _MAX_MAGNITUDE)


def _check_not_constant(values: np.ndarray | da.Array, name: str, min_count: int) -> None:
    """Refuse `values` if none is finite, or if at least `min_count` are and all are equal."""
    is_known = np.isfinite(values)
    count, minimum, maximum = dask.compute(
        is_known.sum(),
        np.where(is_known, values, np.inf).min(),
        np.where(is_known, values, -np.inf).max(),
    )
    if not count:
        raise GeohsiError(f"{name} has no value for any pixel of the scene.")
    if minimum == maximum and count >= min_count:
        raise GeohsiError(
            f"{name} holds only the value {minimum:g}; a model cannot be fitted to constant "
            "values. If it is one plot among others, pass ",
            Argument("check", False),
            ".",
        )
