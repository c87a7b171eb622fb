"""Which labels can test a map, and the weights of a validation sample on any map."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ..core.errors import GeohsiError
from ..grid import Grid
from ..labels.points import NO_STRATUM, get_stratum_area_fractions
from ..labels.samples import LabelledPixels
from .area_estimation import StratifiedSample

_MIN_COMPLETE_FRACTION = 0.999  # of the area; a spreadsheet may round the fractions of the strata


def locate_test_labels(labels: Any, map: xr.DataArray) -> LabelledPixels:
    """Return the labelled pixels of `map`. A validation point is one pixel on any grid."""
    if not get_stratum_area_fractions(labels) or "sample" in map.dims:
        return LabelledPixels.from_scene_or_empty(labels, map)
    label_grid, map_grid = Grid.from_xarray(labels), Grid.from_xarray(map)
    if label_grid.transform is None or map_grid.transform is None:
        return LabelledPixels.from_scene_or_empty(labels, map)
    # Resampling would turn one point into several, or merge several into one.
    points = LabelledPixels.from_scene_or_empty(labels, labels)
    columns, rows = label_grid.transform_pixels(map_grid, points.columns + 0.5, points.rows + 0.5)
    height, width = map_grid.shape
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return replace(
        points[is_inside], rows=rows[is_inside].astype(int), columns=columns[is_inside].astype(int)
    )


def select_test_labels(
    parts: Sequence[LabelledPixels], labels: Sequence[Any]
) -> tuple[list[LabelledPixels], tuple[str, ...]]:
    """Return those pixels of each map's `labels` that can test it, and caveats for the report."""
    is_sampled = [part.design_strata != NO_STRATUM for part in parts]
    is_stratified = any(flags.any() for flags in is_sampled)
    is_kept = is_sampled if is_stratified else [~part.is_suggested for part in parts]
    if not any(flags.any() for flags in is_kept):
        raise GeohsiError(
            "All labels are suggested points. Those are selected for training and are not a random "
            "sample, so they cannot measure accuracy. Label the points of "
            "geohsi.sample_validation_points instead."
        )

    caveats = []
    if excluded_count := sum(int((~flags).sum()) for flags in is_kept):
        reason = "are not in the validation sample" if is_stratified else "are suggested points"
        caveats.append(f"Left out: {excluded_count:,} labelled pixels {reason}.")
    if is_stratified:
        if any(part.quantity for part in parts):
            caveats.append("The errors of values are not weighted by the areas of the strata.")
        if any(array.attrs.get("features_without_class") for array in labels):
            caveats.append(
                "Some points have no label. The estimates hold if those were skipped at random or "
                "are the last rows, and not if they were hard to label or lie in one area."
            )
    selected = [part[flags] for part, flags in zip(parts, is_kept, strict=True)]
    return selected, tuple(caveats)


def weight_by_design(
    true: np.ndarray,
    mapped: np.ndarray,
    stratum_codes: np.ndarray,
    labels: Sequence[xr.DataArray],
    map_area: float,
) -> StratifiedSample:
    """Weight a validation sample for another map than the one that was stratified.

    Parameters
    ----------
    true, mapped, stratum_codes : ndarray of shape (n_test_pixels,)
        The class indexes and the stratum of each labelled point at which that map has a class.
    labels
        All labels of the sample, in one or more tiles.
    map_area
        The area that the map classifies, which must lie within that of the stratified map.
    """
    design = labels[0]["stratum"].attrs
    is_sampled = np.array(design["sample_sizes"]) > 0
    codes, sizes = (np.array(design[name])[is_sampled] for name in ("codes", "sample_sizes"))
    fractions_by_code = get_stratum_area_fractions(labels[0])
    fractions = np.array([fractions_by_code[code] for code in codes])
    # The sum is lower if all rows of a stratum were deleted.
    total_fraction = sum(fractions_by_code.values())
    if total_fraction > _MIN_COMPLETE_FRACTION:
        fractions /= total_fraction
    sample = StratifiedSample(true, mapped, codes.searchsorted(stratum_codes), fractions, sizes)
    return sample.scale_to(map_area * fractions.sum())
