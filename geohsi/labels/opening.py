"""Opening labels on the grid of a scene or cube."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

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
from ..core.legend import ClassNameIndex, Colors, Legend, validate_class_codes
from ..core.provenance import Provenance
from ..grid import Grid, align_to_grid
from ..grid.run_length import MAX_IN_MEMORY_PIXELS, RunLengthRaster
from ..io.features import FeatureReader
from ..io.formats.detection import Source
from ..io.raster import Raster
from ..io.tiles import mosaic_rasters
from .features import ClassSelection, FeatureClasses, burn_classes, is_selection_by_name
from .points import burn_selection, get_label_coords, get_pixel_grid, locate_tables
from .samples import merge_legends
from .sources import read_sources

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

UnlabelledCodes = int | Sequence[int] | None


def open_labels(
    source: "Source | Sequence[Source] | GeoDataFrame",
    *,
    like: xr.Dataset | xr.DataArray,
    column: str | None = None,
    classes: ClassSelection = None,
    colors: Colors = None,
    variable: str | None = None,
    unlabelled: UnlabelledCodes = 0,
    layer: str | None = None,
    crs: Any = None,
    coordinates: tuple[str, str] | str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> xr.DataArray:
    """Read labels onto the grid of a scene or cube.

    Parameters
    ----------
    source
        Polygons or points in any CRS, as a GeoDataFrame or a file that geopandas reads; a CSV of
        points or geometries; ENVI ROI text; or a raster of class codes in any form that
        `open_scene` reads. The files of a list or glob are joined, with classes matched by name.
    like
        The scene or cube. Only the part of a raster that covers it is read. It may be a table if
        the source is points that `suggest_labels` selected from it.
    column
        The column of features that holds the classes, unless it is the only one or is called
        ``class`` or ``label``. Text is numbered from 1, sorted over the whole column.
    classes
        The classes to keep: a list of codes, a mapping from codes to names, or a list of the
        source's class names, which are then numbered from 1 in that order.
    colors
        Colours for some classes, by name or code, such as ``{"water": "navy"}``: any
        matplotlib colour. The others keep those of the file, or get the default for their names.
        Models and maps inherit them.
    variable
        Which array to read from a file or Dataset that holds several.
    unlabelled
        The codes that mark no class, besides a raster's nodata. None makes 0 a class of a raster;
        among features it always is one.
    layer
        Which layer to read from a vector file that holds several. A KML's folders are all read,
        with their names in the column ``folder``.
    crs
        The CRS of features that state none, or a wrong one. By default it is EPSG:4326 for columns
        of longitude and latitude, and otherwise the scene's.
    coordinates, decimal
        A CSV's x and y columns, or its geometry column, and its decimal mark, where the file is
        ambiguous.
    encoding
        The text encoding of a CSV or of ROI text.

    Returns
    -------
    xarray.DataArray
        Integer codes ``(y, x)``. ``.rio.nodata`` marks unlabelled pixels, and the attrs hold
        ``class_codes``, ``class_colors`` and, if known, ``class_names``. For features they also
        count ``features_outside``, ``features_without_class``, ``small_polygons`` and
        ``disputed_pixels``, and ``why_empty`` explains a source that lies outside the scene. On
        a grid of over 33 million pixels the codes are lazy. The coordinate ``suggested`` marks the
        points of `suggest_labels`, and ``stratum`` those of `sample_validation_points`.
    """
    grid = get_pixel_grid(like) if "sample" in getattr(like, "dims", ()) else Grid.from_xarray(like)
    if isinstance(classes, str):
        raise build_argument_error("classes", f"a list of names, such as [{classes!r}]", classes)
    reader = FeatureReader(layer, crs, coordinates, decimal, encoding)
    with record_warnings() as raised_warnings:
        tables, tiles = read_sources(source, grid, reader, variable, column)
        if tiles:
            labels = build_raster_labels(tiles, like, classes, unlabelled)
        else:
            background = _list_background_codes(unlabelled, is_zero_a_class=True)
            feature_classes = FeatureClasses.from_tables(tables, column, classes, background)
            tables, grid = locate_tables(tables, like)
            codes, attrs = burn_classes(tables, grid, feature_classes)
            selection = burn_selection(tables, grid, feature_classes.is_selected)
            labels = _build_labels(codes, feature_classes.legend, selection, like)
            labels = labels.assign_attrs(attrs)
    legend = Legend.from_attrs(labels.attrs).with_colors(colors, allow_missing=True)
    labels = labels.assign_attrs(class_colors=list(legend.colors))
    return Provenance.from_sources(source).with_warnings(raised_warnings).attach_to(labels)


def build_raster_labels(
    tiles: list[Raster],
    like: xr.Dataset | xr.DataArray,
    classes: ClassSelection,
    unlabelled: UnlabelledCodes,
) -> xr.DataArray:
    """Return the class codes (y, x) of raster `tiles`, with the arguments of `open_labels`."""
    background_codes = []
    for tile in tiles:
        if tile.band_count != 1:
            raise GeohsiError(f"{tile.name} has {tile.band_count} bands; labels have one.")
        is_zero_a_class = 0 in tile.class_codes or (classes is not None and 0 in classes)
        background_codes.append(_list_background_codes(unlabelled, is_zero_a_class))
    lossless_dtype = np.result_type(np.float32, *(tile.pixels.dtype for tile in tiles))
    tiles = [replace(tile, dtype=lossless_dtype) for tile in tiles]
    if len(tiles) == 1:
        raster, background = tiles[0], background_codes[0]
    else:
        raster, background = _mosaic_tiles(tiles, background_codes), []

    legend, codes = _resample_codes(raster, Grid.from_xarray(like), classes, background)
    labels = legend.build_array(codes, ("y", "x"), get_label_coords(like))
    return (
        labels.assign_attrs(window=raster.model_window_size) if raster.model_window_size else labels
    )


def _build_labels(
    codes: Any, legend: Legend, selection: dict[str, xr.Variable], like: xr.Dataset | xr.DataArray
) -> xr.DataArray:
    """Return `codes` and the coordinates `selection`, all (y, x), with the dimensions of `like`."""
    dims: tuple[str, ...] = ("y", "x")
    if "sample" in like.dims:
        codes, dims = codes[:, 0], ("sample",)
        selection = {
            name: xr.Variable(dims, coordinate.data[:, 0], coordinate.attrs)
            for name, coordinate in selection.items()
        }
    return legend.build_array(codes, dims, get_label_coords(like) | selection)


def _list_background_codes(unlabelled: UnlabelledCodes, is_zero_a_class: bool) -> list[int]:
    """Return the codes that mark unlabelled pixels."""
    codes = [] if unlabelled is None else np.ravel(unlabelled).tolist()
    return [code for code in codes if code != 0] if is_zero_a_class else codes


def _mosaic_tiles(tiles: list[Raster], background_codes: list[list[int]]) -> Raster:
    """Return one raster with one legend. Where tiles overlap, the first with a class wins."""
    tile_legends = []
    for tile, background in zip(tiles, background_codes, strict=True):
        named_codes = {code for code, name in tile.class_names.items() if name}
        tile_legends.append(Legend.from_codes(named_codes - set(background), tile.class_names))
    legend, merged_codes = merge_legends(tile_legends)
    mappings = [
        dict(zip(tile_legend.codes, codes.tolist(), strict=True))
        for tile_legend, codes in zip(tile_legends, merged_codes, strict=True)
    ]
    # If tiles number their classes differently, a code without a name could be any class.
    is_renumbered = any(old != new for mapping in mappings for old, new in mapping.items())
    reserved_codes = legend.codes if is_renumbered else ()

    renumbered_tiles = []
    declared_codes: set[int] = set()
    colors: dict[int, str] = {}
    for tile, mapping, background in zip(tiles, mappings, background_codes, strict=True):
        renumber = partial(
            _renumber_block,
            mapping=mapping | dict.fromkeys(background, np.nan),
            reserved_codes=reserved_codes,
            name=tile.name,
        )
        values = tile.to_dask()
        values = values.map_blocks(renumber, meta=np.empty((0, 0, 0), values.dtype))
        renumbered_tiles.append(replace(tile, pixels=values, is_decoded=True, band_indexes=None))
        for code in set(tile.class_codes) - set(background):
            declared_codes.add(mapping.get(code, code))
        for code, color in tile.class_colors.items():
            if code in mapping or not mapping:
                colors.setdefault(mapping.get(code, code), color)
    return replace(
        mosaic_rasters(renumbered_tiles, "classes"),
        class_codes=sorted(declared_codes),
        class_names=legend.display_names_by_code,
        class_colors=colors,
        model_window_size=max(tile.model_window_size or 0 for tile in tiles),
    )


def _renumber_block(
    block: np.ndarray, mapping: dict[int, float], reserved_codes: Sequence[int], name: str
) -> np.ndarray:
    """Apply `mapping` to a tile's block. Other codes stay, unless they are `reserved_codes`."""
    indexes, old_codes = pd.factorize(block.ravel(), use_na_sentinel=False)
    if unnamed := sorted(set(old_codes.tolist()).intersection(reserved_codes) - set(mapping)):
        raise GeohsiError(
            f"{name} has no name for its code {unnamed[0]:.0f}, and the tiles number their classes "
            "differently. Name the classes of all tiles."
        )
    new_codes = np.array([mapping.get(code, code) for code in old_codes.tolist()], block.dtype)
    return new_codes[indexes].reshape(block.shape)


def _resample_codes(
    raster: Raster, grid: Grid, classes: ClassSelection, background: list[int]
) -> tuple[Legend, np.ndarray | da.Array]:
    """Return the legend of the selected classes, and their codes (y, x) on `grid`."""
    values = raster.to_dask()
    if (
        raster.grid.resolution_key != grid.resolution_key
    ):  # the background must not win the majority vote
        values = da.where(da.isin(values, background), np.nan, values).astype(values.dtype)
    values = align_to_grid(values, raster.grid, grid, name=raster.name, value_kind="classes")[0]
    fits_in_memory = values.size <= MAX_IN_MEMORY_PIXELS
    if fits_in_memory:
        values = values.persist()

    find_codes = dask.delayed(_find_block_codes)
    tasks = [find_codes(block, background, raster.name) for block in values.to_delayed().flat]
    present_codes = set(validate_class_codes(np.concatenate(dask.compute(*tasks)), raster.name))
    # A map keeps its model's whole legend, including classes that no pixel has.
    all_codes = {*present_codes, *raster.class_codes} - set(background)
    if is_selection_by_name(classes):
        legend, mapping = _select_by_name(all_codes, classes, raster)
    else:
        legend, mapping = _select_by_code(all_codes, classes, raster)
    if present_codes.isdisjoint(mapping):
        raise GeohsiError(f"{raster.name} labels no pixel of the scene.")
    codes = values.map_blocks(_encode_block, mapping, legend, meta=np.empty((0, 0), legend.dtype))
    return legend, codes.compute() if fits_in_memory else codes


def _find_block_codes(block: np.ndarray, background: list[int], name: str) -> np.ndarray:
    """Return the distinct class codes in a block."""
    values = pd.unique(RunLengthRaster.from_array(block).values)
    return validate_class_codes(values[np.isfinite(values) & ~np.isin(values, background)], name)


def _encode_block(block: np.ndarray, mapping: dict[int, int], legend: Legend) -> np.ndarray:
    """Apply `mapping` to a block. Any other value becomes the legend's nodata."""
    runs = RunLengthRaster.from_array(block)
    lookup = np.array([*mapping.values(), legend.nodata], legend.dtype)  # index -1 is nodata
    indexes = pd.Index(list(mapping), np.float64).get_indexer(runs.values.astype(np.float64))
    return replace(runs, values=lookup[indexes]).to_numpy()


def _resolve_colors(codes: set[int], classes: ClassSelection, raster: Raster) -> dict[int, str]:
    """Return colours for `codes` and all named classes, so that every crop gets the same."""
    names = {code: name for code, name in raster.class_names.items() if name}
    colors = dict(raster.class_colors)
    if isinstance(classes, Mapping):
        # The default colour of an unnamed code is replaced by the one for its new name.
        defaults = Legend.from_codes(codes - set(names)).colors_by_code
        colors = {code: color for code, color in colors.items() if color != defaults.get(code)}
        names = dict(classes)
    return Legend.from_codes({*codes, *names}, names, colors).colors_by_code


def _select_by_code(codes: set[int], classes: Any, raster: Raster) -> tuple[Legend, dict[int, int]]:
    """Return the legend of all `codes` or of those in `classes`, and the identity mapping."""
    selected = codes
    if classes is not None:
        selected = codes.intersection(classes)
        if absent := [code for code in classes if code not in codes]:
            message = f"{raster.name} has no pixel of class {format_list(absent)} in the scene."
            warnings.warn(message, GeohsiWarning, stacklevel=5)
    names = classes if isinstance(classes, Mapping) else raster.class_names
    legend = Legend.from_codes(selected, names, _resolve_colors(codes, classes, raster))
    return legend, {code: code for code in legend.codes}


def _select_by_name(codes: set[int], classes: Any, raster: Raster) -> tuple[Legend, dict[int, int]]:
    """Return the legend of the named `classes`, and a mapping from the raster's codes to it."""
    available = Legend.from_codes(codes, raster.class_names)
    if not raster.class_names:
        raise GeohsiError(
            f"{raster.name} names no classes. To name its codes ({format_list(available.codes)}), "
            "pass a mapping such as ",
            Argument("classes", {1: "water"}),
            ".",
        )
    if absent := ClassNameIndex(raster.class_names).find_missing(classes):
        raise GeohsiError(
            f"{raster.name} has no class {format_list(absent)}. It has: "
            f"{format_list(available.display_names, 30)}."
        )
    selected = ClassNameIndex(classes)
    mapping = {
        code: selected.get_code(raster.class_names[code])
        for code in available.codes
        if code in raster.class_names and raster.class_names[code] in selected
    }
    old_colors = _resolve_colors(codes, classes, raster)
    colors = {new_code: old_colors[old_code] for old_code, new_code in mapping.items()}
    return Legend.from_codes(mapping.values(), selected.names_by_code, colors), mapping
