"""CNN3D: three blocks of two 3-D convolutions and a max pooling."""

from torch import Tensor, nn

from .layers import ToVolume, build_conv3d_block


class CNN3D(nn.Module):
    """Classifies 19 x 19 windows of spectra.

    Call it on ``(N, n_bands, 19, 19)``. It returns logits ``(N, n_classes)``.

    Parameters
    ----------
    n_classes
        Number of classes.
    n_bands
        Number of bands. Fewer than 38 are padded with zeros.
    """

    window = 19

    def __init__(self, n_classes: int, n_bands: int = 200) -> None:
        super().__init__()
        self.n_bands = n_bands
        depth = max(n_bands, 38)
        pooled_depth = ((depth - 3) // 5 + 1) // 8
        self.layers = nn.Sequential(
            ToVolume(n_bands, depth),
            *build_conv3d_block(1, 16, stride=(5, 1, 1)),
            *build_conv3d_block(16, 16, padding=1),
            nn.MaxPool3d(2),
            *build_conv3d_block(16, 32, padding=1),
            *build_conv3d_block(32, 32, padding=1),
            nn.MaxPool3d(2),
            *build_conv3d_block(32, 64, padding=1),
            *build_conv3d_block(64, 64, padding=1),
            nn.MaxPool3d(2),
            nn.Flatten(),
            nn.Linear(64 * pooled_depth * 2 * 2, 128),
            nn.BatchNorm1d(128),
            nn.ReLU(inplace=True),
            nn.Dropout(0.5),
            nn.Linear(128, n_classes),
        )

    def forward(self, spectra: Tensor) -> Tensor:
        return self.layers(spectra)
