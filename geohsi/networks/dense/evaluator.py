"""Evaluating a window network at every pixel of a tile, sharing the work of overlapping windows."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..window_adapter import WindowAdapter
from .compiler import compile_recording
from .kernels import RowKernel
from .recording import RECORDED_WINDOW_COUNT, record_forward

_MIN_ROW_LENGTH = 32
_MAX_ROW_LENGTH = 1024  # long enough for fast matrix products, and short enough for the cache
_MAX_ROW_BUFFER_ELEMENTS = 2**25  # in the live rows of all maps
_GPU_MEMORY_FRACTION = 1 / 4  # for the maps of one tile
_MAX_GPU_TENSOR_ELEMENTS = 2**31 - 1  # many GPU kernels use 32-bit indexes


def get_gpu_memory(device: torch.device) -> int:
    """Return the memory of a GPU in bytes, or 0 for any other device."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else 0


class DenseEvaluator:
    """Computes the eval-mode logits of a window network for all windows of a tile.

    Parameters
    ----------
    network
        A `WindowAdapter` module or a built-in network, on the device that the tiles will be on.

    Attributes
    ----------
    program, dense_fraction, first_windowed_operation
        As in `CompiledNetwork`.

    Raises
    ------
    UnsupportedOperationError
        If a recording of the forward pass would not be valid for other windows.
    """

    @torch.inference_mode()
    def __init__(self, network: Any) -> None:
        if not isinstance(network, WindowAdapter):
            network = _wrap_built_in_network(network)
        self.window = network.window
        shape = RECORDED_WINDOW_COUNT, sum(network.input_sizes), self.window, self.window
        compiled = compile_recording(record_forward(network, network.generate_noise(*shape)))
        self.program = compiled.program
        self.dense_fraction = compiled.dense_fraction
        self.first_windowed_operation = compiled.first_windowed_operation
        # Pack the weights now: later calls may run in several threads, or under autocast.
        for feature_map in self.program.maps.values():
            if isinstance(feature_map.definition.function, RowKernel):
                _ = feature_map.definition.function.implementation

    @torch.inference_mode()
    def __call__(self, tile: Tensor, row_length: int | None = None) -> Tensor:
        """Return the logits of every window of a tile.

        Parameters
        ----------
        tile : Tensor of shape (n_channels, height + window - 1, width + window - 1)
            The network's inputs, concatenated along the channels.
        row_length
            Stream the tile in rows of at most this many pixels. By default, a CPU uses a length
            that suits its cache, and a GPU uses `evaluate_by_map`.

        Returns
        -------
        Tensor of shape (n_classes, height, width)
        """
        if row_length is None:
            if not tile.is_cpu:
                return self.evaluate_by_map(tile)
            row_length = _MAX_ROW_BUFFER_ELEMENTS // self.program.elements_per_column
            row_length = min(max(row_length, _MIN_ROW_LENGTH), _MAX_ROW_LENGTH)
        pixels, overlap = tile.permute(1, 2, 0), self.window - 1
        height, width = pixels.shape[0] - overlap, pixels.shape[1] - overlap
        strip_count = self._select_strip_count(height, width, row_length)
        if strip_count > 1:
            return self._evaluate_side_by_side(pixels, strip_count).permute(2, 0, 1)
        part_width = math.ceil(width / math.ceil(width / row_length))
        parts = [
            self._evaluate_by_row(pixels[:, left : left + part_width + overlap])
            for left in range(0, width, part_width)
        ]
        return torch.cat(parts, dim=1).permute(2, 0, 1)

    @torch.inference_mode()
    def evaluate_by_map(self, tile: Tensor) -> Tensor:
        """Return the same logits as a call, computing each feature map for the whole tile at once.

        If the maps do not fit in the GPU's memory, the tile is split into horizontal strips.
        """
        pixels, overlap = tile.permute(1, 2, 0), self.window - 1
        height, width = pixels.shape[0] - overlap, pixels.shape[1] - overlap
        strip_height = height
        gpu_bytes = _GPU_MEMORY_FRACTION * get_gpu_memory(tile.device)
        if gpu_bytes:
            max_pixel_count = min(
                int(gpu_bytes / torch.float32.itemsize) // self.program.elements_per_pixel,
                _MAX_GPU_TENSOR_ELEMENTS // self.program.max_feature_count,
            )
            strip_height = max(max_pixel_count // pixels.shape[1] - overlap, self.window)
        logits = [
            self.program.run_tile(strip, len(strip) - overlap, width)
            for strip in self._split_strips(pixels, strip_height)
        ]
        return torch.cat(logits).permute(2, 0, 1)

    def _evaluate_by_row(self, pixels: Tensor) -> Tensor:
        """Return the logits (height, width, n_classes) of a tile whose channels are last."""
        height, width = (size - self.window + 1 for size in pixels.shape[:2])
        rows = list(self.program.run_rows(pixels, height, width))
        return torch.cat(rows).view(height, width, -1)

    def _select_strip_count(self, height: int, width: int, row_length: int) -> int:
        """Return the cheapest number of strips that fit side by side in `row_length` pixels."""
        overlap = self.window - 1
        max_count = min((row_length + overlap) // (width + overlap), height)

        def estimate_cost(count: int) -> int:
            combined_width = count * (width + overlap) - overlap
            return self.program.estimate_cost(math.ceil(height / count), combined_width)

        return min(range(1, max_count + 1), key=estimate_cost, default=1)

    def _evaluate_side_by_side(self, pixels: Tensor, strip_count: int) -> Tensor:
        """Evaluate a narrow tile with its strips concatenated along x, in fewer, longer rows."""
        overlap = self.window - 1
        height, width = pixels.shape[0] - overlap, pixels.shape[1] - overlap
        strip_height = math.ceil(height / strip_count)
        pixels = F.pad(pixels, (0, 0, 0, 0, 0, -height % strip_height))
        logits = self._evaluate_by_row(torch.cat(self._split_strips(pixels, strip_height), dim=1))
        strips = logits.split(width + overlap, dim=1)
        return torch.cat([strip[:, :width] for strip in strips])[:height]

    def _split_strips(self, pixels: Tensor, strip_height: int) -> list[Tensor]:
        """Return overlapping horizontal strips, each with up to `strip_height` rows of windows."""
        overlap = self.window - 1
        tops = range(0, len(pixels) - overlap, strip_height)
        return [pixels[top : top + strip_height + overlap] for top in tops]


def _wrap_built_in_network(network: Any) -> WindowAdapter:
    input_sizes: tuple[int, ...] = (network.n_bands,)
    if getattr(network, "n_lidar", 0):
        input_sizes += (network.n_lidar,)
    if network.training:
        network = copy.deepcopy(network).eval()
    return WindowAdapter(network, network.window, input_sizes)
