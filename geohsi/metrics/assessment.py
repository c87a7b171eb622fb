"""Accuracy assessment: sampling a map at the test labels and matching their classes."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.array.core import slices_from_chunks
from dask.delayed import Delayed

from ..core.errors import (
    Argument,
    GeohsiError,
    GeohsiWarning,
    check_integer,
    format_list,
    record_warnings,
)
from ..core.legend import ClassNameIndex, Legend, drop_inherited_legend, is_derived
from ..core.provenance import Provenance
from ..core.values import build_value_array, get_quantity
from ..grid import Grid
from ..grid.areas import PixelAreas
from ..grid.tiling import select_pixels
from ..labels.grouping import Sites
from ..labels.points import NO_STRATUM, get_stratum_area_fractions
from ..labels.samples import LabelledPixels, build_no_labels_error
from ..labels.split import DEFAULT_BUFFER_PIXELS
from ..postprocessing.opening import (
    convert_to_values,
    drop_nodata,
    get_nodata,
    has_inherited_zero_nodata,
    validate_codes,
)
from .area_estimation import AreaAdjusted, StratifiedSample
from .reference_labels import locate_test_labels, select_test_labels, weight_by_design
from .reports import Assessment, ValueAssessment

Arrays = xr.DataArray | Sequence[xr.DataArray]

_DEFAULT_WINDOW = 2 * DEFAULT_BUFFER_PIXELS + 1
_AREA_CHUNK_SIZE = 2048
_TRAINING_LABELS_WARNING = (
    "These are the training labels of a split, so the accuracy metrics are optimistic."
)


@dataclass(frozen=True)
class _Sample:
    """One map at its test pixels.

    Attributes
    ----------
    map
        The map, without any legend or nodata that does not apply to it.
    label_legend
        The legend of all its labels, including those on nodata.
    labels, predicted
        The labels on valid pixels, and the map's value at each.
    unmapped_count
        The number of labels on nodata.
    code_areas
        If requested, the area of each code in the whole map. The Series is named after its unit.
    """

    map: xr.DataArray
    label_legend: Legend
    labels: LabelledPixels
    predicted: np.ndarray
    unmapped_count: int
    code_areas: pd.Series | None


def assess(
    map: Arrays,
    labels: Arrays,
    *,
    train: Arrays | None = None,
    window: int | None = None,
    areas: bool = False,
) -> Assessment | ValueAssessment:
    """Compare a class map with labels, or predicted with measured values.

    Classes are matched by name if both sides have names, and otherwise by code. The points of
    `sample_validation_points` are weighted by their strata, as with ``areas=True``, on any map.
    Those of `suggest_labels` are a biased sample, and are left out.

    Parameters
    ----------
    map
        A class map or predicted values, ``(y, x)`` or ``(sample,)``, or a list of them. Without a
        declared nodata, 0 is a class. A lazy map is computed only where there are labels.
    labels
        The test labels or values, or a list with one for each map.
    train
        The training labels, or a list with one for each map. The report then states the fraction
        of test pixels that have a training pixel inside their window.
    window
        The width of that window. By default the model's, or 19 if the map does not record it.
    areas
        Whether to weight every metric by the area of the mapped classes, as a stratified sample
        requires, and to estimate class areas with 95 % confidence intervals (Olofsson et al. 2014).
        This computes the whole map. For classes only.

    Returns
    -------
    Assessment or ValueAssessment
        For classes, the overall and per-class accuracies and the confusion matrix. For values,
        ``rmse``, ``mae``, ``bias`` and ``r2``.
    """
    maps = _validate_maps(map)
    tests = _validate_label_list("labels", labels, map)
    tests = [_validate_label_type(test, array) for array, test in zip(maps, tests, strict=True)]
    trains = [] if train is None else _validate_label_list("train", train, map)
    labelled = [locate_test_labels(test, array) for array, test in zip(maps, tests, strict=True)]
    if not any(labelled):
        raise build_no_labels_error(tests)
    labelled, caveats = select_test_labels(labelled, tests)
    quantity = None
    if any(part.quantity for part in labelled):
        quantity = LabelledPixels.concatenate(labelled).quantity
    if quantity is not None and areas:
        message = f" applies only to classes, but the labels are values of {quantity}."
        raise GeohsiError(Argument("areas", subject=True), message)

    report: Assessment | ValueAssessment
    with record_warnings() as raised_warnings:
        if quantity is None:
            is_stratified = any((part.design_strata != NO_STRATUM).any() for part in labelled)
            samples = _sample_maps(maps, labelled, areas or is_stratified)
            report = _assess_classes(samples, tests)
        else:
            value_maps = [convert_to_values(array, "The map") for array in maps]
            samples = _sample_maps(value_maps, labelled, areas)
            observed = LabelledPixels.concatenate([sample.labels for sample in samples]).targets
            predicted = np.concatenate([sample.predicted for sample in samples])
            report = ValueAssessment(observed, predicted, quantity)

    if trains:
        if window is None:
            window = max(array.attrs.get("window", _DEFAULT_WINDOW) for array in maps)
        window = check_integer("window", window, odd=True)
        report = replace(report, overlap=_compute_overlap(samples, trains, window), window=window)
    label_provenance = _get_provenance(tests)
    if any(getattr(test, "encoding", {}).get("side") == "train" for test in tests):
        label_provenance = label_provenance.with_warnings([_TRAINING_LABELS_WARNING])
    return replace(
        report,
        unmapped=sum(sample.unmapped_count for sample in samples),
        caveats=caveats,
        map=_get_provenance(maps).with_warnings(raised_warnings),
        labels=label_provenance,
        train=_get_provenance(trains),
    )


def compute_confusion_matrix(
    true: np.ndarray, mapped: np.ndarray, titles: Sequence[str]
) -> pd.DataFrame:
    """Return the confusion matrix of `true` and `mapped`, which are indexes into `titles`."""
    class_count = len(titles)
    counts = np.bincount(true * class_count + mapped, minlength=class_count**2)
    rows, columns = pd.Index(titles, name="true"), pd.Index(titles, name="mapped")
    return pd.DataFrame(counts.reshape(class_count, class_count), rows, columns)


def _validate_maps(map: Arrays) -> list[xr.DataArray]:
    maps = list(map) if isinstance(map, Sequence) and not isinstance(map, str) else [map]
    for array in maps:
        if not isinstance(array, xr.DataArray):
            raise GeohsiError(
                f"map must be a DataArray, got {type(array).__name__}. Open a file with "
                "geohsi.open_labels(path, like=scene, unlabelled=None) or geohsi.open_values."
            )
        if array.ndim != (1 if "sample" in array.dims else 2):
            raise GeohsiError(f"map must have dimensions (y, x) or (sample,), got {array.dims}.")
    return maps


def _validate_label_list(parameter: str, labels: Any, map: Arrays) -> Sequence[Any]:
    """Return `labels` as a list with one entry for each map."""
    if isinstance(map, xr.DataArray):
        return [labels]
    if not isinstance(labels, Sequence) or not len(labels) == len(map) > 0:
        actual = len(labels) if isinstance(labels, Sequence) else type(labels).__name__
        raise GeohsiError(
            f"{parameter} must be a non-empty list with one entry for each of the {len(map)} maps, "
            f"got {actual}."
        )
    return labels


def _validate_label_type(labels: Any, map: xr.DataArray) -> Any:
    """Return `labels`, or raise unless they and the map are both classes or both values."""
    map_quantity, label_quantity = get_quantity(map), get_quantity(labels)
    if label_quantity is not None and "class_codes" in drop_inherited_legend(map).attrs:
        raise GeohsiError(f"The map holds classes, but the labels are values of {label_quantity}.")
    if map_quantity is None or label_quantity is not None:
        return labels
    if "sample" not in map.dims or np.asarray(labels).dtype.kind not in "iuf":
        raise GeohsiError(
            f"The map holds values of {map_quantity}, so the labels must be values, not classes."
        )
    # The values of a table may be plain numbers.
    coords = labels.coords if isinstance(labels, xr.DataArray) else {}
    return build_value_array(
        np.asarray(labels, np.float32).ravel(), ["sample"], coords, map_quantity
    )


def _get_provenance(arrays: Sequence[object]) -> Provenance:
    """Return the provenance of the DataArrays only, since class names would pass for paths."""
    return Provenance.from_sources([array for array in arrays if isinstance(array, xr.DataArray)])


def _sample_maps(
    maps: Sequence[xr.DataArray], labelled: Sequence[LabelledPixels], with_areas: bool
) -> list[_Sample]:
    """Compute each map at its labelled pixels, and its class areas, in a single pass."""
    tasks = []
    for array, labels in zip(maps, labelled, strict=True):
        data = array.data[:, None] if array.ndim == 1 else array.transpose("y", "x").data
        area_task = _build_area_task(array) if with_areas else None
        tasks.append((select_pixels(data, labels.rows, labels.columns), area_task))

    samples = []
    for array, labels, (predicted, areas) in zip(maps, labelled, dask.compute(*tasks), strict=True):
        if _is_zero_a_class(array, predicted, labels.legend):
            array = drop_nodata(drop_inherited_legend(array))
        nodata = get_nodata(array)
        is_valid = np.isfinite(predicted) & (predicted != nodata)
        if areas is not None:
            areas = areas[areas.index != nodata]
        unmapped_count = int((~is_valid).sum())
        samples.append(
            _Sample(
                array, labels.legend, labels[is_valid], predicted[is_valid], unmapped_count, areas
            )
        )
    if not any(sample.labels for sample in samples):
        raise GeohsiError("The map is nodata at every labelled pixel.")
    return samples


def _is_zero_a_class(map: xr.DataArray, predicted: np.ndarray, label_legend: Legend) -> bool:
    """Return whether the map is a mask, or was renumbered from 0, despite an inherited nodata."""
    if map.dtype == bool:
        return True
    is_binary = np.isin(predicted[np.isfinite(predicted)], (0, 1)).all()
    return has_inherited_zero_nodata(map) and bool(is_binary or 0 in label_legend.codes)


def _build_area_task(map: xr.DataArray) -> Delayed:
    """Return a task for the area of each code, nodata included, in a Series named by its unit."""
    pixel_areas, codes = PixelAreas.from_grid(Grid.from_xarray(map)), map.transpose("y", "x").data
    if not isinstance(codes, da.Array):
        codes = da.from_array(codes, _AREA_CHUNK_SIZE, name=False)
    # Without optimisation, these tasks share their chunks with those that sample the map.
    blocks = codes.to_delayed(optimize_graph=False).flat
    parts = [
        dask.delayed(partial(_sum_code_areas, pixel_areas, window, get_nodata(map)))(block)
        for block, window in zip(blocks, slices_from_chunks(codes.chunks), strict=True)
    ]
    return dask.delayed(pd.concat)(parts).groupby(level=0).sum().rename(pixel_areas.unit)


def _sum_code_areas(
    pixel_areas: PixelAreas, window: tuple[slice, slice], nodata: float | None, block: np.ndarray
) -> pd.Series:
    is_finite = np.isfinite(block)
    code_indexes, codes = pd.factorize(block[is_finite], sort=True)
    validate_codes(codes[codes != nodata], "The map")
    areas = np.bincount(code_indexes, pixel_areas.compute_window(*window)[is_finite], len(codes))
    return pd.Series(areas, codes.astype(np.float64), float)


def _assess_classes(samples: Sequence[_Sample], tests: Sequence[Any]) -> Assessment:
    """Pool the samples into one confusion matrix, whose classes are matched by name."""
    class_names, true_parts, mapped_parts, area_parts = ClassNameIndex(), [], [], []
    for sample in samples:
        areas = sample.code_areas
        if areas is None and not sample.label_legend.codes:
            continue
        mapped_codes = sample.predicted if areas is None else areas.index.to_numpy()
        mapped_codes = validate_codes(mapped_codes, "The map")
        map_legend, label_legend = _align_legends(
            sample.map, mapped_codes, sample.label_legend, is_pooled=len(samples) > 1
        )
        true_parts.append(_encode_classes(sample.labels.codes, label_legend, class_names))
        mapped_parts.append(_encode_classes(sample.predicted, map_legend, class_names))
        if areas is not None:
            area_parts.append(
                areas.set_axis(_encode_classes(mapped_codes, map_legend, class_names))
            )

    titles = list(class_names.names_by_code.values())
    counts = compute_confusion_matrix(
        np.concatenate(true_parts), np.concatenate(mapped_parts), titles
    )
    if not area_parts:
        return Assessment(counts)
    units = {str(part.name) for part in area_parts}
    if len(units) > 1:
        raise GeohsiError("The maps' areas cannot be added up, since only some maps have a CRS.")
    mapped_areas = np.array([np.bincount(part.index, part, len(titles)) for part in area_parts])
    stratified = _stratify_samples(samples, tests, true_parts, mapped_parts, mapped_areas)
    total_areas = mapped_areas.sum(axis=0)
    return Assessment(
        counts, AreaAdjusted.from_sample(stratified, titles, total_areas, units.pop())
    )


def _stratify_samples(
    samples: Sequence[_Sample],
    tests: Sequence[Any],
    true_parts: Sequence[np.ndarray],
    mapped_parts: Sequence[np.ndarray],
    mapped_areas: np.ndarray,
) -> StratifiedSample:
    """Return the test pixels in their strata. Each argument has one entry for each map."""
    # The tiles of one map share a sampling design, while maps that were sampled separately do not.
    indexes_by_design = defaultdict(list)
    for index, test in enumerate(tests):
        indexes_by_design[tuple(get_stratum_area_fractions(test).items())].append(index)

    parts = []
    for indexes in indexes_by_design.values():
        true = np.concatenate([true_parts[i] for i in indexes])
        mapped = np.concatenate([mapped_parts[i] for i in indexes])
        mapped_codes = np.concatenate([samples[i].predicted for i in indexes])
        strata = np.concatenate([samples[i].labels.design_strata for i in indexes])
        areas = mapped_areas[indexes].sum(axis=0)
        # The stratified map gives exact stratum areas, even if it has since been cropped or masked.
        has_merged_strata = len(np.unique(mapped)) < len(np.unique(strata))
        is_stratified_map = np.array_equal(strata, mapped_codes) and not has_merged_strata
        if is_stratified_map or NO_STRATUM in strata:
            parts.append(StratifiedSample.from_mapped_classes(true, mapped, areas))
        else:
            labels = [tests[i] for i in indexes]
            parts.append(weight_by_design(true, mapped, strata, labels, areas.sum()))
    stratified = StratifiedSample.concatenate(parts)
    if not any(indexes_by_design):  # no sampling design, so no finite population correction
        return stratified
    pixel_areas = [PixelAreas.from_grid(Grid.from_xarray(sample.map)) for sample in samples]
    return replace(stratified, pixel_area=min(areas.lattice.min() for areas in pixel_areas))


def _encode_classes(codes: np.ndarray, legend: Legend, class_names: ClassNameIndex) -> np.ndarray:
    """Return the index of each code's name in `class_names`, to which new names are added."""
    indexes = np.array(
        [class_names.add_name(title) - 1 for title in legend.display_names], dtype=int
    )
    return indexes[np.searchsorted(legend.codes, codes)]


def _align_legends(
    map: xr.DataArray, mapped_codes: np.ndarray, label_legend: Legend, *, is_pooled: bool
) -> tuple[Legend, Legend]:
    """Return legends for the map and the labels in which matching classes have equal names."""
    declared = Legend.from_attrs(map.attrs)
    if is_derived(map):
        _check_codes_agree(declared, label_legend)
        declared = Legend.from_codes(())
    map_legend = declared.select_codes(mapped_codes)
    if not (declared.names and label_legend.names):
        named = declared if declared.names else label_legend
        names = dict(zip(named.codes, named.display_names, strict=True))
        return Legend.from_codes(map_legend.codes, names), Legend.from_codes(
            label_legend.codes, names
        )

    unknown_names = ClassNameIndex(declared.names).find_missing(label_legend.names)
    if len(unknown_names) == len(label_legend.names) and not is_pooled:
        raise GeohsiError(
            f"The map ({format_list(declared.names, 4)}) and the labels "
            f"({format_list(label_legend.names, 4)}) share no class name."
        )
    if unknown_names:
        listed = format_list(unknown_names)
        message = f"The map has no class named {listed}; those labels count as misclassified."
        warnings.warn(message, GeohsiWarning, stacklevel=4)
    return map_legend, label_legend


def _check_codes_agree(inherited: Legend, label_legend: Legend) -> None:
    """Raise if matching a computed map by code would contradict the names that it inherited."""
    inherited_names = ClassNameIndex(
        dict(zip(inherited.codes, inherited.names or (), strict=False))
    )
    for name, code in zip(label_legend.names or (), label_legend.codes, strict=False):
        inherited_code = inherited_names.get_code(name, default=code)
        if inherited_code != code:
            raise GeohsiError(
                f"The map was computed from one in which {name} has code {inherited_code}, but in "
                f"the labels it has code {code}. Name the map's classes with geohsi.with_legend."
            )


def _compute_overlap(samples: Sequence[_Sample], trains: Sequence[Any], window: int) -> float:
    """Return the fraction of test pixels that have a training pixel inside their window."""
    maps = [sample.map for sample in samples]
    sites = Sites.from_scenes(maps)
    train_parts = [
        LabelledPixels.from_scene_or_empty(train, map)
        for train, map in zip(trains, maps, strict=True)
    ]
    train_pixels = sites.to_site_coordinates(LabelledPixels.concatenate(train_parts))
    test_pixels = sites.to_site_coordinates(
        LabelledPixels.concatenate([sample.labels for sample in samples])
    )
    radius = 0 if "sample" in maps[0].dims else window // 2
    return float(test_pixels.find_near(train_pixels, radius).mean())
