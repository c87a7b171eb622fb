"""The `.hsi` and `.sits` accessors. Each method is a function that takes the array first."""

from collections.abc import Callable
from importlib import import_module
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate

import rioxarray  # noqa: F401  (results and examples use its accessor)
import xarray as xr

from .core.errors import GeohsiError


class _LazyPackage:
    """Imports a submodule on attribute access, so that torch loads only when it is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        module = import_module(f"{self._name}.{name}")
        return _LazyPackage(module.__name__) if hasattr(module, "__path__") else module


if TYPE_CHECKING:
    import geohsi.active_learning.suggestions
    import geohsi.models.clustering
    import geohsi.models.fit
    import geohsi.models.predict
    import geohsi.models.scenes.adoption
    import geohsi.models.series.inference
    import geohsi.models.series.pretraining
    import geohsi.segmentation.crowns
    import geohsi.segmentation.objects
    import geohsi.spectral.angles
    import geohsi.spectral.indices
    import geohsi.spectral.projection
    import geohsi.spectral.unmixing
    import geohsi.spectral.windows
    import geohsi.timeseries.change_detection
    import geohsi.timeseries.cloud_detection
    import geohsi.timeseries.composites
    import geohsi.timeseries.extraction
    import geohsi.timeseries.fill_validation
    import geohsi.timeseries.gap_filling
    import geohsi.timeseries.phenology
else:
    geohsi = _LazyPackage("geohsi")


class _Method[**P, R]:
    """Binds a function to the accessor's array, keeping its docstring and typed signature."""

    def __init__(self, get_function: Callable[[], Callable[Concatenate[Any, P], R]]) -> None:
        self._get_function = get_function

    def __get__(self, accessor: "_Accessor | None", owner: type) -> Callable[P, R]:
        function: Any = self._get_function()
        return function if accessor is None else MethodType(function, accessor._get_source())


class _Accessor:
    """The methods that scenes and series share."""

    def __init__(self, obj: xr.Dataset | xr.DataArray) -> None:
        self._obj = obj

    def _get_source(self) -> xr.Dataset | xr.DataArray:
        return self._obj

    fit = _Method(lambda: geohsi.models.fit.fit)
    classify = _Method(lambda: geohsi.models.predict.classify)
    probabilities = _Method(lambda: geohsi.models.predict.probabilities)
    predict = _Method(lambda: geohsi.models.predict.predict)
    compute_novelty = _Method(lambda: geohsi.models.predict.compute_novelty)
    cluster_pixels = _Method(lambda: geohsi.models.clustering.cluster_pixels)
    suggest_labels = _Method(lambda: geohsi.active_learning.suggestions.suggest_labels)
    compute_index = _Method(lambda: geohsi.spectral.indices.compute_index)
    segment_objects = _Method(lambda: geohsi.segmentation.objects.segment_objects)


class SceneAccessor(_Accessor):
    """Operations on a hyperspectral scene."""

    def _get_source(self) -> xr.Dataset | xr.DataArray:
        # Shared functions take an array with a time dimension for a series.
        is_dated_stack = isinstance(self._obj, xr.DataArray) and "time" in self._obj.dims
        return self._obj.swap_dims(time="layer") if is_dated_stack else self._obj

    pca = _Method(lambda: geohsi.spectral.projection.pca)
    windows = _Method(lambda: geohsi.spectral.windows.windows)
    adopt = _Method(lambda: geohsi.models.scenes.adoption.adopt)
    match_spectra = _Method(lambda: geohsi.spectral.angles.match_spectra)
    unmix_spectra = _Method(lambda: geohsi.spectral.unmixing.unmix_spectra)
    segment_crowns = _Method(lambda: geohsi.segmentation.crowns.segment_crowns)


class SeriesAccessor(_Accessor):
    """Operations on a cube `(time, band, y, x)` or a table `(sample, time, band)`."""

    def _get_source(self) -> xr.Dataset | xr.DataArray:
        if "time" not in self._obj.dims:
            raise GeohsiError(
                "Expected a cube (time, band, y, x) or a table (sample, time, band), not "
                f"{self._obj.dims}. Select with lists, as in time=[3], to keep a dimension."
            )
        return self._obj

    screen = _Method(lambda: geohsi.timeseries.cloud_detection.screen)
    pretrain = _Method(lambda: geohsi.models.series.pretraining.pretrain)
    reconstruct = _Method(lambda: geohsi.timeseries.gap_filling.reconstruct)
    validate = _Method(lambda: geohsi.timeseries.fill_validation.validate)
    embed = _Method(lambda: geohsi.models.series.inference.embed)
    extract = _Method(lambda: geohsi.timeseries.extraction.extract)
    compute_composite = _Method(lambda: geohsi.timeseries.composites.compute_composite)
    extract_phenology = _Method(lambda: geohsi.timeseries.phenology.extract_phenology)
    detect_changes = _Method(lambda: geohsi.timeseries.change_detection.detect_changes)


# Used as decorators, these untyped functions would hide the classes from type checkers.
xr.register_dataset_accessor("hsi")(SceneAccessor)
xr.register_dataarray_accessor("hsi")(SceneAccessor)
xr.register_dataarray_accessor("sits")(SeriesAccessor)
