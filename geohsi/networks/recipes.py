"""Training recipes: how a network's input is prepared, and how the network is optimised."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from .optimizers import FusedAdamW

# It is called with the parameters and the learning rate.
OptimizerFactory = Callable[..., torch.optim.Optimizer | FusedAdamW]


def build_adamw(weight_decay: float) -> OptimizerFactory:
    """Return a factory of fused AdamW optimisers."""
    return partial(FusedAdamW, weight_decay=weight_decay)


@dataclass(frozen=True)
class Schedule:
    """The optimiser and the length of a training.

    Attributes
    ----------
    optimizer, learning_rate, batch_size
        The optimiser, its peak learning rate, and the number of samples in a step.
    epochs, step_count
        The length: a number of epochs, or else a function from the sample count to steps.
    one_cycle
        Whether the learning rate has a linear warm-up and a cosine decay.
    max_gradient_norm
        The norm that gradients are clipped to, if any.
    """

    optimizer: OptimizerFactory
    learning_rate: float
    batch_size: int
    epochs: int | None = None
    step_count: Callable[[int], int] | None = None
    one_cycle: bool = False
    max_gradient_norm: float | None = None

    def count_steps(self, sample_count: int, epochs: int | None, batch_size: int | None) -> int:
        """Return the number of steps. Changing `batch_size` keeps the number of samples seen."""
        batch_size = batch_size or self.batch_size
        if epochs := epochs or self.epochs:
            return epochs * math.ceil(sample_count / batch_size)
        assert self.step_count is not None
        seen_count = self.step_count(sample_count) * min(self.batch_size, sample_count)
        return math.ceil(seen_count / min(batch_size, sample_count))


def _count_long_steps(label_count: int) -> int:
    return max(round(36 * math.sqrt(label_count)), 200)


def _count_short_steps(label_count: int) -> int:
    """With LDA components as input, a longer training overfits."""
    return max(round(80 * label_count**0.3), 200)


def _count_series_steps(label_count: int) -> int:
    return max(round(30 * math.sqrt(label_count)), 200)


_LONG_SCHEDULE = Schedule(build_adamw(0.05), 3e-3, 32, step_count=_count_long_steps, one_cycle=True)


@dataclass(frozen=True)
class Recipe:
    """Everything about a training except the network and the data.

    Attributes
    ----------
    schedule
        The optimiser and the length of the training.
    channels
        How a scene's bands become channels: ``"pca"`` (30 whitened components), ``"mnf"`` (100
        components), ``"lda"`` (30 components), ``"strided_lda"``, ``"standardised"`` or
        ``"rescaled"`` (all bands with one mean and one scale).
    lidar
        ``"standardised"``, ``"raw"``, or None for a network that takes no LiDAR.
    edge
        What windows hold beyond the scene: ``"reflect"``, ``"wrap"`` or ``"zero"``.
    initialize
        A function that is applied to each layer of a new network.
    label_smoothing
        Passed to the cross-entropy loss.
    augment
        Whether windows are flipped, transposed and perturbed by default.
    pixel_noise, window_noise
        The standard deviation of the noise on each value, and on each channel of a whole window.
    """

    schedule: Schedule = _LONG_SCHEDULE
    channels: str = "pca"
    lidar: str | None = "standardised"
    edge: str = "reflect"
    initialize: Callable[[nn.Module], None] | None = None
    label_smoothing: float = 0.1
    augment: bool = True
    pixel_noise: float = 0.3
    window_noise: float = 0.0


def _initialize_as_keras(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv3d | nn.Linear):
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.get_parameter("bias"))
    elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm3d):
        layer.eps, layer.momentum = 1e-3, 0.01


_SHORT_SCHEDULE = replace(_LONG_SCHEDULE, step_count=_count_short_steps)
_BASELINE_SCHEDULE = replace(_SHORT_SCHEDULE, learning_rate=1e-3)

ENSEMBLE = Recipe(channels="mnf", edge="zero")
ESTIMATOR = Recipe(channels="standardised")
LISTNET_FAST = Recipe(
    replace(_SHORT_SCHEDULE, optimizer=build_adamw(0.7)), channels="lda", window_noise=0.15
)
LISTNET_REFERENCE = Recipe(
    Schedule(build_adamw(0), 1e-4, 128, epochs=200),
    lidar="raw",
    edge="zero",
    label_smoothing=0,
    augment=False,
    pixel_noise=0,
)
CNN3D_FAST = Recipe(channels="strided_lda", lidar=None, augment=False)
CNN3D_REFERENCE = replace(
    LISTNET_REFERENCE,
    schedule=Schedule(partial(torch.optim.RMSprop, alpha=0.9, eps=1e-7), 3e-4, 16, epochs=100),
    channels="rescaled",
    lidar=None,
    edge="wrap",
    initialize=_initialize_as_keras,
)
HYBRIDSN_FAST = Recipe(_BASELINE_SCHEDULE, lidar=None, edge="zero")
SSRN_FAST = Recipe(_BASELINE_SCHEDULE, channels="standardised", lidar=None, pixel_noise=0.05)
SERIES_FAST = Recipe(
    replace(_BASELINE_SCHEDULE, step_count=_count_series_steps, max_gradient_norm=1),
    pixel_noise=0.03,
)
