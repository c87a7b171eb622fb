"""MATLAB files. Arrays are (row, column, band); version 7.3 is HDF5 with the axes reversed."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...core.errors import Argument, GeohsiError, format_list, wrap_read_errors
from ...grid import Grid
from ..files import File, fingerprint_files
from ..raster import Raster
from . import hdf5

Shapes = Mapping[str, tuple[int, ...]]

# What SciPy raises for a damaged file. The last is for a version 7.3 header without its HDF5 body.
_SCIPY_ERRORS = (
    zlib.error,
    TypeError,
    LookupError,
    ArithmeticError,
    MemoryError,
    NotImplementedError,
)
_HDF5_SIGNATURE = b"\x89HDF"
_HEADER_BYTES = 512  # before the HDF5 body of version 7.3


def read_matlab(file: File, variable: str | None, ranks: tuple[int, ...]) -> Raster:
    """Return the array named `variable`, or else the only one of the first of `ranks` present."""
    with _open_arrays(file) as arrays:
        name = _select_variable(_get_shapes(arrays), file, variable, ranks)
        stored = arrays[name]
        if isinstance(stored, np.ndarray):
            pixels: Any = np.moveaxis(np.atleast_3d(stored), 2, 0)
            block_shape = (1, 1)
        else:
            pixels = hdf5.Hdf5Array.from_dataset(
                file, stored, axes=(0, 2, 1) if stored.ndim == 3 else (2, 1)
            )
            block_shape = pixels.block_shape
    grid = Grid(pixels.shape[1:])
    return Raster(
        str(file), pixels, grid, block_shape, fingerprint=fingerprint_files(file, part=name)
    )


def list_matlab_images(file: File) -> list[str]:
    """Return the names of the arrays in a file that could be rasters."""
    with _open_arrays(file) as arrays:
        return list(_filter_images(_get_shapes(arrays)))


@contextmanager
def _open_arrays(file: File) -> Iterator[dict[str, Any]]:
    """Yield the arrays by name: h5py's for version 7.3, and NumPy's, fully loaded, for others."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    with file.open() as stream, wrap_read_errors(file, MatReadError, *_SCIPY_ERRORS):
        header = stream.read(_HEADER_BYTES + len(_HDF5_SIGNATURE))
        if header.startswith(_HDF5_SIGNATURE) or header[_HEADER_BYTES:] == _HDF5_SIGNATURE:
            with hdf5.open_hdf5(file) as root:
                yield dict(_walk_arrays(root))
        else:
            yield dict(_walk_arrays(loadmat(stream, struct_as_record=False)))


def _walk_arrays(group: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every numeric array with its dotted name."""
    for name, item in group.items():
        if name.startswith(("__", "#")):
            continue
        if isinstance(item, np.ndarray) and item.size == 1 and hasattr(item.flat[0], "_fieldnames"):
            item = vars(item.flat[0])  # a struct of version 5
        if isinstance(item, Mapping):
            yield from _walk_arrays(item, f"{prefix}{name}.")
        elif hasattr(item, "__array__") and item.dtype.kind in "biuf":
            yield prefix + name, item


def _get_shapes(arrays: Mapping[str, Any]) -> Shapes:
    """Return the shapes as MATLAB shows them."""
    return {
        name: array.shape if isinstance(array, np.ndarray) else array.shape[::-1]
        for name, array in arrays.items()
    }


def _filter_images(shapes: Shapes) -> Shapes:
    """Leave out scalars and vectors, which MATLAB stores with two axes."""
    return {
        name: shape
        for name, shape in shapes.items()
        if len(shape) == 3 or (len(shape) == 2 and min(shape) > 1)
    }


def _select_variable(
    shapes: Shapes, file: File, variable: str | None, ranks: tuple[int, ...]
) -> str:
    readable = {name: shape for name, shape in shapes.items() if len(shape) in (2, 3)}
    if variable is not None:
        if variable in readable:
            return variable
        problem = f"no image named {variable!r}"
    else:
        images = _filter_images(shapes) or readable
        for rank in ranks:
            candidates = [name for name, shape in images.items() if len(shape) == rank]
            if candidates:
                break
        if len(candidates) == 1:
            return candidates[0]
        problem = f"{len(candidates) or 'no'} {rank if candidates else ranks[0]}-D arrays"
    descriptions = (f"{name} ({' x '.join(map(str, shape))})" for name, shape in shapes.items())
    raise GeohsiError(
        f"{file} has {problem}. It holds: {format_list(descriptions, 20) or 'nothing numeric'}. "
        "Name the one to read with ",
        Argument("variable"),
        ".",
    )
