"""Ranking labels by how strongly a model that was fitted without them contradicts them."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..core.errors import Argument, GeohsiError, get_option
from ..labels.points import build_points
from ..labels.samples import LabelledPixels
from ..models.ensemble import LANDMARK_COUNT, fit_ensemble
from ..models.folds import FOLD_COUNT, Folds, find_polygons
from ..models.modalities import Source, get_source_kind
from ..models.options import FitOptions, FitPlan
from ..models.targets import create_target
from ..models.trainer import Trainer
from ..models.training_set import TrainingSet
from ..runtime.devices import Device
from ..runtime.training import seed_torch
from .suggestions import get_class_values

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_MAX_BATCH_LABELS, _MAX_BATCH_SCORES = 2**13, 2**21  # labels, and labels times classes
_SOLE_GROUP_FRACTION = 0.9  # of a class; holding out a larger group would leave too little


def find_label_errors(
    source: Source, labels: Any, *, by: str = "pixel", seed: int = 0, device: Device = None
) -> "GeoDataFrame":
    """Rank labels by how likely they are to be wrong.

    Each label is predicted by the default ensemble, fitted without the label's whole polygon. The
    score is 1 minus the predicted probability of the given class. A high score is a reason to look
    again, not proof: unusual but correct labels score high too.

    Parameters
    ----------
    source, labels
        A scene, cube or table, and its classes, as for `fit`.
    by
        ``"pixel"`` gives a row for each labelled pixel or sample. ``"polygon"`` gives one for each
        connected patch of a class, from the mean probabilities of its pixels.
    seed
        Seeds the folds and the ensemble.
    device
        By default, the first available of CUDA, MPS and CPU.

    Returns
    -------
    geopandas.GeoDataFrame
        Points in order of decreasing ``score``, from 1 to 0, with ``row``, ``column``, the given
        ``label`` and the ``prediction``. A polygon has a point near its centre, and its
        ``pixel_count``. Labels that cannot be tested come last, without a score: a class's only
        label, and those that `fit` would leave out, as on nodata. Labels keep their flag
        ``suggested``, if any has it.
    """
    is_by_polygon = get_option("by", by, {"pixel": False, "polygon": True})
    options = FitOptions(seed=seed, device=device, progress=False)
    plan = FitPlan.from_options(options, get_source_kind(source))
    pixels, is_table = LabelledPixels.from_scene(labels, source), "sample" in source.dims
    if pixels.values is not None:
        raise GeohsiError(
            f"labels must be classes, but are values of {pixels.quantity}. For the held-out "
            "prediction of each value, use geohsi.cross_validate(...).predictions."
        )
    if is_by_polygon and is_table:
        raise GeohsiError("A table has no polygons, so ", Argument("by", by), " does not apply.")

    trainer = Trainer.from_sources([source], [labels], plan)
    usable = trainer.data.labels
    positions = pd.MultiIndex.from_arrays([pixels.rows, pixels.columns])
    indexes = positions.get_indexer(pd.MultiIndex.from_arrays([usable.rows, usable.columns]))
    if is_table:  # the samples of one location, such as several years, share a row
        groups = trainer.site_labels.rows
    else:
        polygons = find_polygons(pixels, np.ones(len(pixels)))
        groups = polygons[indexes]

    probabilities = np.full((len(pixels), len(pixels.legend.codes)), np.nan, np.float32)
    probabilities[indexes] = _predict_held_out(trainer, groups, pixels.legend.codes)
    codes, counts = np.unique(usable.codes, return_counts=True)
    probabilities[np.isin(pixels.codes, codes[counts == 1])] = np.nan
    columns = {}
    if is_by_polygon:
        probabilities = pd.DataFrame(probabilities).groupby(polygons).mean().to_numpy()
        pixels = pixels[_find_central_pixels(pixels, polygons)]
        columns["pixel_count"] = np.bincount(polygons)
    if pixels.is_suggested.any():
        columns["suggested"] = pixels.is_suggested

    scores = 1 - probabilities[np.arange(len(pixels)), pixels.class_indexes]
    predictions = pd.Series(get_class_values(pixels.legend, probabilities.argmax(axis=1)))
    points = build_points(pixels.rows, pixels.columns, source).assign(
        label=get_class_values(pixels.legend, pixels.class_indexes),
        prediction=predictions.convert_dtypes().where(np.isfinite(scores)),
        score=scores,
        **columns,
    )
    return points.sort_values("score", ascending=False, kind="stable", ignore_index=True)


def _predict_held_out(trainer: Trainer, groups: np.ndarray, codes: tuple[int, ...]) -> np.ndarray:
    """Return each label's probabilities ``(label, class)`` of `codes`, with its group held out.

    Many labels are divided into batches that are cross-validated separately, to bound the memory.
    """
    labels, plan = trainer.data.labels, trainer.plan
    rng = np.random.default_rng(plan.options.seed)
    preprocessor = trainer.data.fit_preprocessor(np.arange(len(labels)), plan)
    batch_count = math.ceil(len(labels) / min(_MAX_BATCH_LABELS, _MAX_BATCH_SCORES // len(codes)))
    by_class = np.lexsort([rng.random(len(labels)), labels.codes])
    probabilities = np.zeros((len(labels), len(codes)), np.float32)
    for start in range(batch_count):
        batch = rng.permutation(by_class[start::batch_count])
        inputs = trainer.data.read_inputs(preprocessor, batch, plan)
        samples = TrainingSet(inputs, labels[batch], np.ones(len(batch)))
        class_indexes = np.searchsorted(codes, samples.labels.legend.codes)
        with seed_torch(plan.options.seed, plan.options.torch_device):
            batch_probabilities = _cross_validate(samples, groups[batch], preprocessor, plan, rng)
        probabilities[np.ix_(batch, class_indexes)] = batch_probabilities
    return probabilities


def _cross_validate(
    samples: TrainingSet,
    groups: np.ndarray,
    preprocessor: Any,
    plan: FitPlan,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the default ensemble's held-out probabilities ``(label, class)``."""
    target, device = create_target(samples.labels), plan.options.torch_device
    landmark_count = min(LANDMARK_COUNT, len(samples))
    network = preprocessor.build_discriminant(target.output_count, landmark_count)
    ensemble = fit_ensemble(
        network.to("cpu" if device.type == "mps" else device).eval(),  # MPS lacks float64
        samples,
        target,
        _build_folds(samples.labels.class_indexes, groups, rng),
        np.ones(target.output_count),
        is_teacher=True,
        seed=plan.options.seed,
    )
    return target.activate(ensemble.held_out_outputs, dim=1).cpu().numpy()


def _build_folds(classes: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> Folds:
    """Assign the groups of each class to the folds in turn. A class's sole group is divided."""
    groups = np.unique(np.column_stack([groups, classes]), axis=0, return_inverse=True)[1]
    is_sole = np.bincount(groups)[groups] > _SOLE_GROUP_FRACTION * np.bincount(classes)[classes]
    groups = np.where(is_sole, -1 - np.arange(len(groups)), groups)
    _, first_labels, groups = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort([rng.random(len(first_labels)), classes[first_labels]])
    folds = np.argsort(order)[groups] % FOLD_COUNT
    is_testable = np.bincount(classes)[classes] > 1
    return Folds(folds, groups, is_testable, is_testable, "polygons")


def _find_central_pixels(pixels: LabelledPixels, polygons: np.ndarray) -> np.ndarray:
    """Return the index of the pixel of each polygon that is nearest to its centroid."""
    positions = pd.DataFrame({"row": pixels.rows, "column": pixels.columns})
    offsets = positions - positions.groupby(polygons).transform("mean")
    return (offsets**2).sum(axis=1).groupby(polygons).idxmin().to_numpy()
