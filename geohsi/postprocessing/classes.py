"""From probabilities to classes and their uncertainty, and renaming the classes of a map."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import Argument, GeohsiError, get_option
from ..core.legend import Colors, Legend, drop_inherited_legend, normalize_class_name
from ..grid import get_spatial_coords
from .opening import get_nodata

_MIN_PROBABILITY = 1e-30  # keeps the logarithm finite


def most_likely(probabilities: xr.DataArray) -> xr.DataArray:
    """Select the most probable class of each pixel, lazily.

    Parameters
    ----------
    probabilities
        ``(label, y, x)`` or ``(label, sample)``, with the class codes in ``label``. The
        probabilities of codes that share a name are added up.

    Returns
    -------
    xarray.DataArray
        Integer codes with the class names and colours. Pixels with NaN probabilities are nodata.
    """
    probabilities = validate_probabilities(probabilities)
    legend = Legend.from_coords(probabilities)
    codes = probabilities.label.to_numpy().astype(legend.dtype)
    select = partial(_select_codes, codes, get_canonical_codes(codes, legend), legend.nodata)
    selected = _reduce_labels(select, probabilities, legend.dtype)
    class_map = legend.build_array(
        selected, probabilities.dims[1:], get_spatial_coords(probabilities)
    )
    if "window" in probabilities.attrs:
        class_map.attrs["window"] = probabilities.attrs["window"]
    return class_map


def uncertainty(probabilities: xr.DataArray, method: str = "entropy") -> xr.DataArray:
    """Compute each pixel's uncertainty, lazily, from 0 (certain) to 1.

    Parameters
    ----------
    probabilities
        ``(label, y, x)`` or ``(label, sample)``.
    method
        ``"entropy"``: the Shannon entropy, divided by its maximum for that number of classes.
        ``"margin"``: 1 minus the difference between the two highest probabilities.

    Returns
    -------
    xarray.DataArray
        Float32 ``(y, x)`` or ``(sample,)``, NaN where the probabilities are NaN.
    """
    measure = get_option("method", method, {"entropy": _compute_entropy, "margin": _compute_margin})
    probabilities = validate_probabilities(probabilities)
    legend = Legend.from_coords(probabilities)
    canonical_codes = get_canonical_codes(probabilities.label.to_numpy(), legend)
    class_count = len(np.unique(canonical_codes))
    if class_count < 2:
        raise GeohsiError(f"probabilities must have at least 2 classes, got {class_count}.")
    measure_block = partial(_measure_uncertainty, measure, canonical_codes)
    values = _reduce_labels(measure_block, probabilities, np.dtype(np.float32))
    coords = get_spatial_coords(probabilities)
    return xr.DataArray(values, coords, probabilities.dims[1:], name=method.lower())


def wrap_probabilities(
    values: Any, legend: Legend, like: xr.DataArray | xr.Dataset, window: int
) -> xr.DataArray:
    """Wrap `values` of shape (label, y, x) or (label, sample) with the coordinates of `like`."""
    dims = ("label", "sample") if "sample" in like.dims else ("label", "y", "x")
    coords = get_spatial_coords(like) | legend.to_coords()
    return xr.DataArray(values, coords, dims, name="probabilities", attrs={"window": window})


def validate_probabilities(probabilities: object) -> xr.DataArray:
    """Return `probabilities` with `label` as the first dimension, or raise if it has none."""
    if isinstance(probabilities, xr.DataArray) and "label" in probabilities.dims:
        return probabilities.transpose("label", ...)
    actual = type(probabilities).__name__
    if isinstance(probabilities, xr.DataArray):
        actual = f"dimensions {probabilities.dims}"
    raise GeohsiError(
        "probabilities must be a DataArray with a label dimension, as .probabilities(model) "
        f"returns, got {actual}."
    )


def get_canonical_codes(codes: np.ndarray, legend: Legend) -> np.ndarray:
    """Replace each of `codes` by the lowest code that has the same name in `legend`."""
    code_by_name: dict[str, int] = {}
    canonical_codes = codes.copy()
    for code, name in zip(legend.codes, legend.names or (), strict=False):
        lowest_code = code_by_name.setdefault(normalize_class_name(name), code)
        if lowest_code != code:
            canonical_codes[codes == code] = lowest_code
    return canonical_codes


def sum_by_class(values: np.ndarray, canonical_codes: np.ndarray) -> np.ndarray:
    """Sum `values` of shape (label, ...) over equal `canonical_codes`, in order of code."""
    classes = np.unique(canonical_codes)
    if np.array_equal(classes, canonical_codes):
        return values
    return np.stack([values[canonical_codes == code].sum(axis=0) for code in classes])


def get_class_name(code: int, legend: Legend) -> str:
    """Return the name of a class, or its code as text if it has none."""
    return legend.display_names[legend.codes.index(code)] if code in legend.codes else str(code)


def build_class_columns(codes: np.ndarray, legend: Legend) -> dict[str, Any]:
    """Return the table columns `class_code` and `class_name` for `codes`, which may be NaN."""
    code_column = pd.Series(codes).astype("Int64")
    names = {code: get_class_name(code, legend) for code in code_column.dropna().unique()}
    name_column = code_column.map(names).astype("str").where(code_column.notna())
    return {"class_code": code_column, "class_name": name_column}


def _reduce_labels(
    function: Callable[[np.ndarray], np.ndarray], probabilities: xr.DataArray, dtype: np.dtype
) -> np.ndarray | da.Array:
    """Apply `function`, which drops the label axis, to each chunk or to the whole array."""
    values = probabilities.data
    if not isinstance(values, da.Array):
        return function(values)
    meta = np.empty((0,) * (values.ndim - 1), dtype)
    return values.rechunk({0: -1}).map_blocks(function, drop_axis=0, meta=meta)


def _select_codes(
    codes: np.ndarray, canonical_codes: np.ndarray, nodata: int, block: np.ndarray
) -> np.ndarray:
    """Return the most probable code within each pixel's most probable class."""
    classes, scores = np.unique(canonical_codes), block
    if len(classes) < len(codes):
        best_classes = classes[sum_by_class(block, canonical_codes).argmax(axis=0)]
        scores = np.where(np.equal.outer(canonical_codes, best_classes), block, -np.inf)
    return np.where(np.isnan(block).any(axis=0), nodata, codes[scores.argmax(axis=0)])


def _measure_uncertainty(
    measure: Callable[[np.ndarray], np.ndarray], canonical_codes: np.ndarray, block: np.ndarray
) -> np.ndarray:
    return measure(sum_by_class(block, canonical_codes)).astype(np.float32)


def _compute_entropy(block: np.ndarray) -> np.ndarray:
    entropy = -(block * np.log(np.maximum(block, _MIN_PROBABILITY, dtype=np.float32))).sum(axis=0)
    return (entropy / np.log(len(block))).clip(0, 1)


def _compute_margin(block: np.ndarray) -> np.ndarray:
    highest = second_highest = np.zeros(block.shape[1:], np.float32)
    for layer in block:
        second_highest = np.maximum(second_highest, np.minimum(highest, layer))
        highest = np.maximum(highest, layer)
    return 1 - highest + second_highest


def with_legend(
    map: xr.DataArray,
    classes: xr.DataArray | Mapping[int, str] | None = None,
    *,
    colors: Colors = None,
) -> xr.DataArray:
    """Convert an array of codes to a class map, lazily if it is lazy.

    The result of masking or arithmetic has no legend, since the codes may have changed meaning.

    Parameters
    ----------
    map
        Class codes. NaN, the array's nodata and the legend's nodata mark missing pixels, and any
        other value outside the legend is an error.
    classes
        A mapping from codes to names, or a map or labels whose names, colours and nodata to use. By
        default, the legend of `map`.
    colors
        Matplotlib colours for some classes, by name or code, or a list with one for each class.

    Returns
    -------
    xarray.DataArray
        Integer codes with their names and colours.
    """
    if not isinstance(map, xr.DataArray):
        raise GeohsiError(f"map must be a DataArray, got {type(map).__name__}.")
    if map.dtype.kind not in "biuf":
        raise GeohsiError(f"map must hold numeric class codes, got dtype {map.dtype}.")
    legend = _parse_classes(map if classes is None else classes).with_colors(colors)
    values, nodata = map.data, get_nodata(map)
    if nodata is not None and nodata not in (*legend.codes, legend.nodata):
        values = np.where(values == nodata, np.nan, values)
    class_map = legend.build_array(legend.encode_values(values), map.dims, dict(map.coords))
    if "window" in map.attrs:
        class_map.attrs["window"] = map.attrs["window"]
    return class_map


def _parse_classes(classes: object) -> Legend:
    """Return the legend of a map, or of a mapping from codes to names."""
    attrs: Mapping = {}
    actual = repr(classes)
    if isinstance(classes, xr.DataArray):
        attrs, actual = drop_inherited_legend(classes).attrs, "an array without a legend"
    elif isinstance(classes, Mapping) and all(str(code).isdecimal() for code in classes):
        attrs = {"class_codes": classes.keys(), "class_names": classes.values()}
    legend = Legend.from_attrs(attrs)
    if not legend.codes:
        raise GeohsiError(
            Argument("classes", subject=True),
            f" must be a map with a legend, or a mapping such as {{1: 'water'}}, got {actual}.",
        )
    return legend
