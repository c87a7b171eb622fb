"""Features as labels: their classes or values, their pixels, and reports of what was left out."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from ..core.errors import Argument, GeohsiError, GeohsiWarning, Message, format_list
from ..core.legend import MAX_CLASS_COUNT, ClassNameIndex, Legend, validate_class_codes
from ..grid import Grid
from ..grid.run_length import RunLengthRaster
from ..grid.scanline import Footprints, encode_classes
from ..io.features import FeatureTable
from ..io.formats.numbers import MISSING_VALUE_MARKERS
from ..io.formats.vector import reproject_features, to_pixel_coordinates
from .points import has_pixel_indexes
from .rasterize import rasterize_classes, rasterize_values

ClassSelection = Sequence[str] | Sequence[int] | Mapping[int, str] | None

_DEFAULT_COLUMNS = {"classes": ["class", "label", "class name", "classname"], "values": ["value"]}
_PLACEHOLDER_COORDINATES = (0, -999, -9999, -99999)
_EARTH_ENGINE_INDEX = "system:index"
_MAX_PLAUSIBLE_DISTANCE_KM = 50  # plots of one site are closer; a wrong UTM zone is farther
_KILOMETRES_PER_DEGREE = 111.0
_MAX_OUTLIER_FRACTION = 0.1  # if more features lie outside, the file serves several scenes
# Conflicts above these fractions of the covered pixels give a warning. One small plot among many
# is allowed more, since a few overlapping tree crowns can fill much of it.
_MAX_SCENE_CONFLICT_FRACTION = 0.1
_MAX_PLOT_CONFLICT_FRACTION = 0.5


@dataclass(frozen=True)
class FeatureClasses:
    """The class of each feature.

    Attributes
    ----------
    legend
        The selected classes, over the whole column.
    indexes : ndarray of shape (feature_count,)
        An index into `legend`; a larger one for each class that is not selected; or -1 for none.
    """

    legend: Legend
    indexes: np.ndarray

    @classmethod
    def from_tables(
        cls,
        tables: Sequence[FeatureTable],
        column: str | None,
        classes: ClassSelection,
        unlabelled: list[int],
    ) -> Self:
        """Read the classes of all `tables`, with the arguments of `open_labels`."""
        columns = select_columns(tables, column, "classes")
        name = describe_column(columns[0], tables)
        cell_indexes, distinct_cells = pd.factorize(pd.concat(columns).astype(object))
        texts = pd.Series([str(cell).strip() for cell in distinct_cells], dtype=object)
        numbers = pd.to_numeric(texts, errors="coerce").to_numpy(float)
        is_text = np.isnan(numbers) & ~texts.isin(["", *MISSING_VALUE_MARKERS]).to_numpy()

        if is_selection_by_name(classes) or is_text.any():
            if classes is None and any(table.is_csv for table in tables):
                texts = _blank_missing_markers(texts, name)
            legend, codes = _encode_names(texts.tolist(), classes, name)
            has_class = (texts != "").to_numpy()
        else:
            legend = _build_numeric_legend(numbers[~np.isin(numbers, unlabelled)], classes, name)
            codes = np.where(np.isin(numbers, unlabelled), np.nan, numbers)
            has_class = np.isfinite(numbers)
        if not legend.codes and len(cell_indexes):
            warnings.warn(f"{name} holds no class.", GeohsiWarning, stacklevel=3)

        indexes = pd.Index(legend.codes).get_indexer(codes)
        is_unselected = has_class & (indexes < 0)
        indexes[is_unselected] = len(legend.codes) + np.arange(is_unselected.sum())
        return cls(legend, np.append(indexes, -1)[cell_indexes])  # `factorize` gives -1 for null

    @property
    def is_selected(self) -> np.ndarray:
        """Whether each feature has a class of the legend."""
        return (self.indexes >= 0) & (self.indexes < len(self.legend.codes))


@dataclass(frozen=True)
class _LocatedFeatures:
    """The features that reach a grid's bounds: their indexes, pixel geometries and footprints."""

    indexes: np.ndarray
    geometries: np.ndarray
    footprints: Footprints
    is_on_grid: np.ndarray  # for every feature of the source
    attrs: dict[str, Any]


def burn_classes(
    tables: Sequence[FeatureTable], grid: Grid, classes: FeatureClasses
) -> tuple[Any, dict[str, Any]]:
    """Return the class codes (y, x) of the features, and attrs that count what was left out."""
    legend = classes.legend
    located = _locate_features(tables, grid, classes.indexes >= 0, classes.is_selected)
    raster = rasterize_classes(
        located.geometries,
        located.footprints,
        classes.indexes[located.indexes],
        len(legend.codes),
        grid.shape,
    )
    codes, conflict_count = encode_classes(
        raster, np.array(legend.codes, legend.dtype), legend.nodata
    )

    _report_lost_labels(
        raster, conflict_count, classes, located.is_on_grid, describe_sources(tables)
    )
    counts = {
        "features_without_class": int((~classes.is_selected).sum()),
        "disputed_pixels": conflict_count,
    }
    return codes.to_array(), located.attrs | counts


def burn_values(
    tables: Sequence[FeatureTable], grid: Grid, values: np.ndarray
) -> tuple[Any, dict[str, Any]]:
    """Return the mean (y, x) of the features' `values`, and attrs that count what was left out."""
    has_value = np.isfinite(values)
    located = _locate_features(tables, grid, has_value, has_value)
    means = rasterize_values(
        located.geometries, located.footprints, values[located.indexes], grid.shape
    )
    return means.to_array(), located.attrs | {"features_without_value": int((~has_value).sum())}


def is_selection_by_name(classes: ClassSelection) -> bool:
    """Return whether the `classes` argument lists names, as opposed to codes."""
    return classes is not None and all(isinstance(item, str) for item in classes)


def select_columns(
    tables: Sequence[FeatureTable], column: str | None, content: str
) -> list[pd.Series]:
    """Return the column of "classes" or "values" of each table.

    geohsi's own points use the column ``label``, even beside a file whose `column` is named.
    """
    default_name = column or _DEFAULT_COLUMNS[content][0]
    has_column = [default_name in ClassNameIndex(table.attributes.columns) for table in tables]
    columns = []
    for table, has_own_column in zip(tables, has_column, strict=True):
        is_own_points = has_pixel_indexes(table) and "label" in table.attributes
        if is_own_points and not has_own_column and (column is None or any(has_column)):
            columns.append(table.attributes["label"])
        else:
            columns.append(_select_column(table, column, content))
    return columns


def _select_column(table: FeatureTable, column: str | None, content: str) -> pd.Series:
    """Return the column of "classes" or "values": `column`, the only one, or a conventional one."""
    attributes = table.attributes
    columns = list(attributes.columns)
    if column is not None and column in columns:
        return attributes[column]
    candidates = [name for name in columns if name != _EARTH_ENGINE_INDEX]
    if column is not None or len(candidates) > 1:
        expected = ClassNameIndex(_DEFAULT_COLUMNS[content] if column is None else [column])
        candidates = [name for name in columns if name in expected]
    if len(candidates) != 1:
        raise GeohsiError(
            f"{table.name} has the columns: {format_list(columns, 30) or 'none'}. Name the one "
            f"that holds the {content} with ",
            Argument("column"),
            "." if column is None else f", which was {column!r}.",
        )
    return attributes[candidates[0]]


def describe_sources(tables: Sequence[FeatureTable]) -> str:
    """Return what messages call all `tables` together."""
    if len(tables) == 1:
        return tables[0].name
    return f"{tables[0].name} (with {len(tables) - 1} more)"


def describe_column(column: pd.Series, tables: Sequence[FeatureTable]) -> str:
    """Return what messages call a column of `tables`."""
    return f"The column {column.name!r} of {lower_article(describe_sources(tables))}"


def lower_article(name: str) -> str:
    """Return a name such as "The GeoDataFrame" for use inside a sentence."""
    return f"the {name.removeprefix('The ')}" if name.startswith("The ") else name


def check_assumed_crs(tables: Sequence[FeatureTable], grid: Grid) -> None:
    """Refuse a table without a CRS whose features are implausibly far away in the grid's CRS."""
    for table in tables:
        if table.features.crs or _find_missing_geometries(table).all():
            continue
        geometries = reproject_features(table.features, grid, table.name).geometry.to_numpy()
        distance = _compute_distances(geometries, grid).min()
        if distance > _MAX_PLAUSIBLE_DISTANCE_KM:
            raise GeohsiError(_describe_disjoint_source(table.name, None, distance))


def _blank_missing_markers(texts: pd.Series, name: str) -> pd.Series:
    """Blank the CSV cells, such as NA, that mean no class. Among short codes, NA is a class."""
    is_marker = texts.isin(MISSING_VALUE_MARKERS)
    if "NA" in set(texts) and texts[~is_marker].str.fullmatch("([A-Z][A-Z0-9]{0,2})?").all():
        is_marker &= texts != "NA"
        message = f"{name}: 'NA' is read as a class. If it means no class, list the others in "
        warnings.warn(GeohsiWarning(message, Argument("classes"), "."), stacklevel=4)
    if is_marker.any():
        markers = format_list(map(repr, texts[is_marker]))
        message = f"{name}: {markers} is read as no class. If it is one, list all classes in "
        warnings.warn(GeohsiWarning(message, Argument("classes"), "."), stacklevel=4)
    return texts.mask(is_marker, "")


def _encode_names(
    texts: list[str], classes: ClassSelection, name: str
) -> tuple[Legend, np.ndarray]:
    """Return the legend of named classes, and the code of each of `texts` or -1."""
    available = ClassNameIndex.from_spellings(texts)
    selected = available if classes is None else ClassNameIndex(classes)
    if len(selected.names_by_code) > MAX_CLASS_COUNT:
        raise GeohsiError(
            f"{name} holds {len(selected.names_by_code):,} names; the limit is {MAX_CLASS_COUNT:,}."
        )
    absent = available.find_missing(selected.names_by_code.values())
    _check_classes_present(
        absent, len(selected.names_by_code), list(available.names_by_code.values()), name
    )
    colors = {}
    if classes is not None and len(available.names_by_code) <= MAX_CLASS_COUNT:
        # A class has the same colour whichever others are selected.
        full_legend = Legend.from_codes(available.names_by_code, available.names_by_code)
        for title, color in zip(full_legend.display_names, full_legend.colors, strict=True):
            colors[selected.get_code(title)] = color
    legend = Legend.from_codes(selected.names_by_code, selected.names_by_code, colors)
    return legend, np.array([selected.get_code(text) for text in texts])


def _build_numeric_legend(numbers: np.ndarray, classes: ClassSelection, name: str) -> Legend:
    """Return the legend of the selected codes among `numbers`."""
    available = validate_class_codes(numbers[np.isfinite(numbers)], name).tolist()
    selected = available if classes is None else list(classes)
    absent = [code for code in selected if code not in available]
    _check_classes_present(absent, len(selected), available, name)
    return Legend.from_codes(selected, classes if isinstance(classes, Mapping) else None)


def _check_classes_present(
    absent: list[Any], selected_count: int, available: list[Any], name: str
) -> None:
    """Warn if a source lacks some of the selected classes, and refuse one that lacks all."""
    if not absent or not available:
        return
    message = f"{name} has no class {format_list(absent)}. It has: {format_list(available, 30)}."
    if len(absent) == selected_count:
        raise GeohsiError(message)
    warnings.warn(message, GeohsiWarning, stacklevel=5)


def _locate_features(
    tables: Sequence[FeatureTable], grid: Grid, is_used: np.ndarray, is_reported: np.ndarray
) -> _LocatedFeatures:
    """Rasterise the features that are `is_used`, and report on those that are `is_reported`."""
    name = describe_sources(tables)
    check_assumed_crs(tables, grid)
    geometries = np.concatenate(
        [
            reproject_features(table.features, grid, table.name).geometry.to_numpy()
            for table in tables
        ]
    )
    distances = _compute_distances(geometries, grid)
    indexes = np.flatnonzero(is_used & (distances == 0))
    pixel_geometries = to_pixel_coordinates(geometries[indexes], grid)
    footprints = Footprints.from_geometries(pixel_geometries, grid.shape)

    is_on_grid = np.zeros(len(geometries), bool)
    is_on_grid[indexes[footprints.all_runs.owners]] = True
    has_geometry = _report_missing_geometries(tables, is_reported & ~is_on_grid)
    attrs: dict[str, Any] = {
        "features_outside": int((is_reported & ~is_on_grid).sum()),
        "small_polygons": int(is_reported[indexes[footprints.small_polygon_runs.owners]].sum()),
    }
    if has_geometry.any() and distances.min() > 0:
        reason = _describe_disjoint_source(name, tables[0].features.crs, distances.min())
        attrs["why_empty"] = str(reason)
        if distances.min() > _MAX_PLAUSIBLE_DISTANCE_KM:
            warnings.warn(GeohsiWarning(reason), stacklevel=4)
    outside_count = (is_reported & has_geometry & ~is_on_grid).sum()
    if 0 < outside_count <= _MAX_OUTLIER_FRACTION * is_reported.sum():
        message = (
            f"{name}: {outside_count:,} of {is_reported.sum():,} features lie outside the scene."
        )
        warnings.warn(message, GeohsiWarning, stacklevel=4)
    return _LocatedFeatures(indexes, pixel_geometries, footprints, is_on_grid, attrs)


def _report_lost_labels(
    raster: RunLengthRaster,
    conflict_count: int,
    classes: FeatureClasses,
    is_on_grid: np.ndarray,
    name: str,
) -> None:
    """Warn if many pixels are conflicts, or else if a class that lies in the scene has no pixel."""
    titles, has_class = classes.legend.display_names, raster.values >= 0
    pixel_counts = np.bincount(raster.values[has_class], raster.lengths[has_class], len(titles))
    is_outside = classes.is_selected & ~is_on_grid
    is_plot = is_outside.sum() > _MAX_OUTLIER_FRACTION * classes.is_selected.sum()
    max_fraction = _MAX_PLOT_CONFLICT_FRACTION if is_plot else _MAX_SCENE_CONFLICT_FRACTION
    if conflict_count > max_fraction * (conflict_count + pixel_counts.sum()):
        message = f"{name}: {conflict_count:,} pixels lie in two classes and are left unlabelled."
        warnings.warn(message, GeohsiWarning, stacklevel=4)
        return
    wholly_inside = np.setdiff1d(classes.indexes[classes.is_selected], classes.indexes[is_outside])
    if lost := [titles[index] for index in wholly_inside if not pixel_counts[index]]:
        message = (
            f"{name}: no pixel gets the class {format_list(lost)}, as others cover its pixels."
        )
        warnings.warn(message, GeohsiWarning, stacklevel=4)


def _find_missing_geometries(table: FeatureTable) -> np.ndarray:
    """Return whether each feature has a null or empty geometry, or placeholder coordinates."""
    bounds = table.features.geometry.bounds.to_numpy()
    is_placeholder = np.isin(bounds, _PLACEHOLDER_COORDINATES).all(axis=1)
    return np.isnan(bounds).any(axis=1) | is_placeholder


def _report_missing_geometries(
    tables: Sequence[FeatureTable], is_reported: np.ndarray
) -> np.ndarray:
    """Warn of the `is_reported` features that have no geometry. Return which features have one."""
    has_geometry, start = [], 0
    for table in tables:
        is_missing = _find_missing_geometries(table)
        index = table.attributes.index[is_missing & is_reported[start : start + len(is_missing)]]
        if len(index):
            message = (
                f"{table.name}: {len(index):,} of {len(is_missing):,} rows have no coordinates "
                f"and are left out ({index.name} {format_list(index)})."
            )
            warnings.warn(message, GeohsiWarning, stacklevel=5)
        has_geometry.append(~is_missing)
        start += len(is_missing)
    return np.concatenate(has_geometry)


def _compute_distances(geometries: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the kilometres from each geometry's bounds to the grid's, or infinity if unknown."""
    import shapely

    bounds = shapely.bounds(geometries)
    west, south, east, north = grid.bounds
    gaps = np.maximum(bounds[:, :2] - (east, north), (west, south) - bounds[:, 2:]).clip(min=0)
    distances = np.where(np.isfinite(bounds).all(axis=1), np.hypot(*gaps.T), np.inf)
    if grid.crs and grid.crs.is_geographic:
        return distances * _KILOMETRES_PER_DEGREE
    if grid.crs and grid.crs.is_projected:
        distances *= grid.crs.linear_units_factor[1]
    return distances / 1000


def _describe_disjoint_source(name: str, crs: Any, distance_km: float) -> Message:
    """Return the explanation for a source whose features all lie outside the scene."""
    if np.isfinite(distance_km):
        finding = f"its nearest feature lies {distance_km:,.2f} km away"
    else:
        finding = "none of its features can be projected to the scene's CRS"
    if crs:
        advice = f"If its CRS is not {crs.to_string():.60}, pass the right one as "
    else:
        advice = "It states no CRS, so the scene's was assumed. Pass its own as "
    return Message(
        f"{name} does not overlap the scene: {finding}. {advice}",
        Argument("crs"),
        ", and check the order of x and y.",
    )
