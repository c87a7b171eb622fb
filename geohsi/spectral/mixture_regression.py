"""Regression of class fractions on synthetic mixtures of library spectra.

The mixtures show a perceptron how spectra vary within each class, which least squares would
explain with fractions of other classes.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .endmembers import Endmembers, normalize_rows

_MAX_COMPONENT_COUNT = 24
_MAX_SPECTRA_PER_MIXTURE = 3
_NOISE_LEVEL = 0.03  # relative to the root mean square of the library
_MIXTURE_COUNT = 20_000
_HIDDEN_WIDTH = 64
_STEP_COUNT = 500
_BATCH_SIZE = 256
_LEARNING_RATE = 0.02
_WEIGHT_DECAY = 1.0  # with less, the result for a real scene depends twice as much on the seed


def draw_mixtures(
    endmembers: Endmembers, basis: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Mix one to three random spectra linearly, with noise.

    Returns
    -------
    coordinates : numpy.ndarray
        The mixtures ``(count, component)`` in the orthonormal `basis` ``(component, band)``.
    fractions : numpy.ndarray
        ``(count, class)``.
    """
    class_sizes = np.bincount(endmembers.class_indexes)
    # Equal odds for all classes would find a rare dark one, such as water, all over a scene. Equal
    # odds for all spectra would hardly train on it. So a class's odds are the root of its size.
    odds = class_sizes[endmembers.class_indexes] ** -0.5
    shape = (count, _MAX_SPECTRA_PER_MIXTURE)
    indexes = rng.choice(len(odds), shape, p=odds / odds.sum())
    last_used = rng.integers(_MAX_SPECTRA_PER_MIXTURE, size=(count, 1))
    is_used = np.arange(_MAX_SPECTRA_PER_MIXTURE) <= last_used
    weights = rng.exponential(size=shape) * is_used  # normalised, these are uniform on the simplex
    weights /= weights.sum(axis=1, keepdims=True)

    coordinates = np.einsum("ms,msc->mc", weights, (endmembers.spectra @ basis.T)[indexes])
    noise_std = _NOISE_LEVEL * np.sqrt(np.square(endmembers.spectra).mean())
    coordinates += rng.normal(0, noise_std, coordinates.shape)
    fractions = np.zeros((count, len(endmembers.class_names)))
    np.add.at(fractions, (np.arange(count)[:, None], endmembers.class_indexes[indexes]), weights)
    return coordinates, fractions


@dataclass(frozen=True, eq=False)
class MixtureRegressor:
    """A perceptron from the direction of a spectrum to its fractions, so shade has no effect.

    Attributes
    ----------
    basis
        The library's leading singular vectors, ``(component, band)``.
    layers
        The float32 weights ``(output, input)`` and biases ``(output, 1)`` of each layer.
    """

    basis: np.ndarray
    layers: tuple[tuple[np.ndarray, np.ndarray], ...]

    @classmethod
    def fit(cls, endmembers: Endmembers, seed: int) -> Self:
        """Train on synthetic mixtures of `endmembers`."""
        singular_vectors = np.linalg.svd(normalize_rows(endmembers.spectra), full_matrices=False).Vh
        basis = singular_vectors[:_MAX_COMPONENT_COUNT]
        rng = np.random.default_rng(seed)
        coordinates, fractions = draw_mixtures(endmembers, basis, _MIXTURE_COUNT, rng)
        directions = normalize_rows(coordinates)
        # One scale for all components, since whitening would amplify the noise in the last ones.
        mean, scale = directions.mean(axis=0), directions.std(axis=0).mean().clip(1e-6)
        (weights, biases), *layers = _train_perceptron((directions - mean) / scale, fractions, seed)
        weights /= scale
        biases -= weights @ mean[:, None]
        return cls(basis, ((weights, biases), *layers))

    def unmix(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return fractions ``(class, pixel)`` and squared residuals for ``(component, pixel)``.

        The perceptron reconstructs no spectrum, so it has no residual within the span of `basis`.
        """
        values = coordinates / np.linalg.norm(coordinates, axis=0)
        for weights, biases in self.layers[:-1]:
            values = weights @ values
            values += biases
            np.maximum(values, 0, out=values)
        weights, biases = self.layers[-1]
        logits = weights @ values + biases
        odds = np.exp(logits - logits.max(axis=0))
        return odds / odds.sum(axis=0), np.zeros(coordinates.shape[1])


def _train_perceptron(
    features: np.ndarray, fractions: np.ndarray, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the weights and biases of each layer, with ReLU between and softmax after them."""
    import torch
    from torch import nn

    from ..networks.recipes import Schedule, build_adamw
    from ..runtime.training import TrainingConfig, seed_torch, train_network

    schedule = Schedule(
        build_adamw(_WEIGHT_DECAY),
        _LEARNING_RATE,
        _BATCH_SIZE,
        step_count=lambda _: _STEP_COUNT,
        one_cycle=True,
    )
    config = TrainingConfig(seed=seed, device="cpu", progress=False)
    with seed_torch(seed, config.torch_device):
        inputs, targets = torch.from_numpy(features).float(), torch.from_numpy(fractions).float()
        network = nn.Sequential(
            nn.Linear(inputs.shape[1], _HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(_HIDDEN_WIDTH, targets.shape[1]),
            nn.Softmax(dim=1),
        )

        def compute_loss(batch: torch.Tensor) -> torch.Tensor:
            return nn.functional.mse_loss(network(inputs[batch]), targets[batch])

        train_network(network, compute_loss, len(inputs), schedule, config, title="Unmixing")
    return [
        (layer.weight.detach().numpy(), layer.bias.detach().numpy()[:, None])
        for layer in network
        if isinstance(layer, nn.Linear)
    ]
