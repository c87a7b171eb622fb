"""Fitting linear, kernel and tree members, and weighting them by cross-validation."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np
import torch
from dask.system import CPU_COUNT
from torch import Tensor
from torch.nn import functional as F

from ..networks.context import CONTEXT_LEVELS
from ..networks.discriminant import Member, MemberMixture, MemberSpec, mix_outputs
from .folds import Folds
from .height_ranges import HeightRanges, compute_held_out_penalties
from .targets import Target
from .training_set import TrainingSet

LANDMARK_COUNT = 384

_TREES = "extra_trees"
_TREE_PRIOR_WEIGHT = 3.0
_TREES_PER_FOLD, _MAX_TREE_LABELS = 24, 6000
# A member's weight is its prior weight times its mean held-out likelihood to this power.
_LIKELIHOOD_POWER = 15.0
# Members that use the widest context start this many groups behind. Polygons lie inside objects,
# where context is at its best, so few polygons overstate its value.
_CONTEXT_PENALTY_GROUPS = 6
# The class prior is the class size to this power, and is half as strong at this many groups.
_PRIOR_POWER, _PRIOR_GROUP_COUNT = 0.5, 50
_MIN_LIKELIHOOD_GAIN = 0.002  # that a member of the discriminant must add
_SPECTRAL_VARIANCE, _LIDAR_VARIANCE = 200, 9  # the scale of a linear member's ridge penalty
_KERNEL_LIDAR_VARIANCE = 0.15  # relative to the spectral features
# Ridges on the kernel weights themselves. Context gains from fine detail, whereas single pixels
# would then give extreme scores to ground that differs a little from the labels.
_PIXEL_JITTER, _CONTEXT_JITTER = 1e-5, 1e-8
_HEIGHT_PENALTY_WEIGHTS = (0.0, 1.0, 2.0)  # candidates, which validation averages
_BATCH_SIZE = 4096


@dataclass(frozen=True)
class SufficientStatistics:
    """The weighted sums that determine a linear model of targets Y from features X."""

    weight: Tensor
    x_sum: Tensor
    y_sum: Tensor
    xx_sum: Tensor
    yx_sum: Tensor

    @classmethod
    def from_samples(cls, x: Tensor, y: Tensor, weights: Tensor) -> Self:
        """Accumulate ``(sample, feature)`` and ``(sample, output)`` in float64."""
        x, y, weights = x.double(), y.double(), weights.double()
        weighted_x = x * weights[:, None]
        return cls(weights.sum(), weights @ x, weights @ y, x.T @ weighted_x, y.T @ weighted_x)

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(torch.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*map(torch.sub, vars(self).values(), vars(other).values()))

    def solve_lda(self, penalties: Tensor) -> tuple[Tensor, Tensor]:
        """Return weights ``(penalty, class, feature)`` and biases of LDA, for one-hot targets."""
        class_means = self.yx_sum / self.y_sum.clamp(min=1e-9)[:, None]
        mean = self.x_sum / self.weight
        within = (self.xx_sum - class_means.T @ self.yx_sum) / self.weight
        weights = _solve_positive_definite(within + penalties, class_means - mean)
        biases = -(weights * (class_means + mean)).sum(dim=2) / 2
        return weights, biases.where(self.y_sum > 1e-6, -torch.inf)

    def solve_ridge(self, penalties: Tensor) -> tuple[Tensor, Tensor]:
        """Return weights ``(penalty, output, feature)`` and biases of ridge regression."""
        x_mean, y_mean = self.x_sum / self.weight, self.y_sum / self.weight
        covariance = self.xx_sum / self.weight - x_mean.outer(x_mean)
        cross_covariance = self.yx_sum / self.weight - y_mean.outer(x_mean)
        weights = _solve_positive_definite(covariance + penalties, cross_covariance)
        return weights, y_mean - weights @ x_mean


@dataclass(frozen=True)
class ValidationScorer:
    """Scores held-out outputs ``(..., label, output)`` of all the labels.

    Neighbouring labels are correlated, so the evidence is counted in groups.
    """

    target: Target
    indexes: Tensor  # of the labels that are scored
    targets: Tensor
    weights: Tensor
    group_count: int

    @classmethod
    def from_training_set(
        cls, samples: TrainingSet, target: Target, folds: Folds, device: torch.device
    ) -> Self:
        """Score the testable labels. If there are none, all labels at least set the scale."""
        indexes = np.flatnonzero(folds.is_testable | ~folds.is_testable.any())
        weights = (samples.weights[indexes] / samples.weights[indexes].sum()).astype(np.float32)
        arrays = indexes, target.encode(samples.labels)[indexes], weights
        tensors = [torch.from_numpy(array).to(device) for array in arrays]
        return cls(target, tensors[0], tensors[1], tensors[2], len(set(folds.groups[indexes])))

    def compute_log_likelihood(self, outputs: Tensor) -> Tensor:
        """Return the mean log-likelihood ``(...)``."""
        outputs = outputs[..., self.indexes, :]
        return self.target.compute_log_likelihood(outputs, self.targets, self.weights)

    def fit_inverse_temperature(self, scores: Tensor, log_prior: Tensor | float = 0) -> Tensor:
        """Return the factor on `scores` that maximises the validation likelihood."""
        return self.target.fit_inverse_temperature(
            scores[self.indexes], self.targets, self.weights, self.group_count, log_prior
        )

    def compute_weights(self, outputs: Tensor, log_priors: Tensor | float = 0) -> Tensor:
        """Return mixture weights for candidates ``(candidate, label, output)``."""
        return (_LIKELIHOOD_POWER * self.compute_log_likelihood(outputs) + log_priors).softmax(0)


@dataclass(frozen=True)
class Ensemble:
    """A fitted ensemble.

    Attributes
    ----------
    discriminant
        The linear and kernel members, and the weights and temperature of the whole mixture.
    forests, forest_inverse_temperature
        One forest for each fold. Together they are the last member, if there are any.
    target
        What it predicts.
    mixture_weights
        The weight of each member that was tried.
    held_out_outputs
        The logits or standardised values ``(label, output)`` of each label while it was held out.
    height_ranges, height_weight
        For classes with LiDAR: each class's range of heights, and the factor on its penalties.
    """

    discriminant: MemberMixture
    forests: list[Any]
    forest_inverse_temperature: Tensor | float
    target: Target
    mixture_weights: dict[str, float]
    held_out_outputs: Tensor
    height_ranges: HeightRanges | None = None
    height_weight: Tensor | float = 0.0

    @torch.no_grad()
    def score_pixels(self, inputs: Tensor) -> Tensor:
        """Return the logits or standardised values ``(pixel, output)``."""
        network = self.discriminant
        outputs = torch.cat([network.score_members(b) for b in inputs.split(_BATCH_SIZE)], dim=1)
        if self.forests:
            features = network.extract_tree_features(inputs).cpu().numpy()
            with ThreadPoolExecutor(CPU_COUNT) as pool:
                apply_forest = partial(self.target.apply_estimator, features=features)
                votes = reduce(np.add, pool.map(apply_forest, self.forests)) / len(self.forests)
            scores = self.target.invert_activation(torch.from_numpy(votes).to(inputs.device))
            outputs = torch.cat([outputs, scores[None] * self.forest_inverse_temperature])
        mixed = mix_outputs(outputs, network.mixture_weights)
        mixed = mixed * network.inverse_temperature + network.log_class_weights
        if self.height_ranges is not None:
            _, heights = network.split_pixel_values(inputs)
            mixed -= self.height_weight * self.height_ranges.compute_penalties(heights)
        return mixed


@torch.no_grad()
def fit_ensemble(
    network: MemberMixture,
    samples: TrainingSet,
    target: Target,
    folds: Folds,
    class_weights: np.ndarray,
    *,
    is_teacher: bool,
    seed: int,
) -> Ensemble:
    """Fit the members of `network` in place, on its device.

    Parameters
    ----------
    network
        An unfitted discriminant.
    samples, target, folds
        The labels with their inputs, what to predict, and the folds that weight the members.
    class_weights
        The user's weight for each class.
    is_teacher
        A teacher is distilled, so its cost does not matter and it also gets trees. Otherwise the
        members that add nothing are removed.
    seed
        Seeds the trees.
    """
    device = network.log_class_weights.device
    inputs = samples.inputs[:].to(device)
    scorer = ValidationScorer.from_training_set(samples, target, folds, device)
    fitter = _MemberFitter(network, samples, inputs, folds, scorer)
    outputs = {name: fitter.fit_member(member) for name, member in network.members.items()}
    log_priors = {
        name: _get_log_prior(member.spec.prior_weight, member.spec.depth, scorer)
        for name, member in network.members.items()
    }
    forests: list[Any] = []
    forest_factor: Tensor | float = 1.0
    if is_teacher:
        features = network.extract_tree_features(inputs).cpu().numpy()
        forests, votes = _fit_forests(features, samples, target, folds, seed)
        scores = target.invert_activation(torch.from_numpy(votes).to(device))
        forest_factor = scorer.fit_inverse_temperature(scores)
        outputs[_TREES] = scores * forest_factor
        depth = max(spec.depth for spec in network.specs.values())
        log_priors[_TREES] = _get_log_prior(_TREE_PRIOR_WEIGHT, depth, scorer)

    names, stacked = list(outputs), torch.stack(list(outputs.values()))
    weights = scorer.compute_weights(stacked, stacked.new_tensor(list(log_priors.values())))
    if not is_teacher:
        weights = _prune_members(stacked, weights, scorer)
    mixed = mix_outputs(stacked, weights)
    mixture_weights = dict(zip(names, weights.tolist(), strict=True))
    if not is_teacher:
        for name in names:
            if mixture_weights[name] == 0:
                del network.members[name]
        weights = weights.new_tensor([mixture_weights[name] for name in network.members])
    network.mixture_weights = weights
    network.inverse_temperature = scorer.fit_inverse_temperature(mixed).clone()
    network.log_class_weights = mixed.new_tensor(np.log(class_weights))
    held_out_outputs = mixed * network.inverse_temperature + network.log_class_weights
    ensemble = Ensemble(network, forests, forest_factor, target, mixture_weights, held_out_outputs)
    _, heights = network.split_pixel_values(inputs)
    if is_teacher and heights.shape[1] and target.output_count > 1:
        return _add_height_penalties(ensemble, heights, samples, folds, scorer)
    return ensemble


def _add_height_penalties(
    ensemble: Ensemble,
    heights: Tensor,
    samples: TrainingSet,
    folds: Folds,
    scorer: ValidationScorer,
) -> Ensemble:
    """Return the ensemble with `HeightRanges`, weighted by their held-out likelihood."""
    class_count, logits = ensemble.target.output_count, ensemble.held_out_outputs
    classes = ensemble.target.encode(samples.labels)
    penalties = compute_held_out_penalties(heights, classes, class_count, folds.indexes)
    candidates = logits.new_tensor(_HEIGHT_PENALTY_WEIGHTS)
    weight = candidates @ scorer.compute_weights(logits - candidates[:, None, None] * penalties)
    return replace(
        ensemble,
        held_out_outputs=logits - weight * penalties,
        height_ranges=HeightRanges.from_labels(heights, classes, class_count),
        height_weight=weight,
    )


class _MemberFitter:
    """Fits linear and kernel members, with one pass over the labels for all folds and ridges."""

    def __init__(
        self,
        network: MemberMixture,
        samples: TrainingSet,
        inputs: Tensor,
        folds: Folds,
        scorer: ValidationScorer,
    ) -> None:
        self.network, self.inputs, self.scorer = network, inputs, scorer
        target, classes, device = scorer.target, samples.labels.class_indexes, inputs.device
        self.targets = target.expand_targets(torch.tensor(target.encode(samples.labels)).to(device))
        self.can_hold_out = bool(folds.is_testable.any())
        self.fold_indexes = [torch.from_numpy(fold).to(device) for fold in folds.list_members()]

        # Labels are rarely in proportion to the ground, and rare classes matter. So the influence
        # of a class grows only with a power of its size.
        sizes, sample_sizes = samples.class_sizes, np.bincount(classes)
        power = _PRIOR_POWER * scorer.group_count / (scorer.group_count + _PRIOR_GROUP_COUNT)
        self.log_prior = inputs.new_tensor(power * np.log(sizes / sizes.max()))
        self.ridge_weights = inputs.new_tensor((np.sqrt(sizes) / sample_sizes)[classes])
        probabilities = torch.tensor(sample_sizes[classes] ** -0.5)
        self.landmarks = torch.multinomial(probabilities, network.n_landmarks).to(device)

    def fit_member(self, member: Member) -> Tensor:
        """Set the member's weights, and return its calibrated held-out outputs."""
        features = self.network.extract_features(self.inputs, member.spec)
        penalties = self._build_penalties(member, features)
        features = member.features(features).double()
        if member.spec.solver == "lda" and self.targets.shape[1] > 1:
            solve, log_prior = SufficientStatistics.solve_lda, self.log_prior
            label_weights = torch.ones_like(self.ridge_weights)
        else:
            solve, log_prior = SufficientStatistics.solve_ridge, torch.zeros_like(self.log_prior)
            label_weights = self.ridge_weights

        fold_statistics = [
            SufficientStatistics.from_samples(features[i], self.targets[i], label_weights[i])
            for i in self.fold_indexes
        ]
        total = reduce(SufficientStatistics.__add__, fold_statistics)
        scores = self.inputs.new_empty(len(penalties), *self.targets.shape)
        for indexes, statistics in zip(self.fold_indexes, fold_statistics, strict=True):
            weights, biases = solve(total - statistics if self.can_hold_out else total, penalties)
            scores[:, indexes] = (features[indexes] @ weights.mT + biases[:, None]).float()
        scores.clamp_(min=-1e9)

        # The solutions for all ridges are linear, so their weighted sum is one linear layer.
        factors = torch.stack([self.scorer.fit_inverse_temperature(s, log_prior) for s in scores])
        factors *= self.scorer.compute_weights(scores * factors[:, None, None] + log_prior)
        weight, bias = (torch.tensordot(factors.double(), p, 1) for p in solve(total, penalties))
        member.scores.weight.copy_(weight)
        member.scores.bias.copy_(bias + log_prior)
        return torch.tensordot(factors, scores, 1) + log_prior

    def _build_penalties(self, member: Any, features: Tensor) -> Tensor:
        """Set any landmarks, and return a penalty matrix for each of the member's ridges."""
        spec, scale = member.spec, _compute_scale(member.spec, features, self.network.n_lidar)
        if spec.kernel is None:
            return torch.stack([ridge * scale.double().pow(-2).diag() for ridge in spec.ridges])
        member.features.set_landmarks(features[self.landmarks], features.mean(dim=0), scale)
        gram = member.features(features[self.landmarks]).double()
        # Rounding can make the Gram matrix slightly asymmetric and indefinite.
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        gram = (gram + gram.T) / 2 + 1e-2 * identity * (spec.kernel != "rbf")
        jitter = (_CONTEXT_JITTER if spec.depth else _PIXEL_JITTER) * identity
        return torch.stack([ridge * gram + jitter for ridge in spec.ridges])


def _compute_scale(spec: MemberSpec, features: Tensor, layer_count: int) -> Tensor:
    """Return a factor for each feature, which sets the metric of a kernel or of a ridge penalty."""
    std = features.unflatten(1, (len(spec.levels), -1)).std(dim=0).clamp(min=1e-6)
    spectral_std, lidar_std = std.tensor_split([std.shape[1] - layer_count], dim=1)
    spectral = spectral_std**-spec.whitening
    spectral_norms = (spectral * spectral_std).norm(dim=1, keepdim=True)
    if spec.kernel is None:
        if spec.depth == 0:  # context features stay in units of the noise
            spectral *= math.sqrt(_SPECTRAL_VARIANCE) / spectral_norms
        return F.pad(spectral, (0, layer_count), value=math.sqrt(_LIDAR_VARIANCE)).flatten()
    lidar = math.sqrt(_KERNEL_LIDAR_VARIANCE / max(layer_count, 1)) / lidar_std.clamp(min=0.1)
    scale = torch.cat([spectral / spectral_norms, lidar], dim=1)
    rms_distance = math.sqrt(2) * (scale * std).norm()
    return (scale * spec.gamma / rms_distance).flatten()


def _get_log_prior(prior_weight: float, depth: int, scorer: ValidationScorer) -> float:
    is_widest = depth == CONTEXT_LEVELS[-1]
    penalty = math.log1p(_CONTEXT_PENALTY_GROUPS / scorer.group_count) if is_widest else 0
    return math.log(prior_weight) - _LIKELIHOOD_POWER * penalty


def _fit_forests(
    features: np.ndarray, samples: TrainingSet, target: Target, folds: Folds, seed: int
) -> tuple[list[Any], np.ndarray]:
    """Return a forest for each fold, and each label's prediction by the forest that lacks it."""
    targets = target.get_estimator_targets(samples.labels)
    predictions = np.empty((len(samples), target.output_count), np.float32)
    forests = []
    for fold in np.unique(folds.indexes).tolist():
        is_held_out = folds.indexes == fold
        candidates = np.flatnonzero(~is_held_out | ~folds.is_testable.any())
        rng = np.random.default_rng([seed, fold])
        indexes = candidates[samples.labels[candidates].sample_indexes(_MAX_TREE_LABELS, rng)]
        forest = target.create_forest(_TREES_PER_FOLD, extra=True)
        forest.set_params(random_state=int(rng.integers(2**32)), n_jobs=CPU_COUNT)
        with warnings.catch_warnings():  # also undoes what scikit-learn's threads do to the filters
            warnings.filterwarnings("ignore", "The number of unique classes")
            forest.fit(features[indexes], targets[indexes])
        predictions[is_held_out] = target.apply_estimator(forest, features[is_held_out])
        forests.append(forest)
    return forests, predictions


def _prune_members(outputs: Tensor, weights: Tensor, scorer: ValidationScorer) -> Tensor:
    """Zero the weights of members, costliest first, while the likelihood barely falls."""
    minimum = scorer.compute_log_likelihood(mix_outputs(outputs, weights)) - _MIN_LIKELIHOOD_GAIN
    remaining_count = len(weights)
    for index in reversed(range(len(weights))):
        candidate = weights.clone()
        candidate[index] = 0
        candidate /= candidate.sum()
        likelihood = scorer.compute_log_likelihood(mix_outputs(outputs, candidate))
        if remaining_count > 1 and likelihood > minimum:
            weights, remaining_count = candidate, remaining_count - 1
    return weights


def _solve_positive_definite(matrices: Tensor, rows: Tensor) -> Tensor:
    return torch.cholesky_solve(rows.T, torch.linalg.cholesky(matrices)).mT
