"""Reading the sources of labels or values, which hold either features or pixels."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from ..core.errors import Argument, GeohsiError, is_url
from ..grid import Grid
from ..io.features import TEXT_SUFFIXES, FeatureReader, FeatureTable
from ..io.files import File, expand_glob
from ..io.formats.vector import holds_features, is_vector, reproject_features
from ..io.raster import Raster
from ..io.sources import to_source_list
from ..io.tiles import read_rasters
from .envi_roi import is_roi_text, read_roi
from .features import check_assumed_crs, describe_sources

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_SHAPEFILE_SIDECARS = (".dbf", ".shx", ".prj", ".cpg", ".qix", ".sbn", ".sbx", ".qmd", ".xml")


def read_sources(
    source: Any, grid: Grid, reader: FeatureReader, variable: str | None, column: str | None = None
) -> tuple[list[FeatureTable], list[Raster]]:
    """Read one source, a list of sources or a glob.

    Parameters
    ----------
    source, variable, column
        As for `open_labels`. `column` is only checked to be absent for rasters.
    grid
        The grid on which ENVI ROI text was drawn.
    reader
        The options for features.

    Returns
    -------
    tables : list of FeatureTable
        One for each source of features.
    rasters : list of Raster
        One for each tile. Exactly one of the two lists is empty.
    """
    items = to_source_list(source)
    tables, rasters, raster_items = [], [], []
    for item in items:
        feature_sources = _list_feature_sources(item)
        if not feature_sources:
            raster_items.append(item)
        for feature_source in feature_sources:
            text = reader.read_text(feature_source)
            if text is not None and is_roi_text(text):
                rasters.append(read_roi(text, str(File.from_path(feature_source)), grid))
            else:
                tables.append(reader.read_table(feature_source, text))

    # A shell's glob also names the sidecars of a shapefile.
    if tables:
        raster_items = [item for item in raster_items if not _has_suffix(item, _SHAPEFILE_SIDECARS)]
    if raster_items:
        try:
            rasters += read_rasters(raster_items, variable)
        except GeohsiError:
            # Vector formats with unusual suffixes are recognised only by trying them.
            paths = [path for item in raster_items for path in _expand_glob(item)]
            if not all(map(holds_features, paths)):
                raise
            tables += [reader.read_table(path, None) for path in paths]

    if rasters and tables:
        raise GeohsiError(
            f"{tables[0].name} holds features, but {rasters[0].name} holds pixels. "
            "Open them separately."
        )
    for argument, value in {"column": column, "layer": reader.layer, "crs": reader.crs}.items():
        if rasters and value:
            raise GeohsiError(
                f"{rasters[0].name} holds pixels, so ", Argument(argument), " does not apply."
            )
    return [table.drop_summary_rows() for table in tables], rasters


def concatenate_features(tables: Sequence[FeatureTable], grid: Grid) -> tuple["GeoDataFrame", str]:
    """Return the features of all `tables` with all of their columns, and a name for messages."""
    if len(tables) == 1:
        table = tables[0]
        return table.features.reset_index(drop=True) if table.is_csv else table.features, table.name
    check_assumed_crs(tables, grid)
    frames = []
    for table in tables:
        features = reproject_features(table.features, grid, table.name).set_crs(
            grid.crs, allow_override=True
        )
        if features.geometry.name != "geometry":
            features = features.rename_geometry("geometry")
        frames.append(features)
    return pd.concat(frames, ignore_index=True), describe_sources(tables)


def _list_feature_sources(item: Any) -> list[Any]:
    """Return the GeoDataFrame, or the vector and text files, that `item` names."""
    sources = _expand_glob(item)
    feature_sources = [
        source for source in sources if is_vector(source) or _has_suffix(source, TEXT_SUFFIXES)
    ]
    others = [
        source
        for source in sources
        if not is_vector(source) and not _has_suffix(source, TEXT_SUFFIXES + _SHAPEFILE_SIDECARS)
    ]
    # Text and JSON files that a glob matches beside rasters are their metadata.
    return [] if others else feature_sources


def _expand_glob(item: Any) -> list[Any]:
    """Return the paths that `item` matches if it is a glob, and otherwise `item` alone."""
    if not isinstance(item, str | os.PathLike) or is_url(item):
        return [item]
    if not set(str(item)) & set("*?["):
        return [item]
    return expand_glob(item)


def _has_suffix(item: Any, suffixes: tuple[str, ...]) -> bool:
    """Return whether `item` is a path or URL with one of `suffixes`."""
    return isinstance(item, str | os.PathLike) and File.from_path(item).suffix in suffixes
