"""SITS-BERT as a member of the temporal ensemble.

This is the only module of gap filling that uses models or torch, and it is imported on demand.
"""

from dataclasses import dataclass
from typing import Self

import dask
import numpy as np

from ..core.errors import GeohsiError, format_list, get_option
from ..models.model import Model, require_model
from ..models.series.pretraining import pretrain_on_sample
from ..models.series.tokens import refine_estimates
from ..networks import freeze_linear_layers
from ..runtime.devices import PRECISIONS, Device, resolve_device
from ..runtime.inference import InferenceSession, run_with_oom_split
from ..runtime.training import TrainingConfig
from .gap_simulation import FillSample
from .series import Series
from .smoothing import WhittakerSmoother
from .temporal_ensemble import Corrector, insert_dates

__all__ = ["Device", "Model", "NetworkCorrector", "check_network_options", "pretrain_model"]

_MAX_NETWORK_PIXEL_COUNT = 384  # a larger series gets a surrogate, fitted on this many pixels
_TASK_PIXEL_COUNT = 48
_MAX_COMPONENT_COUNT = 32
_RIDGE_PENALTY = 0.03
_OUTLIER_DISTANCE_FACTOR = 2  # times the 99th percentile of the sample's squared distances


def check_network_options(
    series: Series,
    sample_values: np.ndarray,
    model: Model | None,
    *,
    check_scale: bool,
    device: Device,
    precision: str,
) -> None:
    """Raise a `GeohsiError` if `model`, `device` or `precision` cannot be used to fill `series`.

    With `check_scale`, the model must also suit the scale of `sample_values` (time, band, pixel).
    """
    get_option("precision", precision, PRECISIONS)
    resolve_device(device)
    if model is None:
        return
    model = require_model(model, "series")
    if model.target is not None:
        raise GeohsiError(
            "model must come from sits.pretrain to fill gaps, but this one was trained on labels."
        )
    band_order = series.find_bands(model.preprocessor.bands)
    if len(band_order) < len(series.bands):
        raise GeohsiError(
            f"The model fills the bands {format_list(model.preprocessor.bands, 20)}, but the "
            f"series has {format_list(series.bands, 20)}. Select the model's bands first."
        )
    if check_scale:
        model.preprocessor.check_scale(sample_values[:, band_order])


def pretrain_model(
    sample: FillSample,
    bands: tuple[str, ...],
    *,
    epochs: int | None,
    seed: int,
    device: Device,
    progress: bool,
) -> Model:
    """Pretrain SITS-BERT on `sample`, as `sits.pretrain` does on a cube."""
    config = TrainingConfig(epochs=epochs, seed=seed, device=device, progress=progress)
    return pretrain_on_sample(sample, bands, config)


@dataclass(frozen=True, eq=False)
class NetworkCorrector:
    """A pretrained network, set up to correct the smoother's estimates of one series.

    Attributes
    ----------
    session : InferenceSession
    band_order : tuple of int
        The indexes of the series' bands, in the order in which the network takes them.
    smoother : WhittakerSmoother
    day_range : tuple of int
        The first and last day of the series.
    """

    session: InferenceSession
    band_order: tuple[int, ...]
    smoother: WhittakerSmoother
    day_range: tuple[int, int]

    @classmethod
    def from_model(
        cls,
        model: Model,
        series: Series,
        smoother: WhittakerSmoother,
        *,
        device: Device,
        precision: str,
    ) -> Self:
        """Set up `model` for the bands and dates of `series`."""
        session = InferenceSession.from_network(
            model.module, device, precision, build=freeze_linear_layers
        )
        band_order = series.find_bands(model.preprocessor.bands)
        return cls(session, band_order, smoother, (series.days[0], series.days[-1]))

    def __call__(
        self, values: np.ndarray, baseline: np.ndarray, is_requested: np.ndarray, days: np.ndarray
    ) -> np.ndarray:
        """Return `baseline` (time, band, pixel), corrected where `is_requested` (time, pixel)."""
        arrays = values[:, self.band_order], baseline[:, self.band_order], is_requested

        def run_network(pixels: np.ndarray) -> np.ndarray:
            inputs, initial, is_query = (array.take(pixels, axis=-1) for array in arrays)
            return refine_estimates(self.session, inputs, initial, is_query, days, self.day_range)

        corrected = run_with_oom_split(run_network, np.arange(values.shape[-1]), axis_count=1)
        corrected = corrected[:, np.argsort(self.band_order)]
        if self.session.network.predicts_residual:
            return self.smoother.temper(baseline, corrected)
        return corrected

    def correct_in_parallel(
        self, values: np.ndarray, baseline: np.ndarray, is_requested: np.ndarray, days: np.ndarray
    ) -> np.ndarray:
        """Return the same as a call, computed as Dask tasks."""
        correct = dask.delayed(self, traverse=False)
        tasks = []
        for start in range(0, values.shape[-1], _TASK_PIXEL_COUNT):
            batch = np.s_[..., start : start + _TASK_PIXEL_COUNT]
            tasks.append(correct(values[batch], baseline[batch], is_requested[batch], days))
        return np.concatenate(dask.compute(*tasks), axis=-1)

    def build_tile_corrector(
        self, sample: FillSample, pixel_count: int, days: np.ndarray, is_corrected: np.ndarray
    ) -> Corrector:
        """Return the network itself for a series of few pixels, and otherwise a linear surrogate.

        `days` includes the sample's days, and `is_corrected` marks those to estimate.
        """
        if pixel_count <= _MAX_NETWORK_PIXEL_COUNT:
            return self
        values = insert_dates(sample.values[..., :_MAX_NETWORK_PIXEL_COUNT], sample.days, days)
        baseline = self.smoother.smooth(values, days)
        is_requested = is_corrected[:, None].repeat(values.shape[-1], axis=1)
        corrected = self.correct_in_parallel(values, baseline, is_requested, days)
        return LinearSurrogate.fit(
            baseline, corrected, days.searchsorted(sample.days), self.smoother
        )


@dataclass(frozen=True, eq=False)
class LinearSurrogate:
    """A principal component regression of the network's corrections on the smoothed series.

    All pixels share their dates, so the corrections vary with a few components. The correction
    fades to zero for a pixel that is unlike any in the sample.

    Attributes
    ----------
    smoother : WhittakerSmoother
    feature_dates : ndarray of shape (date,)
        The indexes of the dates whose bands are the features.
    mean : ndarray of shape (feature, 1)
    components : ndarray of shape (component, feature)
    variances : ndarray of shape (component, 1)
    coefficients : ndarray of shape (time, band, component + 1)
        The last one is the intercept.
    max_squared_distance : float
        The squared Mahalanobis distance from which the correction fades.
    """

    smoother: WhittakerSmoother
    feature_dates: np.ndarray
    mean: np.ndarray
    components: np.ndarray
    variances: np.ndarray
    coefficients: np.ndarray
    max_squared_distance: float

    @classmethod
    def fit(
        cls,
        baseline: np.ndarray,
        corrected: np.ndarray,
        feature_dates: np.ndarray,
        smoother: WhittakerSmoother,
    ) -> Self:
        """Fit to the smoother's and the network's estimates (time, band, pixel) of a sample."""
        pixel_count = baseline.shape[-1]
        compressed = np.nan_to_num(smoother.compress(baseline))
        corrections = np.nan_to_num(smoother.compress(corrected) - compressed)
        features = compressed[feature_dates].reshape(-1, pixel_count)
        mean = features.mean(axis=1, keepdims=True)
        centred = (features - mean).astype(np.float64)

        # There are usually more features than pixels, so the Gram matrix is the smaller one.
        eigenvalues, vectors = np.linalg.eigh(centred.T @ centred)
        kept = np.flatnonzero(eigenvalues > 1e-9 * eigenvalues[-1] + 1e-12)[-_MAX_COMPONENT_COUNT:]
        eigenvalues, vectors = eigenvalues[kept], vectors[:, kept]
        components = (centred @ vectors / np.sqrt(eigenvalues)).T
        slopes = corrections @ vectors / np.sqrt(eigenvalues) / (1 + _RIDGE_PENALTY)
        coefficients = np.concatenate([slopes, corrections.mean(axis=2, keepdims=True)], axis=2)
        squared_distances = np.square(vectors).sum(axis=1) * pixel_count
        return cls(
            smoother,
            feature_dates,
            mean,
            components.astype(np.float32),
            (eigenvalues / pixel_count).astype(np.float32)[:, None],
            coefficients.astype(np.float32),
            float(_OUTLIER_DISTANCE_FACTOR * np.quantile(squared_distances, 0.99) + 1),
        )

    def __call__(
        self, values: np.ndarray, baseline: np.ndarray, is_requested: np.ndarray, days: np.ndarray
    ) -> np.ndarray:
        """Return the corrected `baseline` (time, band, pixel). It needs no other argument."""
        compressed = self.smoother.compress(baseline)
        centred = compressed[self.feature_dates].reshape(-1, baseline.shape[-1]) - self.mean
        scores = np.nan_to_num(self.components @ centred)
        squared_distances = (np.square(scores) / self.variances).sum(axis=0)
        weights = (2 - squared_distances / self.max_squared_distance).clip(0, 1)
        compressed += np.tensordot(
            self.coefficients, np.vstack([scores * weights, weights]), axes=1
        )
        return self.smoother.expand(compressed)
