"""How much a model's accuracy depends on each group of bands, LiDAR layer or period.

Each input is withheld in turn and imputed from the others. Permuting it instead would create
spectra that no ground has, on which a model fails whichever bands are permuted.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import GeohsiError, GeohsiWarning, check_integer
from ..core.legend import Legend
from ..grid.tiling import select_pixels
from ..labels.grouping import assign_blocks
from ..labels.samples import LabelledPixels, merge_legends
from ..models.modalities import MODALITIES, Source, get_source_kind
from ..models.model import Model, require_model
from ..models.outputs import OutputRequest
from ..models.series.time_steps import CoverageRequirement
from ..models.targets import Classes
from ..runtime.devices import Device
from ..spectral.band_matching import impute_missing_bands
from ..timeseries.series import Series
from .area_estimation import Z_95

_MAX_LABEL_COUNT = 2**15
_MAX_SERIES_VALUES = 2**24
_MIN_GROUP_COUNT = 3  # so that a group has at most half of the bands, which imputation needs
_MAX_TRAINING_FRACTION = 0.5  # of the labels


@dataclass(frozen=True)
class _Ablation:
    """A model and a source from which one input is withheld, and that input's row of the result."""

    model: Model
    source: Source
    name: str
    kind: str
    start: Any = None
    end: Any = None


def compute_band_importance(
    model: Model,
    source: Source,
    labels: Any,
    *,
    group_count: int = 8,
    seed: int = 0,
    device: Device = None,
) -> pd.DataFrame:
    """Measure the accuracy that a model loses without each group of bands, LiDAR layer or period.

    The model is not trained again. Withheld bands are replaced by their linear regression on the
    other bands, a LiDAR layer by its mean, and a period is treated as cloudy. So an input has no
    importance if the others hold the same information.

    Parameters
    ----------
    model
        From `fit`, `adopt` or `load_model`, of classes or of values.
    source
        A scene, cube or table. Only the tiles that hold labels are read.
    labels
        Classes or values that the model was not trained on. At most 32,768 are used.
    group_count
        The number of groups of neighbouring bands of a scene, or of equal periods of a series. The
        bands of a series are withheld one by one.
    seed
        Seeds the selection of labels, if there are too many.
    device
        By default, the first available of CUDA, MPS and CPU.

    Returns
    -------
    pandas.DataFrame
        A row for each input, indexed by its name. ``kind`` is ``"bands"``, ``"lidar"`` or
        ``"period"``, and ``start`` and ``end`` are wavelengths, band numbers or dates.
        ``importance`` is the loss of overall accuracy as a fraction, or the increase in RMSE, and
        ``margin`` is the half-width of its 95 % confidence interval. The attrs hold the ``metric``
        and its ``baseline`` with all inputs.
    """
    kind = get_source_kind(source)
    model = require_model(model, kind)
    target = model.target or model.require_target_type(Classes)
    group_count = check_integer("group_count", group_count, _MIN_GROUP_COUNT)
    pixels = LabelledPixels.from_scene(labels, source)
    if (pixels.quantity is None) != (model.quantity is None):
        actual = "classes" if pixels.quantity is None else f"values of {pixels.quantity}"
        raise GeohsiError(f"The model gives {target}, but the labels are {actual}.")
    pixels = _subsample_labels(pixels, source, check_integer("seed", seed, 0))
    if "sample" not in source.dims:
        _warn_of_training_labels(model, pixels)

    rows, columns, is_table = pixels.rows, pixels.columns, "sample" in source.dims
    if kind == "series":
        source = _read_table(source, model, pixels)
        rows, columns = np.arange(len(pixels)), np.zeros_like(columns)
    request = OutputRequest(target, "codes" if model.legend else "outputs", device=device)
    predictions = _predict_pixels(model, source, request, rows, columns)
    has_data = predictions != model.legend.nodata if model.legend else np.isfinite(predictions)
    if not has_data.any():
        raise GeohsiError(f"The {kind} has no data at any of the {len(pixels):,} labels.")
    pixels, rows, columns = pixels[has_data], rows[has_data], columns[has_data]
    baseline_losses = _compute_losses(predictions[has_data], pixels, model.legend)
    blocks = np.arange(len(pixels)) if is_table else assign_blocks(pixels)

    generate_ablations = _ablate_scene if kind == "scene" else _ablate_series
    request, records = replace(request, check=False), {}
    # The unchanged model has already given any warnings about the source.
    with warnings.catch_warnings(action="ignore", category=GeohsiWarning):
        for ablation in generate_ablations(model, source, group_count):
            predictions = _predict_pixels(ablation.model, ablation.source, request, rows, columns)
            losses = _compute_losses(predictions, pixels, model.legend)
            scores = _compare_losses(losses, baseline_losses, blocks, is_squared=not model.legend)
            records[ablation.name] = (ablation.kind, ablation.start, ablation.end, *scores)

    names = ["kind", "start", "end", "importance", "margin"]
    table = pd.DataFrame(records.values(), pd.Index(records, name="input"), names)
    mean_loss = float(baseline_losses.mean())
    if model.legend:
        table.attrs = {"metric": "overall accuracy", "baseline": 1 - mean_loss}
    else:
        table.attrs = {"metric": "RMSE", "baseline": mean_loss**0.5}
    return table


def _subsample_labels(pixels: LabelledPixels, source: Source, seed: int) -> LabelledPixels:
    """Return a bounded simple random sample, which keeps the proportions of the classes."""
    max_count = _MAX_LABEL_COUNT
    if get_source_kind(source) == "series":
        series_size = source.sizes["time"] * source.sizes.get("band", 1)
        max_count = min(max_count, _MAX_SERIES_VALUES // series_size)
    indexes = np.random.default_rng(seed).permutation(len(pixels))[:max_count]
    return pixels[np.sort(indexes)]


def _warn_of_training_labels(model: Model, pixels: LabelledPixels) -> None:
    """Warn if most labels lie at the positions of the model's stored labels, or the reverse."""
    if model.training_set is None:
        return
    stored = model.training_set.labels
    if np.ptp(stored.scene_indexes):  # positions alone do not identify pixels of several scenes
        return
    stored_keys, keys = (
        set(zip(part.rows.tolist(), part.columns.tolist(), part.targets.tolist(), strict=True))
        for part in (stored, pixels)
    )
    if len(keys & stored_keys) > _MAX_TRAINING_FRACTION * len(keys):
        message = (
            "The model was trained on most of these labels, so the importances describe its fit to "
            "them and not its accuracy. Pass the test labels of geohsi.split_labels."
        )
        warnings.warn(message, GeohsiWarning, stacklevel=3)


def _read_table(source: Any, model: Model, pixels: LabelledPixels) -> xr.DataArray:
    """Return the labelled series in memory, as a table ``(time, band, sample)``."""
    series = Series.from_xarray(source).select_bands(model.preprocessor.bands)
    values = series.read_pixels(pixels.rows, pixels.columns).values
    coords = {"time": series.source.time.to_numpy(), "band": list(series.bands)}
    return xr.DataArray(values, coords, ("time", "band", "sample"))


def _ablate_scene(model: Model, scene: Source, group_count: int) -> Iterator[_Ablation]:
    """Yield models whose projections ignore one group of bands, or one LiDAR layer."""
    preprocessor = model.preprocessor
    spectra, lidar, bands = preprocessor.spectra, preprocessor.lidar, preprocessor.bands
    if bands.wavelength is not None:
        positions, template = bands.wavelength[spectra.bands].round(1), "{} nm"
    else:
        numbers = np.arange(1, bands.count + 1) if bands.numbers is None else bands.numbers
        positions, template = numbers[spectra.bands], "band {}"
    examples = preprocessor.examples - preprocessor.examples.mean(axis=1, keepdims=True)
    for group in np.array_split(np.argsort(positions), min(group_count, len(positions))):
        # Imputation is linear, so imputing the identity matrix gives the matrix that does it.
        identity = np.eye(len(positions))
        identity[group] = np.nan
        imputation = np.nan_to_num(impute_missing_bands(identity, examples))
        projection = replace(spectra, weights=spectra.matrix @ imputation)
        ablated = replace(model, preprocessor=replace(preprocessor, spectra=projection))
        start, end = positions[group[[0, -1]]].tolist()
        name = template.format(_format_range(f"{start:g}", f"{end:g}"))
        yield _Ablation(ablated, scene, name, "bands", start, end)

    for index, layer in enumerate([] if lidar is None else lidar.bands.tolist()):
        weights = lidar.matrix.copy()
        weights[:, index] = 0
        projection = replace(lidar, weights=weights)
        ablated = replace(model, preprocessor=replace(preprocessor, lidar=projection))
        name = "LiDAR" if len(preprocessor.ground_windows) == 1 else f"LiDAR layer {layer + 1}"
        yield _Ablation(ablated, scene, name, "lidar")


def _ablate_series(model: Model, table: Any, group_count: int) -> Iterator[_Ablation]:
    """Yield tables in which one band is imputed, or one period is missing."""
    # A pixel must still get a prediction if the period leaves it too few dates for a map.
    preprocessor = replace(model.preprocessor, coverage=CoverageRequirement())
    model = replace(model, preprocessor=preprocessor)
    for index, band in enumerate(preprocessor.bands if len(preprocessor.bands) > 1 else ()):
        observations = table.to_numpy().swapaxes(0, 1).copy()
        observations[index] = np.nan
        imputed = impute_missing_bands(observations, preprocessor.examples)
        yield _Ablation(model, table.copy(data=imputed.swapaxes(0, 1)), band, "bands")

    dates = table.time.to_numpy().astype("datetime64[D]")
    elapsed_days = (dates - dates[0]).astype(int)
    periods = elapsed_days * group_count // (elapsed_days[-1] + 1)
    for period in np.unique(periods):
        is_withheld = periods == period
        start, end = dates[is_withheld][[0, -1]]
        values = np.where(is_withheld[:, None, None], np.nan, table.to_numpy())
        name = _format_range(str(start), str(end))
        yield _Ablation(
            model, table.copy(data=values), name, "period", pd.Timestamp(start), pd.Timestamp(end)
        )


def _format_range(start: str, end: str) -> str:
    return start if start == end else f"{start} to {end}"


def _predict_pixels(
    model: Model, source: Source, request: OutputRequest, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the model's codes or values at some pixels, computing only their tiles."""
    outputs = MODALITIES[model.kind].predict(source, model, request)[0]
    if outputs.ndim == 1:
        outputs = outputs[:, None]
    return dask.compute(select_pixels(outputs, rows, columns))[0]


def _compute_losses(
    predictions: np.ndarray, pixels: LabelledPixels, legend: Legend | None
) -> np.ndarray:
    """Return 1 for each wrong class, or each squared error. No prediction counts as the mean."""
    if legend is None:
        values = pixels.targets.astype(np.float64)
        return np.square(np.nan_to_num(predictions, nan=values.mean()) - values)
    _, (model_codes, label_codes) = merge_legends([legend, pixels.legend])
    if not np.isin(label_codes, model_codes).any():
        raise GeohsiError("The model and the labels have no class in common.")
    indexes = pd.Index(legend.codes).get_indexer(predictions)
    is_correct = (indexes >= 0) & (model_codes[indexes] == label_codes[pixels.class_indexes])
    return np.where(is_correct, 0.0, 1.0)


def _compare_losses(
    losses: np.ndarray, baseline_losses: np.ndarray, blocks: np.ndarray, *, is_squared: bool
) -> tuple[float, float]:
    """Return the increase in the mean loss or in its root, and the margin of that increase."""
    differences = losses - baseline_losses
    if is_squared:  # a difference of roots is the difference of their squares over their sum
        differences /= max(losses.mean() ** 0.5 + baseline_losses.mean() ** 0.5, 1e-30)
    # Neighbouring labels fail together, so the variance is that between blocks.
    residuals = np.bincount(blocks, differences - differences.mean()) / len(differences)
    if len(residuals) == 1:
        return float(differences.mean()), np.nan
    variance = np.square(residuals).sum() * len(residuals) / (len(residuals) - 1)
    return float(differences.mean()), float(Z_95 * np.sqrt(variance))
