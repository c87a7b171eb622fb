"""Layers that the window networks share, and the inversion of a custom module's softmax."""

from torch import Tensor, nn
from torch.nn import functional as F

Size3d = int | tuple[int, int, int]
_MIN_PROBABILITY = 1e-30
_SUM_TOLERANCE = 1e-5


def build_conv2d_block(in_channels: int, out_channels: int, padding: int = 0) -> list[nn.Module]:
    """Return a 3 x 3 convolution, a batch normalisation and a ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=padding)
    return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def build_conv3d_block(
    in_channels: int,
    out_channels: int,
    kernel_size: Size3d = 3,
    stride: Size3d = 1,
    padding: Size3d = 0,
) -> list[nn.Module]:
    """Return a convolution over (band, y, x), a batch normalisation and a ReLU."""
    convolution = nn.Conv3d(in_channels, out_channels, kernel_size, stride, padding)
    return [convolution, nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True)]


class ToVolume(nn.Module):
    """Converts ``(N, n_bands, w, w)`` to ``(N, 1, depth, w, w)``, padding the bands with zeros."""

    def __init__(self, n_bands: int, depth: int) -> None:
        super().__init__()
        self.padding = depth - n_bands

    def forward(self, spectra: Tensor) -> Tensor:
        return F.pad(spectra, (0, 0, 0, 0, 0, self.padding)).unsqueeze(1)


class RowMax(nn.Module):
    """Reduces ``(N, channels, rows, columns)`` to the maximum of each row."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.max(dim=-1).values


def are_probabilities(output: Tensor) -> bool:
    """Return whether each row of ``(N, n_classes)`` is a distribution over two or more classes."""
    sums_to_one = (output.sum(dim=1) - 1).abs().max() < _SUM_TOLERANCE
    return bool(output.shape[1] > 1 and output.min() >= 0 and sums_to_one)


def invert_softmax(probabilities: Tensor) -> Tensor:
    """Return finite logits whose softmax is `probabilities`."""
    return probabilities.clamp_min(_MIN_PROBABILITY).log()
