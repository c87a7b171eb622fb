"""HybridSN: three 3-D convolutions, one 2-D convolution and three linear layers."""

from torch import Tensor, nn

from .layers import ToVolume


class HybridSN(nn.Module):
    """Classifies 25 x 25 windows of principal components (Roy et al. 2020, IEEE GRSL 17).

    Call it on ``(N, n_bands, 25, 25)``. It returns logits ``(N, n_classes)``.

    Parameters
    ----------
    n_classes
        Number of classes.
    n_bands
        Number of components. Fewer than 13 are padded with zeros.
    """

    window = 25

    def __init__(self, n_classes: int, n_bands: int = 30) -> None:
        super().__init__()
        self.n_bands = n_bands
        depth = max(n_bands, 13)
        self.layers = nn.Sequential(
            ToVolume(n_bands, depth),
            nn.Conv3d(1, 8, (7, 3, 3)),
            nn.ReLU(inplace=True),
            nn.Conv3d(8, 16, (5, 3, 3)),
            nn.ReLU(inplace=True),
            nn.Conv3d(16, 32, 3),
            nn.ReLU(inplace=True),
            nn.Flatten(1, 2),
            nn.Conv2d(32 * (depth - 12), 64, 3),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(64 * 17 * 17, 256),
            nn.ReLU(inplace=True),
            nn.Dropout(0.4),
            nn.Linear(256, 128),
            nn.ReLU(inplace=True),
            nn.Dropout(0.4),
            nn.Linear(128, n_classes),
        )

    def forward(self, spectra: Tensor) -> Tensor:
        return self.layers(spectra)
