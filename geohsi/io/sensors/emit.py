"""EMIT L2A: a swath (downtrack, crosstrack, band), orthorectified by its geometry lookup table."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from ...core.errors import GeohsiError, GeohsiWarning, format_list
from ...core.fingerprint import compute_fingerprint
from ...grid import Grid
from ..acquisition import Acquisition
from ..band_files import find_first_file
from ..files import File
from ..formats.hdf5 import open_hdf5
from ..options import ReadOptions
from ..raster import Raster, WindowKey, check_size
from ..readers import register_reader

# A mask's version, and whether its name has an orbit and scene, may differ from its granule's.
_FILE_NAME = re.compile(
    r"EMIT_L2A_(?P<kind>RFL|RFLUNCERT|MASK)_(?:V?(?P<version>\d{3})_)?(?P<time>\d{8}T\d{6})"
    r"(?P<suffix>.*)\.nc4?$",
    re.IGNORECASE,
)
_MASK_VERSIONS = ("003", "002", "001")
# The line and sample of the swath at each pixel of the map. They count from 1, and 0 means none.
_LOOKUP_TABLES = ("location/glt_y", "location/glt_x")
# The order of a mask's bands depends on its version. All versions start with the first two.
_OBSTRUCTION_FLAGS = ("cloud flag", "cirrus flag", "spacecraft flag", "spectf-cloud flag")
_NODATA = -9999
_NOT_ESTIMATED = np.float32(-0.01)  # in the bands of deep water absorption
# A window of the map lies obliquely in the swath, so one bounding box would be mostly unused.
_LINES_PER_READ = 32


@register_reader(r"\.nc4?$", series=False)
def read_emit(files: Sequence[File], options: ReadOptions) -> list[Acquisition]:
    """Return an acquisition for each file that holds EMIT reflectance, whatever its name."""
    images = [file for file in files if _is_reflectance_file(file)]
    image_by_directory = {image.directory: image for image in images}
    neighbours = [file for image in image_by_directory.values() for file in image.list_siblings()]
    names = {file: name for file in (*files, *neighbours) if (name := _FILE_NAME.search(file.name))}

    acquisitions, unmasked = [], []
    for image in images:
        ancillary_names = {
            file: name
            for file, name in names.items()
            if image in names
            and name["time"] == names[image]["time"]
            and name["kind"].upper() != "RFL"
        }
        mask = _find_mask(image, names[image], ancillary_names) if image in names else None
        if mask is None:
            unmasked.append(image.name)
        raster = _read_raster(image, mask)
        acquisitions.append(
            Acquisition([raster], files=[image, *ancillary_names], requires_all_bands=False)
        )
    if unmasked:
        warnings.warn(
            f"No EMIT_L2A_MASK file with the same timestamp lies beside "
            f"{format_list(unmasked, 3)}, so clouds count as clear.",
            GeohsiWarning,
            stacklevel=2,
        )
    return acquisitions


def _find_mask(
    image: File, image_name: re.Match[str], ancillary_names: dict[File, re.Match[str]]
) -> File | None:
    """Return the latest version of the mask of `image`, from its own directory if possible."""

    def rank_mask(file: File) -> tuple[bool, str, bool]:
        name = ancillary_names[file]
        has_same_suffix = name["suffix"] == image_name["suffix"]
        return file.directory == image.directory, name["version"] or "", has_same_suffix

    masks = [file for file, name in ancillary_names.items() if name["kind"].upper() == "MASK"]
    if masks:
        return max(masks, key=rank_mask)
    # A server's directories cannot be listed.
    usual_names = [
        f"EMIT_L2A_MASK_{version}_{image_name['time']}{suffix}{image.suffix}"
        for version in _MASK_VERSIONS
        for suffix in dict.fromkeys([image_name["suffix"], ""])
    ]
    return find_first_file(image, usual_names)


def _is_reflectance_file(file: File) -> bool:
    try:
        with open_hdf5(file) as hdf5:
            return all(name in hdf5 for name in ("reflectance", *_LOOKUP_TABLES))
    except GeohsiError:
        if "EMIT_L2A_RFL_" in file.name.upper():
            raise
        return False


def _read_raster(image: File, mask: File | None) -> Raster:
    with open_hdf5(image) as hdf5:
        swath_shape = hdf5["reflectance"].shape
        map_shape, other_table_shape = (hdf5[name].shape for name in _LOOKUP_TABLES)
        if len(swath_shape) != 3 or len(map_shape) != 2 or map_shape != other_table_shape:
            raise ValueError(
                f"its swath has the shape {swath_shape}, and its lookup tables {map_shape} and "
                f"{other_table_shape}."
            )
        check_size(swath_shape, image)
        band_count = swath_shape[2]
        parameters = hdf5["sensor_band_parameters"]
        wavelength = parameters["wavelengths"]
        good_wavelengths = parameters.get("good_wavelengths")
        fwhm = parameters.get("fwhm")
        for values in (wavelength, fwhm, good_wavelengths):
            if values is not None and values.shape != (band_count,):
                raise ValueError(f"its band parameters do not fit its {band_count} bands.")
        transform = Affine.from_gdal(*np.ravel(hdf5.attrs["geotransform"]).tolist())
        if not 0 < abs(transform.determinant) < np.inf:
            raise ValueError("its geotransform gives the pixels no size.")
        crs = CRS.from_user_input(_decode_text(hdf5.attrs.get("spatial_ref", "EPSG:4326")))

        flag_bands = _find_flag_bands(mask, swath_shape[:2]) if mask else ()
        paths = (
            [*image.fingerprint_paths, *mask.fingerprint_paths] if mask else image.fingerprint_paths
        )
        return Raster(
            str(image),
            _OrthorectifiedPixels(image, (band_count, *map_shape), mask, flag_bands),
            Grid(map_shape, transform, crs),
            nodata=_NODATA,
            wavelength=np.asarray(wavelength, np.float64),
            fwhm=None if fwhm is None else np.asarray(fwhm, np.float64),
            good_band=None if good_wavelengths is None else good_wavelengths[:] == 1,
            fingerprint=compute_fingerprint(*paths, part=f"{image.member}/orthorectified"),
        )


def _find_flag_bands(mask: File, swath_shape: tuple[int, int]) -> tuple[int, ...]:
    """Return the indices of the bands of `mask` that flag an obstructed view of the ground."""
    with open_hdf5(mask) as hdf5:
        *mask_shape, band_count = hdf5["mask"].shape
        if tuple(mask_shape) != swath_shape:
            raise GeohsiError(
                f"The mask {mask} is {tuple(mask_shape)} pixels, and its swath {swath_shape}."
            )
        stored_names = hdf5.get("sensor_band_parameters/mask_bands", _OBSTRUCTION_FLAGS[:2])
        names = [" ".join(_decode_text(name).lower().split()) for name in stored_names[:band_count]]
    indices = tuple(index for index, name in enumerate(names) if name in _OBSTRUCTION_FLAGS)
    if not indices:
        raise GeohsiError(
            f"The mask {mask} has no cloud flag among its bands: {format_list(names)}."
        )
    return indices


def _decode_text(value: Any) -> str:
    text = np.asarray(value).item()
    return text.decode() if isinstance(text, bytes) else str(text)


@dataclass(frozen=True)
class _OrthorectifiedPixels:
    """A lazy array (band, y, x), with NaN where any of the `flag_bands` of `mask` is set."""

    file: File
    shape: tuple[int, int, int]
    mask: File | None
    flag_bands: tuple[int, ...]
    dtype = np.dtype(np.float32)
    ndim = 3

    def __getitem__(self, key: WindowKey) -> np.ndarray:
        with open_hdf5(self.file) as hdf5:
            swath = hdf5["reflectance"]
            line_table, sample_table = (hdf5[name][key[1:]] for name in _LOOKUP_TABLES)
            if (line_table > swath.shape[0]).any() or (sample_table > swath.shape[1]).any():
                raise ValueError("its lookup table points outside its swath.")
            values = np.full((self.shape[0], *line_table.shape), np.nan, self.dtype)
            rows, columns = np.nonzero((line_table > 0) & (sample_table > 0))
            lines = line_table[rows, columns].astype(int) - 1
            samples = sample_table[rows, columns].astype(int) - 1

            is_clear = ~self._read_obstructed(lines, samples)
            lines_per_read = max(_LINES_PER_READ, swath.chunks[0] if swath.chunks else 0)
            batch_numbers = lines // lines_per_read
            for number in np.unique(batch_numbers[is_clear]):
                batch = is_clear & (batch_numbers == number)
                spectra = _gather_pixels(swath, lines[batch], samples[batch])
                values[:, rows[batch], columns[batch]] = spectra.T
        values[values == _NOT_ESTIMATED] = np.nan
        return values[key[0]]

    def _read_obstructed(self, lines: np.ndarray, samples: np.ndarray) -> np.ndarray:
        if not self.mask or not lines.size:
            return np.zeros(lines.shape, bool)
        with open_hdf5(self.mask) as hdf5:
            flags = _gather_pixels(hdf5["mask"], lines, samples, list(self.flag_bands))
        return (flags > 0).any(axis=1)


def _gather_pixels(
    swath: Any, lines: np.ndarray, samples: np.ndarray, bands: slice | list[int] = slice(None)
) -> np.ndarray:
    """Return the values (pixel, band) at `lines` and `samples`, by reading their bounding box."""
    top, left = lines.min(), samples.min()
    box = swath[top : lines.max() + 1, left : samples.max() + 1, bands]
    return box[lines - top, samples - left]
