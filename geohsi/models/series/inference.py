"""Applying a model to every series of a cube or table, tile by tile."""

from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from ...core.errors import Argument, GeohsiError
from ...grid.tiling import map_tiles
from ...networks import SITSBERT, freeze_linear_layers
from ...networks.discriminant import mix_outputs
from ...networks.encoder import SeriesBlend, SeriesEncoder
from ...networks.student import Student
from ...runtime.devices import Device
from ...runtime.inference import InferenceSession
from ...timeseries.series import Series
from ..model import Model, require_model
from ..options import find_encoder
from ..outputs import OutputRequest, is_largely_novel, warn_if_largely_novel
from .time_steps import CoverageRequirement, StepResampler
from .tokens import compute_embeddings

_SMALL_SAMPLE_PIXELS, _SMALL_SAMPLE_TILES = 512, 2
_BATCH_SIZE = 1024


def embed(
    cube: xr.DataArray,
    model: Model,
    *,
    check: bool = True,
    device: Device = None,
    precision: str = "float32",
) -> xr.DataArray:
    """Compute 128 features for each pixel, lazily: SITS-BERT's mean over its clear dates.

    Parameters
    ----------
    model
        From `sits.pretrain`, or from `fit` with ``network="bert"``. Its bands are selected by name.
    check
        Reject a series on another scale than the model's. This reads a sample at the call.
    device
        By default, the first of CUDA, MPS and CPU that each worker has.
    precision
        ``"tf32"`` (on CUDA), ``"float16"`` and ``"bfloat16"`` trade exactness for speed.

    Returns
    -------
    xarray.DataArray
        Float32 ``(feature, y, x)`` or ``(sample, feature)``; NaN for a pixel that was never clear.
    """
    session = InferenceSession.from_network(
        require_encoder(model), device, precision, freeze_linear_layers
    )
    series = Series.from_xarray(cube).select_bands(model.preprocessor.bands)
    if check:
        _check_sample(series, model)
    features = map_tiles(
        _embed_tile,
        series.values,
        session,
        series.days,
        tiles=series.tiles,
        leading=(SITSBERT.width,),
    )
    return series.wrap_layers(features, "embedding", "feature")


def require_encoder(model: object) -> SeriesEncoder:
    """Return the SITS-BERT in the user's model, or raise an error."""
    if (encoder := find_encoder(require_model(model, "series"))) is None:
        raise GeohsiError(
            f"{model!r} holds no SITS-BERT. Take a model from sits.pretrain, or fit one with ",
            Argument("network", "bert"),
            ".",
        )
    return encoder


@dataclass(frozen=True, eq=False)
class SeriesPredictor:
    """Computes an `OutputRequest` for series on some `days`.

    Attributes
    ----------
    resampler, encoder_session
        Give the time steps and the embeddings, if the model takes them.
    session
        Runs the rest: a ModuleDict of the model's ``module`` and ``detector``.
    """

    days: np.ndarray
    coverage: CoverageRequirement
    resampler: StepResampler | None
    encoder_session: InferenceSession | None
    session: InferenceSession
    estimator: Any
    request: OutputRequest

    @classmethod
    def from_model(
        cls, model: Model, days: np.ndarray, request: OutputRequest
    ) -> "SeriesPredictor":
        """Prepare a model for series on those days."""
        steps, encoder, encoder_session = model.preprocessor.steps, find_encoder(model), None
        device, precision = request.device, request.precision
        if encoder is not None:
            encoder_session = InferenceSession.from_network(
                encoder, device, precision, freeze_linear_layers
            )
        parts: dict[str, Any] = {"module": model.module, "detector": model.detector}
        modules = nn.ModuleDict(parts)
        return cls(
            days,
            model.preprocessor.coverage,
            None if steps is None else steps.build_resampler(days),
            encoder_session,
            InferenceSession.from_network(modules, device, precision),
            model.estimator,
            request,
        )

    def __call__(self, tile: np.ndarray) -> np.ndarray:
        """Return ``(layer, y, x)`` for a tile ``(time, band, y, x)`` with the smoothing halo."""
        values, request = tile.reshape(*tile.shape[:2], -1), self.request
        is_valid = self.coverage.find_covered_pixels(values, self.days)
        scores = np.zeros((request.target.output_count + 1, len(is_valid)), np.float32)
        pixels = np.flatnonzero(is_valid)
        for start in range(0, len(pixels), _BATCH_SIZE):
            batch = pixels[start : start + _BATCH_SIZE]
            scores[:, batch] = self._score_series(values.take(batch, axis=-1)).T
        images = torch.from_numpy(scores).unflatten(1, tile.shape[2:])
        result = request.finish_tile(
            images[:-1], images[-1], torch.tensor(is_valid).view(tile.shape[2:])
        )
        return request.convert_result(result.numpy())

    def _score_series(self, values: np.ndarray) -> np.ndarray:
        """Return ``(pixel, output + 1)``: the probabilities or the value, and then the novelty."""
        inputs = [] if self.resampler is None else [self.resampler(values)]
        if self.encoder_session is not None:
            inputs.append(compute_embeddings(values, self.encoder_session, self.days).T)
        scores = self.session.run(self._evaluate, *inputs)
        if self.estimator is not None and self.request.needs_outputs:
            features = inputs[0].reshape(len(scores), -1)
            scores[:, :-1] = self.request.target.apply_estimator(self.estimator, features)
        return scores

    def _evaluate(self, modules: Any, *inputs: Tensor) -> Tensor:
        request, module, target = self.request, modules["module"], self.request.target
        outputs = inputs[0].new_zeros(len(inputs[0]), target.output_count)
        novelty = outputs[:, :1]
        if isinstance(student := getattr(module, "network", None), Student):
            with torch.autocast(outputs.device.type, enabled=False):
                scores = request.score_with_student(student, student.extract_features(inputs[0]))
            outputs, novelty = scores[:, : target.output_count], scores[:, -1:]
        else:
            if request.needs_novelty:
                novelty = modules["detector"](inputs[0].flatten(1))[:, None]
            if request.needs_outputs and self.estimator is None:
                outputs = _compute_logits(module, *inputs)
        return torch.cat([target.activate(outputs, dim=1), novelty.float()], dim=1)


def predict_series(source: xr.DataArray, model: Model, request: OutputRequest) -> da.Array:
    """Return the lazy result ``(layer, y, x)`` or ``(layer, sample)``."""
    series = Series.from_xarray(source).select_bands(model.preprocessor.bands)
    sample = _check_sample(series, model) if request.check else None
    model.preprocessor.coverage.check_dates(series.days)
    if sample is not None and model.detector is not None and not request.needs_novelty:
        novelty_request = replace(OutputRequest(request.target, "novelty"), device="cpu")
        compute_novelty = SeriesPredictor.from_model(model, series.days, novelty_request)
        if is_largely_novel(compute_novelty(sample[..., None])):
            warn_if_largely_novel(
                compute_novelty(series.draw_sample(0).values[..., None]), "series"
            )
    result = map_tiles(
        _predict_tile,
        series.values,
        SeriesPredictor.from_model(model, series.days, request),
        tiles=series.tiles,
        leading=(request.layer_count,),
        dtype=request.dtype,
        halo=request.smoothing_radius,
        edge="zero",
        fill_value=np.nan,
    )
    return series.drop_table_column(result)


def _check_sample(series: Series, model: Model) -> np.ndarray:
    """Check the scale of a small sample ``(time, band, pixel)``, and return it."""
    values = series.draw_sample(0, _SMALL_SAMPLE_PIXELS, _SMALL_SAMPLE_TILES).values
    try:
        model.preprocessor.check_scale(values)
    except GeohsiError:  # so few tiles may all lie on a lake
        model.preprocessor.check_scale(series.draw_sample(0).values)
    return values


def _compute_logits(module: Any, *inputs: Tensor) -> Tensor:
    """Apply a module to the time steps, to the embeddings, or for a blend to both."""
    if isinstance(module, SeriesBlend) and module.encoder.head is not None:
        logits = [module.discriminant(inputs[0]), module.encoder.head(inputs[1]).float()]
        return mix_outputs(torch.stack(logits), module.mixture_weights)
    if isinstance(module, SeriesEncoder) and module.head is not None:
        return module.head(inputs[0])
    return module(inputs[0])


def _predict_tile(tile: np.ndarray, predictor: SeriesPredictor) -> np.ndarray:
    return predictor(tile)


def _embed_tile(tile: np.ndarray, session: InferenceSession, days: np.ndarray) -> np.ndarray:
    embeddings = compute_embeddings(tile.reshape(*tile.shape[:2], -1), session, days)
    return embeddings.reshape(-1, *tile.shape[2:])
