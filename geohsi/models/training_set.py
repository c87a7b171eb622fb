"""Labelled network inputs in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.legend import Legend
from ..labels.samples import LabelledPixels

_ARRAY_PREFIX = "training_set."


@dataclass(frozen=True)
class WindowBank:
    """Overlapping windows, with each pixel stored once. Indexing gives ``(N, channel, w, w)``.

    Attributes
    ----------
    pixels
        ``(pixel, channel)``.
    row_starts
        ``(window, w)``: the index in `pixels` of the first pixel of each row of each window.
    """

    pixels: Tensor
    row_starts: Tensor

    @classmethod
    def from_tile(cls, tile: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int) -> Self:
        """Cut the windows with these upper left corners from a tile ``(channel, y, x)``."""
        window_rows = rows[:, None] + np.arange(size)
        is_used = np.zeros(tile.shape[1:], bool)
        for offset in range(size):
            is_used[window_rows, columns[:, None] + offset] = True
        indexes = is_used.cumsum().reshape(is_used.shape) - 1
        pixels = np.moveaxis(tile, 0, -1)[is_used]
        return cls(
            torch.from_numpy(pixels), torch.from_numpy(indexes[window_rows, columns[:, None]])
        )

    @classmethod
    def from_windows(cls, windows: Tensor) -> Self:
        """Wrap separate windows ``(N, channel, w, w)``."""
        pixels, size = windows.movedim(1, -1).flatten(0, 2), windows.shape[-1]
        return cls(pixels, torch.arange(0, len(pixels), size).view(-1, size))

    @classmethod
    def concatenate(cls, banks: Sequence[Self]) -> Self:
        """Join the windows of several banks."""
        offsets = np.cumsum([0] + [len(bank.pixels) for bank in banks[:-1]]).tolist()
        row_starts = [bank.row_starts + offset for bank, offset in zip(banks, offsets, strict=True)]
        return cls(torch.cat([bank.pixels for bank in banks]), torch.cat(row_starts))

    def __len__(self) -> int:
        return len(self.row_starts)

    def __getitem__(self, indexes: Any) -> Tensor:
        offsets = torch.arange(self.row_starts.shape[1], device=self.pixels.device)
        return self.pixels[self.row_starts[indexes][..., None] + offsets].movedim(-1, -3)

    def reorder(self, order: np.ndarray) -> Self:
        """Return the windows in another order."""
        return replace(self, row_starts=self.row_starts[order])

    def to(self, device: torch.device) -> Self:
        """Copy the bank to a device."""
        return type(self)(self.pixels.to(device), self.row_starts.to(device))


Inputs = Tensor | WindowBank


@dataclass(frozen=True)
class TrainingSet:
    """Labels and their inputs, in random order.

    Attributes
    ----------
    inputs
        One item for each label: context features, a window, time steps or tokens.
    labels
        The labels. Their `scene_indexes` are site identifiers that are the same in every fit.
    weights
        The number of labelled pixels that each label represents, if the labels were subsampled.
    """

    inputs: Inputs
    labels: LabelledPixels
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def class_sizes(self) -> np.ndarray:
        """The number of labelled pixels of each class, before subsampling."""
        return np.bincount(self.labels.class_indexes, self.weights)

    def select(self, indexes: np.ndarray) -> Self:
        """Return some of the labels, with their inputs as a tensor."""
        return type(self)(self.inputs[indexes], self.labels[indexes], self.weights[indexes])

    def subsample(self, max_count: int, rng: np.random.Generator) -> Self:
        """Return at most `max_count` labels in random order. Only the largest classes lose any."""
        indexes, weights = draw_labels(self.labels, max_count, rng, self.weights)
        return replace(self.select(indexes), weights=weights)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays for a model file."""
        labels = self.labels
        arrays = {
            "inputs": self.inputs[:].numpy(),
            "positions": np.column_stack([labels.scene_indexes, labels.rows, labels.columns]),
            "labels": labels.targets,
            "weights": self.weights,
            "is_suggested": labels.is_suggested,
        }
        return {_ARRAY_PREFIX + name: array for name, array in arrays.items()}

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], legend: Legend | None, quantity: str | None
    ) -> Self | None:
        """Invert `to_arrays`, for a model of that legend or quantity. Return None if absent."""
        names = "inputs", "positions", "labels", "weights", "is_suggested"
        if _ARRAY_PREFIX + names[0] not in arrays:
            return None
        stored = [arrays[_ARRAY_PREFIX + name] for name in names]
        if len(set(map(len, stored))) > 1:
            raise ValueError("the arrays of its training set differ in length.")
        inputs, positions, known, weights, is_suggested = stored
        sites, rows, columns = positions.T
        if legend is None:
            codes = np.ones(len(known), np.int64)
            labels = LabelledPixels(
                sites, rows, columns, codes, Legend.from_codes([1]), known, quantity
            )
        else:
            labels = LabelledPixels(sites, rows, columns, known, legend)
        return cls(torch.tensor(inputs), replace(labels, is_suggested=is_suggested), weights)


def draw_labels(
    labels: LabelledPixels,
    max_count: int,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return shuffled indexes of at most `max_count` labels, and size-preserving weights."""
    classes = labels.class_indexes
    weights = np.ones(len(labels)) if weights is None else weights
    indexes = labels.sample_indexes(max(max_count, classes.max() + 1), rng)
    factors = np.bincount(classes, weights) / np.bincount(classes[indexes], weights[indexes])
    return indexes, weights[indexes] * factors[classes[indexes]]


def concatenate_inputs(parts: Sequence[Inputs]) -> Inputs:
    """Join inputs. Tensors are padded with zeros to one shape, as tokens need."""
    if any(isinstance(part, WindowBank) for part in parts):
        banks = [p if isinstance(p, WindowBank) else WindowBank.from_windows(p) for p in parts]
        return WindowBank.concatenate(banks)
    tensors = [part for part in parts if isinstance(part, Tensor)]
    shape = np.max([tensor.shape[1:] for tensor in tensors], axis=0)
    padded = []
    for tensor in tensors:
        widths = [(0, int(size)) for size in (shape - tensor.shape[1:])[::-1]]
        padded.append(F.pad(tensor, [width for pair in widths for width in pair]))
    return torch.cat(padded)


def check_trainable(
    labels: LabelledPixels, is_usable: np.ndarray, pretrained: Any
) -> LabelledPixels:
    """Return the usable labels. One class is enough if a pretrained model stores the others."""
    if pretrained is not None and pretrained.training_set is not None and is_usable.any():
        return labels[is_usable]
    return labels.select_trainable(is_usable)
