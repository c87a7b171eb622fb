"""Arrays in HDF5 files. h5py's handles cannot be pickled, so each read opens the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from ...core.errors import wrap_read_errors
from ..files import File
from ..raster import WindowKey

if TYPE_CHECKING:
    import h5py

HDF5_ERRORS = (KeyError, RuntimeError, TypeError)  # what h5py raises for a damaged file


@contextmanager
def open_hdf5(source: File) -> Iterator["h5py.File"]:
    """Open a file with h5py. Any read error names it."""
    import h5py

    with (
        source.open_path_or_stream() as path,
        wrap_read_errors(source, *HDF5_ERRORS),
        h5py.File(path) as file,
    ):
        yield file


@dataclass(frozen=True)
class Hdf5Array:
    """An HDF5 dataset as an array (band, y, x) that opens its file when it is sliced.

    `axes` gives for each stored axis its index in (band, y, x). `block_shape` is the rows and
    columns of a stored chunk.
    """

    file: File
    dataset_name: str
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    block_shape: tuple[int, int]
    ndim = 3

    @classmethod
    def from_dataset(cls, file: File, stored: "h5py.Dataset", axes: tuple[int, ...]) -> Self:
        """Describe the dataset `stored` of `file`, which may lack the band axis."""
        sizes = dict(zip(axes, stored.shape, strict=True))
        block = dict(zip(axes, stored.chunks or stored.shape, strict=True))
        if not stored.chunks:  # a contiguous array is read in whole lines
            outer_spatial_axis = next(axis for axis in axes if axis != 0)
            block[outer_spatial_axis] = 1
        shape = (sizes.get(0, 1), sizes[1], sizes[2])
        return cls(file, stored.name, axes, shape, stored.dtype, (block[1], block[2]))

    def __getitem__(self, key: WindowKey) -> np.ndarray:
        with open_hdf5(self.file) as file:
            stored = file[self.dataset_name][tuple(key[axis] for axis in self.axes)]
        values = stored.transpose(np.argsort(self.axes))
        return values if values.ndim == 3 else values[None][key[0]]
