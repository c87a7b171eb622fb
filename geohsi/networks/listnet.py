"""LiSTNet: principal components fused with LiDAR."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import RowMax, ToVolume, build_conv2d_block, build_conv3d_block

_BRANCH_FEATURE_COUNT = 256 * 5  # the channels and rows of the last convolution


class LiSTNet(nn.Module):
    """Classifies 11 x 11 windows of principal components, with or without LiDAR.

    Call it as ``network(spectra, lidar)`` or ``network(spectra)`` on ``(N, n_bands, 11, 11)``
    and ``(N, n_lidar, 11, 11)``. It returns logits ``(N, n_classes)``.

    Parameters
    ----------
    n_classes
        Number of classes.
    n_bands
        Number of components. Fewer than 19 are padded with zeros.
    n_lidar
        Number of LiDAR layers. With 0, only the spectral branch and its head exist.
    """

    window = 11

    def __init__(self, n_classes: int, n_bands: int = 30, n_lidar: int = 1) -> None:
        super().__init__()
        self.n_bands, self.n_lidar = n_bands, n_lidar
        depth = max(n_bands, 19)
        self.dropout = nn.Dropout(0.6)
        self.spectra = nn.Sequential(
            ToVolume(n_bands, depth),
            *build_conv3d_block(1, 8, kernel_size=(9, 3, 3)),
            *build_conv3d_block(8, 16, kernel_size=(7, 3, 3)),
            *build_conv3d_block(16, 32, kernel_size=(5, 3, 3)),
            nn.Flatten(1, 2),
            *build_conv2d_block(32 * (depth - 18), 256, padding=1),
            RowMax(),
            nn.Flatten(),
        )
        self.spectral_head = nn.Linear(_BRANCH_FEATURE_COUNT, n_classes)
        if n_lidar:
            self.lidar = nn.Sequential(
                *build_conv2d_block(n_lidar, 64),
                *build_conv2d_block(64, 128),
                *build_conv2d_block(128, 256),
                RowMax(),
                nn.Flatten(),
            )
            self.lidar_head = nn.Linear(_BRANCH_FEATURE_COUNT, n_classes)
            self.joint_head = nn.Linear(2 * _BRANCH_FEATURE_COUNT, n_classes)
            self.lidar_gate = nn.Parameter(torch.ones(()))
            self.spectral_gate = nn.Parameter(torch.ones(()))

    def forward(self, spectra: Tensor, lidar: Tensor | None = None) -> Tensor:
        if lidar is None and self.n_lidar > 0:
            raise ValueError(f"lidar must have n_lidar={self.n_lidar} layers, got None.")
        if lidar is not None and self.n_lidar == 0:
            raise ValueError(f"lidar must be None for n_lidar=0, got shape {tuple(lidar.shape)}.")
        spectral_features = self.spectra(spectra)
        if lidar is not None and not self.dropout.training:
            features = torch.cat([spectral_features, self.lidar(lidar)], dim=1)
            return F.linear(features, *self._merge_heads())
        spectral_logits = self.spectral_head(self.dropout(spectral_features))
        if lidar is None:
            return spectral_logits
        lidar_features = self.lidar(lidar)
        return (
            self.lidar_gate.sigmoid() * self.lidar_head(self.dropout(lidar_features))
            + self.spectral_gate.sigmoid() * spectral_logits
            + self.joint_head(self.dropout(torch.cat([spectral_features, lidar_features], dim=1)))
        )

    def _merge_heads(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of one linear layer that equals the heads without dropout."""
        gated_heads = (self.spectral_gate, self.spectral_head), (self.lidar_gate, self.lidar_head)
        weight = torch.cat([gate.sigmoid() * head.weight for gate, head in gated_heads], dim=1)
        bias = sum(gate.sigmoid() * head.bias for gate, head in gated_heads)
        return self.joint_head.weight + weight, self.joint_head.bias + bias
