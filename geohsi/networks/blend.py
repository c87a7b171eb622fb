"""The mixture of a discriminant and a LiSTNet that files of model format 3 may hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .dense.evaluator import DenseEvaluator
from .discriminant import Discriminant, mix_outputs
from .listnet import LiSTNet


class Blend(nn.Module):
    """The weighted mean of the probabilities of a `Discriminant` and a `LiSTNet`.

    It is called as the discriminant is. LiSTNet gets the centre of the window, through a linear
    map from the discriminant's components to its own `n_channels`.
    """

    mixture_weights: Tensor
    inverse_temperature: Tensor  # of LiSTNet's logits

    def __init__(
        self, n_classes: int, n_bands: int, n_lidar: int = 0, *, n_channels: int, **settings: Any
    ) -> None:
        super().__init__()
        self.n_bands = n_bands
        self.discriminant = Discriminant(n_classes, n_bands, n_lidar, **settings)
        self.channels = nn.Linear(n_bands, n_channels, bias=False)
        self.listnet = LiSTNet(n_classes, n_channels, n_lidar)
        self.register_buffer("mixture_weights", torch.ones(2))
        self.register_buffer("inverse_temperature", torch.ones(()))

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that rebuild this network."""
        return self.discriminant.settings | {"n_channels": self.listnet.n_bands}

    @property
    def window(self) -> int:
        """The width of the receptive field in pixels."""
        return max(self.discriminant.window, self.listnet.window)

    def forward(self, spectra: Tensor, lidar: Tensor | None = None) -> Tensor:
        windows = spectra if lidar is None else torch.cat([spectra, lidar], dim=1)
        discriminant_input, listnet_input = self._prepare_inputs(windows)
        channels, heights = listnet_input.tensor_split([self.listnet.n_bands], dim=1)
        listnet_logits = self.listnet(channels, None if lidar is None else heights)
        return self._mix(self.discriminant(discriminant_input), listnet_logits)

    def build_evaluator(self) -> Callable[[Tensor], Tensor]:
        """Return a function like `Discriminant.evaluate_tile`."""
        evaluate_listnet = DenseEvaluator(self.listnet)

        def evaluate_tile(tile: Tensor) -> Tensor:
            discriminant_input, listnet_input = self._prepare_inputs(tile)
            logits = self.discriminant.evaluate_tile(discriminant_input)
            mixed = self._mix(logits.flatten(1).T, evaluate_listnet(listnet_input).flatten(1).T)
            return mixed.T.unflatten(1, logits.shape[1:])

        return evaluate_tile

    def _prepare_inputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs of the discriminant and of LiSTNet, from ``(..., channel, y, x)``."""
        pixels = self._crop(images, self.listnet.window).movedim(-3, -1)
        components, heights = pixels.tensor_split([self.n_bands], dim=-1)
        channels = torch.cat([self.channels(components).float(), heights], dim=-1)
        return self._crop(images, self.discriminant.window), channels.movedim(-1, -3)

    def _crop(self, images: Tensor, window: int) -> Tensor:
        margin = (self.window - window) // 2
        return images[..., margin : images.shape[-2] - margin, margin : images.shape[-1] - margin]

    def _mix(self, discriminant_logits: Tensor, listnet_logits: Tensor) -> Tensor:
        logits = [discriminant_logits, listnet_logits.float() * self.inverse_temperature]
        return mix_outputs(torch.stack(logits), self.mixture_weights)
