"""ENVI rasters: a text header beside raw pixels.

GDAL is not used for these. It drops every key after a long header line, and reads a truncated
file as zeros.
"""

import gzip
import os
import re
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import rasterio

from ...core.errors import GeohsiError, format_list, wrap_read_errors
from ...core.legend import format_hex_color
from ...grid import Grid
from ..files import File, fingerprint_files
from ..raster import Raster, WindowKey, check_size
from .units import (
    convert_to_nanometres,
    convert_widths,
    drop_vertical_crs,
    get_height_unit_metres,
    parse_wavelengths,
)

_ENTRY = re.compile(r"^([^=\n{}]++)=(?:\s*+(\{[^}]*+\}?)|([^\n]*))", re.MULTILINE)
_COMMENT = re.compile(r"^[ \t]*;.*$", re.MULTILINE)
_ESRI_KEY = re.compile(r"^[ \t]*(n?rows|image_lines)\b", re.MULTILINE | re.IGNORECASE)
_DTYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
_STORED_AXES = {"bsq": (0, 1, 2), "bil": (1, 0, 2), "bip": (1, 2, 0)}  # as indexes of (band, y, x)
_DATA_SUFFIXES = (
    *("", ".img", ".dat", ".raw", ".bsq", ".bil", ".bip", ".bin", ".tif", ".tiff", ".flt"),
    *(".sli", ".gz", ".img.gz", ".dat.gz"),
)
_REQUIRED_KEYS = ("bands", "lines", "samples", "data type")
_GEOREFERENCING_KEYS = ("map info", "coordinate system string", "projection info")
_MAX_SIZE_RATIO = 1.1  # a data file that is larger than this suggests a wrong header


@dataclass(frozen=True)
class Header:
    """An ENVI header. `entries` maps each lower-case key to its value, without braces."""

    file: File
    entries: dict[str, str]

    @classmethod
    def read(cls, file: File) -> Self | None:
        """Parse a header. Return None for one of another format, such as ESRI's .bil."""
        text = file.read_bytes().decode("utf-8-sig", errors="replace").replace("\r", "\n")
        if not text.lstrip().startswith("ENVI") and _ESRI_KEY.search(text):
            return None
        entries = {}
        for key, braced, plain in _ENTRY.findall(_COMMENT.sub("", text)):
            if braced and not braced.endswith("}"):
                raise GeohsiError(f"{file} is truncated: '{key.strip()}' has no closing brace.")
            entries[" ".join(key.lower().split())] = (braced[1:-1] or plain).strip()
        return cls(file, {key: value for key, value in entries.items() if value})

    @property
    def describes_tiff(self) -> bool:
        """Whether the data file is a TIFF, and not raw pixels."""
        return "tiff" in self.entries.get("file type", "").lower()

    def get_strings(self, key: str) -> list[str]:
        """Return the items of a comma-separated list, which is empty if the key is absent."""
        return [item.strip() for item in self.entries.get(key, "").split(",") if item.strip()]

    def get_floats(self, key: str, default: Any = None) -> Any:
        """Return a list of numbers as a float64 array, or `default` if the key is absent."""
        if key not in self.entries:
            return default
        with wrap_read_errors(f"'{key}' in {self.file}"):
            return np.array(self.entries[key].replace(",", " ").split(), dtype=np.float64)

    def get_float(self, key: str, default: Any = None) -> Any:
        """Return a single number, or `default` if the key is absent."""
        with wrap_read_errors(f"'{key}' in {self.file}", IndexError):
            return self.get_floats(key, [default])[0]

    def get_integer(self, key: str) -> int:
        """Return a count or a code, which is 0 if the key is absent."""
        value = float(self.get_float(key, 0))
        if not value.is_integer() or value < 0:
            raise GeohsiError(f"'{key}' in {self.file} must be an integer from 0, got {value:g}.")
        return int(value)

    def get_frame_offsets(self, frame: str) -> tuple[int, int]:
        """Return the numbers of bytes before and after each "major" or "minor" frame."""
        key = f"{frame} frame offsets"
        offsets = self.get_floats(key, np.zeros(2))
        if not offsets.any():
            return 0, 0
        if len(offsets) != 2 or not all(offset >= 0 and offset.is_integer() for offset in offsets):
            raise GeohsiError(
                f"'{key}' in {self.file} must be two numbers of bytes, got {self.entries[key]}."
            )
        return int(offsets[0]), int(offsets[1])

    def get_grid(self, shape: tuple[int, int]) -> Grid:
        """Return the grid. GDAL knows ENVI's projections, so it parses a header of only those."""
        map_info = self.get_strings("map info")
        if not map_info or map_info[0].lower() == "arbitrary":
            return Grid(shape)
        lines = ["ENVI", "samples = 2", "lines = 1", "bands = 1", "data type = 1"]
        for key in _GEOREFERENCING_KEYS:
            if key in self.entries:
                lines.append(f"{key} = {{{self.entries[key]}}}")
        with (
            tempfile.TemporaryDirectory() as name,
            wrap_read_errors(self.file),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            Path(name, "grid.hdr").write_text("\n".join([*lines, ""]), encoding="utf-8")
            Path(name, "grid").write_bytes(bytes(2))
            with rasterio.open(Path(name, "grid"), driver="ENVI") as dataset:
                transform = dataset.transform
                if not 0 < abs(transform.determinant) < np.inf or transform.is_identity:
                    raise ValueError("its 'map info' gives no valid position and pixel size.")
                return Grid(shape, transform, dataset.crs)

    def get_band_widths(self) -> np.ndarray | None:
        """Return each band's full width at half maximum in nanometres, if the header gives it."""
        if "fwhm" not in self.entries or "wavelength" not in self.entries:
            return None
        units = self.entries.get("wavelength units", "")
        return convert_widths(self.get_floats("fwhm"), self.get_floats("wavelength"), units)

    def get_raster_fields(self) -> dict[str, Any]:
        """Return the scaling, wavelengths, bad bands and classes, as fields of a `Raster`."""
        # The reflectance gains lead straight to reflectance, and the plain ones to radiance.
        gain = self.get_floats("data reflectance gain values", 1.0)
        offset = self.get_floats("data reflectance offset values", 0.0)
        if np.all(gain == 1) and not np.any(offset):
            factor = self.get_float("reflectance scale factor") or 1
            gain = self.get_floats("data gain values", 1.0) / factor
            offset = self.get_floats("data offset values", 0.0) / factor
        units = self.entries.get("wavelength units", "")
        wavelengths = convert_to_nanometres(self.get_floats("wavelength"), units)
        if wavelengths is None:
            wavelengths = parse_wavelengths(self.get_strings("band names"))
        bad_band_list = self.get_floats("bbl")
        lookup = np.nan_to_num(self.get_floats("class lookup", np.zeros(0)))
        colors = lookup[: len(lookup) // 3 * 3].clip(0, 255).astype(int).reshape(-1, 3)
        return {
            "nodata": self.get_float("data ignore value"),
            "gain": gain,
            "offset": offset,
            "wavelength": wavelengths,
            "fwhm": self.get_band_widths(),
            "good_band": None if bad_band_list is None else bad_band_list != 0,
            "class_names": dict(enumerate(self.get_strings("class names"))),
            "class_colors": {code: format_hex_color(*color) for code, color in enumerate(colors)},
        }


def read_envi(file: File, header: Header) -> Raster:
    """Return the raster in the data `file` that `header` describes, with its pixels unread."""
    if "spectral library" in header.entries.get("file type", "").lower():
        raise GeohsiError(f"{file} is a spectral library. Open it with geohsi.open_library.")
    pixels = _describe_pixels(file, header)
    _, height, width = pixels.shape
    grid = header.get_grid((height, width))
    return Raster(
        str(file),
        pixels,
        drop_vertical_crs(grid),
        (1, 1) if pixels.mappable_path else (1, width),
        metres_per_unit=get_height_unit_metres(header.entries.get("data units"), grid.crs),
        fingerprint=fingerprint_files(file, header.file),
        **header.get_raster_fields(),
    )


def read_stored_values(file: File, header: Header) -> np.ndarray:
    """Return all values (band, y, x) of a data file in their stored type."""
    return _describe_pixels(file, header)[:, :, :]


def find_header(data_file: File) -> File | None:
    """Return the header beside a data file, in any letter case, or None."""
    stem = Path(data_file.name).stem
    return data_file.find_sibling(f"{data_file.name}.hdr") or data_file.find_sibling(f"{stem}.hdr")


def find_binary_file(header_file: File) -> File:
    """Return the data file beside a header, in any letter case."""
    stem = Path(header_file.name).stem
    for suffix in _DATA_SUFFIXES:
        if data_file := header_file.find_sibling(stem + suffix):
            return data_file
    raise GeohsiError(f"{header_file} has no data file beside it, such as {stem}.img.")


@dataclass(frozen=True)
class _Pixels:
    """An array (band, y, x) that opens its file when it is sliced."""

    file: File
    shape: tuple[int, int, int]
    stored_dtype: np.dtype
    strides: tuple[int, ...]  # in bytes, from one band, row and column to the next
    offset: int  # of the first value
    is_gzipped: bool
    ndim = 3
    has_mask = False

    @property
    def dtype(self) -> np.dtype:
        return self.stored_dtype.newbyteorder("=")

    @property
    def mappable_path(self) -> Path | None:
        return None if self.is_gzipped else self.file.local_path

    def __getitem__(self, key: WindowKey) -> np.ndarray:
        if not self.mappable_path:
            return self._read_from_stream(key)
        with wrap_read_errors(self.file, TypeError):
            buffer = np.memmap(self.mappable_path, np.uint8, "r")
            stored = np.ndarray(self.shape, self.stored_dtype, buffer, self.offset, self.strides)
        return np.array(stored[key], self.dtype)

    def _read_from_stream(self, key: WindowKey) -> np.ndarray:
        """Read the bytes that span the window: once, or once for each band of a bsq file."""
        bands, rows, columns = (
            np.arange(size)[index] for size, index in zip(self.shape, key, strict=True)
        )
        values = np.empty((len(bands), len(rows), len(columns)), self.dtype)
        if not values.size:
            return values
        is_band_sequential = self.strides[0] > self.strides[1]
        groups = np.argsort(bands)[:, None] if is_band_sequential else [np.arange(len(bands))]
        row_step, column_step = (slice(None, None, index.step) for index in key[1:])
        with _open_stream(self.file, self.is_gzipped) as stream:
            for group in groups:
                first = np.array([bands[group].min(), rows.min(), columns.min()])
                extent = np.array([bands[group].max(), rows.max(), columns.max()]) - first
                byte_count = int(extent @ self.strides) + self.dtype.itemsize
                stream.seek(self.offset + int(first @ self.strides))
                data = stream.read(byte_count)
                if len(data) < byte_count:
                    raise GeohsiError(f"{self.file} is truncated.")
                box = np.ndarray(tuple(extent + 1), self.stored_dtype, data, 0, self.strides)
                values[group] = box[bands[group] - first[0], row_step, column_step]
        return values


def _describe_pixels(file: File, header: Header) -> _Pixels:
    """Compute the byte layout of a data file, and check it against the file's size."""
    missing_keys = [key for key in _REQUIRED_KEYS if key not in header.entries]
    if missing_keys:
        raise GeohsiError(
            f"{header.file} is an incomplete ENVI header: it lacks {format_list(missing_keys)}."
        )
    band_count, height, width, type_code = map(header.get_integer, _REQUIRED_KEYS)
    shape = (band_count, height, width)
    check_size(shape, header.file)
    interleave = header.entries.get("interleave", "bsq").lower()
    if type_code not in _DTYPES or interleave not in _STORED_AXES:
        raise GeohsiError(
            f"{header.file}: cannot read data type {type_code} in {interleave} order."
        )
    compression = header.get_integer("file compression")
    if compression > 1:
        raise GeohsiError(f"{header.file}: cannot read file compression {compression}; 1 is gzip.")
    byte_order = ">" if header.get_float("byte order") else "<"
    dtype = np.dtype(byte_order + _DTYPES[type_code])

    # A minor frame spans the last stored axis, and a major frame the last two.
    outer_axis, middle_axis, inner_axis = _STORED_AXES[interleave]
    major_padding = header.get_frame_offsets("major")
    minor_padding = header.get_frame_offsets("minor")
    minor_bytes = shape[inner_axis] * dtype.itemsize + sum(minor_padding)
    major_bytes = shape[middle_axis] * minor_bytes + sum(major_padding)
    stride_by_axis = {outer_axis: major_bytes, middle_axis: minor_bytes, inner_axis: dtype.itemsize}
    strides = tuple(stride_by_axis[axis] for axis in range(3))
    header_bytes = header.get_integer("header offset")
    is_gzipped = compression == 1
    _check_file_size(file, is_gzipped, header_bytes + shape[outer_axis] * major_bytes)
    offset = header_bytes + major_padding[0] + minor_padding[0]
    return _Pixels(file, shape, dtype, strides, offset, is_gzipped)


def _check_file_size(file: File, is_gzipped: bool, expected: int) -> None:
    if is_gzipped:
        with _open_stream(file, is_gzipped) as stream:
            actual = stream.seek(0, os.SEEK_END)
    else:
        actual = file.size
    if not expected <= actual < _MAX_SIZE_RATIO * expected:
        problem = "is truncated" if actual < expected else "is too long"
        raise GeohsiError(
            f"{file} {problem}: its header calls for {expected:,} bytes, and it has {actual:,}."
        )


@contextmanager
def _open_stream(file: File, is_gzipped: bool) -> Iterator[IO[bytes] | gzip.GzipFile]:
    with file.open() as raw, wrap_read_errors(file, EOFError, zlib.error):
        if is_gzipped:
            with gzip.GzipFile(fileobj=raw, mode="rb") as stream:
                yield stream
        else:
            yield raw
