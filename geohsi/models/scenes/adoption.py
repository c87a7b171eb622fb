"""Making a model from a module that was trained elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import dask
import numpy as np
import xarray as xr
from torch import nn

from ...core.errors import (
    Argument,
    GeohsiError,
    build_argument_error,
    check_integer,
    format_list,
    get_option,
)
from ...core.legend import Legend, validate_class_codes
from ...grid.halos import EDGE_MODES
from ...grid.tiling import select_pixels
from ...spectral.band_matching import BandSet
from ...spectral.projection import Projection, check_component_count
from ...spectral.scene import Scene, SceneArrays
from ...spectral.statistics import Moments, compute_moments
from ..custom_modules import wrap_window_module
from ..model import Model
from ..options import check_window
from ..scale_check import draw_examples
from ..targets import Classes
from .preprocessor import ScenePreprocessor

_SAMPLE_PIXEL_COUNT = 2**13


def adopt(
    scene: Scene,
    module: nn.Module,
    *,
    window: int,
    components: int | None,
    classes: int | Sequence[str] | Sequence[int] | Mapping[int, str] | xr.DataArray,
    edge: str = "zero",
    layout: str | None = None,
    standardise: bool = True,
) -> Model:
    """Make a model from a module that already has its weights. Nothing is trained.

    The bands are preprocessed as research scripts do, with the statistics of all pixels of this
    scene. So adopt the module on the scene that it was trained on; the model then maps others too.

    Parameters
    ----------
    module
        A `torch.nn.Module` that returns logits, or a tuple that starts with them. It is copied.
    window
        The width of its windows, an odd number.
    components
        The number of principal components that it takes, with scikit-learn's signs; or None for
        all bands.
    classes
        Its outputs in order: their number, their names, their codes, or a mapping from codes to
        names. Or labels, whose classes they are.
    edge
        What windows hold beyond the scene: ``"zero"``, ``"reflect"`` or ``"wrap"``.
    layout
        The axes of its input: ``"NCHW"``, ``"N1CHW"`` or ``"N1HWC"``. By default the one that fits.
    standardise
        Give each component, band and LiDAR layer a mean of 0 and a variance of 1. With False,
        components are not whitened, and bands and LiDAR are passed as they are in the scene.

    Returns
    -------
    Model
    """
    if not isinstance(module, nn.Module):
        raise GeohsiError(
            f"Expected an instance of torch.nn.Module with its weights loaded, not {module!r:.80}."
        )
    window, target = check_window(window), Classes(_build_legend(classes))
    edge = get_option("edge", edge, {name: name for name in EDGE_MODES})
    if components is not None:
        components = check_integer("components", components)
    preprocessor = _fit_preprocessor(SceneArrays.from_xarray(scene), components, standardise)
    preprocessor = replace(preprocessor, window=window, edge=edge)
    adapter = wrap_window_module(
        module, window, preprocessor.input_sizes, target, layout, is_trained=True
    )
    return Model(preprocessor.restrict_to_inputs(adapter.input_sizes), adapter, target)


def _fit_preprocessor(
    scene: SceneArrays, component_count: int | None, standardise: bool
) -> ScenePreprocessor:
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(scene.spectra.shape[1:], size=(_SAMPLE_PIXEL_COUNT, 2)).T
    spectra, heights, sample = dask.compute(
        compute_moments(scene.spectra, scene.good_band),
        None if scene.lidar is None else compute_moments(scene.lidar),
        select_pixels(scene.spectra, rows, columns),
    )
    spectra = spectra.drop_constant_bands("the scene")
    if component_count is None:
        projection = _fit_band_scaling(spectra, len(scene.spectra), standardise)
    else:
        check_component_count(component_count, spectra)
        projection = Projection.fit_pca(spectra, component_count)
        if not standardise:
            norms = np.linalg.norm(projection.weights, axis=1, keepdims=True)
            projection = replace(projection, weights=projection.weights / np.where(norms, norms, 1))
    lidar = lidar_range = None
    if heights is not None:
        heights = heights.drop_constant_bands("the LiDAR")
        lidar = _fit_band_scaling(heights, scene.layer_count, standardise)
        lidar_range = np.stack([heights.minimum, heights.maximum])
    return ScenePreprocessor(
        BandSet.from_scene(scene),
        projection,
        lidar,
        lidar_range,
        ground_windows=(0,) * scene.layer_count,
        examples=draw_examples(sample[spectra.bands]),
        is_partial=np.zeros(len(spectra.bands), bool),
        window=1,
        edge="zero",
    )


def _fit_band_scaling(moments: Moments, band_count: int, standardise: bool) -> Projection:
    """Return a channel for each of `band_count` bands. Those of unusable bands are 0."""
    mean, weights = np.zeros_like(moments.mean), np.ones_like(moments.mean)
    if standardise:
        mean, weights = moments.mean, np.sqrt(moments.count / np.diag(moments.scatter))
    if len(weights) < band_count:
        weights = np.eye(band_count)[:, moments.bands] * weights
    return Projection(moments.bands, mean, weights)


def _build_legend(classes: Any) -> Legend:
    if isinstance(classes, xr.DataArray):
        classes = Legend.from_attrs(classes.attrs)
        if len(classes.codes) > 1:
            return classes
    elif isinstance(classes, Integral):
        classes = range(1, check_integer("classes", classes, 2) + 1)
    if isinstance(classes, str | Legend) or not hasattr(classes, "__len__") or len(classes) < 2:
        raise build_argument_error("classes", "a number, or two or more names or codes", classes)
    if all(isinstance(item, str) for item in classes) and not isinstance(classes, Mapping):
        classes = dict(enumerate(classes, 1))
    if not all(isinstance(code, Integral) for code in classes):
        raise build_argument_error("classes", "all names or all integer codes", classes)
    if list(classes) != validate_class_codes(np.array(list(classes)), "classes").tolist():
        raise GeohsiError(
            "The codes of ",
            Argument("classes", subject=True),
            f" must increase, because they name the outputs in order: {format_list(classes)}.",
        )
    return Legend.from_codes(classes, classes if isinstance(classes, Mapping) else None)
