"""The default network: a small multilayer perceptron that is distilled from an ensemble."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .context import CONTEXT_LEVELS, ContextNetwork, get_context_radius
from .discriminant import QUANTILE_COUNT, compute_quantiles, compute_running_medians

_MAX_UNIFORM_WEIGHT = 0.95  # under 1, so that the order of the classes never changes
_DAMPING_START, _DAMPING_END = 0.9, 1.8  # novelty
_UNCERTAINTY_WEIGHT = 0.4
_DETECTOR_CHANNEL_COUNT = 16  # leading channels of each level; the rest is mostly noise

DetectorSizes = Sequence[Sequence[int]]
_PLACEHOLDER_SIZES = ((1, 1, 1),)


class PrototypeDistance(nn.Module):
    """The distance from a linear projection of the features to the nearest of some prototypes."""

    def __init__(self, feature_count: int, dimension_count: int, prototype_count: int) -> None:
        super().__init__()
        self.sizes = feature_count, dimension_count, prototype_count
        self.projection = nn.Linear(feature_count, dimension_count)
        # For a projected input x and a prototype m, this layer gives |m|² - 2 x·m.
        self.prototypes = nn.Linear(dimension_count, prototype_count)

    def forward(self, features: Tensor) -> Tensor:
        projected = self.projection(features)
        squared = self.prototypes(projected).amin(dim=1) + torch.linalg.vecdot(projected, projected)
        # The floor bounds the slope of the root, which would amplify rounding at a prototype.
        return squared.clamp(min=1e-3).sqrt()


class NoveltyDetector(nn.Module):
    """How unlike the training labels a pixel is, scaled so that 1 is the threshold.

    The novelty is the larger of two distances. The fine one is to the nearest labels, averaged over
    some subsets of the features. The coarse one is to the nearest class mean, in the few
    directions in which spectra differ most.

    Parameters
    ----------
    sizes
        The arguments of each `PrototypeDistance`: the fine ones, and then the coarse one.
    """

    def __init__(self, sizes: DetectorSizes) -> None:
        super().__init__()
        self.sizes = tuple(tuple(view) for view in sizes)
        self.fine = nn.ModuleList(PrototypeDistance(*view) for view in sizes[:-1])
        self.coarse = PrototypeDistance(*sizes[-1])

    def forward(self, features: Tensor, logits: Tensor | None = None) -> Tensor:
        """Return the novelty ``(N,)`` of ``(N, feature)``, given the logits if it was fitted so."""
        distances = torch.stack([view(features) for view in self.fine]).mean(dim=0)
        if logits is not None:
            distances = distances * compute_uncertainty_factor(logits)
        return torch.maximum(distances, self.coarse(features))


def compute_uncertainty_factor(logits: Tensor) -> Tensor:
    """Return the factor by which a low confidence in ``(N, class)`` raises the novelty."""
    confidences = logits.T.contiguous().softmax(dim=0).amax(dim=0)
    return 1 + _UNCERTAINTY_WEIGHT * (1 - confidences)


class Student(nn.Module):
    """Base of the distilled networks. A subclass defines `extract_features`."""

    extract_features: Callable[[Tensor], Tensor]

    def _add_layers(
        self, feature_count: int, width: int, n_classes: int, detector_sizes: DetectorSizes
    ) -> None:
        self.perceptron = nn.Sequential(
            nn.Linear(feature_count, width), nn.ReLU(inplace=True), nn.Linear(width, n_classes)
        )
        self.detector = NoveltyDetector(detector_sizes)

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that rebuild this network."""
        return {"detector_sizes": self.detector.sizes}

    def score_pixels(self, inputs: Tensor) -> Tensor:
        """Return the logits or values ``(pixel, output)``."""
        features = self.extract_features(inputs)
        outputs = self.perceptron(features)
        return damp_logits(outputs, self.detector(features, outputs))

    def list_detector_features(self) -> list[tuple[Tensor, int]] | None:
        """Return each fine distance's feature indexes and context radius; None for one of all."""
        return None


def damp_logits(logits: Tensor, novelty: Tensor) -> Tensor:
    """Move the probabilities of ``(pixel, class)`` towards uniform as the novelty passes 1.

    A single output is a value, and is returned unchanged.
    """
    class_count = logits.shape[1]
    if class_count == 1:
        return logits
    excess = (novelty - _DAMPING_START) / (_DAMPING_END - _DAMPING_START)
    uniform_weight = _MAX_UNIFORM_WEIGHT * excess.clamp(0, 1)
    probabilities = logits.T.contiguous().softmax(dim=0)
    mixed = probabilities * (1 - uniform_weight) + uniform_weight / class_count
    return mixed.clamp(min=1e-30).log().T


class SceneStudent(Student, ContextNetwork):
    """Classifies 31 x 31 windows of MNF components, with or without LiDAR.

    The components are reduced linearly to a few channels. Those and the LiDAR are filtered into
    context levels, which a perceptron with one hidden layer classifies.

    Parameters
    ----------
    n_classes, n_bands, n_lidar
        The number of classes (1 for values), of components and of LiDAR layers.
    detector_sizes
        The arguments of its `NoveltyDetector`.
    """

    max_channel_count = 32

    def __init__(
        self,
        n_classes: int,
        n_bands: int,
        n_lidar: int = 0,
        *,
        detector_sizes: DetectorSizes = _PLACEHOLDER_SIZES,
    ) -> None:
        super().__init__()
        self.n_bands, self.n_lidar = n_bands, n_lidar
        channel_count = min(n_bands, self.max_channel_count)
        # It keeps the guide channels as they are, so it commutes with the context filter.
        self.reduction = nn.Linear(n_bands, channel_count, bias=False)
        feature_count = len(CONTEXT_LEVELS) * (channel_count + n_lidar)
        self._add_layers(feature_count, 128, n_classes, detector_sizes)

    def extract_features(self, context: Tensor) -> Tensor:
        """Return the perceptron's input from the context ``(pixel, level, channel)``."""
        components, heights = context.tensor_split([self.n_bands], dim=2)
        return torch.cat([F.linear(components, self.reduction.weight), heights], dim=2).flatten(1)

    def list_detector_features(self) -> list[tuple[Tensor, int]]:
        """Return each context level's leading channels and LiDAR, and its radius."""
        channel_count = self.reduction.out_features
        indexes = torch.arange(len(CONTEXT_LEVELS) * (channel_count + self.n_lidar))
        channels, heights = indexes.view(len(CONTEXT_LEVELS), -1).tensor_split([channel_count], 1)
        subsets = torch.cat([channels[:, :_DETECTOR_CHANNEL_COUNT], heights], dim=1)
        return list(zip(subsets, map(get_context_radius, CONTEXT_LEVELS), strict=True))


class SeriesStudent(Student):
    """Classifies standardised series ``(N, n_steps, n_bands)`` without gaps.

    Parameters
    ----------
    n_classes, n_steps, n_bands
        The number of classes (1 for values), of time steps and of bands.
    detector_sizes
        The arguments of its `NoveltyDetector`.
    """

    def __init__(
        self,
        n_classes: int,
        n_steps: int,
        n_bands: int,
        *,
        detector_sizes: DetectorSizes = _PLACEHOLDER_SIZES,
    ) -> None:
        super().__init__()
        self._add_layers((2 * n_steps + QUANTILE_COUNT) * n_bands, 256, n_classes, detector_sizes)

    def extract_features(self, series: Tensor) -> Tensor:
        """Return the perceptron's input: the steps, their running medians and their quantiles."""
        parts = series, compute_running_medians(series), compute_quantiles(series)
        return torch.cat(parts, dim=1).flatten(1)

    def forward(self, series: Tensor) -> Tensor:
        with torch.autocast(series.device.type, enabled=False):
            return self.score_pixels(series)
