"""The discriminant: a mixture of linear and kernel models that are fitted in closed form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .context import CONTEXT_LEVELS, LOG2_E, ContextNetwork

QUANTILE_COUNT = 5

_BAND_COMPONENT_COUNT = 32  # principal components that represent a spectrum
_MIN_BRIGHTNESS = 0.05  # relative to the scene's mean; dividing by less would amplify noise
_MIN_PROBABILITY = 1e-30
_LINEAR_RIDGES = (0.003, 0.1, 3.0)
_RBF_RIDGES = (1e-5, 3e-4, 1e-2)


@dataclass(frozen=True)
class MemberSpec:
    """The features and the estimator of one member.

    Attributes
    ----------
    features
        For scenes, ``"components"`` (MNF), ``"normalised"`` (MNF divided by brightness),
        ``"bands"`` (PCA of the standardised bands) or ``"shape"`` (the spectrum at unit length).
        For series, ``"steps"``, ``"medians"`` or ``"quantiles"``.
    levels
        The context levels that the features are computed at.
    component_count
        The number of leading MNF components; None for all.
    kernel
        ``"rbf"``, ``"matern"``, ``"laplace"``, or None for a linear member.
    gamma
        The inverse length scale of the kernel, relative to the RMS distance between labels.
    whitening
        For a kernel, each feature is divided by its standard deviation to this power.
    solver
        ``"lda"``, or ``"ridge"`` for ridge regression on class indicators. Values always use
        ridge regression.
    ridges
        The regularisation strengths that cross-validation weighs.
    prior_weight
        The member's relative weight before validation. With 0, it exists only in model files.
    """

    features: str
    levels: tuple[int, ...] = (0,)
    component_count: int | None = None
    kernel: str | None = None
    gamma: float = 1.0
    whitening: float = 0.0
    solver: str = "lda"
    ridges: tuple[float, ...] = _LINEAR_RIDGES
    prior_weight: float = 1.0

    @property
    def depth(self) -> int:
        """The highest context level."""
        return max(self.levels)


# Model files refer to members by name, so `features`, `levels`, `component_count` and `kernel` of
# an existing entry must never change. Entries are in order of increasing cost.
SCENE_MEMBERS = {
    "components_linear": MemberSpec("components"),
    "shape_linear": MemberSpec("shape"),
    "bands_rbf": MemberSpec("bands", kernel="rbf", ridges=_RBF_RIDGES),
    "shape_rbf": MemberSpec("shape", kernel="rbf", ridges=_RBF_RIDGES, prior_weight=0),
    "bands_laplace": MemberSpec("bands", (0,), None, "laplace", 0.7, 0.5, "ridge", (3e-4,)),
    "components_laplace": MemberSpec("components", (0,), None, "laplace", 0.7, 0, "ridge", (3e-4,)),
    "normalised_context_linear": MemberSpec("normalised", (0, 2), prior_weight=0.5),
    "near_context_matern": MemberSpec(
        "components", (0, 2), 60, "matern", 0.7, 0.25, "ridge", (1e-4,), 1.5
    ),
    "far_context_linear": MemberSpec("components", (4,)),
    "all_context_linear": MemberSpec("components", (0, 2, 4)),
    "context_rbf": MemberSpec("components", (2, 4), 30, "rbf", 0.7, 0.25, "lda", (1e-5, 3e-4), 0.7),
    "context_matern": MemberSpec(
        "components", (2, 4), 30, "matern", 0.7, 0.25, "ridge", (1e-5,), 1.5
    ),
    "context_bands_matern": MemberSpec("bands", (2, 4), None, "matern", 0.7, 0.5, "ridge", (1e-5,)),
    "context_laplace": MemberSpec(
        "components", (2, 4), 30, "laplace", 0.7, 0.5, "ridge", (1e-4,), 2
    ),
}
SERIES_MEMBERS = {
    "steps_linear": MemberSpec("steps"),
    "medians_linear": MemberSpec("medians"),
    "quantiles_rbf": MemberSpec("quantiles", kernel="rbf", ridges=_RBF_RIDGES),
    "steps_rbf": MemberSpec("steps", kernel="rbf", ridges=_RBF_RIDGES),
    "medians_rbf": MemberSpec("medians", kernel="rbf", gamma=0.7, ridges=_RBF_RIDGES),
    "steps_laplace": MemberSpec(
        "steps", kernel="laplace", gamma=0.7, solver="ridge", ridges=(1e-5, 3e-4)
    ),
}


def mix_outputs(outputs: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mixture ``(pixel, output)`` of outputs ``(member, pixel, output)``.

    For logits this is the logarithm of the mean probability. A single output is a value, and is
    averaged directly.
    """
    if outputs.shape[2] == 1:
        return torch.tensordot(weights, outputs, 1)
    # Softmax is far faster when the pixels are the contiguous axis.
    probabilities = outputs.mT.contiguous().softmax(dim=1)
    return torch.tensordot(weights, probabilities, 1).clamp(min=_MIN_PROBABILITY).log().T


def compute_running_medians(series: Tensor) -> Tensor:
    """Return the median of each step of ``(N, step, band)`` and its two neighbours."""
    previous = torch.cat([series[:, :1], series[:, :-1]], dim=1)
    following = torch.cat([series[:, 1:], series[:, -1:]], dim=1)
    return series.clamp(torch.minimum(previous, following), torch.maximum(previous, following))


def compute_quantiles(series: Tensor) -> Tensor:
    """Return `QUANTILE_COUNT` quantiles over the steps of ``(N, step, band)``."""
    ranks = torch.linspace(0.05, 0.95, QUANTILE_COUNT, device=series.device) * (series.shape[1] - 1)
    return series.sort(dim=1).values[:, ranks.round().long()]


class _DoubleLinear(nn.Linear):
    """A linear layer that computes in float64, except on MPS, which lacks that type."""

    def forward(self, features: Tensor) -> Tensor:
        dtype = torch.float32 if features.is_mps else torch.float64
        return F.linear(features.to(dtype), self.weight.to(dtype), self.bias.to(dtype))


class KernelFeatures(nn.Module):
    """Nyström features: the kernel between scaled inputs and each of a set of landmarks."""

    centre: Tensor
    scale: Tensor

    def __init__(
        self, kernel: str, feature_count: int, landmark_count: int, linear: type[nn.Linear]
    ) -> None:
        super().__init__()
        self.kernel = kernel
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))
        self.exponents = linear(feature_count + 1, landmark_count)

    @torch.no_grad()
    def set_landmarks(self, landmarks: Tensor, centre: Tensor, scale: Tensor) -> None:
        """Store landmarks ``(landmark, feature)`` and the scaling of the features."""
        self.centre, self.scale = centre, scale
        scaled = (landmarks - centre) * scale
        # -|x - m|² is linear in x and |x|², so one matrix product gives it for every landmark m.
        self.exponents.weight.copy_(F.pad(2 * scaled, (0, 1), value=-1) * LOG2_E)
        self.exponents.bias.copy_(-scaled.square().sum(dim=1) * LOG2_E)

    def forward(self, features: Tensor) -> Tensor:
        scaled = (features - self.centre).mul_(self.scale)
        squared_norms = torch.linalg.vecdot(scaled, scaled)[:, None]
        exponents = self.exponents(torch.cat([scaled, squared_norms], dim=1))
        if self.kernel == "rbf":
            return exponents.exp2_()
        # The floor bounds the slope of the root, which would amplify rounding at a landmark.
        distances = exponents.div_(-LOG2_E).clamp_(min=1e-4).sqrt_()
        if self.kernel == "laplace":
            return distances.mul_(-LOG2_E).exp2_()
        return (distances * (-2 * LOG2_E)).exp2_().mul_(distances.mul_(2).add_(1))


class Member(nn.Module):
    """Scores that are linear in the features, or in their kernel features."""

    def __init__(
        self, spec: MemberSpec, feature_count: int, landmark_count: int, output_count: int
    ) -> None:
        super().__init__()
        self.spec = spec
        # Kernels on context have weights in the thousands that nearly cancel.
        linear = _DoubleLinear if spec.kernel and spec.depth else nn.Linear
        self.features: nn.Module = nn.Identity()
        if spec.kernel:
            self.features = KernelFeatures(spec.kernel, feature_count, landmark_count, linear)
        self.scores = linear(landmark_count if spec.kernel else feature_count, output_count)

    def forward(self, features: Tensor) -> Tensor:
        return self.scores(self.features(features)).float()


class MemberMixture(nn.Module):
    """Base of the discriminants. A subclass defines `specs` and the two feature extractors."""

    specs: ClassVar[Mapping[str, MemberSpec]]
    extract_features: Callable[[Tensor, MemberSpec], Tensor]
    extract_tree_features: Callable[[Tensor], Tensor]
    n_lidar = 0

    members: Any  # a ModuleDict of Member
    mixture_weights: Tensor
    inverse_temperature: Tensor
    log_class_weights: Tensor

    def _add_members(
        self, names: Sequence[str], input_shape: Sequence[int], n_classes: int, n_landmarks: int
    ) -> None:
        """Create the named members, or all, for pixels whose inputs have `input_shape`."""
        self.n_landmarks = n_landmarks
        self.members = nn.ModuleDict()
        for name in names or [name for name, spec in self.specs.items() if spec.prior_weight]:
            spec = self.specs[name]
            feature_count = self.extract_features(torch.zeros(1, *input_shape), spec).shape[1]
            self.members[name] = Member(spec, feature_count, n_landmarks, n_classes)
        self.register_buffer("mixture_weights", torch.ones(len(self.members)))
        self.register_buffer("inverse_temperature", torch.ones(()))
        self.register_buffer("log_class_weights", torch.zeros(n_classes))

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that rebuild this network."""
        return {"members": list(self.members), "n_landmarks": self.n_landmarks}

    def split_pixel_values(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pixel's values in a metric like that of reflectance, and its heights."""
        return inputs.flatten(1), inputs[:, 0, :0]

    def score_members(self, inputs: Tensor) -> Tensor:
        """Return the outputs ``(member, pixel, output)`` of all members."""
        members = self.members.values()
        scores = [member(self.extract_features(inputs, member.spec)).T for member in members]
        return torch.stack(scores).mT

    def score_pixels(self, inputs: Tensor) -> Tensor:
        """Return the logits or values ``(pixel, output)``."""
        mixed = mix_outputs(self.score_members(inputs), self.mixture_weights)
        return mixed * self.inverse_temperature + self.log_class_weights


class Discriminant(MemberMixture, ContextNetwork):
    """Classifies windows of minimum noise fraction (MNF) components, with or without LiDAR.

    Call it as ``network(spectra, lidar)`` or ``network(spectra)``. It returns logits
    ``(N, n_classes)``. `geohsi.fit` computes its weights.

    Parameters
    ----------
    n_classes, n_bands, n_lidar
        The number of classes (1 for values), of components and of LiDAR layers.
    members
        Names in `SCENE_MEMBERS`; by default all. They set the window, which is at most 31 pixels.
    n_landmarks
        The number of landmarks of each kernel member.
    """

    specs = SCENE_MEMBERS
    origin: Tensor  # the components of a spectrum that is 0 in every band

    def __init__(
        self,
        n_classes: int,
        n_bands: int,
        n_lidar: int = 0,
        *,
        members: Sequence[str] = (),
        n_landmarks: int = 384,
    ) -> None:
        super().__init__()
        self.n_bands, self.n_lidar = n_bands, n_lidar
        component_count = min(_BAND_COMPONENT_COUNT, n_bands)
        self.to_bands = nn.Linear(n_bands + n_lidar, component_count)
        # The output is the spectrum in an orthonormal basis, divided by its typical length.
        self.to_spectrum = nn.Linear(n_bands + n_lidar, component_count + 1)
        self.register_buffer("origin", torch.zeros(n_bands))
        self._add_members(members, (len(CONTEXT_LEVELS), n_bands + n_lidar), n_classes, n_landmarks)

    @property
    def depth(self) -> int:
        return max(member.spec.depth for member in self.members.values())

    def extract_features(self, context: Tensor, spec: MemberSpec) -> Tensor:
        """Return a member's features from ``(pixel, level, channel)``: for each level, the
        spectral features and then the LiDAR layers."""
        parts = []
        for level in spec.levels:
            channels = context[:, CONTEXT_LEVELS.index(level)]
            parts += [self._transform_spectra(channels, spec), channels[:, self.n_bands :]]
        return torch.cat(parts, dim=1)

    def extract_tree_features(self, context: Tensor) -> Tensor:
        """Return the features of the tree ensemble."""
        near_context = context[:, 1]
        spectrum = self.to_spectrum(near_context)
        brightness = spectrum.norm(dim=1, keepdim=True).clamp(min=1e-6)
        heights = context[..., self.n_bands :]
        parts = [
            context[..., : min(15, self.n_bands)],
            self.to_bands(near_context)[:, :12],
            spectrum[:, :7] / brightness,
            brightness,
            heights,
            heights[:, :2],  # repeated, so that a split is more likely to consider a height
        ]
        return torch.cat([part.flatten(1) for part in parts], dim=1)

    def split_pixel_values(self, context: Tensor) -> tuple[Tensor, Tensor]:
        return self.to_spectrum(context[:, 0]), context[:, 0, self.n_bands :]

    def _transform_spectra(self, channels: Tensor, spec: MemberSpec) -> Tensor:
        components = channels[:, : self.n_bands]
        if spec.features == "components":
            return components[:, : spec.component_count]
        if spec.features == "bands":
            return self.to_bands(channels)
        spectrum = self.to_spectrum(channels)
        brightness = spectrum.norm(dim=1, keepdim=True)
        if spec.features == "shape":
            return spectrum / brightness.clamp(min=1e-6)
        return components.lerp(self.origin, 1 - 1 / brightness.clamp(min=_MIN_BRIGHTNESS))


class SeriesDiscriminant(MemberMixture):
    """Classifies standardised series ``(N, n_steps, n_bands)`` without gaps.

    Parameters
    ----------
    n_classes, n_steps, n_bands
        The number of classes (1 for values), of time steps and of bands.
    members
        Names in `SERIES_MEMBERS`; by default all.
    n_landmarks
        The number of landmarks of each kernel member.
    """

    specs = SERIES_MEMBERS

    def __init__(
        self,
        n_classes: int,
        n_steps: int,
        n_bands: int,
        *,
        members: Sequence[str] = (),
        n_landmarks: int = 384,
    ) -> None:
        super().__init__()
        self._add_members(members, (n_steps, n_bands), n_classes, n_landmarks)

    def extract_features(self, series: Tensor, spec: MemberSpec) -> Tensor:
        """Return a member's features ``(N, feature)``."""
        if spec.features == "medians":
            series = compute_running_medians(series)
        elif spec.features == "quantiles":
            series = compute_quantiles(series)
        return series.flatten(1)

    def extract_tree_features(self, series: Tensor) -> Tensor:
        """Return the features of the tree ensemble."""
        # Bands are on a logarithmic scale, so their differences act as band ratios.
        series = torch.cat([series, series.diff(dim=2)], dim=2)
        return torch.cat([series, compute_quantiles(series)], dim=1).flatten(1)

    def forward(self, series: Tensor) -> Tensor:
        with torch.autocast(series.device.type, enabled=False):
            return self.score_pixels(series)
