"""The projections that recipes name, from a scene's bands to a network's channels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...core.errors import build_argument_error
from ...networks.recipes import Recipe
from ...spectral.projection import Projection
from ...spectral.statistics import Moments
from ..options import FitPlan

_COMPONENT_COUNT, _MNF_COMPONENT_COUNT = 30, 100
# CNN3D's first layer has a kernel of 3 and a stride of 5 along the channels.
_STRIDED_CHANNEL_COUNT = 38
_STRIDED_CHANNELS = np.flatnonzero(np.arange(_STRIDED_CHANNEL_COUNT) % 5 < 3)


def fit_spectral_projection(
    plan: FitPlan,
    moments: Moments,
    differences: Moments,
    read_components: Callable[[Projection], tuple[np.ndarray, np.ndarray]],
) -> Projection:
    """Fit the projection of the plan's recipe, or the one that ``components=`` asks for.

    Parameters
    ----------
    plan
        Gives the recipe and the options.
    moments, differences
        The statistics of the spectra, and of the differences between neighbouring pixels.
    read_components
        Returns the projections of some labels, and their class indexes. Only LDA calls it.
    """
    method, components = plan.recipe.channels, plan.options.components
    if method == "mnf":
        count = _MNF_COMPONENT_COUNT if components == "auto" else components
        return Projection.fit_mnf(moments, differences, count)
    if components is None or (method, components) == ("standardised", "auto"):
        return Projection.fit_standardization(moments)
    if components != "auto":
        return Projection.fit_pca(moments, components)
    if method == "pca":
        return Projection.fit_pca(moments, _COMPONENT_COUNT)
    if method == "rescaled":
        mean = np.full_like(moments.mean, moments.mean.mean())
        return Projection(moments.bands, mean, 1 / (moments.maximum.max() - mean))
    if method not in ("lda", "strided_lda"):
        raise build_argument_error("channels", "one of the values that Recipe documents", method)

    mnf = Projection.fit_mnf(moments, differences, _MNF_COMPONENT_COUNT)
    if method == "lda":
        return mnf.fit_lda(moments, *read_components(mnf), _COMPONENT_COUNT)
    lda = mnf.fit_lda(moments, *read_components(mnf), len(_STRIDED_CHANNELS))
    weights = np.zeros((_STRIDED_CHANNEL_COUNT, len(lda.bands)))
    weights[_STRIDED_CHANNELS[: len(lda)]] = lda.weights
    return replace(lda, weights=weights)


def fit_lidar_projection(recipe: Recipe, moments: Moments) -> Projection:
    """Fit the scaling of the LiDAR layers that the recipe names."""
    if recipe.lidar == "raw":
        return Projection(moments.bands, np.zeros_like(moments.mean), np.ones_like(moments.mean))
    return Projection.fit_standardization(moments)
