"""SITS-BERT with its input scaling and output layer, and the adapter for other series networks."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .discriminant import SeriesDiscriminant
from .layers import invert_softmax
from .sitsbert import SITSBERT

SERIES_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "NTC": lambda series: series,
    "NCT": lambda series: series.mT.contiguous(),
}


class SeriesEncoder(nn.Module):
    """SITS-BERT, the scaling of its input and, once it is trained on labels, a linear head.

    Parameters
    ----------
    n_classes, n_steps, n_bands
        The number of outputs of the head (0 for none) and of bands. `n_steps` is ignored, because
        the network takes any dates.
    predicts_residual
        If true, masked dates hold a smoother's estimate, and the network returns a correction to
        it on a standardised arcsinh scale. Otherwise they hold zeros among raw reflectances, and
        the network returns the values.
    """

    asinh_scale: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self, n_classes: int, n_steps: int, n_bands: int, *, predicts_residual: bool = True
    ) -> None:
        super().__init__()
        self.predicts_residual = predicts_residual
        dropout = 0.0 if predicts_residual else 0.1
        self.bert = SITSBERT(n_bands, marker=predicts_residual, dropout=dropout)
        self.head = nn.Linear(SITSBERT.width, n_classes) if n_classes else None
        self.register_buffer("asinh_scale", torch.ones(n_bands))
        self.register_buffer("mean", torch.zeros(n_bands))
        self.register_buffer("std", torch.ones(n_bands))
        if predicts_residual:  # so that training starts from the smoother's estimate
            nn.init.zeros_(self.bert.output.weight)
            nn.init.zeros_(self.bert.output.bias)

    @property
    def network(self) -> SITSBERT:
        """The transformer."""
        return self.bert

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that rebuild this network."""
        return {"predicts_residual": self.predicts_residual}

    def scale(self, values: Tensor) -> Tensor:
        """Convert reflectances ``(..., band)`` to the network's scale."""
        if not self.predicts_residual:
            return values
        return ((values / self.asinh_scale).asinh() - self.mean) / self.std

    def unscale(self, scaled: Tensor) -> Tensor:
        """Invert `scale`."""
        if not self.predicts_residual:
            return scaled
        return (scaled * self.std + self.mean).sinh() * self.asinh_scale

    def reconstruct(self, values: Tensor, day: Tensor, observed: Tensor, first: int = 0) -> Tensor:
        """Return scaled estimates ``(N, token, band)`` for the tokens from index `first`."""
        inputs = self.scale(values)
        outputs = self.bert.output(self.bert.encode(inputs, day, observed, first))
        return outputs + inputs[:, first:] if self.predicts_residual else outputs

    def pool(self, values: Tensor, day: Tensor, observed: Tensor, weights: Tensor) -> Tensor:
        """Return the sum ``(N, 128)`` of the tokens' features, by `weights` ``(N, token)``."""
        features = self.bert.encode(self.scale(values), day, observed)
        return (features * weights[..., None]).sum(dim=1)

    def embed(self, packed: Tensor) -> Tensor:
        """Return the mean features ``(N, 128)`` of packed tokens ``(N, year, token, band + 2)``.

        After the bands come the day of the year and a state: 0 for padding, 1 for a date that is
        only attended to, and 2 for one that is also averaged.
        """
        tokens = packed.flatten(0, 1)
        states = tokens[..., -1]
        # Attention needs at least one key, even in a year without a clear date.
        observed = (states > 0) | (states == 0).all(dim=1, keepdim=True)
        sums = self.pool(tokens[..., :-2], tokens[..., -2], observed, (states == 2).float())
        counts = (packed[..., -1] == 2).sum(dim=(1, 2)).clamp(min=1)
        return sums.unflatten(0, packed.shape[:2]).sum(dim=1) / counts[:, None]

    def forward(self, packed: Tensor) -> Tensor:
        """Return the head's outputs for packed tokens; see `embed`."""
        assert self.head is not None
        return self.head(self.embed(packed))


class SeriesBlend(nn.Module):
    """The mixture of a discriminant and SITS-BERT that files of model format 3 may hold."""

    mixture_weights: Tensor

    def __init__(
        self,
        n_classes: int,
        n_steps: int,
        n_bands: int,
        *,
        predicts_residual: bool,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.discriminant = SeriesDiscriminant(n_classes, n_steps, n_bands, **settings)
        self.encoder = SeriesEncoder(n_classes, 0, n_bands, predicts_residual=predicts_residual)
        self.register_buffer("mixture_weights", torch.ones(2))

    @property
    def network(self) -> nn.Module:
        """This module."""
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that rebuild this network."""
        return self.discriminant.settings | self.encoder.settings


class SeriesAdapter(nn.Module):
    """Calls any network on series ``(N, step, band)``, and returns logits ``(N, output)``.

    Parameters
    ----------
    network
        If its ``forward`` requires a second argument, that gets the days ``(N, step)``.
    day
        The day of the year of each step.
    layout
        A key of `SERIES_LAYOUTS`.
    softmax
        Whether the network returns probabilities.
    """

    day: Tensor

    def __init__(
        self, network: nn.Module, day: Tensor, layout: str = "NTC", *, softmax: bool = False
    ) -> None:
        super().__init__()
        self.network, self.layout, self.softmax = network, layout, softmax
        required = [
            parameter
            for parameter in inspect.signature(network.forward).parameters.values()
            if parameter.kind < parameter.VAR_POSITIONAL and parameter.default is parameter.empty
        ]
        self.takes_day = len(required) > 1
        self.register_buffer("day", day, persistent=False)

    def forward(self, series: Tensor) -> Tensor:
        arguments = [SERIES_LAYOUTS[self.layout](series)]
        if self.takes_day:
            arguments.append(self.day.repeat(len(series), 1))
        output = self.network(*arguments)
        logits = output[0] if isinstance(output, tuple | list) else output
        logits = logits.reshape(len(series), -1)
        return invert_softmax(logits) if self.softmax else logits
