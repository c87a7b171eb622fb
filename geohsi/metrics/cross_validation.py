"""Cross-validation of a model beside a simple baseline, for scenes and series alike."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import (
    Argument,
    GeohsiError,
    GeohsiWarning,
    build_argument_error,
    check_integer,
    format_list,
)
from ..grid import Grid
from ..grid.tiling import select_pixels
from ..labels.grouping import assign_blocks
from ..labels.samples import LabelledPixels, resample_labels
from ..models.fit import Pairs, split_pairs
from ..models.modalities import Source, get_source_kind
from ..models.options import FitOptions, FitPlan
from ..models.targets import create_target
from ..models.trainer import Trainer, get_sample_locations
from .assessment import compute_confusion_matrix
from .baselines import BASELINE_TITLES, get_baseline_name, predict_with_baseline
from .reports import Assessment, ReportReprMixin, ValueAssessment, format_percentages

_CLUSTERS_PER_FOLD = 6


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(ReportReprMixin):
    """A model's accuracy beside a baseline's, on the same folds.

    Attributes
    ----------
    network, baseline
        Reports over all folds, in which every label was tested once. The points of
        `suggest_labels` are a biased sample, so they count only if there are no other labels.
    folds
        For each fold: the numbers of training and test labels, and both overall accuracies, or for
        values both RMSEs.
    predictions
        For each label: its ``source``, ``row``, ``column`` and ``fold``, the given ``label``, the
        network's ``prediction``, the ``baseline``'s, and whether it was ``suggested``. Classes also
        have a ``confidence``.
    grouping
        What was kept together in one fold.
    names
        Descriptions of the ``"network"``, and of the ``"forest"`` or ``"pls"``.
    """

    network: Any  # an Assessment, or a ValueAssessment
    baseline: Any
    folds: pd.DataFrame
    predictions: pd.DataFrame
    grouping: str
    names: dict[str, str]

    @property
    def _reports(self) -> dict[str, Any]:
        return dict(zip(self.names, (self.network, self.baseline), strict=True))

    def to_dataframe(self) -> pd.DataFrame:
        """Return a row for each fold."""
        return self.folds.copy()

    def to_dict(self) -> dict[str, Any]:
        """Return both reports and the folds, in plain types."""
        reports = {name: report.to_dict() for name, report in self._reports.items()}
        folds = self.folds.astype(object).where(self.folds.notna(), None).to_dict("records")
        return {"names": self.names, **reports, "grouping": self.grouping, "folds": folds}

    def to_json(self) -> str:
        """Return `to_dict` as JSON."""
        return json.dumps(self.to_dict(), ensure_ascii=False, allow_nan=False)

    def _format_sections(self) -> list[str | pd.DataFrame]:
        reports, (network, baseline) = self._reports, self.names.values()
        sections = [
            f"The network is {network}. The baseline is {baseline}.",
            f"{len(self.folds)} folds of whole {self.grouping}.",
            pd.DataFrame({name: report.format_headline() for name, report in reports.items()}),
            *self.network.caveats,
        ]
        scores = self.folds[list(reports)]
        if isinstance(self.network, ValueAssessment):
            errors = scores.map("{:.4g}".format).add_suffix(" RMSE")
            return [*sections, self.folds.drop(columns=list(reports)).join(errors)]
        recalls = pd.DataFrame({f"{k} recall": r.per_class.recall for k, r in reports.items()})
        label_counts = self.network.per_class.pixels.rename("labels")
        per_class = pd.concat([label_counts, format_percentages(recalls)], axis=1)
        return [*sections, self.folds.assign(**format_percentages(scores)), per_class]


def cross_validate(
    source: Source | Pairs,
    labels: Any = None,
    *,
    folds: int = 5,
    groups: Any = None,
    block: int | None = None,
    buffer: int | None = None,
    seed: int = 0,
    **options: Any,
) -> CrossValidation:
    """Score a model beside a simple baseline, when labels are too few to hold some out.

    The baseline is a random forest for classes, and partial least squares for values. Each fold
    trains a new model, so this takes `folds` times as long as `fit`.

    Parameters
    ----------
    source, labels
        A scene, cube or table with its labels; or, without `labels`, ``[(source, labels), ...]``.
    folds
        The number of folds. Classes are spread over them as evenly as the groups allow.
    groups
        What must stay together, such as fields: an array ``(y, x)`` of their numbers or, for a
        table, a value for each sample or a coordinate's name. By default, square blocks of a
        scene or cube; whole sources of a list; and for a table, clusters of its coordinates ``x``
        and ``y`` or ``lon`` and ``lat``, or single samples if it has neither.
    block
        The width of a block in pixels, as for `split_labels`.
    buffer
        Labels within this many pixels of a test pixel are not trained on, unless that would leave
        their class without any. By default, half the network's window.
    seed
        Seeds the folds, the model and the baseline.
    **options
        Passed to `geohsi.fit`.

    Returns
    -------
    CrossValidation
    """
    sources, label_arrays = split_pairs(source, labels)
    fit_options = FitOptions.from_keywords(options | {"seed": seed})
    plan = FitPlan.from_options(fit_options, get_source_kind(sources[0]))
    trainer = Trainer.from_sources(sources, label_arrays, plan, allow_pseudo_labels=False)
    pixels, site_pixels = trainer.data.labels, trainer.site_labels
    first_source = sources[pixels.scene_indexes[0]]
    group_ids, grouping = _assign_groups(trainer, first_source, groups, block, folds, seed)
    buffer = plan.spec.window // 2 if buffer is None else check_integer("buffer", buffer, 0)
    if "sample" in first_source.dims:
        buffer = -1
    features, feature_description = trainer.data.read_baseline_features()
    baseline_name = get_baseline_name(pixels)
    is_scored, caveats = _select_scored_labels(pixels)

    predictions = pd.DataFrame(
        {"source": pixels.scene_indexes, "row": pixels.rows, "column": pixels.columns}
    )
    predicted, baseline_predicted = np.zeros((2, len(pixels)), pixels.targets.dtype)
    confidences, fold_numbers, fold_rows = np.zeros(len(pixels)), np.zeros(len(pixels), int), []
    splits = list(_generate_splits(site_pixels, group_ids, folds, buffer, seed))
    for number, (train, test) in enumerate(splits, 1):
        model = trainer.train(train)
        outputs = trainer.predict_labels(model, test)
        predicted[test] = (model.target or create_target(pixels)).decode(outputs)
        confidences[test], fold_numbers[test] = outputs.max(axis=1), number
        baseline_predicted[test] = predict_with_baseline(
            pixels[train], features[train], features[test], seed
        )
        scored = test[is_scored[test]]
        fold_rows.append(
            {
                "train": len(train),
                "test": len(scored),
                "network": _compute_score(pixels[scored], predicted[scored]),
                baseline_name: _compute_score(pixels[scored], baseline_predicted[scored]),
            }
        )

    predictions = predictions.assign(
        fold=fold_numbers,
        label=pixels.targets,
        prediction=predicted,
        baseline=baseline_predicted,
        suggested=pixels.is_suggested,
    )
    if pixels.values is None:
        predictions["confidence"] = confidences
    return CrossValidation(
        _build_report(pixels, predicted, is_scored, caveats),
        _build_report(pixels, baseline_predicted, is_scored, caveats),
        pd.DataFrame(fold_rows, pd.RangeIndex(1, len(splits) + 1)).rename_axis(columns="fold"),
        predictions,
        grouping,
        {
            "network": plan.title,
            baseline_name: f"{BASELINE_TITLES[baseline_name]} on {feature_description}",
        },
    )


def _select_scored_labels(labels: LabelledPixels) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return which labels count in the scores, and caveats for the reports."""
    if labels.is_suggested.all():
        message = (
            "All labels are suggested points, which are not a random sample. These scores compare "
            "the two models, and do not estimate the accuracy of a map."
        )
        warnings.warn(message, GeohsiWarning, stacklevel=3)
        return labels.is_suggested, (message,)
    caveats = []
    if suggested_count := labels.is_suggested.sum():
        caveats.append(f"{suggested_count:,} suggested points were trained on, but not scored.")
    return ~labels.is_suggested, tuple(caveats)


def _generate_splits(
    labels: LabelledPixels, groups: np.ndarray, fold_count: int, buffer: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield training and test indexes. The buffer removes only training labels."""
    from sklearn.model_selection import StratifiedGroupKFold

    fold_count, group_count = check_integer("folds", fold_count, 2), len(np.unique(groups))
    if min(group_count, int(np.bincount(labels.strata).max())) < fold_count:
        raise GeohsiError(
            f"{fold_count} folds cannot be made of {len(labels):,} labels in {group_count} "
            "group(s). Pass fewer folds, or a smaller block."
        )
    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed % 2**32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        splits = [split for split in splitter.split(groups, labels.strata, groups) if len(split[1])]
    for number, (train, test) in enumerate(splits, 1):
        if buffer >= 0:
            is_far = ~labels[train].find_near(labels[test], buffer)
            # A compact class would otherwise vanish from training, and score 0.
            codes = labels.codes[train]
            would_vanish = ~np.isin(codes, codes[is_far]) & is_far.any()
            train = train[is_far | would_vanish]
        if len(np.unique(labels.targets[train])) < 2:
            kind = "classes" if labels.values is None else "values"
            raise GeohsiError(
                f"Fold {number} leaves fewer than two {kind} to train on. Pass more folds, or a "
                "smaller buffer."
            )
        yield train, test


def _assign_groups(
    trainer: Trainer, source: Source, groups: Any, block: int | None, fold_count: int, seed: int
) -> tuple[np.ndarray, str]:
    """Return the group of each label, and the name of the groups."""
    site_labels, labels = trainer.site_labels, trainer.data.labels
    if np.ptp(site_labels.scene_indexes):
        if groups is not None:
            raise GeohsiError(
                Argument("groups"), " does not apply to a list, whose scenes are the groups."
            )
        return site_labels.scene_indexes, "scenes"
    if "sample" not in source.dims:
        labels = site_labels
    if groups is not None:
        group_ids, _ = pd.factorize(_read_groups(groups, labels, source))
        if (group_ids < 0).any():
            raise GeohsiError(f"{(group_ids < 0).sum():,} labels belong to no group.")
        return group_ids, "groups"
    if "sample" not in source.dims:
        return assign_blocks(labels, block), "blocks"
    if (locations := get_sample_locations(source)) is None:
        return labels.rows, "samples"

    from sklearn.cluster import KMeans

    locations = locations[labels.rows]
    cluster_count = min(_CLUSTERS_PER_FOLD * fold_count, len(np.unique(locations, axis=0)))
    return KMeans(cluster_count, random_state=seed % 2**32).fit_predict(locations), "clusters"


def _read_groups(groups: Any, labels: LabelledPixels, source: Source) -> np.ndarray:
    if "sample" not in source.dims:
        if not isinstance(groups, xr.DataArray):
            expected = "a DataArray (y, x), such as open_labels returns"
            raise build_argument_error("groups", expected, groups)
        raster, _ = resample_labels(groups, Grid.from_xarray(source))
        return select_pixels(raster, labels.rows, labels.columns).compute()
    if isinstance(groups, str) and groups not in source.coords:
        raise GeohsiError(
            f"The table has no coordinate {groups!r}: {format_list(source.coords, 20)}."
        )
    values = np.asarray(source[groups] if isinstance(groups, str) else groups)
    if values.shape != (source.sizes["sample"],):
        raise GeohsiError(f"There are {values.size} groups for {source.sizes['sample']} samples.")
    return values[labels.rows]


def _compute_score(labels: LabelledPixels, predicted: np.ndarray) -> float:
    """Return the overall accuracy, or the RMSE; NaN without labels."""
    if len(labels) == 0:
        return np.nan
    if labels.values is None:
        return float(np.mean(predicted == labels.codes))
    return float(np.sqrt(np.mean(np.square(predicted - labels.values))))


def _build_report(
    labels: LabelledPixels, predicted: np.ndarray, is_scored: np.ndarray, caveats: tuple[str, ...]
) -> Assessment | ValueAssessment:
    predicted = predicted[is_scored]
    if labels.quantity is not None:
        observed = labels.targets[is_scored]
        return ValueAssessment(observed, predicted, labels.quantity, caveats=caveats)
    true_classes = labels.class_indexes[is_scored]
    predicted_classes = np.searchsorted(labels.legend.codes, predicted)
    counts = compute_confusion_matrix(true_classes, predicted_classes, labels.legend.display_names)
    return Assessment(counts, caveats=caveats)
