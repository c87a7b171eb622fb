"""Telling labels that were masked, and keep their class names, from labels that were recoded.

xarray copies attrs through both `labels.where(mask)` and `labels - 1`, and the resulting codes do
not show which it was. So the labels are compared with the original codes, pixel by pixel.
"""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import GeohsiError
from ..core.legend import Legend, get_label_nodata, get_original_codes, has_class, is_derived


def get_valid_legend(labels: xr.DataArray, present_codes: np.ndarray) -> Legend:
    """Return the legend of `labels`, or an empty one if their codes have changed meaning.

    Parameters
    ----------
    labels
        Class codes, with the attrs of the labels that they may have been computed from.
    present_codes
        The distinct codes of the labelled pixels.
    """
    legend = Legend.from_attrs(labels.attrs)
    transitions = _count_transitions(labels)
    if transitions is None:
        # A shift or a merge of classes would have changed the set of codes.
        is_valid = not is_derived(labels) or set(present_codes) == set(legend.codes)
        return legend if is_valid else Legend.from_codes(())

    was_labelled = transitions["old"] != legend.nodata
    relabelled = transitions[was_labelled]
    is_changed = relabelled["old"] != relabelled["new"]
    if is_derived(labels):
        is_valid = not is_changed.any() and (len(relabelled) > 0 or transitions.empty)
    else:
        # Changed in place: `labels -= 1` recodes, but correcting part of a class does not.
        margins = relabelled["count"].where(is_changed, -relabelled["count"])
        is_valid = not (margins.groupby(relabelled["new"]).sum() > 0).any()
    if is_valid:
        return legend

    background_codes = set(transitions["new"][~was_labelled]) - set(relabelled["new"])
    if is_changed.any() and background_codes:
        raise GeohsiError(
            f"Arithmetic on the labels turned their nodata, {legend.nodata}, into the class "
            f"{min(background_codes):g}. Mask the unlabelled pixels first, as in "
            f"labels.where(labels != {legend.nodata}), and name the new codes with "
            "geohsi.with_legend."
        )
    return Legend.from_codes(())


def _count_transitions(labels: xr.DataArray) -> pd.DataFrame | None:
    """Return the "count" of labelled pixels by "old" and "new" code, or None if that is unknown."""
    original = get_original_codes(labels)
    if original is None or set(original.dims) != set(labels.dims):
        return None
    if original.chunks and not is_derived(labels):
        return None  # loading or slicing lazy labels does not justify computing them again
    original = _select_same_pixels(original, labels)
    if original is None:
        return None

    nodata = get_label_nodata(labels)
    if not (original.chunks or labels.chunks):
        return _count_in_block(original.to_numpy(), labels.to_numpy(), nodata)
    new = da.asarray(labels.data, name=False)
    old = da.asarray(original.data, name=False).rechunk(new.chunks)
    blocks = zip(old.to_delayed().flat, new.to_delayed().flat, strict=True)
    tasks = [dask.delayed(_count_in_block)(*pair, nodata) for pair in blocks]
    return pd.concat(dask.compute(*tasks), ignore_index=True)


def _select_same_pixels(original: xr.DataArray, labels: xr.DataArray) -> xr.DataArray | None:
    """Return `original` cropped and ordered like `labels`, or None if it lacks some pixels."""
    for dim in labels.dims:
        index, original_index = labels.get_index(dim), original.get_index(dim)
        if index.equals(original_index):
            continue
        if dim not in labels.indexes or not original_index.is_unique:
            return None
        positions = original_index.get_indexer(index)
        if (positions < 0).any():
            return None
        original = original.isel({dim: positions})
    return original.transpose(*labels.dims)


def _count_in_block(old: np.ndarray, new: np.ndarray, nodata: float) -> pd.DataFrame:
    """Count the pairs of codes at the pixels where `new` has a class."""
    is_labelled = has_class(new, nodata)
    pairs = pd.DataFrame({"old": old[is_labelled], "new": new[is_labelled]})
    return pairs.value_counts(sort=False).reset_index()
