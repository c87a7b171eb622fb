"""Means and covariances of a scene's bands, accumulated in float64 in one pass."""

from dataclasses import dataclass
from functools import reduce

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from ..core.errors import GeohsiError
from ..grid.tiling import TileWindow, reduce_tiles

BATCH_SIZE = 2048  # pixels; as float64 these stay in the cache


@dataclass(frozen=True)
class Moments:
    """Statistics of the pixels that have a value in every one of `bands`.

    Attributes
    ----------
    bands
        The indexes of the bands that have data.
    count
        The number of pixels.
    mean, scatter, minimum, maximum
        ``(band,)``, except for the scatter matrix ``(band, band)``.
    """

    bands: np.ndarray
    count: int
    mean: np.ndarray
    scatter: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray

    @property
    def covariance(self) -> np.ndarray:
        """The unbiased covariance matrix."""
        return self.scatter / max(self.count - 1, 1)

    def select_bands(self, is_kept: np.ndarray) -> "Moments":
        """Return the statistics of a subset of `bands`."""
        return Moments(
            self.bands[is_kept],
            self.count,
            self.mean[is_kept],
            self.scatter[np.ix_(is_kept, is_kept)],
            self.minimum[is_kept],
            self.maximum[is_kept],
        )

    def drop_constant_bands(self, source_name: str) -> "Moments":
        """Return the statistics of the bands that vary, or raise an error if there are none."""
        if self.count == 0:
            raise GeohsiError(f"No pixel of {source_name} has a value in every band.")
        is_varying = self.maximum > self.minimum
        if not is_varying.any():
            raise GeohsiError(f"Every band of {source_name} is constant.")
        return self.select_bands(is_varying)

    def merge(self, other: "Moments") -> "Moments":
        """Return the statistics of both sets of pixels, by Chan's parallel algorithm.

        A set that has no data in one of the other's bands has no complete pixel, and is ignored.
        """
        bands = np.union1d(self.bands, other.bands)
        complete = [part for part in (self, other) if part.count and len(part.bands) == len(bands)]
        if len(complete) < 2:
            return complete[0] if complete else _create_empty_moments(bands)
        count, shift = self.count + other.count, other.mean - self.mean
        between_scatter = np.outer(shift, shift * (self.count * other.count / count))
        return Moments(
            bands,
            count,
            self.mean + shift * (other.count / count),
            self.scatter + other.scatter + between_scatter,
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
        )


def compute_moments(
    array: da.Array, good_band: np.ndarray | None = None, row_step: int = 1
) -> Delayed:
    """Return the lazy `Moments` of every `row_step`-th row of ``(band, y, x)``.

    Only the bands that are in `good_band` and have some data are included.
    """
    good_band = np.ones(len(array), bool) if good_band is None else good_band
    return reduce_tiles(
        _compute_tile_moments,
        Moments.merge,
        array,
        good_band,
        row_step,
        tiles=array.chunks[1:],
        pass_window=True,
    )


def compute_difference_moments(array: da.Array, good_band: np.ndarray, row_step: int) -> Delayed:
    """Return the lazy `Moments` of the differences between neighbouring pixels.

    The pixels of every `row_step`-th row are compared with their right and lower neighbours.
    """
    # The copies let each source chunk be freed while a neighbouring chunk is still pending.
    rows, next_rows = (array[:, start::row_step].map_blocks(np.copy) for start in (0, 1))
    pairs = (rows[:, :, 1:], rows[:, :, :-1]), (next_rows, rows[:, : next_rows.shape[1]])
    parts = []
    for first, second in pairs:
        _, aligned = da.unify_chunks(first, "byx", second, "byx", warn=False)
        parts.append(compute_moments(da.map_blocks(_subtract_tiles, *aligned), good_band))
    return parts[0].merge(parts[1])


def _subtract_tiles(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.subtract(first, second, dtype=np.float32)


def _compute_tile_moments(
    tile: np.ndarray, good_band: np.ndarray, row_step: int, *, window: TileWindow
) -> Moments:
    rows = tile[:, -window[0].start % row_step :: row_step]
    pixels = rows.reshape(len(rows), rows[0].size)
    starts = range(0, pixels.shape[1], BATCH_SIZE)
    parts = (_compute_batch_moments(pixels[:, i : i + BATCH_SIZE], good_band) for i in starts)
    return reduce(Moments.merge, parts, _create_empty_moments(np.arange(0)))


def _compute_batch_moments(pixels: np.ndarray, good_band: np.ndarray) -> Moments:
    minimum, maximum = pixels.min(axis=1), pixels.max(axis=1)
    bands = np.flatnonzero(good_band)
    if not (np.isfinite(minimum[bands]) & np.isfinite(maximum[bands])).all():
        is_finite = np.isfinite(pixels)
        bands = np.flatnonzero(good_band & is_finite.any(axis=1))
        pixels = pixels[:, is_finite[bands].all(axis=0)]
        minimum, maximum = pixels.min(axis=1, initial=np.inf), pixels.max(axis=1, initial=-np.inf)
    if len(bands) == 0 or pixels.size == 0:
        return _create_empty_moments(bands)
    centred = (pixels if len(bands) == len(pixels) else pixels[bands]).astype(np.float64)
    mean = centred.mean(axis=1)
    centred -= mean[:, None]
    minimum, maximum = minimum[bands].astype(np.float64), maximum[bands].astype(np.float64)
    return Moments(bands, pixels.shape[1], mean, centred @ centred.T, minimum, maximum)


def _create_empty_moments(bands: np.ndarray) -> Moments:
    empty = np.zeros(0)
    return Moments(bands, 0, empty, empty, empty, empty)
