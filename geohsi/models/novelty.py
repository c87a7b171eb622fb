"""Fitting the detector of pixels that are unlike every label."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..labels.samples import LabelledPixels
from ..networks.student import NoveltyDetector, PrototypeDistance, compute_uncertainty_factor
from .folds import Folds

_MAX_LABEL_COUNT = 2048
_MAX_DIMENSION_COUNT, _MAX_PROTOTYPE_COUNT = 48, 128
_SHRINKAGE = 0.1  # of the within-class covariance towards its diagonal
_COARSE_DIMENSION_COUNT = 3
_HEIGHT_WEIGHT, _COARSE_WEIGHT = 0.5, 0.8
_THRESHOLD_QUANTILE = 0.965  # of the held-out labels
# A few groups of labels show too little of a class's variety, so the threshold is then raised.
_SMALL_SAMPLE_GROUPS = 3


@dataclass(frozen=True)
class _FittedDistance:
    """A projection ``weights @ x + bias``, its prototypes, and the labels' held-out distances."""

    weights: Tensor
    bias: Tensor
    prototypes: Tensor
    held_out_distances: Tensor

    def copy_to(self, module: PrototypeDistance, scale: Tensor) -> None:
        """Store it in `module`, with all distances multiplied by `scale`."""
        module.projection.weight.copy_(self.weights * scale)
        module.projection.bias.copy_(self.bias * scale)
        module.prototypes.weight.copy_(-2 * self.prototypes * scale)
        module.prototypes.bias.copy_((self.prototypes * scale).square().sum(dim=1))


@torch.no_grad()
def fit_novelty_detector(
    features: Tensor,
    labels: LabelledPixels,
    folds: Folds,
    *,
    subsets: list[tuple[Tensor, int]] | None = None,
    pixel_values: tuple[Tensor, Tensor] | None = None,
    logits: Tensor | None = None,
) -> NoveltyDetector:
    """Fit a detector whose output is 1 at a distance that few held-out labels exceed.

    Parameters
    ----------
    features
        ``(label, feature)`` on the CPU.
    labels
        The labels that the features belong to.
    folds
        A label's distance is measured to the labels of the other folds.
    subsets
        For each fine distance, the indexes of its features and the radius of their context. By
        default there is one, of all features.
    pixel_values
        The labels' spectra and heights, for the coarse distance. By default, the features.
    logits
        The held-out logits, if the detector will be given logits.
    """
    spectra, heights = pixel_values or (features, features[:, :0])
    used = labels.sample_indexes(_MAX_LABEL_COUNT, np.random.default_rng(0))
    features, fold_indexes = features[used].double(), folds.indexes[used]
    strata, labels = labels.strata[used], labels[used]
    if len(set(fold_indexes)) == 1:
        fold_indexes = np.arange(len(features))
    subsets = subsets or [(torch.arange(features.shape[1]), 0)]
    views = [_fit_fine_distance(features, labels, fold_indexes, *subset) for subset in subsets]
    views.append(_fit_coarse_distance(features, spectra[used], heights[used], strata, fold_indexes))
    is_scored = torch.from_numpy(folds.is_testable[used] | ~folds.is_testable[used].any())

    def compute_threshold(distances: Tensor) -> Tensor:
        return distances[is_scored].quantile(_THRESHOLD_QUANTILE).clamp(min=1e-6)

    # Each distance is normalised by its own threshold, and then so is each combination.
    distances = torch.stack([view.held_out_distances for view in views])
    scales = torch.stack([1 / compute_threshold(row) for row in distances])
    fine_distances = (distances * scales[:, None])[:-1].mean(dim=0)
    if logits is not None:
        fine_distances *= compute_uncertainty_factor(logits[used])
    scales[:-1] /= compute_threshold(fine_distances)
    scales[-1] *= _COARSE_WEIGHT
    fine_distances /= compute_threshold(fine_distances)
    scales /= compute_threshold(torch.maximum(fine_distances, distances[-1] * scales[-1]))
    scales /= 1 + _SMALL_SAMPLE_GROUPS / len(set(folds.groups))

    detector = NoveltyDetector([(features.shape[1], *view.prototypes.T.shape) for view in views])
    for view, module, scale in zip(views, [*detector.fine, detector.coarse], scales, strict=True):
        view.copy_to(module, scale)
    return detector.eval()


@torch.no_grad()
def widen_detector(detector: NoveltyDetector, novelty: Tensor) -> None:
    """Raise the threshold until few pixels of a sample with that `novelty` exceed it."""
    scale = 1 / novelty.quantile(_THRESHOLD_QUANTILE).clamp(min=1)
    for module in detector.modules():
        if isinstance(module, PrototypeDistance):
            module.projection.weight.mul_(scale)
            module.projection.bias.mul_(scale)
            module.prototypes.weight.mul_(scale)
            module.prototypes.bias.mul_(scale**2)


def _fit_fine_distance(
    features: Tensor, labels: LabelledPixels, fold_indexes: np.ndarray, indexes: Tensor, radius: int
) -> _FittedDistance:
    """Fit the Mahalanobis distance to the nearest of some labels, in a subset of the features."""
    strata = labels.strata
    whitening = _fit_whitening(features[:, indexes], strata, _count_contexts(labels, radius))
    weights = features.new_zeros(len(whitening), features.shape[1])
    weights[:, indexes] = whitening
    bias = -weights @ features.mean(dim=0)
    points = features @ weights.T + bias
    chosen = _choose_prototypes(points)
    distances = torch.cdist(points, points[chosen])
    is_same_fold = fold_indexes[:, None] == fold_indexes[chosen]
    # Labels that share their context have almost equal features, which no new object would match.
    is_dependent = is_same_fold | _find_near_pairs(labels, chosen, radius)
    is_same_class = strata[:, None] == strata[chosen]
    has_independent_label = (is_same_class & ~is_dependent).any(axis=1, keepdims=True)
    is_excluded = np.where(has_independent_label, is_dependent, is_same_fold)
    distances[torch.from_numpy(is_excluded)] = torch.inf
    return _FittedDistance(
        weights, bias, points[chosen], distances.amin(dim=1).nan_to_num(posinf=0)
    )


def _count_contexts(labels: LabelledPixels, radius: int) -> int:
    """Return about how many of the labels have contexts of that `radius` that do not overlap."""
    width = 2 * radius + 1
    cells = labels.scene_indexes, labels.strata, labels.rows // width, labels.columns // width
    return len(np.unique(np.column_stack(cells), axis=0))


def _find_near_pairs(labels: LabelledPixels, indexes: np.ndarray, radius: int) -> np.ndarray:
    """Return which labels lie within `radius` pixels of each of those at `indexes`."""
    is_near = labels.scene_indexes[:, None] == labels.scene_indexes[indexes]
    for coordinates in (labels.rows, labels.columns):
        offsets = coordinates[:, None] - coordinates[indexes]
        is_near &= abs(offsets) <= radius
    return is_near


def _fit_coarse_distance(
    features: Tensor, spectra: Tensor, heights: Tensor, strata: np.ndarray, fold_indexes: np.ndarray
) -> _FittedDistance:
    """Fit the distance to the nearest class mean, in a few principal components and the heights.

    The nearest label would not do here: a few mislabelled pixels would cover a whole material.
    """
    centred = spectra.double() - spectra.double().mean(dim=0)
    components = torch.linalg.svd(centred, full_matrices=False).U[:, :_COARSE_DIMENSION_COUNT]
    targets = torch.cat([components * len(centred) ** 0.5, heights * _HEIGHT_WEIGHT], dim=1)

    # The detector gets only the features, so the components are estimated from those.
    mean, std = features.mean(dim=0), features.std(dim=0).clamp(min=1e-6)
    scaled = (features - mean) / std
    gram = scaled.T @ scaled + torch.eye(len(std))
    weights = torch.linalg.solve(gram, scaled.T @ targets).T / std
    points = (features - mean) @ weights.T

    def compute_class_means(is_used: np.ndarray) -> Tensor:
        classes = np.unique(strata[is_used])
        return torch.stack([points[is_used & (strata == one)].mean(dim=0) for one in classes])

    distances = points.new_empty(len(points))
    for fold in np.unique(fold_indexes):
        is_held_out = fold_indexes == fold
        means = compute_class_means(~is_held_out)
        distances[is_held_out] = torch.cdist(points[is_held_out], means).amin(dim=1)
    means = compute_class_means(np.ones(len(points), bool))
    return _FittedDistance(weights, -weights @ mean, means, distances)


def _fit_whitening(features: Tensor, strata: np.ndarray, independent_count: int) -> Tensor:
    """Return the leading principal axes of the features, whitened within the strata."""
    std = features.std(dim=0).clamp(min=1e-6)
    scaled = (features - features.mean(dim=0)) / std
    indicators = torch.from_numpy(strata[:, None] == np.unique(strata)).double()
    means = indicators.T @ scaled / indicators.sum(dim=0)[:, None]
    residuals = scaled - indicators @ means
    within = residuals.T @ residuals / len(features)
    # With few independent labels for each feature, the covariance is shrunk further.
    shrinkage = _SHRINKAGE + len(std) / independent_count
    within += shrinkage * (within.diagonal() + 0.01).diag()
    variances, axes = torch.linalg.eigh(within)
    axes = axes / variances.sqrt()
    _, rotation = torch.linalg.eigh(axes.T @ (scaled.T @ scaled) @ axes)
    return (axes @ rotation).T.flip(0)[:_MAX_DIMENSION_COUNT] / std


def _choose_prototypes(points: Tensor) -> np.ndarray:
    """Return the indexes of points that cover all the others, by k-means++ sampling."""
    if len(points) <= _MAX_PROTOTYPE_COUNT:
        return np.arange(len(points))
    from sklearn.cluster import kmeans_plusplus

    return kmeans_plusplus(points.numpy(), _MAX_PROTOTYPE_COUNT, random_state=0)[1]
