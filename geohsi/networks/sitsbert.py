"""SITS-BERT: a transformer over the dates of one pixel."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_HEAD_COUNT = 8
_LAYER_COUNT = 4


class SITSBERT(nn.Module):
    """A small version of Yuan and Lin's SITS-BERT (IEEE JSTARS 14, 2021).

    Call it on values ``(N, T, n_bands)`` and days of the year ``(N, T)``. It returns a series of
    the same shape as the values. With ``observed``, a boolean ``(N, T)``, the unobserved dates get
    an output but are masked out of the attention. Every series needs an observed date.

    Parameters
    ----------
    n_bands
        Number of bands.
    marker
        Add a learned mask embedding to the tokens of unobserved dates.
    dropout
        Dropout rate in the transformer layers.
    """

    width = 128
    frequencies: Tensor

    def __init__(self, n_bands: int = 4, *, marker: bool = False, dropout: float = 0.1) -> None:
        super().__init__()
        half_width = self.width // 2
        self.embedding = nn.Linear(n_bands, half_width)
        self.marker = nn.Parameter(torch.zeros(self.width)) if marker else None
        self.layers = nn.ModuleList(
            _TransformerLayer(self.width, dropout) for _ in range(_LAYER_COUNT)
        )
        self.output = nn.Linear(self.width, n_bands)
        frequencies = 10000.0 ** -(torch.arange(0, half_width, 2, device="cpu") / half_width)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, values: Tensor, day: Tensor, observed: Tensor | None = None) -> Tensor:
        return self.output(self.encode(values, day, observed))

    def encode(
        self, values: Tensor, day: Tensor, observed: Tensor | None = None, first_query: int = 0
    ) -> Tensor:
        """Return the features ``(N, T - first_query, 128)`` of the dates from `first_query` on.

        If `first_query` is positive, those dates must all be unobserved. They are then left out of
        the keys, and the last layer computes only their features.
        """
        angles = day[..., None] * self.frequencies
        day_encoding = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)
        tokens = torch.cat([self.embedding(values), day_encoding], dim=-1)
        if observed is not None and self.marker is not None:
            tokens = tokens + self.marker * ~observed[..., None]
        key_count = first_query or tokens.shape[1]
        key_mask = None if observed is None else observed[:, None, None, :key_count]
        *hidden_layers, last_layer = self.layers
        for layer in hidden_layers:
            tokens = layer(tokens, key_mask, key_count, 0)
        return last_layer(tokens, key_mask, key_count, first_query)

    def embed(self, values: Tensor, day: Tensor, observed: Tensor | None = None) -> Tensor:
        """Return the mean ``(N, 128)`` of the features of the observed dates."""
        if observed is None:
            return self.encode(values, day).mean(dim=1)
        weights = observed[..., None]
        features = self.encode(values.where(weights, 0), day, observed)
        return (features * weights).sum(dim=1) / weights.sum(dim=1)


class _TransformerLayer(nn.Module):
    """A post-norm encoder layer. `project` and `mix` are the attention's two projections."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 2 * width),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Linear(2 * width, width),
        )
        self.attention_norm = nn.LayerNorm(width)
        self.output_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, tokens: Tensor, key_mask: Tensor | None, key_count: int, first_query: int
    ) -> Tensor:
        query, key, value = self.project(tokens).unflatten(-1, (3, _HEAD_COUNT, -1)).unbind(2)
        attended = F.scaled_dot_product_attention(
            query[:, first_query:].transpose(1, 2),
            key[:, :key_count].transpose(1, 2),
            value[:, :key_count].transpose(1, 2),
            attn_mask=key_mask,
            dropout_p=self.dropout.p if self.training else 0.0,
        )
        attended = self.mix(attended.transpose(1, 2).flatten(2))
        tokens = self.attention_norm(tokens[:, first_query:] + self.dropout(attended))
        return self.output_norm(tokens + self.dropout(self.feed_forward(tokens)))
