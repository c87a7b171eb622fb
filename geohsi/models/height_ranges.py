"""Penalising a class where the LiDAR lies far outside the range of its labels.

A roof can have the spectrum of a road. Linear and kernel members see height as one feature among a
hundred, so they call such a roof a road although no labelled road is that high.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_RANGE_QUANTILES = (0.02, 0.98)
_MIN_SCALE = 0.1  # relative to the standard deviation of all labels' heights
_MAX_PENALTY = 4.0  # in logits, so that a distinctive spectrum still wins


@dataclass(frozen=True)
class HeightRanges:
    """The range and the standard deviation ``(class, layer)`` of each class's heights."""

    low: Tensor
    high: Tensor
    scale: Tensor

    @classmethod
    def from_labels(cls, heights: Tensor, classes: np.ndarray, class_count: int) -> Self:
        """Summarise ``(label, layer)``. A class without labels gets the range of all of them."""
        min_scale = _MIN_SCALE * heights.std(dim=0, correction=0).clamp(min=1e-6)
        levels, rows = heights.new_tensor(_RANGE_QUANTILES), []
        for index in range(class_count):
            is_member = classes == index
            values = heights[_to_indexes(is_member, heights)] if is_member.any() else heights
            low, high = values.quantile(levels, dim=0)
            rows.append(torch.stack([low, high, values.std(dim=0, correction=0) + min_scale]))
        return cls(*torch.stack(rows, dim=1))

    def compute_penalties(self, heights: Tensor) -> Tensor:
        """Return the amounts ``(pixel, class)`` to subtract from the logits; 0 within a range."""
        excess = F.relu(self.low - heights[:, None]) + F.relu(heights[:, None] - self.high)
        penalties = (excess / self.scale).square() / 2
        return penalties.clamp(max=_MAX_PENALTY).mean(dim=2)


def compute_held_out_penalties(
    heights: Tensor, classes: np.ndarray, class_count: int, fold_indexes: np.ndarray
) -> Tensor:
    """Return each label's penalties ``(label, class)`` under the ranges of the other folds."""
    penalties = heights.new_zeros(len(heights), class_count)
    for fold in np.unique(fold_indexes):
        is_training = fold_indexes != fold
        if is_training.any():
            train, test = _to_indexes(is_training, heights), _to_indexes(~is_training, heights)
            ranges = HeightRanges.from_labels(heights[train], classes[is_training], class_count)
            penalties[test] = ranges.compute_penalties(heights[test])
    return penalties


def _to_indexes(mask: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask)).to(like.device)
