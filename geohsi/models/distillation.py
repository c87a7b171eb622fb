"""Distilling an ensemble into one small network, whose cost does not depend on the members."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ..networks.recipes import Schedule, build_adamw
from ..networks.student import SceneStudent, Student
from ..runtime.training import TrainingConfig, train_network
from .ensemble import Ensemble

UNLABELLED_COUNT = 16_000

_STEP_COUNT, _MIN_STEP_COUNT = 800, 200
_SCHEDULE = Schedule(build_adamw(0.01), 1e-2, 512, one_cycle=True)
_SYNTHETIC_PER_LABEL, _MAX_SYNTHETIC_COUNT = 20, 8000
_MIN_LABELLED_FRACTION = 0.25  # of the training samples, reached by repeating the labels
_MAX_MIXING_WEIGHT = 0.5
_MAX_WITHHELD_COUNT = 512
_LEADING_CHANNEL_COUNT = 20  # components that are kept as they are; includes the filter's guides


def distill_ensemble(
    ensemble: Ensemble,
    student: Student,
    labelled: Tensor,
    unlabelled: Tensor,
    config: TrainingConfig,
    *,
    augment: bool,
) -> tuple[np.ndarray, Tensor]:
    """Train `student` in place to reproduce the ensemble's outputs.

    Parameters
    ----------
    ensemble, student
        Both on the same device. The student is left on the CPU.
    labelled, unlabelled
        The inputs of the labelled pixels, and of a sample of the others.
    config
        The user's overrides of the schedule.
    augment
        Whether to add synthetic inputs: interpolations between a label and another pixel.

    Returns
    -------
    losses : numpy.ndarray
        The loss at each step.
    errors : torch.Tensor
        The student's outputs minus the ensemble's, at as many pixels as there are labels.
    """
    unlabelled = unlabelled[torch.randperm(len(unlabelled), device=unlabelled.device)]
    inputs = torch.cat([labelled, unlabelled])
    if augment:
        inputs = torch.cat([inputs, _synthesize_inputs(labelled, inputs)])
    teacher_outputs = ensemble.score_pixels(inputs)
    with torch.no_grad():
        if isinstance(student, SceneStudent):
            _fit_reduction(student, inputs, teacher_outputs)
        features = student.extract_features(inputs)
    mean, std = features.mean(dim=0), features.std(dim=0).clamp(min=1e-3)
    scale = 1 / std
    features = (features - mean) * scale

    repeat_count = int(_MIN_LABELLED_FRACTION * len(inputs) / len(labelled))
    indexes = torch.arange(len(inputs), device=inputs.device)
    # Some unlabelled pixels are withheld, to measure the student's errors on.
    withheld_count = min(_MAX_WITHHELD_COUNT, len(unlabelled) // 8)
    stops = [len(labelled), len(labelled) + withheld_count]
    label_indexes, withheld, others = indexes.tensor_split(stops)
    indexes = torch.cat([label_indexes.repeat(1 + repeat_count), others])

    def compute_loss(batch: Tensor) -> Tensor:
        batch = indexes[batch]
        outputs = student.perceptron(features[batch])
        return ensemble.target.compute_distillation_loss(outputs, teacher_outputs[batch])

    step_count = _STEP_COUNT
    if config.epochs is not None:
        step_count = _SCHEDULE.count_steps(len(indexes), config.epochs, None)
    schedule = replace(_SCHEDULE, step_count=lambda _: max(step_count, _MIN_STEP_COUNT))
    config, title = replace(config, epochs=None), "Distilling the ensemble"
    losses = train_network(
        student.perceptron, compute_loss, len(indexes), schedule, config, title=title
    )
    tested = withheld[label_indexes % withheld_count] if withheld_count else label_indexes
    with torch.no_grad():
        outputs = student.perceptron(features[tested].cpu()).to(features.device)
    _fold_standardization(student.perceptron[0], mean.cpu(), scale.cpu())
    student.cpu().eval()
    return losses, outputs - teacher_outputs[tested]


def _synthesize_inputs(labelled: Tensor, others: Tensor) -> Tensor:
    """Move labelled inputs a random distance towards or away from random other inputs."""
    count, device = min(_SYNTHETIC_PER_LABEL * len(labelled), _MAX_SYNTHETIC_COUNT), others.device
    starts = labelled[torch.randint(len(labelled), (count,), device=device)]
    ends = others[torch.randint(len(others), (count,), device=device)]
    weights = torch.rand(count, 1, 1, device=device) * 1.5 - 0.5
    return starts.lerp(ends, weights * _MAX_MIXING_WEIGHT)


def _fit_reduction(student: SceneStudent, context: Tensor, teacher_outputs: Tensor) -> None:
    """Keep the leading components, and the directions among the rest that predict the teacher."""
    weight = student.reduction.weight
    weight.copy_(torch.eye(*weight.shape, device=weight.device))
    if weight.shape[0] == weight.shape[1]:
        return
    start = _LEADING_CHANNEL_COUNT
    features = context[..., : student.n_bands].flatten(1)
    features = (features - features.mean(dim=0)) / (std := features.std(dim=0).clamp(min=1e-3))
    outputs = teacher_outputs
    if outputs.shape[1] > 1:
        outputs = outputs.log_softmax(dim=1).clamp(min=-6)
    gram = features.T @ features / len(features) + 1e-2 * torch.eye(len(std), device=std.device)
    coefficients = torch.linalg.solve(gram, features.T @ outputs / len(features))
    # Each level of each output gives one direction among the remaining components. Their leading
    # singular vectors are found in units of each component's standard deviation.
    component_std = std.view(-1, student.n_bands)[:, start:]
    directions = coefficients.T.unflatten(1, (-1, student.n_bands))[..., start:]
    directions = (directions * (component_std[0] / component_std).sqrt()).flatten(0, 1)
    rank_order = torch.linspace(1e-6, 0, directions.shape[1], device=std.device).diag()
    _, axes = torch.linalg.eigh(directions.T @ directions + rank_order)
    weight[start:, start:] = axes.T.flip(0)[: len(weight) - start] / component_std[0]


@torch.no_grad()
def _fold_standardization(layer: nn.Module, mean: Tensor, scale: Tensor) -> None:
    """Change a linear layer that takes ``(x - mean) * scale`` to take x."""
    assert isinstance(layer, nn.Linear)
    layer.weight.mul_(scale)
    layer.bias.sub_(layer.weight @ mean)
