"""Detection of sources that are stored on different scales, such as 0..1 and 0..10,000."""

import math
from collections.abc import Iterable, Mapping, Sequence

import dask.array as da
import numpy as np

from ..core.errors import GeohsiError
from .raster import Raster

MAX_SERIES_SCALE_RATIO = 20
MAX_TILE_SCALE_RATIO = 300  # tiles in digital numbers can differ 100-fold, as water and snow do

_REFLECTANCE_RANGE = (1e-3, 2.0)
_MAGNITUDE_PERCENTILE = 90
_WINDOW_SIZE = 64  # pixels
_WINDOW_CENTRES = ((1 / 2, 1 / 2), (1 / 4, 1 / 4), (3 / 4, 3 / 4), (1 / 4, 3 / 4), (3 / 4, 1 / 4))
_MAX_CHUNK_COUNT = 64


def check_same_scale(magnitudes: Mapping[str, float | None], max_ratio: float) -> None:
    """Refuse sources whose magnitudes differ by over `max_ratio`, unless all are reflectance.

    `magnitudes` maps the name of each source to its typical value, or to None if it has no data.
    """
    known = {name: value for name, value in magnitudes.items() if value is not None}
    if len(known) < 2:
        return
    smallest, largest = min(known, key=known.__getitem__), max(known, key=known.__getitem__)
    low, high = known[smallest], known[largest]
    all_reflectance = _REFLECTANCE_RANGE[0] <= low and high <= _REFLECTANCE_RANGE[1]
    if high > max_ratio * low and not all_reflectance:
        raise GeohsiError(
            f"{smallest} has values of about {low:.2g} and {largest} of about {high:,.4g}, so "
            "their scales differ. Open each by itself, scale them alike, and merge the results."
        )


def estimate_array_magnitude(array: da.Array) -> float | None:
    """Return the typical value in a seeded choice of chunks, or None if they hold no data."""
    chunk_count = math.prod(array.numblocks)
    rng = np.random.default_rng(0)
    flat_indexes = rng.choice(chunk_count, min(chunk_count, _MAX_CHUNK_COUNT), replace=False)
    chunks = (array.blocks[np.unravel_index(index, array.numblocks)] for index in flat_indexes)
    return _find_first_magnitude(chunk[..., ::3, ::3].compute() for chunk in chunks)


def estimate_raster_magnitude(rasters: Sequence[Raster]) -> float | None:
    """Return the typical physical value in a window of the rasters that form one image."""
    if isinstance(rasters[0].pixels, da.Array):
        return estimate_array_magnitude(rasters[0].to_dask())
    samples = (
        np.concatenate([_read_window(raster, centre).ravel() for raster in rasters])
        for centre in _WINDOW_CENTRES
    )
    return _find_first_magnitude(samples)


def select_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` evenly spaced items, including the first and the last."""
    indexes = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[index] for index in indexes]


def _read_window(raster: Raster, centre: tuple[float, float]) -> np.ndarray:
    """Read a window near the fractional position `centre`, aligned so as to decode one block."""
    window = []
    for size, fraction in zip(raster.grid.shape, centre, strict=True):
        start = int(size * fraction) // _WINDOW_SIZE * _WINDOW_SIZE
        window.append(slice(start, min(start + _WINDOW_SIZE, size)))
    return raster.read(*window)


def _find_first_magnitude(samples: Iterable[np.ndarray]) -> float | None:
    for sample in samples:
        values = np.abs(sample[np.isfinite(sample) & (sample != 0)])
        if values.size:
            return float(np.percentile(values, _MAGNITUDE_PERCENTILE))
    return None
