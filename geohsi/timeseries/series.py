"""A cube or a table as one kind of array, and bounded samples of its pixels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr
from dask.array.core import normalize_chunks

from ..core.errors import Argument, GeohsiError, check_integer, format_list
from ..core.legend import normalize_band_name
from ..grid import get_spatial_coords
from ..grid.chunks import TileLayout, plan_halo_tiles, plan_tiles
from ..grid.tiling import gather_pixels, map_tiles
from ..io.formats.arrays import decode_array
from .smoothing import WhittakerSmoother

MAX_DATE_COUNT = 4000
SAMPLE_PIXEL_COUNT = 4096

_TILE_SIZE = 2**22  # values
_MAX_HALO_TILE_SIDE = 96  # the functions that need a halo hold many copies of their tile
_MIN_ALIGNED_TILE_COUNT = 8  # fewer tiles are instead balanced between the cores
_SAMPLE_TILE_COUNT = 64


@dataclass(frozen=True)
class SeriesSample:
    """The series ``(time, band, pixel)`` of some pixels, their days since 1970 and positions."""

    values: np.ndarray
    days: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @cached_property
    def smoother(self) -> WhittakerSmoother:
        """The smoother that is fitted to this sample."""
        return WhittakerSmoother.fit(self.values, self.days)

    @cached_property
    def clear_fractions(self) -> np.ndarray:
        """The fraction of the pixels that is clear on each day."""
        return np.isfinite(self.values).all(axis=1).mean(axis=1)

    def require_clear_pixels(self) -> "SeriesSample":
        """Return the pixels that were ever clear, or raise an error if there are none."""
        is_kept = _was_ever_clear(self.values)
        if not is_kept.any():
            raise GeohsiError("The series has no clear value outside the mask.")
        values, rows, columns = self.values[..., is_kept], self.rows[is_kept], self.columns[is_kept]
        return SeriesSample(values, self.days, rows, columns)


@dataclass(frozen=True)
class Series:
    """A cube or a table in order of date. A table is treated as a cube of one column.

    Attributes
    ----------
    source
        The xarray object, sorted by date.
    values
        Lazy float32 ``(time, band, y, x)``.
    days
        The dates, in days since 1970.
    bands
        The names of the bands.
    time_order
        The index of each date in the object that the user gave.
    """

    source: xr.DataArray
    values: da.Array
    days: np.ndarray
    bands: tuple[str, ...]
    time_order: np.ndarray

    @classmethod
    def from_xarray(cls, source: xr.DataArray, mask: Any = None) -> Self:
        """Wrap a cube or a table, with NaN where `mask` is true. A single index becomes a band."""
        if "band" not in source.dims and {"time", "y", "x", "sample"} >= set(source.dims):
            source = source.expand_dims("band" if "band" in source.coords else {"band": ["index"]})
        dims, source = _check_dims(source), decode_array(source)
        order = np.argsort(source.time.to_numpy(), kind="stable")
        days = convert_to_days(source.time.to_numpy()[order])
        if len(repeated := days[1:][np.diff(days) == 0]):
            raise GeohsiError(
                f"The date {repeated.astype('datetime64[D]')[0]} occurs twice. geohsi.open_series "
                "merges each day's scenes."
            )
        values = source.transpose(*dims).data
        if not isinstance(values, da.Array):
            values = da.from_array(values, -1, name=False)
        values = values.astype(np.float32)
        if not _is_identity(order):
            source, values = source.isel(time=order), values[order]
        names = source.band.to_numpy() if "band" in source.coords else range(source.sizes["band"])
        values = values if len(dims) == 4 else values[..., None]
        series = cls(source, values, days, tuple(map(str, names)), order)
        return series if mask is None else series.apply_mask(series.broadcast_mask(mask))

    @property
    def pixel_dims(self) -> tuple[str, ...]:
        """``("y", "x")`` or ``("sample",)``."""
        return _check_dims(self.source)[2:]

    @property
    def is_cube(self) -> bool:
        """Whether its pixels have neighbours."""
        return len(self.pixel_dims) == 2

    @property
    def tiles(self) -> TileLayout:
        """The tiles for functions without a halo."""
        height, width = self.values.shape[2:]
        if height * width < _MIN_ALIGNED_TILE_COUNT * self._tile_side**2:
            return plan_tiles(self.values.shape, self._tile_side, min_height=8)
        # Stored chunks have a power of two as their side. Tiles that straddled them would keep a
        # whole row of chunks in memory.
        side = 2 ** int(math.log2(self._tile_side))
        tile_shape = max(side, side**2 // width), max(side, side**2 // height)
        return normalize_chunks(tile_shape, (height, width))

    @property
    def _tile_side(self) -> int:
        return int(np.clip(np.sqrt(_TILE_SIZE / (len(self.days) * len(self.bands))), 8, 128))

    def broadcast_mask(self, mask: Any) -> da.Array:
        """Return the user's mask with the axes of `values`, each of full size or of size 1."""
        has_dates = isinstance(mask, xr.DataArray) and "time" in mask.indexes
        flags = _align_mask(mask, self.source)
        if not has_dates and len(flags) > 1 and not _is_identity(self.time_order):
            flags = flags[self.time_order]
        return flags if self.is_cube else flags[..., None]

    def apply_mask(self, is_masked: da.Array) -> Self:
        """Return the series with NaN where `is_masked`."""
        return replace(self, values=da.where(is_masked, np.float32(np.nan), self.values))

    def map_with_positions(
        self,
        function: Callable[..., np.ndarray],
        constant: object,
        leading: tuple[int, ...],
        halo: int = 0,
    ) -> da.Array:
        """Lazily map ``function(tile, positions, halo, constant)``, giving ``(*leading, y, x)``.

        `positions` holds the tile's rows and columns ``(2, y, x)``. Both it and the tile are NaN
        beyond the cube. A table gets no halo, since its samples are not neighbours.
        """
        halo, tiles = halo if self.is_cube else 0, self.tiles
        if halo:
            tiles = plan_halo_tiles(self.values, min(self._tile_side, _MAX_HALO_TILE_SIDE), halo)
        arrays = [self.values, da.indices(self.values.shape[2:], np.float32, tiles)]
        return map_tiles(
            _call_with_positions,
            arrays,
            function,
            halo,
            constant,
            tiles=tiles,
            leading=leading,
            halo=halo,
            edge="zero",
            fill_value=np.nan,
        )

    def find_bands(self, bands: Sequence[str]) -> tuple[int, ...]:
        """Return the indexes of a model's bands, by name."""
        keys = [normalize_band_name(band) for band in self.bands]
        if missing := [band for band in bands if normalize_band_name(band) not in keys]:
            raise GeohsiError(
                f"The model is for the bands {format_list(bands, 20)}, but the series lacks "
                f"{format_list(missing, 20)}. It has {format_list(self.bands, 20)}."
            )
        return tuple(keys.index(normalize_band_name(band)) for band in bands)

    def select_bands(self, bands: Sequence[str]) -> Self:
        """Return only those bands, in their order."""
        indexes = list(self.find_bands(bands))
        if indexes == list(range(len(self.bands))):
            return self
        return replace(self, values=self.values[:, indexes].rechunk({1: -1}), bands=tuple(bands))

    def read_pixels(self, rows: np.ndarray, columns: np.ndarray) -> SeriesSample:
        """Read some pixels, from only the tiles that hold them."""
        parts, order = gather_pixels(_index_tile, self.values, rows, columns, tiles=self.tiles)
        return SeriesSample(np.concatenate(parts, axis=-1)[..., order], self.days, rows, columns)

    def draw_sample(
        self, seed: int, pixel_count: int = SAMPLE_PIXEL_COUNT, tile_count: int = _SAMPLE_TILE_COUNT
    ) -> SeriesSample:
        """Read random pixels that were ever clear, from at least `tile_count` tiles."""
        rng = np.random.default_rng(check_integer("seed", seed, 0))
        tiles = plan_tiles(self.values.shape, self._tile_side, worker_count=1)
        row_starts, column_starts = (np.cumsum([0, *sizes]) for sizes in tiles)
        tile_numbers = rng.permutation(len(tiles[0]) * len(tiles[1]))
        quota = math.ceil(pixel_count / min(len(tile_numbers), tile_count))
        parts: list[tuple[np.ndarray, ...]] = []
        for start in range(0, len(tile_numbers), tile_count):
            i, j = np.divmod(tile_numbers[start : start + tile_count], len(tiles[1]))
            corners = row_starts[i], column_starts[j]
            extras = *corners, rng.integers(2**31, size=len(i)), np.full(len(i), quota)
            parts += gather_pixels(_sample_tile, self.values, *corners, *extras, tiles=tiles)[0]
            if sum(len(rows) for _, rows, _ in parts) >= pixel_count / 2:
                break
        values, rows, columns = (np.concatenate(part, axis=-1) for part in zip(*parts, strict=True))
        kept = rng.permutation(len(rows))[:pixel_count]
        return SeriesSample(values[..., kept], self.days, rows[kept], columns[kept])

    def wrap_layers(self, layers: da.Array, name: str, dim: str) -> xr.DataArray:
        """Return a result ``(dim, y, x)`` with the source's coordinates, or ``(sample, dim)``."""
        coords = get_spatial_coords(self.source) | {dim: np.arange(len(layers))}
        result = xr.DataArray(self.drop_table_column(layers), coords, (dim, *self.pixel_dims), name)
        return result if self.is_cube else result.T

    def drop_table_column(self, values: da.Array) -> da.Array:
        """Remove the last axis of a table's result, which has size 1."""
        return values if self.is_cube else values[..., 0]


def crop_halo(tile: np.ndarray, halo: int) -> np.ndarray:
    """Return a tile ``(..., y, x)`` without its halo."""
    return tile[..., halo : tile.shape[-2] - halo, halo : tile.shape[-1] - halo]


def convert_to_days(times: np.ndarray) -> np.ndarray:
    """Convert datetime64 values to whole days since 1970."""
    if np.isnat(times).any():
        raise GeohsiError("Some dates are missing (NaT).")
    return times.astype("datetime64[D]").astype(np.int64)


def _check_dims(source: xr.DataArray) -> tuple[str, ...]:
    """Return the dimensions in the order of `Series.values`, or raise an error."""
    dims = ("time", "band", "sample") if "sample" in source.dims else ("time", "band", "y", "x")
    if set(source.dims) != set(dims):
        raise GeohsiError(
            "Expected a cube (time, band, y, x) or a table (sample, time, band), with or without "
            f"bands, not ({format_list(source.dims)}). Select with lists, as in x=[3], to keep a "
            "dimension."
        )
    if source.time.dtype.kind != "M":
        raise GeohsiError("The time coordinate must hold dates (datetime64).")
    if 0 in source.shape:
        raise GeohsiError(f"The selection is empty: {dict(source.sizes)}.")
    if source.sizes["time"] > MAX_DATE_COUNT:
        raise GeohsiError(
            f"The series has {source.sizes['time']:,} dates; the limit is {MAX_DATE_COUNT:,}."
        )
    return dims


def _align_mask(mask: Any, source: xr.DataArray) -> da.Array:
    """Return the mask with all of the source's dimensions, and its order along each."""
    if not isinstance(mask, xr.DataArray) or mask.dtype.kind not in "biu":
        kind = f"{mask.dtype} values" if isinstance(mask, xr.DataArray) else type(mask).__name__
        raise GeohsiError(
            Argument("mask", subject=True),
            f" must be a boolean DataArray, such as cube.time.dt.month == 7, not {kind}.",
        )
    for dim, size in mask.sizes.items():
        if size != source.sizes.get(dim):
            raise GeohsiError(
                f"The mask does not fit: it has {size} steps along {dim}, and the series "
                f"{source.sizes.get(dim, 'none')}."
            )
        if dim in mask.indexes and dim in source.indexes:
            order = _match_coordinates(mask[dim].to_numpy(), source[dim].to_numpy(), str(dim))
            mask = mask if _is_identity(order) else mask.isel({dim: order})
    dims = _check_dims(source)
    # Its Dask name follows its contents, so that an interrupted write can resume.
    return da.asarray(mask.variable.set_dims(dims).transpose(*dims).data).astype(bool)


def _match_coordinates(actual: np.ndarray, expected: np.ndarray, dim: str) -> np.ndarray:
    """Return the index that puts a mask's coordinates in the `expected` order."""
    order = np.argsort(actual, kind="stable")[np.argsort(np.argsort(expected, kind="stable"))]
    if actual.dtype.kind == expected.dtype.kind == "f":
        spacing = np.abs(np.diff(expected)).min() if len(expected) > 1 else 1e-4
        differs = np.abs(actual[order] - expected) > spacing / 100
    else:
        differs = np.asarray(actual[order] != expected)
    if differs.any():
        index = differs.argmax()
        raise GeohsiError(
            f"The mask does not fit: along {dim} it has {actual[order][index]} where the series "
            f"has {expected[index]}."
        )
    return order


def _is_identity(order: np.ndarray) -> bool:
    return bool((np.diff(order) == 1).all())


def _was_ever_clear(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values).any(axis=0).all(axis=0)


def _call_with_positions(
    tiles: list[np.ndarray], function: Callable[..., np.ndarray], *arguments: Any
) -> np.ndarray:
    return function(*tiles, *arguments)


def _index_tile(tile: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return tile[:, :, rows, columns]


def _sample_tile(tile: np.ndarray, *arguments: np.ndarray) -> tuple[np.ndarray, ...]:
    """Draw clear pixels. Each argument holds one number, of which the last four are used."""
    top, left, seed, quota = (int(argument[0]) for argument in arguments[2:])
    clear_pixels = np.argwhere(_was_ever_clear(tile))
    rows, columns = np.random.default_rng(seed).permutation(clear_pixels)[:quota].T
    return tile[:, :, rows, columns], rows + top, columns + left
