"""The raster that every reader returns: unread stored pixels, and how to decode them."""

import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import dask.array as da
import numpy as np
from dask.base import tokenize

from ..core.errors import GeohsiError, build_argument_error, is_url
from ..core.fingerprint import Fingerprint, FingerprintedArray
from ..grid import Grid
from ..grid.dates import DATE_DTYPE, decode_dates, encode_dates

Chunks = int | tuple[int, int] | Mapping[str, int] | None
WindowKey = tuple[slice | list[int], slice, slice]

MAX_BAND_COUNT = 10_000
REMOTE_CHUNK_SIZE = 512  # pixels on a side, unless the stored blocks are larger

_MAX_AXIS_SIZE = 5_000_000
_MAX_VALUE_COUNT = 10**13
_CHUNK_VALUES = 2**23
DEFAULT_NODATA = -9999
# Programs round the lowest float32 in many ways, and NetCDF's default fill value is 9.97e36.
_MAX_VALID_MAGNITUDE = 9e36
_PER_BAND_FIELDS = ("nodata", "gain", "offset", "wavelength", "fwhm", "good_band")


@dataclass(frozen=True)
class Raster:
    """A raster (band, y, x) in its stored type. Physical values are ``stored * gain + offset``.

    Attributes
    ----------
    name
        Its name in messages.
    pixels
        A NumPy or Dask array, or a picklable object with `shape`, `ndim` and `dtype` that opens its
        file when it is sliced. Its `has_mask` may state that slices are never masked arrays.
    grid
        Its shape and georeferencing.
    block_shape
        The rows and columns that the file stores, and so decodes, together.
    nodata, gain, offset
        One value for all bands, or an array (band,).
    metres_per_unit
        The length of one unit of its values, if they are heights.
    band_names, wavelength, fwhm, good_band
        Each band's name, its centre and width in nanometres, and whether it is usable, if known.
    class_codes
        The codes that the file declares to be classes, which may include 0.
    class_names, class_colors
        The name and the ``#rrggbb`` colour of each code.
    model_window_size
        The window size of the model that made it, if it is a map.
    quantity
        What it measures, if it holds continuous values.
    fingerprint
        The fingerprint of all files that the pixels depend on, if those are known.
    mask_all_zero
        Whether a pixel that is 0 in every band is nodata.
    is_decoded
        Whether `pixels` are physical values already.
    dtype
        The type of the physical values. If it is datetime64, `pixels` hold days since 1970.
    is_remote
        Whether its bytes come over a network, so that a chunk should be small.
    band_indexes
        The indexes of the selected bands of `pixels`, or None for all.
    random_token
        Its identity in Dask names if it has no `fingerprint`.
    """

    name: str
    pixels: Any
    grid: Grid
    block_shape: tuple[int, int] = (1, 1)
    nodata: Any = None
    gain: Any = 1.0
    offset: Any = 0.0
    metres_per_unit: float = 1.0
    band_names: tuple[str, ...] | None = None
    wavelength: np.ndarray | None = None
    fwhm: np.ndarray | None = None
    good_band: np.ndarray | None = None
    class_codes: Sequence[int] = ()
    class_names: Mapping[int, str] = field(default_factory=dict)
    class_colors: Mapping[int, str] = field(default_factory=dict)
    model_window_size: int | None = None
    quantity: str | None = None
    fingerprint: Fingerprint | None = None
    mask_all_zero: bool = False
    is_decoded: bool = False
    dtype: Any = np.float32
    is_remote: bool = False
    band_indexes: tuple[int, ...] | None = None
    random_token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        check_size(self.pixels.shape, self.name)
        file = getattr(self.pixels, "file", None)
        paths = self.fingerprint.paths if self.fingerprint else [getattr(file, "path", "")]
        if any(map(is_url, paths)):
            object.__setattr__(self, "is_remote", True)
        if self.pixels.dtype.kind == "M" and isinstance(self.pixels, np.ndarray | da.Array):
            object.__setattr__(self, "pixels", encode_dates(self.pixels))
            object.__setattr__(self, "dtype", DATE_DTYPE)
        if self.pixels.dtype.kind not in "biuf":
            raise GeohsiError(f"{self.name} holds {self.pixels.dtype} values, not real numbers.")
        band_count = self.band_count
        if band_count > MAX_BAND_COUNT:
            raise GeohsiError(
                f"{self.name} has {band_count:,} bands; the limit is {MAX_BAND_COUNT:,}."
            )
        for name, values in self._get_per_band_arrays().items():
            if len(values) != band_count:
                raise GeohsiError(
                    f"{self.name} has {band_count} bands, but lists {len(values)} {name} values."
                )

    def __dask_tokenize__(self) -> str:
        decoding = [np.asarray(value).tolist() for value in (self.nodata, self.gain, self.offset)]
        source = self.fingerprint.__dask_tokenize__() if self.fingerprint else self.random_token
        return repr((source, self.band_indexes, *decoding, self.mask_all_zero))

    @property
    def band_count(self) -> int:
        """The number of selected bands."""
        return len(self.band_indexes) if self.band_indexes else self.pixels.shape[0]

    def select_bands(self, bands: Sequence[int], names: Iterable[str] | None = None) -> Self:
        """Return the raster with only the bands at the indexes `bands`, optionally renamed."""
        arrays: dict[str, Any] = {
            name: values[list(bands)] for name, values in self._get_per_band_arrays().items()
        }
        current_indexes = self.band_indexes or range(self.band_count)
        if not names and self.band_names:
            names = [self.band_names[band] for band in bands]
        return replace(
            self,
            band_indexes=tuple(current_indexes[band] for band in bands),
            band_names=tuple(names) if names else None,
            **arrays,
        )

    def convert_to_metres(self) -> Self:
        """Return the raster with its heights converted to metres."""
        gain, offset = (
            np.multiply(self.gain, self.metres_per_unit),
            np.multiply(self.offset, self.metres_per_unit),
        )
        return replace(self, gain=gain, offset=offset, metres_per_unit=1)

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        """Return a window's physical values (band, y, x). `pixels` must not be a Dask array."""
        bands = list(self.band_indexes) if self.band_indexes else slice(None)
        return decode_values(self.pixels[bands, rows, columns], *self._get_decode_arguments())

    def to_dask(self, chunks: Chunks = None) -> da.Array:
        """Return all physical values (band, y, x) lazily, with all bands in every chunk."""
        stored = self.chunk_stored_values(chunks)
        if self.is_decoded:
            return stored
        meta = np.empty((0, 0, 0), self.dtype)
        return stored.map_blocks(decode_values, *self._get_decode_arguments(), meta=meta)

    def chunk_stored_values(self, chunks: Chunks = None) -> da.Array:
        """Return the stored values (band, y, x) lazily, with all bands in every chunk."""
        sizes = (-1, *parse_chunks(chunks, self.choose_chunk_shape()))
        if isinstance(self.pixels, da.Array):
            stored = self.pixels.rechunk(sizes, method="tasks")
        else:
            pixels = self.pixels
            if self.fingerprint and not isinstance(pixels, np.ndarray):
                pixels = FingerprintedArray(pixels, self.fingerprint)
            name = f"read-{tokenize(self.fingerprint or self.random_token, sizes)}"
            meta = np.empty((0, 0, 0), self.pixels.dtype)
            stored = da.from_array(pixels, sizes, name, asarray=False, fancy=False, meta=meta)
        return stored[list(self.band_indexes)].rechunk({0: -1}) if self.band_indexes else stored

    def choose_chunk_shape(self, shape: Sequence[int] | None = None) -> tuple[int, int]:
        """Return rows and columns that hold whole stored blocks, so that none is decoded twice.

        `shape` (band, y, x) is that of a mosaic of rasters like this one, if it is given.
        """
        band_count, height, width = shape or self.pixels.shape
        pixel_count = _CHUNK_VALUES // band_count
        if self.is_remote:
            pixel_count = min(pixel_count, max(REMOTE_CHUNK_SIZE**2, math.prod(self.block_shape)))
        max_block_pixels = 4 * pixel_count
        block_height = min(self.block_shape[0], height)
        block_width = min(self.block_shape[1], width, max_block_pixels)
        if block_height * block_width > max_block_pixels:
            block_height = 1
        # Without stored blocks, powers of two make the chunks nest in those of a Zarr store.
        size = 2 ** int(math.log2(pixel_count) / 2)
        if (block_height, block_width) == (1, 1) and size < min(height, width):
            return size, size * min(pixel_count // size**2, 2)
        columns = min(block_width * max(math.isqrt(pixel_count) // block_width, 1), width)
        rows = block_height * max(pixel_count // (block_height * columns), 1)
        return rows, columns

    def _get_per_band_arrays(self) -> dict[str, np.ndarray]:
        fields = {name: getattr(self, name) for name in _PER_BAND_FIELDS}
        return {name: np.asarray(value) for name, value in fields.items() if np.ndim(value)}

    def _get_decode_arguments(self) -> tuple[Any, ...]:
        gain, offset = np.reshape(self.gain, (-1, 1, 1)), np.reshape(self.offset, (-1, 1, 1))
        return self.nodata, gain, offset, self.dtype, self.mask_all_zero


def check_size(shape: Sequence[int], name: object) -> None:
    """Refuse an empty raster, or one whose header claims an implausible size."""
    shape = tuple(map(int, shape))
    if min(shape) < 1 or max(shape) > _MAX_AXIS_SIZE or math.prod(shape) > _MAX_VALUE_COUNT:
        raise GeohsiError(
            f"{name} claims {' x '.join(f'{size:,}' for size in shape)} values. A raster has "
            f"from 1 to {_MAX_AXIS_SIZE:,} on a side, and at most {_MAX_VALUE_COUNT:.0e} in all."
        )


def decode_values(
    stored: np.ndarray,
    nodata: Any,
    gain: Any,
    offset: Any,
    dtype: Any = np.float32,
    mask_all_zero: bool = False,
) -> np.ndarray:
    """Convert stored values to physical ones, with NaN where there is no data.

    Parameters
    ----------
    stored
        An array or a masked array, (band, y, x) if any other argument is per band.
    nodata
        The stored value that marks no data, or an array (band,). None means -9999.
    gain, offset
        Numbers, or arrays that broadcast against `stored`.
    dtype
        The type of the result. For datetime64, `stored` holds days since 1970.
    mask_all_zero
        Treat a pixel that is 0 in every band as nodata.
    """
    if np.dtype(dtype).kind == "M":
        nodata = np.nan if nodata is None else nodata  # day -9999 is a date
        return decode_dates(decode_values(stored, nodata, gain, offset, np.float64))
    mask, stored = np.ma.getmask(stored), np.ma.getdata(stored)
    with np.errstate(over="ignore", invalid="ignore"):
        values = stored.astype(dtype, order="C")
        if stored.dtype.kind == "f":
            values[(values > _MAX_VALID_MAGNITUDE) | (values < -_MAX_VALID_MAGNITUDE)] = np.nan
        is_nodata = _find_nodata(stored, DEFAULT_NODATA if nodata is None else nodata)
        if is_nodata is not None:
            np.copyto(values, np.nan, where=is_nodata)
        if np.any(gain != 1) or np.any(offset):
            values *= np.asarray(gain, dtype)
            values += np.asarray(offset, dtype)
    if mask is not np.ma.nomask:
        values[mask] = np.nan
    if mask_all_zero and not stored[0].all():  # the first band usually decides
        values[:, ~stored.any(axis=0)] = np.nan
    return values


def parse_chunks(chunks: Chunks, default: tuple[int, int]) -> tuple[int, int]:
    """Return the user's `chunks` argument as (rows, columns)."""
    if chunks is None or chunks is True or chunks == "auto":
        return default
    if isinstance(chunks, Mapping):
        chunks = (chunks.get("y", default[0]), chunks.get("x", default[1]))
    sizes = np.repeat(chunks, 2) if np.ndim(chunks) == 0 else np.asarray(chunks)
    if sizes.shape != (2,) or sizes.dtype.kind != "i" or not ((sizes > 0) | (sizes == -1)).all():
        raise build_argument_error("chunks", "a size in pixels, or one each for y and x", chunks)
    return int(sizes[0]), int(sizes[1])


def _find_nodata(stored: np.ndarray, nodata: Any) -> np.ndarray | None:
    """Compare with `nodata` in the stored type. Return None if no stored value can equal it."""
    exact = np.asarray(nodata, np.float64)
    if exact.ndim:
        exact = exact[:, None, None]
    rounded = exact.astype(stored.dtype)
    is_representable = ~np.isnan(exact) if stored.dtype.kind == "f" else rounded == exact
    if not is_representable.any():
        return None
    is_nodata = stored == rounded
    return is_nodata if is_representable.all() else is_nodata & is_representable
