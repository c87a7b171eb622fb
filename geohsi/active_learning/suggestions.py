"""Selecting the pixels whose labels would improve a map most.

This is diverse mini-batch active learning (Zhdanov 2019, arXiv:1901.05954): k-means on the most
uncertain pixels, weighted by their uncertainty, with one pixel taken from each cluster.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import dask.array as da
import numpy as np
import pandas as pd

from ..core.errors import Argument, GeohsiError, build_argument_error, check_integer
from ..core.legend import Legend
from ..grid.tiling import select_pixels
from ..labels.grouping import Sites
from ..labels.points import build_points
from ..labels.samples import LabelledPixels
from ..models.clustering import (
    SAMPLE_SIZE,
    FeatureSample,
    compute_feature_layers,
    fit_kmeans,
    open_tiled_mask,
)
from ..models.modalities import MODALITIES, Source, get_source_kind
from ..models.model import Model, require_model
from ..models.outputs import OutputRequest
from ..models.targets import Classes
from ..models.trainer import compute_site_ids, group_colocated_samples
from ..runtime.devices import Device

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

MAX_SUGGESTION_COUNT = 2000

_SHORTLIST_FRACTION = 0.25  # of the sample, which is clustered
_MIN_PIXELS_PER_CLUSTER = 3
_UNCERTAINTY_POWER = 2
_EXPLORATION_FRACTION = 0.1  # of the points, which go to novel pixels if there are enough
_HETEROGENEITY_PENALTY = 1.0  # the logarithm of a factor on the distance to a cluster's centre


@dataclass(frozen=True)
class _Predictions:
    """A model's `outputs` ``(pixel, output)`` and `novelty`, which is NaN without a detector."""

    outputs: np.ndarray
    novelty: np.ndarray

    @classmethod
    def compute(
        cls, source: Source, model: Model, sample: FeatureSample, check: bool, device: Device
    ) -> Self:
        """Apply `model` to the tiles that hold the pixels of `sample`."""
        target = model.target or model.require_target_type(Classes)
        kind: Any = "outputs" if model.detector is None else "outputs_and_novelty"
        request = OutputRequest(target, kind, check=check, device=device)
        layers = MODALITIES[model.kind].predict(source, model, request)
        layers = layers[..., None] if "sample" in source.dims else layers
        values = select_pixels(layers, sample.rows, sample.columns).compute().T
        if model.detector is None:
            return cls(values, np.full(len(values), np.nan, np.float32))
        return cls(values[:, :-1], values[:, -1])

    def __getitem__(self, index: np.ndarray) -> Self:
        return type(self)(self.outputs[index], self.novelty[index])

    @property
    def uncertainty(self) -> np.ndarray:
        """One less the margin between the two best classes; for values, the rank of the novelty."""
        if self.outputs.shape[1] == 1:
            return _compute_ranks(np.nan_to_num(self.novelty))
        second, first = np.sort(self.outputs, axis=1)[:, -2:].T
        return 1 - (first - second)

    def to_columns(self, legend: Legend | None) -> dict[str, np.ndarray]:
        """Return the columns that describe the predictions."""
        if legend is None:
            return {"prediction": self.outputs[:, 0], "novelty": self.novelty}
        return {
            "prediction": get_class_values(legend, self.outputs.argmax(axis=1)),
            "confidence": self.outputs.max(axis=1),
            "novelty": self.novelty,
        }


def suggest_labels(
    source: Source,
    count: int,
    *,
    model: Model | None = None,
    candidates: Any = None,
    seed: int = 0,
    check: bool = True,
    device: Device = None,
) -> "GeoDataFrame":
    """Select the pixels or samples to label next.

    Without a model, the points are typical pixels of `count` clusters. With one, they are diverse
    pixels that it is unsure of, and a tenth are pixels unlike all of its labels, where a missing
    class would be. Pixels inside objects are preferred to those on edges, and pixels of this
    grid that the model was trained on are not suggested again.

    The points are a biased sample. Train on them, but measure accuracy on points from
    `sample_validation_points`.

    Parameters
    ----------
    count
        The number of points, up to 2,000. Rounds of 20 to 50 make the best use of the labels.
    model
        A model fitted to the labels so far.
    candidates
        Where points may lie: a boolean array that is true there, a raster file, or polygons. By
        default, any pixel with data.
    seed
        Seeds the clustering, and the sample of 32,768 candidates that the points are chosen from.
    check, device
        As for `probabilities`.

    Returns
    -------
    geopandas.GeoDataFrame
        `count` points at pixel centres, with ``row``, ``column``, an empty ``label`` and the flag
        ``suggested``. With a model they also have its ``prediction``, ``confidence`` and
        ``novelty``. For a table, ``row`` is the position of the sample. Fill in ``label``, directly
        or in the file that `write_points` writes, and pass the points to `open_labels`.
    """
    if check_integer("count", count) > MAX_SUGGESTION_COUNT:
        raise build_argument_error("count", f"at most {MAX_SUGGESTION_COUNT:,}", count)
    seed = check_integer("seed", seed, 0)
    if model is not None:
        require_model(model, get_source_kind(source))
    layers = compute_feature_layers(source)
    is_candidate = da.ones(layers.shape[1:], dtype=bool, chunks=layers.chunks[1:])
    if candidates is not None:
        is_candidate = open_tiled_mask(candidates, source, layers, "candidates")
    sample = FeatureSample.draw(layers, is_candidate, SAMPLE_SIZE, seed)
    _check_candidate_count(len(sample), count)

    columns: dict[str, np.ndarray] = {}
    if model is None:
        indexes = _select_representatives(sample, np.ones(len(sample)), count, seed)
    else:
        predictions = _Predictions.compute(source, model, sample, check, device)
        is_usable = np.isfinite(predictions.outputs[:, 0]) & ~_find_labelled(sample, source, model)
        sample, predictions = sample[is_usable], predictions[is_usable]
        _check_candidate_count(len(sample), count)
        indexes = _select_informative(sample, predictions, count, seed)
        columns = predictions[indexes].to_columns(model.legend)
    points = build_points(sample.rows[indexes], sample.columns[indexes], source)
    return points.assign(**columns, suggested=True)


def get_class_values(legend: Legend, class_indexes: np.ndarray) -> np.ndarray:
    """Return what a column of labels holds for each class: its name, or else its code."""
    return np.array(legend.names or legend.codes)[class_indexes]


def _check_candidate_count(candidate_count: int, count: int) -> None:
    if candidate_count < count:
        raise GeohsiError(
            Argument("count", subject=True),
            f" is {count:,}, but only {candidate_count:,} candidates have data and no label.",
        )


def _find_labelled(sample: FeatureSample, source: Source, model: Model) -> np.ndarray:
    """Return which pixels of `sample` are among the training labels that `model` stores."""
    if model.training_set is None:
        return np.zeros(len(sample), bool)
    (site_id,) = compute_site_ids(Sites.from_scenes([source]), [source])
    zeros, stored = np.zeros(len(sample), np.int64), model.training_set.labels
    pixels = LabelledPixels(zeros, sample.rows, sample.columns, zeros, stored.legend)
    pixels = group_colocated_samples(pixels, pixels, [source])
    is_on_site = stored.scene_indexes == site_id
    return np.isin(
        pixels.rows << 32 | pixels.columns, (stored.rows << 32 | stored.columns)[is_on_site]
    )


def _select_informative(
    sample: FeatureSample, predictions: _Predictions, count: int, seed: int
) -> np.ndarray:
    """Return the indexes of `count` pixels: uncertain ones, and then a few novel ones."""
    novel = np.flatnonzero(predictions.novelty > 1)
    novel_count = min(round(_EXPLORATION_FRACTION * count), len(novel) // _MIN_PIXELS_PER_CLUSTER)
    explored = novel[:0]
    if novel_count:
        weights = _compute_ranks(predictions.novelty[novel])
        explored = novel[_select_representatives(sample[novel], weights, novel_count, seed)]

    uncertainty = predictions.uncertainty.astype(np.float64).clip(1e-6)
    ranked = np.argsort(-uncertainty, kind="stable")
    size = max(round(_SHORTLIST_FRACTION * len(sample)), _MIN_PIXELS_PER_CLUSTER * count)
    shortlist = ranked[~np.isin(ranked, explored)][:size]
    weights = (uncertainty[shortlist] / uncertainty[shortlist[0]]) ** _UNCERTAINTY_POWER
    chosen = _select_representatives(sample[shortlist], weights, count - novel_count, seed)
    return np.concatenate([shortlist[chosen], explored])


def _select_representatives(
    sample: FeatureSample, weights: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Return the index of one pixel from each of `count` weighted clusters, heaviest first.

    It is near its cluster's centre, has a high weight, and resembles its neighbours.
    """
    features = sample.features
    centres, clusters = fit_kmeans(features, count, seed, weights)
    distances = np.square(features - centres[clusters]).sum(axis=1)
    penalties = np.exp(_HETEROGENEITY_PENALTY * _compute_ranks(sample.heterogeneity))
    costs = pd.Series(distances * penalties / weights)
    # Identical pixels leave clusters empty, whose points then go to the others' next best pixels.
    ranks = costs.groupby(clusters).rank(method="first")
    return np.lexsort([clusters, ranks])[:count]


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return the rank of each value, as a fraction over 0 and up to 1."""
    return pd.Series(values).rank(pct=True).to_numpy()
