"""From a scene's stored values to a network's input channels."""

from dataclasses import dataclass
from typing import Self

import dask.array as da
import numpy as np
import torch
from torch import Tensor, nn

from ...grid.tiling import TileWindow
from ...io.calibration import Calibration
from ...spectral.band_matching import impute_missing_bands
from ...spectral.projection import Projection
from ...spectral.scene import SceneArrays

_CPU_BATCH_SIZE = 2**18  # values, so that a batch is still in the cache when it is projected


class LinearProjection(nn.Module):
    """Calibration and a `Projection` in float32: ``weights @ (stored * gain + offset - mean)``."""

    gain: Tensor
    weights: Tensor
    means: Tensor  # of the physical values and of the stored values
    biases: Tensor

    def __init__(self, projection: Projection, calibration: Calibration | None = None) -> None:
        super().__init__()
        calibration = calibration or Calibration()
        gain, offset = (
            np.asarray(part, np.float64)[projection.bands] if np.ndim(part) else float(part)
            for part in (calibration.gain, calibration.offset)
        )
        gain = np.broadcast_to(gain, projection.mean.shape)
        self.has_gain = bool((gain != 1).any())
        # Centring comes first, because float32 products of large values would lose the noise.
        means = np.stack([projection.mean, projection.mean - offset])
        biases = (means.astype(np.float32) - means) @ projection.matrix.T
        buffers = {"gain": gain, "weights": projection.matrix, "means": means, "biases": biases}
        for name, array in buffers.items():
            self.register_buffer(name, torch.from_numpy(array.astype(np.float32, order="C")))

    def forward(self, values: Tensor) -> Tensor:
        """Map ``(band, y, x)`` to ``(y, x, channel)``. Integers are stored values."""
        is_stored = not values.is_floating_point()
        mean, bias = self.means[int(is_stored)], self.biases[int(is_stored)]
        row_count = values.shape[1]
        if values.is_cpu:
            row_count = max(_CPU_BATCH_SIZE // values[:, 0].numel(), 1)
        channels = self.weights.new_empty(*values.shape[1:], len(self.weights))
        for rows, output in zip(values.split(row_count, 1), channels.split(row_count), strict=True):
            pixels = rows.movedim(0, -1).to(torch.float32, copy=True).flatten(0, 1)
            if is_stored and self.has_gain:
                pixels *= self.gain
            torch.addmm(bias, pixels.sub_(mean), self.weights.T, out=output.flatten(0, 1))
        return channels


class ChannelProjection(nn.Module):
    """Projects spectra and heights, and joins them into channels that are 0 for nodata."""

    def __init__(self, spectra: LinearProjection, lidar: LinearProjection | None) -> None:
        super().__init__()
        self.spectra, self.lidar = spectra, lidar

    def forward(self, is_valid: Tensor, spectra: Tensor, heights: Tensor | None = None) -> Tensor:
        """Return ``(channel, y, x)``, with the channels last in memory."""
        with torch.autocast(spectra.device.type, enabled=False):
            channels = self.spectra(spectra)
            if self.lidar is not None:
                channels = torch.cat([channels, self.lidar(heights)], dim=2)
        if not is_valid.is_cpu or not is_valid.all():
            channels.masked_fill_(~is_valid[..., None], 0)
        return channels.movedim(-1, 0)


@dataclass(frozen=True, eq=False)
class ChannelReader:
    """Prepares the tiles of one scene for a `ChannelProjection`.

    Attributes
    ----------
    spectra, lidar
        The projections, whose `bands` are indexes into this scene.
    examples
        Complete spectra in ``spectra.bands``, from which missing bands are imputed.
    calibration
        Converts the tiles to physical values, if they hold stored integers.
    shape
        The scene's height and width.
    """

    spectra: Projection
    lidar: Projection | None
    examples: np.ndarray
    calibration: Calibration | None
    shape: tuple[int, ...]

    @classmethod
    def from_scene(
        cls, scene: SceneArrays, spectra: Projection, lidar: Projection | None, examples: np.ndarray
    ) -> Self:
        """Return a reader that uses the scene's stored integers if it has them."""
        calibration = None if scene.stored is None else scene.stored.calibration
        return cls(spectra, lidar, examples, calibration, scene.spectra.shape[1:])

    def list_arrays(self, scene: SceneArrays, heights: da.Array | None) -> list[da.Array]:
        """Return the arrays whose tiles `prepare_tile` takes."""
        spectra = scene.spectra if scene.stored is None else scene.stored.array
        return [spectra] if self.lidar is None or heights is None else [spectra, heights]

    def build_projection(self) -> ChannelProjection:
        """Return the module that takes the results of `prepare_tile`."""
        lidar = None if self.lidar is None else LinearProjection(self.lidar)
        return ChannelProjection(LinearProjection(self.spectra, self.calibration), lidar)

    def find_interior(self, window: TileWindow, halo: int) -> tuple[slice, slice]:
        """Return the part of a tile with a halo that lies inside the scene."""
        rows, columns = (
            slice(max(halo - part.start, 0), min(part.stop + halo, size) - part.start + halo)
            for part, size in zip(window, self.shape, strict=True)
        )
        return rows, columns

    def prepare_tile(
        self, tiles: list[np.ndarray], interior: tuple[slice, slice] = (slice(None), slice(None))
    ) -> list[np.ndarray]:
        """Return which pixels are valid, the used bands, and any used LiDAR layers.

        Integers stay as they are unless the `interior` may have nodata. Pixels outside it are
        invalid.
        """
        spectra = tiles[0]
        is_valid = np.zeros(spectra.shape[1:], bool)
        is_valid[interior] = True
        if spectra.dtype.kind != "f":
            if self.calibration is None:
                spectra = spectra.astype(np.float32)
            elif self.calibration.may_have_nodata(spectra[:, *interior]):
                spectra = self.calibration.decode(spectra)
        spectra = _select_bands(spectra, self.spectra.bands)
        if spectra.dtype.kind == "f" and not _find_complete(spectra).all():
            spectra = impute_missing_bands(spectra, self.examples)
            is_valid &= _find_complete(spectra)
        if self.lidar is None:
            return [is_valid, spectra]
        heights = _select_bands(tiles[1], self.lidar.bands).astype(np.float32, copy=False)
        return [is_valid & _find_complete(heights), spectra, heights]


def _select_bands(tile: np.ndarray, bands: np.ndarray) -> np.ndarray:
    return tile if np.array_equal(bands, np.arange(len(tile))) else tile[bands]


def _find_complete(tile: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.isfinite(tile.sum(axis=0))
