"""SSRN: spectral residual blocks, followed by spatial ones."""

from torch import Tensor, nn

from .layers import ToVolume, build_conv2d_block, build_conv3d_block

_BLOCK_CHANNELS = 24
_SPECTRAL_FEATURE_COUNT = 128


class SSRN(nn.Module):
    """Classifies 7 x 7 windows of spectra (Zhong et al. 2018, IEEE TGRS 56).

    Call it on ``(N, n_bands, 7, 7)``. It returns logits ``(N, n_classes)``.

    Parameters
    ----------
    n_classes
        Number of classes.
    n_bands
        Number of bands. Fewer than 7 are padded with zeros.
    """

    window = 7

    def __init__(self, n_classes: int, n_bands: int = 200) -> None:
        super().__init__()
        self.n_bands = n_bands
        depth = max(n_bands, 7)
        strided_depth = (depth - 7) // 2 + 1
        self.layers = nn.Sequential(
            ToVolume(n_bands, depth),
            *build_conv3d_block(1, _BLOCK_CHANNELS, (7, 1, 1), stride=(2, 1, 1)),
            _build_spectral_block(),
            _build_spectral_block(),
            *build_conv3d_block(_BLOCK_CHANNELS, _SPECTRAL_FEATURE_COUNT, (strided_depth, 1, 1)),
            nn.Flatten(1, 2),
            *build_conv2d_block(_SPECTRAL_FEATURE_COUNT, _BLOCK_CHANNELS),
            _build_spatial_block(),
            _build_spatial_block(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(0.5),
            nn.Linear(_BLOCK_CHANNELS, n_classes),
        )

    def forward(self, spectra: Tensor) -> Tensor:
        return self.layers(spectra)


class _ResidualBlock(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def _build_spectral_block() -> _ResidualBlock:
    return _ResidualBlock(
        *build_conv3d_block(_BLOCK_CHANNELS, _BLOCK_CHANNELS, (7, 1, 1), padding=(3, 0, 0)),
        *build_conv3d_block(_BLOCK_CHANNELS, _BLOCK_CHANNELS, (7, 1, 1), padding=(3, 0, 0)),
    )


def _build_spatial_block() -> _ResidualBlock:
    return _ResidualBlock(
        *build_conv2d_block(_BLOCK_CHANNELS, _BLOCK_CHANNELS, padding=1),
        *build_conv2d_block(_BLOCK_CHANNELS, _BLOCK_CHANNELS, padding=1),
    )
