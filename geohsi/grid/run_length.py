"""Run-length encoded rasters, whose memory use does not depend on their area."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import Task

MAX_IN_MEMORY_PIXELS = 2**25  # a larger raster of labels is lazy
_CHUNK_PIXELS = 2**24


@dataclass(frozen=True)
class RunLengthRaster:
    """A raster that is run-length encoded in row-major order.

    Attributes
    ----------
    offsets : ndarray of shape (run_count + 1,)
        The flat pixel index at which each run starts, followed by the number of pixels.
    values : ndarray of shape (run_count,)
        The value of each run.
    shape
        The shape of the decoded raster.
    """

    offsets: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """Encode a dense array."""
        flat = array.ravel()
        bits = flat.view(f"u{flat.itemsize}")  # compared bitwise, so that NaN equals NaN
        offsets = np.concatenate([[0], np.flatnonzero(bits[1:] != bits[:-1]) + 1, [len(flat)]])
        return cls(offsets, flat[offsets[:-1]], array.shape)

    @classmethod
    def from_pixels(
        cls, pixels: np.ndarray, values: np.ndarray, fill_value: float, shape: tuple[int, ...]
    ) -> Self:
        """Encode `values` at the increasing flat indexes `pixels`, and `fill_value` elsewhere."""
        pixel_bounds = np.column_stack([pixels, pixels + 1]).ravel()
        offsets = np.concatenate([[0], pixel_bounds, [np.prod(shape)]])
        run_values = np.full(len(offsets) - 1, fill_value, values.dtype)
        run_values[1::2] = values
        return cls(offsets, run_values, shape)

    @property
    def lengths(self) -> np.ndarray:
        """The number of pixels in each run."""
        return np.diff(self.offsets)

    def get_values(self, pixels: np.ndarray) -> np.ndarray:
        """Return the values at the flat indexes `pixels`."""
        return self.values[self.offsets[1:-1].searchsorted(pixels, "right")]

    def overlay(self, top: "RunLengthRaster", transparent: float) -> "RunLengthRaster":
        """Return this raster with the values of `top` wherever those are not `transparent`."""
        if (top.values == transparent).all():
            return self
        offsets = np.sort(np.concatenate([self.offsets[:-1], top.offsets[:-1]]), kind="stable")
        top_values = top.get_values(offsets)
        values = np.where(top_values == transparent, self.get_values(offsets), top_values)
        return RunLengthRaster(np.append(offsets, self.offsets[-1]), values, self.shape)

    def to_numpy(self) -> np.ndarray:
        """Decode the raster in memory."""
        return self.values.repeat(self.lengths).reshape(self.shape)

    def to_array(self) -> np.ndarray | da.Array:
        """Decode the raster, lazily if it has more than `MAX_IN_MEMORY_PIXELS` pixels."""
        height, width = self.shape
        if height * width <= MAX_IN_MEMORY_PIXELS:
            return self.to_numpy()
        name = f"run-length-{tokenize(self.offsets, self.values, self.shape)}"
        chunk_height = max(_CHUNK_PIXELS // width, 1)
        row_bounds = [*range(0, height, chunk_height), height]
        graph = {}
        for index, (top, bottom) in enumerate(pairwise(row_bounds)):
            key = (name, index, 0)
            graph[key] = Task(key, self._slice_rows(top, bottom).to_numpy)
        chunks = tuple(np.diff(row_bounds).tolist()), (width,)
        return da.Array(graph, name, chunks, meta=np.empty((0, 0), self.values.dtype))

    def _slice_rows(self, top: int, bottom: int) -> "RunLengthRaster":
        """Return the rows from `top` up to, but excluding, `bottom`."""
        width = self.shape[1]
        start, stop = top * width, bottom * width
        first_run = self.offsets.searchsorted(start, "right") - 1
        stop_run = self.offsets.searchsorted(stop)
        offsets = self.offsets[first_run : stop_run + 1].clip(start, stop) - start
        return RunLengthRaster(offsets, self.values[first_run:stop_run], (bottom - top, width))
