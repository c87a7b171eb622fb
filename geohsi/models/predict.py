"""Applying a model to a whole scene or series, lazily and tile by tile."""

from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ..core.errors import Argument, GeohsiError, build_argument_error, check_integer
from ..core.values import build_value_array
from ..grid import get_spatial_coords
from ..labels.masks import open_pixel_mask
from ..postprocessing.classes import wrap_probabilities
from ..runtime.devices import Device
from ..runtime.training import is_positive_number
from .modalities import MODALITIES, Source, get_source_kind
from .model import Model, require_model
from .outputs import OutputRequest
from .targets import Classes, Quantity


def probabilities(
    source: Source,
    model: Model,
    *,
    smooth: int = 1,
    max_novelty: float | None = None,
    mask: Any = None,
    check: bool = True,
    device: Device = None,
    precision: str = "float32",
) -> xr.DataArray:
    """Compute the probability of each class at every pixel or sample, lazily.

    A sample of the source is read at the call. Missing bands are interpolated, with a warning, and
    wavelengths that are slightly shifted are resampled to the model's. The default model's
    probabilities tend to uniform where a pixel is unlike every label.

    Parameters
    ----------
    model
        From `fit`, `adopt` or `load_model`.
    smooth
        The odd width in pixels of the filter of `geohsi.smooth`, applied in the same pass.
    max_novelty
        Pixels whose `compute_novelty` exceeds this are nodata. 1 is the usual choice.
    mask
        Pixels are nodata where this boolean array is true, or inside these polygons.
    check
        Reject a source on another scale than the model's, and warn if it is mostly novel.
    device
        By default, the first of CUDA, MPS and CPU that each worker has.
    precision
        ``"tf32"`` (on CUDA), ``"float16"`` and ``"bfloat16"`` trade exactness for speed.

    Returns
    -------
    xarray.DataArray
        Float32 ``(label, y, x)`` or ``(label, sample)``, NaN where there is too little data.
    """
    target = require_model(model, get_source_kind(source)).require_target_type(Classes)
    radius = _get_smoothing_radius(smooth, source)
    request = OutputRequest(target, "outputs", radius, max_novelty, check, device, precision)
    values = _compute_outputs(source, model, request, mask)
    return wrap_probabilities(values, target.legend, source, model.window + 2 * radius)


def classify(
    source: Source,
    model: Model,
    *,
    smooth: int = 1,
    max_novelty: float | None = None,
    mask: Any = None,
    check: bool = True,
    device: Device = None,
    precision: str = "float32",
) -> xr.DataArray:
    """Compute the most likely class of every pixel or sample, lazily.

    Parameters
    ----------
    model, smooth, max_novelty, mask, check, device, precision
        As for `probabilities`.

    Returns
    -------
    xarray.DataArray
        The labels' codes ``(y, x)`` or ``(sample,)``, with their names and colours.
    """
    target = require_model(model, get_source_kind(source)).require_target_type(Classes)
    radius = _get_smoothing_radius(smooth, source)
    request = OutputRequest(target, "codes", radius, max_novelty, check, device, precision)
    codes = _compute_outputs(source, model, request, mask)[0]
    result = target.legend.build_array(codes, _get_pixel_dims(source), get_spatial_coords(source))
    result.attrs["window"] = model.window + 2 * radius
    return result


def predict(
    source: Source,
    model: Model,
    *,
    interval: bool = False,
    max_novelty: float | None = None,
    mask: Any = None,
    check: bool = True,
    device: Device = None,
    precision: str = "float32",
) -> Any:
    """Compute the value at every pixel or sample, lazily, with a model of values.

    Parameters
    ----------
    interval
        Also give a 90 % prediction interval. It comes from the model's held-out errors, and widens
        in proportion to the novelty above 1.
    model, max_novelty, mask, check, device, precision
        As for `probabilities`.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        Float32 ``(y, x)`` or ``(sample,)``. With `interval`, a Dataset of ``prediction``,
        ``lower`` and ``upper``.
    """
    target = require_model(model, get_source_kind(source)).require_target_type(Quantity)
    if interval and not (model.held_out and model.held_out.error_bounds):
        raise GeohsiError(
            Argument("interval", True),
            " needs held-out errors, which the model lacks. Fit it with the default network.",
        )
    kind: Any = "outputs_and_novelty" if interval else "outputs"
    request = OutputRequest(target, kind, 0, max_novelty, check, device, precision)
    outputs = _compute_outputs(source, model, request, mask)

    def wrap_values(values: da.Array, name: str) -> xr.DataArray:
        coords = get_spatial_coords(source, ("prediction", "lower", "upper") if interval else ())
        array = build_value_array(values, _get_pixel_dims(source), coords, name)
        return array.assign_attrs(window=model.window)

    prediction = wrap_values(outputs[0], target.name)
    if not interval or model.held_out is None:
        return prediction
    error_bounds = np.array(model.held_out.error_bounds)
    half_width = da.map_blocks(_compute_half_width, *outputs, bounds=error_bounds, dtype="f4")
    lower = wrap_values(da.maximum(outputs[0] - half_width, target.low), f"{target.name}, lower")
    upper = wrap_values(da.minimum(outputs[0] + half_width, target.high), f"{target.name}, upper")
    return xr.Dataset({"prediction": prediction, "lower": lower, "upper": upper})


def compute_novelty(
    source: Source, model: Model, *, check: bool = True, device: Device = None
) -> xr.DataArray:
    """Compute how unlike the model's training labels every pixel or sample is, lazily.

    The novelty is the Mahalanobis distance to the nearest training label, divided by a distance
    that few held-out labels exceed. It finds new kinds of ground, not errors among known classes.

    Parameters
    ----------
    model, check, device
        As for `probabilities`.

    Returns
    -------
    xarray.DataArray
        Float32 ``(y, x)`` or ``(sample,)``. Above 1, a pixel lies outside the training data.
    """
    model = require_model(model, get_source_kind(source))
    target = model.target or model.require_target_type(Classes)
    request = OutputRequest(target, "novelty", check=check, device=device)
    novelty = _compute_outputs(source, model, request, None)[0]
    return xr.DataArray(novelty, get_spatial_coords(source), _get_pixel_dims(source), "novelty")


def _compute_outputs(source: Source, model: Model, request: OutputRequest, mask: Any) -> da.Array:
    """Return the lazy result ``(layer, y, x)`` or ``(layer, sample)``."""
    if request.max_novelty is not None and not is_positive_number(request.max_novelty):
        raise build_argument_error("max_novelty", "a number over 0", request.max_novelty)
    if request.needs_novelty and model.detector is None:
        raise GeohsiError(
            "The model stores no training labels to measure novelty against, because it was "
            "adopted or comes from an earlier release. Fit it again, or fine-tune it with ",
            Argument("pretrained"),
            ".",
        )
    outputs = MODALITIES[model.kind].predict(source, model, request)
    if mask is None:
        return outputs
    is_masked = da.asarray(open_pixel_mask(mask, source, "mask").data).rechunk(outputs.chunks[1:])
    return da.where(is_masked, request.create_empty_tile(())[0], outputs)


def _get_smoothing_radius(size: int, source: Source) -> int:
    radius = check_integer("smooth", size, odd=True) // 2
    if radius and "sample" in source.dims:
        raise GeohsiError(
            "A table has no neighbouring pixels, so ", Argument("smooth"), " does not apply."
        )
    return radius


def _get_pixel_dims(source: Source) -> tuple[str, ...]:
    return ("sample",) if "sample" in source.dims else ("y", "x")


def _compute_half_width(values: np.ndarray, novelty: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return (np.interp(values, *bounds.T) * np.maximum(novelty, 1)).astype(np.float32)
