"""One class, or one value, for each pixel of geometries that may overlap or be very small.

Geometries are in pixel coordinates. Results are run-length encoded, so that time and memory depend
on the geometries' perimeter and not on the scene's area.
"""

from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..grid.coverage import Coverage, extract_valid_polygons, iterate_coverage
from ..grid.run_length import RunLengthRaster
from ..grid.scanline import (
    NO_OWNER,
    SEVERAL_OWNERS,
    Footprints,
    PixelRuns,
    RunIndex,
    Shape,
    explode_geometries,
    scan_polygons,
)

if TYPE_CHECKING:
    from shapely import Polygon

_AREA_TOLERANCE = 1e-6  # of a pixel; absorbs rounding errors in comparisons of covered fractions
_HALF_PIXEL = 0.5 + _AREA_TOLERANCE
_MAX_PROTRUSION = 0.1  # of an inner polygon's area; hand-drawn outlines often cross a little
_TRANSPARENT = -3

# How a class relates to a pixel. Of two classes that cover equal areas, the higher priority wins.
_OVERLAPS_PIXEL, _HAS_SMALL_POLYGON, _CONTAINS_CENTRE = 0, 1, 2


def rasterize_classes(
    geometries: np.ndarray,
    footprints: Footprints,
    classes: np.ndarray,
    selected_count: int,
    shape: Shape,
) -> RunLengthRaster:
    """Assign a class to each pixel of `footprints`.

    A polygon that lies inside a polygon of another class is cut out of it. A pixel then takes the
    class that covers the largest part of it. Points and lines take precedence over polygons.

    Parameters
    ----------
    geometries : ndarray of shape (geometry_count,)
        Shapely geometries.
    footprints
        The pixels of `geometries`.
    classes : ndarray of shape (geometry_count,)
        The class index of each geometry.
    selected_count
        Classes from this index on were not selected by the user. They leave unlabelled the pixels
        that they win, but yield to a selected class where the two overlap.
    shape
        The raster's height and width.

    Returns
    -------
    RunLengthRaster
        A class index below `selected_count`, `NO_OWNER`, or `SEVERAL_OWNERS` for a conflict.
    """
    polygons, owners = extract_valid_polygons(geometries)
    polygon_classes = classes[owners]
    centre_runs = footprints.centre_runs.map_owners(classes)
    pairs = _find_overlapping_pairs(polygons)
    if pairs.size:
        polygons, polygon_classes = _resolve_overlaps(polygons, polygon_classes, pairs)
        centre_runs = scan_polygons(polygons, polygon_classes, shape)
    by_centre = centre_runs[centre_runs.owners < selected_count].rasterize_owners(shape)

    small_polygon_runs = footprints.small_polygon_runs.map_owners(classes)
    table = _tabulate_mixed_pixels(
        polygons, polygon_classes, centre_runs, small_polygon_runs, shape
    )
    pixels, winners = _select_largest_classes(table, selected_count)
    by_area = RunLengthRaster.from_pixels(pixels, winners, _TRANSPARENT, shape)

    touched_runs = footprints.touched_runs.map_owners(classes)
    by_touch = touched_runs[touched_runs.owners < selected_count].rasterize_owners(shape)
    return by_centre.overlay(by_area, _TRANSPARENT).overlay(by_touch, NO_OWNER)


def rasterize_values(
    geometries: np.ndarray, footprints: Footprints, values: np.ndarray, shape: Shape
) -> RunLengthRaster:
    """Average the values of the geometries at each pixel of `footprints`.

    In a pixel that has a polygon smaller than itself, each polygon is weighted by its area.

    Parameters
    ----------
    geometries : ndarray of shape (geometry_count,)
        Shapely geometries.
    footprints
        The pixels of `geometries`.
    values : ndarray of shape (geometry_count,)
        The finite value of each geometry.
    shape
        The raster's height and width.

    Returns
    -------
    RunLengthRaster
        float32 means, and NaN outside the geometries.
    """
    runs = footprints.all_runs.merge_overlaps(shape)  # so that a line counts once in a pixel
    offsets, first_intervals, stop_intervals = runs.split_raster(shape)
    interval_count = len(offsets) - 1
    sums = _sum_over_ranges(first_intervals, stop_intervals, values[runs.owners], interval_count)
    counts = _sum_over_ranges(first_intervals, stop_intervals, np.ones(len(runs)), interval_count)
    means = np.divide(sums, counts, out=np.full(interval_count, np.nan), where=counts > 0)

    pixels, weighted_means = _average_by_area(geometries, footprints, values, shape)
    by_area = RunLengthRaster.from_pixels(pixels, weighted_means, np.inf, shape)
    raster = RunLengthRaster(offsets, means, shape).overlay(by_area, transparent=np.inf)
    return replace(raster, values=raster.values.astype(np.float32))


def _find_overlapping_pairs(polygons: np.ndarray) -> np.ndarray:
    """Return index pairs (2, n) in which the first polygon has an interior point of the second."""
    import shapely

    tree = shapely.STRtree(shapely.point_on_surface(polygons))
    pairs = tree.query(polygons, predicate="intersects")
    return pairs[:, pairs[0] != pairs[1]]


def _resolve_overlaps(
    polygons: np.ndarray, classes: np.ndarray, pairs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Cut inner polygons out of outer ones, and dissolve overlapping polygons of one class."""
    import shapely

    is_same_class = classes[pairs[0]] == classes[pairs[1]]
    resolved = polygons.copy()
    nested = _find_nested_polygons(polygons, classes, np.unique(pairs[1, ~is_same_class]))
    for outer, inners in nested.groupby("outer")["inner"]:
        resolved[outer] = polygons[outer].difference(shapely.union_all(polygons[inners]))

    # Otherwise the area that duplicates share would be counted twice.
    duplicates = np.unique(pairs[:, is_same_class])
    for class_index in np.unique(classes[duplicates]):
        members = duplicates[classes[duplicates] == class_index]
        resolved[members[0]] = shapely.union_all(resolved[members])
        resolved[members[1:]] = None

    parts, owners = explode_geometries(resolved)
    has_area = shapely.area(parts) > 0
    return parts[has_area], classes[owners][has_area]


def _find_nested_polygons(
    polygons: np.ndarray, classes: np.ndarray, candidates: np.ndarray
) -> pd.DataFrame:
    """Pair each "inner" polygon of `candidates` with the "outer" polygons that enclose it.

    Several outer polygons of one class may enclose it together, as two stands enclose a pond. At
    least one of them is larger than the inner polygon.
    """
    import shapely

    candidate_indexes, outers = shapely.STRtree(polygons).query(polygons[candidates])
    inners = candidates[candidate_indexes]
    areas = shapely.area(polygons)
    pairs = pd.DataFrame({"inner": inners, "outer": outers, "class": classes[outers]})
    pairs["is_larger"] = areas[outers] > areas[inners] + _AREA_TOLERANCE
    pairs = pairs[classes[inners] != classes[outers]]
    pairs = pairs[pairs.groupby(["inner", "class"])["is_larger"].transform("any")]

    # Prepared predicates use a spatial index, and spare most pairs the costly intersection.
    shapely.prepare(polygons[pairs["outer"].unique()])
    pairs = pairs[shapely.intersects(polygons[pairs["outer"]], polygons[pairs["inner"]])]
    is_covered = shapely.covers(polygons[pairs["outer"]], polygons[pairs["inner"]])
    is_covered &= pairs["is_larger"].to_numpy()
    outers, is_larger = pairs["outer"].to_numpy(), pairs["is_larger"].to_numpy()
    is_nested = np.zeros(len(pairs), bool)
    for (inner, _), rows in pairs.groupby(["inner", "class"]).indices.items():
        is_nested[rows] = is_covered[rows].any() or (
            is_larger[rows].any() and _is_nearly_inside(polygons[inner], polygons[outers[rows]])
        )
    pairs = pairs[is_nested]

    # An island in the pond has the forest's class, but the pond must not be cut out of it.
    reversed_pairs = pd.MultiIndex.from_frame(pairs[["outer", "inner"]])
    is_mutual = pd.MultiIndex.from_frame(pairs[["inner", "outer"]]).isin(reversed_pairs)
    return pairs[pairs["is_larger"] | ~is_mutual]


def _is_nearly_inside(inner: "Polygon", outers: np.ndarray) -> bool:
    """Return whether only a small part of `inner` protrudes from the union of `outers`."""
    import shapely

    shared_area = shapely.union_all(shapely.intersection(outers, inner)).area
    # Two nearly identical outlines protrude from each other alike, so neither is the inner one.
    outer_protrusion = shapely.area(outers).sum() - shared_area
    return inner.area - shared_area <= _MAX_PROTRUSION * min(inner.area, outer_protrusion)


def _tabulate_mixed_pixels(
    polygons: np.ndarray,
    classes: np.ndarray,
    centre_runs: PixelRuns,
    small_polygon_runs: PixelRuns,
    shape: Shape,
) -> pd.DataFrame:
    """Tabulate the classes of each pixel in which the class at the centre may not be the largest.

    The table has the columns "pixel", "class", "fraction" and "priority".
    """
    centre_index = RunIndex(centre_runs, shape)
    small_polygon_pixels = np.unique(small_polygon_runs.starts)
    small_polygons = Coverage(small_polygon_runs, np.zeros(len(small_polygon_runs)))
    tables = [_tabulate_coverage(small_polygons).assign(priority=_HAS_SMALL_POLYGON)]
    for coverage in iterate_coverage(polygons, classes, shape):
        minorities = coverage.runs[coverage.fractions <= _HALF_PIXEL]
        contains_centre = centre_index.contains(minorities.owners, minorities.starts)
        mixed_pixels = np.union1d(minorities.starts[contains_centre], small_polygon_pixels)
        table = _tabulate_coverage(coverage.sample_pixels(mixed_pixels))
        tables.append(table.assign(priority=_OVERLAPS_PIXEL))
    table = pd.concat(tables).rename(columns={"owner": "class"})
    table = table.groupby(["pixel", "class"], as_index=False).max()
    contains_centre = centre_index.contains(table["class"].to_numpy(), table["pixel"].to_numpy())
    table.loc[contains_centre, "priority"] = _CONTAINS_CENTRE
    return table


def _tabulate_coverage(coverage: Coverage) -> pd.DataFrame:
    """Return one-pixel runs as a table with the columns "pixel", "owner" and "fraction"."""
    runs = coverage.runs
    return pd.DataFrame(
        {"pixel": runs.starts, "owner": runs.owners, "fraction": coverage.fractions}
    )


def _select_largest_classes(
    table: pd.DataFrame, selected_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted pixels of a table of mixed pixels, and the class index of each."""
    pixels, starts, groups = np.unique(table["pixel"], return_index=True, return_inverse=True)
    classes, priorities = table["class"].to_numpy(), table["priority"].to_numpy()
    fractions = table["fraction"].to_numpy()
    is_selected = classes < selected_count

    def find_maxima(scores: np.ndarray) -> np.ndarray:
        return scores >= np.maximum.reduceat(scores, starts)[groups] - _AREA_TOLERANCE

    def count_by_pixel(mask: np.ndarray) -> np.ndarray:
        return np.bincount(groups[mask], minlength=len(pixels))

    # In a mostly empty pixel, the fringe of a polygon does not displace a small polygon.
    is_mostly_covered = np.bincount(groups, fractions)[groups] > _HALF_PIXEL
    scores = np.where(is_mostly_covered | (priorities > _OVERLAPS_PIXEL), fractions, -1)
    has_selected_majority = count_by_pixel(is_selected & (fractions > _HALF_PIXEL)) > 0
    scores[has_selected_majority[groups] & ~is_selected] = -1
    is_best = find_maxima(scores)
    is_best = find_maxima(np.where(is_best, priorities, -1))

    winners = np.minimum.reduceat(np.where(is_best, classes, selected_count), starts)
    winners[winners >= selected_count] = NO_OWNER
    is_tie = count_by_pixel(is_selected & is_best & find_maxima(priorities)) > 1
    is_overlap = count_by_pixel(is_selected & (fractions > _HALF_PIXEL)) > 1
    winners[is_tie | is_overlap] = SEVERAL_OWNERS
    return pixels, winners.astype(np.int32)


def _average_by_area(
    geometries: np.ndarray, footprints: Footprints, values: np.ndarray, shape: Shape
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels of polygons smaller than a pixel, and their area-weighted mean values."""
    import shapely

    polygon_runs = footprints.centre_runs + footprints.small_polygon_runs
    is_subpixel = shapely.area(geometries) < 1 - _AREA_TOLERANCE
    pixels = polygon_runs[is_subpixel[polygon_runs.owners]].list_pixels()
    if not len(pixels):
        return pixels, np.zeros(0)

    touched_runs = footprints.touched_runs.merge_overlaps(shape)
    touched = Coverage(touched_runs, np.ones(len(touched_runs)))
    sums, weights = np.zeros(len(pixels)), np.zeros(len(pixels))
    polygons, owners = extract_valid_polygons(geometries)
    for coverage in chain([touched], iterate_coverage(polygons, owners, shape)):
        sample = coverage.sample_pixels(pixels)
        indexes = pixels.searchsorted(sample.runs.starts)
        np.add.at(sums, indexes, sample.fractions * values[sample.runs.owners])
        np.add.at(weights, indexes, sample.fractions)
    has_area = weights > _AREA_TOLERANCE
    return pixels[has_area], sums[has_area] / weights[has_area]


def _sum_over_ranges(
    starts: np.ndarray, stops: np.ndarray, weights: np.ndarray, size: int
) -> np.ndarray:
    """Return, for each index below `size`, the sum of the weights of the ranges that contain it.

    The ranges are inserted into a segment tree. Unlike a cumulative sum of differences, this never
    subtracts, so a large weight leaves no rounding error outside its range.
    """
    levels = []
    while len(starts):
        node_sums = np.zeros(size)
        has_odd_start, has_odd_stop = starts % 2 == 1, stops % 2 == 1
        np.add.at(node_sums, starts[has_odd_start], weights[has_odd_start])
        np.add.at(node_sums, stops[has_odd_stop] - 1, weights[has_odd_stop])
        levels.append(node_sums)
        starts, stops, size = (starts + 1) // 2, stops // 2, (size + 1) // 2
        is_nonempty = starts < stops
        starts, stops, weights = starts[is_nonempty], stops[is_nonempty], weights[is_nonempty]
    sums = np.zeros(size)
    for node_sums in reversed(levels):
        sums = node_sums + sums.repeat(2)[: len(node_sums)]
    return sums
